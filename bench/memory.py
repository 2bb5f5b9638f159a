"""Peak resident memory that saving adds to a process, in the background and streaming."""

from collections.abc import Iterator
from pathlib import Path

import casckpt
from bench.harness import MIB, MemoryGauge, Options, Results, Worker, chosen, log, scratch, shared, touch
from bench.tables import Target, targets_table
from bench.tools import POLICIES
from bench.workloads import ADAMW_FP32, State, plain_bytes

ALLOWANCE_MIB = 256
SAVES = 3  # Under last=2, the third is the first that rotates.


class Saver:
    """In a process of its own. The state is updated from outside, so only casckpt allocates here."""

    def __init__(self, folder: Path, state: State, last: int | None, background: bool) -> None:
        touch(state)
        self._state = state
        self._gauge = MemoryGauge()
        self._run = casckpt.Run(folder, keep=casckpt.Keep(last=last) if last else None, background=background)

    def save(self, step: int) -> None:
        self._run.save(step, self._state)
        self._run.wait()

    def close(self) -> int:
        self._run.close()
        return self._gauge.extra()


def measure(options: Options) -> Results:
    workload = options.sized(ADAMW_FP32)
    state = shared(workload.load(workload.steps[0]))
    cases = []
    for policy in (policy for policy in POLICIES if chosen(policy, options.policies)):
        log(f"memory: keeping {policy}")
        with scratch() as folder, Worker() as snapshotting, Worker() as streaming:
            workers = {True: snapshotting, False: streaming}
            for background, worker in workers.items():
                worker.create(Saver, folder / str(background), state, POLICIES[policy], background)
            for step in workload.steps[:SAVES]:
                workload.advance(state, step)
                for worker in workers.values():
                    worker.call("save", step)
            for background, worker in workers.items():
                cases.append({"policy": policy, "background": background, "extra": worker.call("close")})
    return {"snapshot": plain_bytes(state), "cases": cases}


def report(results: Results) -> Iterator[str]:
    snapshot = results["snapshot"] / MIB
    targets = [
        Target(
            f"{'background' if case['background'] else 'streaming'}, keeping {case['policy']}",
            case["extra"] / MIB,
            ALLOWANCE_MIB + (snapshot if case["background"] else 0),
            " MiB",
        )
        for case in results["cases"]
    ]
    yield targets_table(f"Extra memory over {SAVES} saves of adamw-fp32 ({snapshot:,.0f} MiB)", targets)
