"""The changed elements of an 8- or 16-bit chunk as gaps and one-byte steps: the definition that _steps.h must match."""

import numpy as np

from casckpt._codec import transforms

# Stands for a 16-bit step that does not fit a byte, and so is in the raw part.
_ESCAPE = -128


def subtract(width: int, plain: memoryview, base: memoryview) -> tuple[bytes, bytes, bytes] | None:
    """Returns the gaps, the steps and the raw part. None if over half changed, or over an eighth of those by much."""
    gaps = np.empty(len(plain) // width // 2, np.uint8)
    gaps = gaps[: transforms.find_changes(width, plain, base, gaps.data)]
    places = transforms.listed_places(gaps.data, len(plain) // width)
    steps = np.frombuffer(plain, f"<i{width}")[places] - np.frombuffer(base, f"<i{width}")[places]
    is_large = ((steps <= _ESCAPE) | (steps >= -_ESCAPE)) if width == 2 else np.zeros(len(steps), bool)
    if not len(gaps) or is_large.sum() > len(gaps) // 8:
        return None
    return gaps.tobytes(), np.where(is_large, _ESCAPE, steps).astype(np.int8).tobytes(), steps[is_large].tobytes()


def add(width: int, coded: memoryview, raw: memoryview, out: memoryview) -> bool:
    """Undoes `subtract` on the base in `out`. False if the parts do not fit together."""
    count = len(coded) // 2
    places = transforms.listed_places(coded[:count], len(out) // width)
    steps = np.frombuffer(coded[count:], np.int8).astype(f"<i{width}")
    is_large = (steps == _ESCAPE) & (width == 2)
    if len(coded) % 2 or places is None or len(raw) != 2 * is_large.sum():
        return False
    steps[is_large] = np.frombuffer(raw, "<i2")
    np.frombuffer(out, f"<i{width}")[places] += steps
    return True
