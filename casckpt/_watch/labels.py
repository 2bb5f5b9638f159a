"""What an image is called: its step, its metrics, and the entry that is its checkpoint. No file depends on this."""

from collections import defaultdict
from collections.abc import Collection
from posixpath import basename, dirname
from typing import Any

from casckpt._files import naming
from casckpt._files.naming import blanked, split, unit_of
from casckpt._files.scanning import is_text
from casckpt._files.trainers import TRAINER_STATE
from casckpt._format.contents import File
from casckpt._watch.folder import TrainerFolder
from casckpt._watch.folder_run import Label, Stored

_SMALLEST_UNKNOWN, _SHARE_OF_THE_LAST = 256, 1 / 8


def label_of(folder: TrainerFolder, latest: Stored | None, paths: Collection[str], new: list[File[Any]]) -> Label:
    """Labels the image with those `paths`. It amends the latest step, unless it has the next checkpoint."""
    before, last = (latest.record.step, latest.checkpoint) if latest else (-1, "")
    own, entries = {file.path: file.size for file in latest.own_files} if latest else {}, folder.entries
    if not before and naming.count_in(last) is None:  # Then it is only what the trainer began with.
        own = {}
    # What is added to an earlier checkpoint, as by an evaluator, does not make that a new one.
    earlier = {unit_of(path) for path in paths if entries[path].size and not entries[path].is_fresh} - {last}
    new = [file for file in new if file.rest and entries[file.path].is_fresh and unit_of(file.path) not in earlier]
    new = [file for file in new if not (file.path in own and entries[file.path].is_log)]
    is_lost = any(path not in paths for path in own)
    stands = bool(own) and not is_lost and all(file.path not in own for file in new)
    if not (found := _checkpoints(folder, new, last, 0 if is_lost else sum(own.values()))):
        return Label(max(0, before + (bool(own) and not stands)), last, {}, is_lost=is_lost)
    main, stated = found.popitem()
    successor = next((path for path in (main, *reversed(found)) if blanked(path) == blanked(last)), None)
    is_numbered = stands and naming.number_in(basename(last)) == before
    facts = {path: folder.facts(path) for path in (*(p for p in found if found[p] in (None, stated)), main)}
    is_sure = stands or facts[main].is_told or naming.count_in(basename(main)) is not None
    if stated is not None and (stated > before or (stated == before and (not successor or (main == last and is_sure)))):
        return Label(stated, last if stated == before and is_numbered else main, facts)
    if stands and successor in (None, last) and (is_numbered or successor or "best" in basename(main)):
        return Label(before, last, facts if stated is None else {})
    # What a trainer sets up or downloads is step 0, and so is a first checkpoint whose format is unknown.
    has_begun = before > 0 or own or successor or any(span.name for file in new for span in file.spans)
    step = max(1, before + 1) if has_begun else 0
    return Label(step, successor or main, facts, went_back=stated is not None and stated < before)


def _checkpoints(folder: TrainerFolder, new: list[File[Any]], last: str, last_size: int) -> dict[str, int | None]:
    """The entries that look like checkpoints, the likeliest last, each with the step that it states."""
    units = defaultdict(list)
    for file in (file for file in new if "tfevents" not in file.path):
        is_trainers = f"{dirname(file.path)}/{TRAINER_STATE}" in folder.entries
        units[dirname(file.path) if is_trainers else unit_of(file.path)].append(file)
    names, found = set(map(split, units)), []
    for path, files in units.items():
        name, (series, numbers), largest = basename(path), split(path), max(files, key=lambda file: file.size)
        size, has_tensors = sum(file.size for file in files), any(span.name for file in files for span in file.spans)
        is_likely, facts = has_tensors or naming.may_hold_tensors(largest.path) or name.isdigit(), folder.facts(path)
        # A number that nothing calls a step may be that of a shard, or of a picture in a data set.
        is_one_of_many = numbers and any((series, (*numbers[:-1], numbers[-1] + by)) in names for by in (-1, 1))
        is_stated = facts.is_told or naming.count_in(name) is not None or (is_likely and not is_one_of_many)
        step = facts.step if is_stated else None
        is_likely = is_likely or (size >= _SMALLEST_UNKNOWN and not is_text(folder.read(largest.path, 0, 1024)))
        is_large = size >= last_size * _SHARE_OF_THE_LAST or blanked(path) == blanked(last)
        if (has_tensors or is_large) if step is not None else (is_likely and is_large):
            rank = has_tensors, -1 if step is None else step, facts.best == name, "best" not in name, bool(numbers)
            found.append((rank, size, path, step))
    return {path: step for *_, path, step in sorted(found)}
