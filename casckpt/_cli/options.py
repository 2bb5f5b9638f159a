"""The arguments and options that several commands take."""

from collections.abc import Callable, Sequence
from functools import reduce
from glob import glob
from typing import Any

import click

from casckpt._base.errors import UsageError
from casckpt._format.names import format_version
from casckpt._store.history.retention import Keep

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

store = click.argument("store")
run = click.option("--run", metavar="NAME", help="The run, where the store has several.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace files that exist in OUT.")
public = click.option("--public", is_flag=True, help="Allow writing to a repo or bucket that anyone can read.")
local = click.option("--local", is_flag=True, help="Change this store alone, and not the run's remotes.")
exclude = click.option(
    "--exclude", metavar="GLOB", multiple=True, help="Leave out matching files and folders. Repeatable."
)
precision = click.option(
    "--precision",
    type=click.Choice(["compact"], case_sensitive=False),
    help="Keep only a few bits of the optimizer's moments. All else stays exact.",
)
best_mode = click.option(
    "--best-mode",
    type=click.Choice(["min", "max"], case_sensitive=False),
    help="Whether the lowest or the highest value is best. By default as recorded, or as the name says.",
)


def together(*decorators: Decorator) -> Decorator:
    """Returns one decorator that does what these would, written one above the other."""
    return lambda command: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def store_command(*parameters: Decorator) -> Callable[[Callable[..., None]], click.Command]:
    """Makes a command that takes STORE, then these arguments and options, and --json."""
    return lambda function: click.command()(together(store, *parameters, as_json)(function))


keep_rules = together(
    click.option("--keep-last", "last", metavar="N", type=int, help="Keep the N newest saves."),
    click.option("--keep-best", "best", metavar="METRIC", help="Keep the best step by this metric."),
    best_mode,
    click.option("--top", metavar="N", type=int, default=1, help="Keep the N best steps, not one."),
    click.option("--keep-every", "every", metavar="N", type=int, help="Keep the first save at or past each N steps."),
    click.option("--max-size", metavar="SIZE", help="Remove the oldest steps while over a size, such as '18 GB'."),
    click.option(
        "--keep-healthy/--no-keep-healthy",
        "healthy",
        default=True,
        help="Keep the newest step that is not suspect, as one with NaN is. On by default.",
    ),
)


def keep_from(rules: dict[str, Any]) -> Keep | None:
    """Returns the policy that the values of `keep_rules` state, or None if they have no rule."""
    if rules["best"] is None and (rules["top"], rules["best_mode"]) != (1, None):
        raise UsageError("--top and --best-mode go with --keep-best METRIC")
    return Keep(**rules) if any(rules[name] is not None for name in ("last", "best", "every", "max_size")) else None


def metrics_from(given: Sequence[str]) -> dict[str, float]:
    """Parses arguments of the form NAME=NUMBER."""
    metrics = {}
    for text in given:
        name, _, value = (part.strip() for part in text.rpartition("="))
        try:
            number = float(value)
        except ValueError:
            name = ""
        if not name:
            raise UsageError(f"write each metric as NAME=NUMBER, such as loss=0.25, not {text!r}")
        if name in metrics:
            raise UsageError(f"the metric {name!r} is given twice")
        metrics[name] = number
    return metrics


def are_swapped(store: str, other: str) -> bool:
    """Whether the other argument is a store, and STORE is none."""

    def is_store(folder: str) -> bool:
        return any(format_version(f"format/{name}") for name in glob("*", root_dir=f"{folder}/format"))

    return is_store(other) and not is_store(store)
