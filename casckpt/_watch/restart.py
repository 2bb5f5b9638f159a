"""Makes a trainer's folder ready to resume from, whatever is left in it."""

from collections.abc import Collection
from contextlib import suppress

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError, warn
from casckpt._files import restore
from casckpt._files.links import refuse_foreign_links, vouch_for_links
from casckpt._files.naming import blanked, number_of_save, split, unit_of
from casckpt._files.output import writing
from casckpt._store.history.health import ways_out
from casckpt._store.history.resolver import TRAINERS_BEST
from casckpt._watch.folder import TrainerFolder
from casckpt._watch.folder_run import Stored
from casckpt._watch.series import outnumbered, with_their_saves
from casckpt._watch.watcher import Trainer, Watcher


def put_back(watcher: Watcher, stored: Stored) -> None:
    """Gives the folder the step's state, unless the folder has that or has gone on from it."""
    run, entries, files, step = watcher.run, watcher.folder.entries, stored.files, stored.record.step
    watcher.go_on_from(stored)
    if not files and not any((number_of_save(path) or 0) >= step for path in entries):
        raise UsageError(
            f"step {step} was not stored by `casckpt watch` or `casckpt run`, so the name that the trainer expects is "
            f"unknown; `casckpt restore` it into {watcher.folder.path!r} once, or use another --run"
        )
    has_checkpoint = _has_a_checkpoint(watcher.folder, stored)
    is_known, doomed = run.note and stored.is_image, set[str]()
    if not files or (has_checkpoint and (run.was_taken_here(stored) if is_known else _went_on(watcher, stored))):
        return
    if stored.record.interim:
        raise DamagedError(f"step {step} is only put together from a later folder; `casckpt rewind` to it accepts that")
    # Without a checkpoint or a past, what the folder has is the new job's own, and only the rest is filled in.
    if has_checkpoint or (is_known and not run.was_taken_here(stored)):
        extra = entries.keys() - files.keys() - outnumbered(entries, {*files, *map(unit_of, files)})
        alike = {blanked(unit_of(path)) for path in files}
        doomed = {path for path in extra if stored.is_image or blanked(unit_of(path)) in alike}
        for file in watcher.folder.scan(files.keys() & entries).files:
            if not stored.has(file) or (file.rest and files[file.path].mtime not in (None, file.mtime)):
                doomed.add(file.path)
    wanted = {path for path in files.keys() - (entries.keys() - doomed) if not watcher.folder.walk.leaves_out(path)}
    if run.is_on_a_remote(stored):  # Where the run pushes to is the user's own.
        vouch_for_links(files.values(), watcher.folder.path, run.place)
    refuse_foreign_links([files[path] for path in wanted], watcher.folder.path, run.place)
    _replace(watcher, stored, doomed, wanted, f"the store has gone on to step {step}")


def _has_a_checkpoint(folder: TrainerFolder, stored: Stored) -> bool:
    """Whether it has one that is named like the step's; or has kept some of its files, and gained one of that size."""
    sizes = {path: entry.size for path, entry in folder.entries.items() if entry.size}
    if any(f"{blanked(path)}/".startswith(f"{blanked(stored.checkpoint)}/") for path in sizes):
        return True
    new = [size for path, size in sizes.items() if folder.entries[path].is_fresh]
    return len(new) < len(sizes) and all(2 * max(new, default=-1) >= file.size for file in stored.own_files)


def _went_on(watcher: Watcher, stored: Stored) -> bool:
    """For a folder that the store knows nothing of: whether it has the step's checkpoint, or a later one."""
    folder, own = watcher.folder, {file.path for file in stored.own_files}
    alike = (folder.facts(path) for path in folder.entries if split(path)[0] == split(stored.checkpoint)[0])
    is_ahead = any((facts.step or 0) > stored.record.step for facts in alike)
    has_it = is_ahead or (own <= folder.entries.keys() and all(map(stored.has, folder.scan(own).files)))
    return has_it and not stored.record.abandoned


def mend_folder(watcher: Watcher) -> None:
    """Stores what the trainer wrote after its watcher had died, and undoes what it left torn."""
    run, folder = watcher.run.checkpointer, watcher.folder
    with suppress(NotFoundError):  # An earlier release kept the trainer's best in a step of its own.
        if watcher.latest and not watcher.latest.is_image:
            best = run.reader.read(TRAINERS_BEST, lambda _, found: Stored.of(found.open()[0]))
            if best.checkpoint not in folder.entries and split(best.checkpoint)[1]:
                restore(best.own_files, best.reader, folder.path)
                folder.look()
                watcher.go_on_from(watcher.latest)
    watcher.take_in(Trainer.FAILED)
    if torn := with_their_saves(folder, watcher.torn):
        earlier = torn.intersection(watcher.latest.files if watcher.latest else ())
        _replace(watcher, watcher.latest, torn, earlier, min(watcher.torn.values()))
        if watcher.latest:
            put_back(watcher, watcher.latest)
    if watcher.latest and (record := watcher.latest.record).suspect:
        raise CasckptError(
            f"the command was not started, as step {record.step}, the latest, is suspect: {record.suspect}. "
            f"{ways_out(run.repo.url, record.run)}"
        )


def _replace(watcher: Watcher, step: Stored | None, doomed: Collection[str], wanted: set[str], reason: str) -> None:
    """Removes the `doomed` entries, once the store has them, and writes the step's `wanted` ones."""
    folder, run, scan = watcher.folder, watcher.run, watcher.folder.scan(doomed)
    if step and doomed:
        step.read_back(wanted)
    # The step that has a file may be rotated out. That is as it should be only for a checkpoint that gives way to this.
    own = {blanked(file.path) for file in step.own_files} if step else ()
    stored = {path for path in doomed if blanked(path) in own and run.is_noted(path, folder.entries[path])}
    if files := [file for file in scan.files if (file.size or file.link) and file.path not in stored]:
        ref = run.set_aside(files, scan)
        warn(f"{files[0].path!r} and what goes with it is replaced, as {reason}; `casckpt restore` has it as {ref}")
    if wanted:
        run.write_note(["unfinished"])  # So that a start after a kill does all of it again.
    with writing(folder.path):
        folder.drop([file.path for file in scan.files])
    if step and (wanted := wanted - scan.secrets.keys() - scan.unreadable.keys()):
        restore([f for path, f in step.files.items() if path in wanted], step.reader, folder.path, store=run.place)
        watcher.say(f"Restored {step.checkpoint} from step {step.record.step} into {folder.path}.")
    folder.look()
    if step:
        for path in wanted & folder.entries.keys() if step.is_image else ():
            folder.entries[path].is_fresh = False
        run.note_image(step, folder.entries)
        watcher.go_on_from(step)
