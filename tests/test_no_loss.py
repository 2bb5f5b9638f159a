"""No error, interrupt, rot or turn of a run costs a step, or changes its values."""

import re
import threading
from contextlib import suppress

import numpy as np
import pytest

from casckpt import CasckptError, Keep, Run, Store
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
from tests.runs import flat, heard, noise, resumed, save_steps, size_of, state_at
from tests.stores import assert_exact, state_of

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("ignore::casckpt.CasckptWarning")]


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
    with heard() as warnings, Run(tmp_path, background=background, threads=1) as run:
        run.save(1, state_of(1, size))
        run.wait()
        # In the frozen tensor, which a save need not read, and in the base that it reads for a delta.
        rot(*packs_in(tmp_path), 1 / 6, 1 / 2)
        for step in (2, 3, 4, 5):
            run.save(step, state_of(step, size))
    for step in (2, 3, 4, 5):
        assert_exact(Store(tmp_path).load(step), step, size)
    assert re.search("damage|hash", warnings())


@pytest.fixture(params=["chunk", "index", "manifest"])
def failing_disk(request, tmp_path):
    """A store with one unreadable sector in what step 1 needs, and a sound remote."""
    local, remote = tmp_path / "local", tmp_path / "remote"
    save_steps(local, [1], remotes=[remote], threads=1)
    (file,) = manifests_in(local) if request.param == "manifest" else packs_in(local)
    with bad_sector(file, 100 if request.param == "chunk" else file.stat().st_size - 20):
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


def test_saving_goes_on_beside_an_unreadable_sector(failing_disk):
    local, _ = failing_disk
    with Run(local, threads=1) as run:
        run.save(2, state_at(1))
    assert flat(Store(local).load(2)) == flat(state_at(1))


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
        with Run(local, keep=Keep(last=1, best="v"), remotes=[remote]) as run:
            run.resume(state_at(0))
            for step, metrics in life:
                run.save(step, state_at(step), metrics=metrics)
                run.wait()
    for store in (local, remote):
        assert exact_steps(store) == [100, 200]
        assert Store(store).info("best").step == 100


@pytest.mark.parametrize("keep", [None, Keep(last=1)], ids=["all kept", "rotated"])
@pytest.mark.parametrize("disk", ["local", "another machine"])
def test_a_config_still_counts_after_a_restart_without_one(tmp_path, keep, disk):
    options = {"keep": keep, "remotes": [tmp_path / "remote"]}
    save_steps(tmp_path / "local", [1], config={"lr": 0.1}, **options)
    save_steps(tmp_path / "local", [2], **options)
    with pytest.raises(CasckptError, match="lr"):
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
