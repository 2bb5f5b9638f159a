"""Finds the tensors in what `torch.save` writes, without torch."""

import io
import math
from dataclasses import dataclass, field
from typing import IO, Any

from casckpt._files.formats.archives import stored_members
from casckpt._files.formats.layout import MAX_HEADER, Found, View
from casckpt._files.formats.pickles import Global, Node, Persistent, named_calls, outline
from casckpt._format.contents import Tree
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.frame import typed

_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LEGACY_COUNT_SIZE = 8


@dataclass(slots=True)
class _Storage:
    key: str
    dtype: str
    size: int
    views: list[View] = field(default_factory=list)

    def found(self, offset: int) -> list[Found]:
        """One result per tensor if the tensors cover the storage exactly. Otherwise one buffer, with views over it."""
        item_size = ITEM_SIZES[self.dtype]
        tiles: dict[tuple[int, tuple[int, ...]], Found] = {}
        for view in self.views:
            start = offset + view.start * item_size
            new = Found(start, view.name, self.dtype, view.shape)
            if (tile := tiles.setdefault((start, view.shape), new)) is not new:
                typed(tile.meta.setdefault("tied", []), list).append(view.name)
        ordered = sorted(tiles.values(), key=lambda tile: (tile.offset, tile.size))
        starts = [*(tile.offset for tile in ordered), offset + self.size]
        ends = [offset, *(tile.offset + tile.size for tile in ordered)]
        if starts == ends and all(view.is_contiguous for view in self.views):
            return ordered
        name = self.views[0].name if self.views else f"storage {self.key}"
        views: list[Tree] = [(view.name, view.start, view.shape, view.strides) for view in self.views]
        return [Found(offset, name, self.dtype, (self.size // item_size,), {"views": views})]


def _storage(saved: Any) -> _Storage:
    match saved:
        case Persistent(("storage", Global(kind), str(key), _, int(count), *_)) if kind in _STORAGE_TYPES:
            return _Storage(key, _STORAGE_TYPES[kind], count * ITEM_SIZES[_STORAGE_TYPES[kind]])
    raise ValueError("not a storage of a known type")


def _add_view(storages: dict[str, _Storage], name: str, call: Node) -> None:
    match call:
        case Node(Global("_rebuild_parameter" | "_rebuild_parameter_with_state"), (Node() as inner, *_)):
            call = inner
        case Node(Global("_rebuild_from_type_v2"), (function, _, args, _)):
            call = Node(function, args)
    # A further argument would mark the tensor as conjugated or negated: its bytes are then not its values.
    match call:
        case Node(Global("_rebuild_tensor_v2"), (saved, start, shape, strides, _, _)):
            dtype = _storage(saved).dtype
        case Node(Global("_rebuild_tensor_v3"), (saved, start, shape, strides, _, _, Global(dtype))):
            pass
        case _:
            return
    storage, view = storages[_storage(saved).key], View(name or "tensor", start, shape, strides)
    if dtype not in ITEM_SIZES:
        return
    elements, left_over = divmod(storage.size, ITEM_SIZES[dtype])
    if left_over or not view.fits(elements) or (storage.views and storage.dtype != dtype):
        raise ValueError("a tensor does not fit its storage")
    storage.dtype = dtype
    storage.views.append(view if math.prod(shape) else view._replace(start=0))


def _storages(pickle: IO[bytes]) -> dict[str, _Storage]:
    root, saved = outline(pickle)
    # The legacy format also uses persistent ids for the source code of a module's class. Those are not storages.
    saved = [item for item in saved if type(item.id) is not tuple or item.id[:1] != ("module",)]
    storages = {storage.key: storage for storage in map(_storage, saved)}
    for name, call in named_calls(root, "_rebuild_"):
        _add_view(storages, name, call)
    return storages


def parse_zip(file: IO[bytes], size: int) -> list[Found]:
    members = stored_members(file, size, b"/data.pkl")
    members = {name.partition("/")[2]: extent for name, extent in members.items()}

    def read(name: str) -> bytes:
        if name not in members or members[name].size > MAX_HEADER:
            raise ValueError(f"{name} is missing, compressed or too long")
        file.seek(members[name].offset)
        return file.read(members[name].size)

    if "byteorder" in members and read("byteorder") != b"little":
        raise ValueError("big-endian")
    found = []
    for key, storage in _storages(io.BytesIO(read("data.pkl"))).items():
        member = members.get(f"data/{key}")
        if member is None or member.size != storage.size:
            raise ValueError("a storage is missing, or has another size")
        found += storage.found(member.offset)
    return found


def parse_legacy(file: IO[bytes], size: int) -> list[Found]:
    """Five pickles (magic, version, system, value, storage keys), then each storage after its length."""
    if _LEGACY_MAGIC not in file.read(32):
        raise ValueError("no magic number")
    file.seek(0)
    head = io.BytesIO(file.read(min(size, MAX_HEADER)))
    for _ in range(3):
        outline(head)
    storages = _storages(head)
    keys, _ = outline(head)
    if type(keys) is not Node:
        raise ValueError("no list of storages")
    found, offset = [], head.tell()
    for key in keys.values:
        if type(key) is not str or key not in storages:
            raise ValueError("an unknown storage")
        storage = storages.pop(key)
        found += storage.found(offset + _LEGACY_COUNT_SIZE)
        offset += _LEGACY_COUNT_SIZE + storage.size
    if offset != size:
        raise ValueError("the storages do not fill the file")
    return found
