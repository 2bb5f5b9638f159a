"""A save in which each rank writes its own chunks, into the store of its node and under that node's first rank's lease.

With few shards, rank 0 merges what the ranks have stored into one body. With many, each rank also writes its table, and
rank 0 only checks that the tables fit together. Each node commits the step, and rank 0 commits last.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from casckpt._distributed.group import Group
from casckpt._distributed.outline import Outline, is_tiled, outline_of, samples_among
from casckpt._distributed.save import Merge, SaveLayout, StoredStep
from casckpt._distributed.shared_lease import guest_writer, serials_of
from casckpt._distributed.topology import RankTopology
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, Contents, File
from casckpt._format.merge import merge_ranks
from casckpt._format.names import writer_of
from casckpt._format.precision import may_keep_shards_exact, with_exact, with_exact_shards
from casckpt._format.record import Record
from casckpt._format.tables import Root, is_root, parse_root, parse_table_row, plain_size_of, seal_root, table_row
from casckpt._state.replicas import without_replicas
from casckpt._store.history.commit import Draft
from casckpt._store.history.parts import parse_record_row, record_row
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.index import tick
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import newest_root, put_table
from casckpt._store.repo.writer import WriteSession, write_session

MOST_MERGED_SHARDS = 50_000
_MOST_MERGED_CHUNKS = 4_000_000
"""Times the nodes, as each of them gets the merged body."""


class ShardedSave(SaveLayout):
    def __init__(
        self,
        group: Group,
        repo: Repository,
        draft: Draft,
        bases: Bases,
        merge: Merge | None,
        topologies: Sequence[RankTopology],
        run: str,
    ) -> None:
        """Rank 0 has all the `topologies`, and any other rank only its own."""
        super().__init__(group, repo, draft, bases, merge)
        # Unless the step goes in parts, all ranks have been seen to share one store.
        self._nodes = [each.node if draft.in_parts else 0 for each in topologies]
        self._is_committer = not group.rank or (draft.in_parts and topologies[0].leads_another_node)
        self._run = run
        self._roots: dict[int, Root] = {}
        """By node, if the step has tables."""

    def store(self, writer: WriteSession) -> StoredStep:
        live, has_tables, _ = self._agree(writer)
        own = self._store_own(writer, live, has_tables)
        if has_tables:
            contents, root = self._gather_tables(writer, own)
            self._roots = self._split_by_node(root)
            return StoredStep(own, contents, self._roots[0])
        _, *answers = self.group.gather(None)
        writer.added += sum(added for _, added in answers)
        theirs = [parse_body(body, one_rank=True) for body, _ in answers]
        contents = (self.merge or merge_ranks)([without_replicas(own), *theirs])
        _trust_guests(writer)
        return StoredStep(own, contents, contents)

    def commit_on_other_nodes(self, record: Record, stored: StoredStep) -> None:
        row, merged = record_row(record), None if self._roots or not record.in_parts else seal_body(stored.contents)
        manifests: list[Any] = [None] * self.group.size
        for node, rank in self._first_ranks().items():
            if node:
                manifests[rank] = [row, merged or seal_root(self._roots[node])]
        self.group.scatter([[record.sequence, manifest] for manifest in manifests])
        self.group.gather(None)

    def contribute(self) -> Contents:
        with write_session(self.repo) if self._is_committer else nullcontext() as committer:
            live, has_tables, lease = self._agree(committer)
            with nullcontext(committer) if committer else self._as_guest(lease) as writer:
                own = self._store_own(writer, live, has_tables)
                if has_tables:
                    self._offer_table(writer, own)
                else:
                    self.group.gather([seal_body(without_replicas(own)), writer.added])
            sequence, manifest = self.group.scatter([])
            if committer:
                _commit_on_this_node(committer, *manifest)
        self.group.gather(None)
        self.sequence = sequence if self.draft.in_parts else 0
        return own

    def _agree(self, committer: WriteSession | None) -> tuple[Contents, bool, str]:
        """Returns this rank's contents as they are to be stored, whether there are tables, and its node's lease."""
        draft, group = self.draft, self.group
        blobs = without_replicas(draft.rounded).blobs()
        chunks = sum(-(-blob.size // CHUNK_SIZE) for blob in blobs)
        # A tensor stays exact if any rank's shard of it is past the range of the narrower type.
        exact = with_exact_shards(draft.rounded) if may_keep_shards_exact(draft.precision) else []
        answers = group.gather([committer and committer.lease.writer, len(blobs), chunks, exact])
        exact, has_tables, lease = group.scatter(self._terms(answers) if answers else [])
        live = with_exact(draft.contents, draft.rounded, exact)
        return without_replicas(live) if has_tables else live, has_tables, lease

    def _terms(self, answers: list[Any]) -> list[Any]:
        leases, shards, chunks, exact = zip(*answers, strict=True)
        first_ranks, paths = self._first_ranks(), sorted(set().union(*exact))
        is_large = sum(shards) > MOST_MERGED_SHARDS or sum(chunks) * len(first_ranks) > _MOST_MERGED_CHUNKS
        # A reader joins tables by the format's own rules, so no other `merge` can have them.
        return [[paths, is_large and not self.merge, leases[first_ranks[node]]] for node in self._nodes]

    @contextmanager
    def _as_guest(self, lease: str) -> Iterator[WriteSession]:
        self.repo.refresh(run=self._run)
        with guest_writer(self.repo, lease, serials_of(self.group.rank, self.group.size)) as writer:
            yield writer

    def _store_own(self, writer: WriteSession, live: Contents, has_tables: bool) -> Contents:
        # On a disk that thousands of ranks share, each reads only the indexes of its own last packs.
        root = newest_root(self.repo, self._run) if has_tables else None
        last = root and root.table_of(self.group.rank)
        self.repo.read_indexes([pack.id for pack in last.packs] if last else None)
        draft = self.draft
        own = store_blobs(writer, live, self.bases, is_snapshot=draft.is_snapshot, reads_devices=draft.reads_devices)
        draft.check_files()
        writer.flush()
        return own

    def _offer_table(self, writer: WriteSession, own: Contents) -> None:
        table = put_table(writer, self.group.rank, own)
        paths = [file.path for file in own.files]
        self.group.gather([table_row(table), outline_of(own), writer.added, paths, plain_size_of(own)])
        while (is_wanted := self.group.scatter([])) is not None:
            self.group.gather(seal_body(own) if is_wanted else None)

    def _gather_tables(self, writer: WriteSession, own: Contents) -> tuple[Contents, Root]:
        """Returns the merge of the samples, and the root. It raises unless a reader could merge all the tables."""
        table, ranks = put_table(writer, 0, own), self.group.size
        answers = self.group.gather([table_row(table), outline_of(own), 0, [], plain_size_of(own)])
        writer.added += sum(added for _, _, added, *_ in answers)
        outlines = [Outline(*outline) for _, outline, *_ in answers]
        samples = samples_among(outlines)
        contents = merge_ranks([own, *self._contents_of(samples[1:])], are_all=False)
        if not is_tiled(outlines, contents):
            # Replicas that differ cover a tensor twice. Anything else is refused here.
            samples = list(range(ranks))
            contents = merge_ranks([own, *self._contents_of(samples[1:])])
        self.group.broadcast(None)
        # The names of the other ranks' files show whether one is missing from the step.
        unread = {path for *_, paths, _ in answers for path in paths} - {file.path for file in contents.files}
        contents = replace(contents, files=[*contents.files, *(File(path) for path in sorted(unread))])
        tables = tuple(parse_table_row(row) for row, *_ in answers)
        return contents, Root(ranks, tables, tuple(samples), sum(size for *_, size in answers))

    def _contents_of(self, ranks: list[int]) -> list[Contents]:
        wanted = set(ranks)
        self.group.scatter([rank in wanted for rank in range(self.group.size)])
        return [parse_body(body, one_rank=True) for body in self.group.gather(None) if body]

    def _first_ranks(self) -> dict[int, int]:
        """By node."""
        return {node: rank for rank, node in reversed(list(enumerate(self._nodes)))}

    def _split_by_node(self, root: Root) -> dict[int, Root]:
        by_node = defaultdict(list)
        for table in root.tables:
            by_node[self._nodes[table.rank]].append(table)
        return {node: replace(root, tables=tuple(tables)) for node, tables in by_node.items()}


def _commit_on_this_node(writer: WriteSession, row: list[Any], body: bytes) -> None:
    if not is_root(body):
        _trust_guests(writer)
    writer.commit(parse_record_row(row), parse_root(body) if is_root(body) else parse_body(body))
    writer.finish()


def _trust_guests(writer: WriteSession) -> None:
    """Takes in the packs that other ranks have put under this lease, or rely on, as if this writer had put them."""
    repo, now = writer.repo, tick()
    repo.refresh(manifests=False)
    repo.read_indexes()
    for pack_id, pack in repo.index.read.items():
        if writer_of(pack_id) == writer.lease.writer:
            for entry in pack.entries:
                entry.verified_at = now  # Or rotation would read every rank's shards back, in this one process.
