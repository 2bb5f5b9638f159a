"""From blobs to chunks in packs: hashing, deduplication, and the choice between standalone and delta."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, INLINE_SIZE, Blob, Buffer, Contents
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.pack import Delta, Encoded
from casckpt._store import chunks
from casckpt._store.history import History
from casckpt._store.index import Route
from casckpt._store.reader import batched
from casckpt._store.repo import Repo
from casckpt._store.writer import Writer

# The same blob from one step to the next: its name, its type, and which of that name it is.
Slot = tuple[str, str, int]

# Below this, a delta's base id and its second read outweigh what it could save.
_SMALLEST_DELTA = 1024
_LONGEST_REST = 16


@dataclass
class Bases:
    """What one save hands to the next, so that it can store differences."""

    keeps_everything: bool
    previous: dict[Slot, bytes] = field(default_factory=dict)
    """The chunk ids of the step before."""
    barred: set[bytes] = field(default_factory=set)
    """Chunks not to build on, as the remote that they came from holds them only as deltas."""
    rests: dict[tuple[Slot, int], int] = field(default_factory=dict)
    """Saves to sit out, for chunks whose last delta was far too large to be worth trying soon."""

    def follow(self, contents: Contents) -> None:
        slots = _slots(contents.blobs())
        self.previous = {slot: blob.stored for slot, blob in slots if blob.stored and blob.size > INLINE_SIZE}

    def follow_last(self, history: History) -> None:
        with suppress(DamagedError, NotFoundError):  # The next step is then stored standalone.
            for checkpoint in history.checkpoints[-1:]:
                self.follow(checkpoint.open()[1])


class _Job(NamedTuple):
    blob: Blob
    slot: Slot
    offset: int
    size: int
    widening: int


def _slots(blobs: list[Blob]) -> Iterator[tuple[Slot, Blob]]:
    counts: Counter[tuple[str, str]] = Counter()
    for blob in blobs:
        counts[blob.name, blob.dtype] += 1
        yield (blob.name, blob.dtype, counts[blob.name, blob.dtype]), blob


def widenings(contents: Contents) -> dict[Blob, int]:
    """For each rounded blob, how many times larger it would be in a plain file."""
    return {
        piece.blob: ITEM_SIZES[tensor.dtype] // ITEM_SIZES[piece.blob.dtype]
        for tensor in contents.tensors()
        for piece in tensor.pieces
        if piece.blob.dtype != tensor.dtype
    }


def store_blobs(writer: Writer, contents: Contents, bases: Bases) -> None:
    """Stores each blob that has a `read`, and sets its `stored`."""
    repo, widening = writer.repo, widenings(contents)
    jobs, ids = [], {}
    for slot, blob in _slots(contents.blobs()):
        if blob.read and blob.size <= INLINE_SIZE:
            blob.stored = bytes(blob.read(0, blob.size)) if blob.size else b""
        elif blob.read:
            ids[blob] = bytearray()
            for offset in range(0, blob.size, CHUNK_SIZE):
                jobs.append(_Job(blob, slot, offset, min(CHUNK_SIZE, blob.size - offset), widening.get(blob, 1)))
    repo.meter.expect(sum(blob.size for blob in ids))
    claims: dict[bytes, _Job] = {}

    def work(batch: list[_Job]) -> list[tuple[_Job, bytes, Encoded | None]]:
        results = []
        for job in batch:
            assert job.blob.read
            plain = job.blob.read(job.offset, job.size)
            chunk_id = chunks.chunk_id(plain)
            is_new = claims.setdefault(chunk_id, job) is job and not chunks.can_rely_on(repo, chunk_id)
            results.append((job, chunk_id, _encode(repo, job, chunk_id, plain, bases) if is_new else None))
        return results

    batches = batched(jobs, lambda job: job.size, CHUNK_SIZE)
    with closing(repo.workers.map(work, batches, 2 * repo.workers.size + 2)) as results:
        for batch in results:
            for job, chunk_id, encoded in batch:
                ids[job.blob] += chunk_id
                if encoded:
                    writer.add(encoded)
            repo.meter.advance(sum(job.size for job, _, _ in batch))
            writer.presence.beat()
    for blob, joined in ids.items():
        blob.stored = bytes(joined)


def _encode(repo: Repo, job: _Job, chunk_id: bytes, plain: Buffer, bases: Bases) -> Encoded:
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    worth_trying = job.size >= _SMALLEST_DELTA and codec.has_delta(job.blob.dtype)
    delta = _delta(repo, job, chunk_id, plain, bases) if worth_trying else None
    return delta or Encoded(chunk_id, job.size, codec.encode(plain, job.blob.dtype))


def _delta(repo: Repo, job: _Job, chunk_id: bytes, plain: Buffer, bases: Bases) -> Encoded | None:
    from casckpt import _codec as codec

    place, at = (job.slot, job.offset), job.offset // CHUNK_SIZE * ID_SIZE
    if bases.rests.get(place):
        bases.rests[place] -= 1
        return None
    route = repo.index.held(bases.previous.get(job.slot, b"")[at : at + ID_SIZE])
    if not route:
        return None
    base = route.base or route.entry
    if base.size != job.size or base.id in bases.barred or base.id == chunk_id:
        return None
    before = route.entry.delta or Delta(base.id, 1, base.length)
    # Past the average cost of a save since the base, a new base is cheaper in the long run. Runs end, and a
    # late base may never pay back, so it waits for an eighth more.
    limit = min(base.length, before.spent * 9 // (8 * before.saves))
    # Where the base's own step may go, base and delta together must not outgrow a plain file.
    room = limit if bases.keeps_everything else job.size * job.widening - base.length
    if room <= 0 or (base_plain := chunks.read_route(repo, Route(base), "previous")) is None:
        return None
    data = codec.encode_delta(plain, base_plain, job.blob.dtype)
    if len(data) + ID_SIZE <= min(limit, room):
        return Encoded(chunk_id, job.size, data, Delta(base.id, before.saves + 1, before.spent + len(data)))
    if not route.base:  # Even the step just before is too far.
        bases.rests[place] = min(_LONGEST_REST, int(8 * (len(data) / min(limit, room) - 1)))
    return None
