"""Pushing and resuming a step on Azurite and SFTP, against copying its plain file through the same fsspec driver.

`make bench-storage` installs the servers and drivers, and runs it. The step is the first of its run, so nothing is
skipped and there is no delta: random fp32 weights, and AdamW's two moments. Both sides are logged in beforehand.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
from safetensors.numpy import load_file, save_file

import casckpt
from tests.servers.file_systems import Azurite, SshServer

SERVERS = {"azure": Azurite, "sftp": SshServer}
State = dict[str, np.ndarray]


def adamw_state(megabytes: int) -> State:
    rng, state = np.random.default_rng(0), {}
    for layer in range(megabytes // 12):
        weights, first, second = rng.standard_normal((3, 1000, 1000), np.float32)
        state |= {f"w{layer}": weights * 0.02, f"m{layer}": first * 1e-4, f"v{layer}": np.square(second * 1e-3)}
    return state


def resume(folder: Path, url: str, state: State) -> None:
    with casckpt.Run(folder, remotes=[url]) as run:
        run.resume(state)


def measure(server: Azurite | SshServer, saved: State, folder: Path, samples: int) -> None:
    with casckpt.Run(folder / "local") as run:
        run.save(1, saved)
    save_file(saved, folder / "plain")
    fs, _ = fsspec.url_to_fs(server.new_url())
    times = defaultdict(list)
    for turn in range(samples + 1):
        url, copy = server.new_url(), f"{fs._strip_protocol(server.new_url())}/plain"
        resumed, loaded = {name: np.zeros_like(array) for name, array in saved.items()}, {}
        with tempfile.TemporaryDirectory(dir=folder) as disk:
            pushes = {
                "push": lambda url=url: casckpt.Store(folder / "local").push(url),
                "put_file": lambda copy=copy: fs.put_file(str(folder / "plain"), copy),
            }
            reads = {
                "resume": lambda url=url, state=resumed: resume(Path(disk, "store"), url, state),
                "get_file": lambda copy=copy: fs.get_file(copy, f"{disk}/plain"),
            }
            for rivals in (pushes, reads):
                for name in sorted(rivals, reverse=bool(turn % 2)):
                    start = time.perf_counter()
                    rivals[name]()
                    times[name].append(time.perf_counter() - start)
            start = time.perf_counter()
            loaded = load_file(f"{disk}/plain")
            times["get_file and load_file"].append(times["get_file"][-1] + time.perf_counter() - start)
        if not all(np.array_equal(state[name], saved[name]) for state in (resumed, loaded) for name in saved):
            raise ValueError("a copy came back unlike what was saved")
    median = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}  # The first turn logs in.
    for own, plain in [("push", "put_file"), ("resume", "get_file"), ("resume", "get_file and load_file")]:
        figures = f"{median[own]:.2f} | {plain} | {median[plain]:.2f} | {median[own] / median[plain]:.2f}"
        print(f"| {type(fs).__name__} | {own} | {figures} |", flush=True)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("servers", nargs="+", choices=SERVERS)
    options.add_argument("--megabytes", type=int, default=240)
    options.add_argument("--samples", type=int, default=3)
    args = options.parse_args()
    state = adamw_state(args.megabytes)
    print("| Driver | casckpt | Seconds | Plain file | Seconds | Ratio (at most 1) |", "| --- " * 6 + "|", sep="\n")
    for name in args.servers:
        with (
            SERVERS[name]() as server,
            mock.patch.dict(os.environ, server.environment),
            tempfile.TemporaryDirectory(prefix="casckpt-bench-") as folder,
        ):
            measure(server, state, Path(folder), args.samples)


if __name__ == "__main__":
    main()
