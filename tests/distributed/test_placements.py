"""DTensors of each placement that torch and transformers make, through `Run` and through DCP."""

import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _MaskPartial, _StridedShard

from casckpt import CasckptError, Run, Store
from casckpt.integrations.dcp import StoreReader, StoreWriter
from tests.helpers.launching import assert_same, launch
from tests.helpers.warm import call


def strided(dimension, groups=2):
    return _StridedShard(dimension, split_factor=groups)


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


LAYOUTS = {
    "line": [[Shard(0)], [Shard(1)], [Replicate()], [strided(0)], [strided(1, 3)]],
    "grid": [
        *([Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), strided(0)], [Replicate(), Replicate()]),
        *([strided(0), Shard(0)], [Shard(0), strided(0)], [strided(0), strided(1, 3)]),
    ],
    "row": [[strided(1)]],  # Two pairs of ranks that each hold all of it.
    "pair": [[strided(0)]],  # Two ranks hold nothing of it.
}
SHAPES = {"even": (16, 24), "uneven": (13, 29), "some empty": (1, 2), "empty": (0, 5)}
CASES = [(mesh, placements, size) for mesh in LAYOUTS for placements in LAYOUTS[mesh] for size in SHAPES]
WHOLE = {f"t{number}": numbered(*SHAPES[size]) for number, (_, _, size) in enumerate(CASES)}


def cut(meshes, tensors, shift=0):
    """Each tensor in a layout of its own, as torch cuts it. With a `shift`, each gets another's layout."""
    layouts = itertools.islice(itertools.cycle(CASES), shift * len(SHAPES), None)
    return {
        name: distribute_tensor(whole.clone(), meshes[mesh], placements, src_data_rank=None)
        for (name, whole), (mesh, placements, _) in zip(tensors.items(), layouts, strict=False)
    }


def local_parts(state):
    return {name: tensor.to_local() for name, tensor in state.items()}


def check_each_layout(folder, meshes):
    blank = {name: torch.full_like(whole, -1) for name, whole in WHOLE.items()}
    with Run(folder / "run") as run:
        run.save(1, cut(meshes, WHOLE))
        for shift, memory_is_tight in (0, False), (3, False), (5, True):
            state = cut(meshes, blank, shift)
            with mock.patch("casckpt._state.tensor_reader.fits", lambda size: not (size > 10_000 and memory_is_tight)):  # noqa: B023
                run.resume(state)
            assert_same(local_parts(state), local_parts(cut(meshes, WHOLE, shift)))
    metadata = dcp.save(cut(meshes, WHOLE), storage_writer=StoreWriter(folder / "dcp", 1))
    assert metadata.state_dict_metadata["t0"].size == WHOLE["t0"].shape
    for store, shift in ("dcp", 0), ("run", 3):
        state = cut(meshes, blank, shift)
        dcp.load(state, storage_reader=StoreReader(folder / store))
        assert_same(local_parts(state), local_parts(cut(meshes, WHOLE, shift)))


def check_partial_values(folder, mesh):
    for placement in Partial(), Partial("avg"), Partial("max"), _MaskPartial():
        state = {"w": DTensor.from_local(torch.ones(3), mesh, [placement], run_check=False)}
        with Run(folder / "partial") as run, pytest.raises(CasckptError, match=r"partial sums.*redistribute"):
            run.save(1, state)
    norm = torch.linalg.vector_norm(distribute_tensor(torch.ones(8), mesh, [Shard(0)]))
    with Run(folder / "partial") as run, pytest.raises(CasckptError, match="partial sums"):
        run.save(1, {"norm": norm})
    with pytest.raises(dcp.CheckpointException, match=r"(?i)partial"):
        dcp.save({"norm": norm}, storage_writer=StoreWriter(folder / "partial", 1))


def check_replicas_that_differ(folder, grid):
    def start(whole):
        return {
            "around": distribute_tensor(whole, grid["tensor"], [Shard(0)], src_data_rank=None),
            "hybrid": distribute_tensor(whole, grid, [Replicate(), strided(0)], src_data_rank=None),
            "copies": distribute_tensor(whole, grid, [Replicate(), Replicate()], src_data_rank=None),
        }

    own = numbered(40, 2)
    own[0, 0] = grid.get_local_rank("data")
    with Run(folder / "unlike") as run:
        run.save(1, start(numbered(40, 2)))
        run.save(2, (saved := start(own.clone())) | {"same": start(numbered(40, 2))["hybrid"]})
        for tensor in local_parts(saved).values():
            tensor.zero_()
        run.resume(saved, only=list(saved))
        assert_same(local_parts(saved), local_parts(start(own)))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 14), nn.Tanh(), nn.Linear(14, 3), nn.Linear(3, 8))


def check_fsdp_over_tensor_parallelism(folder, grid):
    def start(seed):
        model = parallelize_module(network(seed), grid["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        # As transformers cuts a fused gate and up projection.
        fused = distribute_tensor(model[3].weight.data, grid["tensor"], [strided(0)], src_data_rank=None)
        model[3].weight = nn.Parameter(fused)
        fully_shard(model, mesh=grid["data"])
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def train(state):
        state["optimizer"].zero_grad()
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach().clone()
        state["optimizer"].step()
        return local_parts(state["model"].state_dict())

    first, second = start(0), start(1)
    with Run(folder / "2d") as run:
        run.save(0, first)
        train(first)
        run.save(1, first)
        run.resume(second)
    assert_same(train(second), train(first))


def check_quantized_moments(folder):
    import torchao.optim

    def start(order):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(128, 128), mesh=dist.DeviceMesh("cpu", order))
        optimizer = torchao.optim.AdamW8bit(model.parameters())
        return {"model": model, "optimizer": optimizer}

    def codes(state):
        return state["optimizer"].state[state["model"].weight]["exp_avg"].to_local().codes

    trained = start([0, 1, 2, 3])
    trained["model"].weight.grad = trained["model"].weight.detach().clone()
    with torch.compiler.set_stance("force_eager"):
        trained["optimizer"].step()
    moment = trained["optimizer"].state[trained["model"].weight]["exp_avg"]
    with Run(folder / "quantized") as run:
        run.save(1, trained | {"moment": moment})
        run.resume(same := start([0, 1, 2, 3]), only=["model", "optimizer"])
        assert torch.equal(codes(same), codes(trained))
        permuted = start([1, 0, 2, 3])
        with pytest.raises(CasckptError, match=r"(?s)exp_avg is another shard.*same mesh"):
            run.resume(permuted, only=["model", "optimizer"])
        assert not permuted["optimizer"].state
        moved = DTensor.from_local(moment.to_local(), permuted["model"].weight.device_mesh, [Shard(0)], run_check=False)
        with pytest.raises(CasckptError, match="moment is another shard"):
            run.resume({"moment": moved}, only="moment")


def on_four_ranks(rank, folder):
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    line, pair = dist.init_device_mesh("cpu", (4,)), dist.DeviceMesh("cpu", [1, 3])
    check_each_layout(folder, {"line": line, "grid": grid, "row": grid["tensor"], "pair": pair})
    check_partial_values(folder, line)
    check_replicas_that_differ(folder, grid)
    check_fsdp_over_tensor_parallelism(folder, grid)
    check_quantized_moments(folder)


def launch_four_ranks():
    """The warm process has imported torchao, which would take each rank seconds."""
    import torchao.optim  # noqa: F401

    launch(4, on_four_ranks, Path.cwd(), forks=True)


def test_every_placement_loads_whole_and_reshards_or_is_refused(tmp_path):
    assert call("tests.distributed.test_placements.launch_four_ranks", tmp_path) is None
    for store in "run", "dcp":
        assert_same(Store(tmp_path / store).load(), WHOLE)
    assert_same(Store(tmp_path / "unlike").load()["same"], numbered(40, 2))
    assert not list(tmp_path.glob("partial/steps/*"))
    assert_same(dict(Store(tmp_path / "2d").load(0)["model"]), dict(network(0).state_dict()))


def test_llama_4_under_tensor_parallelism(tmp_path):
    assert call("tests.distributed.tensor_parallel_jobs.save_and_resume", tmp_path) is None
