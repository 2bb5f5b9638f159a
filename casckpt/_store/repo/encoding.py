"""From blobs to chunks in packs: hashing, the search for NaN, deduplication and encoding, in parallel."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from casckpt._base.errors import DamagedError
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer, Contents
from casckpt._format.pack import Encoded
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases, Place, places
from casckpt._store.repo.deltas import Encoder
from casckpt._store.repo.reader import batched
from casckpt._store.repo.writer import Writer

_MOST_PASSES = 8


def store_blobs(
    writer: Writer, contents: Contents, bases: Bases, *, is_snapshot: bool = False, reads_devices: bool = False
) -> None:
    """Stores each blob that has a `read`, and sets its `stored` and `flaws`.

    Only a snapshot is trusted not to change. With `reads_devices`, this thread does all the reading, in order, and
    the workers do the rest.
    """
    from casckpt._codec.finiteness import flaws_in  # Here, so that listing a store does not wait for numpy.

    repo = writer.repo
    repo.backend.restrict(contents.withheld)
    for blob in contents.blobs():
        if blob.read and blob.size <= INLINE_SIZE:
            blob.stored = bytes(blob.read(0, blob.size)) if blob.size else b""
            blob.flaws = flaws_in(blob.stored, blob.dtype)
    unstored = [place for place in places(contents) if place.blob.read]
    for _ in range(_MOST_PASSES):
        alarm = repo.findings.last_alarm
        chunks.scrub(repo, _store_chunks(writer, unstored, bases, is_snapshot, reads_devices))
        if repo.findings.last_alarm == alarm:
            return
        # Damage was met, so the chunks that were reused on trust have to be checked too, and stored again if need be.
        writer.flush()
    raise DamagedError(f"{repo.url} keeps giving back other bytes than were written; check the disk")


def _store_chunks(
    writer: Writer, unstored: list[Place], bases: Bases, is_snapshot: bool, reads_devices: bool
) -> list[bytes]:
    """Returns the chunks that the store already had."""
    from casckpt._codec.finiteness import flaws_in

    repo, encoder, reused = writer.repo, Encoder(writer.repo, bases, unstored), []
    repo.meter.expect(sum(place.size for place in unstored))
    ids = {place.blob: bytearray() for place in unstored}
    claims: dict[bytes, Place] = {}
    flawed: list[tuple[Blob, int]] = []

    def work(batch: Iterable[tuple[Place, Buffer]]) -> list[tuple[Place, bytes, Encoded | None]]:
        results = []
        for place, plain in batch:
            if not is_snapshot and type(plain) is not bytes:
                # Another thread may be writing to the array, and what is hashed has to be what is encoded.
                live, plain = plain, chunks.scratch("input", place.size)
                plain[:] = live
            chunk_id = chunks.chunk_id(plain)
            if not bases.is_finite(place, chunk_id) and (flaws := flaws_in(plain, place.blob.dtype)):
                flawed.append((place.blob, flaws))
            is_new = claims.setdefault(chunk_id, place) is place and not chunks.can_rely_on(repo, chunk_id)
            results.append((place, chunk_id, encoder.encode(place, chunk_id, plain) if is_new else None))
        return results

    groups = batched(unstored, lambda place: place.size, CHUNK_SIZE)
    batches: Iterator[Iterable[tuple[Place, Buffer]]] = map(_read, groups)
    if reads_devices:
        batches = map(list, batches)
    with closing(repo.workers.map(work, batches, 2 * repo.workers.size + 2)) as results:
        for batch in results:
            for place, chunk_id, encoded in batch:
                ids[place.blob] += chunk_id
                if encoded:
                    writer.add(encoded)
                elif claims[chunk_id] is place:
                    reused.append(chunk_id)
            repo.meter.advance(sum(place.size for place, _, _ in batch))
            writer.lease.renew()
    for blob, joined in ids.items():
        blob.stored, blob.flaws = bytes(joined), 0
    for blob, flaws in flawed:
        blob.flaws = (blob.flaws or 0) | flaws
    return reused


def _read(unstored: list[Place]) -> Iterator[tuple[Place, Buffer]]:
    """Lazy, so that the thread that goes through it does the reading."""
    for place in unstored:
        assert place.blob.read
        yield place, place.blob.read(place.offset, place.size)
