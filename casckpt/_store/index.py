"""Where each chunk is, as far as the packs listed and read so far tell."""

from collections.abc import Iterable
from typing import NamedTuple

from casckpt._format.names import PackName
from casckpt._format.pack import Entry


class Route(NamedTuple):
    """A way to decode a chunk: a standalone entry, or a delta and its standalone base."""

    entry: Entry
    base: Entry | None = None

    @property
    def entries(self) -> tuple[Entry, ...]:
        return (self.entry, self.base) if self.base else (self.entry,)


class Index:
    """One thread changes it. Workers may look chunks up, and report damage, meanwhile."""

    def __init__(self, damaged: set[tuple[str, bytes]]) -> None:
        self.packs: dict[str, PackName] = {}
        self.entries: dict[str, list[Entry]] = {}
        """By pack id, for the packs whose index has been read."""
        self.unreadable: set[str] = set()
        self.doomed: set[str] = set()
        self.copies: dict[bytes, tuple[Entry, ...]] = {}
        """Best first: standalone, then newest, so that a copy written as a cure takes over."""
        self.dependents: dict[bytes, set[Entry]] = {}
        self.damaged = damaged
        """Pack and chunk ids; shared with this process's other views of the same store."""
        self.changed: set[bytes] = set()
        """Chunks whose copies changed since the ledger last looked."""

    @property
    def unread(self) -> list[PackName]:
        """Newest first."""
        ids = self.packs.keys() - self.entries.keys() - self.unreadable
        return [self.packs[pack_id] for pack_id in sorted(ids, reverse=True)]

    def update(self, packs: dict[str, PackName], doomed: set[str]) -> None:
        for pack_id in self.packs.keys() - packs.keys():
            self._drop(pack_id)
        # A doomed pack never comes back, even if its list was missed.
        doomed = {pack_id for pack_id in doomed | self.doomed if pack_id in packs}
        for pack_id in doomed - self.doomed:
            self.changed.update(entry.id for entry in self.entries.get(pack_id, ()))
        self.packs, self.doomed = packs, doomed

    def add(self, pack: PackName, entries: list[Entry]) -> None:
        if pack.id in self.entries:
            return
        self.packs[pack.id], self.entries[pack.id] = pack, entries
        for entry in entries:
            copies = (entry, *self.copies.get(entry.id, ()))
            if len(copies) > 1:
                copies = tuple(sorted(copies, key=lambda copy: (not copy.delta, copy.pack.id), reverse=True))
            self.copies[entry.id] = copies
            self.changed.add(entry.id)
            if entry.delta:
                self.dependents.setdefault(entry.delta.base, set()).add(entry)

    def _drop(self, pack_id: str) -> None:
        self.unreadable.discard(pack_id)
        for entry in self.entries.pop(pack_id, ()):
            if others := tuple(copy for copy in self.copies[entry.id] if copy is not entry):
                self.copies[entry.id] = others
            else:
                del self.copies[entry.id]
            self.changed.add(entry.id)
            if entry.delta:
                self.dependents[entry.delta.base].discard(entry)
                if not self.dependents[entry.delta.base]:
                    del self.dependents[entry.delta.base]

    def mark_damaged(self, entry: Entry) -> None:
        self.damaged.add((entry.pack.id, entry.id))
        self.changed.add(entry.id)

    def held(self, chunk_id: bytes) -> Route | None:
        """A route through undoomed packs alone: the only kind that a writer may rely on."""
        return self.route(chunk_id, self.doomed)

    def route(self, chunk_id: bytes, avoid: set[str] | frozenset[str] = frozenset()) -> Route | None:
        for entry in self._usable(chunk_id, avoid):
            if not entry.delta:
                return Route(entry)
            for base in self._usable(entry.delta.base, avoid):
                if not base.delta and base.size == entry.size:
                    return Route(entry, base)
        return None

    def held_base(self, chunk_id: bytes) -> Entry | None:
        route = self.held(chunk_id)
        return route.entry if route and not route.base else None

    def _usable(self, chunk_id: bytes, avoid: set[str] | frozenset[str]) -> Iterable[Entry]:
        copies = self.copies.get(chunk_id, ())
        if not avoid and not self.damaged:
            return copies
        return [e for e in copies if e.pack.id not in avoid and (e.pack.id, e.id) not in self.damaged]
