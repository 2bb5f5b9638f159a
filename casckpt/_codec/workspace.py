"""The buffers and zstd coders that the codec reuses, because faulting in fresh memory takes longer than encoding."""

import threading
import weakref
from collections import deque

import numpy as np
import zstandard

from casckpt._codec.headers import PLANES_HEADER

Buffer = bytes | bytearray | memoryview

_SMALLEST_REUSED = 1 << 20
# Below this, the objects around a view take as much memory as its bytes.
_SMALLEST_VIEW = 16 << 10
_spare_results: deque[memoryview] = deque(maxlen=32)


def as_bytes(data: Buffer) -> memoryview:
    return memoryview(data).cast("B")


def allocate(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def most_coded(plain_size: int) -> int:
    """Returns the largest size of a chunk's coded part: one symbol and three bitmap bits for every byte."""
    return plain_size + plain_size // 2 + 16


def result_buffer(plain_size: int) -> memoryview:
    """Returns room for any encoding of a chunk. A large buffer is reused once every view of it has been dropped."""
    size = PLANES_HEADER.size + plain_size + 8  # The kernels write 8 bytes at a time.
    if plain_size < _SMALLEST_REUSED:
        return allocate(size)
    try:
        memory = _spare_results.pop()
    except IndexError:
        memory = allocate(0)
    if len(memory) < size:
        memory = allocate(size)
    borrowed = np.frombuffer(memory, np.uint8)
    weakref.finalize(borrowed, _spare_results.append, memory)
    return borrowed.data


def trimmed(buffer: memoryview, size: int) -> Buffer:
    """Returns the start of a result buffer. A short one is copied out, as a view would keep all the buffer alive."""
    return bytes(buffer[:size]) if size < max(len(buffer) // 2, _SMALLEST_VIEW) else buffer[:size]


def _entropy_coder(window_log: int) -> zstandard.ZstdCompressor:
    """Sets zstd up as an entropy coder. It finds runs but few other matches, which in noise cost more than they save.

    Each block has a Huffman table of its own, and is no larger than the window.
    """
    parameters = zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST,
        window_log=window_log,
        hash_log=6,
        chain_log=6,
        search_log=1,
        min_match=7,
        write_content_size=True,
    )
    return zstandard.ZstdCompressor(compression_params=parameters)


class _Workspace(threading.local):
    """One thread's coders and scratch memory. What a method returns is overwritten by its next use."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.entropy_coder = _entropy_coder(17)
        self.small_block_coder = _entropy_coder(13)
        self.decompressor = zstandard.ZstdDecompressor()
        self._scratch = self._picked = allocate(0)

    def scratch(self, plain_size: int) -> memoryview:
        """Returns room for at least two coded parts of a chunk."""
        if len(self._scratch) < 2 * most_coded(plain_size):
            self._scratch = allocate(2 * most_coded(plain_size))
        return self._scratch

    def scratch_halves(self, plain_size: int) -> tuple[memoryview, memoryview]:
        scratch = self.scratch(plain_size)
        return scratch[: len(scratch) // 2], scratch[len(scratch) // 2 :]

    def picked(self, size: int) -> memoryview:
        """Returns room for the changed elements of a sparse delta, apart from the scratch that codes them."""
        if len(self._picked) < size:
            self._picked = allocate(size)
        return self._picked[:size]


workspace = _Workspace()
