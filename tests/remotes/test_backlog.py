"""A remote gets every step that its policy keeps, and the latest first."""

import time

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from tests.helpers.mishaps import around, exact_steps
from tests.helpers.runs import PATIENCE, save_steps, stalled, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")


def save_quickly(run, steps):
    for step in steps:
        run.save(step, state_at(step))


@pytest.mark.parametrize("place", ["folder_url", "hub_repo_url"])
def test_quick_saves_all_arrive(tmp_path, request, place):
    url = request.getfixturevalue(place)
    with Run(tmp_path / "local", remotes=[url]) as run:
        save_quickly(run, range(1, 9))
    assert exact_steps(url) == list(range(1, 9))


@pytest.mark.parametrize(("keep", "order"), [(None, [1, 6, 2, 3, 4, 5]), (Keep(last=3), [1, 6, 4, 5])])
def test_a_remote_that_is_behind_gets_the_latest_first(tmp_path, monkeypatch, keep, order):
    remote, events = tmp_path / "remote", []
    run = Run(tmp_path / "local", keep=Keep(last=1), remotes=[Remote(remote, keep=keep)], on_event=events.append)
    with run, stalled(monkeypatch, remote) as waiting:
        run.save(1, state_at(1))
        assert waiting.wait(PATIENCE)
        save_quickly(run, range(2, 7))
        run.steps()  # It waits for the last save.
    assert [event.step for event in events if event.kind == "pushed"] == order
    assert steps_in(tmp_path / "local") == [6]


def test_a_restart_pushes_what_the_last_job_had_not(tmp_path):
    save_steps(tmp_path / "local", [1, 2, 3])
    save_steps(tmp_path / "local", [], remotes=[tmp_path / "remote"])
    assert exact_steps(tmp_path / "remote") == [1, 2, 3]


def test_a_cadence_still_skips_steps(tmp_path):
    save_steps(tmp_path / "local", range(1, 8), remotes=[Remote(tmp_path / "remote", every=3)])
    assert exact_steps(tmp_path / "remote") == [3, 6, 7]


def test_a_step_that_the_user_removes_from_the_remote_is_not_sent_again(tmp_path):
    with Run(tmp_path / "local", remotes=[tmp_path / "remote"]) as run:
        save_quickly(run, [1, 2, 3])
        run.wait()
        Store(tmp_path / "remote").rm(1)
        save_quickly(run, [4, 5])
    assert exact_steps(tmp_path / "remote") == [2, 3, 4, 5]


def test_over_max_size_a_step_waits_for_a_slow_remote_that_is_to_keep_it(tmp_path):
    def slow_put(folder, name, perform):
        if folder == remote and name.startswith("packs/"):
            time.sleep(0.03)
        perform()

    remote = tmp_path / "remote"
    run = Run(tmp_path / "local", keep=Keep(max_size="45 kB"), remotes=[Remote(remote, keep=None)])
    with around("put", slow_put), run:
        save_quickly(run, range(1, 7))
    assert exact_steps(remote) == list(range(1, 7))


@pytest.mark.filterwarnings("ignore:step .* will not be pushed")
def test_close_fails_if_there_was_no_room_to_hold_a_step_for_a_silent_remote(tmp_path, monkeypatch, clock):
    remote = tmp_path / "remote"
    run = Run(tmp_path / "local", keep=Keep(max_size="45 kB"), remotes=[Remote(remote, keep=None)])
    with stalled(monkeypatch, remote) as waiting:
        run.save(1, state_at(1))
        assert waiting.wait(PATIENCE)
        clock.advance(600)
        save_quickly(run, range(2, 7))
        run.steps()
    with pytest.raises(CasckptError, match=r"step 2, .* will not be pushed"):
        run.close()
    assert exact_steps(remote)[-1] == 6


def test_a_step_that_a_new_score_has_made_the_best_is_sent(tmp_path):
    local, remote = tmp_path / "local", tmp_path / "remote"
    with Run(local, remotes=[Remote(remote, every=10, keep=Keep(last=1, best="loss"))]) as run:
        run.save(10, state_at(10), metrics={"loss": 1.0})
        run.wait()
        Store(local).set_metrics(10, {"loss": 9.0})
        run.save(11, state_at(11), metrics={"loss": 2.0})
        run.save(12, state_at(12), metrics={"loss": 3.0})
    assert exact_steps(remote) == [11, 12]
