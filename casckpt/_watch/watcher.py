"""Decides, at each look at the folder, what to store next."""

import enum
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from casckpt._base.errors import CasckptError, NotFoundError, UsageError, warn
from casckpt._base.units import format_size
from casckpt._store.history.resolver import TRAINERS_BEST
from casckpt._watch.entries import Entry, by_step, holds_state, is_numbered, look, scan_entries
from casckpt._watch.folder_run import FolderRun
from casckpt._watch.stored_step import Stored
from casckpt._watch.wholeness import Shape, State, Verdict, fault_of, judge

SETTLE = 0.5
"""Seconds for which a checkpoint must be seen unchanged, whatever else is known of it."""
PATIENCE = {State.WHOLE: 0.0, State.UNSURE: 10.0, State.SHORT: 60.0, State.TORN: 60.0, State.REFUSED: 0.0}
"""The age at which one in that state is stored, or given up."""
_RETRY = 30.0
_MOST_LOST_RACES = 3
_STEPS_TO_CONVINCE = 3


class Trainer(enum.Enum):
    RUNNING = enum.auto()
    FAILED = enum.auto()
    """It has ended, perhaps in the middle of a checkpoint."""
    FINISHED = enum.auto()


def no_checkpoint_in(folder: str) -> NotFoundError:
    return NotFoundError(
        f"nothing was stored, as {folder!r} has nothing that looks like a finished checkpoint; name the folder that "
        "the trainer's checkpoints lie in directly, or store one of any name with `casckpt save`"
    )


class Watcher:
    def __init__(self, folder: str, run: FolderRun, say: Callable[[str], None], best: str | None) -> None:
        self.folder, self.run, self.say = folder, run, say
        self.entries: list[Entry] = []
        self.latest: Stored | None = None
        self.failure: CasckptError | None = None
        """Why the newest checkpoint is not stored, as of the last look."""
        self.is_waiting = False
        """Whether a few more seconds may be all that it lacks."""
        self.after_each_step: Callable[[], None] = lambda: None
        self._awaited_metric = best
        self._lost_races = 0
        self._refused: dict[Entry, str] = {}
        self._suspect_steps: set[int] = set()
        self._shapes: dict[bool, Shape] = {}
        """Of the last numbered checkpoint, and of the last loose one."""
        self._trainer = Trainer.RUNNING
        self._said: set[str] = set()
        self._failed_at, self._error = -_RETRY, CasckptError("")

    def look(self) -> None:
        self.entries = look(self.folder, self.entries, self.run.folders)

    def shortfall(self) -> CasckptError | None:
        """Why the store lacks what it should have by the end, if it does."""
        if self.failure:
            return self.failure
        for entry, reason in self._refused.items():
            if entry in self.entries and not entry.is_stored:
                return CasckptError(f"{entry.path!r} is not stored: {reason}")
        if not self.latest:
            return no_checkpoint_in(self.folder)
        return None

    def go_on_from(self, stored: Stored) -> None:
        self.latest = stored
        # A trainer that keeps dying at one point must not lower the standard. One that now writes less has to.
        self._suspect_steps = self._suspect_steps | {stored.record.step} if stored.record.incomplete else set()
        standard = self.run.newest_whole() if 0 < len(self._suspect_steps) < _STEPS_TO_CONVINCE else stored
        files = standard.files if standard else []
        for numbered in (True, False):
            shape = Shape.of(file for file in files if is_numbered(file.path.partition("/")[0]) == numbered)
            self._shapes |= {numbered: shape} if shape.names else {}

    @property
    def loose(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.is_numbered]

    def is_new(self, entry: Entry) -> bool:
        """Whether it has anything that the latest step lacks."""
        if self.latest and not entry.is_stored and not entry.was_compared:
            with suppress(CasckptError):  # It has changed again, and the next look will see that.
                entry.is_stored, entry.was_compared = self.latest.has(entry), True
        return not entry.is_stored

    def is_stale(self, entry: Entry) -> bool:
        """Whether the latest step has a later version of this loose entry, as when another machine went on."""
        if not self.latest or not self.latest.files_of(entry.name):
            return False
        record, step = self.latest.record, entry.facts.step
        if step is not None and step != record.step and not self._numbered_files():
            return step < record.step
        return entry.modified < record.time and (step is None or step <= record.step)

    def _is_recent(self, entry: Entry) -> bool:
        return not self.latest or entry.modified >= self.latest.record.time

    def judge(self, entries: Sequence[Entry]) -> Verdict:
        numbered = entries[0].is_numbered
        verdict = judge(entries, self._shapes.get(numbered))
        if verdict.state is State.WHOLE and not numbered and self.latest:
            # A checkpoint of several files that is overwritten in place has old and new ones for a while.
            times = [at for entry in entries for path, at in entry.times.items() if holds_state(path)]
            is_mixed = min(times) < self.latest.record.time < max(times)
            if is_mixed and not any(entry.facts.is_self_contained for entry in entries):
                return Verdict(State.UNSURE, "only some of its files were rewritten")
        return verdict

    def take_in(self, trainer: Trainer) -> None:
        """Looks, and stores what is ready, oldest first."""
        self._trainer, self.failure, self.is_waiting = trainer, None, False
        try:
            self.look()
        except CasckptError as error:
            return self._fail(error, at_once=True)
        groups = by_step(self.entries)
        for step, group in groups.items():
            self._take_numbered(step, group, is_newest=step == max(groups))
        self._take_loose(groups)

    def _take_numbered(self, step: int, group: list[Entry], is_newest: bool) -> None:
        if all(entry.is_stored for entry in group) or not self._has_settled(group):
            return
        if self.latest and step < self.latest.record.step:
            return self._pass_over(step, group)
        if not any(list(map(self.is_new, group))) or not (verdict := self._ready(group, is_newest)):
            return
        # Once steps have loose entries, each needs them, since any may be the one that a restart gets.
        loose = self._ready_loose() if is_newest or False in self._shapes else []
        if loose is not None:
            self._store(step, group + loose, verdict)

    def _take_loose(self, groups: dict[int, list[Entry]]) -> None:
        latest = self.latest.record.step if self.latest else None
        # While a numbered checkpoint is on its way, they wait to go with that.
        is_held = any(not e.is_stored for step, group in groups.items() for e in group if step >= (latest or 0))
        if (is_held and self.is_waiting) or all(entry.is_stored for entry in self.loose):
            return
        loose = self._ready_loose() or []
        changed = [
            entry for entry in loose if self.is_new(entry) and (self._is_recent(entry) or not self.is_stale(entry))
        ]
        checkpoints = [entry for entry in changed if entry.is_checkpoint]
        # A pointer that names a checkpoint which is not stored must not be stored either.
        if not checkpoints and (not changed or latest is None or is_held):
            return
        step = max((entry.facts.step for entry in checkpoints if entry.facts.step is not None), default=None)
        if latest is None or (step is not None and step > latest):
            return self._store(1 if step is None else step, loose, Verdict(State.WHOLE))
        held, group = self._numbered_files(), groups.get(latest, [])
        if step is not None and step < latest and not held:
            return self._pass_over(step, checkpoints)
        # Saving a step again replaces it, which is right only if nothing that it holds is lost.
        is_kept = held <= {path for entry in group if entry.is_stored for path in entry.files}
        if is_kept and (held or step is not None or not checkpoints):
            is_short = self._suspect_steps and (held or not checkpoints)
            verdict = Verdict(State.SHORT, "it was so before") if is_short else Verdict(State.WHOLE)
            self._store(latest, [entry for entry in group if entry.is_stored] + loose, verdict)
        elif checkpoints:
            self._store(latest + 1, loose, Verdict(State.WHOLE))

    def _numbered_files(self) -> set[str]:
        files = self.latest.files if self.latest else []
        return {file.path for file in files if file.rest and is_numbered(file.path.partition("/")[0])}

    def _has_settled(self, entries: Sequence[Entry]) -> bool:
        if self._trainer is Trainer.RUNNING and any(entry.quiet < SETTLE for entry in entries):
            self.is_waiting = True
            return False
        return True

    def _ready(self, entries: list[Entry], is_newest: bool) -> Verdict | None:
        """Its verdict, if it is to be stored now."""
        state, reason = verdict = self.judge(entries)
        # Once the trainer has moved on or finished, waiting would show nothing more.
        is_over = not is_newest or self._trainer is Trainer.FINISHED
        is_due = is_over or min(entry.age for entry in entries) >= PATIENCE[state]
        if is_due and state not in (State.TORN, State.REFUSED):
            return verdict
        self.is_waiting |= state is State.UNSURE
        if not is_newest:
            if state is State.REFUSED:
                self._refused[entries[0]] = reason
            self._warn_once(f"{entries[0].path!r} is not stored: {reason}")
        else:
            self._fail(CasckptError(f"{entries[0].path!r} is not stored: {reason}"), at_once=is_due)
        return None

    def _ready_loose(self) -> list[Entry] | None:
        """None while they have to be waited for. One that stays torn must not hold up the others for good."""
        if not self._has_settled(self.loose):
            return None
        usable = []
        for entry in self.loose:
            if entry.is_stored or not (fault := fault_of(entry)):
                usable.append(entry)
                continue
            is_given_up = entry.age >= PATIENCE[fault.state]
            self._fail(CasckptError(f"{entry.path!r} is not stored: {fault.reason}"), at_once=is_given_up)
            if not is_given_up:
                return None
        checkpoints = [entry for entry in usable if entry.is_checkpoint]
        if any(list(map(self.is_new, checkpoints))) and not self._ready(checkpoints, is_newest=True):
            return None
        return usable

    def _pass_over(self, step: int, entries: list[Entry]) -> None:
        """Stored now, it would become the latest step, and rotation would trade later ones for it."""
        assert self.latest
        record, path = self.latest.record, entries[0].path
        is_recent = any(map(self._is_recent, entries))
        if not all(entry.was_compared for entry in entries):
            stored = self.run.local(step)
            for entry in entries:
                with suppress(CasckptError):
                    entry.is_stored = bool(stored and is_recent and stored.has(entry))
                entry.was_compared = True
                entry.forget_scan()
            if not stored and not is_recent:
                self.say(f"Passed over {path}, which is older than step {record.step}.")
        if is_recent and not all(entry.is_stored for entry in entries):
            error = UsageError(
                f"{path!r} is not stored, as run {record.run!r} is already at step {record.step}. If the trainer went "
                "back on purpose, `casckpt rewind` the run and start again; for a new training, use another --run"
            )
            self._fail(error, at_once=True)

    def _store(self, step: int, entries: list[Entry], verdict: Verdict) -> None:
        if self._trainer is Trainer.RUNNING and time.monotonic() < self._failed_at + _RETRY:
            self.failure = self._error
            return
        loose = [entry for entry in entries if not entry.is_numbered and entry.is_checkpoint]
        if verdict.state is not State.SHORT and not all(entry.is_stored for entry in loose):
            verdict = self.judge(loose)
        suspect = f"{entries[0].name!r} may be incomplete: {verdict.reason}" if verdict.state is State.SHORT else None
        told = [e.facts for e in entries if e.facts.step == step or (e.facts.step is None and not e.is_stored)]
        metrics = {name: value for facts in told for name, value in facts.metrics.items()}
        tags = [TRAINERS_BEST] if not suspect and any(e.is_numbered and e.facts.best == e.name for e in entries) else []
        try:
            stored = self.run.store(step, scan_entries(entries), metrics, tags, suspect)
        except CasckptError as error:
            # If the trainer got in between, the next look finds what it has made of them.
            now = look(self.folder, entries, self.run.folders)
            if all(entry in now for entry in entries):
                self._failed_at, self._error = time.monotonic(), error
                return self._fail(error, at_once=True)
            self.is_waiting, self._lost_races = True, self._lost_races + 1
            if self._lost_races == _MOST_LOST_RACES:
                self._warn_once("the trainer replaces its checkpoints faster than they can be stored; save less often")
            return self._fail(error, at_once=False)
        self._lost_races = 0
        self.go_on_from(stored)
        for entry in entries:
            # A loose entry from a later step still has to be stored under its own number.
            is_ahead = not entry.is_numbered and (entry.facts.step or 0) > step
            entry.is_stored, entry.was_compared = not is_ahead, True
            entry.forget_scan()
        self._report(stored, entries)
        self.run.check_best_metric()
        self.after_each_step()

    def _report(self, stored: Stored, entries: list[Entry]) -> None:
        record, names = stored.record, ", ".join(entry.name for entry in entries if entry.is_checkpoint)
        sizes = f"{format_size(record.plain_size)} plain, {format_size(record.added_size)} added"
        self.say(f"Saved {names} as step {record.step}: {sizes}.")
        if record.incomplete:
            warn(f"{record.suspect}. It is saved as it is, but takes the place of no whole step")
        for name in (name for entry in entries for name in entry.secret_files):
            self._warn_once(f"{name.partition('/')[2] or name} holds a secret, so it is left out of the store")
        if self._awaited_metric in record.metrics:
            self._awaited_metric = None
        elif self._awaited_metric:
            known = ", ".join(map(repr, sorted(record.metrics))) or "none"
            self._warn_once(f"no checkpoint so far has the metric {self._awaited_metric!r}; this one has {known}")

    def _fail(self, error: CasckptError, at_once: bool) -> None:
        self.failure = error
        if at_once:
            self._warn_once(str(error))

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
