"""Writes a large file past the page cache, whose filling evicts training's data and can cost more than encoding."""

import os
from collections.abc import Sequence

from casckpt._backends.base import Buffer
from casckpt._base import system

_BLOCK = 4096
_STAGING_SIZE = 8 << 20


def write_uncached(descriptor: int, parts: Sequence[Buffer]) -> None:
    """Writes the parts to an empty file, directly if its file system grants that."""
    if not system.bypass_page_cache(descriptor):
        system.write_all(descriptor, parts)
        return
    import numpy as np  # Its copies let other threads run.

    # A fork, as for a data loader, must not make these pages copy-on-write while the disk reads them.
    staging = np.frombuffer(system.anonymous_memory(_STAGING_SIZE, in_forked_children="absent"), np.uint8)
    used = size = 0
    for part in parts:
        rest = np.frombuffer(part, np.uint8)
        size += len(rest)
        while len(rest):
            taken, rest = rest[: _STAGING_SIZE - used], rest[_STAGING_SIZE - used :]
            staging[used : used + len(taken)] = taken
            used += len(taken)
            if used == _STAGING_SIZE:
                system.write_all(descriptor, [staging.data])
                used = 0
    # The last block is written whole, and the excess is cut off.
    system.write_all(descriptor, [staging.data[: used + -used % _BLOCK]])
    os.ftruncate(descriptor, size)
