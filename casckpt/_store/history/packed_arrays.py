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
from casckpt._files.formats.layout import shifted
from casckpt._files.values import Array, values
from casckpt._format.contents import (
    PACKED,
    Contents,
    Fetcher,
    LiveBlob,
    Path,
    Read,
    Tensor,
    Tree,
    Typed,
    map_nodes,
    path_text,
    tensors_in,
)
from casckpt._state.restore.unpacking import Unpacker
from casckpt._state.tensor_reader import TensorReader


def with_arrays_unpacked(contents: Contents, fetcher: Fetcher, only: list[str]) -> Contents:
    """Unpacks each container of arrays that the patterns, if any, may reach into. The arrays are read on demand."""
    unpacker = Unpacker(cast(TensorReader, _RowReader(fetcher)), lambda kind, meta: partial(_record, kind, meta))

    def unpack(path: Path, node: Tree) -> Tree:
        is_wanted = isinstance(node, Typed) and node.kind == PACKED and _may_reach(only, path)
        if not is_wanted or all(column.kind == "scalars" for column in tensors_in(node)):
            return node
        try:
            return cast(Tree, unpacker.plan(cast(Typed, node))())
        except (ValueError, TypeError, LookupError) as error:
            raise DamagedError(f"the container at {path_text(path)!r} is malformed: {error}") from error

    return replace(contents, tree=map_nodes(contents.tree, unpack))


def _may_reach(only: list[str], path: Path) -> bool:
    """Compares the path with each pattern up to its first wildcard."""
    here = ".".join(path_parts(path_text(path)))
    starts = (".".join(path_parts(re.split(r"[*?[]", pattern.strip("./"))[0])) for pattern in only)
    return not only or not path or any(here.startswith(start) or start.startswith(f"{here}.") for start in starts)


def _record(kind: str, meta: Tree, fields: dict[str, Any]) -> Typed:
    return Typed(kind, fields, {"class": meta.get("class")} if isinstance(meta, dict) else None)


class _RowReader:
    """Stands in for a `TensorReader`, and gives a stack of arrays as one tensor for each."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    def want(self, column: Tensor) -> Callable[[], Array | list[Tensor]]:
        @cache
        def whole() -> Array:
            arrays = next(values([NamedTensor("", column)], self._fetcher))
            return np.frombuffer(b"".join(array.view(np.uint8).data for array in arrays), np.uint8)

        return whole if column.kind == "scalars" else partial(_rows, column, lambda at, size: whole()[at:][:size].data)


def _rows(stack: Tensor, read: Read) -> list[Tensor]:
    if not stack.nbytes:
        raise ValueError("a stack of arrays is empty")
    size, shape = stack.nbytes // stack.shape[0], stack.shape[1:]
    blobs = (LiveBlob("", stack.dtype, size, shifted(read, start)) for start in range(0, stack.nbytes, size))
    return [Tensor.whole("numpy" if shape else "numpy.scalar", shape, blob) for blob in blobs]
