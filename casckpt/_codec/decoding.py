"""Decodes stored chunks. It checks their structure alone: the caller's hash catches wrong values."""

import struct
from collections.abc import Sequence

import numpy as np
import zstandard

from casckpt._base.errors import DamagedError
from casckpt._codec import headers, native, rounded_delta, steps, transforms
from casckpt._codec.workspace import Buffer, as_bytes, most_coded, workspace

_KNOWN_LAYOUTS = frozenset(headers.FLOAT_LAYOUTS.values())


def is_delta(stored: Buffer) -> bool:
    """Whether the stored chunk needs a base."""
    return len(stored) > 0 and stored[0] in (headers.DELTA, headers.SPARSE, headers.STEPS)


def decode(stored: Buffer, out: memoryview, base: Buffer | None = None) -> None:
    """Fills `out`, which has the plain size. Only a delta reads `base`, which may be `out` itself."""
    stored = as_bytes(stored)
    if is_delta(stored) and base is not out and (base is None or not _copy(as_bytes(base), as_bytes(out))):
        raise DamagedError("a stored chunk is a delta, but has no base of its size")
    decode_chains([([stored], out)])


def decode_chains(chains: Sequence[tuple[Sequence[Buffer], memoryview]]) -> None:
    """Decodes each chain's entries in turn into its buffer, where a delta finds its base."""
    jobs = [(tuple([memoryview(stored) for stored in chain]), out.cast("B")) for chain, out in chains if chain]
    while jobs:
        decoded = [0] * len(jobs)
        if native.kernels:
            decoded = native.kernels.decode_chains(tuple(jobs), workspace.scratch(max(len(out) for _, out in jobs)))
        unfinished = []
        for (chain, out), count in zip(jobs, decoded, strict=True):
            if not count:  # The kernels stop at what they do not take. That includes damage, which is named here.
                _decode_one(chain[0], out)
            if later := chain[count or 1 :]:
                unfinished.append((later, out))
        jobs = unfinished


def _decode_one(stored: memoryview, out: memoryview) -> None:
    decoder = _DECODERS.get(stored[0]) if stored else None
    if not decoder:
        raise DamagedError("a stored chunk is empty or has an unknown encoding")
    try:
        fits = decoder(stored, out)
    except (struct.error, zstandard.ZstdError) as error:
        raise DamagedError(f"a stored chunk is malformed: {error}") from error
    if not fits:
        raise DamagedError(f"a stored chunk does not describe {len(out)} bytes")


def _copy(source: memoryview, out: memoryview) -> bool:
    if len(source) != len(out):
        return False
    if len(out) < 1 << 16:
        out[:] = source
    else:
        np.copyto(np.asarray(out), source)  # Unlike slice assignment, it lets other threads run.
    return True


def _decompress(frame: memoryview, limit: int) -> memoryview:
    if not 0 < zstandard.frame_content_size(frame) <= limit:
        raise DamagedError("a stored chunk has a zstd frame of an impossible size")
    return memoryview(workspace.decompressor.decompress(frame, allow_extra_data=False))


def _coded_and_raw(body: memoryview, raw_size: int, plain_size: int) -> tuple[memoryview, memoryview]:
    """Splits what follows a header into its coded part, decompressed, and its raw part."""
    return _decompress(body[raw_size:], most_coded(plain_size)), body[:raw_size]


def _decode_planes(stored: memoryview, out: memoryview) -> bool:
    _, width, mantissa, floor, coded_planes, raw_size = headers.PLANES_HEADER.unpack_from(stored)
    if (width, mantissa) not in _KNOWN_LAYOUTS or width == 1 or len(out) % width or coded_planes >> (width + 6):
        return False
    coded, raw = _coded_and_raw(stored[headers.PLANES_HEADER.size :], raw_size, len(out))
    return (native.kernels or transforms).join(width, mantissa, floor, coded_planes, coded, raw, out)


def _apply_delta(stored: memoryview, out: memoryview) -> bool:
    _, width, mantissa, context, raw_size = headers.DELTA_HEADER.unpack_from(stored)
    if (width, mantissa) not in _KNOWN_LAYOUTS or len(out) % width:
        return False
    coded, raw = _coded_and_raw(stored[headers.DELTA_HEADER.size :], raw_size, len(out))
    if context == rounded_delta.CONTEXT:
        return width == 2 and not raw and rounded_delta.add(coded, out)
    return (native.kernels or transforms).add(width, mantissa, context, coded, raw, out, workspace.scratch(len(out)))


def _apply_sparse(stored: memoryview, out: memoryview) -> bool:
    _, width, frame_size = headers.SPARSE_HEADER.unpack_from(stored)
    body = stored[headers.SPARSE_HEADER.size :]
    values = body[frame_size:]
    if width not in (1, 2, 4, 8) or len(out) % width or not values or values[0] not in (headers.RAW, headers.DELTA):
        return False
    version = native.kernels or transforms
    gaps = _decompress(body[:frame_size], len(out) // width)
    picked = workspace.picked(len(gaps) * width)
    if not version.gather(width, gaps, out, picked):
        return False
    _decode_one(values, picked)
    return version.scatter(width, gaps, picked, out)


def _apply_steps(stored: memoryview, out: memoryview) -> bool:
    _, width, raw_size = headers.STEPS_HEADER.unpack_from(stored)
    if width not in (1, 2) or len(out) % width:
        return False
    return steps.add(width, *_coded_and_raw(stored[headers.STEPS_HEADER.size :], raw_size, len(out)), out)


_DECODERS = {
    headers.RAW: lambda stored, out: _copy(stored[1:], out),
    headers.ZSTD: lambda stored, out: _copy(_decompress(stored[1:], len(out)), out),
    headers.PLANES: _decode_planes,
    headers.DELTA: _apply_delta,
    headers.SPARSE: _apply_sparse,
    headers.STEPS: _apply_steps,
}
"""Each takes the stored chunk and the buffer to fill, and returns whether their sizes agreed."""
