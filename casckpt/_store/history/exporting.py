"""Chooses the steps of an export, and reads them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from casckpt._base.errors import CasckptError
from casckpt._files.export import Exported, ExportOptions, ExportSource
from casckpt._files.export.jobs import Export, plan_export
from casckpt._format.contents import Contents
from casckpt._format.selection import Selection
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.health import LAST_GOOD_STEP
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step, save_with_torch
from casckpt._store.history.packed_arrays import with_arrays_unpacked
from casckpt._store.history.resolver import Ref
from casckpt._store.repo.cache import ChunkCache
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository


def steps_to_export(
    repo: Repository, ref: Ref, average: Ref | Iterable[Ref] | None, run: str | None, only: Selection | None
) -> list[Checkpoint]:
    """Resolves `ref` and the refs to average it with. A step counts once, however many refs name it."""
    average = () if average is None else average
    others = average if isinstance(average, Iterable) and not isinstance(average, str) else [average]
    # Each run is listed once, so that `latest` and `latest~1` agree while training goes on.
    listed: dict[str, History] = {}
    found: dict[object, Checkpoint] = {}
    for given in (ref, *others):
        name, within = resolver.split_ref(given, resolver.run_name(run))
        if name not in listed:
            listed[name], _ = resolver.history_of(repo, given, run)
        checkpoint = resolver.resolve_for_loading(listed[name], within, only)
        found.setdefault((checkpoint.run, checkpoint.id), checkpoint)
    return list(found.values())


def export_steps(
    checkpoints: Sequence[Checkpoint], write: Callable[[list[ExportSource]], Exported], cache: ChunkCache | None
) -> Exported:
    """Opens the steps for `write`. Only the first goes through the cache, in which they would displace each other."""
    for checkpoint in checkpoints:
        if len(checkpoints) > 1 and checkpoint.record and (problem := checkpoint.record.suspect):
            raise CasckptError(
                f"cannot average: {_label(checkpoint)} is suspect: {problem}; leave it out. {LAST_GOOD_STEP}"
            )
    sources: list[ExportSource] = []
    for checkpoint in checkpoints:
        _, contents, reader = open_step(checkpoint, None if sources else cache)
        reader.read_ahead = max(2, reader.read_ahead // len(checkpoints))
        sources.append(_source(_label(checkpoint), contents, reader))
    return write(sources)


def plan_step(contents: Contents, reader: ChunkReader, choice: ExportOptions) -> Export:
    """Plans the export of one step, for a caller that writes the files itself."""
    return plan_export(_source("the step", contents, reader), choice, save_with_torch)


def _source(label: str, contents: Contents, reader: ChunkReader) -> ExportSource:
    return ExportSource(label, contents, reader, partial(with_arrays_unpacked, contents, reader))


def _label(checkpoint: Checkpoint) -> str:
    return f"step {checkpoint.step} of run {checkpoint.run!r}"
