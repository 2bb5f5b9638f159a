"""What the names of trainers' files and folders say."""

import dataclasses
import fnmatch
import posixpath
import re

from casckpt._format.contents import File

_EXTENSION = re.compile(r"\.(pt|pth|ckpt|safetensors|pkl|npy|npz|bin|msgpack|keras|h5|eqx|distcp|ocdbt)(\.tar)?$")
_STEP = re.compile(r"(?i)(?<![a-z])(?:steps?|iter|iteration)[-_=]?([0-9]{1,18})(?![0-9])")
_OTHER_NUMBERS = (
    re.compile(r"(?i)(?<![a-z])(?:checkpoint|ckpt|epoch)[-_=.]?([0-9]{1,18})(?![0-9])"),
    # At the end, unless it is that of a shard, a rank, a version, or the decimals of a metric.
    re.compile(r"(?:^|(?<!-of)(?<!rank)(?<!version)[-_=]|(?<![0-9])\.)([0-9]{1,18})$"),
)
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


def step_in(name: str) -> int | None:
    """A number that the name calls a step or an iteration."""
    return int(match[1]) if (match := _STEP.search(name)) else None


def number_in(name: str) -> int | None:
    """The step, or else whatever other number tells this checkpoint from the next."""
    matches = (pattern.search(_EXTENSION.sub("", name)) for pattern in (_STEP, *_OTHER_NUMBERS))
    return next((int(match[1]) for match in matches if match), None)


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


def checkpoint_among(files: list[File]) -> list[File]:
    """The files of the checkpoint proper, relative to its folder.

    A step that `watch` made holds a checkpoint under its own name, and beside it such things as `last.ckpt`.
    """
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
