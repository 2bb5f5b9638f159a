"""Rotates a run's local store, sparing the steps that a remote or an evaluator still needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, NoSpaceError, warn_from_thread
from casckpt._distributed.coordinator import Coordinator
from casckpt._format.record import Record
from casckpt._run.push.uploader import Uploader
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
        self, repo: Repository, run: str, keep: Keep | None, uploaders: Sequence[Uploader], coordinator: Coordinator
    ) -> None:
        self.keep = keep
        self.is_due = False
        """Whether a step was saved since the last prune, or one was spared for now."""
        self._repo, self._uploaders, self._coordinator = repo, uploaders, coordinator
        self._history = History(run)
        self._collector = Collector(repo)
        self._collector.expects_garbage = True  # A killed process may have left some.

    def history(self) -> History:
        """Returns the run's local steps, as of the last listing."""
        self._history = self._history.updated(self._repo)
        return self._history

    def prune(self, latest: Record, patience: float = 0) -> None:
        """Removes the steps that the policy gives up. Their space waits for other writers, `patience` seconds here."""
        started = clock.monotonic()
        policy = self._policy(latest)
        try:
            self._history = prune(self._collector, self._history, policy, report=self._release, patience=patience)
            self._prune_parts()
        except Exception as error:
            self._repo.events.failed(None, self._repo.url, started, "old steps were not rotated out: ", error)
            raise
        is_awaited = awaiting_scores(self._history, self.keep, policy.awaiting_eval) or being_evaluated(self._history)
        self.is_due = bool(policy.owed or is_awaited or self._collector.is_waiting)
        warn_if_diverged(self._history, latest, self._repo.url)

    def with_room(self, write: Callable[[], T], latest: Record | None) -> T:
        """Calls `write` on all ranks until it fits on the disk. If it fails, what it has put is freed.

        `latest` is the step that training goes on from, if that is this run's.
        """
        if self._coordinator.rank:
            return self._write_until_it_fits(write, latest)
        had_garbage = self._collector.expects_garbage
        self._collector.expects_garbage = True
        try:
            result = self._write_until_it_fits(write, latest)
        except CasckptError:
            with suppress(CasckptError):  # The write's own error is the one to report.
                prune(self._collector, self._history)
                self._prune_parts()
            raise
        self._collector.expects_garbage = had_garbage
        self.is_due = True
        return result

    def make_room(self, latest: Record | None = None) -> None:
        """Frees what it can. Without `latest`, the step that training goes on from, no step is removed."""
        make_room(self._collector, self._history.run, self._policy(latest) if latest else None, self._release)
        with suppress(CasckptError):  # The write's own error is the one to report.
            self._prune_parts()

    def _write_until_it_fits(self, write: Callable[[], T], latest: Record | None) -> T:
        rounds = self._free_in_rounds(latest)
        while True:
            try:
                return write()
            except NoSpaceError:
                if not self._coordinator.decide(lambda: next(rounds, False)):
                    raise

    def _free_in_rounds(self, latest: Record | None) -> Iterator[bool]:
        """Frees more space each time: first what the policy has given up, then a step that only a remote wants."""
        self.make_room(latest)
        yield True
        released = set[CheckpointId]()
        while latest:
            history = self.history()
            kept = retained(history, Policy(self.keep, latest, spares="all", heeds_claims=False))
            if not (oldest := next((c for c in history.checkpoints if c not in kept and c.id not in released), None)):
                return
            released.add(oldest.id)
            for uploader in self._uploaders:  # With a disk that is always full, a slow remote might never get a step.
                uploader.let_catch_up([oldest])
            self._release(history, [oldest])
            self.make_room(latest)
            yield True

    def _policy(self, latest: Record) -> Policy:
        policy = Policy(self.keep, latest, spares="all")
        for uploader in self._uploaders:
            policy = uploader.backlog.sparing(policy)
        return policy

    def _release(self, history: History, going: list[Checkpoint]) -> None:
        """Tells the uploaders of steps that are about to be removed."""
        for uploader in self._uploaders:
            uploader.release(going)

    def _prune_parts(self) -> None:
        """Has the other nodes remove their parts of the steps that have gone."""

        def wanted() -> set[CheckpointId]:
            checkpoints = self.history().checkpoints
            # Of a whole step, the nodes keep their parts as long as they may help to push it.
            kept = {c.id for c in checkpoints if c.in_parts or c is checkpoints[-1]}
            return kept.union(*(uploader.backlog.owed for uploader in self._uploaders))

        if len(self._repo.headers) > 1:  # Format 2 kept a node's parts in a second run.
            prune_companion_run(self._collector, self._history.run)
        self._coordinator.prune_parts(wanted)


def warn_if_diverged(history: History, latest: Record, url: str) -> None:
    """Warns of a second line of steps. Steps that only follow ours, as after a notebook cell ran again, are none."""
    if len(history.heads) > 1 and (foreign := history.unseen_by(latest)):
        warn_from_thread(
            f"another writer ({foreign[-1].author[:6]}) is also continuing run {history.run!r} in {url}; both "
            "histories are kept, and `resume` will ask which to take. Give each its own run name"
        )
