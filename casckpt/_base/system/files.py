"""Opening, reading, writing, syncing, replacing and deleting files."""

import errno
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from casckpt._base.clock import clock

if sys.platform == "win32":
    from casckpt._base.system import windows
else:
    import fcntl

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
"""What file systems answer to a call that they do not have."""

# macOS refuses to move 2 GiB or more in one call.
_MOST_BYTES_PER_CALL = 1 << 30
_MOST_BUFFERS_PER_CALL = 1024
# Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION, and the seconds to wait for each to pass.
_IN_USE = (5, 32)
_WAITS_WHILE_IN_USE = (0.002, 0.01, 0.05, 0.1, 0.3, 0.5, 1.0)

AnyPath = str | os.PathLike[str]


def state_folder() -> Path:
    """Returns where casckpt notes things for this user alone. Raises `RuntimeError` if the user has no home."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "casckpt"


def open_for_reading(path: AnyPath) -> int:
    """Opens a file and returns its descriptor. It waits for no pipe's writer, and lets others delete the file."""
    if sys.platform == "win32":
        return windows.open_shared(os.fspath(path))
    else:
        return os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))


def open_for_writing(path: AnyPath) -> int:
    """Creates or empties the file, and returns a descriptor. It does not follow a link, where that can be refused."""
    optional = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | optional, 0o666)


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    """Reads `size` bytes, or fewer at the end of the file. It may seek, so threads must not share the descriptor."""
    pieces = []
    while size:
        if hasattr(os, "pread"):
            piece = os.pread(descriptor, min(size, _MOST_BYTES_PER_CALL), offset)
        else:
            os.lseek(descriptor, offset, os.SEEK_SET)
            piece = os.read(descriptor, min(size, _MOST_BYTES_PER_CALL))
        if not piece:
            break
        pieces.append(piece)
        offset, size = offset + len(piece), size - len(piece)
    return b"".join(pieces)


def write_all(descriptor: int, parts: Iterable[bytes | bytearray | memoryview]) -> None:
    """Writes the parts one after another, without joining them in memory."""
    # A few at a time: a view for each of a pack's small chunks would set off the cycle collector.
    remaining = (view for part in parts if (view := memoryview(part).cast("B")))
    batch: list[memoryview] = []
    while batch := [*batch, *itertools.islice(remaining, _MOST_BUFFERS_PER_CALL - len(batch))]:
        if hasattr(os, "writev") and sum(map(len, batch)) <= _MOST_BYTES_PER_CALL:
            written = os.writev(descriptor, batch)
        else:
            written = os.write(descriptor, batch[0][:_MOST_BYTES_PER_CALL])
        done = 0
        while done < len(batch) and written >= len(batch[done]):
            written -= len(batch[done])
            done += 1
        del batch[:done]
        if written:
            batch[0] = batch[0][written:]


def bypass_page_cache(descriptor: int) -> bool:
    """Asks that writes go straight to the disk. If granted, write whole blocks, from page-aligned memory."""
    if sys.platform != "win32":
        with suppress(OSError):
            if hasattr(os, "O_DIRECT"):
                fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)
                return True
            if hasattr(fcntl, "F_NOCACHE"):
                fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
                return True
    return False


def sync_file(descriptor: int) -> None:
    """Makes what was written outlast a power loss, if the file system can."""
    # On macOS, fsync leaves the data in the drive's own cache. Network mounts there have only fsync.
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOTTY}:
                raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def sync_folder(path: AnyPath) -> None:
    """Makes the folder's new, renamed and deleted entries outlast a power loss, if the file system can."""
    if sys.platform == "win32":
        windows.flush_folder(os.fspath(path))
    else:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


def replace_file(source: AnyPath, target: AnyPath) -> None:
    """Does an `os.replace` that waits a little for a file that is in use."""
    _when_not_in_use(lambda: os.replace(source, target))


def remove_file(path: AnyPath) -> None:
    """Does an `os.unlink` that waits a little for a file that is in use."""
    _when_not_in_use(lambda: os.unlink(path))


def _when_not_in_use(change: Callable[[], None]) -> None:
    """Repeats a change that Windows refuses while a reader or a virus scanner has the file open."""
    for seconds in _WAITS_WHILE_IN_USE:
        try:
            return change()
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
        clock.sleep(seconds)
    return change()


def is_own_file(status: os.stat_result) -> bool:
    """Returns whether this user owns a file. Windows does not tell, so there every file counts."""
    return sys.platform == "win32" or status.st_uid == os.getuid()
