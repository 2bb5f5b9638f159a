"""Bytes that a save adds to a store that keeps everything: the growth of the files in its folder."""

from collections.abc import Iterator, Sequence
from typing import Any

import casckpt
from bench.harness import Options, Results, chosen, folder_bytes, log, require_compact, require_same, scratch
from bench.tables import Target, number, table, targets_table
from bench.workloads import (
    ADAMW_BF16,
    ADAMW_FP32,
    LORA_FP32,
    MOMENTS,
    WEIGHTS_BF16,
    Workload,
    plain_bytes,
    with_optimizer,
    without_optimizer,
)

FIRST_STEP = 60
ROUNDED, COMPACT = "adamw-fp32, moments as bf16", "adamw-fp32, compact"
PRECISIONS = {ROUNDED: dict.fromkeys(MOMENTS, "bf16"), COMPACT: "compact"}
# By the steps since the only other save; 0 is the first save.
LIMITS = {
    ADAMW_FP32.name: {0: 0.845, 100: 0.735, 10: 0.67, 1: 0.605},
    WEIGHTS_BF16.name: {0: 0.68, 100: 0.175, 10: 0.07, 1: 0.025},
    ROUNDED: {0: 0.52, 100: 0.41},
    COMPACT: {0: 0.38, 100: 0.30, 10: 0.25},
}


def _shares_added(workload: Workload, recorded: Sequence[int], precision: Any = None) -> list[float]:
    """Saves the states of the `recorded` steps in a new store, and checks that the last one loads."""
    log(f"sizes: {workload.name}, steps {list(recorded)}")
    state = workload.load(recorded[0])
    is_compact = precision == "compact"
    shares, before = [], 0
    with scratch() as folder, casckpt.Run(folder, precision=precision) as run:
        for step, source in enumerate(recorded, 1):
            workload.advance(state, source)
            run.save(step, with_optimizer(state) if is_compact else state)
            run.wait()
            size = folder_bytes(folder)
            shares.append((size - before) / plain_bytes(state))
            before = size
        if is_compact:
            require_compact(state, without_optimizer(run.load()))
            return shares
        for part in precision or ():
            for tensor in state[part].values():
                tensor.copy_(tensor.bfloat16())
        require_same(state, run.load())
    return shares


def measure(options: Options) -> Results:
    results: Results = {"shares": {}}
    for row, workload in (
        (ADAMW_FP32.name, ADAMW_FP32),
        (WEIGHTS_BF16.name, WEIGHTS_BF16),
        (ROUNDED, ADAMW_FP32),
        (COMPACT, ADAMW_FP32),
    ):
        if chosen(workload.name, options.workloads):
            shares = results["shares"][row] = {}
            for gap in filter(None, LIMITS[row]):
                steps = [FIRST_STEP, FIRST_STEP + gap]
                shares["0"], shares[str(gap)] = _shares_added(options.sized(workload), steps, PRECISIONS.get(row))
    if chosen(ADAMW_FP32.name, options.workloads):
        results["unchanged"] = _shares_added(options.sized(ADAMW_FP32), [FIRST_STEP, FIRST_STEP])[1]
    if chosen(WEIGHTS_BF16.name, options.workloads):
        results["series"] = _shares_added(options.sized(WEIGHTS_BF16), WEIGHTS_BF16.steps)
    if chosen(ADAMW_BF16.name, options.workloads):
        pure = options.sized(ADAMW_BF16)
        results["pure bf16"] = {
            label: _shares_added(pure, pure.steps[-2:], precision)
            for label, precision in (("exact", None), ("compact", "compact"))
        }
    if chosen(LORA_FP32.name, options.workloads):
        lora = options.sized(LORA_FP32)
        state = lora.load(lora.steps[0])
        trained = {part: {name: state[part][name] for name in state["exp_avg"]} for part in state}
        results["lora"] = {
            "added": _shares_added(lora, lora.steps[:2])[1],
            "trained": plain_bytes(trained) / plain_bytes(state),
        }
    return results


def _targets(results: Results) -> Iterator[Target]:
    for row, shares in results["shares"].items():
        for gap, limit in LIMITS[row].items():
            when = {0: "first save", 1: "1 step later"}.get(gap, f"{gap} steps later")
            yield Target(f"{row}: {when}", shares[str(gap)], limit)
    if "unchanged" in results:
        yield Target("adamw-fp32: unchanged", results["unchanged"] * 100, 0.1, "%", "under")
    if series := results.get("series"):
        yield Target(f"weights-bf16: all {len(series)} saves, 10 steps apart", sum(series) / len(series), 0.18)
    if lora := results.get("lora"):
        measure = "lora: saved whole again; the target is its adapters and their moments"
        yield Target(measure, lora["added"] * 100, lora["trained"] * 100, "%")


def report(results: Results) -> Iterator[str]:
    yield targets_table("Bytes added, as a share of plain bytes, keeping everything", _targets(results))
    if pure := results.get("pure bf16"):
        rows = ([label, *map(number, shares)] for label, shares in pure.items())
        yield table(f"The same for {ADAMW_BF16.name}", ["Precision", "First save", "10 steps later"], rows)
