"""A run whose steps are the entries of a trainer's folder, each under its own name."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._files import Scan
from casckpt._format.contents import Blob, Contents
from casckpt._format.record import Record
from casckpt._format.tables import Extent
from casckpt._run.best_metric import MisnamedMetricError
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.resume import ResumeRequest
from casckpt._run.snapshot import Snapshot
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.history.commit import Draft, clean_metrics
from casckpt._store.history.history import History
from casckpt._store.history.resolver import resolve
from casckpt._store.repo.repo import Repository
from casckpt._watch.stored_step import Stored


class _FolderTarget:
    """Restores no state, and hands the chosen step to `take`, which may reject it as damaged."""

    def __init__(self, request: ResumeRequest, take: Callable[[Stored], None]) -> None:
        self.request, self._take = request, take
        self.restored: Contents | None = None

    def plan(self, contents: Contents) -> None:
        self._files = Contents({}, contents.files)

    def missing_extents(self) -> list[Extent]:
        return []

    def needed_blobs(self) -> list[Blob]:
        return []

    def fetch(self, copy: Copy, disk: Repository | None = None) -> None:
        self._take(Stored.of(copy))

    def apply(self) -> None:
        self.restored = self._files


class FolderRun:
    """Stores and reads the steps of a watched folder, through a `Checkpointer`."""

    def __init__(self, checkpointer: Checkpointer, precision: dict[str, str]) -> None:
        self._checkpointer, self._precision = checkpointer, precision
        self.folders = checkpointer.folders
        """The store's own, and then those of the remotes."""
        self.rotated_out: frozenset[int] = frozenset()
        """The steps that its own saves have made the rules give up."""
        self._misnamed: MisnamedMetricError | None = None

    def begin(self, folder: str, take: Callable[[Stored], None], *, only_watches: bool) -> None:
        """Goes on from the newest step that `take` accepts, if there is any, as `resume` does.

        With `only_watches`, neither a silent remote nor a suspect step is in the way: the trainer goes on anyway.
        """
        request = ResumeRequest(self._checkpointer.run, offline=only_watches, takes_suspect=only_watches)
        self._checkpointer.finder.other_places.append(os.path.abspath(folder))
        self._checkpointer.resume(lambda: _FolderTarget(request, take))

    def store(self, step: int, files: Scan, metrics: dict[str, float], tags: list[str], suspect: str | None) -> Stored:
        """Returns once the step is on disk and the store is rotated. The pushes go on in the background."""
        contents, metrics = Contents({}, files.files), clean_metrics(metrics)
        draft = Draft(step, contents, metrics, tags, files, self._precision, suspect=suspect)
        before = {checkpoint.step for checkpoint in self._history().checkpoints}
        refusal = self._checkpointer.save(lambda: Snapshot(draft))
        # A remote's objection does not stop the watching. It comes again from `close`.
        self._misnamed = refusal if isinstance(refusal, MisnamedMetricError) else None
        own, history = self._checkpointer.latest, self._history()
        self.rotated_out = (self.rotated_out | before) - {checkpoint.step for checkpoint in history.checkpoints}
        if not (checkpoint := own and history.with_id((own.sequence, own.author))):
            raise NotFoundError(f"step {step} was removed from {self.folders[0]} as soon as it was saved")
        return Stored.of(checkpoint.open()[0])

    def check_best_metric(self) -> None:
        """Refuses a last step that gave the rule's metric under another name, unless a stored one has it."""
        keep = self._checkpointer.keep
        if self._misnamed and keep and not any(keep.best in c.metrics for c in self._history().checkpoints):
            raise MisnamedMetricError(f"{self._misnamed}. Here that option is --keep-best")

    def close(self) -> None:
        self._checkpointer.close()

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
        local = self._checkpointer.repo

        def copy_here(history: History, checkpoint: Checkpoint) -> Stored:
            if all(copy.repo is not local for copy in checkpoint.copies):
                copy_checkpoints([checkpoint], local, pulling=True)
            return Stored.of((self._history().with_id(checkpoint.id) or checkpoint).open()[0])

        return self._checkpointer.read(ref, copy_here)

    def _history(self) -> History:
        return History.listed(self._checkpointer.repo, self._checkpointer.run)
