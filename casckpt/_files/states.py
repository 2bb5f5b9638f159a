"""Reads the training state that a step's files hold, for `load` and `resume`."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from casckpt._base.errors import DamagedError, NotFoundError, UsageError, warn
from casckpt._files import naming, peft
from casckpt._files.formats import dcp
from casckpt._files.stored import RandomFetcher, StoredFiles
from casckpt._format.contents import (
    CODE,
    Contents,
    File,
    Path,
    Tensor,
    Tree,
    Typed,
    bare,
    entries_of,
    map_tensors,
    path_text,
)

_NO_STATE = ("training_args.bin",)
_WRAPPERS = re.compile(r"\.(module|_orig_mod)(?=\.)")


@runtime_checkable
class _TorchModule(Protocol):
    """Matches a `torch.nn.Module`, without importing torch."""

    def state_dict(self) -> Mapping[str, object]: ...

    def named_parameters(self, *, remove_duplicate: bool) -> Iterable[tuple[str, object]]: ...


def holds_only_files(contents: Contents) -> bool:
    return bool(contents.files) and contents.tree in (None, {})


def state_in_files(
    contents: Contents, fetcher: RandomFetcher, template: Mapping[Any, object] | None = None
) -> tuple[Contents, StoredFiles]:
    """Returns the step with its files read as a tree, and the fetcher for that.

    A lone file gives what its own loader would. Several are entries under their names, with the weights of
    Transformers and PEFT as "model". Given the `template` of a resume, weights are named as its model names them.
    """
    files = [file for file in naming.checkpoint_among(contents.files) if file.rest]
    stored = StoredFiles(files, fetcher)
    trees, unread = _trees(files, stored)
    if not trees:
        raise NotFoundError("the step holds no state that casckpt can read; restore its files, and load those")
    if unread:
        warn(f"left out, as casckpt cannot read them: {', '.join(map(repr, unread[:12]))}. `restore` gives the files")
    if stored.classes:
        warn(f"nothing is unpickled, so these come as plain values: {', '.join(sorted(stored.classes)[:12])}")
    (first, tree), *others = trees.items()
    if others or (len(files) > 1 and naming.is_weight_file(first)):
        tree = _by_name(trees)
    if template:
        tree = _fitted(tree, template)
    return replace(contents, tree=_with_blobs_named(tree), files=[]), stored


def _trees(files: list[File], stored: StoredFiles) -> tuple[dict[str, Tree], list[str]]:
    """Returns each file's tree by its path, with shards joined, and the files that cannot be read."""
    trees: dict[str, Tree] = {}
    shards: dict[str, dict[Any, Tree]] = {}
    unread: list[str] = []
    wanted = (file.path for file in files if file.spans or naming.may_hold_tensors(file.path))
    # Where weights come in both formats, safetensors gets the name.
    for path in sorted(wanted, key=lambda path: not path.endswith(".safetensors")):
        if posixpath.basename(path) in _NO_STATE:
            continue
        if (tree := stored.tree(path)) is None:
            unread.append(path)
        elif naming.is_shard(path) and isinstance(shard := bare(tree), dict):
            joined = naming.group(path) + posixpath.splitext(path)[1]
            if joined not in shards:
                trees[joined] = shards[joined] = dict(entries_of(trees.get(joined)))
            shards[joined].update(shard)
        else:
            trees[path] = tree
    if suspicion := stored.parser.suspicion():
        raise DamagedError(f"the step is not whole: {suspicion}")
    for path in unread:
        if naming.is_shard(path) or path.endswith(dcp.SUFFIX):
            raise UsageError(f"casckpt cannot read the tensors in {path!r}; restore the files instead")
    for folder, metadata in stored.parser.dcp.items():
        try:
            values = {file: trees.pop(posixpath.join(folder, file)) for file in metadata.items}
            trees[posixpath.join(folder, "state.distcp")] = metadata.join(values)
        except (ValueError, KeyError) as error:
            raise UsageError(f"casckpt cannot read this DCP checkpoint ({error}); restore the files instead") from None
    return trees, unread


def _by_name(trees: dict[str, Tree]) -> dict[str, Tree]:
    """Nests the trees under the names that `load` gives them. A folder with one state in it stands for that state."""
    named: dict[str, Tree] = {}
    folders: dict[str, dict[str, Tree]] = {}
    for path, tree in trees.items():
        folder, _, below = path.partition("/")
        name = "model" if naming.is_weight_file(path) else naming.stem(path)
        if below:
            folders.setdefault(folder, {})[below] = tree
        else:
            named[path if name in named else name] = tree
    for folder, inside in folders.items():
        named[f"{folder}/" if folder in named else folder] = (
            _by_name(inside) if len(inside) > 1 else inside.popitem()[1]
        )
    return named


def _fitted(tree: Tree, template: Mapping[Any, object]) -> Tree:
    """Gives a lone file of weights the name of the template's model, and fits each model's weights to it."""
    entries = bare(tree)
    if not isinstance(entries, dict):
        return tree
    if entries.keys().isdisjoint(template) and all(type(entry) is Tensor for entry in entries.values()):
        entries = {"model" if "model" in template else next(iter(template)): tree}
    fitted = dict(entries)
    for key, module in template.items():
        if isinstance(module, _TorchModule) and key in fitted:
            # PEFT puts each adapter but the default one in a folder of that adapter's name.
            beside = [name for name in peft.adapters(module.state_dict()) if name in fitted and name not in template]
            fitted[key] = _weights_for(module, fitted[key], {name: entries_of(fitted.pop(name)) for name in beside})
    return fitted


def _weights_for(module: _TorchModule, tree: Tree, adapter_files: dict[str, dict[str, Tree]]) -> Tree:
    """Fits a weights file to a module: adds the other names of tied tensors, or its adapters' frozen model."""
    saved, own = bare(tree), list(module.state_dict())
    if not isinstance(saved, dict) or saved.keys() >= set(own):
        return tree
    adapters = peft.adapters(own)
    takers = [name for name in adapters if name not in adapter_files and saved.keys() & adapters[name].values()]
    if len(takers) == 1:
        files = {takers[0]: saved, **adapter_files}
        weights: dict[str, Tree] = {key: Typed(CODE, None) for key in own}
        for adapter, file in files.items():
            weights = {key: value for key, value in weights.items() if key not in adapters[adapter]}
            renamed = {name: key for key, name in adapters[adapter].items() if key not in file}
            # With bias="all", PEFT writes some biases a second time, under a name that nothing loads.
            weights |= {renamed.get(name, name): v for name, v in file.items() if ".modules_to_save." not in name}
        return weights
    ties: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        ties.setdefault(id(parameter), []).append(name)
    added = {name: saved[twin] for names in ties.values() for twin in names if twin in saved for name in names}
    return added | saved if added.keys() - saved.keys() else tree


def _with_blobs_named(tree: Tree) -> Tree:
    """Names the blobs as a save of the live state will, so that it finds them as its bases."""
    done: dict[Tensor, Tensor] = {}

    def rename(path: Path, tensor: Tensor) -> Tensor:
        name = _WRAPPERS.sub("", path_text(path))
        pieces = [replace(piece, blob=replace(piece.blob, name=name)) for piece in tensor.pieces]
        return done.setdefault(tensor, replace(tensor, pieces=pieces))

    return map_tensors(tree, rename)
