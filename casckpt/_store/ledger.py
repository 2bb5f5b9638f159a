"""Which stored chunks the manifests need. It follows changes, so a long history costs little per save."""

from collections import Counter
from collections.abc import Iterable, Iterator

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import ID_SIZE
from casckpt._format.names import ManifestName
from casckpt._format.pack import Entry
from casckpt._store.repo import Repo, joined_ids


def _split(joined: bytes) -> Iterator[bytes]:
    return (joined[at : at + ID_SIZE] for at in range(0, len(joined), ID_SIZE))


class Ledger:
    """At most one for each `Repo`, whose index it follows."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._is_half_updated = False
        self.manifests: dict[ManifestName, bytes] = {}
        self.unreadable: dict[ManifestName, DamagedError] = {}
        self.references: Counter[bytes] = Counter()
        self.unheld: set[bytes] = set()
        self.live_bytes: Counter[str] = Counter()
        """By pack id."""
        self.plain_size = 0
        """What the checkpoints would take as plain files."""
        self._plain_sizes: dict[ManifestName, int] = {}
        self._routes: dict[bytes, tuple[Entry, ...]] = {}
        self._users: Counter[Entry] = Counter()
        self._on_lone_bases: set[bytes] = set()
        self._verdicts: dict[ManifestName, bool] = {}
        self._judged_by: set[bytes] = set()
        """What `unheld` was when the verdicts were given. They stand whenever it is the same again."""

    def survey(self) -> None:
        """Reads manifests, then doom lists, then packs: so no chunk is taken for held on stale grounds."""
        self.follow(self._repo.list_manifests())
        self._repo.list_packs()
        self._repo.read_indexes()
        self.settle()

    def follow(self, listed: Iterable[ManifestName]) -> None:
        repo, listed = self._repo, set(listed)
        self._begin_update()

        def read(name: ManifestName) -> tuple[ManifestName, bytes | DamagedError | None]:
            try:
                known = repo.chunk_ids.pop(name.path, None)
                return name, joined_ids(repo.contents(name)) if known is None else known
            except NotFoundError:
                return name, None
            except DamagedError as error:
                return name, error

        self.unreadable = {}
        for name, ids in repo.workers.map(read, sorted(listed - self.manifests.keys())):
            if isinstance(ids, DamagedError):
                self.unreadable[name] = ids
            elif ids is not None:
                self.manifests[name] = ids
                self._plain_sizes[name] = repo.record(name).plain_size
                self.plain_size += self._plain_sizes[name]
                self._count(ids, 1)
        for name in self.manifests.keys() - listed:
            self.plain_size -= self._plain_sizes.pop(name)
            self._count(self.manifests.pop(name), -1)
            self._verdicts.pop(name, None)
        self._is_half_updated = False

    def _begin_update(self) -> None:
        """Counts that an exception left half updated could free a live chunk, so they are made again."""
        if self._is_half_updated:
            listed = list(self.manifests)
            vars(self).update(vars(Ledger(self._repo)))
            self.follow(listed)
        self._is_half_updated = True

    def _count(self, ids: bytes, change: int) -> None:
        references, changed = self.references, self._repo.index.changed
        for chunk in _split(ids):
            count = references[chunk] = references.get(chunk, 0) + change
            if not count:
                del references[chunk]
            if count == max(change, 0):
                changed.add(chunk)

    def settle(self) -> None:
        """Brings `unheld` and `live_bytes` up to date with the index."""
        self._begin_update()
        index = self._repo.index
        changed, index.changed = index.changed, set()
        for chunk in changed | {entry.id for base in changed for entry in index.dependents.get(base, ())}:
            self._use(self._routes.pop(chunk, ()), -1)
            self.unheld.discard(chunk)
            self._on_lone_bases.discard(chunk)
            if chunk not in self.references:
                continue
            if route := index.held(chunk):
                self._routes[chunk] = route.entries
                if route.base and route.base.id not in self.references:
                    self._on_lone_bases.add(chunk)
            else:
                # Whatever is left of it stays: a repair may need only the other half.
                self.unheld.add(chunk)
                self._routes[chunk] = self._remains(chunk)
            self._use(self._routes[chunk], 1)
        self._is_half_updated = False

    def packs_with_remains(self, chunks: Iterable[bytes]) -> set[str]:
        return {entry.pack.id for chunk in chunks for entry in self._remains(chunk)}

    def _remains(self, chunk: bytes) -> tuple[Entry, ...]:
        """Every copy of the chunk, and of its bases."""
        copies = self._repo.index.copies
        own = copies.get(chunk, ())
        return (*own, *(base for entry in own if entry.delta for base in copies.get(entry.delta.base, ())))

    def _use(self, entries: tuple[Entry, ...], change: int) -> None:
        for entry in entries:
            count = self._users[entry] = self._users.get(entry, 0) + change
            if not count:
                del self._users[entry]
            if count == max(change, 0):
                self.live_bytes[entry.pack.id] += change * entry.length
                if not self.live_bytes[entry.pack.id]:
                    del self.live_bytes[entry.pack.id]

    def chunks_of(self, name: ManifestName) -> Iterator[bytes]:
        return _split(self.manifests.get(name, b""))

    def entries_of(self, name: ManifestName) -> set[Entry]:
        """The live entries that the checkpoint needs, bases included."""
        return {entry for chunk in self.chunks_of(name) for entry in self._routes.get(chunk, ())}

    def held_manifests(self) -> set[ManifestName]:
        if not self.unheld:
            return set(self.manifests)
        if self.unheld != self._judged_by:
            self._verdicts, self._judged_by = {}, set(self.unheld)
        for name in self.manifests.keys() - self._verdicts.keys():
            self._verdicts[name] = self.unheld.isdisjoint(self.chunks_of(name))
        return {name for name, is_held in self._verdicts.items() if is_held}

    def lone_bases(self) -> dict[Entry, list[Entry]]:
        """The bases that no manifest needs for themselves, each with the live deltas on it."""
        found: dict[Entry, list[Entry]] = {}
        for delta, base in map(self._routes.__getitem__, self._on_lone_bases):
            found.setdefault(base, []).append(delta)
        return found
