"""Finds NaN and inf in a chunk by their bits. The numpy search is the definition that _search.h must match."""

from typing import NamedTuple

import numpy as np

from casckpt._base.flaws import HAS_INF, HAS_NAN
from casckpt._codec import native
from casckpt._codec.workspace import Buffer


class _NotFinite(NamedTuple):
    """An element is NaN or inf if its bits under `mask` are `wanted`."""

    width: int
    mask: int
    wanted: int
    has_inf: bool


def _ieee(width: int, exponent: int) -> _NotFinite:
    return _NotFinite(width, exponent, exponent, has_inf=True)


_PATTERNS = {
    **dict.fromkeys(("float64", "complex128"), _ieee(8, 0x7FF0 << 48)),
    **dict.fromkeys(("float32", "complex64"), _ieee(4, 0x7F80 << 16)),
    "bfloat16": _ieee(2, 0x7F80),
    "float16": _ieee(2, 0x7C00),
    "float8_e5m2": _ieee(1, 0x7C),
    "float8_e4m3": _ieee(1, 0x78),
    "float8_e3m4": _ieee(1, 0x70),
    "float8_e4m3fn": _NotFinite(1, 0x7F, 0x7F, has_inf=False),
    "float8_e8m0fnu": _NotFinite(1, 0xFF, 0xFF, has_inf=False),
    **dict.fromkeys(
        ("float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"), _NotFinite(1, 0xFF, 0x80, has_inf=False)
    ),
}


def flaws_in(plain: Buffer, dtype: str) -> int:
    """Returns `HAS_NAN`, `HAS_INF` or 0. An attention mask, with -inf and at most one other value, counts as finite."""
    if not (pattern := _PATTERNS.get(dtype)):
        return 0
    width, mask, wanted, has_inf = pattern
    if not has_match(memoryview(plain), width, mask, wanted):
        return 0
    if not has_inf:
        return HAS_NAN
    words = np.frombuffer(plain, f"<u{width}")
    word = words.dtype.type
    sign = 1 << (8 * width - 1)
    magnitudes = words & word(sign - 1)
    if magnitudes.max() > word(mask):
        return HAS_NAN
    others = np.where(magnitudes, words, word(0))[words != word(sign | mask)]  # To a mask, -0 is 0.
    is_mask = not others.size or others.min() == others.max() != word(mask)
    return 0 if is_mask else HAS_INF


def has_match(values: memoryview, width: int, mask: int, wanted: int) -> bool:
    """Whether any element of `width` bytes has the `wanted` bits under `mask`."""
    if native.kernels:
        return native.kernels.has_match(values, width, mask, wanted)
    words = np.frombuffer(values, f"<u{width}")
    return bool((words & words.dtype.type(mask) == words.dtype.type(wanted)).any())
