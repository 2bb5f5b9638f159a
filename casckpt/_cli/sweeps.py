"""The commands that compare the runs of a store."""

import math
import sys
from statistics import fmean

import click

from casckpt._base.units import format_size
from casckpt._cli.options import store_command
from casckpt._cli.output import Column, answer, counted, print_json, say, table
from casckpt._cli.reports import age, number
from casckpt._store.reports.configs import as_text
from casckpt._store.reports.runs import RunInfo, config_keys, describe_runs
from casckpt._store.store import Store

_CURVE_WIDTH = 16
_MOST_CONFIG_COLUMNS, _LONGEST_VALUE = 5, 20
_BLOCKS, _ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-~^"


def sparkline(values: list[float], levels: str) -> str:
    """Draws the values as text. Each character is the mean of a stretch, or `!` where that has NaN or inf."""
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


def _row(run: RunInfo, levels: str, fields: list[str]) -> list[str]:
    latest, best = run.latest, run.best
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
        *(as_text(run.config[field], _LONGEST_VALUE) if field in run.config else "" for field in fields),
        format_size(run.stored_size),
        ", ".join(["winner", *run.problems] if run.winner else run.problems),
    ]


@store_command()
def runs(store: str, as_json: bool) -> None:
    """Compare the runs of a store, one to a row, the best first.

    The metric is the one that `best` goes by, or else the first of the latest step. The winner is what the ref
    '*:best' names. Of the configs, it shows the fields that differ. What runs share counts in the size of the one
    that has had it longest.

    \b
    Example:
      casckpt runs s3://bucket/sweep
    """
    found, _ = describe_runs(Store(store)._repo)
    if as_json:
        return print_json({"runs": found})
    fields = config_keys(found)
    hidden = len(fields[_MOST_CONFIG_COLUMNS:])
    fields = fields[:_MOST_CONFIG_COLUMNS]
    columns = [
        Column("run", "cyan"),
        *(Column(title, numeric=True) for title in ("steps", "latest", "age")),
        Column("metric"),
        Column("curve", "blue"),
        Column("last", numeric=True),
        Column("best", "green", numeric=True),
        Column("at step", numeric=True),
        *(Column(field, "magenta") for field in fields),
        Column("size", numeric=True),
        Column("notes", "yellow"),
    ]
    levels = _BLOCKS if "utf" in sys.stdout.encoding.lower() else _ASCII_LEVELS
    table(columns, (_row(run, levels, fields) for run in found))
    if hidden:
        say(f"`casckpt report` and --json give {counted(hidden, 'more config field')}.", "dim")
    if not found:
        say("No runs.")


@store_command(click.argument("out", metavar="OUT.html"))
def report(store: str, out: str, as_json: bool) -> None:
    """Write one HTML page that compares the runs of a store.

    It opens offline, and can be mailed. It has the runs' names, metrics, tags and URLs, and the config fields
    that differ, but no tensors.

    \b
    Example:
      casckpt report s3://bucket/sweep sweep.html
    """
    Store(store).report(out)
    answer(as_json, {"out": out}, f"Wrote {out}.")


COMMANDS = (runs, report)
