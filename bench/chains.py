"""Frequent saves of weights-bf16: the bytes of each, the time until it is durable, and the slowest load."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from statistics import mean, median

import casckpt
from bench.harness import Options, Results, folder_bytes, in_turn, log, require_same, scratch, seconds
from bench.remote import pointed_at
from bench.tables import Target, number, spread, table, targets_table
from bench.tools import TOOLS, Casckpt, Fireworks, Safetensors, Tool, TorchSave
from bench.workloads import WEIGHTS_BF16, State, Workload, plain_bytes
from tests.servers.buckets import S3Server
from tests.servers.loopback import Proxy

# The steps, and the most that a later save may add on average.
SERIES = {"every step, 60 to 80": (range(60, 81), 0.022), "every ten, 60 to 160": (range(60, 161, 10), 0.078)}
TIMED = (Casckpt.name, TorchSave.name, Safetensors.name)


def _load_seconds(tool: Tool, step: int, state: State) -> float:
    tool.warm(step)
    start = time.perf_counter()
    loaded = tool.load(step)
    elapsed = time.perf_counter() - start
    require_same(state, loaded)
    return elapsed


def _series(workload: Workload, steps: Sequence[int], options: Options) -> Results:
    """Keeping everything. Each step's load is the median of the samples."""
    state = workload.load(steps[0])
    names = options.tools or (*TIMED, Fireworks.name)
    results: Results = {name: {"added": [], "durable": [], "load": []} for name in names}
    with scratch() as folder, ExitStack() as stack:
        tools = {name: TOOLS[name](folder / name, None, state) for name in names}
        for tool in tools.values():
            stack.callback(tool.close)
        for turn, step in enumerate(steps):
            workload.advance(state, step)
            for name in in_turn(names, turn):
                tool, figures = tools[name], results[name]
                before = folder_bytes(tool.folder)
                os.sync()
                figures["durable"].append(seconds(tool.save, step, state) + seconds(tool.wait))
                figures["added"].append((folder_bytes(tool.folder) - before) / plain_bytes(state))
                if name in TIMED or step == steps[-1]:
                    samples = options.samples if name in TIMED else 1
                    figures["load"].append(median(_load_seconds(tool, step, state) for _ in range(samples)))
    return results


def _pushed(workload: Workload, steps: Sequence[int]) -> Results:
    """Under `Keep(last=2)`, counted by a proxy in front of MinIO."""
    state, shares = workload.load(steps[0]), []
    with S3Server("minio") as server, Proxy(server) as proxy, pointed_at(proxy), scratch() as folder:
        url = proxy.new_url()
        with casckpt.Run(folder, keep=casckpt.Keep(last=2), remotes=[url]) as run:
            for step in steps:
                proxy.reset_counts()
                run.save(step, workload.advance(state, step))
                run.wait()
                shares.append((proxy.bytes_up + proxy.bytes_down) / plain_bytes(state))
        require_same(state, casckpt.Store(url).load())
        return {"shares": shares, "held": folder_bytes(folder) / plain_bytes(state)}


def measure(options: Options) -> Results:
    workload, results = options.sized(WEIGHTS_BF16), {}
    for name, (steps, _) in SERIES.items():
        log(f"chains: {name}")
        results[name] = _series(workload, steps, options)
    log("chains: pushes")
    return {"series": results, "pushed": _pushed(workload, next(iter(SERIES.values()))[0])}


def report(results: Results) -> Iterator[str]:
    rows, targets = [], []
    for series, tools in results["series"].items():
        for name, figures in tools.items():
            later = number(mean(figures["added"][1:]))
            rows.append([series, name, later, spread(figures["durable"][1:]), spread(figures["load"])])
        own = tools[Casckpt.name]
        added = mean(own["added"][1:])
        targets.append(Target(f"{series}: a later save", added, SERIES[series][1]))
        if peer := tools.get(Fireworks.name):
            targets.append(Target(f"{series}: against fireworks", added, mean(peer["added"][1:]), "", "under"))
        if peer := tools.get(TorchSave.name):
            targets.append(
                Target(f"{series}: slowest load, over torch.load", max(own["load"]) / median(peer["load"]), 4, "x")
            )
        if peer := tools.get(Safetensors.name):
            slowdown = median(own["durable"][1:]) / median(peer["durable"][1:])
            targets.append(Target(f"{series}: until durable, over safetensors plus fsync", slowdown, 1, "x"))
    pushed = results["pushed"]
    targets.append(Target("every step, last=2: bytes on the wire a step", mean(pushed["shares"][1:]), 0.033))
    targets.append(Target("every step, last=2: bytes held at the end", pushed["held"], 2))
    yield table("weights-bf16, keeping everything", ["Saves", "Tool", "A later save", "Durable (s)", "Load (s)"], rows)
    yield targets_table("Chain targets", targets, "Bytes are shares of one step's plain bytes.")
