"""Writes a set of files under a temporary name, and gives them their own only once all are whole."""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from casckpt._backends.modes import withheld_by, withhold
from casckpt._base import system
from casckpt._base.errors import DamagedError, NoSpaceError, UsageError
from casckpt._files.paths import PathLike, absolute, is_safe_path, parents
from casckpt._format.contents import MAX_DEPTH, File

_STAGING = ".casckpt-{}.tmp"
_LONGEST_PATH = 4096


def check_names(files: Sequence[str], folders: Sequence[str] = ()) -> None:
    """Raises unless each of a step's paths stays inside its folder, and none clashes with another."""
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


def _check_targets(out: Path, files: Sequence[str], links: Set[str], folders: Set[str], overwrite: bool) -> None:
    """Raises if what is in `out` stands in the way, or would lead a write out of it."""
    for name in (*sorted(folders), *files):
        if name not in links and not Path(os.path.realpath(out / name)).is_relative_to(out):
            raise UsageError(f"{str(out / name)!r} is a link that leads out of {str(out)!r}; remove it")
        if name in folders and os.path.lexists(out / name) and not (out / name).is_dir():
            raise UsageError(f"{str(out / name)!r} is a file, where a folder has to go; choose another place")
        # A path through a link could lead anywhere once the new links are in place. Real folders stay what they are.
        if name in folders and links and (out / name).is_symlink():
            raise UsageError(f"{str(out / name)!r} is a link, where a folder has to go; remove it")
    landing = {os.path.realpath(out / name) for name in folders}
    for name in files:
        target = Path(os.path.realpath((out / name).parent), (out / name).name)
        replaces_link = name in links and target.is_symlink()
        if str(target) in landing or (not replaces_link and target.is_dir()):
            raise UsageError(f"{str(out / name)!r} is a folder, or a link makes it clash with another file")
        if os.path.lexists(target) and not overwrite:
            raise already_there(target)
        landing.add(str(target))


def _make_folders(root: Path, names: Set[str], folders: Sequence[File]) -> None:
    """Makes the folders, and closes the private ones before anything is put in them."""
    for name in sorted(names):
        (root / name).mkdir(parents=True, exist_ok=True)
    for folder in folders:
        withhold(root / folder.path, withheld_by(folder.mode))


def _make_link(root: Path, link: File) -> None:
    try:
        if link.link:
            return os.symlink(link.link, root / link.path)
    except ValueError:  # A NUL, or half a character.
        pass
    raise DamagedError(f"the checkpoint's link {link.path!r} does not lead to a path")


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Turns an `OSError` into an error that names the place and the cause."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpaceError(f"no space is left for {str(place)!r}; free some and try again") from error
        raise UsageError(f"cannot write to {str(place)!r}: {error.strerror}") from error


def remove_leftovers(folder: str) -> None:
    """Removes what `staged` had written when its process was killed. Only for a folder that has one writer."""
    for leftover in glob.glob(os.path.join(glob.escape(folder), _STAGING.format("*"))):
        shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def staged(
    out: PathLike, files: Sequence[str], *, overwrite: bool, folders: Sequence[File] = (), links: Sequence[File] = ()
) -> Iterator[Path]:
    """Yields a folder to write `files` in, with their parents and `folders` made. Then moves all into `out`.

    A new `out` appears in one rename. An existing one gains whole files one by one, in the order given, and then the
    links. Nothing is written through those links, wherever they lead.
    """
    link_names, folder_names = [link.path for link in links], [folder.path for folder in folders]
    names = [*files, *link_names]
    check_names(names, folder_names)
    needed = {"", *folder_names, *(parent for name in (*names, *folder_names) for parent in parents(name))}
    root = Path(os.path.realpath(absolute(out)))
    with writing(root):
        _check_targets(root, names, set(link_names), needed, overwrite)
        staging = (root if root.exists() else root.parent) / _STAGING.format(secrets.token_hex(6))
        try:
            if root.exists():  # What is to replace a private file must not be readable meanwhile.
                staging.mkdir(0o700)
            _make_folders(staging, needed, folders)
            yield staging
            for link in links:
                _make_link(staging, link)
            if not root.exists():
                with suppress(OSError):  # Some mounts cannot rename a folder.
                    staging.rename(root)
                    return
            _check_targets(root, names, set(link_names), needed, overwrite)
            _make_folders(root, needed, folders)
            for name in files:
                with suppress(FileNotFoundError):
                    withhold(staging / name, withheld_by((root / name).stat().st_mode))
                system.replace_file(staging / name, root / name)
            for name in link_names:
                system.replace_file(staging / name, root / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
