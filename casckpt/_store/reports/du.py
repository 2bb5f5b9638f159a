"""What `show` and `du` return: what a step holds, and what each step costs."""

from collections import Counter
from dataclasses import dataclass

from casckpt._base.display import Result
from casckpt._files.catalog import catalog
from casckpt._format.contents import Contents
from casckpt._format.pack import PackedChunk
from casckpt._store.gc import requested
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.liveness import stored_size
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.reports.info import StepInfo, describe


@dataclass(frozen=True, repr=False)
class TensorInfo(Result):
    """One tensor of a step, and the file that it lies in, if any."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    rounded_to: str | None
    """The narrower type that it is stored in, if it is not exact."""
    file: str | None


@dataclass(frozen=True, repr=False)
class FileInfo(Result):
    """One file of a step."""

    path: str
    size: int


@dataclass(frozen=True, repr=False)
class Shown(Result):
    """A step's details, tensors and files."""

    info: StepInfo
    tensors: tuple[TensorInfo, ...]
    files: tuple[FileInfo, ...]


@dataclass(frozen=True, repr=False)
class StepUsage(Result):
    """What one step takes in its store."""

    info: StepInfo
    needed_size: int
    """The stored bytes that it needs, shared or not."""
    freed_size: int
    """The stored bytes that no other step of any run needs."""


@dataclass(frozen=True, repr=False)
class Usage(Result):
    """What each step takes, and the size of the whole store beside that of plain files."""

    steps: tuple[StepUsage, ...]
    stored_size: int
    plain_size: int


def shown(info: StepInfo, contents: Contents) -> Shown:
    tensors = (
        TensorInfo(e.path, e.tensor.dtype, e.shape, e.nbytes, e.rounded_to, e.file or None) for e in catalog(contents)
    )
    files = (FileInfo(file.path, file.size) for file in contents.files if file.rest)
    return Shown(info, tuple(tensors), tuple(files))


def measure_usage(collector: Collector, run: str | None) -> Usage:
    """Measures the steps of `run`, or of all runs. What they share is counted against the whole store."""
    repo = collector.repo
    everything = resolver.histories(repo, None)
    asked = everything if run is None else resolver.histories(repo, run)
    collector.look()

    def needs(checkpoint: Checkpoint) -> set[PackedChunk]:
        return collector.liveness.entries_of(copy.name for copy in checkpoint.copies)

    checkpoints = [checkpoint for history in everything.values() for checkpoint in history.checkpoints]
    users = Counter(entry for checkpoint in checkpoints for entry in needs(checkpoint))
    steps = []
    for history in (history for history in everything.values() if history.run in asked):
        for checkpoint, info in zip(history.checkpoints, describe(history, history.checkpoints, repo), strict=True):
            manifests = sum(copy.name.size for copy in checkpoint.copies)
            needed = needs(checkpoint)
            unshared = (entry for entry in needed if users[entry] == 1)
            steps.append(StepUsage(info, manifests + stored_size(needed), manifests + stored_size(unshared)))
    plain_size = sum(checkpoint.record.plain_size for checkpoint in checkpoints if checkpoint.record)
    return Usage(tuple(steps), requested.stored_size(repo), plain_size)
