"""Takes a snapshot of captured tensors, so that training can go on while they are stored."""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, cast

import numpy as np

from casckpt._base.cpus import ranks_on_node
from casckpt._base.pool import Pool
from casckpt._format.contents import Buffer
from casckpt._state.adapter import Source
from casckpt._state.memory import ALIGNMENT, fits, snapshot_bytes
from casckpt._state.save.capture import Capture

_LARGEST_TASK = 32 << 20
_WORTH_A_THREAD = 256 << 10
_MOST_SPARE = 64 << 20
_ITEM_ALIGNMENT = 16


class _Staged:
    __slots__ = ("_memory", "_start")

    def __init__(self, memory: memoryview, start: int) -> None:
        self._memory, self._start = memory, start

    def __call__(self, offset: int, size: int) -> Buffer:
        return self._memory[self._start + offset : self._start + offset + size]


class Stager:
    """Owns one snapshot's memory and reuses it: each `stage` overwrites the capture before it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._memory = np.empty(0, np.uint8)
        self._tried_pinning = False
        self._unpin: Callable[[], Any] | None = None

    def prepare(self, nbytes: int, pinned: bool = False, replicated: int = 0) -> None:
        """Allocates and touches memory ahead of the first `stage`, if it fits. For any thread."""
        with self._lock:
            before = self._memory
            if nbytes and self._reserve(nbytes, pinned, replicated) and self._memory is not before:
                self._memory[: nbytes : mmap.PAGESIZE] = 0

    def stage(self, capture: Capture) -> bool:
        """Copies the tensors and points the blobs at the copies, or returns False if they do not fit."""
        starts, end = [], 0
        for blob in capture.blobs:
            end += -end % (ALIGNMENT if blob.size >= _WORTH_A_THREAD else _ITEM_ALIGNMENT)
            starts.append(end)
            end += blob.size
        with self._lock:
            if not self._reserve(end, capture.pinned, capture.replicated_bytes):
                return False
            self._copy(capture, starts)
            view = self._memory.data.toreadonly()
        for blob, start in zip(capture.blobs, starts, strict=True):
            blob.read = _Staged(view, start)
        return True

    def release(self) -> None:
        with self._lock:
            self._free()

    def _free(self) -> None:
        if self._unpin:
            self._unpin()
        self._memory, self._unpin, self._tried_pinning = np.empty(0, np.uint8), None, False

    def _reserve(self, size: int, pinned: bool, replicated: int) -> bool:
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
        if pinned and not self._tried_pinning:
            from casckpt._state.frameworks.torch.devices import pin

            self._tried_pinning = True
            if unpin := pin(self._memory):
                self._unpin = weakref.finalize(self._memory, unpin)
                self._unpin.atexit = False  # type: ignore[misc]
        return True

    def _copy(self, capture: Capture, starts: list[int]) -> None:
        memory = self._memory
        tasks: deque[tuple[Source, int, np.ndarray]] = deque()
        small, devices = [], {}
        for blob, start in zip(capture.blobs, starts, strict=True):
            source = cast(Source, blob.read)
            if source.device is None and blob.size < _WORTH_A_THREAD:
                small.append((source, start, start + blob.size))
                continue
            out = memory[start : start + blob.size]
            for offset in range(0, blob.size, _LARGEST_TASK):
                if source.device is None:
                    tasks.append((source, offset, out[offset : offset + _LARGEST_TASK]))
                else:
                    source.copy(offset, out[offset : offset + _LARGEST_TASK])
                    devices[source.device] = source
        helpers = [self._pool.submit(_drain, tasks) for _ in range(min(self._pool.size, len(tasks)) - 1)]
        try:
            for source, start, end in small:
                if start < end:
                    source.copy(0, memory[start:end])
            # This thread works too, so a pool that is busy with a push delays nothing.
            _drain(tasks)
        finally:
            tasks.clear()
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
            for source in devices.values():
                source.finish()
        for helper in started:
            helper.result()


def _drain(tasks: deque[tuple[Source, int, np.ndarray]]) -> None:
    while True:
        try:
            source, offset, out = tasks.popleft()
        except IndexError:
            return
        source.copy(offset, out)
