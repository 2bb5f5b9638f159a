"""The two file calls of Windows that Python does not offer."""

import ctypes
import msvcrt
import os
import sys
from contextlib import suppress
from ctypes import wintypes

assert sys.platform == "win32"  # Tells the type checker to skip the rest elsewhere.

_GENERIC_READ, _GENERIC_WRITE = 0x80000000, 0x40000000
_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING = 3
_BACKUP_SEMANTICS = 0x02000000  # Without it, a folder cannot be opened.
_INVALID_HANDLE = wintypes.HANDLE(-1).value

_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
_create_file.restype = wintypes.HANDLE
_create_file.argtypes = [
    wintypes.LPCWSTR,
    wintypes.DWORD,
    wintypes.DWORD,
    wintypes.LPVOID,
    wintypes.DWORD,
    wintypes.DWORD,
    wintypes.HANDLE,
]


def _open(path: str, access: int, flags: int = 0) -> int:
    handle = _create_file(path, access, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, flags, None)
    if handle == _INVALID_HANDLE:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code), path, code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_shared(path: str) -> int:
    """Opens a file for reading. Unlike `os.open`, it lets other processes delete the file meanwhile."""
    return _open(path, _GENERIC_READ)


def flush_folder(path: str) -> None:
    """Makes a folder's entries outlast a power loss, if its file system can."""
    os.stat(path)  # A missing folder is an error, as on other systems.
    # NTFS can flush a folder that we may write to. FAT and network drives refuse, with various errors.
    with suppress(OSError):
        descriptor = _open(path, _GENERIC_WRITE, _BACKUP_SEMANTICS)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
