"""Follows a trainer's folder from one look to the next: what is in it, and when each entry last changed."""

import math
import os
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from casckpt._base import system
from casckpt._base.clock import clock
from casckpt._files.images import ImageScan, is_text
from casckpt._files.scanning import ChangedError, version_of
from casckpt._files.trainers import CheckpointFacts, facts_of
from casckpt._files.walk import MAX_FILES, Walk

LONGEST_DELAY = 300.0  # Seconds after which even a log's new lines are stored.
_TAIL = 1024
_LARGEST_LOG_ENTRY = 1 << 20
_SLOWEST_WRITE = 10e6  # Bytes a second. A file that is found finished may have been begun that much earlier.


@dataclass(eq=False)
class FolderEntry:
    """A file, folder or link, for as long as it does not change."""

    status: os.stat_result
    version: tuple[int, ...]
    size: int
    began: float  # When its writing began and ended, by our own clock: a file's times may be anything.
    ended: float
    tail: bytes = b""  # Its last bytes, to tell whether it has only grown.
    is_log: bool = False  # It has only grown: as text, or by a little since the last image.
    is_new: bool = True  # It has changed since the last image.
    is_secret: bool = False
    facts: CheckpointFacts | None = None
    mentions: set[str] | None = None  # The names that it points to.


class TrainerFolder:
    """Holds the folder's entries as of the last look, by their relative paths."""

    def __init__(self, path: str, walk: Walk) -> None:
        self.path, self.walk = path, walk
        self.entries: dict[str, FolderEntry] = {}
        self.changes: dict[str, float] = {}  # When each entry last changed or went since `postpone`, logs aside.
        self.first_change = math.inf
        self.due = math.inf  # When an image is to be taken even without such a change.
        self.cost = 0.0  # Of a look, in CPU seconds.
        self._looked_at = self._postponed_at = -math.inf

    def look(self, most: int = MAX_FILES) -> list[str]:
        """Lists the folder, and returns what has changed or gone, other than logs."""
        started, known = time.thread_time(), self.entries
        listed = self.walk.image(self.path, most)
        now = clock.monotonic()
        written = {
            name: at for name, at in listed.items() if name not in known or known[name].version != version_of(at)
        }
        changed = list(known.keys() - listed.keys())
        self.cost = time.thread_time() - started
        for name in changed:
            del known[name]
        newest = max((status.st_mtime for status in written.values()), default=0)
        for name, status in written.items():
            # An mtime only orders what has changed between two looks.
            entry = known[name] = self._entry(name, status, max(self._looked_at, now - (newest - status.st_mtime)))
            if not entry.is_log:
                changed.append(name)
            else:  # A young binary file may yet be a checkpoint that is written slowly.
                delay = LONGEST_DELAY if is_text(entry.tail) else min(LONGEST_DELAY, now - entry.began)
                self.due = min(self.due, now + delay)
        if changed:
            self.changes |= dict.fromkeys(changed, now)
            self.first_change = min(self.first_change, now)
        self._looked_at = now
        return changed

    def _entry(self, name: str, status: os.stat_result, ended: float) -> FolderEntry:
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        before = self.entries.get(name)
        began = before.began if before else max(self._looked_at, ended - size / _SLOWEST_WRITE)
        if before and _is_unwritten(before, status):
            ended = before.ended
        entry = FolderEntry(status, version_of(status), size, began, ended)
        if self._looked_at > -math.inf:  # The first look opens no file.
            entry.tail = self.read(name, max(0, size - _TAIL), min(size, _TAIL))
        if before and before.tail and before.status.st_ino == status.st_ino and before.size < size:
            has_grown = self.read(name, before.size - len(before.tail), len(before.tail)) == before.tail
            is_slow = (before.is_log or before.ended <= self._postponed_at) and size - before.size < _LARGEST_LOG_ENTRY
            entry.is_log = has_grown and (is_slow or is_text(entry.tail))
        return entry

    def mark_stored(self, names: Collection[str]) -> None:
        """Notes that only these are as they were at the last image. So they came first, whatever the mtimes say."""
        first_other = min((entry.ended for name, entry in self.entries.items() if name not in names), default=math.inf)
        lead = max([0.0, *(self.entries[name].ended + 1 - first_other for name in names)])
        for name, entry in self.entries.items():
            entry.is_new = name not in names
            if name in names:
                entry.began, entry.ended = entry.began - lead, entry.ended - lead

    def postpone(self, seconds: float) -> None:
        """Forgets the changes so far. Unless there are more, the next image is due in so many seconds at the latest."""
        self.due = min(self.due, clock.monotonic() + seconds)
        self.changes, self.first_change = {}, math.inf
        self._postponed_at = self._looked_at

    def scan(self, names: Collection[str]) -> ImageScan:
        logs = {name for name in names if self.entries[name].is_log}
        return ImageScan(self.path, {name: self.entries[name].status for name in sorted(names)}, logs)

    def remove(self, names: Collection[str]) -> None:
        """Removes entries, unless one has changed since the last look. A folder that has other files stays."""
        paths = {name: self.path_of(name) for name in sorted(names, reverse=True) if name in self.entries}
        for name, path in paths.items():
            if os.path.lexists(path) and not _is_unwritten(self.entries[name], os.lstat(path)):
                raise ChangedError(f"{path!r} changed after it was stored")
        for name, path in paths.items():
            with suppress(FileNotFoundError):  # The trainer's own rotation may be at work too.
                if not stat.S_ISDIR(self.entries.pop(name).status.st_mode):
                    system.remove_file(path)
                elif not os.listdir(path):
                    os.rmdir(path)

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Returns a part of a file, or nothing if it cannot be read."""
        if size:
            with suppress(OSError), open(self.path_of(name), "rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)
        return b""

    def facts(self, name: str) -> CheckpointFacts:
        """Returns what a file or folder says of itself. A folder's files may change, so it is read each time."""
        entry = self.entries[name]
        if not stat.S_ISLNK(entry.status.st_mode) and not (entry.facts and entry.size):
            with suppress(OSError):
                entry.facts = facts_of(self.path_of(name))
        return entry.facts or CheckpointFacts()


def _is_unwritten(entry: FolderEntry, status: os.stat_result) -> bool:
    """Compares all but the ctime, which also moves when another hard link to the file comes or goes."""
    return entry.version[:3] == version_of(status)[:3]
