"""The operating system's calls: as they are here, taken away, refused, and as macOS has them.

This file needs no framework and no fork, so that it also runs on Windows and under emulation.
"""

import ast
import errno
import mmap
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import casckpt
from casckpt import Run, Store
from casckpt._backends.urls import open_backend
from casckpt._base import system
from casckpt._base.system import files, resources
from tests.helpers.runs import command, eventually, files_in, resumed, run_script, save_steps, state_at, steps_in

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

NOT_EVERYWHERE = {
    "os": "O_DIRECT O_DIRECTORY O_NOFOLLOW O_NONBLOCK fdatasync fork getuid geteuid getpgid killpg posix_fadvise pread "
    "preadv pwrite readv register_at_fork sched_getaffinity setpgid setsid statvfs sysconf uname writev",
    "mmap": "MADV_DONTFORK MADV_DONTNEED MADV_HUGEPAGE",
    "signal": "SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm pthread_kill pthread_sigmask setitimer",
}
WHOLE_LIFE = """
    import importlib, pathlib, sys, numpy, psutil

    for module, names in {missing}.items():
        for name in names.split():
            vars(importlib.import_module(module)).pop(name, None)
    import casckpt

    root = pathlib.Path(sys.argv[1])
    (root / "notes.txt").write_bytes(b"a\\r\\nb\\n\\x1a")
    # Large enough for a snapshot, and for a write past the page cache.
    weights = numpy.random.default_rng(0).standard_normal(2_000_000, dtype="float32")
    with casckpt.Run(root / "ckpt", keep=casckpt.Keep(last=2), remotes=[root / "remote"]) as run:
        for step in (1, 2, 3):
            run.save(step, {{"w": weights * step}}, files={{"a/notes.txt": root / "notes.txt"}})
    state = {{"w": numpy.zeros_like(weights)}}
    with casckpt.Run(root / "new", remotes=[root / "remote"]) as run:
        assert run.resume(state) == 3 and numpy.array_equal(state["w"], weights * 3)
        run.restore_files(root / "restored")
    assert (root / "restored/a/notes.txt").read_bytes() == (root / "notes.txt").read_bytes()
    store = casckpt.Store(root / "ckpt")
    store.export("latest", root / "exported")
    assert (root / "exported/model.safetensors").read_bytes().endswith(state["w"].tobytes())
    store.gc(casckpt.Keep(last=1))
    assert not store.verify().damaged
"""


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture
def put_uncached(tmp_path, monkeypatch):
    """Puts an object past the page cache, however small it is, and returns what its file then holds."""

    def put(parts):
        open_backend(tmp_path).put_uncached("file", parts)
        return (tmp_path / "file").read_bytes()

    monkeypatch.setattr("casckpt._backends.folder._SMALLEST_UNCACHED", 0)
    return put


def test_a_runs_whole_life_without_any_optional_call(tmp_path):
    run_script(WHOLE_LIFE.format(missing=NOT_EVERYWHERE), tmp_path)
    assert steps_in(tmp_path / "ckpt") == [3]


def test_only_the_system_package_uses_calls_that_differ():
    differing = {f"{module}.{name}" for module, names in NOT_EVERYWHERE.items() for name in names.split()}
    differing |= {
        "os.fsync",
        "os.kill",
        "os.WNOHANG",  # Not taken away above, since `subprocess` needs it on POSIX.
        "shutil.disk_usage",
        "mmap.MAP_PRIVATE",
        "fcntl",
        "resource",
        "msvcrt",
        "pwd",
        "termios",
    }
    words = {name.rpartition(".")[2] for name in differing}
    package, used = Path(casckpt.__file__).parent, set()
    for path in package.rglob("*.py"):
        if words.isdisjoint(re.findall(r"\w+", text := path.read_text("utf-8"))):  # Parsing all takes seconds.
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                used.add((path, f"{node.value.id}.{node.attr}"))
            elif isinstance(node, ast.Import):
                used.update((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                used.update((path, name) for each in node.names for name in (node.module, f"{node.module}.{each.name}"))
    found = {(path, name) for path, name in used if name in differing}
    assert (package / "_base/system/files.py", "os.pread") in found
    assert {(path, name) for path, name in found if path.parent != package / "_base/system"} == set()


@pytest.mark.parametrize("missing", [(), ("pread", "writev")])
def test_reads_and_writes_larger_than_one_call_may_be(tmp_path, monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(files, "_MOST_BYTES_PER_CALL", 1500)
    parts = [os.urandom(4000), b"", b"\r\n\x1a", *[b"x"] * 3000]
    whole = b"".join(parts)
    descriptor = system.open_for_writing(tmp_path / "file")
    system.write_all(descriptor, parts)
    os.close(descriptor)
    descriptor = system.open_for_reading(tmp_path / "file")
    assert [system.read_at(descriptor, *span) for span in ((7, 5000), (0, 10**6), (10**6, 1), (3, 0))] == [
        whole[7:5007],
        whole,
        b"",
        b"",
    ]
    os.close(descriptor)


@pytest.mark.parametrize("size", [1, 4096, (8 << 20) + 5])
def test_an_uncached_write_has_its_exact_size(put_uncached, size):
    data = os.urandom(size)
    assert put_uncached([data[:3], data[3:]]) == data


@on_linux
@pytest.mark.parametrize("call", ["fcntl.fcntl", "os.ftruncate"])
def test_a_mount_that_refuses_uncached_writes(put_uncached, monkeypatch, call):
    monkeypatch.setattr(call, failing(errno.EINVAL))
    assert put_uncached([b"data"]) == b"data"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM])
def test_a_mount_that_cannot_rename_is_named_as_such(tmp_path, monkeypatch, number):
    save_steps(tmp_path / "ckpt", [1])
    monkeypatch.setattr(os, "replace", failing(number))
    with pytest.raises(casckpt.CasckptError, match=r"cannot rename files.*s3://"):
        Store(tmp_path / "ckpt").push(tmp_path / "mount")
    with (
        pytest.raises(casckpt.CasckptError, match="cannot rename files"),
        Run(tmp_path / "ckpt", background=False) as run,
    ):
        run.resume(state_at(0))
        run.save(2, state_at(2))
    assert not [path for path in files_in(tmp_path) if path.suffix == ".tmp"]
    assert resumed(tmp_path / "ckpt") == 1


@pytest.mark.parametrize("disk_usage", [failing(errno.ENOSYS), lambda path: (0, 0, 0)], ids=["refused", "zeros"])
def test_a_mount_that_does_not_tell_its_free_space_is_not_taken_for_full(tmp_path, monkeypatch, disk_usage):
    assert open_backend(tmp_path).free_bytes() > 0
    monkeypatch.setattr("shutil.disk_usage", disk_usage)
    assert open_backend(tmp_path).free_bytes() is None
    save_steps(tmp_path, [1, 2], keep=casckpt.Keep(last=1))
    assert steps_in(tmp_path) == [2]


def test_a_sync_that_fails_is_an_error_but_one_that_is_unsupported_is_not(tmp_path, monkeypatch):
    if sys.platform != "win32":
        monkeypatch.delattr("fcntl.F_FULLFSYNC", raising=False)
    with open(tmp_path / "file", "wb") as file:
        monkeypatch.setattr(os, "fsync", failing(errno.ENOTSUP))
        system.sync_file(file.fileno())
        system.sync_folder(tmp_path)
        monkeypatch.setattr(os, "fsync", failing(errno.EIO))
        with pytest.raises(OSError):
            system.sync_file(file.fileno())
    with pytest.raises(FileNotFoundError):
        system.sync_folder(tmp_path / "missing")


@on_linux
@pytest.mark.parametrize("is_network_mount", [False, True])
def test_macos_syncs_through_to_the_drive(tmp_path, put_uncached, monkeypatch, is_network_mount):
    full_sync, no_cache, commands, plain_syncs = 51, 48, [], []

    def macos_fcntl(descriptor, command, argument=0):
        commands.append(command)
        if is_network_mount:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.delattr(os, "O_DIRECT")
    monkeypatch.setattr("fcntl.F_FULLFSYNC", full_sync, raising=False)
    monkeypatch.setattr("fcntl.F_NOCACHE", no_cache, raising=False)
    monkeypatch.setattr("fcntl.fcntl", macos_fcntl)
    monkeypatch.setattr(os, "fsync", plain_syncs.append)
    assert put_uncached([b"data"]) == b"data"
    save_steps(tmp_path / "ckpt", [1])
    assert set(commands) == {full_sync, no_cache}
    assert len(plain_syncs) == (commands.count(full_sync) if is_network_mount else 0)
    assert resumed(tmp_path / "ckpt") == 1


def test_a_file_that_a_reader_has_open_can_be_deleted(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    descriptor = system.open_for_reading(tmp_path / "file")
    system.remove_file(tmp_path / "file")
    assert system.read_at(descriptor, 0, 9) == b"old"
    os.close(descriptor)
    with pytest.raises(FileNotFoundError):
        system.open_for_reading(tmp_path / "file")


def test_a_change_waits_for_another_program_to_close_the_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    (tmp_path / "next").write_bytes(b"new")
    threading.Timer(0.1, (tmp_path / "file").open("rb").close).start()
    system.replace_file(tmp_path / "next", tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == b"new"
    threading.Timer(0.1, (tmp_path / "file").open("rb").close).start()
    system.remove_file(tmp_path / "file")
    eventually(lambda: not os.listdir(tmp_path))


@on_windows
@pytest.mark.parametrize("name", ["..\\up", "c:drive", "file:stream", "NUL", "a/con.txt", "dot."])
def test_names_that_windows_would_misread_are_refused(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(casckpt.CasckptError, match="cannot name"), Run(tmp_path / "ckpt") as run:
        run.save(1, {}, files={name: tmp_path / "file"})


def test_a_folder_as_a_file_url(tmp_path):
    save_steps(tmp_path / "a b", [1])
    assert steps_in((tmp_path / "a b").as_uri()) == [1]


def test_asking_whether_a_process_is_alive_does_not_end_it():
    with subprocess.Popen(command("print(input())"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert system.is_process_alive(child.pid)
        child.stdin.write(b"here\n")
        child.stdin.flush()
        assert child.stdout.readline().strip() == b"here"
        eventually(lambda: not system.is_process_alive(child.pid))  # Though nobody has waited for it yet.
    assert not any(map(system.is_process_alive, (child.pid, 0, -1, 10**20)))


PRINT_IDENTITY = "from casckpt._base import system; print(ascii(system.host_identity()))"


def test_processes_of_one_host_have_one_identity():
    assert run_script(PRINT_IDENTITY).strip() == ascii(system.host_identity())


@on_linux
def test_a_container_with_its_own_process_ids_has_another_identity():
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("namespaces cannot be made here")
    inside = subprocess.check_output([*container, *command(PRINT_IDENTITY)], text=True)
    assert inside.startswith(f"({system.host_identity()[0]!a}")
    assert inside.strip() != ascii(system.host_identity())


@on_linux
def test_a_forked_child_is_told_and_does_not_share_snapshots():
    script = """
        import os
        from casckpt._base import system

        told = []
        system.after_fork_in_child(lambda: told.append(True))
        block = system.anonymous_memory(4096, in_forked_children="zeroed")
        block[0] = 7
        if not os.fork():
            print(told, block[0], flush=True)
            os._exit(0)
        os.wait()
        print(told, block[0])
    """
    assert run_script(script) == "[True] 0\n[] 7\n"


@on_posix
def test_memory_whose_advice_is_refused(monkeypatch):
    monkeypatch.setattr(mmap, "mmap", type("Unadvised", (mmap.mmap,), {"madvise": failing(errno.EINVAL)}))
    assert len(system.anonymous_memory(5000, in_forked_children="absent")) == 5000


@on_linux
@pytest.mark.parametrize(("limit", "counted"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_free_memory_is_what_an_rlimit_lets_us_allocate(limit, counted):
    script = f"""
        import psutil, resource
        from casckpt._base import system

        allowed = psutil.Process().memory_info().{counted} + 100_000_000
        resource.setrlimit(resource.{limit}, (allowed, allowed))
        free = system.free_memory()
        block = bytearray(free * 9 // 10)
        print(free, system.free_memory())
    """
    before, after = map(int, run_script(script).split())
    assert 95e6 < before <= 100e6 and after < 12e6


CGROUPS = {
    "version 2": {
        "own": "0::/job/task\n",
        "job/task/memory.max": "max\n",
        "job/task/cpu.max": "max 100000\n",
        "job/memory.max": "9000\n",
        "job/memory.current": "8000\n",
        "job/memory.stat": "anon 7700\nactive_file 100\ninactive_file 200\n",
        "job/cpu.max": "50000 100000\n",
    },
    "version 1, in a container": {
        "own": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
        "memory/memory.limit_in_bytes": "9000\n",
        "memory/memory.usage_in_bytes": "8000\n",
        "memory/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200\n",
        "cpu/docker/cpu.cfs_quota_us": "-1\n",
        "cpu/docker/cpu.cfs_period_us": "100000\n",
        "cpu/cpu.cfs_quota_us": "100000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.fixture
def cgroup_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    return tmp_path


@pytest.mark.parametrize("kind", CGROUPS)
def test_the_limits_of_every_cgroup_above_us_count(cgroup_folder, kind):
    for name, text in CGROUPS[kind].items():
        (cgroup_folder / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroup_folder / name).write_text(text)
    assert (system.free_memory(), system.usable_cpus()) == (1300, 1)


def test_without_cgroups_all_that_is_available_is_free(cgroup_folder, monkeypatch):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=memory.total * 9 // 10))
    assert (system.free_memory(), system.usable_cpus()) == (memory.total * 9 // 10, 64)
