"""Tombstones: a collector's announcement of the packs that it is about to delete.

A few packs fit in the name of an empty object, which can be made on a full disk. More go in the object's content, and
its name then gives the range of their ids.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.frame import Frame, require, typed
from casckpt._format.names import OBJECT_ID

PACKS_IN_A_NAME = 6
MOST_PACKS = 250_000
"""The most packs in one tombstone, so that it stays below the frame's limit."""

_FRAME = Frame("tombstone", b"CASCKPTd", 16 << 20)
_EMPTY = re.compile(rf"doomed/[0-9a-f]{{12}}((?:-{OBJECT_ID})+)")
_WITH_CONTENT = re.compile(rf"doomed/[0-9a-f]{{12}}-({OBJECT_ID})-({OBJECT_ID})\.bin")


class Tombstone(NamedTuple):
    """The name of a tombstone, and the packs that it announces."""

    path: str
    packs: frozenset[str] | None
    """Their ids, or None if the content is damaged."""

    def among(self, pack_ids: Collection[str]) -> set[str]:
        """Returns those of `pack_ids` that it names. A damaged one may have named any in its range."""
        if self.packs is not None:
            return {pack_id for pack_id in self.packs if pack_id in pack_ids}
        first, last = _range_of(self.path)
        return {pack_id for pack_id in pack_ids if first <= pack_id <= last}


def seal_tombstone(pack_ids: Collection[str]) -> tuple[Tombstone, list[bytes]]:
    """Returns a tombstone under a new name, and its content."""
    ids = sorted(pack_ids)
    start = f"doomed/{secrets.token_hex(6)}"
    if len(ids) <= PACKS_IN_A_NAME:
        return Tombstone("-".join([start, *ids]), frozenset(ids)), []
    path = f"{start}-{ids[0]}-{ids[-1]}.bin"
    return Tombstone(path, frozenset(ids)), [_FRAME.seal([path, ids])]


def parse_tombstone(path: str, data: bytes) -> Tombstone:
    def parse(value: object) -> Tombstone:
        own_path, ids = typed(value, list)
        require(own_path == path, "it belongs under another name")
        first, last = _range_of(path)
        require(all(first <= typed(pack_id, str) <= last for pack_id in typed(ids, list)), "a pack is out of its range")
        return Tombstone(path, frozenset(ids))

    return _FRAME.open(data, parse)


def read_tombstones(
    listed: Iterable[str], known: Mapping[str, Tombstone], get: Callable[[str, int, int], bytes]
) -> dict[str, Tombstone]:
    """Returns the listed tombstones by path, and reads those that are not `known`. List the packs only afterwards."""
    found = {}
    for path in listed:
        if path in known and known[path].packs is not None:
            found[path] = known[path]
        elif match := _EMPTY.fullmatch(path):
            found[path] = Tombstone(path, frozenset(match[1][1:].split("-")))
        elif _WITH_CONTENT.fullmatch(path):
            try:
                found[path] = parse_tombstone(path, get(path, 0, _FRAME.limit + 1))
            except NotFoundError:
                continue  # It was deleted after its packs, so the next listing shows none of them.
            except DamagedError:
                found[path] = Tombstone(path, None)
    return found


def _range_of(path: str) -> tuple[str, str]:
    match = _WITH_CONTENT.fullmatch(path)
    assert match
    return match[1], match[2]
