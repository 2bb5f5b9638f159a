"""How rank 0 checks a step's tables without reading them all.

Each rank sends an outline of its table. Whether tables can be merged depends only on their structure, so one sample of
each structure is merged for real. Whether the shards cover their tensors is told by a sum.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from blake3 import blake3

from casckpt._format.contents import Contents, Path, Tensor, Tree, Typed, leaves
from casckpt._format.merge import is_sharded
from casckpt._format.tables import Shape
from casckpt._store.history.health import flaw_of

MODULUS = 2**61 - 1


class Outline(NamedTuple):
    """Two hashes that stand for one rank's table."""

    structure: bytes
    """A hash of the tree's keys and types, and of its tensors' flaws."""
    coverage: int
    """A hash of its shards' boxes, which adds up over the ranks."""


def outline_of(contents: Contents) -> Outline:
    flawed_files = [(file.path, span.name) for file in contents.files for span in file.spans if flaw_of(span.tensor)]
    structure = ascii([*_structure(contents.tree), flawed_files])
    boxes = ((path, piece.start, piece.shape) for path, tensor in _sharded(contents) for piece in tensor.pieces)
    return Outline(
        blake3(structure.encode()).digest(16),
        sum(path_hash(path) * box_hash(start, shape) for path, start, shape in boxes) % MODULUS,
    )


def samples_among(outlines: list[Outline]) -> list[int]:
    """Returns rank 0, and the lowest other rank with each structure."""
    lowest: dict[bytes, int] = {}
    for rank, outline in enumerate(outlines[1:], 1):
        lowest.setdefault(outline.structure, rank)
    return [0, *lowest.values()]


def is_tiled(outlines: list[Outline], samples: Contents) -> bool:
    """Returns whether the ranks' shards cover each tensor exactly once. `samples` is the merge of the samples."""
    shapes = {path: tensor.shape for path, tensor in _sharded(samples)}  # Once, even if the samples differ there.
    wholes = sum(path_hash(path) * box_hash((0,) * len(shape), shape) for path, shape in shapes.items())
    return (sum(outline.coverage for outline in outlines) - wholes) % MODULUS == 0


def _structure(tree: Tree) -> Iterator[object]:
    """Yields all of a tree that decides whether it can be merged with another, and whether it is healthy."""
    if isinstance(tree, Tensor):
        yield (tree.dtype, tree.shape if is_sharded(tree) else None, flaw_of(tree))
    elif isinstance(tree, Typed):
        yield tree.kind
        yield from _structure(tree.value)
    elif isinstance(tree, dict | list | tuple):
        children = tree.values() if isinstance(tree, dict) else tree
        yield type(tree).__name__
        # Plain items, such as a loader's positions, may differ in number without any effect on merging.
        if any(isinstance(child, Tensor | Typed | dict | list | tuple) for child in children):
            yield list(tree) if isinstance(tree, dict) else len(tree)
            for child in children:
                yield from _structure(child)
        elif isinstance(tree, dict):
            yield sorted(map(ascii, tree))
    else:
        yield None


def _sharded(contents: Contents) -> Iterator[tuple[Path, Tensor]]:
    return ((path, leaf) for path, leaf in leaves(contents.tree) if isinstance(leaf, Tensor) and is_sharded(leaf))


def path_hash(path: Path) -> int:
    return _hash(ascii(path))


def box_hash(start: Shape, shape: Shape) -> int:
    """Returns the sum of the hashes of its signed corners. Where two boxes touch, their corners cancel."""
    sides = (_hash(axis, start[axis] + size) - _hash(axis, start[axis]) for axis, size in enumerate(shape))
    return math.prod(sides)


@functools.lru_cache(1 << 14, typed=True)
def _hash(*values: object) -> int:
    return int.from_bytes(blake3(ascii(values).encode()).digest(8), "little")
