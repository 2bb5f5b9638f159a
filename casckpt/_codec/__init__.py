"""Chunks to smaller bytes and back, losslessly. docs/contributing/codec.md defines the encodings.

Safe to call from several threads. Every result belongs to the caller.
"""

import os
import struct
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest

from casckpt._base.errors import DamagedError
from casckpt._codec import stepped, steps, transforms

try:
    from casckpt._codec import _kernels
except ImportError:  # Installed without a compiler.
    NATIVE = False
else:
    NATIVE = os.environ.get("CASCKPT_NO_KERNELS") != "1"
_transforms: Any = _kernels if NATIVE else transforms

Buffer = bytes | bytearray | memoryview

_RAW, _ZSTD, _PLANES, _DELTA, _SPARSE, _STEPS = range(6)
_PLANES_HEADER = struct.Struct("<BBBHHI")  # kind, width, mantissa, floor, coded planes, raw size
_DELTA_HEADER = struct.Struct("<BBBBI")  # kind, width, mantissa, context, raw size
_SPARSE_HEADER = struct.Struct("<BBI")  # kind, width, size of the gaps' frame
_STEPS_HEADER = struct.Struct("<BBI")  # kind, width, raw size
# Past one changed element in so many, a dense delta is clearly smaller, and no slower.
_SPARSENESS = 3
# Below this, headers take most of what coding saves.
_SMALLEST_CODED = 512
# Below this, the objects around a view take as much as the bytes.
_SMALLEST_VIEW = 16 << 10

# For each float type: its width in bytes, and the bits of its mantissa.
_LAYOUTS = {
    "float64": (8, 52),
    "float32": (4, 23),
    "float16": (2, 10),
    "bfloat16": (2, 7),
    "float8_e3m4": (1, 4),
    **dict.fromkeys(("float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"), (1, 3)),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), (1, 2)),
    "float8_e8m0fnu": (1, 0),
}
_KNOWN_LAYOUTS = frozenset(_LAYOUTS.values())


def _entropy_coder(window_log: int) -> zstandard.ZstdCompressor:
    """zstd set up as an entropy coder. It finds runs but few other matches, which in noise cost more than they save.

    Each block has a Huffman table of its own, and is no larger than the window.
    """
    parameters = zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST,
        window_log=window_log,
        hash_log=6,
        chain_log=6,
        search_log=1,
        min_match=7,
        write_content_size=True,
    )
    return zstandard.ZstdCompressor(compression_params=parameters)


class _Tools(threading.local):
    """Coders and buffers that each thread reuses, because faulting in fresh memory takes longer than encoding."""

    def __init__(self) -> None:
        self.ordinary = zstandard.ZstdCompressor(level=3)
        self.entropy = _entropy_coder(17)
        self.entropy_by_group = _entropy_coder(13)
        self.decompressor = zstandard.ZstdDecompressor()
        self._scratch = self._picked = _allocate(0)

    def picked(self, size: int) -> memoryview:
        if len(self._picked) < size:
            self._picked = _allocate(size)
        return self._picked[:size]

    def scratch(self, plain_size: int) -> tuple[memoryview, memoryview]:
        both = self.links(plain_size)
        return both[: len(both) // 2], both[len(both) // 2 :]

    def links(self, plain_size: int) -> memoryview:
        """Returns all of the scratch, in which the kernels gather the links of a chain."""
        if len(self._scratch) < 2 * _most_coded(plain_size):
            self._scratch = _allocate(2 * _most_coded(plain_size))
        return self._scratch


def _allocate(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def _most_coded(plain_size: int) -> int:
    """A bound on the coded part. The worst case is one symbol and three bitmap bits for every byte."""
    return plain_size + plain_size // 2 + 16


_tools = _Tools()
_spare_results: deque[memoryview] = deque(maxlen=32)


def _result_buffer(plain_size: int) -> memoryview:
    """Room for any encoding. A large one is used again once the caller has dropped every view of it."""
    size = _PLANES_HEADER.size + plain_size + 8
    if plain_size < 1 << 20:
        return _allocate(size)
    try:
        memory = _spare_results.pop()
    except IndexError:
        memory = _allocate(0)
    if len(memory) < size:
        memory = _allocate(size)
    borrowed = np.frombuffer(memory, np.uint8)
    weakref.finalize(borrowed, _spare_results.append, memory)
    return borrowed.data


def has_delta(dtype: str) -> bool:
    return dtype in _LAYOUTS


def encode(plain: Buffer, dtype: str) -> Buffer:
    """An encoding that needs no base, and is at most one byte longer than `plain`."""
    return encode_all([(plain, dtype)])[0]


def encode_all(chunks: Sequence[tuple[Buffer, str]]) -> list[Buffer]:
    """Like `encode` for each chunk and its type, with one call to the kernels."""
    views = [(_view(plain), *_LAYOUTS.get(dtype, (0, 0))) for plain, dtype in chunks]
    jobs = {
        number: (width, mantissa, view, _result_buffer(len(view)))
        for number, (view, width, mantissa) in enumerate(views)
        if _transforms is not transforms and width > 1 and len(view) >= _SMALLEST_CODED and not len(view) % width
    }
    done = {number: _kept(jobs[number][-1], size) for number, size in _run("encode_planes", jobs).items() if size}
    return [_encode_alone(*view, done.get(number)) for number, view in enumerate(views)]


def _encode_alone(plain: memoryview, width: int, mantissa: int, stored: Buffer | None) -> Buffer:
    """`stored` is what the kernels made of the chunk, if anything."""
    if len(plain) < _SMALLEST_CODED:
        return _encode_raw(plain)
    if not width or len(plain) % width:
        return _encode_bytes(plain, _tools.ordinary)
    stored = stored or (_encode_bytes(plain, _tools.entropy) if width == 1 else _encode_planes(plain, width, mantissa))
    if len(stored) < len(plain) // 8 or _repeats(plain):
        return min(stored, _encode_bytes(plain, _tools.ordinary), key=len)
    return stored


def _run(kernel: str, jobs: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
    """Returns what the kernel gives for each job, with one call. A job ends with the buffer for its encoding."""
    if not jobs:
        return {}
    scratch, _ = _tools.scratch(max(len(job[-1]) for job in jobs.values()))
    return dict(zip(jobs, getattr(_transforms, kernel)(tuple(jobs.values()), scratch), strict=True))


def encode_delta(plain: Buffer, base: Buffer, dtype: str) -> Buffer:
    """An encoding against `base`, the plain bytes of a chunk of the same length. Needs `has_delta(dtype)`."""
    view, base = _view(plain), _view(base)
    if len(base) != len(view):
        raise ValueError(f"a base of {len(base)} bytes for a chunk of {len(view)}")
    width, mantissa = _LAYOUTS[dtype]
    if len(view) % width:
        return encode(view, dtype)
    if width == 2 and stepped.is_rounded(view) and stepped.is_rounded(base):
        delta = _DELTA_HEADER.pack(_DELTA, width, mantissa, stepped.CONTEXT, 0)
        delta += _tools.entropy.compress(stepped.subtract(view, base))
        return delta if len(delta) <= len(view) else _encode_raw(view)
    coded, work = _tools.scratch(len(view))
    stored = _result_buffer(len(view))
    context, coded_size, raw_size = _transforms.subtract(
        width, mantissa, view, base, coded, stored[_DELTA_HEADER.size :], work
    )
    _DELTA_HEADER.pack_into(stored, 0, _DELTA, width, mantissa, context, raw_size)
    coder = _tools.entropy_by_group if context == transforms.GROUPED else _tools.entropy
    return _finish(stored, _DELTA_HEADER.size + raw_size, coder.compress(coded[:coded_size]), view)


def encode_sparse(plain: Buffer, base: Buffer, dtype: str) -> Buffer | None:
    """Like `encode_delta`, but applying it takes time only for the elements that changed. None if many did."""
    width, view, base = _LAYOUTS[dtype][0], _view(plain), _view(base)
    return (_has_steps(width, view) and _encode_steps(width, view, base)) or _encode_picked(width, view, base, dtype)


def advance_all(chunks: Sequence[tuple[Buffer, memoryview, int, str]]) -> list[tuple[Buffer, int] | None]:
    """For each chunk, its base, the base's checksum and its type: `encode_sparse`, and then `advance` on the base.

    Returns each link with the chunk's checksum. None if the base fails its checksum, or no link suits, or the link
    does not give the chunk. The base may then hold anything. The common case takes one call to the kernels for all.
    """
    jobs = {
        number: (width, view, base, checksum, _result_buffer(len(base)))
        for number, (plain, base, checksum, dtype) in enumerate(chunks)
        if _transforms is not transforms and _has_steps(width := _LAYOUTS[dtype][0], view := _view(plain))
    }
    results = _run("advance_all", jobs).items()
    done = {number: (_kept(jobs[number][-1], size), checksum) for number, (size, checksum) in results if size}
    return [done.get(number) or _advance_alone(*chunk) for number, chunk in enumerate(chunks)]


def _advance_alone(plain: Buffer, base: memoryview, checksum: int, dtype: str) -> tuple[Buffer, int] | None:
    if checksums([base]) != [checksum] or not (link := encode_sparse(plain, base, dtype)):
        return None
    return None if (after := advance(base, link, plain)) is None else (link, after)


def advance(base: memoryview, link: Buffer, plain: Buffer) -> int | None:
    """Decodes the link onto `base`. Returns the checksum of the result if that is `plain`, and otherwise None."""
    try:
        decode_chains([([link], base)])
    except DamagedError:
        return None
    got, wanted = checksums([base, plain])
    return got if got == wanted else None


def _has_steps(width: int, plain: memoryview) -> bool:
    return width <= 2 and len(plain) > 0 and not len(plain) % width


def _encode_steps(width: int, plain: memoryview, base: memoryview) -> Buffer | None:
    if _transforms is not transforms:
        size = _run("encode_steps", {0: (width, plain, base, buffer := _result_buffer(len(plain)))})[0]
        return _kept(buffer, size) if size else None
    if not (parts := steps.subtract(width, plain, base)):
        return None
    gaps, changes, raw = parts
    coder = _tools.entropy.compressobj(len(gaps) + len(changes))
    # The two have different statistics, so each gets blocks of its own.
    frame = (
        coder.compress(gaps) + coder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) + coder.compress(changes) + coder.flush()
    )
    stored = _STEPS_HEADER.pack(_STEPS, width, len(raw)) + raw + frame
    return stored if len(stored) <= len(plain) else None


def _encode_picked(width: int, plain: memoryview, base: memoryview, dtype: str) -> bytes | None:
    gaps = _tools.scratch(len(plain))[0][: len(plain) // width // _SPARSENESS]
    if len(plain) % width or not (count := _transforms.find_changes(width, plain, base, gaps)):
        return None
    picked, frame = _tools.picked(2 * count * width), _tools.entropy.compress(gaps[:count])
    after, before = picked[: count * width], picked[count * width :]
    _transforms.gather(width, gaps[:count], plain, after)
    _transforms.gather(width, gaps[:count], base, before)
    stored = b"".join((_SPARSE_HEADER.pack(_SPARSE, width, len(frame)), frame, encode_delta(after, before, dtype)))
    return stored if len(stored) < len(plain) else None


def is_sparse(plain: Buffer, base: Buffer, dtype: str) -> bool:
    """Whether `encode_sparse` is likely to take the chunks that these samples come from."""
    # Not in numpy, which would give up the GIL.
    width, view = _LAYOUTS[dtype][0], _view(plain)
    gaps = _tools.scratch(len(view))[0][: len(view) // width * (5 if width <= 2 else 4) // 8]
    return plain == base or _transforms.find_changes(width, view, _view(base), gaps) > 0


def decode(stored: Buffer, out: memoryview, base: Buffer | None = None) -> None:
    """Fills `out`, which has the plain size. Only a delta reads `base`, which may be `out` itself.

    Checks the structure alone: the caller's hash catches wrong values.
    """
    view, target = _view(stored), out.cast("B")
    if is_delta(view) and base is not out and (base is None or not _copy(_view(base), target)):
        raise DamagedError("a stored chunk is a delta, but has no base of its size")
    decode_chains([([view], target)])


def is_delta(stored: Buffer) -> bool:
    return len(stored) > 0 and stored[0] in (_DELTA, _SPARSE, _STEPS)


def decode_chains(chains: Sequence[tuple[Sequence[Buffer], memoryview]]) -> None:
    """Decodes each chain's entries in turn into its buffer, where a delta finds its base."""
    jobs = [(tuple([memoryview(stored) for stored in chain]), out.cast("B")) for chain, out in chains if chain]
    while jobs:
        done, rest = [0] * len(jobs), []
        if _transforms is not transforms:
            done = _transforms.decode_chains(tuple(jobs), _tools.links(max([len(out) for _, out in jobs])))
        for (chain, out), count in zip(jobs, done, strict=True):
            if not count:  # The kernels stop at what they do not take. That includes damage, which is named here.
                _decode_in_place(chain[0], out)
            if later := chain[count or 1 :]:
                rest.append((later, out))
        jobs = rest


def checksums(buffers: Sequence[Buffer]) -> list[int]:
    """Returns the XXH3-64 of each. All but the shortest take one call to the kernels."""
    sums = [0] * len(buffers)
    if _transforms is not transforms:
        sums = _transforms.checksums(tuple([memoryview(data) for data in buffers]))
    return [known or xxh3_64_intdigest(data) for known, data in zip(sums, buffers, strict=True)]


def _decode_in_place(stored: memoryview, out: memoryview) -> None:
    kind = stored[0] if stored else None
    try:
        if kind == _RAW:
            fits = _copy(stored[1:], out)
        elif kind == _ZSTD:
            fits = _copy(_decompress(stored[1:], len(out)), out)
        elif kind == _PLANES:
            fits = _decode_planes(stored, out)
        elif kind == _DELTA:
            fits = _apply_delta(stored, out)
        elif kind == _SPARSE:
            fits = _apply_sparse(stored, out)
        elif kind == _STEPS:
            fits = _apply_steps(stored, out)
        else:
            raise DamagedError("a stored chunk is empty or has an unknown encoding")
    except (struct.error, zstandard.ZstdError) as error:
        raise DamagedError(f"a stored chunk is malformed: {error}") from error
    if not fits:
        raise DamagedError(f"a stored chunk does not describe {len(out)} bytes")


def _view(data: Buffer) -> memoryview:
    return memoryview(data).cast("B")


def _repeats(plain: memoryview) -> bool:
    """Whether the data seems to repeat a pattern, which only ordinary zstd finds. Runs of one value do not count."""
    tail = bytes(plain[-(32 << 10) :])
    return tail[-16:-8] != tail[-8:] and tail.find(tail[-16:], 0, -1) >= 0


def _encode_raw(plain: memoryview) -> bytes:
    return bytes([_RAW]) + plain


def _encode_bytes(plain: memoryview, coder: zstandard.ZstdCompressor) -> bytes:
    frame = coder.compress(plain)
    return bytes([_ZSTD]) + frame if len(frame) < len(plain) else _encode_raw(plain)


def _encode_planes(plain: memoryview, width: int, mantissa: int) -> Buffer:
    coded, _ = _tools.scratch(len(plain))
    stored = _result_buffer(len(plain))
    floor, coded_planes, coded_size, raw_size = _transforms.split(
        width, mantissa, plain, coded, stored[_PLANES_HEADER.size :]
    )
    _PLANES_HEADER.pack_into(stored, 0, _PLANES, width, mantissa, floor, coded_planes, raw_size)
    # Of a rounded chunk little is left but exponents, and these drift from row to row: small blocks follow them.
    is_rounded = width == 2 and coded_planes.bit_count() >= 7
    coder = _tools.entropy_by_group if is_rounded else _tools.entropy
    return _finish(stored, _PLANES_HEADER.size + raw_size, coder.compress(coded[:coded_size]), plain)


def _finish(stored: memoryview, used: int, frame: bytes, plain: memoryview) -> Buffer:
    """Put `frame` after the header and the raw part, which are in place in `stored`."""
    size = used + len(frame)
    if size > len(plain):
        return _encode_raw(plain)
    stored[used:size] = frame
    return _kept(stored, size)


def _kept(buffer: memoryview, size: int) -> Buffer:
    """Returns the start of the buffer. A little is copied out, as a view would keep all of it alive."""
    return bytes(buffer[:size]) if size < max(len(buffer) // 2, _SMALLEST_VIEW) else buffer[:size]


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
    return memoryview(_tools.decompressor.decompress(frame, allow_extra_data=False))


def _parts(body: memoryview, raw_size: int, plain_size: int) -> tuple[memoryview, memoryview]:
    return _decompress(body[raw_size:], _most_coded(plain_size)), body[:raw_size]


def _decode_planes(stored: memoryview, out: memoryview) -> bool:
    _, width, mantissa, floor, coded_planes, raw_size = _PLANES_HEADER.unpack_from(stored)
    if (width, mantissa) not in _KNOWN_LAYOUTS or width == 1 or len(out) % width or coded_planes >> width + 6:
        return False
    coded, raw = _parts(stored[_PLANES_HEADER.size :], raw_size, len(out))
    return _transforms.join(width, mantissa, floor, coded_planes, coded, raw, out)


def _apply_delta(stored: memoryview, out: memoryview) -> bool:
    _, width, mantissa, context, raw_size = _DELTA_HEADER.unpack_from(stored)
    if (width, mantissa) not in _KNOWN_LAYOUTS or len(out) % width:
        return False
    coded, raw = _parts(stored[_DELTA_HEADER.size :], raw_size, len(out))
    if context == stepped.CONTEXT:
        return width == 2 and not raw and stepped.add(coded, out, out)
    return _transforms.add(width, mantissa, context, coded, raw, out, out, _tools.scratch(len(out))[1])


def _apply_sparse(stored: memoryview, out: memoryview) -> bool:
    _, width, frame_size = _SPARSE_HEADER.unpack_from(stored)
    body = stored[_SPARSE_HEADER.size :]
    values = body[frame_size:]
    if width not in (1, 2, 4, 8) or len(out) % width or not values or values[0] not in (_RAW, _DELTA):
        return False
    gaps = _decompress(body[:frame_size], len(out) // width)
    picked = _tools.picked(len(gaps) * width)
    if not _transforms.gather(width, gaps, out, picked):
        return False
    _decode_in_place(values, picked)
    return _transforms.scatter(width, gaps, picked, out)


def _apply_steps(stored: memoryview, out: memoryview) -> bool:
    _, width, raw_size = _STEPS_HEADER.unpack_from(stored)
    if width not in (1, 2) or len(out) % width:
        return False
    return steps.add(width, *_parts(stored[_STEPS_HEADER.size :], raw_size, len(out)), out)
