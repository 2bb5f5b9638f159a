"""From blobs to chunks in packs: hashing, deduplication, and the choice between standalone and delta."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from casckpt._base.errors import DamagedError
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, INLINE_SIZE, Blob, Buffer, Contents
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.pack import Delta, Encoded, Entry
from casckpt._format.precision import compact_blobs
from casckpt._store.repo import chunks
from casckpt._store.repo.reader import batched
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import Writer

# The same blob from one step to the next: its name, its type, and which of that name it is.
Slot = tuple[str, str, int]

# Below this, a delta's base id and its second read outweigh what it could save.
_SMALLEST_DELTA = 1024
_SMALLEST_SAMPLED, _SAMPLE_SLICES, _SAMPLE_SLICE = 128 << 10, 16, 128
# A delta of a small sample predicts the whole chunk's. It is rough, so only a clearly bad result skips the attempt.
_SAMPLE_OVERHEAD, _SAMPLE_DOUBT = 96, 1.3
_MOST_PASSES = 8


@dataclass
class Bases:
    """What one save hands to the next, so that it can store differences."""

    keeps_everything: bool
    previous: dict[Slot, bytes] = field(default_factory=dict)
    """The chunk ids of the step before."""
    barred: set[bytes] = field(default_factory=set)
    """Chunks not to build on, as the remote that they came from holds them only as deltas."""
    samples: dict[tuple[Slot, int], tuple[bytes, bytes]] = field(default_factory=dict)
    """Each base's id and a little of it, to tell without reading it back that a delta would be far too large."""

    def follow(self, contents: Contents) -> None:
        # Compact moments are rounded at random, so their deltas would save too little to be worth the time.
        standalone = compact_blobs(contents)
        slots = _slots([blob for blob in contents.blobs() if blob not in standalone])
        self.previous = {slot: blob.stored for slot, blob in slots if blob.stored and blob.size > INLINE_SIZE}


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


def store_blobs(
    writer: Writer, contents: Contents, bases: Bases, *, is_snapshot: bool = False, reads_devices: bool = False
) -> None:
    """Stores each blob that has a `read`, and sets its `stored`. Only a snapshot is trusted not to change.

    With `reads_devices`, this thread does all the reading, in order, and the workers do the rest.
    """
    repo, widening = writer.repo, widenings(contents)
    jobs = []
    for slot, blob in _slots(contents.blobs()):
        if blob.read and blob.size <= INLINE_SIZE:
            blob.stored = bytes(blob.read(0, blob.size)) if blob.size else b""
        elif blob.read:
            for offset in range(0, blob.size, CHUNK_SIZE):
                jobs.append(_Job(blob, slot, offset, min(CHUNK_SIZE, blob.size - offset), widening.get(blob, 1)))
    for _ in range(_MOST_PASSES):
        alarm = repo.findings.last_alarm
        chunks.scrub(repo, _store_chunks(writer, jobs, bases, is_snapshot, reads_devices))
        if repo.findings.last_alarm == alarm:
            return
        # Damage was met, so the chunks that were reused on trust have to be checked too, and stored again if need be.
        writer.flush()
    raise DamagedError(f"{repo.url} keeps giving back other bytes than were written; check the disk")


def _store_chunks(
    writer: Writer, jobs: list[_Job], bases: Bases, is_snapshot: bool, reads_devices: bool
) -> list[bytes]:
    """Returns the chunks that the store already had."""
    repo, reused = writer.repo, []
    repo.meter.expect(sum(job.size for job in jobs))
    ids = {job.blob: bytearray() for job in jobs}
    claims: dict[bytes, _Job] = {}

    def work(batch: Iterable[tuple[_Job, Buffer]]) -> list[tuple[_Job, bytes, Encoded | None]]:
        results = []
        for job, plain in batch:
            if not is_snapshot and type(plain) is not bytes:
                # Another thread may be writing to the array, and what is hashed has to be what is encoded.
                live, plain = plain, chunks.scratch("input", job.size)
                plain[:] = live
            chunk_id = chunks.chunk_id(plain)
            is_new = claims.setdefault(chunk_id, job) is job and not chunks.can_rely_on(repo, chunk_id)
            results.append((job, chunk_id, _encode(repo, job, chunk_id, plain, bases) if is_new else None))
        return results

    batches: Iterator[Iterable[tuple[_Job, Buffer]]] = map(_read, batched(jobs, lambda job: job.size, CHUNK_SIZE))
    if reads_devices:
        batches = map(list, batches)
    with closing(repo.workers.map(work, batches, 2 * repo.workers.size + 2)) as results:
        for batch in results:
            for job, chunk_id, encoded in batch:
                ids[job.blob] += chunk_id
                if encoded:
                    writer.add(encoded)
                elif claims[chunk_id] is job:
                    reused.append(chunk_id)
            repo.meter.advance(sum(job.size for job, _, _ in batch))
            writer.lease.renew()
    for blob, joined in ids.items():
        blob.stored = bytes(joined)
    return reused


def _read(jobs: list[_Job]) -> Iterator[tuple[_Job, Buffer]]:
    """Lazy, so that the thread that goes through it does the reading."""
    for job in jobs:
        assert job.blob.read
        yield job, job.blob.read(job.offset, job.size)


def _encode(repo: Repo, job: _Job, chunk_id: bytes, plain: Buffer, bases: Bases) -> Encoded:
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    dtype, place = job.blob.dtype, (job.slot, job.offset)
    if job.size < _SMALLEST_DELTA or not codec.has_delta(dtype):
        return Encoded(chunk_id, job.size, codec.encode(plain, dtype))
    sample, is_hopeless = _sample(plain), False
    if offer := _offer(repo, job, bases):
        base, before, most = offer
        sampled_id, base_sample = bases.samples.get(place, (None, b""))
        if sampled_id == base.id and len(base_sample) == len(sample):
            likely = len(codec.encode_delta(sample, base_sample, dtype)) - _SAMPLE_OVERHEAD
            is_hopeless = likely / len(sample) > _SAMPLE_DOUBT * most / job.size
        base_plain = None if is_hopeless or base.id == chunk_id else chunks.read_back(repo, (base,), "previous")
        if base_plain is not None and len(data := codec.encode_delta(plain, base_plain, dtype)) + ID_SIZE <= most:
            delta = Delta(base.id, before.saves + 1, before.spent + len(data))
            return Encoded(chunk_id, job.size, data, delta)
    if sample:
        bases.samples[place] = (chunk_id, sample)
    return Encoded(chunk_id, job.size, codec.encode(plain, dtype), unlikely_base=is_hopeless)


def _offer(repo: Repo, job: _Job, bases: Bases) -> tuple[Entry, Delta, int] | None:
    """The chunk's base, what its line has cost so far, and the most bytes that a delta on it may take."""
    at = job.offset // CHUNK_SIZE * ID_SIZE
    route = repo.index.held(bases.previous.get(job.slot, b"")[at : at + ID_SIZE])
    if not route:
        return None
    base = route[0]
    before = route[-1].delta or Delta(base.id, 1, base.length)
    # Once a delta costs more than the average save since its base, a new base is cheaper in the long run. But the
    # run may end before that pays back, so deltas go on until they cost an eighth more.
    most = min(base.length, before.spent * 9 // (8 * before.saves))
    # Where the base's own step may go, base and delta together must not outgrow a plain file.
    if not bases.keeps_everything:
        most = min(most, job.size * job.widening - base.length)
    return (base, before, most) if base.size == job.size and base.id not in bases.barred and most > ID_SIZE else None


def _sample(plain: Buffer) -> bytes:
    """Slices from all over a large chunk, each of whole elements."""
    stride = len(plain) // _SAMPLE_SLICES // 8 * 8
    starts = range(0, stride * _SAMPLE_SLICES, stride) if len(plain) >= _SMALLEST_SAMPLED else ()
    return b"".join(plain[start : start + _SAMPLE_SLICE] for start in starts)
