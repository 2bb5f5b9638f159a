"""Stores a large container column by column, so that no Python code runs for each item.

A **column** holds the values that many items have in the same place. docs/contributing/format.md lists the
kinds of columns, and `restore.unpacking` reads them.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import msgpack
import numpy as np

from casckpt._base.tokens import holds_token
from casckpt._format.contents import PACKED, LiveBlob, Tensor, Tree, Typed
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._state.classes import is_namedtuple
from casckpt._state.frameworks.numpy import ArraySource

CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
FEWEST_ITEMS = 1024
_DEEPEST_COLUMN = 12
ADDED_DEPTH = 2 * _DEEPEST_COLUMN + 6
"""The most levels of the tree that a packed container takes."""
_WIDEST_ROW = _MOST_GROUPS = 64
# A larger array is better stored alone: it is then stored once, however far it moves between saves.
_LARGEST_STACKED = 4096
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})

AsRecord = Callable[[object], dict[str, Tree] | None]
"""Returns the `meta` for a column of such items, or None if an item is more than its fields."""


class _Irregular(Exception):
    """The container has to be stored item by item."""


def pack(container: Collection[object], name: str, as_record: AsRecord) -> Typed | None:
    """Returns the container as columns, or None if its items are too irregular for that."""
    # Arrays under keys have names that people select and export them by.
    packer = _Packer(name, as_record, stacks_arrays=not isinstance(container, dict))
    try:
        if isinstance(container, list | tuple):
            columns = [packer.column(container, 0)]
        else:
            keys = list(container)
            columns = [packer.scalars(keys, set(map(type, keys)))]
            if isinstance(container, dict):
                columns.append(packer.column(list(container.values()), 0))
    except _Irregular:
        return None
    packer.finish()
    return Typed(PACKED, columns, type(container).__name__)


class _Stack:
    """The arrays of one dtype and shape in all columns. Each is there once, so that ties are kept."""

    def __init__(self) -> None:
        self.arrays: dict[int, np.ndarray] = {}
        self.waiting: list[tuple[list[Tree], list[int]]] = []
        """The value of each column that picks from it, which `finish` fills, and the `id`s of its arrays."""


class _Packer:
    """Makes the columns of one container. Each method raises `_Irregular` for what no column can hold."""

    def __init__(self, name: str, as_record: AsRecord, stacks_arrays: bool) -> None:
        self._name, self._as_record, self._stacks_arrays = name, as_record, stacks_arrays
        self._stacks: dict[tuple[np.dtype[Any], tuple[int, ...]], _Stack] = {}

    def column(self, items: Sequence[Any], depth: int) -> Tree:
        """Returns the column for any items."""
        kinds = set(map(type, items))
        if kinds <= _SCALARS:
            return self.scalars(items, kinds)
        if depth >= _DEEPEST_COLUMN:
            raise _Irregular
        if len(kinds) > 1:
            return self._mixed(items, list(map(type, items)), depth)
        kind = kinds.pop()
        if kind is tuple or kind is list:
            return self._sequences(items, depth)
        if kind is dict:
            return self._dicts(items, depth)
        if kind is np.ndarray:
            return self._arrays(items, depth)
        if issubclass(kind, np.number | np.bool_) and items[0].dtype.name in ITEM_SIZES:
            return self._stacked(np.array(items, kind))
        return self._records(items, depth)

    def scalars(self, items: Sequence[object], kinds: set[type]) -> Tensor:
        """Returns a column of scalars, whose types are `kinds`, as one msgpack array."""
        if not kinds <= _SCALARS:
            raise _Irregular
        try:
            data = msgpack.packb(items, unicode_errors="surrogatepass")
        except OverflowError:
            raise _Irregular from None
        if (str in kinds or bytes in kinds) and holds_token(data):
            raise _Irregular
        return self._tensor("scalars", np.frombuffer(data, np.uint8))

    def _numbers(self, numbers: Sequence[int]) -> Tensor:
        return self.scalars(numbers, {int})

    def _tensor(self, kind: str, array: np.ndarray, **meta: Tree) -> Tensor:
        blob = LiveBlob(self._name, array.dtype.name, array.nbytes, ArraySource(array))
        return Tensor.whole(kind, array.shape, blob, meta)

    def _stacked(self, array: np.ndarray) -> Tensor:
        return self._tensor("numpy", array, stacked=True)

    def _mixed(self, items: Sequence[object], labels: Sequence[Hashable], depth: int) -> Tree:
        """Makes one column for the items of each label, and one that says where each item went."""
        groups = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        if len(groups) > _MOST_GROUPS:
            raise _Irregular
        choices = list(map(groups.__getitem__, labels))
        chosen = np.array(choices)
        parts = (list(itertools.compress(items, (chosen == number).tolist())) for number in groups.values())
        return Typed("mixed", [self._numbers(choices), *(self.column(part, depth + 1) for part in parts)])

    def _places(self, rows: Sequence[Any], keys: Collection[object], depth: int) -> list[Tree]:
        """Makes a column for each key or position in the rows."""
        return [self.column(list(map(operator.itemgetter(key), rows)), depth + 1) for key in keys]

    def _sequences(self, rows: Sequence[Any], depth: int) -> Tree:
        lengths, kind = list(map(len, rows)), type(rows[0])
        if 0 < lengths[0] <= _WIDEST_ROW and lengths.count(lengths[0]) == len(rows):
            return Typed("rows", kind(self._places(rows, range(lengths[0]), depth)))
        # A list that is met twice may be part of a cycle, which flattening would multiply.
        if kind is list and len(set(map(id, rows))) < len(rows):
            raise _Irregular
        flat = list(itertools.chain.from_iterable(rows))
        return Typed("runs", [self._numbers(lengths), self.column(flat, depth + 1)], kind.__name__)

    def _dicts(self, rows: Sequence[dict[Any, object]], depth: int) -> Tree:
        layouts = list(map(tuple, rows))
        keys = layouts[0]
        if layouts.count(keys) < len(rows):
            return self._mixed(rows, layouts, depth)
        if not keys:
            return Typed("runs", [self._numbers([0] * len(rows)), self._numbers([])], "dict")
        if len(keys) > _WIDEST_ROW or set(map(type, itertools.chain.from_iterable(layouts))) != {str}:
            raise _Irregular
        if holds_token("\n".join(keys).encode(errors="replace")):
            raise _Irregular
        return Typed("rows", dict(zip(keys, self._places(rows, keys, depth), strict=True)))

    def _records(self, items: Sequence[Any], depth: int) -> Tree:
        first = items[0]
        meta = self._as_record(first)
        if not meta:
            raise _Irregular
        if is_namedtuple(type(first)) and first:
            columns = self._places(items, range(len(first)), depth + 1)
            return Typed("records", Typed("rows", dict(zip(first._fields, columns, strict=True))), meta)
        if not hasattr(first, "__dict__") or len(set(map(id, items))) < len(items):
            raise _Irregular
        return Typed("records", self._dicts(list(map(vars, items)), depth + 1), meta)

    def _arrays(self, arrays: Sequence[np.ndarray], depth: int) -> Tree:
        """Returns a column that picks from a stack of arrays. It is empty until `finish`."""
        first = arrays[0]
        forms = list(map(operator.attrgetter("dtype", "shape"), arrays))
        if forms.count(forms[0]) < len(forms):
            return self._mixed(arrays, forms, depth)
        is_small = first.ndim and 0 < first.nbytes <= _LARGEST_STACKED
        if not (self._stacks_arrays and is_small and first.dtype.name in ITEM_SIZES):
            raise _Irregular
        # Stacking would lose any other order of dimensions.
        if first.ndim > 1 and not all(map(operator.attrgetter("flags.c_contiguous"), arrays)):
            raise _Irregular
        stack = self._stacks.setdefault(forms[0], _Stack())
        ids = list(map(id, arrays))
        value: list[Tree] = []
        stack.arrays.update(zip(ids, arrays, strict=True))
        stack.waiting.append((value, ids))
        return Typed("picked", value)

    def finish(self) -> None:
        """Joins each stack's arrays into one tensor, and completes the columns that pick from it."""
        for (dtype, shape), stack in self._stacks.items():
            tensor = self._stacked(np.concatenate(list(stack.arrays.values()), dtype=dtype).reshape(-1, *shape))
            rows = dict(zip(stack.arrays, itertools.count()))
            for value, ids in stack.waiting:
                value += [self._numbers(list(map(rows.__getitem__, ids))), tensor]
