"""What saves and pushes cost in bytes, and opt-in rounding."""

import errno
import fcntl
import os
import random
from pathlib import Path

import numpy as np
import pytest

from casckpt import Keep, Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from tests.helpers.runs import flat, noise, size_of

pytestmark = pytest.mark.usefixtures("without_syncing")


def drifted(values, drift, generator):
    if drift == "bits":
        return generator.integers(0, 256, values.nbytes, np.uint8).view(values.dtype)
    with np.errstate(all="ignore"):
        return (values + drift * generator.standard_normal(values.size, np.float32)).astype(values.dtype)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.filterwarnings("ignore:.*more than max_size", "ignore:.*is suspect")
def test_neither_a_store_nor_a_push_is_larger_than_plain_files(tmp_path, monkeypatch, seed):
    choose, generator = random.Random(seed).choice, np.random.default_rng(seed)
    policies = [None, Keep(last=1), Keep(last=2), Keep(best="loss"), Keep(last=1, every=3), Keep(max_size="2.25 MB")]
    precisions = [None, None, {"0": "bf16"}, {"*": "fp16"}]
    store, remote = tmp_path / "store", tmp_path / "remote"
    options = {
        "keep": choose(policies),
        "precision": choose(precisions),
        "remotes": [Remote(remote, keep=choose(policies), every=choose([None, 2]), precision=choose(precisions))],
    }
    state = {str(i): noise(i, 1 << 17).astype(choose(["float32", "float32", "float16", "float64"])) for i in range(3)}
    drifts = {key: choose([0, 1e-7, 1e-5, 1e-3, 1, "bits"]) for key in state}
    plain, sent, put = sum(values.nbytes for values in state.values()), [], FolderBackend.put

    def counting_put(backend, name, parts):
        if Path(backend.url) == remote:
            sent.append(sum(memoryview(part).nbytes for part in parts))
        put(backend, name, parts)

    def allowed(steps):
        # The promise grants 1 MB, which at this scale would hide too much.
        return 1.01 * plain * steps + 30_000

    monkeypatch.setattr(FolderBackend, "put", counting_put)
    for session in ([1, 2, 3], [4, 5, 6]):
        with Run(store, **options) as run:
            run.resume(dict(state))
            for step in session:
                drifts[choose(list(state))] = choose([0, 1e-7, 1e-5, 1e-3, 1])
                state = {key: drifted(values, drifts[key], generator) for key, values in state.items()}
                before = {info.ref for info in Store(remote).ls()}
                sent.clear()
                run.save(step, state, metrics={"loss": generator.random()})
                run.wait()
                assert sum(sent) <= allowed(len({info.ref for info in Store(remote).ls()} - before))
                for place in (store, remote):
                    assert size_of(place) <= allowed(len(Store(place).ls()))
    assert Store(store).verify().damaged == Store(remote).verify().damaged == ()
    assert options["precision"] or flat(Store(store).load()) == flat(state)


def test_an_unchanged_state_adds_under_a_thousandth_and_a_frozen_base_is_stored_once(tmp_path):
    store, remote = tmp_path / "store", tmp_path / "remote"
    state, sizes = {"base": noise(0, 1 << 22), "adapter": noise(1, 10_000)}, []
    for step, change in [(1, 0), (2, 0), (3, 1)]:
        with Run(store, remotes=[remote]) as run:
            state["adapter"] += change * noise(step, 10_000)
            run.save(step, state)
        sizes.append(np.array([size_of(store), size_of(remote)]))
    assert max(sizes[0]) < 0.86 * state["base"].nbytes
    assert max(sizes[1] - sizes[0]) < 0.001 * state["base"].nbytes
    assert max(sizes[2] - sizes[1]) < state["adapter"].nbytes + 10_000


def test_a_small_drift_is_stored_and_pushed_as_a_small_delta_even_after_a_cold_resume(tmp_path):
    state, remote, sizes = {"w": noise(0, 200_000)}, tmp_path / "remote", []
    for step in (1, 2, 3):
        with Run(tmp_path / str(step), remotes=[remote]) as run:
            run.resume(state)
            state["w"] = state["w"] + 1e-7 * noise(step, 200_000)
            run.save(step, state)
        sizes.append(size_of(remote))
    assert max(np.diff(sizes)) < 0.4 * sizes[0]
    assert flat(Store(remote).load()) == flat(state)


def test_precision_rounds_only_the_float_tensors_under_its_path(tmp_path):
    exact = {"step": np.array(16_777_215, np.float32), "lr": 0.1234567, "counts": np.arange(70_000, 71_000)}
    state = {"model": noise(0), "optimizer": {"m": noise(1), "v": noise(2).astype("float64"), **exact}}
    before = flat(state)
    with Run(tmp_path, precision={"optimizer": "bf16"}) as run:
        run.save(1, state)
        loaded = run.load()
        assert run.info().precision == {"optimizer": "bfloat16"}
    moments = {key: (values := state["optimizer"][key]).astype("bfloat16").astype(values.dtype) for key in "mv"}
    assert flat(loaded) == flat({"model": state["model"], "optimizer": moments | exact})
    assert flat(state) == before != flat(loaded)


@pytest.mark.parametrize("has_direct_writes", [True, False])
def test_large_packs_that_bypass_the_page_cache_load_exactly(tmp_path, monkeypatch, has_direct_writes):
    real_fcntl, attempts = fcntl.fcntl, []

    def set_flags(descriptor, command, flags=0):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            attempts.append(descriptor)
            if not has_direct_writes:
                raise OSError(errno.EINVAL, "Invalid argument")
        return real_fcntl(descriptor, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", set_flags)
    steps = np.random.default_rng(0).normal(size=(2, 3_000_001)).astype("float32")
    with Run(tmp_path, keep=Keep(last=2)) as run:
        for step, weights in enumerate(steps):
            run.save(step, {"weights": weights})
    assert attempts
    assert Store(tmp_path).load()["weights"].tobytes() == steps[1].tobytes()
    assert all(path.name.endswith(f"-{path.stat().st_size}.bin") for path in tmp_path.glob("packs/*/*"))
