"""Writes one file and syncs it, through the page cache or past it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from casckpt._backends.base import Buffer
from casckpt._base import system

_BLOCK, _STAGING_SIZE = 4096, 8 << 20


@contextmanager
def _synced_file(path: str) -> Iterator[int]:
    descriptor = system.open_for_writing(path)
    try:
        yield descriptor
        system.sync_file(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: str, parts: Sequence[Buffer]) -> None:
    with _synced_file(path) as descriptor:
        system.write_all(descriptor, parts)


def write_file_uncached(path: str, parts: Sequence[Buffer]) -> None:
    """Filling the page cache can cost training more CPU than the encoding, and evicts its data."""
    try:
        with _synced_file(path) as descriptor:
            write = _write_whole_blocks if system.bypass_page_cache(descriptor) else system.write_all
            write(descriptor, parts)
    except OSError as error:
        # Some file systems grant direct writes and then refuse them, or cannot shorten a file.
        if error.errno not in system.UNSUPPORTED:
            raise
        write_file(path, parts)


def _write_whole_blocks(descriptor: int, parts: Sequence[Buffer]) -> None:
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
