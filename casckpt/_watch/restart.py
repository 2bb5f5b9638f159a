"""Makes a trainer's folder ready to resume from, whatever is left in it."""

from collections.abc import Collection
from contextlib import suppress

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError, warn
from casckpt._files import restore
from casckpt._files.links import refuse_foreign_links, vouch_for_links
from casckpt._files.naming import blanked, number_of_save, save_of, series_of
from casckpt._files.output import writing
from casckpt._store.history.health import ways_out
from casckpt._store.history.resolver import TRAINERS_BEST
from casckpt._watch.folder import TrainerFolder
from casckpt._watch.folder_run import StoredImage
from casckpt._watch.series import outnumbered, with_their_saves
from casckpt._watch.watcher import TrainerStatus, Watcher


def put_back(watcher: Watcher, image: StoredImage) -> None:
    """Gives the folder the image's state, unless the folder has that or has gone on from it."""
    run, folder, step = watcher.run, watcher.folder, image.record.step
    watcher.go_on_from(image)
    if not image.files:
        if any((number_of_save(path) or 0) >= step for path in folder.entries):
            return
        raise UsageError(
            f"step {step} was not stored by `casckpt watch` or `casckpt run`, so the name that the trainer expects is "
            f"unknown; `casckpt restore` it into {folder.path!r} once, or use another --run"
        )
    has_checkpoint = _has_a_checkpoint(folder, image)
    is_known = run.note and image.is_image
    if has_checkpoint and (run.was_taken_here(image) if is_known else _has_reached(folder, image)):
        return
    if image.record.interim:
        raise DamagedError(f"step {step} is only put together from a later folder; `casckpt rewind` to it accepts that")
    # Without a checkpoint or a past, what the folder has is the new job's own, and only the rest is filled in.
    is_behind = has_checkpoint or (is_known and not run.was_taken_here(image))
    stale = _stale_entries(folder, image) if is_behind else set()
    wanted = {path for path in image.files.keys() - (folder.entries.keys() - stale) if not folder.walk.leaves_out(path)}
    if run.is_on_a_remote(image):  # Where the run pushes to is the user's own.
        vouch_for_links(image.files.values(), folder.path, run.store_folder)
    refuse_foreign_links([image.files[path] for path in wanted], folder.path, run.store_folder)
    _replace(watcher, image, stale, wanted, f"the store has gone on to step {step}")


def _has_a_checkpoint(folder: TrainerFolder, image: StoredImage) -> bool:
    """Returns whether it has one named like the image's; or has kept some files, and gained one of about that size."""
    sizes = {path: entry.size for path, entry in folder.entries.items() if entry.size}
    if any(f"{blanked(path)}/".startswith(f"{blanked(image.checkpoint)}/") for path in sizes):
        return True
    new = [size for path, size in sizes.items() if folder.entries[path].is_new]
    return len(new) < len(sizes) and all(2 * max(new, default=-1) >= file.size for file in image.checkpoint_files)


def _has_reached(folder: TrainerFolder, image: StoredImage) -> bool:
    """Returns whether a folder that the store has no note of has the image's checkpoint, or a later one."""
    if image.record.abandoned:
        return False
    alike = (path for path in folder.entries if series_of(path).pattern == series_of(image.checkpoint).pattern)
    if any((folder.facts(path).step or 0) > image.record.step for path in alike):
        return True
    if not (own := {file.path for file in image.checkpoint_files}) <= folder.entries.keys():
        return False
    scan = folder.scan(own)
    return all(map(image.has, scan.files)) and not scan.refused_checkpoints()


def _stale_entries(folder: TrainerFolder, image: StoredImage) -> set[str]:
    """Returns the entries that differ from the image's or are not in it, apart from older checkpoints."""
    files, entries = image.files, folder.entries
    extra = entries.keys() - files.keys() - outnumbered(entries, {*files, *map(save_of, files)})
    alike = {blanked(save_of(path)) for path in files}
    stale = {path for path in extra if image.is_image or blanked(save_of(path)) in alike}
    scan = folder.scan(files.keys() & entries)
    if refused := scan.refused_checkpoints():  # It cannot be set aside, and the trainer would resume from it.
        path, reason = refused.popitem()
        raise UsageError(f"move {path!r} away, so that the stored one can take its place: {reason}")
    for file in scan.files:
        if not image.has(file) or (file.rest and files[file.path].mtime not in (None, file.mtime)):
            stale.add(file.path)
    return stale


def mend_folder(watcher: Watcher) -> None:
    """Stores what the trainer wrote after its watcher had died, and undoes what it left torn."""
    checkpointer, folder = watcher.run.checkpointer, watcher.folder
    with suppress(NotFoundError):  # An earlier release kept the trainer's best in a step of its own.
        if watcher.latest and not watcher.latest.is_image:
            best = checkpointer.reader.read(TRAINERS_BEST, lambda _, found: StoredImage.of(found.open()[0]))
            if best.checkpoint not in folder.entries and series_of(best.checkpoint).numbers:
                restore(best.checkpoint_files, best.reader, folder.path)
                folder.look()
                watcher.go_on_from(watcher.latest)
    watcher.take_in(TrainerStatus.FAILED)
    if torn := with_their_saves(folder, watcher.torn):
        earlier = torn.intersection(watcher.latest.files if watcher.latest else ())
        _replace(watcher, watcher.latest, torn, earlier, min(watcher.torn.values()))
        if watcher.latest:
            put_back(watcher, watcher.latest)
    if watcher.latest and (record := watcher.latest.record).suspect:
        raise CasckptError(
            f"the command was not started, as step {record.step}, the latest, is suspect: {record.suspect}. "
            f"{ways_out(checkpointer.repo.url, record.run)}"
        )


def _replace(watcher: Watcher, image: StoredImage | None, stale: Collection[str], wanted: set[str], why: str) -> None:
    """Removes the `stale` entries once the store has them, and writes the image's `wanted` ones."""
    folder, run = watcher.folder, watcher.run
    scan = folder.scan(stale)
    if image and stale:
        image.read_back(wanted)
    # The step that has a file may be rotated out. That is as it should be only for a checkpoint that gives way to this.
    own = {blanked(file.path) for file in image.checkpoint_files} if image else ()
    stored = {path for path in stale if blanked(path) in own and run.is_noted(path, folder.entries[path])}
    if files := [file for file in scan.files if (file.size or file.link) and file.path not in stored]:
        ref = run.set_aside(files, scan)
        warn(f"{files[0].path!r} and what goes with it is replaced, as {why}; `casckpt restore` has it as {ref}")
    if wanted:
        run.write_note(["unfinished"])  # So that a start after a kill does all of it again.
    with writing(folder.path):
        folder.remove([file.path for file in scan.files])
    wanted = wanted - scan.secrets.keys() - scan.unreadable.keys()
    if image and wanted:
        missing = [file for path, file in image.files.items() if path in wanted]
        restore(missing, image.reader, folder.path, store=run.store_folder)
        watcher.say(f"Restored {image.checkpoint} from step {image.record.step} into {folder.path}.")
    folder.look()
    if image:
        if image.is_image:
            for path in wanted & folder.entries.keys():
                folder.entries[path].is_new = False
        run.note_image(image, folder.entries)
        watcher.go_on_from(image)
