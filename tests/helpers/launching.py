"""Runs a function on several gloo ranks. They are forked from a server that has imported torch once."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from casckpt import Store
from tests.helpers.runs import die, eventually

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
KILLED = -signal.SIGKILL
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.helpers.rank_server"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(ranks, function, *args, init=True, exits=None, forks=False):
    """Calls `function(rank, *args)` on each rank, and checks the exit codes: 0, unless `exits` gives them.

    With `forks`, the ranks are forks of this process, which then has to be a job of `tests.helpers.warm`.
    """
    context = multiprocessing.get_context("fork") if forks else _context
    environment = LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    processes = [
        context.Process(target=_as_rank, args=(rank, environment, init, function, args)) for rank in range(ranks)
    ]
    deadline = time.monotonic() + 150
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        assert [process.exitcode for process in processes] == (exits or [0] * ranks)
    finally:
        for process in processes:
            process.kill()


def _as_rank(rank, environment, init, function, args):
    os.environ.update(environment, RANK=str(rank))
    if init:
        dist.init_process_group("gloo")
    function(rank, *args)


def example(rank, name, arguments, die_at=None, once=None):
    """Runs a script of docs/examples. It is killed at its `die_at`-th update, when `once()` has become true."""
    updates = []

    def count(*_):
        updates.append(None)
        if len(updates) == die_at:
            eventually(once)
            dist.barrier()
            die()

    register_optimizer_step_post_hook(count)
    sys.argv = [name, *(str(argument).format(rank=rank) for argument in arguments)]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def assert_same(a, b):
    """Bit for bit, for trees as `load` gives them."""
    assert type(a) is type(b)
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert torch.equal(*(each.detach().reshape(-1).view(torch.uint8) for each in (a, b)))
    else:
        assert a == b


def has_step(store, step):
    return store.exists() and any(info.step == step for info in Store(store).ls())
