"""Time and memory at the usual size and at ten times it, and with one thread and two."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch

import casckpt
from bench.harness import (
    MIB,
    MemoryGauge,
    Options,
    Results,
    chosen,
    in_turn,
    isolated,
    log,
    require_same,
    scratch,
    seconds,
    warm,
)
from bench.tables import Target, ratio, spread, table, targets_table
from bench.workloads import ADAMW_FP32, State

TENSOR_MB = 50
SMALL_TENSOR_ELEMENTS = 256
HISTORY_SAMPLES = 15
SAVES_IN_A_MEAN = 80
# Exactly linear growth would miss a limit of 10 half of the time.
LINEAR = 12
ABOUT_THE_SAME = 1.5


def _gather(samples: list[dict[str, float]]) -> Results:
    return {measure: [sample[measure] for sample in samples] for measure in samples[0]}


def _stream(megabytes: int) -> dict[str, float]:
    # Scaling one random tensor is much faster than drawing more, and still makes every chunk distinct.
    weights = torch.randn(TENSOR_MB * 250_000, generator=torch.Generator().manual_seed(0))
    state = {"model": {str(i): weights * (0.02 + i * 1e-4) for i in range(megabytes // TENSOR_MB)}}
    gauge = MemoryGauge()
    with scratch() as folder, casckpt.Run(folder, background=False) as run:
        elapsed = seconds(run.save, 1, state) + seconds(run.wait)
        extra = gauge.extra()
        name, tensor = state["model"].popitem()
        require_same({"model": {name: tensor}}, run.load(only=f"model/{name}"))
    return {"save (s)": elapsed, "extra memory (MiB)": extra / MIB}


def _state_size(options: Options) -> Results:
    usual = 50 if options.quick else 1000
    # One sample of the larger: it takes as long as ten of the smaller.
    samples = {usual: options.samples, 10 * usual: 1}
    return {
        f"{size / 1000:g} GB streamed": _gather([isolated(_stream, size) for _ in range(count)])
        for size, count in samples.items()
    }


def _small_tensors(count: int, seed: int = 0) -> State:
    rows = torch.randn(count, SMALL_TENSOR_ELEMENTS, generator=torch.Generator().manual_seed(seed))
    return {"model": {f"layer{i}": row.clone() for i, row in enumerate(rows)}}


def _save_and_load(count: int) -> dict[str, float]:
    state = _small_tensors(count)
    gauge = MemoryGauge()
    with scratch() as folder, casckpt.Run(folder) as run:
        saving = seconds(run.save, 1, state) + seconds(run.wait)
        extra = gauge.extra()
        start = time.perf_counter()
        loaded = run.load()
        loading = time.perf_counter() - start
    require_same(state, loaded)
    return {"save (s)": saving, "load (s)": loading, "extra memory (MiB)": extra / MIB}


def _tensor_count(options: Options) -> Results:
    usual = 500 if options.quick else 10_000
    return {
        f"{count:,} tensors of 1 KiB": _gather([isolated(_save_and_load, count) for _ in range(options.samples)])
        for count in (usual, 10 * usual)
    }


def tiny_state(step: int) -> State:
    """Small enough that a save costs little but its bookkeeping."""
    return _small_tensors(4, seed=step)


def _one_tensor(step: int) -> State:
    return {"model": {"weight": torch.randn(TENSOR_MB * 250_000, generator=torch.Generator().manual_seed(step))}}


def _history_length(options: Options) -> Results:
    usual = 10 if options.quick else 200
    lengths = [usual, 10 * usual]
    # The first shows the bookkeeping alone; the second, what it comes to beside a small real save.
    states = {"save and rotation of 4 KiB (ms)": tiny_state, f"save and rotation of {TENSOR_MB} MB (ms)": _one_tensor}
    times: dict[int, Results] = {length: {} for length in lengths}
    with scratch() as folder, ExitStack() as stack:
        runs = {}
        for length in lengths:
            keep = casckpt.Keep(last=length)
            run = runs[length] = stack.enter_context(casckpt.Run(folder / str(length), keep=keep))
            for step in range(1, length + 1):
                run.save(step, tiny_state(step))
            run.wait()
        step = max(lengths)
        # A mean over enough saves to include the collections, which in a long history come only now and then.
        for turn in range(options.samples):
            tiny = {step + number: tiny_state(step + number) for number in range(1, SAVES_IN_A_MEAN + 1)}
            step += SAVES_IN_A_MEAN
            for length in in_turn(lengths, turn):
                start = time.process_time()
                for number, state in tiny.items():
                    runs[length].save(number, state)
                    runs[length].wait()
                spent = (time.process_time() - start) / SAVES_IN_A_MEAN
                times[length].setdefault("CPU for a save and rotation of 4 KiB (ms)", []).append(1000 * spent)
        for measure, make_state in states.items():
            for turn in range(HISTORY_SAMPLES):
                step += 1
                state = make_state(step)
                for length in in_turn(lengths, turn):
                    elapsed = seconds(runs[length].save, step, state) + seconds(runs[length].wait)
                    times[length].setdefault(measure, []).append(1000 * elapsed)
        for length, run in runs.items():
            if len(run.steps()) != length:
                raise ValueError(f"Keep(last={length}) left {len(run.steps())} steps")
    return {f"{length:,} steps of history": times[length] for length in lengths}


def _thread_count(options: Options) -> Results:
    workload = options.sized(ADAMW_FP32)
    steps = workload.steps[: 1 + options.samples]
    state = workload.load(steps[0])
    times: dict[int, Results] = {threads: {"durable": [], "load": []} for threads in (1, 2)}
    with scratch() as folder, ExitStack() as stack:
        runs = {
            threads: stack.enter_context(casckpt.Run(folder / str(threads), keep=casckpt.Keep(last=2), threads=threads))
            for threads in times
        }
        for turn, step in enumerate(steps):
            workload.advance(state, step)
            for threads in in_turn([*runs], turn):
                run = runs[threads]
                os.sync()
                times[threads]["durable"].append(seconds(run.save, step, state) + seconds(run.wait))
                warm(folder / str(threads))
                times[threads]["load"].append(seconds(run.load))
    return {
        f"threads={threads}": {f"adamw-fp32 {what} (s)": samples[1:] for what, samples in measures.items()}
        for threads, measures in times.items()
    }


# How each pair is measured, and the most that its second half may cost against its first.
PAIRS: dict[str, tuple[Callable[[Options], Results], float]] = {
    "size": (_state_size, LINEAR),
    "tensors": (_tensor_count, LINEAR),
    "history": (_history_length, ABOUT_THE_SAME),
    "threads": (_thread_count, 1),
}


def measure(options: Options) -> Results:
    results = {}
    for name, (measure_pair, _) in PAIRS.items():
        if chosen(name, options.pairs):
            log(f"scale: {name}")
            results[name] = measure_pair(options)
    return results


def report(results: Results) -> Iterator[str]:
    rows, targets = [], []
    for name, pair in results.items():
        (first, before), (second, after) = pair.items()
        for measure in before:
            rows.append([measure, first, spread(before[measure]), second, spread(after[measure])])
            growth = ratio(after[measure], before[measure])
            what = measure.split(" (")[0]
            targets.append(Target(f"{second} against {first}: {what}", growth, PAIRS[name][1], "x"))
    yield table("Scale", ["Measure", "With", "Figure", "With", "Figure"], rows)
    note = f"Linear is 10x; {LINEAR}x leaves room for noise. For history, {ABOUT_THE_SAME}x counts as level."
    yield targets_table("Growth", targets, note)
