"""Converts between torch.distributed.checkpoint's flat items and a checkpoint's tree."""

import io
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem

from casckpt._base.errors import UsageError
from casckpt._format.contents import Path, Piece, Ranks, Tensor, Tree, Typed, bare, entries_of, items_of, path_text
from casckpt._format.frame import typed
from casckpt._state.adapter import Unsupported
from casckpt._state.boxes import Box
from casckpt._state.collections import SCALARS
from casckpt._state.frameworks.torch.dtensors import ORDINARY, Tile, is_distributed, local_part, tiles
from casckpt._state.save.walker import Walker

_PICKLE = "pickle"
_SEQUENCES, _MAPPINGS = (list, tuple, set, frozenset), (dict, OrderedDict, Counter)
_EXACT_VALUES = (torch.Tensor, torch.Size, torch.dtype, torch.device, np.ndarray)


def describe(item: WriteItem, planner: SavePlanner) -> Tree:
    """Returns the item's value, or for a tensor this rank's pieces, with blobs that read from the planner's memory."""
    name, data = item.index.fqn, planner.resolve_data(item)
    if item.tensor_data is None:
        value = planner.lookup_object(item.index) if hasattr(planner, "lookup_object") else data
        if _loads_exactly(value, depth=20):
            return _captured(name, value)
        assert isinstance(data, io.BytesIO)
        return Typed("object", _captured(name, data.getvalue()), _PICKLE)
    assert isinstance(data, torch.Tensor)
    shape, chunk = tuple(item.tensor_data.size), item.tensor_data.chunk
    held: tuple[Tile, ...] = (Tile(Box(tuple(chunk.offsets), tuple(chunk.sizes)), Box.whole(tuple(data.shape))),)
    if (shard := shard_of(planner, name)) and shard[0].shape == data.shape:
        held = shard[1]
    local = _captured(name, data.detach())
    if type(local) is not Tensor:
        raise UsageError(f"cannot save {name} through DCP: it is not a dense tensor. Use .to_dense(), or Run.save")
    pieces = []
    for box, within in held:
        part = local if len(held) == 1 else typed(_captured(name, data.detach()[within.slices()]), Tensor)
        blob = part.pieces[0].blob
        if box.shape != shape:
            blob.name = f"{name}@{box.start}"
        if blob.size or box.shape == shape:
            pieces.append(Piece(*box, blob))
    return Tensor(local.dtype, shape, local.kind, tuple(pieces))


def shard_of(planner: object, name: str) -> tuple[torch.Tensor, tuple[Tile, ...]] | None:
    """Returns a DTensor's local tensor, and the boxes that it holds. DCP takes a strided shard for a single box."""
    tensor = getattr(planner, "state_dict", {}).get(name)
    if not is_distributed(tensor) or type(local_part(tensor)) not in ORDINARY:
        return None
    try:
        return local_part(tensor), tiles(tensor)
    except Unsupported as reason:
        raise UsageError(f"cannot pass {name} through DCP: {reason}") from None


def _captured(name: str, value: object) -> Tree:
    return entries_of(Walker().root({name: value}))[name]


def _loads_exactly(value: Any, depth: int) -> bool:
    """Returns whether `load` would give the same types back. Other values are left as DCP pickled them."""
    kind = type(value)
    if kind in _MAPPINGS or kind in _SEQUENCES:
        children = [*value, *value.values()] if kind in _MAPPINGS else value
        return depth > 0 and all(_loads_exactly(child, depth - 1) for child in children)
    if kind is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biufc"
    return kind in SCALARS or kind in _EXACT_VALUES


def is_pickle(tree: Tree) -> bool:
    return type(tree) is Typed and (tree.kind, tree.meta) == ("object", _PICKLE)


def as_dcp_bytes(value: Any) -> io.BytesIO:
    """Pickles a value, as a planner takes values only in that form."""
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return stream


def joined(parts: Iterable[Tree], order: Mapping[str, Any], paths: Any) -> Tree:
    """Joins each rank's list of names and values into one tree, nested as the planner's `paths` say if it has them."""
    flat: dict[str, Tree] = {}
    further: defaultdict[str, list[Piece]] = defaultdict(list)
    for given, value in (items_of(item) for part in parts for item in items_of(part)):
        if (name := str(given)) in flat:
            further[name] += typed(value, Tensor).pieces
        else:
            flat[name] = value
    for name, pieces in further.items():
        first = typed(flat[name], Tensor)
        flat[name] = replace(first, pieces=(*first.pieces, *pieces))
    paths = paths if isinstance(paths, Mapping) else {}
    root: dict[Any, Any] = {}
    for name in dict.fromkeys([*paths, *order]):
        if name in flat:
            *above, last = paths.get(name, (name,))
            node = root
            for key in above:
                node = node.setdefault(key, _Branch())
            node[last] = flat[name]
    return _plain(_Branch(root))


class _Branch(dict[Any, Any]):
    """A level that a planner flattened. Its keys are numbers where it was a list."""


def _plain(node: Any) -> Tree:
    """Turns the branches back into dicts and lists."""
    if type(node) is not _Branch:
        return node
    if node and all(type(key) is int for key in node):
        return [_plain(node.get(index)) for index in range(max(node) + 1)]
    return {key: _plain(child) for key, child in node.items()}


def flattened(tree: Tree, path: Path = ()) -> Iterator[tuple[str, Path, Tree]]:
    """Yields the name, path and value of each item, cut as DCP's default planner cuts a state dict."""
    inner = bare(tree)
    if type(inner) is dict:
        for key, child in inner.items():
            yield from flattened(child, (*path, str(key)))
    elif type(inner) is list and _is_flattened(inner):
        for index, child in enumerate(inner):
            yield from flattened(child, (*path, index))
    # DCP has no values for each rank, so it will call this one missing.
    elif type(inner) is not Ranks:
        yield path_text(path), path, tree


def _is_flattened(items: list[Tree]) -> bool:
    """Returns whether DCP's planner makes an item of each element of the list."""
    return any(
        is_torch_tensor(item) or type(bare(item)) is dict or (type(item) is list and _is_flattened(item))
        for item in items
    )


def is_torch_tensor(tree: Tree) -> bool:
    return type(tree) is Tensor and tree.kind == "torch"
