"""Reads what the names of a trainer's files say: their numbers, their roles, and which make up a checkpoint."""

import dataclasses
import fnmatch
import posixpath
import re
from functools import lru_cache
from typing import NamedTuple

from casckpt._files.paths import parents
from casckpt._format.contents import File

_EXTENSION = re.compile(r"\.(pt|pth|ckpt|safetensors|pkl|npy|npz|bin|msgpack|keras|h5|eqx|distcp|ocdbt)(\.tar)?$")
_STEPS = (
    re.compile(r"(?i)(?<![a-z])(?:steps?|iter|iteration)[-_=]?([0-9]{1,18})(?![0-9])"),
    re.compile(r"(?i)(?<![0-9.])([0-9]{1,18})[-_]?steps(?![a-z])"),
)
_EPOCH = re.compile(r"(?i)(?<![a-z])epoch[-_=.]?([0-9]{1,18})(?![0-9])")
_CHECKPOINT = re.compile(r"(?i)(?<![a-z])(?:checkpoint|ckpt)[-_=.]?([0-9]{1,18})(?:_([0-9]{1,18}))?(?![0-9])")
# At the end, unless it is that of a shard, a rank, a version, or the decimals of a metric.
_LAST_NUMBER = re.compile(r"(?:^|(?<!-of)(?<!rank)(?<!version)[-_=]|(?<![0-9])\.)([0-9]{1,18})$")
_DIGITS = re.compile(r"[0-9]+")
# Group 1 is a rank's or a shard's number, which is part of the name. Group 2 is any other whole number.
_COUNTS = re.compile(r"(?i)((?:rank|shard|part|seed|fold|-of)[-_=]?[0-9]+|[0-9]+(?=-of-))|[0-9]+\.[0-9]+|([0-9]+)")
_FEWEST_UNNAMED_STEPS = 100
_FOLDER_OF_A_SAVE = re.compile(r"[0-9]+|(?!seed)[^0-9]+0*[1-9][0-9]{2,6}")
_SHARD_SUFFIX = re.compile(r"-[0-9]+-of-[0-9]+$")
_WEIGHT_FILES = ("model", "pytorch_model", "adapter_model")
_COMPANIONS = (
    *("*config.json", "config*.json", "tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json", "chat_template*", "*.spm"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "processing_*.py", "image_processing_*.py"),
    *("video_processing_*.py", "feature_extraction_*.py", "*_vocab.json", "bpe.codes", "dict.txt", "tekken.json"),
)


class SeriesName(NamedTuple):
    """A path, split into what it shares with the other members of its series and what tells it from them."""

    pattern: str
    numbers: tuple[int, ...]


def may_hold_tensors(path: str) -> bool:
    return bool(_EXTENSION.search(path))


def _number(name: str, *patterns: re.Pattern[str]) -> int | None:
    """Returns the largest number that the first matching pattern captures."""
    match = next(filter(None, (pattern.search(name) for pattern in patterns)), None)
    return max(map(int, match.groups("0"))) if match else None


def step_in(name: str) -> int | None:
    """Returns the number that the name calls a step or an iteration."""
    return _number(name, *_STEPS)


def epoch_in(name: str) -> int | None:
    return _number(name, _EPOCH)


def count_in(name: str) -> int | None:
    """Returns the number that the name calls a step, a checkpoint or an epoch: 182000 for `checkpoint_6_182000`."""
    return _number(name, *_STEPS, _CHECKPOINT, _EPOCH)


def number_in(name: str) -> int | None:
    """Returns the step, or else whatever other number tells this checkpoint from the next."""
    return _number(_EXTENSION.sub("", name), *_STEPS, _CHECKPOINT, _EPOCH, _LAST_NUMBER)


def blanked(path: str) -> str:
    """Returns the path with `#` for each number."""
    return _DIGITS.sub("#", path)


@lru_cache(1 << 18)
def series_of(path: str) -> SeriesName:
    """Takes the numbers out of a path's last part. That of a rank or a shard stays in the pattern."""
    name = posixpath.basename(path)
    numbers = tuple(int(match[2]) for match in _COUNTS.finditer(name) if match[2])
    return SeriesName(path.removesuffix(name) + _COUNTS.sub(lambda match: match[1] or "\0", name), numbers)


def numbered(path: str) -> list[str]:
    """Returns those of a path's folders, and the path itself, that could be members of a series."""
    return [part for part in (*parents(path), path) if series_of(part).numbers]


@lru_cache(1 << 18)
def save_of(path: str) -> str:
    """Returns the numbered file or folder that a path belongs to, such as `checkpoint-500`, or else the path."""

    def likelihood(part: str) -> tuple[bool, int]:
        name = posixpath.basename(part)
        is_named, number = count_in(name) is not None, number_in(name)
        # Any other folder is named for an experiment, or for the day on which it began.
        is_a_save = is_named or part == path or _FOLDER_OF_A_SAVE.fullmatch(name)
        return is_named, number if number is not None and is_a_save else -1

    likeliest = max([*parents(path), path], key=likelihood)
    return likeliest if likelihood(likeliest)[1] >= 0 else path


def number_of_save(path: str) -> int | None:
    """Returns the number of `save_of(path)`, whatever its extension."""
    return number_in(re.sub(r"\.[a-z]+$", "", posixpath.basename(save_of(path))))


def is_in_a_checkpoint(path: str) -> bool:
    """Returns whether that number counts saves. A small one that nothing calls so may count shards or experiments."""
    name = posixpath.basename(save_of(path))
    is_large = save_of(path) == path and (number_of_save(path) or 0) >= _FEWEST_UNNAMED_STEPS
    return name.isdigit() or count_in(name) is not None or is_large


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def group(path: str) -> str:
    """Returns a file's path without its extension and shard number."""
    return _SHARD_SUFFIX.sub("", stem(path))


def is_shard(path: str) -> bool:
    return group(path) != stem(path)


def is_weight_file(path: str) -> bool:
    """Returns whether the file is named as Transformers and PEFT name their weights."""
    return posixpath.basename(group(path)) in _WEIGHT_FILES and path.endswith((".safetensors", ".bin"))


def is_companion(name: str) -> bool:
    """Returns whether it is a config or tokenizer file, which `from_pretrained` looks for beside the weights."""
    return any(fnmatch.fnmatchcase(name, glob) for glob in _COMPANIONS)


def is_image(files: list[File]) -> bool:
    """Returns whether the files are an image of a trainer's folder. An image lists its own checkpoint first."""
    return bool(files) and files[0].mtime is not None


def paths_of_checkpoint(files: list[File]) -> set[str]:
    """Returns the paths of an image's checkpoint: all in its folder, or its file and those that go with that."""
    first = files[0]
    if not first.rest:
        return {file.path for file in files if file.path.startswith(f"{first.path}/")}
    folder, name = posixpath.split(first.path)
    if name.endswith(".ckpt") and first.spans:  # Lightning's holds all of the state.
        return {first.path}

    def kind(name: str) -> tuple[int | None, bool]:
        return None if is_shard(name) else number_in(name), "best" in name

    siblings = (file for file in files if file.rest and posixpath.dirname(file.path) == folder)
    others = (file.path for file in siblings if file.spans or not first.spans or may_hold_tensors(file.path))
    alike = {path for path in others if kind(posixpath.basename(path)) == kind(name)}
    # Shards may be numbered too. Then it is all of them, which is never a wrong part.
    return alike if count_in(name) is not None else alike | _written_together(files, first)


def _written_together(files: list[File], first: File) -> set[str]:
    """Returns the files whose names differ from that of `first` only in a number, if those count up from 0 or 1."""
    alike = [file.path for file in files if blanked(file.path) == blanked(first.path)]
    numbers = {number_in(posixpath.basename(path)) for path in alike}
    return set(alike) if numbers in (set(range(len(alike))), set(range(1, len(alike) + 1))) else set()


def _checkpoint_in_image(files: list[File]) -> list[File]:
    """Returns an image's checkpoint with its configs, by paths below the checkpoint's folder."""
    home = posixpath.dirname(files[0].path) if files[0].rest else files[0].path
    own, found = paths_of_checkpoint(files), dict[str, File]()
    # Configs, tokenizers and indexes may lie beside it or further up. The nearest counts.
    for file in sorted(files, key=lambda file: (file.path not in own, -file.path.count("/"))):
        folder, name = posixpath.split(file.path)
        is_beside = folder == home and not file.spans and name.endswith(".json")
        if file.path in own:
            name = file.path.removeprefix(f"{home}/")
        elif not is_beside and not (is_companion(name) and f"{home}/".startswith(f"{folder}/".lstrip("/"))):
            continue
        found.setdefault(name, dataclasses.replace(file, path=name, mtime=None))
    return list(found.values())


def names_other_files(patterns: list[str], files: list[File]) -> bool:
    """Returns whether the patterns are for a step's whole paths, and not for those within its checkpoint."""
    if not is_image(files):
        return patterns != ["model"]
    tops = [{file.path.partition("/")[0] for file in some} for some in (files, _checkpoint_in_image(files))]
    outside = {name for top in tops[0] - tops[1] for name in (top, stem(top))} - {"model"}
    return any(pattern.partition("/")[0] in outside for pattern in patterns)


def checkpoint_among(files: list[File]) -> list[File]:
    """Returns the files of a step's checkpoint, by paths below the checkpoint's folder.

    A step may hold its checkpoint under the name that the trainer gave it, beside such things as `last.ckpt`.
    """
    if is_image(files):
        return _checkpoint_in_image(files)
    tops = {file.path.partition("/")[0] for file in files if file.spans}
    numbered = [top for top in tops if number_in(top) is not None and re.search(r"^checkpoint[^.]*$|\.ckpt$", top)]
    if len(tops) != 1 and len(numbered) != 1:
        return files
    (top,) = numbered or tops
    inside = [file for file in files if file.path.startswith(f"{top}/")]
    if not inside:
        return [file for file in files if file.path == top or file.path.partition("/")[0] not in tops]
    moved = [dataclasses.replace(file, path=file.path.removeprefix(f"{top}/")) for file in inside]
    taken = {file.path for file in (*moved, *inside)}
    return moved + [file for file in files if is_companion(file.path) and file.path not in taken]
