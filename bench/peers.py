"""casckpt beside its peers, interleaved: training blocked, time until durable, load time and bytes held."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from bench.harness import (
    Options,
    Results,
    Worker,
    chosen,
    folder_bytes,
    in_turn,
    isolated,
    log,
    require_compact,
    require_same,
    scratch,
    seconds,
    shared,
    touch,
)
from bench.tables import Target, megabytes, ratio, spread, table, targets_table
from bench.tools import POLICIES, TOOLS, Casckpt, CasckptCompact, Dcp, Fireworks, Tool
from bench.workloads import (
    ADAMW_BF16,
    ADAMW_FP32,
    LORA_FP32,
    SCRATCH_FP32,
    WEIGHTS_BF16,
    WORKLOADS,
    State,
    Workload,
    flatten,
    plain_bytes,
)

DELTA_PEERS = ("moonclip-delta", "zipnn-delta")
# With dense AdamW state a delta is over half a full save, so a base and two deltas lose to two full saves.
DELTAS_LOSE_UNDER_ROTATION = (ADAMW_FP32.name, ADAMW_BF16.name, SCRATCH_FP32.name)
# The other peers do the same work under both policies, deleting aside, and run once.
RUN_KEEPING_ALL = ("casckpt", "casckpt-compact", "torch.save", "safetensors", *DELTA_PEERS, "fireworks")
FIRST_TRAINING_STEP_SECONDS = 1.0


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

    def close(self) -> int | None:
        self._tool.close()
        return self._tool.bytes_if_all_kept()


class BareCopy:
    def __init__(self, state: State) -> None:
        self._pairs = [(tensor.clone(), tensor) for _, tensor in flatten(state)]

    def time(self) -> float:
        return seconds(lambda: [buffer.copy_(tensor) for buffer, tensor in self._pairs])


def _entrants(workload: Workload, policy: str, options: Options) -> list[str]:
    if options.tools:
        return [name for name in options.tools if _applies(name, workload, policy)]
    if policy == "all":
        return [name for name in RUN_KEEPING_ALL if _applies(name, workload, policy)]
    losers = DELTA_PEERS if workload.name in DELTAS_LOSE_UNDER_ROTATION else ()
    return [name for name in TOOLS if name not in losers and _applies(name, workload, policy)]


def _applies(name: str, workload: Workload, policy: str) -> bool:
    """Compact needs moments. Fireworks' format is made for shipping weights, and has no rotation."""
    is_weights = workload.name == WEIGHTS_BF16.name
    return {CasckptCompact.name: not is_weights, Fireworks.name: is_weights and policy == "all"}.get(name, True)


def _race(workload: Workload, state: State, policy: str, options: Options) -> Results:
    """Every tool saves one step before any saves the next. The first save is not a sample."""
    tools: Results = {name: {} for name in _entrants(workload, policy, options)}
    copies = []
    steps = workload.steps[: 1 + options.samples]
    with scratch() as folder, ExitStack() as stack:
        workers = {name: stack.enter_context(Worker()) for name in tools}
        copier = stack.enter_context(Worker())
        copier.create(BareCopy, state)
        for turn, step in enumerate(steps):
            log(f"peers: {workload.name}, keeping {policy}, step {step}")
            workload.advance(state, step)
            for name in in_turn([name for name in tools if "failed" not in tools[name]], turn):
                worker, figures = workers[name], tools[name]
                os.sync()  # No tool pays for the writes of the one before.
                try:
                    if turn == 0:
                        worker.create(Contestant, name, folder / name, POLICIES[policy], state)
                        figures["first"] = worker.call("save", step)
                        continue
                    if name == Casckpt.name:
                        copies.append(copier.call("time"))
                    for measure, figure in (worker.call("save", step) | worker.call("load", step)).items():
                        figures.setdefault(measure, []).append(figure)
                    if step == steps[-1]:
                        figures["held_if_all_kept"] = worker.call("close")
                except Exception as error:
                    tools[name] = {"failed": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
                    log(f"peers: {name} failed: {error!r}")
    kept = min(POLICIES[policy] or len(steps), len(steps))
    return {"saves": len(steps), "plain": kept * plain_bytes(state), "copy": copies, "tools": tools}


def _first_save(name: str, folder: Path, state: State, step: int) -> float:
    """Seconds blocked in a new process, one training step after casckpt has resumed."""
    touch(state)
    tool = TOOLS[name](folder, 2, state)
    if isinstance(tool, Casckpt):
        tool.run.resume(state)
    time.sleep(FIRST_TRAINING_STEP_SECONDS)
    blocked = seconds(tool.save, step, state)
    tool.close()
    return blocked


def _first_saves(state: State, options: Options) -> Results:
    names = [tool.name for tool in (Casckpt, Dcp) if chosen(tool.name, options.tools)]
    blocked: Results = {name: [] for name in names}
    log("peers: first save after resume")
    with scratch() as folder:
        if Casckpt.name in names:
            isolated(_first_save, Casckpt.name, folder / Casckpt.name, state, 1)
        for turn in range(options.samples):
            for name in in_turn(names, turn):
                os.sync()
                blocked[name].append(isolated(_first_save, name, folder / name, state, 2 + turn))
    return blocked


def _carry_over(races: Results) -> None:
    """Completes the race that keeps everything with the peers whose checkpoints stand alone."""
    for name, figures in races["last=2"]["tools"].items():
        if figures.get("held_if_all_kept"):
            carried = figures | {"held": [figures["held_if_all_kept"]], "carried": True}
            races["all"]["tools"].setdefault(name, carried)
        elif "failed" in figures:
            races["all"]["tools"].setdefault(name, figures)


def measure(options: Options) -> Results:
    results: Results = {"races": {}, "first_save": {}}
    for workload in (options.sized(w) for w in WORKLOADS.values() if chosen(w.name, options.workloads)):
        state = shared(workload.load(workload.steps[0]))
        races = results["races"][workload.name] = {
            policy: _race(workload, state, policy, options) for policy in POLICIES if chosen(policy, options.policies)
        }
        if races.keys() == POLICIES.keys():
            _carry_over(races)
        if workload.name == ADAMW_FP32.name and chosen(Casckpt.name, options.tools):
            results["first_save"] = _first_saves(state, options)
    return results


def _row(tool: type[Tool], figures: Results, plain: int) -> list[str]:
    if "failed" in figures:
        return [tool.label, f"failed: {figures['failed']}", "", "", "", ""]
    times = [spread(figures[measure]) for measure in ("blocked", "durable", "load")]
    held = figures["held"][-1]
    return [
        tool.label + (" †" if "carried" in figures else ""),
        *times,
        megabytes(held),
        f"{held / plain:.3f}",
    ]


def _race_table(workload: str, policy: str, race: Results) -> str:
    rows = [_row(tool, race["tools"][name], race["plain"]) for name, tool in TOOLS.items() if name in race["tools"]]
    if race["copy"]:
        rows.append(["bare copy", spread(race["copy"]), "", "", "", ""])
    carried = any("carried" in figures for figures in race["tools"].values())
    return table(
        f"{workload}, {race['saves']} saves, keeping {policy}",
        ["Tool", "Blocked (s)", "Durable (s)", "Load (s)", "Held", "Of plain"],
        rows,
        "† Times from the run keeping last=2; bytes are the sum of its checkpoints." if carried else "",
    )


def _targets(workload: str, policy: str, race: Results) -> Iterator[Target]:
    ours = race["tools"].get(Casckpt.name, {})
    finished = {name: figures for name, figures in race["tools"].items() if "held" in figures}
    peers = {name: figures for name, figures in finished.items() if not issubclass(TOOLS[name], Casckpt)}
    where = f"{workload}, keeping {policy}"

    def against(measure: str, *names: str) -> float | None:
        """casckpt's time over that of the fastest of these peers."""
        ratios = [ratio(ours.get(measure), peers.get(name, {}).get(measure)) for name in names]
        return max(filter(None, ratios), default=None)

    durable_limits = {ADAMW_FP32.name: 1.0, LORA_FP32.name: 0.5}
    if workload in durable_limits:
        figure = against("durable", "safetensors")
        yield Target(f"{where}: durable, against safetensors", figure, durable_limits[workload], "x")
    if (workload, policy) == (ADAMW_FP32.name, "last=2"):
        times = (finished.get(name, {}).get("durable") for name in (CasckptCompact.name, "safetensors"))
        yield Target(f"{where}: compact durable, against safetensors", ratio(*times), 0.7, "x")
    if workload == ADAMW_FP32.name:
        yield Target(f"{where}: blocked, against a bare copy", ratio(ours.get("blocked"), race["copy"]), 1.25, "x")
        yield Target(f"{where}: load, against torch.load", against("load", "torch.save"), 2.5, "x")
        yield Target(f"{where}: load, against Orbax", against("load", "orbax"), 1, "x", "under")
        moonclip = against("load", "moonclip", "moonclip-delta")
        yield Target(f"{where}: load, against moonclip", moonclip, 1, "x", "under")
    if peers:
        best = min(peers, key=lambda name: peers[name]["held"][-1])
        figure = ours["held"][-1] / peers[best]["held"][-1] if "held" in ours else None
        yield Target(f"{where}: bytes, against the best peer ({TOOLS[best].label})", figure, 1, "x", "under")


def report(results: Results) -> Iterator[str]:
    races = [
        (workload, policy, race)
        for workload, by_policy in results["races"].items()
        for policy, race in by_policy.items()
    ]
    targets = [target for race in races for target in _targets(*race)]
    yield from (_race_table(*race) for race in races)
    if first := results["first_save"]:
        rows = [[TOOLS[name].label, spread(samples)] for name, samples in first.items()]
        yield table("adamw-fp32, the first save of a resumed process", ["Tool", "Blocked (s)"], rows)
        figure = ratio(first.get(Casckpt.name), first.get(Dcp.name))
        targets.append(Target("adamw-fp32: first save after resume blocked, against DCP's first", figure, 1, "x"))
    yield targets_table("Against the peers", targets)
    yield table("Settings", ["Tool", "Settings"], ([tool.label, tool.settings] for tool in TOOLS.values()))
