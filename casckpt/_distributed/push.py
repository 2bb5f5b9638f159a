"""One push by several ranks, as rank 0 leads it: it holds the lease, shares out the work, and commits the manifest.

A step with one body is shared out blob by blob, and one with tables table by table. What a rank fails to send is shared
out again among the others that have it.
"""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError, UsageError
from casckpt._distributed.group import Group, Outcome
from casckpt._distributed.indexes import parsed_packs, split_ids, take_indexes
from casckpt._distributed.push_ranks import Failures, PushRanks
from casckpt._distributed.sender import Sender
from casckpt._distributed.shared_lease import trust
from casckpt._distributed.shares import Task, as_flat_arrays, owners_in, shard_positions, share_out
from casckpt._distributed.topology import RankTopology
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import INLINE_SIZE, AnyBlob, Blob, Contents, LiveBlob
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.merge import merge_ranks
from casckpt._format.names import PackName
from casckpt._format.precision import round_blob, rounded, rounded_type, with_exact, with_exact_shards
from casckpt._format.tables import Root, Table, parse_table_row, table_row
from casckpt._store.copy.tables import CopiedTable, last_tables
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.parts import LostPartError, chunks_held
from casckpt._store.repo.bases import Bases, slots
from casckpt._store.repo.chunks import can_rely_on
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import read_tables
from casckpt._store.repo.writer import SLOWEST_UPLOAD, WriteSession

_WORTH_SHARING = 1 << 20

_Holders = Callable[[Blob], list[int]]
"""Gives the nodes that have all of a blob."""


class PushCoordinator:
    """For one remote. Until other ranks are connected, rank 0 is alone."""

    def __init__(self, sender: Sender, takes_whole_steps: bool) -> None:
        self.sender, self.takes_whole_steps = sender, takes_whole_steps
        self._ranks = PushRanks(sender.remote.url)
        self._uncommitted: defaultdict[int, set[PackName]] = defaultdict(set)
        """The packs that each rank has put for tables, since the last push that sent them all."""
        self._turn = threading.Lock()  # `resume` may push too.

    def connect(self, group: Group, topologies: Sequence[RankTopology]) -> None:
        """Rank 0 takes note of the others. On those, where no uploader runs, it starts the sender's threads."""
        if group.rank:
            self.sender.local.start()
            self.sender.remote.start()
        else:
            self._ranks = PushRanks(self.sender.remote.url, group, topologies)

    def is_needed(self, copy: Copy, contents: Contents) -> bool:
        return copy.in_parts or (len(self._ranks.ranks) > 1 and contents.plain_size >= _WORTH_SHARING)

    def send(
        self, copy: Copy, contents: Contents, precision: dict[str, str], writer: WriteSession, bases: Bases
    ) -> Contents:
        """Gets all the chunks into the writer's store, and returns the contents as rounded."""
        sources: dict[Blob, tuple[Blob, str]] = {}

        def round_later(blob: Blob, rounding: str) -> AnyBlob:
            if blob.size <= INLINE_SIZE:
                return _rounded_inline(blob, rounding)
            dtype = rounded_type(rounding)
            later = Blob(blob.name, dtype, blob.size // ITEM_SIZES[blob.dtype] * ITEM_SIZES[dtype], stored=b"")
            sources[later] = blob, rounding
            return later

        planned = rounded(contents, precision, round_later)
        previous = {blob: bases.previous.get(slot, b"") for slot, blob in slots(planned)}
        positions = shard_positions(planned)
        tasks = [
            Task(blob, previous.get(blob, b""), positions.get(blob), *sources.get(blob, (blob, "")))
            for blob in planned.blobs()
        ]
        with self._turn:
            sent = self._send_blobs(copy, planned, tasks, writer)
            if not sources:
                return sent
            # Only its sender can tell that a shard is past the narrower type's range. Then all of it stays exact.
            final, known = with_exact(contents, sent, with_exact_shards(sent)), set(sent.blobs())
            tasks = [Task(blob, b"", None, blob, "") for blob in final.blobs() if blob not in known]
            return self._send_blobs(copy, final, tasks, writer)

    def _send_blobs(self, copy: Copy, contents: Contents, tasks: list[Task], writer: WriteSession) -> Contents:
        remote, owners = writer.repo, owners_in(contents)
        failures: Failures = {}
        holders: _Holders | None = None
        sent: dict[Blob, Blob] = {}

        def described(share: list[Task]) -> tuple[Any, ...]:
            sources = {task.source: owners[task.blob] for task in share if task.blob in owners}
            body = seal_body(as_flat_arrays([task.source for task in share], sources))
            return _packs_for(remote, share), body, [task.rounding for task in share], [task.previous for task in share]

        def adopt(rank: int, indexes: Any) -> None:
            packs = take_indexes(remote, indexes)
            writer.added += sum(pack.size for pack in packs)
            trust(remote, (pack.id for pack in packs))

        # A blob that was left for an equal one is there once that has been sent.
        while tasks := _unsent(remote, [task for task in tasks if task.blob not in sent]):
            holders = holders or self._holders(copy, failures)
            shares = self._share_out(copy, tasks, holders, failures)
            size = max(sum(task.blob.size for task in share) for share in shares.values())
            work = {rank: described(share) for rank, share in shares.items()}
            for rank, results in self._have_sent("send_blobs", work, size, copy, writer, adopt, failures).items():
                for task, (dtype, size, stored, flaws) in zip(shares[rank], results, strict=True):
                    sent[task.blob] = Blob(task.blob.name, dtype, size, stored=stored, flaws=flaws)
        self._ranks.note_failures(failures)
        return contents.with_blobs(sent)

    def _holders(self, copy: Copy, failures: Failures) -> _Holders:
        name, in_parts = copy.name, copy.in_parts
        held = {0: chunks_held(copy.repo, name.run, (name.sequence, name.author))} if in_parts else {}
        answers = self._ranks.ask_other_nodes("held", (name.run, name.sequence, name.author), failures)
        held |= {node: set(split_ids(ids)) for node, ids in sorted(answers.items())}
        nodes_of = defaultdict(list)
        for node, chunks in held.items():
            for chunk in chunks:
                nodes_of[chunk].append(node)

        def holders(blob: Blob) -> list[int]:
            ids = blob.ids
            found = [node for node in nodes_of.get(ids[0], ()) if held[node].issuperset(ids)]
            return found if in_parts else [0, *found]

        return holders

    def _share_out(self, copy: Copy, tasks: list[Task], holders: _Holders, failures: Failures) -> dict[int, list[Task]]:
        ranks_on, avoided = self._ranks.by_node(failures)
        distinct = {task.blob.stored or task.blob: task for task in tasks}.values()
        nodes_of = {task: [node for node in holders(task.source) if node in ranks_on] for task in distinct}
        if lost := next((task for task, nodes in nodes_of.items() if not nodes), None):
            raise self._loss(copy, repr(lost.source.name), failures)
        return share_out(nodes_of, ranks_on, avoided)

    def send_tables(self, copy: Copy, root: Root, precision: dict[str, str], writer: WriteSession) -> list[CopiedTable]:
        """Gets all the tables into the writer's store, with their chunks. Each is sent from the node that has it."""
        index, previous = writer.repo.index, last_tables(writer.repo, copy.name.run)
        failures: Failures = {}
        copied: dict[int, CopiedTable] = {}

        def described(rank: int, tables: list[Table]) -> tuple[Any, ...]:
            before = [previous.get(table.rank) for table in tables]
            packs = {pack for pack in self._uncommitted[rank] if pack.id in index.packs}
            packs.update(pack for table in filter(None, before) for pack in table.packs)
            jobs = [[table_row(table), last and table_row(last)] for table, last in zip(tables, before, strict=True)]
            return [pack.path for pack in packs if pack.id not in index.tombstoned], jobs, precision

        def adopt(rank: int, paths: list[str]) -> None:
            self._uncommitted[rank].update(packs := parsed_packs(paths))
            writer.added += sum(pack.size for pack in packs)

        with self._turn:
            located = self._locate_tables(copy, root, failures)
            while unsent := [(node, table) for rank, (node, table) in located.items() if rank not in copied]:
                shares = self._share_out_tables(copy, unsent, failures)
                size = max(sum(pack.size for table in share for pack in table.packs) for share in shares.values())
                work = {rank: described(rank, share) for rank, share in shares.items()}
                for results in self._have_sent("send_tables", work, size, copy, writer, adopt, failures).values():
                    for row, rules in results:
                        table = parse_table_row(row)
                        copied[table.rank] = CopiedTable(table, rules)
            self._ranks.note_failures(failures)
            self._uncommitted.clear()
        return list(copied.values())

    def merge_tables(self, copy: Copy, root: Root) -> Contents:
        """Fetches the tables of a step from all the nodes, and returns its contents."""
        failures: Failures = {}
        found = dict(zip((table.rank for table in root.tables), read_tables(*copy, root.tables), strict=True))
        with self._turn:
            located = self._locate_tables(copy, root, failures)
            shares = self._share_out_tables(copy, [each for each in located.values() if each[0]], failures)
            asked = {rank: (list(map(table_row, tables)),) for rank, tables in shares.items()}
            for rank, bodies in self._ranks.ask("table_bodies", asked, failures).items():
                found |= {t.rank: parse_body(body, one_rank=True) for t, body in zip(shares[rank], bodies, strict=True)}
        if len(found) < root.ranks:
            raise self._loss(copy, "a table", failures)
        try:
            return merge_ranks([found[rank] for rank in range(root.ranks)])
        except UsageError as error:
            raise copy.repo.explain(copy.name, DamagedError(str(error))) from None

    def _locate_tables(self, copy: Copy, root: Root, failures: Failures) -> dict[int, tuple[int, Table]]:
        """Returns each rank's table, with the node that has it."""
        name, located = copy.name, {table.rank: (0, table) for table in root.tables}
        if len(located) < root.ranks:
            answers = self._ranks.ask_other_nodes("tables", (name.run, name.sequence, name.author), failures)
            for node, rows in answers.items():
                located |= {table.rank: (node, table) for table in map(parse_table_row, rows)}
        if len(located) < root.ranks:
            missing = next(rank for rank in range(root.ranks) if rank not in located)
            raise self._loss(copy, f"the table of rank {missing}", failures)
        return located

    def _share_out_tables(
        self, copy: Copy, located: list[tuple[int, Table]], failures: Failures
    ) -> dict[int, list[Table]]:
        """A table goes to its own rank if that is on its node, and otherwise to the node's ranks in turn."""
        (ranks_on, _), shares = self._ranks.by_node(failures), defaultdict(list)
        for node, table in located:
            if not (ranks := ranks_on.get(node)):
                raise self._loss(copy, f"the table of rank {table.rank}", failures)
            at = bisect_left(ranks, table.rank)
            shares[table.rank if ranks[at : at + 1] == [table.rank] else ranks[table.rank % len(ranks)]].append(table)
        return shares

    def _have_sent(
        self,
        question: str,
        work: dict[int, tuple[Any, ...]],
        largest: int,
        copy: Copy,
        writer: WriteSession,
        adopt: Callable[[int, Any], None],
        failures: Failures,
    ) -> dict[int, Any]:
        """Has each rank do its work, which starts with the packs that it may rely on. Returns the results by rank."""
        remote, lease, results = writer.repo, writer.lease.writer, {}

        def send_own() -> None:
            try:
                if 0 in work:
                    remote.read_indexes(pack.id for pack in parsed_packs(work[0][0]))
                    results[0] = getattr(self.sender, question)(copy.repo, writer, *work[0][1:])
            except CasckptError as error:
                failures[0] = error
            remote.expect_answer(largest / SLOWEST_UPLOAD)

        asked = {rank: (question, rank, self._ranks.size, lease, *given) for rank, given in work.items() if rank}
        for rank, (packs, uploads, outcome) in self._ranks.ask("send_as_guest", asked, failures, send_own).items():
            remote.backend.adopt_uploads(uploads)
            adopt(rank, packs)
            try:
                results[rank] = Outcome(*outcome).result()
            except CasckptError as error:
                failures[rank] = error
        # The commit is rank 0's, so nothing is gained if it cannot write there.
        if 0 in failures and not isinstance(failures[0], DamagedError):
            raise failures[0]
        if failures:
            writer.require_lease()  # If it was revoked, that is why, and all start again.
        for rank in results:
            self._ranks.note_success(rank)
        return results

    def _loss(self, copy: Copy, what: str, failures: Failures) -> CasckptError:
        return next(iter(failures.values()), None) or LostPartError(
            f"step {copy.name.step} was saved in parts, and {what} is neither on a node that can push it nor in "
            f"{self.sender.remote.url}"
        )


def _rounded_inline(blob: Blob, rounding: str) -> Blob:
    small = round_blob(blob, rounding, lambda offset, size: blob.stored[offset:][:size])
    if not isinstance(small, LiveBlob):
        return small
    return Blob(small.name, small.dtype, small.size, stored=bytes(small.read(0, small.size)) if small.size else b"")


def _unsent(remote: Repository, tasks: list[Task]) -> list[Task]:
    """A blob that has yet to be rounded has no name, so only the rank that rounds it can tell."""
    return [task for task in tasks if task.rounding or not all(can_rely_on(remote, chunk) for chunk in task.blob.ids)]


def _packs_for(remote: Repository, share: list[Task]) -> list[str]:
    """Returns the packs with the share's bases, and with what the remote already has of it."""
    chains = map(remote.index.held, split_ids(b"".join(task.previous + task.blob.stored for task in share)))
    return sorted({entry.pack.path for chain in chains for entry in chain or ()})
