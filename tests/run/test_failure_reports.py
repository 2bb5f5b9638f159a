"""A failure reaches the caller, or the exit code of the script or command."""

import os
import re
import subprocess
from contextlib import suppress

import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from tests.helpers.commands import failure, invoke
from tests.helpers.mishaps import exact_steps, manifests_in, run_child
from tests.helpers.runs import heard, save_steps, state_at
from tests.helpers.scripts import run_forked

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


WITHOUT_CLOSE = """
import errno, os, sys
from pathlib import Path
from casckpt import Run
from tests.helpers.runs import state_at

folder, failing, ending = Path(sys.argv[1]), *sys.argv[2:]
replace = os.replace

def refuse(source, target):
    if str(target).startswith(str(folder / failing)):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    replace(source, target)

def train():
    run = Run(folder / "local", remotes=[folder / "remote"])
    run.save(41, state_at(41))
    run.wait()
    os.replace = refuse
    run.save(42, state_at(42))
    return run

if ending == "in a worker process":
    import multiprocessing
    worker = multiprocessing.get_context("fork").Process(target=train)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
run = train()
if ending == "dropped":
    del run
if ending == "sys.exit(0)":
    sys.exit(0)
"""


@pytest.mark.parametrize(
    ("failing", "ending"),
    [
        *(("local", "at the last line"), ("remote", "at the last line")),
        *(("local", "dropped"), ("remote", "sys.exit(0)"), ("local", "in a worker process")),
    ],
)
def test_a_script_whose_last_save_or_push_fails_does_not_exit_with_0(tmp_path, failing, ending):
    done = run_forked(WITHOUT_CLOSE, tmp_path, failing, ending)
    assert "42" in done.stderr.replace(str(tmp_path), "")
    assert done.returncode != 0


def test_a_failure_at_exit_leaves_the_program_its_own_exit_handlers_and_output(tmp_path):
    own = "import atexit; atexit.register(print, 'handler'); print('buffered'); log = open(folder / 'log', 'w')"
    done = run_child(f"{WITHOUT_CLOSE}{own}; log.write('unflushed')", tmp_path, "local", "at the last line")
    assert done.returncode != 0
    assert (done.stdout, (tmp_path / "log").read_text()) == ("buffered\nhandler\n", "unflushed")


PUSHING_AT_EXIT = """
import sys, threading
from casckpt import Run
from tests.helpers.mishaps import around
from tests.helpers.runs import state_at
from tests.run.jobs import press_ctrl_c_at_the_next_wait

def put(folder, name, perform):
    if str(folder) == sys.argv[2] and name.startswith("packs/"):
        threading.Event().wait()
    perform()

(hung := around("put", put)).__enter__()
run = Run(sys.argv[1], remotes=[sys.argv[2]], background=False)
run.save(1, state_at(1))
press_ctrl_c_at_the_next_wait()
"""


def test_ctrl_c_while_a_script_waits_for_its_last_push_does_not_exit_with_0(local, remote):
    done = run_forked(PUSHING_AT_EXIT, local, remote)
    assert done.returncode != 0 and "at exit: KeyboardInterrupt" in done.stderr


def test_a_script_without_close_exits_with_0_once_all_is_pushed(tmp_path, remote):
    done = run_forked(WITHOUT_CLOSE, tmp_path, "nothing", "at the last line")
    assert (done.returncode, done.stderr) == (0, "")
    assert exact_steps(remote) == [41, 42]


@pytest.mark.parametrize("where", ["local", "remote"])
@pytest.mark.filterwarnings("ignore:no space was freed", "ignore:steps in .* could not be queued")
def test_wait_and_close_raise_when_a_broken_manifest_keeps_rotation_from_freeing_space(tmp_path, local, remote, where):
    save_steps(tmp_path / where, [1], name="other")
    os.truncate(*manifests_in(tmp_path / where, "other"), 100)
    run = Run(local, keep=Keep(max_size="50 kB"), remotes=[remote])
    raised = []
    for step in range(1, 7):
        run.save(step, state_at(step))
        with suppress(CasckptError):
            run.wait()
    for call in (run.wait, run.close):
        try:
            call()
        except CasckptError as error:
            if "other" in str(error):
                raised.append(call.__name__)
    assert raised == ["wait", "close"]
    assert exact_steps(tmp_path / where, run="main")[-1] == 6


@pytest.mark.parametrize("files", [[], ["model.pt"]], ids=["empty", "with other files"])
@pytest.mark.parametrize("arguments", ["push folder store", "pull store folder", "verify folder"])
def test_a_folder_that_is_no_store_gives_exit_code_3(tmp_path, monkeypatch, arguments, files):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for name in files:
        (tmp_path / "folder" / name).write_bytes(b"weights")
    assert "store" in failure(*arguments.split(), code=3).replace(str(tmp_path), "")


COMMAND_LINE = "from casckpt._cli import main; main()"


@pytest.mark.parametrize(
    ("how", "arguments"),
    [("a pipe without a reader", "ls"), ("a pipe without a reader", "ls --json"), ("no descriptor", "verify")],
)
def test_a_closed_stdout_gives_no_traceback(local, how, arguments):
    save_steps(local, [1])
    reader, writer = os.pipe()
    os.close(reader)
    closed = {"stdout": writer} if how.startswith("a pipe") else {"preexec_fn": lambda: os.close(1)}
    try:
        done = run_child(COMMAND_LINE, *arguments.split(), local, stdin=subprocess.DEVNULL, **closed)
    finally:
        os.close(writer)
    assert not re.search("Traceback|Exception ignored", done.stderr)


@pytest.mark.parametrize("arguments", ["push a b x:latest", "pull b a x:latest"])
def test_a_ref_and_an_option_that_name_different_runs_are_a_usage_error(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    for name in "xy":
        save_steps("a", [1], name=name)
    message = failure(*arguments.split(), "--run", "y", code=2)
    assert re.search(r"\bx\b", message) and re.search(r"\by\b", message)
    assert [(info.run, info.tags) for info in Store("a").ls()] == [("x", ()), ("y", ())]
    invoke(*arguments.split(), "--run", "x")


def test_a_typo_in_what_a_remote_rounds_is_warned_of(local, remote):
    with heard() as warnings:
        save_steps(local, [1], remotes=[Remote(remote, precision={"optimiser": "bf16"})])
    assert "optimiser" in warnings()
    assert exact_steps(remote) == [1]


@pytest.mark.parametrize("only", ["modle", ["model", "optimiser"]], ids=str)
@pytest.mark.filterwarnings("ignore:a push failed")
def test_a_typo_in_what_a_remote_gets_is_a_usage_error_by_the_first_save(local, remote, only):
    run = Run(local, remotes=[Remote(remote, only=only)])
    try:
        with pytest.raises(ValueError, match=r"modle|optimiser"):
            run.save(1, state_at(1))
    finally:
        with suppress(CasckptError):
            run.close()
