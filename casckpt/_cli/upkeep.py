"""Commands that change, copy and check a store."""

import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import click

from casckpt._base.errors import UsageError
from casckpt._base.units import format_size
from casckpt._cli import options
from casckpt._cli.errors import DAMAGED
from casckpt._cli.options import store_command
from casckpt._cli.output import answer, counted, note, progress, say
from casckpt._cli.reports import refs
from casckpt._store.editing import RunEditor
from casckpt._store.history.health import LAST_GOOD_STEP
from casckpt._store.history.resolver import histories, is_glob, some
from casckpt._store.reports.info import StepInfo
from casckpt._store.results import Collected, Copied
from casckpt._store.store import Store

_MOST_NAMES = 5

_copy_arguments = options.together(
    click.argument("url"),
    click.argument("refs", metavar="[REF...]", nargs=-1),
    click.option("--only", metavar="PATH", multiple=True, help="Copy only this path, glob or file. Repeatable."),
    options.public,
    options.run,
)


@store_command(
    click.argument("ref"),
    click.argument("name"),
    click.option("--delete", is_flag=True, help="Take the tag off the step."),
    options.local,
    options.run,
)
def tag(store: str, ref: str, name: str, delete: bool, local: bool, run: str | None, as_json: bool) -> None:
    """Name a step, which keeps it from rotation. A tag in use moves.

    The run's remotes get the change too, and the step if they lack it.

    \b
    Example:
      casckpt tag ckpt 500 release
    """
    Store(store).tag(ref, name, delete=delete, local=local, run=run)
    answer(as_json, {"tag": name}, f"Removed the tag {name} from {ref}." if delete else f"Tagged {ref} as {name}.")


@store_command(
    click.argument("ref"), click.argument("metrics", metavar="NAME=NUMBER...", nargs=-1, required=True), options.run
)
def metric(store: str, ref: str, metrics: tuple[str, ...], run: str | None, as_json: bool) -> None:
    """Add metrics to a stored step. They count for `best`, in its trainer too.

    \b
    Example:
      casckpt metric s3://bucket/ckpt 500 accuracy=0.91
    """
    values = options.metrics_from(metrics)
    Store(store).set_metrics(ref, values, run=run)
    answer(as_json, {"metrics": values}, f"Set {', '.join(values)} on {ref}.")


@store_command(click.argument("ref"), options.local, options.run)
def rewind(store: str, ref: str, local: bool, run: str | None, as_json: bool) -> None:
    """Make a step the latest, so that training resumes from it.

    The steps that do not lead to it are abandoned, and are the first to rotate out. Where two writers diverged,
    this chooses one. The ref `latest` accepts a suspect step as meant to be so. The run's remotes are rewound too.

    \b
    Example:
      casckpt rewind ckpt 400
    """
    info = Store(store).rewind(ref, local=local, run=run)
    answer(as_json, info, f"Run {info.run} now goes on from step {info.step}.")
    if info.suspect and not as_json:
        say(f"That step is suspect: {info.suspect}. {LAST_GOOD_STEP}.", "red")


@store_command(click.argument("old"), click.argument("new"))
def mv(store: str, old: str, new: str, as_json: bool) -> None:
    """Rename a run, in its remotes too.

    It keeps its steps, tags and history, and no chunk is copied. The old name is refused from then on, until
    `rm --all` frees it. If a rename was cut off, or a job was still saving, run it again.

    \b
    Example:
      casckpt mv ckpt lr-3e-4 baseline
    """
    Store(store).rename(old, new)
    answer(as_json, {"run": new}, f"Renamed {old} to {new}.")


@store_command(
    click.argument("refs", metavar="[REF...]", nargs=-1),
    click.option("--all", "whole", is_flag=True, help="Remove the whole run that --run names."),
    click.option("--everywhere", is_flag=True, help="With --all: from the run's remotes too, so that it starts over."),
    options.run,
)
def rm(store: str, refs: tuple[str, ...], whole: bool, everywhere: bool, run: str | None, as_json: bool) -> None:
    """Remove steps, tagged or not, and free their space.

    What other steps need stays, as does any copy on a remote. --everywhere takes those too: it first lists them,
    and asks on a terminal.

    \b
    Example:
      casckpt rm ckpt 100 200
      casckpt rm ckpt --run lr-3e-4 --all --everywhere
    """
    if not refs and not whole:
        raise UsageError("name the steps to remove, or a whole run with --run NAME --all")
    if everywhere and run is not None and not refs:
        with closing(RunEditor(Store(store)._collector, "latest", run, local=False)) as editor:
            _confirm_removal(editor.steps_to_remove())
    with progress("Removing") as report:
        done = Store(store, progress=report).rm(*refs, run=run, all=whole, everywhere=everywhere)
    _report_collected(done, as_json)


@store_command(
    options.keep_rules,
    click.option("--no-keep-best", is_flag=True, help="Let the best steps by the run's recorded rule go too."),
    click.option("--dry-run", is_flag=True, help="Only tell what would go."),
    click.option("--squash-history", is_flag=True, help="Also drop a Hub repo's git history, for good."),
    options.run,
)
def gc(
    store: str, no_keep_best: bool, dry_run: bool, squash_history: bool, run: str | None, as_json: bool, **rules: Any
) -> None:
    """Free unused space, and remove the steps that no rule keeps.

    With no rule, no step is removed. The latest and the tagged steps always stay, and so do the best by the
    run's recorded rule. With a glob in --run, it first lists what goes, and asks on a terminal.

    \b
    Example:
      casckpt gc ckpt --keep-last 2 --keep-best val_loss --dry-run
      casckpt gc ckpt --run 'lr-*' --keep-last 1
    """
    keep, keep_best = options.keep_from(rules), not no_keep_best
    listed: dict[str, list[int]] | None = None
    if keep and run and is_glob(run) and not dry_run:
        listed = {}
        for info in Store(store)._gc(keep, True, squash_history, run, keep_best).removed:
            listed.setdefault(info.run, []).append(info.step)
        _confirm_removal(listed)
    with progress("Collecting") as report:
        done = Store(store, progress=report)._gc(keep, dry_run, squash_history, run, keep_best, among=listed)
    _report_collected(done, as_json, dry_run)
    if not done.removed and not as_json:
        if keep:
            say("Whatever the rules, the latest, the best and the tagged steps stay; `casckpt rm` removes any step.")
        else:
            say("To remove steps, give a rule such as --keep-last 2.")


@store_command(_copy_arguments)
def push(store: str, url: str, refs: tuple[str, ...], only: tuple[str, ...], as_json: bool, **choices: Any) -> None:
    """Copy steps, by default all, to another store.

    Only what it lacks is sent, and nothing there is removed.

    \b
    Example:
      casckpt push ckpt s3://bucket/ckpt latest best
    """
    with progress("Pushing") as report:
        done = Store(store, progress=report).push(url, *refs, only=only or None, **choices)
    _report_copied("Pushed", done, as_json)


@store_command(_copy_arguments)
def pull(store: str, url: str, refs: tuple[str, ...], only: tuple[str, ...], as_json: bool, **choices: Any) -> None:
    """Copy steps, by default all, from another store.

    \b
    Example:
      casckpt pull ckpt s3://bucket/ckpt latest --only model
    """
    with progress("Pulling") as report:
        done = Store(store, progress=report).pull(url, *refs, only=only or None, **choices)
    _report_copied("Pulled", done, as_json)


@store_command(click.option("--repair-from", metavar="URL", help="Fetch what is damaged from this store."), options.run)
def verify(store: str, repair_from: str | None, run: str | None, as_json: bool) -> None:
    """Check every stored byte that a step needs against its hash.

    Exits with 5 if any step is left damaged.

    \b
    Example:
      casckpt verify ckpt --repair-from s3://bucket/ckpt
    """
    with progress("Verifying") as report:
        opened = Store(store, progress=report)
        done = opened.verify(repair_from=repair_from, run=run)
    if not as_json:
        for state, style, found in (("Repaired", "green", done.repaired), ("Damaged", "red", done.damaged)):
            for damage in found:
                where = f"run {damage.run}" if damage.step is None else f"run {damage.run}, step {damage.step}"
                names = ", ".join(damage.tensors[:_MOST_NAMES]) + (", ..." if damage.tensors[_MOST_NAMES:] else "")
                say(f"{state}: {where}: {damage.problem}" + (f" ({names})" if names else ""), style)
    if done.damaged:
        verdict = f"{len(done.damaged)} damaged; mend them with --repair-from URL, or remove them with rm"
    elif any(head.suspect for history in histories(opened._repo, run).values() for head in history.heads):
        verdict = f"stored as saved, but the latest is suspect. {LAST_GOOD_STEP}"
    else:
        verdict = "all intact"
    answer(as_json, done, f"Checked {counted(done.checked, 'step')}: {verdict}.")
    if done.damaged:
        raise click.exceptions.Exit(DAMAGED)


def _confirm_removal(steps: dict[str, list[int]]) -> None:
    """Lists what each run or store is about to lose. On a terminal it then asks."""
    for place, going in steps.items():
        note(f"{place}: {counted(len(going), 'step')} to remove" + (f" ({some(going)})" if going else ""))
    if any(steps.values()) and sys.stdin and sys.stdin.isatty():
        click.confirm("Remove them?", abort=True, err=True)


def _steps(steps: Sequence[StepInfo]) -> str:
    return f"{counted(len(steps), 'step')} ({', '.join(refs(steps))})" if steps else "no steps"


def _report_collected(done: Collected, as_json: bool, dry_run: bool = False) -> None:
    remove, free = ("Would remove", "free about") if dry_run else ("Removed", "freed")
    answer(as_json, done, f"{remove} {_steps(done.removed)} and {free} {format_size(done.freed_size)}.")
    if done.waiting and not as_json:
        say("More can be freed once other writers have finished; run gc again then.")


def _report_copied(verb: str, done: Copied, as_json: bool) -> None:
    text = f"{verb} {_steps(done.steps)}, {format_size(done.sent_size)}." if done.steps else "Already up to date."
    answer(as_json, done, text)


COMMANDS = (tag, metric, rewind, mv, rm, gc, push, pull, verify)
