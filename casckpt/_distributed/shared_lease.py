"""Lets other processes put packs under one writer's lease, for a manifest that this writer commits.

To a collector they are all one writer, so the leader's check of its lease after the commit covers their packs too.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from casckpt._backends.base import Uploads
from casckpt._base.errors import UsageError
from casckpt._distributed.indexes import Indexes, indexes_of, take_indexes
from casckpt._format.names import LeaseName, writer_of
from casckpt._store.repo.index import tick
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import Writer

_LEADERS_SERIALS = 1_000_000


class Handover(NamedTuple):
    """The packs that a guest has put."""

    packs: Indexes
    uploads: Uploads
    """What the leader's backend needs to commit them, where it has commits."""


def sees_lease(repo: Repo, leader: str) -> bool:
    return any((lease := LeaseName.parse(path)) and lease.writer == leader for path in repo.names("writers/"))


def require_shared(repo: Repo, leader: str) -> None:
    """Raises unless this process sees the lease that the writer `leader` has just put."""
    if not sees_lease(repo, leader):
        raise UsageError(
            f"sharded state needs a store that all ranks see, or else a remote that all ranks have, and {repo.url} "
            "here is not the folder that the first rank writes to; use a shared disk, or pass remotes=[URL]"
        )


def serials_of(rank: int, ranks: int) -> Iterator[int]:
    return itertools.count(_LEADERS_SERIALS + rank, ranks)


class Guest:
    """A writer under another's lease. Make it only after that lease was put."""

    def __init__(self, repo: Repo, leader: str, serials: Iterator[int]) -> None:
        self.writer = Writer(repo, Lease(repo, leader), serials)
        self._before = set(repo.index.packs)

    def hand_over(self, uploads: Uploads) -> Handover:
        """Also after a failure: the packs that did arrive are worth keeping."""
        self.writer.abandon()
        repo, leader = self.writer.repo, self.writer.lease.writer
        new = (pack_id for pack_id in repo.index.read.keys() - self._before if writer_of(pack_id) == leader)
        return Handover(indexes_of(repo, new), uploads)


def adopt(leader: Writer, handover: Handover) -> None:
    """Takes in a guest's packs, as if the leader had put them."""
    repo, now = leader.repo, tick()
    repo.backend.adopt_uploads(handover.uploads)
    for pack in take_indexes(repo, handover.packs):
        for entry in repo.index.read[pack.id].entries:
            entry.verified_at = now  # Or rotation would read every rank's shards back, in this one process.
        leader.added += pack.size
