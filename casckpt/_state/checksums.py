"""A checksum that tells whether ranks hold the same bytes. It takes one pass over memory, on the host or on a GPU.

The bytes are laid out in rows of 64-bit words, and each column is summed. It is for accidents, and names no chunk.
"""

import numpy as np
from blake3 import blake3

from casckpt._format.contents import LiveBlob

COLUMNS = 2 * 509
"""Twice a prime, so that rows of a matrix which have changed places fall into other columns."""
ROW_SIZE = 8 * COLUMNS
_READ_AT_A_TIME = 1024 * ROW_SIZE
# Below this, the calls to a GPU take longer than reading the bytes.
_WORTH_A_KERNEL = 256 << 10


def checksum(blob: LiveBlob, live: object = None) -> str:
    """Returns the blob's checksum. `live` is its source on a device, which makes the sums itself if it can."""
    end = blob.size - blob.size % ROW_SIZE
    if blob.size >= _WORTH_A_KERNEL and (column_sums := getattr(live, "column_sums", None)):
        return blake3(column_sums()).hexdigest(16)
    sums = np.zeros(COLUMNS, np.uint64)
    for offset in range(0, end, _READ_AT_A_TIME):
        words = np.frombuffer(blob.read(offset, min(_READ_AT_A_TIME, end - offset)), np.uint64)
        sums += words.reshape(-1, COLUMNS).sum(axis=0)
    rest = bytes(blob.read(end, blob.size - end)) if end < blob.size else b""
    return blake3(sums.tobytes() + rest if end else rest).hexdigest(16)
