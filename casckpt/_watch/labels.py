"""Guesses an image's step, and which entry is its checkpoint. A wrong guess changes no file in the image."""

from collections import defaultdict
from collections.abc import Collection
from posixpath import basename, dirname
from typing import Any

from casckpt._files import naming
from casckpt._files.images import is_text
from casckpt._files.naming import blanked, save_of, series_of
from casckpt._files.trainers import TRAINER_STATE
from casckpt._format.contents import File
from casckpt._watch.folder import TrainerFolder
from casckpt._watch.folder_run import ImageLabel, StoredImage

_SMALLEST_UNKNOWN = 256  # Bytes that a checkpoint in an unknown format has at least.
_SHARE_OF_THE_LAST = 1 / 8


def label_of(
    folder: TrainerFolder, latest: StoredImage | None, paths: Collection[str], changed: list[File[Any]]
) -> ImageLabel:
    """Labels the image with those `paths`. It saves the latest step again, unless it has the next checkpoint."""
    last_step, last = (latest.record.step, latest.checkpoint) if latest else (-1, "")
    last_sizes = {file.path: file.size for file in latest.checkpoint_files} if latest else {}
    if last_step == 0 and naming.count_in(last) is None:  # That is only what the trainer began with.
        last_sizes = {}
    entries = folder.entries
    # What is added to an earlier checkpoint, as by an evaluator, does not make that a new one.
    earlier = {save_of(path) for path in paths if entries[path].size and not entries[path].is_new} - {last}
    new = [file for file in changed if file.rest and entries[file.path].is_new and save_of(file.path) not in earlier]
    new = [file for file in new if not (file.path in last_sizes and entries[file.path].is_log)]
    is_lost = any(path not in paths for path in last_sizes)
    is_intact = bool(last_sizes) and not is_lost and all(file.path not in last_sizes for file in new)

    found = _checkpoints(folder, new, last, 0 if is_lost else sum(last_sizes.values()))
    if not found:
        step = last_step + 1 if last_sizes and not is_intact else max(0, last_step)
        return ImageLabel(step, last, {}, is_lost=is_lost)
    main, stated = found.popitem()
    facts = {path: folder.facts(path) for path, step in (found | {main: stated}).items() if step in (None, stated)}
    successor = next((path for path in (main, *reversed(found)) if blanked(path) == blanked(last)), None)
    last_is_numbered = is_intact and naming.number_in(basename(last)) == last_step

    if stated is not None and stated > last_step:
        return ImageLabel(stated, main, facts)
    is_sure = is_intact or facts[main].is_confirmed or naming.count_in(basename(main)) is not None
    if stated == last_step and (not successor or (main == last and is_sure)):
        return ImageLabel(last_step, last if last_is_numbered else main, facts)
    # It is a further file of the last checkpoint, or a copy such as `best.pt`.
    if is_intact and successor in (None, last) and (last_is_numbered or successor or "best" in basename(main)):
        return ImageLabel(last_step, last, facts if stated is None else {})
    # What a trainer sets up or downloads is step 0, and so is a first checkpoint whose format is unknown.
    has_begun = last_step > 0 or last_sizes or successor or _has_tensors(new)
    step = max(1, last_step + 1) if has_begun else 0
    return ImageLabel(step, successor or main, facts, went_back=stated is not None and stated < last_step)


def _has_tensors(files: list[File[Any]]) -> bool:
    """Returns whether they hold named tensors. A lone array is as likely to be data."""
    return any(span.name for file in files for span in file.spans)


def _checkpoints(folder: TrainerFolder, new: list[File[Any]], last: str, last_size: int) -> dict[str, int | None]:
    """Returns the entries that look like checkpoints, the likeliest last, each with the step that it states."""
    saves = defaultdict(list)
    for file in new:
        if "tfevents" not in file.path:
            is_trainers = f"{dirname(file.path)}/{TRAINER_STATE}" in folder.entries
            saves[dirname(file.path) if is_trainers else save_of(file.path)].append(file)
    names, found = set(map(series_of, saves)), []
    for path, files in saves.items():
        name, facts, has_tensors = basename(path), folder.facts(path), _has_tensors(files)
        size, largest = sum(file.size for file in files), max(files, key=lambda file: file.size)
        may_be_weights = has_tensors or naming.may_hold_tensors(largest.path) or name.isdigit()
        is_large = size >= last_size * _SHARE_OF_THE_LAST or blanked(path) == blanked(last)
        # A number that nothing calls a step may be that of a shard, or of a picture in a data set.
        pattern, numbers = series_of(path)
        is_one_of_many = numbers and any((pattern, (*numbers[:-1], numbers[-1] + by)) in names for by in (-1, 1))
        is_stated = facts.is_confirmed or naming.count_in(name) is not None or (may_be_weights and not is_one_of_many)
        step = facts.step if is_stated else None
        if step is not None:
            is_checkpoint = has_tensors or is_large
        else:
            is_binary = size >= _SMALLEST_UNKNOWN and not is_text(folder.read(largest.path, 0, 1024))
            is_checkpoint = is_large and (may_be_weights or is_binary)
        if is_checkpoint:
            rank = has_tensors, -1 if step is None else step, facts.best == name, "best" not in name, bool(numbers)
            found.append((rank, size, path, step))
    return {path: step for *_, path, step in sorted(found)}
