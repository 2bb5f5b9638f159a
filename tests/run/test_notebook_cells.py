"""A cell that is run again, while its earlier `Run` is still alive."""

import re
import threading
import time
from contextlib import ExitStack

import pytest

from casckpt import CasckptError, Run
from tests.helpers.mishaps import around, exact_steps
from tests.helpers.runs import eventually, flat, heard, resumed, stalled, state_at

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def cell(tmp_path):
    """Runs a notebook cell that resumes, saves the next step and fails. Its traceback keeps the `Run` alive."""
    alive = []

    def run_cell(wait=False):
        run, state = Run(tmp_path / "local", remotes=[tmp_path / "remote"], threads=2), state_at(0)
        alive.append(run)
        step = run.resume(state)
        assert flat(state) == flat(state_at(step))
        run.save(step + 1, state_at(step + 1))
        if wait:
            run.wait()
        return step

    yield run_cell
    for run in alive:
        run.close()


def test_a_cell_that_is_run_again_goes_on_from_the_step_that_its_last_run_is_still_writing(tmp_path, cell):
    def slow_put(folder, name, perform):
        time.sleep(0.05 if name.startswith("packs/") else 0)
        perform()

    with heard() as warnings, around("put", slow_put):
        assert [cell() for _ in range(3)] == [0, 1, 2]
    assert not re.search("another writer|diverged", warnings())
    assert resumed(tmp_path / "local", remotes=[tmp_path / "remote"]) == 3


def test_many_runs_of_a_cell_pile_up_no_threads(cell):
    earlier = set(threading.enumerate())

    def started():
        return len(set(threading.enumerate()) - earlier)

    cell(wait=True)
    cell(wait=True)
    most = started()
    for _ in range(6):
        cell(wait=True)
    eventually(lambda: started() <= 2 * most)


def test_closing_an_earlier_run_of_a_cell_takes_the_later_one_for_no_rival(tmp_path):
    runs = []
    with heard() as warnings:
        for _ in range(2):
            runs.append(run := Run(tmp_path / "local", remotes=[tmp_path / "remote"]))
            run.save(step := run.resume(state_at(0)) + 1, state_at(step))
            run.wait()
        for run in runs:
            run.close()
    assert not warnings() and exact_steps(tmp_path / "remote") == [1, 2]


def test_an_earlier_run_of_a_cell_can_still_save_after_a_later_one_only_looked(tmp_path):
    with Run(tmp_path / "local", remotes=[tmp_path / "remote"]) as earlier:
        earlier.save(1, state_at(1))
        assert resumed(tmp_path / "local", remotes=[tmp_path / "remote"]) == 1
        earlier.save(2, state_at(2))
    assert exact_steps(tmp_path / "remote") == [1, 2]


@pytest.mark.filterwarnings("ignore:a push failed")
def test_a_run_that_takes_over_pushes_what_the_earlier_one_still_owed(tmp_path):
    remote = tmp_path / "remote"
    earlier = Run(tmp_path / "local", remotes=[remote], background=False)
    remote.rename(tmp_path / "away")
    for step in (1, 2):
        earlier.save(step, state_at(step))
    with pytest.raises(CasckptError):
        earlier.wait()
    (tmp_path / "away").rename(remote)
    assert resumed(tmp_path / "local", 1, remotes=[remote]) == 1
    assert exact_steps(remote) == [1, 2]


def test_a_cell_goes_on_from_the_step_that_a_close_gave_up_waiting_for(tmp_path, monkeypatch):
    run = Run(tmp_path)
    with ExitStack() as stall:
        stall.enter_context(stalled(monkeypatch, tmp_path))
        run.save(1, state_at(1))
        with pytest.raises(CasckptError, match="still being saved"):
            run.close(timeout=0)
        threading.Timer(0.05, stall.close).start()
        assert resumed(tmp_path) == 1


def test_a_cell_finds_the_step_that_a_dropped_run_is_still_writing(tmp_path, monkeypatch):
    run = Run(tmp_path)
    with ExitStack() as stall:
        stall.enter_context(stalled(monkeypatch, tmp_path))
        run.save(100, state_at(100))
        del run
        threading.Timer(0.05, stall.close).start()
        assert resumed(tmp_path) == 100
