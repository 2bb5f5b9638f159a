"""Pushing and resuming a step on Azurite and SFTP, against copying its plain file through the same fsspec driver.

`make bench-storage` installs the servers and drivers, and runs it. The step is the first of its run, so nothing is
skipped and there is no delta: random fp32 weights, and AdamW's two moments. Both sides are logged in beforehand.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
from safetensors.numpy import load_file, save_file

import casckpt
from tests.servers.file_systems import Azurite, SshServer, require_only_loopback

SERVERS = {"azure": Azurite, "sftp": SshServer}
State = dict[str, np.ndarray]
Times = dict[str, list[tuple[float, float]]]


def adamw_state(megabytes: int) -> State:
    rng, state = np.random.default_rng(0), {}
    for layer in range(megabytes // 12):
        weights, first, second = rng.standard_normal((3, 1000, 1000), np.float32)
        state |= {f"w{layer}": weights * 0.02, f"m{layer}": first * 1e-4, f"v{layer}": np.square(second * 1e-3)}
    return state


@contextmanager
def timed(samples: list[tuple[float, float]]) -> Iterator[None]:
    """Notes the seconds by the clock, and those of this process's CPU."""
    start, cpu = time.perf_counter(), time.process_time()
    yield
    samples.append((time.perf_counter() - start, time.process_time() - cpu))


def one_turn(server: Azurite | SshServer, saved: State, folder: Path, times: Times, *, plain_first: bool) -> None:
    url, (fs, place) = server.new_url(), fsspec.url_to_fs(server.new_url())

    def with_casckpt(disk: str) -> State:
        with timed(times["push"]):
            casckpt.Store(folder / "local").push(url)
        state = {name: np.zeros_like(array) for name, array in saved.items()}
        with timed(times["resume"]):
            (run := casckpt.Run(disk, remotes=[url])).resume(state)
        run.close()
        return state

    def with_a_plain_file(disk: str) -> State:
        with timed(times["put_file"]):
            fs.put_file(str(folder / "plain"), f"{place}/plain")
        with timed(times["get_file and load_file"]):
            fs.get_file(f"{place}/plain", f"{disk}/plain")
            return load_file(f"{disk}/plain")

    for way in [with_casckpt, with_a_plain_file][:: -1 if plain_first else 1]:
        with tempfile.TemporaryDirectory(dir=folder) as disk:
            state = way(disk)
        if not all(np.array_equal(state[name], saved[name]) for name in saved):
            raise ValueError(f"{way.__name__}, the state came back unlike what was saved")


def measure(server: Azurite | SshServer, saved: State, folder: Path, samples: int) -> None:
    with casckpt.Run(folder / "local") as run:
        run.save(1, saved)
    save_file(saved, folder / "plain")
    times: Times = defaultdict(list)
    for turn in range(samples + 1):
        one_turn(server, saved, folder, times, plain_first=bool(turn % 2))
    median = {name: np.median(figures[1:], axis=0) for name, figures in times.items()}  # The first turn logs in.
    driver = type(fsspec.url_to_fs(server.new_url())[0]).__name__
    for own, plain in [("push", "put_file"), ("resume", "get_file and load_file")]:
        cells = [f"{name}: {median[name][0]:.2f} ({median[name][1]:.2f})" for name in (own, plain)]
        print(f"| {driver} | {' | '.join(cells)} | {median[own][0] / median[plain][0]:.2f} |", flush=True)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("servers", nargs="+", choices=SERVERS)
    options.add_argument("--megabytes", type=int, default=240)
    options.add_argument("--samples", type=int, default=3)
    options.add_argument("--gigabits", type=float, help="Limits loopback to that many a second.")
    args = options.parse_args()
    if args.gigabits:
        require_only_loopback()
        limit = ["tbf", "rate", f"{args.gigabits}gbit", "burst", "1mb", "latency", "100ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
    state = adamw_state(args.megabytes)
    print("| Driver | casckpt, s (CPU) | Plain file, s (CPU) | Ratio, at most 1 |", "| --- " * 4 + "|", sep="\n")
    for name in args.servers:
        with (
            SERVERS[name]() as server,
            mock.patch.dict(os.environ, server.environment),
            tempfile.TemporaryDirectory(prefix="casckpt-bench-") as folder,
        ):
            measure(server, state, Path(folder), args.samples)


if __name__ == "__main__":
    main()
