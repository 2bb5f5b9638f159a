"""Which steps a remote is owed. The training thread, the saver and the remote's own thread all ask."""

import threading
from collections.abc import Collection, Iterable

from casckpt._format.record import Record
from casckpt._run.cadence import Cadence, Every
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, History, newest_healthy
from casckpt._store.history.retention import Keep, best_of, milestones


class Backlog:
    def __init__(self, every: Every, keep: Keep | None) -> None:
        self.changed = threading.Condition()
        """Guards all of it, and is notified of each change."""
        self.own: Record | None = None
        """The last step that was offered."""
        self.wanted: dict[CheckpointId, Checkpoint] = {}
        """The local steps that the remote should have."""
        self.sending: Checkpoint | None = None
        self.held: list[CheckpointId] = []
        """The steps that the remote had when its scores were last fetched, oldest first."""
        self._keep, self._cadence = keep, Cadence(every)
        self.has_cadence = self._cadence.is_set
        self._cadence.since = -float("inf")
        self._ordinary: CheckpointId | None = None
        self._pressing: set[CheckpointId] = set()
        self._batch: dict[CheckpointId, Checkpoint] = {}
        self._pushed: dict[CheckpointId, set[str]] = {}
        """With the tags that each had then, by their hashes."""

    def resumed(self, step: int, held: Iterable[Checkpoint]) -> None:
        with self.changed:
            self._cadence.last_step = step
            self._pushed |= {checkpoint.id: checkpoint.tag_hashes for checkpoint in held}

    def offer(self, history: History, own: Record, *, final: bool) -> None:
        """After each save. The newest due step replaces a waiting one; tagged, milestone and best steps stay."""

        def is_mine(checkpoint: Checkpoint) -> bool:
            # A rounded copy that was pulled must not push an exact step out of another remote.
            return checkpoint.seen_by(own) and checkpoint.copies[0].name.variant == "w"

        needs_line = own.best or own.suspect or (self._keep and (self._keep.every or self._keep.best))
        line = [c for c in history.standing if c.leads_to(own) and is_mine(c)] if needs_line else []
        marked = [checkpoint for checkpoint in history.checkpoints if checkpoint.mentions_tags and is_mine(checkpoint)]
        tagged, best = set(history.tags.values()), best_of(line, self._keep, own)
        # The remote may have skipped it, for its cadence or its slowness.
        healthy = newest_healthy(line) if own.suspect and (not self._keep or self._keep.healthy) else None
        with self.changed:
            cadence = self._cadence
            if cadence.last_step is None:
                cadence.last_step = min(0, own.step - 1)
            if final or own.step == cadence.last_step or not cadence.is_set or cadence.is_due(own.step):
                self._ordinary = (own.sequence, own.author)
                cadence.restart(own.step)
            # A step that lost its tag is sent only as an update to a copy that is there.
            pressing = [c for c in marked if c in tagged or c.id in self._pushed] + milestones(line, self._keep)
            ordinary = self._ordinary and history.with_id(self._ordinary)
            pressing += [ordinary] if ordinary and is_mine(ordinary) else []
            pressing += [healthy] if healthy else []
            # A best step alone waits for the cadence, or every improvement would defeat it.
            self._pressing = {checkpoint.id for checkpoint in pressing}
            self.own, self.wanted = own, {checkpoint.id: checkpoint for checkpoint in pressing + best}
            self.changed.notify_all()

    @property
    def owed(self) -> dict[CheckpointId, Checkpoint]:
        """With those of the push that is under way."""
        with self.changed:
            unsent = {key: c for key, c in self.wanted.items() if not c.tag_hashes <= self._pushed.get(key, set())}
            return self._batch | unsent

    @property
    def is_urgent(self) -> bool:
        return not self._pressing.isdisjoint(self.owed)

    def owe_again(self, missing: Iterable[CheckpointId]) -> None:
        """These steps were pushed, but have gone from the remote."""
        with self.changed:
            for key in missing:
                self._pushed.pop(key, None)
                self._batch.pop(key, None)
                self._pressing.add(key)

    def begin(self) -> list[CheckpointId]:
        """Starts a push of all that is owed."""
        with self.changed:
            self._batch = self.owed
            return list(self._batch)

    def end(self, failed: Collection[CheckpointId] | None) -> None:
        """With None, the whole push failed."""
        with self.changed:
            if failed is not None:
                self._pushed |= {key: c.tag_hashes for key, c in self._batch.items() if key not in failed}
            self._batch, self.sending = {}, None

    def give_up(self, ids: Iterable[CheckpointId] | None = None) -> list[Checkpoint]:
        """Forgets those steps, or else all. Returns the ones that were owed."""
        with self.changed:
            owed = self.owed
            ids = [*self.wanted, *owed] if ids is None else list(ids)
            self.held = sorted(set(self.held).difference(ids))
            for key in ids:
                self.wanted.pop(key, None)
                self._batch.pop(key, None)
            self.changed.notify_all()
            return [owed[key] for key in ids if key in owed]
