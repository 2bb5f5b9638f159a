"""Nodes that share nothing but a remote are lost, change places, fill up and lose their link."""

import errno
import re
import shlex
import shutil
import time

import pytest
import torch.distributed as dist

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._distributed import sender
from casckpt._run.push import uploads
from tests.helpers.commands import invoke
from tests.helpers.launching import KILLED, assert_same, launch
from tests.helpers.mishaps import drive
from tests.helpers.nodes import SIZE, before_each_put, gathered, noisy, replica, sharded
from tests.helpers.runs import die, flip_a_bit, heard, size_of, steps_in


def lose_a_node(rank, folder, victim, last):
    uploads.LAST_PUSH_PATIENCE = 0
    run = Run(folder / f"node{rank}", remotes=[folder / "remote"], keep=Keep(last=1))
    for step in range(1, last):
        run.save(step, sharded(noisy(step)))
        run.wait()
    state = sharded(noisy(last))
    if rank == victim:
        before_each_put(folder / "remote", die)
    with pytest.raises(CasckptError):
        run.save(last, state)
        run.close()


def go_on(rank, folder, disks, expected, warning=None, offline=False):
    state = sharded(noisy(0))
    with heard() as warned, Run(folder / disks[rank], remotes=[folder / "remote"], keep=Keep(last=1)) as run:
        assert run.resume(state, offline=offline) == expected
        assert_same(gathered(state), noisy(expected))
        run.save(10, sharded(noisy(10)))
    assert rank or not warning or warning in warned()


@pytest.mark.parametrize(
    ("victim", "last", "warning"), [(1, 2, "OLDER STEP 1"), (0, 2, None), (1, 1, "STARTING FROM STEP 0")]
)
def test_a_node_that_is_lost_in_a_push_costs_only_that_step(tmp_path, victim, last, warning):
    launch(2, lose_a_node, tmp_path, victim, last, exits=[KILLED * (rank == victim) for rank in range(2)])
    shutil.rmtree(tmp_path / f"node{victim}")
    assert steps_in(tmp_path / "remote") == list(range(1, last))
    launch(2, go_on, tmp_path, ["node0", "node1"], last - 1, warning)
    assert steps_in(tmp_path / "remote") == [10]
    assert_same(Store(tmp_path / "remote").load(), noisy(10))
    assert size_of(tmp_path / "remote") < SIZE and max(size_of(tmp_path / f"node{n}") for n in (0, 1)) < SIZE / 2


def crash_before_a_push(rank, folder):
    run = Run(folder / f"node{rank}", remotes=[Remote(folder / "remote", every=100)], keep=Keep(last=1))
    run.save(1, sharded(noisy(1)))
    run.wait()
    dist.barrier()
    die()


@pytest.fixture(scope="module")
def unpushed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpushed")
    launch(2, crash_before_a_push, folder, exits=[KILLED] * 2)
    assert not steps_in(folder / "remote")
    return folder


@pytest.mark.parametrize("disks", [["node0", "node1"], ["node1", "empty", "node0"]])
def test_a_step_that_is_only_on_the_disks_resumes_wherever_the_ranks_now_are(tmp_path, unpushed, disks):
    folder = shutil.copytree(unpushed, tmp_path / "copy")
    launch(len(disks), go_on, folder, disks, 1)
    for disk in disks:
        assert {info.step for run in Store(folder / disk).runs() for info in Store(folder / disk).ls(run=run)} == {10}


def resume_offline(rank, folder):
    with Run(folder / f"node{rank}", remotes=[Remote(folder / "gone" / "remote", required=False)]) as run:
        state = sharded(noisy(0))
        assert run.resume(state) == 1
    assert_same(gathered(state), noisy(1))


def test_ranks_that_are_where_they_were_resume_without_the_remote(tmp_path, unpushed):
    launch(2, resume_offline, shutil.copytree(unpushed, tmp_path / "copy"))


def rot_on_one_node(rank, folder):
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, sharded(noisy(1)))
    for pack in folder.glob("node1/packs/*/*") if rank else ():
        flip_a_bit(pack)
    go_on(rank, folder, ["node0", "node1"], 1)


def test_a_part_that_has_rotted_is_read_from_the_remote(tmp_path):
    launch(2, rot_on_one_node, tmp_path)


def refuse():
    with FolderBackend("/")._explained():
        raise OSError(errno.EACCES, "Permission denied")


def lose_the_link(rank, folder):
    uploads.LAST_PUSH_PATIENCE = 0
    if rank:
        before_each_put(folder / "remote", refuse)
    with heard() as warned, Run(folder / f"node{rank}", "replicas", remotes=[folder / "remote"]) as run:
        run.save(1, {"model": replica(1)})
    assert rank or "in place of rank 1" in warned()
    run = Run(folder / f"node{rank}", remotes=[folder / "remote"])
    run.save(1, sharded(noisy(1)))
    for finish in run.wait, run.close:
        with pytest.raises(CasckptError, match=r"not (been )?pushed.*Permission denied"):
            finish()
        dist.barrier()


def test_a_rank_that_cannot_push_is_replaced_if_it_can_be_and_else_all_hear_of_it(tmp_path):
    launch(2, lose_the_link, tmp_path)
    assert Store(tmp_path / "remote").runs() == ["replicas"]
    assert_same(dict(Store(tmp_path / "remote").load()["model"]), dict(replica(1).state_dict()))


def push_to_folders_of_the_same_name(rank, folder):
    uploads.LAST_PUSH_PATIENCE = 0
    put, listing = FolderBackend.put, FolderBackend.list
    if rank:  # As if that path were on this node's own disk.
        FolderBackend.list = lambda self, prefix: [] if self.url.endswith("remote") else listing(self, prefix)
        FolderBackend.put = lambda self, *given: die() if self.url.endswith("remote") else put(self, *given)
    run = Run(folder / f"node{rank}", remotes=[folder / "remote"])
    run.save(1, sharded(noisy(1)))
    with pytest.raises(CasckptError, match="not the place that the first rank pushes to"):
        run.close()


def test_a_remote_that_is_another_folder_on_each_node_is_an_error(tmp_path):
    launch(2, push_to_folders_of_the_same_name, tmp_path)
    assert not steps_in(tmp_path / "remote")


def lose_the_lease(rank, folder):
    listing = FolderBackend.list

    def revoke_once(self, prefix):
        if self.url.endswith("remote") and prefix == "writers/":
            FolderBackend.list = listing
            for lease in folder.glob("remote/writers/*"):
                lease.unlink()
        return listing(self, prefix)

    FolderBackend.list = revoke_once if rank else listing
    with heard() as warned, Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, sharded(noisy(1)))
    assert not warned() and FolderBackend.list is listing


def test_a_push_whose_lease_is_revoked_starts_again_on_all_ranks(tmp_path):
    launch(2, lose_the_lease, tmp_path)
    assert_same(Store(tmp_path / "remote").load(), noisy(1))


def miss_the_packs_once(rank, folder):
    listing, held = FolderBackend.list, sender.chunks_held

    def miss(self, prefix):
        if prefix == "packs/" and self.url.endswith("node1"):
            FolderBackend.list = listing
            return []
        return listing(self, prefix)

    sender.chunks_held = lambda *given: setattr(FolderBackend, "list", miss) or held(*given)
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.save(1, sharded(noisy(1)))
        run.wait()


def test_a_listing_that_misses_packs_which_are_being_rewritten_is_no_loss(tmp_path):
    launch(2, miss_the_packs_once, tmp_path)
    assert_same(Store(tmp_path / "remote").load(), noisy(1))


def end_without_closing(rank, folder):
    before_each_put(folder / "remote", lambda: time.sleep(0.3))
    Run(folder / f"node{rank}", remotes=[Remote(folder / "remote", every=100)]).save(1, sharded(noisy(1)))
    dist.destroy_process_group()


def test_ranks_that_end_without_closing_stay_for_the_last_push(tmp_path):
    launch(2, end_without_closing, tmp_path)
    assert_same(Store(tmp_path / "remote").load(), noisy(1))


def fill_a_disk(rank, folder, keep):
    before_each_put(folder / "remote", lambda: time.sleep(0.1))
    with Run(folder / f"node{rank}" / "store", remotes=[folder / "remote"], keep=keep) as run:
        for step in range(1, 7):
            run.save(step, sharded(noisy(step)), tags=[f"at-{step}"] * (step == 1))


def test_a_small_disk_on_another_node_is_kept_free(tmp_path):
    with drive(tmp_path / "node1", int(SIZE / 2 * 0.85 * 3.5)):
        launch(2, fill_a_disk, tmp_path, Keep(last=1))
        assert steps_in(tmp_path / "node1/store") == steps_in(tmp_path / "remote") == [1, 6]


def test_max_size_counts_the_parts_on_a_node(tmp_path):
    launch(2, fill_a_disk, tmp_path, Keep(max_size=int(SIZE / 2 * 0.85 * 3.5)))
    kept = steps_in(tmp_path / "node0/store", "main")
    assert len(kept) <= 3 and {1, 6} <= set(kept) and steps_in(tmp_path / "node1/store") == kept


def stop_pushing_and_crash(rank, folder):
    run = Run(folder / f"node{rank}", remotes=[Remote(folder / "remote", every=2)], keep=Keep(last=2))
    for step in 2, 3:
        run.save(step, sharded(noisy(step)))
        run.wait()
    dist.barrier()
    die()


def be_refused(rank, folder):
    with pytest.raises(CasckptError) as refusal, Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        run.resume(sharded(noisy(0)))
    (folder / f"advice{rank}").write_text(str(refusal.value))


def choose(rank, folder, ref):
    with Run(folder / f"node{rank}", remotes=[folder / "remote"]) as run:
        state = sharded(noisy(0))
        assert run.resume(state, ref) == 3
        assert_same(gathered(state), noisy(3))
        run.save(4, sharded(noisy(4)))
    go_on(rank, folder, ["other0", "other1"], 4)


def test_the_advice_works_for_ranks_that_went_on_elsewhere_and_then_return_to_their_unpushed_steps(tmp_path):
    folder = tmp_path / "job"
    folder.mkdir()
    launch(2, stop_pushing_and_crash, folder, exits=[KILLED] * 2)
    launch(2, go_on, folder, ["other0", "other1"], 2)
    launch(2, be_refused, folder)
    advice = (folder / "advice0").read_text()
    shutil.copytree(folder, tmp_path / "before")

    for command in re.findall(r"`casckpt (.*?)`", advice):
        invoke(*shlex.split(command.replace("REF", "10")))
    launch(2, go_on, folder, ["node0", "node1"], 10)
    assert steps_in(folder / "remote")[-1] == 10

    shutil.rmtree(folder)
    (tmp_path / "before").rename(folder)
    launch(2, choose, folder, re.search(r"'(3@\w+)' is spread over the nodes", advice)[1])
