"""Which commit the running script is from."""

import re
import site
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

# It takes no lock and starts no daemon, so it leaves nothing behind in the user's repo, even if it is killed.
_STATUS = "git --no-optional-locks -c core.fsmonitor= status --porcelain=v2 --branch -uno --ignore-submodules"
_PATIENCE = 5.0


@cache
def script_commit() -> str | None:
    """Returns the commit's hash, with `-dirty` if tracked files have changes, or None if git cannot tell.

    Git is asked once, since a later commit does not change the code that is running.
    """
    with suppress(OSError, subprocess.SubprocessError):
        folder = _project_folder()
        if any((parent / ".git").exists() for parent in (folder, *folder.parents)):
            status = subprocess.run(
                _STATUS.split(), cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
            ).stdout
            if commit := re.search(rb"(?m)^# branch\.oid ([0-9a-f]+)$", status):
                return commit[1].decode() + ("-dirty" if re.search(rb"(?m)^[12u] ", status) else "")
    return None


def _project_folder() -> Path:
    """Returns the script's folder; or the working folder, for a notebook and for a program that pip has installed."""
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        folder = Path(script).resolve().parent
        installed = [*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "scripts")), site.getuserbase()]
        if not any(folder.is_relative_to(Path(place).resolve()) for place in installed):
            return folder
    return Path.cwd()
