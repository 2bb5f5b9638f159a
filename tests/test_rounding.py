"""What compact rounding does to single values."""

import ml_dtypes
import numpy as np
import pytest

from casckpt import Run, Store
from casckpt._codec import rounding
from tests.runs import size_of

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
pytestmark = pytest.mark.usefixtures("without_syncing")


def as_moment(values):
    return {"state": {0: {"exp_avg_sq": values}}, "param_groups": [{"betas": (0.9, 0.999)}]}


def through_a_store(run, step, values):
    run.save(step, as_moment(values))
    run.wait()
    return run.load()["state"][0]["exp_avg_sq"]


def every_kind_of_value(dtype):
    """Each bfloat16, and for float32 also its neighbours and some values in between."""
    if dtype == BFLOAT16:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype)
    low = np.array([0, 1, 0x8000, 0xFFFF], np.uint32)
    return (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | low).ravel().view(dtype)


@pytest.fixture(params=["numpy", "c"])
def either_version(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(rounding, "round_floats", rounding.round_with_numpy)
    elif rounding.round_floats is rounding.round_with_numpy:
        pytest.skip("the C kernel is not in use")


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16], ids=str)
def test_a_value_keeps_its_kind_and_sign_and_moves_by_less_than_half(tmp_path, dtype, either_version):
    values = every_kind_of_value(dtype)
    with Run(tmp_path, precision="compact") as run:
        loaded = through_a_store(run, 1, values)
        assert through_a_store(run, 2, loaded).tobytes() == loaded.tobytes()
    assert loaded.dtype == dtype
    with np.errstate(invalid="ignore"):
        before, after = values.astype(np.float64), loaded.astype(np.float64)
    for kind in (np.isnan, np.isinf, np.signbit, lambda array: array == 0):
        assert np.array_equal(kind(before), kind(after))
    normal = np.isfinite(before) & (np.abs(before) >= np.finfo(np.float32).tiny)
    assert np.abs(after[normal] / before[normal] - 1).max() < 0.5
    assert set(np.abs(np.frexp(after[normal])[0])) == {0.5, 0.75}


@pytest.mark.skipif(rounding.round_floats is rounding.round_with_numpy, reason="the C kernel is not in use")
@pytest.mark.parametrize("width", [2, 4])
def test_c_and_numpy_give_the_same_bytes(width):
    data = np.random.default_rng(0).bytes(100_000) + every_kind_of_value(np.float32).tobytes()
    for count in (0, 1, 31, rounding.TILE - 1, rounding.TILE, rounding.TILE + 1, len(data) // width - 1):
        for start in (0, 1):
            view = memoryview(data)[start:][: count * width]
            for bits in (0, 1, 7):
                assert rounding.round_floats(view, width, bits) == rounding.round_with_numpy(view, width, bits)


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16], ids=str)
def test_a_slow_decay_goes_on_through_many_resumes(tmp_path, dtype):
    """Rounding to the nearest would undo each 1.6%. So would, for most values, a draw that is the same each time."""
    values = np.ones(10_000, dtype)
    with Run(tmp_path, precision="compact", background=False) as run:
        for step in range(40):
            values = through_a_store(run, step, (values.astype(np.float32) * (1 - 1 / 64)).astype(dtype))
    assert values.astype(np.float32).mean() == pytest.approx((1 - 1 / 64) ** 40, rel=0.02)


def test_the_same_moments_are_stored_once_and_so_are_resumed_ones(tmp_path):
    values = np.random.default_rng(0).normal(size=1_100_003).astype(np.float32)
    with Run(tmp_path, precision="compact") as run:
        loaded = through_a_store(run, 1, values)
        first = size_of(tmp_path / "packs")
        through_a_store(run, 2, values)
        through_a_store(run, 3, loaded)
    assert size_of(tmp_path / "packs") == first < values.nbytes * 5 / 32
    assert np.abs(loaded / values - 1).max() < 0.5 and abs(np.mean(loaded / values) - 1) < 1e-3
    assert not Store(tmp_path).verify().damaged
