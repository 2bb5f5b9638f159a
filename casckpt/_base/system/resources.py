"""The memory, the disk space and the CPUs that this process may use."""

import math
import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")
# For each version of cgroups: the file with the limit, the file with the usage, and the prefix of the statistics.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
# For each version, the files that hold the quota and then the period.
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
# Linux's own numbers: a Python that was built against old headers, as conda's is, lacks the names.
_MADV_HUGEPAGE = 14
_MADV_FOR_CHILDREN = {"absent": 10, "zeroed": 18}  # MADV_DONTFORK, MADV_WIPEONFORK


def free_memory() -> int:
    """Returns the bytes that can still be allocated, under the tightest limit: machine, container or process."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups(), *_room_under_rlimits()]))


def free_disk_space(path: str) -> int | None:
    """Returns the free bytes, or None if the file system does not tell: cloud mounts refuse, or claim a size of 0."""
    with suppress(OSError, AttributeError):
        total, _, free = shutil.disk_usage(path)
        return free if total else None
    return None


def usable_cpus() -> int:
    """Returns how many CPUs this process may use, under its affinity and its cgroups' quotas."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_cpu_quotas()])


def anonymous_memory(size: int, in_forked_children: Literal["absent", "zeroed"]) -> mmap.mmap:
    """Returns page-aligned memory. Where the system can, it has huge pages, and no fork makes it copy-on-write."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    else:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux" and hasattr(block, "madvise"):
            for advice in (_MADV_HUGEPAGE, _MADV_FOR_CHILDREN[in_forked_children]):
                with suppress(OSError):
                    block.madvise(advice)
        return block


def _room_under_rlimits() -> list[int]:
    rooms: list[int] = []
    if sys.platform == "linux":  # macOS does not enforce these limits, and Windows has none.
        import resource

        for limit, counted in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            allowed, _ = resource.getrlimit(limit)
            if allowed != resource.RLIM_INFINITY:
                rooms.append(allowed - getattr(psutil.Process().memory_info(), counted))
    return rooms


def _room_in_cgroups() -> Iterator[int]:
    for version, folder in _cgroups("memory"):
        limit, usage, prefix = _MEMORY_FILES[version]
        # A container sees only some of these folders, and "max" stands for no limit.
        with suppress(OSError, ValueError):
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # The usage includes cached files, which the kernel drops when memory is wanted.
            yield room + sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _cpu_quotas() -> Iterator[int]:
    for version, folder in _cgroups("cpu"):
        with suppress(OSError, ValueError):  # "max" and -1 stand for no quota.
            quota, period = (int(word) for name in _CPU_FILES[version] for word in (folder / name).read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)


def _cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """Yields the version and folder of this process's cgroup, and of each one above it, whose limits apply too."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, mount = (1, _CGROUP_MOUNT / controller) if controllers else (2, _CGROUP_MOUNT)
            relative = Path(group.lstrip("/"))
            yield from ((version, mount / folder) for folder in (relative, *relative.parents))
