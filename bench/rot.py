"""What the checks for rot cost: the CPU seconds of a save and its push to a folder, with them and without."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from ml_dtypes import bfloat16

from casckpt import Keep, Run
from casckpt._format import pack
from casckpt._store.repo import chunks

Advance = Callable[[np.ndarray, np.random.Generator], None]


def _frozen(values: np.ndarray, rng: np.random.Generator) -> None:
    pass


def _few_bits(values: np.ndarray, rng: np.random.Generator) -> None:
    values.view("u2")[rng.integers(len(values), size=len(values) // 33)] ^= 1


def _all_new(values: np.ndarray, rng: np.random.Generator) -> None:
    values[:] = rng.standard_normal(len(values), dtype=np.float32)


WORKLOADS: dict[str, tuple[type, Advance]] = {
    "frozen bf16": (bfloat16, _frozen),
    "bf16, 3% changed": (bfloat16, _few_bits),
    "fp32, all changed": (np.float32, _all_new),
}


@contextmanager
def _without_checks() -> Iterator[None]:
    with (
        patch.object(pack, "checksum", lambda stored: 0),
        patch.object(chunks, "scrub", lambda repo, reused: None),
        patch.object(chunks, "check", lambda repo, chains, deadline=0: None),
        patch.object(chunks, "_have_intact_indexes", lambda repo, entries: True),
    ):
        yield


def measure(workload: str, size: int, saves: int, *, has_remote: bool, has_checks: bool) -> tuple[float, float]:
    """Returns the CPU seconds for each GB of the median save after the first, and of `close`."""
    (dtype, advance), rng = WORKLOADS[workload], np.random.default_rng(0)
    values = (0.05 * rng.standard_normal(size // np.dtype(dtype).itemsize, dtype=np.float32)).astype(dtype)
    seconds = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if not has_checks:
            stack.enter_context(_without_checks())
        run = Run(Path(folder, "local"), keep=Keep(last=2), remotes=[Path(folder, "remote")] if has_remote else [])
        for step in range(saves):
            advance(values, rng)
            started = time.process_time()
            run.save(step, {"values": values})
            run.wait()
            seconds.append(time.process_time() - started)
        started = time.process_time()
        run.close()
        closing = time.process_time() - started
    return median(seconds[1:]) / size * 1e9, closing / size * 1e9


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--megabytes", type=int, default=100)
    options.add_argument("--saves", type=int, default=6)
    args = options.parse_args()
    print("| Workload | Remote | A save without checks, s/GB | With | `close` without | With |")
    print("| --- " * 6 + "|")
    for workload in WORKLOADS:
        for has_remote in (False, True):
            without, checked = (
                measure(workload, args.megabytes * 10**6, args.saves, has_remote=has_remote, has_checks=has_checks)
                for has_checks in (False, True)
            )
            figures = " | ".join(f"{figure:.2f}" for figure in (without[0], checked[0], without[1], checked[1]))
            print(f"| {workload} | {'a folder' if has_remote else 'none'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
