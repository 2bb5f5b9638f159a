"""Splits a large change to a repo into a chain of commits that the Hub accepts.

Each commit names its parent, so the chain goes on only while nobody else commits. Wherever it is cut, the store is
sound: packs come first, then manifests, and packs are deleted last. The writers' leases go with the first commit, so
that another machine's collector leaves those packs for the next attempt. If it takes them anyway, they are sent again.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

FILES_PER_COMMIT = 100
"""What the Hub advises. Commits grow beyond it only where a chain would overrun the hourly limit on commits."""
_LONGEST_CHAIN = 50


class FileChange(NamedTuple):
    """A file that a commit adds, or else deletes."""

    key: str
    adds: bool


def split(
    root: str, added: Collection[str], deleted: Collection[str], leases: Iterable[str]
) -> tuple[list[list[FileChange]], list[list[FileChange]]]:
    """Returns the commits that have to land, and those after them that only delete garbage."""
    changes = [*(FileChange(key, True) for key in added), *(FileChange(key, False) for key in deleted)]
    if len(changes) <= FILES_PER_COMMIT:
        return [changes], []
    size = max(FILES_PER_COMMIT, math.ceil(len(changes) / _LONGEST_CHAIN))

    def select(adds: bool, *folders: str) -> list[FileChange]:
        return [c for folder in folders for c in changes if c.adds == adds and c.key.startswith(f"{root}{folder}/")]

    def commits(part: list[FileChange]) -> list[list[FileChange]]:
        return [part[start : start + size] for start in range(0, len(part), size)]

    ahead = select(True, "format", "packs")
    garbage = select(False, "packs", "doomed")
    elsewhere = {*ahead, *garbage}
    # The names of a lease and of a pack both start with their writer's id.
    writers = {change.key.rpartition("/")[2].partition(".")[0] for change in ahead}
    needed = [key for key in leases if key.rpartition("/")[2].partition("-")[0] in writers]
    middle = [change for change in changes if change not in elsewhere] + [FileChange(key, False) for key in needed]
    first = commits([FileChange(key, True) for key in needed] + ahead)
    rest = commits(middle + garbage)
    # Once manifests have come or gone the work is done, and doing it again could only go wrong.
    required = len(commits(middle)) if select(True, "steps") or select(False, "steps") else len(rest)
    return first + rest[:required], rest[required:]
