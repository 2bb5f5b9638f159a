"""Sharded and replicated state on nodes that share nothing but a remote."""

import os
import shutil
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from casckpt import CasckptError, CasckptWarning, Keep, PerRank, Publish, Remote, Run, Store
from casckpt._distributed import resume
from casckpt.integrations.dcp import StoreReader, StoreWriter
from tests.helpers.dtensors import Replicate, Shard
from tests.helpers.launching import assert_same, launch
from tests.helpers.nodes import SIZE, gathered, noisy, of_each_rank, replica, sharded, traffic, whole
from tests.helpers.runs import packed_size, size_of, steps_in


def save_apart(rank, folder):
    counts = traffic(folder / "remote")
    warnings.simplefilter("error", CasckptWarning)
    with Run(folder / f"node{rank}", remotes=[folder / "remote"], keep=Keep(last=2, best="loss")) as run:
        assert run.resume(sharded(whole(0))) == 0
        for step in range(1, 6):
            run.save(step, sharded(whole(step)), metrics={"loss": abs(step - 2)})
            run.wait()
            assert steps_in(folder / "remote")[-1] == step  # On every rank.
            dist.barrier()
    assert SIZE / 3 * 0.7 < counts["put"] < SIZE / 3 * 1.2
    assert counts["told"] < SIZE / 5


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    launch(3, save_apart, folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_each_rank_stores_and_pushes_its_own_shards_as_deltas(saved):
    remote = Store(saved / "remote")
    assert steps_in(saved / "remote") == steps_in(saved / "node0", "main") == [2, 4, 5]
    for step in 2, 4, 5:
        assert_same(remote.load(step), whole(step))
    assert remote.runs() == ["main"] and not remote.verify().damaged
    assert remote.info().added_size < SIZE / 20 and Store(saved / "node0").info().added_size < SIZE / 20
    for node in (saved / f"node{rank}" for rank in range(3)):
        assert steps_in(node) == [2, 4, 5]
        assert size_of(node) < SIZE / 2 and not Store(node).verify().damaged


def test_one_nodes_store_says_where_the_step_is_whole_and_can_be_completed(folder):
    node = Store(folder / "node0")
    with pytest.raises(CasckptError, match=r"spread over several nodes.*remote"):
        node.load()
    with pytest.raises(CasckptError, match="spread over several nodes"):
        node.push(folder / "elsewhere", run="main")
    node.rm(4)
    assert steps_in(folder / "node0", "main") == [2, 5]
    node.pull(folder / "remote", "latest")
    node.gc()
    assert_same(node.load(), whole(5))


def resume_apart(rank, folder, disks, most_fetched):
    counts, state = traffic(folder / "remote"), sharded(whole(0))
    with Run(folder / disks[rank], remotes=[folder / "remote"], keep=Keep(last=1)) as run:
        assert run.resume(state) == 5
        assert counts["got"] <= most_fetched[rank] and counts["told"] < 20_000
        assert_same(gathered(state), whole(5))
        run.save(6, sharded(whole(6)))


@pytest.mark.parametrize(
    ("disks", "most_fetched"),
    [
        (["node0", "empty", "node2"], [SIZE / 50, SIZE / 3, SIZE / 50]),
        (["node2", "node0"], [SIZE * 2 / 3, SIZE * 2 / 3]),
        (["empty"], [SIZE]),
    ],
)
def test_ranks_read_their_own_parts_from_their_disks_or_else_the_remote(folder, disks, most_fetched):
    launch(len(disks), resume_apart, folder, disks, most_fetched)
    assert_same(Store(folder / "remote").load(), whole(6))
    # The first rank's store spares what the policy of the earlier job keeps.
    kept = {"node0": {2, 5, 6}, "node2": {2, 6}, "empty": {6}}[disks[0]]
    for node in (folder / disk for disk in disks):
        held = {info.step for run in Store(node).runs() for info in Store(node).ls(run=run)}
        assert held == (kept - {2} if node.name == "empty" else kept)
        # After resharding, a node also has chunks of step 2 that were other ranks', and keeps them with it.
        earlier = 0 if held == {6} else SIZE * 0.9 if len(disks) == 2 else SIZE / 3 * 0.2
        assert size_of(node) < SIZE / len(disks) * 1.1 + earlier
    if len(disks) != 2:  # The shards are what they were.
        assert Store(folder / "remote").info().added_size < SIZE / (20 if disks[1:] else 1)


def resume_from_many_packs(rank, folder):
    resume.FEW_PACKS, counts, state = 2, traffic(folder / "remote"), sharded(whole(0))
    with Run(folder / f"empty{rank}", remotes=[folder / "remote"]) as run:
        run.resume(state)
        reads = of_each_rank(counts["indexes"])
    assert_same(gathered(state), whole(5))
    assert sum(reads[1:]) <= len(list(folder.glob("remote/packs/*/*")))


def test_the_ranks_read_a_large_steps_indexes_between_them(folder):
    launch(3, resume_from_many_packs, folder)


def save_to_a_service(rank, folder, url, environment):
    os.environ.update(environment)
    options = {"remotes": [url], "keep": Keep(last=1)}
    with Run(folder / f"node{rank}", **options) as run:
        for step in 1, 2:
            run.save(step, sharded(whole(step)))
            run.wait()
    with Run(folder / f"empty{rank}", **options) as run:
        state = sharded(whole(0))
        assert run.resume(state) == 2
    assert_same(gathered(state), whole(2))


def service_environment():
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "HF_"))}


def test_ranks_push_to_a_bucket(tmp_path, s3_url):
    launch(2, save_to_a_service, tmp_path, s3_url, service_environment())
    assert steps_in(s3_url) == [2] and Store(s3_url).info().added_size < SIZE / 20


def test_ranks_upload_to_a_hub_repo_and_one_commits(tmp_path, hub_repo_url, hub_api):
    launch(2, save_to_a_service, tmp_path, hub_repo_url, service_environment())
    assert steps_in(hub_repo_url) == [2] and not Store(hub_repo_url).verify().damaged
    commits = hub_api.list_repo_commits(hub_repo_url.removeprefix("hf://datasets/"), repo_type="dataset")
    assert [commit.title for commit in commits if "step" in commit.title] == ["Push step 2", "Push step 1"]


def save_reduced_copies(rank, folder):
    remotes = [
        Remote(folder / "rounded", precision={"model.w0": "bf16", "model.w1": "fp16"}),
        Remote(folder / "subset", only="model.w2"),
        Publish(folder / "published"),
    ]
    with Run(folder / f"node{rank}", remotes=remotes) as run:
        run.save(1, {"model": sharded(whole(1))})


def test_reduced_and_published_copies_are_made_from_the_parts(tmp_path):
    launch(2, save_reduced_copies, tmp_path)
    exact = whole(1)
    rounded = exact | {"w0": exact["w0"].bfloat16().float(), "w1": exact["w1"].half().float()}
    assert_same(Store(tmp_path / "rounded").load()["model"], rounded)
    assert_same(Store(tmp_path / "subset").load(only="model.w2")["model"], {"w2": exact["w2"]})
    assert_same(safetensors.torch.load_file(tmp_path / "published/model.safetensors"), rounded)


def trained(seed):
    model = replica(seed)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def share_replicas(rank, folder, node_of):
    counts, options = traffic(folder / "remote"), {"remotes": [folder / "remote"], "keep": Keep(last=1)}
    with Run(folder / f"node{node_of[rank]}", precision="compact", **options) as run:
        run.save(1, trained(1))
    size, puts = packed_size(folder / "remote"), of_each_rank(counts["put"])
    assert sum(puts) < size * 1.02 and max(puts) < size / 4 * 1.35
    counts.clear()
    with Run(folder / f"empty{node_of[rank]}", **options) as run:
        state = trained(2)
        assert run.resume(state) == 1
        got = of_each_rank(counts["got"])
    assert_same(state["model"].state_dict(), trained(1)["model"].state_dict())
    for node in set(node_of):
        assert size * 0.9 < sum(each for each, its in zip(got, node_of, strict=True) if its == node) < size * 1.1
    assert counts["told"] < 20_000


@pytest.mark.parametrize("node_of", [[0, 0, 1, 1], [0, 0, 0, 0]])
def test_replicated_state_is_pushed_once_by_all_and_fetched_once_for_each_node(tmp_path, node_of):
    launch(4, share_replicas, tmp_path, node_of)
    for store in Store(tmp_path / "node0"), Store(tmp_path / "empty0"):
        assert store.runs() == ["main"]
        assert_same(dict(store.load()["model"]), dict(trained(1)["model"].state_dict()))


def with_buffers(seed):
    """Only buffers may differ between replicas."""
    module = torch.nn.Module()
    for number, tensor in enumerate(replica(seed).state_dict().values()):
        module.register_buffer(f"buffer{number}", tensor)
    return module


def save_unequal_replicas(rank, folder):
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        for step in 1, 2, 3:
            run.save(step, {"model": with_buffers(step + 10 * rank)})
            run.wait()


def test_a_replica_that_differs_from_the_first_is_not_pushed_in_its_place(tmp_path):
    launch(2, save_unequal_replicas, tmp_path)
    assert_same(dict(Store(tmp_path / "remote").load()["model"]), dict(with_buffers(3).state_dict()))
    assert steps_in(tmp_path / "node1") == [3]


def save_hybrid(rank, folder):
    counts, mesh = traffic(folder / "remote"), dist.init_device_mesh("cpu", (2, 2))
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, sharded(whole(1), mesh, [Replicate(), Shard(0)]))
    assert SIZE / 4 * 0.7 < counts["put"] < SIZE / 4


def test_the_replicas_of_a_shard_take_turns(tmp_path):
    launch(4, save_hybrid, tmp_path)
    assert_same(Store(tmp_path / "remote").load(), whole(1))


def save_own_files(rank, folder):
    counts, path = traffic(folder / "remote"), folder / f"shard{rank}.safetensors"
    safetensors.torch.save_file(noisy(rank), path)
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, {}, files={path.name: PerRank(path)})
    assert SIZE * 0.7 < counts["put"] < SIZE and counts["told"] < 50_000


def test_files_that_are_a_ranks_own_are_pushed_by_it(tmp_path):
    launch(2, save_own_files, tmp_path)
    Store(tmp_path / "remote").restore(1, tmp_path / "out")
    for name in "shard0.safetensors", "shard1.safetensors":
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / name).read_bytes()


def save_through_dcp(rank, folder):
    counts, remote = traffic(folder / "remote"), folder / "remote"
    for step, disk in (1, "node"), (2, "node"), (3, "empty"):
        writer = StoreWriter(folder / f"{disk}{rank}", step, keep=Keep(last=2), remotes=[remote])
        dcp.save(sharded(whole(step)), storage_writer=writer)
        assert steps_in(remote)[-1] == step
    assert counts["put"] < SIZE / 2
    dcp.load(state := sharded(whole(0)), storage_reader=StoreReader(remote))
    assert_same(gathered(state), whole(3))


def test_the_dcp_writer_pushes_from_every_rank(tmp_path):
    launch(2, save_through_dcp, tmp_path)
    assert steps_in(tmp_path / "remote") == [2, 3]
    assert Store(tmp_path / "node0").info().added_size < SIZE / 20


def fork_apart(rank, folder):
    state = sharded(whole(0))
    with Run(folder / f"fork{rank}", remotes=[folder / "forked"]) as run:
        assert (run.resume(state) or run.resume(state, 4, source=folder / "remote")) == 4
        assert run.steps() == []
        assert_same(gathered(state), gathered(sharded(whole(4))))
        run.save(5, state)


def test_nodes_fork_from_a_run_of_the_same_name_in_another_store(folder):
    before = size_of(folder / "remote")
    launch(2, fork_apart, folder)
    assert steps_in(folder / "forked") == [5] and size_of(folder / "remote") == before
    with Run(folder / "alone") as run, pytest.raises(CasckptError, match="fork from its remote"):
        run.resume({}, source=folder / "node0")
    with pytest.raises(CasckptError, match="rename the run in its remote"):
        Store(folder / "node0").rename("main", "other")
