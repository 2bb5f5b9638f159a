"""Host memory: how much is free, and blocks of it that are cheap to fill."""

import numpy as np

from casckpt._base.system import anonymous_memory, free_memory

ALIGNMENT = 64
"""What torch gives its own tensors, and what JAX needs to adopt memory without a copy."""
_SMALL, _HUGE_PAGE = 4096, 2 << 20


def fits(nbytes: int) -> bool:
    """Whether `nbytes` more can be used, leaving a tenth of the free memory to everything else."""
    return nbytes <= 0.9 * free_memory()


def flat_bytes(array: np.ndarray) -> np.ndarray:
    """Returns a view of a C-contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)


def aligned_bytes(size: int) -> np.ndarray:
    """Allocates memory for a loaded tensor. numpy asks for huge pages, so it faults in sooner than torch's."""
    if size < _SMALL:
        return np.empty(size, np.uint8)
    # Only whole, aligned huge pages count. The padding is never touched, and so takes no memory.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    block = np.empty(size + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def snapshot_bytes(size: int) -> np.ndarray:
    """Allocates memory that forks do not share, or it would all fault in again after each DataLoader fork."""
    return np.frombuffer(anonymous_memory(size, in_forked_children="zeroed"), np.uint8)
