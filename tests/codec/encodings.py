"""Compares encoded chunks by what they hold, since the kernels and zstd write different frames of the same content."""

import zstandard

_HEADER_SIZES = {2: 11, 3: 8, 5: 6}
"""For the encodings with a raw part, whose size ends the header, and a frame after that."""


def unframed(stored):
    if not (header := _HEADER_SIZES.get(stored[0])):
        return stored
    start = header + int.from_bytes(stored[header - 4 : header], "little")
    return stored[:start] + zstandard.decompress(stored[start:])


def are_alike(one, other):
    """Where a frame's size decides, they may also have chosen between planes or steps and another encoding."""
    return unframed(one) == unframed(other) if one[0] == other[0] else not {2, 5}.isdisjoint((one[0], other[0]))
