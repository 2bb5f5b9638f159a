"""What the names of trainers' files and folders say."""

import dataclasses
import fnmatch
import posixpath
import re
from functools import lru_cache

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
_COUNTS = re.compile(r"(?i)((?:rank|shard|part|seed|fold|-of)[-_=]?[0-9]+|[0-9]+(?=-of-))|[0-9]+\.[0-9]+|([0-9]+)")
_POINTED_NUMBER = re.compile(
    r"(?i)(?:\A(?=[0-9]+\Z)|/(?=[0-9]+(?:[/\"'\n]|\Z))|best[^0-9\n]{0,20})([0-9]{1,18})(?![.0-9])"
)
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


def may_hold_tensors(path: str) -> bool:
    return bool(_EXTENSION.search(path))


def _number(name: str, *patterns: re.Pattern[str]) -> int | None:
    match = next(filter(None, (pattern.search(name) for pattern in patterns)), None)
    return max(map(int, match.groups("0"))) if match else None


def step_in(name: str) -> int | None:
    """A number that the name calls a step or an iteration."""
    return _number(name, *_STEPS)


def epoch_in(name: str) -> int | None:
    return _number(name, _EPOCH)


def count_in(name: str) -> int | None:
    """A number that the name calls a step, a checkpoint or an epoch. Of `checkpoint_6_182000`, the larger."""
    return _number(name, *_STEPS, _CHECKPOINT, _EPOCH)


def number_in(name: str) -> int | None:
    """The step, or else whatever other number tells this checkpoint from the next."""
    return _number(_EXTENSION.sub("", name), *_STEPS, _CHECKPOINT, _EPOCH, _LAST_NUMBER)


def states_its_step(name: str, *, may_be_a_shard: bool) -> bool:
    """Whether its number is a step or an epoch. That of `ckpt_3.pt` could be a rank."""
    return _number(name, *_STEPS, _EPOCH) is not None or (not may_be_a_shard and count_in(name) is not None)


def blanked(path: str) -> str:
    return _DIGITS.sub("#", path)


@lru_cache(1 << 18)
def split(path: str) -> tuple[str, tuple[int, ...]]:
    """A path with the numbers in its last part blanked, and those numbers. A rank's or a shard's stays, as a name."""
    name = posixpath.basename(path)
    numbers = tuple(int(match[2]) for match in _COUNTS.finditer(name) if match[2])
    return path.removesuffix(name) + _COUNTS.sub(lambda match: match[1] or "\0", name), numbers


def numbered(path: str) -> list[str]:
    """Those of a path's folders, and the path itself, that have such numbers."""
    return [part for part in (*parents(path), path) if split(part)[1]]


@lru_cache(1 << 18)
def unit_of(path: str) -> str:
    """The numbered file or folder that a path is in, as `checkpoint-500` is for its files; or else the path."""

    def rank(part: str) -> tuple[bool, int]:
        name = posixpath.basename(part)
        is_named, number = count_in(name) is not None, number_in(name)
        # Any other folder is named for an experiment, or for the day on which it began.
        is_a_saves = is_named or part == path or _FOLDER_OF_A_SAVE.fullmatch(name)
        return is_named, number if number is not None and is_a_saves else -1

    unit = max([*parents(path), path], key=rank)
    return unit if rank(unit)[1] >= 0 else path


def number_of_save(path: str) -> int | None:
    """The number of that file or folder, whatever its extension."""
    return number_in(re.sub(r"\.[a-z]+$", "", posixpath.basename(unit_of(path))))


def is_in_a_checkpoint(path: str) -> bool:
    """Whether that number is a save's. A small one that nothing calls so may be a shard's, or a whole experiment's."""
    name = posixpath.basename(unit_of(path))
    is_files_own = unit_of(path) == path and (number_of_save(path) or 0) >= _FEWEST_UNNAMED_STEPS
    return name.isdigit() or count_in(name) is not None or is_files_own


def is_one_save(path: str, inside: list[str], *, may_be_a_shard: bool) -> bool:
    """Whether a numbered entry is named as a checkpoint is. An experiment has checkpoints `inside` it."""
    is_named = count_in(posixpath.basename(path)) is not None or (not may_be_a_shard and is_in_a_checkpoint(path))
    return is_named and all(unit_of(part) == path for part in inside)


def aliases(path: str) -> list[str]:
    """What a pointer may call a numbered entry."""
    return [name := posixpath.basename(path), stem(name), str(split(path)[1][-1])]


def names_in(text: str) -> set[str]:
    """The words in a pointer that could be such an alias. A bare number counts alone, in a path, or after "best"."""
    words = {*re.findall(r"[\w.+=@-]+", text), *map(str.strip, re.split(r"""[/\\\n"']""", text))}
    names = {word.rstrip(".") for word in words if _DIGITS.search(word) and re.search("[A-Za-z]|[0-9][-_][0-9]", word)}
    return names | {str(int(number)) for number in _POINTED_NUMBER.findall(text)}


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def group(path: str) -> str:
    """A file's path without its extension and shard number."""
    return _SHARD_SUFFIX.sub("", stem(path))


def is_shard(path: str) -> bool:
    return group(path) != stem(path)


def is_weight_file(path: str) -> bool:
    """Whether it is called as Transformers and PEFT call their weights."""
    return posixpath.basename(group(path)) in _WEIGHT_FILES and path.endswith((".safetensors", ".bin"))


def is_companion(name: str) -> bool:
    """Whether it is a config or tokenizer file, which `from_pretrained` looks for beside the weights."""
    return any(fnmatch.fnmatchcase(name, glob) for glob in _COMPANIONS)


def is_image(files: list[File]) -> bool:
    """Whether they are an image of a trainer's folder. Its first entry is the file or folder of its checkpoint."""
    return bool(files) and files[0].mtime is not None


def paths_of_checkpoint(files: list[File]) -> set[str]:
    """Of an image: what is in its first entry, if that is a folder; or else that file, and those that go with it."""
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
    numbered = {path for path in others if kind(posixpath.basename(path)) == kind(name)}
    # Shards may be numbered too. Then it is all of them, which is never a wrong part.
    return numbered if count_in(name) is not None else numbered | _written_together(files, first)


def _written_together(files: list[File], first: File) -> set[str]:
    """The files whose names differ from that of `first` only in a number, if those count up from 0 or 1."""
    alike = [file.path for file in files if blanked(file.path) == blanked(first.path)]
    numbers = {number_in(posixpath.basename(path)) for path in alike}
    return set(alike) if numbers in (set(range(len(alike))), set(range(1, len(alike) + 1))) else set()


def _checkpoint_in_image(files: list[File]) -> list[File]:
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
    """Whether the patterns are for a step's whole paths, and not for those within its checkpoint."""
    if not is_image(files):
        return patterns != ["model"]
    tops = [{file.path.partition("/")[0] for file in some} for some in (files, _checkpoint_in_image(files))]
    outside = {name for top in tops[0] - tops[1] for name in (top, stem(top))} - {"model"}
    return any(pattern.partition("/")[0] in outside for pattern in patterns)


def checkpoint_among(files: list[File]) -> list[File]:
    """The files of the checkpoint proper, relative to its folder.

    A step that `watch` made holds a checkpoint under its own name, and beside it such things as `last.ckpt`.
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
