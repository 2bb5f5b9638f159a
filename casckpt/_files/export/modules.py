"""Handles models whose parts lie in folders of their own, as those of sentence-transformers and diffusers do."""

import posixpath
from dataclasses import replace

from casckpt._files import naming
from casckpt._files.paths import parents
from casckpt._format.contents import File
from casckpt._format.selection import Selection

_LISTS_OF_MODULES = ("modules.json", "model_index.json")


def model_among(files: list[File]) -> list[File]:
    """Returns the files of the step's checkpoint. A model whose only weights are in one module stays whole."""
    inner = naming.checkpoint_among(files)
    return files if _root_of(files) == "" and _root_of(inner) is None else inner


def split_off_modules(files: list[File], only: list[str]) -> tuple[list[File], list[File]]:
    """Returns the other files, and those of the modules by their paths below the model's folder.

    Where `only` picks from the modules' folders, it is for their tensors, and nothing is split off.
    """
    if (root := _root_of(files)) is None:
        return files, []
    below = {file.path.removeprefix(root): file for file in files if file.rest and file.path.startswith(root)}
    # A trainer keeps other things there too. A module has a config or a tokenizer, and is no checkpoint itself.
    folders = {posixpath.dirname(path) for path in below if naming.is_companion(posixpath.basename(path))}
    checkpoints = {posixpath.dirname(path) for path in below if posixpath.basename(path) in _LISTS_OF_MODULES}
    lists = {path: file for path, file in below.items() if path in _LISTS_OF_MODULES}
    modules = {
        path: file
        for path, file in below.items()
        if not folders.isdisjoint(parents(path)) and checkpoints.isdisjoint(parents(path))
    }
    if only:
        picks = Selection(only).matches
        if any(picks(file.path) for file in modules.values()) and not any(picks(file.path) for file in lists.values()):
            return files, []
    taken = {root + path for path in lists | modules}
    others = [file for file in files if file.path not in taken]
    return others, [replace(file, path=path) for path, file in (lists | modules).items()]


def _root_of(files: list[File]) -> str | None:
    """Returns the topmost folder that has a list of modules. Its path is empty, or ends in a slash."""
    lists = [file.path for file in files if posixpath.basename(file.path) in _LISTS_OF_MODULES]
    if not lists:
        return None
    top = min(lists, key=lambda path: path.count("/"))
    return top.removesuffix(posixpath.basename(top))
