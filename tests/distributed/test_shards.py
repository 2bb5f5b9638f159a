"""State that each rank holds a slice of, with nothing but its values to show for it: FSDP1 and DeepSpeed's ZeRO."""

import functools
import importlib.util
import os
import warnings

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel

from casckpt import CasckptError, CasckptWarning, Run
from tests.data.format_2_values import Scaled
from tests.helpers.dtensors import DTensor, Shard
from tests.helpers.launching import launch


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def resumes_exactly(rank, store, build, step):
    def train(state):
        return [step(state, torch.randn(4, 8) + rank) for _ in range(3)]

    original, fresh = build(0), build(1)
    with warnings.catch_warnings(), Run(store) as run:
        warnings.simplefilter("error", CasckptWarning)
        train(original)
        run.save(1, original)
        expected = train(original)
        assert run.resume(fresh) == 1
        assert train(fresh) == expected


def with_fsdp1(rank, store, use_orig_params):
    def build(seed):
        model = FullyShardedDataParallel(network(seed), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        return {"model": model, "optimizer": optim.Adam(model.parameters(), 0.1)}

    def step(state, inputs):
        state["optimizer"].zero_grad()
        outputs = state["model"](inputs)
        outputs.square().mean().backward()
        state["optimizer"].step()
        return outputs.tolist()

    resumes_exactly(rank, store, build, step)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_each_rank_of_fsdp1_gets_its_own_moments(tmp_path, use_orig_params):
    launch(2, with_fsdp1, tmp_path, use_orig_params)


def with_deepspeed(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), DS_ACCELERATOR="cpu")
    import deepspeed

    # It would otherwise compile its own all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    def build(seed, stage, rate=0.1, accumulation=1):
        model = network(seed)
        model[0].weight.requires_grad_(False)
        zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
        config["gradient_accumulation_steps"] = accumulation
        adam = optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
        scheduler = optim.lr_scheduler.ExponentialLR(adam, 0.9)
        return {"engine": deepspeed.initialize(model=model, optimizer=adam, lr_scheduler=scheduler, config=config)[0]}

    def step(state, inputs):
        engine = state["engine"]
        outputs = engine(inputs)
        engine.backward(outputs.square().mean())
        engine.step()
        return outputs.tolist(), engine.global_steps

    # The optimizer that was given to DeepSpeed holds this rank's slice of the moments.
    trained, fresh = build(0, 2), build(1, 2)
    step(trained, torch.randn(4, 8))
    saved, resumed = ({"model": e.module, "adam": e.basic_optimizer} for e in (trained["engine"], fresh["engine"]))
    with Run(folder / "inner") as run:
        run.save(1, saved)
        run.resume(resumed)
    torch.testing.assert_close(*(each["adam"].state_dict()["state"] for each in (resumed, saved)), rtol=0, atol=0)

    for stage in range(4):
        resumes_exactly(rank, folder / str(stage), functools.partial(build, stage=stage), step)
        forked = build(1, stage, rate=0.2)
        with Run(folder / str(stage)) as run, pytest.raises(CasckptError, match="keep_hyperparameters=True"):
            run.resume(forked)
        with Run(folder / str(stage), "fork") as run:
            run.resume(forked, "main:1")
        step(forked, torch.randn(4, 8))
        assert forked["engine"].get_lr() == pytest.approx([0.2 * 0.9**4])

    bare, accumulating = {"model": build(0, 3)["engine"].module}, build(0, 2, accumulation=2)
    step(accumulating, torch.randn(4, 8))
    with Run(folder / "refused") as run:
        with pytest.raises(CasckptError, match="Put its engine into the state"):
            run.save(1, bare)
        with pytest.raises(CasckptError, match="Save only after an update"):
            run.save(1, accumulating)
        run.save(1, {"model": network(0)})
        with pytest.raises(CasckptError, match="Put its engine into the state"):
            run.resume(bare)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="`make test-deepspeed` installs it")
def test_each_rank_of_deepspeed_gets_its_own_partition(tmp_path):
    launch(2, with_deepspeed, tmp_path)


def with_only_sharded_subclasses(rank, store):
    def build(code):
        module, local = nn.Module(), Scaled(torch.full((4, 20), code, dtype=torch.int8), 0.5)
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        module.register_buffer("w", DTensor.from_local(local, mesh, [Shard(0)], run_check=False))
        return module

    with Run(store) as run:
        run.save(1, {"model": build(10 + rank)})
        run.resume({"model": (fresh := build(0))})
    assert fresh.w.to_local().codes.unique().tolist() == [10 + rank]


def test_a_module_whose_only_shards_are_of_a_subclass_is_not_taken_for_a_replica(tmp_path):
    launch(2, with_only_sharded_subclasses, tmp_path)
