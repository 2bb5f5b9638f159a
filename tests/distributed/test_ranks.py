"""`Run` on several gloo ranks: the DDP and FSDP2 examples, and what a save and a resume hold."""

import shutil
import warnings
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed import run as torchrun

from casckpt import CasckptError, CasckptWarning, Keep, PerRank, Run, Store
from casckpt._base.pool import Pool
from casckpt._state import Stager, capture
from tests.helpers.dtensors import Replicate, Shard, distribute_tensor, require_fsdp2
from tests.helpers.launching import EXAMPLES, KILLED, assert_same, example, free_port, has_step, launch
from tests.helpers.runs import size_of


def run_example(name, store, remote, ranks=2):
    launch(ranks, example, name, [store, remote], init=False)


def kill_example(name, store, remote):
    launch(2, example, name, [store, remote], 13, partial(has_step, remote, 10), init=False, exits=[KILLED] * 2)
    assert Store(remote).info().step == 10


def run_under_torchrun(rank, *arguments):
    # Forked workers need not import torch again.
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--start-method=fork"]
    torchrun.main([*options, "--run-path", *map(str, arguments)])


@pytest.fixture(scope="module")
def unbroken_ddp(tmp_path_factory):
    """Started by torchrun, so that its own store is tried too."""
    folder = tmp_path_factory.mktemp("ddp")
    launch(1, run_under_torchrun, EXAMPLES / "ddp.py", folder / "store", folder / "remote", init=False)
    return folder / "store"


@pytest.fixture(scope="module")
def unbroken_fsdp(tmp_path_factory):
    require_fsdp2()
    folder = tmp_path_factory.mktemp("fsdp")
    run_example("fsdp.py", folder / "store", folder / "remote")
    return folder / "store"


@pytest.mark.parametrize("disk", ["shared", "of-rank-{rank}"])
def test_ddp_killed_and_resumed_on_an_empty_disk_ends_the_same(tmp_path, unbroken_ddp, disk):
    kill_example("ddp.py", tmp_path / "first" / disk, tmp_path / "remote")
    run_example("ddp.py", tmp_path / "second" / disk, tmp_path / "remote")
    resumed, unbroken = Store(tmp_path / "remote"), Store(unbroken_ddp)
    assert_same(resumed.load(20), unbroken.load(20))
    assert resumed.info().metrics == unbroken.info().metrics
    assert [(info.step, info.ranks) for info in resumed.ls()] == [(15, 2), (20, 2)]
    assert Store(tmp_path / "second" / disk.format(rank=0)).runs() == ["main"]


def test_fsdp_killed_and_resumed_on_an_empty_disk_ends_the_same(tmp_path, unbroken_fsdp):
    kill_example("fsdp.py", tmp_path / "first", tmp_path / "remote")
    run_example("fsdp.py", tmp_path / "second", tmp_path / "remote")
    assert_same(Store(tmp_path / "remote").load(20), Store(unbroken_fsdp).load(20))
    for store in Store(tmp_path / "second"), Store(tmp_path / "remote"):
        assert [info.step for info in store.ls()] == [15, 20]
        assert not store.verify().damaged
    assert not list(tmp_path.glob("second/writers/*"))


def resume_sharded(rank, store):
    model = nn.Sequential(nn.Linear(64, 500), nn.Dropout(0.1), nn.Linear(500, 64))
    fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with Run(store) as run:
        assert run.resume(state) == 20
        run.save(21, state)
        model(torch.ones(2, 64)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("ranks", [3, 1])
def test_fsdp_state_of_two_ranks_resumes_on_another_number(tmp_path, unbroken_fsdp, ranks):
    store = shutil.copytree(unbroken_fsdp, tmp_path / "store")
    launch(ranks, resume_sharded, store)
    assert Store(store).info(21).ranks == ranks
    assert_same(Store(store).load(21), Store(store).load(20))


def test_one_process_resumes_and_exports_sharded_state(tmp_path, unbroken_fsdp):
    model = nn.Sequential(nn.Linear(64, 500), nn.Dropout(0.1), nn.Linear(500, 64))
    with Run(shutil.copytree(unbroken_fsdp, tmp_path / "store")) as run:
        assert run.resume({"model": model}, only="model") == 20
    Store(unbroken_fsdp).export(20, tmp_path / "out", only="model")
    assert_same(safetensors.torch.load_file(tmp_path / "out" / "model.safetensors"), dict(model.state_dict()))


def save_replicas(rank, store):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024))
    with Run(store / f"{rank}") as run:
        run.save(1, {"model": model, "plain copy": model.state_dict()})


def test_ddp_stores_the_model_once(tmp_path):
    launch(3, save_replicas, tmp_path)
    size = 1024 * 1025 * 4
    assert size / 2 < size_of(tmp_path / "0" / "packs") < size
    assert Store(tmp_path / "0").load()["plain copy"]["module.weight"].shape == (1024, 1024)


def mixed_state(rank, seed):
    torch.manual_seed(seed + rank)
    return {
        "own model": PerRank(nn.Linear(1200, 1000)),
        "position": seed + rank,
        "agreed": np.arange(100) + seed,
        "nested": {"same": seed, "own": torch.randn(rank + 1, 50)},
    }


def keep_entries_per_rank(rank, folder):
    (folder / f"{rank}.txt").write_text(f"from {rank}")
    state, fresh = mixed_state(rank, 10), mixed_state(rank, 20)
    with Run(folder / f"store{rank}", background=bool(rank)) as run:
        run.save(1, state, files={"both": folder / f"{rank}.txt", f"only{rank}": folder / f"{rank}.txt"})
    draw = torch.rand(3)
    with Run(folder / f"store{rank}") as run:
        assert run.resume(fresh) == 1
        assert torch.equal(torch.rand(3), draw)
        run.save(2, fresh)


def resume_entries_on_three(rank, folder):
    state = mixed_state(0, 30)
    with Run(folder / "store0") as run:
        with pytest.raises(CasckptError, match=r"(?s)position differs between the 2 ranks.*only="):
            run.resume(state)
        assert run.resume(state, only=["agreed", "nested.same"]) == 2
    assert (state["agreed"][0], state["nested"]["same"], state["position"]) == (10, 10, 30)


def test_entries_that_differ_travel_to_rank_0_and_back(tmp_path):
    launch(2, keep_entries_per_rank, tmp_path)
    store = Store(tmp_path / "store0")
    for step in 1, 2:
        saved = store.load(step)
        assert saved["position"] == [10, 11]
        assert saved["nested"]["same"] == saved["agreed"][0] == 10
        for rank in range(2):
            assert_same(saved["nested"]["own"][rank], mixed_state(rank, 10)["nested"]["own"])
            torch.manual_seed(10 + rank)
            assert_same(dict(saved["own model"][rank]), dict(nn.Linear(1200, 1000).state_dict()))
    assert store.info(2).added_size < 50_000
    with pytest.warns(CasckptWarning, match="tensors that are in no file"):
        store.restore(1, tmp_path / "out")
    texts = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert texts == {"both": "from 0", "both.casckpt-rank-1": "from 1", "only0": "from 0", "only1": "from 1"}
    launch(3, resume_entries_on_three, tmp_path)


def save_stages(rank, store):
    stage = nn.Linear(8, 8 + rank)
    with Run(store, background=False) as run:
        with pytest.raises(CasckptError, match=r"modules at state\['stage'\] differ.*PerRank"):
            run.save(1, {"stage": stage})
        # An optimizer needs no mark: it is a replica only if its module is one.
        optimizer = torch.optim.SGD(stage.parameters())
        run.save(1, {"stage": PerRank(stage), "optimizer": optimizer, f"only on {rank}": rank})
        state = {"stage": PerRank(nn.Linear(8, 8 + rank)), "optimizer": optimizer, f"only on {rank}": None}
        run.resume(state, only=list(state))
        assert state[f"only on {rank}"] == rank


def test_modules_that_are_no_replicas_have_to_be_marked(tmp_path):
    launch(2, save_stages, tmp_path)
    assert [stage["bias"].shape for stage in Store(tmp_path).load()["stage"]] == [(8,), (9,)]


def test_rank_0_counts_replicated_state_once_against_the_memory_of_its_node(monkeypatch):
    model = nn.Linear(1000, 1000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr("casckpt._state.save.stage.fits", lambda size: size < 6_000_000)
    assert Stager(Pool(0)).stage(capture({"model": model}, ranks=8))
    assert not Stager(Pool(0)).stage(capture({"model": PerRank(model)}, ranks=8))


WHOLE = torch.arange(7 * 90, dtype=torch.float32).reshape(7, 90)


def save_on_a_grid(rank, store):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    layouts = {"tiles": [Shard(0), Shard(1)], "hybrid": [Replicate(), Shard(0)], "copies": [Replicate(), Replicate()]}
    state = {name: distribute_tensor(WHOLE, mesh, placements) for name, placements in layouts.items()}
    state["one row"] = distribute_tensor(WHOLE[:1], mesh, [Shard(0), Shard(0)])
    state["model"] = nn.Linear(9, 9)
    with warnings.catch_warnings(), Run(store, precision={"tiles": "bf16", "model.weight": "bf16"}) as run:
        warnings.simplefilter("error", CasckptWarning)
        run.save(1, state)
        swapped = {"hybrid": distribute_tensor(torch.zeros(7, 90), mesh, [Shard(1), Shard(0)])}
        run.resume(swapped, only="hybrid")
    assert torch.equal(swapped["hybrid"].full_tensor(), WHOLE)


def test_dtensors_on_a_two_dimensional_mesh(tmp_path):
    launch(4, save_on_a_grid, tmp_path)
    expected = {"tiles": WHOLE.bfloat16().float(), "hybrid": WHOLE, "copies": WHOLE, "one row": WHOLE[:1]}
    assert_same(Store(tmp_path).load(only=list(expected)), expected)


def save_slow_changes(rank, store):
    torch.manual_seed(0)
    state = {"w": distribute_tensor(torch.randn(512, 512), dist.init_device_mesh("cpu", (2,)), [Shard(0)])}
    for steps in (1, 2), (3,):
        with Run(store) as run:
            run.resume(state)
            for step in steps:
                state["w"] *= 1 + 1e-6
                run.save(step, state)


def test_every_ranks_shards_become_deltas_also_after_a_resume(tmp_path):
    launch(2, save_slow_changes, tmp_path)
    first, *later = (info.added_size for info in Store(tmp_path).ls())
    assert first > 512 * 512 * 3
    assert max(later) < first / 4


def use_groups(rank, folder):
    pair = dist.new_group([1, 2])
    with Run(folder, f"alone{rank}", group=None) as run:
        if rank:
            run.save(rank, {"rank": rank})
    if rank:
        with Run(folder, "pair", group=pair, keep=Keep(last=1)) as run:
            run.save(1, {"rank": rank})
            run.wait()
            if rank == 2:
                assert (run.steps(), run.load(), run.info().ranks) == ([1], {"rank": [1, 2]}, 2)
    else:
        with pytest.raises(CasckptError, match="that this rank belongs to"):
            Run(folder, group=pair)
    dist.barrier()
    if rank == 0:
        with Run(folder, "alone2") as only_read:
            assert only_read.load() == {"rank": 2}


def test_a_subgroup_and_opting_out(tmp_path):
    launch(3, use_groups, tmp_path)
    assert Store(tmp_path).runs() == ["alone1", "alone2", "pair"]


def end_without_closing(rank, folder):
    early = Run(folder / "early")
    dist.init_process_group("gloo")
    with pytest.raises(CasckptError, match="before the ranks were initialised"):
        early.save(1, {})
    state = {"w": distribute_tensor(WHOLE, dist.init_device_mesh("cpu", (2,)), [Shard(0)])}
    Run(folder / "store", remotes=[folder / "remote"]).save(1, state)
    dist.destroy_process_group()


def test_a_script_that_ends_just_after_save_lands_and_pushes_the_step(tmp_path):
    launch(2, end_without_closing, tmp_path, init=False)
    assert_same(Store(tmp_path / "remote").load(), {"w": WHOLE})
