"""What a save costs in CPU, and for frequent saves of weights-bf16 the bytes, the time until durable and the loads."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from statistics import mean, median

from blake3 import blake3

from bench.harness import Options, Results, folder_bytes, in_turn, log, raw, require_same, scratch, seconds
from bench.tables import Target, number, ratio, spread, table, targets_table
from bench.tools import TOOLS, Casckpt, Fireworks, Safetensors, Tool
from bench.workloads import ADAMW_FP32, WEIGHTS_BF16, State, Workload, flatten, plain_bytes

# The steps, and the most that a later save may add on average.
SERIES = {"every step, 60 to 80": (range(60, 81), 0.020), "every ten, 60 to 160": (range(60, 161, 10), 0.075)}
LOADED_DEPTHS = 5


def _pass_seconds(state: State) -> float:
    """The CPU time of BLAKE3 over the state. It also gives torch's threads time to stop spinning."""
    start = time.thread_time()
    for _, tensor in flatten(state):
        blake3(raw(tensor).data).digest()
    return time.thread_time() - start


def _timed_save(tool: Tool, step: int, state: State) -> tuple[float, float]:
    """Returns the seconds until the step is durable, and the CPU time of all threads in passes."""
    os.sync()
    one_pass, start = _pass_seconds(state), time.process_time()
    durable = seconds(tool.save, step, state) + seconds(tool.wait)
    return durable, (time.process_time() - start) / one_pass


def _load_seconds(tool: Tool, step: int, state: State) -> float:
    tool.warm(step)
    start = time.perf_counter()
    loaded = tool.load(step)
    elapsed = time.perf_counter() - start
    require_same(state, loaded)
    return elapsed


def _series(workload: Workload, steps: Sequence[int], options: Options) -> Results:
    """Keeping everything. Fireworks takes seconds for a step, so it runs only where it is asked for."""
    state = workload.load(steps[0])
    names = [Casckpt.name, Safetensors.name, *(name for name in options.tools if name == Fireworks.name)]
    results: Results = {name: {"added": [], "durable": [], "passes": []} for name in names}
    with scratch() as folder, ExitStack() as stack:
        tools = {name: TOOLS[name](folder / name, None, state) for name in names}
        for tool in tools.values():
            stack.callback(tool.close)
        for turn, step in enumerate(steps):
            workload.advance(state, step)
            for name in in_turn(names, turn):
                tool, figures = tools[name], results[name]
                before = folder_bytes(tool.folder)
                durable, passes = _timed_save(tool, step, state)
                figures["durable"].append(durable)
                figures["passes"].append(passes)
                figures["added"].append((folder_bytes(tool.folder) - before) / plain_bytes(state))
        # In turn, so that a change in the machine's speed hits all depths alike.
        states = {step: workload.load(step) for step in steps[:: (len(steps) - 1) // LOADED_DEPTHS]}
        loads: dict[int, list[float]] = {step: [] for step in states}
        for turn in range(options.samples):
            for step in in_turn(list(states), turn):
                loads[step].append(_load_seconds(tools[Casckpt.name], step, states[step]))
    return {"tools": results, "loads": [median(samples) for samples in loads.values()]}


def _rotating(workload: Workload, options: Options) -> list[float]:
    """The passes of each save under `Keep(last=2)`, from the first that rotates a step out."""
    steps = workload.steps[: 2 + options.samples]
    state = workload.load(steps[0])
    with scratch() as folder:
        tool = Casckpt(folder, 2, state)
        passes = [_timed_save(tool, step, workload.advance(state, step))[1] for step in steps]
        require_same(state, tool.load(steps[-1]))
        tool.close()
    return passes[2:]


def measure(options: Options) -> Results:
    results = {}
    for name, (steps, _) in SERIES.items():
        log(f"chains: {name}")
        results[name] = _series(options.sized(WEIGHTS_BF16), steps, options)
    log("chains: adamw-fp32")
    return {"series": results, "adamw": _rotating(options.sized(ADAMW_FP32), options)}


def report(results: Results) -> Iterator[str]:
    rows, targets = [], [Target("CPU to save adamw-fp32 under last=2", median(results["adamw"]), 5, " passes")]
    for series, measured in results["series"].items():
        tools, loads = measured["tools"], measured["loads"]
        for name, figures in tools.items():
            later = {figure: values[1:] for figure, values in figures.items()}
            cells = number(mean(later["added"])), spread(later["durable"]), spread(later["passes"])
            rows.append([series, name, *cells, ", ".join(map(number, loads)) if name == Casckpt.name else ""])
        own = tools[Casckpt.name]
        added = mean(own["added"][1:])
        targets.append(Target(f"{series}: a later save adds", added, SERIES[series][1]))
        if peer := tools.get(Fireworks.name):
            targets.append(Target(f"{series}: against fireworks", added, mean(peer["added"][1:]), "", "under"))
        slowdown = ratio(own["durable"][1:], tools[Safetensors.name]["durable"][1:])
        targets.append(Target(f"{series}: until durable, over safetensors plus fsync", slowdown, 0.5, "x"))
        targets.append(Target(f"{series}: slowest load, over a standalone one", max(loads) / loads[0], 1.7, "x"))
    passes = next(iter(results["series"].values()))["tools"][Casckpt.name]["passes"]
    for depths, samples in {"1": passes[1:2], "2 to 6": passes[2:7], "16 to 20": passes[16:]}.items():
        targets.append(
            Target(f"CPU to save weights-bf16 at every step, at depth {depths}", median(samples), 3, " passes")
        )
    header = ["Saves", "Tool", "A later save adds", "Durable (s)", "CPU (passes)", "Load, by rising depth (s)"]
    yield table("weights-bf16, keeping everything", header, rows)
    note = "Bytes are shares of one step's plain bytes. A pass is the CPU time of BLAKE3 over the same bytes."
    yield targets_table("Saves and chains", targets, note)
