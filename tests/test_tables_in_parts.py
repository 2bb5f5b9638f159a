"""Steps with tables on nodes that share no disk, where each node's root lists only its own tables."""

from casckpt import Run, Store
from tests.launching import launch
from tests.nodes import noisy, sharded
from tests.test_tables import has_roots, with_tables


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
