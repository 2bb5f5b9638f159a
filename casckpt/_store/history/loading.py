"""Reads a checkpoint from whichever copy is intact."""

import os
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UnreachableError, UsageError
from casckpt._format.contents import Contents, Fetcher, Tree
from casckpt._format.rank_files import files_of_rank
from casckpt._format.selection import Selection
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.repo.cache import ChunkCache
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository

if TYPE_CHECKING:
    from casckpt._state import RestorePlan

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
    """Opens the first copy whose manifest can be read, with a reader that falls back on the others.

    Only the best variant counts: a rounded copy must not pass for an exact one that is damaged.
    """
    copies, errors = checkpoint.variants[0], list[CasckptError]()
    for at, copy in enumerate(copies):
        try:
            return OpenStep(copy, copy.repo.contents(copy.name), ChunkReader(copies[at:] + copies[:at], cache))
        except UnreachableError as error:
            errors.insert(0, error)  # It comes first, as that store may have the step intact.
        except (DamagedError, NotFoundError) as error:
            errors.append(error)
    raise errors[0]


def load(checkpoint: Checkpoint, only: Selection | None, cache: ChunkCache | None = None) -> Any:
    from casckpt._files.states import holds_only_files, state_in_files
    from casckpt._state import build

    _, contents, reader = open_step(checkpoint, cache)
    fetcher: Fetcher = reader
    # A state that was saved empty stays so, unless the files have tensors.
    if holds_only_files(contents) and (contents.tree is None or any(file.spans for file in contents.files)):
        contents, fetcher = state_in_files(contents, reader)
    return build((only.subset(contents) if only else contents).tree, fetcher)


def fetch_for(
    state: MutableMapping[Any, Any],
    checkpoint: Checkpoint,
    only: Selection | None,
    cache: ChunkCache | None,
    opened: OpenStep | None = None,
) -> "RestorePlan":
    """Reads the step, and returns a plan that can be applied to `state` even if the store then goes away."""
    from casckpt._files.states import holds_only_files, state_in_files
    from casckpt._format.casting import OutOfRangeError
    from casckpt._state import plan_restore

    _, contents, reader = opened or open_step(checkpoint, cache)
    fetcher: Fetcher = reader
    if holds_only_files(contents):
        contents, fetcher = state_in_files(contents, reader, state)
    plan = plan_restore(state, contents, only=only.patterns if only else None, is_resume=False, casts=True)
    try:
        plan.fetch(fetcher, may_defer=cache is not None, reused=cache.memory if cache else None)
    except OutOfRangeError:
        raise
    except UsageError as error:
        raise UsageError(f"{error}{'' if cache else ', or stage it on a disk with Store(cache=FOLDER)'}") from None
    if plan.reads_again and not (reader.cache and reader.cache.can_read_again()):
        raise UsageError(
            f"step {checkpoint.step} fits neither in the free memory nor in the cache, so nothing was restored; "
            "give the cache more room, or load a part with only=..."
        )
    return plan


def restore_files(
    checkpoint: Checkpoint,
    out: str | os.PathLike[str],
    overwrite: bool,
    cache: ChunkCache | None = None,
    *,
    rank: int = 0,
    ranks: int = 1,
) -> Contents:
    from casckpt._files import restore

    copy, contents, reader = open_step(checkpoint, cache)
    if not contents.files:
        raise NotFoundError(f"step {checkpoint.step} holds no files; to get its tensors, export or load it")
    saved_ranks = checkpoint.record.ranks if checkpoint.record else 1
    files = files_of_rank(contents.files, saved_ranks, rank, ranks)
    restore(files, reader, out, overwrite=overwrite, store=copy.repo.backend.folder)
    return contents


def save_with_torch(tree: Tree, fetcher: Fetcher, path: Path) -> None:
    try:
        from casckpt._state.frameworks.torch.files import save
    except ModuleNotFoundError as error:
        raise UsageError(f"the torch format needs torch ({error}); install it, or export as safetensors") from error
    from casckpt._state import build

    save(build(tree, fetcher), path)
