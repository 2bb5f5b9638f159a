"""What compact rounding does to single values."""

import ml_dtypes
import numpy as np
import pytest

from casckpt import DamagedError, Run, Store, _codec
from casckpt._codec import rounding
from tests.codec.versions import KERNELS, needs_kernels, use_numpy
from tests.helpers.runs import size_of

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


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16], ids=str)
def test_a_value_keeps_its_kind_and_sign_and_moves_by_less_than_half(tmp_path, dtype, each_version):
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


@needs_kernels
@pytest.mark.parametrize("width", [2, 4])
def test_c_and_numpy_give_the_same_bytes(width, monkeypatch):
    use_numpy(monkeypatch)
    data = np.random.default_rng(0).bytes(100_000) + every_kind_of_value(np.float32).tobytes()
    for count in (0, 1, 31, rounding.TILE - 1, rounding.TILE, rounding.TILE + 1, len(data) // width - 1):
        for start in (0, 1):
            view = memoryview(data)[start:][: count * width]
            for bits in (0, 1, 7):
                assert KERNELS.round_floats(view, width, bits) == rounding.round_floats(view, width, bits)


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16], ids=str)
def test_a_slow_decay_goes_on_through_many_resumes(tmp_path, dtype):
    """Rounding to the nearest would undo each 1.6%. So would, for most values, a draw that is the same each time."""
    values = np.ones(10_000, dtype)
    with Run(tmp_path, precision="compact", background=False) as run:
        for step in range(16):
            values = through_a_store(run, step, (values.astype(np.float32) * (1 - 1 / 64)).astype(dtype))
    assert values.astype(np.float32).mean() == pytest.approx((1 - 1 / 64) ** 16, rel=0.02)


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


def test_a_second_moment_is_stored_and_sent_as_a_delta(tmp_path):
    draw = np.random.default_rng(0)
    values = draw.lognormal(-20, 2, 300_000).astype(np.float32)
    values[::1000] = 0
    home, remote, saved = tmp_path / "home", tmp_path / "remote", {}
    with Run(home, precision="compact", remotes=remote) as run:
        for step in range(4):
            saved[step] = values = values * draw.uniform(0.9, 1.2, len(values)).astype(np.float32) + (step == 2) * 1e-20
            through_a_store(run, step, values)
    for store in map(Store, (home, remote)):
        first, *later = (info.added_size for info in store.ls())
        assert max(later) < first / 2
        for step, values in saved.items():
            assert np.allclose(store.load(step)["state"][0]["exp_avg_sq"], values, rtol=0.5, atol=0)


def test_a_delta_between_any_rounded_chunks_is_lossless():
    plain, base = np.random.default_rng(0).integers(1 << 10, size=(2, 100_000), dtype=np.uint16) << 6
    delta, out = _codec.encode_delta(plain.data, base.data, "bfloat16"), base.copy().data
    assert delta[:4] == bytes([3, 2, 7, 3])
    _codec.decode(delta, out, out)
    assert out == plain.data
    with pytest.raises(DamagedError):
        _codec.decode(delta, np.empty(100_001, np.uint16).data, np.zeros(100_001, np.uint16).data)
