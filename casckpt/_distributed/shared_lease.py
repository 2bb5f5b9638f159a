"""Lets other processes put packs under one writer's lease, for a manifest that this writer commits.

To a collector they are all one writer, so the leader's check of its lease after the commit covers their packs too.
"""

import itertools
import os
from collections.abc import Iterable

from casckpt._base.errors import UsageError
from casckpt._format import names
from casckpt._format.names import LeaseName
from casckpt._store.history.commit import Fill
from casckpt._store.repo.index import tick
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import Writer

_LEADERS_SERIALS = 1_000_000


def require_shared(repo: Repo, leader: str) -> None:
    """Raises unless this process sees the lease that the writer `leader` has just put."""
    listed = repo.names("writers/") if os.path.isdir(repo.url) else []
    if not any((lease := LeaseName.parse(path)) and lease.writer == leader for path in listed):
        raise UsageError(
            f"sharded state needs a store that all ranks see, and {repo.url} here is not the folder that the first "
            "rank writes to; use a path on a shared disk, or gather the tensors before saving"
        )


def write_under(repo: Repo, leader: str, rank: int, ranks: int, fill: Fill) -> int:
    """Call it only after the leader's lease was put. Returns the bytes added, which are then durable."""
    writer = Writer(repo, Lease(repo, leader), itertools.count(_LEADERS_SERIALS + rank, ranks))
    try:
        repo.refresh(manifests=False)
        repo.read_indexes()
        fill(writer)
        writer.flush()
    finally:
        writer.abandon()
    return writer.added


def adopt(leader: Writer, added: Iterable[int]) -> None:
    """Takes in the packs of the ranks that have finished, as if the leader had put them."""
    repo, now = leader.repo, tick()
    leader.flush()
    leader.added += sum(added)
    repo.refresh(manifests=False)
    repo.read_indexes()
    for pack_id, pack in repo.index.read.items():
        if names.writer_of(pack_id) == leader.lease.writer:
            for entry in pack.entries:
                entry.verified_at = now  # Or rotation would read every rank's shards back, in this one process.
