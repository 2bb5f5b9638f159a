"""The checkpoints in a trainer's folder, as they are at one look.

A **numbered** entry, such as `checkpoint-500`, belongs to one step. A **loose** one, such as `last.pt` or a pointer
file, is overwritten as training goes on, and is stored with every step.
"""

import os
import re
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from casckpt._base.errors import CasckptError
from casckpt._base.tokens import holds_token
from casckpt._files import Scan, naming
from casckpt._files.credentials import holds_credentials
from casckpt._files.trainers import TRAINER_ARGUMENTS, Facts, facts_of
from casckpt._files.walk import Walk, reading

Version = tuple[int, ...]

_TEMPORARY = re.compile(r"(?i)^[._]|(^|[-_.])(te?mp|partial|incomplete|unfinished)([-_.0-9]|$)")
_POINTERS = re.compile(r"latest|last_checkpoint|checkpoint|latest_checkpointed_iteration\.txt|.*\.index\.json")
_STATE_AS_BIN = re.compile(r"model|optim|sched|ckpt|checkpoint")
_CHECKPOINT_FOLDER = re.compile(r"(?i)checkpoint|ckpt|step|iter|epoch|^[0-9]+$")


def version_of(status: os.stat_result) -> Version:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def holds_state(path: str) -> bool:
    """By its name. Data sets are often `.bin` or `.npy` files too."""
    name = path.rpartition("/")[2]
    return naming.may_hold_tensors(name) and (not name.endswith((".bin", ".npy")) or bool(_STATE_AS_BIN.search(name)))


def is_numbered(name: str) -> bool:
    return naming.number_in(name) is not None and not naming.is_companion(name)


def _is_wanted(item: os.DirEntry[str]) -> bool:
    if _TEMPORARY.search(item.name):
        return False
    if not item.is_dir():
        return item.is_file() and bool(
            holds_state(item.name) or naming.is_companion(item.name) or _POINTERS.fullmatch(item.name)
        )
    if is_numbered(item.name) and _CHECKPOINT_FOLDER.search(item.name):
        return True
    # A folder of numbered checkpoints is not one itself.
    inside = [name for name in os.listdir(item.path) if holds_state(name)]
    return bool(inside) and all(naming.step_in(name) is None for name in inside)


class Entry:
    """One file or folder, for as long as nothing in it changes."""

    def __init__(self, folder: str, name: str, skip: Sequence[str]) -> None:
        self.name, self.path, self._skip = name, os.path.join(folder, name), skip
        self.is_numbered = is_numbered(name)
        self.is_stored = False
        """The store has all that is in it, or once had."""
        self.is_verified = False
        """It was also read back from there."""
        self.was_compared = False
        self._seen = time.monotonic()
        self._refusal: str | None = None
        walk = Walk((), skip)
        try:
            walk.add(name, self.path)
        except CasckptError as error:
            self._refusal = str(error)
        statuses = {path: status for path, (_, status) in walk.entries.items() if stat.S_ISREG(status.st_mode)}
        self.files = {path: version_of(status) for path, status in statuses.items()}
        self.times = {path: status.st_mtime for path, status in statuses.items()}
        self.modified = max(self.times.values(), default=0.0)

    def is_same(self, other: "Entry") -> bool:
        return (self.files, self._refusal) == (other.files, other._refusal)

    @property
    def is_checkpoint(self) -> bool:
        """Not a mere pointer, config or tokenizer."""
        return self.is_numbered or any(map(holds_state, self.files))

    @property
    def quiet(self) -> float:
        """For how many seconds it has been seen like this."""
        return time.monotonic() - self._seen

    @property
    def age(self) -> float:
        """The same, with what the file system says of the time before."""
        return max(self.quiet, time.time() - self.modified)

    @cached_property
    def facts(self) -> Facts:
        with suppress(OSError):
            return facts_of(self.path)
        return Facts(naming.number_in(self.name))

    @property
    def step(self) -> int:
        """Of a numbered entry."""
        return self.facts.step or 0

    @cached_property
    def secret_files(self) -> list[str]:
        """Those that are left out: credentials, and Trainer's arguments with a token, which resuming does not need."""
        found = []
        for name in self.files:
            path = Path(self.path, name.partition("/")[2])
            with suppress(OSError):
                if holds_credentials(str(path)) or (path.name == TRAINER_ARGUMENTS and holds_token(path.read_bytes())):
                    found.append(name)
        return found

    @cached_property
    def scanned(self) -> Scan | CasckptError:
        """Or why it cannot be stored."""
        try:
            return CasckptError(self._refusal) if self._refusal else scan_entries([self])
        except CasckptError as error:
            return error.with_traceback(None)

    def forget_scan(self) -> None:
        """It takes memory, and an error may pass."""
        vars(self).pop("scanned", None)


def scan_entries(entries: Sequence[Entry]) -> Scan:
    """Raises unless they are still as they were seen."""
    walk = Walk([path for entry in entries for path in entry.secret_files], entries[0]._skip)
    for entry in entries:
        walk.add(entry.name, entry.path)
    seen = {path: at for entry in entries for path, at in entry.files.items() if path not in entry.secret_files}
    if seen != {path: version_of(now) for path, (_, now) in walk.entries.items() if stat.S_ISREG(now.st_mode)}:
        raise CasckptError(f"{entries[0].path!r} changed while it was being read")
    scanned = Scan(walk)
    scanned.refuse_secrets()
    return scanned


def look(folder: str, known: Iterable[Entry], skip: Sequence[str]) -> list[Entry]:
    """By name. An entry that has not changed is the same object as before. `skip` has the stores' folders."""
    earlier, found = {entry.name: entry for entry in known}, []
    if not os.path.exists(folder):
        return []
    with reading(folder), os.scandir(folder) as listing:
        items = sorted(listing, key=lambda item: item.name)
    for item in items:
        with suppress(OSError):  # The trainer has just removed it, or it is not ours to read.
            if os.path.realpath(item.path) not in map(os.path.realpath, skip) and _is_wanted(item):
                entry, before = Entry(folder, item.name, skip), earlier.get(item.name)
                found.append(before if before and before.is_same(entry) else entry)
    return found


def by_step(entries: Iterable[Entry]) -> dict[int, list[Entry]]:
    """The numbered ones, lowest step first."""
    groups: dict[int, list[Entry]] = {}
    for entry in sorted((entry for entry in entries if entry.is_numbered), key=lambda entry: entry.step):
        groups.setdefault(entry.step, []).append(entry)
    return groups
