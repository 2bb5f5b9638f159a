"""Sends chunks to another store: each as it is stored, or as a new delta on what that store already holds."""

from collections.abc import Iterator, Sequence

from casckpt._base.errors import DamagedError
from casckpt._format.contents import ID_SIZE, AnyBlob, Blob, Buffer, Contents, LiveBlob
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.pack import MAX_CHAIN_DEPTH, Encoded, PackedChunk
from casckpt._format.precision import round_blob, rounded
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases, ChunkPosition, stored_places
from casckpt._store.repo.chunks import Chunk
from casckpt._store.repo.deltas import Encoder
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.index import DeltaChain
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.transfer import Recode, as_stored, lacking, transfer
from casckpt._store.repo.writer import WriteSession

_MOST_PASSES = 8


def send(
    reader: ChunkReader, writer: WriteSession, wanted: dict[bytes, ChunkPosition], bases: Bases, *, pulling: bool
) -> list[bytes]:
    """Copies the chunks that the writer's store lacks, and returns those that could not be read."""
    source, target = reader.repo, writer.repo
    if pulling and target.backend.cheap_reads:
        reader.prefer(target)
    for _ in range(_MOST_PASSES):
        missing = lacking(writer, wanted)
        alarm = target.findings.last_alarm
        reader.locate_chunks({chunk: place.size for chunk, place in missing.items()})
        if not pulling and source.backend.cheap_reads and not target.backend.cheap_reads:
            source.read_indexes()  # Any of its packs may have a base. A folder gives its own.
        failed = transfer(reader, writer, missing, recoder(reader, target, wanted, missing, bases, pulling=pulling))
        if failed or target.findings.last_alarm == alarm:
            return failed
        # Damage was met in a base, so the chunks that passed on trust have to be checked too.
        writer.flush()
    raise DamagedError(f"{target.url} keeps giving back other bytes than were written; check the disk")


def send_contents(
    reader: ChunkReader, writer: WriteSession, contents: Contents, bases: Bases, *, pulling: bool
) -> Contents:
    """Copies the blobs that are stored, and stores those that are rounded on the way. Returns them all as stored."""
    if unreadable := send(reader, writer, stored_places(contents), bases, pulling=pulling):
        raise reader.failure(unreadable[0], [blob for blob in contents.blobs() if not isinstance(blob, LiveBlob)])
    return store_blobs(writer, contents, bases, is_snapshot=True)


def send_rounded(
    reader: ChunkReader,
    writer: WriteSession,
    contents: Contents,
    precision: dict[str, str],
    bases: Bases,
    *,
    pulling: bool,
    is_part: bool = False,
) -> Contents:
    """Sends a step's contents, or with `is_part` one rank's, rounded to `precision`. Returns them as stored."""

    def round_stored(blob: Blob, rounding: str) -> AnyBlob:
        return round_blob(blob, rounding, reader.random_access(blob))

    writer.repo.backend.restrict(contents.withheld)
    if precision:
        # With no size, as the meter counts these once they are rounded.
        reader.locate_chunks({chunk: 0 for blob in contents.blobs() for chunk in blob.ids})
        contents = rounded(contents, precision, round_stored, is_part=is_part)
    return send_contents(reader, writer, contents, bases, pulling=pulling)


def recoder(
    reader: ChunkReader,
    target: Repository,
    wanted: dict[bytes, ChunkPosition],
    missing: dict[bytes, ChunkPosition],
    bases: Bases,
    *,
    pulling: bool,
) -> Recode:
    """Returns the function that decides how the target stores each missing chunk. The reader has located them."""
    held_bases, fetched = [], 0
    for base, links in (target.index.split(reader.delta_chain(chunk)) for chunk in missing):
        fetched += sum(link.length for link in links)
        if base:
            held_bases.append(base)
    if target.backend.cheap_reads:
        # A link is sent without decoding its base there, and would be lost with it, as would every later link.
        chunks.check(target, held_bases)
    encoder = Encoder(target, bases, wanted.values())
    # Links that have crossed the wire are worth keeping, as the next pull or push will build on the same ones.
    keeps_links = pulling and fetched <= sum(place.plain_size for place in missing.values())

    def recode(chunk: Chunk) -> list[Encoded]:
        entry = chunk.chain[-1]
        place = missing[entry.id]
        held, links = _split(target, chunk.chain)
        previous = encoder.previous(place)
        if not entry.delta:
            # A new root goes as it is, unless the other store's chain can go on without it.
            is_open = previous and not pulling and encoder.can_read(previous[0])
            delta = encoder.delta(place, entry.id, chunk.plain) if is_open else None
            parts = [delta or as_stored(chunk, entry)]
        elif (
            (held or not links[0].delta)
            and encoder.allows(place, held + links)
            and (keeps_links or (len(links) == 1 and (held == previous or len(held) == 1)))
        ):
            parts = [as_stored(chunk, link) for link in links]  # The target's chain goes on with the source's links.
        else:
            return [encoder.encode(place, entry.id, chunk.plain, held)]
        encoder.remember(place, chunk.plain, parts)
        return parts

    return recode


def _split(target: Repository, chain: DeltaChain) -> tuple[DeltaChain, DeltaChain]:
    """Cuts the chain as `Index.split` does, at the last base that the target can rely on."""
    while True:
        held, _ = target.index.split(chain)
        if not held or chunks.can_rely_on(target, held[-1].id):
            return target.index.split(chain)
        if target.index.held(held[-1].id):  # It could not be read, and yet is not known to be damaged.
            return (), chain


def chunk_ids_of(bases: Bases) -> Iterator[bytes]:
    """Yields the chunks of the step that `bases` follows."""
    return (ids[at : at + ID_SIZE] for ids in bases.previous.values() for at in range(0, len(ids), ID_SIZE))


class LocalBaseCache:
    """Gives the bases that a bucket holds without fetching them, which would cost more than the delta saves.

    They come from the local store, or from up to `room` bytes in memory of what was last sent.
    """

    def __init__(self, local: Repository, room: int = 0) -> None:
        self._local, self._room, self._used = local, room, 0
        self._sent: dict[bytes, Encoded] = {}

    def has(self, base: PackedChunk) -> bool:
        return bool(self._chain(base.id) or self._local_chain(base))

    def read(self, base: PackedChunk) -> Buffer | None:
        from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

        stored = self._local_chain(base)
        if stored and (plain := chunks.read_back(self._local, stored, "previous")) is not None:
            return plain
        out, chain = chunks.scratch("previous", base.size), self._chain(base.id)
        try:
            for link in chain:
                codec.decode(link.data, out, out)
        except DamagedError:
            return None
        return out if chain and chunks.chunk_id(out) == base.id else None

    def remember(self, place: ChunkPosition, stored: Sequence[Encoded]) -> None:
        """Keeps in memory what was sent of an 8- or 16-bit tensor, while there is room."""
        # Wider floats change too much for a delta to fit beside its root.
        for part in stored if ITEM_SIZES[place.blob.dtype] <= 2 else ():
            if not part.unlikely_base and self._used + len(part.data) <= self._room:
                self._used += len(part.data)
                self._sent[part.id] = part._replace(data=bytes(part.data))

    def keep_only(self, bases: Bases) -> None:
        """Forgets all but the chains of the step that was sent last."""
        if self._sent:
            self._sent = {link.id: link for chunk in chunk_ids_of(bases) for link in self._chain(chunk)}
            self._used = sum(len(link.data) for link in self._sent.values())

    def _local_chain(self, base: PackedChunk) -> DeltaChain | None:
        return self._local.index.delta_chain(base.id) if self._local.backend.cheap_reads else None

    def _chain(self, chunk: bytes) -> list[Encoded]:
        """Returns the chunk's chain from memory, root first, or nothing if a link of it is not there."""
        chain: list[Encoded] = []
        while len(chain) <= MAX_CHAIN_DEPTH and (link := self._sent.get(chunk)):
            chain.insert(0, link)
            if not link.delta:
                return chain
            chunk = link.delta.base
        return []
