"""The delta between two rounded chunks of 16-bit floats, counted in the units that they were rounded to.

The ordinary delta would store the cleared bits of every change. numpy is fast enough here, so there is no C version.
"""

import numpy as np

CONTEXT = 3
"""What a delta's header has for this kind."""
_CLEARED_BITS = 6
# Lifts small changes of either sign into the low byte, so that the high bytes are nearly all zero.
_BIAS = 128


def is_rounded(chunk: memoryview) -> bool:
    """Whether the low bits of every element are clear, as in a compact moment."""
    words = np.frombuffer(chunk, "<u2")
    # The first few nearly always tell that a chunk is not.
    return not any(np.bitwise_or.reduce(part) % (1 << _CLEARED_BITS) for part in (words[:64], words))


def subtract(plain: memoryview, base: memoryview) -> memoryview:
    """Returns the coded part: the low bytes of the changes, and then their high bytes."""
    change = np.frombuffer(plain, "<u2") - np.frombuffer(base, "<u2")
    change += _BIAS << _CLEARED_BITS
    units = change >> _CLEARED_BITS | change << (16 - _CLEARED_BITS)
    planes = np.empty((2, len(units)), np.uint8)
    planes[0], planes[1] = units, units >> 8
    return planes.ravel().data


def add(coded: memoryview, out: memoryview) -> bool:
    """Undoes `subtract` on the base in `out`. False if `coded` has the wrong size."""
    if len(coded) != len(out):
        return False
    low, high = np.frombuffer(coded, np.uint8).reshape(2, -1)
    units = high.astype(np.uint16) << 8 | low
    change = units << _CLEARED_BITS | units >> (16 - _CLEARED_BITS)
    change -= _BIAS << _CLEARED_BITS
    np.frombuffer(out, "<u2")[:] += change
    return True
