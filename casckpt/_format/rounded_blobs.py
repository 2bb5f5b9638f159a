"""Blobs that round another blob's floats as they are read. `precision.py` decides which blobs get one."""

import math

import ml_dtypes
import numpy as np

from casckpt._codec.rounding import TILE, round_floats
from casckpt._format.casting import narrow
from casckpt._format.contents import CHUNK_SIZE, AnyBlob, Buffer, LiveBlob, Read
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype

_MOST_SUBNORMAL = 0.01
"""The share of a tensor's values that rounding may leave with fewer digits than the others."""


def narrowed_blob(blob: AnyBlob, dtype: str, source: Read) -> AnyBlob:
    """Returns a blob that casts to the narrower `dtype`; or `blob` itself, if that type has too little range."""
    if not _is_in_range(blob, dtype, source):
        return blob
    ratio = ITEM_SIZES[blob.dtype] // ITEM_SIZES[dtype]

    def read(offset: int, size: int) -> Buffer:
        values = np.frombuffer(source(offset * ratio, size * ratio), numpy_dtype(blob.dtype))
        return narrow(blob.name, values, dtype).view(np.uint8).data

    return LiveBlob(blob.name, dtype, blob.size // ratio, read)


def _is_in_range(blob: AnyBlob, dtype: str, source: Read) -> bool:
    """Whether no value would overflow or become zero, and few would lose digits by being tiny."""
    # From fp32 to bf16 the range is the same but for rounding, so the extra pass is spared.
    if (blob.dtype, dtype) == ("float32", "bfloat16"):
        return True
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    subnormal = 0
    for offset in range(0, blob.size, CHUNK_SIZE):
        sizes = np.abs(np.frombuffer(source(offset, min(CHUNK_SIZE, blob.size - offset)), numpy_dtype(blob.dtype)))
        sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
        if sizes.size and (sizes.max() > float(limits.max) or sizes.min() <= float(limits.smallest_subnormal) / 2):
            return False
        subnormal += int(np.count_nonzero(sizes < float(limits.smallest_normal)))
    return subnormal <= _MOST_SUBNORMAL * blob.size / ITEM_SIZES[blob.dtype]


def compact_blob(blob: AnyBlob, bits: int, source: Read) -> LiveBlob:
    """Returns a bfloat16 blob whose values have only so many bits of mantissa."""
    width = ITEM_SIZES[blob.dtype]
    count = blob.size // width

    def read(offset: int, size: int) -> Buffer:
        # A tile is rounded as a whole. A chunk consists of whole tiles, so for one the slicing copies nothing.
        first = offset // 2 // TILE * TILE
        end = min(math.ceil((offset + size) / 2 / TILE) * TILE, count)
        values = memoryview(source(first * width, (end - first) * width))
        return round_floats(values, width, bits)[offset - 2 * first :][:size]

    return LiveBlob(blob.name, "bfloat16", 2 * count, read)
