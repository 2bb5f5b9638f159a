"""What one rank reads of a step with tables, when as many ranks resume as saved it."""

from collections.abc import Iterable
from dataclasses import replace

from casckpt._base.errors import DamagedError, UsageError
from casckpt._format.contents import Blob, Contents, Ranks
from casckpt._format.merge import merge_ranks
from casckpt._format.tables import Extent, Root
from casckpt._state.ranks import for_rank
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.history import History
from casckpt._store.history.parts import open_root
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import read_tables


class TableView:
    """Reads a step's tables as they are needed, starting with the rank's own and the samples, such as rank 0's."""

    def __init__(self, copy: Copy, root: Root, local: Repository, rank: int) -> None:
        self._copy, self._root = copy, root
        self._local, self._rank = local, rank
        self._tables = {table.rank: (copy, table) for table in root.tables}
        """Those that this rank can read, by rank, each with the copy of the step that has it."""
        name = copy.name
        here = History.listed(local, name.run).with_id((name.sequence, name.author)) if copy.repo is not local else None
        if len(root.tables) < root.ranks and here and (opened := open_root(here)):  # Those of this rank's own node.
            self._tables |= {table.rank: (opened[0], table) for table in opened[1].tables}
        if not self._tables.keys() >= {0, rank}:
            # No `LostPartError`: another node may have it, so the run must not start over.
            raise DamagedError(f"step {name.step} was saved in parts, and rank {rank} is not on the node that it was")
        self._read: dict[int, Contents] = {}
        self._add({0, rank, *root.samples})
        if self._read[0].tree in (None, {}):  # Then the state is inside the files, which any rank may have saved.
            self._add(self._tables)

    def contents(self) -> Contents:
        """Returns the step as this rank has to restore it. A sharded tensor has only the pieces of the tables read."""
        ranks = sorted(self._read)
        try:
            merged = merge_ranks([self._read[rank] for rank in ranks], are_all=False)
        except UsageError as error:
            raise self._copy.repo.explain(self._copy.name, DamagedError(str(error))) from None
        at = ranks.index(self._rank)
        rng = merged.rng.values[at] if isinstance(merged.rng, Ranks) else merged.rng
        return replace(merged, tree=for_rank(merged.tree, at), rng=rng)

    def include(self, wanted: list[Extent]) -> bool:
        """Also reads the tables that may have pieces of these boxes. Returns whether there were any more."""
        tables = tuple(table for _, table in self._tables.values())
        return bool(wanted) and self._add(replace(self._root, tables=tables).ranks_holding(wanted))

    def read_indexes(self, needed: list[Blob]) -> None:
        """Reads the indexes of the packs that these blobs were in, which spares reading all of the step's."""
        source = self._copy.repo
        chunks = {chunk for blob in needed for chunk in blob.ids}
        packs = [
            pack
            for rank, contents in self._read.items()
            if any(not chunks.isdisjoint(blob.ids) for blob in contents.blobs())
            for pack in self._tables[rank][1].packs
        ]
        if source is self._local:
            source.refresh(manifests=False)
        else:
            source.assume_packs(packs)
        source.read_indexes(pack.id for pack in packs)

    def _add(self, ranks: Iterable[int]) -> bool:
        """Reads those ranks' tables. Returns whether any had not been read."""
        new = (self._tables.keys() & ranks) - self._read.keys()
        for rank in new:
            copy, table = self._tables[rank]
            (self._read[rank],) = read_tables(*copy, [table])
        return bool(new)
