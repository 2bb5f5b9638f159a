"""Steps with tables on nodes that share no disk, where each node's root lists only its own tables."""

from contextlib import suppress

import torch

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._distributed.save import RankSave
from casckpt._run.push import uploads
from tests.distributed import test_node_faults as faults
from tests.distributed.test_tables import has_roots, with_tables
from tests.helpers.launching import KILLED, launch
from tests.helpers.nodes import before_each_put, noisy, sharded
from tests.helpers.runs import die, steps_in
from tests.reliability.test_rot import rot


def save_two_steps_that_share_packs(rank, folder):
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, sharded(noisy(1)))
        run.save(2, sharded(noisy(1) | {"w0": noisy(2)["w0"]}))


def test_a_part_whose_packs_were_rewritten_can_be_tagged(tmp_path):
    launch(2, with_tables, save_two_steps_that_share_packs, tmp_path)
    store = Store(tmp_path / "node0")
    store.rm(1)
    store.gc()
    store.tag(2, "good")
    store.gc()
    assert [(info.step, list(info.tags)) for info in store.ls()] == [(2, ["good"])]
    assert has_roots(tmp_path / "node0") and not store.verify().damaged


def rot_before_a_push_that_fails(rank, folder):
    uploads.LAST_PUSH_PATIENCE = 0
    before_each_put(folder / "remote", faults.refuse)
    run = Run(folder / f"node{rank}", remotes=[Remote(folder / "remote", every=100)], keep=Keep(last=1))
    run.save(1, sharded(noisy(1)), tags="first")
    with suppress(CasckptError):
        run.wait()
    rot(folder / f"node{rank}", noisy(1)["w0"].chunk(2)[rank].numpy())
    with suppress(CasckptError):
        run.close()


def test_a_shard_that_is_stored_again_stays_on_its_node(tmp_path):
    launch(2, with_tables, rot_before_a_push_that_fails, tmp_path)
    assert not steps_in(tmp_path / "remote")
    for node in tmp_path / "node0", tmp_path / "node1":
        with Run(node, "other", keep=Keep(last=1)) as run:  # Its rotation frees the packs that no root names.
            for step in 1, 2:
                run.save(step, {"x": step})
        assert has_roots(node) and not Store(node).verify().damaged
        assert [list(info.tags) for info in Store(node).ls(run="main")] == [["first"]]


def crash_before_rank_0_commits(rank, folder):
    run = Run(folder / f"node{rank}", remotes=[Remote(folder / "remote", every=100)])
    run.save(1, sharded(noisy(1)))
    run.wait()
    commit = RankSave._commit_on_other_nodes
    RankSave._commit_on_other_nodes = lambda *given: commit(*given) or die()
    with suppress(CasckptError):
        run.save(2, sharded(noisy(2)))
        run.wait()
    die()


def test_a_failed_save_on_one_node_does_not_hide_the_step_before_from_a_new_rank_0(tmp_path):
    launch(2, with_tables, crash_before_rank_0_commits, tmp_path, exits=[KILLED] * 2)
    assert [steps_in(tmp_path / place) for place in ("node0", "node1", "remote")] == [[1], [1, 2], []]
    launch(3, with_tables, faults.go_on, tmp_path, ["empty", "node1", "node0"], 1)


def gain_a_tensor_with_inf(rank, folder):
    first = sharded(noisy(1))
    bias = sharded({"bias": torch.full((12, 1000), float("inf"))})
    with Run(folder / f"node{rank // 2}", remotes=[folder / "remote"]) as run:
        for step, state in enumerate([first, first | bias, first | bias | {"w0": bias["bias"]}], 1):
            run.save(step, state)
            run.wait()


def test_inf_is_suspect_only_in_a_tensor_that_the_step_before_had(tmp_path):
    launch(3, with_tables, gain_a_tensor_with_inf, tmp_path)
    store = Store(tmp_path / "remote")
    assert not store.info(2).suspect and store.info(3).suspect == "'w0' holds inf"
