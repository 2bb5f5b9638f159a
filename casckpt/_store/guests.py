"""Lets other processes put packs under one writer's marker, for a manifest that this writer commits.

To a collector they are all one writer, so the host's check of its marker after the commit covers their packs too.
"""

import itertools
import os
from collections.abc import Iterable
from typing import cast

from casckpt._base.errors import UsageError
from casckpt._format import names
from casckpt._format.contents import Contents
from casckpt._format.names import Heartbeat, Marker
from casckpt._store.encoding import Bases, store_blobs
from casckpt._store.markers import LAPSE, Presence
from casckpt._store.repo import Repo
from casckpt._store.writer import Writer

_HOST_SERIALS = 1_000_000


class _Visit:
    """A guest's share of the host's `Presence`. Its heartbeats go with the next collection."""

    def __init__(self, repo: Repo, writer: str) -> None:
        self._repo, self.writer, self._last_beat = repo, writer, repo.clock()

    def beat(self) -> None:
        if (now := self._repo.clock()) - self._last_beat >= LAPSE / 8:
            self._last_beat = now
            self._repo.put_empty(Heartbeat(self.writer, int(now)).path)


class _Guest(Writer):
    def __init__(self, repo: Repo, host: str, rank: int, ranks: int) -> None:
        super().__init__(repo, cast(Presence, _Visit(repo, host)))
        self._serials = itertools.count(_HOST_SERIALS + rank, ranks)


def require_shared(repo: Repo, host: str) -> None:
    """Raises unless this process sees the marker that `host` has just put."""
    listed = repo.names("writers/") if os.path.isdir(repo.url) else []
    if not any((marker := Marker.parse(path)) and marker.writer == host for path in listed):
        raise UsageError(
            f"sharded state needs a store that all ranks see, and {repo.url} here is not the folder that the first "
            "rank writes to; use a path on a shared disk, or gather the tensors before saving"
        )


def store_as_guest(repo: Repo, host: str, rank: int, ranks: int, contents: Contents, bases: Bases) -> int:
    """Call it only after the host's marker was put. Returns the bytes added, which are then durable."""
    guest = _Guest(repo, host, rank, ranks)
    try:
        repo.list_packs()
        repo.read_indexes()
        store_blobs(guest, contents, bases)
        guest.flush()
    finally:
        guest.abandon()
    return guest.added


def adopt(host: Writer, added: Iterable[int]) -> None:
    """Takes in the packs of guests that have finished, as if the host had put them."""
    repo = host.repo
    host.flush()
    host.added += sum(added)
    repo.list_packs()
    repo.read_indexes()
    for pack_id, entries in repo.index.entries.items():
        # Or rotation would read every rank's shards back, in this one process.
        for entry in entries if names.writer_of(pack_id) == host.presence.writer else ():
            entry.checked = True
