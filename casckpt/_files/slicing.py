"""Works out which chunks a numpy-style index touches, and which of its elements each of them holds."""

import operator
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, SupportsIndex

import numpy as np
from numpy.lib.stride_tricks import as_strided

from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._files.formats.layout import contiguous_strides
from casckpt._files.values import Array, cast
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, INLINE_SIZE, Blob, Buffer
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype


class BadIndexError(UsageError, IndexError):
    """An index lies outside a lazy tensor."""


class ChunkSlice(NamedTuple):
    """Some of a slice's elements, which all lie in chunk `number` of `blob`."""

    out: Array
    blob: Blob
    number: int
    start: int
    """Within that chunk. Like `strides`, it counts elements."""
    strides: tuple[int, ...]

    @property
    def chunk_id(self) -> bytes:
        """The id of its chunk. It is empty for a blob that is in the manifest."""
        start = self.number * ID_SIZE
        return self.blob.stored[start : start + ID_SIZE] if self.blob.size > INLINE_SIZE else b""

    @property
    def chunk_size(self) -> int:
        return min(CHUNK_SIZE, self.blob.size - self.number * CHUNK_SIZE)

    def fill(self, plain: Buffer) -> None:
        """Copies its elements from the chunk's bytes into `out`."""
        width = ITEM_SIZES[self.blob.dtype]
        # `as_strided` knows only numpy's own dtypes, and checks no bounds.
        elements = np.frombuffer(plain, f"V{width}", self.chunk_size // width)[self.start :]
        taken = as_strided(elements, self.out.shape, [stride * width for stride in self.strides])
        self.out[...] = cast(taken.view(numpy_dtype(self.blob.dtype)), self.out.dtype.name)


def select(entry: NamedTensor, index: object) -> tuple[Array, list[ChunkSlice]]:
    """Returns an unfilled array for `entry[index]`, and the parts that fill it."""
    items: Sequence[object] = index if isinstance(index, tuple) else (index,)
    dtype = numpy_dtype(entry.tensor.dtype)
    if not items or not _is_several(items[0]):
        ranges, shape = _ranges(items, entry)
        values = np.empty(shape, dtype)
        return values, list(_parts(entry, ranges, values))
    rows = np.asarray(items[0])
    if rows.size and rows.dtype.kind not in "iu":
        raise _unsupported(items[0])
    values = np.empty((rows.size, *_ranges((slice(0), *items[1:]), entry)[1][1:]), dtype)
    parts: list[ChunkSlice] = []
    for at, row in enumerate(rows.flat):
        parts += _parts(entry, _ranges((row, *items[1:]), entry)[0], values[at, ...])
    return values.reshape(rows.shape + values.shape[1:]), parts


def _is_several(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _view(array: Array, slices: Sequence[slice]) -> Array:
    """Returns a view of those slices. The dots make it one even of an array without axes."""
    index: tuple[slice | EllipsisType, ...] = (*slices, ...)
    return array[index]


def _unsupported(item: object) -> UsageError:
    return UsageError(
        "a lazy tensor takes integers, slices, None and ..., and a list of rows as its first index, "
        f"not {item!r:.100}; read a slice, and index that"
    )


def _ranges(items: Sequence[object], entry: NamedTensor) -> tuple[list[range], list[int]]:
    """Returns the positions taken along each axis, and the shape of the result."""
    spare = len(entry.shape) - sum(item is not None and item is not ... for item in items)
    dots = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if spare < 0 or dots[1:]:
        raise BadIndexError(f"too many indices for {entry.path!r}, which has shape {entry.shape}")
    ranges: list[range] = []
    shape = []
    for item in (*items[: dots[0]], *[slice(None)] * spare, *items[dots[0] + 1 :]):
        if item is None:
            shape.append(1)
            continue
        size = entry.shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(range(size)[item])
            shape.append(len(ranges[-1]))
        elif not isinstance(item, SupportsIndex) or isinstance(item, bool | np.bool_) or _is_several(item):
            raise _unsupported(item)
        elif -size <= (at := operator.index(item)) < size:
            ranges.append(range(at % size, at % size + 1))
        else:
            raise BadIndexError(f"index {at} is outside axis {len(ranges)} of {entry.path!r}, of shape {entry.shape}")
    return ranges, shape


def _parts(entry: NamedTensor, ranges: list[range], values: Array) -> Iterator[ChunkSlice]:
    """Yields the parts that fill `values` with the box that the ranges take from the tensor."""
    # A backward slice is read forward, into a mirrored view.
    mirror = [slice(None, None, -1 if taken.step < 0 else 1) for taken in ranges]
    out = _view(values.reshape([len(taken) for taken in ranges]), mirror)
    ranges = [taken[side] for taken, side in zip(ranges, mirror, strict=True)]
    view = entry.view
    for piece in entry.tensor.pieces:
        corner, shape = ((0,) * len(ranges), view.shape) if view else (piece.start, piece.shape)
        start, strides = (view.start, view.strides) if view else (0, contiguous_strides(shape))
        inside, steps = [], []
        for taken, first, size, stride in zip(ranges, corner, shape, strides, strict=True):
            inside.append(slice(bisect_left(taken, first), bisect_left(taken, first + size)))
            within = taken[inside[-1]]
            start += (within.start - first) * stride
            steps.append(within.step * stride if len(within) > 1 else 0)
        if (place := _view(out, inside)).size:
            yield from _by_chunk(place, piece.blob, start, tuple(steps))


def _by_chunk(whole: Array, blob: Blob, first: int, strides: tuple[int, ...]) -> Iterator[ChunkSlice]:
    """Cuts a strided box at the ends of chunks, always across the axis with the widest stride."""
    per_chunk = CHUNK_SIZE // ITEM_SIZES[blob.dtype]
    boxes = [(whole, first)]
    while boxes:
        out, start = boxes.pop()
        number, within = divmod(start, per_chunk)
        reach = sum((size - 1) * stride for size, stride in zip(out.shape, strides, strict=True))
        if (excess := within + reach + 1 - per_chunk) <= 0:
            yield ChunkSlice(out, blob, number, within, strides)
            continue
        stride, axis = max((stride, axis) for axis, stride in enumerate(strides) if out.shape[axis] > 1)
        fitting = max(1, out.shape[axis] + -excess // stride)
        head, tail = np.split(out, [fitting], axis)
        boxes += [(tail, start + fitting * stride), (head, start)]
