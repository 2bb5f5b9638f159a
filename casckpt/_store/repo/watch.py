"""Watches, which spare a process that has a long history to itself from listing all of it at each save.

A watch is an empty object beside the leases. Its owner puts it and then lists the store. Whoever else changes the store
deletes the watch. So while it stands, the owner's listing is up to date. A collector never relies on one.
"""

from dataclasses import replace

from casckpt._base.clock import clock
from casckpt._format import names
from casckpt._store.repo.listing import Watch
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.summary import LONG_HISTORY

_JUST_NOW = 1.0
"""Seconds."""


def is_up_to_date(repo: Repository, own_writer: str = "", *, after_write: bool = False) -> bool:
    """Whether nobody else has changed the store since it was listed, or is at work in it. One small listing tells.

    Straight `after_write` to a bucket, the listing with which that write checked its lease has told. A disk is always
    asked: its listing costs next to nothing, and a score may have come since.
    """
    if not (watch := repo.listing.watch):
        return False
    repo.drop_watch()
    # Where something has rotted, more may be missing.
    if not watch.checks_left or repo.tombstones or repo.cache.alarm_heard != repo.findings.last_alarm:
        return False
    has_told = after_write and not repo.backend.cheap_reads and abs(clock.time() - watch.seen_at) < _JUST_NOW
    listed = [watch.path] if has_told else repo.names("writers/")
    others = [path for path in listed if not names.is_watch(path) and not names.is_sign_of(own_writer, path)]
    if others or watch.path not in listed:
        return False
    watch = Watch(watch.path, watch.checks_left - 1)
    repo.listing = replace(repo.listing, watch=watch, has_current_packs=True)
    return True


def refresh_for_writer(repo: Repository, writer: str) -> None:
    """Brings the tombstones and packs up to date for a writer that has just put its lease."""
    if is_up_to_date(repo, writer):
        return
    if repo.backend.has_transactions or repo.listing.other_leases or repo.tombstones or not _is_worth_watching(repo):
        repo.refresh(manifests=False)
        return
    path = names.watch_name(writer)
    repo.put_empty(path)
    repo.refresh()
    repo.listing = replace(repo.listing, watch=Watch(path, _checks_allowed(repo)))


def break_watches(repo: Repository, listed: list[str]) -> bool:
    """Deletes the other processes' watches in a listing of `writers/`. Returns whether there were any."""
    own = repo.listing.watch and repo.listing.watch.path
    watches = [path for path in listed if names.is_watch(path) and path != own]
    repo.delete(watches)
    return bool(watches)


def tell_watchers(repo: Repository) -> None:
    """Call it after a change that was made without a lease."""
    # With slack, as steps may have gone since another process put its watch.
    is_too_short = repo.listing.covers_all_runs and not _is_worth_watching(repo, slack=2)
    if not repo.backend.has_transactions and not is_too_short:
        break_watches(repo, repo.names("writers/"))


def _is_worth_watching(repo: Repository, slack: int = 1) -> bool:
    return slack * len(repo.manifests) >= LONG_HISTORY


def _checks_allowed(repo: Repository) -> int:
    """A full listing now and then finds what no writer did, such as a lost file. Its cost for each save stays level."""
    return len(repo.manifests) // 4
