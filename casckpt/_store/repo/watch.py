"""Watches, which spare a process that has a long history to itself from listing all of it at each save.

A watch is an empty object beside the leases. Its owner puts it and then lists the store. Whoever else changes the store
deletes the watch, as `leases.py` sees to. So while it stands, the owner's listing is up to date. A collector never
relies on one.
"""

from typing import TYPE_CHECKING

from casckpt._base.clock import clock
from casckpt._format import names

if TYPE_CHECKING:
    from casckpt._store.repo.repo import Repository

_JUST_NOW = 1.0
"""Seconds."""


class Watch:
    """A watch that this process has put."""

    def __init__(self, repo: "Repository", writer: str) -> None:
        """Puts the watch, and then lists the whole store."""
        self.path = names.watch_name(writer)
        self.seen_at = 0.0
        """When a write that saw no other lease last found it standing."""
        repo.put_empty(self.path)
        repo.refresh()
        self._looks_left = _looks_allowed(repo)

    def stands(self, repo: "Repository", own_writer: str, after_write: bool) -> bool:
        """Returns whether the watch is still there, and no writer is at work but `own_writer`.

        It lists `writers/`. Straight `after_write` to a bucket, it reuses the listing that checked that write's lease.
        A disk is always asked, since its listing costs next to nothing.
        """
        has_met_rot = repo.cache.alarm_heard != repo.findings.last_alarm  # Then more may be missing.
        if not self._looks_left or repo.listing.tombstones or has_met_rot:
            return False
        self._looks_left -= 1
        seen_at, self.seen_at = self.seen_at, 0.0
        if after_write and not repo.backend.cheap_reads and abs(clock.time() - seen_at) < _JUST_NOW:
            return True
        listed = repo.names("writers/")
        return self.path in listed and all(
            names.is_watch(path) or names.is_sign_of(own_writer, path) for path in listed
        )


def _looks_allowed(repo: "Repository") -> int:
    """Returns how often a watch may stand in for a listing. Only a listing finds a file that was lost from outside."""
    return len(repo.manifests) // 4
