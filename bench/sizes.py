"""Bytes that a save adds to a store that keeps everything: the growth of the files in its folder."""

from collections.abc import Iterator, Sequence

import casckpt
from bench.harness import Options, Results, chosen, folder_bytes, log, require_compact, require_same, scratch
from bench.tables import table
from bench.workloads import (
    ADAMW_FP32,
    LORA_FP32,
    WEIGHTS_BF16,
    Workload,
    plain_bytes,
    with_optimizer,
    without_optimizer,
)

FIRST_STEP, GAPS = 60, (100, 10, 1)
ROWS = {
    ADAMW_FP32.name: (ADAMW_FP32, None),
    f"{ADAMW_FP32.name}, compact": (ADAMW_FP32, "compact"),
    WEIGHTS_BF16.name: (WEIGHTS_BF16, None),
}


def _shares_added(workload: Workload, recorded: Sequence[int], precision: str | None = None) -> list[float]:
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
        else:
            require_same(state, run.load())
    return shares


def measure(options: Options) -> Results:
    """For each row, the first save, and then the one after each gap."""
    results = {}
    for row, (workload, precision) in ROWS.items():
        if chosen(workload.name, options.workloads):
            pairs = [_shares_added(options.sized(workload), [FIRST_STEP, FIRST_STEP + gap], precision) for gap in GAPS]
            results[row] = [pairs[0][0], *(later for _, later in pairs)]
    if chosen(LORA_FP32.name, options.workloads):
        first, later = _shares_added(options.sized(LORA_FP32), LORA_FP32.steps)
        results[LORA_FP32.name] = [first, *(later if gap == 10 else None for gap in GAPS)]
    return results


def report(results: Results) -> Iterator[str]:
    header = ["State", "First save", *(f"{gap} step{'s' if gap > 1 else ''} later" for gap in GAPS)]
    rows = ([row, *("" if share is None else f"{share:.3f}" for share in shares)] for row, shares in results.items())
    yield table("What a save adds, as a share of its plain bytes", header, rows)
