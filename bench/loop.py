"""What a save adds to a real training loop that fills every core, beside torch.save."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch

from bench.harness import Options, Results, chosen, in_turn, isolated, log, scratch, seconds
from bench.tables import Target, ratio, spread, table, targets_table
from bench.tools import TOOLS, Casckpt, Tool, TorchSave
from bench.workloads import ADAMW_FP32, WEIGHTS_BF16, State, Training, start_reference, start_scratch

START, MOST_STEPS_FOR_A_SAVE, QUIET_STEPS = 60, 10, 3
# How many saves make one sample. A save of the weights is short beside the noise of a step.
SAVES = {ADAMW_FP32.name: 1, WEIGHTS_BF16.name: 4}


class Loop:
    def __init__(self, training: Training, workload: str) -> None:
        self._training, self._saves = training, 0
        self.state: State = training.state()
        self._weights = self.state["model"] if workload == WEIGHTS_BF16.name else {}
        if self._weights:
            self.state = {"model": {name: weight.to(torch.bfloat16) for name, weight in self._weights.items()}}

    def step(self) -> None:
        self._training.step()
        for name, weight in self._weights.items():
            self.state["model"][name].copy_(weight)

    def save_while_training(self, tool: Tool, saves: int) -> tuple[float, int]:
        """After each save it trains until the tool has finished. Returns the seconds that took, and the steps."""
        start, steps = time.perf_counter(), 0
        with ThreadPoolExecutor(1) as watcher:
            for _ in range(saves):
                self._saves += 1
                tool.save(self._saves, self.state)
                finished = watcher.submit(tool.wait)
                for _ in range(MOST_STEPS_FOR_A_SAVE):
                    self.step()
                    steps += 1
                    if finished.done():
                        break
                finished.result()
        return time.perf_counter() - start, steps


def _time_added(training: Training, workload: str, options: Options) -> Results:
    loop, saves = Loop(training, workload), SAVES[workload]
    with scratch() as folder:
        names = options.tools or (Casckpt.name, TorchSave.name)
        tools = {name: TOOLS[name](folder / name, 2, loop.state) for name in names}
        # Buffers get allocated here, and a step is there to rotate out.
        for tool in tools.values():
            loop.save_while_training(tool, 2)
        results: Results = {"step": [seconds(loop.step) for _ in range(QUIET_STEPS)], "added": {}}
        for turn in range(options.samples):
            log(f"loop: {workload}, round {turn + 1}")
            windows = {name: loop.save_while_training(tools[name], saves) for name in in_turn(names, turn)}
            results["step"] += [seconds(loop.step) for _ in range(QUIET_STEPS)]
            quiet = median(results["step"][-2 * QUIET_STEPS :])  # From either side of this round.
            for name, (elapsed, steps) in windows.items():
                results["added"].setdefault(name, []).append((elapsed - steps * quiet) / saves)
        for tool in tools.values():
            tool.close()
    return results


def _measure(options: Options) -> Results:
    if options.quick:
        (training := start_scratch()).step()
    else:
        (training := start_reference()).go_on_from(ADAMW_FP32.load(START), START)
    return {name: _time_added(training, name, options) for name in SAVES if chosen(name, options.workloads)}


def measure(options: Options) -> Results:
    return isolated(_measure, options)


def report(results: Results) -> Iterator[str]:
    names, targets = next(iter(results.values()))["added"], []
    rows = [[TOOLS[name].label, *(spread(each["added"][name]) for each in results.values())] for name in names]
    rows.append(["A training step, with no save", *(spread(each["step"]) for each in results.values())])
    yield table("Seconds that a save adds to the loop", ["Tool", *results], rows)
    for workload, each in results.items():
        times = [each["added"].get(tool.name, [0]) for tool in (Casckpt, TorchSave)]
        # No save speeds training up, so a median below zero means that noise has swamped the figures.
        figure = ratio(*times) if min(map(median, times)) > 0 else None
        targets.append(Target(f"{workload}: added by a save, over torch.save", figure, 0.7, "x"))
    yield targets_table("Loop targets", targets)
