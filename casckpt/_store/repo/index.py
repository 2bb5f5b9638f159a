"""Where each chunk is, as far as the packs listed and read so far tell."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from casckpt._format.names import PackName
from casckpt._format.pack import MAX_CHAIN_DEPTH, PackedChunk

DeltaChain = tuple[PackedChunk, ...]
"""All that it takes to decode a chunk: a standalone entry first, then each delta in turn. The last is the chunk."""

tick = itertools.count(1).__next__
"""Returns a number above all that it has returned before: a clock that only tells what came first."""


class PackIndex(NamedTuple):
    """What one pack says of itself: its chunks, and the ids of their bases. It never changes."""

    entries: list[PackedChunk]
    dependencies: frozenset[bytes]

    @property
    def ids(self) -> list[bytes]:
        return [entry.id for entry in self.entries]


@dataclass
class Findings:
    """What this process has found out about one store. All its views of that store share this."""

    damaged: set[tuple[str, bytes]] = field(default_factory=set)
    """The entries that did not decode, by pack and chunk id."""
    last_alarm: int = 0
    """When damage was last met. Where one chunk has rotted others may have, so earlier checks count no more."""
    commits: int = 0
    """How many manifests this process has put there."""
    inherited_leases: dict[str, tuple[int, frozenset[str]]] | None = None
    """Other machines' writers that were there first: `commits` when each was last seen at work, and what it had put."""

    def raise_alarm(self) -> None:
        """Has every chunk checked again before it is relied on."""
        self.last_alarm = tick()

    def note_damage(self, entries: Iterable[PackedChunk]) -> None:
        """Marks the entries as damaged, and raises the alarm if that is news."""
        if new := {(entry.pack.id, entry.id) for entry in entries} - self.damaged:
            self.damaged |= new
            self.raise_alarm()


class Index:
    """Finds the stored copies of a chunk, and its chain. One thread changes it, while workers may look chunks up."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.packs: dict[str, PackName] = {}
        self.read: dict[str, PackIndex] = {}
        """By pack id, for the packs whose index has been read."""
        self.tombstoned: frozenset[str] = frozenset()
        self.pending: set[str] = set()
        """The packs that were put in a transaction that has not landed. Until it does, they may be unreadable."""
        self.unreadable: set[str] = set()
        """The packs whose index was found damaged since the last listing."""
        self.checked_packs: set[str] = set()
        """The packs whose index was found intact on the disk since the last scrub."""
        # The rest is derived from the above, and made again if an exception left it half updated.
        self.copies: dict[bytes, tuple[PackedChunk, ...]] = {}
        """By chunk id, best first: standalone, then newest, so that a copy written as a repair takes over."""
        self.dependents: dict[bytes, list[PackedChunk]] = {}
        self._changed: set[bytes] | None = None
        self._is_half_updated = False

    def unread_copy(self) -> "Index":
        """Returns an index of the same packs, none of which has been read."""
        index = Index(self._findings)
        index.update(dict(self.packs), self.tombstoned)
        index.pending = self.pending
        return index

    def unread(self, among: Iterable[str] | None = None) -> list[PackName]:
        """Returns the packs, of all or of those `among`, whose index has yet to be read. The newest come first."""
        packs = self.packs
        if len(self.read) == len(packs):
            return []
        wanted = set(packs) if among is None else packs.keys() & among
        return [packs[pack_id] for pack_id in sorted(wanted.difference(self.read, self.unreadable), reverse=True)]

    def update(self, packs: dict[str, PackName], tombstoned: Iterable[str] = ()) -> None:
        """Takes in a listing of the packs, by id, and forgets those that have gone."""
        self._begin_update()
        for pack_id in self.read.keys() - packs.keys():
            self._unlink(self.read.pop(pack_id))
        # A tombstoned pack never comes back, even if a listing has missed its tombstone.
        tombstoned = frozenset(pack_id for pack_id in (*tombstoned, *self.tombstoned) if pack_id in packs)
        for pack_id in (tombstoned - self.tombstoned) & self.read.keys():
            self._note_changes(self.read[pack_id])
        self.packs, self.tombstoned = packs, tombstoned
        self._is_half_updated = False

    def add(self, pack: PackName, entries: list[PackedChunk]) -> None:
        """Takes in one pack's index."""
        self._begin_update()
        if pack.id not in self.read:
            self.packs[pack.id] = pack
            self.read[pack.id] = PackIndex(entries, frozenset(entry.delta.base for entry in entries if entry.delta))
            self._link(self.read[pack.id])
        self._is_half_updated = False

    def take_changes(self) -> set[bytes] | None:
        """Returns the chunks whose copies have changed since the last call, or None if any may have."""
        self._begin_update()
        changed, self._changed = self._changed, set()
        self._is_half_updated = False
        return changed

    def _begin_update(self) -> None:
        """Raises the flag that an update is under way. If it is still up from the last one, it rebuilds first."""
        if self._is_half_updated:
            self.copies, self.dependents = {}, {}
            self._changed = None
            for pack_index in self.read.values():
                self._link(pack_index)
        self._is_half_updated = True

    def _note_changes(self, pack_index: PackIndex) -> None:
        if self._changed is not None:
            self._changed.update(pack_index.ids)

    def _link(self, pack_index: PackIndex) -> None:
        self._note_changes(pack_index)
        for entry in pack_index.entries:
            copies = (entry, *self.copies.get(entry.id, ()))
            if len(copies) > 1:
                copies = tuple(sorted(copies, key=lambda copy: (not copy.delta, copy.pack.id), reverse=True))
            self.copies[entry.id] = copies
            if entry.delta:
                self.dependents.setdefault(entry.delta.base, []).append(entry)

    def _unlink(self, pack_index: PackIndex) -> None:
        self._note_changes(pack_index)
        for entry in pack_index.entries:
            if others := tuple(copy for copy in self.copies[entry.id] if copy is not entry):
                self.copies[entry.id] = others
            else:
                del self.copies[entry.id]
            if entry.delta:
                self.dependents[entry.delta.base].remove(entry)
                if not self.dependents[entry.delta.base]:
                    del self.dependents[entry.delta.base]

    def held(self, chunk: bytes) -> DeltaChain | None:
        """Returns a chain for the chunk that no tombstone threatens: the only kind that a writer may rely on."""
        return self.delta_chain(chunk, self.tombstoned)

    def delta_chain(
        self, chunk: bytes, avoid: Collection[str] = (), *, even_damaged: bool = False
    ) -> DeltaChain | None:
        """Returns the shortest chain that gives the chunk, outside the packs in `avoid`."""
        damaged = () if even_damaged else self._findings.damaged
        if not (copies := self.copies.get(chunk)):
            return None
        if not copies[0].delta and not damaged and copies[0].pack.id not in avoid:
            return copies[:1]
        return (None if damaged else self._only_chain(copies, avoid)) or self._search(chunk, avoid, damaged)

    def _only_chain(self, copies: tuple[PackedChunk, ...], avoid: Collection[str]) -> DeltaChain | None:
        """Follows the bases while each has one copy, as nearly all have. It is several times faster than a search."""
        chain: list[PackedChunk] = []
        while len(copies) == 1 and len(chain) <= MAX_CHAIN_DEPTH:
            chain.append(entry := copies[0])
            if entry.size != chain[0].size or (avoid and entry.pack.id in avoid):
                break
            if not entry.delta:
                return tuple(reversed(chain))
            copies = self.copies.get(entry.delta.base, ())
        return None

    def _search(
        self, chunk: bytes, avoid: Collection[str], damaged: Collection[tuple[str, bytes]]
    ) -> DeltaChain | None:
        """Searches breadth first, since a store can hold several copies of each link, and even a circle of them."""
        tails: list[tuple[bytes, DeltaChain]] = [(chunk, ())]
        seen = set()
        for wanted, tail in tails:
            for entry in self.copies.get(wanted, ()):
                is_usable = entry.pack.id not in avoid and not (damaged and (entry.pack.id, wanted) in damaged)
                if not is_usable or (tail and tail[0].size != entry.size):
                    continue
                if not entry.delta:
                    return (entry, *tail)
                if len(tail) < MAX_CHAIN_DEPTH and (entry.delta.base, entry.size) not in seen:
                    seen.add((entry.delta.base, entry.size))
                    tails.append((entry.delta.base, (entry, *tail)))
        return None

    def has_sound_copy(self, chunk: bytes) -> bool:
        """Returns whether some copy of this one link is neither damaged nor tombstoned, whatever its base is."""
        packs = (entry.pack.id for entry in self.copies.get(chunk, ()))
        return any(pack not in self.tombstoned and (pack, chunk) not in self._findings.damaged for pack in packs)

    def split(self, foreign: DeltaChain) -> tuple[DeltaChain, DeltaChain]:
        """Cuts another store's chain at the last base that is held here. Returns our chain to that, and the rest."""
        for at, link in reversed(list(enumerate(foreign))):
            if link.delta and (held := self.held(link.delta.base)) and held[0].size == link.size:
                return held, foreign[at:]
        return (), foreign

    def with_dependents(self, chunks: Iterable[bytes]) -> set[bytes]:
        """Returns the chunks, and every chunk that some chain through one of them leads to."""
        found = fresh = set(chunks)
        while fresh := {entry.id for chunk in fresh for entry in self.dependents.get(chunk, ())} - found:
            found = found | fresh
        return found

    def remains(self, chunk: bytes) -> DeltaChain:
        """Returns every copy of the chunk and of what it depends on, whether or not they make up a chain."""
        found: dict[bytes, tuple[PackedChunk, ...]] = {}
        wanted = [chunk]
        while wanted:
            if (link := wanted.pop()) not in found:
                found[link] = self.copies.get(link, ())
                wanted += [entry.delta.base for entry in found[link] if entry.delta]
        return tuple(entry for copies in found.values() for entry in copies)
