"""Gives each array in a packed container a path and a tensor of its own again, for an export."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np

from casckpt._base.errors import DamagedError
from casckpt._files.catalog import NamedTensor
from casckpt._files.export.names import path_parts
from casckpt._files.values import Array, values
from casckpt._format.contents import (
    PACKED,
    Buffer,
    Contents,
    Fetcher,
    LiveBlob,
    Path,
    Ranks,
    Tensor,
    Tree,
    Typed,
    path_text,
    tensors_in,
)
from casckpt._state.restore.unpacking import Unpacker
from casckpt._state.tensor_reader import TensorReader


def with_arrays_unpacked(contents: Contents, fetcher: Fetcher, only: list[str] | None) -> Contents:
    """The new tensors' blobs have a `read`. A container that `only` cannot reach into stays as it is."""
    unpacker = Unpacker(cast(TensorReader, _Rows(fetcher)), lambda kind, meta: partial(_record, kind, meta))

    def visit(tree: Tree, path: Path) -> Tree:
        if isinstance(tree, Typed) and tree.kind == PACKED:
            if not _may_reach(only, path) or all(column.kind == "scalars" for column in tensors_in(tree)):
                return tree
            try:
                return cast(Tree, unpacker.plan(tree)())
            except (ValueError, TypeError, LookupError) as error:
                raise DamagedError(f"the container at {path_text(path)!r} is malformed: {error}") from error
        if isinstance(tree, dict):
            return {key: visit(child, (*path, key)) for key, child in tree.items()}
        if isinstance(tree, list | tuple):
            return type(tree)(visit(child, (*path, key)) for key, child in enumerate(tree))
        if isinstance(tree, Typed):
            return Typed(tree.kind, visit(tree.value, path), tree.meta)
        if isinstance(tree, Ranks):
            return Ranks([visit(value, path) for value in tree.values])
        return tree

    return replace(contents, tree=visit(contents.tree, ()))


def _may_reach(only: list[str] | None, path: Path) -> bool:
    if only is None or not path:
        return True
    for pattern in only:
        plain_start = re.split(r"[*?[]", pattern.strip().strip("./"))[0]
        wanted, here = (".".join(path_parts(text)) for text in (plain_start, path_text(path)))
        if here.startswith(wanted) or wanted.startswith(f"{here}."):
            return True
    return False


def _record(kind: str, meta: Tree, fields: dict[str, Any]) -> Typed:
    return Typed(kind, fields, {"class": meta.get("class")} if isinstance(meta, dict) else None)


class _Rows:
    """Stands in for a `TensorReader`, and gives a stack of arrays as one tensor for each."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    def want(self, column: Tensor) -> Callable[[], Array | list[Tensor]]:
        whole = cache(partial(self._read, column))
        return whole if column.kind == "scalars" else partial(_rows, column, whole)

    def _read(self, column: Tensor) -> Array:
        arrays = next(values([NamedTensor("", column)], self._fetcher))
        return np.frombuffer(b"".join(array.view(np.uint8).data for array in arrays), np.uint8)


def _rows(stack: Tensor, whole: Callable[[], Array]) -> list[Tensor]:
    count, shape = stack.shape[0], stack.shape[1:]
    if not stack.nbytes:
        raise ValueError("a stack of arrays is empty")
    row_size, kind = stack.nbytes // count, "numpy" if shape else "numpy.scalar"

    def read(row: int, offset: int, size: int) -> Buffer:
        return whole()[row * row_size + offset :][:size].data

    return [Tensor.whole(kind, shape, LiveBlob("", stack.dtype, row_size, partial(read, row))) for row in range(count)]
