"""The objects in `writers/`: how writers show that they are at work, and how a collector tells which still are."""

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
from casckpt._store.repo.listing import LONG_HISTORY
from casckpt._store.repo.repo import Repository

EXPIRY = 900.0
"""Seconds of silence after which a lease is revoked. A wrong verdict only makes its writer start again."""
_HEARTBEAT_INTERVAL = 120.0

_holders: WeakValueDictionary[str, Repository] = WeakValueDictionary()
"""This process's writers, each with the view that it works through."""


@cache
def this_host() -> str:
    """Returns the hash that stands for this machine, or container, in a lease's name."""
    return names.short_hash(list(system.host_identity()), 12)


class Lease:
    """A writer's sign that it is at work. While it stands, no collector deletes a pack that the writer may need."""

    def __init__(self, repo: Repository, shared: str | None = None) -> None:
        """Puts a new lease, or joins the one that the writer `shared` holds in another process."""
        self._repo = repo
        self._last_beat = clock.time()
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
        """Returns whether no collector has revoked it. Call it after the last put, as it also tells the watchers."""
        repo = self._repo
        listed = repo.names("writers/")
        break_watches(repo, listed)
        others = [path for path in listed if not names.is_sign_of(self.writer, path) and not names.is_watch(path)]
        if repo.watch and repo.watch.path in listed and not others:
            repo.watch.seen_at = clock.time()
        repo.listing = replace(repo.listing, other_leases=others, wrote_alone=not others)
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
    """Returns the writers at work. It deletes the others' leases, which tells any that is alive to start again."""
    repo.watch = None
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
    """Returns whether the writer is known to have ended, which only its own machine can tell."""
    if lease.host != this_host():
        return False
    if lease.pid != os.getpid():
        return not system.is_process_alive(lease.pid)
    # A view does one thing at a time. If it is collecting, an exception kept it from releasing this lease.
    return _holders.get(lease.writer, collecting) is collecting


def left_behind(repo: Repository, is_full: bool) -> set[str]:
    """Returns the writers to give up before their leases expire. Call it after `live_writers`.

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
        has_stood_still = before and before[writer][1] == work
        inherited[writer] = before[writer] if before and has_stood_still else (findings.commits, work)
    findings.inherited_leases = inherited
    return foreign if is_full else {writer for writer, (commits, _) in inherited.items() if commits < findings.commits}


def break_watches(repo: Repository, listed: list[str]) -> bool:
    """Deletes the other processes' watches in a listing of `writers/`, and returns whether there were any."""
    watches = [path for path in listed if names.is_watch(path) and not (repo.watch and path == repo.watch.path)]
    repo.delete(watches)
    return bool(watches)


def tell_watchers(repo: Repository) -> None:
    """Deletes the other processes' watches. Call it after a change that was made without a lease."""
    # With slack, as steps may have gone since another process put its watch.
    is_too_short = repo.listing.covers_all_runs and not is_worth_watching(repo, slack=2)
    if not repo.backend.has_transactions and not is_too_short:
        break_watches(repo, repo.names("writers/"))


def is_worth_watching(repo: Repository, slack: int = 1) -> bool:
    """Returns whether the store has so many manifests that its writers put watches."""
    return not repo.backend.has_transactions and slack * len(repo.manifests) >= LONG_HISTORY
