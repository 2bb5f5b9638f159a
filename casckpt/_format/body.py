"""The large second part of a manifest: stored `Contents`, as columns.

Thousands of tensors share a few layouts, so each layout is written and checked once. What differs from tensor to
tensor, or from piece to piece, is in a column.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from casckpt._base.allocation import cycle_collector_paused
from casckpt._base.errors import UsageError
from casckpt._base.flaws import HAS_INF, HAS_NAN
from casckpt._format.contents import (
    CHUNK_SIZE,
    ID_SIZE,
    INLINE_SIZE,
    MAX_DEPTH,
    MAX_DIMENSIONS,
    NO_META,
    Blob,
    Contents,
    File,
    Piece,
    Ranks,
    Span,
    Tensor,
    Tree,
    Typed,
)
from casckpt._format.dtypes import FLOATS, ITEM_SIZES
from casckpt._format.frame import MAGIC_SIZE, Frame, list_of, natural, require, typed
from casckpt._format.legacy import body as legacy

# Each format has its own letter, since a collector frees nothing while there is a body that it cannot read.
BODY = Frame("manifest", b"CASCKPTB", 256 << 20)

_LIST, _TUPLE, _SET, _FROZENSET, _DICT, _BIG_INT, _COMPLEX, _TENSOR, _TYPED, _RANKS = range(10)
_COLLECTIONS: tuple[Callable[[list[Tree]], Tree], ...] = (list, tuple, set, frozenset)
# Room for the nodes that merging ranks, and a tensor's own `meta`, add to a tree of the greatest depth.
_MAX_STORED_DEPTH = MAX_DEPTH + 10
_MAX_SHARDED_DIMENSIONS = 6
# Keys and configs get printed, and Python refuses to print an integer of over 4,300 digits.
_MAX_PRINTED_BITS = 8192
# Keys that hash alike take quadratic time to put in a dict.
_MAX_EQUAL_HASHES = 64
# A tensor or a piece may take only a few bytes in its columns, and takes hundreds once it is parsed.
_MAX_ROWS = 1 << 22
_WRONG_LENGTH = "a size and its chunks disagree"
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"

_Shape = tuple[int, ...]


class _PieceLayout(NamedTuple):
    """A piece without its blob's name and chunks."""

    start: _Shape
    shape: _Shape
    dtype: str
    size: int
    stored_length: int


class _TensorLayout(NamedTuple):
    """A tensor without its `meta` and its blobs."""

    dtype: str
    shape: _Shape
    kind: str
    pieces: list[_PieceLayout]


class _ParsedFrame(bytes):
    """A whole step's body, in this format, which has passed a reader's checks. A copy of the step takes it as it is."""


def seal_body(contents: Contents) -> bytes:
    """Returns the body's frame. All the blobs must be stored."""
    if contents.frame:
        return contents.frame
    with cycle_collector_paused():
        tensors = contents.tensors()
        numbers = {tensor: number for number, tensor in enumerate(tensors)}
        blobs = [piece.blob for tensor in tensors for piece in tensor.pieces]
        layouts: dict[object, int] = {}
        body = {
            "tensors": [layouts.setdefault(_layout_row(tensor), len(layouts)) for tensor in tensors],
            "layouts": list(layouts),
            "metas": [_flatten(dict(tensor.meta), None) if tensor.meta else None for tensor in tensors],
            "names": [blob.name for blob in blobs],
            "stored": [blob.stored for blob in blobs],
            "flaws": [blob.flaws for blob in blobs],
            "tree": _flatten(contents.tree, numbers),
            "rng": _flatten(contents.rng, numbers),
            "config": _flatten(contents.config, None),
            "files": [_file_row(file, numbers) for file in contents.files],
        }
        return BODY.seal(body)


def parse_body(data: bytes, *, one_rank: bool = False) -> Contents:
    """Reads a body of any format. With `one_rank`, tensors may lack the pieces that other ranks hold."""
    older = legacy.FRAMES.get(bytes(data[:MAGIC_SIZE]))

    def parse(value: object) -> Contents:
        body = legacy.upgrade_body(typed(value, dict)) if older else typed(value, dict)
        tensors = _tensors(body, one_rank)
        files = [_file(row, tensors) for row in typed(body["files"], list)]
        contents = Contents(_tree(body["tree"], tensors), files, _tree(body["rng"], tensors), _tree(body["config"]))
        return contents.knowing(tensors, None if one_rank or older else _ParsedFrame(data))

    with cycle_collector_paused():
        return (older or BODY).open(data, parse)


def check_body(data: bytes, *, one_rank: bool = False) -> None:
    """Raises if a reader would refuse what `seal_body` returned."""
    if not isinstance(data, _ParsedFrame):
        parse_body(data, one_rank=one_rank)


def _hashes_collide(keys: Collection[Tree]) -> bool:
    return len(keys) > _MAX_EQUAL_HASHES and max(Counter(map(hash, keys)).values()) > _MAX_EQUAL_HASHES


def _flatten(tree: Tree, numbers: dict[Tensor, int] | None, depth: int = 0) -> object:
    """Encodes a tree for msgpack. `numbers` is None where no tensor may stand: in keys, sets, `meta` and the config."""
    if depth > _MAX_STORED_DEPTH:
        raise UsageError(f"the state is nested more than {MAX_DEPTH} deep; flatten it")
    if type(tree) is int and not -(2**63) <= tree < 2**64:
        if numbers is None and tree.bit_length() > _MAX_PRINTED_BITS:
            raise UsageError(f"an integer in a key, set or config may have {_MAX_PRINTED_BITS} bits; use bytes")
        return [_BIG_INT, tree.to_bytes(tree.bit_length() // 8 + 1, "little", signed=True)]
    if tree is None or isinstance(tree, (str, int, float, bytes)):
        return tree
    if isinstance(tree, Tensor):
        assert numbers
        return _TENSOR, numbers[tree]  # Unlike a list, the cycle collector soon stops tracking it.
    if isinstance(tree, complex):
        return [_COMPLEX, tree.real, tree.imag]
    depth += 1
    if isinstance(tree, Typed):
        return [_TYPED, tree.kind, _flatten(tree.value, numbers, depth), _flatten(tree.meta, None, depth)]
    if isinstance(tree, Ranks):
        return [_RANKS, *[_flatten(child, numbers, depth) for child in tree.values]]
    if isinstance(tree, (list, tuple)):
        return [_COLLECTIONS.index(type(tree)), *[_flatten(child, numbers, depth) for child in tree]]
    if _hashes_collide(tree):
        raise UsageError(f"over {_MAX_EQUAL_HASHES} keys of a dict or set have the same hash; use text for them")
    keys = [_flatten(key, None, depth) for key in tree]
    if not isinstance(tree, dict):
        return [_COLLECTIONS.index(type(tree)), *keys]
    children = [_flatten(child, numbers, depth) for child in tree.values()]
    return [_DICT, *itertools.chain.from_iterable(zip(keys, children, strict=True))]


def _tree(value: object, tensors: list[Tensor] | None = None, depth: int = 0) -> Tree:
    """Undoes `_flatten`. `tensors` is None where no tensor may stand."""
    if value is None or isinstance(value, (str, int, float, bytes)):
        return value
    require(depth <= _MAX_STORED_DEPTH, _TOO_DEEP)
    code, *rest = typed(value, list)
    if natural(code) == _TENSOR:
        return (tensors or [])[natural(*rest)]
    if code == _BIG_INT:
        number = int.from_bytes(typed(rest[0], bytes), "little", signed=True)
        require(tensors is not None or number.bit_length() <= _MAX_PRINTED_BITS, "a key or setting is too large")
        return number
    if code == _COMPLEX:
        return complex(typed(rest[0], float), typed(rest[1], float))
    if code == _TYPED:
        kind, inner, meta = rest
        return Typed(typed(kind, str), _tree(inner, tensors, depth + 1), _tree(meta, None, depth + 1))
    if code in (_DICT, _SET, _FROZENSET):
        stored = rest[::2] if code == _DICT else rest
        keys = [key if type(key) is str else _tree(key, None, depth + 1) for key in stored]
        require(not _hashes_collide(keys), "too many of its keys have the same hash")
        if code != _DICT:
            return _COLLECTIONS[code](keys)
        return dict(zip(keys, [_tree(child, tensors, depth + 1) for child in rest[1::2]], strict=True))
    children = [_tree(child, tensors, depth + 1) for child in rest]
    if code == _RANKS:
        require(children, "a value for no rank")
        return Ranks(children)
    return _COLLECTIONS[code](children)


def _layout_row(tensor: Tensor) -> object:
    boxes = [
        (piece.blob.dtype,) if piece.shape == tensor.shape else (piece.blob.dtype, piece.start, piece.shape)
        for piece in tensor.pieces
    ]
    return tensor.dtype, tensor.shape, tensor.kind, tuple(boxes)


def _tensors(body: dict[str, Any], one_rank: bool) -> list[Tensor]:
    """Makes the tensors from the columns, once those agree with each other."""
    numbers = _column(body, "tensors", int)
    known = {number: _tensor_layout(row, one_rank) for number, row in enumerate(_column(body, "layouts", list))}
    layouts = [known[number] for number in numbers]
    names, stored = _column(body, "names", str), _column(body, "stored", bytes)
    metas, flaws = _column(body, "metas", list, type(None)), _column(body, "flaws", int, type(None))
    piece_count = sum(len(layout.pieces) for layout in layouts)
    is_even = len(layouts) == len(metas) and piece_count == len(names) == len(stored) == len(flaws)
    require(is_even, "its columns differ in length")
    require({None, 0, HAS_INF, HAS_NAN}.issuperset(flaws), "a piece has an unknown flaw")
    lengths = [piece.stored_length for layout in layouts for piece in layout.pieces]
    require(lengths == list(map(len, stored)), _WRONG_LENGTH)

    blobs = zip(names, stored, flaws, strict=True)
    tensors = []
    for layout, meta in zip(layouts, metas, strict=True):
        pieces = []
        for start, shape, dtype, size, _ in layout.pieces:
            name, data, flaw = next(blobs)
            pieces.append(Piece(start, shape, Blob(name, dtype, size, data, flaw)))
        parsed_meta = NO_META if meta is None else typed(_tree(meta), dict)
        tensors.append(Tensor(layout.dtype, layout.shape, layout.kind, tuple(pieces), parsed_meta))
    return tensors


def _column(body: dict[str, object], key: str, *types: type) -> list[Any]:
    """Returns a column of the body, once its items have those types."""
    column = typed(body[key], list)
    require(len(column) <= _MAX_ROWS, f"it has over {_MAX_ROWS:,} tensors or pieces")
    require(set(types).issuperset(map(type, column)), f"its column of {key} holds something else")
    return column


def _tensor_layout(row: list[Any], one_rank: bool) -> _TensorLayout:
    dtype, sizes, kind, box_rows = row
    require(dtype in ITEM_SIZES, "a tensor has an unknown dtype")
    shape = _shape(sizes)
    boxes = [_piece_layout(box_row, dtype, shape) for box_row in typed(box_rows, list)]
    require(one_rank or covers(boxes, shape), "a tensor's pieces do not cover it exactly")
    return _TensorLayout(dtype, shape, typed(kind, str), boxes)


def _piece_layout(row: object, tensor_dtype: str, whole: _Shape) -> _PieceLayout:
    dtype, *corners = typed(row, list)
    start, shape = map(_shape, corners) if corners else ((0,) * len(whole), whole)
    require(len(start) == len(shape) == len(whole), "a piece has other dimensions")
    limits = zip(start, shape, whole, strict=True)
    require(all(first + count <= end for first, count, end in limits), "a piece lies outside its tensor")
    if dtype != tensor_dtype:
        is_narrower = ITEM_SIZES[dtype] < ITEM_SIZES[tensor_dtype]
        require(tensor_dtype in FLOATS and dtype in FLOATS and is_narrower, "a piece has another dtype")
    size = math.prod(shape) * ITEM_SIZES[dtype]
    return _PieceLayout(start, shape, dtype, size, _stored_length(size))


def _shape(value: object) -> _Shape:
    shape = tuple(list_of(natural, value))
    require(len(shape) <= MAX_DIMENSIONS, "a tensor has too many dimensions")
    require(math.prod(filter(None, shape)) < 2**59, "a tensor is too large")
    return shape


def _stored_length(size: int) -> int:
    """Returns how long the `stored` of a blob of that size is."""
    return size if size <= INLINE_SIZE else -(-size // CHUNK_SIZE) * ID_SIZE


def covers(pieces: Sequence[Piece | _PieceLayout], shape: _Shape) -> bool:
    """Whether the pieces tile a tensor of that shape exactly. It takes linear time.

    They do if their signed corners cancel against the tensor's own.
    """
    if (len(pieces) == 1 and pieces[0].shape == shape) or 0 in shape:
        return True
    pieces = [piece for piece in pieces if 0 not in piece.shape]
    axes = [axis for axis, end in enumerate(shape) if any(piece.shape[axis] != end for piece in pieces)]
    require(len(axes) <= _MAX_SHARDED_DIMENSIONS, "a tensor is sharded along too many dimensions")
    if len(axes) == 1:
        # The usual case, in a fraction of the time: each piece begins where another ends.
        (axis,) = axes
        ends = sorted(piece.start[axis] + piece.shape[axis] for piece in pieces)
        return [*sorted(piece.start[axis] for piece in pieces), shape[axis]] == [0, *ends]
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, start, extent in [(-1, (0,) * len(shape), shape), *((1, p.start, p.shape) for p in pieces)]:
        for far in itertools.product((0, 1), repeat=len(axes)):
            corner = tuple(start[axis] + side * extent[axis] for axis, side in zip(axes, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())


def _file_row(file: File, numbers: dict[Tensor, int]) -> list[object]:
    name = file.rest[0].name if file.rest else ""
    rest = [[blob.size, blob.stored] for blob in file.rest]
    spans = [[span.offset, span.name, numbers[span.tensor]] for span in file.spans]
    return [file.path, file.mode, file.mtime, file.link, name, rest, spans]


def _file(row: object, tensors: list[Tensor]) -> File:
    path, mode, mtime, link, label, blob_rows, span_rows = typed(row, list)
    rest = tuple(
        Blob(typed(label, str), "uint8", natural(size), stored=typed(stored, bytes))
        for size, stored in typed(blob_rows, list)
    )
    require(all(len(blob.stored) == _stored_length(blob.size) for blob in rest), _WRONG_LENGTH)
    spans = [
        Span(natural(offset), typed(name, str), tensors[natural(number)])
        for offset, name, number in typed(span_rows, list)
    ]
    require(natural(mode) <= 0o777, "a file has more than permission bits in its mode")
    require(mtime is None or typed(mtime, int) < 2**63, "a file's time is out of range")
    require(link is None or (type(link) is str and not rest), "a link has bytes, or no text for its target")
    file = File(typed(path, str), rest, spans, mode, mtime, link)
    end = 0
    for span in spans:
        is_whole = [piece.shape for piece in span.tensor.pieces] == [span.tensor.shape]
        require(rest and is_whole and span.offset >= end, "a file's tensors overlap or are incomplete")
        end = span.offset + span.tensor.nbytes
    require(end <= file.size, "a tensor lies outside its file")
    return file
