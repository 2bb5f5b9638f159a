"""Which steps a destination is owed. The training thread, the save's thread and the uploader's all ask."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from casckpt._format.record import Record
from casckpt._run.cadence import Cadence, Every
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, newest_healthy
from casckpt._store.history.history import History
from casckpt._store.history.retention import Keep, Policy, best_of, milestones, retained

Steps = dict[CheckpointId, Checkpoint]


class Backlog(ABC):
    """The local steps that one destination should have, and which of them it has got."""

    takes_last_save = True
    """Whether a job's last save goes there, so that `time_limit` has to allow for it."""

    def __init__(self, every: Every) -> None:
        self.changed = threading.Condition()
        """Guards all of it, and is notified of each change."""
        self.cadence = Cadence(every)
        self.cadence.since = -math.inf
        self.latest: Record | None = None
        """The last step that was offered."""
        self.wanted: Steps = {}
        self.sending: CheckpointId | None = None
        self._can_wait = set[CheckpointId]()
        """The wanted steps that start no push, and only go along with the next."""
        self._batch: Steps = {}
        """The steps of the push that is under way."""
        self._pushed: dict[CheckpointId, set[str]] = {}
        """The steps that have arrived, each with the digests of the tags that it had then."""

    @abstractmethod
    def offer(self, history: History, latest: Record, *, final: bool) -> None:
        """Updates what is wanted, after a save. A `final` step is due whatever the cadence."""

    @property
    def owed(self) -> Steps:
        """The wanted steps that have not arrived with all their tags, and those of the push that is under way."""
        with self.changed:
            unsent = {key: c for key, c in self.wanted.items() if not c.mark_digests <= self._pushed.get(key, set())}
            return self._batch | unsent

    @property
    def is_urgent(self) -> bool:
        """Whether a push should start without anyone waiting for it."""
        return not self._can_wait.issuperset(self.owed)

    def is_lasting(self, checkpoint: Checkpoint) -> bool:
        """Tells whether the destination is to keep that step for good, though the run itself is not."""
        return False

    def sparing(self, policy: Policy) -> Policy:
        """Returns the local store's policy, extended by the steps that this destination still needs."""
        with self.changed:
            owed = self.owed.keys()
            return policy._replace(owed={*policy.owed, *owed}, sending={*policy.sending, *(owed & {self.sending})})

    def begin(self) -> list[CheckpointId]:
        """Starts a push, and returns its steps."""
        with self.changed:
            self._batch = self.owed
            return list(self._batch)

    def postpone(self, key: CheckpointId) -> None:
        """Leaves a step of this push for the next."""
        with self.changed:
            self._batch.pop(key, None)

    def end(self, failed: Collection[CheckpointId] | None) -> None:
        """Ends the push. All its steps have arrived, other than those that `failed`. With None, none has."""
        with self.changed:
            if failed is not None:
                self._note_pushed(c for key, c in self._batch.items() if key not in failed)
            self._batch = {}
            self.sending = None

    def give_up(self, keys: Collection[CheckpointId] | None = None) -> list[Checkpoint]:
        """Stops wanting those steps, or else all. Returns the ones that were owed."""
        with self.changed:
            owed = self.owed
            gone = {*self.wanted, *owed} if keys is None else set(keys)
            self._forget(gone)
            self.changed.notify_all()
            return [owed[key] for key in sorted(gone & owed.keys())]

    def _forget(self, keys: set[CheckpointId]) -> None:
        for key in keys:
            self.wanted.pop(key, None)
            self._batch.pop(key, None)

    def _note_pushed(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._pushed |= {checkpoint.id: checkpoint.mark_digests for checkpoint in checkpoints}

    def _is_due(self, step: int) -> bool:
        if self.cadence.last_step is None:
            self.cadence.last_step = min(0, step - 1)
        return not self.cadence.is_set or self.cadence.is_due(step)


class RemoteBacklog(Backlog):
    """A remote is owed every step that its policy keeps, the latest first.

    With a cadence it is owed only the newest step that fell due, and the tagged, milestone and best ones.
    """

    def __init__(self, every: Every, keep: Keep | None, run_keep: Keep | None) -> None:
        """`keep` is the remote's policy. If that keeps everything, the run's names the milestone and best steps."""
        super().__init__(every)
        self.is_final = False
        """Whether the last step that was offered is the job's last."""
        self.arrears = set[CheckpointId]()
        """The older steps that are wanted only because the remote's policy keeps them. They go last."""
        self.held: list[CheckpointId] = []
        """The steps that the remote had when its scores were last fetched, oldest first."""
        self._claimed = set[CheckpointId]()
        """Of those, the ones that a follower was evaluating."""
        self._keep, self._run_keep = keep, run_keep
        self._last_due: CheckpointId | None = None
        self._milestones_and_best = set[CheckpointId]()
        self._kept: list[Checkpoint] = []
        """The local steps that the remote's policy keeps, pushed or not. With a cadence, none."""

    def offer(self, history: History, latest: Record, *, final: bool) -> None:
        def is_ours(checkpoint: Checkpoint) -> bool:
            # A rounded copy that was pulled must not push an exact step out of another remote.
            return checkpoint.seen_by(latest) and checkpoint.copies[0].name.variant == "w"

        rules = self._keep or self._run_keep
        candidates = history.standing if self._needs_line(latest, rules) else []
        line = [checkpoint for checkpoint in candidates if checkpoint.leads_to(latest) and is_ours(checkpoint)]
        kept = [] if self.cadence.is_set else self._kept_of(line, history, latest)
        best, pressing = best_of(line, rules, latest), milestones(line, rules)
        special = {checkpoint.id for checkpoint in best + pressing}
        if latest.suspect and (not rules or rules.healthy) and (healthy := newest_healthy(line)):
            pressing.append(healthy)  # The remote may have skipped it, for its cadence or its slowness.
        marked = list(filter(is_ours, history.marked))
        tagged = set(history.tags.values())
        with self.changed:
            if self._is_due(latest.step) or final or latest.step == self.cadence.last_step:
                self._last_due = (latest.sequence, latest.author)
                self.cadence.restart(latest.step)
            if self._last_due and (due := history.with_id(self._last_due)) and is_ours(due):
                pressing.append(due)
            # A step that lost its tag is sent only as an update to a copy that is there.
            pressing += [checkpoint for checkpoint in marked if checkpoint in tagged or checkpoint.id in self._pushed]
            self.wanted = {checkpoint.id: checkpoint for checkpoint in pressing + best}
            # A best step alone waits for the cadence, or every improvement would defeat it.
            self._can_wait = self.wanted.keys() - {checkpoint.id for checkpoint in pressing}
            self.latest, self.is_final = latest, final
            self._milestones_and_best, self._kept, self.arrears = special, kept, set()
            self._add_arrears()
            self.changed.notify_all()

    def _needs_line(self, latest: Record, rules: Keep | None) -> bool:
        """Tells whether an offer has to look at all the ancestors of the latest step, which may be very many."""
        return not self.cadence.is_set or bool(latest.best or latest.suspect or (rules and (rules.every or rules.best)))

    def _kept_of(self, line: list[Checkpoint], history: History, latest: Record) -> list[Checkpoint]:
        """Returns the steps of the line that the remote's policy keeps."""
        if not self._keep:
            return line
        if self._keep.max_size:  # Only the remote can tell what fits, and it has ruled on earlier jobs' steps.
            line = [checkpoint for checkpoint in line if checkpoint.author == latest.author]
        kept = retained(history, Policy(self._keep, latest))
        return [checkpoint for checkpoint in line if checkpoint in kept]

    def _add_arrears(self) -> None:
        missing = {c.id: c for c in self._kept if c.id not in self._pushed and c.id not in self.wanted}
        self.arrears.update(missing)
        self.wanted = self.wanted | missing

    def note_delivered(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Notes steps that the remote has from an earlier job, and that need no push."""
        with self.changed:
            self._note_pushed(checkpoints)

    def note_held(self, held: Iterable[Checkpoint], claimed: Iterable[Checkpoint]) -> None:
        """Notes the steps that the remote has, whose scores have been fetched, and those being evaluated there."""
        with self.changed:
            self.held = [checkpoint.id for checkpoint in held]
            self._claimed = {checkpoint.id for checkpoint in claimed}

    def owe_again(self, missing: Iterable[CheckpointId], *, was_emptied: bool) -> None:
        """Takes back that those steps have arrived, as they have gone from the remote."""
        with self.changed:
            if was_emptied:  # It may also want what it had passed over for a better step.
                lost = [*missing, *self._pushed]
            else:  # An ordinary step may have been removed on purpose.
                lost = [key for key in missing if key in self.wanted and key not in self.arrears]
            for key in lost:
                self._pushed.pop(key, None)
                self._batch.pop(key, None)
                self._can_wait.discard(key)
            self._add_arrears()

    def is_lasting(self, checkpoint: Checkpoint) -> bool:
        keep = self._keep
        keeps_all = not keep or (keep.last, keep.best, keep.every) == (None, None, None)
        with self.changed:
            is_kept = checkpoint.id in self.wanted and (keeps_all or checkpoint.id in self._milestones_and_best)
            return is_kept and keep != self._run_keep

    def sparing(self, policy: Policy) -> Policy:
        newest = (self._run_keep and self._run_keep.last) or 1
        with self.changed:
            policy = super().sparing(policy)
            return policy._replace(
                owed={*policy.owed, *self._claimed}, awaiting_eval={*policy.awaiting_eval, *self.held[-newest:]}
            )

    def begin(self) -> list[CheckpointId]:
        with self.changed:
            super().begin()
            if self.is_final:  # The job may be killed soon, so its last step waits for no older one.
                self._batch = {key: c for key, c in self._batch.items() if key not in self.arrears} or self._batch
            return list(self._batch)

    def _forget(self, keys: set[CheckpointId]) -> None:
        super()._forget(keys)
        self.arrears -= keys
        self._claimed -= keys
        self.held = [key for key in self.held if key not in keys]
        self._kept = [checkpoint for checkpoint in self._kept if checkpoint.id not in keys]
