"""numpy's arrays and scalars. See `adapter.Arrays`."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from casckpt._format.contents import Buffer, LiveBlob, LiveTensor, Tensor
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._state.adapter import STRIDES, Later, LiveSource, Unsupported, saved_strides
from casckpt._state.boxes import Box, Shape, outermost_first
from casckpt._state.memory import flat_bytes
from casckpt._state.tensor_reader import TensorReader

Array = np.ndarray | np.generic

TYPES: tuple[type, ...] = (np.ndarray, np.generic)
OVERWRITES = False


class ArraySource(LiveSource):
    __slots__ = ("_array",)

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def _is_flat(self) -> bool:
        return self._array.flags.c_contiguous and self._array.dtype.isnative

    def __call__(self, offset: int, size: int) -> Buffer:
        if self._is_flat():
            return flat_bytes(self._array)[offset : offset + size].data
        return super().__call__(offset, size)

    def copy(self, offset: int, out: np.ndarray) -> None:
        if self._is_flat():
            out[:] = flat_bytes(self._array)[offset : offset + len(out)]
        else:
            gather(self._array, offset, out)


def gather(array: Any, offset: int, out: np.ndarray) -> None:
    """Copies a range of bytes out of anything that can be sliced into numpy arrays."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    rest = out.view(dtype)
    first = offset // dtype.itemsize
    for box in Box.whole(array.shape).run(first, first + len(rest)):
        rest[: box.size].reshape(box.shape)[...] = array[box.slices()]
        rest = rest[box.size :]


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.name not in ITEM_SIZES:
        raise Unsupported(f"arrays of {dtype} cannot be stored. Use .tolist(), or .view() it as an integer type")
    return str(dtype.name)


def is_dense(array: Array) -> bool:
    return not isinstance(array, np.str_ | np.bytes_)


def identity(array: Array) -> Hashable:
    return id(array)


def describe(array: Array, name: str, alone: bool) -> LiveTensor:
    if type(array) is not np.ndarray and hasattr(array, "mask"):
        raise Unsupported("a masked array would lose its mask. Save its .data and .mask")
    blob = LiveBlob(name, dtype_name(array.dtype), array.nbytes, ArraySource(np.asarray(array)))
    meta = {}
    if not array.flags.c_contiguous and 0 not in array.strides:
        meta[STRIDES] = tuple(abs(stride) // array.itemsize for stride in array.strides)
    return Tensor.whole("numpy.scalar" if isinstance(array, np.generic) else "numpy", array.shape, blob, meta)


def signature(array: Array) -> tuple[str, Shape] | None:
    # A scalar is replaced like a Python number, by whatever was saved.
    return None if isinstance(array, np.generic) else (dtype_name(array.dtype), array.shape)


def revive(saved: Tensor, values: np.ndarray) -> object:
    return values[()] if saved.kind == "numpy.scalar" else values


def arrange(array: np.ndarray, saved: Tensor, to_device: bool = False, near: object = None) -> object:
    strides = saved_strides(saved)
    if not strides:
        return array
    order = outermost_first(strides)
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def placement(template: np.ndarray) -> Hashable:
    return "numpy"


def like(template: np.ndarray, saved: Tensor, reader: TensorReader) -> Later:
    take = reader.want(saved)
    return (lambda: arrange(take(), saved)) if STRIDES in saved.meta else take


def repeats_elements(array: np.ndarray) -> bool:
    return any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))


def is_writable(array: np.ndarray) -> bool:
    return not repeats_elements(array) and array.flags.writeable and not hasattr(array, "mask")


def overwrite(template: np.ndarray, saved: Tensor, reader: TensorReader) -> Later:
    """Writes the saved values into a template that `is_writable`."""
    take = reader.want_slabs(saved)

    def make() -> object:
        for slab, values in take():
            np.asarray(template)[slab.slices()] = values
        return template

    return make
