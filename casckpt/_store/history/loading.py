"""Reads a checkpoint from whichever copy is intact."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError
from casckpt._format.contents import Contents
from casckpt._format.selection import Selection
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.repo.reader import Reader

T = TypeVar("T")


def read_any_copy(checkpoint: Checkpoint, use: Callable[[Contents, Reader], T]) -> T:
    """Of the best variant alone: a rounded copy must not pass for an exact one that is damaged."""
    errors: list[CasckptError] = []
    for repo, name in checkpoint.variants[0]:
        try:
            return use(repo.contents(name), Reader(repo, name))
        except (DamagedError, NotFoundError) as error:
            errors.append(error)
    raise errors[0]


def load(checkpoint: Checkpoint, only: Selection | None) -> Any:
    from casckpt._state import build

    def use(contents: Contents, reader: Reader) -> Any:
        if contents.tree is None and contents.files:
            raise NotFoundError(f"step {checkpoint.step} holds only files; restore or export them")
        return build((only.subset(contents) if only else contents).tree, reader)

    return read_any_copy(checkpoint, use)


def restore_files(checkpoint: Checkpoint, out: str | os.PathLike[str], overwrite: bool) -> None:
    from casckpt._files import restore

    def use(contents: Contents, reader: Reader) -> None:
        if not contents.files:
            raise NotFoundError(f"step {checkpoint.step} holds no files; to get its tensors, export or load it")
        restore(contents.files, reader, out, overwrite=overwrite)

    read_any_copy(checkpoint, use)
