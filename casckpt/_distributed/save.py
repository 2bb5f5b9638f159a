"""One save by several ranks. Each stores or names its own chunks; then rank 0 joins them, and commits last.

Without shards, rank 0's store gets the whole step: the others name their chunks, and send those that it lacks. Other
nodes also keep a share of the replicated state, so that their ranks can help to push it.

With shards, each rank writes its own chunks, into the store of its node and under that node's first rank's lease. If
they are few, rank 0 merges one body. If they are many, each rank also writes its table, and rank 0 only checks that the
tables fit together.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from casckpt._base.errors import CasckptError, NoSpaceError
from casckpt._codec.finiteness import flaws_in
from casckpt._distributed.group import Group
from casckpt._distributed.outline import Outline, is_tiled, outline_of, samples_among
from casckpt._distributed.shared_lease import guest_writer, serials_of, trust_guests
from casckpt._distributed.topology import RankTopology, first_ranks
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer, Contents, File, LiveBlob
from casckpt._format.merge import merge_ranks
from casckpt._format.precision import may_keep_shards_exact, with_exact, with_exact_shards
from casckpt._format.record import Record
from casckpt._format.tables import Root, is_root, parse_root, parse_table_row, plain_size_of, seal_root, table_row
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
"""What each node is to commit, by its first rank."""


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
            has_tables, offers = self._store_shards() if self.is_sharded else (False, self._name_chunks())

            def join_and_commit() -> int:
                assert lineage and record and writer
                contents, bodies = self._join_tables(offers) if has_tables else self._join_bodies(writer, offers)
                writer.added += sum(added for added, *_ in offers[1:])
                examined = lineage.examined(record, draft, contents)
                self._commit_on_other_nodes(examined, bodies)
                committed = lineage.commit_record(writer, with_chunks_here(repo, examined, bodies[0]), bodies[0])
                writer.finish()
                lineage.advance(committed, draft, repo.url)
                return committed.sequence

            return self.group.lead(join_and_commit, self)

    def _name_chunks(self) -> list[Any]:
        """Collective, without shards. Rank 0 stores its chunks, and gets the others' bodies."""
        draft = self.draft
        if self._committer:
            self.repo.read_indexes()
            self.stored = draft.store(self.bases, self._committer)
            return self.group.gather(None)
        live = without_replicas(draft.rounded).blobs()
        hashed = map(_hashed, live) if draft.reads_devices else self.repo.workers.map(_hashed, live)
        contents = draft.rounded.with_blobs(dict(zip(live, hashed, strict=True)))
        self.stored, helps = without_replicas(contents), False
        if contents.live_blobs():  # Its share of the replicas.
            with suppress(CasckptError):  # Rank 0 has them too, so a push is only slower.
                self.stored, helps = write(self.repo, partial(self._store, contents, None)), True
        return self.group.gather([0, self.body(), helps])

    def _store_shards(self) -> tuple[bool, list[Any]]:
        """Collective. Returns whether the step has tables, and on rank 0 what each rank says of what it has stored."""
        group, repo = self.group, self.repo
        live, has_tables, lease = self._agree()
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
                table, paths = table_row(put_table(writer, group.rank, own)), [file.path for file in own.files]
                return True, group.gather([writer.added, table, outline_of(own), paths, plain_size_of(own)])
            return False, group.gather([writer.added, self.body(), False] if group.rank else None)

    def _store(self, live: Contents, known_packs: list[str] | None, writer: WriteSession) -> Contents:
        draft = self.draft
        self.repo.read_indexes(known_packs)
        return store_blobs(writer, live, self.bases, is_snapshot=draft.is_snapshot, reads_devices=draft.reads_devices)

    def _agree(self) -> tuple[Contents, bool, str]:
        """Collective. Returns what this rank is to store, whether there are tables, and its node's lease."""
        draft, group = self.draft, self.group
        blobs = without_replicas(draft.rounded).blobs()
        count = sum(-(-blob.size // CHUNK_SIZE) for blob in blobs)
        # A tensor stays exact if any rank's shard of it is past the range of the narrower type.
        exact = with_exact_shards(draft.rounded) if may_keep_shards_exact(draft.precision) else []
        answers = group.gather([self._committer and self._committer.lease.writer, len(blobs), count, exact])
        exact, has_tables, lease = group.scatter(self._terms(answers) if answers else [])
        live = with_exact(draft.contents, draft.rounded, exact)
        return without_replicas(live) if has_tables else live, has_tables, lease

    def _terms(self, answers: list[Any]) -> list[Any]:
        leases, shards, counts, exact = zip(*answers, strict=True)
        committers, paths = self._committers(), sorted(set().union(*exact))
        is_large = sum(shards) > MOST_MERGED_SHARDS or sum(counts) * len(set(committers)) > _MOST_MERGED_CHUNKS
        # A reader joins tables by the format's own rules, so no other `merge` can have them.
        return [[paths, is_large and not self.merge, leases[committer]] for committer in committers]

    def _committers(self) -> list[int]:
        """Returns for each rank the first of its node. Unless a sharded step goes in parts, all share one store."""
        if self.is_sharded and not self.draft.in_parts:
            return [0] * self.group.size
        by_node = [0, *first_ranks(self.topologies)]
        return [by_node[topology.node] for topology in self.topologies]

    def _join_bodies(self, writer: WriteSession, offers: list[Any]) -> tuple[Contents, _Bodies]:
        theirs = [parse_body(body, one_rank=True) for _, body, _ in offers[1:]]
        contents = (self.merge or merge_ranks)([without_replicas(self.stored), *theirs])
        committers = self._committers()
        if self.is_sharded:
            trust_guests(writer)
        else:
            self.stored = contents = self._fetch_lacking(writer, contents, theirs)
            committers = [0, *(committers[rank] for rank, (*_, helps) in enumerate(offers[1:], 1) if helps)]
        return contents, dict.fromkeys(committers, contents)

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

    def _join_tables(self, offers: list[Any]) -> tuple[Contents, _Bodies]:
        """Returns enough of the step to judge its health, and the roots. It raises unless the tables can be merged."""
        _, rows, sketched, paths, sizes = zip(*offers, strict=True)
        outlines, ranks = [Outline(*outline) for outline in sketched], self.group.size
        samples = samples_among(outlines)
        contents = merge_ranks(self._contents_of(samples), are_all=False)
        if not is_tiled(outlines, contents):
            # Replicas that differ cover a tensor twice. Anything else is refused here.
            samples = list(range(ranks))
            contents = merge_ranks(self._contents_of(samples))
        # The names of the other ranks' files show whether one is missing from the step.
        unread = set().union(*paths) - {file.path for file in contents.files}
        contents = replace(contents, files=[*contents.files, *(File(path) for path in sorted(unread))])
        tables = defaultdict(list)
        for committer, row in zip(self._committers(), rows, strict=True):
            tables[committer].append(parse_table_row(row))
        root = Root(ranks, (), tuple(samples), sum(sizes))
        return contents, {committer: replace(root, tables=tuple(own)) for committer, own in tables.items()}

    def _contents_of(self, ranks: list[int]) -> list[Contents]:
        """The first of the `ranks` is this one."""
        bodies = self.group.ask("body", dict.fromkeys(ranks[1:], ()))
        return [self.stored, *(parse_body(body, one_rank=True) for body in bodies.values())]

    def _commit_on_other_nodes(self, record: Record, bodies: _Bodies) -> None:
        """Has each other node commit the step, to hold on to its chunks."""
        row, others = record_row(record), [rank for rank in bodies if rank]
        # Roots differ from node to node, while a merged body is the same on all.
        merged = seal_body(own) if others and isinstance(own := bodies[0], Contents) else b""
        sealed = {rank: seal_root(body) if isinstance(body := bodies[rank], Root) else merged for rank in others}
        self.group.ask("commit", {rank: (row, sealed[rank]) for rank in others})

    def body(self) -> bytes:
        return seal_body(without_replicas(self.stored))

    def read_blobs(self, numbers: list[int]) -> list[list[Buffer]]:
        live = without_replicas(self.draft.rounded).blobs()
        return [list(_read(live[number])) for number in numbers]

    def check_files(self) -> None:
        self.draft.check_files()

    def commit(self, row: list[Any], sealed: bytes) -> None:
        record, body = parse_record_row(row), parse_root(sealed) if is_root(sealed) else parse_body(sealed)
        if not (writer := self._committer):
            with suppress(CasckptError):  # It has only replicas.
                commit_in_parts(self.repo, record, body)
            return
        if isinstance(body, Contents):
            trust_guests(writer)
        writer.commit(with_chunks_here(self.repo, record, body), body)
        writer.finish()


def _read(blob: LiveBlob) -> Iterator[Buffer]:
    return (blob.read(offset, min(CHUNK_SIZE, blob.size - offset)) for offset in range(0, blob.size, CHUNK_SIZE))


def _hashed(blob: LiveBlob) -> Blob:
    """Returns the blob as it would be stored."""
    digest, digests, flaws = bytes if blob.size <= INLINE_SIZE else chunks.chunk_id, [], 0
    for plain in _read(blob):
        digests.append(digest(plain))
        flaws |= flaws_in(plain, blob.dtype)
    return Blob(blob.name, blob.dtype, blob.size, stored=b"".join(digests), flaws=flaws)


def _chunk_at(data: list[bytes], offset: int, size: int) -> Buffer:
    return data[offset // CHUNK_SIZE]
