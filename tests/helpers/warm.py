"""Runs functions in forks of one process that has imported the frameworks, which takes many seconds."""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import casckpt
from tests.helpers.runs import die, eventually

TORCH = ("tests.integrations.trainer_jobs", "tests.integrations.lightning_jobs", "torchdata.stateful_dataloader")
JAX = ("flax.nnx", "optax")
KILLED = "killed"


@functools.cache
def _server(modules):
    server = subprocess.Popen(
        [sys.executable, "-m", "tests.helpers.warm", *modules],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def call(function, disk, *, modules=TORCH, **arguments):
    """Calls "module.function" in the folder `disk`. Returns its result or KILLED, or raises its CasckptError."""
    disk.mkdir(parents=True, exist_ok=True)
    server = _server(modules)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps([function, str(disk), scratch, arguments], default=str), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        print(Path(scratch, "output").read_text())
        if status == -signal.SIGKILL:
            return KILLED
        assert status == 0
        result = pickle.loads(Path(scratch, "result").read_bytes())
    if isinstance(result, casckpt.CasckptError):
        raise result
    return result


def await_push(remote, step):
    def pushed():
        with contextlib.suppress(casckpt.NotFoundError):
            return casckpt.Store(remote).info().step >= step

    eventually(pushed)


def die_once_pushed(remote, step):
    await_push(remote, step)
    die()


def _work(function, disk, scratch, arguments):
    signal.alarm(200)
    with open(Path(scratch, "output"), "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    module, _, name = function.rpartition(".")
    job = getattr(importlib.import_module(module), name)
    os.chdir(disk)
    try:
        result = job(**arguments)
    except casckpt.CasckptError as error:
        result = error
    Path(scratch, "result").write_bytes(pickle.dumps(result))


def _serve(modules):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Or each fork would scan, and so copy, all that was imported.
    for line in sys.stdin:
        if not (child := os.fork()):
            status = 1
            try:
                _work(*json.loads(line))
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1:])
