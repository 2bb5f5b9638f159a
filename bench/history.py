"""What a save and a push cost as the history grows: CPU time, keys listed, and requests in series.

Each figure for a history is a mean over enough saves to include the collections and full listings, which come only now
and then. The remote is a folder that is made to act as a bucket, and the requests are counted at the backend.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import casckpt
from bench.harness import Options, Results, folder_bytes, log, scratch
from bench.tables import Target, table, targets_table
from casckpt._backends.base import Backend
from casckpt._backends.folder import FolderBackend

TURNS = 10
LATENCY = 0.05
POLICIES: dict[str, Callable[[int], casckpt.Keep | None]] = {
    "last=N": lambda length: casckpt.Keep(last=length),
    "last=N, best": lambda length: casckpt.Keep(last=length, best="loss"),
    "last=2, every=1": lambda length: casckpt.Keep(last=2, every=1),
    "last=N, rewound": lambda length: casckpt.Keep(last=length),
    "last=N, max_size not reached": lambda length: casckpt.Keep(last=length, max_size="1 GB"),
    "everything": lambda length: None,
}


class Saves:
    """A run of states that are small enough for a save to cost little but its bookkeeping."""

    def __init__(self, run: casckpt.Run) -> None:
        self.run, self.step, self._random = run, 0, np.random.default_rng(0)

    def state(self) -> dict[str, Any]:
        return {"model": {f"layer{i}": self._random.random(256, np.float32) for i in range(4)}}

    def add(self, count: int) -> None:
        for _ in range(count):
            self.step += 1
            self.run.save(self.step, self.state(), metrics={"loss": 1 / self.step})
            self.run.wait()


class Requests:
    """Counts what is asked of one folder, for which it takes on a bucket's ways."""

    def __init__(self, folder: Path) -> None:
        self.url, self.latency = str(folder), 0.0
        self.keys = self.count = self.in_series = 0
        self._lock = threading.Lock()

    @contextmanager
    def counted(self) -> Iterator[None]:
        make = FolderBackend.__init__

        def as_bucket(backend: FolderBackend, path: str) -> None:
            make(backend, path)
            if backend.url == self.url:
                for name in ("folder", "cheap_reads", "read_threads", "put_threads"):
                    setattr(backend, name, getattr(Backend, name))
                for name in ("put", "get", "list", "delete"):
                    setattr(backend, name, self._counting(getattr(backend, name)))

        with mock.patch.object(FolderBackend, "__init__", as_bucket):
            yield

    def _counting(self, request: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            position = self.in_series + 1
            time.sleep(self.latency)
            reply = request(*arguments)
            with self._lock:
                self.count, self.in_series = self.count + 1, max(self.in_series, position)
                self.keys += len(reply) if isinstance(reply, list) else 0
            return reply

        return counted


def _cpu_per_save(lengths: tuple[int, int], policy: str) -> Results:
    log(f"history: CPU, keeping {policy}")
    saves_per_turn, spent = max(lengths) // 100, dict.fromkeys(lengths, 0.0)
    with scratch() as folder, ExitStack() as stack:
        runs = {}
        for length in lengths:
            run = stack.enter_context(casckpt.Run(folder / str(length), keep=POLICIES[policy](length)))
            runs[length] = Saves(run)
            # The first collection reads every index, once in a process. It comes within 2% more steps.
            runs[length].add(length + length // 40)
            if "rewound" in policy:
                runs[length].step = run.resume(runs[length].state(), runs[length].step - 10)
        for _ in range(TURNS):
            for length, saves in runs.items():
                start = time.process_time()
                saves.add(saves_per_turn)
                spent[length] += time.process_time() - start
        logs = sum(path.stat().st_size for path in (folder / str(lengths[1])).rglob("*.log"))
        if not logs or folder_bytes(folder / str(lengths[0])) < lengths[0] * 4 * 256 * 3:
            raise ValueError("the stores lack their steps or their log")
        milliseconds = [1000 * seconds / TURNS / saves_per_turn for seconds in spent.values()]
        return {"ms": milliseconds, "log": logs / runs[lengths[1]].step}


def _pushes(kept: int, pushes: int) -> Results:
    log(f"history: pushes at {kept} kept steps")
    with scratch() as folder, (requests := Requests(folder / "bucket")).counted():
        keep = casckpt.Keep(last=kept)
        with casckpt.Run(folder / "local", keep=keep) as run:
            (saves := Saves(run)).add(kept)
        casckpt.Store(folder / "local").push(folder / "bucket")
        with casckpt.Run(folder / "local", keep=keep, remotes=[folder / "bucket"]) as saves.run:
            saves.add(3)
            requests.keys = requests.count = 0
            saves.add(pushes)
            means = {"keys": requests.keys / pushes, "requests": requests.count / pushes}
            requests.latency, series = LATENCY, []
            for _ in range(5):
                requests.in_series = 0
                saves.add(1)
                series.append(requests.in_series)
            requests.latency = 0
        if (found := len(casckpt.Store(folder / "bucket").ls())) != kept:
            raise ValueError(f"the remote holds {found} steps, not {kept}")
    return means | {"in series": sorted(series)[len(series) // 2]}


def measure(options: Options) -> Results:
    lengths, kept = ((100, 1000), (100, 300)) if options.quick else ((500, 5000), (100, 1000))
    with mock.patch("os.fsync"):  # It takes no CPU time to speak of, but most of the waiting.
        return {
            "lengths": lengths,
            "cpu": {policy: _cpu_per_save(lengths, policy) for policy in POLICIES},
            "pushes": {str(count): _pushes(count, max(kept) // 10) for count in (2, *kept)},
        }


def report(results: Results) -> Iterator[str]:
    (short, long), pushes = results["lengths"], results["pushes"]
    rows = [[policy, *(f"{ms:.2f}" for ms in cpu["ms"]), f"{cpu['log']:.0f}"] for policy, cpu in results["cpu"].items()]
    yield table("CPU for a small save (ms)", ["Keeping", f"{short:,} steps", f"{long:,} steps", "Log bytes"], rows)
    rows = [[kept, f"{n['keys']:.0f}", f"{n['requests']:.0f}", str(n["in series"])] for kept, n in pushes.items()]
    yield table("A run's push that rotates", ["Kept steps", "Keys listed", "Requests", "In series (median)"], rows)
    _, few, many = pushes
    targets = [
        *(
            Target(f"CPU for a save, {long:,} steps against {short:,}, keeping {policy}", ms[1] / ms[0], 1.3, "x")
            for policy, ms in ((policy, cpu["ms"]) for policy, cpu in results["cpu"].items())
        ),
        Target(f"Keys listed, {many} steps against {few}", pushes[many]["keys"] / pushes[few]["keys"], 1.5, "x"),
        *(Target(f"Requests in series at {kept} kept steps", n["in series"], 10) for kept, n in pushes.items()),
    ]
    yield targets_table("Long histories", targets)
