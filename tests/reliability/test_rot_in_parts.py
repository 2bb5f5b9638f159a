"""Rot on the disk of a node that has only a part of each step."""

import os
import shutil

import pytest
import torch.distributed as dist

from casckpt import CasckptError, Keep, Run, Store
from casckpt._backends.folder import FolderBackend
from tests.compatibility.test_format_3 import ORIGINAL, shared
from tests.distributed.test_tables import has_roots, with_tables
from tests.helpers.launching import launch
from tests.helpers.nodes import noisy, sharded
from tests.helpers.runs import eventually, flip_a_bit, heard
from tests.reliability.test_rot import rot


def mend_at_once(rank, folder):
    node, put = folder / f"node{min(rank, 1)}", FolderBackend.put

    def when_both_have_listed(backend, name, parts):
        if name.startswith("packs/"):
            (folder / f"rank {rank} has listed").touch()
            eventually(lambda: len(list(folder.glob("rank * has listed"))) == 2)
        put(backend, name, parts)

    with heard():
        run = Run(node, remotes=[folder / "remote"])
        run.save(1, sharded(noisy(1)))
        run.wait()
        dist.barrier()
        if rank:
            rot(node, noisy(1)["w0"].chunk(3)[rank].numpy())
            FolderBackend.put = when_both_have_listed
        run.close()


def test_two_ranks_of_a_node_that_mend_at_once_both_keep_their_shards(tmp_path):
    launch(3, with_tables, mend_at_once, tmp_path)
    with Run(tmp_path / "node1", "other", keep=Keep(last=1)) as run:  # Its rotation frees the packs that no step keeps.
        for step in 1, 2:
            run.save(step, {"x": step})
    assert has_roots(tmp_path / "node1") and not Store(tmp_path / "node1").verify().damaged


@pytest.mark.parametrize("form", ["parts", "parts-with-tables"])
def test_a_part_is_repaired_from_a_store_that_has_its_chunks(tmp_path, form):
    node = shutil.copytree(ORIGINAL / form / "node1", tmp_path / "node1")
    rot(node, shared.sharded(1).chunk(2)[1].numpy())
    source = shutil.copytree(ORIGINAL / "tables", tmp_path / "whole")
    assert 1 in [damage.step for damage in Store(node).verify().damaged]
    assert Store(node).verify(repair_from=source).repaired
    Store(node).gc()
    assert not Store(node).verify().damaged
    with pytest.raises(CasckptError, match="spread over several nodes"):
        Store(node).load(1)


def rot_under_an_earlier_step(rank, folder):
    with heard(), Run(folder / f"node{rank}", remotes=[folder / "remote"], background=False) as run:
        for step in 1, 2:
            run.save(step, sharded(noisy(1)))
            run.wait()
        rot(folder / f"node{rank}", noisy(1)["w0"].chunk(2)[rank].numpy())


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    launch(2, rot_under_an_earlier_step, folder := tmp_path_factory.mktemp("mended"))
    return folder


def test_close_mends_the_parts_from_the_remote_where_there_is_no_snapshot(mended):
    assert [Store(mended / node).verify().damaged for node in ("node0", "node1")] == [(), ()]


@pytest.mark.parametrize("node", ["node0", "node1"])
@pytest.mark.parametrize(
    "spoil", [os.unlink, lambda pack: pack.write_bytes(pack.read_bytes()[:-20])], ids=["pack", "index"]
)
def test_verify_misses_no_pack_of_a_part_and_a_pull_mends_it(tmp_path, mended, node, spoil):
    store = Store(folder := shutil.copytree(mended / node, tmp_path / node))
    store.gc()  # It rewrites the pack that had rotted, which is no loss.
    assert not store.verify().damaged
    spoil(max(folder.glob("packs/*/*"), key=lambda pack: pack.stat().st_size))
    assert [damage.step for damage in store.verify().damaged] == [1, 2]
    store.pull(mended / "remote")
    assert not store.verify().damaged


def test_two_manifests_with_one_rotten_table_do_not_stand_in_for_each_other(tmp_path):
    store = Store(folder := shutil.copytree(ORIGINAL / "tables", tmp_path / "store"))
    manifests = {path: path.read_bytes() for path in folder.glob("steps/main/*/*.bin")}
    store.tag(1, "twice")
    for path, data in manifests.items():  # As if the delete of its first name had failed.
        path.write_bytes(data)
    root = next(store._repo.root(name) for name in store._repo.manifests.values() if name.step == 1)
    flip_a_bit(folder / root.tables[0].pack.path)
    packs = set(folder.glob("packs/*/*"))
    with pytest.raises(CasckptError, match="no space was freed"):
        Store(folder).gc()
    assert set(folder.glob("packs/*/*")) == packs
