"""The kill soak with several gloo ranks: `python -m bench.soak_kills --ranks 3 --count 40`.

Half of the kills are on nodes that share only the remote, and half on one shared disk. Each job saves either one body
or a table for each rank. One rank is killed first, and the others a moment later. Then every store must pass `verify`,
the remote must hold what was pushed, and the next job must resume exactly from no earlier than what was acknowledged.
Now and then the nodes change places, one is lost, or all stores are collected.
"""

import functools
import mmap
import os
import random
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch._dynamo  # Here, so that no child has to import it.
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from bench.soak_kills import fork
from casckpt import CasckptError, Keep, Run, Store
from casckpt._distributed import save as rank_save
from tests.helpers.launching import LOOPBACK, free_port
from tests.helpers.stores import assert_exact, state_of

SIZE = 50_000
_SAVED, _PUSHED, _ROUNDS, _IS_READY = range(4)
_PATIENCE = 120.0

# Shared with the children, and still there when they have been killed.
_board = memoryview(mmap.mmap(-1, 8 * 4)).cast("q")


def train(rank: int, disks: list[Path], remote: Path, port: int, background: bool, has_tables: bool) -> None:
    warnings.simplefilter("ignore")  # Of lost ranks and lost nodes, which is the point here.
    os.environ.update(LOOPBACK, MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(len(disks)))
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (len(disks),))
    if has_tables:
        rank_save.MOST_MERGED_SHARDS = 0

    def sharded(step: int) -> dict[str, torch.Tensor]:
        arrays = state_of(step, SIZE).items()
        return {key: distribute_tensor(torch.tensor(a), mesh, [Shard(0)], src_data_rank=None) for key, a in arrays}

    state, promised = sharded(0), max(_board[_SAVED], _board[_PUSHED])
    dist.barrier()
    _board[_IS_READY] = 1
    try:
        run = Run(disks[rank], keep=Keep(last=2), remotes=[remote], background=background, threads=1)
        step = run.resume(state)
        assert step >= promised, f"resumed from step {step}, though {promised} was acknowledged"
        assert all(torch.equal(state[key].to_local(), shard.to_local()) for key, shard in sharded(step).items())
        while True:
            step += 1
            run.save(step, sharded(step))
            # In the background, a save that returns vouches for the one before it.
            _board[_SAVED] = max(_board[_SAVED], step - background)
            if step % 2:
                run.wait()
                if not rank:
                    _board[_SAVED] = _board[_PUSHED] = step
            _board[_ROUNDS] += not rank
    except CasckptError:
        if _board[_IS_READY]:  # No rank has been killed yet.
            raise


def check(disks: list[Path], remote: Path, collect: bool) -> None:
    steps = []
    for folder in {*disks, remote}:
        if any(folder.glob("steps/main/*/*.bin")):
            store = Store(folder, threads=1)
            if collect:
                store.gc()
            assert store.verify().damaged == (), f"{folder} is damaged"
            for info in store.ls() if folder == remote or len(set(disks)) == 1 else []:
                assert_exact({key: tensor.numpy() for key, tensor in store.load(info.ref).items()}, info.step, SIZE)
                if folder == remote:
                    steps.append(info.step)
    assert max(steps, default=0) >= _board[_PUSHED], f"the remote has {steps}, though {_board[_PUSHED]} was pushed"


def kill_at_random(pids: list[int], rng: random.Random) -> bool:
    """Kills all, after up to three whole rounds and part of another. Returns whether all lived until then."""
    target, deadline, ended = _board[_ROUNDS] + rng.randrange(4), time.monotonic() + _PATIENCE, set()
    while (not _board[_IS_READY] or _board[_ROUNDS] < target) and not ended and time.monotonic() < deadline:
        ended = {pid for pid in pids if os.waitpid(pid, os.WNOHANG)[0]}
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.4))
    lived, _board[_IS_READY] = not ended and time.monotonic() < deadline, 0
    living = [pid for pid in pids if pid not in ended]
    for number, pid in enumerate(rng.sample(living, len(living))):
        os.kill(pid, signal.SIGKILL)
        time.sleep(0 if number else rng.uniform(0, 0.1))
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in living]
    return lived and all(code <= 0 for code in codes)


def soak(folder: Path, count: int, seed: int, ranks: int) -> None:
    rng = random.Random(seed)
    for layout, nodes in ("separate nodes", max(2, ranks - 1)), ("a shared disk", 1):
        _board[_SAVED] = _board[_PUSHED] = _board[_ROUNDS] = 0
        (place := folder / str(nodes)).mkdir()
        folders, remote, started = [place / f"node{node}" for node in range(nodes)], place / "remote", time.monotonic()
        for number in range(1, count // 2 + 1):
            disks = [folders[rank * nodes // ranks] for rank in range(ranks)]
            job = (disks, remote, free_port(), rng.random() < 0.5, rng.random() < 0.5)
            if not kill_at_random([fork(functools.partial(train, rank, *job)) for rank in range(ranks)], rng):
                sys.exit(f"the job failed before kill {number}; its stores are in {place}")
            if os.waitpid(fork(functools.partial(check, disks, remote, number % 5 == 0)), 0)[1]:
                sys.exit(f"the check failed after kill {number}; the stores are in {place}")
            if number % 4 == 0:
                folders.reverse()
            if number % 7 == 0:
                shutil.rmtree(rng.choice(folders), ignore_errors=True)
                _board[_SAVED] = 0
        seconds = time.monotonic() - started
        print(
            f"{count // 2} kills of {ranks} ranks on {layout} in {seconds:.0f} s, nothing lost, {_board[_ROUNDS]} saves"
        )
