"""The last check before packs are deleted. It goes by the manifests and indexes themselves, and by no count.

Those objects never change, so what was read of them once is still true. Refresh the view first.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.names import ManifestName
from casckpt._format.tables import Root
from casckpt._store.repo import chunks
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import pins_its_packs


def at_stake(repo: Repository, pack_ids: Collection[str]) -> list[bytes]:
    """Returns the chunks that a manifest needs, and that would be lost with these tombstoned packs."""
    if not (manifests := _going_by_chunks(repo)):
        return []
    repo.read_indexes()
    read = repo.index.read
    touched = {chunk for pack_id in pack_ids if pack_id in read for chunk in read[pack_id].ids}
    while dependents := {
        entry.id
        for pack in read.values()
        if not touched.isdisjoint(pack.dependencies)
        for entry in pack.entries
        if entry.id not in touched and not touched.isdisjoint(entry.dependencies)
    }:
        touched |= dependents
    needed: set[bytes] = set()
    for named in _chunks_of_each(repo, manifests):
        needed |= touched.intersection(named)
    return unsound(repo, sorted(needed))


def unsound(repo: Repository, wanted: list[bytes]) -> list[bytes]:
    """Returns those chunks of which no copy outside the tombstoned packs really decodes."""
    sound = repo.workers.map(lambda chunk: chunks.is_sound(repo, chunk, recheck=True), wanted)
    return [chunk for chunk, is_sound in zip(wanted, sound, strict=True) if not is_sound]


def packs_to_spare(repo: Repository, lost: Iterable[bytes]) -> set[str]:
    """Returns the packs with a table or any part of these chunks, and the unreadable ones while a chunk is missing."""
    spared = {entry.pack.id for chunk in lost for entry in repo.index.remains(chunk)}
    needed = _chunks_of_each(repo, _going_by_chunks(repo)) if repo.index.unreadable else ()
    if not all(all(map(repo.index.held, named)) for named in needed):
        spared |= repo.index.unreadable
    return spared | {table.pack.id for _, root in _roots(repo) if root for table in root.tables}


def has_roots(repo: Repository) -> bool:
    """Returns whether any listed step has tables."""
    return any(root for _, root in _roots(repo))


def _going_by_chunks(repo: Repository) -> list[ManifestName]:
    """Returns all the manifests but those with a root whose packs are there, and have no tombstone."""
    return [name for name, root in _roots(repo) if not root or not pins_its_packs(repo, root)]


def _roots(repo: Repository) -> Iterator[tuple[ManifestName, Root | None]]:
    for name in sorted(repo.manifests.values()):
        with _reading_a_manifest(repo, name):
            yield name, repo.root(name)


def _chunks_of_each(repo: Repository, manifests: list[ManifestName]) -> Iterator[tuple[bytes, ...]]:
    for name in manifests:
        with _reading_a_manifest(repo, name):
            yield repo.chunk_ids(name)


@contextmanager
def _reading_a_manifest(repo: Repository, name: ManifestName) -> Iterator[None]:
    """Passes over a manifest that has gone or has a readable twin. Any other that cannot be read stops the sweep."""
    try:
        with suppress(NotFoundError):  # It was removed after the listing.
            yield
    except DamagedError as error:
        if not has_readable_twin(repo, name):
            raise nothing_freed(error) from None


def has_readable_twin(repo: Repository, name: ManifestName) -> bool:
    """Returns whether another manifest tells which chunks this one needs."""
    for twin in filter(name.is_twin_of, repo.manifests.values()):
        with suppress(DamagedError, NotFoundError):
            if twin != name:
                repo.chunk_ids(twin)  # Not only its root: twins share their tables.
                return True
    return False


def nothing_freed(unreadable: DamagedError) -> DamagedError:
    """Returns the error of a collection that an unreadable manifest has stopped."""
    return DamagedError(f"no space was freed, as any pack might be needed: {unreadable}")
