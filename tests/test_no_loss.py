"""No error, interrupt, rot or turn of a run costs a step, or changes its values."""

import re
import threading
from contextlib import nullcontext, suppress

import numpy as np
import pytest

from casckpt import CasckptError, DamagedError, Keep, Remote, Run, Store
from casckpt._backends.urls import open_backend
from casckpt._store.history.history import History
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import write
from tests.commands import invoke
from tests.mishaps import (
    CtrlC,
    around,
    at_every_call,
    bad_sector,
    exact_steps,
    is_manifest,
    manifests_in,
    packs_in,
    rot,
)
from tests.runs import flat, heard, noise, resumed, save_steps, size_of, state_at, steps_in
from tests.stores import assert_exact, state_of

pytestmark = pytest.mark.usefixtures("without_syncing")


def test_a_read_error_in_one_gc_does_not_make_the_next_delete_live_data(tmp_path):
    store = Store(tmp_path / "store", threads=1)
    for seed, run in enumerate("ab"):
        (tmp_path / run).write_bytes(noise(seed).tobytes())
        store.save(tmp_path / run, 1, run=run)
    store.verify(run="b")
    with bad_sector(manifests_in(tmp_path / "store", "a")[0]), suppress(CasckptError):
        store.gc()
    store.gc()
    for run in "ab":
        Store(tmp_path / "store").restore(1, tmp_path / "out", run=run, overwrite=True)
        assert (tmp_path / "out" / run).read_bytes() == (tmp_path / run).read_bytes()


def test_a_manifest_whose_chunk_is_in_no_pack_is_refused(tmp_path):
    save_steps(tmp_path / "source", [1])
    (tmp_path / "target").mkdir()
    source, target = (Repository(open_backend(tmp_path / name), 0) for name in ("source", "target"))
    copy, contents = History.listed(source, "main").checkpoints[0].open()
    with pytest.raises(DamagedError, match="no pack"):
        write(target, lambda writer: writer.commit(source.record(copy.name), contents))
    assert manifests_in(tmp_path / "target") == []


@pytest.mark.slow
def test_ctrl_c_anywhere_in_rotation_spares_the_step_just_saved(tmp_path):
    def interrupted_at(place, folder):
        committed = threading.Event()

        def put(_, name, perform):
            perform()
            if is_manifest(name):
                committed.set()

        with Run(folder, keep=Keep(last=2), background=False, threads=1) as run:
            for step in (1, 2, 3):
                run.save(step, state_at(step, 50))
            with around("put", put), CtrlC(place, armed=committed.is_set) as ctrl_c:
                run.save(4, state_at(4, 50))
            run.save(5, state_at(5, 50))
        try:
            assert exact_steps(folder, 50) == [4, 5]
        except (AssertionError, CasckptError) as error:
            pytest.fail(f"after Ctrl-C at {place}: {error}")
        return ctrl_c

    places = [place for place in interrupted_at(None, tmp_path / "whole").places if place[1] == 1]
    assert sum(interrupted_at(place, tmp_path / str(n)).struck for n, place in enumerate(places)) > len(places) / 2


def test_ctrl_c_as_a_background_save_returns_leaves_its_step_exact_or_absent(tmp_path):
    def interrupted_at(place, folder):
        saved_again = threading.Event()

        def slow_put(_, name, perform):
            # A correct second save waits for this write, so it cannot be held until that save has returned.
            saved_again.wait(0.03)
            saved_again.set()
            perform()

        with Run(folder, threads=1) as run, around("put", slow_put):
            with CtrlC(place, events=("call", "c_return")) as ctrl_c:
                run.save(1, state_at(1))
            run.save(2, state_at(2))
            saved_again.set()
        try:
            assert exact_steps(folder) in ([1, 2], [2])
        except (AssertionError, CasckptError) as error:
            pytest.fail(f"after Ctrl-C at {place}: {error}")
        return ctrl_c

    interrupted_at(None, tmp_path / "with imports")
    places = interrupted_at(None, tmp_path / "whole").places[-40:]
    assert sum(interrupted_at(place, tmp_path / str(n)).struck for n, place in enumerate(places)) > len(places) / 2


@pytest.mark.parametrize("drift", [1, 0x9E3779], ids=["as deltas", "standalone"])
def test_a_streamed_save_of_an_array_that_keeps_changing_loads_or_is_refused(tmp_path, drift):
    state, acknowledged = {"w": noise(0, 20_000)}, [1, 2]
    bits, changing = state["w"].view(np.uint32), threading.Event()

    def write_to_it():
        if changing.is_set():
            bits[:: 100 if drift == 1 else 1] += drift

    with at_every_call(write_to_it), Run(tmp_path, keep=Keep(last=2), background=False, threads=1) as run:
        for step in (1, 2):
            run.save(step, state)
        changing.set()
        for step in (3, 4, 5):
            with suppress(CasckptError):
                run.save(step, state)
                acknowledged.append(step)
        changing.clear()
    store = Store(tmp_path)
    assert store.verify().damaged == ()
    assert [info.step for info in store.ls()] == acknowledged[-2:]


@pytest.mark.parametrize("background", [False, True], ids=["streamed", "background"])
def test_rot_that_a_save_meets_is_reported_and_later_steps_do_not_build_on_it(tmp_path, background):
    size = 30_000
    with heard() as warnings, loses_step_1(), Run(tmp_path, background=background, threads=1) as run:
        run.save(1, state_of(1, size))
        run.wait()
        # In the frozen tensor, which a save need not read, and in the base that it reads for a delta.
        rot(*packs_in(tmp_path), 1 / 6, 1 / 2)
        for step in (2, 3, 4, 5):
            run.save(step, state_of(step, size))
    for step in (2, 3, 4, 5):
        assert_exact(Store(tmp_path).load(step), step, size)
    assert re.search("damage|hash", warnings().replace(str(tmp_path), ""))


def loses_step_1():
    return pytest.raises(DamagedError, match=r"^step 1 of run .* is damaged.* is not affected")


@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_rot_that_a_load_meets_is_not_built_on(tmp_path):
    size = 30_000
    with loses_step_1(), Run(tmp_path, threads=1) as run:
        run.save(1, state_of(1, size))
        run.wait()
        rot(*packs_in(tmp_path), 1 / 6, 5 / 6)
        with pytest.raises(DamagedError):
            run.load(1, only="fresh")
        run.save(2, state_of(2, size))
    assert_exact(Store(tmp_path).load(2), 2, size)


@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_rot_that_a_push_meets_is_not_built_on(tmp_path):
    local, remote, size = tmp_path / "local", tmp_path / "remote", 30_000
    with Run(local, remotes=[Remote(remote, every=2)], background=False, threads=1) as run:
        run.save(1, state_of(1, size))
        rot(*packs_in(local), 1 / 6)
        run.save(2, state_of(2, size))
        with suppress(CasckptError):
            run.wait()
        run.save(4, state_of(4, size))
    for store in (local, remote):
        assert_exact(Store(store).load(4), 4, size)


def test_rot_that_saving_files_meets_is_reported_and_not_built_on(tmp_path):
    store, files = Store(tmp_path / "store", threads=1), tmp_path / "files"
    files.mkdir()
    with heard() as warnings:
        for step in (1, 2):
            np.savez(files / "state.npz", **state_of(step, 30_000))
            store.save(files, step)
            if step == 1:
                rot(*packs_in(tmp_path / "store"), 1 / 6, 1 / 2)
    assert 2 not in [damage.step for damage in Store(tmp_path / "store").verify().damaged]
    assert re.search("damage|hash", warnings().replace(str(tmp_path), ""))


PARTS = ["chunk", "index", "manifest"]


def unreadable(part, store, **options):
    """One bad sector in that part of the store's newest step."""
    file = (manifests_in(store) if part == "manifest" else packs_in(store))[-1]
    return bad_sector(file, 100 if part == "chunk" else file.stat().st_size - 20, **options)


@pytest.fixture(params=PARTS)
def failing_disk(request, tmp_path):
    """A store with one unreadable sector in what step 1 needs, and a sound remote."""
    local, remote = tmp_path / "local", tmp_path / "remote"
    save_steps(local, [1], remotes=[remote], threads=1)
    with unreadable(request.param, local):
        yield local, remote


def test_verify_reports_an_unreadable_sector_as_damage(failing_disk):
    assert [damage.step for damage in Store(failing_disk[0]).verify().damaged] == [1]


def test_repair_mends_an_unreadable_sector(failing_disk):
    local, remote = failing_disk
    verified = Store(local).verify(repair_from=remote)
    assert ([damage.step for damage in verified.repaired], verified.damaged) == ([1], ())
    assert exact_steps(local) == [1]


def test_resume_gets_past_an_unreadable_sector_with_a_sound_remote(failing_disk):
    local, remote = failing_disk
    assert resumed(local, remotes=[remote]) == 1
    assert exact_steps(local) == [1]


@pytest.mark.filterwarnings("ignore:no space was freed", "ignore:some stored bytes")
def test_saving_goes_on_beside_an_unreadable_sector(failing_disk, request):
    local, _ = failing_disk
    is_mended_by_the_save = request.node.callspec.id != "manifest"
    with nullcontext() if is_mended_by_the_save else loses_step_1(), Run(local, threads=1) as run:
        run.save(2, state_at(1))
    assert flat(Store(local).load(2)) == flat(state_at(1))


@pytest.mark.parametrize("part", PARTS)
def test_resume_gets_past_an_unreadable_sector_in_one_of_two_remotes(tmp_path, part):
    remotes = [tmp_path / "failing", tmp_path / "sound"]
    save_steps(tmp_path / "local", [1], remotes=remotes)
    with unreadable(part, remotes[0]):
        assert resumed(tmp_path / "new machine", remotes=remotes) == 1


@pytest.mark.parametrize("part", PARTS)
def test_one_failed_read_does_not_send_resume_back_to_an_older_step(tmp_path, part):
    save_steps(tmp_path, [1, 2])
    with unreadable(part, tmp_path, times=1) as failed:
        assert resumed(tmp_path) == 2
    assert failed


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("work", ["gc", "rm", "repair", "another run's rotation"])
@pytest.mark.filterwarnings(
    "ignore:no space was freed",
    "ignore:old steps could not be rotated",
    "ignore:steps in .* could not be queued",
    "ignore:some stored bytes",
)
def test_a_step_is_whole_once_its_mount_can_be_read_again(tmp_path, part, work):
    folder = tmp_path / "store"
    save_steps(tmp_path / "unrelated", [9])
    save_steps(folder, [1, 2])
    store = Store(folder, threads=1)
    with unreadable(part, folder), suppress(CasckptError):
        if work == "gc":
            store.gc(Keep(last=1))
        elif work == "rm":
            store.rm(1)
        elif work == "repair":
            store.verify(repair_from=tmp_path / "unrelated")
        else:
            save_steps(folder, [5, 6], name="other", keep=Keep(last=1))
    store.gc()
    assert exact_steps(folder, run="main")[-1] == 2


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.filterwarnings("ignore:RESUMING FROM THE OLDER STEP", "ignore:some stored bytes")
def test_gc_keeps_an_older_step_when_the_newest_cannot_be_read(tmp_path, part):
    save_steps(tmp_path, [1, 2])
    with unreadable(part, tmp_path):
        with suppress(CasckptError):
            Store(tmp_path).gc(Keep(last=1))
        assert resumed(tmp_path) == 1


def test_ls_does_not_call_a_step_damaged_that_is_pruned_while_it_looks(tmp_path):
    save_steps(tmp_path, [1, 2])
    oldest = min(manifests_in(tmp_path))

    def get(folder, name, perform):
        oldest.unlink(missing_ok=True)
        return perform()

    with around("get", get):
        assert [(info.step, info.damaged) for info in Store(tmp_path).ls()] == [(2, False)]


def rewind_to_400_and_save_450(local, **options):
    save_steps(local, [400, 500], **options)
    with Run(local, **options) as run:
        run.resume(state_at(0), 400)
        run.save(450, state_at(450))


def test_rotation_drops_an_abandoned_step_before_the_one_that_was_resumed(tmp_path):
    rewind_to_400_and_save_450(tmp_path / "local", keep=Keep(last=2), remotes=[tmp_path / "remote"])
    assert exact_steps(tmp_path / "local") == exact_steps(tmp_path / "remote") == [400, 450]


@pytest.mark.parametrize("rule", ["last", "max_size"])
def test_gc_drops_an_abandoned_step_first(tmp_path, rule):
    rewind_to_400_and_save_450(tmp_path)
    Store(tmp_path).gc(Keep(last=2) if rule == "last" else Keep(max_size=int(0.85 * size_of(tmp_path))))
    assert exact_steps(tmp_path) == [400, 450]


@pytest.mark.parametrize("restart", [False, True], ids=["in one process", "after a restart"])
def test_the_best_step_stays_best_when_it_is_saved_again_without_metrics(tmp_path, restart):
    local, remote = tmp_path / "local", tmp_path / "remote"
    saves = [(100, {"v": 0.1}), (100, None), (200, {"v": 0.9})]
    for life in [saves[:1], saves[1:]] if restart else [saves]:
        with Run(local, keep=Keep(last=1, best="v", best_mode="min"), remotes=[remote]) as run:
            run.resume(state_at(0))
            for step, metrics in life:
                run.save(step, state_at(step), metrics=metrics)
                run.wait()
    for store in (local, remote):
        assert exact_steps(store) == [100, 200]
        assert Store(store).info("best").step == 100


def test_the_best_step_stays_best_when_it_is_resumed_from_and_saved_again(tmp_path):
    keep = Keep(last=1, best="loss")
    save_steps(tmp_path, [100, 200], losses=[0.1, 0.5], keep=keep)
    with Run(tmp_path, keep=keep) as run:
        run.save(run.resume(state_at(0), "best"), state_at(100))
        run.save(300, state_at(300), metrics={"loss": 0.9})
    assert exact_steps(tmp_path) == [100, 300]


def test_the_best_step_stays_best_when_it_is_saved_again_with_other_metrics(tmp_path):
    with Run(tmp_path, keep=Keep(last=1, best="v", best_mode="min")) as run:
        for step, metrics in [(100, {"v": 0.1}), (100, {"train_loss": 2.0}), (200, {"v": 0.9})]:
            run.save(step, state_at(step), metrics=metrics)
    assert exact_steps(tmp_path) == [100, 200]


@pytest.mark.parametrize("between", ["a run that did not resume", "a run that resumed in part", "rewind"])
def test_a_config_still_counts_after_any_save_without_one(tmp_path, between):
    save_steps(tmp_path, [1, 2], config={"lr": 0.1})
    if between == "rewind":
        invoke("rewind", tmp_path, 1)
    else:
        with Run(tmp_path, keep=Keep(last=1)) as run:
            if between == "a run that resumed in part":
                run.resume(state_at(0), only="model")
            run.save(3, state_at(3))
    with pytest.raises(CasckptError, match=r"lr.*0\.1"):
        resumed(tmp_path, config={"lr": 0.2})


@pytest.mark.parametrize("keep", [None, Keep(last=1)], ids=["all kept", "rotated"])
@pytest.mark.parametrize("disk", ["local", "another machine"])
def test_a_config_still_counts_after_a_restart_without_one(tmp_path, keep, disk):
    options = {"keep": keep, "remotes": [tmp_path / "remote"]}
    save_steps(tmp_path / "local", [1], config={"lr": 0.1}, **options)
    save_steps(tmp_path / "local", [2], **options)
    with pytest.raises(CasckptError, match=r"lr.*0\.1"):
        resumed(tmp_path / disk, config={"lr": 0.2}, **options)
    assert resumed(tmp_path / disk, config={"lr": 0.1}, **options) == 2


@pytest.mark.parametrize(
    ("saved", "given"),
    [({"x": []}, {}), ({}, {"x": []}), ({"x": {}, "y": 1}, {"y": 1}), ({"y": {"x": ()}}, {"y": {}})],
    ids=str,
)
def test_an_empty_container_in_a_config_differs_from_no_field(tmp_path, saved, given):
    save_steps(tmp_path, [1], config=saved)
    with pytest.raises(CasckptError, match="config"):
        resumed(tmp_path, config=given)
    assert resumed(tmp_path, config=saved) == 1


@pytest.mark.slow
def test_the_dcp_writer_stores_a_tensor_that_keeps_changing_so_that_it_loads(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    from casckpt.integrations.dcp import StoreWriter

    bits = noise(0, 20_000).view(np.uint32)
    state = {"w": torch.from_numpy(bits.view(np.float32))}
    for step in (1, 2, 3):
        with at_every_call(lambda: np.add(bits, 1, out=bits)):
            dcp.save(state, storage_writer=StoreWriter(tmp_path, step, keep=Keep(last=2), threads=1), no_dist=True)
    assert Store(tmp_path).verify().damaged == ()
    assert steps_in(tmp_path) == [2, 3]


def stream_a_changing_shard(rank, store):
    import torch
    from torch.distributed import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    bits = noise(rank, 20_000).view(np.uint32)
    state = {
        "w": DTensor.from_local(torch.from_numpy(bits.view(np.float32)), init_device_mesh("cpu", (2,)), [Shard(0)])
    }
    with at_every_call(lambda: np.add(bits, 1, out=bits)), Run(store, background=False, threads=1) as run:
        run.save(1, state)


@pytest.mark.slow
def test_ranks_stream_shards_that_keep_changing_so_that_they_load(tmp_path):
    from tests.launching import launch

    launch(2, stream_a_changing_shard, tmp_path)
    assert (steps_in(tmp_path), Store(tmp_path).verify().damaged) == ([1], ())
