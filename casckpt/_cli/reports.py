"""Commands that explain a run."""

import itertools
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from casckpt._base.clock import clock
from casckpt._base.errors import UsageError
from casckpt._base.units import format_size
from casckpt._cli import options
from casckpt._cli.modules import by_module
from casckpt._cli.options import store_command
from casckpt._cli.output import Column, counted, plain, print_json, progress, say, share, table
from casckpt._format.precision import COMPACT
from casckpt._store.history import resolver
from casckpt._store.history.health import LAST_GOOD_STEP
from casckpt._store.history.history import History
from casckpt._store.history.resolver import best_step_elsewhere
from casckpt._store.reports.configs import as_text
from casckpt._store.reports.info import StepInfo
from casckpt._store.reports.runs import metric_names, rule_and_best
from casckpt._store.reports.saves import SaveNode, read_saves
from casckpt._store.store import Store

if TYPE_CHECKING:
    from casckpt._store.reports.diff import Change, ValueChange
    from casckpt._store.reports.du import TensorInfo

_MOST_METRIC_COLUMNS = 4
_SCREENFUL = 24
"""Rows of a table."""
_LONGEST_VALUE, _LONGEST_FACT = 40, 300

_runs = click.option("--run", metavar="GLOB", help="The runs, by name or as in 'lr-*'. By default all.")


def age(info: StepInfo) -> str:
    """Returns how long ago the step was saved, in the largest unit of which that is two or more."""
    seconds = max(0, clock.time() - info.time)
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
    """Returns for each step the shortest ref that tells it from the others."""
    saves = Counter((info.run, info.step) for info in steps)
    within = [info.ref if saves[info.run, info.step] > 1 else str(info.step) for info in steps]
    if len({info.run for info in steps}) > 1:
        return [f"{info.run}:{ref}" for info, ref in zip(steps, within, strict=True)]
    return within


def _table_of_steps(history: History, steps: Sequence[StepInfo], last: dict[Column, list[str]]) -> None:
    """Prints the columns that `ls` and `log` share, and then those in `last`."""
    rule, best = rule_and_best(history)
    metrics = metric_names(steps, [rule and rule.metric])
    hidden = len(metrics[_MOST_METRIC_COLUMNS:])
    metrics = metrics[:_MOST_METRIC_COLUMNS]
    # One writer may save a step twice, under the same ref.
    best_save = (best.label, best.record.time) if best and best.record else None
    columns = [
        Column("step", "cyan", numeric=True),
        Column("age", numeric=True),
        *(Column(name, numeric=True) for name in metrics),
        Column("tags", "yellow"),
        Column("plain", numeric=True),
        Column("added", "green", numeric=True),
    ]
    rows = (
        [
            ref,
            "" if info.damaged else age(info),
            *(number(info.metrics.get(name)) for name in metrics),
            ", ".join(["best", *info.tags] if (info.ref, info.time) == best_save else info.tags),
            *("" if info.damaged else format_size(size) for size in (info.plain_size, info.added_size)),
            *(cells[at] for cells in last.values()),
        ]
        for at, (ref, info) in enumerate(zip(refs(steps), steps, strict=True))
    )
    table([*columns, *last], rows)
    if steps[-1].suspect:
        say(f"The latest step is suspect: {steps[-1].suspect}. {LAST_GOOD_STEP}.", "red")
    if hidden:
        say(f"`casckpt show` and --json give {counted(hidden, 'more metric')}.", "dim")
    if len(history.heads) > 1:
        say(f"The {resolver.divergence(history)}.", "red")


def _forked(info: StepInfo) -> str:
    return f", forked from {info.origin}" if info.origin else ""


@store_command(_runs)
def ls(store: str, run: str | None, as_json: bool) -> None:
    """List the steps of each run, oldest save first.

    `plain` is a step's size as ordinary files, and `added` is what it added to this store when it arrived.
    `remotes` are those that held it at the last push or pull.

    \b
    Example:
      casckpt ls hf://datasets/me/checkpoints
    """
    opened = Store(store)
    found = opened.ls(run=run)
    if as_json:
        return print_json({"steps": found})
    for name, group in itertools.groupby(found, lambda info: info.run):
        steps = list(group)
        say(f"Run {name}: {counted(len(steps), 'step')}{_forked(steps[-1])}", "bold")
        last = {
            Column("remotes", "blue"): [", ".join(info.remotes) for info in steps],
            Column("notes", "red"): list(map(_remarks, steps)),
        }
        history = History(name).updated(opened._repo)
        _table_of_steps(history, steps, last)
        with suppress(UsageError):  # The run's rule for its best step is in doubt.
            if message := best_step_elsewhere(opened._repo, history):
                say(f"Note: {message}.", "yellow")
    if not found:
        say("No steps.")


def _branch_points(nodes: list[SaveNode]) -> list[str]:
    """Returns for each save the one that it followed, or "" where that is the one above it."""
    names = dict(zip((node.id for node in nodes), refs([node.save for node in nodes]), strict=True))
    points = [""]
    for above, node in itertools.pairwise(nodes):
        points.append(names.get(node.parent, node.save.parent or "") if node.parent and node.parent != above.id else "")
    return points


@store_command(_runs)
def log(store: str, run: str | None, as_json: bool) -> None:
    """List every save ever made, kept or not, oldest first.

    `after` names the save that one went on from, where that is not the one above it.

    \b
    Example:
      casckpt log ckpt --run 'lr-*'
    """
    opened = Store(store)
    if as_json:
        return print_json({"saves": opened.history(run)})
    histories = resolver.matching(opened._repo, run)
    by_run = {name: nodes for name, nodes in read_saves(opened._repo, histories.values()).items() if nodes}
    for name, nodes in by_run.items():
        saves = [node.save for node in nodes]
        kept = sum(save.kept for save in saves)
        say(f"Run {name}: {counted(len(saves), 'save')}, {kept:,} kept{_forked(saves[-1])}", "bold")
        last = {
            Column("kept", "green"): ["kept" if save.kept else "" for save in saves],
            Column("after", "cyan"): _branch_points(nodes),
            Column("commit"): [re.sub("(?<=^.{8})[0-9a-f]+", "", save.commit or "") for save in saves],
            Column("notes", "red"): list(map(_remarks, saves)),
        }
        _table_of_steps(histories[name], saves, last)
    if not by_run:
        say("No saves.")


def _loss(path: str, dtype: str) -> str:
    """Says what one rule of precision has done to the step."""
    if dtype == COMPACT:
        return "compact: the optimizer's moments that are marked below, each value by less than half of itself"
    return f"{path} rounded to {dtype}"


def _facts(info: StepInfo) -> dict[str, str]:
    return {
        "saved": time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(info.time)),
        "parent": info.parent or "",
        "origin": info.origin or "",
        "commit": info.commit or "",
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


def _screenful(columns: Sequence[Column], rows: list[list[str]], everything: bool) -> None:
    table(columns, rows if everything else rows[:_SCREENFUL])
    if not everything and len(rows) > _SCREENFUL:
        say(f"--all gives {counted(len(rows) - _SCREENFUL, 'more row')}.", "dim")


def _distinct(texts: Iterable[str | None]) -> str:
    return ", ".join(filter(None, dict.fromkeys(texts)))


def _tensor_row(name: str, tensors: Sequence["TensorInfo"]) -> list[str]:
    shape, *other_shapes = {tensor.shape for tensor in tensors}
    return [
        name,
        f"{len(tensors):,}" if len(tensors) > 1 else "",
        _distinct(tensor.dtype for tensor in tensors),
        "" if other_shapes else str(list(shape)),
        format_size(sum(tensor.size for tensor in tensors)),
        _distinct(tensor.rounded_to for tensor in tensors),
    ]


@store_command(
    click.argument("ref", default="latest"),
    click.option("--all", "everything", is_flag=True, help="List each tensor and file, and the whole config."),
    options.run,
)
def show(store: str, ref: str, everything: bool, run: str | None, as_json: bool) -> None:
    """Describe a step, with its tensors and its files.

    More than a screenful are grouped by module, with * for a layer's number.

    \b
    Example:
      casckpt show ckpt best
    """
    shown = Store(store).show(ref, run=run)
    if as_json:
        return print_json(shown)
    say(f"Step {shown.info.step} of run {shown.info.run}", "bold")
    for name, value in _facts(shown.info).items():
        if name == "config" and len(value) > _LONGEST_FACT and not everything:
            value = f"{value[:_LONGEST_FACT]}... (--all gives the rest)"
        if value:
            say(f"{name:8} {value}")
    most = None if everything else _SCREENFUL
    rows = [_tensor_row(name, tensors) for name, tensors in by_module(shown.tensors, most)]
    for name, files in by_module(shown.files, most):
        count = f"{len(files):,}" if len(files) > 1 else ""
        rows.append([name, count, "", "", format_size(sum(file.size for file in files)), ""])
    say("")
    columns = [Column("dtype"), Column("shape"), Column("size", numeric=True), Column("rounded to", "red")]
    table([Column("path", "cyan"), Column("count", numeric=True), *columns], rows)
    if most and len(shown.tensors) > most:
        say(f"--all lists each of the {len(shown.tensors):,} tensors.", "dim")


@store_command(options.run)
def du(store: str, run: str | None, as_json: bool) -> None:
    """Tell what each step needs, and what removing it would free.

    `plain` is a step's size as ordinary files. `needs` is the stored data that it uses, some of which other steps
    may share. `frees` is what removing that step alone would give back.

    \b
    Example:
      casckpt du ckpt
    """
    usage = Store(store).du(run=run)
    if as_json:
        return print_json(usage)
    table(
        [Column("step", "cyan", numeric=True), *(Column(title, numeric=True) for title in ("plain", "needs", "frees"))],
        (
            [ref, *map(format_size, (step.info.plain_size, step.needed_size, step.freed_size))]
            for ref, step in zip(refs([step.info for step in usage.steps]), usage.steps, strict=True)
        ),
    )
    against = f", {share(usage.stored_size, usage.plain_size)} of {format_size(usage.plain_size)} as plain files"
    say(f"The store takes {format_size(usage.stored_size)}{against if usage.plain_size else ''}.")


def _value_row(change: "ValueChange", text: Callable[[Any], str]) -> list[str]:
    before = "" if change.status == "added" else text(change.a)
    return [change.path, before, "" if change.status == "removed" else text(change.b)]


def _statuses(changes: Iterable["Change"]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(change.status for change in changes).items())


def _change_row(name: str, changes: Sequence["Change"]) -> list[str]:
    largest = max((change.relative_change for change in changes if change.relative_change is not None), default=None)
    notes = [change.note for change in changes if change.note]
    return [
        name,
        _statuses(changes) if len(changes) > 1 else changes[0].status,
        "" if largest is None else f"{largest:.2e}",
        number(sum(change.nan or 0 for change in changes) or None),
        number(sum(change.inf or 0 for change in changes) or None),
        f"{notes[0]}, ..." if len(set(notes)) > 1 else _distinct(notes),
    ]


@store_command(
    click.argument("a"),
    click.argument("b"),
    click.option("--all", "everything", is_flag=True, help="List each tensor and file, also those that are the same."),
    options.run,
)
def diff(store: str, a: str, b: str, everything: bool, run: str | None, as_json: bool) -> None:
    """Compare two steps' configs, metrics, tensors and files.

    Unchanged chunks are not read, so the relative change and the counts of NaN and inf cover the chunks of B
    that differ from A. More than a screenful are grouped by module, each with its largest change.

    \b
    Example:
      casckpt diff ckpt 500 latest
    """
    with progress("Comparing") as report:
        found = Store(store, progress=report).diff(a, b, run=run)
    if as_json:
        return print_json(found)
    config_text = partial(as_text, longest=sys.maxsize if everything else _LONGEST_VALUE)
    for noun, values, text in (("config", found.config, config_text), ("metric", found.metrics, number)):
        _screenful([Column(noun, "cyan"), Column(a), Column(b)], [_value_row(v, text) for v in values], everything)
    for noun, changes in (("tensor", found.tensors), ("file", found.files)):
        counts = [Column(title, "red", numeric=True) for title in ("NaN", "inf")]
        listed = [change for change in changes if everything or change.status != "same"]
        table(
            [Column(noun, "cyan"), Column("status"), Column("change", numeric=True), *counts, Column("note")],
            (_change_row(*group) for group in by_module(listed, None if everything else _SCREENFUL)),
        )
        if changes:
            say(f"{counted(len(changes), noun)}: {_statuses(changes)}.", "bold")


COMMANDS = (ls, log, show, du, diff)
