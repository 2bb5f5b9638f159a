"""Peak resident memory that saving adds to a process, in the background and streaming."""

from collections.abc import Iterator
from pathlib import Path

import casckpt
from bench.harness import MIB, MemoryGauge, Options, Results, Worker, chosen, log, scratch, shared, touch
from bench.tables import Target, targets_table
from bench.workloads import ADAMW_FP32, WEIGHTS_BF16, State, plain_bytes

ALLOWANCE_MIB = 256
SAVES = 3  # Under last=2, the third is the first that rotates.


class Saver:
    """In a process of its own. The state is updated from outside, so only casckpt allocates here."""

    def __init__(self, folder: Path, state: State, background: bool) -> None:
        touch(state)
        self._state = state
        self._gauge = MemoryGauge()
        self._run = casckpt.Run(folder, keep=casckpt.Keep(last=2), background=background)

    def save(self, step: int) -> None:
        self._run.save(step, self._state)
        self._run.wait()

    def close(self) -> int:
        self._run.close()
        return self._gauge.extra()


def measure(options: Options) -> Results:
    """For each case, the extra memory, and what it may take besides the allowance."""
    results = {}
    for workload, steps in ((ADAMW_FP32, ADAMW_FP32.steps[:SAVES]), (WEIGHTS_BF16, range(60, 60 + SAVES))):
        if not chosen(workload.name, options.workloads):
            continue
        log(f"memory: {workload.name}")
        sized = options.sized(workload)
        state = shared(sized.load(steps[0]))
        with scratch() as folder, Worker() as snapshotting, Worker() as streaming:
            workers = {True: snapshotting, False: streaming}
            for background, worker in workers.items():
                worker.create(Saver, folder / str(background), state, background)
            for step in steps:
                sized.advance(state, step)
                for worker in workers.values():
                    worker.call("save", step)
            for background, worker in workers.items():
                copies = background + (workload.dtype.itemsize <= 2)
                case = f"{workload.name}, {'in the background' if background else 'streaming'}"
                results[case] = worker.call("close"), copies * plain_bytes(state)
    return results


def report(results: Results) -> Iterator[str]:
    targets = (Target(case, extra / MIB, ALLOWANCE_MIB + own / MIB, " MiB") for case, (extra, own) in results.items())
    yield targets_table(f"The peak that {SAVES} saves add to a process, keeping the last two", targets)
