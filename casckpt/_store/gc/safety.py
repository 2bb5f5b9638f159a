"""The last check before packs are deleted. It goes by the manifests and indexes themselves, and by no count.

Those objects never change, so what was read of them once is still true. Refresh the view and read its indexes first.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._store.repo import chunks
from casckpt._store.repo.repo import Repo


def at_stake(repo: Repo, pack_ids: Collection[str]) -> list[bytes]:
    """The chunks that a manifest needs, and that would be lost with these tombstoned packs."""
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
    for named in _chunks_of_each_manifest(repo):
        needed |= touched.intersection(named)
    return unsound(repo, sorted(needed))


def unsound(repo: Repo, wanted: list[bytes]) -> list[bytes]:
    """Those of which no copy outside the tombstoned packs really decodes."""
    sound = repo.workers.map(lambda chunk: chunks.is_sound(repo, chunk, recheck=True), wanted)
    return [chunk for chunk, is_sound in zip(wanted, sound, strict=True) if not is_sound]


def packs_to_spare(repo: Repo, lost: Iterable[bytes]) -> set[str]:
    """The packs with any part of these chunks, and, while any chunk is missing, those whose index cannot be read."""
    parts, spared = set(lost), set()
    while holding := [(key, pack) for key, pack in repo.index.read.items() if parts and not parts.isdisjoint(pack.ids)]:
        spared = {key for key, _ in holding}
        more = {needed for _, pack in holding for e in pack.entries if e.id in parts for needed in e.dependencies}
        if more <= parts:
            break
        parts |= more
    if repo.unreadable_packs and not all(all(map(repo.index.held, named)) for named in _chunks_of_each_manifest(repo)):
        spared |= repo.unreadable_packs
    return spared


def _chunks_of_each_manifest(repo: Repo) -> Iterator[tuple[bytes, ...]]:
    for name in repo.manifests.values():
        try:
            with suppress(NotFoundError):  # It was removed after the listing.
                yield repo.chunk_ids(name)
        except DamagedError as error:
            raise nothing_freed(error) from None


def nothing_freed(unreadable: DamagedError) -> DamagedError:
    return DamagedError(f"no space was freed, as any pack might be needed: {unreadable}")
