"""The local store's thread: it commits each step, offers it to the pushers, and rotates."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from casckpt._base.errors import CasckptError, NoSpaceError, TransientError, as_casckpt_error, warn_from_thread
from casckpt._base.interpreter import call_at_exit, cancel_at_exit, prompt_gil
from casckpt._base.pool import Pool
from casckpt._distributed.team import PushStatus, Team
from casckpt._format.contents import Contents
from casckpt._format.record import Best, Record
from casckpt._run.progress import progress_bar
from casckpt._run.push.delivery import warn_if_diverged
from casckpt._run.push.pusher import Pusher
from casckpt._run.schedule import Schedule
from casckpt._state import Stager
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.parts import prune_parts
from casckpt._store.gc.prune import prune
from casckpt._store.gc.room import make_room
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, History
from casckpt._store.history.commit import Draft, Fill, Lineage
from casckpt._store.history.direction import settled
from casckpt._store.history.parts import parts_in
from casckpt._store.history.retention import Keep, Policy, awaiting_scores, being_evaluated, retained, rules_of
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.repo import Repo

LAST_PUSH_PATIENCE = 20.0
"""Seconds in which `close` starts another attempt at a remote that may come back."""
_LAST_COLLECTION_PATIENCE = 2.0


class Saver:
    """Its `repo` is the caller's to use between `drain` and the next `save`."""

    def __init__(
        self, repo: Repo, run: str, keep: Keep | None, pushers: Sequence[Pusher], team: Team, schedule: Schedule
    ) -> None:
        self.schedule = schedule
        """Its deadline bounds only the pushes: giving up a local save would help nobody."""
        self.repo, self.run, self.pushers, self._keep, self._team = repo, run, pushers, keep, team
        self.rules = rules_of(keep)
        self.stager = Stager(repo.workers)
        self.lineage: Lineage | None = None
        self.bases = Bases(keeps_everything=keep is None)
        self.own: Record | None = None
        """The newest step that this process answers for."""
        self._collector, self._history = Collector(repo), History(run)
        self._collector.expects_garbage = True  # A killed process may have left some.
        self._thread = Pool(1)
        self._writing: Future[None] | None = None
        self._step: int | None = None
        self._is_queued = self._is_parked = self._has_saved = self._must_offer = self._must_prune = False
        self._durations: deque[float] = deque(maxlen=5)
        self._last_status: PushStatus | None = None

    def start(self) -> None:
        """Also after `park`."""
        if self._is_parked:
            self.drain()
            self._must_offer = self._has_saved
        self._last_status = None
        self.repo.start()
        self.repo.events.start()
        self._thread.start()
        for pusher in self.pushers:
            pusher.start()
        call_at_exit(self._close_at_exit)
        self._is_parked = False

    def park(self) -> None:
        """Lets the saves and pushes end by themselves, and then the threads."""
        if not self._is_parked:
            self._is_parked = True
            self._thread.submit(self._wind_down)
            self._thread.close()

    def hand_over(self, heir: "Saver") -> None:
        """Waits for the saves. What the remotes that both have are still owed, the heir pushes."""
        self.park()
        self.drain()
        shared = [pusher for pusher in self.pushers if any(pusher.url == other.url for other in heir.pushers)]
        if any(pusher.backlog.owed for pusher in shared):
            heir.drain()
            heir.own = self.own
            heir.offer(final=True)
        for pusher in shared:
            pusher.backlog.give_up()
        if shared == list(self.pushers):
            cancel_at_exit(self._close_at_exit)

    def _wind_down(self) -> None:
        try:
            if self._has_saved:
                self.offer(final=True)
        finally:
            self._release()

    def _release(self) -> None:
        for pusher in self.pushers:
            pusher.park()
        self.stager.release()
        self.repo.close()

    def seconds_per_save(self) -> float | None:
        """The longest recent save with its pushes, or None until each has been timed."""
        own, *pushes = [list(timed) for timed in (self._durations, *(p.durations for p in self.pushers))]
        return max(own) + max(map(max, pushes), default=0) if own and all(pushes) else None

    def is_ending(self) -> bool:
        return self.schedule.is_ending(self.seconds_per_save)

    def require_directions(self, heads: Sequence[Record]) -> None:
        """Refuses a rule for the best step, the run's or a remote's, if it is not clear which end is best."""
        for rules in (self.rules, *(pusher.delivery.reduction.keep for pusher in self.pushers)):
            if rules and rules.best:
                settled(Best(rules.best, rules.best_mode or ""), heads)

    def prepare(self, nbytes: int, pinned: bool, replicated: int) -> None:
        self._thread.submit(self.stager.prepare, nbytes, pinned, replicated)

    def save(self, draft: Draft, *, final: bool, sharded: bool) -> None:
        """Only a snapshot is written in the background: after Ctrl-C, live tensors would be read as they change."""
        self._step = draft.step
        if draft.is_snapshot:
            # Recorded before it is queued, so that even after Ctrl-C the next save leaves its memory alone.
            self._is_queued, self._writing = False, Future()
            self._thread.submit(self._write_or_warn, draft, sharded, time.monotonic(), future=self._writing)
            self._is_queued = True
            self._thread.submit(self._tidy, final)
        else:
            self.drain()
            self._write(draft, sharded, time.monotonic())
            self._tidy(final)

    def await_write(self) -> None:
        """Waits until the snapshot's memory is free, and raises if it was not stored."""
        if not (writing := self._writing):
            return
        if not self._is_queued and writing.cancel():
            self._writing = None
            return
        error, self._writing = writing.exception(), None
        if isinstance(error, CasckptError):
            raise error
        if error:
            raise CasckptError(f"step {self._step} was not saved: {as_casckpt_error(error)}") from error

    def drain(self, deadline: float = math.inf) -> None:
        if not self._thread.wait_until_idle(None if deadline == math.inf else max(0.01, deadline - time.monotonic())):
            raise CasckptError(f"step {self._step} is still being saved to {self.repo.url}; wait longer")

    def offer(self, *, final: bool) -> None:
        if self.own and self.pushers:
            self._must_offer = True
            if final:  # Another process may have tagged a step since the last save.
                self.repo.refresh(packs=False, run=self.run)
            self._history = self._history.updated(self.repo)
            for pusher in self.pushers:
                pusher.backlog.offer(self._history, self.own, final=final)
                if final:
                    pusher.hurry()
        self._must_offer = False

    def push_status(self) -> PushStatus:
        """For any thread."""
        own, is_offered = self.own, not self._must_offer
        unfinished = [state for pusher in self.pushers if pusher.required and (state := pusher.unfinished())]
        done = own.sequence if own and is_offered and not unfinished else 0
        return self._last_status or PushStatus(done, *max(unfinished, default=("", 0)))

    def raise_objections(self, step: int, *, is_offline: bool) -> None:
        """After a save: raises what a remote has against training on."""
        for pusher in self.pushers:
            if pusher.was_never_writable and not is_offline:
                self.drain()
            if failure := pusher.objection_to_save(is_offline=is_offline):
                raise type(failure)(f"step {step} is saved locally, but a push to {pusher.url} failed: {failure}")

    def wait(self, deadline: float = math.inf, *, final: bool = False) -> None:
        """Pushes are awaited even after a local failure; the first error is raised, naming all."""
        self.drain(deadline)
        errors: list[CasckptError] = []
        is_last = final and self._has_saved and not self._is_parked
        steps: list[Callable[[], None]] = [self.await_write]
        steps += [partial(self.offer, final=is_last)] if is_last or self._must_offer else []
        # At the end the other ranks hear the outcome from rank 0.
        steps += [] if final else [partial(self._team.await_pushes, deadline)]
        for step in steps:
            try:
                step()
            except CasckptError as error:
                errors.append(error)
        with progress_bar("Pushing", [pusher.meter for pusher in self.pushers]):
            errors += self._await_pushes(deadline, final, recheck=is_last)
        # A step that could not be offered is not owed to a remote yet, and must not be rotated away.
        if self._must_prune and not self._must_offer and not self._is_parked:
            try:
                self._prune(patience=max(0, min(_LAST_COLLECTION_PATIENCE * final, deadline - time.monotonic())))
            except CasckptError as error:
                errors.append(type(error)(f"old steps could not be rotated out of {self.repo.url}: {error}"))
        self.repo.events.flush(min(deadline, self.schedule.deadline))
        if errors:
            raise errors[0] if len(errors) == 1 else type(errors[0])("; ".join(map(str, errors)))

    def _await_pushes(self, deadline: float, final: bool, recheck: bool) -> list[CasckptError]:
        now, limit, errors = time.monotonic(), self.schedule.deadline if final else math.inf, []
        # A job that has outlived its limit was not bound by it, so there only silence ends the wait.
        is_late = limit <= now
        deadline = deadline if is_late else min(deadline, limit)
        for pusher, ticket in [(pusher, pusher.hurry(recheck)) for pusher in self.pushers]:
            is_patient = pusher.required and not is_late
            retry_until = min(now + LAST_PUSH_PATIENCE, deadline) if final and is_patient else 0
            failure = pusher.await_delivery(ticket, deadline, is_patient)
            while isinstance(failure, TransientError) and time.monotonic() < retry_until:
                time.sleep(max(0, min(failure.retry_after or 1, retry_until - time.monotonic())))
                failure = pusher.await_delivery(pusher.hurry(), deadline, is_patient)
            if recheck and not failure and not self.is_ending():
                failure = pusher.objection_to_end()
            if failure and pusher.required:
                errors.append(failure)
            elif failure:
                warn_from_thread(str(failure))
        return errors

    def close(self, deadline: float = math.inf) -> None:
        try:
            self.wait(deadline, final=True)
        finally:
            self.stop()

    def _close_at_exit(self) -> None:
        self.close()
        self.schedule.signal.finish()

    def stop(self) -> None:
        """Waits for nothing. A write that is still under way keeps its memory and its threads until it ends."""
        cancel_at_exit(self._close_at_exit)
        self._last_status = self.push_status()._replace(is_final=True)
        self._has_saved = False
        if not self._is_parked:
            self._is_parked = True
            if self._thread.wait_until_idle(0.1):
                self._release()
            else:
                self._thread.submit(self._release)
            self._thread.close()
        for pusher in self.pushers:
            pusher.backlog.give_up()
        self.repo.events.close()

    def _write_or_warn(self, draft: Draft, sharded: bool, started: float) -> None:
        try:
            with prompt_gil():
                self._write(draft, sharded, started)
        except CasckptError as error:
            warn_from_thread(str(error))
            raise

    def _write(self, draft: Draft, sharded: bool, started: float) -> None:
        try:
            self.bases.follow(self._team.save(draft, self.bases, sharded, partial(self._commit, draft)))
        except Exception as error:
            if not self._team.rank:
                self.repo.events.failed(draft.step, self.repo.url, started, "", error)
            raise
        finally:
            if draft.files:
                draft.files.close()
        self._durations.append(time.monotonic() - started)
        if self.own and not self._team.rank:
            self.repo.announce("saved", draft.step, self.own.added_size, started)

    def _commit(self, draft: Draft, fill: Fill) -> Contents:
        assert self.lineage
        draft.keep = self.rules
        had_garbage, self._collector.expects_garbage = self._collector.expects_garbage, True
        try:
            contents = self._commit_making_room(self.lineage, draft, fill)
        except CasckptError as error:
            with suppress(CasckptError):  # The save's own error is the one to report.
                prune(self._collector, self._history)
                self.prune_parts()
            raise type(error)(f"step {draft.step} was not saved, and earlier steps are intact: {error}") from error
        self._collector.expects_garbage = had_garbage
        self._must_offer = self._must_prune = self._has_saved = True
        self.own = self.lineage.last
        return contents

    def _commit_making_room(self, lineage: Lineage, draft: Draft, fill: Fill) -> Contents:
        """On a full disk, what the policy has given up goes first, and then, one by one, what only a remote wants."""
        last = lineage.last if lineage.last and lineage.last.run == self.run else None
        released: set[CheckpointId] | None = None
        while True:
            try:
                return lineage.commit(self.repo, draft, fill)
            except NoSpaceError:
                if released is None:
                    released = set()
                elif not last or not self._release_oldest(last, released):
                    raise
            self.make_room(last)

    def make_room(self, own: Record | None = None) -> None:
        """Without `own`, the step that training goes on from, no step is removed."""
        make_room(self._collector, self.run, self._policy(own) if own else None, self._give_up)
        with suppress(CasckptError):  # The write's own error is the one to report.
            self.prune_parts()

    def prune_parts(self, *, everywhere: bool = True) -> None:
        """A step in parts needs them for as long as it is here. Of a whole one they only help to push it."""

        def in_parts() -> set[CheckpointId]:
            return {c.id for c in self._history.updated(self.repo).checkpoints if c.in_parts}

        def wanted_elsewhere() -> set[CheckpointId]:
            newest = {checkpoint.id for checkpoint in self._history.updated(self.repo).checkpoints[-1:]}
            return in_parts().union(newest, *(pusher.backlog.owed for pusher in self.pushers))

        if (here := {c.id for c in parts_in(self.repo, self.run).checkpoints}) and not here <= (wanted := in_parts()):
            prune_parts(self._collector, self.run, wanted)
        if everywhere:
            self._team.prune_parts(wanted_elsewhere)

    def _release_oldest(self, own: Record, released: set[CheckpointId]) -> bool:
        """A slow remote gets the step first. Otherwise, with a disk that is always full, it might never get one."""
        history = self._history.updated(self.repo)
        kept = retained(history, Policy(self._keep, own, spares="all", heeds_claims=False))
        oldest = next((c for c in history.checkpoints if c not in kept and c.id not in released), None)
        if oldest:
            released.add(oldest.id)
            for pusher in self.pushers:
                if pusher.required:
                    pusher.await_step(oldest.id, self.is_ending)
            self._give_up(history, [oldest])
        return bool(oldest)

    def _tidy(self, final: bool) -> None:
        try:
            with prompt_gil():
                if self._must_offer:
                    self.offer(final=final)
                if self._must_prune:
                    self._prune()
        except Exception as error:  # `wait` and `close` try again, and raise.
            warn_from_thread(f"steps in {self.repo.url} could not be queued for pushing or rotated: {error}")

    def _prune(self, patience: float = 0) -> None:
        assert self.own
        policy, started = self._policy(self.own), time.monotonic()
        try:
            self._history = prune(self._collector, self._history, policy, report=self._give_up, patience=patience)
            self.prune_parts()
        except Exception as error:
            self.repo.events.failed(None, self.repo.url, started, "old steps were not rotated out: ", error)
            raise
        self._must_prune = (
            bool(policy.owed or awaiting_scores(self._history, self._keep, policy.on_show))
            or bool(being_evaluated(self._history))
            or self._collector.is_waiting
        )
        warn_if_diverged(self._history, self.own, self.repo.url)

    def _policy(self, own: Record) -> Policy:
        backlogs = [pusher.backlog for pusher in self.pushers]
        sending = {checkpoint.id for backlog in backlogs if (checkpoint := backlog.sending)}
        owed = {key for backlog in backlogs for key in backlog.owed}
        # After `owed`: a push notes what the remote holds before it strikes off what it sent.
        places = (self._keep and self._keep.last) or 1
        on_show = {key for backlog in backlogs for key in backlog.held[-places:]}
        claimed = {key for backlog in backlogs for key in backlog.claimed}
        return Policy(self._keep, own, owed | claimed, sending & owed, on_show, spares="all")

    def _give_up(self, history: History, going: list[Checkpoint]) -> None:
        """Before steps are removed. A required remote that is only slow first gets those that it is to keep."""
        for pusher in self.pushers:
            for checkpoint in going:
                if pusher.required and pusher.backlog.is_lasting(checkpoint):
                    pusher.await_step(checkpoint.id, self.is_ending)
            pusher.give_up(going)
