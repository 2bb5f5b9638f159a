"""casckpt beside its peers, interleaved: training blocked, time until durable, load time and bytes held."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench.harness import (
    Options,
    Results,
    Worker,
    chosen,
    folder_bytes,
    in_turn,
    log,
    require_compact,
    require_same,
    scratch,
    seconds,
    shared,
    touch,
)
from bench.tables import Target, ratio, spread, table, targets_table
from bench.tools import TOOLS, Casckpt
from bench.workloads import ADAMW_FP32, WEIGHTS_BF16, WORKLOADS, State, Workload, flatten, plain_bytes

# For each workload, how many steps are kept, and who takes part. With dense AdamW state a delta is over half a full
# save, so under rotation the peers' delta modes would lose to their plain ones.
RACES = {
    ADAMW_FP32.name: (2, ("casckpt", "casckpt-compact", "torch.save", "safetensors", "dcp-staged", "orbax", "zipnn")),
    WEIGHTS_BF16.name: (None, ("casckpt", "torch.save", "safetensors", "moonclip", "zipnn-delta", "fireworks")),
}
TIMES = ("blocked", "durable", "load")


class Contestant:
    """One tool, in a worker process."""

    def __init__(self, name: str, folder: Path, last: int | None, state: State) -> None:
        touch(state)
        self._tool = TOOLS[name](folder, last, state)
        self._state = state
        self._saved: list[int] = []

    def save(self, step: int) -> dict[str, float]:
        blocked = seconds(self._tool.save, step, self._state)
        durable = blocked + seconds(self._tool.wait)
        self._saved.append(step)
        if lost := set(self._saved[-(self._tool.last or 0) :]) - set(self._tool.steps()):
            raise ValueError(f"steps {sorted(lost)} were not kept")
        return {"blocked": blocked, "durable": durable, "held": folder_bytes(self._tool.folder)}

    def load(self, step: int) -> dict[str, float]:
        self._tool.warm(step)
        start = time.perf_counter()
        loaded = self._tool.load(step)
        elapsed = time.perf_counter() - start
        (require_compact if self._tool.is_compact else require_same)(self._state, loaded)
        return {"load": elapsed}

    def close(self) -> None:
        self._tool.close()


class BareCopy:
    def __init__(self, state: State) -> None:
        self._pairs = [(tensor.clone(), tensor) for _, tensor in flatten(state)]

    def time(self) -> float:
        return seconds(lambda: [buffer.copy_(tensor) for buffer, tensor in self._pairs])


def _race(workload: Workload, options: Options) -> Results:
    """Every tool saves one step before any saves the next. The first save is not a sample."""
    last, entrants = RACES[workload.name]
    state = shared(workload.load(workload.steps[0]))
    tools: Results = {name: {} for name in options.tools or entrants}
    copies = []
    steps = workload.steps[: 1 + options.samples]
    with scratch() as folder, ExitStack() as stack:
        workers = {name: stack.enter_context(Worker()) for name in tools}
        copier = stack.enter_context(Worker())
        copier.create(BareCopy, state)
        for turn, step in enumerate(steps):
            log(f"peers: {workload.name}, step {step}")
            workload.advance(state, step)
            for name in in_turn([*tools], turn):
                worker = workers[name]
                os.sync()  # No tool pays for the writes of the one before.
                if turn == 0:
                    worker.create(Contestant, name, folder / name, last, state)
                    worker.call("save", step)
                    continue
                if name == Casckpt.name:
                    copies.append(copier.call("time"))
                for measure, figure in (worker.call("save", step) | worker.call("load", step)).items():
                    tools[name].setdefault(measure, []).append(figure)
                if step == steps[-1]:
                    worker.call("close")
    for figures in tools.values():
        figures["held"] = [figures["held"][-1] / min(last or len(steps), len(steps)) / plain_bytes(state)]
    title = f"{workload.name}, {len(steps)} saves ten steps apart, keeping {f'the last {last}' if last else 'all'}"
    return {"title": title, "copy": copies, "tools": tools}


def measure(options: Options) -> Results:
    return {name: _race(options.sized(WORKLOADS[name]), options) for name in RACES if chosen(name, options.workloads)}


def _targets(workload: str, race: Results) -> Iterator[Target]:
    ours = race["tools"].get(Casckpt.name, {})
    peers = {name: figures for name, figures in race["tools"].items() if not issubclass(TOOLS[name], Casckpt)}
    if workload == ADAMW_FP32.name:
        yield Target(f"{workload}: blocked, over a bare copy", ratio(ours.get("blocked"), race["copy"]), 1.25, "x")
    if peers:
        best = min(peers, key=lambda name: peers[name]["held"])
        figure = ratio(ours.get("held"), peers[best]["held"])
        yield Target(f"{workload}: bytes, over the best peer's ({TOOLS[best].label})", figure, 1, "x", "under")


def report(results: Results) -> Iterator[str]:
    for race in results.values():
        rows = (
            [TOOLS[name].label, *(spread(figures[measure]) for measure in TIMES), f"{figures['held'][0]:.3f}"]
            for name, figures in race["tools"].items()
        )
        yield table(race["title"], ["Tool", "Blocked (s)", "Durable (s)", "Load (s)", "Bytes held, of plain"], rows)
    yield targets_table("Against the peers", (target for race in results.items() for target in _targets(*race)))
    names = dict.fromkeys(name for race in results.values() for name in race["tools"])
    yield table("Settings", ["Tool", "Settings"], ([TOOLS[name].label, TOOLS[name].settings] for name in names))


def headline(results: Results) -> str:
    """The README's table."""
    rows = (
        [TOOLS[name].label, *(f"{median(figures[measure]):.2f} s" for measure in TIMES), f"{figures['held'][0]:.0%}"]
        for name, figures in results[ADAMW_FP32.name]["tools"].items()
    )
    titled = table("", ["Tool", "Training blocked", "Until on disk", "Load", "Bytes held"], rows)
    return titled[titled.index("|") :]
