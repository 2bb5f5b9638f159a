"""Rot in the shard of a rank other than the first, whose step holds on to its chunks by their packs."""

import shutil

import pytest
import torch.distributed as dist

from casckpt import Keep, Run, Store
from tests.distributed.test_rank_faults import sharded, whole
from tests.distributed.test_tables import has_roots, with_tables
from tests.helpers.launching import assert_same, launch
from tests.helpers.runs import heard
from tests.reliability.test_rot import rot


def train(rank, store, later_steps):
    with Run(store, keep=Keep(last=1)) as run:
        run.save(1, sharded(0), tags="first")
        run.wait()
        dist.barrier()
        if rank == 1:
            rot(store, whole(0)[3:].numpy())
        dist.barrier()
        for step in later_steps:
            run.save(step, sharded(0))


@pytest.mark.parametrize("later_steps", [[], [2, 3]])
def test_a_shard_that_is_stored_again_stays_for_every_step_that_needs_it(tmp_path, later_steps):
    launch(2, with_tables, train, tmp_path, later_steps)
    assert has_roots(tmp_path)
    with Run(tmp_path, keep=Keep(last=1)) as run:  # Its rotation frees the packs that no root names.
        run.save(9, {"other": 1})
    assert_same(Store(tmp_path).load("first"), {"w": whole(0)})
    assert Store(tmp_path).verify().damaged == ()


@pytest.mark.parametrize("is_noticed", [True, False], ids=["by the save", "by verify"])
def test_rot_under_a_root_is_seen_though_another_step_has_that_chunk_for_now(tmp_path, is_noticed):
    store, sound, elsewhere = tmp_path / "store", tmp_path / "sound", tmp_path / "elsewhere"
    launch(2, with_tables, save_a_tagged_step, sound)
    Store(sound).push(store)
    rot(store, whole(0)[3:].numpy())
    with heard(), Run(store if is_noticed else elsewhere, "other", keep=Keep(last=1)) as run:
        run.save(1, {"half": whole(0)[3:].clone()})
    if not is_noticed:  # As if it had been saved at the same time as the root.
        shutil.copytree(elsewhere, store, dirs_exist_ok=True)
    assert_same(Store(store).load("first", run="main"), {"w": whole(0)})
    repaired = Store(store).verify(repair_from=sound).repaired
    with heard(), Run(store, "other", keep=Keep(last=1)) as run:
        run.save(2, {"other": 1})
    assert_same(Store(store).load("first", run="main"), {"w": whole(0)})
    assert [damage.run for damage in repaired] == ([] if is_noticed else ["main"])
    assert not Store(store).verify().damaged


def save_a_tagged_step(rank, store):
    with Run(store) as run:
        run.save(1, sharded(0), tags="first")
