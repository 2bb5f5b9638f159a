"""Decides, at each look at the folder, whether to store an image of it."""

import enum
import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError, UsageError, warn
from casckpt._base.units import format_size
from casckpt._files import Scan, naming
from casckpt._files.links import vouch_for_links
from casckpt._files.scanning import IMAGE_MEMORY, ChangedError
from casckpt._files.trainers import TRAINER_ARGUMENTS
from casckpt._format.contents import File
from casckpt._run.best_metric import MisnamedMetricError
from casckpt._watch import series
from casckpt._watch.folder import LONGEST_DELAY, TrainerFolder
from casckpt._watch.folder_run import FolderRun, Label, Stored
from casckpt._watch.labels import label_of

SETTLE, PATIENCE = 0.5, 2.0  # Seconds of rest to wait for; and after which only large files are waited for.
_SAY_AFTER, _WAIT_FOR_TORN, _RETRY, _GIVE_UP = 5.0, 10.0, 30.0, 60.0
_ATTEMPTS = 3
Trainer = enum.Enum("Trainer", ["RUNNING", "FAILED", "FINISHED"])


class Watcher:
    def __init__(self, folder: TrainerFolder, run: FolderRun, say: Callable[[str], None], deletes: bool) -> None:
        self.folder, self.run, self.say, self._deletes = folder, run, say, deletes
        self.latest: Stored | None = None
        self.failure: CasckptError | None = None  # Why the store lacks something, as of the last attempt.
        self.torn: dict[str, str] = {}
        self.spared: set[str] = set()
        self._undeletable: set[tuple[str, float]] = set()
        self._lost_races: Counter[str] = Counter()
        self._amendments, self._stored_at, self._retry_at = 0, -math.inf, -math.inf

    def go_on_from(self, stored: Stored) -> None:
        """Takes the step for the last image, and finds out without reading them which files are still those in it."""
        self.latest, entries = stored, self.folder.entries
        is_own = self.run.was_taken_here(stored) and (self.run.precision or not stored.record.precision)
        same = {path for path, entry in entries.items() if is_own and self.run.is_noted(path, entry)}
        taken = max((entries[path].status.st_ctime_ns for path in same), default=math.inf)
        unknown = (path for path in entries.keys() - stored.files.keys() if entries[path].status.st_ctime_ns <= taken)
        same |= series.outnumbered(unknown, (part for p in stored.files if p in entries for part in naming.numbered(p)))
        self.folder.date_back(same)
        # An old member is in an image only if it was spared.
        self.spared = {old.path for old in series.old_members(self.folder, stored.files.keys() & entries, ())}

    def take_in(self, trainer: Trainer) -> None:
        """Looks, and stores what is ready. Once the trainer has ended, that is everything."""
        for _ in range(1 if trainer is Trainer.RUNNING else 2 * _ATTEMPTS):
            try:
                self._look()
                if trainer is Trainer.RUNNING and not self._is_ready():
                    return
                self._catch_up()
                self._take(set(self.folder.entries), set(), trainer)
                self._lost_races.clear()
                if trainer is Trainer.RUNNING or not any(not os.path.isdir(self._path(p)) for p in self._look()):
                    return
                self.failure = CasckptError(f"{self.folder.path!r} keeps changing, so its last state is not stored")
            except ChangedError as error:
                self.failure = error
                self._lost_races.update(self._look())
            except MisnamedMetricError:
                raise
            except CasckptError as error:
                self.failure = error
                if not isinstance(error, DamagedError) or not self.latest or not self.latest.files:
                    self._retry_at = self.folder.clock() + _RETRY
                    self.folder.put_off(_RETRY)
                    return warn(str(error))
                self.latest = self.latest._replace(files={})  # So that every file is read again.

    def _path(self, name: str) -> str:
        return os.path.join(self.folder.path, name)

    def _look(self) -> list[str]:
        entries, stirred = self.folder.entries, self.folder.look()
        # The trainer has removed a later one, so it wants these.
        self.spared |= series.outnumbered(entries, (path for path in stirred if path not in entries))
        return stirred

    def _is_ready(self) -> bool:
        folder, now = self.folder, self.folder.clock()
        busy, waited = [path for path, at in folder.unrest.items() if now - at < SETTLE], now - folder.unrest_began
        sizes = sorted((folder.entries[path].size, path) for path in busy if path in folder.entries)
        if sum(size for size, _ in sizes) > IMAGE_MEMORY and waited < _GIVE_UP:
            if waited >= _SAY_AFTER:
                warn(f"{naming.blanked(sizes[-1][1])} keeps changing, so nothing new is stored until it rests")
            return False
        return now >= self._retry_at and (waited >= PATIENCE if busy else bool(folder.unrest) or now >= folder.due)

    def _catch_up(self) -> None:
        """Makes a step of each checkpoint that a later one followed before it was stored."""
        for _ in range(_ATTEMPTS):  # A trainer that is faster than this must not keep the whole image from its turn.
            before, present = self.latest, self.folder.entries.keys()
            for number, new in series.missed_saves(self.folder):
                if not self.latest or not 0 <= number < self.latest.record.step:
                    earlier = present & (self.latest.files if self.latest else ())
                    self._take(earlier | (present & new), earlier - new, None)
            if self.latest is before or not self._look():
                return

    def _take(self, paths: set[str], held: set[str], trainer: Trainer | None) -> None:
        """Stores an image of those paths, with the `held` ones as they were. Without `trainer` it is catching up."""
        folder, entries, image = self.folder, self.folder.entries, self.latest.files if self.latest else {}
        restless = [path for path in paths if self._lost_races[path] >= _ATTEMPTS and entries[path].size]
        self.torn, faults = {}, dict.fromkeys(restless, "it has not rested yet; if it never does, --exclude it")
        while True:  # Each fault changes which members are old.
            held = held | series.with_their_saves(folder, faults)
            old = series.old_members(folder, present := paths - (held - image.keys()), self.spared)
            kept = {path for path in present.difference(*(m.paths for m in old)) if not entries[path].is_secret}
            scan = folder.scan([path for path in kept - held if entries[path].is_fresh or path not in image])
            self.torn |= series.torn_among(folder, scan, image, is_finished=trainer is Trainer.FINISHED)
            if not (found := self.torn | self._missed(scan)).keys() - faults.keys():
                break
            faults |= found
        for path in self.torn:
            entries[path].tail = b""  # So that its rest is not taken for a log's new lines.
        ages = {path: folder.clock() - entries[path].came for path in self.torn if trainer is Trainer.RUNNING}
        if any(age < _WAIT_FOR_TORN and path in image for path, age in ages.items()):
            return folder.put_off(_WAIT_FOR_TORN)  # It is being overwritten, and others with it may be next.
        self.failure = None
        for path, reason in faults.items() if trainer else ():
            self.failure = CasckptError(f"{path!r} is not stored: {reason}")
            if ages.get(path, _GIVE_UP) >= _GIVE_UP:
                warn(str(self.failure))
        doomed = [member for member in old if self._deletes and member.is_a_save and self._is_verified(member)]
        kept -= scan.secrets.keys()
        changed = [file for file in scan.files if not (self.latest and self.latest.has(file))]
        # The order pairs each new file with its forerunner, for deltas.
        files: dict[str, File[Any]] = {file.path: file for file in changed}
        files |= {path: file for path, file in image.items() if path in kept and path not in files}
        files |= {file.path: replace(files[file.path], mode=file.mode, mtime=file.mtime) for file in scan.files}
        is_same = files.keys() == image.keys() and all(files[f.path] == image[f.path] for f in scan.files if f.rest)
        is_owed = trainer and self.latest and self.latest.record.interim  # The remotes wait for a whole image.
        if files and (changed or not is_same or is_owed):
            label = label_of(folder, self.latest, files, changed)
            if self.latest and (label.went_back or label.is_lost) and not self.run.was_taken_here(self.latest):
                raise UsageError(
                    f"{folder.path!r} is not stored, as the run is already at step {self.latest.record.step}, from "
                    "another folder. To go on from that, use `casckpt run`; for a new training, use another --run"
                )
            if not label.facts and not is_owed and not self._is_worth_storing(label, changed, trainer):
                return None
            self._store(label, files, scan, interim=not trainer)
        for path in paths - held:
            entries[path].is_fresh = False
        if self.latest:
            self.run.note_image(self.latest, entries)
            self._delete(doomed, self.latest)
        if trainer:
            folder.due = math.inf
            folder.put_off(_GIVE_UP if faults else math.inf)

    def _missed(self, scan: Scan) -> dict[str, str]:
        """Tells of what is left out. Returns the files that the trainer would miss, whose forerunners have to stay."""
        weights = (path for path in scan.secrets if naming.may_hold_tensors(path) or scan.folder.parse(path).spans)
        missed = {path: scan.secrets[path] for path in weights if TRAINER_ARGUMENTS not in path}
        for path in scan.secrets.keys() - missed.keys():
            self.folder.entries[path].is_secret = True
            warn(f"{naming.blanked(path)} holds a secret, so it is left out of the store")
        for path in vouch_for_links(scan.files, self.folder.path, self.run.place):
            if os.path.isdir(self._path(path)):
                warn(f"{naming.blanked(path)} leads out of the trainer's folder, so only the link is stored")
        return missed | scan.unreadable

    def _is_worth_storing(self, label: Label, changed: list[File[Any]], trainer: Trainer | None) -> bool:
        """For an image with no new checkpoint. Each in a row waits longer, and one that has none at all longest."""
        if trainer is not Trainer.RUNNING:
            return trainer is Trainer.FINISHED or (trainer is Trainer.FAILED and not label.is_lost)
        now, entries = self.folder.clock(), [self.folder.entries[file.path] for file in changed if file.rest]
        wait = self._stored_at + min(LONGEST_DELAY, 4 ** min(self._amendments, 9) / 8) - now
        if label.is_lost or not (self.latest or any(e.came - e.born > SETTLE and not e.is_log for e in entries)):
            wait = LONGEST_DELAY
        elif wait <= 0 or any(file.spans for file in changed):
            return True
        self.folder.put_off(wait)
        return now >= self.folder.due

    def _store(self, label: Label, files: dict[str, File[Any]], scan: Scan, *, interim: bool) -> None:
        self.latest = stored = self.run.store(label, files, scan, self.latest, interim)
        self._amendments, self._stored_at = 0 if label.facts else self._amendments + 1, self.folder.clock()
        sizes = f"{format_size(stored.record.plain_size)} plain, {format_size(stored.record.added_size)} added"
        self.say(f"Saved {', '.join(list(label.facts)[-3:]) or 'the folder'} as step {label.step}: {sizes}.")

    def _is_verified(self, member: series.Member) -> bool:
        """Whether an old checkpoint is in a step, byte for byte. Ask before the next save rotates that step out."""
        if not (latest := self.latest) or (member.path, member.came) in self._undeletable:
            return False
        is_alike = naming.split(member.path)[0] == naming.split(latest.checkpoint)[0]
        with suppress(CasckptError):
            if is_alike or any(map(naming.may_hold_tensors, member.paths)):
                scan, entries = self.folder.scan(member.paths), self.folder.entries
                number = naming.number_of_save(member.path)
                for step in [latest] if member.path in latest.files else self.run.local(number):
                    # A rounded copy cannot be compared. Then it has to be the very file that was stored.
                    same = {p for p in member.paths if step.record.precision and self.run.is_noted(p, entries[p])}
                    has_all = all(file.path in same or step.has(file) for file in scan.files) and not scan.unreadable
                    if has_all and all(path.endswith(TRAINER_ARGUMENTS) for path in scan.secrets):
                        step.read_back(member.paths)
                        return True
        self._undeletable.add((member.path, member.came))
        return False

    def _delete(self, verified: list[series.Member], latest: Stored) -> None:
        try:
            latest.read_back({path for member in verified for later in member.successors for path in later.paths})
            for member in verified:
                self.folder.drop(member.paths)
                self.say(f"Deleted {self._path(member.path)}.")
        except (CasckptError, OSError) as error:
            warn(f"originals are kept for now: {error}")
