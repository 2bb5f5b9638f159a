"""One save by several ranks. Rank 0 commits the manifest, and decides what is rotated and pushed.

Shards go from each rank straight into the store that it sees: under rank 0's lease where all see the same one, and
otherwise as that rank's part. Without shards rank 0's store gets the whole step: the other ranks name their chunks,
and send it those that it lacks.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from casckpt._base.errors import CasckptError
from casckpt._codec.finiteness import flaws_in
from casckpt._distributed.agreement import Comparison
from casckpt._distributed.channel import Channel, Handlers
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.shared_lease import Guest, Handover, adopt, serials_of
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer, Contents
from casckpt._format.precision import keep_exact, may_keep_shards_exact, with_exact_shards
from casckpt._state.replicas import replica_blobs, without_replicas
from casckpt._store.history.checkpoints import CheckpointId, History
from casckpt._store.history.commit import Draft, Fill, last_contents
from casckpt._store.history.parts import as_part, commit_part, owners_in, parts_run
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.reader import batched
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import Writer, write

Merge = Callable[[list[Contents]], Contents]
"""Joins what the ranks have stored, in their order."""

_SENT_AT_A_TIME = 128 << 20


class Save:
    """One rank's side of it."""

    def __init__(
        self, channel: Channel, repo: Repo, run: str, draft: Draft, bases: Bases, comparison: Comparison | None = None
    ) -> None:
        self._comparison = comparison
        self._channel, self._repo, self._run, self._bases = channel, repo, run, bases
        self._draft = replace(draft, is_part=True) if channel.connection.rank else draft
        self.sequence = 0
        """That of the step, if it was saved in parts."""

    def lead(self, sharded: bool, merge: Merge, commit: Callable[[Fill], Contents]) -> Contents:
        fill = self._fill_parts if self._draft.in_parts else self._fill_shared if sharded else self._fill_gathered
        committed: list[Contents] = []

        def compare_and_fill(writer: Writer) -> Contents:
            if self._comparison:
                self._comparison.lead(self._channel)
            if sharded and may_keep_shards_exact(self._draft.precision):
                self._agree_on_rounding()
            return fill(merge, writer)

        self._channel.lead(lambda: committed.append(commit(compare_and_fill)))
        return self._draft.rounded if sharded else committed[0]

    def follow(self) -> Contents:
        handlers: Handlers = {
            "store_part": self._answer_with_part,
            "store_shared": self._store_shared,
            "describe": self._describe,
            "send": self._send,
            "exact_shards": self._exact_shards,
            "keep_exact": self._keep_exact,
            "check_files": self._draft.check_files,
            **(self._comparison.handlers() if self._comparison else {}),
        }
        if not self._bases.previous:
            with suppress(CasckptError):  # The step is then stored standalone.
                self._find_bases()
        try:
            self._channel.follow(handlers)
        except LostRankError as error:
            step = self._draft.step
            raise LostRankError(f"step {step} was not confirmed, and earlier steps are intact: {error}") from error
        return self._draft.rounded

    def _agree_on_rounding(self) -> None:
        """A tensor stays exact if any rank's shard of it is past the range of the narrower type."""
        answers = self._channel.ask("exact_shards", meanwhile=self._exact_shards)
        if paths := sorted(set(self._exact_shards()).union(*answers)):
            self._channel.ask("keep_exact", paths, meanwhile=partial(self._keep_exact, paths))

    def _exact_shards(self) -> list[str]:
        return with_exact_shards(self._draft.rounded)

    def _keep_exact(self, paths: list[str]) -> None:
        keep_exact(self._draft.contents, self._draft.rounded, paths)

    def _find_bases(self) -> None:
        """For a first save that did not follow a resume: this node's newest parts, or else its newest step."""
        repo = self._repo
        for checkpoint in History.listed(repo, parts_run(self._run)).checkpoints[-1:]:
            return self._bases.follow(Contents([repo.contents(copy.name).tree for copy in checkpoint.copies]))
        self._bases.follow(last_contents(History.listed(repo, self._run)))

    def _fill_parts(self, merge: Merge, writer: Writer) -> Contents:
        draft = self._draft
        answers = self._channel.ask("store_part", *draft.id, meanwhile=partial(self._store_part, draft.id, writer))
        writer.count_parts(sum(added for _, added in answers))
        return merge([draft.rounded, *(parse_body(body, one_rank=True) for body, _ in answers)])

    def _store_part(self, whole: CheckpointId, writer: Writer) -> int:
        writer.repo.read_indexes()
        contents = self._draft.store(self._bases, writer)
        commit_part(writer, self._run, self._draft.step, whole, as_part(contents.blobs(), owners_in(contents)))
        return writer.added

    def _answer_with_part(self, sequence: int, author: str) -> tuple[bytes, int]:
        added, self.sequence = write(self._repo, partial(self._store_part, (sequence, author))), sequence
        return seal_body(without_replicas(self._draft.rounded)), added

    def _fill_shared(self, merge: Merge, writer: Writer) -> Contents:
        draft = self._draft
        store_own = partial(draft.store, self._bases, writer)
        answers = self._channel.ask("store_shared", writer.lease.writer, meanwhile=store_own)
        writer.flush()
        for _, handover in answers:
            adopt(writer, Handover(*handover))
        # The others listed the store later, and may rely on packs that came in between.
        self._repo.refresh(manifests=False)
        self._repo.read_indexes()
        return merge([draft.rounded, *(parse_body(body, one_rank=True) for body, _ in answers)])

    def _store_shared(self, leader: str) -> tuple[bytes, Handover]:
        repo, connection = self._repo, self._channel.connection
        repo.refresh(manifests=False)
        repo.read_indexes()
        guest = Guest(repo, leader, serials_of(connection.rank, connection.size))
        try:
            self._draft.store(self._bases, guest.writer)
            guest.writer.flush()
        finally:
            handover = guest.hand_over([])
        return seal_body(without_replicas(self._draft.rounded)), handover

    def _fill_gathered(self, merge: Merge, writer: Writer) -> Contents:
        draft = self._draft
        bodies = self._channel.ask("describe", *draft.id, meanwhile=partial(draft.store, self._bases, writer))
        parts = [parse_body(body, one_rank=True) for body in bodies]
        # A copy of its own part, whose blobs have no `read` and so are not stored again.
        merged = merge([parse_body(seal_body(draft.rounded), one_rank=True), *parts])
        self._collect(parts, merged, writer)
        self._channel.ask("check_files")
        return merged

    def _describe(self, sequence: int, author: str) -> bytes:
        draft = self._draft
        if replicas := replica_blobs(draft.rounded):
            part = as_part(replicas, owners_in(draft.rounded))
            with suppress(CasckptError):  # Rank 0 has all of it too, so the push is only slower.
                write(self._repo, partial(self._store_replicas, (sequence, author), part))
        own = without_replicas(draft.rounded)
        blobs = own.blobs()
        hashed = map(_as_stored, blobs) if draft.reads_devices else self._repo.workers.map(_as_stored, blobs)
        for blob, (stored, flaws) in zip(blobs, hashed, strict=True):
            blob.stored, blob.flaws = stored, flaws
        return seal_body(own)

    def _store_replicas(self, whole: CheckpointId, part: Contents, writer: Writer) -> None:
        draft = self._draft
        writer.repo.read_indexes()
        store_blobs(writer, part, self._bases, is_snapshot=draft.is_snapshot, reads_devices=draft.reads_devices)
        commit_part(writer, self._run, draft.step, whole, part)

    def _collect(self, parts: list[Contents], merged: Contents, writer: Writer) -> None:
        """Stores the other ranks' blobs that `merged` needs and the store lacks."""
        owners = {blob: (rank, at) for rank, part in enumerate(parts, 1) for at, blob in enumerate(part.blobs())}
        writer.flush()
        lacking = (
            blob
            for blob in merged.blobs()
            if blob in owners and not all(chunks.can_rely_on(writer.repo, chunk) for chunk in blob.ids)
        )
        for batch in batched(lacking, lambda blob: blob.size, _SENT_AT_A_TIME):
            by_rank = defaultdict(list)
            for blob in batch:
                by_rank[owners[blob][0]].append(blob)
            numbers = {rank: ([owners[blob][1] for blob in blobs],) for rank, blobs in by_rank.items()}
            for blobs, sent in zip(by_rank.values(), self._channel.ask_each("send", numbers), strict=True):
                for blob, pieces in zip(blobs, sent, strict=True):
                    blob.read = partial(_chunk_at, pieces)
            store_blobs(writer, merged, self._bases)
            writer.flush()
            for blob in batch:
                blob.read = None

    def _send(self, numbers: list[int]) -> list[list[Buffer]]:
        blobs = without_replicas(self._draft.rounded).blobs()
        return [[_read_chunk(blobs[number], offset) for _, offset, _ in blobs[number].chunks()] for number in numbers]


def _read_chunk(blob: Blob, offset: int) -> Buffer:
    assert blob.read
    return blob.read(offset, min(CHUNK_SIZE, blob.size - offset))


def _as_stored(blob: Blob) -> tuple[bytes, int]:
    """Its `stored` and its `flaws`."""
    digest, parts, flaws = bytes if blob.size <= INLINE_SIZE else chunks.chunk_id, [], 0
    for plain in (_read_chunk(blob, offset) for offset in range(0, blob.size, CHUNK_SIZE)):
        parts.append(digest(plain))
        flaws |= flaws_in(plain, blob.dtype)
    return b"".join(parts), flaws


def _chunk_at(pieces: list[bytes], offset: int, size: int) -> Buffer:
    return pieces[offset // CHUNK_SIZE]
