"""One resume by several ranks. Rank 0 chooses the step, and no rank changes its state until all have their bytes.

Each rank reads for itself: from its node's disk, and else from a remote. Only one that has neither asks rank 0.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from casckpt._base.errors import CasckptError
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.coordinator import Restorer, Restorers, Views
from casckpt._distributed.group import Group
from casckpt._distributed.indexes import Indexes, indexes_of, parsed_packs, split_ids, take_indexes
from casckpt._distributed.relay import RelayedBackend, relaying
from casckpt._distributed.shares import as_flat_arrays
from casckpt._distributed.table_view import TableView
from casckpt._distributed.topology import RankTopology, first_ranks
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import INLINE_SIZE, Blob, Contents
from casckpt._format.names import ManifestName
from casckpt._format.tables import Root, is_root, parse_root, seal_root
from casckpt._store.copy.difference import send_contents
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.history import History
from casckpt._store.history.parts import commit_in_parts, parse_record_row, record_row
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.index import Findings
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WriteSession, write

FEW_PACKS = 64
"""Up to here, each rank reads all of a step's indexes."""

_ManifestAddress = tuple[str | None, str]
"""A remote's URL, or None for a rank's own store, and the path of a manifest there."""


def resume_together(
    group: Group,
    own: Restorer,
    local: Repository,
    is_fork: bool,
    topologies: Sequence[RankTopology],
    views: Views,
    choose: Callable[[Restorers], int],
) -> int:
    """Collective. Rank 0 calls `choose`, and the others do as it asks. Returns what that returns."""
    with ExitStack() as relay, group.barrier():
        rank = _Rank(group, own, local, is_fork, topologies[0], views, relay)
        return group.lead(lambda: choose(_EveryRank(own, rank, topologies)), rank)


class _Rank:
    """What each rank does for itself, rank 0 included."""

    def __init__(
        self,
        group: Group,
        own: Restorer,
        local: Repository,
        is_fork: bool,
        topology: RankTopology,
        views: Views,
        relay: ExitStack,
    ) -> None:
        self.group, self.local, self.relay, self.apply = group, local, relay, own.apply
        self._own, self._is_fork, self._topology, self._views = own, is_fork, topology, views
        self.copy: Copy
        self._contents = Contents()
        self._tables: TableView | None = None
        self._knows_its_packs = False

    def newest(self, run: str, after: int, authors: list[str]) -> tuple[int, str] | None:
        """Returns the id of a step that this node has a part of, and that rank 0 does not know."""
        with suppress(CasckptError):
            for checkpoint in History.listed(self.local, run).checkpoints[-1:]:
                if checkpoint.sequence > after and checkpoint.author not in authors and checkpoint.in_parts:
                    return checkpoint.id
        return None

    def manifest(self, run: str, sequence: int, author: str) -> list[Any]:
        """Returns that step's record and body. Its tables stay here."""
        checkpoint = History(run).updated(self.local).with_id((sequence, author))
        assert checkpoint
        record, body = self.local.record(name := checkpoint.copies[0].name), self.local.body(name)
        sealed = seal_root(replace(body, tables=())) if isinstance(body, Root) else seal_body(body)
        return [record_row(replace(record, tags=checkpoint.tag_marks)), sealed]

    def locate(self, places: list[_ManifestAddress]) -> int | None:
        """Returns the number of the first place where this rank can read the manifest by itself."""
        local = self.local
        for number, (url, path) in enumerate(places):
            with suppress(CasckptError):
                repo = self._views(url) if url else local
                if repo and path in repo.backend.list(path.rpartition("/")[0] + "/"):
                    self.copy = Copy(repo, _parsed(path))
                    return number
        url, path = places[0]
        backend = RelayedBackend(self.group.connection, url or local.url)
        relayed = self.relay.enter_context(closing(Repository(backend, local.threads, findings=Findings())))
        self.copy = Copy(relayed, _parsed(path))
        return None

    def plan(self) -> bool:
        """Returns whether it has to plan again, with more tables."""
        root, self._knows_its_packs = self.copy.repo.root(self.copy.name), False
        # On another number of ranks, only all the tables can tell what differed between the ranks.
        is_alike = root and root.ranks == self.group.size
        self._tables = TableView(self.copy, root, self.local, self.group.rank) if root and is_alike else None
        self._contents = self._tables.contents() if self._tables else self.copy.repo.contents(self.copy.name)
        self._own.plan(self._contents)
        return bool(self._tables and self._tables.include(self._own.missing_extents()))

    @property
    def has_tables(self) -> bool:
        return self._tables is not None

    def plan_again(self) -> None:
        # Its copy may have no tables, though another rank's has.
        self._own.plan(self._tables.contents() if self._tables else self._contents)

    def read_indexes(self, paths: list[str]) -> Indexes:
        source = self.copy.repo
        source.assume_packs(parsed_packs(paths))
        source.read_indexes()
        return indexes_of(source, source.index.read)

    def needs(self) -> bytes | None:
        """The ids of its chunks. None if those are most of the step, whose indexes it then has to read anyway."""
        blobs, (source, name) = self._own.needed_blobs(), self.copy
        if sum(blob.size for blob in blobs) > source.record(name).plain_size / 2:
            return None
        return b"".join(chunk for blob in blobs for chunk in blob.ids)

    def use(self, indexes: Indexes) -> None:
        self.copy.repo.assume_packs([])
        take_indexes(self.copy.repo, indexes)
        self._knows_its_packs = True

    def pull(self, is_first_round: bool) -> bool:
        """Copies what this rank needs onto its node. Returns False if the disk would not take it.

        In the first round the node's ranks take turns by hash, so a chunk that all of them need is fetched once.
        """
        (source, name), topology = self.copy, self._topology
        blobs = self._own.needed_blobs()
        if self._tables:
            self._tables.read_indexes(blobs)
        if is_first_round:
            blobs = [
                Blob(blob.name, blob.dtype, size, stored=chunk)
                for blob in (blobs if topology.ranks_on_node > 1 else ())
                for chunk, _, size in blob.chunks()
                if size > INLINE_SIZE
                and int.from_bytes(chunk[:4], "little") % topology.ranks_on_node == topology.local_rank
            ]
        if source is self.local or isinstance(source.backend, RelayedBackend):
            return True
        keeps_the_step = is_first_round and topology.leads_another_node and not self._is_fork and not name.partial

        def work(writer: WriteSession) -> None:
            self.local.read_indexes()
            reader = ChunkReader([source if self._knows_its_packs or self._tables else self.copy])
            send_contents(reader, writer, as_flat_arrays(blobs, {}), Bases(keeps_everything=True), pulling=True)

        try:
            if keeps_the_step and not source.root(name):
                commit_in_parts(self.local, source.record(name), self._contents)
            if blobs:
                write(self.local, work)
        except CasckptError:  # `fetch` reads the rest straight from the remote, and reports what is wrong there.
            return False
        return True

    def fetch(self) -> None:
        self._own.fetch(self.copy, None if self.copy.repo is self.local else self.local)


class _EveryRank(Restorers):
    """On rank 0. All ranks do each thing at the same time, as `state_dict` may be collective."""

    def __init__(self, own: Restorer, rank: _Rank, topologies: Sequence[RankTopology]) -> None:
        super().__init__(own)
        self._group, self._rank, self._topologies = rank.group, rank, topologies
        self._uses_twins = False
        self._readers: list[int] = []
        """The other ranks that read the same copy as this one."""
        self.nodes = topologies[0].nodes

    def fetch_newer_step(self, known: History) -> bool:
        local = self._rank.local
        after = max((checkpoint.sequence for checkpoint in known.checkpoints), default=0)
        # A store that has steps of an author was that one's first, and lacks a later one only if it was removed.
        authors = sorted({copy.name.author for copy in known.copies if copy.repo is local})
        question = dict.fromkeys(first_ranks(self._topologies), (known.run, after, authors))
        found = {tuple(key): rank for rank, key in self._group.ask("newest", question).items() if key}
        # The newest may be a failed save. The node that was first then offers the step before, as it commits last.
        newest = None
        for sequence, author in sorted(found, reverse=True):
            if newest and sequence > newest.highest_seen(author):
                continue
            rank = found[sequence, author]
            row, body = self._group.ask("manifest", {rank: (known.run, sequence, author)})[rank]
            record = parse_record_row(row)
            commit_in_parts(local, record, parse_root(body) if is_root(body) else parse_body(body))
            newest = newest or record
        return bool(found)

    def plan(self, copy: Copy, twins: Sequence[Copy]) -> None:
        self._locate(copy, twins)
        if any(self._on_all("plan")):
            self._on_all("plan_again")

    def pull(self) -> bool:
        source, name = self._rank.copy
        if source is self._rank.local and not self._uses_twins and not source.root(name):
            return True
        if source is not self._rank.local and not self._rank.has_tables:
            self._share_indexes()
        return all(self._on_all("pull", True) + self._on_all("pull", False))

    def fetch(self, copy: Copy) -> None:
        if copy != self._rank.copy:
            self._locate(copy, [self._rank.copy])
        try:
            self._on_all("fetch")
        except LostRankError:
            raise
        except CasckptError:
            if not self._uses_twins:
                raise
            # The remote may have failed a rank, while rank 0's own copy is sound.
            self.plan(copy, [])
            self._on_all("fetch")

    def apply(self) -> None:
        self._on_all("apply")

    def _on_all(self, step: str, *arguments: Any) -> list[Any]:
        """Has every rank do that step of `_Rank`, and returns the results."""
        own: list[Any] = []
        others = dict.fromkeys(self._group.connection.peers, arguments)
        theirs = self._group.ask(step, others, lambda: own.append(getattr(self._rank, step)(*arguments)))
        return [*own, *theirs.values()]

    def _share_indexes(self) -> None:
        """The ranks read the step's indexes between them, and each is then given those that it needs."""
        (source, name), ranks = self._rank.copy, self._readers
        if not ranks or len(hints := source.record(name).packs) <= FEW_PACKS:
            return
        source.refresh(manifests=False)
        paths = [pack.path for pack in map(source.index.packs.get, hints) if pack]
        shares = {rank: (paths[at :: len(ranks)],) for at, rank in enumerate(ranks)}
        for indexes in self._group.ask("read_indexes", shares).values():
            take_indexes(source, indexes)
        given = {}
        for rank, needs in self._group.ask("needs", dict.fromkeys(ranks, ())).items():
            chains = list(map(source.index.delta_chain, split_ids(needs or b"")))
            if chains and all(chains):
                given[rank] = (indexes_of(source, {entry.pack.id for chain in chains for entry in chain or ()}),)
        self._group.ask("use", given)

    def _locate(self, copy: Copy, twins: Sequence[Copy]) -> None:
        self._rank.copy = copy
        places = [(None if repo is self._rank.local else repo.url, name.path) for repo, name in (copy, *twins)]
        chosen = self._group.ask("locate", dict.fromkeys(self._group.connection.peers, (places,)))
        self._uses_twins = any(chosen.values())
        self._readers = [rank for rank, number in chosen.items() if number == 0]
        self._rank.relay.close()
        # It stays open: a rank that is short of memory reads again while it restores.
        if blind := [rank for rank, number in chosen.items() if number is None]:
            self._rank.relay.enter_context(relaying(self._group.connection, copy.repo.backend, blind))


def _parsed(path: str) -> ManifestName:
    name = ManifestName.parse(path)
    assert name
    return name
