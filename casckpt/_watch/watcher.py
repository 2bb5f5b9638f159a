"""Decides, at each look at the folder, whether to store an image of it, and what that holds."""

import enum
import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, DamagedError, UsageError, warn
from casckpt._base.units import format_size
from casckpt._files import naming
from casckpt._files.images import IMAGE_MEMORY, ImageScan
from casckpt._files.links import vouch_for_links
from casckpt._files.scanning import ChangedError
from casckpt._files.trainers import TRAINER_ARGUMENTS
from casckpt._format.contents import File
from casckpt._run.best_metric import MisnamedMetricError
from casckpt._watch import series
from casckpt._watch.folder import LONGEST_DELAY, FolderEntry, TrainerFolder
from casckpt._watch.folder_run import FolderRun, ImageLabel, StoredImage
from casckpt._watch.labels import label_of

SETTLE = 0.5  # Seconds without a change after which an image is taken.
PATIENCE = 2.0  # Seconds after which only large files are waited for.
_SAY_AFTER, _GIVE_UP = 5.0, 60.0  # Seconds after which such a file is named, and left behind.
_WAIT_FOR_TORN = 10.0
_PAUSE_AFTER_ERROR = 30.0
_ATTEMPTS = 3


class TrainerStatus(enum.Enum):
    RUNNING = enum.auto()
    AHEAD = enum.auto()  # It has written later checkpoints than the one that is being stored.
    FAILED = enum.auto()  # It has ended, and may have been cut off.
    FINISHED = enum.auto()


class _ImagePlan(NamedTuple):
    included: set[str]
    held: set[str]  # These stay as they were in the last image, or out of this one.
    faults: dict[str, str]  # Why some are held.
    old: list[series.SeriesMember]
    scan: ImageScan  # Of the included entries that are not in the last image as they are.


class Watcher:
    """Stores images of a folder in a run. With `deletes`, it removes old checkpoints once they are stored."""

    def __init__(self, folder: TrainerFolder, run: FolderRun, say: Callable[[str], None], deletes: bool) -> None:
        self.folder, self.run, self.say, self._deletes = folder, run, say, deletes
        self.latest: StoredImage | None = None
        self.failure: CasckptError | None = None  # Why the store lacks something, as of the last attempt.
        self.torn: dict[str, str] = {}
        self.refused: dict[FolderEntry, str] = {}  # The files of checkpoints that hold a secret, with the reason.
        self.spared: set[str] = set()  # Old members of a series that the trainer wants to keep.
        self._undeletable: set[tuple[str, float]] = set()
        self._lost_races: Counter[str] = Counter()  # How often in a row each file changed while it was read.
        self._amendments = 0  # The images in a row that had no new checkpoint.
        self._stored_at = self._retry_at = -math.inf

    def go_on_from(self, image: StoredImage) -> None:
        """Takes that for the last image, and finds out without reading them which files are still those in it."""
        self.latest = image
        entries, same = self.folder.entries, set[str]()
        if self.run.was_taken_here(image) and (self.run.precision or not image.record.precision):
            same = {path for path, entry in entries.items() if self.run.is_noted(path, entry)}
        # Older checkpoints that were there already have been left out of it on purpose.
        taken = max((entries[path].status.st_ctime_ns for path in same), default=math.inf)
        absent = (path for path in entries.keys() - image.files.keys() if entries[path].status.st_ctime_ns <= taken)
        present = image.files.keys() & entries
        same |= series.outnumbered(absent, (part for path in present for part in naming.numbered(path)))
        self.folder.mark_stored(same)
        # An old member is in an image only if it was spared.
        self.spared = {old.path for old in series.old_members(self.folder, present, ())}

    def take_in(self, trainer: TrainerStatus) -> None:
        """Looks at the folder, and stores what is ready. Once the trainer has ended, that is everything."""
        is_running = trainer is TrainerStatus.RUNNING
        for _ in range(1 if is_running else 2 * _ATTEMPTS):
            try:
                self._look()
                if is_running and not self._is_ready():
                    return
                self._catch_up()
                self._take_image(set(self.folder.entries), set(), trainer)
                self._lost_races.clear()
                if is_running or all(os.path.isdir(self.folder.path_of(path)) for path in self._look()):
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
                    self._retry_at = clock.monotonic() + _PAUSE_AFTER_ERROR
                    self.folder.postpone(_PAUSE_AFTER_ERROR)
                    return warn(str(error))
                self.latest = self.latest._replace(files={})  # So that every file is read again.

    def _look(self) -> list[str]:
        entries, changed = self.folder.entries, self.folder.look()
        # The trainer has removed a later one, so it wants these.
        self.spared |= series.outnumbered(entries, (path for path in changed if path not in entries))
        return changed

    def _is_ready(self) -> bool:
        """Returns whether the folder has changed and come to rest, or has been waited for long enough."""
        folder, now = self.folder, clock.monotonic()
        waited = now - folder.first_change
        busy = [path for path, at in folder.changes.items() if now - at < SETTLE]
        sizes = sorted((folder.entries[path].size, path) for path in busy if path in folder.entries)
        if sum(size for size, _ in sizes) > IMAGE_MEMORY and waited < _GIVE_UP:
            if waited >= _SAY_AFTER:
                warn(f"{naming.blanked(sizes[-1][1])} keeps changing, so nothing new is stored until it rests")
            return False
        if now < self._retry_at:
            return False
        return waited >= PATIENCE if busy else bool(folder.changes) or now >= folder.due

    def _catch_up(self) -> None:
        """Makes a step of each checkpoint that a later one followed before it was stored."""
        for _ in range(_ATTEMPTS):  # A trainer that is faster than this must not keep the whole image from its turn.
            before, present = self.latest, self.folder.entries.keys()
            for number, new in series.missed_saves(self.folder):
                if not self.latest or not 0 <= number < self.latest.record.step:
                    earlier = present & self._last_files
                    self._take_image(earlier | (present & new), earlier - new, TrainerStatus.AHEAD)
            if self.latest is before or not self._look():
                return

    @property
    def _last_files(self) -> dict[str, File]:
        return self.latest.files if self.latest else {}

    def _take_image(self, paths: set[str], held: set[str], trainer: TrainerStatus) -> None:
        """Stores an image of those paths, with the `held` ones as they were in the last image."""
        folder, entries = self.folder, self.folder.entries
        plan = self._plan(paths, held, trainer)
        for path in self.torn:
            entries[path].tail = b""  # So that its rest is not taken for a log's new lines.
        ages = {path: clock.monotonic() - entries[path].ended for path in self.torn if trainer is TrainerStatus.RUNNING}
        if any(age < _WAIT_FOR_TORN and path in self._last_files for path, age in ages.items()):
            return folder.postpone(_WAIT_FOR_TORN)  # It is being overwritten, and others with it may be next.
        self.failure = None
        if trainer is not TrainerStatus.AHEAD:
            for path, reason in plan.faults.items():
                self.failure = CasckptError(f"{path!r} is not stored: {reason}")
                if ages.get(path, _GIVE_UP) >= _GIVE_UP:  # A torn file may still be on its way.
                    warn(str(self.failure))
        deletable = [member for member in plan.old if self._deletes and member.is_a_save and self._is_verified(member)]
        if not self._store_changes(plan, trainer):
            return None
        for path in paths - plan.held:
            entries[path].is_new = False
        if self.latest:
            self.run.note_image(self.latest, entries)
            self._delete(deletable, self.latest)
        if trainer is not TrainerStatus.AHEAD:
            folder.due = math.inf
            folder.postpone(_GIVE_UP if plan.faults else math.inf)

    def _plan(self, paths: set[str], held: set[str], trainer: TrainerStatus) -> _ImagePlan:
        """Reads the new files, and holds back each checkpoint with a file that is torn or cannot be stored."""
        folder, entries, last = self.folder, self.folder.entries, self._last_files
        restless = [path for path in paths if self._lost_races[path] >= _ATTEMPTS and entries[path].size]
        faults = dict.fromkeys(restless, "it has not rested yet; if it never does, --exclude it")
        self.torn = {}
        while True:  # Each fault changes which members are old.
            held = held | series.with_their_saves(folder, faults)
            present = paths - (held - last.keys())
            old = series.old_members(folder, present, self.spared)
            included = {path for path in present.difference(*(m.paths for m in old)) if not entries[path].is_secret}
            scan = folder.scan([path for path in included - held if entries[path].is_new or path not in last])
            self.torn |= series.torn_among(folder, scan, last, is_finished=trainer is TrainerStatus.FINISHED)
            found = self.torn | self._unstorable(scan)
            if found.keys() <= faults.keys():
                return _ImagePlan(included - scan.secrets.keys(), held, faults, old, scan)
            faults |= found

    def _unstorable(self, scan: ImageScan) -> dict[str, str]:
        """Tells of what the scan has left out. Returns the files that the trainer would miss, with the reasons."""
        entries, refused = self.folder.entries, scan.refused_checkpoints()
        self.refused |= {entries[path]: reason for path, reason in refused.items()}
        for path in scan.secrets.keys() - refused.keys():
            entries[path].is_secret = True
            warn(f"{naming.blanked(path)} holds a secret, so it is left out of the store")
        for path in vouch_for_links(scan.files, self.folder.path, self.run.store_folder):
            if os.path.isdir(self.folder.path_of(path)):
                warn(f"{naming.blanked(path)} leads out of the trainer's folder, so only the link is stored")
        return refused | scan.unreadable

    def _store_changes(self, plan: _ImagePlan, trainer: TrainerStatus) -> bool:
        """Stores the planned image if it differs from the last. Returns False if it leaves that for later."""
        latest, last, scanned = self.latest, self._last_files, plan.scan.files
        changed = [file for file in scanned if not (latest and latest.has(file))]
        # The order pairs each new file with the one before it, for deltas.
        files: dict[str, File[Any]] = {file.path: file for file in changed}
        files |= {path: file for path, file in last.items() if path in plan.included and path not in files}
        files |= {file.path: replace(files[file.path], mode=file.mode, mtime=file.mtime) for file in scanned}
        is_same = files.keys() == last.keys() and all(files[f.path] == last[f.path] for f in scanned if f.rest)
        is_interim = trainer is TrainerStatus.AHEAD
        is_owed = not is_interim and latest and latest.record.interim  # The remotes wait for a whole image.
        if not files or (is_same and not changed and not is_owed):
            return True
        label = label_of(self.folder, latest, files, changed)
        if latest and (label.went_back or label.is_lost) and not self.run.was_taken_here(latest):
            raise UsageError(
                f"{self.folder.path!r} is not stored, as the run is already at step {latest.record.step}, from "
                "another folder. To go on from that, use `casckpt run`; for a new training, use another --run"
            )
        if not label.facts and not is_owed and not self._is_worth_storing(label, changed, trainer):
            return False
        self.latest = self.run.store(label, files, plan.scan, latest, is_interim)
        self._amendments = 0 if label.facts else self._amendments + 1
        self._stored_at = clock.monotonic()
        record = self.latest.record
        sizes = f"{format_size(record.plain_size)} plain, {format_size(record.added_size)} added"
        self.say(f"Saved {', '.join(list(label.facts)[-3:]) or 'the folder'} as step {label.step}: {sizes}.")
        return True

    def _is_worth_storing(self, label: ImageLabel, changed: list[File[Any]], trainer: TrainerStatus) -> bool:
        """Decides on an image with no new checkpoint. Each in a row waits longer, and one with none at all longest."""
        if trainer is not TrainerStatus.RUNNING:
            return trainer is TrainerStatus.FINISHED or (trainer is TrainerStatus.FAILED and not label.is_lost)
        now = clock.monotonic()
        wait = self._stored_at + min(LONGEST_DELAY, 4 ** min(self._amendments, 9) / 8) - now
        entries = (self.folder.entries[file.path] for file in changed if file.rest)
        is_rewritten = any(entry.ended - entry.began > SETTLE and not entry.is_log for entry in entries)
        if label.is_lost or not (self.latest or is_rewritten):
            wait = LONGEST_DELAY
        elif wait <= 0 or any(file.spans for file in changed):
            return True
        self.folder.postpone(wait)
        return now >= self.folder.due

    def _is_verified(self, member: series.SeriesMember) -> bool:
        """Returns whether an old checkpoint is in a step, byte for byte. Ask before a save rotates that step out."""
        if not self.latest or (member.path, member.ended) in self._undeletable:
            return False
        is_alike = naming.series_of(member.path).pattern == naming.series_of(self.latest.checkpoint).pattern
        with suppress(CasckptError):
            if is_alike or any(map(naming.may_hold_tensors, member.paths)):
                scan, entries = self.folder.scan(member.paths), self.folder.entries
                is_readable = not scan.unreadable and all(path.endswith(TRAINER_ARGUMENTS) for path in scan.secrets)
                number = naming.number_of_save(member.path)
                for image in [self.latest] if member.path in self.latest.files else self.run.local_images(number):
                    # A rounded copy cannot be compared. Then it has to be the very file that was stored.
                    same = {p for p in member.paths if image.record.precision and self.run.is_noted(p, entries[p])}
                    if is_readable and all(file.path in same or image.has(file) for file in scan.files):
                        image.read_back(member.paths)
                        return True
        self._undeletable.add((member.path, member.ended))
        return False

    def _delete(self, verified: list[series.SeriesMember], latest: StoredImage) -> None:
        """Deletes old checkpoints from the folder, once their successors have been read back from the store."""
        try:
            latest.read_back({path for member in verified for later in member.successors for path in later.paths})
            for member in verified:
                self.folder.remove(member.paths)
                self.say(f"Deleted {self.folder.path_of(member.path)}.")
        except (CasckptError, OSError) as error:
            warn(f"originals are kept for now: {error}")
