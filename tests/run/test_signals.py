"""How schedulers end a job: warnings, notices, echoes of SIGTERM, and DataLoader workers that get the same signals."""

import os
import signal
import sys
from types import SimpleNamespace

import pytest

from casckpt import Remote, Run
from tests.helpers.mishaps import DEADLINE, child, ending_of, stalled_packs
from tests.helpers.runs import eventually, heard, run_script, state_at, steps_in
from tests.helpers.scripts import output_of, run_forked

pytestmark = pytest.mark.usefixtures("without_syncing")

LOOP = """
    import os, signal, sys, time, casckpt
    from tests.run.jobs import stopped_clock
    sys.stdout.reconfigure(line_buffering=True)
    clock = stopped_clock()

    def report(*_):
        print("pushed", [info.step for info in casckpt.Store(sys.argv[2]).ls()])

    def requeue(*_):
        report()
        sys.exit(42)

    {before}
    with casckpt.Run(sys.argv[1], every=2, remotes=[casckpt.Remote(sys.argv[2], every=1000)]) as run:
        for step in range(1, 6):
            if step == 3:
                {at_step_3}
            if run.due(step):
                run.save(step, {{"step": step}})
            if {stop}:
                break
        {last}
    print("after", step)
"""


def loop(tmp_path, at_step_3, before="", stop="run.should_stop", last="", code=0):
    script = LOOP.format(before=before, at_step_3=at_step_3, stop=stop, last=last)
    return output_of(script, tmp_path / "store", tmp_path / "remote", code=code)


@pytest.mark.parametrize(
    ("name", "handler", "output", "code", "pushed"),
    [
        ("SIGUSR1", "signal.SIG_DFL", "", 143, 3),
        ("SIGUSR2", "requeue", "pushed [3]\n", 42, 3),
        ("SIGUSR1", "report", "pushed [3]\nafter 3\n", 0, 3),
        ("SIGUSR2", "signal.SIG_IGN", "after 5\n", 0, 4),
    ],
)
def test_a_warning_gets_a_last_save_and_its_handler_follows_the_push(tmp_path, name, handler, output, code, pushed):
    before = f"signal.signal(signal.{name}, {handler})"
    assert loop(tmp_path, f"signal.raise_signal(signal.{name})", before, code=code) == output
    assert steps_in(tmp_path / "remote") == [pushed]


@pytest.mark.parametrize(("how", "code"), [({"stop": "False"}, 42), ({"last": "sys.exit(7)"}, 7)])
def test_a_warnings_handler_also_runs_if_the_loop_never_stops_or_fails(tmp_path, how, code):
    before = "signal.signal(signal.SIGUSR2, requeue)"
    assert loop(tmp_path, "signal.raise_signal(signal.SIGUSR2)", before, code=code, **how) == "pushed [3]\n"


def test_sigterm_long_after_a_warning_is_no_second_request(tmp_path):
    pause = "[(clock.advance(1), time.sleep(0.01)) for _ in range(5)]"
    loop(tmp_path, f"signal.raise_signal(signal.SIGUSR1); {pause}; signal.raise_signal(15)", code=143)
    assert steps_in(tmp_path / "remote") == [3]


# Neither call returns for a signal. The second also keeps other threads from running.
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_an_echo_during_a_long_c_call_is_no_second_request(tmp_path, library):
    # The call itself sends the echo, and then has a thread move the clock on.
    before = (
        "import ctypes, threading; echoed, writer = os.pipe(); os.dup2(writer, 9); "
        "threading.Thread(target=lambda: os.read(echoed, 1) and clock.advance(5)).start()"
    )
    call = f"ctypes.{library}(None).system(b'sleep 0.05; kill %d; sleep 0.05; echo >&9; sleep 0.05' % os.getpid())"
    loop(tmp_path, f"signal.raise_signal(15); {call}", before, code=143)
    assert steps_in(tmp_path / "remote") == [3]


def test_a_second_sigterm_ends_the_process(tmp_path):
    again = "run.wait(); [(signal.raise_signal(15), clock.advance(1), time.sleep(0.01)) for _ in range(2000)]"
    loop(tmp_path, again, code=-signal.SIGTERM)
    assert steps_in(tmp_path / "store") == [2]


WAITING_FOR_WORKERS = """
import multiprocessing, os, sys, time

if __name__ == "__mp_main__" and sys.argv[3] == "starting":
    print("waiting", flush=True)
    time.sleep(1)

import torch

class Data(torch.utils.data.Dataset):
    def __getitem__(self, index):
        if index == 3 and sys.argv[3] == "loading":
            print("waiting", flush=True)
            time.sleep(1)
        return index

if __name__ == "__main__":
    import casckpt

    context = multiprocessing.get_context(sys.argv[2])
    context.set_forkserver_preload([])
    loader = torch.utils.data.DataLoader(Data(), sampler=range(100), num_workers=1, multiprocessing_context=context)
    with casckpt.Run(sys.argv[1], every="1h") as run:
        for step, batch in enumerate(loader, 1):
            if run.due(step):
                run.save(step, {"batch": batch})
            if run.should_stop:
                break
        if sys.argv[2] == "forkserver":
            other = context.Process(target=time.sleep, args=[3600])
            other.start()
            other.terminate()
            other.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "moment", "name"),
    [("spawn", "starting", "SIGTERM"), ("forkserver", "loading", "SIGTERM"), ("fork", "loading", "SIGUSR1")],
)
def test_a_signal_to_the_group_while_the_loop_waits_for_its_workers(tmp_path, method, moment, name):
    (script := tmp_path / "train.py").write_text(WAITING_FOR_WORKERS)
    start = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    with child(start, script, tmp_path / "store", method, moment, deadline=4 * DEADLINE) as process:
        assert process.stdout.readline() == "waiting\n"
        os.killpg(process.pid, getattr(signal, name))
        done = ending_of(process)
    assert (done.returncode, done.stderr) == (143, "")
    assert len(steps_in(tmp_path / "store")) == 1


def test_a_forked_child_is_not_left_with_its_parents_signals(tmp_path):
    script = """
        import os, signal, sys, casckpt
        with casckpt.Run(sys.argv[1], every=100):
            signal.raise_signal(signal.SIGTERM)
            if not os.fork():
                print(signal.set_wakeup_fd(-1), flush=True)
                signal.raise_signal(signal.SIGUSR1)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = run_forked(script, tmp_path)
    assert (done.returncode, done.stdout.split()) == (143, ["-1", str(-signal.SIGUSR1)])


def test_a_push_that_would_outlast_torchruns_grace_is_warned_of(tmp_path, monkeypatch, clock):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "10")
    remote = tmp_path / "remote"
    with heard() as warnings, Run(tmp_path / "store", remotes=[remote]) as run, stalled_packs(remote):
        run.save(1, state_at(1))
        eventually(lambda: clock.advance(1) and f"writing a step to {remote} takes over 8 s" in warnings())
    assert "--shutdown-timeout" in warnings()


@pytest.mark.parametrize(("options", "grace"), [([], 30), (["--shutdown-timeout=300"], 300)])
def test_the_grace_is_that_of_torchruns_command_line(monkeypatch, options, grace):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    agent = """
        import os
        if not os.fork():
            from casckpt._run.launchers import torchrun_grace
            print(torchrun_grace())
        else:
            os.wait()
    """
    assert run_script(agent, *options) == f"{grace}\n"


def test_rays_notice_gets_one_save_that_is_pushed_and_training_goes_on(tmp_path, monkeypatch):
    """With a stand-in for Ray's context. `make test-ray` has the real one."""
    preemption = SimpleNamespace(preemption_info=None)
    module = SimpleNamespace(_train_context=SimpleNamespace(preemption_context=preemption))
    monkeypatch.setitem(sys.modules, "ray.train.v2._internal.execution.context", module)
    with Run(tmp_path / "store", remotes=[Remote(tmp_path / "remote", every=1000)]) as run:
        for step in range(1, 6):
            preemption.preemption_info = "a node" if step >= 3 else None
            if run.due(step):
                run.save(step, state_at(step))
            assert not run.should_stop
        run.wait()
        assert run.steps() == steps_in(tmp_path / "remote") == [3]
