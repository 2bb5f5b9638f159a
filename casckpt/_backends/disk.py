"""Writes one file and syncs it, through the page cache or past it."""

import errno
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from casckpt._backends.base import Buffer

_MOST_BUFFERS_PER_WRITE = 1024
_BLOCK, _STAGING_SIZE = 4096, 8 << 20


@contextmanager
def _synced_file(path: str, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | flags, 0o666)
    try:
        yield descriptor
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_all(descriptor: int, parts: Sequence[Buffer]) -> None:
    views = [view for part in parts if (view := memoryview(part).cast("B"))]
    at = 0
    while at < len(views):
        written = os.writev(descriptor, views[at : at + _MOST_BUFFERS_PER_WRITE])
        while at < len(views) and written >= len(views[at]):
            written -= len(views[at])
            at += 1
        if written:
            views[at] = views[at][written:]


def write_file(path: str, parts: Sequence[Buffer]) -> None:
    with _synced_file(path) as descriptor:
        _write_all(descriptor, parts)


def write_file_uncached(path: str, parts: Sequence[Buffer]) -> None:
    """Filling the page cache can cost training more CPU than the encoding, and evicts its data."""
    if sys.platform == "linux":
        try:
            return _write_direct(path, parts)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system has direct writes.
                raise
    return write_file(path, parts)


def _write_direct(path: str, parts: Sequence[Buffer]) -> None:
    import numpy as np  # Its copies let other threads run.

    block = mmap.mmap(-1, _STAGING_SIZE, flags=mmap.MAP_PRIVATE)
    # A fork, as for a data loader, must not make these pages copy-on-write while the disk reads them.
    block.madvise(mmap.MADV_DONTFORK)
    with suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    staging, used, size = np.frombuffer(block, np.uint8), 0, 0
    with _synced_file(path, os.O_DIRECT) as descriptor:
        for part in parts:
            rest = np.frombuffer(part, np.uint8)
            size += len(rest)
            while len(rest):
                taken, rest = rest[: _STAGING_SIZE - used], rest[_STAGING_SIZE - used :]
                staging[used : used + len(taken)] = taken
                used += len(taken)
                if used == _STAGING_SIZE:
                    _write_all(descriptor, [staging.data])
                    used = 0
        _write_all(descriptor, [staging.data[: used + -used % _BLOCK]])
        os.ftruncate(descriptor, size)
