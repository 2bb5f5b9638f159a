"""Every call that differs between Linux, macOS and Windows.

A call that only makes things faster is optional. Builds of Python lack some even on Linux, and mounts refuse others.
"""

from casckpt._base.system.files import (
    UNSUPPORTED,
    bypass_page_cache,
    open_for_reading,
    open_for_writing,
    read_at,
    remove_file,
    replace_file,
    sync_file,
    sync_folder,
    write_all,
)
from casckpt._base.system.processes import after_fork_in_child, host_identity, is_process_alive, no_forking
from casckpt._base.system.resources import anonymous_memory, free_disk_space, free_memory, usable_cpus

__all__ = [
    "UNSUPPORTED",
    "after_fork_in_child",
    "anonymous_memory",
    "bypass_page_cache",
    "free_disk_space",
    "free_memory",
    "host_identity",
    "is_process_alive",
    "no_forking",
    "open_for_reading",
    "open_for_writing",
    "read_at",
    "remove_file",
    "replace_file",
    "sync_file",
    "sync_folder",
    "usable_cpus",
    "write_all",
]
