"""Gives torch.distributed.checkpoint (DCP) what it needs of the files that a node has not restored.

A rank of DCP mostly reads its own file. But what is replicated lies in any one rank's, and shards move if the mesh has
changed. Those items are fetched when DCP asks for them, into a scratch folder, since a part of a file in the
checkpoint's own folder could mislead another reader.
"""

import bisect
import copy
import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from casckpt._backends.urls import open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import NotFoundError
from casckpt._files import restore
from casckpt._format.contents import File, Span
from casckpt._run.finder import Finder, sources_of
from casckpt._run.publish.publish import Publish
from casckpt._run.push.remote import Location, Remote
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.loading import open_step
from casckpt._store.history.resolver import resolve, split_ref
from casckpt._store.repo.repo import Repository

_served: dict[Path, Callable[[ExitStack], Checkpoint]] = {}
"""For each folder, what finds the step that it was restored from."""


def serve_missing_items(
    folders: dict[Path, list[str]], store: Location = "", remotes: Sequence[Remote | Publish] = ()
) -> None:
    """Serves these folders from now on, and no others. Each has refs, with their runs, for copies of its step.

    It only reads the store and its remotes, so any rank may call it.
    """
    _served.clear()
    for folder, refs in folders.items():
        _hook_into_dcp()
        _served[folder.resolve()] = partial(_find_step, store, remotes, refs)


def _find_step(store: Location, remotes: Sequence[Remote | Publish], refs: list[str], stack: ExitStack) -> Checkpoint:
    """Returns the step of the first ref that is found. It can be read until the stack is closed."""
    local = stack.enter_context(closing(Repository(open_backend(store), thread_count(None))))
    finder = stack.enter_context(closing(Finder(local, sources_of(remotes, []), math.inf)))

    def find(ref: str) -> Checkpoint:
        run, within = split_ref(ref, "main")
        return finder.find(run, partial(resolve, ref=within), within)[1]

    for ref in refs[:-1]:
        with suppress(NotFoundError):
            return find(ref)
    return find(refs[-1])


@cache
def _hook_into_dcp() -> None:
    """Patches DCP's `FileSystemReader`, once, since the trainers make their own and take no other."""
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
    places = dict(reader.storage_data)
    by_file = defaultdict[Path, dict[Any, Any]](dict)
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
    starts = list(ends)

    def is_wanted(span: Span) -> bool:
        before = bisect.bisect_right(starts, span.offset)
        return before > 0 and span.offset < ends[starts[before - 1]]

    dropped = [span for span in file.spans if not is_wanted(span)]
    offsets = [span.offset for span in dropped]
    dropped_before = [0, *itertools.accumulate(span.tensor.nbytes for span in dropped)]

    def moved(offset: int) -> int:
        return offset - dropped_before[bisect.bisect_left(offsets, offset)]

    kept = [replace(span, offset=moved(span.offset)) for span in file.spans if is_wanted(span)]
    return replace(file, spans=kept), moved
