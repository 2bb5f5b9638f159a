"""How long `casckpt report` takes for a large sweep, and how large its page is.

Saving 100,000 steps would take many minutes. So the kept steps are committed, with no tensors, and the others get only
their rows in the log, as after a rotation. The command runs in a new process, and its imports count.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import casckpt
from bench.harness import Options, Results, log, scratch
from bench.tables import Target, table, targets_table
from casckpt._format.contents import Contents
from casckpt._format.log import rows_of
from casckpt._format.record import Best, Origin, Parent, Record
from casckpt._store.repo.writer import WriteSession, write

SAVES = 1000
METRICS = ("loss", "val_loss", "test_loss", "grad_norm", "perplexity")


def _records(run: str, rng: np.random.Generator, origin: Record | None) -> Iterator[Record]:
    author, last, floor = rng.bytes(6).hex(), origin, rng.uniform(1, 2)
    for sequence in range(1, SAVES + 1):
        step = 10 * sequence + (origin.step if origin else 0)
        last = Record(
            run,
            step,
            sequence,
            author,
            time=time.time(),
            parent=last and Parent(last.run, last.step, last.sequence, last.author),
            metrics={name: floor + 40 / step**0.5 + rng.normal(0, 0.02) for name in METRICS},
            best=Best("val_loss", "min"),
            plain_size=1_500_000_000,
            added_size=int(rng.integers(1_100_000_000, 1_200_000_000)),
            origin=origin and Origin(origin.run, origin.step, None),
            commit="0123456789" * 4,
        )
        yield last


def _commit(records: list[Record], kept: int, contents: Contents, writer: WriteSession) -> None:
    writer.extend_log(records[0].run, rows_of(records))
    for record in records[SAVES // kept - 1 :: SAVES // kept]:
        writer.commit(record, contents, recount=False)


def make_sweep(folder: Path, runs: int, kept: int) -> None:
    """All the runs but the first are forks of its hundredth save. Each keeps `kept` of its steps."""
    folder.mkdir()
    rng, origin = np.random.default_rng(0), None
    with mock.patch("os.fsync"), casckpt.Store(folder) as store:
        for number in range(runs):
            records = list(_records(f"run-{number:03}", rng, origin))
            origin = origin or records[99]
            config = {"lr": float(f"{10 ** rng.uniform(-5, -3):.1e}"), "seed": number % 4, "layers": 12}
            write(store._repo, partial(_commit, records, kept, Contents(config=config)))


def _report(runs: int, kept: int) -> Results:
    log(f"report: {runs} runs that each keep {kept} steps")
    with scratch() as folder:
        make_sweep(folder / "store", runs, kept)
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        command = [sys.executable, "-m", "casckpt", "report", folder / "store", folder / "sweep.html"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        page = (folder / "sweep.html").read_bytes()
    if f"Saves: {runs * SAVES:,}, with {runs * kept:,} kept".encode() not in page:
        raise ValueError("the page lacks some of the saves")
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"runs": runs, "kept": kept, "seconds": seconds, "cpu": cpu, "MB": len(page) / 1e6}


def measure(options: Options) -> Results:
    return {
        "sweeps": [_report(runs, kept) for runs, kept in ([(5, 10)] if options.quick else [(100, 10), (10, SAVES)])]
    }


def report(results: Results) -> Iterator[str]:
    sweeps = results["sweeps"]
    rows = [[s["runs"], f"{s['kept']:,}", *(f"{s[key]:.1f}" for key in ("seconds", "cpu", "MB"))] for s in sweeps]
    title = f"The report, for runs of {SAVES:,} saves with {len(METRICS)} metrics"
    yield table(title, ["Runs", "Steps kept in each", "Seconds", "CPU seconds", "MB"], rows)
    runs, seconds, size = (sweeps[0][key] for key in ("runs", "seconds", "MB"))
    targets = [Target(f"Time for {runs} runs", seconds, 10, " s"), Target(f"Size for {runs} runs", size, 10, " MB")]
    yield targets_table("The report", targets)
