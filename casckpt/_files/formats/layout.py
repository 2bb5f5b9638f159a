"""Describes where a file's tensors and its other bytes lie, and reads ranges of them."""

import bisect
import io
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

from casckpt._format.contents import MAX_DIMENSIONS, Read, Span, Tensor, Tree
from casckpt._format.moments import MOMENT

MAX_HEADER = 32 << 20
"""A file whose header or pickle is longer is kept as plain bytes."""
LONGEST_NAME = 1024
"""Of a value or a class in a pickle."""


class CutShortError(ValueError):
    """The file begins as one of a known format, and ends too soon."""


class ByteRange(NamedTuple):
    offset: int
    size: int


class StridedView(NamedTuple):
    """A tensor laid over a flat buffer. `start` and `strides` count elements."""

    name: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == packed for size, stride, packed in steps)

    def fits(self, elements: int) -> bool:
        """Returns whether the view is well formed, and lies within a buffer of so many elements."""
        if not (is_shape(self.shape) and _are_counts(self.strides) and _are_counts((self.start,))):
            return False
        if len(self.shape) != len(self.strides):
            return False
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 in self.shape or self.start + reach < elements


def span_at(offset: int, name: str, dtype: str, shape: tuple[int, ...], **meta: Any) -> Span:
    """Describes a tensor that was found in C order at a byte offset. It has no pieces yet.

    In its `meta`, `tied` lists further names for the same tensor. `views` says that it is only a buffer, and lists
    the tensors laid over it, each as the fields of a `StridedView`. `attributes` has those of its names that are
    in no state dict, and `unread` names the file's tensors of an unknown type.
    """
    return Span(offset, name, Tensor(dtype, shape, "file", [], {key: value for key, value in meta.items() if value}))


def with_meta(span: Span, **meta: Any) -> Span:
    return replace(span, tensor=replace(span.tensor, meta={**span.tensor.meta, **meta}))


def as_moment(span: Span) -> Span:
    """Returns the span, marked as one of an optimizer's moments."""
    return with_meta(span, **{MOMENT: True})


def names_of(span: Span) -> list[str]:
    meta: Any = span.tensor.meta
    return [span.name, *meta.get("tied", ()), *(view[0] for view in meta.get("views", ()))]


def extents_of(spans: Iterable[Span[Any]]) -> list[ByteRange]:
    return [ByteRange(span.offset, span.tensor.nbytes) for span in spans]


def tensor_at(offset: int, dtype: str, view: StridedView, kind: str) -> Tensor:
    """Returns a tensor for a file's tree. In place of pieces it has its first element's offset, and its strides."""
    return Tensor(dtype, view.shape, kind, [], {"offset": offset, "strides": view.strides})


@dataclass
class Parsed:
    """What a parser found in one file."""

    spans: list[Span] = field(default_factory=list)
    tree: Tree = None
    """What the file's own loader would give, with tensors from `tensor_at`."""
    classes: set[str] = field(default_factory=set)
    """The classes whose objects the tree has as plain values."""

    def add(self, span: Span, kind: str) -> Tensor:
        """Notes a tensor, and returns its node for the tree. For a format where no two tensors share their bytes."""
        self.spans.append(span)
        shape = span.tensor.shape
        views: Any = span.tensor.meta.get("views", [(span.name, 0, shape, contiguous_strides(shape))])
        return tensor_at(span.offset, span.tensor.dtype, StridedView(*views[0]), kind)


class Segments:
    """Finds a range of bytes among segments that follow each other."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1]

    def covering(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Yields each segment that the range touches: its number, and the offset and size of the range within it."""
        end = min(offset + size, self.size)
        while offset < end:
            number = bisect.bisect_right(self._starts, offset) - 1
            taken = min(end, self._starts[number + 1]) - offset
            yield number, offset - self._starts[number], taken
            offset += taken


def reader(file: IO[bytes]) -> Read:
    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    return read


def joined(segments: list[tuple[int, Read]]) -> Read:
    """Reads several runs of bytes as one. Each is given as its size and its reader."""
    layout = Segments(size for size, _ in segments)
    return lambda offset, size: b"".join(segments[n][1](at, count) for n, at, count in layout.covering(offset, size))


def shifted(read: Read, start: int) -> Read:
    """Reads from `start` on."""
    return lambda offset, size: read(start + offset, size)


class RangeFile(io.BytesIO):
    """A read-only file of `size` bytes, which `read_at(offset, size)` supplies."""

    def __init__(self, read_at: Read, size: int) -> None:
        self._read_at, self._size, self._position = read_at, size, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        self._position += size
        return bytes(self._read_at(self._position - size, size)) if size else b""


def is_shape(value: Any) -> bool:
    """Returns whether a manifest can hold this shape. Even an empty tensor's other sizes must not be huge."""
    return _are_counts(value) and math.prod(filter(None, value)) < 1 << 59


def _are_counts(value: object) -> bool:
    return (
        type(value) is tuple
        and len(value) <= MAX_DIMENSIONS
        and all(type(size) is int and 0 <= size < 1 << 63 for size in value)
    )


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def gaps(extents: Iterable[ByteRange], size: int) -> list[ByteRange]:
    """Returns the parts of `size` bytes that no extent covers. Raises `ValueError` if extents are out of order."""
    found, position = [], 0
    for offset, length in (*extents, ByteRange(size, 0)):
        if offset < position:
            raise ValueError("tensors overlap, or lie outside the file")
        if offset > position:
            found.append(ByteRange(position, offset - position))
        position = offset + length
    return found
