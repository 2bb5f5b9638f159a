"""Reads a checkpoint from whichever copy is intact."""

import os
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError
from casckpt._format.contents import Contents, Fetcher, Tree
from casckpt._format.rank_files import files_of_rank
from casckpt._format.selection import Selection
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.repo.cache import CachingReader, ChunkCache, reader_of
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo

if TYPE_CHECKING:
    from casckpt._state import Plan

T = TypeVar("T")

_ATTEMPTS = 5


def read_ref(
    repo: Repo, ref: resolver.Ref, run: str | None, only: Selection | None, read: Callable[[Checkpoint], T]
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


def read_any_copy(checkpoint: Checkpoint, use: Callable[[Contents, Reader], T], cache: ChunkCache | None = None) -> T:
    """Of the best variant alone: a rounded copy must not pass for an exact one that is damaged."""
    errors: list[CasckptError] = []
    for repo, name in checkpoint.variants[0]:
        try:
            return use(repo.contents(name), reader_of(repo, name, cache))
        except (DamagedError, NotFoundError) as error:
            errors.append(error)
    raise errors[0]


def load(checkpoint: Checkpoint, only: Selection | None, cache: ChunkCache | None = None) -> Any:
    from casckpt._files.states import holds_only_files, state_in_files
    from casckpt._state import build

    def use(contents: Contents, reader: Reader) -> Any:
        fetcher: Fetcher = reader
        # A state that was saved empty stays so, unless the files have tensors.
        if holds_only_files(contents) and (contents.tree is None or any(file.spans for file in contents.files)):
            contents, fetcher = state_in_files(contents, reader)
        return build((only.subset(contents) if only else contents).tree, fetcher)

    return read_any_copy(checkpoint, use, cache)


def fetch_for(
    state: MutableMapping[Any, Any], checkpoint: Checkpoint, only: Selection | None, cache: ChunkCache | None
) -> "Plan":
    """A plan that can be applied to `state` even if the store then goes away."""
    from casckpt._files.states import holds_only_files, state_in_files
    from casckpt._state import plan_restore

    def use(contents: Contents, reader: Reader) -> "Plan":
        fetcher: Fetcher = reader
        if holds_only_files(contents):
            contents, fetcher = state_in_files(contents, reader, state)
        plan = plan_restore(state, contents, only=only.patterns if only else None, is_resume=False)
        try:
            plan.fetch(fetcher, may_defer=cache is not None)
        except UsageError as error:
            raise UsageError(f"{error}{'' if cache else ', or stage it on a disk with Store(cache=FOLDER)'}") from None
        if plan.reads_again and not (isinstance(reader, CachingReader) and reader.can_read_again()):
            raise UsageError(
                f"step {checkpoint.step} fits neither in the free memory nor in the cache, so nothing was restored; "
                "give the cache more room, or load a part with only=..."
            )
        return plan

    return read_any_copy(checkpoint, use, cache)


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

    def use(contents: Contents, reader: Reader) -> Contents:
        if not contents.files:
            raise NotFoundError(f"step {checkpoint.step} holds no files; to get its tensors, export or load it")
        saved_ranks = checkpoint.record.ranks if checkpoint.record else 1
        restore(files_of_rank(contents.files, saved_ranks, rank, ranks), reader, out, overwrite=overwrite)
        return contents

    return read_any_copy(checkpoint, use, cache)


def save_with_torch(tree: Tree, fetcher: Fetcher, path: Path) -> None:
    try:
        from casckpt._state.frameworks.torch.files import save
    except ModuleNotFoundError as error:
        raise UsageError(f"the torch format needs torch ({error}); install it, or export as safetensors") from error
    from casckpt._state import build

    save(build(tree, fetcher), path)
