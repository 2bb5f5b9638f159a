"""Gives each node the files of a trainer's step that its ranks read, and not the shards of all the others.

A ZeRO rank reads only its own files. A rank of torch.distributed.checkpoint (DCP) mostly does, but what is replicated
lies in any one rank's file, and shards move if the mesh has changed. Those items are fetched when DCP asks for them.
"""

import bisect
import copy
import itertools
import math
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from casckpt._backends.urls import open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import NotFoundError
from casckpt._files import restore
from casckpt._format.contents import Fetcher, File, Span
from casckpt._run.finder import Finder, sources_of
from casckpt._run.push.remote import Location, Remotes, as_remotes
from casckpt._run.reading import RunReader
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step
from casckpt._store.history.resolver import resolve, split_ref
from casckpt._store.repo.repo import Repository

_DCP_FILE = re.compile(r"(?s).*/__(\d{1,9})_\d+\.distcp")
_ZERO_FILE = re.compile(r"(?s)(.*zero_pp_rank_)(\d{1,9})_mp_rank_00(_(?:optim|model)_states\.pt)")


@dataclass(frozen=True)
class NodeFiles:
    """Chooses a node's files. The default is for a node that serves all ranks."""

    ranks: int = 1
    elsewhere: frozenset[int] = frozenset()
    """The ranks for which another node restores."""
    zero_config: Any = None
    """DeepSpeed's, if the job has one."""

    def write(self, files: Sequence[File], fetcher: Fetcher, folder: Path) -> None:
        """Writes the node's share of the files. Another's that is in the folder may be stale, so it is written too."""
        writers = {file.path: int(name[1]) % self.ranks for file in files if (name := _DCP_FILE.fullmatch(file.path))}
        partitions = self._zero_writers(files)
        others = {path for path, rank in (writers | partitions).items() if rank in self.elsewhere}
        chosen = [file for file in files if file.path not in others or (folder / file.path).exists()]
        restore(chosen, fetcher, folder, overwrite=True)
        for path in others & partitions.keys():
            (folder / path).touch()  # DeepSpeed requires that they exist, but does not open them.

    def _zero_writers(self, files: Sequence[File]) -> dict[str, int]:
        """Only where there is a file for each rank: DeepSpeed numbers them by the data-parallel rank."""
        if not self.zero_config or self.zero_config.get("zero_optimization", {}).get("elastic_checkpoint"):
            return {}
        names = [name for file in files if (name := _ZERO_FILE.fullmatch(file.path))]
        series = Counter(name.group(1, 3) for name in names)
        return {name[0]: int(name[2]) for name in names if series[name.group(1, 3)] == self.ranks}

    def restore(self, reader: RunReader, ref: str, folder: Path) -> None:
        def write_step(history: History, checkpoint: Checkpoint) -> None:
            _, contents, chunks = open_step(checkpoint)
            if not contents.files:
                raise NotFoundError(f"step {checkpoint.step} holds no files, so it is not a trainer's")
            self.write(contents.files, chunks, folder)

        reader.read(ref, write_step)


def is_placeholder(path: Path) -> bool:
    """Whether it is the empty file that stands for another node's ZeRO partition, and so must never be stored."""
    return bool(_ZERO_FILE.fullmatch(path.name)) and not path.stat().st_size


class MissingItems:
    """Gives DCP's reader what it needs of the files that a node's folders lack.

    It only reads, so any rank may have one. A folder never holds part of a file, which could mislead another reader.
    """

    def __init__(self, path: Location, remotes: Remotes) -> None:
        self._path, self._remotes = path, as_remotes(remotes)
        _served.clear()  # An earlier training may have ended in an error, and this one may write the same folders.

    def serve(self, folders: dict[Path, list[str]]) -> None:
        """Serves these folders from now on, and no others. Each has refs, with their runs, for copies of its step."""
        _served.clear()
        for folder, refs in folders.items():
            _hook_into_dcp()
            _served[folder.resolve()] = partial(self._find, refs)

    def _find(self, refs: list[str], stack: ExitStack) -> Checkpoint:
        local = Repository(open_backend(self._path), thread_count(None))
        stack.callback(local.close)
        stack.callback((finder := Finder(local, sources_of(self._remotes, []), math.inf)).close)

        def find(ref: str) -> Checkpoint:
            run, within = split_ref(ref, "main")
            return finder.find(run, partial(resolve, ref=within), within)[1]

        for ref in refs[:-1]:
            with suppress(NotFoundError):
                return find(ref)
        return find(refs[-1])


_served: dict[Path, Callable[[ExitStack], Checkpoint]] = {}


@cache
def _hook_into_dcp() -> None:
    """The trainers make their own `FileSystemReader`, and take no other."""
    from torch.distributed.checkpoint import FileSystemReader

    read_data = FileSystemReader.read_data

    def read_with_missing_items(reader: Any, plan: Any, planner: Any) -> Any:
        with ExitStack() as stack:
            return read_data(_with_missing_items(reader, plan, stack), plan, planner)

    FileSystemReader.read_data = read_with_missing_items  # type: ignore[method-assign, assignment]


def _with_missing_items(reader: Any, plan: Any, stack: ExitStack) -> Any:
    """Returns a reader that finds all the items of the plan, until the stack is closed."""
    source = Path(str(reader.path)).resolve()
    if not (folder := next((folder for folder in _served if source.is_relative_to(folder)), None)):
        return reader
    places, by_file = dict(reader.storage_data), defaultdict[Path, dict[Any, Any]](dict)
    for item in plan.items:
        place = places[item.storage_index]
        by_file[source / place.relative_path][item.storage_index] = place
    missing = {path.relative_to(folder).as_posix(): wanted for path, wanted in by_file.items() if not path.exists()}
    if not missing:
        return reader
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".casckpt-", dir=folder)))
    _, contents, chunks = open_step(_served[folder](stack))
    excerpts = []
    for file in contents.files:
        if wanted := missing.get(file.path):
            excerpt, moved = _excerpt(file, [(place.offset, place.length) for place in wanted.values()])
            excerpts.append(excerpt)
            for index, place in wanted.items():
                places[index] = replace(place, relative_path=str(scratch / file.path), offset=moved(place.offset))
    restore(excerpts, chunks, scratch)
    reader = copy.copy(reader)
    reader.storage_data = places
    return reader


def _excerpt(file: File, ranges: list[tuple[int, int]]) -> tuple[File, Callable[[int], int]]:
    """Returns the file without the tensors outside these offsets and sizes, and what becomes of an offset in it."""
    ends = dict(sorted((offset, offset + size) for offset, size in ranges))
    starts, kept, dropped = list(ends), list[Span](), list[Span]()
    for span in file.spans:
        before = bisect.bisect_right(starts, span.offset)
        (kept if before and span.offset < ends[starts[before - 1]] else dropped).append(span)
    offsets = [span.offset for span in dropped]
    saved = [0, *itertools.accumulate(span.tensor.nbytes for span in dropped)]

    def moved(offset: int) -> int:
        return offset - saved[bisect.bisect_left(offsets, offset)]

    return replace(file, spans=[replace(span, offset=moved(span.offset)) for span in kept]), moved
