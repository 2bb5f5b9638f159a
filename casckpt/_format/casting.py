"""Casts between the float types, and refuses values that the new type cannot hold."""

from functools import cache
from typing import Any

import numpy as np

from casckpt._base.errors import UsageError
from casckpt._format.dtypes import FLOAT8, FLOATS, numpy_dtype

Array = np.ndarray[Any, Any]

PLAIN_FLOATS = frozenset(FLOATS) - frozenset(FLOAT8)
"""The types whose values stand alone. An 8-bit float means nothing without its scale."""


class OutOfRangeError(UsageError):
    """A finite value would become infinite."""


def cast(array: Array, dtype: str) -> Array:
    """Converts the values to that type, without looking at their range."""
    target = numpy_dtype(dtype)
    if array.dtype == target:
        return array
    with np.errstate(all="ignore"):
        # Not every pair of narrow floats has a cast, and float32 holds them all exactly.
        return (array.astype(np.float32) if array.itemsize < 4 else array).astype(target)


def narrow(name: str, array: Array, dtype: str) -> Array:
    """Casts some of the values of the tensor `name`. Raises rather than make a finite value infinite."""
    converted = cast(array, dtype)
    if converted is array or dtype not in FLOATS or not array.size:
        return converted
    with np.errstate(all="ignore"):
        wide = cast(array, "float32") if array.itemsize < 4 else array
        if max(-float(wide.min()), float(wide.max())) <= _largest(dtype):
            return converted
        lost = np.logical_and(np.isfinite(wide), ~np.isfinite(converted))
    if not lost.any():
        return converted
    # A mask filled with the lowest float32 misses bfloat16's range only by rounding, and gets the nearest value.
    if dtype == "bfloat16" and np.abs(wide[lost]).max() <= _largest("float32"):
        return cast(np.where(lost, np.copysign(wide.dtype.type(_largest(dtype)), wide), wide), dtype)
    raise OutOfRangeError(
        f"{name!r} holds {wide[lost][0]:.5g}, which is past the range of {dtype}, so nothing was changed; "
        "choose a wider type, or leave it out with `only`"
    )


def may_overflow(source: str, target: str) -> bool:
    """Whether `narrow` could raise for values of the type `source`."""
    return source in FLOATS and (source, target) != ("float32", "bfloat16") and _largest(source) > _largest(target)


@cache
def _largest(dtype: str) -> float:
    import ml_dtypes  # Loading float32 does not wait for it.

    return float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
