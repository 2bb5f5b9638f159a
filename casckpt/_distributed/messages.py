"""Turns indexes, manifests and chunk ids into values that ranks can send each other, and back."""

from collections.abc import Iterable
from typing import Any

from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import ID_SIZE, Contents
from casckpt._format.names import PackName
from casckpt._format.pack import entries_from, index_rows
from casckpt._format.tables import Root, is_root, parse_root, seal_root
from casckpt._store.repo.repo import Repository

Indexes = list[Any]
"""The path of each pack, and the rows of its index. They are passed on so that no two ranks read one from a remote."""


def indexes_of(repo: Repository, pack_ids: Iterable[str]) -> Indexes:
    """Returns the indexes of packs that this rank has read or written."""
    index = repo.index
    return [[index.packs[key].path, index_rows(index.read[key].entries)] for key in sorted(pack_ids)]


def take_indexes(repo: Repository, indexes: Indexes) -> list[PackName]:
    """Adds another rank's indexes to the repository's own, and returns their packs."""
    packs = parse_packs(path for path, _ in indexes)
    for pack, (_, rows) in zip(packs, indexes, strict=True):
        repo.note_pack(pack, entries_from(pack, rows))
    return packs


def parse_packs(paths: Iterable[str]) -> list[PackName]:
    return [pack for pack in map(PackName.parse, paths) if pack]


def split_ids(joined: bytes) -> list[bytes]:
    return [joined[at : at + ID_SIZE] for at in range(0, len(joined), ID_SIZE)]


def seal_body_or_root(body: Contents | Root) -> bytes:
    return seal_root(body) if isinstance(body, Root) else seal_body(body)


def parse_body_or_root(sealed: bytes) -> Contents | Root:
    return parse_root(sealed) if is_root(sealed) else parse_body(sealed)
