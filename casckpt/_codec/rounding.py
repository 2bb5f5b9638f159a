"""Rounds floats to a few mantissa bits. The numpy version is the definition that _rounding.h must match.

A value goes up or down at random, with the odds that leave its mean unchanged. Rounding to the nearest would undo
every small change, so a slow average that is resumed often would never move.

The randomness is drawn from the values themselves, tile by tile. So the same input always gives the same output,
on any rank or machine, while an input that has moved gets a new draw.
"""

import numpy as np
from numpy.typing import NDArray

from casckpt._codec import native

TILE = 4096
"""So many elements share one seed."""

_SIGN, _INFINITE, _NOT_A_NUMBER = np.uint32(0x8000_0000), np.uint32(0x7F80_0000), np.uint32(0x7FC0_0000)
_POSITIONS = np.arange(TILE, dtype=np.uint32)


def _scrambled(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    words = (words ^ words >> 16) * np.uint32(0x85EB_CA6B)
    return (words ^ words >> 13) * np.uint32(0xC2B2_AE35)


def round_floats(values: memoryview, width: int, bits: int) -> bytes:
    """Rounds float32 or bfloat16, by their `width` in bytes, to bfloat16 with only `bits` bits of mantissa.

    A value that has no further bits stays as it is. Only zero becomes zero, and only infinity infinite.
    """
    if native.kernels:
        return native.kernels.round_floats(values, width, bits)
    count = values.nbytes // width
    words = np.zeros((-(-count // TILE), TILE), np.uint32)
    words.ravel()[:count] = np.frombuffer(values, f"<u{width}")
    words <<= 32 - 8 * width
    # A plain sum of values that were rounded before would have few bits, and soon give the same draws again.
    sums = ((words ^ words >> 16) * (2 * _POSITIONS + 1)).sum(axis=1, dtype=np.uint32, keepdims=True)
    draws = _scrambled(_scrambled(sums) + _POSITIONS)

    dropped_bits = 23 - bits
    step = np.uint32(1 << dropped_bits)
    magnitudes = words & ~_SIGN
    rounded = (magnitudes + (draws >> (32 - dropped_bits))) >> dropped_bits << dropped_bits
    rounded = rounded.clip(step, _INFINITE - step)
    rounded = np.where((magnitudes == 0) | (magnitudes == _INFINITE), magnitudes, rounded)
    rounded[magnitudes > _INFINITE] = _NOT_A_NUMBER
    return ((rounded | words & _SIGN) >> 16).ravel()[:count].astype("<u2").tobytes()
