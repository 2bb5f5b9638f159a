"""No call outlasts its deadline, whatever a remote, a worker or another rank does."""

import os
import signal
import socket
import time

import pytest

from casckpt import CasckptError, Remote, Run
from tests.helpers.mishaps import DEADLINE, child, ending_of, exact_steps, packs_in, run_child, stalled_packs
from tests.helpers.runs import heard, resumed, save_steps, state_at, steps_in
from tests.helpers.scripts import run_forked
from tests.run.jobs import timeout_of_the_push
from tests.servers.hub import READ_TOKEN
from tests.servers.loopback import free_port

pytestmark = pytest.mark.usefixtures("without_syncing")


def test_close_gives_up_at_its_timeout_and_names_what_is_not_pushed(tmp_path, clock):
    with stalled_packs(tmp_path / "remote"):
        run = Run(tmp_path / "local", remotes=[tmp_path / "remote"], background=False)
        run.save(7120, state_at(7120))
        started = time.monotonic()
        with pytest.raises(CasckptError, match="7120") as caught:
            run.close(timeout=timeout_of_the_push(clock))
        assert time.monotonic() - started < DEADLINE / 3
    assert str(tmp_path / "remote") in str(caught.value)
    assert exact_steps(tmp_path / "local") == [7120]


@pytest.fixture
def silent_remote(monkeypatch):
    """An S3 endpoint that accepts connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as server:
        monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield "s3://bucket/ckpt"


UNTIL_THE_LIMIT = """
import itertools, sys, time
import boto3
from casckpt import Run
from tests.helpers.runs import state_at

local, remote, limit, ending = sys.argv[1:]
print(time.time(), flush=True)
run = Run(local, remotes=[remote], time_limit=float(limit))
print("training", flush=True)
for step in itertools.count(1):
    time.sleep(0.01)
    if run.due(step):
        run.save(step, state_at(step))
    if run.should_stop:
        break
print("closing", flush=True)
if ending == "close":
    run.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "the last line"])
def test_a_script_ends_by_its_time_limit_though_the_remote_is_silent(tmp_path, silent_remote, ending):
    limit, to_exit = 5, 4
    done = run_child(UNTIL_THE_LIMIT, tmp_path, silent_remote, limit, ending)
    assert time.time() - float(done.stdout.split()[0]) < limit + to_exit
    assert done.returncode != 0 and silent_remote in done.stderr
    assert len(exact_steps(tmp_path)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "the last line"])
def test_a_second_sigterm_ends_a_script_that_waits_for_a_silent_remote(tmp_path, silent_remote, ending):
    with child(UNTIL_THE_LIMIT, tmp_path, silent_remote, 3600, ending) as process:
        process.stdout.readline()
        assert process.stdout.readline() == "training\n"
        process.terminate()
        assert process.stdout.readline() == "closing\n"
        while not steps_in(tmp_path):
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(1.2)  # Two signals within a second count as one, since launchers deliver it twice.
        process.terminate()
        sent = time.monotonic()
        assert ending_of(process).returncode != 0
        assert time.monotonic() - sent < 5
    assert len(exact_steps(tmp_path)) == 1


RESUMING = """
import sys, time
import boto3
from casckpt import Remote, Run
from casckpt._run import checkpointer
from casckpt._store.repo import repo
from tests.helpers.runs import state_at

local, remote, how = sys.argv[1:]
if how == "not required":
    checkpointer._ACCESS_PATIENCE = repo.SILENCE = 1
print(time.time(), flush=True)
remotes = [Remote(remote, required=False) if how == "not required" else remote]
with Run(local, remotes=remotes, time_limit=4 if how == "time limit" else None) as run:
    step = run.resume(state_at(0))
    run.save(step + 1, state_at(step + 1))
"""


@pytest.mark.slow
def test_resume_ends_by_the_time_limit_though_the_remote_is_silent(tmp_path, silent_remote):
    done = run_child(RESUMING, tmp_path, silent_remote, "time limit")
    assert time.time() - float(done.stdout) < 4 + 4
    assert done.returncode != 0 and silent_remote in done.stderr


@pytest.mark.slow
def test_a_silent_remote_that_is_not_required_blocks_neither_resume_nor_close(tmp_path, silent_remote):
    save_steps(tmp_path, [1])
    done = run_child(RESUMING, tmp_path, silent_remote, "not required")
    assert done.returncode == 0 and silent_remote in done.stderr
    assert exact_steps(tmp_path) == [1, 2]


CLOSING_BESIDE_A_HUNG_MOUNT = """
import sys, threading
from casckpt import Run
from tests.helpers.mishaps import around
from tests.helpers.runs import state_at
from tests.run.jobs import press_ctrl_c_at_the_next_wait, stopped_clock, timeout_of_the_push

def put(folder, name, perform):
    if str(folder) == sys.argv[2] and name.startswith("packs/"):
        threading.Event().wait()
    perform()

with around("put", put):
    run = Run(sys.argv[1], remotes=[sys.argv[2]], background=False)
    run.save(7120, state_at(7120))
    if sys.argv[3] == "Ctrl-C":
        press_ctrl_c_at_the_next_wait()
    run.close(timeout=timeout_of_the_push(stopped_clock()) if sys.argv[3] == "timeout" else None)
"""


@pytest.mark.parametrize("ending", ["timeout", "Ctrl-C"])
def test_a_script_ends_once_close_has_given_up_on_a_hung_mount(tmp_path, ending):
    done = run_forked(CLOSING_BESIDE_A_HUNG_MOUNT, tmp_path / "local", tmp_path / "remote", ending)
    assert done.returncode != 0
    assert ("7120" if ending == "timeout" else "KeyboardInterrupt") in done.stderr
    assert exact_steps(tmp_path / "local") == [7120]


@pytest.mark.parametrize("token", ["hf_" + "x" * 34, READ_TOKEN], ids=["unknown", "read-only"])
def test_a_bad_token_for_a_remote_that_is_not_required_is_only_a_warning(tmp_path, monkeypatch, hub_repo_url, token):
    full = tmp_path / "full"
    save_steps(full, [1])
    monkeypatch.setenv("HF_TOKEN", token)
    remotes = [Remote(hub_repo_url, only="model", required=False), full]
    with heard() as warnings:
        assert resumed(tmp_path / "local", remotes=remotes) == 1
        save_steps(tmp_path / "local", [2], remotes=remotes)
    assert hub_repo_url in warnings()
    assert exact_steps(full) == [1, 2]


WITH_WORKERS = """
import sys, time
import torch
from casckpt import Run

loader = torch.utils.data.DataLoader(range(10**6), num_workers=2, multiprocessing_context=sys.argv[3])
batches = iter(loader) if sys.argv[2] == "before" else loader
with Run(sys.argv[1], every="1h") as run:
    for step, batch in enumerate(batches, 1):
        if step == 5:
            print("training", flush=True)
        time.sleep(0.2 if step >= 5 else 0)
        if run.due(step):
            run.save(step, {"batch": batch})
        if run.should_stop:
            break
"""


@pytest.mark.slow
@pytest.mark.parametrize(("workers_start", "method"), [("after", "fork"), ("before", "fork"), ("after", "spawn")])
def test_sigterm_to_the_group_with_data_loader_workers_still_gets_the_last_save(tmp_path, workers_start, method):
    with child(WITH_WORKERS, tmp_path, workers_start, method, deadline=4 * DEADLINE) as process:
        assert process.stdout.readline() == "training\n"
        os.killpg(process.pid, signal.SIGTERM)
        done = ending_of(process)
    assert packs_in(tmp_path) and steps_in(tmp_path)[-1] >= 5, done.stderr
    assert done.returncode == 143, done.stderr


TERMINATING_ITS_WORKERS = """
import multiprocessing, sys, time
from casckpt import Run

context = multiprocessing.get_context("fork")
with Run(sys.argv[1], every=1):
    with context.Pool(1) as pool:
        pool.apply(time.sleep, [0])
        pool.apply_async(time.sleep, [3600])
        time.sleep(0.1)
    started = context.Event()
    worker = context.Process(target=lambda: started.set() or sum(range(10**10)))  # One long C call.
    worker.start()
    started.wait()
    time.sleep(0.1)
    worker.terminate()
    worker.join()
    print(worker.exitcode)
"""


def test_a_program_can_still_terminate_its_own_workers(tmp_path):
    done = run_forked(TERMINATING_ITS_WORKERS, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{-signal.SIGTERM}\n", "")


UNDER_TORCHRUN = """
import itertools, os, signal, sys, time
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from casckpt import Run

def train(store, victim):
    dist.init_process_group("gloo")
    with Run(store, every=10) as run:
        for step in itertools.count(run.resume({}) + 1):
            if step == 15:
                run.wait()
                dist.barrier()
                if dist.get_rank() == victim:
                    print(time.time(), flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)
            if run.due(step):
                run.save(step, {"step": step})
            if run.should_stop:
                break

store, victim, port = sys.argv[1:]
config = LaunchConfig(
    1, 1, 2, run_id="test", rdzv_backend="static", rdzv_endpoint=f"127.0.0.1:{port}", rdzv_configs={"rank": 0},
    max_restarts=0, monitor_interval=0.1, start_method="fork", local_addr="127.0.0.1",
)
try:
    elastic_launch(config, train)(store, int(victim))
except ChildFailedError:
    print(time.time())
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_ends_promptly_when_torchrun_terminates_it_for_the_death_of_another(tmp_path, victim):
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "TMPDIR": str(tmp_path)}
    store = tmp_path / "store"
    done = run_child(UNDER_TORCHRUN, store, victim, free_port(), env=os.environ | loopback, deadline=4 * DEADLINE)
    assert len(done.stdout.split()) == 2, done.stderr
    killed, ended = map(float, done.stdout.split())
    assert ended - killed < 20, "torchrun waits 30 s before it kills a rank"
    assert steps_in(store) == [10]


FORKED_DURING_A_SAVE = """
import os, signal, sys, threading
from casckpt import Run
from tests.helpers.mishaps import around
from tests.helpers.runs import flat, state_at

writing, forked = threading.Event(), threading.Event()

def put(folder, name, perform):
    writing.set()
    forked.wait()
    perform()

with Run(sys.argv[1], remotes=[sys.argv[2]]) as run:
    run.save(1, state_at(1))
    run.wait()
    with around("put", put):
        run.save(2, state_at(2))
        writing.wait()
        if not (pid := os.fork()):
            signal.alarm(10)
            print(flat(run.load()) == flat(state_at(1)), run.info().step, run.steps(), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        forked.set()
"""


def test_a_child_forked_during_a_save_can_load(tmp_path):
    done = run_forked(FORKED_DURING_A_SAVE, tmp_path / "local", tmp_path / "remote")
    assert (done.returncode, done.stdout) == (0, "True 1 [1]\n"), done.stderr
    assert exact_steps(tmp_path / "remote") == [1, 2]
