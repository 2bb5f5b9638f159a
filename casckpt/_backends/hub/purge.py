"""Frees the LFS storage of deleted objects, which the Hub otherwise bills for good.

A purge cannot be undone and checks nothing, so "in no tree" is not reason enough: another machine's packs
are in no tree until it commits. Only what casckpt itself gave up is purged. Its oids go into a list, no later
than the commit that deletes it, and a later commit strikes out those that the Hub no longer stores. So any
machine can finish a purge that a crash cut short.
"""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote

from casckpt._backends.hub import calls
from casckpt._backends.hub.backend import HubBackend
from casckpt._base.errors import CasckptError, warn


class PurgeList:
    """The file in a repo that lists the oids which are still to be purged."""

    def __init__(self, repo: HubBackend, root: str) -> None:
        self._repo = repo
        self.path = f"{root}purge/casckpt-deleted.txt"
        self._oids_by_commit: dict[str, set[str | None]] = {}

    def read(self, revision: str, tree: Container[str]) -> set[str]:
        """Returns the oids that are listed at a revision, which has the files in `tree`."""
        text = self._repo.download(f"{revision}/{quote(self.path)}") if self.path in tree else b""
        return set(re.findall(r"(?m)^[0-9a-f]{64}$", text.decode(errors="replace")))

    def still_stored(self, oids: set[str]) -> set[str]:
        """Returns those of the oids that the Hub still stores, or all if it does not tell."""
        with suppress(CasckptError):  # Not knowing is no reason to hold back a checkpoint.
            return oids and oids.intersection(self._repo.call(calls.stored_oids))
        return oids

    def purge(self, oids: set[str]) -> None:
        """Deletes these files for good, except for those that a branch or tag has, under any path."""
        if oids:
            self._oids_by_commit = {head: self._oids_at(head) for head in self._repo.call(calls.referenced_commits)}
            if dead := sorted(oids.difference(*self._oids_by_commit.values())):
                self._repo.call(calls.purge, dead)

    def _oids_at(self, commit: str) -> set[str | None]:
        known = self._oids_by_commit.get(commit)
        return known or {oid for _, oid in self._repo.call(calls.tree, commit, "").values()}


@contextmanager
def failure_as_warning() -> Iterator[None]:
    """Only warns if freeing space fails, since the push itself has landed."""
    try:
        yield
    except CasckptError as error:
        warn(f"deleted checkpoints still count against the quota until a later push frees them: {error}")
