"""Rotates a run's local store, sparing the steps that a remote or an evaluator still needs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, NoSpaceError
from casckpt._distributed.coordinator import Coordinator
from casckpt._format.record import Record
from casckpt._run.push.sync import warn_if_diverged
from casckpt._run.push.uploads import Uploads
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.parts import prune_companion_run
from casckpt._store.gc.prune import prune
from casckpt._store.gc.room import make_room
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.history import History
from casckpt._store.history.retention import Keep, Policy, awaiting_scores, being_evaluated, retained
from casckpt._store.repo.repo import Repository

T = TypeVar("T")


class Rotation:
    """Applies a run's policy after each save, and makes room when the disk is full."""

    def __init__(
        self,
        repo: Repository,
        run: str,
        keep: Keep | None,
        uploads: Uploads,
        coordinator: Coordinator,
        is_ending: Callable[[], bool],
    ) -> None:
        """Once the job `is_ending`, no step waits for a slow remote."""
        self.keep = keep
        self.is_due = False
        """Whether a step was saved since the last prune, or one was spared for now."""
        self._repo, self._uploads, self._coordinator, self._is_ending = repo, uploads, coordinator, is_ending
        self._collector, self._history = Collector(repo), History(run)
        self._collector.expects_garbage = True  # A killed process may have left some.

    def history(self) -> History:
        """The run's local steps, as of the last listing."""
        self._history = self._history.updated(self._repo)
        return self._history

    def prune(self, latest: Record, patience: float = 0) -> None:
        policy, started = self._policy(latest), clock.monotonic()
        try:
            self._history = prune(self._collector, self._history, policy, report=self._give_up, patience=patience)
            self.prune_parts()
        except Exception as error:
            self._repo.events.failed(None, self._repo.url, started, "old steps were not rotated out: ", error)
            raise
        is_awaited = awaiting_scores(self._history, self.keep, policy.awaiting_eval) or being_evaluated(self._history)
        self.is_due = bool(policy.owed or is_awaited or self._collector.is_waiting)
        warn_if_diverged(self._history, latest, self._repo.url)

    def with_room(self, write: Callable[[], T], latest: Record | None) -> T:
        """Collective. Does `write`, while rank 0 makes room as needed. If it fails, what it has put is freed."""
        if self._coordinator.rank:
            return self._write_until_it_fits(write, latest)
        collector = self._collector
        had_garbage, collector.expects_garbage = collector.expects_garbage, True
        try:
            result = self._write_until_it_fits(write, latest)
        except CasckptError:
            with suppress(CasckptError):  # The write's own error is the one to report.
                prune(collector, self._history)
                self.prune_parts()
            raise
        collector.expects_garbage, self.is_due = had_garbage, True
        return result

    def _write_until_it_fits(self, write: Callable[[], T], latest: Record | None) -> T:
        """On a full disk, what the policy has given up goes first, and then, one by one, what only a remote wants."""
        released: set[CheckpointId] = set()

        def free_more(is_first: bool) -> bool:
            if is_worth_trying := is_first or bool(latest and self._release_oldest(latest, released)):
                self.make_room(latest)
            return is_worth_trying

        is_first = True
        while True:
            try:
                return write()
            except NoSpaceError:
                if not self._coordinator.decide(partial(free_more, is_first)):
                    raise
            is_first = False

    def make_room(self, latest: Record | None = None) -> None:
        """Frees what it can. Without `latest`, the step that training goes on from, no step is removed."""
        make_room(self._collector, self._history.run, self._policy(latest) if latest else None, self._give_up)
        with suppress(CasckptError):  # The write's own error is the one to report.
            self.prune_parts()

    def prune_parts(self) -> None:
        """Has the other nodes remove their parts of the steps that have gone. Of a whole step, they help to push it."""

        def wanted() -> set[CheckpointId]:
            checkpoints = self.history().checkpoints
            kept = {c.id for c in checkpoints if c.in_parts or c is checkpoints[-1]}
            return kept.union(*(uploader.backlog.owed for uploader in self._uploads.active))

        prune_companion_run(self._collector, self._history.run)
        self._coordinator.prune_parts(wanted)

    def _release_oldest(self, latest: Record, released: set[CheckpointId]) -> bool:
        """Lets go of the oldest step that only a remote wants. Returns whether there was one.

        A slow remote gets it first. Otherwise, with a disk that is always full, it might never get a step.
        """
        history = self.history()
        kept = retained(history, Policy(self.keep, latest, spares="all", heeds_claims=False))
        oldest = next((c for c in history.checkpoints if c not in kept and c.id not in released), None)
        if oldest:
            released.add(oldest.id)
            for uploader in self._uploads.active:
                if uploader.required:
                    uploader.await_step(oldest.id, self._is_ending)
            self._give_up(history, [oldest])
        return bool(oldest)

    def _policy(self, latest: Record) -> Policy:
        backlogs = [uploader.backlog for uploader in self._uploads.active]
        sending = {checkpoint.id for backlog in backlogs if (checkpoint := backlog.sending)}
        owed = {key for backlog in backlogs for key in backlog.owed}
        # After `owed`: a push notes what the remote holds before it strikes off what it sent.
        places = (self.keep and self.keep.last) or 1
        awaiting_eval = {key for backlog in backlogs for key in backlog.held[-places:]}
        claimed = {key for backlog in backlogs for key in backlog.claimed}
        return Policy(self.keep, latest, owed | claimed, sending & owed, awaiting_eval, spares="all")

    def _give_up(self, history: History, going: list[Checkpoint]) -> None:
        """Tells the uploaders of steps that are about to go. A slow remote first gets those that it is to keep."""
        for uploader in self._uploads.active:
            for checkpoint in going:
                if uploader.required and uploader.backlog.is_lasting(checkpoint):
                    uploader.await_step(checkpoint.id, self._is_ending)
            uploader.give_up(going)
