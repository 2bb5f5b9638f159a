"""How many threads to work with."""

import os

from casckpt._base.system import usable_cpus
from casckpt._base.units import parse_count

# More would outrun most disks, and each thread holds several megabytes of buffers.
_MOST_BY_DEFAULT = 8
_RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def thread_count(given: int | None) -> int:
    """Returns `given`, or else this process's share of the CPUs that it may use."""
    if given is not None:
        return parse_count(given, "threads")
    return max(1, min(usable_cpus() // ranks_on_node(), _MOST_BY_DEFAULT))


def ranks_on_node() -> int:
    """Returns how many ranks the launcher says that it has started on this machine, or 1."""
    counts = (os.environ.get(name, "") for name in _RANKS_ON_NODE)
    return max(1, next((int(count) for count in counts if count.isdecimal()), 1))
