"""Commands that explain a run."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Sequence

import click

from casckpt._base.units import format_size
from casckpt._cli import options
from casckpt._cli.output import Column, counted, plain, print_json, progress, say, share, table
from casckpt._format.precision import COMPACT
from casckpt._store.history.health import LAST_GOOD_STEP
from casckpt._store.reports.info import StepInfo
from casckpt._store.store import Store

_MOST_METRIC_COLUMNS = 4


def age(info: StepInfo) -> str:
    seconds = max(0, time.time() - info.time)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


def _remarks(info: StepInfo) -> str:
    flags = {
        "damaged": info.damaged,
        "suspect": info.suspect,
        "abandoned": info.abandoned,
        "rounded": info.precision,
        "partial": info.only,
    }
    return ", ".join(name for name, applies in flags.items() if applies)


def refs(steps: Sequence[StepInfo]) -> list[str]:
    """For each step, the shortest ref that tells it from the others."""
    several_runs = len({info.run for info in steps}) > 1
    saves = Counter((info.run, info.step) for info in steps)
    return [
        f"{info.run}:" * several_runs + (info.ref if saves[info.run, info.step] > 1 else str(info.step))
        for info in steps
    ]


def _list_run(run: str, steps: list[StepInfo], best: str | None) -> None:
    metrics = list(dict.fromkeys(name for info in reversed(steps) for name in info.metrics))
    metrics.sort(key=lambda name: name != best)
    metrics, hidden = metrics[:_MOST_METRIC_COLUMNS], len(metrics[_MOST_METRIC_COLUMNS:])
    columns = [
        Column("step", "cyan", numeric=True),
        Column("age", numeric=True),
        *(Column(name, numeric=True) for name in metrics),
        Column("tags", "yellow"),
        Column("plain", numeric=True),
        Column("added", "green", numeric=True),
        Column("remotes", "blue"),
        Column("notes", "red"),
    ]
    rows = (
        [
            ref,
            "" if info.damaged else age(info),
            *(number(info.metrics.get(name)) for name in metrics),
            ", ".join(info.tags),
            *("" if info.damaged else format_size(size) for size in (info.plain_size, info.added_size)),
            ", ".join(info.remotes),
            _remarks(info),
        ]
        for ref, info in zip(refs(steps), steps, strict=True)
    )
    say(f"Run {run}: {counted(len(steps), 'step')}", "bold")
    table(columns, rows)
    if steps[-1].suspect:
        say(f"The latest step is suspect: {steps[-1].suspect}. {LAST_GOOD_STEP}.", "red")
    if hidden:
        say(f"`casckpt show` and --json give {counted(hidden, 'more metric')}.", "dim")


@click.command()
@options.store
@options.run
@options.as_json
def ls(store: str, run: str | None, as_json: bool) -> None:
    """List the steps of each run, oldest save first.

    `remotes` are those that held a step at the last push or pull.

    \b
    Example:
      casckpt ls hf://datasets/me/checkpoints
    """
    opened = Store(store)
    steps = opened.ls(run=run)
    if as_json:
        return print_json({"steps": steps})
    for name, group in itertools.groupby(steps, lambda info: info.run):
        _list_run(name, list(group), opened._best_metric(name))
    for divergence in opened._divergences(run):
        say(f"The {divergence}.", "red")
    if not steps:
        say("No steps.")


def _loss(path: str, dtype: str) -> str:
    if dtype == COMPACT:
        return "compact: the optimizer's moments that are marked below, each value by less than half of itself"
    return f"{path} rounded to {dtype}"


def _facts(info: StepInfo) -> dict[str, str]:
    return {
        "saved": time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(info.time)),
        "parent": info.parent or "",
        "metrics": ", ".join(f"{name}={number(value)}" for name, value in info.metrics.items()),
        "tags": ", ".join(info.tags),
        "size": f"{format_size(info.plain_size)} plain, {format_size(info.added_size)} added",
        "ranks": str(info.ranks) if info.ranks > 1 else "",
        "lossy": ", ".join(_loss(path, dtype) for path, dtype in info.precision.items()),
        "only": ", ".join(info.only or ()),
        "remotes": ", ".join(info.remotes),
        "config": "" if info.config is None else json.dumps(plain(info.config), ensure_ascii=False),
        "notes": _remarks(info),
        "suspect": info.suspect or "",
    }


@click.command()
@options.store
@click.argument("ref", default="latest")
@options.run
@options.as_json
def show(store: str, ref: str, run: str | None, as_json: bool) -> None:
    """Describe a step, with its tree of tensors and its files.

    \b
    Example:
      casckpt show ckpt best
    """
    shown = Store(store).show(ref, run=run)
    if as_json:
        return print_json(shown)
    say(f"Step {shown.info.step} of run {shown.info.run}", "bold")
    for name, value in _facts(shown.info).items():
        if value:
            say(f"{name:8} {value}")
    sizes = {file.path: file.size for file in shown.files}
    rows = []
    for (file, top), group in itertools.groupby(
        shown.tensors, lambda tensor: (tensor.file, tensor.file or tensor.path.partition(".")[0])
    ):
        tensors = list(group)
        if file or tensors[0].path != top:
            size = sizes.pop(file, 0) if file else sum(tensor.size for tensor in tensors)
            rows.append([top, "", "", format_size(size), ""])
        for tensor in tensors:
            name = f"  {tensor.path[len(top) + 1 :]}" if file or tensor.path != top else top
            rounded = tensor.rounded_to or ""
            rows.append([name, tensor.dtype, str(list(tensor.shape)), format_size(tensor.size), rounded])
    rows += [[path, "", "", format_size(size), ""] for path, size in sizes.items()]
    say("")
    columns = [Column("dtype"), Column("shape"), Column("size", numeric=True), Column("rounded to", "red")]
    table([Column("path", "cyan"), *columns], rows)


@click.command()
@options.store
@options.run
@options.as_json
def du(store: str, run: str | None, as_json: bool) -> None:
    """Tell what each step needs, and what removing it would free.

    \b
    Example:
      casckpt du ckpt
    """
    usage = Store(store).du(run=run)
    if as_json:
        return print_json(usage)
    table(
        [
            Column("step", "cyan", True),
            *(Column(title, numeric=True) for title in ("plain", "needs", "frees")),
        ],
        (
            [ref, *map(format_size, (step.info.plain_size, step.needed_size, step.freed_size))]
            for ref, step in zip(refs([step.info for step in usage.steps]), usage.steps, strict=True)
        ),
    )
    against = f", {share(usage.stored_size, usage.plain_size)} of {format_size(usage.plain_size)} as plain files"
    say(f"The store takes {format_size(usage.stored_size)}{against if usage.plain_size else ''}.")


@click.command()
@options.store
@click.argument("a")
@click.argument("b")
@click.option("--all", "everything", is_flag=True, help="List what is the same, too.")
@options.run
@options.as_json
def diff(store: str, a: str, b: str, everything: bool, run: str | None, as_json: bool) -> None:
    """Compare two steps, tensor by tensor.

    Unchanged chunks are not read, so the relative change and the counts of NaN and inf cover the chunks of B
    that differ from A.

    \b
    Example:
      casckpt diff ckpt 500 latest
    """
    with progress("Comparing") as report:
        found = Store(store, progress=report).diff(a, b, run=run)
    if as_json:
        return print_json(found)
    for noun, changes in (("tensor", found.tensors), ("file", found.files)):
        counts = [Column(title, "red", numeric=True) for title in ("NaN", "inf")]
        table(
            [Column(noun, "cyan"), Column("status"), Column("change", numeric=True), *counts, Column("note")],
            (
                [
                    change.path,
                    change.status,
                    "" if change.relative_change is None else f"{change.relative_change:.2e}",
                    *(number(count or None) for count in (change.nan, change.inf)),
                    change.note or "",
                ]
                for change in changes
                if everything or change.status != "same"
            ),
        )
        if totals := Counter(change.status for change in changes):
            parts = ", ".join(f"{count:,} {status}" for status, count in totals.items())
            say(f"{counted(len(changes), noun)}: {parts}.", "bold")


COMMANDS = (ls, show, du, diff)
