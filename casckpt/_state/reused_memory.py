"""The memory that a follower reads each step into, on its way to the live state."""

import weakref
from collections.abc import Hashable

import numpy as np

from casckpt._state.memory import aligned_bytes

_SMALLEST = 1 << 16


class ReusedMemory:
    """Gives each tensor the block that it had in the load before, with its old bytes, unless someone has kept that."""

    def __init__(self) -> None:
        self._lent: dict[Hashable, tuple[np.ndarray, weakref.ref[np.ndarray]]] = {}
        self._spare: dict[Hashable, np.ndarray] = {}

    def reclaim(self) -> int:
        """Takes back the blocks that are no longer used, before a load, and returns their size."""
        self._spare = {key: block for key, (block, borrowed) in self._lent.items() if borrowed() is None}
        self._lent = {}
        return sum(block.nbytes for block in self._spare.values())

    def lend(self, name: Hashable, size: int) -> np.ndarray:
        """Returns memory for the tensor of that name."""
        if size < _SMALLEST:
            return aligned_bytes(size)
        block = self._spare.pop((name, size), None)
        if block is None:
            block = aligned_bytes(size)
        # Made from a memoryview, it is the base of every view of it, and so lives as long as any of them.
        borrowed = np.frombuffer(block.data, np.uint8)
        self._lent[name, size] = block, weakref.ref(borrowed)
        return borrowed

    def free_spare(self) -> None:
        """Frees the blocks that were taken back and not lent again."""
        self._spare = {}
