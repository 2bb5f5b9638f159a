"""One store as a source of chunks: it finds them there, and looks again when a collector has moved them."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UnreachableError
from casckpt._format.contents import Buffer
from casckpt._format.names import WRITER_SIZE, ManifestName, PackName
from casckpt._format.pack import PackedChunk
from casckpt._store.repo import chunks
from casckpt._store.repo.chunks import Chunk, batched
from casckpt._store.repo.index import DeltaChain
from casckpt._store.repo.repo import Repository

_FIRST_INDEXES = 8
_INDEXES_AT_A_TIME = 64


class StoreSource:
    """One store that a reader takes chunks from."""

    def __init__(self, repo: Repository, name: ManifestName | None = None) -> None:
        """`name` is the manifest whose chunks are wanted. Without one, the caller has listed the store's packs."""
        self.repo, self.name = repo, name
        self.outage: UnreachableError | None = None
        """Why the store failed to answer. While this is set, it is asked nothing."""
        self._lock = threading.Lock()
        self._gone: set[str] = set()
        self._looked_everywhere = False
        self._hints: list[str] | None = None if name else []

    def locate(self, wanted: list[bytes], position: float | None = None) -> list[bytes]:
        """Reads pack indexes, the likeliest first, until it knows where the chunks are. Returns those not found."""
        if wanted and not self.outage:
            with self._noting_outage():
                for packs in self._unread_packs(position):
                    if not (wanted := self._not_found(wanted)):
                        break
                    self.repo.read_indexes(packs)
        return self._not_found(wanted)

    def _not_found(self, wanted: list[bytes]) -> list[bytes]:
        return [chunk for chunk in wanted if not self.delta_chain(chunk)]

    def delta_chain(self, chunk: bytes) -> DeltaChain:
        """Returns the best known way to decode the chunk from this store, or nothing."""
        return () if self.outage else self.repo.index.delta_chain(chunk, self._gone) or ()

    def fetch(self, entries: Iterable[PackedChunk]) -> dict[PackedChunk, memoryview]:
        """Reads the entries' stored bytes, as far as they can be had."""
        if not self.outage:
            with self._noting_outage():
                return chunks.fetch(self.repo, entries)
        return {}

    def decode(self, chain: DeltaChain, stored: Mapping[PackedChunk, Buffer], out: memoryview) -> bool:
        """Returns whether the chain gives its chunk, which is then in `out`. Damage is noted for the store."""
        is_complete = bool(chain) and chain[-1].size == len(out) and all(entry in stored for entry in chain)
        return is_complete and chunks.decode(self.repo, chain, stored, out)

    def split(self, chain: DeltaChain) -> tuple[DeltaChain, DeltaChain]:
        """Cuts another store's chain at the last base that is held here. Returns the chain to that, and the rest."""
        return self.repo.index.split(chain)

    def apply(self, base: DeltaChain, links: DeltaChain, stored: Mapping[PackedChunk, Buffer], out: memoryview) -> bool:
        """Decodes another store's links onto a base from here. Neither store is blamed for a failure."""
        both: dict[PackedChunk, Buffer] = {**self.fetch(base), **{link: stored[link] for link in links}}
        return all(entry in both for entry in base) and chunks.decodes(base + links, both, out)

    def read_any_copy(self, chunk: bytes, out: memoryview) -> Chunk | None:
        """Tries every copy in this store, and lists it again if none is left."""
        self.locate([chunk])
        if not self.outage:
            with self._noting_outage():
                return self._read_any_copy(chunk, out)
        return None

    def _read_any_copy(self, chunk: bytes, out: memoryview) -> Chunk | None:
        repo = self.repo
        while True:
            while chain := repo.index.delta_chain(chunk, self._gone):
                stored = chunks.fetch(repo, chain)
                if self.decode(chain, stored, out):
                    return Chunk(chain, stored, out)
                # The manifest or the index is wrong about its size. If it is the index, there may be another copy.
                if chain[-1].size != len(out) and self.decode(chain, stored, chunks.scratch("plain", chain[-1].size)):
                    return None
                if gone := {entry.pack.id for entry in chain if entry not in stored}:
                    self._gone |= gone
                    self._looked_everywhere = False
            with self._lock:
                if self._looked_everywhere and not repo.index.delta_chain(chunk, self._gone):
                    break
                repo.read_all_indexes_settled()
                self._looked_everywhere = True
        # A read error may have passed, someone may have put the file back, or only its index may have rotted.
        chain = repo.index.delta_chain(chunk, self._gone, even_damaged=True) or ()
        stored = chunks.fetch(repo, chain)
        return Chunk(chain, stored, out) if self.decode(chain, stored, out) else None

    def explain(self, owner: str) -> CasckptError:
        """Returns the error for a chunk of the blob `owner` that could not be read."""
        repo, name = self.repo, self.name
        error = DamagedError(f"a chunk of {owner!r} is missing or fails its hash")
        if not name:
            return error
        if (record := repo.records.get(name.path)) and record.in_parts:
            return DamagedError(
                f"step {name.step} of run {name.run!r} is spread over several nodes, and {repo.url} has only a "
                f"part of it, without {owner!r}; read it from the run's remote, once it has been pushed"
            )
        repo.refresh(packs=False, run=name.run)
        if any(other.is_twin_of(name) for other in repo.manifests.values()):
            repo.findings.raise_alarm()
            return repo.explain(name, error)
        return repo.explain(name, NotFoundError(name.path))

    @contextmanager
    def _noting_outage(self) -> Iterator[None]:
        try:
            yield
        except UnreachableError as error:
            self.outage = error

    def _unread_packs(self, position: float | None) -> Iterator[list[str]]:
        """Yields pack ids in batches: those that the manifest hints at, and then the newest."""
        index = self.repo.index
        hints = self._hinted_packs()
        if position is None:
            yield hints
        else:
            hinted = _nearest_first([index.packs[pack] for pack in hints if pack in index.packs], position)
            unread = [pack for pack in hinted if pack not in index.read]
            size = _FIRST_INDEXES
            while unread:
                yield unread[:size]
                unread = unread[size:]
                size = min(2 * size, _INDEXES_AT_A_TIME)
        yield from batched((pack.id for pack in index.unread()), lambda pack: 1, _INDEXES_AT_A_TIME)

    def _hinted_packs(self) -> list[str]:
        """Returns the packs that the manifest names, after listing the store if need be."""
        if self._hints is None:
            assert self.name
            hints = []
            with suppress(DamagedError, NotFoundError):  # The chunks may outlive this store's manifest.
                hints = self.repo.record(self.name).packs
            # An earlier listing will do if it has them all. Should one have gone since, the read looks again.
            if not hints or not self.repo.index.packs.keys() >= set(hints):
                self.repo.refresh(manifests=False)
            self._hints = hints
        return self._hints


def _nearest_first(packs: list[PackName], position: float) -> list[str]:
    """Sorts packs by how far they lie from a position in the step, as a writer fills them in the step's order."""
    by_writer = defaultdict(list)
    for pack in sorted(packs, key=lambda pack: (len(pack.id), pack.id)):
        by_writer[pack.id[:WRITER_SIZE]].append(pack)
    distances = {}
    for written in by_writer.values():
        total = sum(pack.size for pack in written) or 1
        start = 0
        for pack in written:
            distances[pack.id] = max(start / total - position, position - (start + pack.size) / total)
            start += pack.size
    return sorted(distances, key=distances.__getitem__)
