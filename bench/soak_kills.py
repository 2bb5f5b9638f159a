"""Kills a training loop at random: `python -m bench.soak_kills --count 1000`. Needs `fork`.

The loop resumes, saves, rotates and pushes to a folder, or to the URL in `--remote`, until it gets SIGKILL. After each
kill, both stores must hold what the loop was told they held, each step must load exactly, and `verify` must find
nothing. Now and then the debris is collected, or the local store is wiped, as on a new machine.
With `--ranks`, see soak_ranks.py.
"""

import argparse
import functools
import mmap
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy.random  # noqa: F401  These two here, so that no child has to import them.

import casckpt._codec  # noqa: F401
from casckpt import CasckptWarning, Keep, Run
from casckpt._backends.urls import is_url, open_backend
from casckpt._run.pipeline import SavePipeline
from casckpt._run.push.sync import RemoteSync
from casckpt._run.rotation import Rotation
from tests.helpers.stores import assert_collects_debris, assert_exact, sound_steps, state_of

SIZE = 50_000
PHASES = {
    "resume": (Run, "resume"),
    "save": (SavePipeline, "_write"),
    "rotation": (Rotation, "prune"),
    "push": (RemoteSync, "push"),
}
FIELDS = [*PHASES, "saved", "pushed", "rounds"]

# Shared with the children, and still there when one has been killed.
_board = memoryview(mmap.mmap(-1, 8 * len(FIELDS))).cast("q")


def post(field: str, value: int) -> None:
    _board[FIELDS.index(field)] = value


def read(field: str) -> int:
    return _board[FIELDS.index(field)]


def watch_phase(phase: str, owner: type, method: str) -> None:
    real = getattr(owner, method)

    def watched(*args, **options):
        post(phase, 1)
        try:
            return real(*args, **options)
        finally:
            post(phase, 0)

    setattr(owner, method, watched)


def train(local: Path, remote: str, background: bool) -> None:
    warnings.simplefilter("error", CasckptWarning)
    run = Run(local, keep=Keep(last=2), remotes=[remote], background=background, threads=2)
    state = state_of(0, SIZE)
    step = run.resume(state)
    assert step >= max(read("saved"), read("pushed")), f"resumed from step {step}, which is too early"
    assert_exact(state, step, SIZE)
    while True:
        step += 1
        run.save(step, state_of(step, SIZE), tags=["moving"] * (step % 5 == 0))
        # In the background, a save that returns vouches for the one before it.
        post("saved", max(read("saved"), step - background))
        if step % 2:
            run.wait()
            post("saved", step)
            post("pushed", step)
        post("rounds", read("rounds") + 1)


def check(local: Path, remote: str, collect: bool) -> None:
    for store, promised in ((local, read("saved")), (remote, read("pushed"))):
        exists = is_url(store) or os.path.exists(store)
        steps = sound_steps(store, SIZE) if exists else []
        assert max(steps, default=0) >= promised, f"{store} has {steps}, though {promised} was acknowledged"
        if collect and exists:
            assert_collects_debris(store, SIZE)


def fork(work: Callable[[], None]) -> int:
    """Even the checks run in a child, so that the parent has no threads when it forks."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def kill_at_random(pid: int, rng: random.Random, seconds_per_round: float) -> bool:
    """After up to two whole rounds and part of another. Returns whether it lived until then."""
    target = read("rounds") + rng.randrange(3)
    while read("rounds") < target:
        if os.waitpid(pid, os.WNOHANG)[0]:
            return False
        time.sleep(0.001)
    time.sleep(rng.uniform(0, seconds_per_round))
    os.kill(pid, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def soak(folder: Path, count: int, seed: int, url: str | None) -> None:
    rng, hits, started = random.Random(seed), Counter(), time.monotonic()
    local, remote = folder / "local", open_backend(url or folder / "remote").url  # This imports its client.
    training = 0.0
    for number in range(1, count + 1):
        began = time.monotonic()
        seconds_per_round = training / read("rounds") if read("rounds") else 0.05
        pid = fork(functools.partial(train, local, remote, rng.random() < 0.5))
        if not kill_at_random(pid, rng, seconds_per_round):
            sys.exit(f"the loop failed before kill {number}; its stores are in {folder}")
        training += time.monotonic() - began
        inside = [phase for phase in PHASES if read(phase)]
        hits.update([*inside, *["writing"] * bool({*inside} - {"resume"})])
        for phase in PHASES:
            post(phase, 0)
        if os.waitpid(fork(functools.partial(check, local, remote, number % 5 == 0)), 0)[1]:
            sys.exit(f"the check failed after kill {number}, inside {inside}; the stores are in {folder}")
        if number % 12 == 0:
            shutil.rmtree(local, ignore_errors=True)
            post("saved", 0)
        if number % 100 == 0 or number == count:
            print(
                f"{number} kills in {time.monotonic() - started:.0f} s, nothing lost, {read('rounds')} saves; "
                f"{hits['writing']} inside a save, rotation or push ("
                + ", ".join(f"{phase} {hits[phase]}" for phase in PHASES)
                + ")",
                flush=True,
            )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--count", type=int, default=1000)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--ranks", type=int, default=1)
    options.add_argument("--remote", help="An empty place, for one rank.")
    args = options.parse_args()
    for phase, (owner, method) in PHASES.items():
        watch_phase(phase, owner, method)
    folder = Path(tempfile.mkdtemp(prefix="casckpt-kills-"))
    if args.ranks > 1:
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # Or each lost rank fills the screen.
        from bench import soak_ranks  # Here, as it needs torch.

        soak_ranks.soak(folder, args.count, args.seed, args.ranks)
    else:
        soak(folder, args.count, args.seed, args.remote)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
