"""Finds a checkpoint by its ref, and reads it from whichever copy is intact."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError
from casckpt._format.contents import Contents
from casckpt._format.record import Best
from casckpt._format.selection import Selection
from casckpt._store.history import Checkpoint, History
from casckpt._store.info import StepInfo, describe
from casckpt._store.reader import Reader
from casckpt._store.repo import Repo

T = TypeVar("T")


def resolve_holding(history: History, ref: str, only: Selection | None, best: Best | None = None) -> Checkpoint:
    """Like `History.resolve`, where a partial copy counts only if it holds all of `only`."""
    try:
        return history.holding(only).resolve(ref, best)
    except NotFoundError:
        partial = history.resolve(ref, best)
        held = partial.record.only if partial.record else None
        raise NotFoundError(
            f"step {partial.step} of run {history.run!r} is only a partial copy in {partial.copies[0].repo.url}, "
            f"which cannot stand in for a whole checkpoint; pass only={held!r} to take what it holds"
        ) from None


def read_any_copy(checkpoint: Checkpoint, use: Callable[[Contents, Reader], T]) -> T:
    """Of the best variant alone: a rounded copy must not pass for an exact one that is damaged."""
    errors: list[CasckptError] = []
    for repo, name in checkpoint.twins:
        try:
            return use(repo.contents(name), Reader(repo, name))
        except (DamagedError, NotFoundError) as error:
            errors.append(error)
    raise errors[0]


def load(checkpoint: Checkpoint, only: Selection | None, rank: int | None = None) -> Any:
    from casckpt._state import build

    def use(contents: Contents, reader: Reader) -> Any:
        if contents.tree is None and contents.files:
            raise NotFoundError(f"step {checkpoint.step} holds only files; restore or export them")
        return build((only.subset(contents) if only else contents).tree, reader, rank=rank)

    return read_any_copy(checkpoint, use)


def restore_files(checkpoint: Checkpoint, out: Any, overwrite: bool) -> None:
    from casckpt._files import restore

    def use(contents: Contents, reader: Reader) -> None:
        if not contents.files:
            raise NotFoundError(f"step {checkpoint.step} holds no files; to get its tensors, export or load it")
        restore(contents.files, reader, out, overwrite=overwrite)

    read_any_copy(checkpoint, use)


def full_info(history: History, checkpoint: Checkpoint, home: Repo) -> StepInfo:
    same = [other for other in history.checkpoints if other.id == checkpoint.id]
    config = read_any_copy(checkpoint, lambda contents, reader: contents.config)
    return replace(describe(history, same, home)[0], config=config)
