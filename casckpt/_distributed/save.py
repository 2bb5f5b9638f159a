"""One save by several ranks. Rank 0 commits the manifest, and alone rotates and pushes.

Shards go from each rank straight into the shared store. Without shards the other ranks need no disk: they name
their chunks, and send rank 0 those that it lacks.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from casckpt._codec.finiteness import flaws_in
from casckpt._distributed.channel import Channel, Handlers
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.shared_lease import adopt, write_under
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer, Contents
from casckpt._state import merge_ranks
from casckpt._store.history.commit import Draft, Fill
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.reader import batched
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import Writer

_SENT_AT_A_TIME = 128 << 20


def lead(channel: Channel, draft: Draft, bases: Bases, sharded: bool, commit: Callable[[Fill], Contents]) -> Contents:
    def fill(writer: Writer) -> Contents:
        store_own = partial(draft.store, bases, writer)
        if sharded:
            answers = channel.ask("store", writer.lease.writer, meanwhile=store_own)
            adopt(writer, (added for _, added in answers))
            return merge_ranks([draft.rounded, *(parse_body(body, one_rank=True) for body, _ in answers)])
        parts = [parse_body(body, one_rank=True) for body in channel.ask("describe", meanwhile=store_own)]
        # A copy of its own part, whose blobs have no `read` and so are not stored again.
        merged = merge_ranks([parse_body(seal_body(draft.rounded), one_rank=True), *parts])
        _collect(channel, parts, merged, writer, bases)
        channel.ask("check_files")
        return merged

    committed: list[Contents] = []
    channel.lead(lambda: committed.append(commit(fill)))
    return committed[0]


def _collect(channel: Channel, parts: list[Contents], merged: Contents, writer: Writer, bases: Bases) -> None:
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
        for blobs, sent in zip(by_rank.values(), channel.ask_each("send", numbers), strict=True):
            for blob, pieces in zip(blobs, sent, strict=True):
                blob.read = partial(_chunk_at, pieces)
        store_blobs(writer, merged, bases)
        writer.flush()
        for blob in batch:
            blob.read = None


def follow(channel: Channel, repo: Repo, draft: Draft, bases: Bases) -> Contents:
    """What a rank other than 0 does with its part when asked."""
    part = replace(draft, is_part=True)

    def store(leader: str) -> tuple[bytes, int]:
        added = write_under(repo, leader, channel.connection.rank, part.ranks, partial(part.store, bases))
        return seal_body(part.rounded), added

    def describe() -> bytes:
        blobs = part.rounded.blobs()
        hashed = map(_as_stored, blobs) if part.reads_devices else repo.workers.map(_as_stored, blobs)
        for blob, (stored, flaws) in zip(blobs, hashed, strict=True):
            blob.stored, blob.flaws = stored, flaws
        return seal_body(part.rounded)

    def send(numbers: list[int]) -> list[list[Buffer]]:
        blobs = part.rounded.blobs()
        return [[_read_chunk(blobs[number], offset) for _, offset, _ in blobs[number].chunks()] for number in numbers]

    handlers: Handlers = {"store": store, "describe": describe, "send": send, "check_files": part.check_files}
    try:
        channel.follow(handlers)
    except LostRankError as error:
        raise LostRankError(f"step {draft.step} was not confirmed, and earlier steps are intact: {error}") from error
    return part.rounded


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
