"""The body of a step with very many shards: each rank writes a table of its own, and a small root lists the tables.

A table is one rank's body, alone in a pack. `merge.py` joins tables into the step's contents.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from casckpt._format.contents import ID_SIZE, MAX_DIMENSIONS, Contents
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.frame import Frame, list_of, natural, require, typed
from casckpt._format.merge import is_sharded
from casckpt._format.names import PackName

ROOT = Frame("manifest", b"CASCKPTR", 256 << 20)

Shape = tuple[int, ...]


class Extent(NamedTuple):
    """A box in a tensor of the shape `whole`. A rank's shards of thousands of tensors share a few of these."""

    whole: Shape
    start: Shape
    shape: Shape

    def overlaps(self, other: "Extent") -> bool:
        sides = zip(self.start, self.shape, other.start, other.shape, strict=False)
        return self.whole == other.whole and all(max(a, b) < min(a + n, b + m) for a, n, b, m in sides)


class Table(NamedTuple):
    """What a root says of one rank's table."""

    rank: int
    pack: PackName
    """The pack that holds the table, and nothing else."""
    chunks: tuple[bytes, ...]
    """The ids of the table's own bytes."""
    packs: tuple[PackName, ...]
    """Where the chunks that it names were when it was written, with their delta chains."""
    extents: tuple[Extent, ...]


@dataclass(frozen=True)
class Root:
    """The body of a step that has tables. It lists them."""

    ranks: int
    tables: tuple[Table, ...]
    """The tables in the order of the ranks. A node's own store has only those of its ranks."""
    samples: tuple[int, ...]
    """Ranks whose tables, between them, show the structure of every rank's."""
    plain_size: int
    """The size of the whole step as plain files."""

    @cached_property
    def pack_ids(self) -> frozenset[str]:
        """All the packs that the tables and their chunks were in."""
        return frozenset(pack.id for table in self.tables for pack in (table.pack, *table.packs))

    def table_of(self, rank: int) -> Table | None:
        return next((table for table in self.tables if table.rank == rank), None)

    def ranks_holding(self, wanted: Iterable[Extent]) -> set[int]:
        """Returns the ranks whose tables may have a piece of any of these boxes."""
        boxes = set(wanted)
        return {table.rank for table in self.tables if any(box.overlaps(own) for own in table.extents for box in boxes)}


def extents_of(contents: Contents) -> tuple[Extent, ...]:
    """Returns each distinct box among one rank's shards."""
    sharded = filter(is_sharded, contents.tensors())
    extents = (Extent(tensor.shape, piece.start, piece.shape) for tensor in sharded for piece in tensor.pieces)
    return tuple(dict.fromkeys(extents))


def plain_size_of(contents: Contents) -> int:
    """Returns `contents.plain_size`, but of a sharded tensor it counts only this rank's pieces."""
    size = contents.plain_size
    for tensor in filter(is_sharded, contents.tensors()):
        size += sum(math.prod(piece.shape) for piece in tensor.pieces) * ITEM_SIZES[tensor.dtype] - tensor.nbytes
    return size


def is_root(body: bytes) -> bool:
    return body.startswith(ROOT.magic)


def seal_root(root: Root) -> bytes:
    tables = list(map(table_row, root.tables))
    return ROOT.seal({"ranks": root.ranks, "tables": tables, "samples": root.samples, "plain_size": root.plain_size})


def parse_root(body: bytes) -> Root:
    return ROOT.open(body, lambda value: _root(typed(value, dict)))


def table_row(table: Table) -> list[object]:
    """Returns the table's entry as plain values, for a root or for a message between ranks."""
    packs = [pack.path for pack in table.packs]
    extents = [list(map(list, extent)) for extent in table.extents]
    return [table.rank, table.pack.path, b"".join(table.chunks), packs, extents]


def parse_table_row(row: object) -> Table:
    """Undoes `table_row`."""
    rank, pack, ids, packs, extents = typed(row, list)
    require(typed(ids, bytes) and len(ids) % ID_SIZE == 0, "a table's chunks")
    chunks = tuple(ids[at : at + ID_SIZE] for at in range(0, len(ids), ID_SIZE))
    return Table(natural(rank), _pack(pack), chunks, tuple(list_of(_pack, packs)), tuple(list_of(_extent, extents)))


def _root(value: dict[str, Any]) -> Root:
    ranks = natural(value["ranks"])
    tables, samples = list_of(parse_table_row, value["tables"]), list_of(natural, value["samples"])
    numbers = [table.rank for table in tables]
    require(ranks and numbers == sorted(set(numbers)) and max([0, *numbers, *samples]) < ranks, "its ranks")
    # Or a small root could have a reader parse one large table again and again.
    require(len({table.pack.id for table in tables}) == len(tables), "two tables share a pack")
    return Root(ranks, tuple(tables), tuple(samples), natural(value["plain_size"]))


def _pack(path: object) -> PackName:
    if not (pack := PackName.parse(typed(path, str))):
        raise ValueError("a pack's name")
    return pack


def _extent(row: object) -> Extent:
    whole, start, shape = (tuple(list_of(natural, numbers)) for numbers in typed(row, list))
    require(len(whole) == len(start) == len(shape) <= MAX_DIMENSIONS, "an extent's dimensions")
    return Extent(whole, start, shape)
