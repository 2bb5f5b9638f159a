"""Finds the tensors in what `torch.save` writes, without torch."""

import io
import itertools
import math
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from casckpt._files.formats.archives import stored_members
from casckpt._files.formats.layout import (
    MAX_HEADER,
    CutShortError,
    Parsed,
    StridedView,
    names_of,
    span_at,
    tensor_at,
    with_meta,
)
from casckpt._files.formats.pickled_values import Interpreter
from casckpt._files.formats.pickles import Call, Global, Persistent, outline
from casckpt._format.contents import Span, Tensor, tensors_in
from casckpt._format.dtypes import ITEM_SIZES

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


def _box(view: StridedView) -> tuple[int, int, tuple[int, ...]]:
    return view.start, math.prod(view.shape), view.shape


@dataclass(slots=True)
class _SavedStorage:
    """One of the file's flat buffers, with the tensors that are laid over it."""

    key: str
    dtype: str
    size: int
    offset: int = 0
    views: dict[Tensor, StridedView] = field(default_factory=dict)

    def spans(self) -> list[Span]:
        """Returns one span for each tensor if they cover the storage exactly, and otherwise one with views over it."""
        if not (views := list(self.views.values())):
            raise ValueError("a storage belongs to nothing that is understood")
        item_size, tiles = ITEM_SIZES[self.dtype], []
        for (start, _, shape), same in itertools.groupby(sorted(views, key=_box), _box):
            name, *tied = (view.name for view in same)
            tiles.append(span_at(self.offset + start * item_size, name, self.dtype, shape, tied=tied))
        starts = [*(tile.offset for tile in tiles), self.offset + self.size]
        ends = [self.offset, *(tile.offset + tile.tensor.nbytes for tile in tiles)]
        if starts == ends and all(view.is_contiguous for view in views):
            return tiles
        return [span_at(self.offset, views[0].name, self.dtype, (self.size // item_size,), views=[*map(tuple, views)])]


def _storage(saved: Any) -> _SavedStorage:
    match saved:
        case Persistent(("storage", Global(kind), str(key), _, int(count), *_)) if (
            kind in _STORAGE_TYPES and count.bit_length() < 64
        ):
            return _SavedStorage(key, _STORAGE_TYPES[kind], count * ITEM_SIZES[_STORAGE_TYPES[kind]])
    raise ValueError("not a storage of a known type")


def _tensor(storages: dict[str, _SavedStorage], name: str, call: Call) -> Tensor:
    """Returns the tensor that one of torch's `_rebuild_` functions would make, and notes it in its storage."""
    match call:
        case Call(Global("_rebuild_parameter" | "_rebuild_parameter_with_state"), (Call() as inner, *_)):
            call = inner
        case Call(Global("_rebuild_from_type_v2"), (function, _, args, _)):
            call = Call(function, args)
    # A further argument would mark the tensor as conjugated or negated: its bytes are then not its values.
    match call:
        case Call(Global("_rebuild_tensor"), (saved, start, shape, strides)) | Call(
            Global("_rebuild_tensor_v2"), (saved, start, shape, strides, _, _)
        ):
            dtype = _storage(saved).dtype
        case Call(Global("_rebuild_tensor_v3"), (saved, start, shape, strides, _, _, Global(dtype))):
            pass
        case _:
            raise ValueError("a tensor of another kind, such as a sparse or quantized one")
    storage = storages[_storage(saved).key]
    match saved.id:  # Before torch 0.4, a storage could be a part of another.
        case (_, _, _, _, _, (_, int(first), _)) if type(start) is int:
            start += first
    view = StridedView(name or "tensor", start, shape, strides)
    if dtype not in ITEM_SIZES or (storage.views and storage.dtype != dtype):
        raise ValueError("a tensor has an unknown type, or another than its storage")
    elements, left_over = divmod(storage.size, ITEM_SIZES[dtype])
    if left_over or not view.fits(elements):
        raise ValueError("a tensor does not fit its storage")
    view = view if math.prod(shape) else view._replace(start=0)
    tensor = tensor_at(storage.offset + view.start * ITEM_SIZES[dtype], dtype, view, "torch")
    storage.dtype = dtype
    storage.views[tensor] = view
    return tensor


def _storages(saved: list[Persistent]) -> dict[str, _SavedStorage]:
    # The legacy format also uses persistent ids for the source code of a module's class. Those are not storages.
    saved = [item for item in saved if type(item.id) is not tuple or item.id[:1] != ("module",)]
    return {storage.key: storage for storage in map(_storage, saved)}


def _interpret(root: object, storages: dict[str, _SavedStorage], size: int, name: str) -> Parsed:
    interpreter = Interpreter(partial(_tensor, storages), size)
    parsed = Parsed(tree=interpreter.tree(root, name), classes=interpreter.classes)
    in_tree = set(tensors_in(parsed.tree))
    for storage in storages.values():
        # A pickled module's plain attributes are no part of its state dict.
        attributes = {view.name for tensor, view in storage.views.items() if tensor not in in_tree}
        for span in storage.spans():
            hidden = [name for name in names_of(span) if name in attributes]
            parsed.spans.append(with_meta(span, attributes=hidden) if hidden else span)
    return parsed


def parse_zip(file: IO[bytes], size: int, name: str = "", start: int = 0) -> Parsed:
    """Parses the zip format. For an archive inside another file, `name` names its value and `start` is its offset."""
    members = stored_members(file, size, b"/data.pkl")
    members = {path.partition("/")[2]: extent for path, extent in members.items()}

    def read(path: str) -> bytes:
        if path not in members or members[path].size > MAX_HEADER:
            raise ValueError(f"{path} is missing, compressed or too long")
        file.seek(members[path].offset)
        return file.read(members[path].size)

    if "byteorder" in members and read("byteorder") != b"little":
        raise ValueError("big-endian")
    root, saved = outline(io.BytesIO(read("data.pkl")))
    storages = _storages(saved)
    for key, storage in storages.items():
        # When an exception interrupts `torch.save`, it closes the archive with what it has written so far.
        if not (member := members.get(f"data/{key}")):
            raise CutShortError
        if member.size != storage.size:
            raise ValueError("a storage has another size")
        storage.offset = start + member.offset
    return _interpret(root, storages, size, name)


def parse_legacy(file: IO[bytes], size: int) -> Parsed:
    """Parses the old format: five pickles (magic, version, system, value, keys), then each storage after its length."""
    if _LEGACY_MAGIC not in file.read(32):
        raise ValueError("no magic number")
    file.seek(0)
    head = io.BytesIO(file.read(min(size, MAX_HEADER)))
    try:
        *_, (root, saved), (keys, _) = (outline(head) for _ in range(5))
    except ValueError as error:
        raise CutShortError if head.tell() == size else error from None
    storages = _storages(saved)
    listed = keys.values if type(keys) is Call else []
    if not all(type(key) is str for key in listed) or len(listed) != len(storages) or set(listed) != set(storages):
        raise ValueError("other storages are listed than are used")
    offset = head.tell()
    for storage in (storages[key] for key in listed):
        storage.offset = offset + _LEGACY_COUNT_SIZE
        offset = storage.offset + storage.size
    if offset != size:
        raise CutShortError if offset > size else ValueError("the storages do not fill the file")
    return _interpret(root, storages, size, "")
