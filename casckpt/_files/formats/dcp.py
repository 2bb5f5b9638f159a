"""Reads a folder of `torch.distributed.checkpoint`, without torch.

Each `.distcp` file is a row of `torch.save` archives, one for each shard of a tensor or for any other value. The
`.metadata` pickle says which is which.
"""

import io
import math
from collections import defaultdict
from dataclasses import replace
from typing import IO, Any, NamedTuple

from casckpt._files.formats import torch
from casckpt._files.formats.layout import (
    LONGEST_NAME,
    ByteRange,
    CutShortError,
    Parsed,
    RangeFile,
    as_moment,
    gaps,
    is_shape,
    reader,
    shifted,
)
from casckpt._files.formats.pickles import Call, outline
from casckpt._format.contents import MAX_DEPTH, Path, Piece, Tensor, Tree
from casckpt._format.moments import torch_moments

METADATA, SUFFIX = ".metadata", ".distcp"
_MOST_ATTRIBUTES = 64
# Numbers below this hash as themselves, so no two of them hash alike.
_LARGEST_INDEX = 10**18


class _Item(NamedTuple):
    """Where one archive lies in its file, which value it holds, and for a shard its corner in the tensor."""

    offset: int
    size: int
    name: str
    start: tuple[int, ...]


class Metadata:
    """Reads a `.metadata` file, and with it the files that it describes. Raises `ValueError` unless it is DCP's."""

    def __init__(self, data: bytes) -> None:
        self.items: dict[str, list[_Item]] = defaultdict(list)
        """The values in each `.distcp` file."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        try:
            self._read(_attributes(outline(io.BytesIO(data))[0]))
        except (LookupError, AttributeError, TypeError) as error:
            raise ValueError("not the metadata of DCP") from error
        self._moments = torch_moments(self._paths)

    def _read(self, fields: dict[str, Any]) -> None:
        planned = fields["planner_data"].pairs if fields.get("planner_data") else []
        _require(all(_is_name(name) for name, _ in planned))
        paths = dict(planned)
        for name, entry in fields["state_dict_metadata"].pairs:
            _require(_is_name(name))
            path = self._paths[name] = tuple(paths.get(name, (name,)))
            _require(0 < len(path) < MAX_DEPTH and all(_is_name(key) or _is_index(key) for key in path))
            if "size" in _attributes(entry):
                self._shapes[name] = _attributes(entry)["size"].args[0]
                _require(is_shape(self._shapes[name]))
        for index, place in fields["storage_data"].pairs:
            key, where = _attributes(index), _attributes(place)
            item = _Item(
                where["offset"], where["length"], key["fqn"], key["offset"].args[0] if key.get("offset") else ()
            )
            _require(is_shape(item[:1]) and is_shape(item[1:2]) and is_shape(item.start))
            _require(_is_name(item.name) and item.name in self._paths and _is_name(where["relative_path"]))
            self.items[where["relative_path"]].append(item)

    def parse(self, name: str, file: IO[bytes], size: int) -> Parsed:
        """Finds the tensors in the `.distcp` file of that name. Its tree is a list of its items' values."""
        values: list[Tree] = []
        parsed = Parsed(tree=values)
        if any(item.offset + item.size > size for item in self.items[name]):
            raise CutShortError
        gaps(sorted(ByteRange(item.offset, item.size) for item in self.items[name]), size)  # So each byte is read once.
        for item in self.items[name]:
            label = f"{item.name}{list(item.start)}" if any(item.start) else item.name
            part = torch.parse_zip(
                RangeFile(shifted(reader(file), item.offset), item.size), item.size, label, item.offset
            )
            values.append(part.tree)
            if item.name in self._moments and type(part.tree) is Tensor and len(part.spans) == 1:
                part.spans = [as_moment(part.spans[0])]
            parsed.spans += part.spans
            parsed.classes |= part.classes
        return parsed

    def join(self, values: dict[str, Any]) -> Tree:
        """Returns the state dict, from each file's values. Raises `ValueError` if they do not make it up."""
        flat: dict[str, Tree] = {}
        pieces: defaultdict[str, list[Piece]] = defaultdict(list)
        for file, items in self.items.items():
            for item, value in zip(items, values[file], strict=True):
                if (shape := self._shapes.get(item.name)) is None:
                    flat[item.name] = value
                    continue
                _require(type(value) is Tensor and len(value.shape) == len(item.start) == len(shape))
                whole = flat.setdefault(item.name, Tensor(value.dtype, shape, "torch", ()))
                edges = zip(item.start, value.shape, shape, strict=True)
                _require(all(start + size <= limit for start, size, limit in edges))
                assert isinstance(whole, Tensor)
                _require(value.dtype == whole.dtype)
                pieces[item.name].append(Piece(item.start, value.shape, value.pieces[0].blob))
        _require(flat.keys() == self._paths.keys())
        for name in self._shapes:
            tensor = flat[name]
            assert isinstance(tensor, Tensor)
            _require(math.prod(tensor.shape) == sum(math.prod(piece.shape) for piece in pieces[name]))
            flat[name] = replace(tensor, pieces=tuple(pieces[name]))
        return _nested([(path, flat[name]) for name, path in self._paths.items()])


def _attributes(node: object) -> dict[str, Any]:
    if type(node) is not Call:
        return {}
    _require(node.attribute_count <= _MOST_ATTRIBUTES)
    return node.attributes()


def _is_name(value: object) -> bool:
    return type(value) is str and len(value) <= LONGEST_NAME


def _is_index(value: object) -> bool:
    return type(value) is int and abs(value) < _LARGEST_INDEX


def _as_index(key: object) -> object:
    return int(key) if type(key) is str and key.isdecimal() and _is_index(int(key)) else key


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the metadata does not describe the files")


def _nested(entries: list[tuple[Path, Tree]]) -> Tree:
    """Builds the dicts and lists that hold the values at their paths."""
    if not entries or not entries[0][0]:
        return entries[0][1] if entries else {}
    below = defaultdict(list)
    for path, value in entries:
        _require(bool(path))
        below[path[0]].append((path[1:], value))
    made = {key: _nested(part) for key, part in below.items()}
    # DCP writes the keys of a dict as text, and the indexes of a list as numbers.
    if made.keys() == set(range(len(made))):
        return [made[index] for index in range(len(made))]
    if "param_groups" in made and isinstance(state := made.setdefault("state", {}), dict):
        made["state"] = {_as_index(key): value for key, value in state.items()}
    return made
