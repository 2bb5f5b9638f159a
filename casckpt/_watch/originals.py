"""Deletes a trainer's checkpoints from its folder, once the store has them and the trainer has a newer one."""

import os
from contextlib import suppress

from casckpt._base import system
from casckpt._base.errors import CasckptError, warn
from casckpt._files.trainers import TRAINER_ARGUMENTS
from casckpt._watch.entries import Entry, by_step, version_of
from casckpt._watch.watcher import Watcher


def delete_originals(watcher: Watcher) -> None:
    """Call it after each step that is stored.

    An original also goes if it was verified earlier, and the user's rules have since rotated its step out.
    """
    groups = by_step(watcher.entries)
    try:
        # The one that the trainer would resume from stays. It has to be whole, both on disk and in the store.
        newest = next((step for step in reversed(groups) if _is_safe_to_resume_from(watcher, step, groups[step])), -1)
        needed = _needed(watcher, newest)
        for step, group in groups.items():
            for entry in (entry for entry in group if step < newest and entry.name not in needed):
                if any(not name.endswith(TRAINER_ARGUMENTS) for name in entry.secret_files):
                    continue  # The store lacks those files.
                if _verify(watcher, step, entry) or (entry.is_verified and step in watcher.run.rotated_out):
                    _delete(entry)
                    watcher.entries.remove(entry)
                    watcher.say(f"Deleted {entry.path}.")
    except (CasckptError, OSError) as error:
        warn(f"originals are kept for now: {error}")


def _is_safe_to_resume_from(watcher: Watcher, step: int, group: list[Entry]) -> bool:
    stored = watcher.run.local(step)
    if not stored or stored.record.incomplete:
        return False
    has_lost_files = any(f.rest and f.path not in entry.files for entry in group for f in stored.files_of(entry.name))
    return not has_lost_files and all(_verify(watcher, step, entry) for entry in group)


def _verify(watcher: Watcher, step: int, entry: Entry) -> bool:
    """Whether the store has it now: the files are hashed again, and the step is read back."""
    stored = watcher.run.local(step)
    is_there = bool(stored and stored.has(entry))
    entry.forget_scan()
    if stored and is_there:
        stored.read_back(entry.name)
        entry.is_verified = True
    return is_there


def _needed(watcher: Watcher, newest: int) -> set[str]:
    """The names of those that the trainer rates best, of links, and of those that a link leads into."""
    names = {entry.facts.best or "" for entry in watcher.entries if not entry.is_numbered or entry.step >= newest}
    root = os.path.realpath(watcher.folder)
    for path in {*os.listdir(root), *(path for entry in watcher.entries for path in entry.files)}:
        own = path.partition("/")[0]
        target = os.path.realpath(os.path.join(root, path)).removeprefix(root + os.sep).partition(os.sep)[0]
        if target != own:
            names |= {target, own} if os.path.islink(os.path.join(root, own)) else {target}
    return names


def _delete(entry: Entry) -> None:
    """Only the very files that were verified. What the trainer has changed or added since stays, with its folder."""
    folder = os.path.dirname(entry.path)

    def check(name: str) -> None:
        # The time of the last change of status is left out: it moves when another hard link to the file goes.
        if version_of(os.stat(os.path.join(folder, name)))[:3] != entry.files[name][:3]:
            raise CasckptError(f"{entry.path!r} changed after it was stored")

    # Files that are reached through a link to a folder lie elsewhere, and are not this checkpoint's to delete.
    inside = list(os.walk(entry.path, topdown=False))
    found = [os.path.join(parent, file) for parent, _, files in inside for file in files] if inside else [entry.path]
    names = [name for path in found if (name := os.path.relpath(path, folder).replace(os.sep, "/")) in entry.files]
    with suppress(FileNotFoundError):  # The trainer's own rotation may be at work too.
        for name in names:
            check(name)
    for name in sorted(names, key=lambda name: not os.path.islink(os.path.join(folder, name))):
        with suppress(FileNotFoundError):
            check(name)
            system.remove_file(os.path.join(folder, name))
    for parent, folders, _ in inside:
        for link in filter(os.path.islink, (os.path.join(parent, name) for name in folders)):
            system.remove_file(link)
        with suppress(FileNotFoundError):
            os.rmdir(parent)
