"""The thread behind a `Publish`."""

import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from casckpt._backends.base import is_valid_name
from casckpt._backends.retry import retrying
from casckpt._backends.urls import open_backend
from casckpt._base.errors import NotFoundError, TransientError, UsageError, warn_from_thread
from casckpt._files.export.exporter import upload, write_folder
from casckpt._files.export.jobs import Choice, Export, plan_export
from casckpt._files.output import remove_leftovers, staged
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._run.push.backlog import Backlog
from casckpt._run.push.delivery import Receipt
from casckpt._run.push.publish import Publish
from casckpt._run.push.pusher import Pusher
from casckpt._run.push.remote import Remote
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, History, newest_healthy
from casckpt._store.history.loading import read_any_copy, save_with_torch
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo

_NOTE = "casckpt.json"


class _OneStep(Backlog):
    """Only one step can be on show, so each that falls due takes the place of the one before."""

    def __init__(self, publish: Publish) -> None:
        super().__init__(publish.every, None)
        self._tags = list(publish.tags)
        self._tagged: set[tuple[str, CheckpointId]] = set()
        self.follows_tags_alone = bool(self._tags) and not self._cadence.is_set

    def offer(self, history: History, own: Record, *, final: bool) -> None:
        tagged = {(tag, history.tags[tag].id) for tag in self._tags if tag in history.tags}
        # Where a suspect step is due, the last healthy one goes in its place.
        healthy = newest_healthy([c for c in history.standing if c.leads_to(own)]) if own.suspect else None
        with self.changed:
            cadence, due = self._cadence, [step for _, step in tagged - self._tagged]
            if cadence.last_step is None:
                cadence.last_step = min(0, own.step - 1)
            if not self.follows_tags_alone and (final or not cadence.is_set or cadence.is_due(own.step)):
                due.append(healthy.id if healthy else (own.sequence, own.author))
                cadence.restart(own.step)
            self.own, self._tagged = own, tagged
            # A rounded copy that was pulled must not replace the exact weights.
            fit = [c for c in map(history.with_id, due) if c and not c.is_suspect and c.copies[0].name.variant == "w"]
            if (
                chosen := max(fit, key=lambda checkpoint: checkpoint.id, default=None)
            ) and chosen.id not in self.wanted:
                self.wanted, self._pressing, self._pushed = {chosen.id: chosen}, {chosen.id}, {}
            self.changed.notify_all()


class Publisher(Pusher):
    """Pushes at a remote's pace and with its retries, to a place that is no store and that nothing resumes from."""

    def __init__(self, publish: Publish, run: str, local: Repo, stores: Sequence[Pusher]) -> None:
        super().__init__(Remote(publish.url_or_folder), run, None, local, backlog := _OneStep(publish))
        # One file, however large, is replaced at once. Of several shards, a reader could get old and new ones.
        self._choice = Choice(publish.only, publish.dtype, publish.format, shard_size=math.inf)
        self._backend, self._stores = self._repo.backend, stores
        if backlog.follows_tags_alone:
            self.durations.append(0)  # The last save has nothing to publish, so `time_limit` need not allow for it.

    def _look(self, delays: Sequence[float]) -> History:
        if not self._backend.folder:
            retrying(self._backend.check_writable, delays)
        return History(self.delivery.run)

    def _deliver(self, own: Record, recheck: bool) -> Receipt:
        receipt, owed = Receipt(), self.backlog.begin()
        history = History.listed(self.delivery.local, own.run)
        for checkpoint in map(history.with_id, owed):
            if not checkpoint:
                raise NotFoundError(f"a step was removed from {self.delivery.local.url} before it was published")
            self.backlog.sending = checkpoint
            with ExitStack() as views:
                if whole := self._on_a_remote(checkpoint, views) if checkpoint.in_parts else checkpoint:
                    receipt.sent |= read_any_copy(whole, partial(self._publish, checkpoint))
        return receipt

    def _on_a_remote(self, checkpoint: Checkpoint, views: ExitStack) -> Checkpoint | None:
        """A step in parts is whole only there, once it has been pushed."""
        copies = []
        for store in self._stores:
            store.await_step(checkpoint.id, lambda: False)
            view = views.enter_context(closing(Repo(open_backend(store.url), self._repo.threads)))
            there = History.listed(view, checkpoint.run).holding(None).with_id(checkpoint.id)
            copies += there.copies if there else []
        if copies:
            return Checkpoint(copies)
        if any(checkpoint.id in store.backlog.owed for store in self._stores):
            raise TransientError(f"step {checkpoint.step} is spread over the nodes, and no remote has it yet")
        if checkpoint.id in self.backlog.wanted:
            warn_from_thread(
                f"step {checkpoint.step} is not published, as it is spread over the nodes and no remote takes it; "
                "give the Publish a cadence that a remote has too"
            )
        return None

    def _publish(self, checkpoint: Checkpoint, contents: Contents, reader: Reader) -> bool:
        """Returns whether the place lacked it."""
        choice, started = self._choice, time.monotonic()
        self.meter.reset()
        job = plan_export(contents, reader, choice, save_with_torch)
        metrics = checkpoint.metrics
        note = {
            **{"run": checkpoint.run, "step": checkpoint.step, "ref": checkpoint.label},
            "metrics": {name: value if math.isfinite(value) else None for name, value in metrics.items()},
            **{"only": choice.only, "dtype": choice.dtype, "files": job.result.files},
        }
        title = ", ".join(
            [f"Publish step {checkpoint.step}", *(f"{name}={value:.5g}" for name, value in metrics.items())]
        )

        def work() -> bool:
            if (earlier := self._repo.retrying(self._read_note)) == note:
                return False
            self._replace(job, earlier)
            self._write_note(note)
            self._repo.announce("pushed", checkpoint.step, job.result.tensor_size, started)
            job.warn_of_overflows()
            return True

        return self._repo.transact(title, work)

    def _replace(self, job: Export, earlier: dict[str, Any]) -> None:
        backend, files = self._backend, job.result.files
        listed = earlier.get("files")
        ours = (
            [name for name in listed if isinstance(name, str) and "/" not in name] if isinstance(listed, list) else []
        )
        if backend.has_transactions:
            # Deleting a file, even in the commit that brings its successor, is what has it purged.
            backend.delete(list(filter(is_valid_name, ours)))
        elif files[0] not in ours:
            # Without a history, weights that someone else put here would be gone for good.
            if self._has(files[0]):
                raise UsageError(
                    f"{self.url} has a {files[0]} that casckpt did not publish; move it, or use another place"
                )
            self._write_note({"step": None, "files": [*ours, *files]})
        job.refuse_rival(lambda name: name not in ours and self._has(name), self.url)
        if backend.folder:
            remove_leftovers(backend.folder)
            write_folder(job, backend.folder, overwrite=True)
        else:
            upload(job, backend)
        if stale := [name for name in ours if name not in files and is_valid_name(name)]:
            self._repo.retrying(partial(backend.delete, stale))

    def _has(self, name: str) -> bool:
        if folder := self._backend.folder:
            return os.path.lexists(os.path.join(folder, name))
        return self._repo.retrying(partial(self._backend.has_file, name))

    def _read_note(self) -> dict[str, Any]:
        with suppress(NotFoundError, ValueError, TypeError, RecursionError):
            return dict(json.loads(self._backend.get(_NOTE)))
        return {}

    def _write_note(self, note: dict[str, Any]) -> None:
        folder = self._backend.folder
        with staged(folder, [_NOTE], overwrite=True) if folder else TemporaryDirectory(prefix="casckpt-") as scratch:
            Path(scratch, _NOTE).write_text(json.dumps(note, indent=2) + "\n")
            if not folder:
                self._repo.retrying(partial(self._backend.upload_file, _NOTE, Path(scratch, _NOTE)))
