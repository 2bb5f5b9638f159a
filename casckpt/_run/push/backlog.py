"""Which steps a remote is owed. The training thread, the saver and the remote's own thread all ask."""

import threading
from collections.abc import Collection, Iterable

from casckpt._format.record import Record
from casckpt._run.cadence import Cadence, Every
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, newest_healthy
from casckpt._store.history.history import History
from casckpt._store.history.retention import Keep, Policy, best_of, milestones, retained


class Backlog:
    def __init__(self, every: Every, keep: Keep | None, run_keep: Keep | None = None) -> None:
        """`keep` is the remote's policy. If that keeps everything, the run's says which steps are special."""
        self.changed = threading.Condition()
        """Guards all of it, and is notified of each change."""
        self.own: Record | None = None
        """The last step that was offered."""
        self.wanted: dict[CheckpointId, Checkpoint] = {}
        """The local steps that the remote should have."""
        self.arrears: dict[CheckpointId, Checkpoint] = {}
        """Of those, the older steps that are wanted only because the remote's policy keeps them. They go last."""
        self.takes_last_save = True
        """Whether a job's last save is pushed here, so that `time_limit` has to allow for it."""
        self.is_final = False
        """Whether the last step that was offered is the job's last."""
        self.sending: Checkpoint | None = None
        self.held: list[CheckpointId] = []
        """The steps that the remote had when its scores were last fetched, oldest first."""
        self.claimed: set[CheckpointId] = set()
        """Of those, the ones that a follower was evaluating."""
        self._policy, self._keep, self._cadence = keep, keep or run_keep, Cadence(every)
        self._has_own_policy = keep != run_keep
        self._kept: list[Checkpoint] = []
        """The local steps that the remote's policy keeps, pushed or not. With a cadence, none."""
        self.has_cadence = self._cadence.is_set
        self._cadence.since = -float("inf")
        self._ordinary: CheckpointId | None = None
        self._pressing: set[CheckpointId] = set()
        self._special: set[CheckpointId] = set()
        self._batch: dict[CheckpointId, Checkpoint] = {}
        self._pushed: dict[CheckpointId, set[str]] = {}
        """With the tags that each had then, by their hashes."""

    def resumed(self, step: int, held: Iterable[Checkpoint]) -> None:
        with self.changed:
            self._cadence.last_step = step
            self.note_held(held)

    def note_held(self, held: Iterable[Checkpoint]) -> None:
        with self.changed:
            self._pushed |= {checkpoint.id: checkpoint.mark_digests for checkpoint in held}

    def offer(self, history: History, own: Record, *, final: bool) -> None:
        """Updates what is owed, after each save: every step that the remote's policy keeps.

        With a cadence, only the newest due step, and the tagged, milestone and best ones.
        """

        def is_mine(checkpoint: Checkpoint) -> bool:
            # A rounded copy that was pulled must not push an exact step out of another remote.
            return checkpoint.seen_by(own) and checkpoint.copies[0].name.variant == "w"

        needs_line = own.best or own.suspect or (self._keep and (self._keep.every or self._keep.best))
        line = [c for c in history.standing if c.leads_to(own) and is_mine(c)] if needs_line else []
        marked = [checkpoint for checkpoint in history.checkpoints if checkpoint.mentions_tags and is_mine(checkpoint)]
        tagged, best = set(history.tags.values()), best_of(line, self._keep, own)
        # The remote may have skipped it, for its cadence or its slowness.
        healthy = newest_healthy(line) if own.suspect and (not self._keep or self._keep.healthy) else None
        kept = [] if self.has_cadence else [c for c in self._kept_by_policy(history, own) if is_mine(c)]
        with self.changed:
            cadence = self._cadence
            if cadence.last_step is None:
                cadence.last_step = min(0, own.step - 1)
            if final or own.step == cadence.last_step or not cadence.is_set or cadence.is_due(own.step):
                self._ordinary = (own.sequence, own.author)
                cadence.restart(own.step)
            self._special = {checkpoint.id for checkpoint in (*milestones(line, self._keep), *best)}
            # A step that lost its tag is sent only as an update to a copy that is there.
            pressing = [c for c in marked if c in tagged or c.id in self._pushed] + milestones(line, self._keep)
            ordinary = self._ordinary and history.with_id(self._ordinary)
            pressing += [ordinary] if ordinary and is_mine(ordinary) else []
            pressing += [healthy] if healthy else []
            # A best step alone waits for the cadence, or every improvement would defeat it.
            self._pressing = {checkpoint.id for checkpoint in pressing}
            self.own, self.wanted = own, {checkpoint.id: checkpoint for checkpoint in pressing + best}
            self._kept, self.is_final, self.arrears = kept, final, {}
            self._add_arrears()
            self.changed.notify_all()

    def _kept_by_policy(self, history: History, own: Record) -> list[Checkpoint]:
        line = [checkpoint for checkpoint in history.standing if checkpoint.leads_to(own)]
        if not self._policy:
            return line
        if self._policy.max_size:  # Only the remote can tell what fits, and it has ruled on earlier jobs' steps.
            line = [checkpoint for checkpoint in line if checkpoint.author == own.author]
        kept = retained(history, Policy(self._policy, own))
        return [checkpoint for checkpoint in line if checkpoint in kept]

    def _add_arrears(self) -> None:
        self.arrears |= {c.id: c for c in self._kept if c.id not in self._pushed and c.id not in self.wanted}
        self.wanted = self.wanted | self.arrears
        self._pressing.update(self.arrears)

    def is_lasting(self, checkpoint: Checkpoint) -> bool:
        """Whether the remote has a policy of its own, which keeps that step for more than being recent."""
        policy = self._policy
        keeps_all = not policy or (policy.last, policy.best, policy.every) == (None, None, None)
        with self.changed:
            is_kept = checkpoint.id in self.wanted and (keeps_all or checkpoint.id in self._special)
            return is_kept and self._has_own_policy

    @property
    def owed(self) -> dict[CheckpointId, Checkpoint]:
        """With those of the push that is under way."""
        with self.changed:
            unsent = {key: c for key, c in self.wanted.items() if not c.mark_digests <= self._pushed.get(key, set())}
            return self._batch | unsent

    @property
    def is_urgent(self) -> bool:
        return not self._pressing.isdisjoint(self.owed)

    def owe_again(self, missing: Iterable[CheckpointId], *, was_emptied: bool) -> None:
        """These steps were pushed, but have gone from the remote. An ordinary one may have been removed on purpose."""
        with self.changed:
            # An emptied remote may also want what it had passed over for a better step.
            for key in [*missing, *self._pushed] if was_emptied else missing:
                if not was_emptied and (key not in self.wanted or key in self.arrears):
                    continue
                self._pushed.pop(key, None)
                self._batch.pop(key, None)
                self._pressing.add(key)
            self._add_arrears()

    def begin(self) -> list[CheckpointId]:
        """Starts a push of all that is owed. The job may be killed soon after its last step, so that waits for none."""
        with self.changed:
            self._batch = self.owed
            if self.is_final:
                self._batch = {key: c for key, c in self._batch.items() if key not in self.arrears} or self._batch
            return list(self._batch)

    def postpone(self, key: CheckpointId) -> None:
        """Leaves a step of this push for the next."""
        with self.changed:
            self._batch.pop(key, None)

    def end(self, failed: Collection[CheckpointId] | None) -> None:
        """With None, the whole push failed."""
        with self.changed:
            if failed is not None:
                self._pushed |= {key: c.mark_digests for key, c in self._batch.items() if key not in failed}
            self._batch, self.sending = {}, None

    def give_up(self, ids: Iterable[CheckpointId] | None = None) -> list[Checkpoint]:
        """Forgets those steps, or else all. Returns the ones that were owed."""
        with self.changed:
            owed = self.owed
            ids = [*self.wanted, *owed] if ids is None else list(ids)
            self.held, self.claimed = sorted(set(self.held).difference(ids)), self.claimed.difference(ids)
            gone = set(ids)
            self._kept = [checkpoint for checkpoint in self._kept if checkpoint.id not in gone]
            for key in ids:
                self.wanted.pop(key, None)
                self.arrears.pop(key, None)
                self._batch.pop(key, None)
            self.changed.notify_all()
            return [owed[key] for key in ids if key in owed]
