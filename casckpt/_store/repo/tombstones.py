"""Puts and deletes tombstones. Anyone may put one for any pack: the sweep copies out what is still needed."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from casckpt._base.errors import DamagedError, NoSpaceError, NotFoundError
from casckpt._format.names import FORMAT_VERSION
from casckpt._format.tombstone import MOST_PACKS, PACKS_IN_A_NAME, seal_tombstone
from casckpt._store.repo.objects import read_records
from casckpt._store.repo.repo import Repository


def put_tombstones(repo: Repository, pack_ids: list[str]) -> None:
    """Announces that these packs are going to be deleted."""

    def put(group: list[str]) -> None:
        tombstone, content = seal_tombstone(group)
        repo.backend.put(tombstone.path, content)
        repo.listing = replace(repo.listing, tombstones=repo.listing.tombstones | {tombstone.path: tombstone})

    # An older release may still be writing to a store of its format, and sees only the empty tombstones.
    for group in _groups(pack_ids, MOST_PACKS if repo.format == FORMAT_VERSION else PACKS_IN_A_NAME):
        try:
            repo.retrying(partial(put, group))
        except NoSpaceError:  # An empty object can still be made.
            for few in _groups(group, PACKS_IN_A_NAME):
                repo.retrying(partial(put, few))


def _groups(pack_ids: list[str], size: int) -> list[list[str]]:
    return [pack_ids[at : at + size] for at in range(0, len(pack_ids), size)]


def delete_tombstones(repo: Repository, paths: Collection[str]) -> None:
    """Deletes the tombstones. Their packs have to be gone, or to be named by another."""
    repo.delete(list(paths))
    left = {path: each for path, each in repo.listing.tombstones.items() if path not in paths}
    repo.listing = replace(repo.listing, tombstones=left)


def unpin_rotten_packs(repo: Repository) -> None:
    """Puts a tombstone for each pack that was found rotten, if a root names it. A writer calls it before it commits.

    The root then goes by its chunks, and so keeps the good copies that the writer has put in other packs.
    """
    rot = {*repo.findings.damaged.copy(), *((pack_id, b"") for pack_id in repo.index.unreadable)}
    if rot <= repo.cache.rot_reported:
        return
    repo.refresh(packs=False)
    manifests = list(repo.manifests.values())
    read_records(repo, manifests)
    named: set[str] = set()
    for name in manifests:
        with suppress(DamagedError, NotFoundError):
            if root := repo.root(name):
                named.update(pack.id for table in root.tables for pack in table.packs)
    rotten = {pack_id for pack_id, _ in rot if pack_id in repo.index.packs} - repo.index.tombstoned
    put_tombstones(repo, sorted(rotten & named))
    repo.cache.rot_reported = rot
