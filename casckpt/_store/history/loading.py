"""Reads a checkpoint from whichever copy is intact."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError
from casckpt._format.contents import Contents, Fetcher, Tree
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
    from casckpt._files.states import holds_only_files, state_in_files
    from casckpt._state import build

    def use(contents: Contents, reader: Reader) -> Any:
        fetcher: Fetcher = reader
        # A state that was saved empty stays so, unless the files have tensors.
        if holds_only_files(contents) and (contents.tree is None or any(file.spans for file in contents.files)):
            contents, fetcher = state_in_files(contents, reader)
        return build((only.subset(contents) if only else contents).tree, fetcher)

    return read_any_copy(checkpoint, use)


def restore_files(checkpoint: Checkpoint, out: str | os.PathLike[str], overwrite: bool) -> Contents:
    from casckpt._files import restore

    def use(contents: Contents, reader: Reader) -> Contents:
        if not contents.files:
            raise NotFoundError(f"step {checkpoint.step} holds no files; to get its tensors, export or load it")
        restore(contents.files, reader, out, overwrite=overwrite)
        return contents

    return read_any_copy(checkpoint, use)


def save_with_torch(tree: Tree, fetcher: Fetcher, path: Path) -> None:
    try:
        from casckpt._state.frameworks.torch.files import save
    except ModuleNotFoundError as error:
        raise UsageError(f"the torch format needs torch ({error}); install it, or export as safetensors") from error
    from casckpt._state import build

    save(build(tree, fetcher), path)
