"""Writes what `torch.load` reads."""

from pathlib import Path

import torch

from casckpt._base import system


def save(value: object, path: Path) -> None:
    """Writes the value to a new file with `torch.save`, and syncs it."""
    # Given a file and not a path, torch lets an `OSError` through, so that a full disk is recognised.
    with open(path, "xb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            raise error.__context__ or error from None
        file.flush()
        system.sync_file(file.fileno())
