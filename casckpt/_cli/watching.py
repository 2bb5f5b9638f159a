"""Commands that keep the checkpoints of a trainer which knows nothing of casckpt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import click

from casckpt._cli import options
from casckpt._cli.output import note

if TYPE_CHECKING:
    from casckpt._base.events import Event
    from casckpt._watch.session import Session


def _shared(command: Callable[..., None]) -> Callable[..., None]:
    return options.together(
        click.argument("folder"),
        options.store,
        click.option("--remote", "remotes", metavar="URL", multiple=True, help="Push each step there. Repeatable."),
        options.keep_rules,
        click.option(
            "--delete-originals", is_flag=True, help="Delete a checkpoint once it is verified and a newer one exists."
        ),
        options.precision,
        options.run,
    )(command)


def _tell(event: "Event") -> None:
    # The watcher tells of saves and restores by their files' names, and failures are warnings.
    if event.kind in ("pushed", "removed"):
        line = str(event)
        note(f"{line[0].upper()}{line[1:]}.")


@contextmanager
def _session(
    folder: str,
    store: str,
    remotes: Sequence[str],
    delete_originals: bool,
    precision: Literal["compact"] | None,
    run: str | None,
    **rules: Any,
) -> Iterator["Session"]:
    from casckpt._files.paths import absolute
    from casckpt._watch.folder_run import FolderRun
    from casckpt._watch.session import Session
    from casckpt._watch.watcher import Watcher

    keep, folder = options.keep_from(rules), absolute(folder)
    opened = FolderRun(
        store, run or "main", keep=keep, remotes=remotes, precision=precision, group=None, on_event=_tell
    )
    with opened:
        watcher = Watcher(folder, opened, note, keep.best if keep else None)
        yield Session(watcher, deletes_originals=delete_originals)


@click.command()
@_shared
@click.option("--once", is_flag=True, help="Store what is there, push it, and exit.")
def watch(once: bool, **choices: Any) -> None:
    """Store each checkpoint that another program writes into FOLDER.

    It can be stopped and started at any time. With no rule, every step is kept.

    \b
    Example:
      casckpt watch out ckpt --remote s3://bucket/ckpt --keep-last 2
    """
    with _session(**choices) as session:
        session.watch(once=once)


@click.command()
@_shared
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(command: Sequence[str], **choices: Any) -> None:
    """Restore the latest checkpoint into FOLDER, run a trainer, and watch it.

    The trainer has to resume by itself from what it finds in FOLDER. Signals are passed on to it, its last
    checkpoint is pushed, and its exit code is returned.

    \b
    Example:
      casckpt run out ckpt --remote s3://bucket/ckpt --keep-last 2 -- python train.py
    """
    with _session(**choices) as session:
        code = session.run(command)
    raise click.exceptions.Exit(code)


COMMANDS = (watch, run)
