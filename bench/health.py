"""What looking for NaN adds to a save: timed directly, and against the same saves with the looking taken out."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest.mock import patch

import casckpt
from bench.harness import Options, Results, in_turn, isolated, log, scratch
from bench.tables import Target, spread, table, targets_table
from bench.tools import THREADS
from bench.workloads import ADAMW_FP32, LORA_FP32, WEIGHTS_BF16, State, Workload, flatten
from casckpt._codec import finiteness
from casckpt._store.history import commit, health

_MOST_ADDED = 5.0
_SERIES = {WEIGHTS_BF16: (60, 61), ADAMW_FP32: (60, 70), LORA_FP32: LORA_FP32.steps[:2]}
_SAVES = ("first save", "later save")


def _timed(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        start = time.thread_time()
        result = function(*args)
        spent.append(time.thread_time() - start)
        return result

    return call


def _save(run: casckpt.Run, step: int, state: State, looks: bool) -> dict[str, float]:
    """Until it is durable."""
    spent: list[float] = []
    search = _timed(finiteness.flaws_in, spent) if looks else lambda *args: 0
    examine = _timed(health.diagnose, spent) if looks else lambda *args: health.Diagnosis(None, {})
    os.sync()
    with patch.object(finiteness, "flaws_in", search), patch.object(commit, "diagnose", examine):
        start, cpu = time.perf_counter(), time.process_time()
        run.save(step, state)
        run.wait()
        return {"wall": time.perf_counter() - start, "cpu": time.process_time() - cpu, "looking": sum(spent)}


def _require_alarm(run: casckpt.Run, step: int, state: State) -> None:
    """The saves that were timed would have found one."""
    name, tensor = max(flatten(state), key=lambda pair: pair[1].nbytes)
    tensor.view(-1)[-1] = float("nan")
    with patch.object(commit, "warn_from_thread"):
        run.save(step, state)
        run.wait()
    if name not in (run.info().suspect or ""):
        raise ValueError(f"the NaN in {name} was not found")


def _series(workload: Workload, steps: tuple[int, int], samples: int) -> Results:
    results: Results = {save: {"with": [], "without": []} for save in _SAVES}
    state = workload.load(steps[0])
    for sample in range(samples):
        with scratch() as folder, ExitStack() as stack:
            runs = {}
            for name in ("with", "without"):
                runs[name] = stack.enter_context(casckpt.Run(folder / name, keep=casckpt.Keep(2), threads=THREADS))
                runs[name].resume(state)
                runs[name].wait()
            for save, step in zip(_SAVES, steps, strict=True):
                workload.advance(state, step)
                for name in in_turn(list(runs), sample):
                    results[save][name].append(_save(runs[name], step, state, looks=name == "with"))
            if sample == samples - 1:
                _require_alarm(runs["with"], steps[-1] + 1, state)
    return results


def measure(options: Options) -> Results:
    results = {}
    for workload, steps in _SERIES.items():
        log(f"health: {workload.name}")
        # An even number, so that each side goes first equally often.
        series = isolated(_series, options.sized(workload), steps, 2 * options.samples)
        results |= {f"{workload.name}, {save}": figures for save, figures in series.items()}
    return results


def report(results: Results) -> Iterator[str]:
    targets, rows = [], []
    for case, figures in results.items():
        share = median(100 * save["looking"] / (save["cpu"] - save["looking"]) for save in figures["with"])
        targets.append(Target(case, share, _MOST_ADDED, "%", "under"))
        looking, blind = ([save["wall"] for save in figures[name]] for name in ("with", "without"))
        rows.append([case, spread(looking), spread(blind), f"{median(looking) / median(blind) - 1:+.1%}"])
    yield targets_table("CPU time that looking for NaN adds to a save", targets)
    note = "A difference within the spread is noise."
    yield table("Seconds until a save is durable", ["Save", "Looking", "Not looking", "Difference"], rows, note)
