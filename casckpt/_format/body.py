"""The large second part of a manifest: `Contents`, with chunk ids in place of bytes."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection

from casckpt._base.allocation import cycle_collector_paused
from casckpt._base.errors import UsageError
from casckpt._base.flaws import HAS_INF, HAS_NAN
from casckpt._format.contents import (
    CHUNK_SIZE,
    ID_SIZE,
    INLINE_SIZE,
    MAX_DEPTH,
    MAX_DIMENSIONS,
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
from casckpt._format.frame import Frame, natural, require, typed

# Format 1's collector frees nothing while there is a body that it cannot read. It would take chains for garbage.
BODY = Frame("manifest", b"CASCKPTM", 256 << 20, older_magic=b"CASCKPTm")

_LIST, _TUPLE, _SET, _FROZENSET, _DICT, _BIG_INT, _COMPLEX, _TENSOR, _TYPED, _RANKS = range(10)
_COLLECTIONS: tuple[Callable[[list[Tree]], Tree], ...] = (list, tuple, set, frozenset)
# Room for the nodes that merging ranks, and a tensor's own `meta`, add to a tree of the greatest depth.
_MAX_STORED_DEPTH = MAX_DEPTH + 10
_MAX_SHARDED_DIMENSIONS = 6
# Keys and configs get printed, and Python refuses to print an integer of over 4,300 digits.
_MAX_PRINTED_BITS = 8192
# Keys that hash alike take quadratic time to put in a dict.
_MAX_EQUAL_HASHES = 64


def seal_body(contents: Contents) -> bytes:
    tensors = contents.tensors()
    numbers = {tensor: number for number, tensor in enumerate(tensors)}
    body = {
        "tensors": tensors,
        "tree": _flatten(contents.tree, numbers),
        "rng": _flatten(contents.rng, numbers),
        "config": _flatten(contents.config, None),
        "files": [_file_row(file, numbers) for file in contents.files],
    }
    if contents.withheld:
        body["withheld"] = [file.withheld for file in contents.files]
    # One row at a time: thousands of them at once would set off the cycle collector.
    return BODY.seal(body, _tensor_row)


def parse_body(data: bytes, *, one_rank: bool = False) -> Contents:
    """With `one_rank`, tensors may lack the pieces that other ranks hold."""
    with cycle_collector_paused():
        return BODY.open(data, lambda value: _contents(typed(value, dict), one_rank))


def _collide(keys: Collection[Tree]) -> bool:
    return len(keys) > _MAX_EQUAL_HASHES and max(Counter(map(hash, keys)).values()) > _MAX_EQUAL_HASHES


def _flatten(tree: Tree, numbers: dict[Tensor, int] | None, depth: int = 0) -> object:
    """`numbers` is None where only plain values may stand: in keys, sets, `meta` and the config."""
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
        return [_TENSOR, numbers[tree]]
    if isinstance(tree, complex):
        return [_COMPLEX, tree.real, tree.imag]
    depth += 1
    if isinstance(tree, Typed):
        return [_TYPED, tree.kind, _flatten(tree.value, numbers, depth), _flatten(tree.meta, None, depth)]
    if isinstance(tree, Ranks):
        return [_RANKS, *[_flatten(child, numbers, depth) for child in tree.values]]
    if isinstance(tree, (list, tuple)):
        return [_COLLECTIONS.index(type(tree)), *[_flatten(child, numbers, depth) for child in tree]]
    if _collide(tree):
        raise UsageError(f"over {_MAX_EQUAL_HASHES} keys of a dict or set have the same hash; use text for them")
    keys = [_flatten(key, None, depth) for key in tree]
    if not isinstance(tree, dict):
        return [_COLLECTIONS.index(type(tree)), *keys]
    children = [_flatten(child, numbers, depth) for child in tree.values()]
    return [_DICT, *itertools.chain.from_iterable(zip(keys, children, strict=True))]


def _tree(value: object, tensors: list[Tensor] | None, depth: int = 0) -> Tree:
    if value is None or isinstance(value, (str, int, float, bytes)):
        return value
    require(depth <= _MAX_STORED_DEPTH, f"it is nested more than {MAX_DEPTH} deep")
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
        keys = [_tree(key, None, depth + 1) for key in (rest[::2] if code == _DICT else rest)]
        require(not _collide(keys), "too many of its keys have the same hash")
        if code != _DICT:
            return _COLLECTIONS[code](keys)
        return dict(zip(keys, [_tree(child, tensors, depth + 1) for child in rest[1::2]], strict=True))
    children = [_tree(child, tensors, depth + 1) for child in rest]
    if code == _RANKS:
        require(children, "a value for no rank")
        return Ranks(children)
    return _COLLECTIONS[code](children)


def _tensor_row(tensor: Tensor) -> list[object]:
    pieces = [
        [piece.blob.name, piece.blob.dtype, piece.blob.stored]
        + ([] if piece.shape == tensor.shape else [piece.start, piece.shape])
        + ([piece.blob.flaws] if piece.blob.flaws else [])
        for piece in tensor.pieces
    ]
    return [
        tensor.dtype,
        tensor.shape,
        tensor.kind,
        _flatten(tensor.meta, None) if tensor.meta else None,
        pieces,
    ]


def _tensor(row: object, one_rank: bool) -> Tensor:
    dtype, shape, kind, meta, piece_rows = typed(row, list)
    require(dtype in ITEM_SIZES, "a tensor has an unknown dtype")
    origin, shape = _whole(*typed(shape, list))
    pieces = []
    for name, stored_dtype, stored, *box in typed(piece_rows, list):
        flaws = natural(box.pop()) if len(box) % 2 else None
        require(flaws in (None, HAS_INF, HAS_NAN), "a piece has an unknown flaw")
        start, extent = origin, shape
        if box:
            start, extent = box
            require(len(typed(start, list)) == len(typed(extent, list)) == len(shape), "a piece has other dimensions")
            start, extent = _box(shape, *start, *extent)
        if stored_dtype != dtype:
            narrower = ITEM_SIZES[stored_dtype] < ITEM_SIZES[dtype]
            require(dtype in FLOATS and stored_dtype in FLOATS and narrower, "a piece has another dtype")
        size = math.prod(extent) * ITEM_SIZES[stored_dtype]
        pieces.append(Piece(start, extent, _blob(name, stored_dtype, size, stored, flaws)))
    require(one_rank or _covers(pieces, shape), "a tensor's pieces do not cover it exactly")
    return Tensor(dtype, shape, typed(kind, str), pieces, {} if meta is None else typed(_tree(meta, None), dict))


@functools.lru_cache(256, typed=True)
def _whole(*sizes: object) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The start and shape of a tensor's only piece. Thousands of tensors share a few shapes."""
    return (0,) * len(sizes), _shape(list(sizes))


@functools.lru_cache(1 << 14, typed=True)
def _box(whole: tuple[int, ...], *numbers: object) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The start and shape of a shard. Each rank has the same few in all its tensors."""
    start, extent = _shape(list(numbers[: len(whole)])), _shape(list(numbers[len(whole) :]))
    limits = zip(start, extent, whole, strict=True)
    require(all(first + count <= end for first, count, end in limits), "a piece lies outside its tensor")
    return start, extent


def _shape(value: object) -> tuple[int, ...]:
    shape = tuple(map(natural, typed(value, list)))
    require(len(shape) <= MAX_DIMENSIONS, "a tensor has too many dimensions")
    require(math.prod(filter(None, shape)) < 2**59, "a tensor is too large")
    return shape


def _blob(name: object, dtype: str, size: int, stored: object, flaws: int | None = None) -> Blob:
    expected = size if size <= INLINE_SIZE else -(-size // CHUNK_SIZE) * ID_SIZE
    stored = typed(stored, bytes)
    require(len(stored) == expected, "a size and its chunks disagree")
    return Blob(typed(name, str), dtype, size, None, stored, flaws)


def _covers(pieces: list[Piece], shape: tuple[int, ...]) -> bool:
    """Boxes tile the whole exactly if their signed corners cancel against its own. Linear in the pieces."""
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
    rest = file.rest and [file.rest.name, file.rest.size, file.rest.stored]
    spans = [[span.offset, span.name, numbers[span.tensor]] for span in file.spans]
    return [file.path, file.executable, rest, spans]


def _file(row: object, tensors: list[Tensor]) -> File:
    path, executable, rest, span_rows = typed(row, list)
    spans = [
        Span(natural(offset), typed(name, str), tensors[natural(number)])
        for offset, name, number in typed(span_rows, list)
    ]
    blob = None if rest is None else _blob(rest[0], "uint8", natural(rest[1]), rest[2])
    file = File(typed(path, str), blob, spans, typed(executable, bool))
    end = 0
    for span in spans:
        whole = [piece.shape for piece in span.tensor.pieces] == [span.tensor.shape]
        require(blob and whole and span.offset >= end, "a file's tensors overlap or are incomplete")
        end = span.offset + span.tensor.nbytes
    require(end <= file.size, "a tensor lies outside its file")
    return file


def _contents(value: dict[str, object], one_rank: bool) -> Contents:
    tensors = [_tensor(row, one_rank) for row in typed(value["tensors"], list)]
    files = [_file(row, tensors) for row in typed(value["files"], list)]
    if "withheld" in value:
        for file, bits in zip(files, typed(value["withheld"], list), strict=True):
            file.withheld = natural(bits) & 0o077
    return Contents(_tree(value["tree"], tensors), files, _tree(value["rng"], tensors), _tree(value["config"], None))
