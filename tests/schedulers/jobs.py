"""Interrupting an example at a chosen step, and comparing where it ends."""

import os
import socket
import time
from pathlib import Path

import casckpt
from tests.helpers.launching import assert_same


def require_only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through its make target"


def wait_until(condition, seconds=360):
    """Returns the first true value that it gives."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.25)
    return found


class Holds:
    """Holds the scripts that are started with its `environment`, after each of these steps."""

    def __init__(self, folder, *steps):
        self._folder = folder
        folder.mkdir()
        for step in steps:
            (folder / f"hold-{step}").touch()
        path = os.pathsep.join([str(Path(__file__).with_name("site")), os.environ["PYTHONPATH"]])
        self.environment = {"HOLDS": str(folder), "PYTHONPATH": path}

    def reach(self, step, rank=0):
        """Waits until that rank is held there, and returns its process id."""
        (marker,) = wait_until(lambda: list(self._folder.glob(f"hold-{step}-by-{rank}-*")))
        return int(marker.name.rpartition("-")[2])

    def release(self, step):
        (self._folder / f"hold-{step}").unlink()

    def updates(self):
        """The steps that rank 0 has trained, in all its lives."""
        return [int(step) for step in (self._folder / "updates-0").read_text().split()]


def latest(remote):
    return max((info.step for info in casckpt.Store(remote).ls()), default=0)


def assert_same_end(remote, unbroken):
    assert latest(remote) == latest(unbroken)
    assert_same(*(casckpt.Store(store).load("latest", only=["model", "optimizer"]) for store in (remote, unbroken)))
