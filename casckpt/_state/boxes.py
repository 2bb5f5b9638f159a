"""Rectangular parts of a tensor."""

import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple

Shape = tuple[int, ...]


def outermost_first(strides: Sequence[int]) -> list[int]:
    """Returns an array's dimensions in the order that they have in memory."""
    return sorted(range(len(strides)), key=lambda dimension: -strides[dimension])


class Box(NamedTuple):
    """A rectangular part of a tensor: the index of its first element, and its size in each dimension."""

    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        """Returns the box that covers a tensor of that shape."""
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slices(self, origin: Shape | None = None) -> tuple[slice | EllipsisType, ...]:
        """Selects the box, always as a view, from an array whose first element is at `origin`."""
        starts = [a - b for a, b in zip(self.start, origin, strict=True)] if origin else self.start
        return (*(slice(start, start + size) for start, size in zip(starts, self.shape, strict=True)), ...)

    def overlap(self, other: "Box") -> "Box | None":
        """Returns the part that lies in both boxes, if there is one."""
        start = tuple(map(max, self.start, other.start))
        ends = (min(a + n, b + m) for a, n, b, m in zip(*self, *other, strict=True))
        shape = tuple(end - first for first, end in zip(start, ends, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def position(self, point: Shape) -> int:
        """Returns how many of the box's elements precede `point` in C order."""
        position = 0
        for coordinate, start, size in zip(point, *self, strict=True):
            position = position * size + coordinate - start
        return position

    def run(self, first: int, end: int) -> Iterator["Box"]:
        """Yields the few boxes that hold, in order, this one's elements from `first` up to `end` in C order."""
        if not self.shape:
            yield self
            return
        inner = Box(self.start[1:], self.shape[1:])
        while first < end:
            row, within = divmod(first, inner.size)
            rows = 0 if within else (end - first) // inner.size
            count = rows * inner.size or min(end - first, inner.size - within)
            for part in [inner] if rows else inner.run(within, within + count):
                yield Box((self.start[0] + row, *part.start), (rows or 1, *part.shape))
            first += count
