"""Decides which tensors an export takes, what it calls them, and which files go beside them."""

import dataclasses
import posixpath
import re
import unicodedata
from collections import Counter

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._files.catalog import NamedTensor, catalog
from casckpt._files.formats.safetensors import METADATA
from casckpt._files.naming import group, is_companion, is_shard, is_weight_file, may_hold_tensors, stem
from casckpt._format.contents import Contents, File
from casckpt._format.selection import Selection

_LARGEST_SETTINGS = 64 << 10
_CHAT_TEMPLATES = "additional_chat_templates"


def _names_file(selection: Selection, file: str) -> bool:
    # `model` means the weights of a Transformers folder, whatever that version calls their file.
    alias = posixpath.join(posixpath.dirname(file), "model") if is_weight_file(file) else file
    return bool(file) and any(map(selection.matches, (file, group(file), alias)))


def _matching(entries: list[NamedTensor], pattern: str) -> tuple[list[NamedTensor], bool]:
    """Returns the entries that a pattern picks, and whether it picked whole files by their names."""
    selection = Selection(pattern)
    files = {file for file in {entry.file for entry in entries} if _names_file(selection, file)}
    inside = [entry for entry in entries if selection.matches(entry.name)]
    named, held = (Counter(entry.file for entry in some) for some in (inside, entries))
    for file in files:
        if 0 < named[file] < held[file] and not is_weight_file(file):
            raise UsageError(f"{pattern!r} is ambiguous: write {file!r}, or {f'{file}/{pattern}'!r}")
    if files:
        picked = [entry for entry in entries if entry.file in files]
        return picked + [entry for entry in inside if not entry.file], True
    if picked := inside or [entry for entry in entries if selection.matches(entry.path)]:
        return picked, False
    tops = list(dict.fromkeys(entry.file or entry.top or entry.name for entry in entries))
    raise NotFoundError(f"{pattern!r} matches no tensor; the checkpoint has {', '.join(map(repr, tops[:12]))}")


def path_parts(text: str) -> list[str]:
    return re.split(r"[./]", unicodedata.normalize("NFC", text))


def _below(entry: NamedTensor, pattern: str) -> str | None:
    """Returns the entry's name relative to a plain path above it."""
    wanted = path_parts(pattern.strip().strip("./"))
    for text in (entry.name, entry.path):
        if path_parts(text)[: len(wanted)] == wanted and len(path_parts(text)) > len(wanted):
            return re.split(r"[./]", text, maxsplit=len(wanted))[-1]
    return None


def _is_left_out(entry: NamedTensor, selection: Selection) -> bool:
    paths = [entry.name, entry.path, f"model.{entry.name}" if is_weight_file(entry.file) else entry.path]
    return bool(selection.excluded) and any(map(selection.leaves_out, paths))


def choose(contents: Contents, patterns: list[str], selection: Selection) -> dict[str, NamedTensor]:
    """Returns the tensors that the patterns take and `selection` does not leave out, by their new names.

    With one plain path, such as `model`, names are relative to it, as in that object's state dict. Otherwise they
    are whole paths, less a top-level key that all of them share.
    """
    entries = [entry for entry in catalog(contents) if not entry.tensor.is_column and not entry.is_attribute]
    if not entries:
        raise NotFoundError("the checkpoint has no tensors that casckpt can read; restore its files instead")
    matches = [_matching(entries, pattern) for pattern in patterns]
    if matches:
        picked = {entry for found, _ in matches for entry in found}
        entries = [entry for entry in entries if entry in picked]
    if not (entries := [entry for entry in entries if not _is_left_out(entry, selection)]):
        raise NotFoundError("the patterns that start with ! leave out every tensor")
    _refuse_unread_parts(contents, entries, takes_whole_files=not matches or any(whole for _, whole in matches))

    names = [entry.name or stem(entry.file) for entry in entries]
    below = [_below(entry, patterns[0]) for entry in entries] if len(matches) == 1 else [None]
    if all(below) and not matches[0][1]:
        names = list(map(str, below))
    elif len(tops := {entry.top for entry in entries if not entry.file}) == 1 and all(tops):
        names = [name.removeprefix(f"{entry.top}.") for name, entry in zip(names, entries, strict=True)]
    if len(set(names)) < len(names) or METADATA in names:
        if len(patterns) == 1 and all(is_weight_file(entry.file) for entry in entries):
            files = ", ".join(map(repr, dict.fromkeys(entry.file for entry in entries)))
            raise UsageError(f"{patterns[0]!r} is ambiguous: {files} repeat a tensor; name one of them")
        names = [entry.path if entry.path != METADATA else f"{METADATA}#1" for entry in entries]
    return dict(zip(names, entries, strict=True))


def _refuse_unread_parts(contents: Contents, entries: list[NamedTensor], takes_whole_files: bool) -> None:
    """Raises if a shard of the chosen weights cannot be read, or a tensor in a file that is taken whole."""
    groups = {group(file) for file in {entry.file for entry in entries}}
    for file in contents.files:
        if not file.spans and is_shard(file.path) and group(file.path) in groups:
            raise UsageError(f"casckpt cannot read the tensors in {file.path!r}; restore the files instead")
    for entry in entries:
        if takes_whole_files and (unread := entry.tensor.meta.get("unread")):
            raise UsageError(
                f"casckpt does not know the type of {unread!r:.200} in {entry.file!r}; restore the files instead, or "
                "name the tensors that you want with --only"
            )


def refuse_unread_files(contents: Contents) -> None:
    """Raises if an export of all tensors would miss some, as they may lie in a format that casckpt does not read."""
    folders = {posixpath.dirname(file.path) for file in contents.files if file.path.endswith((".ocdbt", ".zarray"))}
    unread = [f"{folder}/" for folder in sorted(folders) if folder]
    for file in contents.files:
        # A small pickle with no tensors, such as a scheduler's state, is no loss.
        is_settings = file.size <= _LARGEST_SETTINGS and file.path.endswith((".pt", ".pth", ".bin", ".pkl"))
        if file.rest and not file.spans and may_hold_tensors(file.path) and not is_settings:
            unread.append(file.path)
    if unread and catalog(contents):
        raise UsageError(
            f"casckpt cannot read {', '.join(map(repr, unread[:12]))}, which may hold tensors; `restore` gives the "
            "files. To export the rest, name it, as in --only model, or pass --only '*'"
        )


def is_mixed(entries: list[NamedTensor]) -> bool:
    """Returns whether the tensors come from several files or top-level keys, as a model and its optimizer would."""
    return len({group(entry.file) or entry.top for entry in entries}) > 1


def weights_name(entries: list[NamedTensor]) -> str:
    """Returns the name of the weights' file, without its extension."""
    is_adapter = any(posixpath.basename(group(entry.file)) == "adapter_model" for entry in entries)
    return "adapter_model" if is_adapter else "model"


def companions(contents: Contents, entries: list[NamedTensor]) -> list[File]:
    """Returns the config and tokenizer files under their base names. Of two alike, the nearer to the weights."""
    homes = {posixpath.dirname(entry.file) for entry in entries}
    found: dict[str, File] = {}
    by_distance = sorted(contents.files, key=lambda f: (posixpath.dirname(f.path) not in homes, f.path.count("/")))
    for file in by_distance:
        name = posixpath.basename(file.path)
        if posixpath.basename(posixpath.dirname(file.path)) == _CHAT_TEMPLATES:
            name = f"{_CHAT_TEMPLATES}/{name}"
        if file.rest and not file.spans and (is_companion(name) or "/" in name):
            found.setdefault(name, dataclasses.replace(file, path=name))
    return list(found.values())
