"""Passes packs' indexes between ranks, so that each is read from a remote once at most, and not once by every rank."""

from collections.abc import Iterable
from typing import Any

from casckpt._format.contents import ID_SIZE
from casckpt._format.names import PackName
from casckpt._format.pack import entries_from, index_rows
from casckpt._store.repo.repo import Repository

Indexes = list[Any]
"""The path of each pack, and the rows of its index."""


def indexes_of(repo: Repository, pack_ids: Iterable[str]) -> Indexes:
    index = repo.index
    return [[index.packs[key].path, index_rows(index.read[key].entries)] for key in sorted(pack_ids)]


def take_indexes(repo: Repository, indexes: Indexes) -> list[PackName]:
    packs = parsed_packs(path for path, _ in indexes)
    for pack, (_, rows) in zip(packs, indexes, strict=True):
        repo.note_pack(pack, entries_from(pack, rows))
    return packs


def parsed_packs(paths: Iterable[str]) -> list[PackName]:
    return [pack for pack in map(PackName.parse, paths) if pack]


def split_ids(joined: bytes) -> list[bytes]:
    return [joined[at : at + ID_SIZE] for at in range(0, len(joined), ID_SIZE)]
