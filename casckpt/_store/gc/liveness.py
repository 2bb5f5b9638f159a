"""Which stored chunks are live, kept up to date change by change, so that a long history costs little per save.

A step with tables goes by packs: it pins all that its root names, and nobody reads their indexes. That holds until one
of them is missing or has a tombstone. Then, as in a thorough collection, its chunks are counted like any other's.

This only proposes what to free. `safety` checks each delete against the manifests and indexes themselves.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Set
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.names import ManifestName, PackName
from casckpt._format.pack import PackedChunk
from casckpt._format.tables import Root
from casckpt._store.gc.safety import has_readable_twin
from casckpt._store.repo.index import DeltaChain
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import pins_its_packs


class _Counted(NamedTuple):
    """A manifest whose chunks are counted."""

    chunks: tuple[bytes, ...]
    plain_size: int
    in_parts: bool


class Liveness:
    """Counts the references to each chunk, and the live bytes in each pack. A `Repository` can have only one."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._is_half_updated = False
        self._reset()

    def _reset(self) -> None:
        self.unreadable: dict[str, DamagedError] = {}
        """The manifests that cannot be read, by path."""
        self.reference_counts: Counter[bytes] = Counter()
        """By chunk id, how many manifests name it."""
        self.unheld: set[bytes] = set()
        """The chunks that are named, but have no chain outside the tombstoned packs."""
        self.live_bytes: Counter[str] = Counter()
        """By pack id."""
        self.pinned: set[str] = set()
        """The ids of the packs that have to stay as they are."""
        self._roots: dict[str, Root] = {}
        self._pinning: set[str] = set()
        """The paths of the manifests that go by packs. All the others are in `_counted`."""
        self._counted: dict[str, _Counted] = {}
        self._chains: dict[bytes, DeltaChain] = {}
        """For each chunk that is named, the entries that it keeps alive."""
        self._users: Counter[PackedChunk] = Counter()
        self._on_lone_bases: set[bytes] = set()
        self._damage = (0, 0)

    def update(self, without: Collection[str] = (), *, by_chunks: bool = False) -> None:
        """Follows the last refresh, and reads what is new. Manifests whose paths are in `without` do not count."""
        # An exception can strike anywhere below. The flag then stays up, and the next call starts from nothing.
        if self._is_half_updated:
            self._reset()
        self._is_half_updated = True
        repo = self._repo
        listed = repo.manifests.keys() - without
        self.unreadable = {}
        self._update_pins(listed, by_chunks)
        listed -= self._pinning
        recounted: set[bytes] = set()
        came = sorted(repo.manifests[path] for path in listed - self._counted.keys())
        for name, counted in zip(came, repo.workers.map(self._read, came), strict=True):
            if isinstance(counted, DamagedError):
                self.unreadable[name.path] = counted
            elif counted:
                self._counted[name.path] = counted
                self._count(counted, 1, recounted)
        for path in self._counted.keys() - listed:
            self._count(self._counted.pop(path), -1, recounted)
        if self.needs_indexes:
            repo.read_indexes()
        moved = repo.index.take_changes()
        damage = (repo.findings.last_alarm, len(repo.findings.damaged))
        if moved is None or damage != self._damage:
            moved = set(self.reference_counts)
            self._damage = damage
        self._reroute(repo.index.with_dependents(moved | recounted))
        self._is_half_updated = False

    @property
    def plain_size(self) -> int:
        """What the checkpoints would take as plain files."""
        pinning = [self._roots[path] for path in self._pinning]
        return sum(map(attrgetter("plain_size"), [*self._counted.values(), *pinning]))

    @property
    def needs_indexes(self) -> bool:
        """Whether some manifest goes by chunks. If none does, a pack that is not pinned is dead, whatever it holds."""
        return bool(self._counted or self.unreadable)

    def _update_pins(self, listed: Set[str], by_chunks: bool) -> None:
        """Reads the new manifests' roots, and works out which of all the roots pin their packs."""
        repo = self._repo

        def read_root(name: ManifestName) -> Root | None:
            with suppress(NotFoundError, DamagedError):  # `_read` meets it again.
                return repo.root(name)
            return None

        came = sorted(repo.manifests[path] for path in listed - self._counted.keys() - self._roots.keys())
        found = zip(came, repo.workers.map(read_root, came), strict=True)
        roots = {path: root for path, root in self._roots.items() if path in listed}
        self._roots = roots = roots | {name.path: root for name, root in found if root}
        self._pinning = {path for path, root in roots.items() if not by_chunks and pins_its_packs(repo, root)}
        # A table is found by the name of its pack, so it never moves.
        self.pinned = {table.pack.id for root in roots.values() for table in root.tables}
        self.pinned.update(*(roots[path].pack_ids for path in self._pinning))

    def _read(self, name: ManifestName) -> _Counted | DamagedError | None:
        try:
            chunks, record = self._repo.chunk_ids(name), self._repo.record(name)
            return _Counted(chunks, record.plain_size, record.in_parts)
        except NotFoundError:
            return None
        except DamagedError as error:
            return None if has_readable_twin(self._repo, name) else error

    def _count(self, manifest: _Counted, change: int, came_or_went: set[bytes]) -> None:
        """Adds `change` to the count of each of the manifest's chunks, and notes those that came or went."""
        counts = self.reference_counts
        for chunk in manifest.chunks:
            count = counts[chunk] = counts.get(chunk, 0) + change
            if not count:
                del counts[chunk]
            if count == max(change, 0):
                came_or_went.add(chunk)

    def _reroute(self, chunks: Iterable[bytes]) -> None:
        """Finds these chunks' chains anew."""
        index = self._repo.index
        for chunk in chunks:
            self._use(self._chains.pop(chunk, ()), -1)
            self.unheld.discard(chunk)
            self._on_lone_bases.discard(chunk)
            if chunk not in self.reference_counts:
                continue
            if chain := index.held(chunk):
                self._chains[chunk] = chain
                if any(link.id not in self.reference_counts for link in chain):
                    self._on_lone_bases.add(chunk)
            else:
                # Whatever is left of it stays: a repair may need only the other half.
                self.unheld.add(chunk)
                self._chains[chunk] = index.remains(chunk)
            self._use(self._chains[chunk], 1)

    def _use(self, entries: DeltaChain, change: int) -> None:
        """Adds `change` to the number of chains through each entry. An entry is live while it has any."""
        for entry in entries:
            count = self._users[entry] = self._users.get(entry, 0) + change
            if not count:
                del self._users[entry]
            if count == max(change, 0):
                self.live_bytes[entry.pack.id] += change * entry.length
                if not self.live_bytes[entry.pack.id]:
                    del self.live_bytes[entry.pack.id]

    def chunks_of(self, name: ManifestName) -> tuple[bytes, ...]:
        """Returns the chunks that are counted for a manifest. One that pins its packs has none."""
        return self._counted[name.path].chunks if name.path in self._counted else ()

    def entries_of(self, manifests: Iterable[ManifestName]) -> set[PackedChunk]:
        """Returns the live entries that the manifests need, with all that those depend on."""
        return {entry for name in manifests for chunk in self.chunks_of(name) for entry in self._chains.get(chunk, ())}

    def packs_pinned_by(self, manifests: Iterable[ManifestName]) -> set[PackName]:
        roots = (self._roots[name.path] for name in manifests if name.path in self._pinning)
        return {pack for root in roots for table in root.tables for pack in (table.pack, *table.packs)}

    def is_whole(self, name: ManifestName) -> bool:
        """Returns whether all of a manifest's chunks are held. Of a step in parts no store can tell, so that passes."""
        if not (counted := self._counted.get(name.path)):
            return name.path in self._pinning
        return counted.in_parts or not self.unheld or self.unheld.isdisjoint(counted.chunks)

    def chains_on_lone_bases(self) -> list[list[DeltaChain]]:
        """Returns the live chains that pass through a chunk which no manifest names, grouped by their root."""
        found: dict[PackedChunk, list[DeltaChain]] = {}
        for chain in map(self._chains.__getitem__, self._on_lone_bases):
            found.setdefault(chain[0], []).append(chain)
        return list(found.values())


def stored_size(entries: Iterable[PackedChunk]) -> int:
    """Returns the entries' bytes, each with its share of its pack's index."""
    return round(sum(entry.length * entry.pack.size / entry.pack.index_offset for entry in entries))
