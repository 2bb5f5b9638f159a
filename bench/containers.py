"""Large Python containers beside pickle, and the cost of each of many tiny tensors."""

import collections
import gc
import os
import pickle
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import casckpt
from bench.harness import Options, Results, isolated, log, require_same, scratch
from bench.tables import Target, number, ratio, spread, table, targets_table

Transition = collections.namedtuple("Transition", "state action reward following done")

_MOST_TIMES_PICKLE, _MOST_MICROSECONDS = 5, 50
_TENSORS = 20_000


def _integers(scale: float, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1 << 30), k=int(1_000_000 * scale))


def _transitions(scale: float, seed: int) -> collections.deque[Transition]:
    count, rng = int(100_000 * scale), random.Random(seed)
    states = [row.copy() for row in np.random.default_rng(seed).random((count + 1, 8), np.float32)]
    made = (Transition(states[n], rng.randrange(4), rng.random(), states[n + 1], n % 200 == 0) for n in range(count))
    return collections.deque(made, maxlen=count)


CONTAINERS = {"A list of a million ints": _integers, "A deque of 100,000 transitions": _transitions}
_TINY = {"Tensors of 16 bytes": 4, "Tensors of 256 bytes": 64}


def _cpu_seconds(function: Callable[[], Any]) -> float:
    """Of all threads, which is what a save takes from training on a machine with few cores."""
    gc.collect()
    start = time.process_time()
    result = function()  # Held, so that freeing it is not timed.
    elapsed = time.process_time() - start
    del result
    return elapsed


def _save(run: casckpt.Run, step: int, state: dict[str, Any]) -> None:
    run.save(step, state)
    run.wait()


def _dump(value: Any, path: Path) -> None:
    with open(path, "wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        file.flush()
        os.fsync(file.fileno())


def _through_casckpt(folder: Path, first: Any, second: Any, template: Any) -> tuple[dict[str, float], Any]:
    """The save that is timed is a run's second, in which every value has changed."""
    state = {"items": template}
    with casckpt.Run(folder / "store") as run:
        _save(run, 1, {"items": first})
        save = _cpu_seconds(partial(_save, run, 2, {"items": second}))
    with casckpt.Run(folder / "store") as run:
        resume = _cpu_seconds(partial(run.resume, state))
    return {"save": save, "resume": resume}, state["items"]


def _container(name: str, scale: float) -> dict[str, float]:
    first, second = CONTAINERS[name](scale, 0), CONTAINERS[name](scale, 1)
    with scratch() as folder:
        dump = _cpu_seconds(partial(_dump, second, folder / "pickle"))
        load = _cpu_seconds(lambda: pickle.loads((folder / "pickle").read_bytes()))
        times, resumed = _through_casckpt(folder, first, second, type(second)())
    if len(resumed) != len(second) or repr(list(resumed)[::997]) != repr(list(second)[::997]):
        raise AssertionError(f"{name} came back changed")
    return times | {"pickle save": dump, "pickle resume": load}


def _tiny_tensors(elements: int, count: int) -> dict[str, float]:
    first, second, template = ({f"t{n}": torch.randn(elements) for n in range(count)} for _ in range(3))
    with scratch() as folder:
        dump = _cpu_seconds(partial(torch.save, second, folder / "file.pt"))
        load = _cpu_seconds(partial(torch.load, folder / "file.pt"))
        times, resumed = _through_casckpt(folder, first, second, template)
    require_same({"": second}, {"": resumed})
    times |= {"torch save": dump, "torch resume": load}
    return {key: seconds / count * 1e6 for key, seconds in times.items()}


def _rounds(options: Options) -> Results:
    scale = 0.05 if options.quick else 1
    jobs = {name: partial(_container, name, scale) for name in CONTAINERS}
    jobs |= {name: partial(_tiny_tensors, elements, int(_TENSORS * scale)) for name, elements in _TINY.items()}
    results: Results = {name: collections.defaultdict(list) for name in jobs}
    for sample in range(options.samples):
        log(f"containers: round {sample + 1}")
        for name, job in jobs.items():
            for key, figure in job().items():
                results[name][key].append(figure)
    return results


def measure(options: Options) -> Results:
    return isolated(_rounds, options)


def report(results: Results) -> Iterator[str]:
    def rows(names: Any, peer: str) -> list[list[str]]:
        keys = ("save", f"{peer} save", "resume", f"{peer} resume")
        return [[name, *(spread(results[name][key]) for key in keys)] for name in names]

    yield table("CPU-seconds", ["State", "Save", "pickle.dump", "Resume", "pickle.load"], rows(CONTAINERS, "pickle"))
    title = f"CPU-microseconds for each of {number(_TENSORS)} tensors"
    yield table(title, ["State", "Save", "torch.save", "Resume", "torch.load"], rows(_TINY, "torch"))
    targets = []
    for way in ("save", "resume"):
        for name in CONTAINERS:
            times = ratio(results[name][way], results[name][f"pickle {way}"])
            targets.append(Target(f"{name}: {way}, against pickle", times, _MOST_TIMES_PICKLE, "x"))
        targets += [Target(f"{name}: {way}", median(results[name][way]), _MOST_MICROSECONDS, " µs") for name in _TINY]
    yield targets_table("Containers and tiny tensors", targets)
