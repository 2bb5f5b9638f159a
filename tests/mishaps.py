"""What happens to a process and its disk, brought about from outside the library."""

import errno
import inspect
import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import casckpt
from casckpt import Store
from casckpt._backends.folder import FolderBackend
from tests.runs import flat, state_at

_PACKAGE = os.path.dirname(casckpt.__file__)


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
def bad_sector(path, at=0):
    """Reads that cover this byte of the file fail, as they do on a failing disk. Gives the list of those reads."""
    pread, failed = os.pread, []
    # Kept open, so that no later file gets its inode.
    with open(path, "rb") as file, pytest.MonkeyPatch.context() as patch:

        def read(descriptor, size, offset):
            if offset <= at < offset + size and os.path.sameopenfile(descriptor, file.fileno()):
                failed.append(offset)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return pread(descriptor, size, offset)

        patch.setattr(os, "pread", read)
        yield failed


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
