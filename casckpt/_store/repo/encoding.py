"""From blobs to chunks in packs: hashing, the search for NaN, deduplication and encoding, in parallel."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing

from casckpt._base.errors import DamagedError
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, AnyBlob, Blob, Buffer, Contents, LiveBlob
from casckpt._format.pack import Encoded
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases, ChunkPosition, places
from casckpt._store.repo.chunks import batched
from casckpt._store.repo.deltas import Encoder, NewChunk
from casckpt._store.repo.writer import WriteSession

_MOST_PASSES = 8
# A worker has to win the GIL several times for each batch, which takes 5 ms each time beside a busy thread.
_LARGEST_BATCH = 8 << 20
_ALL_BATCHES = 32 << 20
_LEAST_COUNTED = 4 << 10
"""What a smaller chunk counts for in a batch, because of the objects around it."""

_Batch = tuple[list[ChunkPosition], Iterable[Buffer]]


def store_blobs(
    writer: WriteSession, contents: Contents, bases: Bases, *, is_snapshot: bool = False, reads_devices: bool = False
) -> Contents:
    """Stores the live blobs, and returns the contents with a stored blob in place of each.

    Only a snapshot is trusted not to change. With `reads_devices`, this thread does all the reading, in order, and
    the workers do the rest.
    """
    repo = writer.repo
    repo.backend.restrict(contents.withheld)
    if not (live := contents.live_blobs()):
        return contents
    inlined: dict[AnyBlob, Blob] = {blob: _inlined(blob) for blob in live if blob.size <= INLINE_SIZE}
    unstored = [place for place in places(contents) if isinstance(place.blob, LiveBlob)]
    for _ in range(_MOST_PASSES):
        alarm = repo.findings.last_alarm
        encoder = Encoder(repo, bases, unstored)
        stored, reused = _store_chunks(writer, unstored, encoder, bases, is_snapshot, reads_devices)
        if repo.backend.cheap_reads and not chunks.check(repo, encoder.unread_bases):
            writer.flush()  # First, or the new links would count as checked since the alarm.
            repo.findings.raise_alarm()
        chunks.scrub(repo, reused)
        if repo.findings.last_alarm == alarm:
            return contents.with_blobs(inlined | stored)
        # Damage was met, so the chunks that were reused on trust have to be checked too, and stored again if need be.
        writer.flush()
    raise DamagedError(f"{repo.url} keeps giving back other bytes than were written; check the disk")


def _inlined(blob: LiveBlob) -> Blob:
    """Returns a tiny blob with its bytes, which go into the manifest itself."""
    from casckpt._codec.finiteness import flaws_in  # Here, so that listing a store does not wait for numpy.

    data = bytes(blob.read(0, blob.size)) if blob.size else b""
    return Blob(blob.name, blob.dtype, blob.size, stored=data, flaws=flaws_in(data, blob.dtype))


def _store_chunks(
    writer: WriteSession,
    unstored: list[ChunkPosition],
    encoder: Encoder,
    bases: Bases,
    is_snapshot: bool,
    reads_devices: bool,
) -> tuple[dict[AnyBlob, Blob], list[bytes]]:
    """Adds the new chunks to the writer. Returns each blob as stored, and the chunks that the store already had."""
    from casckpt._codec.finiteness import flaws_in

    repo = writer.repo
    total = sum(place.size for place in unstored)
    workers = max(repo.workers.size, 1)
    # A small step is still spread over all the workers.
    batch_size = max(CHUNK_SIZE, min(_LARGEST_BATCH, _ALL_BATCHES // workers, total // (4 * workers)))
    repo.meter.expect(total)
    ids: dict[AnyBlob, bytearray] = defaultdict(bytearray)
    first_places: dict[bytes, ChunkPosition] = {}
    flawed: list[tuple[AnyBlob, int]] = []
    reused: list[bytes] = []

    def work(batch: _Batch) -> tuple[list[ChunkPosition], list[bytes], list[Encoded]]:
        group, plains = batch
        chunk_ids, new = [], []
        for place, plain in zip(group, plains if is_snapshot else _copied(batch, batch_size), strict=True):
            chunk_id = chunks.chunk_id(plain)
            chunk_ids.append(chunk_id)
            if not bases.is_finite(place, chunk_id) and (flaws := flaws_in(plain, place.blob.dtype)):
                flawed.append((place.blob, flaws))
            if first_places.setdefault(chunk_id, place) is not place:
                continue  # It occurs twice in this step.
            if chunks.can_rely_on(repo, chunk_id):
                reused.append(chunk_id)
            else:
                new.append(NewChunk(place, chunk_id, plain))
        return group, chunk_ids, encoder.encode_all(new)

    groups = batched(unstored, lambda place: max(place.size, _LEAST_COUNTED), batch_size)
    batches = ((group, list(_read(group)) if reads_devices else _read(group)) for group in groups)
    with closing(repo.workers.map(work, batches, repo.workers.size + 2)) as results:
        for group, chunk_ids, encoded in results:
            for place, chunk_id in zip(group, chunk_ids, strict=True):
                ids[place.blob] += chunk_id
            for chunk in encoded:
                writer.add(chunk)
            repo.meter.advance(sum(place.size for place in group))
            writer.lease.renew()
    flaws_of: defaultdict[AnyBlob, int] = defaultdict(int)
    for blob, flaws in flawed:
        flaws_of[blob] |= flaws
    return {
        blob: Blob(blob.name, blob.dtype, blob.size, stored=bytes(joined), flaws=flaws_of.get(blob, 0))
        for blob, joined in ids.items()
    }, reused


def _copied(batch: _Batch, batch_size: int) -> Iterator[Buffer]:
    """Copies a batch's chunks. Another thread may be writing to them, and what is hashed has to be what is encoded."""
    end = 0
    for place, plain in zip(*batch, strict=True):
        if type(plain) is bytes:
            yield plain
            continue
        copy = chunks.scratch("input", batch_size + CHUNK_SIZE)[end : end + place.size]
        copy[:] = plain
        end += place.size
        yield copy


def _read(unstored: list[ChunkPosition]) -> Iterator[Buffer]:
    """Reads the chunks lazily, so that the thread that goes through them does the reading."""
    for place in unstored:
        assert isinstance(place.blob, LiveBlob)
        yield place.blob.read(place.offset, place.size)
