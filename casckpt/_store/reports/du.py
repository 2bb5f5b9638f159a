"""What a step holds, and what each step costs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from casckpt._base.display import Result
from casckpt._files.catalog import catalog
from casckpt._format.contents import Contents
from casckpt._format.pack import PackedChunk
from casckpt._store.gc.liveness import Liveness, stored_size
from casckpt._store.history.history import History
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.info import StepInfo, describe


@dataclass(frozen=True, repr=False)
class TensorInfo(Result):
    path: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    rounded_to: str | None
    """The narrower type that it is stored in, if it is not exact."""
    file: str | None


@dataclass(frozen=True, repr=False)
class FileInfo(Result):
    path: str
    size: int


@dataclass(frozen=True, repr=False)
class Shown(Result):
    info: StepInfo
    tensors: tuple[TensorInfo, ...]
    files: tuple[FileInfo, ...]


@dataclass(frozen=True, repr=False)
class StepUsage(Result):
    info: StepInfo
    needed_size: int
    """The stored bytes that it needs, shared or not."""
    freed_size: int
    """The stored bytes that no other step of any run needs."""


@dataclass(frozen=True, repr=False)
class Usage(Result):
    steps: tuple[StepUsage, ...]
    stored_size: int
    """Of the whole store, like `plain_size`."""
    plain_size: int


def shown(info: StepInfo, contents: Contents) -> Shown:
    tensors = (
        TensorInfo(e.path, e.tensor.dtype, e.shape, e.nbytes, e.rounded_to, e.file or None) for e in catalog(contents)
    )
    files = (FileInfo(file.path, file.size) for file in contents.files if file.rest)
    return Shown(info, tuple(tensors), tuple(files))


def step_usages(
    repo: Repository, liveness: Liveness, everything: Iterable[History], runs: Iterable[str]
) -> tuple[StepUsage, ...]:
    """Of the steps in `runs`. `liveness` is up to date."""
    histories = {history.run: history for history in everything}

    def needs(history: History) -> Iterable[set[PackedChunk]]:
        for checkpoint in history.checkpoints:
            yield liveness.entries_of(copy.name for copy in checkpoint.copies)

    users = Counter(entry for history in histories.values() for needed in needs(history) for entry in needed)
    usages = []
    for history in (histories[run] for run in runs if run in histories):
        infos = describe(history, history.checkpoints, repo)
        for checkpoint, info, needed in zip(history.checkpoints, infos, needs(history), strict=True):
            manifests = sum(copy.name.size for copy in checkpoint.copies)
            own = (entry for entry in needed if users[entry] == 1)
            usages.append(StepUsage(info, manifests + stored_size(needed), manifests + stored_size(own)))
    return tuple(usages)
