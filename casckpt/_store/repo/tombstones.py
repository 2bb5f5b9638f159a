"""Puts and deletes tombstones. Anyone may put one for any pack: the sweep copies out what is still needed."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from casckpt._base.errors import DamagedError, NoSpaceError, NotFoundError
from casckpt._format.names import FORMAT_VERSION
from casckpt._format.tombstone import MOST_PACKS, PACKS_IN_A_NAME, Tombstone, seal_tombstone
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.summary import read_records


def put_tombstones(repo: Repository, pack_ids: list[str]) -> None:
    # An older release may still be writing to a store of its format, and sees only the empty tombstones.
    for group in _groups(pack_ids, MOST_PACKS if repo.format == FORMAT_VERSION else PACKS_IN_A_NAME):
        try:
            _put_each(repo, [group])
        except NoSpaceError:  # An empty object can still be made.
            _put_each(repo, _groups(group, PACKS_IN_A_NAME))


def delete_tombstones(repo: Repository, paths: Collection[str]) -> None:
    repo.delete(list(paths))
    left = {path: each for path, each in repo.tombstones.items() if path not in paths}
    repo.listing = replace(repo.listing, tombstones=left)


def unpin_rotten_packs(repo: Repository) -> None:
    """Puts a tombstone for each pack that was found rotten, if a root names it. A writer calls it before it commits.

    The root then goes by its chunks, and so keeps the good copies that the writer has put in other packs.
    """
    rot = {*repo.findings.damaged.copy(), *((pack_id, b"") for pack_id in repo.cache.unreadable_packs)}
    if not rot or rot <= repo.cache.rot_reported:
        return
    repo.refresh(packs=False)
    manifests, named = list(repo.manifests.values()), set[str]()
    read_records(repo, manifests)
    for name in manifests:
        with suppress(DamagedError, NotFoundError):
            if root := repo.root(name):
                named.update(pack.id for table in root.tables for pack in table.packs)
    rotten = {pack_id for pack_id, _ in rot if pack_id in repo.index.packs} - repo.index.tombstoned
    put_tombstones(repo, sorted(rotten & named))
    repo.cache.rot_reported = rot


def _groups(pack_ids: list[str], size: int) -> list[list[str]]:
    return [pack_ids[at : at + size] for at in range(0, len(pack_ids), size)]


def _put_each(repo: Repository, groups: Iterable[list[str]]) -> None:
    def put(pack_ids: list[str]) -> Tombstone:
        tombstone, content = seal_tombstone(pack_ids)
        repo.backend.put(tombstone.path, content)
        return tombstone

    for tombstone in repo.workers.map(lambda group: repo.retrying(partial(put, group)), groups):
        repo.listing = replace(repo.listing, tombstones=repo.tombstones | {tombstone.path: tombstone})
