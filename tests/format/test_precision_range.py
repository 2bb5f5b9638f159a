"""`precision=` leaves a tensor exact if the narrower type has too little range for it."""

import threading

import numpy as np
import pytest

from casckpt import Remote, Run, Store
from casckpt._format import rounded_blobs
from tests.helpers.runs import flat, noise

pytestmark = pytest.mark.usefixtures("without_syncing")

TO_FP16 = {"optimizer": "fp16"}


@pytest.mark.parametrize("on_the_remote", [False, True])
def test_a_tensor_that_would_underflow_or_overflow_stays_exact(tmp_path, on_the_remote):
    fits = np.append(noise(0), np.float32([0, -np.inf]))
    moments = {
        "exp_avg_sq": (1e-4 * noise(1)) ** 2,
        "one tiny value in the last chunk": np.append(np.ones(1 << 19, "f4") / 3, np.float32(1e-9)),
        "few digits left": 1e-6 * (1 + np.abs(noise(2))),
        "huge": 1e6 * noise(3),
        "inline": np.float32([0.1, 1e-9]),
    }
    remote = Remote(tmp_path / "remote", precision=TO_FP16 if on_the_remote else None)
    with Run(tmp_path / "s", remotes=remote, precision=None if on_the_remote else TO_FP16) as run:
        run.save(1, {"optimizer": moments | {"fits": fits}})
    assert flat(Store(tmp_path / "remote").load()["optimizer"]) == flat(
        moments | {"fits": fits.astype("f2").astype("f4")}
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_lowest_float_stays_finite_beside_a_signalling_nan(tmp_path):
    values = np.full(100, np.finfo("f4").min)
    values.view("u4")[0] = 0x7F80_0001
    with Run(tmp_path, precision={"mask": "bf16"}) as run:
        run.save(1, {"mask": values})
        run.wait()
        loaded = run.load(1)["mask"]
    assert np.isnan(loaded[0]) and (loaded[1:].view("u4") == 0xFF7F_0000).all()


def test_the_training_thread_does_not_search_the_values(tmp_path, monkeypatch):
    threads, search = [], rounded_blobs._is_in_range
    monkeypatch.setattr(
        rounded_blobs, "_is_in_range", lambda *a: threads.append(threading.current_thread()) or search(*a)
    )
    with Run(tmp_path, precision=TO_FP16) as run:
        run.save(1, {"optimizer": noise(0)})
    assert threads and threading.current_thread() not in threads


def sharded_moments():
    """Only the last rank's shard of the first is too small."""
    tiny = np.abs(noise(1, 4000)) + 1
    tiny[-1] = 1e-12
    return {"tiny": tiny, "fits": np.abs(noise(2, 4000)) + 1}


def save_shards(rank, folder):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    from tests.helpers.dtensors import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    moments = {name: distribute_tensor(torch.from_numpy(m), mesh, [Shard(0)]) for name, m in sharded_moments().items()}
    for number, store in enumerate([folder / "shared", folder / f"node{rank}"]):
        with Run(store, "by the run", precision=TO_FP16, remotes=folder / f"remote{number}") as run:
            run.save(1, {"optimizer": moments})
        with Run(store, "by the remote", remotes=Remote(folder / f"remote{number}", precision=TO_FP16)) as run:
            run.save(1, {"optimizer": moments})


@pytest.mark.slow
def test_all_shards_stay_exact_if_one_has_to(tmp_path):
    from tests.helpers.launching import launch

    launch(2, save_shards, tmp_path)
    expected = sharded_moments()
    expected["fits"] = expected["fits"].astype("f2").astype("f4")
    for remote in ("remote0", "remote1"):
        for run in ("by the run", "by the remote"):
            found = Store(tmp_path / remote).load(run=run)["optimizer"]
            assert flat({name: value.numpy() for name, value in found.items()}) == flat(expected), (remote, run)
