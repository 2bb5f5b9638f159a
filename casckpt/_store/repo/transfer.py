"""Moves stored chunks into a writer, from another store or from tombstoned packs of its own."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

from casckpt._format.contents import Blob
from casckpt._format.pack import Encoded, Entry
from casckpt._store.repo import chunks
from casckpt._store.repo.reader import Chunk, ChunkRequest, Reader, batched
from casckpt._store.repo.writer import Writer

_CHECKS_AT_A_TIME = 8 << 20


class Wanted(NamedTuple):
    size: int
    dtype: str
    """How to encode it afresh, if it comes to that."""
    plain_size: int
    """Before any rounding."""


class Deltas(NamedTuple):
    """What to do with a chunk that the source holds as a delta. If neither applies, it goes standalone."""

    any_size: bool = False
    """Keep it, however large, where the target has the base: the base's step is going to stay."""
    with_base: bool = False
    """Send a base that the target lacks, for later deltas to share."""


AS_STORED = Deltas(any_size=True, with_base=True)


def wanted_chunks(blobs: Iterable[Blob], widening: dict[Blob, int]) -> dict[bytes, Wanted]:
    return {
        chunk: Wanted(size, blob.dtype, size * widening.get(blob, 1))
        for blob in blobs
        for chunk, _, size in blob.chunks()
    }


def lacking(writer: Writer, wanted: dict[bytes, Wanted]) -> dict[bytes, Wanted]:
    """Those that the writer's store cannot rely on."""
    repo = writer.repo

    def check(batch: list[bytes]) -> list[bytes]:
        return [chunk for chunk in batch if not chunks.can_rely_on(repo, chunk)]

    while True:
        alarm, found = repo.findings.last_alarm, {}
        chunks.scrub(repo, [chunk for chunk in wanted if chunk in repo.index.copies])
        for batch in repo.workers.map(check, batched(wanted, lambda chunk: wanted[chunk].size, _CHECKS_AT_A_TIME)):
            found.update({chunk: wanted[chunk] for chunk in batch})
            writer.lease.renew()
        # After damage, those that passed on trust have to be checked too.
        if repo.findings.last_alarm == alarm:
            return found


def transfer(
    reader: Reader,
    writer: Writer,
    wanted: dict[bytes, Wanted],
    deltas: Deltas | None,
    on_standalone: Callable[[bytes], None] | None = None,
) -> list[bytes]:
    """Copies the chunks, each checked against its hash, and returns those that could not be read.

    With `deltas=None` all go standalone. `on_standalone` hears of each delta that did.
    """
    target = writer.repo
    within = reader.repo is target

    def as_stored(chunk: Chunk, entry: Entry) -> Encoded:
        data = chunk.stored[entry]
        # A view would keep its whole range read in memory.
        return Encoded(entry.id, entry.size, bytes(data) if len(chunk.route) > 1 else data, entry.delta)

    def has_standalone(base: Entry) -> bool:
        return chunks.can_rely_on(target, base.id) and len(target.index.held(base.id) or ()) == 1

    def plan(chunk: Chunk) -> list[Encoded]:
        *bases, entry = chunk.route
        if not bases:
            return [as_stored(chunk, entry)]
        need = wanted[entry.id]
        fits = sum(link.length for link in chunk.route) <= need.plain_size or (within and deltas == AS_STORED)
        # Asked in this order, because a pack that has gone meanwhile no longer counts as tombstoned.
        stays = within and entry.pack.id not in target.index.tombstoned and entry.pack.id in target.index.packs
        delta = [] if stays else [as_stored(chunk, entry)]
        if deltas and (fits or deltas.any_size) and all(map(has_standalone, bases)):
            return delta
        if deltas and fits and deltas.with_base:
            return [*(as_stored(chunk, base) for base in bases), *delta]
        if on_standalone:
            on_standalone(entry.id)
        from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

        return [Encoded(entry.id, entry.size, codec.encode(chunk.plain, need.dtype))]

    failed, sent = [], set()
    with closing(reader.read((ChunkRequest(chunk, need.size) for chunk, need in wanted.items()), plan)) as results:
        for request, parts in results:
            if parts is None:
                failed.append(request.id)
            for part in parts or ():
                if (key := (part.id, part.delta is None)) not in sent:
                    sent.add(key)
                    writer.add(part)
            writer.lease.renew()
    return failed
