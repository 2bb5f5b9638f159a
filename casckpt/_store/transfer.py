"""Moves stored chunks into a writer, from another store or from doomed packs of its own."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

from casckpt._format.contents import Blob
from casckpt._format.pack import Encoded, Entry
from casckpt._store import chunks
from casckpt._store.reader import Chunk, Reader, Request, batched
from casckpt._store.writer import Writer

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

    found: dict[bytes, Wanted] = {}
    for batch in repo.workers.map(check, batched(wanted, lambda chunk: wanted[chunk].size, _CHECKS_AT_A_TIME)):
        found |= {chunk: wanted[chunk] for chunk in batch}
        writer.presence.beat()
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
        return Encoded(entry.id, entry.size, bytes(data) if chunk.route.base else data, entry.delta)

    def plan(chunk: Chunk) -> list[Encoded]:
        entry, base = chunk.route
        if not base:
            return [as_stored(chunk, entry)]
        need = wanted[entry.id]
        fits = base.length + entry.length <= need.plain_size or (within and deltas == AS_STORED)
        has_base = target.index.held_base(base.id) and chunks.can_rely_on(target, base.id)
        # In this order: a pack that has gone meanwhile is no longer among the doomed.
        stays = within and entry.pack.id not in target.index.doomed and entry.pack.id in target.index.packs
        delta = [] if stays else [as_stored(chunk, entry)]
        if deltas and has_base and target.index.held_base(base.id) and (fits or deltas.any_size):
            return delta
        if deltas and fits and deltas.with_base:
            return [as_stored(chunk, base), *delta]
        if on_standalone:
            on_standalone(entry.id)
        from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

        return [Encoded(entry.id, entry.size, codec.encode(chunk.plain, need.dtype))]

    failed, sent = [], set()
    with closing(reader.read((Request(chunk, need.size) for chunk, need in wanted.items()), plan)) as results:
        for request, parts in results:
            if parts is None:
                failed.append(request.id)
            for part in parts or ():
                if (key := (part.id, part.delta is None)) not in sent:
                    sent.add(key)
                    writer.add(part)
            writer.presence.beat()
    return failed
