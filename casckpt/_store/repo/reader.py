"""The one way that chunks are read: in parallel, each from the first source that has it intact."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from casckpt._backends.window import RequestWindow, at_once
from casckpt._base.errors import CasckptError
from casckpt._base.pool import Pool
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer
from casckpt._format.names import ManifestName
from casckpt._format.pack import Encoded, PackedChunk, is_link
from casckpt._format.precision import Read
from casckpt._store.repo import chunks
from casckpt._store.repo.cache import CacheSource, ChunkCache
from casckpt._store.repo.chunks import Chunk, batched
from casckpt._store.repo.index import DeltaChain
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.source import StoreSource

T = TypeVar("T")

_MEMORY_OF_A_DECODER = 16 << 20
_FIRST_REQUESTS = 8
# The bytes of links that are fetched together. No decoder can start until the first have come.
_LINKS_FROM_A_DISK = 4 << 20
_LINKS_FROM_AFAR = 48 << 20


class ChunkRequest(NamedTuple):
    """A chunk that is to be read."""

    id: bytes
    size: int
    out: memoryview | None = None
    """Where to decode it; without one, into scratch."""


class _ChunkPlan(NamedTuple):
    """The first way in which a request is tried."""

    request: ChunkRequest
    source: StoreSource
    chain: DeltaChain
    """What has to be fetched from `source`."""
    base_source: StoreSource | CacheSource | None = None
    """A nearer source that has the start of the chain."""
    base: DeltaChain = ()


_Fetched = dict[PackedChunk, memoryview]
_Batch = tuple[list[_ChunkPlan], _Fetched]
"""Some plans, with the stored bytes that have been fetched for them so far."""


class Keeper(Protocol):
    """Stores the chunks that a reader has read for another purpose."""

    def recode(self, chunk: Chunk) -> list[Encoded]:
        """Returns what to store of the chunk. It is called on a worker."""

    def add(self, parts: list[Encoded]) -> None:
        """Stores what `recode` returned. It is called in the reading thread."""


class ChunkReader:
    """A `Fetcher` that tries the cache, and then the stores in the order given.

    A store is given with the manifest that is being read, or alone if the caller has listed its packs. Any store may
    serve a chunk, since its id is the hash of its bytes; so a rounded copy cannot pass for an exact one. A store that
    does not answer is passed over, and is an error only if no other has the chunk.
    """

    def __init__(
        self, stores: Iterable[tuple[Repository, ManifestName] | Repository], cache: ChunkCache | None = None
    ) -> None:
        sources: dict[Repository, StoreSource] = {}
        for store in stores:
            source = StoreSource(*store) if isinstance(store, tuple) else StoreSource(store)
            sources.setdefault(source.repo, source)
        self._sources = list(sources.values())
        self._main = next((source for source in self._sources if source.name), self._sources[-1])
        self.repo = self._main.repo
        """The store that the step is read from, if all goes well. Its threads and its meter are used."""
        self.cache = None
        if cache and self._main.name:
            self.cache = CacheSource(cache, self.repo.record(self._main.name).plain_size)
        self.keeper: Keeper | None = None
        self._most_requests = max(2, self.repo.backend.most_reads)
        self._decoders = self.repo.workers
        self._has_failed = False

    def prefer(self, disk: Repository) -> None:
        """Puts a store first among the sources, unless it is one already. The caller has listed its packs."""
        if all(source.repo is not disk for source in self._sources):
            self._sources.insert(0, StoreSource(disk))

    def limit_memory(self, nbytes: int) -> None:
        """Reads with fewer requests and threads, each of which has buffers of its own, to take about `nbytes`."""
        self._most_requests = max(2, min(self._most_requests, nbytes // 4 // self.repo.backend.read_batch))
        self._decoders = Pool(min(self._decoders.size, max(1, nbytes // 2 // _MEMORY_OF_A_DECODER)))

    def fill(self, jobs: Sequence[tuple[Blob, memoryview]]) -> None:
        """Reads each blob into its buffer. A chunk that occurs several times is read once."""
        requests: dict[tuple[bytes, int], ChunkRequest] = {}
        repeats: defaultdict[tuple[bytes, int], list[memoryview]] = defaultdict(list)
        for blob, out in jobs:
            if 0 < blob.size <= INLINE_SIZE:
                out[:] = blob.stored or b""
            for chunk, at, size in blob.chunks():
                if (chunk, size) in requests:
                    repeats[chunk, size].append(out[at : at + size])
                else:
                    requests[chunk, size] = ChunkRequest(chunk, size, out[at : at + size])
        self.locate_chunks({request.id: request.size for request in requests.values()})
        with closing(self.read(requests.values(), lambda chunk: chunk.plain)) as results:
            for request, plain in results:
                if plain is None:
                    raise self.failure(request.id, [blob for blob, _ in jobs])
                for out in repeats.get((request.id, request.size), ()):
                    out[:] = plain

    def stream(self, blobs: Sequence[Blob]) -> Iterator[Buffer]:
        """Yields the blobs' bytes in order, a chunk at a time."""
        self.locate(blobs)
        requests = (ChunkRequest(chunk, size) for blob in blobs for chunk, _, size in blob.chunks())
        with closing(self.read(requests, lambda chunk: bytes(chunk.plain))) as results:
            for blob in blobs:
                if 0 < blob.size <= INLINE_SIZE:
                    yield blob.stored or b""
                for chunk in blob.ids:
                    if (plain := next(results)[1]) is None:
                        raise self.failure(chunk, [blob])
                    yield plain

    def random_access(self, blob: Blob) -> Read:
        """Returns a function that reads any range of the blob, as a live blob's does. Call `locate` first."""
        ids = blob.ids

        def read(offset: int, size: int) -> Buffer:
            if not ids:
                return (blob.stored or b"")[offset : offset + size]
            first = offset // CHUNK_SIZE * CHUNK_SIZE
            out = bytearray()
            for at in range(first, offset + size, CHUNK_SIZE):
                request = ChunkRequest(ids[at // CHUNK_SIZE], min(CHUNK_SIZE, blob.size - at))
                if not (chunk := self._read_any_copy(request)):
                    raise self.failure(request.id, [blob])
                out += chunk.plain
            return memoryview(out)[offset - first :][:size]

        return read

    def locate(self, blobs: Sequence[Blob]) -> None:
        """Finds out where the blobs' chunks are, ahead of reading them."""
        self.repo.meter.expect(sum(blob.size for blob in blobs if blob.size > INLINE_SIZE))
        self._locate([chunk for blob in dict.fromkeys(blobs) for chunk in blob.ids])

    def locate_chunks(self, sizes: dict[bytes, int], position: float | None = None) -> None:
        """Like `locate`. For a few chunks, their `position` in the step, from 0 to 1, saves reading all its indexes."""
        self.repo.meter.expect(sum(sizes.values()))
        self._locate(list(sizes), position)

    def _locate(self, wanted: list[bytes], position: float | None = None) -> None:
        if self.cache:
            self.cache.wanted.update(wanted)
        for source in self._sources:
            if self._has_failed:  # The caller is trying again, and the store may be back.
                source.outage = None
            wanted = source.locate(wanted, position)
        self._has_failed = False

    def delta_chain(self, chunk: bytes) -> DeltaChain:
        """Returns the chunk's chain in the first store that is known to have it, or nothing."""
        return next(filter(None, (source.delta_chain(chunk) for source in self._sources)), ())

    def read(
        self, requests: Iterable[ChunkRequest], use: Callable[[Chunk], T]
    ) -> Generator[tuple[ChunkRequest, T | None], None, None]:
        """Yields each request in order, with what `use` made of it on a worker, or None if no copy is intact."""
        repo, keeper = self.repo, self.keeper

        def used(chunk: Chunk | None) -> tuple[T | None, list[Encoded]]:
            return (use(chunk), keeper.recode(chunk) if keeper else []) if chunk else (None, [])

        def decode(fetched: Callable[[], _Batch]) -> list[tuple[ChunkRequest, T | None, list[Encoded]]]:
            plans, stored = fetched()
            return [(plan.request, *used(self._decode(plan, stored))) for plan in plans]

        decoders = self._decoders
        most_requests = self._most_requests if repo.threads else 0
        window = RequestWindow(_fetch_rest, 0 if repo.backend.cheap_reads else _FIRST_REQUESTS, most_requests)
        batches = batched(map(self._plan, requests), lambda plan: plan.request.size, repo.backend.read_batch)
        try:
            with (
                closing(window.map(self._with_links(batches), _size_of_rest)) as fetched,
                closing(decoders.map(decode, fetched, min(2 * decoders.size, decoders.size + 2))) as results,
            ):
                for batch in results:
                    for request, result, to_keep in batch:
                        if result is None:
                            result, to_keep = used(self._read_any_copy(request))
                        if keeper:
                            keeper.add(to_keep)
                        repo.meter.advance(request.size)
                        yield request, result
        finally:
            if self.cache:
                self.cache.trim()

    def failure(self, chunk: bytes, blobs: Iterable[Blob]) -> CasckptError:
        """Returns the error for a chunk of one of these blobs, of which no copy is intact."""
        return self._main.explain(next(blob.name for blob in dict.fromkeys(blobs) if chunk in blob.ids))

    def _plan(self, request: ChunkRequest) -> _ChunkPlan:
        """Takes the first store that has the chunk, and the start of its chain from a nearer source if one has it."""
        nearer: list[StoreSource | CacheSource] = [self.cache] if self.cache else []
        for source in self._sources:
            if chain := source.delta_chain(request.id):
                for base_source in nearer:
                    base, links = base_source.split(chain)
                    if base:
                        return _ChunkPlan(request, source, links, base_source, base)
                return _ChunkPlan(request, source, chain)
            if source.repo.backend.cheap_reads:
                nearer.append(source)
        return _ChunkPlan(request, self._main, ())

    def _with_links(self, batches: Iterable[list[_ChunkPlan]]) -> Iterator[_Batch]:
        """Fetches the small links for many batches at once. Each link of a chain lies in another pack."""
        limit = _LINKS_FROM_A_DISK if self.repo.backend.cheap_reads else _LINKS_FROM_AFAR
        with_entries = ((batch, _links_of(batch)) for batch in batches)
        for group in batched(with_entries, lambda each: sum(link.length for _, link in each[1]), limit):
            by_pack = defaultdict(list)
            for _, links in group:
                for source, link in links:
                    by_pack[source, link.pack.id].append(link)
            requests = [partial(source.fetch, links) for (source, _), links in by_pack.items()]
            stored: _Fetched = {}
            for fetched in at_once(lambda request: request(), requests, self.repo.most_requests):
                stored |= fetched
            for batch, links in group:
                yield batch, {link: stored[link] for _, link in links if link in stored}

    def _decode(self, plan: _ChunkPlan, stored: Mapping[PackedChunk, Buffer]) -> Chunk | None:
        """Carries out a plan with the bytes that were fetched for it. Returns None if that fails."""
        request, source, chain, base_source, base = plan
        out = _buffer_for(request)
        # Even where links were fetched for it: another process may have cached it since.
        if self.cache and self.cache.read(request.id, base, out):
            return Chunk(chain, stored, out)
        if not base_source:
            return self._cached(Chunk(chain, stored, out)) if source.decode(chain, stored, out) else None
        is_complete = chain and chain[-1].size == request.size and all(link in stored for link in chain)
        return Chunk(chain, stored, out) if is_complete and base_source.apply(base, chain, stored, out) else None

    def _read_any_copy(self, request: ChunkRequest) -> Chunk | None:
        """Tries each source in turn. It raises if none has the chunk and one did not answer, as that is no damage."""
        if self.cache:  # After a damaged base, the cache may still have the root.
            plan = self._plan(request)
            if chunk := self._decode(plan, plan.source.fetch(plan.chain)):
                return chunk
        for source in self._sources:
            if chunk := source.read_any_copy(request.id, _buffer_for(request)):
                return self._cached(chunk)
        if outage := next((source.outage for source in self._sources if source.outage), None):
            self._has_failed = True
            raise outage
        return None

    def _cached(self, chunk: Chunk) -> Chunk:
        if self.cache:
            self.cache.keep(chunk)
        return chunk


def _links_of(plans: list[_ChunkPlan]) -> list[tuple[StoreSource, PackedChunk]]:
    return [(p.source, link) for p in plans for link in p.chain if is_link(link.delta, link.length, link.size)]


def _size_of_rest(batch: _Batch) -> int:
    plans, stored = batch
    return sum(entry.length for plan in plans for entry in plan.chain if entry not in stored)


def _fetch_rest(batch: _Batch) -> _Batch:
    """Fetches what the batch's chains need besides the links that came with it."""
    plans, stored = batch
    rest: dict[StoreSource, list[PackedChunk]] = defaultdict(list)
    for plan in plans:
        rest[plan.source] += [entry for entry in plan.chain if entry not in stored]
    for source, entries in rest.items():
        stored = stored | source.fetch(entries)
    return plans, stored


def _buffer_for(request: ChunkRequest) -> memoryview:
    return chunks.scratch("plain", request.size) if request.out is None else request.out
