"""The float transforms in numpy: the definition that the C must match, and its stand-in.

Each turns floats into a `coded` part, for the entropy coder, and a `raw` part that would not shrink.
A float type is given by its `width` in bytes and its number of `mantissa` bits. See docs/contributing/codec.md.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

UNSHIFTED, SHIFTED, GROUPED = range(3)
# The symbols for "unchanged", "one up" and "one down". A Huffman code spends at least a bit on each symbol, which is
# too much for ones this common, so their positions are stored as bitmaps, which compress further.
_COMMON_SYMBOLS = (0, 1, 64)
_LONGEST_GAP = 255


def split(width: int, mantissa: int, plain: memoryview, coded: memoryview, raw: memoryview) -> tuple[int, ...]:
    """Splits floats into planes in `coded` and `raw`. Returns the floor, the mask of coded planes and the two sizes."""
    words = np.frombuffer(plain, f"<u{width}")
    samples = _samples(len(words))
    # The top byte holds six bits of exponent, so 64 values. Place them to reach 8 above the largest one sampled.
    floor = max(int(_exponents(words[samples], mantissa).max(initial=0)) - 55, 0)
    words = _rotate_left(words - words.dtype.type(floor << mantissa), _rotation(width, mantissa))
    columns = words.astype(f"<u{width}", copy=False).view(np.uint8).reshape(-1, width)
    low = columns[:, 0].copy()
    planes = [np.packbits(low & 1 << bit, bitorder="little") for bit in range(8)] + list(columns.T[1:-1])
    shrinks = _shrinking_planes(columns[samples] ^ columns[samples + 1])
    return (
        floor,
        sum(1 << number for number in range(len(planes)) if shrinks[number]),
        _fill(coded, [columns[:, -1], *(p for p, small in zip(planes, shrinks, strict=True) if small)]),
        _fill(raw, [p for p, small in zip(planes, shrinks, strict=True) if not small]),
    )


def join(
    width: int, mantissa: int, floor: int, coded_planes: int, coded: memoryview, raw: memoryview, out: memoryview
) -> bool:
    """Undoes `split` into `out`. False if the parts have the wrong sizes."""
    count = len(out) // width
    parts, used, planes = (_bytes(raw), _bytes(coded)), [0, count], []
    for number, size in enumerate([(count + 7) // 8] * 8 + [count] * (width - 2)):
        part = coded_planes >> number & 1
        planes.append(parts[part][used[part] : used[part] + size])
        used[part] += size
    if used != [len(raw), len(coded)]:
        return False
    low = sum(np.unpackbits(planes[bit], count=count, bitorder="little") * (1 << bit) for bit in range(8))
    words = np.stack([low, *planes[8:], parts[1][:count]], axis=1).view(f"<u{width}").ravel()
    words = _rotate_left(words, 8 * width - _rotation(width, mantissa))
    np.frombuffer(out, f"<u{width}")[:] = words + words.dtype.type((floor << mantissa) % 256**width)
    return True


def subtract(
    width: int, mantissa: int, plain: memoryview, base: memoryview, coded: memoryview, raw: memoryview, work: memoryview
) -> tuple[int, ...]:
    """Puts a dense delta into `coded` and `raw`. Returns the context and the two sizes. Only the C needs `work`."""
    words, bases, sign = _words(plain, width), _words(base, width), _sign_bit(width)
    difference = (words & sign - 1).astype(np.int32) - (bases & sign - 1).astype(np.int32)
    distance = difference ^ difference >> 31
    lengths = np.frexp(distance | 2)[1] - 2
    top = distance >> lengths
    symbols = (top + 2 * lengths | difference >> 31 & 64).astype(np.uint8)
    symbols |= ((words ^ bases) >= sign) * np.uint8(128)
    exponents = _exponents(bases[-1], mantissa % 32).astype(np.uint8)
    samples = _samples(len(exponents))
    context = _choose_context(width, symbols[-1][samples], exponents[samples])
    if context == SHIFTED:
        symbols[-1] = _shift(symbols[-1], 2 * exponents)
    parts = list(symbols[::-1])
    if context == GROUPED:
        parts = _sieve(symbols[0][np.argsort(exponents, kind="stable")])
    extras = _pack_bits((distance - (top << lengths)).ravel(), lengths.ravel())
    return context, _fill(coded, parts), _fill(raw, [extras])


def add(
    width: int, mantissa: int, context: int, coded: memoryview, raw: memoryview, out: memoryview, work: memoryview
) -> bool:
    """Undoes `subtract` on the base in `out`. False if the parts do not fit together."""
    bases, sign = _words(out, width), _sign_bit(width)
    exponents = _exponents(bases[-1], mantissa % 32).astype(np.uint8)
    if context == GROUPED and width < 4:
        if (grouped := _unsieve(_bytes(coded), bases.size)) is None:
            return False
        symbols = np.empty(bases.shape, np.uint8)
        symbols[0][np.argsort(exponents, kind="stable")] = grouped
    else:
        if context not in (UNSHIFTED, SHIFTED) or len(coded) != bases.size:
            return False
        symbols = _bytes(coded).reshape(bases.shape)[::-1].copy()
        if context == SHIFTED:
            symbols[-1] = _shift(symbols[-1], -(2 * exponents))
    buckets = (symbols & 63).astype(np.uint32)
    lengths = np.maximum(buckets >> 1, 1) - 1
    if (int(lengths.sum(dtype=np.int64)) + 7) // 8 != len(raw):
        return False
    distance = buckets - 2 * lengths << lengths | _unpack_bits(raw, lengths.ravel()).reshape(bases.shape)
    magnitudes = bases + np.where(symbols & 64, ~distance, distance) & sign - 1
    _words(out, width)[:] = magnitudes | np.where(symbols & 128, ~bases, bases) & sign
    return True


def find_changes(width: int, plain: memoryview, base: memoryview, gaps: memoryview) -> int:
    """Fills `gaps` with the number of elements between one change and the next.

    Returns how many it filled, or 0 if they do not fit. A long gap is cut by listing an unchanged element.
    """
    places = np.flatnonzero(np.frombuffer(plain, f"<u{width}") != np.frombuffer(base, f"<u{width}"))
    cuts, rests = np.divmod(np.diff(places, prepend=-1) - 1, _LONGEST_GAP + 1)
    ends = np.cumsum(cuts + 1)
    if not len(ends) or ends[-1] > len(gaps):
        return 0
    _bytes(gaps)[: ends[-1]] = _LONGEST_GAP
    _bytes(gaps)[ends - 1] = rests
    return int(ends[-1])


def gather(width: int, gaps: memoryview, plain: memoryview, picked: memoryview) -> bool:
    """Copies the elements that `gaps` lists into `picked`. False if it leads past the end."""
    if (places := listed_places(gaps, len(plain) // width)) is not None:
        np.frombuffer(picked, f"<u{width}")[:] = np.frombuffer(plain, f"<u{width}")[places]
    return places is not None


def scatter(width: int, gaps: memoryview, picked: memoryview, plain: memoryview) -> bool:
    """Undoes `gather`."""
    if (places := listed_places(gaps, len(plain) // width)) is not None:
        np.frombuffer(plain, f"<u{width}")[places] = np.frombuffer(picked, f"<u{width}")
    return places is not None


def listed_places(gaps: memoryview, count: int) -> Array | None:
    """Returns the positions that `gaps` lists, or None if it leads past `count` elements."""
    places = np.cumsum(_bytes(gaps), dtype=np.int64) + np.arange(len(gaps))
    return places if places.max(initial=-1) < count else None


def _bytes(view: memoryview) -> Array:
    return np.frombuffer(view, np.uint8)


def _fill(target: memoryview, parts: list[Array]) -> int:
    """Joins the parts at the start of `target`, and returns their size."""
    size = sum(map(len, parts))
    if parts:
        np.concatenate(parts, out=_bytes(target)[:size])
    return size


def _samples(count: int) -> Array:
    """Returns scattered positions, since a fixed stride would keep to one column of a matrix."""
    return np.arange(min(count // 4, 512), dtype=np.int64) * 2654435761 % max(count - 1, 1)


def _exponents(words: Array, mantissa: int) -> Array:
    one = words.dtype.type(1)
    return words << one >> one >> words.dtype.type(mantissa)


def _rotation(width: int, mantissa: int) -> int:
    """Returns how far to rotate a word left, so that it starts with the low six bits of its exponent."""
    return 1 + max(8 * width - 1 - mantissa - 6, 0)


def _rotate_left(words: Array, bits: int) -> Array:
    return words << bits | words >> 8 * words.itemsize - bits


def _shrinking_planes(changes: Array) -> list[bool]:
    """Tells for each plane if it repeats enough to be worth coding. `changes` has the XORs of sampled neighbours."""
    samples = len(changes)
    same_bits = samples - np.unpackbits(changes[:, :1], axis=1, bitorder="little").sum(axis=0)
    same_bytes = (changes[:, 1:-1] == 0).sum(axis=0)
    has_runs = (~changes.any(axis=1)).sum() > samples // 32
    return list(np.concatenate([4 * same_bits >= 3 * samples, same_bytes > samples // 64 + 1]) | has_runs)


def _words(view: memoryview, width: int) -> Array:
    """Returns one row of words, or for float64 the low halves and then the high ones."""
    size = min(width, 4)
    return np.frombuffer(view, f"<u{size}").reshape(-1, width // size).T


def _sign_bit(width: int) -> int:
    return 1 << 8 * min(width, 4) - 1


def _shift(symbols: Array, amounts: Array) -> Array:
    """Adds the amounts to the low six bits of the symbols."""
    return symbols & 192 | (symbols + amounts) & 63


def _choose_context(width: int, symbols: Array, exponents: Array) -> int:
    # Grouping is the slowest, and pays only where many elements are unchanged.
    if width < 4 and (symbols == 0).sum() > len(symbols) // 16:
        return GROUPED
    return SHIFTED if _matches(_shift(symbols, 2 * exponents)) > _matches(symbols) else UNSHIFTED


def _matches(symbols: Array) -> int:
    """Counts the pairs of equal symbols. It stands in for entropy, whose rounding could differ from the C code's."""
    return int((np.bincount(symbols) ** 2).sum())


def _sieve(symbols: Array) -> list[Array]:
    """Returns a bitmap for each common symbol, and then the symbols that are left."""
    bitmaps = []
    for common in _COMMON_SYMBOLS:
        others = symbols != common
        bitmaps.append(np.packbits(others, bitorder="little"))
        symbols = symbols[others]
    return [*bitmaps, symbols]


def _unsieve(coded: Array, count: int) -> Array | None:
    symbols, places = np.empty(count, np.uint8), np.arange(count)
    for common in _COMMON_SYMBOLS:
        bitmap, coded = np.split(coded, [(len(places) + 7) // 8])
        others = np.flatnonzero(np.unpackbits(bitmap, bitorder="little"))
        if 8 * len(bitmap) < len(places) or others.max(initial=-1) >= len(places):
            return None
        symbols[places] = common
        places = places[others]
    if len(coded) != len(places):
        return None
    symbols[places] = coded
    return symbols


def _pack_bits(values: Array, lengths: Array) -> Array:
    """Joins bit fields of those lengths, the lowest bit first."""
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    placed = values.astype(np.int64) << (starts & 31)
    size = (int(lengths.sum(dtype=np.int64)) + 7) // 8
    # The fields do not overlap, so adding them is OR, and 32 bits are exact in bincount's doubles.
    words = np.bincount(starts >> 5, placed & 0xFFFFFFFF, size // 4 + 2)
    words += np.bincount((starts >> 5) + 1, placed >> 32, size // 4 + 2)
    return words.astype("<u4").view(np.uint8)[:size]


def _unpack_bits(raw: memoryview, lengths: Array) -> Array:
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    windows: Array = np.ndarray(len(raw) + 1, "<i8", bytes(raw) + bytes(8), strides=(1,))
    return (windows[starts >> 3] >> (starts & 7)).astype(np.uint32) & (np.uint32(1) << lengths) - 1
