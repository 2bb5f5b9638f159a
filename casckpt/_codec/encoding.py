"""Encodes a chunk standalone, or as a dense delta on a base. `links.py` has the deltas for few changes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import zstandard

from casckpt._codec import native, rounded_delta, transforms
from casckpt._codec.headers import DELTA, DELTA_HEADER, FLOAT_LAYOUTS, PLANES, PLANES_HEADER, RAW, ZSTD
from casckpt._codec.workspace import Buffer, as_bytes, result_buffer, trimmed, workspace

# Below this, headers take most of what coding saves.
_SMALLEST_CODED = 512


def has_delta(dtype: str) -> bool:
    """Whether chunks of that type can be stored as deltas."""
    return dtype in FLOAT_LAYOUTS


def encode(plain: Buffer, dtype: str) -> Buffer:
    """Returns an encoding that needs no base, and is at most one byte longer than `plain`."""
    return encode_all([(plain, dtype)])[0]


def encode_all(chunks: Sequence[tuple[Buffer, str]]) -> list[Buffer]:
    """Does `encode` for each chunk and its type. The common case takes one call to the kernels for all."""
    views = [(as_bytes(plain), *FLOAT_LAYOUTS.get(dtype, (0, 0))) for plain, dtype in chunks]
    done = {}
    if native.kernels:
        jobs = {
            number: (width, mantissa, plain, result_buffer(len(plain)))
            for number, (plain, width, mantissa) in enumerate(views)
            if width > 1 and len(plain) >= _SMALLEST_CODED and not len(plain) % width
        }
        sizes = run_batch(native.kernels.encode_planes, jobs)
        done = {number: trimmed(jobs[number][-1], size) for number, size in sizes.items() if size}
    return [_encode_standalone(*view, done.get(number)) for number, view in enumerate(views)]


def run_batch(kernel: Callable[..., list[Any]], jobs: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
    """Calls an encoding kernel once, and returns its result for each job. A job ends with its result buffer."""
    if not jobs:
        return {}
    scratch = workspace.scratch(max(len(job[-1]) for job in jobs.values()))
    return dict(zip(jobs, kernel(tuple(jobs.values()), scratch), strict=True))


def _encode_standalone(plain: memoryview, width: int, mantissa: int, stored: Buffer | None) -> Buffer:
    """Chooses the encoding of one chunk. `stored` is what the kernels made of it, and `width` 0 if it has no floats."""
    if len(plain) < _SMALLEST_CODED:
        return _encode_raw(plain)
    if not width or len(plain) % width:
        return _encode_bytes(plain, workspace.compressor)
    if not stored:
        stored = _encode_bytes(plain, workspace.entropy_coder) if width == 1 else _encode_planes(plain, width, mantissa)
    if len(stored) < len(plain) // 8 or _repeats(plain):
        return min(stored, _encode_bytes(plain, workspace.compressor), key=len)
    return stored


def _repeats(plain: memoryview) -> bool:
    """Whether the data seems to repeat a pattern, which only ordinary zstd finds. Runs of one value do not count."""
    tail = bytes(plain[-(32 << 10) :])
    return tail[-16:-8] != tail[-8:] and tail.find(tail[-16:], 0, -1) >= 0


def _encode_raw(plain: memoryview) -> bytes:
    return bytes([RAW]) + plain


def _encode_bytes(plain: memoryview, coder: zstandard.ZstdCompressor) -> bytes:
    frame = coder.compress(plain)
    return bytes([ZSTD]) + frame if len(frame) < len(plain) else _encode_raw(plain)


def _encode_planes(plain: memoryview, width: int, mantissa: int) -> Buffer:
    coded, stored = workspace.scratch(len(plain)), result_buffer(len(plain))
    split = (native.kernels or transforms).split
    floor, coded_planes, coded_size, raw_size = split(width, mantissa, plain, coded, stored[PLANES_HEADER.size :])
    PLANES_HEADER.pack_into(stored, 0, PLANES, width, mantissa, floor, coded_planes, raw_size)
    # Of a rounded chunk little is left but exponents, and these drift from row to row: small blocks follow them.
    is_rounded = width == 2 and coded_planes.bit_count() >= 7
    coder = workspace.small_block_coder if is_rounded else workspace.entropy_coder
    return _with_frame(stored, PLANES_HEADER.size + raw_size, coder.compress(coded[:coded_size]), plain)


def encode_delta(plain: Buffer, base: Buffer, dtype: str) -> Buffer:
    """Returns an encoding against `base`, the plain bytes of a chunk of the same length. Needs `has_delta(dtype)`."""
    plain, base = as_bytes(plain), as_bytes(base)
    if len(base) != len(plain):
        raise ValueError(f"a base of {len(base)} bytes for a chunk of {len(plain)}")
    width, mantissa = FLOAT_LAYOUTS[dtype]
    if len(plain) % width:
        return encode(plain, dtype)
    if width == 2 and rounded_delta.is_rounded(plain) and rounded_delta.is_rounded(base):
        delta = DELTA_HEADER.pack(DELTA, width, mantissa, rounded_delta.CONTEXT, 0)
        delta += workspace.entropy_coder.compress(rounded_delta.subtract(plain, base))
        return delta if len(delta) <= len(plain) else _encode_raw(plain)
    coded, work = workspace.scratch_halves(len(plain))
    stored = result_buffer(len(plain))
    subtract = (native.kernels or transforms).subtract
    context, coded_size, raw_size = subtract(width, mantissa, plain, base, coded, stored[DELTA_HEADER.size :], work)
    DELTA_HEADER.pack_into(stored, 0, DELTA, width, mantissa, context, raw_size)
    coder = workspace.small_block_coder if context == transforms.GROUPED else workspace.entropy_coder
    return _with_frame(stored, DELTA_HEADER.size + raw_size, coder.compress(coded[:coded_size]), plain)


def _with_frame(stored: memoryview, used: int, frame: bytes, plain: memoryview) -> Buffer:
    """Puts `frame` after the `used` bytes of `stored`. Returns the chunk raw if that is shorter."""
    size = used + len(frame)
    if size > len(plain):
        return _encode_raw(plain)
    stored[used:size] = frame
    return trimmed(stored, size)
