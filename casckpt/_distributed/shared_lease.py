"""Lets guests, which are other ranks, put packs under the lease of a leader, which commits the manifest.

To a collector they are all one writer, so the leader's check of its lease after the commit covers their packs too.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from casckpt._format.names import LeaseName, writer_of
from casckpt._store.repo.index import tick
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WriteSession

_LEADERS_SERIALS = 1_000_000


def sees_lease(repo: Repository, writer: str) -> bool:
    """Returns whether the store, as this process lists it, has a lease of that writer."""
    return any((lease := LeaseName.parse(path)) and lease.writer == writer for path in repo.names("writers/"))


def serials_of(rank: int, ranks: int) -> Iterator[int]:
    """Returns numbers for a guest's packs, which neither the leader nor another guest uses."""
    return itertools.count(_LEADERS_SERIALS + rank, ranks)


@contextmanager
def guest_writer(repo: Repository, leader: str, serials: Iterator[int]) -> Iterator[WriteSession]:
    """Yields a writer under the lease of `leader`. The caller has listed the packs since that lease was put."""
    writer = WriteSession(repo, Lease(repo, leader), serials)
    try:
        yield writer
    finally:
        writer.abandon()


def trust_guests(writer: WriteSession) -> None:
    """Takes in the packs that other ranks have put under this lease, or rely on, as if this writer had put them."""
    repo = writer.repo
    repo.refresh(manifests=False)
    repo.read_indexes()
    trust(repo, [pack_id for pack_id in repo.index.read if writer_of(pack_id) == writer.lease.writer])


def trust(repo: Repository, pack_ids: Iterable[str]) -> None:
    """Counts these packs' chunks as checked. Or rotation would read every rank's share back, in this one process."""
    now = tick()
    for pack_id in pack_ids:
        for entry in repo.index.read[pack_id].entries:
            entry.verified_at = now
