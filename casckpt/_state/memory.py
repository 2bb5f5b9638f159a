"""Host memory: how much is free, and blocks of it that are cheap to fill."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

ALIGNMENT = 64
"""What torch gives its own tensors, and what JAX needs to adopt memory without a copy."""
_SMALL = 4096
_MADV_WIPEONFORK = 18
# Where each version of cgroups is mounted, its files for the limit and the usage, and its statistics' prefix.
_CGROUP_2 = ("/sys/fs/cgroup", "memory.max", "memory.current", "")
_CGROUP_1 = ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def fits(nbytes: int) -> bool:
    """Whether `nbytes` more can be used, leaving a tenth of the free memory to everything else."""
    return nbytes <= 0.9 * free_memory()


def free_memory() -> int:
    if sys.platform != "linux":
        # What is reclaimable is not reported here; assume half.
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    return min([_numbers(Path("/proc/meminfo"))["MemAvailable:"] * 1024, *_room_in_cgroups()])


def _numbers(file: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, file.read_text().splitlines())}


def _room_in_cgroups() -> Iterator[int]:
    try:
        groups = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in groups):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, prefix = _CGROUP_1 if controllers else _CGROUP_2
        relative = Path(group.lstrip("/"))
        for folder in (mount / part for part in (relative, *relative.parents)):
            # A container sees only some of these folders, and "max" stands for no limit.
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                statistics = _numbers(folder / "memory.stat")
                yield room + sum(statistics.get(prefix + name, 0) for name in ("active_file", "inactive_file"))


def aligned_bytes(size: int) -> np.ndarray:
    """Memory for a loaded tensor. numpy asks for huge pages, so it faults in far sooner than torch's."""
    if size < _SMALL:
        return np.empty(size, np.uint8)
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def snapshot_bytes(size: int) -> np.ndarray:
    """Memory that forked children do not share: after each DataLoader fork it would all fault in again."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                block.madvise(advice)
    return np.frombuffer(block, np.uint8)
