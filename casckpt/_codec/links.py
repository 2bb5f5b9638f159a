"""Encodes and checks links: deltas that list only the changed elements, and so are quick to apply in a long chain."""

from collections.abc import Sequence

import zstandard
from xxhash import xxh3_64_intdigest

from casckpt._base.errors import DamagedError
from casckpt._codec import native, steps, transforms
from casckpt._codec.decoding import decode_chains
from casckpt._codec.encoding import encode_delta, run_batch
from casckpt._codec.headers import FLOAT_LAYOUTS, SPARSE, SPARSE_HEADER, STEPS, STEPS_HEADER
from casckpt._codec.workspace import Buffer, as_bytes, result_buffer, trimmed, workspace

# Past one changed element in so many, a dense delta is clearly smaller, and no slower.
_SPARSENESS = 3


def is_sparse(plain: Buffer, base: Buffer, dtype: str) -> bool:
    """Whether `encode_sparse` is likely to take the chunks that these samples come from."""
    width, view = FLOAT_LAYOUTS[dtype][0], as_bytes(plain)
    most_changes = len(view) // width * (5 if width <= 2 else 4) // 8
    gaps = workspace.scratch(len(view))[:most_changes]
    # Not counted by numpy, which would give up the GIL.
    return plain == base or (native.kernels or transforms).find_changes(width, view, as_bytes(base), gaps) > 0


def encode_sparse(plain: Buffer, base: Buffer, dtype: str) -> Buffer | None:
    """Returns a link from `base` to the chunk, in the encoding "steps" or else "sparse". None if too much changed."""
    width, plain, base = FLOAT_LAYOUTS[dtype][0], as_bytes(plain), as_bytes(base)
    if _suits_steps(width, plain) and (link := _encode_steps(width, plain, base)):
        return link
    return _encode_picked(width, plain, base, dtype)


def _suits_steps(width: int, plain: memoryview) -> bool:
    return width <= 2 and len(plain) > 0 and not len(plain) % width


def _encode_steps(width: int, plain: memoryview, base: memoryview) -> Buffer | None:
    if native.kernels:
        buffer = result_buffer(len(plain))
        size = run_batch(native.kernels.encode_steps, {0: (width, plain, base, buffer)})[0]
        return trimmed(buffer, size) if size else None
    if not (parts := steps.subtract(width, plain, base)):
        return None
    gaps, changes, raw = parts
    coder = workspace.entropy_coder.compressobj(len(gaps) + len(changes))
    # The two have different statistics, so each gets blocks of its own.
    frame = coder.compress(gaps) + coder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    frame += coder.compress(changes) + coder.flush()
    stored = STEPS_HEADER.pack(STEPS, width, len(raw)) + raw + frame
    return stored if len(stored) <= len(plain) else None


def _encode_picked(width: int, plain: memoryview, base: memoryview, dtype: str) -> bytes | None:
    """Picks out the changed elements, and stores their gaps and a dense delta of them alone."""
    version = native.kernels or transforms
    gaps = workspace.scratch(len(plain))[: len(plain) // width // _SPARSENESS]
    if len(plain) % width or not (count := version.find_changes(width, plain, base, gaps)):
        return None
    picked = workspace.picked(2 * count * width)
    after, before = picked[: count * width], picked[count * width :]
    version.gather(width, gaps[:count], plain, after)
    version.gather(width, gaps[:count], base, before)
    frame = workspace.entropy_coder.compress(gaps[:count])  # Before `encode_delta` takes the scratch.
    stored = b"".join((SPARSE_HEADER.pack(SPARSE, width, len(frame)), frame, encode_delta(after, before, dtype)))
    return stored if len(stored) < len(plain) else None


def advance(base: memoryview, link: Buffer, plain: Buffer) -> int | None:
    """Decodes the link onto `base`. Returns the checksum of the result if that is `plain`, and otherwise None."""
    try:
        decode_chains([([link], base)])
    except DamagedError:
        return None
    got, wanted = checksums([base, plain])
    return got if got == wanted else None


def advance_all(chunks: Sequence[tuple[Buffer, memoryview, int, str]]) -> list[tuple[Buffer, int] | None]:
    """For each chunk, its base, the base's checksum and its type: does `encode_sparse`, and `advance` on the base.

    Returns each link with the chunk's checksum. None if the base fails its checksum, or no link suits, or the link
    does not give the chunk. The base may then hold anything. The common case takes one call to the kernels for all.
    """
    done = {}
    if native.kernels:
        jobs = {}
        for number, (plain, base, checksum, dtype) in enumerate(chunks):
            width = FLOAT_LAYOUTS[dtype][0]
            if _suits_steps(width, view := as_bytes(plain)):
                jobs[number] = (width, view, base, checksum, result_buffer(len(base)))
        results = run_batch(native.kernels.advance_all, jobs).items()
        done = {number: (trimmed(jobs[number][-1], size), checksum) for number, (size, checksum) in results if size}
    return [done.get(number) or _advance_one(*chunk) for number, chunk in enumerate(chunks)]


def _advance_one(plain: Buffer, base: memoryview, checksum: int, dtype: str) -> tuple[Buffer, int] | None:
    if checksums([base]) != [checksum] or not (link := encode_sparse(plain, base, dtype)):
        return None
    after = advance(base, link, plain)
    return None if after is None else (link, after)


def checksums(buffers: Sequence[Buffer]) -> list[int]:
    """Returns the XXH3-64 of each buffer. The kernels do all but the shortest in one call, and give 0 for those."""
    sums = [0] * len(buffers)
    if native.kernels:
        sums = native.kernels.checksums(tuple([memoryview(data) for data in buffers]))
    return [known or xxh3_64_intdigest(data) for known, data in zip(sums, buffers, strict=True)]
