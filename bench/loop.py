"""What a save costs a real training loop, and what a busy Python thread costs a save."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench.harness import Options, Results, chosen, in_turn, isolated, log, require_same, scratch, seconds
from bench.tables import Target, ratio, spread, table, targets_table
from bench.tools import TOOLS, Casckpt, Tool
from bench.workloads import ADAMW_FP32, Training, plain_bytes, start_reference, start_scratch

# ZipNN is a codec and does not fsync. It has no background mode either, so it adds its whole blocked time.
FSYNCING = ("casckpt", "torch.save", "safetensors", "dcp", "dcp-staged", "orbax", "moonclip")
INTERVAL = 10
QUIET_STEPS = 4


def _save_while_training(tool: Tool, step: int, training: Training) -> tuple[float, int]:
    """Saves, then trains until the tool has finished. Returns the seconds that took, and the steps trained.

    The rest of the interval would run at full speed, so it is skipped. Work left over after a whole
    interval is waited for, as the next save would.
    """
    state = training.state()
    with ThreadPoolExecutor(1) as watcher:
        start = time.perf_counter()
        tool.save(step, state)
        finished = watcher.submit(tool.wait)
        trained = 0
        while trained < INTERVAL and not (trained and finished.done()):
            training.step()
            trained += 1
        finished.result()
        return time.perf_counter() - start, trained


def _time_added(options: Options) -> Results:
    training = start_scratch() if options.quick else start_reference()
    training.step()
    results: Results = {"step": [], "added": {}, "failed": {}}
    with scratch() as folder:
        tools = {}
        for name in options.tools or FSYNCING:
            try:
                tools[name] = TOOLS[name](folder / name, 2, training.state())
            except ImportError as error:
                results["failed"][name] = str(error)
        # Buffers get allocated here, and a step is there to rotate out from the second sample on.
        for tool in tools.values():
            tool.save(0, training.state())
            tool.wait()
        training.step()
        results["step"] += [seconds(training.step) for _ in range(QUIET_STEPS)]
        for turn in range(options.samples):
            log(f"loop: training, round {turn + 1}")
            step = (turn + 1) * INTERVAL
            windows = {name: _save_while_training(tools[name], step, training) for name in in_turn([*tools], turn)}
            results["step"] += [seconds(training.step) for _ in range(QUIET_STEPS)]
            quiet = median(results["step"][-2 * QUIET_STEPS :])  # From either side of this round.
            for name, (elapsed, trained) in windows.items():
                results["added"].setdefault(name, []).append(elapsed - trained * quiet)
        for tool in tools.values():
            tool.close()
    return results


def _throughput(options: Options) -> Results:
    """MB/s from the return of `save` until the step is durable, with the main thread idle or spinning."""
    log("loop: beside a thread of pure Python")
    workload = options.sized(ADAMW_FP32)
    first, *later = workload.steps[: 1 + 2 * options.samples]
    state = workload.load(first)
    rates: Results = {"idle": [], "busy": []}
    with scratch() as folder, ThreadPoolExecutor(1) as watcher:
        tool = Casckpt(folder, 2, state)
        tool.save(first, state)
        tool.wait()
        for index, step in enumerate(later):
            mode = "idle" if index % 2 else "busy"
            tool.save(step, workload.advance(state, step))
            start = time.perf_counter()
            finished = watcher.submit(tool.wait)
            while mode == "busy" and not finished.done():
                for _ in range(10_000):
                    pass
            finished.result()
            rates[mode].append(plain_bytes(state) / 1e6 / (time.perf_counter() - start))
        require_same(state, tool.load(later[-1]))
        tool.close()
    return rates


def measure(options: Options) -> Results:
    throughput = isolated(_throughput, options) if chosen(Casckpt.name, options.tools) else {}
    return isolated(_time_added, options) | {"throughput": throughput}


def report(results: Results) -> Iterator[str]:
    added, throughput = results["added"], results["throughput"]
    interval = INTERVAL * median(results["step"])
    rows = [[TOOLS[name].label, spread(times), f"{median(times) / interval:.1%}"] for name, times in added.items()]
    rows += [[TOOLS[name].label, f"failed: {error}", ""] for name, error in results["failed"].items()]
    yield table(
        f"Wall time added to training, saving every {INTERVAL} steps and keeping last=2",
        ["Tool", "Added by a save (s)", f"Of {INTERVAL} steps"],
        rows,
        f"Seconds for a step with no save in progress: {spread(results['step'])}.",
    )
    if not throughput:
        return
    rows = [["idle", spread(throughput["idle"])], ["running pure Python", spread(throughput["busy"])]]
    yield table("Background throughput, adamw-fp32, keeping last=2", ["Main thread", "MB/s"], rows)
    share = ratio(throughput["busy"], throughput["idle"])
    targets = [Target("Throughput beside pure Python, against idle", share, 0.25, "x", "at least")]
    if peers := {name: median(times) for name, times in added.items() if name != Casckpt.name}:
        best = min(peers, key=peers.__getitem__)
        measure = f"Time added by a save; the target is the best peer's ({TOOLS[best].label})"
        ours = median(added[Casckpt.name])
        # No save speeds training up, so a median below zero means that noise has swamped the figures.
        targets.append(Target(measure, ours if min(ours, peers[best]) > 0 else None, peers[best], " s", "under"))
    yield targets_table("In the training loop", targets)
