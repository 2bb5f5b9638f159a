"""A trainer's folder, look by look: what is in it, when each entry came, and whether it has come to rest."""

import math
import os
import stat
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from casckpt._base import system
from casckpt._files.scanning import ChangedError, Scan, is_text, scan_image, version_of
from casckpt._files.trainers import Facts, facts_of
from casckpt._files.walk import MAX_FILES, Walk

LONGEST_DELAY = 300.0  # Seconds after which even a log's new lines are stored.
_TAIL, _LARGEST_LOG_ENTRY = 1024, 1 << 20
_SLOWEST_WRITE = 10e6  # Bytes a second. A file that is found finished may have been begun that much earlier.


@dataclass(eq=False)
class Entry:
    """A file, folder or link, for as long as it does not change. Its times are by the watcher's own clock."""

    status: os.stat_result
    version: tuple[int, ...]
    size: int
    born: float
    came: float
    tail: bytes = b""
    is_log: bool = False  # It has only grown: as text, or by a little after it had rested.
    is_fresh: bool = True  # It has changed since the last image.
    is_secret: bool = False
    facts: Facts | None = None
    mentions: set[str] | None = None


class TrainerFolder:
    def __init__(self, path: str, walk: Walk, clock: Callable[[], float] = time.monotonic) -> None:
        self.path, self.clock, self.walk = path, clock, walk
        self.entries: dict[str, Entry] = {}
        self.unrest: dict[str, float] = {}  # When each entry last changed or went, other than as a log.
        self.unrest_began = self.due = math.inf
        self.cost = 0.0  # Of a look, in CPU seconds.
        self._looked_at = self._rested_at = -math.inf

    def look(self, most: int = MAX_FILES) -> list[str]:
        """Lists the folder, and returns what has changed or gone, other than logs."""
        started, known = time.thread_time(), self.entries
        listed, now = self.walk.image(self.path, most), self.clock()
        changed = {
            name: at for name, at in listed.items() if name not in known or known[name].version != version_of(at)
        }
        stirred = list(known.keys() - listed.keys())
        self.cost = time.thread_time() - started
        for name in stirred:
            del known[name]
        newest = max((status.st_mtime for status in changed.values()), default=0)
        for name, status in changed.items():
            # An mtime only orders what has changed between two looks.
            entry = known[name] = self._entry(name, status, max(self._looked_at, now - (newest - status.st_mtime)))
            if not entry.is_log:
                stirred.append(name)
            else:  # A young binary file may yet be a checkpoint that is written slowly.
                delay = LONGEST_DELAY if is_text(entry.tail) else min(LONGEST_DELAY, now - entry.born)
                self.due = min(self.due, now + delay)
        self.unrest |= dict.fromkeys(stirred, now)
        self.unrest_began, self._looked_at = min(self.unrest_began, now if stirred else math.inf), now
        return stirred

    def _entry(self, name: str, status: os.stat_result, came: float) -> Entry:
        size, before = status.st_size if stat.S_ISREG(status.st_mode) else 0, self.entries.get(name)
        born = before.born if before else max(self._looked_at, came - size / _SLOWEST_WRITE)
        if before and before.version[:3] == version_of(status)[:3]:  # Most likely, another hard link came or went.
            came = before.came
        entry = Entry(status, version_of(status), size, born, came)
        if self._looked_at > -math.inf:
            entry.tail = self.read(name, max(0, size - _TAIL), min(size, _TAIL))
        if before and before.tail and before.status.st_ino == status.st_ino and before.size < size:
            has_grown = self.read(name, before.size - len(before.tail), len(before.tail)) == before.tail
            is_slow = (before.is_log or before.came <= self._rested_at) and size - before.size < _LARGEST_LOG_ENTRY
            entry.is_log = has_grown and (is_slow or is_text(entry.tail))
        return entry

    def date_back(self, names: Collection[str]) -> None:
        """Notes that only these are as they were at the last image. So they came first, whatever the mtimes say."""
        first_other = min((entry.came for name, entry in self.entries.items() if name not in names), default=math.inf)
        lead = max([0.0, *(self.entries[name].came + 1 - first_other for name in names)])
        for name, entry in self.entries.items():
            entry.is_fresh = name not in names
            if name in names:
                entry.born, entry.came = entry.born - lead, entry.came - lead

    def put_off(self, seconds: float) -> None:
        """Forgets the unrest so far. Unless there is more, the next image is due in so many seconds at the latest."""
        self.due = min(self.due, self.clock() + seconds)
        self.unrest, self.unrest_began, self._rested_at = {}, math.inf, self._looked_at

    def scan(self, names: Collection[str]) -> Scan:
        logs = {name for name in names if self.entries[name].is_log}
        return scan_image(self.path, {name: self.entries[name].status for name in sorted(names)}, logs)

    def drop(self, names: Collection[str]) -> None:
        """Removes entries, unless one has changed since the last look. A folder that has other files stays."""
        paths = {name: os.path.join(self.path, name) for name in sorted(names, reverse=True) if name in self.entries}
        for name, path in paths.items():
            # The ctime is left out: it moves when another hard link to the file goes.
            if os.path.lexists(path) and version_of(os.lstat(path))[:3] != self.entries[name].version[:3]:
                raise ChangedError(f"{path!r} changed after it was stored")
        for name, path in paths.items():
            with suppress(FileNotFoundError):  # The trainer's own rotation may be at work too.
                if not stat.S_ISDIR(self.entries.pop(name).status.st_mode):
                    system.remove_file(path)
                elif not os.listdir(path):
                    os.rmdir(path)

    def read(self, name: str, offset: int, size: int) -> bytes:
        if size:
            with suppress(OSError), open(os.path.join(self.path, name), "rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)
        return b""

    def facts(self, name: str) -> Facts:
        """What a file or folder says of itself. A folder's files may change, so it is asked each time."""
        entry = self.entries[name]
        if not stat.S_ISLNK(entry.status.st_mode) and not (entry.facts and entry.size):
            with suppress(OSError):
                entry.facts = facts_of(os.path.join(self.path, name))
        return entry.facts or Facts()
