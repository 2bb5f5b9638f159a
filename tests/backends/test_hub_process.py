"""The helper process that runs huggingface_hub: its life, its deadlines, and what it keeps to itself."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from casckpt import CasckptError
from casckpt._backends import cloud
from casckpt._backends.hub.process import HELPER
from casckpt._backends.urls import open_backend
from casckpt._base.errors import TransientError
from casckpt._base.system import is_process_alive
from tests.helpers.runs import PATIENCE, command, eventually, run_script, steps_in
from tests.servers.hub import WRITE_TOKEN

PACK = "packs/a/1.bin"


def helper_of(pid):
    (helper,) = [child for child in psutil.Process(pid).children() if "hub.helper" in " ".join(child.cmdline())]
    return helper


@contextmanager
def started(script, *arguments):
    """A script in a process group of its own, once it has printed a line."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command(script, *arguments), start_new_session=True, text=True, **pipes) as child:
        try:
            assert child.stdout.readline(), child.stderr.read()
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def test_a_stuck_helper_is_replaced_and_its_uploads_still_count(hub, hub_repo_url, monkeypatch):
    backend = open_backend(hub_repo_url)
    with pytest.raises(TransientError, match="timed out"), monkeypatch.context() as patch, backend.transaction("Push"):
        backend.put(PACK, [b"pack"])
        stuck = helper_of(os.getpid())
        stuck.suspend()
        patch.setattr(cloud, "TIMEOUT", 0.1)
        patch.setattr("casckpt._backends.hub.backend.GRACE", 0.1)
    assert not stuck.is_running()
    hub.reset_counts()
    backend.keep_uploads()
    assert (backend.get(PACK), hub.count("^PUT")) == (b"pack", 0)


def test_the_helper_answers_nobody_else(hub_repo_url):
    open_backend(hub_repo_url).list("steps/")
    (listener,) = [item for item in helper_of(os.getpid()).net_connections() if item.status == "LISTEN"]
    assert listener.laddr.ip == "127.0.0.1"
    with socket.create_connection(listener.laddr, PATIENCE) as connection:
        connection.sendall(b"0" * 32)
        assert connection.recv(1) == b""


@pytest.mark.slow
def test_a_helper_that_cannot_start_says_why(hub_repo_url, monkeypatch, tmp_path):
    backend = open_backend(hub_repo_url)
    HELPER.stop()
    (tmp_path / "huggingface_hub.py").write_text("raise ImportError('a broken installation')")
    with monkeypatch.context() as patch, pytest.raises(CasckptError, match=r"did not start.*a broken installation"):
        patch.syspath_prepend(tmp_path)
        backend.list("steps/")
    assert backend.list("steps/") == []


def test_the_helper_ends_with_a_killed_parent_whose_forked_child_lives_on(hub_repo_url):
    script = """
        import os, sys
        from casckpt._backends.urls import open_backend
        open_backend(sys.argv[1]).list("steps/")
        if not os.fork():
            print("forked", flush=True)
        sys.stdin.read()
    """
    with started(script, hub_repo_url) as parent:
        helper = helper_of(parent.pid)
        (forked,) = set(psutil.Process(parent.pid).children()) - {helper}
        parent.kill()
        eventually(lambda: not is_process_alive(helper.pid))
        assert is_process_alive(forked.pid)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_last_push_is_made_after_a_signal_to_every_process(hub_repo_url, tmp_path, number):
    script = """
        import signal, sys, numpy, casckpt
        signal.signal(signal.SIGINT, lambda *_: None)
        with casckpt.Run(sys.argv[1], remotes=[sys.argv[2]]) as run:
            signal.signal(signal.SIGTERM, lambda *_: None)
            for step in (1, 2):
                run.save(step, {"w": numpy.arange(9999) * step})
                run.wait()
                print("pushed", flush=True)
                sys.stdin.readline()
    """
    with started(script, tmp_path, hub_repo_url) as parent:
        helper = helper_of(parent.pid)
        os.killpg(parent.pid, number)
        helper.send_signal(number)  # As Slurm and systemd do.
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "pushed\n"
        assert helper_of(parent.pid) == helper
        assert (parent.communicate(timeout=PATIENCE), parent.returncode) == (("", ""), 0)
    assert not helper.is_running()
    assert steps_in(hub_repo_url) == [1, 2]


@pytest.mark.slow
def test_the_token_is_in_no_command_line_or_log(hub, hub_repo_url, tmp_path, monkeypatch):
    script = """
        import logging, sys, numpy, casckpt
        logging.basicConfig(level=logging.DEBUG)
        with casckpt.Run(sys.argv[1], remotes=[sys.argv[2]]) as run:
            run.save(1, {"w": numpy.arange(9999)})
        casckpt.Store(sys.argv[2]).load()
        print("pushed", flush=True)
        sys.stdin.read()
    """
    for name, value in {"HF_DEBUG": 1, "HF_HUB_DISABLE_XET": 0, "HF_HOME": tmp_path / "home"}.items():
        monkeypatch.setenv(name, str(value))
    hub.fail(503, body=WRITE_TOKEN.encode(), match="/commit/", times=1)
    with started(script, tmp_path / "store", hub_repo_url) as parent:
        helper = helper_of(parent.pid)
        arguments = [*helper.cmdline(), *helper.environ().values()]
        output = parent.communicate(timeout=PATIENCE)
    logs = [path.read_text(errors="replace") for path in tmp_path.rglob("*") if path.is_file()]
    assert "DEBUG" in output[1] and list((tmp_path / "home").rglob("*.log"))
    assert not any(WRITE_TOKEN in text for text in (*arguments, *output, *logs))


@pytest.mark.slow
def test_the_clients_session_is_left_to_the_program_and_a_forked_child_can_load(hub_repo_url, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(WRITE_TOKEN)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN")
    # The client's fork hook closes that session under a lock, which no thread of casckpt may hold.
    script = """
        import os, sys, warnings, huggingface_hub, numpy, casckpt
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking beside threads.
        configure = getattr(huggingface_hub, "set_client_factory", None) or huggingface_hub.configure_http_backend
        configure(lambda: os._exit(9))
        with casckpt.Run(sys.argv[1], remotes=[sys.argv[2]]) as run:
            run.save(1, {"w": numpy.arange(9999)})
        store = casckpt.Store(sys.argv[2])
        store.load()
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        print(store.load()["w"][-1], flush=True)
    """
    assert run_script(script, tmp_path / "store", hub_repo_url) == "9998\n" * 2


@pytest.mark.slow
def test_forked_dataloader_workers_do_not_hang_beside_pushes():
    soak = [sys.executable, "-m", "bench.soak_forks", "--epochs=20"]
    report = subprocess.check_output(soak, cwd=Path(__file__).parents[2], text=True, timeout=4 * PATIENCE)
    assert report.startswith("0 of 20 epochs hung") and "; 0 began" not in report
