"""The command that compares the runs of a store."""

import math
import sys
from statistics import fmean

import click

from casckpt._base.units import format_size
from casckpt._cli import options
from casckpt._cli.output import Column, print_json, say, table
from casckpt._cli.reports import age, number
from casckpt._store.reports.runs import RunInfo
from casckpt._store.store import Store

_CURVE_WIDTH = 16
_BLOCKS, _ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-~^"


def sparkline(values: list[float], levels: str) -> str:
    """Each character is the mean of a stretch of the values, or `!` where one of them is NaN or infinite."""
    width = min(len(values), _CURVE_WIDTH)
    stretches = [values[len(values) * at // width : len(values) * (at + 1) // width] for at in range(width)]
    # Scaled down first, so that neither a sum nor the range of huge values overflows.
    scale = max((abs(value) for value in values if math.isfinite(value)), default=0) or 1
    means = [fmean(v / scale for v in part) if all(map(math.isfinite, part)) else None for part in stretches]
    known = [mean for mean in means if mean is not None]
    low, high = min(known, default=0), max(known, default=0)
    return "".join(
        "!" if mean is None else levels[round((mean - low) / ((high - low) or 1) * (len(levels) - 1))] for mean in means
    )


def _row(run: RunInfo, levels: str) -> list[str]:
    latest, best = run.latest, run.best
    notes = {
        "lost its steps": not latest,
        "diverged": run.diverged,
        "damaged": latest and latest.damaged,
        "suspect": latest and latest.suspect,
    }
    return [
        run.run,
        f"{run.steps:,}",
        str(latest.step) if latest else "",
        age(latest) if latest and not latest.damaged else "",
        run.metric or "",
        sparkline([value for _, value in run.curve], levels),
        number(run.curve[-1][1]) if run.curve else "",
        number(best.metrics.get(run.metric or "")) if best else "",
        str(best.step) if best else "",
        format_size(run.stored_size),
        ", ".join(note for note, applies in notes.items() if applies),
    ]


@click.command()
@options.store
@options.as_json
def runs(store: str, as_json: bool) -> None:
    """Compare the runs of a store, one to a row.

    The metric is the one that `best` goes by, or else the first of the latest step. What runs share counts in
    the size of the one that has had it longest.

    \b
    Example:
      casckpt runs s3://bucket/sweep
    """
    found = Store(store)._describe_runs()
    if as_json:
        return print_json({"runs": found})
    columns = [
        Column("run", "cyan"),
        *(Column(title, numeric=True) for title in ("steps", "latest", "age")),
        Column("metric"),
        Column("curve", "blue"),
        Column("last", numeric=True),
        Column("best", "green", numeric=True),
        Column("at step", numeric=True),
        Column("size", numeric=True),
        Column("notes", "red"),
    ]
    levels = _BLOCKS if "utf" in sys.stdout.encoding.lower() else _ASCII_LEVELS
    table(columns, (_row(run, levels) for run in found))
    if not found:
        say("No runs.")


COMMANDS = (runs,)
