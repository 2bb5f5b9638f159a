"""One save by several ranks. Rank 0 commits the manifest, and alone rotates and pushes.

Shards go from each rank straight into the shared store. Without shards the other ranks need no disk: they name
their chunks, and send rank 0 those that it lacks.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer, Contents, leaves
from casckpt._format.precision import rounded
from casckpt._format.selection import Selection
from casckpt._run.lane import Handlers, Lane
from casckpt._run.link import LostRankError
from casckpt._run.pusher import Pusher
from casckpt._run.saver import Saver, Snapshot
from casckpt._run.team import Ranks
from casckpt._state import merge_ranks
from casckpt._store import chunks
from casckpt._store.encoding import store_blobs
from casckpt._store.guests import adopt, require_shared, store_as_guest
from casckpt._store.markers import Presence
from casckpt._store.reader import batched
from casckpt._store.repo import Repo
from casckpt._store.retention import Keep
from casckpt._store.writer import Writer

_SENT_AT_A_TIME = 128 << 20


class _JointSaver(Saver):
    def __init__(
        self, team: Ranks, repo: Repo, run: str, keep: Keep | None, precision: dict[str, str], pushers: Sequence[Pusher]
    ) -> None:
        super().__init__(repo, run, keep, precision, pushers)
        self._team, self._lane, self.ranks = team, Lane(team.link, "saves"), team.size
        self._is_shared = False


class LeadSaver(_JointSaver):
    def require_shared_store(self) -> None:
        def show_marker() -> None:
            presence = Presence(self.repo)
            try:
                self._team.calls.ask("look", presence.writer)
            finally:
                presence.withdraw()

        if not self._is_shared:
            self._team.calls.lead(show_marker)
            self._is_shared = True

    def _write(self, snapshot: Snapshot) -> None:
        self._lane.lead(partial(super()._write, snapshot))

    def _store(self, writer: Writer, contents: Contents, snapshot: Snapshot) -> Contents:
        store_own = partial(super()._store, writer, contents, snapshot)
        if snapshot.sharded:
            answers = self._lane.ask("store", writer.presence.writer, meanwhile=store_own)
            adopt(writer, (added for _, added in answers))
            return merge_ranks([contents, *(parse_body(body, one_rank=True) for body, _ in answers)])
        parts = [parse_body(body, one_rank=True) for body in self._lane.ask("describe", meanwhile=store_own)]
        # A copy of its own part, whose blobs have no `read` and so are not stored again.
        merged = merge_ranks([parse_body(seal_body(contents), one_rank=True), *parts])
        self._collect_from(parts, writer, merged)
        self._lane.ask("check_files")
        return merged

    def _collect_from(self, parts: list[Contents], writer: Writer, merged: Contents) -> None:
        """Stores the other ranks' blobs that `merged` needs and the store lacks."""
        owners = {blob: (rank, at) for rank, part in enumerate(parts, 1) for at, blob in enumerate(part.blobs())}
        writer.flush()
        lacking = (
            blob
            for blob in merged.blobs()
            if blob in owners and not all(chunks.can_rely_on(self.repo, chunk) for chunk in blob.ids)
        )
        for batch in batched(lacking, lambda blob: blob.size, _SENT_AT_A_TIME):
            by_rank = defaultdict(list)
            for blob in batch:
                by_rank[owners[blob][0]].append(blob)
            numbers = {rank: ([owners[blob][1] for blob in blobs],) for rank, blobs in by_rank.items()}
            for blobs, sent in zip(by_rank.values(), self._lane.ask_each("send", numbers), strict=True):
                for blob, pieces in zip(blobs, sent, strict=True):
                    blob.read = partial(_chunk_at, pieces)
            store_blobs(writer, merged, self.bases)
            writer.flush()
            for blob in batch:
                blob.read = None


class FollowingSaver(_JointSaver):
    def require_shared_store(self) -> None:
        if not self._is_shared:
            self._team.calls.follow({"look": partial(require_shared, self.repo)})
            self._is_shared = True

    def _write(self, snapshot: Snapshot) -> None:
        part = _Part(self, self._team, snapshot, self._precision)
        handlers: Handlers = {
            "store": part.store,
            "describe": part.describe,
            "send": part.send,
            "check_files": part.check_files,
        }
        try:
            self._lane.follow(handlers)
        except LostRankError as error:
            raise LostRankError(
                f"step {snapshot.step} was not confirmed, and earlier steps are intact: {error}"
            ) from error
        finally:
            if snapshot.files:
                snapshot.files.close()
        self.bases.follow(part.contents)
        self._time(snapshot)


class _Part:
    """What a rank other than 0 does with its snapshot when asked."""

    def __init__(self, saver: Saver, team: Ranks, snapshot: Snapshot, precision: dict[str, str]) -> None:
        self._saver, self._team, self._snapshot, self._precision = saver, team, snapshot, precision
        self.contents = snapshot.contents

    def store(self, host: str) -> tuple[bytes, int]:
        saver, team = self._saver, self._team
        added = store_as_guest(saver.repo, host, team.rank, team.size, self._rounded(), saver.bases)
        self.check_files()
        return seal_body(self.contents), added

    def describe(self) -> bytes:
        blobs = self._rounded().blobs()
        for blob, stored in zip(blobs, self._saver.repo.workers.map(_as_stored, blobs), strict=True):
            blob.stored = stored
        return seal_body(self.contents)

    def send(self, numbers: list[int]) -> list[list[Buffer]]:
        blobs = self.contents.blobs()
        return [[_read_chunk(blobs[number], offset) for _, offset, _ in blobs[number].chunks()] for number in numbers]

    def check_files(self) -> None:
        if self._snapshot.files:
            self._snapshot.files.check_unchanged()

    def _rounded(self) -> Contents:
        # A rule for something that rank 0 saves is no cause for a warning here.
        paths = [path for path, _ in leaves(self._snapshot.contents.tree)] if self._precision else []
        rules = {rule: dtype for rule, dtype in self._precision.items() if any(map(Selection(rule).matches, paths))}
        self.contents = rounded(self._snapshot.contents, rules)
        return self.contents


def _read_chunk(blob: Blob, offset: int) -> Buffer:
    assert blob.read
    return blob.read(offset, min(CHUNK_SIZE, blob.size - offset))


def _as_stored(blob: Blob) -> bytes:
    digest = bytes if blob.size <= INLINE_SIZE else chunks.chunk_id
    return b"".join(digest(_read_chunk(blob, offset)) for offset in range(0, blob.size, CHUNK_SIZE))


def _chunk_at(pieces: list[bytes], offset: int, size: int) -> Buffer:
    return pieces[offset // CHUNK_SIZE]
