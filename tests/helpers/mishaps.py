"""What happens to a process and its disk, brought about from outside the library."""

import errno
import inspect
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

import casckpt
from casckpt import Store
from casckpt._backends.folder import FolderBackend
from tests.helpers.runs import command, flat, state_at

_ROOT = Path(__file__).parents[2]
_PACKAGE = os.path.dirname(casckpt.__file__)
DEADLINE = 30
"""Seconds after which a child process counts as hung."""


def exact_steps(url, size=2000, run=None):
    """The steps listed, once each has loaded with the values of `state_at`."""
    store = Store(url, threads=1)
    listed = store.ls(run=run)
    for info in listed:
        loaded = store.load(info.ref, run=info.run)
        assert flat(loaded) == flat(state_at(info.step, size)), f"step {info.step} has other values than were saved"
    return [info.step for info in listed]


def manifests_in(folder, run="main"):
    return sorted(Path(folder, "steps", run).rglob("*.bin"))


def packs_in(folder):
    """Oldest first."""
    return sorted(Path(folder, "packs").rglob("*.bin"), key=lambda path: path.name)


def is_manifest(name):
    return name.startswith("steps/") and name.endswith(".bin")


@contextmanager
def around(method, wrapper):
    """Each call of that method of a folder becomes `wrapper(folder, first argument, perform)`."""
    original = getattr(FolderBackend, method)

    def wrapped(backend, argument, *rest, **options):
        return wrapper(Path(backend.url), argument, lambda: original(backend, argument, *rest, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FolderBackend, method, wrapped)
        yield


@contextmanager
def stalled_packs(remote):
    """No pack reaches that folder until the block ends."""
    released = threading.Event()

    def put(folder, name, perform):
        if folder == remote and name.startswith("packs/"):
            released.wait(DEADLINE)
        perform()

    with around("put", put):
        try:
            yield
        finally:
            released.set()


@contextmanager
def bad_sector(path, at=0, times=math.inf):
    """Reads that cover this byte of the file fail, as they do on a failing disk. Gives the list of those reads."""
    pread, failed = os.pread, []
    # Kept open, so that no later file gets its inode.
    with open(path, "rb") as file, pytest.MonkeyPatch.context() as patch:

        def read(descriptor, size, offset):
            if len(failed) < times and offset <= at < offset + size and os.path.sameopenfile(descriptor, file.fileno()):
                failed.append(offset)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return pread(descriptor, size, offset)

        patch.setattr(os, "pread", read)
        yield failed


def rot(path, *shares):
    """Changes one byte at each of these shares of the file's length."""
    data = bytearray(path.read_bytes())
    for share in shares:
        data[int(share * len(data))] ^= 0xFF
    path.write_bytes(data)


@contextmanager
def mounted(folder, *arguments):
    """Gives a function that unmounts it early. The test is skipped where it may not mount."""
    folder.mkdir(parents=True, exist_ok=True)
    if not shutil.which("mount"):
        pytest.skip("there is no mount command")
    done = subprocess.run(["mount", *arguments, folder], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"nothing can be mounted: {done.stderr.strip()}")
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", "-l", folder], check=True)
        yield stack.close


def drive(folder, size=8 << 20):
    return mounted(folder, "-t", "tmpfs", "-o", f"size={int(size)}", "tmpfs")


@contextmanager
def read_only(folder):
    """By a mount for root, whom permissions do not stop."""
    if os.geteuid() == 0:
        with mounted(folder, "-o", "bind,ro", folder):
            yield
        return
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


@contextmanager
def child(script, *arguments, **options):
    """Runs the script in a process group of its own, which is killed on leaving or at the deadline."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": _ROOT} | options
    seconds = options.pop("deadline", DEADLINE)
    with subprocess.Popen(command(script, *arguments), start_new_session=True, **options) as process:

        def kill():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        watchdog = threading.Timer(seconds, kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            kill()


def ending_of(process):
    """Waits for a `child` to end by itself. Returns its exit code, stdout and stderr."""
    stdout, stderr = process.communicate()
    assert process.returncode != -signal.SIGKILL, f"it hung:\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_child(script, *arguments, **options):
    with child(script, *arguments, **options) as process:
        return ending_of(process)


class CtrlC:
    """Notes the places in casckpt where this thread could get Ctrl-C, and raises it at the place `at`.

    Python looks for signals when a function is entered ("call") and when a built-in one has returned ("c_return").
    """

    def __init__(self, at=None, events=("call",), armed=lambda: True):
        self.places, self.struck = [], False
        self._at, self._events, self._armed, self._visits = at, events, armed, Counter()

    def __enter__(self):
        sys.setprofile(self._watch)
        return self

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        return self.struck and kind is KeyboardInterrupt

    def _watch(self, frame, event, _):
        code = frame.f_code
        # Raised as a generator resumes, the error would skip its `finally`, which a real signal does not.
        if event not in self._events or (event == "call" and code.co_flags & inspect.CO_GENERATOR):
            return
        if code.co_filename.startswith(_PACKAGE) and self._armed():
            line = f"{os.path.relpath(code.co_filename, _PACKAGE)}:{frame.f_lineno} ({event})"
            self._visits[line] += 1
            self.places.append((line, self._visits[line]))
            if self.places[-1] == self._at:
                self.struck = True
                raise KeyboardInterrupt


@contextmanager
def at_every_call(action):
    """Calls `action` whenever this thread, or one started meanwhile, enters a function of casckpt."""

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            action()

    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
