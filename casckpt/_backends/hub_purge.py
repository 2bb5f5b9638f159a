"""Frees the LFS storage of deleted objects, which the Hub otherwise bills for good.

A purge cannot be undone and checks nothing, so "in no tree" is not reason enough: another machine's packs
are in no tree until it commits. Only what casckpt itself gave up is purged. The commit that deletes an
object also writes its oid into a ledger, and a later commit strikes it out once the Hub no longer stores
it. So any machine can finish a purge that a crash cut short.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from casckpt._backends.hub_client import HubClient
from casckpt._backends.hub_git import Branch, File
from casckpt._base.errors import CasckptError, warn

_OIDS_PER_PURGE = 1000


class Ledger:
    def __init__(self, client: HubClient, branch: Branch, root: str) -> None:
        self._client = client
        self._branch = branch
        self.path = f"{root}purge/casckpt-deleted.txt"
        self._oids_by_commit: dict[str, set[str | None]] = {}

    def read(self, revision: str, tree: Mapping[str, File]) -> set[str]:
        if self.path not in tree:
            return set()
        text = self._branch.read(revision, self.path).decode(errors="replace")
        return set(re.findall(r"(?m)^[0-9a-f]{64}$", text))

    @staticmethod
    def as_file(oids: set[str]) -> File:
        content = "".join(f"{oid}\n" for oid in sorted(oids)).encode()
        return File(len(content), content=content)

    def still_stored(self, oids: set[str]) -> set[str]:
        if not oids:
            return oids
        return oids & {item["fileOid"] for item in self._client.pages(f"{self._client.api}/lfs-files")}

    def purge(self, oids: set[str]) -> None:
        """Spares whatever a branch or tag has, under any path."""
        if not oids:
            return
        refs = self._client.call("GET", f"{self._client.api}/refs")
        commits = {ref["targetCommit"] for ref in (*refs["branches"], *refs["tags"])}
        self._oids_by_commit = {commit: self._oids_at(commit) for commit in commits}
        dead = sorted(oids.difference(*self._oids_by_commit.values()))
        for start in range(0, len(dead), _OIDS_PER_PURGE):
            deletions = {"sha": dead[start : start + _OIDS_PER_PURGE], "rewriteHistory": False}
            self._client.request("POST", f"{self._client.api}/lfs-files/batch", json={"deletions": deletions})

    def _oids_at(self, commit: str) -> set[str | None]:
        if commit in self._oids_by_commit:
            return self._oids_by_commit[commit]
        return {file.oid for file in self._branch.tree(commit).values()}


@contextmanager
def failure_as_warning() -> Iterator[None]:
    try:
        yield
    except CasckptError as error:
        warn(f"deleted checkpoints still count against the quota until a later push frees them: {error}")
