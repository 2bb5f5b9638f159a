"""`due` and `should_stop`: cadence, time limits and SIGTERM."""

from datetime import timedelta

import pytest

from casckpt import Remote, Run
from casckpt._backends.folder import FolderBackend
from tests.helpers.clock import MovableClock
from tests.helpers.runs import state_at, steps_in
from tests.helpers.scripts import output_of

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def clock(clock):
    """Stands still until a test moves it."""
    clock.set_speed(0)
    return clock


def train(run, steps, clock=None, step_seconds=0, evaluation_seconds=0):
    clock = clock or MovableClock()
    for step in steps:
        clock.advance(step_seconds)
        if run.due(step):
            clock.advance(evaluation_seconds)
            run.save(step, state_at(step))
            run.wait()
        if run.should_stop:
            break
    return run.steps()


@pytest.mark.parametrize(
    ("steps", "expected"), [(range(1, 31), [10, 20, 30]), (range(4, 33, 4), [12, 20, 32]), (range(13, 30, 8), [21])]
)
def test_due_at_the_first_step_at_or_past_each_multiple(tmp_path, steps, expected):
    with Run(tmp_path, every=10) as run:
        assert train(run, steps) == expected
        assert not run.should_stop


def test_the_cadence_in_steps_carries_on_after_a_resume(tmp_path):
    with Run(tmp_path, every=10) as run:
        run.save(17, state_at(17))
    with Run(tmp_path, every=10) as run:
        assert train(run, range(run.resume(state_at(0)), 31, 4)) == [17, 21]


@pytest.mark.parametrize("every", ["10m", "600 s", timedelta(minutes=10)])
def test_due_a_duration_after_the_last_save(tmp_path, clock, every):
    with Run(tmp_path, every=every) as run:
        assert train(run, range(1, 10), clock, step_seconds=240) == [3, 6, 9]


def test_never_due_without_a_cadence_or_a_limit(tmp_path):
    with Run(tmp_path) as run:
        assert train(run, range(1, 100)) == []


@pytest.mark.parametrize(
    ("every", "step_seconds", "evaluation_seconds"), [(None, 10, 0), ("1h", 10, 0), ("1h", 900, 0), ("50m", 10, 600)]
)
def test_the_last_save_comes_shortly_before_the_limit(tmp_path, clock, every, step_seconds, evaluation_seconds):
    with Run(tmp_path, every=every, time_limit="9h") as run:
        last = train(run, range(1, 10_000), clock, step_seconds, evaluation_seconds)[-1]
        assert run.should_stop
        assert not run.due(last)
    assert 8 * 3600 < clock.elapsed < 9 * 3600 - 60


def test_the_limit_holds_for_a_loop_that_saves_without_asking(tmp_path, clock):
    with Run(tmp_path, time_limit="9h") as run:
        for step in range(1, 100):
            clock.advance(2 * 3600)
            run.save(step, state_at(step))
            run.wait()  # Or the next jump of the clock would count as part of the save.
            if run.should_stop:
                break
    assert 6 * 3600 <= clock.elapsed < 9 * 3600


def test_the_limit_leaves_room_for_the_slowest_push(tmp_path, clock, monkeypatch, folder_url):
    put = FolderBackend.put

    def slow_put(backend, name, parts):
        clock.advance(1200 * (backend.url == folder_url and name.startswith("packs/")))
        put(backend, name, parts)

    monkeypatch.setattr(FolderBackend, "put", slow_put)
    with Run(tmp_path / "store", every="2h", time_limit="9h", remotes=[folder_url]) as run:
        last = train(run, range(1, 10_000), clock, step_seconds=10)[-1]
    assert 7 * 3600 < clock.elapsed < 9 * 3600
    assert steps_in(folder_url)[-1] == last


@pytest.mark.parametrize("seconds_until_close", [0, 3600], ids=["in time", "past the limit"])
def test_the_last_save_is_pushed_whatever_the_remotes_cadence(tmp_path, clock, folder_url, seconds_until_close):
    with Run(tmp_path / "store", time_limit="1h", remotes=[Remote(folder_url, every=10**6)]) as run:
        (last,) = train(run, range(1, 100), clock, step_seconds=60)
        clock.advance(seconds_until_close)
    assert steps_in(folder_url) == [last]


@pytest.mark.parametrize(
    ("handler", "output", "code"),
    [
        ("signal.SIG_DFL", "left 3\n", 143),
        ("signal.SIG_IGN", "left 3\nafter\n", 0),
        ("lambda *_: print('handler')", "handler\nleft 3\nafter\nhandler\n", 0),
        ("lambda *_: sys.exit(42)", "left 3\n", 42),
    ],
    ids=["default", "ignores", "prints", "exits"],
)
def test_sigterm_leads_to_one_last_save_and_an_earlier_handler_still_runs(tmp_path, handler, output, code):
    script = f"""
        import os, signal, sys, casckpt
        sys.stdout.reconfigure(line_buffering=True)
        signal.signal(signal.SIGTERM, {handler})
        with casckpt.Run(sys.argv[1], every=2, remotes=[casckpt.Remote(sys.argv[2], every=1000)]) as run:
            for step in range(1, 100):
                if step == 3:
                    os.kill(os.getpid(), signal.SIGTERM)
                    assert not run.should_stop
                if run.due(step):
                    run.save(step, {{"step": step}})
                if run.should_stop:
                    break
            print("left", step)
        print("after")
        os.kill(os.getpid(), signal.SIGTERM)
    """
    assert output_of(script, tmp_path / "store", tmp_path / "remote", code=code) == output
    assert (steps_in(tmp_path / "store"), steps_in(tmp_path / "remote")) == ([2, 3], [3])


def test_sigterm_reaches_every_open_run_and_still_ends_a_forked_worker(tmp_path):
    script = """
        import os, signal, sys, warnings, casckpt
        warnings.simplefilter("ignore", DeprecationWarning)
        closed, first, second = (casckpt.Run(sys.argv[1], name, every=100) for name in "abc")
        closed.close()
        if not os.fork():
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), first.due(1), second.due(1))
        os.kill(os.getpid(), signal.SIGTERM)
        print(first.due(2), second.due(2))
    """
    assert output_of(script, tmp_path, code=143) == "-15 False False\nTrue True\n"


@pytest.mark.parametrize(("leave", "code"), [("break", 143), ("sys.exit()", 143), ("sys.exit(7)", 7)])
def test_after_sigterm_the_last_run_to_close_ends_the_program(tmp_path, leave, code):
    script = f"""
        import os, signal, sys, casckpt
        with casckpt.Run(sys.argv[1], "outer", every=100) as outer:
            with casckpt.Run(sys.argv[1], "inner", every=100):
                os.kill(os.getpid(), signal.SIGTERM)
            for step in range(1, 100):
                if outer.due(step):
                    outer.save(step, {{"step": step}})
                if outer.should_stop:
                    {leave}
        print("the final model")
    """
    assert output_of(script, tmp_path, code=code) == ""
    assert steps_in(tmp_path, "outer") == [1]
