"""Writes a set of files under a temporary name, and gives them their own only once all are whole."""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from casckpt._backends.modes import withheld_by, withhold
from casckpt._base import system
from casckpt._base.errors import DamagedError, NoSpaceError, UsageError
from casckpt._files.paths import PathLike, absolute, is_safe_path, parents
from casckpt._format.contents import MAX_DEPTH

_STAGING = ".casckpt-{}.tmp"
_LONGEST_PATH = 4096


def check_names(files: Sequence[str], folders: Sequence[str] = ()) -> None:
    seen: set[str] = set()
    plain = set(files)
    for name in (*files, *folders):
        if len(name) > _LONGEST_PATH or name.count("/") > 2 * MAX_DEPTH or not is_safe_path(name):
            raise DamagedError(f"the checkpoint names {name[:200]!r}, which is not a path inside a folder")
        if name in seen or not plain.isdisjoint(parents(name)):
            raise DamagedError(f"the checkpoint names {name!r} twice, or puts it inside a file")
        seen.add(name)


def already_there(target: object) -> UsageError:
    return UsageError(f"{str(target)!r} exists; choose another place, or allow replacing it (--overwrite)")


def _check_targets(out: Path, files: Sequence[str], folders: Sequence[str], overwrite: bool) -> None:
    needed = {"", *folders, *(parent for name in (*files, *folders) for parent in parents(name))}
    for name in (*sorted(needed), *files):
        if not Path(os.path.realpath(out / name)).is_relative_to(out):
            raise UsageError(f"{str(out / name)!r} is a link that leads out of {str(out)!r}; remove it")
        if name in needed and os.path.lexists(out / name) and not (out / name).is_dir():
            raise UsageError(f"{str(out / name)!r} is a file, where a folder has to go; choose another place")
    landing = {os.path.realpath(out / name) for name in needed}
    for name in files:
        target = Path(os.path.realpath((out / name).parent), (out / name).name)
        if str(target) in landing or target.is_dir():
            raise UsageError(f"{str(out / name)!r} is a folder, or a link makes it clash with another file")
        if os.path.lexists(target) and not overwrite:
            raise already_there(target)
        landing.add(str(target))


@contextmanager
def writing(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpaceError(f"no space is left for {str(place)!r}; free some and try again") from error
        raise UsageError(f"cannot write to {str(place)!r}: {error.strerror}") from error


def remove_leftovers(folder: str) -> None:
    """What `staged` had written there when its process was killed. Only for a folder that has one writer."""
    for leftover in glob.glob(os.path.join(glob.escape(folder), _STAGING.format("*"))):
        shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def staged(out: PathLike, files: Sequence[str], folders: Sequence[str] = (), *, overwrite: bool) -> Iterator[Path]:
    """Yields a folder to write `files` in, with their parents made, and then moves them into `out`.

    A new `out` appears in one rename. An existing one gains whole files one by one, in the order given.
    """
    check_names(files, folders)
    root = Path(os.path.realpath(absolute(out)))
    with writing(root):
        _check_targets(root, files, folders, overwrite)
        staging = (root if root.exists() else root.parent) / _STAGING.format(secrets.token_hex(6))
        needed = sorted({"", *folders, *(os.path.dirname(name) for name in files)})
        try:
            if root.exists():  # What is to replace a private file must not be readable meanwhile.
                staging.mkdir(0o700)
            for name in needed:
                (staging / name).mkdir(parents=True, exist_ok=True)
            yield staging
            if not root.exists():
                with suppress(OSError):  # Some mounts cannot rename a folder.
                    staging.rename(root)
                    return
            _check_targets(root, files, folders, overwrite)
            for name in needed:
                (root / name).mkdir(parents=True, exist_ok=True)
            for name in files:
                with suppress(FileNotFoundError):
                    withhold(staging / name, withheld_by((root / name).stat().st_mode))
                system.replace_file(staging / name, root / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
