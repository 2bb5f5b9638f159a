"""Commands that take files in and give them out."""

import re
from collections.abc import Sequence
from typing import Any

import click

from casckpt._base.errors import UsageError
from casckpt._base.units import format_size
from casckpt._cli import options
from casckpt._cli.output import Column, counted, print_json, progress, say, share, table
from casckpt._store.store import Store

# A tag may have a comma in it, so only a list of other refs is split.
_REF = r"\s*([^,:]+:)?(\d+|best|latest(~\d+)?)(\.\.(\d+|best|latest(~\d+)?))?\s*"
_SEVERAL_REFS = re.compile(f"{_REF}(,{_REF})+")


@click.command()
@options.store
@click.argument("path")
@click.option("--step", type=int, help="Its step, above the run's latest. By default, the number in its name.")
@click.option("--tag", "tags", metavar="NAME", multiple=True, help="Name the step. Repeatable.")
@click.option("--metric", "metrics", metavar="NAME=NUMBER", multiple=True, help="Record a metric. Repeatable.")
@click.option("--best", metavar="METRIC", help="The metric that the ref `best` goes by from now on.")
@options.best_mode
@options.precision
@options.public
@options.exclude
@options.run
@options.as_json
def save(store: str, path: str, metrics: Sequence[str], as_json: bool, **choices: Any) -> None:
    """Store a checkpoint file or folder, written by anything.

    \b
    Example:
      casckpt save ckpt out/checkpoint-500 --metric loss=1.9
    """
    if options.are_swapped(store, path):
        raise UsageError(
            f"{path!r} is a store, and {store!r} is none; the order is `casckpt save STORE PATH`, "
            "and `casckpt push` copies a store"
        )
    with progress("Saving") as report:
        info = Store(store, progress=report).save(path, metrics=options.metrics_from(metrics), **choices)
    if as_json:
        return print_json(info)
    say(f"Saved step {info.step}: {format_size(info.plain_size)} plain, {format_size(info.added_size)} added.")


@click.command()
@options.store
@click.argument("ref")
@click.argument("out")
@options.overwrite
@options.run
@options.as_json
def restore(store: str, ref: str, out: str, overwrite: bool, run: str | None, as_json: bool) -> None:
    """Write a step's files into the folder OUT.

    They come back byte for byte, unless they were saved compact.

    \b
    Example:
      casckpt restore ckpt latest out/checkpoint-500
    """
    with progress("Restoring") as report:
        Store(store, progress=report).restore(ref, out, overwrite=overwrite, run=run)
    if as_json:
        return print_json({"out": out})
    say(f"Restored {ref} into {out}.")


@click.command()
@options.store
@click.argument("ref")
@click.argument("out")
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--only", metavar="PATH", multiple=True, help="A path, glob or file to take; !PATH to leave. Repeatable.")
@click.option("--dtype", metavar="TYPE", help="Cast floats to this type, such as bf16.")
@click.option(
    "--format",
    type=click.Choice(["safetensors", "peft", "torch"], case_sensitive=False),
    default="safetensors",
    show_default=True,
    help="peft is an adapter, and torch what torch.save writes; there OUT may name the file.",
)
@click.option("--average", metavar="REF", multiple=True, help="Average with this step, or with A..B. Repeatable.")
@click.option("--weights", metavar="W,W...", help="One for each step of the average. The first is REF's.")
@click.option("--merge-lora", is_flag=True, help="Merge a PEFT adapter into its model.")
@click.option("--follow", is_flag=True, help="Keep OUT at the newest healthy step; run COMMAND STEP OUT after each.")
@click.option("--max-shard-size", metavar="SIZE", default="5 GB", show_default=True, help="Shard above this size.")
@options.overwrite
@options.run
@options.as_json
def export(store: str, ref: str, out: str, command: tuple[str, ...], as_json: bool, **choices: Any) -> None:
    """Write a step as plain files, to a folder or URL.

    Config and tokenizer files saved with the step go beside them. With --only model, from_pretrained loads
    the result.

    \b
    Example:
      casckpt export ckpt best hf://me/my-model --only model --dtype bf16
      casckpt export ckpt latest out --only model --average latest~1..latest~4
      casckpt export s3://bucket/ckpt latest live --only model --follow -- ./reload.sh
    """
    if command and not choices["follow"]:
        raise UsageError(f"{command[0]!r} would be a command to run after each update, which needs --follow")
    refs = (given.split(",") if _SEVERAL_REFS.fullmatch(given) else [given] for given in choices["average"])
    choices |= {"only": choices["only"] or None, "average": [each for some in refs for each in some]}
    choices["follow"] = command or choices["follow"]
    with progress("Exporting") as report:
        done = Store(store, progress=report).export(ref, out, **choices)
    if as_json:
        return print_json(done)
    say(f"Exported {counted(done.tensors, 'tensor')} ({format_size(done.tensor_size)}) to {out}:")
    for name in done.files:
        say(f"  {name}")
    if out.endswith((".pt", ".pth", ".ckpt")) and "model.safetensors" in done.files:
        say(f"{out} is a folder. For one file that torch.load reads, give --format torch.")


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@options.exclude
@options.as_json
def estimate(paths: tuple[str, ...], exclude: tuple[str, ...], as_json: bool) -> None:
    """Tell what checkpoints would take in a store, writing nothing.

    Each PATH counts as one step, in the order given.

    \b
    Example:
      casckpt estimate out/checkpoint-500 out/checkpoint-1000
    """
    with progress("Estimating") as report:
        steps = Store.estimate(*paths, exclude=exclude, progress=report)
    rows = [(step.path, step.plain_size, step.added_size) for step in steps]
    plain, stored = sum(row[1] for row in rows), sum(row[2] for row in rows)
    if as_json:
        return print_json({"steps": steps, "plain_size": plain, "stored_size": stored})
    table(
        [Column("path"), *(Column(title, numeric=True) for title in ("plain", "added", "share"))],
        (
            [path, format_size(whole), format_size(added), share(added, whole)]
            for path, whole, added in [*rows, ("total", plain, stored)]
        ),
    )


COMMANDS = (save, restore, export, estimate)
