"""Tells a user's own links out of a folder from a stranger's, through which a trainer would reach any of their files.

Whoever has had such a link leaves a mark for it, in their home and in the local store. A mark holds its own inode
number, so one that came with a copy of someone's store counts for nothing.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from casckpt._base import system
from casckpt._base.errors import UsageError
from casckpt._base.system.files import state_folder
from casckpt._files.naming import blanked
from casckpt._files.paths import PathLike, absolute
from casckpt._format.contents import File
from casckpt._format.names import short_hash

_MOST_HOPS = 64


def vouch_for_links(files: Iterable[File[Any]], folder: PathLike, store: PathLike | None) -> list[str]:
    """Marks as this user's the links that lead out of `folder`, or would from another place. Returns those that do."""
    links = _links_among(files)
    outward = _leading_out(links, folder)
    marked = (link for link in links.items() if link[0] in outward or os.path.isabs(link[1]))
    for mark in (mark for link in marked for mark in _marks(*link, store) if not _is_genuine(mark)):
        with suppress(OSError):  # Either place will do, and a full disk must not cost the step.
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.unlink(missing_ok=True)
            with open(mark, "x") as file:
                file.write(str(os.fstat(file.fileno()).st_ino))
    return list(outward)


def foreign_links(files: Iterable[File[Any]], folder: PathLike, store: PathLike | None) -> dict[str, str]:
    """Returns the targets, by path, of the links that would lead out of `folder` and are not known as this user's."""
    outward = _leading_out(_links_among(files), folder)
    return {path: target for path, target in outward.items() if not any(map(_is_genuine, _marks(path, target, store)))}


def refuse_foreign_links(files: Iterable[File[Any]], folder: PathLike, store: PathLike | None) -> None:
    """Raises if there is such a link. Leaving it out would not do, as the trainer might then start from scratch."""
    if foreign := foreign_links(files, folder, store):
        path, target = next(iter(foreign.items()))
        raise UsageError(
            f"the step has a link that is not known as yours, and that would lead the trainer out of its folder: "
            f"{path!r} to {target!r}. If you trust it, make it with ln -s; or else --exclude it"
        )


def _links_among(files: Iterable[File[Any]]) -> dict[str, str]:
    return {file.path: file.link for file in files if file.link}


def _leading_out(links: Mapping[str, str], folder: PathLike) -> dict[str, str]:
    root = Path(os.path.realpath(absolute(folder)))
    planned = {root / path: target for path, target in links.items()}
    return {path: target for path, target in links.items() if _leads_out(root / path, root, planned)}


def _leads_out(link: Path, root: Path, planned: Mapping[Path, str]) -> bool:
    """Follows a link as the system will, through the links that are there and those that are `planned`."""
    here, ahead, hops = link.parent, [link.name], 0
    while ahead and hops < _MOST_HOPS:
        here = Path(os.path.normpath(here / ahead.pop(0)))
        if target := planned.get(here) or (os.path.islink(here) and os.readlink(here)):
            parts = Path(target).parts
            if ".." in parts[parts.count("..") :]:  # It climbs from a name, which may become a link to anywhere.
                return True
            here, ahead, hops = here.parent, [*parts, *ahead], hops + 1
    return not here.is_relative_to(root)


def _marks(path: str, target: str, store: PathLike | None) -> list[Path]:
    """Returns where a link's marks lie. Numbers do not count, or a link that moves would leave one for each save."""
    name = f"{short_hash(ascii([blanked(path), blanked(target)]), 32)}.link"
    places = [Path(store)] if store else []
    with suppress(RuntimeError):  # A user without a home.
        places.append(state_folder())
    return [place / "folders" / name for place in places]


def _is_genuine(mark: Path) -> bool:
    with suppress(OSError):
        status = mark.lstat()
        number = str(status.st_ino).encode()
        return system.is_own_file(status) and status.st_size == len(number) and mark.read_bytes() == number
    return False
