"""One push by several ranks. Rank 0 holds the lease, shares out what the remote lacks, and commits the manifest.

The other ranks list nothing. Rank 0 names the packs that they may rely on, and they hand back the indexes of theirs.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from casckpt._base.errors import AccessError, CasckptError, DamagedError, warn_from_thread
from casckpt._distributed.channel import Channel, Handlers, Outcome
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.indexes import parsed_packs, split_ids
from casckpt._distributed.nodes import Seat, first_ranks
from casckpt._distributed.shared_lease import Guest, Handover, adopt, sees_lease, serials_of
from casckpt._distributed.shares import Task, shard_positions, share_out
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import INLINE_SIZE, Blob, Contents, Tensor
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.precision import keep_exact, round_blob, rounded, rounded_type, with_exact_shards
from casckpt._store.copy.difference import BasesAtHome
from casckpt._store.copy.sync import send_contents
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.parts import LostPartError, as_part, chunks_held, owners_in
from casckpt._store.repo.bases import Bases, slots
from casckpt._store.repo.chunks import can_rely_on
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import SLOWEST_UPLOAD, Writer

_WORTH_SHARING = 1 << 20
_REST_SECONDS = 600.0
"""How long a rank that failed to push is spared the work that another can do."""


class Sender:
    """One rank's share of each push to one remote."""

    def __init__(self, local: Repo, remote: Repo, keeps_everything: bool, at_home: BasesAtHome) -> None:
        self.local, self.remote, self._at_home = local, remote, at_home
        self._bases = Bases(keeps_everything, at_home)
        self._serials: dict[str, Iterator[int]] = {}

    def handlers(self, rank: int, ranks: int) -> Handlers:
        """For a rank other than 0."""
        self.local.start()
        self.remote.start()

        def held(run: str, sequence: int, author: str) -> bytes:
            return b"".join(chunks_held(self.local, run, (sequence, author)))

        return {"held": held, "send": partial(self._send_as_guest, rank, ranks)}

    def send(self, local: Repo, writer: Writer, body: bytes, roundings: list[str], previous: list[bytes]) -> list[Any]:
        """Returns the type, size, chunks and flaws of each blob as the remote now has it."""
        local.refresh(manifests=False)
        local.read_indexes()
        reader, part = Reader(local), parse_body(body)
        for tensor, rounding in zip(part.tensors(), roundings, strict=True):
            if rounding:
                (piece,) = tensor.pieces
                piece.blob = round_blob(piece.blob, rounding, reader.random_access(piece.blob))
        before = dict(zip(part.blobs(), previous, strict=True))
        self._bases.previous = {slot: before[blob] for slot, blob in slots(part)}
        send_contents(reader, writer, part, self._bases, pulling=False)
        writer.flush()
        self._bases.follow(part)
        return [(blob.dtype, blob.size, blob.stored, blob.flaws) for blob in part.blobs()]

    def _send_as_guest(self, rank: int, ranks: int, leader: str, packs: list[str], *share: Any) -> list[Any]:
        remote = self.remote
        # A lease in a transaction is in sight of nobody else.
        if not remote.backend.has_transactions and not sees_lease(remote, leader):
            raise AccessError(f"{remote.url} here is not the place that the first rank pushes to; give all the same")
        remote.assume_packs(parsed_packs(packs))
        remote.read_indexes()
        self._serials = {leader: self._serials.get(leader) or serials_of(rank, ranks)}
        guest = Guest(remote, leader, self._serials[leader])
        with remote.backend.uploading_for_another() as uploads:
            try:
                outcome = Outcome(self.send(self.local, guest.writer, *share))
                self._at_home.keep_only(self._bases)
            except CasckptError as error:
                outcome = Outcome.of_error(error, rank)
            return [guest.hand_over(uploads), outcome]


class Crew:
    """The ranks that push to one remote, as rank 0 sees them. Until others are enlisted it is alone."""

    def __init__(self, sender: Sender, takes_whole_steps: bool) -> None:
        self.sender, self.takes_whole_steps = sender, takes_whole_steps
        self._channel: Channel | None = None
        self._seats: Sequence[Seat] = [Seat()]
        self._ranks = [0]
        self._resting: dict[int, float] = {}
        self._turn = threading.Lock()  # `resume` may push too.

    def enlist(self, channel: Channel, seats: Sequence[Seat]) -> None:
        self._channel, self._seats = channel, seats
        self._ranks = [rank for rank, seat in enumerate(seats) if self.sender.remote.url in seat.remotes] or [0]

    def is_needed(self, copy: Copy, contents: Contents) -> bool:
        return copy.repo.record(copy.name).in_parts or (len(self._ranks) > 1 and contents.plain_size >= _WORTH_SHARING)

    def send(self, copy: Copy, contents: Contents, precision: dict[str, str], writer: Writer, bases: Bases) -> Contents:
        """Gets all the chunks into the writer's store, and returns the contents as rounded."""
        sources: dict[Blob, tuple[Blob, str]] = {}

        def round_later(blob: Blob, rounding: str) -> Blob:
            if blob.size <= INLINE_SIZE:
                small = round_blob(blob, rounding, lambda offset, size: (blob.stored or b"")[offset:][:size])
                small.stored = bytes(small.read(0, small.size)) if small.read and small.size else small.stored or b""
                return small
            dtype = rounded_type(rounding)
            later = Blob(blob.name, dtype, blob.size // ITEM_SIZES[blob.dtype] * ITEM_SIZES[dtype])
            sources[later] = blob, rounding
            return later

        original, contents = contents, rounded(contents, precision, round_later)
        previous = {blob: bases.previous.get(slot, b"") for slot, blob in slots(contents)}
        positions = shard_positions(contents)
        tasks = [
            Task(blob, previous.get(blob, b""), positions.get(blob), *sources.get(blob, (blob, "")))
            for blob in contents.blobs()
        ]
        with self._turn:
            self._finish(copy, tasks, owners_in(contents), writer)
            # Only its sender can tell that a shard is past the narrower type's range. Then all of it stays exact.
            if sources and (exact := keep_exact(original, contents, with_exact_shards(contents))):
                self._finish(copy, [Task(blob, b"", None, blob, "") for blob in exact], owners_in(contents), writer)
        return contents

    def _finish(self, copy: Copy, tasks: list[Task], owners: dict[Blob, Tensor], writer: Writer) -> None:
        """What one rank fails to send is shared out again among the others that have it."""
        failures: dict[int, CasckptError] = {}
        holders: Callable[[Blob], list[int]] | None = None
        while tasks := _unsent(writer.repo, tasks):
            holders = holders or self._holders(copy, failures)
            shares = self._share_out(copy, tasks, holders, failures)
            self._send_shares(copy, shares, owners, writer, failures)
            if failures:
                writer.require_lease()  # If it was revoked, that is why, and all start again.
            # Those that were sent need no second look, and an equal blob may have been left for them.
            sent = {task.blob for rank, share in shares.items() if rank not in failures for task in share}
            tasks = [task for task in tasks if task.blob not in sent]
        for rank, error in failures.items():
            if rank not in self._resting and not isinstance(error, LostRankError):
                warn_from_thread(f"other ranks had to push in place of rank {rank}, which is slower: {error}")
            self._resting[rank] = time.monotonic() + _REST_SECONDS

    def _holders(self, copy: Copy, failures: dict[int, CasckptError]) -> Callable[[Blob], list[int]]:
        """A function that gives the nodes which have all of a blob."""
        name, in_parts = copy.name, copy.repo.record(copy.name).in_parts
        held = {0: chunks_held(copy.repo, name.run, (name.sequence, name.author))} if in_parts else {}
        question = (name.run, name.sequence, name.author)
        speakers = [rank for rank in first_ranks(self._seats) if rank in self._ranks]
        for rank, ids in self._ask("held", dict.fromkeys(speakers, question), failures).items():
            held[self._seats[rank].node] = set(split_ids(ids))
        nodes_of = defaultdict(list)
        for node, chunks in held.items():
            for chunk in chunks:
                nodes_of[chunk].append(node)

        def holders(blob: Blob) -> list[int]:
            ids = blob.ids
            return [0] * (not in_parts) + [node for node in nodes_of.get(ids[0], ()) if held[node].issuperset(ids)]

        return holders

    def _share_out(
        self, copy: Copy, tasks: list[Task], holders: Callable[[Blob], list[int]], failures: dict[int, CasckptError]
    ) -> dict[int, list[Task]]:
        now, able, rested = time.monotonic(), defaultdict(list), defaultdict[int, list[int]](list)
        for rank in (rank for rank in self._ranks if rank not in failures):
            able[self._seats[rank].node].append(rank)
            rested[self._seats[rank].node] += [rank] * (self._resting.get(rank, 0) <= now)
        distinct = {task.blob.stored or task.blob: task for task in tasks}.values()
        nodes_of = {task: [node for node in holders(task.source) if node in able] for task in distinct}
        for task in (task for task, nodes in nodes_of.items() if not nodes):
            raise next(iter(failures.values()), None) or LostPartError(
                f"step {copy.name.step} was saved in parts, and {task.source.name!r} is neither on a node that "
                f"can push it nor in {self.sender.remote.url}"
            )
        ranks_on = {node: rested[node] or ranks for node, ranks in able.items()}
        return share_out(nodes_of, ranks_on, {node for node in able if not rested[node]})

    def _send_shares(
        self,
        copy: Copy,
        shares: dict[int, list[Task]],
        owners: dict[Blob, Tensor],
        writer: Writer,
        failures: dict[int, CasckptError],
    ) -> None:
        remote = writer.repo

        def described(share: list[Task]) -> tuple[bytes, list[str], list[bytes]]:
            sources = {task.source: owners[task.blob] for task in share if task.blob in owners}
            body = seal_body(as_part([task.source for task in share], sources))
            return body, [task.rounding for task in share], [task.previous for task in share]

        def take(rank: int, results: list[Any]) -> None:
            self._resting.pop(rank, None)
            for task, result in zip(shares[rank], results, strict=True):
                task.blob.dtype, task.blob.size, task.blob.stored, task.blob.flaws = result

        def send_own() -> None:
            try:
                if 0 in shares:
                    take(0, self.sender.send(copy.repo, writer, *described(shares[0])))
            except CasckptError as error:
                failures[0] = error
            largest = max(sum(task.blob.size for task in share) for share in shares.values())
            remote.expect_answer(largest / SLOWEST_UPLOAD)

        questions = {
            rank: (writer.lease.writer, _packs_for(remote, share), *described(share))
            for rank, share in shares.items()
            if rank
        }
        for rank, (handover, outcome) in self._ask("send", questions, failures, send_own).items():
            adopt(writer, Handover(*handover))
            try:
                take(rank, Outcome(*outcome).result())
            except CasckptError as error:
                failures[rank] = error
        # The commit is rank 0's, so nothing is gained if it cannot write there.
        if 0 in failures and not isinstance(failures[0], DamagedError):
            raise failures[0]

    def _ask(
        self,
        question: str,
        arguments: dict[int, tuple[Any, ...]],
        failures: dict[int, CasckptError],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[int, Any]:
        """The answers of the ranks that did not fail."""
        answers = {}
        if not self._channel or not arguments:
            meanwhile()
            return {}
        try:
            for rank, outcome in self._channel.outcomes(question, arguments, meanwhile).items():
                try:
                    answers[rank] = outcome.result()
                except CasckptError as error:
                    failures[rank] = error
        except LostRankError as error:
            failures |= dict.fromkeys(self._ranks[1:], error)
            if question == "send":
                meanwhile()  # It may not have had its turn.
        return answers


def _unsent(remote: Repo, tasks: list[Task]) -> list[Task]:
    """A blob that has yet to be rounded has no name, so only the rank that rounds it can tell."""
    return [t for t in tasks if t.blob.stored is None or not all(can_rely_on(remote, chunk) for chunk in t.blob.ids)]


def _packs_for(remote: Repo, share: list[Task]) -> list[str]:
    """Those with the share's bases, and with what the remote already has of it."""
    routes = map(remote.index.held, split_ids(b"".join(task.previous + (task.blob.stored or b"") for task in share)))
    return sorted({entry.pack.path for route in routes for entry in route or ()})
