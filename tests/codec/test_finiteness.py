"""The search for NaN and inf, in C and in numpy, against what numpy and ml_dtypes call finite."""

import numpy as np
import pytest

from casckpt._base.flaws import HAS_INF, HAS_NAN
from casckpt._codec import finiteness
from casckpt._codec.finiteness import flaws_in
from casckpt._format.dtypes import FLOATS, numpy_dtype


@pytest.fixture(autouse=True)
def each_version_quietly(each_version):
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64", "complex128"])
def test_any_bit_pattern_is_told_apart_at_any_place_and_alignment(dtype):
    kind = numpy_dtype(dtype)
    values = np.frombuffer(np.random.default_rng(0).bytes(kind.itemsize << 16), kind)
    values = np.concatenate([values, np.array([np.inf, -np.inf, np.nan]).astype(kind)])
    finite, odd = values[np.isfinite(values)], values[~np.isfinite(values)]
    assert not any(flaws_in(finite[:count].tobytes(), dtype) for count in (*range(70), len(finite)))
    for at in range(67):
        for value in (odd[at % len(odd)], odd[-1 - at % min(3, len(odd))]):
            chunk = finite[:67].copy()
            chunk[at] = value
            assert flaws_in(memoryview(b"." + chunk.tobytes())[1:], dtype) == (HAS_NAN if np.isnan(value) else HAS_INF)


def test_an_extreme_value_is_found_in_every_word_of_a_long_chunk():
    values = np.ones(2 * 16384 + 1003, "f2")
    for at in (*range(0, len(values), 4), len(values) - 1):
        values[at] = np.inf
        assert finiteness.has_match(values.data.cast("B"), 2, 0x7C00, 0x7C00), at
        values[at] = 1
    assert not flaws_in(values.tobytes(), "float16")


@pytest.mark.parametrize(
    "values, flaws",
    [
        ([-np.inf], 0),
        ([0.0, -0.0, -np.inf], 0),
        ([1, 1, -np.inf], 0),
        ([0, 1, -np.inf], HAS_INF),
        ([np.inf, -np.inf], HAS_INF),
        ([0, np.inf], HAS_INF),
        ([0, -np.inf, np.nan], HAS_NAN),
    ],
)
def test_only_a_mask_may_hold_inf(values, flaws):
    assert flaws_in(np.array(values, "f4").tobytes(), "float32") == flaws
