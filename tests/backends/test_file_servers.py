"""Azurite and OpenSSH through their fsspec drivers. `make test-storage` runs these, with the tests of all backends."""

import getpass
import os
import random
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import psutil
import pytest

from casckpt import CasckptError, Keep, Remote, Run, Store
from casckpt._backends import cloud
from casckpt._backends.urls import open_backend
from casckpt._base.errors import AccessError, NoSpaceError, TransientError
from tests.helpers.runs import command, eventually, heard, resumed, run_script, save_steps, state_at, steps_in
from tests.reliability.test_processes import ROOT, small_disk  # noqa: F401
from tests.servers.buckets import BUCKET
from tests.servers.file_systems import AZURE_KEY
from tests.servers.fixtures import FSSPEC_KINDS
from tests.servers.loopback import free_port

pytestmark = pytest.mark.skipif(not FSSPEC_KINDS, reason="make test-storage installs the servers")
PACK = "packs/a/one.bin"


@pytest.fixture(params=FSSPEC_KINDS)
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


def folder_of(sftp_url):
    return Path("/", sftp_url.split("/", 3)[3])


def sessions_of(sftp_server):
    return psutil.Process(sftp_server.pid).children(recursive=True)


def test_kills_at_random_lose_nothing(url):
    soak = [sys.executable, "-m", "bench.soak_kills", "--count", "15", "--remote", url]
    done = subprocess.run(soak, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "push 0)" not in done.stdout


def test_a_collector_beside_a_rotating_run_loses_nothing(url, tmp_path):
    training = """
        import sys; from casckpt import Keep; from tests.helpers.runs import save_steps
        save_steps(sys.argv[1], range(1, 9), keep=Keep(last=2), remotes=[sys.argv[2]])
    """
    with subprocess.Popen(command(training, tmp_path / "a", url), cwd=ROOT) as trainer:
        eventually(lambda: open_backend(url).list("steps/"))
        while trainer.poll() is None:
            Store(url).gc()
    assert (trainer.returncode, steps_in(url), Store(url).verify().damaged) == (0, [7, 8], ())
    assert resumed(tmp_path / "b", remotes=[url]) == 8


def test_listings_show_what_another_process_did(url):
    backend = open_backend(url)
    backend.put("packs/a/old.bin", [b"old"])
    assert (backend.list("packs/"), backend.has_file(PACK)) == (["packs/a/old.bin"], False)
    assert set(before := backend.peek()) - {"writers/"} == {"packs/"}  # Where there are folders, the probe made one.
    change = f"""
        import sys; from casckpt._backends.urls import open_backend
        backend = open_backend(sys.argv[1])
        backend.put({PACK!r}, [b"new"]), backend.delete(["packs/a/old.bin"]), backend.put("new", [])
    """
    run_script(change, url)
    assert (backend.list("packs/"), backend.has_file(PACK), backend.peek()) == ([PACK], True, ["new", *before])


def test_forked_workers_harm_nothing(url, tmp_path):
    training = """
        import os, sys, torch, casckpt
        from tests.helpers.runs import state_at

        class Steps(torch.utils.data.Dataset):
            __len__ = lambda self: 2
            __getitem__ = lambda self, index: len(casckpt.Store(sys.argv[2]).ls())

        with casckpt.Run(sys.argv[1], remotes=[sys.argv[2]]) as run:
            run.save(1, state_at(1))
            run.wait()
            for step in (2, 3):
                run.save(step, state_at(step, 1_000_000))
                assert all(torch.utils.data.DataLoader(Steps(), num_workers=2, multiprocessing_context="fork"))
                if not (child := os.fork()):
                    sys.exit()  # Unlike a worker, it runs the exit hooks.
                assert os.waitpid(child, 0)[1] == 0
    """
    strict = "import casckpt, warnings; warnings.simplefilter('error', casckpt.CasckptWarning)"
    done = subprocess.run(command(f"\n        {strict}{training}", tmp_path, url), cwd=ROOT, capture_output=True)
    assert (done.returncode, b"casckpt" in done.stderr) == (0, False), done.stderr
    assert (steps_in(url), Store(url).verify().damaged) == ([1, 2, 3], ())


def test_a_put_to_azure_that_is_cut_off_leaves_no_object(azure_proxy):
    backend = open_backend(azure_proxy.new_url())
    backend.check_writable()
    azure_proxy.intercept(lambda request: None, match="^PUT .*(blocklist|one.bin$)")
    for size in (1000, 70 << 20):  # One request, and blocks.
        with pytest.raises(TransientError):
            backend.put(PACK, [bytes(size)])
        assert backend.list("packs/") == []


def test_a_public_azure_container_takes_no_push(azure_url, azure_server, tmp_path):
    azure_server.client().create_container("public", public_access="blob")
    with pytest.raises(CasckptError, match="is public"):
        save_steps(tmp_path, [1], remotes=["az://public/run"])
    save_steps(tmp_path, [1], remotes=[Remote("az://public/run", public=True)])
    assert steps_in("az://public/run") == [1]


def test_azure_with_storage_options(azure_server, tmp_path):
    url, options = azure_server.new_url(), {"connection_string": azure_server.connection_string}
    remote = Remote(url.replace("az:", "abfs:"), storage_options=options)
    save_steps(tmp_path / "a", [1, 2], keep=Keep(last=1), remotes=[remote], config={"azure": options})
    assert resumed(tmp_path / "b", remotes=[remote]) == 2
    assert AZURE_KEY not in str(Store(url, storage_options=options).info().config)

    options = {"connection_string": azure_server.connection_string.replace(AZURE_KEY, "aHVzaGh1c2g=")}
    with pytest.raises(AccessError, match="403") as caught:
        Store(url, storage_options=options).ls()
    assert "aHVzaGh1c2g" not in "".join(traceback.format_exception(caught.value)[-1:])
    with pytest.raises(AccessError, match="storage_options"):
        Store(f"az://{BUCKET}/p", storage_options={"connection_string": "mistyped"}).ls()


def test_sftp_with_storage_options(sftp_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSH_AUTH_SOCK", "")
    (tmp_path / ".ssh").mkdir()
    shutil.copy(sftp_server.key.with_name("known_hosts"), tmp_path / ".ssh")
    folder = tmp_path / "not" / "yet" / "there"
    with pytest.raises(AccessError, match="credentials"):
        Store(sftp_server.url_of(folder), storage_options={"username": "nobody"}).ls()
    with pytest.raises(AccessError, match="storage_options"):
        Store(sftp_server.url_of(folder), storage_options={"client_keys": [str(tmp_path / "no key")]}).ls()
    options = {"client_keys": [str(sftp_server.key)], "port": sftp_server._port, "username": getpass.getuser()}
    save_steps(tmp_path / "a", [1], remotes=[Remote(f"sftp://127.0.0.1{folder}", storage_options=options)])
    assert resumed(folder) == 1


def test_a_put_to_sftp_that_is_cut_off_leaves_no_object_and_the_next_logs_in_again(sftp_url, sftp_server, monkeypatch):
    backend, real = open_backend(sftp_url), cloud.PartsReader.read

    def read(self, size):
        if self.tell():
            for session in sessions_of(sftp_server):
                session.kill()
        return real(self, size)

    backend.check_writable()
    data = random.Random(0).randbytes(9 << 20)
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(cloud.PartsReader, "read", read)
        backend.put(PACK, [data])
    assert backend.list("packs/") == [f"{PACK}.tmp"]
    backend.put(PACK, [data])
    assert (backend.list("packs/"), backend.get(PACK, 1, 5 << 20)) == ([PACK], data[1:][: 5 << 20])


def test_a_silent_sftp_server_times_out(sftp_url, sftp_server, monkeypatch):
    backend = open_backend(sftp_url)
    backend.put(PACK, [b"kept"])
    for session in (stopped := sessions_of(sftp_server)):
        session.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch, pytest.raises(TransientError, match="timed out"):
            patch.setattr(cloud, "TIMEOUT", 0.2)
            backend.get(PACK)
        assert backend.get(PACK) == b"kept"
    finally:
        for session in stopped:
            session.kill()


def test_no_sftp_server(sftp_url):
    with pytest.raises(TransientError, match="did not answer"):
        open_backend(f"sftp://127.0.0.1:{free_port()}/ckpt").list("steps/")


def test_an_sftp_folder_that_cannot_be_listed_is_not_an_empty_one(sftp_url):
    backend = open_backend(sftp_url)
    backend.put(PACK, [b"kept"])
    folder_of(sftp_url).rename(f"{folder_of(sftp_url)}-unmounted")
    for call in (lambda: backend.list("packs/"), lambda: backend.get(PACK), lambda: backend.put(PACK, [b"new"])):
        with pytest.raises(AccessError, match="folder does not exist"):
            call()


def test_a_full_sftp_disk_is_reported_and_keeps_its_steps(sftp_url, sftp_server, small_disk, tmp_path):  # noqa: F811
    url = sftp_server.url_of(small_disk)
    save_steps(tmp_path / "a", [1], remotes=[url])
    with heard(), pytest.raises(NoSpaceError, match="out of space"), Run(tmp_path / "a", remotes=[url]) as run:
        run.save(2, state_at(2, 1_000_000))
    assert resumed(tmp_path / "b", remotes=[url]) == 1
    assert not list(Path(small_disk).rglob("*.tmp"))


def test_an_sftp_upload_clears_what_a_killed_one_left(sftp_url):
    folder = folder_of(sftp_url)
    for name in (".model.safetensors.casckpt-0123456789ab.tmp", ".model.safetensors.tmp"):
        (folder / name).write_bytes(b"half")
    open_backend(sftp_url).upload_file("model.safetensors", __file__)
    assert sorted(os.listdir(folder)) == [".model.safetensors.tmp", "model.safetensors"]


def test_sftp_takes_a_path_from_the_home_folder(sftp_url, sftp_server, tmp_path):
    folder = folder_of(sftp_url) / "run"
    url = sftp_server.url_of(f"/~/{folder.relative_to(sftp_server.environment['HOME'])}")
    save_steps(tmp_path / "a", [1, 2], keep=Keep(last=1), remotes=[url])
    assert (steps_in(folder), resumed(tmp_path / "b", remotes=[url])) == ([2], 2)


def test_sftp_keeps_the_packs_of_steps_behind_a_link(sftp_url, tmp_path):
    save_steps(folder := folder_of(sftp_url), [1])
    (folder / "steps/main").rename(tmp_path / "moved")
    (folder / "steps/main").symlink_to(tmp_path / "moved")
    with pytest.raises(AccessError, match="steps/main is a link"):
        Store(sftp_url).gc()
    assert list(folder.glob("packs/*/*"))


def test_an_sftp_host_alone_is_the_home_folder(sftp_url, sftp_server):
    backend = open_backend(sftp_server.url_of(""))
    assert backend.url == sftp_server.url_of("/~")  # Before anything is written.
    assert open_backend("sftp:///ckpt", {"host": "127.0.0.1"}).url.startswith("sftp:///ckpt?")
    backend.put(PACK, [b"at home"])
    assert Path(sftp_server.environment["HOME"], PACK).read_bytes() == b"at home"
    assert (backend.list("packs/"), "packs/" in backend.peek()) == ([PACK], True)


@pytest.fixture
def known_hosts(sftp_url, sftp_server, tmp_path, monkeypatch):
    """The path of that file on a new machine, which has the user's key, and has never met the server."""
    shutil.copytree(sftp_server.key.parent, tmp_path / ".ssh", ignore=shutil.ignore_patterns("known_hosts"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("casckpt._backends.filesystems.backend._pools", {})
    return tmp_path / ".ssh/known_hosts"


def test_an_unknown_sftp_host_is_refused_at_the_start_and_the_way_out_works(
    known_hosts, sftp_url, sftp_server, tmp_path
):
    with pytest.raises(CasckptError, match="ssh-keygen -F"):
        Run(tmp_path / "a", remotes=[sftp_url])
    assert not os.listdir(folder_of(sftp_url)) and not known_hosts.exists()
    on_another_machine = ["ssh-keygen", "-F", sftp_server.host, "-f", sftp_server.key.with_name("known_hosts")]
    known_hosts.write_bytes(subprocess.check_output(on_another_machine))
    save_steps(tmp_path / "a", [1], remotes=[sftp_url])
    assert steps_in(folder_of(sftp_url)) == [1]


@pytest.mark.parametrize(
    ("lines", "is_hashed", "is_trusted"),
    [
        ("{host} {right}", False, True),
        ("{host} {right}", True, True),
        ("{host} {wrong}", False, False),
        ("{host} {wrong}", True, False),
        ("{host} {rsa}", False, True),
        ("{host} {wrong}\n{host} {right}", False, True),
        ("# {host} {right}\nother {right}\n*,!{host},!127.0.0.1 {right}", False, False),
        ("{host} {right}\n@revoked * {right}", False, False),
        ("{host} {right}\n@revoked * {wrong}", False, True),
        ("@cert-authority * {wrong}", False, False),
    ],
)
def test_an_sftp_host_has_to_show_a_known_key(lines, is_hashed, is_trusted, known_hosts, sftp_url, sftp_server):
    files = {"right": "host_key.pub", "rsa": "host_rsa.pub", "wrong": ".ssh/id_ed25519.pub"}
    keys = {name: Path(sftp_server.environment["HOME"], file).read_text().strip() for name, file in files.items()}
    known_hosts.write_text(lines.format(host=sftp_server.host, **keys) + "\n")
    if is_hashed:
        subprocess.run(["ssh-keygen", "-H", "-f", known_hosts], check=True, capture_output=True)
        assert known_hosts.read_text().startswith("|1|")
    if is_trusted:
        assert open_backend(sftp_url).list("steps/") == []
    else:
        with pytest.raises(AccessError, match="ssh-keygen -R"):
            open_backend(sftp_url).list("steps/")


def test_a_torn_line_in_known_hosts_is_named_for_an_sftp_host(known_hosts, sftp_url):
    known_hosts.write_text("torn\n")
    with pytest.raises(AccessError, match=r"entry: torn.*known_hosts"):
        open_backend(sftp_url).list("steps/")


def test_sftp_takes_a_file_of_known_hosts_as_an_option(sftp_url, sftp_server, tmp_path):
    known = tmp_path / "known_hosts"
    known.write_text(f"* {sftp_server.key.with_suffix('.pub').read_text()}")
    with pytest.raises(AccessError, match="Host key"):
        open_backend(sftp_url, {"known_hosts": str(known)}).list("steps/")
    known.write_text(f"* {sftp_server.key.parent.with_name('host_key.pub').read_text()}")
    assert open_backend(sftp_url, {"known_hosts": str(known)}).list("steps/") == []
