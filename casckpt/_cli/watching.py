"""Commands that keep the checkpoints of a trainer which knows nothing of casckpt."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import click

from casckpt._backends.urls import open_backend
from casckpt._base.errors import UsageError
from casckpt._cli import options
from casckpt._cli.output import note

if TYPE_CHECKING:
    from casckpt._base.events import Event
    from casckpt._watch.session import WatchSession


def _shared(command: Callable[..., None]) -> Callable[..., None]:
    return options.together(
        click.argument("folder"),
        options.store,
        click.option("--remote", "remotes", metavar="URL", multiple=True, help="Push each step there. Repeatable."),
        options.public,
        options.keep_rules,
        click.option(
            "--delete-originals", is_flag=True, help="Delete old checkpoints from FOLDER once they are verified."
        ),
        options.exclude,
        options.precision,
        options.run,
    )(command)


def _require_apart(folder: str, store: str, remotes: Sequence[str]) -> None:
    """Refuses a folder that is one of the stores. It has to come first, as opening the run makes the store."""
    stores = [open_backend(url).folder for url in (store, *remotes)]
    if os.path.realpath(folder) in (os.path.realpath(path) for path in stores if path):
        raise UsageError(f"{folder!r} is the store itself; keep the store in a folder of its own")
    if options.are_swapped(store, folder):
        raise UsageError(f"{folder!r} is a store; name the trainer's folder first, and the store second")


@contextmanager
def _session(
    folder: str,
    store: str,
    remotes: Sequence[str],
    public: bool,
    delete_originals: bool,
    exclude: Sequence[str],
    precision: Literal["compact"] | None,
    run: str | None,
    **rules: Any,
) -> Iterator["WatchSession"]:
    from casckpt._files.paths import absolute
    from casckpt._files.walk import Walk
    from casckpt._format.precision import parse_precision
    from casckpt._run.checkpointer import Checkpointer
    from casckpt._run.push.remote import Remote
    from casckpt._watch.folder import TrainerFolder
    from casckpt._watch.folder_run import FolderRun
    from casckpt._watch.session import WatchSession
    from casckpt._watch.watcher import Watcher

    last_saved = None

    def tell(event: "Event") -> None:
        """Prints pushes and removals. The watcher tells of saves and restores itself, and failures are warnings."""
        nonlocal last_saved
        if event.kind == "saved":
            last_saved = event.step
        # The latest step goes only where it has been saved again.
        elif event.kind == "pushed" or (event.kind == "removed" and event.step != last_saved):
            line = str(event)
            note(f"{line[0].upper()}{line[1:]}.")

    folder = absolute(folder).removesuffix(f"{os.sep}.")
    _require_apart(folder, store, remotes)
    keep, rounding = options.keep_from(rules), parse_precision(precision)
    targets = [Remote(url, public=public) for url in remotes]
    with Checkpointer(store, run or "main", keep=keep, remotes=targets, on_event=tell) as checkpointer:
        watched = TrainerFolder(folder, Walk(exclude, checkpointer.folders))
        yield WatchSession(Watcher(watched, FolderRun(checkpointer, folder, rounding), note, delete_originals))


@click.command()
@_shared
@click.option("--once", is_flag=True, help="Store what is there, push it, and exit.")
def watch(once: bool, **choices: Any) -> None:
    """Store and push the folder of a trainer that runs by itself.

    Each time that the trainer has written a checkpoint into FOLDER, the folder becomes a step. This can be
    stopped and started at any time. With no rule, every step is kept.

    \b
    Example:
      casckpt watch out ckpt --remote s3://bucket/ckpt --keep-last 2
    """
    with _session(**choices) as session:
        session.watch(once=once)


class _AroundACommand(click.Command):
    """Insists on `--` after STORE. Otherwise the trainer's options would be taken for ours, or its name for STORE."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        command = tuple(args[args.index("--") + 1 :]) if "--" in args else ()
        if command or not args or set(args) & set(ctx.help_option_names):
            rest = super().parse_args(ctx, args)
            if ctx.params["command"] == command:
                return rest
        raise click.UsageError("Give FOLDER and STORE, then --, and then the trainer's command.", ctx)


@click.command(cls=_AroundACommand)
@_shared
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(command: Sequence[str], **choices: Any) -> None:
    """Restore a trainer's folder, run it, and store its checkpoints.

    FOLDER is where the trainer writes, and it has to resume by itself from what it finds there. Signals are
    passed on to it, the folder's last state is pushed, and its exit code is returned.

    \b
    Example:
      casckpt run out ckpt --remote s3://bucket/ckpt --keep-last 2 -- python train.py
    """
    with _session(**choices) as session:
        code = session.run(command)
    raise click.exceptions.Exit(code)


COMMANDS = (watch, run)
