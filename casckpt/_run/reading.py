"""`RunReader`: reads a run's steps, from its own store or a remote, without resuming from them."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from casckpt._backends.urls import open_backend
from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._base.progress import progress_bar
from casckpt._format.record import Best
from casckpt._format.selection import Patterns, Selection
from casckpt._run.finder import Finder
from casckpt._run.pipeline import SavePipeline
from casckpt._run.push.remote import Location
from casckpt._store.history import loading
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.history import History
from casckpt._store.history.resolver import (
    Ref,
    require_healthy,
    resolve,
    resolve_for_loading,
    settled_history,
    split_ref,
)
from casckpt._store.history.retention import best_rule
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.info import StepInfo, describe_with_config

T = TypeVar("T")


class RunReader:
    """Reads once the saves under way have ended. It also works after `close`, and in a forked child."""

    def __init__(self, pipeline: SavePipeline, finder: Finder) -> None:
        self._pipeline, self._finder, self._pid = pipeline, finder, os.getpid()

    def load(self, ref: Ref, only: Patterns | None = None) -> Any:
        """Returns a step's tree, or those paths of it."""
        selection = None if only is None else Selection(only)
        choose = partial(resolve_for_loading, only=selection)
        return self.read(ref, lambda _, found: loading.load(found, selection), choose)

    def info(self, ref: Ref = "latest") -> StepInfo:
        """Returns a step's details."""
        return self.read(ref, lambda history, found: describe_with_config(history, found, self._pipeline.repo))

    def restore_files(self, out: Location, ref: Ref, *, overwrite: bool = False) -> None:
        """Writes this rank's files of a step into a folder."""
        rank, ranks = self._pipeline.coordinator.rank, self._pipeline.coordinator.size
        self.read(ref, lambda _, found: loading.restore_files(found, out, overwrite, rank=rank, ranks=ranks), _loadable)

    def steps(self) -> list[int]:
        """Returns the steps in the local store, oldest save first."""
        with self._stores() as finder:
            return [checkpoint.step for checkpoint in settled_history(finder.local, self._pipeline.run).standing]

    def read(self, ref: Ref, use: Callable[[History, Checkpoint], T], choose: Callable[..., Checkpoint] = resolve) -> T:
        """Finds a step in the local store or a remote, and returns what `use` makes of it."""
        pipeline = self._pipeline
        with self._stores() as finder:
            run, within = finder.run_and_ref(*split_ref(ref, pipeline.run))
            pick = partial(choose, ref=within, best=best_rule(pipeline.rotation.keep) if run == pipeline.run else None)
            # A step that this process saved needs no word from the remotes, which may be slow.
            if pipeline.latest and within != "best":
                with suppress(NotFoundError, DamagedError):
                    local = settled_history(finder.local, run)
                    if (checkpoint := pick(local)).author == pipeline.latest.author:
                        return use(local, checkpoint)
            return finder.passing_over_silence(partial(use, *finder.find(run, pick, within)))

    @contextmanager
    def _stores(self) -> Iterator[Finder]:
        """Gives a finder whose local store no other thread is using."""
        pipeline, finder, repo = self._pipeline, self._finder, self._pipeline.repo
        repo.events.refuse_reentry()
        if self._pid == os.getpid():
            pipeline.drain()
        else:
            # The fork may have come in the middle of a save, whose threads and half-made changes stayed behind.
            finder = Finder(Repository(open_backend(repo.url), repo.threads), finder.sources, math.inf)
        finder.local.meter.reset()
        try:
            with progress_bar("Reading", [] if pipeline.coordinator.rank else [finder.local.meter]):
                yield finder
        finally:
            finder.close()
            if pipeline.is_parked or finder is not self._finder:
                finder.local.close()


def _loadable(history: History, ref: str, best: Best | None) -> Checkpoint:
    return require_healthy(resolve(history, ref, best), ref)
