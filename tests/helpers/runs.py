"""What the tests of `Run` share: small numpy states, child scripts, and ways to look at a store."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from casckpt import CasckptWarning, Run, Store
from casckpt._backends.folder import FolderBackend
from casckpt._backends.urls import open_backend
from casckpt._store.repo.repo import Repository

PATIENCE = 60


def noise(seed, size=2000):
    return np.random.default_rng(seed).standard_normal(size, dtype=np.float32)


def state_at(step, size=2000):
    return {"model": {"w": noise([step, 0], size)}, "optimizer": {"m": noise([step, 1], size), "step": step}}


def flat(tree):
    """Compares equal only where every bit does."""
    if isinstance(tree, dict):
        return {key: flat(value) for key, value in tree.items()}
    return (tree.dtype, tree.shape, tree.tobytes()) if isinstance(tree, np.ndarray) else tree


def save_steps(path, steps, *, losses=None, size=2000, **options):
    """One `Run`: it resumes, then saves and pushes each step."""
    with Run(path, **options) as run:
        run.resume(state_at(0, size))
        for index, step in enumerate(steps):
            run.save(step, state_at(step, size), metrics=losses and {"loss": losses[index]})
            run.wait()


def resumed(path, ref="latest", **options):
    """The step that a new `Run` gets, having checked its values."""
    state = state_at(0)
    with Run(path, **options) as run:
        step = run.resume(state, ref)
    assert flat(state) == flat(state_at(step))
    return step


def steps_in(url, run=None):
    return [info.step for info in Store(url).ls(run=run)]


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def index_of(url):
    repo = Repository(open_backend(url), 0)
    repo.refresh()
    repo.read_indexes()
    return repo.index


def manifests_of(url):
    repo = Repository(open_backend(url), 0)
    repo.refresh(packs=False)
    return list(repo.manifests)


def packed_size(url):
    return sum(pack.size for pack in index_of(url).packs.values())


def chunks_stored_twice(url):
    return [chunk for chunk, copies in index_of(url).copies.items() if len(copies) > 1]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def heard():
    """Gives a function that returns casckpt's warnings so far, from any thread, as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: "\n".join(str(item.message) for item in caught if item.category is CasckptWarning)


@contextmanager
def stalled(monkeypatch, folder):
    """Holds up every write to that store. Gives an event that is set once one is waiting."""
    waiting, released, put = threading.Event(), threading.Event(), FolderBackend.put

    def slow_put(backend, name, parts):
        if backend.url == open_backend(folder).url:
            waiting.set()
            assert released.wait(PATIENCE)
        put(backend, name, parts)

    monkeypatch.setattr(FolderBackend, "put", slow_put)
    try:
        yield waiting
    finally:
        released.set()


def command(script, *arguments):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def run_script(script, *arguments, code=0):
    done = subprocess.run(command(script, *arguments), capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stderr) == (code, "")
    return done.stdout


def before_put(prefix, action):
    """Does `action` in this process before its next put under `prefix`."""
    put = FolderBackend.put

    def patched(self, name, parts):
        if name.startswith(prefix):
            FolderBackend.put = put
            action()
        put(self, name, parts)

    FolderBackend.put = patched
