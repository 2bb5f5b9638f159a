"""No disk stays full: what the policy has given up, and what dead writers left, makes room."""

import shutil
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import casckpt
from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._store.repo import repo
from tests.helpers.commands import invoke
from tests.helpers.mishaps import around, drive, exact_steps, packs_in, stalled_packs
from tests.helpers.runs import heard, noise, save_steps, size_of, state_at, steps_in
from tests.reliability.unrotated import unrotated

pytestmark = pytest.mark.usefixtures("without_syncing")

SIZE = 50_000
"""Elements in each tensor, enough for a checkpoint to dwarf its manifest and a file system's blocks."""


@pytest.fixture(scope="module")
def checkpoint_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one checkpoint")
    save_steps(folder, [1], size=SIZE)
    return size_of(folder)


@pytest.fixture
def small_disk(tmp_path, checkpoint_size):
    """A store's place on a disk with room for 3.5 checkpoints."""
    with drive(tmp_path / "disk", 3.5 * checkpoint_size):
        yield tmp_path / "disk/store"


def save_without_rotating(path, steps, last=2, **options):
    with unrotated():
        save_steps(path, steps, size=SIZE, keep=Keep(last), **options)


@pytest.mark.parametrize("background", [False, True], ids=["streamed", "background"])
def test_a_restart_after_a_kill_before_rotation_makes_room_and_goes_on(small_disk, background):
    save_without_rotating(small_disk, [1, 2, 3])
    save_steps(small_disk, [4, 5], size=SIZE, keep=Keep(last=2), background=background)
    assert exact_steps(small_disk, SIZE) == [4, 5]


@pytest.mark.parametrize("older", [[1, 2], [1, 2, 3]], ids=str)
@pytest.mark.filterwarnings("ignore:step .* is restored straight from the remote")
def test_a_node_that_holds_older_steps_resumes_from_a_remote_and_goes_on(tmp_path, small_disk, older):
    remote = tmp_path / "remote"
    save_without_rotating(small_disk, older, remotes=[remote])
    save_steps(tmp_path / "other node", [5, 6], size=SIZE, keep=Keep(last=2), remotes=[remote])
    save_steps(small_disk, [7, 8], size=SIZE, keep=Keep(last=2), remotes=[remote])
    assert exact_steps(small_disk, SIZE) == exact_steps(remote, SIZE) == [7, 8]


def test_a_remote_filled_by_a_kill_before_rotation_makes_room_and_goes_on(tmp_path, small_disk):
    save_without_rotating(small_disk, [1, 2, 3])
    save_steps(tmp_path / "local", [4, 5], size=SIZE, keep=Keep(last=2), remotes=[small_disk])
    assert exact_steps(small_disk, SIZE) == [4, 5]


@pytest.mark.filterwarnings("ignore:step .* was not saved")
def test_a_save_that_cannot_fit_deletes_nothing_that_the_policy_keeps(small_disk):
    save_steps(small_disk, [1, 2, 3], size=SIZE, keep=Keep(last=3))
    with pytest.raises(casckpt.NoSpaceError, match="4"):
        save_steps(small_disk, [4], size=SIZE, keep=Keep(last=3))
    assert exact_steps(small_disk, SIZE) == [1, 2, 3]


def leave_a_dead_writer(store, scratch):
    """What a process on another host leaves when it is killed before its manifest: a pack, and a fresh lease.

    A `Run` or `Store` that is made afterwards knows as little of the store as one in a new process.
    """
    repo._findings.pop(str(store), None)
    save_steps(scratch, [999], size=SIZE)
    (pack,) = packs_in(scratch)
    target = store / pack.relative_to(scratch)
    target.parent.mkdir(exist_ok=True)
    shutil.copy(pack, target)
    (store / "writers" / f"{pack.name.partition('.')[0]}-{'0' * 12}-4242").touch()


@pytest.mark.parametrize("where", ["local", "remote"])
def test_space_is_freed_by_the_second_save_after_a_writer_died_on_another_host(tmp_path, checkpoint_size, where):
    options = {"keep": Keep(last=1), "remotes": [tmp_path / "remote"]}
    save_steps(tmp_path / "local", [1], size=SIZE, **options)
    leave_a_dead_writer(tmp_path / where, tmp_path / "scratch")
    with Run(tmp_path / "local", **options) as run:
        run.resume(state_at(0, SIZE))
        for step in (2, 3):
            run.save(step, state_at(step, SIZE))
            run.wait()
        assert size_of(tmp_path / where) < 1.5 * checkpoint_size
    assert exact_steps(tmp_path / where, SIZE) == [3]


@pytest.mark.parametrize("where", ["local", "remote"])
def test_a_disk_filled_by_a_writer_that_died_on_another_host_takes_the_next_save(tmp_path, small_disk, where):
    save_steps(small_disk, [1, 2], size=SIZE, keep=Keep(last=2))
    leave_a_dead_writer(small_disk, tmp_path / "scratch")
    local, remotes = (small_disk, []) if where == "local" else (tmp_path / "local", [small_disk])
    save_steps(local, [3, 4], size=SIZE, keep=Keep(last=2), remotes=remotes)
    assert exact_steps(small_disk, SIZE) == [3, 4]


@pytest.mark.parametrize("trouble", ["down", "slow"])
@pytest.mark.filterwarnings("ignore:a push failed")
def test_max_size_holds_while_milestones_wait_for_a_remote(tmp_path, checkpoint_size, trouble):
    local, remote = tmp_path / "local", tmp_path / "remote"
    cap, milestones = int(2.5 * checkpoint_size), range(7010, 7090, 10)
    run = Run(local, keep=Keep(every=10, max_size=cap), remotes=[remote])
    if trouble == "down":
        remote.rename(tmp_path / "away")
    with stalled_packs(remote):
        for step in milestones:
            run.save(step, state_at(step, SIZE))
        held, size = run.steps(), size_of(local)
    if trouble == "down":
        (tmp_path / "away").rename(remote)
    run.close()
    # The step that a slow push is reading may stay beyond the cap.
    assert size <= cap + checkpoint_size * (trouble == "slow")
    assert held[-1] == milestones[-1]
    assert set(held[-1:] if trouble == "slow" else held) <= set(exact_steps(remote, SIZE))


@pytest.mark.filterwarnings("ignore:step .* is restored straight from the remote")
def test_a_node_without_room_for_the_remote_s_step_loses_nothing_that_the_policy_keeps(tmp_path, small_disk):
    remote, keep = tmp_path / "remote", Keep(last=1, every=1)
    save_steps(small_disk, [1, 2, 3], size=SIZE, keep=keep, remotes=[remote])
    save_steps(tmp_path / "other node", [4], size=SIZE, remotes=[remote])
    with Run(small_disk, keep=keep, remotes=[remote]) as run:
        assert run.resume(state_at(0, SIZE)) == 4
    assert exact_steps(small_disk, SIZE) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:step .* was not saved")
def test_making_room_spares_the_only_step_until_the_next_has_landed(tmp_path, checkpoint_size):
    with drive(tmp_path / "disk", 1.5 * checkpoint_size):
        save_steps(tmp_path / "disk/store", [1], size=SIZE, keep=Keep(last=1))
        with pytest.raises(CasckptError, match="space"):
            save_steps(tmp_path / "disk/store", [2], size=SIZE, keep=Keep(last=1))
        assert exact_steps(tmp_path / "disk/store", SIZE) == [1]


@pytest.mark.filterwarnings("ignore:step .* was not saved")
def test_making_room_spares_the_step_that_training_went_back_to(small_disk):
    save_without_rotating(small_disk, [1, 2, 3])
    with suppress(casckpt.NoSpaceError), Run(small_disk, keep=Keep(last=2)) as run:
        run.resume(state_at(0, SIZE), 1)
        run.save(4, state_at(4, SIZE))
    assert 1 in exact_steps(small_disk, SIZE)


@pytest.mark.filterwarnings("ignore:step .* is restored straight from the remote")
def test_a_resume_that_cannot_copy_its_step_leaves_the_disk_as_it_was(tmp_path, small_disk, monkeypatch):
    monkeypatch.setattr("casckpt._store.repo.writer.PACK_SIZE", 1)
    save_steps(small_disk, [1, 2], size=SIZE, name="other")
    state, before = {"all": [noise(seed, SIZE) for seed in range(6)]}, size_of(small_disk)
    with Run(tmp_path / "remote") as run:
        run.save(1, state)
    with Run(small_disk, remotes=[tmp_path / "remote"]) as run:
        assert run.resume(state) == 1
        assert size_of(small_disk) < 1.01 * before


def test_making_room_works_without_a_resume_too(small_disk):
    save_without_rotating(small_disk, [1, 2, 3])
    with Run(small_disk, keep=Keep(last=2)) as run:
        run.save(4, state_at(4, SIZE))
    assert exact_steps(small_disk, SIZE) == [3, 4]


@pytest.mark.filterwarnings("ignore:step .* is restored straight from the remote")
def test_a_node_whose_older_steps_the_remote_s_step_replaces_goes_on(tmp_path, checkpoint_size):
    local, remote, options = tmp_path / "disk/store", tmp_path / "remote", {"size": SIZE, "keep": Keep(last=1)}
    with drive(tmp_path / "disk", 2.5 * checkpoint_size):
        save_without_rotating(local, [1, 2], last=1, remotes=[remote])
        save_steps(tmp_path / "other node", [3], remotes=[remote], **options)
        save_steps(local, [4, 5], remotes=[remote], **options)
        assert exact_steps(local, SIZE) == [5]


@pytest.mark.parametrize("command", ["pull", "push", "save"])
def test_a_command_gets_the_room_that_a_writer_left_when_it_died_on_another_host(tmp_path, small_disk, command):
    source, file = tmp_path / "source", tmp_path / "w.npy"
    save_steps(source, [1, 2], size=SIZE, remotes=[small_disk])
    save_steps(source, [3], size=SIZE)
    np.save(file, noise(0, 2 * SIZE))
    leave_a_dead_writer(small_disk, tmp_path / "scratch")
    arguments = {"pull": [small_disk, source], "push": [source, small_disk], "save": [small_disk, file, "--step", 3]}
    invoke(command, *arguments[command])
    assert steps_in(small_disk) == [1, 2, 3]
    assert Store(small_disk).verify().damaged == ()


def test_gc_frees_a_full_disk_though_a_writer_died_on_another_host(tmp_path, small_disk, checkpoint_size):
    save_steps(small_disk, [1, 2], size=SIZE)
    leave_a_dead_writer(small_disk, tmp_path / "scratch")
    (small_disk.parent / "logs").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    invoke("gc", small_disk, "--keep-last", 1)
    assert size_of(small_disk) < 1.5 * checkpoint_size
    assert exact_steps(small_disk, SIZE) == [2]


def test_saves_go_on_when_a_neighbour_on_another_host_dies_in_mid_run_and_the_disk_fills(tmp_path, small_disk):
    with Run(small_disk, keep=Keep(last=1), background=False) as run:
        for step in range(1, 8):
            if step == 4:
                leave_a_dead_writer(small_disk, tmp_path / "scratch")
            run.save(step, state_at(step, SIZE))
    assert exact_steps(small_disk, SIZE) == [7]


def test_a_pull_that_cannot_fit_leaves_none_of_its_packs(tmp_path, small_disk, checkpoint_size, monkeypatch):
    monkeypatch.setattr("casckpt._store.repo.writer.PACK_SIZE", 1)
    save_steps(small_disk, [1, 2], size=SIZE)
    with Run(tmp_path / "source", "large") as run:
        run.save(1, [noise(seed, SIZE) for seed in range(6)])
    with pytest.raises(casckpt.NoSpaceError):
        Store(small_disk).pull(tmp_path / "source")
    assert size_of(small_disk) < 2.1 * checkpoint_size


def test_on_a_full_disk_a_save_waits_for_the_step_that_a_slow_remote_is_getting(tmp_path, small_disk):
    remote = tmp_path / "remote"

    was_full = threading.Event()

    def slow_put(folder, name, perform):
        if folder == remote and name.startswith("packs/"):
            was_full.wait(5)
            time.sleep(0.05)
        try:
            perform()
        except casckpt.NoSpaceError:
            was_full.set()
            raise

    options = {"keep": Keep(last=2), "remotes": [Remote(remote, keep=Keep(every=1))], "background": False}
    with heard() as warnings, around("put", slow_put), Run(small_disk, **options) as run:
        for step in range(1, 6):
            run.save(step, state_at(step, SIZE))
    assert was_full.is_set()
    assert (exact_steps(remote, SIZE), warnings()) == ([1, 2, 3, 4, 5], "")


def test_on_a_full_disk_the_step_that_a_silent_remote_is_getting_gives_way(tmp_path, small_disk, clock):
    remote = tmp_path / "remote"

    def put_after_a_minute(folder, name, perform):
        if folder == remote and name.startswith("packs/"):
            clock.advance(60)
        perform()

    run = Run(small_disk, keep=Keep(last=2), remotes=[remote], background=False)
    with run, stalled_packs(remote), around("put", put_after_a_minute):
        for step in range(7001, 7007):
            run.save(step, state_at(step, SIZE))
    assert exact_steps(remote, SIZE) == [7005, 7006]


@pytest.mark.filterwarnings("ignore:a push failed", "ignore:step .* will not be pushed")
def test_a_full_disk_costs_a_remote_that_is_down_only_the_milestones_that_do_not_fit(tmp_path, small_disk):
    remote = Remote(tmp_path / "remote", keep=Keep(every=1))
    run = Run(small_disk, keep=Keep(last=1), remotes=[remote], background=False)
    remote.url.rename(tmp_path / "away")
    for step in (7001, 7002, 7003, 7004):
        run.save(step, state_at(step, SIZE))
    (tmp_path / "away").rename(remote.url)
    with pytest.raises(casckpt.NoSpaceError, match="step 7001 will not be pushed"):
        run.close()
    assert exact_steps(remote.url, SIZE) == [7002, 7003, 7004]


@pytest.mark.filterwarnings("ignore:a push failed")
def test_a_disk_that_holds_what_is_kept_and_one_more_outlasts_a_remote_that_is_down(tmp_path, small_disk):
    run = Run(small_disk, keep=Keep(last=2), remotes=[tmp_path / "remote"], background=False)
    (tmp_path / "remote").rename(tmp_path / "away")
    for step in range(1, 8):
        run.save(step, state_at(step, SIZE))
    with pytest.raises(CasckptError, match="not pushed"):
        run.close()
    assert exact_steps(small_disk, SIZE) == [6, 7]


def save_with_dcp(store, step, **options):
    import torch
    import torch.distributed.checkpoint as dcp

    from casckpt.integrations.dcp import StoreWriter

    state = {"w": torch.from_numpy(noise(step, 2 * SIZE))}
    dcp.save(state, storage_writer=StoreWriter(store, step, **options), no_dist=True)


@pytest.mark.slow
@pytest.mark.parametrize("filled_by", ["a step that was not rotated out", "a dead writer"])
def test_the_dcp_writer_makes_room_and_goes_on(tmp_path, small_disk, filled_by):
    save_without_rotating(small_disk, [1, 2])
    if filled_by == "a dead writer":
        leave_a_dead_writer(small_disk, tmp_path / "scratch")
    else:
        save_without_rotating(small_disk, [3])
    for step in (4, 5):
        save_with_dcp(small_disk, step, keep=Keep(last=2))
    assert steps_in(small_disk) == [4, 5]


@pytest.mark.slow
def test_the_dcp_writer_frees_space_by_the_second_save_after_a_writer_died(tmp_path, checkpoint_size):
    save_steps(tmp_path / "store", [1], size=SIZE, keep=Keep(last=1))
    leave_a_dead_writer(tmp_path / "store", tmp_path / "scratch")
    for step in (2, 3):
        save_with_dcp(tmp_path / "store", step, keep=Keep(last=1))
    assert size_of(tmp_path / "store") < 1.5 * checkpoint_size


def save_own_values(rank, store, steps):
    with Run(store, keep=Keep(last=2)) as run:
        for step in steps:
            run.save(step, {"own": noise([step, rank], SIZE)})


def save_dtensors(rank, store, steps):
    import torch
    from torch.distributed import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (2,))
    with Run(store, keep=Keep(last=2)) as run:
        for step in steps:
            run.save(step, {"w": DTensor.from_local(torch.from_numpy(noise([step, rank], SIZE)), mesh, [Shard(0)])})


@pytest.mark.slow
@pytest.mark.parametrize("job", [save_own_values, save_dtensors])
def test_ranks_make_room_and_go_on(small_disk, job):
    from tests.helpers.launching import launch

    save_without_rotating(small_disk, [1, 2, 3])
    launch(2, job, small_disk, [4, 5])
    assert steps_in(small_disk) == [4, 5]
    assert Store(small_disk).verify().damaged == ()
