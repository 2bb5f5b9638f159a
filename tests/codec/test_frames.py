"""The zstd frames that the kernels write themselves, at the edges of their Huffman codes, blocks and headers.

A standalone chunk is not decoded before it is committed, so a fault in this writer would show only at a load. Each
frame here is read back by the kernels, and by zstd and numpy, which share no code with them.
"""

import numpy as np
import pytest
import zstandard

from casckpt import _codec
from casckpt._codec import transforms
from casckpt._codec.headers import FLOAT_LAYOUTS, PLANES_HEADER
from casckpt._codec.workspace import workspace
from casckpt._format.contents import CHUNK_SIZE
from tests.codec.encodings import unframed
from tests.codec.versions import KERNELS, needs_kernels

pytestmark = needs_kernels

BLOCK = 1 << 17
DTYPES = ["float16", "bfloat16", "float32", "float64"]
FIBONACCI = [round(1.618034**n / 5**0.5) for n in range(1, 24)]

HISTOGRAMS = {
    "the two lowest symbols": {0: 3000, 1: 2000},
    "the two highest symbols": {254: 3000, 255: 2000},
    "the two ends": {0: 3000, 255: 2000},
    "the most weights that are stored plainly": dict.fromkeys(range(25), 200),
    "the fewest weights that are coded": dict.fromkeys(range(26), 200),
    "equal weights without a gap": dict.fromkeys(range(128), 100),
    "equal weights with gaps": dict.fromkeys(range(1, 256, 2), 100),
    "one common symbol and all others once": dict.fromkeys(range(256), 1) | {7: 2000},
    "the last symbol common and all others once": dict.fromkeys(range(256), 1) | {255: 2000},
    "a code of the greatest length": {symbol: 1 << max(symbol - 1, 0) for symbol in range(12)},
    "a code that is one bit too long": {symbol: 1 << max(symbol - 1, 0) for symbol in range(13)},
    "a code that is twice too long": dict(enumerate(FIBONACCI)),
    "hundreds of codes that are too long": dict.fromkeys(range(256), 1) | {n: 1 << n for n in range(8, 16)},
    "weights that skip many lengths": {0: 8000} | dict.fromkeys(range(100, 228), 8),
    "every weight, scattered": {symbol: 1 << (symbol * 7 % 11) for symbol in range(256)},
}


def shuffled(histogram):
    symbols = np.repeat(np.array(list(histogram), np.uint8), list(histogram.values()))
    return np.random.default_rng(0).permutation(symbols)


def skewed(count, chance=0.3):
    return np.random.default_rng(count).geometric(chance, count).astype(np.uint8)


def floats_with(symbols, dtype):
    """Returns noise whose elements have those symbols, apart from a shift by the exponents' floor."""
    width, mantissa = FLOAT_LAYOUTS[dtype]
    columns = np.random.default_rng(0).integers(256, size=(len(symbols), width), dtype=np.uint8)
    columns[:, -1] = symbols
    words, turn = columns.view(f"<u{width}").ravel(), transforms._rotation(width, mantissa)
    return transforms._rotate_left(words, 8 * width - turn).tobytes()


def blocks_in(frame):
    """Returns the kind of each block: "raw", "run", or its Huffman code ("new" or "same") and its header's form."""
    kinds, at = [], zstandard.frame_header_size(frame)
    while at < len(frame):
        header, first = int.from_bytes(frame[at : at + 3], "little"), frame[at + 3]
        kind = header >> 1 & 3
        kinds.append(("raw", "run")[kind] if kind < 2 else ({2: "new", 3: "same"}[first & 3], first >> 2 & 3))
        at += 3 + (1 if kind == 1 else header >> 3)
    return kinds


def round_trip(symbols, dtype="float16"):
    """Has the kernels encode floats with those symbols. Returns the kinds of their blocks, or none if they declined."""
    plain = memoryview(floats_with(symbols, dtype))
    room = PLANES_HEADER.size + len(plain) + 8
    buffer = memoryview(bytearray(b"\xaa" * (room + 64)))
    [size] = KERNELS.encode_planes(((*FLOAT_LAYOUTS[dtype], plain, buffer[:room]),), workspace.scratch(room))
    assert size <= len(plain) and buffer[room:] == b"\xaa" * 64
    if not size:
        return []
    stored = bytes(buffer[:size])
    _, *layout, raw_size = PLANES_HEADER.unpack_from(stored)
    raw, frame = stored[PLANES_HEADER.size :][:raw_size], stored[PLANES_HEADER.size + raw_size :]
    by_numpy, by_kernels = bytearray(len(plain)), bytearray(len(plain))
    assert transforms.join(*layout, zstandard.decompress(frame), raw, memoryview(by_numpy))
    _codec.decode(stored, memoryview(by_kernels))
    assert by_numpy == by_kernels == bytes(plain)
    return blocks_in(frame)


@pytest.mark.parametrize("case", HISTOGRAMS)
def test_a_degenerate_histogram_gets_a_code(case):
    [(code, _)] = round_trip(shuffled(HISTOGRAMS[case]))
    assert code == "new"


def test_random_histograms_get_codes():
    rng = np.random.default_rng(0)
    for _ in range(150):
        alphabet = rng.permutation(rng.integers(8, 257))[: rng.integers(8, 257)]
        shares = np.exp2(-rng.integers(0, rng.integers(5, 20), len(alphabet)).astype(float))
        symbols = np.append(alphabet, rng.choice(alphabet, 6000, p=shares / shares.sum()))
        assert round_trip(symbols) == [("new", 2)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_size_around_the_limits_of_the_headers(dtype):
    counts = [*range(1, 130), *range(254, 259), *range(1021, 1029), *range(16_382, 16_388), 65_791, 65_792]
    kinds = {kind for count in counts for kind in round_trip(skewed(count), dtype)}
    assert kinds >= {("new", 0), ("new", 2), ("new", 3)}


def test_every_tail_after_a_full_block():
    """With two symbols the shortest tails take a single byte, in the smallest block that zstd reads."""
    symbols = np.random.default_rng(0).integers(2, size=2 * BLOCK, dtype=np.uint8)
    symbols[BLOCK : BLOCK + 2] = 0, 1
    tails = {round_trip(symbols[: BLOCK + tail])[-1] for tail in (*range(12), 1023, 1024, 16_384)}
    assert tails == {("new", 3), "run", "raw", ("same", 0), ("same", 2), ("same", 3)}


def test_a_code_is_reused_across_raw_blocks_and_runs_but_not_for_a_symbol_that_it_lacks():
    usual = skewed(BLOCK)
    noise = np.random.default_rng(1).integers(256, size=BLOCK, dtype=np.uint8)
    with_a_stranger = np.append(usual[1:], 200)
    blocks = round_trip(np.concatenate([usual, noise, np.full(BLOCK, 9), usual, with_a_stranger]), "float16")
    assert blocks == [("new", 3), "raw", "run", ("same", 3), ("new", 3)]


@pytest.mark.parametrize(
    "strangers", [[0], [4999], [0, 4999], [31], [32], [100, 101, 133], range(0, 5000, 50)], ids=str
)
def test_runs_with_other_symbols_anywhere(strangers):
    symbols = np.full(5000, 3)
    symbols[list(strangers)] = 4
    assert round_trip(symbols)


def test_a_frame_that_barely_fits_or_does_not_is_never_cut_short():
    rng = np.random.default_rng(0)
    was_written = {bool(round_trip(rng.integers(symbols, size=2000))) for symbols in range(160, 257)}
    assert was_written == {False, True}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_whole_chunk_whose_histogram_drifts(dtype):
    count = CHUNK_SIZE // FLOAT_LAYOUTS[dtype][0]
    blocks = round_trip(skewed(count, 0.1) + (np.arange(count) // 100_000 * 20).astype(np.uint8), dtype)
    assert blocks == [("new", 3)] * (count // BLOCK)


@pytest.mark.parametrize("count", [300, 1023, 1024, 16_383, 16_384, 65_791, 65_792, 300_000])
def test_the_kernels_read_the_frames_of_their_own_links_and_so_does_zstd(count):
    rng = np.random.default_rng(count)
    uneven = [rng.geometric(chance, count) for chance in (0.02, 0.5, 0.99, 0.9999)]
    drifting = rng.geometric(0.3, count) + np.arange(count) // 100_000 * 50
    for changes in (*uneven, drifting, rng.integers(1, 256, count), rng.choice([1, 255], count)):
        plain = np.zeros((count, 3), np.uint8)
        plain[:, 0] = np.clip(changes, 1, 255)
        stored = bytes(_codec.encode_sparse(plain.tobytes(), bytes(3 * count), "float8_e5m2"))
        assert unframed(stored) == stored[:6] + b"\0".ljust(count, b"\2") + plain[:, 0].tobytes()
        out = bytearray(3 * count)
        job = ((memoryview(stored),), memoryview(out))
        assert KERNELS.decode_chains((job,), workspace.scratch(len(out))) == [1] and out == plain.tobytes()
