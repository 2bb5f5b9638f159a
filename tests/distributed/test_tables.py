"""Steps with a table for each rank. Only very large ones have them, so the ranks here lower that threshold."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from casckpt import CasckptError, DamagedError, Keep, PerRank, Remote, Run, Store
from casckpt._distributed import save, table_view
from casckpt._format.tables import is_root
from tests.compatibility.test_format_2 import exact
from tests.distributed import test_node_faults as faults
from tests.helpers.commands import invoke
from tests.helpers.dtensors import Replicate, Shard
from tests.helpers.launching import KILLED, assert_same, launch
from tests.helpers.nodes import SIZE, gathered, noisy, replica, sharded, whole
from tests.helpers.runs import flip_a_bit, heard, size_of, steps_in
from tests.helpers.second_reader import SecondReader
from tests.helpers.second_reader_tables import joined_tables


def with_tables(rank, function, *arguments):
    save.MOST_MERGED_SHARDS = 0
    function(rank, *arguments)


def has_roots(store):
    bodies = [path.read_bytes()[int(path.stem.split("-")[-2]) :] for path in store.glob("steps/main/*/*.bin")]
    return bodies and all(map(is_root, bodies))


def state_at(step, rank):
    return {"weights": sharded(whole(step)), "head": replica(step)[0], "position": PerRank([rank, step])}


def assert_readable_by_the_docs(store, step):
    reader = SecondReader(store)
    (root,) = (body for record, body in reader.manifests("main") if record["step"] == step)
    assert exact(reader.tree(joined_tables(reader, root)), bare=True) == exact(Store(store).load(step), bare=True)


def assert_whole(loaded, step):
    assert_same(loaded["weights"], whole(step))
    assert_same(dict(loaded["head"]), dict(replica(step)[0].state_dict()))
    assert loaded["position"] == [[rank, step] for rank in range(3)]


def train(rank, folder, disk):
    remotes = [
        folder / "remote",
        Remote(folder / "rounded", precision={"weights.w0": "bf16"}),
        Remote(folder / "subset", only="head"),
    ]
    with heard() as warned, Run(folder / disk.format(rank), remotes=remotes, keep=Keep(last=2)) as run:
        for step in 1, 2, 3:
            run.save(step, state_at(step, rank))
            run.wait()
    assert not warned()

    # Each rank reads its own table, and those of ranks 0 and 1, which stand for all.
    read, read_tables = [], table_view.read_tables
    table_view.read_tables = lambda *given: read.extend(table.rank for table in given[2]) or read_tables(*given)
    with Run(folder / f"empty{rank}", remotes=[Remote(folder / "remote", read_only=True)]) as run:
        state = state_at(0, 0)
        assert run.resume(state) == 3
    assert sorted(read) == sorted({0, 1, rank})
    assert_same(gathered(state["weights"]), whole(3))
    assert_same(state["head"].state_dict(), replica(3)[0].state_dict())
    assert state["position"].value == [rank, 3]

    # With the ranks in another order, the root's extents lead each to its shards.
    mesh = dist.DeviceMesh("cpu", [2, 0, 1])
    with Run(folder / disk.format(rank), remotes=[Remote(folder / "remote", read_only=True)]) as run:
        run.resume(state := {"weights": sharded(whole(0), mesh)}, only="weights")
    assert_same(state["weights"]["w1"].to_local(), whole(3)["w1"].chunk(3)[(rank + 1) % 3])


@pytest.fixture(scope="module", params=["node{}", "node0"], ids=["nodes", "shared disk"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    launch(3, with_tables, train, folder, request.param)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_tables_are_pushed_as_deltas_and_rotated(saved):
    remote = Store(saved / "remote")
    for store in (saved / "remote", saved / "rounded", *saved.glob("node*")):
        assert has_roots(store) and steps_in(store) == [2, 3] and not Store(store).verify().damaged
    for step in 2, 3:
        assert_whole(remote.load(step), step)
    assert remote.info().added_size < SIZE / 5 and size_of(saved / "remote") < SIZE * 1.3
    assert_same(Store(saved / "rounded").load()["weights"], whole(3) | {"w0": whole(3)["w0"].bfloat16().float()})
    assert_same(dict(Store(saved / "subset").load(only="head")["head"]), dict(replica(3)[0].state_dict()))


def test_the_documented_format_is_enough_to_merge_them(folder):
    assert_readable_by_the_docs(folder / "remote", 3)


def test_one_process_copies_tags_rewinds_and_collects_them(folder):
    Store(folder / "remote").push(folder / "second", 2, 3)
    store = Store(folder / "second")
    store.tag(2, "good")
    invoke("rewind", folder / "second", 2)
    assert has_roots(folder / "second")
    store.rm(3)
    store.gc()
    assert_whole(store.load("good"), 2)
    assert not store.verify().damaged and size_of(folder / "second") < SIZE * 1.1


@pytest.mark.parametrize("size", [min, max], ids=["a table", "a shard"])
def test_damage_is_found_and_the_repair_outlasts_a_rotation(folder, size):
    store = Store(folder / "second")
    Store(folder / "remote").push(folder / "second", 3)
    flip_a_bit(size(folder.glob("second/packs/*/*"), key=lambda pack: pack.stat().st_size))
    with pytest.raises(CasckptError, match="damaged"):
        store.load()
    assert store.verify(repair_from=folder / "remote").repaired
    with Run(folder / "second", "other", keep=Keep(last=1)) as run:
        for step in 1, 2:
            run.save(step, {"x": torch.full((1000,), step)})
    assert_whole(Store(folder / "second").load(run="main"), 3)


def save_unequal_and_flawed(rank, folder):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    with Run(folder / "store") as run:
        state = sharded(whole(1), mesh, [Replicate(), Shard(0)])
        state["w0"].to_local().add_(rank // 2)
        run.save(1, state)
        run.resume(again := sharded(whole(0), mesh, [Replicate(), Shard(0)]))
        assert_same(again["w0"].to_local(), state["w0"].to_local())
        state = sharded(whole(2))
        state["w2"].to_local()[0, 0] = float("nan") if rank == 3 else 0
        run.save(2, state)
        run.wait()
        with pytest.raises(CasckptError, match="do not make up one tensor"):
            run.save(3, {f"w{rank // 3}": state["w0"]})
            run.wait()


def test_rank_0_sees_unequal_replicas_flaws_and_gaps_in_tables_that_it_does_not_read(tmp_path):
    launch(4, with_tables, save_unequal_and_flawed, tmp_path)
    store = Store(tmp_path / "store")
    assert has_roots(tmp_path / "store") and steps_in(tmp_path / "store") == [1, 2]
    assert_same(store.load(1)["w0"], [whole(1)["w0"] + rank // 2 for rank in range(4)])
    assert_readable_by_the_docs(tmp_path / "store", 1)
    assert "'w2' holds NaN" in store.info(2).suspect


def test_tables_that_are_only_on_the_disks_resume_in_place_or_elsewhere(tmp_path):
    launch(2, with_tables, faults.crash_before_a_push, tmp_path, exits=[KILLED] * 2)
    assert has_roots(tmp_path / "node1")
    launch(2, with_tables, faults.resume_offline, tmp_path)
    launch(3, with_tables, faults.go_on, tmp_path, ["empty", "node1", "node0"], 1)
    assert_same(Store(tmp_path / "remote").load(), noisy(10))


def save_replicas_that_differ_between_the_samples(rank, folder):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    with Run(folder / "store") as run:
        state = sharded({"w0": whole(1)["w0"]}, mesh, [Shard(0), Replicate()])
        state["w0"].to_local().add_(rank % 2)
        run.save(1, state)
        run.resume(again := {"w0": whole(0)["w0"]})
    assert_same(again["w0"], whole(1)["w0"] + rank % 2)


def test_a_rank_gets_no_shards_of_a_replica_that_differed_from_its_own(tmp_path):
    launch(4, with_tables, save_replicas_that_differ_between_the_samples, tmp_path)


def resume_offline_on_the_other_node(rank, folder):
    remote = Remote(folder / "gone" / "remote", required=False)
    with Run(folder / f"node{1 - rank}", remotes=[remote]) as run, pytest.raises(DamagedError):
        run.resume(sharded(noisy(0)))


def test_ranks_that_have_swapped_nodes_do_not_start_over_for_lack_of_the_remote(tmp_path):
    launch(2, with_tables, faults.crash_before_a_push, tmp_path, exits=[KILLED] * 2)
    launch(2, with_tables, resume_offline_on_the_other_node, tmp_path)


def resume_from_a_body_and_a_root(rank, folder):
    with Run(folder / f"old{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, sharded(noisy(1)))
        run.save(2, sharded(noisy(1) | {"w0": noisy(2)["w0"]}))
        run.wait()
    if not rank:  # A step whose packs were rewritten gets one body when it is tagged.
        Store(folder / "remote").push(folder / "node0", 1, 2)
        store = Store(folder / "node0")
        store.rm(1)
        store.gc()
        store.tag(2, "good")
        assert has_roots(folder / "remote") and not has_roots(folder / "node0")
    dist.barrier()
    state = noisy(0)
    with Run(folder / f"node{rank}", remotes=[Remote(folder / "remote", read_only=True)]) as run:
        assert run.resume(state) == 2
    assert_same(state, noisy(1) | {"w0": noisy(2)["w0"]})


def test_ranks_resume_together_from_copies_with_and_without_tables(tmp_path):
    launch(3, with_tables, resume_from_a_body_and_a_root, tmp_path)


def save_a_file_on_each_rank(rank, folder):
    names = {f"w{number}": f"model-0000{number + 1}-of-00004.safetensors" for number in range(4)}
    own, index = names[f"w{rank}"], "model.safetensors.index.json"
    save_file({f"w{rank}": noisy(1)[f"w{rank}"].clone()}, folder / own)
    files = {own: PerRank(folder / own)}
    if not rank:
        (folder / index).write_text(json.dumps({"weight_map": names}))
        files[index] = folder / index
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, {}, files=files)


def resume_from_the_files(rank, folder):
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.resume(state := {"model": noisy(0)})
    assert_same(state["model"], noisy(1))


def test_files_that_are_spread_over_the_tables_make_a_whole_step(tmp_path):
    launch(4, with_tables, save_a_file_on_each_rank, tmp_path)
    assert has_roots(tmp_path / "remote") and not Store(tmp_path / "remote").info().suspect
    reader = SecondReader(tmp_path / "remote")
    files = reader.files(joined_tables(reader, reader.manifests("main")[0].body))
    assert len(files) == 5 and all(data == (tmp_path / name).read_bytes() for name, data in files.items())
    launch(4, with_tables, resume_from_the_files, tmp_path)
