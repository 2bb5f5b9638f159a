"""torch.distributed.checkpoint's save, async_save and load on a store."""

import fractions
import inspect
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from casckpt import CasckptError, Keep, NotFoundError, Run, Store
from casckpt.integrations.dcp import StoreReader, StoreWriter
from tests.helpers.dtensors import Shard, distribute_tensor, require_fsdp2
from tests.helpers.launching import KILLED, assert_same, example, has_step, launch
from tests.helpers.runs import before_put

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save(store, step, state, **options):
    dcp.save(state, storage_writer=StoreWriter(store, step, **options))


def load(store, state, *ref, **options):
    dcp.load(state, storage_reader=StoreReader(store, *ref, **options))
    return state


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    require_fsdp2()
    store = tmp_path_factory.mktemp("dcp") / "store"
    launch(2, example, "dcp.py", [store], init=False)
    return store


def test_the_example_killed_and_resumed_ends_the_same(tmp_path, unbroken):
    launch(2, example, "dcp.py", [tmp_path], 13, partial(has_step, tmp_path, 10), init=False, exits=[KILLED] * 2)
    assert Store(tmp_path).info().step == 10
    launch(2, example, "dcp.py", [tmp_path], init=False)
    store = Store(tmp_path)
    assert_same(store.load(20), Store(unbroken).load(20))
    assert [(info.step, info.ranks, list(info.metrics)) for info in store.ls()] == [
        (15, 2, ["loss"]),
        (20, 2, ["loss"]),
    ]
    assert not store.verify().damaged and not list(tmp_path.glob("writers/*"))


def reshard(rank, source, target):
    mesh = dist.init_device_mesh("cpu", (3,))
    weight = distribute_tensor(torch.zeros(500, 64), mesh, [Shard(1)])
    load(source, {"model": {"0.weight": weight}})
    state = {"weight": weight, "row": distribute_tensor(torch.ones(1, 4), mesh, [Shard(0)])}
    save(target, 1, state)
    with pytest.raises(dcp.CheckpointException, match="a store that all ranks see"):
        save(target / f"disk{rank}", 1, state)
    save(target, 2, state)
    with pytest.raises(dcp.CheckpointException, match="found different steps"):
        load(target, state, 1 + rank % 2)


def test_shards_of_two_ranks_load_on_three_and_on_one_and_export(tmp_path, unbroken):
    weights = Store(unbroken).load()["model"]
    launch(3, reshard, unbroken, tmp_path / "store")
    assert_same(Store(tmp_path / "store").load(), {"weight": weights["0.weight"], "row": torch.ones(1, 4)})
    model = nn.Sequential(nn.Linear(64, 500), nn.Tanh(), nn.Linear(500, 64))
    load(unbroken, {"model": model})
    assert_same(dict(model.state_dict()), weights)
    Store(unbroken).export(20, tmp_path / "out", only="model")
    assert_same(safetensors.torch.load_file(tmp_path / "out" / "model.safetensors"), weights)


def values(seed):
    random.seed(seed)
    return {
        "tensors": [torch.full((3, 40), seed).bfloat16().t(), {"flag": torch.tensor(seed % 2 == 0)}, seed],
        "empty": torch.zeros(0, 4),
        "plain": {"rng": random.getstate(), "list": [seed, None, "é"], "pair": (torch.ones(50) * seed, 2**70)},
        "counts": (Counter({seed: 2}), torch.float16),
        "long": bytes([seed]) * 5000,
    }


def test_plain_values_are_stored_as_data(tmp_path):
    save(tmp_path, 1, values(1) | {"array": np.arange(30)})
    loaded = load(tmp_path, values(2) | {"array": None})
    for tree in loaded, Store(tmp_path).load():
        assert tree.pop("array").tolist() == list(range(30))
        assert_same(tree, values(1))


def test_other_objects_reach_dcps_unpickler_only_on_request(tmp_path):
    save(tmp_path, 1, {"w": torch.ones(2), "share": fractions.Fraction(1, 3)})
    state = {"w": torch.zeros(2), "share": None}
    with pytest.raises(dcp.CheckpointException, match=r"pickled share.*allow_pickle=True"):
        load(tmp_path, state)
    assert not state["w"].any()
    assert type(Store(tmp_path).load()["share"]) is bytes
    assert load(tmp_path, {"w": torch.zeros(2)})["w"].all()
    assert load(tmp_path, state, allow_pickle=True)["share"] == fractions.Fraction(1, 3)


def test_dcp_and_run_read_each_others_steps(tmp_path):
    first, second, third = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(3))
    with Run(tmp_path) as run:
        run.save(1, {"model": first, "epoch": 4})
    state = load(tmp_path, {"model": second, "epoch": 0})
    save(tmp_path, 2, state)
    state = {"model": third, "epoch": 0}
    with Run(tmp_path) as run:
        assert (run.resume(state), state["epoch"]) == (2, 4)
    assert_same(third.state_dict(), first.state_dict())


def test_deltas_rotation_refs_and_going_back(tmp_path):
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    keep = Keep(last=1, best="loss")
    for step, loss in enumerate([3, 1, 2, 2], 1):
        weight[step] += 1
        state = {"w": weight, "step": step}
        save(tmp_path, step, state, keep=keep, metrics={"loss": loss}, tags=["warm"] * (step == 1))
    first, best, last = Store(tmp_path).ls()
    assert (first.step, best.step, last.step) == (1, 2, 4) and last.added_size < first.added_size / 3
    assert [load(tmp_path, {"step": 0}, ref)["step"] for ref in ("warm", "best", "latest")] == [1, 2, 4]
    with pytest.raises(dcp.CheckpointException, match=r"already at step 4.*parent=STEP"):
        save(tmp_path, 3, state)
    save(tmp_path, 3, state, parent=2)
    assert StoreReader(tmp_path).step == 3


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_failed_save_commits_nothing_and_holds_up_no_collection(tmp_path):
    with pytest.raises(dcp.CheckpointException, match="cannot save"):
        save(tmp_path, 1, {"w": torch.ones(4, dtype=torch.complex32)})
    assert not list(tmp_path.glob("writers/*")) + list(tmp_path.glob("steps/*"))


def test_a_writer_that_a_collector_gave_up_writes_again(tmp_path):
    def give_up():
        for lease in tmp_path.glob("writers/*"):
            lease.unlink()
        Store(tmp_path).gc()

    before_put("steps/", give_up)
    save(tmp_path, 1, {"w": torch.arange(99)})
    assert_same(Store(tmp_path).load(), {"w": torch.arange(99)})


def test_what_cannot_work_is_refused(tmp_path):
    for store in tmp_path, tmp_path / "missing":
        with pytest.raises(NotFoundError):
            StoreReader(store)
    with pytest.raises(CasckptError, match="needs a folder"):
        StoreWriter("s3://bucket/prefix", 1)
    with pytest.raises(CasckptError, match="leave out checkpoint_id"):
        dcp.save({}, storage_writer=StoreWriter(tmp_path, 1), checkpoint_id="step-1")
    if "use_collectives" in inspect.signature(dcp.save).parameters:  # Older versions of torch lack it.
        with pytest.raises(CasckptError, match="use_collectives=True"):
            dcp.save({}, storage_writer=StoreWriter(tmp_path, 1), use_collectives=False)


def test_a_latest_step_with_nan_is_not_served(tmp_path):
    with Run(tmp_path) as run, pytest.warns(match="suspect"):
        run.save(1, {"weight": torch.ones(3)})
        run.save(2, {"weight": torch.full((3,), torch.nan)})
        run.wait()
    with pytest.raises(CasckptError, match="healthy"):
        StoreReader(tmp_path)
    assert [StoreReader(tmp_path, ref).step for ref in ("healthy", 2)] == [1, 2]


def test_a_misnamed_best_metric_and_a_fresh_start_beside_a_store_are_refused(tmp_path):
    writer = StoreWriter(tmp_path / "inner", 1, keep=Keep(best="val_loss"), metrics={"val/loss": 1.0})
    with pytest.raises(dcp.CheckpointException, match="step 1 is saved, but with the metric 'val/loss'"):
        dcp.save({"x": 1}, storage_writer=writer)
    assert StoreReader(tmp_path / "inner").step == 1
    with pytest.raises(CasckptError, match="a store further down"):
        StoreReader(tmp_path)
