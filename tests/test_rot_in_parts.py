"""Rot on the disk of a node that has only a part of each step."""

import shutil

import pytest
import torch.distributed as dist

from casckpt import CasckptError, Run, Store
from casckpt._backends.folder import FolderBackend
from tests.launching import launch
from tests.nodes import noisy, sharded
from tests.runs import eventually, heard
from tests.test_format_3 import ORIGINAL, shared
from tests.test_rot import rot
from tests.test_tables import has_roots, with_tables


def mend_at_once(rank, folder):
    """Rank 2 takes its lease first, and puts its pack only when rank 1 is about to put a root, which then wins."""
    node, put = folder / f"node{min(rank, 1)}", FolderBackend.put

    def in_the_worst_order(backend, name, parts):
        if rank == 2 and name.startswith("packs/"):
            (folder / "2 has begun").touch()
            eventually((folder / "1 has listed").exists)
        if rank == 1 and name.startswith("steps/") and name.endswith(".bin"):
            (folder / "1 has listed").touch()
            eventually((folder / "2 has committed").exists)
        put(backend, name, parts)
        if rank == 2 and name.startswith("steps/") and name.endswith(".bin"):
            (folder / "2 has committed").touch()

    with heard():
        run = Run(node, remotes=[folder / "remote"])
        run.save(1, sharded(noisy(1)))
        run.wait()
        dist.barrier()
        if rank:
            rot(node, noisy(1)["w0"].chunk(3)[rank].numpy())
            FolderBackend.put = in_the_worst_order
        if rank == 1:
            eventually((folder / "2 has begun").exists)
        run.close()


def test_two_ranks_of_a_node_that_mend_at_once_both_keep_their_shards(tmp_path):
    launch(3, with_tables, mend_at_once, tmp_path)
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


def test_close_mends_the_parts_from_the_remote_where_there_is_no_snapshot(tmp_path):
    launch(2, rot_under_an_earlier_step, tmp_path)
    assert [Store(tmp_path / node).verify().damaged for node in ("node0", "node1")] == [(), ()]
