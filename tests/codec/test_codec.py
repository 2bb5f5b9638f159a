"""The encodings of a chunk, in C and in numpy."""

import importlib.util
import os
import shutil
import struct
import subprocess
import sys
import sysconfig
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xxhash
import zstandard

from casckpt import _codec
from casckpt._base.errors import DamagedError
from casckpt._codec import decode, encode, encode_delta, encode_sparse, has_delta
from casckpt._format.contents import CHUNK_SIZE
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, numpy_dtype
from tests.codec.encodings import are_alike
from tests.codec.versions import KERNELS, needs_kernels, use_kernels

LAYOUT_DTYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def floats(values, dtype):
    return np.asarray(values).astype(numpy_dtype(dtype)).tobytes()


def decoded(stored, size, base=None):
    out = memoryview(bytearray(b"\xaa" * size))
    decode(stored, out, base)
    return bytes(out)


def pairs(dtype, count):
    """Chunks and their bases, which between them reach every context and choice of planes."""
    rng = np.random.default_rng(count)
    weights, noise = rng.normal(0, 0.1, count), rng.normal(0, 1, count)
    base = floats(weights, dtype)
    yield floats(weights + noise * 2e-4, dtype), base
    yield floats(weights + noise * 2e-2, dtype), base
    yield floats(weights * (1 + noise / 8), dtype), base
    yield floats(np.where(np.arange(count) % 500 < 300, 0, weights), dtype), base
    yield floats(noise**2 * 1e-19, dtype), floats(weights**2 * 1e-19, dtype)
    yield floats(weights.astype(numpy_dtype("bfloat16")).astype(float), dtype), base
    yield base, base
    yield base, bytes(len(base))
    yield rng.bytes(len(base) // 2).ljust(len(base), b"\0"), bytes(len(base))


def assert_round_trips(plain, base, dtype):
    for stored in (encode(plain, dtype), encode_delta(plain, base, dtype)):
        assert len(stored) <= len(plain) + 1
        assert decoded(stored, len(plain), base) == plain


@pytest.mark.parametrize("dtype", LAYOUT_DTYPES)
def test_floats_round_trip_at_every_length(each_version, dtype):
    for count in (0, 1, 7, 65, 1023, 1024, 1025, 5003):
        for plain, base in pairs(dtype, count):
            assert_round_trips(plain, base, dtype)


@pytest.mark.parametrize("dtype", [*LAYOUT_DTYPES[2:], "float8_e3m4", "float8_e8m0fnu"])
def test_every_bit_pattern_of_narrow_floats(each_version, dtype):
    patterns = np.arange(1 << 16).astype(f"<u{ITEM_SIZES[dtype]}")
    others = np.sort(patterns) if ITEM_SIZES[dtype] == 1 else np.random.default_rng(0).permutation(patterns)
    for padding in (bytes(1 << 18), b"\1" * (1 << 18)):  # So that storing it raw never wins.
        plain, base = patterns.tobytes() + bytes(1 << 18), others.tobytes() + padding
        assert len(encode_delta(plain, base, dtype)) < len(plain)
        assert_round_trips(plain, base, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_pair_of_extreme_wide_floats(each_version, dtype):
    bits = 8 * ITEM_SIZES[dtype]
    edges = [((1 << bit) + step) % 2**bits for bit in range(bits + 1) for step in (-1, 0)]
    edges = np.array(edges + [edge ^ 2**bits - 1 for edge in edges], f"<u{bits // 8}")
    plain, base = (grid.tobytes() + bytes(grid.nbytes) for grid in np.meshgrid(edges, edges))
    assert len(encode_delta(plain, base, dtype)) < len(plain)
    assert_round_trips(plain, base, dtype)


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_every_dtype_shrinks_zeros_and_barely_grows_noise(dtype):
    assert has_delta(dtype) == (dtype in FLOATS)
    noise = np.random.default_rng(0).bytes(4096)
    for plain, limit in ((bytes(CHUNK_SIZE), 100), (noise, 4097), (noise[:67], 68)):
        stored = encode(plain, dtype)
        assert len(stored) <= limit
        assert decoded(stored, len(plain)) == plain


def test_repetitive_floats_are_tiny():
    row = np.random.default_rng(0).normal(size=768)
    for values in (np.tri(512, 1024), np.triu(np.full((512, 1024), -np.inf)), np.tile(row, 600)):
        plain = floats(values, "float32")
        assert len(encode(plain, "float32")) < len(plain) / 200


def test_sizes_are_near_the_entropy():
    rng = np.random.default_rng(0)
    weights, step = rng.normal(0, 0.1, 1 << 18), rng.normal(0, 2e-5, 1 << 18)

    def bits_each(stored):
        return 8 * len(stored) / len(weights)

    # A normal sample holds 3.46 bits besides the stored mantissa, whatever its scale.
    for scale in (1, 20, 1e-18):
        assert bits_each(encode(floats(weights * scale, "float32"), "float32")) < 26.55
        assert bits_each(encode(floats(weights * scale, "bfloat16"), "bfloat16")) < 10.55
    assert bits_each(encode(floats(abs(weights), "float32"), "float32")) < 25.55
    widened = floats(weights.astype(numpy_dtype("bfloat16")), "float32")
    assert bits_each(encode(widened, "float32")) < 10.7
    for dtype, limit in (("float32", 15.2), ("bfloat16", 0.95)):
        assert bits_each(encode_delta(floats(weights + step, dtype), floats(weights, dtype), dtype)) < limit


def assert_matches_numpy(kernels, dtype, monkeypatch, counts):
    """Their frames differ, but not what is in them, and each version decodes the other's."""
    for plain, base in [*(pair for count in counts for pair in pairs(dtype, count)), *sparse_pairs(dtype)]:
        results = []
        for version in (kernels, None):
            use_kernels(monkeypatch, version)
            encodings = [encode(plain, dtype), encode_delta(plain, base, dtype), encode_sparse(plain, base, dtype)]
            results.append([bytes(stored) for stored in encodings if stored])
        assert all(map(are_alike, *results))
        for version in (kernels, None):
            use_kernels(monkeypatch, version)
            assert all(decoded(stored, len(plain), base) == plain for stored in {*results[0], *results[1]})


@needs_kernels
@pytest.mark.parametrize("dtype", LAYOUT_DTYPES)
def test_c_and_numpy_write_the_same_bytes(dtype, monkeypatch):
    assert_matches_numpy(KERNELS, dtype, monkeypatch, (65, 1024, 3001, 70_001))


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs a compiler")
def test_the_portable_kernels_match_too(tmp_path, monkeypatch):
    source, built = Path(_codec.__file__).with_name("_kernels.c"), tmp_path / "_kernels.so"
    include = sysconfig.get_path("include")
    subprocess.run(["cc", "-O0", "-DPORTABLE", "-shared", "-fPIC", "-I", include, source, "-o", built], check=True)
    portable = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_kernels", built))
    for dtype in LAYOUT_DTYPES:
        assert_matches_numpy(portable, dtype, monkeypatch, (65, 3001, 17_001))


def test_the_environment_can_turn_the_kernels_off():
    code = "from casckpt import _codec as c; assert not c.NATIVE and c.native.kernels is None"
    environment = {**os.environ, "CASCKPT_NO_KERNELS": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True)


def test_unaligned_buffers(each_version):
    plain, base = (memoryview(b"\0" + part)[1:] for part in next(pairs("float64", 3000)))
    for stored in (encode(plain, "float64"), encode_delta(plain, base, "float64")):
        out = memoryview(bytearray(len(plain) + 3))[3:]
        decode(stored, out, base)
        assert out == plain


def test_results_outlive_later_calls_in_any_thread():
    jobs = [(*pair, dtype) for dtype in ("float32", "bfloat16") for pair in pairs(dtype, 150_000)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: (encode(job[0], job[2]), encode_delta(*job)), jobs))

        def check(job, stored):
            return all(decoded(one, len(job[0]), job[1]) == job[0] for one in stored)

        assert all(pool.map(check, jobs, results))


def test_a_large_result_is_reused_only_after_its_last_view_is_gone():
    first, second = (floats(np.random.default_rng(n).normal(size=CHUNK_SIZE // 4), "float32") for n in (0, 1))
    part = np.frombuffer(encode(first, "float32")[100:], np.uint8)
    before, address = part.tobytes(), part.ctypes.data
    encode(second, "float32")
    assert part.tobytes() == before
    del part
    assert np.frombuffer(encode(second, "float32")[100:], np.uint8).ctypes.data == address


def test_the_examples_in_the_docs(each_version):
    planes = struct.pack("<BBBHHI", 2, 2, 7, 72, 0, 8) + bytes([0, 0, 2, 0, 0, 0, 0, 0])
    planes += zstandard.compress(bytes([0xDC, 0xE1]))
    assert decoded(planes, 4) == floats([1.0, -2.5], "bfloat16")
    delta = struct.pack("<BBBBI", 3, 2, 7, 2, 1) + bytes([1]) + zstandard.compress(bytes([2, 1, 1, 4]))
    assert decoded(delta, 4, floats([2.0, 1.0], "bfloat16")) == floats([2.078125, 1.0], "bfloat16")


def stored_samples():
    for dtype in ("float64", "float32", "bfloat16", "float8_e5m2"):
        for plain, base in list(pairs(dtype, 203))[:3]:
            yield bytes(encode(plain, dtype)), plain, base
            yield bytes(encode_delta(plain, base, dtype)), plain, base
    plain, base = next(pairs("bfloat16", 3000))
    yield bytes(encode(plain, "bfloat16")), plain, base
    yield bytes(encode_sparse(plain, base, "bfloat16")), plain, base


def test_wrong_lengths_are_damage(each_version):
    for stored, plain, base in stored_samples():
        for broken in (b"", stored[:1], stored[:9], stored[:-1], stored + b"\0", b"\6" + stored[1:]):
            with pytest.raises(DamagedError):
                decoded(broken, len(plain), base)
        # Steps do not tell how many unchanged elements follow the last.
        for size in (0, len(plain) // 2, len(plain) + 1 if stored[0] == 5 else 2 * len(plain)):
            with pytest.raises(DamagedError):
                decoded(stored, size, (base * 2)[:size])


def test_a_delta_needs_a_base_of_its_own_size():
    plain, base = next(pairs("float32", 500))
    for wrong in (None, base[4:]):
        with pytest.raises(DamagedError):
            decoded(encode_delta(plain, base, "float32"), len(plain), wrong)
    with pytest.raises(ValueError, match="base"):
        encode_delta(plain, base[4:], "float32")


@needs_kernels
def test_c_and_numpy_treat_damage_alike(monkeypatch):
    rng = np.random.default_rng(0)
    for stored, plain, base in stored_samples():
        for position in [*range(12), *rng.integers(len(stored), size=30)]:
            broken, outcomes = bytearray(stored), []
            broken[position] ^= 1 << rng.integers(8)
            for version in (KERNELS, None):
                use_kernels(monkeypatch, version)
                try:
                    outcomes.append(decoded(broken, len(plain), base))
                except DamagedError:
                    outcomes.append(None)
            assert outcomes[0] == outcomes[1]


def test_a_frame_that_would_swell_is_refused_in_little_memory():
    frames = [zstandard.ZstdCompressor(write_content_size=told).compress(bytes(1 << 24)) for told in (0, 1)]
    headers = [b"\1", struct.pack("<BBBHHI", 2, 4, 23, 0, 0, 0), struct.pack("<BBBBI", 3, 4, 23, 0, 0)]
    tracemalloc.start()
    try:
        for stored in (header + frame for header in headers for frame in frames):
            with pytest.raises(DamagedError):
                decoded(stored, 4096, bytes(4096))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def sparse_pairs(dtype):
    rng = np.random.default_rng(0)
    for count, share in [(70, 0.1), (1025, 0.3), (5003, 0.03), (40_000, 0.0005)]:
        base = rng.normal(0, 0.1, count)
        changed = rng.random(count) < share
        changed[[0, -1]] = True
        yield floats(np.where(changed, base * 1.3 + 0.01, base), dtype), floats(base, dtype)
    for gap in (254, 255, 256, 511, 512):
        yield floats(np.arange(2 * gap + 2) % (gap + 1) == gap, dtype), floats(np.zeros(2 * gap + 2), dtype)


@pytest.mark.parametrize("dtype", LAYOUT_DTYPES)
def test_a_sparse_delta_applies_in_place(each_version, dtype):
    for plain, base in sparse_pairs(dtype):
        stored = encode_sparse(plain, base, dtype)
        for delta in (stored, encode_delta(plain, base, dtype)):
            decode(delta, out := memoryview(bytearray(base)), out)
            assert out == plain == decoded(delta, len(plain), base)
        with pytest.raises(DamagedError):
            decoded(stored, len(plain) - ITEM_SIZES[dtype], base[: -ITEM_SIZES[dtype]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_a_chain_of_every_kind_of_link_decodes_in_one_go(each_version, dtype):
    rng = np.random.default_rng(0)
    versions = [floats(rng.normal(0, 0.1, 150_001), dtype)]
    chain = [encode(versions[0], dtype)]
    # The dense links together are more than the scratch holds.
    for share, most in [(0.03, 2), (0.001, 135), (0.2, 30_000), (0.9, 3), *[(0.48, 1)] * 9, (0.03, 133)]:
        words = np.frombuffer(versions[-1], f"<u{ITEM_SIZES[dtype]}")
        moves = (
            rng.integers(1, most + 1, len(words)) * rng.choice([-1, 1], len(words)) * (rng.random(len(words)) < share)
        )
        versions.append((words + moves).astype(words.dtype).tobytes())
        chain.append(encode_sparse(*versions[:-3:-1], dtype) or encode_delta(*versions[:-3:-1], dtype))
    assert {stored[0] for stored in chain[1:]} == ({3, 4, 5} if dtype == "bfloat16" else {3, 5})
    outs = [memoryview(bytearray(len(versions[0]))) for _ in chain]
    _codec.decode_chains([(chain[: depth + 1], out) for depth, out in enumerate(outs)])
    assert list(map(bytes, outs)) == versions


@pytest.mark.parametrize("dtype", LAYOUT_DTYPES)
def test_advancing_turns_an_intact_base_into_the_chunk(each_version, dtype):
    pairs, checksum = list(sparse_pairs(dtype)), xxhash.xxh3_64_intdigest
    buffers = [memoryview(bytearray(base)) for _, base in pairs]
    jobs = [(plain, buffer, checksum(base), dtype) for (plain, base), buffer in zip(pairs, buffers, strict=True)]
    assert _codec.advance_all(jobs) == [(encode_sparse(*pair, dtype), checksum(pair[0])) for pair in pairs]
    assert buffers == [plain for plain, _ in pairs]
    for buffer, (_, base) in zip(buffers, pairs, strict=True):
        buffer[:] = base
        buffer[len(base) // 2] ^= 1
    assert _codec.advance_all(jobs) == [None] * len(jobs)


def test_advancing_refuses_a_link_after_which_the_base_is_not_the_chunk(each_version):
    # The two overlap, so the link changes the chunk too.
    memory = memoryview(bytearray(8192))
    memory[4000] = 1
    plain, base = memory[2:], memory[:-2]
    assert _codec.advance_all([(plain, base, xxhash.xxh3_64_intdigest(base), "bfloat16")]) == [None]
    assert memory[3998] == 1


def test_checksums_are_xxh3(each_version):
    data = np.random.default_rng(0).bytes(CHUNK_SIZE)
    parts = [data[:size] for size in (0, 240, *range(241, 2200, 31), 1024, 1025, 20_480, 20_481, CHUNK_SIZE)]
    assert _codec.checksums(parts) == list(map(xxhash.xxh3_64_intdigest, parts))


def test_the_documented_steps(each_version):
    stored = struct.pack("<BBI", 5, 2, 2) + bytes.fromhex("0080") + zstandard.compress(bytes.fromhex("01 00 01 80"))
    assert decoded(stored, 8, floats([1, 1, 1, 1], "bfloat16")) == floats([1, 1.0078125, -1, 1], "bfloat16")


def test_a_sparse_delta_is_refused_where_most_elements_changed(each_version):
    assert encode_sparse(floats(np.arange(999) % 2, "float16"), bytes(2 * 999), "float16") is None


def test_the_documented_sparse_delta(each_version):
    gaps = zstandard.compress(bytes([1, 0]))
    stored = struct.pack("<BBI", 4, 2, len(gaps)) + gaps + bytes.fromhex("00 803F 0040")
    assert decoded(stored, 8, bytes(8)) == floats([0, 1, 2, 0], "bfloat16")
