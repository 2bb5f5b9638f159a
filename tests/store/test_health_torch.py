"""Suspect steps of real torch training: modules, files, ranks and the integrations."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from casckpt import Keep, PerRank, Run, Store
from casckpt.integrations.dcp import StoreWriter
from tests.helpers import warm
from tests.helpers.commands import invoke
from tests.helpers.dtensors import Shard, distribute_tensor, require_fsdp2
from tests.helpers.launching import launch

pytestmark = pytest.mark.filterwarnings("ignore:.*suspect")


def verdicts(store):
    return [(info.step, info.suspect) for info in Store(store).ls()]


def test_training_is_healthy_until_its_weights_blow_up(tmp_path):
    net = nn.Linear(8, 8)
    net.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))
    optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    state = {"optimizer": optimizer, "net": net, "scheduler": scheduler, "scaler": scaler}
    with Run(tmp_path) as run:
        run.save(0, state)
        # The scaler skips the step that overflows, and nothing skips the last.
        for step, (factor, is_scaled) in enumerate([(1, True), (math.inf, True), (math.inf, False)], 1):
            optimizer.zero_grad()
            scaler.scale(factor * net(torch.randn(4, 8)).square().sum()).backward()
            if is_scaled:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            run.save(step, state)
    problem = "'net.weight' holds NaN, and 5 more tensors have gone bad"
    assert verdicts(tmp_path) == [(0, None), (1, None), (2, None), (3, problem)]


def test_a_module_whose_parameters_were_freed_is_suspect_live_and_in_a_file(tmp_path):
    net = nn.ParameterDict({"w": torch.randn(8, 8)})
    with Run(tmp_path / "live") as run:
        for step in (1, 2):
            run.save(step, {"net": net})
            torch.save({"model": net.state_dict()}, tmp_path / "last.pt")
            Store(tmp_path / "files").save(tmp_path / "last.pt", step)
            net["w"].data = torch.empty(0)
    assert verdicts(tmp_path / "live") == [(1, None), (2, "'net.w' has become empty")]
    assert verdicts(tmp_path / "files") == [(1, None), (2, "'last.pt:model.w' has become empty")]


def spoil_on_the_last_rank(rank, folder):
    mesh = dist.init_device_mesh("cpu", (2,))
    sharded, own = distribute_tensor(torch.randn(64, 8), mesh, [Shard(0)]), nn.Linear(30, 1)
    with Run(folder / "sharded", keep=Keep(2)) as one, Run(folder / "own", keep=Keep(2)) as other:
        for step in (1, 2, 3, 4):
            if step == 3 and rank:
                sharded.to_local()[0, 0] = own.weight.data[0, 0] = math.inf
            one.save(step, {"w": sharded})
            other.save(step, {"net": PerRank(own)})
            dcp.save({"w": sharded}, storage_writer=StoreWriter(folder / "dcp", step, keep=Keep(2)))


def test_what_one_rank_holds_makes_the_step_suspect(tmp_path):
    require_fsdp2()
    launch(2, spoil_on_the_last_rank, tmp_path)
    for store, name in (("sharded", "w"), ("dcp", "w"), ("own", "net.weight")):
        assert verdicts(tmp_path / store) == [(2, None), (4, f"{name!r} holds inf")]


def spoil_on_another_node(rank, folder):
    state = {"w": distribute_tensor(torch.randn(64, 8), dist.init_device_mesh("cpu", (2,)), [Shard(0)])}
    options = {"keep": Keep(2, best="score", best_mode="min"), "remotes": [folder / "remote"]}
    with Run(folder / f"node{rank}", **options) as run:
        for step in range(1, 7):
            state["w"].to_local()[0, 0] = math.nan if step > 3 and rank else step
            run.save(step, state)
            run.wait()
            if step == 2 and not rank:
                Store(folder / "remote").set_metrics(1, {"score": 1})
    with Run(folder / f"node{rank}", **options) as run:
        for ref, step in (("healthy", 3), ("best", 1)):
            assert run.resume(state, ref) == state["w"].to_local()[0, 0] == step


@pytest.mark.slow
def test_nodes_that_share_only_a_remote_keep_the_healthy_and_the_best_scored_step(tmp_path):
    require_fsdp2()
    launch(2, spoil_on_another_node, tmp_path)
    assert verdicts(tmp_path / "remote") == [(1, None), (3, None), (6, "'w' holds NaN")]
    assert [info.step for info in Store(tmp_path / "node1").ls()] == [1, 3, 6]


@pytest.mark.slow
def test_trainer_keeps_the_checkpoint_from_before_its_weights_overflow(tmp_path):
    # The first step makes the weights huge, and the second makes them NaN.
    options = {"learning_rate": 1e30, "max_steps": 5, "save_steps": 1, "save_total_limit": 2, "eval_strategy": "no"}
    options |= {"load_best_model_at_end": False, "metric_for_best_model": None, "remote": tmp_path / "remote"}
    warm.call("tests.integrations.trainer_jobs.train", tmp_path, **options)
    for store in ("ckpt", "remote"):
        assert [(step, bool(problem)) for step, problem in verdicts(tmp_path / store)] == [(1, False), (5, True)]


@pytest.mark.slow
def test_lightning_checkpoints_are_examined_but_not_for_their_callbacks_inf(tmp_path):
    from casckpt.integrations.lightning import CasckptIO

    io = CasckptIO(tmp_path / "ckpt")
    for step, (weight, best) in enumerate([(1, 0.5), (2, math.inf), (math.nan, 1), (math.nan, 1)], 1):
        checkpoint = {
            "global_step": step,
            "optimizer_states": [],
            "state_dict": {"w": torch.full((30,), float(weight))},
            "callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(float(best))}},
        }
        io.save_checkpoint(checkpoint, tmp_path / "last.ckpt")
    io.teardown()
    assert verdicts(tmp_path / "ckpt") == [(2, None), (4, "'checkpoint.state_dict.w' holds NaN")]
    invoke("rewind", tmp_path / "ckpt", "healthy")
    io = CasckptIO(tmp_path / "ckpt")
    assert io.load_checkpoint(io.resume(tmp_path))["global_step"] == 2
    io.teardown()
