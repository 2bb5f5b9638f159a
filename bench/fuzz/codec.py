"""Fuzzes the codec: `python -m bench.fuzz.codec --seconds N`. Needs Linux and gcc.

The C kernels, both the AVX2 and the portable build, run under AddressSanitizer and UBSan. Each case makes a
chunk and a base, checks that they round-trip, and decodes mutations of each encoding, alone and at the end of a
chain. C and numpy must give the same bytes or both raise `DamagedError`.
A case follows from its number: `--first N` repeats it.
"""

import argparse
import importlib.util
import itertools
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import xxhash
import zstandard

from casckpt import _codec as codec
from casckpt._base.errors import DamagedError
from casckpt._codec import decoding, finiteness, headers, native, rounding
from casckpt._codec.workspace import Buffer, allocate, most_coded, workspace
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, numpy_dtype
from tests.codec.encodings import are_alike, unframed

Version = ModuleType | None
"""A build of the kernels, or None for numpy."""

BUILDS = {"best": [], "portable": ["-DPORTABLE"]}
HEADERS = {
    headers.PLANES: headers.PLANES_HEADER,
    headers.DELTA: headers.DELTA_HEADER,
    headers.STEPS: headers.STEPS_HEADER,
}
MUTANTS_PER_ENCODING, MUTANTS_PER_FRAME, FRAMES_WRITTEN = 8, 300, 10


def exact(data: Buffer) -> memoryview:
    """A copy in an allocation of its own size, so that one byte too far is caught."""
    return np.frombuffer(data, np.uint8).copy().data


def make_chunks(rng: random.Random, dtype: str) -> tuple[bytes, bytes]:
    count = rng.choice([rng.randrange(80), rng.randrange(600), 1024 * rng.randint(1, 3) + rng.randint(-9, 9)])
    if rng.random() < 0.1:  # Enough for four streams, and now and then for several blocks.
        count = int(2 ** rng.uniform(12, rng.choice([15, 15, 15, 19])))
    draw = np.random.default_rng(rng.getrandbits(64))
    base = draw.normal(0, 10 ** rng.uniform(-4, 1), count)
    change = draw.normal(0, 10 ** rng.uniform(-9, 0), count) * rng.choice(
        [1, base, draw.random(count) < 0.4, draw.random(count) < 0.1, draw.random(count) < 0.002]
    )
    chunks = [bytearray(values.astype(numpy_dtype(dtype)).tobytes()) for values in (base + change, base)]
    for chunk in rng.choices(chunks, k=rng.randrange(4)):
        start, stop = sorted(rng.randint(0, len(chunk)) for _ in range(2))
        chunk[start:stop] = rng.choice([rng.randbytes(stop - start), rng.choice([b"\0", b"\xff"]) * (stop - start)])
    return bytes(chunks[0]), bytes(chunks[1])


def mutate_bytes(rng: random.Random, data: bytes) -> bytes:
    at, span = rng.randint(0, len(data)), rng.choice([1, 1, 1, 2, 8, 64, len(data)])
    old = len(data[at : at + span])
    new = rng.choice([b"", rng.randbytes(span), rng.randbytes(old), rng.randbytes(1) * old, bytes(old)])
    return data[:at] + new + data[at + span :]


def mutate(rng: random.Random, stored: bytes) -> bytes:
    """Mostly inside the zstd frame or the header's fields, since blind changes seldom reach the kernels."""
    if stored[0] == headers.SPARSE and rng.random() < 0.8:
        return mutate_sparse(rng, stored)
    header = HEADERS.get(stored[0])
    if not header or rng.random() < 0.2:
        return mutate_bytes(rng, stored)
    *fields, raw_size = header.unpack_from(stored)
    if rng.random() < 0.4:
        start = header.size + raw_size
        return stored[:start] + mutate_frame(rng, stored[start:])
    raw, frame = stored[header.size :][:raw_size], stored[header.size + raw_size :]
    coded = zstandard.decompress(frame)
    for target in rng.choices(["field", "layout", "raw", "coded", "coded"], k=rng.randint(1, 3)):
        if target == "field":
            fields[rng.randrange(1, len(fields))] = rng.randrange(rng.choice([4, 256]))
        elif target == "layout":
            fields[1:3] = rng.choice(sorted(set(headers.FLOAT_LAYOUTS.values())))[: len(fields) - 1]
        elif target == "raw":
            raw = mutate_bytes(rng, raw)
        else:
            coded = mutate_bytes(rng, coded)
    return header.pack(*fields, len(raw)) + raw + rng.choice([raw_frame(coded), zstandard.compress(coded, -5)])


def raw_frame(content: bytes) -> bytes:
    """A zstd frame that the kernels read themselves."""
    starts = range(0, len(content), 1 << 17)
    blocks = [content[start : start + (1 << 17)] for start in starts]
    heads = [
        (len(block) << 3 | (number == len(blocks))).to_bytes(3, "little") for number, block in enumerate(blocks, 1)
    ]
    return (
        zstandard.FRAME_HEADER
        + b"\xa0"
        + len(content).to_bytes(4, "little")
        + b"".join(map(bytes.__add__, heads, blocks))
    )


def mutate_frame(rng: random.Random, frame: bytes) -> bytes:
    """Keeps its size, and favours its start, which has the headers and the Huffman code."""
    changed = bytearray(frame)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(frame), rng.choice([16, 64, 64, len(frame)])))
        changed[at] = rng.choice([changed[at] ^ 1 << rng.randrange(8), rng.randrange(256), 0, 255])
    return bytes(changed)


def mutate_sparse(rng: random.Random, stored: bytes) -> bytes:
    header = headers.SPARSE_HEADER
    kind, width, frame_size = header.unpack_from(stored)
    gaps, values = zstandard.decompress(stored[header.size :][:frame_size]), stored[header.size + frame_size :]
    target = rng.choice(["width", "gaps", "gaps", "values"])
    width = rng.randrange(10) if target == "width" else width
    frame = zstandard.compress(mutate_bytes(rng, gaps) if target == "gaps" else gaps)
    return header.pack(kind, width, len(frame)) + frame + (mutate(rng, values) if target == "values" else values)


def use(version: Version) -> None:
    native.kernels = version
    workspace._scratch = workspace._picked = allocate(0)  # A larger chunk's would hide an overrun.


def decode(version: Version, stored: bytes, base: bytes, in_place: bool = True) -> bytes | None:
    use(version)
    # A chain is decoded in place.
    out = exact(base if in_place else bytes(len(base)))
    try:
        codec.decode(exact(stored), out, out if in_place else exact(base))
    except DamagedError:
        return None
    return bytes(out)


def decode_chain(version: Version, chain: list[bytes], size: int) -> bytes | None:
    use(version)
    out = exact(bytes(size))
    try:
        codec.decode_chains([(list(map(exact, chain)), out)])
    except DamagedError:
        return None
    return bytes(out)


def run_case(number: int, versions: list[Version]) -> int:
    """Returns the number of inputs decoded."""
    rng = random.Random(number)
    dtype = rng.choice(rng.choice([FLOATS[:4], FLOATS[:4], FLOATS, tuple(ITEM_SIZES)]))
    plain, base = make_chunks(rng, dtype if dtype in FLOATS else "float32")
    written, searched, rounded = [], set(), set()
    for version in versions:
        use(version)
        encoders = (codec.encode_delta, codec.encode_sparse) if dtype in FLOATS else ()
        deltas = filter(None, (encode(exact(plain), exact(base), dtype) for encode in encoders))
        written.append(tuple(map(bytes, [codec.encode(exact(plain), dtype), *deltas])))
        assert codec.checksums([exact(plain)]) == [xxhash.xxh3_64_intdigest(plain)], "a wrong checksum"
        if dtype in FLOATS:
            check_advance(plain, base, dtype)
            searched.add(finiteness.flaws_in(exact(plain), dtype))
        if dtype in ("float32", "bfloat16"):
            rounded.add(rounding.round_floats(exact(plain), ITEM_SIZES[dtype], number % 8))
    assert len(searched) <= 1 and len(rounded) <= 1, "the versions search or round differently"
    assert len(set(written[1:])) == 1 and all(map(are_alike, *written[:2])), "the versions encode differently"
    # There and back a few times, and so to the base again.
    chain = [codec.encode(base, dtype)]
    if dtype in FLOATS and (back := codec.encode_sparse(base, plain, dtype)):
        chain += [written[-1][-1], back] * rng.choice([1, 2, 17])
    assert {decode_chain(version, chain, len(base)) for version in versions} == {base}, "a chain does not decode"
    for stored in dict.fromkeys((*written[0], *written[1])):
        results = {decode(version, stored, base, in_place) for version in versions for in_place in (False, True)}
        assert results == {plain}, "no round trip"
    for stored in written[1]:
        for _ in range(MUTANTS_PER_ENCODING):
            mutant, other = mutate(rng, stored), base if rng.random() < 0.9 else mutate_bytes(rng, base)
            results = {decode(version, mutant, other) for version in versions}
            if other == base and rng.random() < 0.2:
                results |= {decode_chain(version, [*chain, mutant], len(base)) for version in versions[1:]}
            assert len(results) == 1, "decoded differently"
    for _ in range(FRAMES_WRITTEN):
        fuzz_writer(rng, rng.choice(versions[1:]))
    framed = [stored for stored in written[1] if stored[0] in (headers.PLANES, headers.STEPS)]
    for stored in framed:
        fuzz_frame(rng, stored, base, rng.choice(versions[1:]))
    return len(written[1]) * (1 + MUTANTS_PER_ENCODING) + len(framed) * MUTANTS_PER_FRAME + FRAMES_WRITTEN


def check_advance(plain: bytes, base: bytes, dtype: str) -> None:
    link, buffer = codec.encode_sparse(plain, base, dtype), exact(base)
    [result] = codec.advance_all([(exact(plain), buffer, xxhash.xxh3_64_intdigest(base), dtype)])
    assert result == (link and (link, xxhash.xxh3_64_intdigest(plain))), "advancing gives another link"
    assert buffer == (plain if link else base), "advancing leaves other bytes"


def fuzz_writer(rng: random.Random, kernels: ModuleType) -> None:
    """Has the kernels write a frame of bytes of any distribution, as the steps of a link, and zstd read it back."""
    draw, parts = np.random.default_rng(rng.getrandbits(64)), []
    for _ in range(rng.choice([1, 1, 2, 5])):
        alphabet = draw.permutation(np.arange(1, rng.choice([rng.randint(2, 256), 256])))[: rng.randint(1, 255)]
        ranks = np.arange(1.0, len(alphabet) + 1)
        shares = rng.choice([ranks ** -rng.uniform(0, 4), rng.uniform(0.01, 1) ** ranks])
        parts.append(draw.choice(alphabet, int(2 ** rng.uniform(0, rng.choice([11, 11, 18]))), p=shares / shares.sum()))
    changes = np.concatenate(parts).astype(np.uint8)
    plain = np.column_stack([changes, np.zeros((len(changes), 2), np.uint8)]).tobytes()
    use(kernels)
    stored = codec.encode_sparse(exact(plain), exact(bytes(len(plain))), "float8_e5m2")
    if stored and stored[0] == headers.STEPS:
        assert unframed(bytes(stored)).endswith(changes.tobytes()), "zstd reads the frame otherwise"
        out, scratch = exact(bytes(len(plain))), workspace.scratch(len(plain))
        assert kernels.decode_chains((((exact(stored),), out),), scratch) == [1] and out == plain, "no round trip"


def fuzz_frame(rng: random.Random, stored: bytes, base: bytes, kernels: ModuleType) -> None:
    """Many mutants for the kernels' reader of frames. As numpy is slow, it gets only a few of those that pass."""
    header = HEADERS[stored[0]]
    start, scratch = header.size + header.unpack_from(stored)[-1], allocate(most_coded(len(base)))
    for _ in range(MUTANTS_PER_FRAME):
        mutant, out = stored[:start] + rng.choice([mutate_frame] * 7 + [mutate_bytes])(rng, stored[start:]), exact(base)
        if kernels.decode_chains((((exact(mutant),), out),), scratch) == [0]:
            assert bytes(out) == base, "a refused entry was applied"
        elif rng.random() < 0.1:
            assert bytes(out) == decode(None, mutant, base), "decoded differently"


def fuzz(folder: Path, first: int, seconds: float) -> None:
    specs = [importlib.util.spec_from_file_location("_kernels", folder / f"{name}.so") for name in BUILDS]
    versions = [None, *map(importlib.util.module_from_spec, specs)]
    # The zstd frame's output is a bytes object, whose trailing NUL would hide a read of one byte too many.
    decompress = decoding._decompress
    decoding._decompress = lambda frame, limit: exact(decompress(frame, limit))
    workspace.scratch_halves = lambda size: (allocate(most_coded(size)), allocate(most_coded(size)))
    deadline, executions = time.monotonic() + seconds, 0
    with open(folder / "progress", "wb", buffering=0) as progress, np.errstate(all="ignore"):
        for number in itertools.count(first):
            # A sanitizer ends the process without unwinding, so the parent reads this instead.
            os.pwrite(progress.fileno(), b"%d %d" % (number, executions), 0)
            if time.monotonic() > deadline:
                return
            executions += run_case(number, versions)


def build(folder: Path) -> None:
    source = Path(codec.__file__).with_name("_kernels.c")
    flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    for name, defines in BUILDS.items():
        command = ["gcc", *flags, *defines, "-I", sysconfig.get_path("include"), source]
        subprocess.run([*command, "-o", folder / f"{name}.so"], check=True)


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seconds", type=float, default=60)
    options.add_argument("--first", type=int, default=random.getrandbits(40), help="the first case's number")
    options.add_argument("--built", type=Path, help=argparse.SUPPRESS)
    args = options.parse_args()
    if args.built:
        fuzz(args.built, args.first, args.seconds)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        sanitized = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
        arguments = [f"--built={folder}", f"--first={args.first}", f"--seconds={args.seconds}"]
        child = subprocess.run([sys.executable, "-m", "bench.fuzz.codec", *arguments], env=os.environ | sanitized)
        last, executions = map(int, Path(folder, "progress").read_bytes().split())
    findings = f"1 finding (repeat it with --first {last})" if child.returncode else "0 findings"
    print(f"codec: {executions} executions in {last - args.first} cases from {args.first}, {findings}")
    return int(child.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
