"""Loading a standalone step from a folder, warm and cold, beside the fast loaders of plain files; and `resume`."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import safetensors.torch
import torch

import casckpt
from bench.harness import (
    Options,
    Results,
    Worker,
    blank,
    chosen,
    evict,
    in_turn,
    log,
    require_same,
    scratch,
    seconds,
    shared,
    warm,
)
from bench.tables import Target, ratio, spread, table, targets_table
from bench.tools.loaders import SAFETENSORS_LOADERS, TORCH_LOAD, Loader, Tensors, described
from bench.workloads import ADAMW_FP32, WEIGHTS_BF16, State, flatten, plain_bytes, unflatten


def _load(path: str) -> Tensors:
    with casckpt.Store(path) as store:
        return dict(flatten(store.load()))


LOAD, RESUME = Loader("casckpt: load", _load), "casckpt: resume into live tensors"
PATHS = {LOAD.label: "store/ckpt", TORCH_LOAD.label: "torch/state.pt"}
PATHS |= {loader.label: "safetensors/state.safetensors" for loader in SAFETENSORS_LOADERS}
LOADERS = {loader.label: loader for loader in (LOAD, TORCH_LOAD, *SAFETENSORS_LOADERS)}
CACHES = {"warm": warm, "cold": evict}


class Contestant:
    """One loader, in a worker process."""

    def __init__(self, label: str, path: Path, state: State) -> None:
        self._loader, self._path, self._state = LOADERS[label], path, state

    def load(self, cache: str, settings: dict[str, Any]) -> float:
        CACHES[cache](self._path.parent)
        start = time.perf_counter()
        loaded = self._loader.load(str(self._path), **settings)
        elapsed = time.perf_counter() - start
        require_same(self._state, unflatten(loaded.items()))
        return elapsed

    def resume(self) -> float:
        live = blank(self._state)
        warm(self._path)
        with casckpt.Run(self._path) as run:
            elapsed = seconds(run.resume, live)
        require_same(self._state, live)
        return elapsed


def _write(state: State, folder: Path) -> None:
    for path in PATHS.values():
        (folder / path).parent.mkdir(exist_ok=True)
    with casckpt.Run(folder / PATHS[LOAD.label]) as run:
        run.save(1, state)
    torch.save(dict(flatten(state)), folder / PATHS[TORCH_LOAD.label])
    safetensors.torch.save_file(dict(flatten(state)), folder / PATHS[SAFETENSORS_LOADERS[0].label])
    os.sync()


def _race(state: State, samples: int) -> Results:
    times: Results = {cache: {label: [] for label in LOADERS} for cache in CACHES}
    best: Results = {cache: {} for cache in CACHES}
    resumes, disk = [], []
    with scratch() as folder, ExitStack() as stack:
        _write(state, folder)
        workers = {label: stack.enter_context(Worker()) for label in LOADERS}
        for label, worker in workers.items():
            worker.create(Contestant, label, folder / PATHS[label], state)
            worker.call("load", "warm", {})  # For its imports.
            for cache in CACHES:
                choices = LOADERS[label].settings
                tried = [worker.call("load", cache, settings) for settings in choices] if choices[1:] else [0]
                best[cache][label] = choices[tried.index(min(tried))]
        for turn in range(samples):
            for cache in CACHES:
                for label in in_turn([*LOADERS], turn):
                    times[cache][label].append(workers[label].call("load", cache, best[cache][label]))
            resumes.append(workers[LOAD.label].call("resume"))
            evict(folder / "torch")
            disk.append(plain_bytes(state) / 1e6 / seconds(warm, folder / "torch"))
    return {"times": times, "settings": best, "resume": resumes, "disk": disk}


def measure(options: Options) -> Results:
    results = {}
    for workload in (
        options.sized(each) for each in (ADAMW_FP32, WEIGHTS_BF16) if chosen(each.name, options.workloads)
    ):
        log(f"loads: {workload.name}")
        results[workload.name] = _race(shared(workload.load(workload.steps[0])), options.samples)
    return results


def _targets(workload: str, race: Results) -> Iterator[Target]:
    warm_times, cold_peers = race["times"]["warm"], dict(race["times"]["cold"])
    own, cold = warm_times[LOAD.label], cold_peers.pop(LOAD.label)
    fastest = min(cold_peers, key=lambda label: median(cold_peers[label]))
    yield Target(f"{workload}: warm load, over torch.load", ratio(own, warm_times[TORCH_LOAD.label]), 0.9, "x")
    yield Target(f"{workload}: resume into live tensors, over load", ratio(race["resume"], own), 1.2, "x")
    yield Target(
        f"{workload}: cold load, over the fastest peer ({fastest})", ratio(cold, cold_peers[fastest]), 0.9, "x"
    )


def report(results: Results) -> Iterator[str]:
    columns = [(workload, cache) for workload in results for cache in CACHES]
    rows = [[label, *(spread(results[name]["times"][cache][label]) for name, cache in columns)] for label in LOADERS]
    rows.insert(1, [RESUME, *(spread(results[name]["resume"]) if cache == "warm" else "" for name, cache in columns)])
    name, race = next(iter(results.items()))
    settings = "; ".join(
        f"{label}, {cache}: {described(race['settings'][cache][label]) or 'its defaults'}"
        for label, loader in LOADERS.items()
        for cache in CACHES
        if loader.settings[1:]
    )
    note = f"One thread reads the cold disk at {spread(race['disk'])} MB/s. The best settings for {name}: {settings}."
    yield table("Seconds to load a step", ["Loader", *map(", ".join, columns)], rows, note)
    yield targets_table("Load targets", (target for each in results.items() for target in _targets(*each)))
