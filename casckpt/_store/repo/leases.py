"""How writers show that they are at work, and how a collector tells which still are."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from weakref import WeakValueDictionary

from casckpt._backends.base import TEMPORARY_SUFFIX
from casckpt._base import system
from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError
from casckpt._format import names
from casckpt._format.names import HeartbeatName, LeaseName
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.watch import break_watches

EXPIRY = 900.0
"""Seconds of silence after which a lease is revoked. A wrong verdict only makes its writer start again."""
_HEARTBEAT_INTERVAL = 120.0

_holders: WeakValueDictionary[str, Repository] = WeakValueDictionary()
"""This process's writers, each with the view that it works through."""


@cache
def this_host() -> str:
    return names.short_hash(list(system.host_identity()), 12)


class Lease:
    """While it stands, no collector deletes a pack that its writer has put or may be relying on."""

    def __init__(self, repo: Repository, shared: str | None = None) -> None:
        """Puts a new lease, or joins the one that the writer `shared` holds in another process."""
        self._repo, self._last_beat = repo, clock.time()
        self._objects: list[str] = []
        self.writer = shared or repo.retrying(self._acquire)

    def _acquire(self) -> str:
        # A new id for each attempt: a lease that was revoked must never stand again.
        name = LeaseName(names.new_writer_id(clock.time()), this_host(), os.getpid())
        _holders[name.writer] = self._repo
        try:
            self._repo.backend.put(name.path, [])
        except BaseException:
            del _holders[name.writer]
            raise
        self._objects = [name.path]
        return name.writer

    def renew(self) -> None:
        """Puts a heartbeat if one is due. Call it often while working."""
        now = clock.time()
        if now - self._last_beat >= _HEARTBEAT_INTERVAL:
            self._last_beat = now
            self._objects.append(HeartbeatName(self.writer, int(now)).path)
            self._repo.put_empty(self._objects[-1])

    def stands(self) -> bool:
        """Whether no collector has revoked it. Call it after the last put, as it also tells the watchers of that."""
        listed = self._repo.names("writers/")
        break_watches(self._repo, listed)
        others = [path for path in listed if not names.is_sign_of(self.writer, path) and not names.is_watch(path)]
        listing, watch = self._repo.listing, self._repo.listing.watch
        if watch and watch.path in listed and not others:
            listing = replace(listing, watch=watch._replace(seen_at=clock.time()))
        self._repo.listing = replace(listing, other_leases=others, wrote_alone=not others)
        return self._objects[0] in listed

    def release(self, garbage: Sequence[str] = ()) -> None:
        """Deletes the lease, and in the same request the objects in `garbage`."""
        is_holder = _holders.pop(self.writer, None) is not None
        with suppress(CasckptError):  # A lease left behind only delays collection.
            if is_holder and not self._repo.manifests:
                # A last heartbeat tells the packs of a first save that failed from those of a half-copied store.
                self._repo.backend.put(HeartbeatName(self.writer, 0).path, [])
            self._repo.backend.delete([*self._objects, *garbage])


def live_writers(repo: Repository, revoke: Collection[str] = ()) -> set[str]:
    """The writers at work. The others' leases are deleted, which tells any that is still alive to start again."""
    repo.drop_watch()
    listed = repo.names("writers/")
    if break_watches(repo, listed):
        # A writer that still found its watch has listed no tombstones. Its lease is there by now.
        listed = repo.names("writers/")
    leases = [lease for path in listed if (lease := LeaseName.parse(path))]
    beats = [beat for path in listed if (beat := HeartbeatName.parse(path))]
    last_heard = {lease.writer: lease.time for lease in leases}
    for beat in beats:
        last_heard[beat.writer] = max(beat.time, last_heard.get(beat.writer, 0))
    now = clock.time()
    live = {
        lease.writer
        for lease in leases
        if abs(now - last_heard[lease.writer]) < EXPIRY and lease.writer not in revoke and not _has_ended(lease, repo)
    }
    signs: list[LeaseName | HeartbeatName] = [*leases, *beats]
    probes = [path for path in listed if path.endswith(TEMPORARY_SUFFIX)]
    repo.delete([sign.path for sign in signs if sign.writer not in live] + probes)
    repo.listing = replace(repo.listing, other_leases=[sign.path for sign in signs if sign.writer in live])
    return live


def _has_ended(lease: LeaseName, collecting: Repository) -> bool:
    if lease.host != this_host():
        return False
    if lease.pid != os.getpid():
        return not system.is_process_alive(lease.pid)
    # A view does one thing at a time. If it is collecting, an exception kept it from releasing this lease.
    return _holders.get(lease.writer, collecting) is collecting


def left_behind(repo: Repository, is_full: bool) -> set[str]:
    """The writers to give up before their leases expire. Call it after `live_writers`.

    A job that is restarted on another machine, or in a new container, cannot ask whether its former self has died.
    So a lease from elsewhere that was there first goes once it has stood still for a whole save of ours. A live
    writer then starts again under a new lease, which this process leaves alone unless the store is full.
    """
    findings = repo.findings
    leases = (LeaseName.parse(path) for path in repo.listing.other_leases)
    foreign = {lease.writer for lease in leases if lease and lease.host != this_host()}
    before = findings.inherited_leases
    inherited = {}
    for writer in foreign if before is None else foreign & before.keys():
        work = frozenset(name for name in (*repo.listing.other_leases, *repo.index.packs) if writer in name)
        inherited[writer] = before[writer] if before and before[writer][1] == work else (findings.commits, work)
    findings.inherited_leases = inherited
    return foreign if is_full else {writer for writer, (commits, _) in inherited.items() if commits < findings.commits}
