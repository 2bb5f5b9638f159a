"""Forks DataLoader workers beside continuous Hub pushes: `python -m bench.soak_forks --epochs 500`. Needs `fork`.

Each epoch forks four new workers, while one thread saves and pushes without a pause and another loads from the repo.
The Hub is the stand-in on loopback, with its rations lifted. An epoch hangs if a batch takes longer than `PATIENCE`.
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from casckpt import Keep, NotFoundError, Run, Store, UnreachableError
from tests.servers.hub import Hub

WORKERS, PATIENCE = 4, 30


def weights_at(step: int) -> np.ndarray:
    return np.random.default_rng(step).standard_normal(5000, dtype=np.float32)


def train(url: str, folder: str, epochs: int) -> None:
    from torch.utils.data import DataLoader

    loader = DataLoader(range(WORKERS), num_workers=WORKERS, timeout=PATIENCE, multiprocessing_context="fork")
    done, pushing = threading.Event(), threading.Event()

    def push() -> int:
        with Run(folder, keep=Keep(last=3), remotes=[url]) as run:
            for step in itertools.count(1):
                run.save(step, {"weights": weights_at(step), "step": step})
                pushing.set()
                run.wait()
                pushing.clear()
                if done.is_set():
                    return step

    def load() -> int:
        store, loads = Store(url), 0
        while not done.wait(0.2):
            with suppress(NotFoundError, UnreachableError):  # There is no step yet, or it has just been rotated.
                state = store.load()
                assert np.array_equal(state["weights"], weights_at(state["step"]))
                loads += 1
        return loads

    hung = beside_a_push = 0
    started = time.monotonic()
    with ThreadPoolExecutor() as threads:
        pushes, loads = threads.submit(push), threads.submit(load)
        try:
            for _ in range(epochs):
                beside_a_push += pushing.is_set()
                try:
                    assert [batch.item() for batch in loader] == list(range(WORKERS))
                except RuntimeError as error:
                    if "timed out" not in str(error):
                        raise
                    hung += 1
        finally:
            done.set()
    assert np.array_equal(Store(url).load()["weights"], weights_at(pushes.result()))
    print(
        f"{hung} of {epochs} epochs hung; {beside_a_push} began during a push; "
        f"{pushes.result()} pushes and {loads.result()} loads in {time.monotonic() - started:.0f} s"
    )
    sys.exit(1 if hung else 0)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--epochs", type=int, default=500)
    options.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    args = options.parse_args()
    if args.train:
        return train(*args.train, args.epochs)
    # The training has a process of its own, so that its workers do not inherit the server's sockets.
    with Hub() as hub, tempfile.TemporaryDirectory(prefix="casckpt-forks-") as folder:
        hub.commits_per_hour = hub.api_calls_per_window = hub.file_reads_per_window = math.inf
        command = [sys.executable, "-m", "bench.soak_forks", f"--epochs={args.epochs}", "--train"]
        sys.exit(subprocess.call([*command, hub.new_url(), folder], env=os.environ | hub.environment))


if __name__ == "__main__":
    main()
