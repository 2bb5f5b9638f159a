"""Cuts plain bytes by their content, so that bytes which have moved within a file still make the same chunks.

An *anchor* is a byte that differs from the next in a fixed pattern of bits. The cut is at the anchor where the next
32 bytes have the lowest hash. Taking the lowest, and not the first below a threshold, gives chunks of the same sizes
whether anchors are dense, as in text, or rare. Only anchors are hashed, which makes numpy fast enough without C.

The cuts are no part of the format. But a change to them makes each file cost its full size once more.
"""

import numpy as np

_ANCHOR = 0x05
"""Two letters, two digits and two random bytes can all differ in just these bits."""
_MOST_ANCHORS = 1 << 16
_HASHED_BYTES = 32
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def first_cut(data: bytes | memoryview) -> int:
    """Returns where the first chunk of `data` ends: at an anchor in its second half, or at its end if there is none."""
    start, end = len(data) // 2, len(data) - _HASHED_BYTES
    values = np.frombuffer(data, np.uint8)
    differences = values[start:end] ^ values[start + 1 : end + 1]
    anchors = np.flatnonzero(np.equal(differences, _ANCHOR, out=differences.view(bool)))[:_MOST_ANCHORS] + start
    if not anchors.size:
        return len(data)
    windows = np.ndarray((end,), f"V{_HASHED_BYTES}", values.data, strides=(1,))[anchors]
    hashes = np.zeros(anchors.size, np.uint64)
    for words in windows.view("<u8").reshape(anchors.size, -1).T:
        hashes = (hashes ^ hashes >> np.uint64(32) ^ words) * _MULTIPLIER
    return int(anchors[hashes.argmin()])
