"""One resume by several ranks. Rank 0 chooses the step, and no rank changes its state until all have their bytes.

Each rank reads for itself: from its node's disk, and else from a remote. Only one that has neither asks rank 0.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from casckpt._base.errors import CasckptError
from casckpt._distributed import messages
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.coordinator import Restorer, Restorers, Views
from casckpt._distributed.group import Group
from casckpt._distributed.relay import RelayedBackend, relaying
from casckpt._distributed.shares import as_flat_arrays
from casckpt._distributed.table_view import TableView
from casckpt._distributed.topology import RankTopology, other_node_leaders
from casckpt._format.contents import INLINE_SIZE, Blob, Contents
from casckpt._format.names import ManifestName
from casckpt._format.tables import Root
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
    """Collective. Rank 0 calls `choose`, whose result all return, and the others do as it asks."""
    with ExitStack() as relay, group.barrier():
        rank = _RankResume(group, own, local, is_fork, topologies[0], views, relay)
        return group.lead(lambda: choose(_RankRestorers(own, rank, topologies)), rank)


@dataclass
class _RankResume:
    """One rank's side of a resume. Its methods are the answers to the questions of rank 0, which calls them too."""

    group: Group
    own: Restorer
    local: Repository
    is_fork: bool
    topology: RankTopology
    views: Views
    relay: ExitStack
    """Closes the relay, through which ranks that cannot reach the step read it."""
    copy: Copy = field(init=False)
    """The manifest that this rank reads from."""
    tables: TableView | None = None
    _contents: Contents = field(default_factory=Contents)
    _knows_its_packs: bool = False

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
        name = checkpoint.copies[0].name
        record, body = self.local.record(name), self.local.body(name)
        sealed = messages.seal_body_or_root(replace(body, tables=()) if isinstance(body, Root) else body)
        return [record_row(replace(record, tags=checkpoint.tag_marks)), sealed]

    def locate(self, places: list[_ManifestAddress]) -> int | None:
        """Chooses the first place where this rank can read the manifest, and returns its number; None for the relay."""
        local = self.local
        for number, (url, path) in enumerate(places):
            with suppress(CasckptError):
                repo = self.views(url) if url else local
                if repo and path in repo.backend.list(path.rpartition("/")[0] + "/"):
                    self.copy = Copy(repo, _manifest_name(path))
                    return number
        url, path = places[0]
        backend = RelayedBackend(self.group.connection, url or local.url)
        relayed = self.relay.enter_context(closing(Repository(backend, local.threads, findings=Findings())))
        self.copy = Copy(relayed, _manifest_name(path))
        return None

    def plan(self) -> bool:
        """Plans the restore. Returns whether it has to plan again, with more tables."""
        root = self.copy.repo.root(self.copy.name)
        self._knows_its_packs = False
        # On another number of ranks, only all the tables can tell what differed between the ranks.
        is_alike = root and root.ranks == self.group.size
        self.tables = TableView(self.copy, root, self.local, self.group.rank) if root and is_alike else None
        self._contents = self.tables.contents() if self.tables else self.copy.repo.contents(self.copy.name)
        self.own.plan(self._contents)
        return bool(self.tables and self.tables.include(self.own.missing_extents()))

    def plan_again(self) -> None:
        """Plans with the tables that `plan` has added. Its copy may have none, though another rank's has."""
        self.own.plan(self.tables.contents() if self.tables else self._contents)

    def read_indexes(self, paths: list[str]) -> messages.Indexes:
        """Reads and returns the indexes of those packs."""
        source = self.copy.repo
        source.assume_packs(messages.parse_packs(paths))
        source.read_indexes()
        return messages.indexes_of(source, source.index.read)

    def needed_chunks(self) -> bytes | None:
        """Returns the ids of its chunks, or None if they are most of the step, whose indexes it has to read anyway."""
        source, name = self.copy
        blobs = self.own.needed_blobs()
        if sum(blob.size for blob in blobs) > source.record(name).plain_size / 2:
            return None
        return b"".join(chunk for blob in blobs for chunk in blob.ids)

    def use_indexes(self, indexes: messages.Indexes) -> None:
        """Takes these for the only packs that it has to read from."""
        self.copy.repo.assume_packs([])
        messages.take_indexes(self.copy.repo, indexes)
        self._knows_its_packs = True

    def pull(self, is_first_round: bool) -> bool:
        """Copies what this rank needs onto its node. Returns False if the disk would not take it.

        In the first round the node's ranks take turns by hash, so a chunk that all of them need is fetched once.
        """
        source, name = self.copy
        blobs = self.own.needed_blobs()
        if self.tables:
            self.tables.read_indexes(blobs)
        if is_first_round:
            blobs = self._own_turn(blobs)
        if source is self.local or isinstance(source.backend, RelayedBackend):
            return True
        keeps_the_step = is_first_round and self.topology.leads_another_node and not self.is_fork and not name.partial

        def work(writer: WriteSession) -> None:
            self.local.read_indexes()
            reader = ChunkReader([source if self._knows_its_packs or self.tables else self.copy])
            send_contents(reader, writer, as_flat_arrays(blobs, {}), Bases(keeps_everything=True), pulling=True)

        try:
            if keeps_the_step and not source.root(name):
                commit_in_parts(self.local, source.record(name), self._contents)
            if blobs:
                write(self.local, work)
        except CasckptError:  # `fetch` reads the rest straight from the remote, and reports what is wrong there.
            return False
        return True

    def _own_turn(self, blobs: list[Blob]) -> list[Blob]:
        """Returns the chunks of these blobs that this rank fetches for its node, each as a blob of its own."""
        ranks, own = self.topology.ranks_on_node, self.topology.local_rank
        if ranks == 1:
            return []
        return [
            Blob(blob.name, blob.dtype, size, stored=chunk)
            for blob in blobs
            for chunk, _, size in blob.chunks()
            if size > INLINE_SIZE and int.from_bytes(chunk[:4], "little") % ranks == own
        ]

    def fetch(self) -> None:
        self.own.fetch(self.copy, None if self.copy.repo is self.local else self.local)

    def apply(self) -> None:
        self.own.apply()


class _RankRestorers(Restorers):
    """Drives all ranks from rank 0. They take each step at the same time, as `state_dict` may be collective."""

    def __init__(self, own: Restorer, rank: _RankResume, topologies: Sequence[RankTopology]) -> None:
        super().__init__(own)
        self._rank, self._group = rank, rank.group
        self._topologies = topologies
        self._uses_twins = False
        """Whether some rank reads another copy than this one does."""
        self._readers: list[int] = []
        """The other ranks that read the same copy as this one."""
        self.nodes = topologies[0].nodes

    def fetch_newer_step(self, known: History) -> bool:
        local = self._rank.local
        after = max((checkpoint.sequence for checkpoint in known.checkpoints), default=0)
        # A store that has steps of an author was that one's first, and lacks a later one only if it was removed.
        authors = sorted({copy.name.author for copy in known.copies if copy.repo is local})
        question = dict.fromkeys(other_node_leaders(self._topologies), (known.run, after, authors))
        found = {tuple(key): rank for rank, key in self._group.ask("newest", question).items() if key}
        # The newest may be a failed save. The node that was first then offers the step before, as it commits last.
        newest = None
        for sequence, author in sorted(found, reverse=True):
            if newest and sequence > newest.highest_seen(author):
                continue
            rank = found[sequence, author]
            row, body = self._group.ask("manifest", {rank: (known.run, sequence, author)})[rank]
            record = parse_record_row(row)
            commit_in_parts(local, record, messages.parse_body_or_root(body))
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
        if source is not self._rank.local and not self._rank.tables:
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
        """Has every rank do that step of `_RankResume`, and returns the results."""
        own: list[Any] = []
        others = dict.fromkeys(self._group.connection.peers, arguments)
        theirs = self._group.ask(step, others, lambda: own.append(getattr(self._rank, step)(*arguments)))
        return [*own, *theirs.values()]

    def _share_indexes(self) -> None:
        """The ranks read the step's indexes between them, and each is then given those that it needs."""
        source, name = self._rank.copy
        ranks = self._readers
        if not ranks or len(hints := source.record(name).packs) <= FEW_PACKS:
            return
        source.refresh(manifests=False)
        paths = [pack.path for pack in map(source.index.packs.get, hints) if pack]
        shares = {rank: (paths[at :: len(ranks)],) for at, rank in enumerate(ranks)}
        for indexes in self._group.ask("read_indexes", shares).values():
            messages.take_indexes(source, indexes)
        given = {}
        for rank, needs in self._group.ask("needed_chunks", dict.fromkeys(ranks, ())).items():
            chains = list(map(source.index.delta_chain, messages.split_ids(needs or b"")))
            if chains and all(chains):
                given[rank] = (
                    messages.indexes_of(source, {entry.pack.id for chain in chains for entry in chain or ()}),
                )
        self._group.ask("use_indexes", given)

    def _locate(self, copy: Copy, twins: Sequence[Copy]) -> None:
        """Has each rank choose a copy to read, and opens the relay for those that can reach none."""
        self._rank.copy = copy
        places = [(None if repo is self._rank.local else repo.url, name.path) for repo, name in (copy, *twins)]
        chosen = self._group.ask("locate", dict.fromkeys(self._group.connection.peers, (places,)))
        self._uses_twins = any(chosen.values())
        self._readers = [rank for rank, number in chosen.items() if number == 0]
        self._rank.relay.close()
        # It stays open: a rank that is short of memory reads again while it restores.
        if blind := [rank for rank, number in chosen.items() if number is None]:
            self._rank.relay.enter_context(relaying(self._group.connection, copy.repo.backend, blind))


def _manifest_name(path: str) -> ManifestName:
    name = ManifestName.parse(path)
    assert name
    return name
