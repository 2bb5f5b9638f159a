"""Makes a large container again from the columns that `save.packing` wrote."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from casckpt._format.contents import Tensor, Tree, Typed
from casckpt._format.frame import require, typed, unpack
from casckpt._state.tensor_reader import TensorReader

Column = Callable[[], list[Any]]
"""Gives the values of one column, once its tensors are fetched."""
Maker = Callable[[dict[str, object]], object]

_CONTAINERS: dict[Tree, Callable[[Any], object]] = {kind.__name__: kind for kind in (list, tuple, dict, set, frozenset)}


class Unpacker:
    """Plans packed containers. `maker` takes a record's kind and `meta`, and may give what makes one from fields."""

    def __init__(self, reader: TensorReader, maker: Callable[[str, Tree], Maker | None]) -> None:
        self._reader, self._maker = reader, maker
        self._stacks: dict[Tensor, Column] = {}

    def plan(self, packed: Typed) -> Callable[[], object]:
        """Plans one packed container."""
        kind, nodes = _CONTAINERS[packed.meta], typed(packed.value, list)
        first, *rest = map(self._column, nodes)
        if kind is list:
            return first
        # Keys other than scalars could be chosen to hash alike, and take quadratic time.
        require(kind is tuple or typed(nodes[0], Tensor).kind == "scalars", "packed keys have to be scalars")
        if kind is dict:
            (values,) = rest
            return lambda: dict(zip(first(), values(), strict=True))
        return lambda: kind(first())

    def _column(self, node: Tree) -> Column:
        """Plans a column of any kind."""
        if isinstance(node, Tensor):
            take = self._reader.want(node)
            if node.kind == "scalars":
                return lambda: typed(unpack(take().tobytes()), list)
            return lambda: list(take())
        node = typed(node, Typed)
        if node.kind == "rows":
            return self._rows(node.value)
        if node.kind == "records":
            fields, make = self._column(node.value), self._maker(typed(node.meta, dict)["kind"], node.meta)
            return (lambda: list(map(make, fields()))) if make else fields
        head, *rest = typed(node.value, list)
        numbers = self._column(head)
        if node.kind == "picked":
            stack = self._stack(typed(rest[0], Tensor))
            return lambda: list(map(stack().__getitem__, numbers()))
        parts = list(map(self._column, rest))
        if node.kind == "mixed":
            return lambda: _mixed(numbers(), parts)
        require(node.kind == "runs" and node.meta in ("list", "tuple", "dict"), "a column is of an unknown kind")
        return functools.partial(_runs, _CONTAINERS[node.meta], numbers, parts[0])

    def _stack(self, tensor: Tensor) -> Column:
        if tensor not in self._stacks:
            self._stacks[tensor] = functools.cache(self._column(tensor))
        return self._stacks[tensor]

    def _rows(self, places: Tree) -> Column:
        if not isinstance(places, dict | list | tuple):
            raise TypeError("rows need columns")
        columns = list(map(self._column, places.values() if isinstance(places, dict) else places))

        def make() -> list[Any]:
            rows = zip(*[column() for column in columns], strict=True)
            if isinstance(places, dict):
                return list(map(dict, map(zip, itertools.repeat(list(places)), rows)))
            return list(map(list, rows)) if isinstance(places, list) else list(rows)

        return make


def _mixed(choices: list[int], parts: list[Column]) -> list[Any]:
    """Returns, for each choice, the next value of the column with that number."""
    remaining = [iter(part()) for part in parts]
    items = list(map(next, map(remaining.__getitem__, choices)))
    require(len(items) == len(choices), "a column is too short")
    return items


def _runs(kind: Callable[[Any], object], read_lengths: Column, read_items: Column) -> list[Any]:
    """Cuts a column of items into containers of the given lengths."""
    lengths, items = read_lengths(), read_items()
    require(sum(lengths) == len(items) and not (items and kind is dict), "runs do not add up to their column")
    return list(map(kind, map(itertools.islice, itertools.repeat(iter(items)), lengths)))
