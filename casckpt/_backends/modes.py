"""Keeps what others may not read that way, by the permission bits of files."""

import errno
import os
import stat

from casckpt._base import system


def withheld_by(mode: int) -> int:
    """Returns the permission bits of those who may not read a file of this mode: its group's, others', or both."""
    group = 0 if mode & stat.S_IRGRP else stat.S_IRWXG
    others = 0 if mode & stat.S_IROTH else stat.S_IRWXO
    return group | others


def withhold(path: str | os.PathLike[str], bits: int) -> None:
    """Takes these permission bits from a file or folder, unless its file system has none to change."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if not mode & bits:
        return
    try:
        os.chmod(path, mode & ~bits)
    except OSError as error:
        if error.errno not in system.UNSUPPORTED | {errno.EPERM}:
            raise
