"""One save by several ranks. Each stores or names its own chunks; then rank 0 joins them, and commits last.

Without shards, rank 0's store gets the whole step: the others name their chunks, and send those that it lacks. Other
nodes also keep a share of the replicated state, so that their ranks can help to push it.

With shards, each rank writes its own chunks, into the store of its node and under the lease of that node's leader. If
they are few, rank 0 merges one body. If they are many, each rank also writes its table, and rank 0 only checks that the
tables fit together.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from casckpt._base.errors import CasckptError, NoSpaceError
from casckpt._codec.finiteness import flaws_in
from casckpt._distributed.group import Group
from casckpt._distributed.messages import parse_body_or_root, seal_body_or_root
from casckpt._distributed.outline import Outline, is_tiled, outline_of, samples_among
from casckpt._distributed.shared_lease import guest_writer, serials_of, trust_guests
from casckpt._distributed.topology import RankTopology, other_node_leaders
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer, Contents, File, LiveBlob
from casckpt._format.merge import merge_ranks
from casckpt._format.precision import may_keep_shards_exact, with_exact, with_exact_shards
from casckpt._format.record import Record
from casckpt._format.tables import Root, parse_table_row, plain_size_of, table_row
from casckpt._state.replicas import without_replicas
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.parts import commit_in_parts, parse_record_row, record_row, with_chunks_here
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import newest_root, put_table
from casckpt._store.repo.writer import WRITE_ATTEMPTS, LeaseRevokedError, WriteSession, write, write_session

MOST_MERGED_SHARDS = 50_000
_MOST_MERGED_CHUNKS = 4_000_000
"""Times the nodes, as each of them gets the merged body."""
_SENT_AT_A_TIME = 128 << 20

_Bodies = dict[int, Contents | Root]
"""What each node is to commit, by its leader."""


class _BodyReport(NamedTuple):
    """What a rank tells rank 0 of its share of a step with one body."""

    added: int
    body: bytes
    has_stored_replicas: bool = False


class _TableReport(NamedTuple):
    """What a rank tells rank 0 of the table that it has written."""

    added: int
    table: list[Any]
    outline: Outline
    paths: list[str]
    plain_size: int


@dataclass
class RankSave:
    """One rank's side of a save. `body`, `read_blobs`, `check_files` and `commit` are its answers to rank 0."""

    group: Group
    repo: Repository
    run: str
    draft: Draft
    bases: Bases
    merge: Callable[[list[Contents]], Contents] | None
    topologies: Sequence[RankTopology]
    """Rank 0 has all, and any other rank only its own."""
    is_sharded: bool
    stored: Contents = field(default_factory=Contents)
    """What this rank's next save can build on."""
    _committer: WriteSession | None = None
    """The writer that commits the step on this node, if this rank leads it."""

    def save(self, lineage: Lineage | None) -> int:
        """Collective. Stores the draft, and returns its sequence number. Only rank 0 has a `lineage`.

        If a collector has taken any rank for dead, all start again.
        """
        for attempts_left in reversed(range(WRITE_ATTEMPTS)):
            try:
                with self.group.barrier():
                    return self._attempt(lineage)
            except LeaseRevokedError:
                if not attempts_left:
                    raise
            except NoSpaceError as error:
                raise lineage.explain_lack_of_space(error, self.draft) if lineage else error from None
        raise AssertionError

    def _attempt(self, lineage: Lineage | None) -> int:
        repo, draft = self.repo, self.draft
        record = lineage.next_record(repo, draft) if lineage else None
        with ExitStack() as sessions:
            commits = lineage or (draft.in_parts and self.topologies[0].leads_another_node)
            self._committer = writer = sessions.enter_context(write_session(repo)) if commits else None
            report = self._store_shards() if self.is_sharded else self._store_or_name_chunks()
            reports = self.group.gather(report)

            def join_and_commit() -> int:
                assert lineage and record and writer
                if isinstance(report, _TableReport):
                    contents, bodies = self._join_tables([_TableReport(*each) for each in reports])
                else:
                    contents, bodies = self._join_bodies(writer, [_BodyReport(*each) for each in reports[1:]])
                writer.added += sum(added for added, *_ in reports[1:])
                examined = lineage.examined(record, draft, contents)
                self._commit_on_other_nodes(examined, bodies)
                committed = lineage.commit_record(writer, with_chunks_here(repo, examined, bodies[0]), bodies[0])
                writer.finish()
                lineage.advance(committed, draft, repo.url)
                return committed.sequence

            return self.group.lead(join_and_commit, self)

    def _store_or_name_chunks(self) -> _BodyReport | None:
        """Does this rank's work on a step without shards: rank 0 stores its chunks, and the others hash theirs."""
        draft = self.draft
        if self._committer:
            self.repo.read_indexes()
            self.stored = draft.store(self.bases, self._committer)
            return None
        live = without_replicas(draft.rounded).blobs()
        hashed = map(_hashed, live) if draft.reads_devices else self.repo.workers.map(_hashed, live)
        contents = draft.rounded.with_blobs(dict(zip(live, hashed, strict=True)))
        self.stored = without_replicas(contents)
        if contents.live_blobs():  # Its share of the replicas.
            with suppress(CasckptError):  # Rank 0 has them too, so a push is only slower.
                self.stored = write(self.repo, partial(self._store, contents, None))
                return _BodyReport(0, self.body(), has_stored_replicas=True)
        return _BodyReport(0, self.body())

    def _store_shards(self) -> _BodyReport | _TableReport | None:
        """Collective. Stores this rank's chunks on its node, and its table if the step has tables."""
        group, repo = self.group, self.repo
        live, has_tables, lease = self._agree_on_layout()
        with ExitStack() as guest:
            if not (writer := self._committer):
                repo.refresh(run=self.run)
                writer = guest.enter_context(guest_writer(repo, lease, serials_of(group.rank, group.size)))
            # On a disk that thousands of ranks share, each reads only the indexes of its own last packs.
            root = newest_root(repo, self.run) if has_tables else None
            last = root and root.table_of(group.rank)
            self.stored = own = self._store(live, [pack.id for pack in last.packs] if last else None, writer)
            self.check_files()
            writer.flush()
            if has_tables:
                table = table_row(put_table(writer, group.rank, own))
                paths = [file.path for file in own.files]
                return _TableReport(writer.added, table, outline_of(own), paths, plain_size_of(own))
            return _BodyReport(writer.added, self.body()) if group.rank else None

    def _store(self, live: Contents, known_packs: list[str] | None, writer: WriteSession) -> Contents:
        draft = self.draft
        self.repo.read_indexes(known_packs)
        return store_blobs(writer, live, self.bases, is_snapshot=draft.is_snapshot, reads_devices=draft.reads_devices)

    def _agree_on_layout(self) -> tuple[Contents, bool, str]:
        """Collective. Returns what this rank is to store, whether the step has tables, and its node's lease."""
        draft, group = self.draft, self.group
        blobs = without_replicas(draft.rounded).blobs()
        chunk_count = sum(-(-blob.size // CHUNK_SIZE) for blob in blobs)
        # A tensor stays exact if any rank's shard of it is past the range of the narrower type.
        exact = with_exact_shards(draft.rounded) if may_keep_shards_exact(draft.precision) else []
        answers = group.gather([self._committer and self._committer.lease.writer, len(blobs), chunk_count, exact])
        exact, has_tables, lease = group.scatter(self._choose_layout(answers) if answers else [])
        live = with_exact(draft.contents, draft.rounded, exact)
        return without_replicas(live) if has_tables else live, has_tables, lease

    def _choose_layout(self, answers: list[Any]) -> list[Any]:
        """Returns for each rank the tensors that stay exact, whether the step has tables, and its node's lease."""
        leases, shard_counts, chunk_counts, exact = zip(*answers, strict=True)
        leaders = self._leaders()
        paths = sorted(set().union(*exact))
        is_large = sum(shard_counts) > MOST_MERGED_SHARDS or sum(chunk_counts) * len(set(leaders)) > _MOST_MERGED_CHUNKS
        # A reader joins tables by the format's own rules, so no other `merge` can have them.
        return [[paths, is_large and not self.merge, leases[leader]] for leader in leaders]

    def _leaders(self) -> list[int]:
        """Returns for each rank the leader of its node. Unless a sharded step goes in parts, all share one store."""
        if self.is_sharded and not self.draft.in_parts:
            return [0] * self.group.size
        by_node = [0, *other_node_leaders(self.topologies)]
        return [by_node[topology.node] for topology in self.topologies]

    def _join_bodies(self, writer: WriteSession, reports: list[_BodyReport]) -> tuple[Contents, _Bodies]:
        """Merges the bodies of the other ranks with rank 0's. Returns the result, and what each node commits."""
        theirs = [parse_body(report.body, one_rank=True) for report in reports]
        contents = (self.merge or merge_ranks)([without_replicas(self.stored), *theirs])
        leaders = self._leaders()
        if self.is_sharded:
            trust_guests(writer)
        else:
            self.stored = contents = self._fetch_lacking(writer, contents, theirs)
            leaders = [0, *(leaders[rank] for rank, report in enumerate(reports, 1) if report.has_stored_replicas)]
        return contents, dict.fromkeys(leaders, contents)

    def _fetch_lacking(self, writer: WriteSession, merged: Contents, theirs: list[Contents]) -> Contents:
        """Stores the other ranks' blobs that `merged` needs and the store lacks."""
        owners = {blob: (rank, at) for rank, one in enumerate(theirs, 1) for at, blob in enumerate(one.blobs())}
        writer.flush()
        lacking = (
            blob
            for blob in merged.blobs()
            if blob in owners and not all(chunks.can_rely_on(writer.repo, chunk) for chunk in blob.ids)
        )
        for batch in chunks.batched(lacking, lambda blob: blob.size, _SENT_AT_A_TIME):
            by_rank = defaultdict(list)
            for blob in batch:
                by_rank[owners[blob][0]].append(blob)
            asked = {rank: [[owners[blob][1] for blob in blobs]] for rank, blobs in by_rank.items()}
            received = {
                blob: LiveBlob(blob.name, blob.dtype, blob.size, partial(_chunk_at, data))
                for rank, sent in self.group.ask("read_blobs", asked).items()
                for blob, data in zip(by_rank[rank], sent, strict=True)
            }
            merged = store_blobs(writer, merged.with_blobs(received), self.bases)
            writer.flush()
        self.group.ask("check_files", {rank: () for rank, one in enumerate(theirs, 1) if one.files})
        return merged

    def _join_tables(self, reports: list[_TableReport]) -> tuple[Contents, _Bodies]:
        """Checks that the tables can be merged. Returns enough of the step to judge its health, and the roots."""
        outlines = [Outline(*report.outline) for report in reports]
        samples = samples_among(outlines)
        contents = merge_ranks(self._contents_of(samples), are_all=False)
        if not is_tiled(outlines, contents):
            # Replicas that differ cover a tensor twice. Anything else is refused here.
            samples = list(range(self.group.size))
            contents = merge_ranks(self._contents_of(samples))
        # The names of the other ranks' files show whether one is missing from the step.
        unread = {path for report in reports for path in report.paths} - {file.path for file in contents.files}
        contents = replace(contents, files=[*contents.files, *(File(path) for path in sorted(unread))])
        tables = defaultdict(list)
        for leader, report in zip(self._leaders(), reports, strict=True):
            tables[leader].append(parse_table_row(report.table))
        root = Root(self.group.size, (), tuple(samples), sum(report.plain_size for report in reports))
        return contents, {leader: replace(root, tables=tuple(own)) for leader, own in tables.items()}

    def _contents_of(self, ranks: list[int]) -> list[Contents]:
        """Returns what those ranks have stored. The first of them is this one."""
        bodies = self.group.ask("body", dict.fromkeys(ranks[1:], ()))
        return [self.stored, *(parse_body(body, one_rank=True) for body in bodies.values())]

    def _commit_on_other_nodes(self, record: Record, bodies: _Bodies) -> None:
        """Has each other node commit the step, to hold on to its chunks."""
        others = {rank: body for rank, body in bodies.items() if rank}
        # Roots differ from node to node, while a merged body is the same on all, and is sealed once.
        distinct = {id(body): body for body in others.values()}
        sealed = {key: seal_body_or_root(body) for key, body in distinct.items()}
        row = record_row(record)
        self.group.ask("commit", {rank: (row, sealed[id(body)]) for rank, body in others.items()})

    def body(self) -> bytes:
        """Returns what this rank has stored or named, without the replicas."""
        return seal_body(without_replicas(self.stored))

    def read_blobs(self, numbers: list[int]) -> list[list[Buffer]]:
        """Returns the plain chunks of those blobs of `body`."""
        live = without_replicas(self.draft.rounded).blobs()
        return [list(_chunks_of(live[number])) for number in numbers]

    def check_files(self) -> None:
        """Raises if a file of this rank has changed while it was read."""
        self.draft.check_files()

    def commit(self, row: list[Any], sealed: bytes) -> None:
        """Commits the step in this node's store."""
        record, body = parse_record_row(row), parse_body_or_root(sealed)
        if not (writer := self._committer):
            with suppress(CasckptError):  # It has only replicas.
                commit_in_parts(self.repo, record, body)
            return
        if isinstance(body, Contents):
            trust_guests(writer)
        writer.commit(with_chunks_here(self.repo, record, body), body)
        writer.finish()


def _chunks_of(blob: LiveBlob) -> Iterator[Buffer]:
    return (blob.read(offset, min(CHUNK_SIZE, blob.size - offset)) for offset in range(0, blob.size, CHUNK_SIZE))


def _hashed(blob: LiveBlob) -> Blob:
    """Returns the blob as it would be stored."""
    stored, flaws = [], 0
    for plain in _chunks_of(blob):
        stored.append(bytes(plain) if blob.size <= INLINE_SIZE else chunks.chunk_id(plain))
        flaws |= flaws_in(plain, blob.dtype)
    return Blob(blob.name, blob.dtype, blob.size, stored=b"".join(stored), flaws=flaws)


def _chunk_at(data: list[bytes], offset: int, size: int) -> Buffer:
    return data[offset // CHUNK_SIZE]
