"""Narrows floats for an export, and refuses those that the new type cannot hold."""

import ml_dtypes
import numpy as np

from casckpt._base.errors import UsageError
from casckpt._files.values import Array, cast
from casckpt._format.dtypes import FLOATS, numpy_dtype


def narrow(name: str, array: Array, dtype: str) -> Array:
    """Casts some of the values of the tensor `name`. Raises rather than make a finite value infinite."""
    converted = cast(array, dtype)
    if converted is array or not (lost := _overflowed(array, converted)).any():
        return converted
    # A mask filled with the lowest float32 misses bfloat16's range only by rounding, and gets the nearest value.
    if dtype == "bfloat16" and np.abs(array[lost]).max() <= _largest("float32"):
        return cast(np.where(lost, np.sign(array) * _largest(dtype), array), dtype)
    raise _out_of_range(name, array[lost], dtype)


def require_in_range(name: str, array: Array, dtype: str) -> None:
    """Raises if a plain cast would make a finite value infinite."""
    if (lost := _overflowed(array, cast(array, dtype))).any():
        raise _out_of_range(name, array[lost], dtype)


def may_overflow(source: str, target: str) -> bool:
    """Whether `narrow` could raise for values of the type `source`."""
    return source in FLOATS and (source, target) != ("float32", "bfloat16") and _largest(source) > _largest(target)


def _overflowed(array: Array, converted: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.logical_and(np.isfinite(array), ~np.isfinite(converted))


def _out_of_range(name: str, lost: Array, dtype: str) -> UsageError:
    return UsageError(
        f"{name!r} holds {lost[0]:.5g}, which is past the range of {dtype}, so nothing was written; "
        "choose a wider type (--dtype), or leave it out (--only)"
    )


def _largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
