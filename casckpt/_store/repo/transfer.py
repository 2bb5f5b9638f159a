"""Moves stored chunks into a writer, from another store or from tombstoned packs of its own."""

from collections.abc import Callable, Mapping
from contextlib import closing

from casckpt._format.pack import Encoded, PackedChunk
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import ChunkPosition
from casckpt._store.repo.chunks import Chunk, batched
from casckpt._store.repo.reader import ChunkReader, ChunkRequest
from casckpt._store.repo.writer import WriteSession

Recode = Callable[[Chunk], list[Encoded]]
"""Returns what to store of a chunk that has been read and checked."""

_SMALLEST_VIEW = 4096
_CHECKS_AT_A_TIME = 8 << 20


class ChunkSink:
    """Adds copied chunks to a writer. A link that several chains share is added only once."""

    def __init__(self, writer: WriteSession) -> None:
        self._writer = writer
        self._added: set[tuple[bytes, bytes | None]] = set()

    def add(self, parts: list[Encoded]) -> None:
        for part in parts:
            key = (part.id, part.delta.base if part.delta else None)
            if key not in self._added:
                self._added.add(key)
                self._writer.add(part)
        self._writer.lease.renew()


def lacking(writer: WriteSession, wanted: dict[bytes, ChunkPosition]) -> dict[bytes, ChunkPosition]:
    """Returns those of the chunks that the writer's store cannot rely on."""
    repo = writer.repo

    def check(batch: list[bytes]) -> list[bytes]:
        return [chunk for chunk in batch if not chunks.can_rely_on(repo, chunk)]

    while True:
        alarm = repo.findings.last_alarm
        found = {}
        chunks.scrub(repo, [chunk for chunk in wanted if chunk in repo.index.copies])
        for batch in repo.workers.map(check, batched(wanted, lambda chunk: wanted[chunk].size, _CHECKS_AT_A_TIME)):
            found.update({chunk: wanted[chunk] for chunk in batch})
            writer.lease.renew()
        # After damage, those that passed on trust have to be checked too.
        if repo.findings.last_alarm == alarm:
            return found


def transfer(
    reader: ChunkReader, writer: WriteSession, wanted: Mapping[bytes, ChunkPosition | PackedChunk], recode: Recode
) -> list[bytes]:
    """Copies the chunks, each checked against its hash, and returns those that could not be read."""
    failed = []
    sink = ChunkSink(writer)
    with closing(reader.read((ChunkRequest(chunk, need.size) for chunk, need in wanted.items()), recode)) as results:
        for request, parts in results:
            if parts is None:
                failed.append(request.id)
            sink.add(parts or [])
    return failed


def as_stored(chunk: Chunk, entry: PackedChunk) -> Encoded:
    """Returns one entry of the chunk's chain, to be stored again as it is."""
    data = chunk.stored[entry]
    # A view would keep its whole range read in memory, and a small one costs more than a copy.
    is_copied = len(chunk.chain) > 1 or entry.delta or entry.length < _SMALLEST_VIEW
    return Encoded(entry.id, entry.size, bytes(data) if is_copied else data, entry.delta)


def rescue(
    reader: ChunkReader, writer: WriteSession, wanted: Mapping[bytes, ChunkPosition | PackedChunk]
) -> list[bytes]:
    """Copies, within one store, each link of these chunks' chains that a collector is about to take."""
    index = writer.repo.index

    def stays(entry: PackedChunk) -> bool:
        # Asked in this order, because a pack that has gone meanwhile no longer counts as tombstoned.
        return entry.pack.id not in index.tombstoned and entry.pack.id in index.packs

    return transfer(reader, writer, wanted, lambda chunk: [as_stored(chunk, e) for e in chunk.chain if not stays(e)])


def make_standalone(reader: ChunkReader, writer: WriteSession, wanted: dict[bytes, ChunkPosition]) -> list[bytes]:
    """Stores the chunks again without a base, and returns those that could not be read."""
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    def recode(chunk: Chunk) -> list[Encoded]:
        entry = chunk.chain[-1]
        return [Encoded(entry.id, entry.size, codec.encode(chunk.plain, wanted[entry.id].blob.dtype))]

    return transfer(reader, writer, wanted, recode)
