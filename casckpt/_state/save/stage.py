"""Takes a snapshot of captured tensors, so that training can go on while they are stored."""

import functools
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import wait

import numpy as np

from casckpt._base.cpus import ranks_on_node
from casckpt._base.pool import Pool
from casckpt._format.contents import Buffer
from casckpt._state.adapter import LiveSource
from casckpt._state.memory import ALIGNMENT, fits, snapshot_bytes
from casckpt._state.save.capture import Capture

_LARGEST_TASK = 32 << 20
_WORTH_A_THREAD = 256 << 10
_MOST_SPARE = 64 << 20
_ITEM_ALIGNMENT = 16

_CopyTask = tuple[LiveSource, int, np.ndarray]
"""Fills the array from the source's bytes at that offset."""

# Pinning and unpinning wait for the whole GPU, and break a CUDA graph that another thread is capturing. Memory that
# is given up anywhere but in the training thread therefore waits here for the next save, beside its process's id.
_to_unpin: deque[tuple[int, Callable[[], None]]] = deque()


def _read_staged(memory: memoryview, start: int, offset: int, size: int) -> Buffer:
    return memory[start + offset : start + offset + size]


class Stager:
    """Owns one snapshot's memory and reuses it: each `stage` overwrites the capture before it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._memory = np.empty(0, np.uint8)
        self._tried_pinning = False
        self._queue_unpinning: Callable[[], object] | None = None
        self._training_thread: threading.Thread | None = None

    def prepare(self, nbytes: int, replicated: int) -> None:
        """Allocates and touches memory ahead of the first `stage`, if it fits. For any thread: it pins nothing."""
        with self._lock:
            if nbytes > len(self._memory) and not self._tried_pinning and self._reserve(nbytes, replicated):
                self._memory[: nbytes : mmap.PAGESIZE] = 0

    def stage(self, capture: Capture) -> bool:
        """Copies the tensors and points the blobs at the copies, or returns False if they do not fit."""
        starts, end = [], 0
        for blob in capture.blobs:
            end += -end % (ALIGNMENT if blob.size >= _WORTH_A_THREAD else _ITEM_ALIGNMENT)
            starts.append(end)
            end += blob.size
        sources = [blob.read for blob in capture.blobs if isinstance(blob.read, LiveSource)]
        with self._lock:
            self._training_thread = threading.current_thread()
            _unpin_queued()
            if not self._reserve(end, capture.unshared_bytes):
                return False
            self._pin(sources)
            self._copy(sources, starts, [blob.size for blob in capture.blobs])
            view = self._memory.data.toreadonly()
        for blob, start in zip(capture.blobs, starts, strict=True):
            blob.read = functools.partial(_read_staged, view, start)
        return True

    def release(self) -> None:
        """Frees the snapshot's memory."""
        with self._lock:
            self._free()

    def _free(self) -> None:
        if self._queue_unpinning:
            self._queue_unpinning()
        self._memory = np.empty(0, np.uint8)
        self._queue_unpinning = None
        self._tried_pinning = False
        if threading.current_thread() is self._training_thread:
            _unpin_queued()

    def _reserve(self, size: int, replicated: int) -> bool:
        """Makes room for `size` bytes if they fit. `replicated` of them are in this rank's snapshot alone."""
        if size > len(self._memory):
            self._free()
            # The other ranks on this machine are counting on the same free memory, for all but what is replicated.
            if not fits(replicated + (size - replicated) * ranks_on_node()):
                return False
            try:
                # The spare room lets a state grow a little without all its pages faulting in again.
                self._memory = snapshot_bytes(size + min(size // 8 + (1 << 20), _MOST_SPARE))
            except OSError:
                return False
        return True

    def _pin(self, sources: list[LiveSource]) -> None:
        if self._tried_pinning or not (source := next((each for each in sources if each.wants_pinned), None)):
            return
        self._tried_pinning = True
        if unpin := source.pin(self._memory):
            # `unpin` holds on to the memory, which must stay mapped for as long as the driver knows it.
            self._queue_unpinning = weakref.finalize(self, _to_unpin.append, (os.getpid(), unpin))

    def _copy(self, sources: list[LiveSource], starts: list[int], sizes: list[int]) -> None:
        """Copies the sources into the snapshot. The pool helps with large host arrays, and with nothing else."""

        def tasks(for_any_thread: bool) -> Iterator[_CopyTask]:
            for source, start, size in zip(sources, starts, sizes, strict=True):
                if (source.device is None and size >= _WORTH_A_THREAD) == for_any_thread:
                    for offset in range(0, size, _LARGEST_TASK):
                        yield source, offset, self._memory[start + offset : start + min(size, offset + _LARGEST_TASK)]

        shared = deque(tasks(for_any_thread=True))
        one_for_each_device = {source.device: source for source in sources if source.device is not None}
        helpers = [self._pool.submit(_drain, shared) for _ in range(min(self._pool.size, len(shared)) - 1)]
        try:
            for source, offset, out in tasks(for_any_thread=False):
                source.copy(offset, out)
            # This thread works too, so a pool that is busy with a push delays nothing.
            _drain(shared)
        finally:
            shared.clear()
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
            # Also after an error: a copy that is still under way would land in the next snapshot.
            for source in one_for_each_device.values():
                source.finish()
        for helper in started:
            helper.result()


def _unpin_queued() -> None:
    while _to_unpin:
        process, unpin = _to_unpin.popleft()
        if process == os.getpid():
            unpin()


def _drain(tasks: deque[_CopyTask]) -> None:
    while True:
        try:
            source, offset, out = tasks.popleft()
        except IndexError:
            return
        source.copy(offset, out)
