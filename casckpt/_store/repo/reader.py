"""Reads a checkpoint's chunks in parallel, and looks again when a collector has moved them."""

import threading
from collections import ChainMap, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer
from casckpt._format.names import WRITER_SIZE, ManifestName, PackName
from casckpt._format.pack import Entry, is_link
from casckpt._format.precision import Read
from casckpt._store.repo import chunks
from casckpt._store.repo.index import Route
from casckpt._store.repo.repo import Repo

T = TypeVar("T")

_FIRST_INDEXES, _INDEXES_AT_A_TIME = 8, 64
_BATCHES_OF_LINKS = 8


class ChunkRequest(NamedTuple):
    id: bytes
    size: int
    out: memoryview | None = None
    """Where to decode it; without one, into scratch."""


class Chunk(NamedTuple):
    """A chunk that has passed its hash. `plain` may be scratch, valid only during the callback."""

    route: Route
    """It starts with a delta if the base was read from the store `nearby`."""
    stored: Mapping[Entry, Buffer]
    plain: memoryview


Routed = tuple[ChunkRequest, Route, Route]
"""A request, the route to a base that can be had without the store, if there is one, and the rest of its route."""


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _nearest_first(packs: list[PackName], position: float) -> list[str]:
    """A writer fills its packs in the order of the step's chunks, which tells roughly what each pack holds."""
    by_writer, distances = defaultdict(list), {}
    for pack in sorted(packs, key=lambda pack: (len(pack.id), pack.id)):
        by_writer[pack.id[:WRITER_SIZE]].append(pack)
    for written in by_writer.values():
        total, start = sum(pack.size for pack in written) or 1, 0
        for pack in written:
            distances[pack.id] = max(start / total - position, position - (start := start + pack.size) / total)
    return sorted(distances, key=distances.__getitem__)


class Reader:
    """A `Fetcher` for the checkpoint `name`, or for any chunk of the store."""

    def __init__(self, repo: Repo, name: ManifestName | None = None) -> None:
        self.repo, self._name = repo, name
        self.nearby: Repo | None = None
        """A store that is cheaper to read. The bases that it holds are taken from there."""
        self.read_ahead = repo.workers.size + 2
        """How many batches of chunks may be in memory at once."""
        self._lock = threading.Lock()
        self._gone: set[str] = set()
        self._looked_everywhere = False
        self._listed = name is None
        self._hints = repo.record(name).packs if name else []

    def fill(self, jobs: Sequence[tuple[Blob, memoryview]]) -> None:
        requests = []
        for blob, out in jobs:
            if blob.size > INLINE_SIZE:
                requests += [ChunkRequest(chunk, size, out[at : at + size]) for chunk, at, size in blob.chunks()]
            elif blob.size:
                out[:] = blob.stored or b""
        self.locate([blob for blob, _ in jobs])
        for request, found in self.read(requests, lambda chunk: True):
            if not found:
                raise self.failure(request.id, [blob for blob, _ in jobs])

    def stream(self, blobs: Sequence[Blob]) -> Iterator[Buffer]:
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
        """Like an unstored blob's `read`. Call `locate` first."""
        ids = blob.ids

        def read(offset: int, size: int) -> Buffer:
            if not ids:
                return (blob.stored or b"")[offset : offset + size]
            first = offset // CHUNK_SIZE * CHUNK_SIZE
            out = bytearray()
            for at in range(first, offset + size, CHUNK_SIZE):
                request = ChunkRequest(ids[at // CHUNK_SIZE], min(CHUNK_SIZE, blob.size - at))
                if not (chunk := self._read_one(request)):
                    raise self.failure(request.id, [blob])
                out += chunk.plain
            return memoryview(out)[offset - first :][:size]

        return read

    def locate(self, blobs: Sequence[Blob]) -> None:
        self.repo.meter.expect(sum(blob.size for blob in blobs if blob.size > INLINE_SIZE))
        self._locate([chunk for blob in dict.fromkeys(blobs) for chunk in blob.ids])

    def locate_chunks(self, sizes: dict[bytes, int], position: float | None = None) -> None:
        """For a few chunks, give their `position` in the step, from 0 to 1. Not all its indexes are read then."""
        self.repo.meter.expect(sum(sizes.values()))
        self._locate(list(sizes), position)

    def _locate(self, wanted: list[bytes], position: float | None = None) -> None:
        """Reads pack indexes until it knows where these chunks are: the hinted ones, then the newest."""
        repo = self.repo
        if wanted and not self._listed:
            # An earlier listing will do if it has them all. Should one have gone since, the read looks again.
            if not self._hints or not repo.index.packs.keys() >= set(self._hints):
                repo.refresh(manifests=False)
            if position is None:
                repo.read_indexes(self._hints)
            self._listed = True
        for packs in self._unread_packs(position) if wanted else ():
            if not (wanted := [chunk for chunk in wanted if not repo.index.route(chunk)]):
                break
            repo.read_indexes(packs)

    def _unread_packs(self, position: float | None) -> Iterator[list[str]]:
        """In batches, the likeliest first."""
        index = self.repo.index
        if position is not None:
            hinted = _nearest_first([index.packs[pack] for pack in self._hints if pack in index.packs], position)
            unread, size = [pack for pack in hinted if pack not in index.read], _FIRST_INDEXES
            while unread:
                yield unread[:size]
                unread, size = unread[size:], min(2 * size, _INDEXES_AT_A_TIME)
        yield from batched(self.repo.unread_packs, lambda pack: 1, _INDEXES_AT_A_TIME)

    def read(
        self, requests: Iterable[ChunkRequest], use: Callable[[Chunk], T]
    ) -> Generator[tuple[ChunkRequest, T | None], None, None]:
        """Each request in order, with what `use` made of it on a worker, or None if no copy is intact."""
        repo = self.repo

        def work(job: tuple[list[Routed], dict[Entry, memoryview]]) -> list[tuple[ChunkRequest, T | None]]:
            batch, links = job
            rest = (entry for _, _, route in batch for entry in route if entry not in links)
            stored = ChainMap(chunks.fetch(repo, rest), links)
            return [
                (request, use(chunk) if (chunk := self._decode(request, route, stored, near)) else None)
                for request, near, route in batch
            ]

        batches = batched(map(self._routed, requests), lambda routed: routed[0].size, repo.backend.read_batch)
        with closing(repo.workers.map(work, self._with_links(batches), self.read_ahead)) as results:
            for batch in results:
                for request, result in batch:
                    if result is None and (chunk := self._read_one(request)):
                        result = use(chunk)
                    repo.meter.advance(request.size)
                    yield request, result

    def _routed(self, request: ChunkRequest) -> Routed:
        route = self.repo.index.route(request.id, self._gone) or ()
        return (request, *self.nearby.index.split(route)) if self.nearby else (request, (), route)

    def _with_links(self, batches: Iterable[list[Routed]]) -> Iterator[tuple[list[Routed], dict[Entry, memoryview]]]:
        """Each link of a chain lies in another pack. They are fetched for many batches at once, to save requests."""
        repo = self.repo

        def links_of(batch: list[Routed]) -> list[Entry]:
            return [link for _, _, route in batch for link in route if is_link(link.delta, link.length, link.size)]

        limit = _BATCHES_OF_LINKS * repo.backend.read_batch
        for group in batched(batches, lambda batch: sum(link.length for link in links_of(batch)), limit):
            by_pack = defaultdict(list)
            for link in (link for batch in group for link in links_of(batch)):
                by_pack[link.pack.id].append(link)
            links: dict[Entry, memoryview] = {}
            for found in repo.workers.map(partial(chunks.fetch, repo), by_pack.values()):
                links |= found
            for batch in group:
                yield batch, links

    def _decode(
        self, request: ChunkRequest, route: Route | None, stored: Mapping[Entry, Buffer], near: Route = ()
    ) -> Chunk | None:
        if not route or route[-1].size != request.size or not all(entry in stored for entry in route):
            return None
        out = chunks.scratch("plain", request.size) if request.out is None else request.out
        if self.nearby and near:
            # Neither store is blamed for a failure. The chunk is then read from this one alone.
            both: dict[Entry, Buffer] = {**chunks.fetch(self.nearby, near), **{link: stored[link] for link in route}}
            is_sound = all(link in both for link in near) and chunks.decodes(near + route, both, out)
        else:
            is_sound = chunks.decode(self.repo, route, stored, out)
        return Chunk(route, stored, out) if is_sound else None

    def _read_one(self, request: ChunkRequest) -> Chunk | None:
        """Tries every copy, and lists the store again if none is left."""
        repo = self.repo
        while True:
            while route := repo.index.route(request.id, self._gone):
                stored = chunks.fetch(repo, route)
                if chunk := self._decode(request, route, stored):
                    return chunk
                # The manifest or the index is wrong about its size. If it is the index, there may be another copy.
                if route[-1].size != request.size and self._decode(
                    ChunkRequest(request.id, route[-1].size), route, stored
                ):
                    return None
                if gone := {entry.pack.id for entry in route if entry not in stored}:
                    self._gone |= gone
                    self._looked_everywhere = False
            with self._lock:
                if self._looked_everywhere and not repo.index.route(request.id, self._gone):
                    break
                self._look_everywhere()
        # A read error may have passed, or someone may have put a sound copy of the file back.
        route = repo.index.route(request.id, self._gone, even_damaged=True)
        return self._decode(request, route, chunks.fetch(repo, route or ()))

    def _look_everywhere(self) -> None:
        # A listing is not atomic, and can miss both a pack that goes and the one that replaces it.
        seen = None
        for _ in range(10):
            self.repo.refresh(manifests=False)
            self.repo.read_indexes()
            if seen == (seen := set(self.repo.index.packs)):
                break
        self._looked_everywhere = True

    def failure(self, chunk: bytes, blobs: Iterable[Blob]) -> CasckptError:
        """The error for a chunk that could not be read."""
        owner = next(blob.name for blob in dict.fromkeys(blobs) if chunk in blob.ids)
        error: CasckptError = DamagedError(f"a chunk of {owner!r} is missing or fails its hash")
        if not (name := self._name):
            return error
        if (record := self.repo.records.get(name.path)) and record.in_parts:
            return DamagedError(
                f"step {name.step} of run {name.run!r} is spread over several nodes, and {self.repo.url} has only a "
                f"part of it, without {owner!r}; read it from the run's remote, once it has been pushed"
            )
        self.repo.refresh(packs=False, run=name.run)
        if any(other.is_twin_of(name) for other in self.repo.manifests.values()):
            self.repo.findings.raise_alarm()
            return self.repo.explain(name, error)
        return self.repo.explain(name, NotFoundError(name.path))
