"""A `Run` whose steps are the entries of a trainer's folder, each under its own name."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from casckpt._base.errors import DamagedError, NotFoundError, UsageError
from casckpt._distributed.team import Restorers
from casckpt._files import Scan
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._run.resume import Resumer, Resumption
from casckpt._run.run import Run
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.history.checkpoints import Checkpoint, Copy, History
from casckpt._store.history.commit import Draft, clean_metrics
from casckpt._store.history.resolver import resolve
from casckpt._store.history.retention import best_rule
from casckpt._store.repo.repo import Repo
from casckpt._watch.stored_step import Stored


@dataclasses.dataclass
class _FolderResumption(Resumption):
    """Restores no state, and hands the chosen step to `take`, which may reject it as damaged."""

    take: Callable[[Stored], None]

    def plan(self, contents: Contents) -> None:
        super().plan(Contents({}, contents.files))

    def fetch(self, copy: Copy, disk: Repo | None = None) -> None:
        self.take(Stored.of(copy))
        super().fetch(copy, disk)


class _WatchersResumer(Resumer):
    """Goes on from a suspect step too, since the trainer does so whatever its watcher thinks of it."""

    def _fetch_newest_intact(self, history: History, may_start_over: bool) -> Record | None:
        latest = resolve(history, "latest")
        if latest.record and latest.record.suspect:
            with suppress(DamagedError):
                return self._fetcher.fetch(latest)
        return super()._fetch_newest_intact(history, may_start_over)


class MisnamedMetricError(UsageError):
    """Going on would rotate the best step out."""


class FolderRun(Run):
    rotated_out: frozenset[int] = frozenset()
    """The steps that its own saves have made the rules give up."""

    @property
    def folders(self) -> list[str]:
        """The store's own, and then those of the remotes."""
        return self._folders

    def begin(self, folder: str, take: Callable[[Stored], None], *, only_watches: bool) -> None:
        """Goes on from the newest step that `take` accepts, if there is any, as `resume` does.

        With `only_watches`, neither a silent remote nor a suspect step is in the way.
        """
        name, saver = self._name, self._saver
        asked = _FolderResumption({}, name, "latest", None, None, None, only_watches, False, saver, self._team, take)
        self._finder.other_places.append(os.path.abspath(folder))
        resumer = _WatchersResumer if only_watches else Resumer
        resumer(asked, self._finder, best_rule(self._keep), Restorers(asked)).resume()
        self._finder.close()

    def store(self, step: int, files: Scan, metrics: dict[str, float], tags: list[str], suspect: str | None) -> Stored:
        """Returns once the step is on disk and the store is rotated. The pushes go on in the background."""
        contents, metrics = Contents({}, files.files), clean_metrics(metrics)
        draft = Draft(step, contents, metrics, tags, files, self._precision, suspect=suspect)
        before = {checkpoint.step for checkpoint in self._history().checkpoints}
        self._saver.save(draft, final=False, sharded=False)
        own, history = self._saver.own, self._history()
        self.rotated_out = (self.rotated_out | before) - {checkpoint.step for checkpoint in history.checkpoints}
        if not (checkpoint := own and history.with_id((own.sequence, own.author))):
            raise NotFoundError(f"step {step} was removed from {self.folders[0]} as soon as it was saved")
        return Stored.of(checkpoint.open()[0])

    def check_best_metric(self, record: Record) -> None:
        """Refuses a step that gives the rule's metric under another name, unless a stored one has it."""
        for watch in self._best_metrics:
            objection = watch.objection(record.step, record.metrics)
            if objection and self._keep and not any(self._keep.best in c.metrics for c in self._history().checkpoints):
                raise MisnamedMetricError(f"{objection}. Here that option is --keep-best")

    def local(self, step: int) -> Stored | None:
        with suppress(NotFoundError, DamagedError):
            return Stored.of(resolve(self._history(), str(step)).open()[0])
        return None

    def newest_whole(self) -> Stored | None:
        return next((self.local(c.step) for c in reversed(self._history().standing) if not c.is_incomplete), None)

    def abandoned_by(self, head: Record) -> Iterator[Stored]:
        """The local steps that were given up by a rewind on the way to `head`."""
        for checkpoint in self._history().checkpoints:
            if checkpoint.seen_by(head) and not checkpoint.leads_to(head):
                with suppress(NotFoundError, DamagedError):
                    yield Stored.of(checkpoint.open()[0])

    def pull(self, ref: str) -> Stored:
        """The step in the local store, into which it is copied if only a remote has it."""
        local = self._saver.repo

        def copy_here(history: History, checkpoint: Checkpoint) -> Stored:
            if all(copy.repo is not local for copy in checkpoint.copies):
                copy_checkpoints([checkpoint], local, pulling=True)
            return Stored.of((self._history().with_id(checkpoint.id) or checkpoint).open()[0])

        return self._read(ref, copy_here)

    def _history(self) -> History:
        return History.listed(self._saver.repo, self._name)
