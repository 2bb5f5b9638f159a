"""Bytes to smaller bytes and back."""

import numpy as np
import zstandard

from casckpt._base.errors import DamagedError

Buffer = bytes | bytearray | memoryview
NATIVE = False


def encode(plain: Buffer, dtype: str) -> Buffer:
    packed = zstandard.compress(plain, 1)
    return b"\1" + packed if len(packed) < len(plain) else b"\0" + plain


def has_delta(dtype: str) -> bool:
    return "float" in dtype


def encode_delta(plain: Buffer, base: Buffer, dtype: str) -> Buffer:
    return b"\2" + zstandard.compress((np.frombuffer(plain, "u1") ^ np.frombuffer(base, "u1")).data, 1)


def decode(stored: Buffer, out: memoryview, base: Buffer | None = None) -> None:
    try:
        body = stored[1:]
        if stored[0]:
            body = zstandard.ZstdDecompressor().stream_reader(body).read(len(out) + 1)
        if stored[0] == 2:
            body = (np.frombuffer(body, "u1") ^ np.frombuffer(base or b"", "u1")).data
        out[:] = body
    except (IndexError, ValueError, zstandard.ZstdError) as error:
        raise DamagedError(f"a chunk is malformed: {error}") from error
