"""The `casckpt` command."""

import click

from casckpt._cli import files, reports, sweeps, upkeep, watching
from casckpt._cli.errors import CommandGroup


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="casckpt")
def main() -> None:
    """A content-addressed store for training checkpoints.

    STORE is a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or hf://[datasets/|buckets/]OWNER/NAME.
    REF is a step, latest, latest~N, best, healthy or a tag; RUN:REF names another run's.

    \b
    Example:
      casckpt save ckpt out/checkpoint-500
      casckpt ls ckpt

    Exit codes: 1 failed, 2 wrong usage, 3 not found, 4 unreachable, 5 damaged, 6 no space.
    """


for command in (*files.COMMANDS, *watching.COMMANDS, *sweeps.COMMANDS, *reports.COMMANDS, *upkeep.COMMANDS):
    main.add_command(command)

__all__ = ["main"]
