"""Reads a checkpoint from whichever copy is intact."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._format.contents import Contents, Fetcher, Tree
from casckpt._format.rank_files import files_of_rank
from casckpt._format.selection import Selection
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.repo.cache import ChunkCache
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository

T = TypeVar("T")

_ATTEMPTS = 5


class OpenStep(NamedTuple):
    """A checkpoint whose manifest has been read."""

    copy: Copy
    contents: Contents
    reader: ChunkReader


def read_ref(
    repo: Repository, ref: resolver.Ref, run: str | None, only: Selection | None, read: Callable[[Checkpoint], T]
) -> T:
    """Reads the step that `ref` names. If that one is rotated away meanwhile, it resolves `ref` again."""
    history, ref = resolver.history_of(repo, ref, run)
    checkpoint = resolver.resolve_for_loading(history, ref, only)
    for _ in range(_ATTEMPTS - 1):
        try:
            return read(checkpoint)
        except NotFoundError as error:
            tried = checkpoint.copies
            try:
                checkpoint = resolver.resolve_for_loading(resolver.settled_history(repo, history.run), ref, only)
            except NotFoundError:
                raise error from None
            if set(checkpoint.copies) == set(tried):
                raise
    return read(checkpoint)


def open_step(checkpoint: Checkpoint, cache: ChunkCache | None = None) -> OpenStep:
    """Opens the first copy whose manifest can be read, with a reader that falls back on the others of its variant."""
    copy, contents = checkpoint.open()
    copies = checkpoint.variants[0]
    at = copies.index(copy)
    return OpenStep(copy, contents, ChunkReader(copies[at:] + copies[:at], cache))


def load(checkpoint: Checkpoint, only: Selection | None, cache: ChunkCache | None = None) -> Any:
    """Returns the saved tree in built-in containers, or for a step of files the state that they hold."""
    from casckpt._files.states import holds_only_files, state_in_files
    from casckpt._state import build

    _, contents, reader = open_step(checkpoint, cache)
    fetcher: Fetcher = reader
    # A state that was saved empty stays so, unless the files have tensors.
    if holds_only_files(contents) and (contents.tree is None or any(file.spans for file in contents.files)):
        contents, fetcher = state_in_files(contents, reader)
    return build((only.subset(contents) if only else contents).tree, fetcher)


def restore_files(
    checkpoint: Checkpoint,
    out: str | os.PathLike[str],
    overwrite: bool,
    cache: ChunkCache | None = None,
    *,
    rank: int = 0,
    ranks: int = 1,
) -> Contents:
    """Writes the files that this rank should get into the folder `out`, and returns the step's contents."""
    from casckpt._files import restore

    copy, contents, reader = open_step(checkpoint, cache)
    if not contents.files:
        raise NotFoundError(f"step {checkpoint.step} holds no files; to get its tensors, export or load it")
    saved_ranks = checkpoint.record.ranks if checkpoint.record else 1
    files = files_of_rank(contents.files, saved_ranks, rank, ranks)
    restore(files, reader, out, overwrite=overwrite, store=copy.repo.backend.folder)
    return contents


def save_with_torch(tree: Tree, fetcher: Fetcher, path: Path) -> None:
    """Writes the tree to a file, as `torch.save` would."""
    try:
        from casckpt._state.frameworks.torch.files import save
    except ModuleNotFoundError as error:
        raise UsageError(f"the torch format needs torch ({error}); install it, or export as safetensors") from error
    from casckpt._state import build

    save(build(tree, fetcher), path)
