"""Every call that differs between Linux, macOS and Windows.

A call that only makes things faster is optional. Builds of Python lack some even on Linux, and mounts refuse others.
"""

# ruff: noqa: F401

from casckpt._base.system.files import (
    UNSUPPORTED,
    bypass_page_cache,
    is_own_file,
    open_for_reading,
    open_for_writing,
    read_at,
    remove_file,
    replace_file,
    sync_file,
    sync_folder,
    write_all,
)
from casckpt._base.system.processes import (
    Unblocking,
    after_fork_in_child,
    block_signals,
    can_block_signals,
    host_identity,
    is_process_alive,
    no_forking,
    unblock_signals,
)
from casckpt._base.system.resources import anonymous_memory, free_disk_space, free_memory, usable_cpus
