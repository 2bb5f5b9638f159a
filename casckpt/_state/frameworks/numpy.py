"""The adapter for numpy's arrays, scalars, dtypes and generators."""

import functools
from typing import Any

import numpy as np

from casckpt._format.contents import Buffer, LiveBlob, LiveTensor, Tensor, Tree
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype
from casckpt._state.adapter import (
    STRIDES,
    Adapter,
    Arrays,
    Later,
    LiveSource,
    Opened,
    Stateful,
    Unsupported,
    saved_strides,
)
from casckpt._state.boxes import Box, Shape, outermost_first
from casckpt._state.tensor_reader import TensorReader

Array = np.ndarray | np.generic

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


class ArraySource(LiveSource):
    """Reads a numpy array, without a copy if its memory holds the values in C order."""

    __slots__ = ("_array", "_is_flat")

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._is_flat = array.flags.c_contiguous and array.dtype.isnative

    def __call__(self, offset: int, size: int) -> Buffer:
        return self._view(offset, size).data if self._is_flat else super().__call__(offset, size)

    def _view(self, offset: int, size: int) -> np.ndarray:
        return self._array.reshape(-1).view(np.uint8)[offset : offset + size]

    def copy(self, offset: int, out: np.ndarray) -> None:
        array = self._array
        if self._is_flat:
            out[:] = self._view(offset, len(out))
            return
        rest = out.view(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        first = offset // array.itemsize
        for box in Box.whole(array.shape).run(first, first + len(rest)):
            rest[: box.size].reshape(box.shape)[...] = array[box.slices()]
            rest = rest[box.size :]


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Returns the name under which a dtype is stored, or refuses it."""
    if dtype.name not in ITEM_SIZES:
        raise Unsupported(f"arrays of {dtype} cannot be stored. Use .tolist(), or .view() it as an integer type")
    return str(dtype.name)


def _describe(array: Array, name: str, alone: bool) -> LiveTensor:
    if type(array) is not np.ndarray and hasattr(array, "mask"):
        raise Unsupported("a masked array would lose its mask. Save its .data and .mask")
    blob = LiveBlob(name, dtype_name(array.dtype), array.nbytes, ArraySource(np.asarray(array)))
    meta = {}
    if not array.flags.c_contiguous and 0 not in array.strides:
        meta[STRIDES] = tuple(abs(stride) // array.itemsize for stride in array.strides)
    return Tensor.whole("numpy.scalar" if isinstance(array, np.generic) else "numpy", array.shape, blob, meta)


def _signature(array: Array) -> tuple[str, Shape] | None:
    # A scalar is replaced like a Python number, by whatever was saved.
    return None if isinstance(array, np.generic) else (dtype_name(array.dtype), array.shape)


def _revive(saved: Tensor, values: np.ndarray) -> object:
    return values[()] if saved.kind == "numpy.scalar" else values


def _arrange(array: np.ndarray, saved: Tensor, to_device: bool = False, near: object = None) -> object:
    strides = saved_strides(saved)
    if not strides:
        return array
    order = outermost_first(strides)
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def like(template: np.ndarray, saved: Tensor, reader: TensorReader) -> Later:
    """Plans a new array with the saved layout."""
    take = reader.want(saved)
    return lambda: _arrange(take(), saved)


def _open(value: Any) -> Opened | None:
    if isinstance(value, np.dtype) and value.name in ITEM_SIZES:
        return Opened("numpy.dtype", value.name, np.dtype)
    return None


def _stateful(value: Any) -> Stateful | None:
    if isinstance(value, np.random.RandomState):
        get = functools.partial(value.get_state, legacy=False)
        return Stateful("numpy.RandomState", get, value.set_state, get()["bit_generator"])
    bits = value.bit_generator if isinstance(value, np.random.Generator) else value
    if isinstance(bits, np.random.BitGenerator):
        put = functools.partial(setattr, bits, "state")
        return Stateful("numpy.Generator", lambda: bits.state, put, type(bits).__name__)
    return None


def _generator(state: Any, bits: Tree) -> np.random.Generator:
    generator = np.random.Generator(_BIT_GENERATORS[str(bits)]())
    generator.bit_generator.state = state
    return generator


def _random_state(state: Any, bits: Tree) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[str(bits)]())
    generator.set_state(state)
    return generator


ADAPTER = Adapter(
    Arrays(
        (np.ndarray, np.generic),
        _describe,
        _signature,
        _revive,
        like,
        arrange=_arrange,
        is_dense=lambda array: not isinstance(array, np.str_ | np.bytes_),
        placement=lambda template: "numpy",
    ),
    _open,
    _stateful,
    rebuild={
        "numpy.dtype": lambda name, meta: numpy_dtype(name if name in ITEM_SIZES else ""),
        "numpy.Generator": _generator,
        "numpy.RandomState": _random_state,
    },
)
