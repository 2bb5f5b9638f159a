"""Checks the paths that users give, and the relative paths that a checkpoint names."""

import os
import re
import sys

from casckpt._backends.urls import is_url
from casckpt._base.errors import UsageError

PathLike = str | os.PathLike[str]

# Windows takes these for a separator, a drive, a hidden stream or a device, or drops the last character.
_SPECIAL_ON_WINDOWS = re.compile(r"[\\:]|[. ]$|^(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|COM\d|LPT\d) *(\.|$)", re.IGNORECASE)


def absolute(path: PathLike) -> str:
    """Makes a user's path absolute, with `~` expanded. Raises for a URL, or for what is no path."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise UsageError(f"expected the path of a file or folder, not {path!r}")
    if is_url(path):
        raise UsageError("files are read from and restored to this machine: give a path, not a URL")
    # The path is not normalised, because `link/..` means the parent of the link's target.
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def is_safe_path(path: str) -> bool:
    """Returns whether the path is relative and can only name something below its folder on this system."""
    parts = path.split("/")
    if sys.platform == "win32" and any(map(_SPECIAL_ON_WINDOWS.search, parts)):
        return False
    return "\0" not in path and not {"", ".", ".."} & set(parts)


def parents(path: str) -> list[str]:
    """Returns the folders that a relative path lies in, outermost first."""
    return [path[:end] for end, character in enumerate(path) if character == "/"]
