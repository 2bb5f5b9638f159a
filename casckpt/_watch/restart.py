"""Makes a trainer's folder ready to resume from, whatever is left in it."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterable
from functools import partial

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError, warn
from casckpt._files import restore
from casckpt._files.naming import is_companion
from casckpt._files.output import remove_leftovers, writing
from casckpt._store.history.health import ways_out
from casckpt._store.history.resolver import TRAINERS_BEST
from casckpt._watch.entries import Entry, by_step, is_numbered
from casckpt._watch.stored_step import Stored
from casckpt._watch.watcher import Trainer, Watcher
from casckpt._watch.wholeness import State, fault_of


def prepare_folder(watcher: Watcher) -> None:
    """Raises unless every remote has answered, since the command would start afresh without its checkpoint."""
    remove_leftovers(watcher.folder)
    watcher.run.begin(watcher.folder, partial(_put_back_latest, watcher), only_watches=False)
    if latest := watcher.latest:
        _undo_rewound(watcher, latest)
        _require_best(watcher, latest)
    else:
        _clear_the_way(watcher)
    # The trainer may have written one more after its watcher died, and would resume from that.
    watcher.take_in(Trainer.FAILED)
    if watcher.latest:
        _refuse_suspect(watcher.latest)


def _require_best(watcher: Watcher, latest: Stored) -> None:
    try:
        _put_back_best(watcher, latest, watcher.run.pull(TRAINERS_BEST))
    except NotFoundError:
        pass
    except DamagedError as error:
        raise DamagedError(
            f"the trainer's best checkpoint cannot be restored, so it would end with a worse one: {error}. Repair it "
            f"with `casckpt verify --repair-from`, or give it up with `casckpt rm` and the ref {TRAINERS_BEST}"
        ) from error


def _refuse_suspect(stored: Stored) -> None:
    record = stored.record
    if record.suspect and not record.incomplete:
        raise CasckptError(
            f"the command was not started, as step {record.step}, the latest, is suspect: {record.suspect}. "
            f"{ways_out(stored.url, record.run)}"
        )


def _undo_rewound(watcher: Watcher, latest: Stored) -> None:
    """Takes out of the folder what a rewind has given up, or the trainer would resume from that all the same."""
    watcher.look()
    later = [e for e in watcher.entries if e.is_numbered and e.step > latest.record.step and watcher.is_new(e)]
    loose = [entry for entry in watcher.loose if watcher.is_new(entry)]
    given_up: set[Entry] = set()
    for stored in watcher.run.abandoned_by(latest.record) if later or loose else ():
        given_up.update(filter(stored.has, loose))
        # The others may have been rotated out of the store before the rewind.
        if any(map(stored.has, later)):
            given_up.update(later)
    if given_up:
        _set_aside(watcher, given_up, f"the run was rewound to step {latest.record.step}")
        _put_back_latest(watcher, watcher.run.local(latest.record.step) or latest)


def _put_back_latest(watcher: Watcher, stored: Stored) -> None:
    step = stored.record.step
    watcher.entries = []  # What is known of them may be about a later step, which turned out to be damaged.
    watcher.go_on_from(stored)
    _clear_the_way(watcher)
    newest = max(by_step(watcher.entries), default=-1)
    if not stored.files and newest < step:
        raise UsageError(
            f"step {step} was not stored by `casckpt watch` or `casckpt run`, so the name that the trainer expects is "
            f"unknown; `casckpt restore` it into {watcher.folder!r} once, or use another --run"
        )
    for name in _names(stored):
        if not is_numbered(name) or newest <= step:
            _put_back(watcher, stored, name)


def _put_back_best(watcher: Watcher, latest: Stored, best: Stored) -> None:
    names = [name for name in _names(best) if is_numbered(name)] if best.record.step < latest.record.step else []
    if any([_put_back(watcher, best, name) for name in names]):
        # Some scripts take the entry that was modified last for the latest.
        for path in (os.path.join(watcher.folder, name) for name in _names(latest)):
            if os.path.exists(path):
                os.utime(path)


def _names(stored: Stored) -> list[str]:
    """Numbered ones first, as the others may point to them."""
    return sorted({file.path.partition("/")[0] for file in stored.files}, key=lambda name: not is_numbered(name))


def _put_back(watcher: Watcher, stored: Stored, name: str) -> bool:
    """Writes the entry if it is missing, or those files that it has lost. Returns whether it wrote any."""
    files, path = stored.files_of(name), os.path.join(watcher.folder, name)
    if os.path.islink(path) and not os.path.exists(path):
        os.unlink(path)
    if os.path.exists(path):
        entry = next((entry for entry in watcher.entries if entry.name == name), None)
        files = [file for file in files if file.rest and entry and file.path not in entry.files]
        if not files or not entry or not stored.has(entry):
            return False
    if files[0].path == name:
        restore(files, stored.reader, watcher.folder)
    else:  # By itself, so that the folder appears in one rename.
        restore([dataclasses.replace(file, path=file.path.partition("/")[2]) for file in files], stored.reader, path)
    watcher.say(f"Restored {path} from step {stored.record.step}.")
    return True


def _clear_the_way(watcher: Watcher) -> None:
    """Moves away what the trainer would otherwise resume from, though it is torn or behind the store."""
    watcher.look()
    latest = watcher.latest
    for step, group in reversed(by_step(watcher.entries).items()):
        is_below = bool(latest and step < latest.record.step)
        # A file that is cut short does not tell its step, so it counts as recent if it was written recently.
        if latest and is_below and all(entry.modified < latest.record.time for entry in group):
            continue
        state, reason = watcher.judge(group)
        if state is State.TORN or (state is State.SHORT and not is_below):
            _set_aside(watcher, group, reason)
        elif not is_below:
            break
    for entry in filter(watcher.is_new, watcher.loose):
        if (fault := fault_of(entry)) and fault.state is State.TORN:
            _set_aside(watcher, [entry], fault.reason)
        elif not fault and not is_companion(entry.name) and watcher.is_stale(entry):
            _set_aside(watcher, [entry], "the store has a later version")
    checkpoints = [entry for entry in watcher.loose if entry.is_checkpoint]
    changed = [entry for entry in checkpoints if latest and latest.files_of(entry.name) and watcher.is_new(entry)]
    if changed and (verdict := watcher.judge(checkpoints)).state in (State.SHORT, State.UNSURE):
        _set_aside(watcher, changed, verdict.reason)


def _set_aside(watcher: Watcher, entries: Iterable[Entry], reason: str) -> None:
    """Out of the folder, since some trainers take whatever is in it for a checkpoint. Nothing is deleted."""
    home = os.path.join(watcher.run.folders[0], "set-aside")
    for entry in entries:
        with writing(home):
            os.makedirs(home, exist_ok=True)
            moved = shutil.move(entry.path, tempfile.mkdtemp(prefix="", dir=home))
        warn(f"{entry.path!r} was moved to {moved!r}, since {reason}; delete it there if you do not need it")
        watcher.entries.remove(entry)
