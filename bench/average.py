"""Peak resident memory of an export that averages steps."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import casckpt
from bench.harness import MIB, MemoryGauge, Options, Results, isolated, scratch
from bench.memory import ALLOWANCE_MIB
from bench.tables import Target, targets_table

STEPS = 8


def _export(folder: Path, format: str, steps: int) -> int:
    gauge = MemoryGauge()
    casckpt.Store(folder / "store").export(0, folder / f"{format}-{steps}", format=format, average=range(steps))
    return gauge.extra()


def measure(options: Options) -> Results:
    """One tensor, so that holding any whole tensor would show."""
    random = np.random.default_rng(0)
    weights = random.standard_normal((32 if options.quick else 512) * MIB // 4, np.float32)
    with scratch() as folder:
        with casckpt.Run(folder / "store", background=False) as run:
            for step in range(STEPS):
                weights[step::64] += 0.01
                run.save(step, {"model": {"w": torch.from_numpy(weights)}})
        cases = [(format, steps) for format in ("safetensors", "torch") for steps in (1, STEPS)]
        return {"size": weights.nbytes, "cases": [(*case, isolated(_export, folder, *case)) for case in cases]}


def report(results: Results) -> Iterator[str]:
    size = results["size"] / MIB
    targets = [
        Target(f"{format}, steps: {steps}", extra / MIB, ALLOWANCE_MIB + size * (format == "torch"), " MiB")
        for format, steps, extra in results["cases"]
    ]
    note = "`torch.save` needs all that it writes in memory."
    yield targets_table(f"Extra memory for exporting the mean of a {size:,.0f} MiB tensor", targets, note)
