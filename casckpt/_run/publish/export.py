"""The destination behind a `Publish`, and the rule for whose step may replace the published one."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from casckpt._backends.retry import retrying
from casckpt._backends.urls import open_backend
from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, NotFoundError, TransientError, UsageError, warn_from_thread
from casckpt._files.export import ExportOptions
from casckpt._files.export.jobs import Export
from casckpt._format.names import short_hash
from casckpt._format.record import Record
from casckpt._run.publish.backlog import PublishBacklog
from casckpt._run.publish.note import Note, PublishedStep
from casckpt._run.publish.place import OccupiedError, PublishPlace
from casckpt._run.publish.publish import Publish
from casckpt._run.push.destination import Destination, Receipt
from casckpt._run.push.sync import RemoteSync
from casckpt._run.push.uploader import Uploader
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.exporting import plan_step
from casckpt._store.history.history import History
from casckpt._store.history.loading import OpenStep, open_step
from casckpt._store.repo.repo import Repository

_USUAL_WEIGHTS = {"safetensors": "model.safetensors", "peft": "adapter_model.safetensors", "torch": "pytorch_model.bin"}


class PublishExport(Destination):
    """A place for plain files, which is no store and which nothing resumes from. A push is an export."""

    backlog: PublishBacklog

    def __init__(self, publish: Publish, run: str, local: Repository, stores: Mapping[RemoteSync, Uploader]) -> None:
        super().__init__(publish.url_or_folder, run, local)
        self.backlog = PublishBacklog(publish)
        # One file, however large, is replaced at once. Of several shards, a reader could get old and new ones.
        self._choice = ExportOptions(publish.only, publish.dtype, publish.format, shard_size=math.inf)
        self._overwrite = publish.overwrite
        self._place = PublishPlace(self.remote)
        self._stores = {sync: uploader for sync, uploader in stores.items() if not sync.reduction.only}
        """The run's remotes that take whole steps."""
        self._note = Note()
        """The place's note, as it was last read."""
        self._start: Record | None = None
        """The step that this process went on from. In a fork, it is another run's."""
        self.may_stop_training = publish.required  # Until it has published or objected.
        self._foreign_weights: OccupiedError | None = None

    def go_on_from(self, start: Record | None, known: History, *, is_resume: bool) -> None:
        self._start, published = start, self._note.published
        # A fork takes its parent's place at once, as its later starts no longer know where it came from.
        self.backlog.is_due_at_once = start is not None and start.run != self.run and published is not None
        # After a resume that found no step, the script may yet fork from the published one.
        may_fork = not start and published is not None and published.run != self.run
        if is_resume and not may_fork and (error := self.objection()):
            self._foreign_weights = None
            raise error

    def note_objection_raised(self) -> None:
        self.may_stop_training = False

    def objection(self) -> OccupiedError | None:
        """Returns why this run may not publish there. A place that is slow to answer has its say at a later save."""
        if not self.may_stop_training:
            return None
        return self._refusal(self._note.published, self.backlog.latest or self._start) or self._foreign_weights

    def _refusal(self, published: PublishedStep | None, own: Record | None) -> OccupiedError | None:
        if not published or self._may_replace(published, own) or self._is_own_line(published, own):
            return None
        return OccupiedError(
            f"{self.url} has step {published.step} of run {published.run!r}, which this run does not descend from; "
            "resume from a remote that has that run, publish to another place, or replace it for good with "
            "Publish(..., overwrite=True)"
        )

    def _may_replace(self, published: PublishedStep, own: Record | None) -> bool:
        """Tells whether `own`, this run's latest step, descends from the published one or has leave to replace it."""
        if self._overwrite:
            return True
        if published.run == self.run or (own and own.run == self.run and published.is_of(own)):
            return own is not None and published.leads_to(own)
        if not (start := self._start):
            return False
        return published.leads_to(start) or (start.parent is not None and published.leads_to_parent(start.parent))

    def _is_own_line(self, published: PublishedStep, own: Record | None) -> bool:
        """Tells whether this run published it and then went back: by a rewind, or as a kill took unpushed steps."""
        is_unpushed = any(short_hash(store.url) in published.unpushed_to for store in self._stores)
        is_lost_start = published.run == self.run and is_unpushed
        return is_lost_start or (own is not None and own.run == self.run and published.shares_start_with(own))

    def objection_to_end(self) -> CasckptError | None:
        own = self.backlog.latest
        if self.backlog.lacks_best and not self.backlog.takes_last_save and not self.backlog.wanted:
            return UsageError(
                f"nothing was published to {self.url}, as run {self.run!r} has no best step; "
                "name a metric with Keep(best=METRIC), and give it to `save`"
            )
        published = self._note.published
        if self.backlog.postponed_until is not None and own and published and published.is_abandoned_by(own):
            return UsageError(
                f"run {self.run!r} went back and has ended at step {own.step}, so {self.url} still has the abandoned "
                f"step {published.step}; to replace it for good, start again with Publish(..., overwrite=True)"
            )
        return None

    def check_access(self, retry_delays: Sequence[float]) -> None:
        if not self.remote.backend.folder:
            retrying(self.remote.backend.check_writable, retry_delays)
        self._note = note = retrying(self._place.read_note, retry_delays)
        try:
            if not note.is_torn:
                self._place.require_own(_USUAL_WEIGHTS[self._choice.format], note)
        except OccupiedError as error:
            self._foreign_weights = error

    def push(self, latest: Record, recheck: bool) -> Receipt:
        receipt = Receipt()
        owed = self.backlog.begin()
        history = History.listed(self.local, latest.run)
        for checkpoint in map(history.with_id, owed):
            if not checkpoint:
                raise NotFoundError(f"a step was removed from {self.local.url} before it was published")
            self.backlog.sending = checkpoint.id
            with ExitStack() as views:
                whole = self._on_a_remote(checkpoint, views) if checkpoint.in_parts else checkpoint
                if whole:
                    receipt.sent |= self._publish(history, checkpoint, open_step(whole))
            self.may_stop_training = False
        return receipt

    def _on_a_remote(self, checkpoint: Checkpoint, views: ExitStack) -> Checkpoint | None:
        """Returns the remotes' copies of a step in parts, which is whole only there, once it has been pushed."""
        if not self._stores:
            raise UsageError(
                f"step {checkpoint.step} is spread over the nodes, so it can be published only from a remote that "
                "takes whole steps; add one"
            )
        copies = []
        for store, uploader in self._stores.items():
            uploader.await_step(checkpoint.id, lambda: False)
            view = views.enter_context(closing(Repository(open_backend(store.url), self.remote.threads)))
            view.other_view = store.remote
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

    def _publish(self, history: History, checkpoint: Checkpoint, step: OpenStep) -> bool:
        """Exports a step to the place, unless it is there or may not go there yet. Returns whether it did."""
        started = clock.monotonic()
        self.remote.meter.reset()
        job = plan_step(step.contents, step.reader, self._choice)
        fields = self._describe(checkpoint, job)
        metrics = (f"{name}={value:.5g}" for name, value in checkpoint.metrics.items())

        def work() -> bool:
            self._note = note = self.remote.retrying(self._place.read_note)
            is_there = "pending" not in note.fields and fields.items() <= note.fields.items()
            if is_there or (note.published and self._stays(note.published, checkpoint, history)):
                return False
            if note.is_torn and (self._start or self._overwrite):
                # That there is a note shows that casckpt publishes here, though not the hashes of its files.
                note = replace(note, unhashed=set(job.result.files))
            self._place.remove_leftovers()
            self._place.replace(job, fields | self._remotes_without_steps(), note)
            self.remote.announce("pushed", checkpoint.step, job.result.tensor_size, started)
            return True

        return self.remote.transact(", ".join([f"Publish step {checkpoint.step}", *metrics]), work)

    def _stays(self, published: PublishedStep, checkpoint: Checkpoint, history: History) -> bool:
        """Tells whether the published step stays for now, in place of `checkpoint`. Raises if it does so for good."""
        own = self.backlog.latest
        assert own
        was_waiting = self.backlog.postponed_until is not None
        if refusal := self._refusal(published, own):
            raise refusal
        if not self._may_replace(published, own) and self.backlog.postpone_until(published.step):
            if not was_waiting:
                warn_from_thread(
                    f"{self.url} has step {published.step}, which is ahead of this run; nothing is published until "
                    "training is there again, unless with Publish(..., overwrite=True)"
                )
            return True
        if self.backlog.due_as_best != checkpoint.id or not own.best or published.is_abandoned_by(own):
            return False
        # After a start on an empty disk, the best step here need not be the run's.
        is_here = history.with_id((published.sequence or 0, published.author))
        return not is_here and self._is_own_line(published, own) and published.beats(checkpoint.metrics, own.best)

    def _describe(self, checkpoint: Checkpoint, job: Export) -> dict[str, Any]:
        """Returns the fields of its note."""
        return {
            "run": checkpoint.run,
            "step": checkpoint.step,
            "ref": checkpoint.label,
            "metrics": {name: value if math.isfinite(value) else None for name, value in checkpoint.metrics.items()},
            "only": self._choice.only,
            "dtype": self._choice.dtype,
            "files": job.result.files,
            "sequence": checkpoint.sequence,
            "author": checkpoint.author,
            "earlier_authors": list(checkpoint.record.seen) if checkpoint.record else [],
        }

    def _remotes_without_steps(self) -> dict[str, list[str]]:
        """Returns the note's field for a run that no remote has yet. After a kill it starts afresh, and may publish."""
        if not self._stores or any(store.backlog.held for store in self._stores):
            return {}
        return {"unpushed_to": [short_hash(store.url) for store in self._stores]}
