"""One push by several ranks, as rank 0 leads it: it holds the lease, shares out the work, and commits the manifest.

A step with one body is shared out blob by blob, and one with tables table by table. What a rank fails to send is shared
out again among the others that have it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError, UsageError
from casckpt._distributed.group import Group, Outcome
from casckpt._distributed.messages import parse_packs, split_ids, take_indexes
from casckpt._distributed.push_ranks import PushRanks
from casckpt._distributed.sender import Sender
from casckpt._distributed.shared_lease import trust
from casckpt._distributed.shares import BlobTask, as_flat_arrays, owners_in, shard_positions, share_out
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


class PushCoordinator:
    """Has the ranks send a step's chunks to one remote. Until other ranks are connected, rank 0 is alone."""

    def __init__(self, sender: Sender, takes_whole_steps: bool) -> None:
        self.sender = sender
        self.takes_whole_steps = takes_whole_steps
        self._ranks = PushRanks(sender.remote.url)
        self._uncommitted: defaultdict[int, set[PackName]] = defaultdict(set)
        """The packs that each rank has put for tables, since the last push that sent them all."""

    def connect(self, group: Group, topologies: Sequence[RankTopology]) -> None:
        """Tells rank 0 of the others. On those, where no uploader runs, it starts the sender's threads."""
        if group.rank:
            self.sender.local.start()
            self.sender.remote.start()
        else:
            self._ranks = PushRanks(self.sender.remote.url, group, topologies)

    def is_needed(self, copy: Copy, contents: Contents) -> bool:
        """Returns whether other ranks have to send some of the step, or would make its push faster."""
        return copy.in_parts or (len(self._ranks.ranks) > 1 and contents.plain_size >= _WORTH_SHARING)

    def send(
        self, copy: Copy, contents: Contents, precision: dict[str, str], writer: WriteSession, bases: Bases
    ) -> Contents:
        """Gets all the chunks into the writer's store, and returns the contents as rounded."""
        sources: dict[Blob, tuple[Blob, str]] = {}

        def round_later(blob: Blob, rounding: str) -> AnyBlob:
            if blob.size <= INLINE_SIZE:
                return _round_inline(blob, rounding)
            dtype = rounded_type(rounding)
            later = Blob(blob.name, dtype, blob.size // ITEM_SIZES[blob.dtype] * ITEM_SIZES[dtype], stored=b"")
            sources[later] = blob, rounding
            return later

        planned = rounded(contents, precision, round_later)
        previous = {blob: bases.previous.get(slot, b"") for slot, blob in slots(planned)}
        positions = shard_positions(planned)
        tasks = [
            BlobTask(blob, previous.get(blob, b""), positions.get(blob), *sources.get(blob, (blob, "")))
            for blob in planned.blobs()
        ]
        with self._ranks.pushing():
            sent = self._send_blobs(copy, planned, tasks, writer)
            if not sources:
                return sent
            # Only its sender can tell that a shard is past the narrower type's range. Then all of it stays exact.
            final = with_exact(contents, sent, with_exact_shards(sent))
            known = set(sent.blobs())
            tasks = [BlobTask(blob, b"", None, blob, "") for blob in final.blobs() if blob not in known]
            return self._send_blobs(copy, final, tasks, writer)

    def _send_blobs(self, copy: Copy, contents: Contents, tasks: list[BlobTask], writer: WriteSession) -> Contents:
        """Shares out the tasks until the remote has them all, and returns the contents with the blobs as sent."""
        remote = writer.repo
        owners = owners_in(contents)
        nodes_holding = None
        sent: dict[Blob, Blob] = {}

        def arguments(share: list[BlobTask]) -> tuple[Any, ...]:
            sources = {task.source: owners[task.blob] for task in share if task.blob in owners}
            body = seal_body(as_flat_arrays([task.source for task in share], sources))
            return _packs_for(remote, share), body, [task.rounding for task in share], [task.previous for task in share]

        def adopt(rank: int, indexes: Any) -> list[PackName]:
            packs = take_indexes(remote, indexes)
            trust(remote, (pack.id for pack in packs))
            return packs

        # Of equal blobs only one is shared out. The others are there once it has been sent.
        while tasks := [task for task in tasks if task.blob not in sent and not _is_there(remote, task)]:
            nodes_holding = nodes_holding or self._locate_chunks(copy)
            shares = self._share_out_blobs(copy, tasks, nodes_holding)
            largest = max(sum(task.blob.size for task in share) for share in shares.values())
            work = {rank: arguments(share) for rank, share in shares.items()}
            for rank, results in self._delegate("send_blobs", work, largest, copy, writer, adopt).items():
                for task, (dtype, size, stored, flaws) in zip(shares[rank], results, strict=True):
                    sent[task.blob] = Blob(task.blob.name, dtype, size, stored=stored, flaws=flaws)
        return contents.with_blobs(sent)

    def _locate_chunks(self, copy: Copy) -> Callable[[Blob], list[int]]:
        """Asks the nodes what they have of the step. Returns a function that gives the nodes with all of a blob."""
        name, in_parts = copy.name, copy.in_parts
        held = {0: chunks_held(copy.repo, name.run, (name.sequence, name.author))} if in_parts else {}
        answers = self._ranks.ask_other_nodes("held", name.run, name.sequence, name.author)
        held |= {node: set(split_ids(ids)) for node, ids in sorted(answers.items())}
        nodes_of = defaultdict(list)
        for node, chunks in held.items():
            for chunk in chunks:
                nodes_of[chunk].append(node)

        def nodes_holding(blob: Blob) -> list[int]:
            ids = blob.ids
            found = [node for node in nodes_of.get(ids[0], ()) if held[node].issuperset(ids)]
            return found if in_parts else [0, *found]

        return nodes_holding

    def _share_out_blobs(
        self, copy: Copy, tasks: list[BlobTask], nodes_holding: Callable[[Blob], list[int]]
    ) -> dict[int, list[BlobTask]]:
        ranks_on, avoided = self._ranks.by_node()
        distinct = {task.blob.stored or task.blob: task for task in tasks}.values()
        holders = {task: [node for node in nodes_holding(task.source) if node in ranks_on] for task in distinct}
        for task, nodes in holders.items():
            if not nodes:
                raise self._loss(copy, repr(task.source.name))
        return share_out(holders, ranks_on, avoided)

    def send_tables(self, copy: Copy, root: Root, precision: dict[str, str], writer: WriteSession) -> list[CopiedTable]:
        """Gets all the tables into the writer's store, with their chunks. Each is sent from the node that has it."""
        index = writer.repo.index
        previous = last_tables(writer.repo, copy.name.run)
        copied: dict[int, CopiedTable] = {}

        def arguments(rank: int, tables: list[Table]) -> tuple[Any, ...]:
            packs = {pack for pack in self._uncommitted[rank] if pack.id in index.packs}
            jobs = []
            for table in tables:
                last = previous.get(table.rank)
                packs.update(last.packs if last else ())
                jobs.append([table_row(table), last and table_row(last)])
            return [pack.path for pack in packs if pack.id not in index.tombstoned], jobs, precision

        def adopt(rank: int, paths: list[str]) -> list[PackName]:
            packs = parse_packs(paths)
            self._uncommitted[rank].update(packs)
            return packs

        with self._ranks.pushing():
            located = self._locate_tables(copy, root)
            while located := [(node, table) for node, table in located if table.rank not in copied]:
                shares = self._share_out_tables(copy, located)
                largest = max(sum(pack.size for table in share for pack in table.packs) for share in shares.values())
                work = {rank: arguments(rank, share) for rank, share in shares.items()}
                for results in self._delegate("send_tables", work, largest, copy, writer, adopt).values():
                    for row, rules in results:
                        table = parse_table_row(row)
                        copied[table.rank] = CopiedTable(table, rules)
            self._uncommitted.clear()
        return list(copied.values())

    def merge_tables(self, copy: Copy, root: Root) -> Contents:
        """Fetches the tables of a step from all the nodes, and returns its contents."""
        found = dict(zip((table.rank for table in root.tables), read_tables(*copy, root.tables), strict=True))
        with self._ranks.pushing():
            elsewhere = ((node, table) for node, table in self._locate_tables(copy, root) if node)
            shares = self._share_out_tables(copy, elsewhere)
            asked = {rank: (list(map(table_row, tables)),) for rank, tables in shares.items()}
            for rank, bodies in self._ranks.ask("table_bodies", asked).items():
                for table, body in zip(shares[rank], bodies, strict=True):
                    found[table.rank] = parse_body(body, one_rank=True)
            if len(found) < root.ranks:
                raise self._loss(copy, "a table")
        try:
            return merge_ranks([found[rank] for rank in range(root.ranks)])
        except UsageError as error:
            raise copy.repo.explain(copy.name, DamagedError(str(error))) from None

    def _locate_tables(self, copy: Copy, root: Root) -> list[tuple[int, Table]]:
        """Returns each rank's table, with the node that has it."""
        name = copy.name
        located = {table.rank: (0, table) for table in root.tables}
        if len(located) < root.ranks:
            for node, rows in self._ranks.ask_other_nodes("tables", name.run, name.sequence, name.author).items():
                located |= {table.rank: (node, table) for table in map(parse_table_row, rows)}
        if missing := set(range(root.ranks)) - located.keys():
            raise self._loss(copy, f"the table of rank {min(missing)}")
        return list(located.values())

    def _share_out_tables(self, copy: Copy, located: Iterable[tuple[int, Table]]) -> dict[int, list[Table]]:
        """Gives a table to its own rank if that is on its node, and otherwise to the node's ranks in turn."""
        ranks_on, _ = self._ranks.by_node()
        node_of = {rank: node for node, ranks in ranks_on.items() for rank in ranks}
        shares = defaultdict(list)
        for node, table in located:
            if not (ranks := ranks_on.get(node)):
                raise self._loss(copy, f"the table of rank {table.rank}")
            sender = table.rank if node_of.get(table.rank) == node else ranks[table.rank % len(ranks)]
            shares[sender].append(table)
        return shares

    def _delegate(
        self,
        method: str,
        work: dict[int, tuple[Any, ...]],
        largest: int,
        copy: Copy,
        writer: WriteSession,
        adopt: Callable[[int, Any], list[PackName]],
    ) -> dict[int, Any]:
        """Has each rank call that method of its `Sender`, and returns the results of those that succeeded.

        A rank's `work` has the packs that it may rely on, and then the method's arguments. `largest` is the size of
        the largest share. `adopt` takes note of the packs that another rank has put, and returns them.
        """
        remote, ranks = writer.repo, self._ranks
        results = {}

        def send_own() -> None:
            try:
                if 0 in work:
                    packs, *arguments = work[0]
                    remote.read_indexes(pack.id for pack in parse_packs(packs))
                    results[0] = getattr(self.sender, method)(copy.repo, writer, *arguments)
            except CasckptError as error:
                ranks.failures[0] = error
            remote.expect_answer(largest / SLOWEST_UPLOAD)

        asked = {rank: (method, rank, ranks.size, writer.lease.writer, *given) for rank, given in work.items() if rank}
        for rank, (packs, uploads, outcome) in ranks.ask("send_as_guest", asked, send_own).items():
            remote.backend.adopt_uploads(uploads)
            writer.added += sum(pack.size for pack in adopt(rank, packs))
            results |= ranks.successes({rank: Outcome(*outcome)})
        # The commit is rank 0's, so nothing is gained if it cannot write there.
        if 0 in ranks.failures and not isinstance(ranks.failures[0], DamagedError):
            raise ranks.failures[0]
        if ranks.failures:
            writer.require_lease()  # If it was revoked, that is why, and all start again.
        for rank in results:
            ranks.resting_until.pop(rank, None)
        return results

    def _loss(self, copy: Copy, what: str) -> CasckptError:
        """Returns why no rank can send something: the first failure of this push, or else the loss of a node."""
        return next(iter(self._ranks.failures.values()), None) or LostPartError(
            f"step {copy.name.step} was saved in parts, and {what} is neither on a node that can push it nor in "
            f"{self.sender.remote.url}"
        )


def _round_inline(blob: Blob, rounding: str) -> Blob:
    """Rounds a blob that is small enough to lie in the manifest."""
    small = round_blob(blob, rounding, lambda offset, size: blob.stored[offset : offset + size])
    if not isinstance(small, LiveBlob):
        return small
    return Blob(small.name, small.dtype, small.size, stored=bytes(small.read(0, small.size)) if small.size else b"")


def _is_there(remote: Repository, task: BlobTask) -> bool:
    """Returns whether the remote has the blob. Of one that is yet to be rounded, only its sender can tell."""
    return not task.rounding and all(can_rely_on(remote, chunk) for chunk in task.blob.ids)


def _packs_for(remote: Repository, share: list[BlobTask]) -> list[str]:
    """Returns the packs with the share's bases, and with what the remote already has of it."""
    chains = map(remote.index.held, split_ids(b"".join(task.previous + task.blob.stored for task in share)))
    return sorted({entry.pack.path for chain in chains for entry in chain or ()})
