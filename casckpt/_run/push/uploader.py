"""`Uploader`, a destination's own thread: when to push, when to try again, and what to tell those who wait."""

import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import nullcontext

from casckpt._backends.retry import retrying
from casckpt._base.clock import clock
from casckpt._base.errors import (
    AccessError,
    CasckptError,
    NoSpaceError,
    TransientError,
    UnreachableError,
    UsageError,
    as_casckpt_error,
    warn_from_thread,
)
from casckpt._format.record import Record
from casckpt._run.push.destination import Destination
from casckpt._run.schedule import Schedule
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.resolver import some

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
_HOUR = 3600.0
# Fewer than usual, so that an outage shows while `Run` still waits to hear.
_PROBE_RETRIES = 2
_READ_ONLY_ADVICE = "it is only to be resumed from, pass Remote(url, read_only=True)"


class Uploader:
    """Delivers one destination's backlog in a thread of its own, with retries and within the service's rations.

    Its attempts are numbered. Whoever waits takes the last number as a ticket, and heeds only later failures.
    """

    def __init__(self, destination: Destination, schedule: Schedule, *, required: bool, strict: bool = False) -> None:
        self.destination, self.url, self.backlog = destination, destination.url, destination.backlog
        self.required, self._strict = required, strict
        self.probe: Future[CasckptError | None] = Future()
        """The outcome of the check, at the start, that the destination can be written."""
        self._repo, self._schedule, self._changed = destination.remote, schedule, self.backlog.changed
        self._is_running = self._is_parked = self._is_pushing = self._needs_recheck = False
        self._attempt = self._failed_attempt = 0
        self._hurried_ticket = -1
        self._attempted_at = clock.monotonic()
        self._error: CasckptError | None = None
        """Why the last attempt failed."""
        self._unreported: CasckptError | None = None
        """The same, until a caller has been told."""
        self._backoff = _FIRST_BACKOFF
        self._retry_at = 0.0
        self._pushed_at = deque[float](maxlen=100)
        self._push_seconds = deque[float](maxlen=5)
        self._lost_steps: list[int] = []
        if self.backlog.takes_last_save:
            schedule.allow_for_pushes(self._push_seconds)

    def start(self) -> None:
        """Starts the threads. It may be called again after `park`."""
        with self._changed:
            self._is_parked = False
            if not self._is_running:
                self._repo.start()
                self.destination.local.workers.start()
                threading.Thread(target=self._work, name="casckpt-push", daemon=True).start()
                self._is_running = True

    def park(self) -> None:
        """Lets the threads end once nothing is owed."""
        with self._changed:
            self._is_parked = True
            self._needs_recheck = False
            self._changed.notify_all()

    # Waiting for it.

    def hurry(self, recheck: bool = False) -> int:
        """Asks for attempts without a pause, until nothing is owed or one fails. Returns a ticket to wait with."""
        with self._changed:
            if self._is_running and self.backlog.latest and (recheck or self.destination.trouble):
                self._needs_recheck = True
            self._hurried_ticket = self._attempt if self._has_work() else -1
            self._changed.notify_all()
            return self._attempt

    def await_delivery(self, ticket: int, deadline: float, *, is_patient: bool) -> CasckptError | None:
        """Waits until nothing is owed, or returns what prevents that. Without patience, silence ends the wait."""
        started = clock.monotonic()
        with self._changed:
            while (is_busy := self._is_pushing or self._has_work()) and self._failed_attempt <= ticket:
                left = min(deadline, math.inf if is_patient else self._silent_from()) - clock.monotonic()
                if left <= 0 or not self._is_running:
                    break
                clock.wait(self._changed.wait, min(left, 1.0))
            error = self._error if self._failed_attempt > ticket else None
            if not is_busy and not error:
                return self.destination.loss or self.destination.trouble
            self._unreported = None
            cause = error or "no answer in time" + (f" (before: {self._error})" if self._error else "")
            steps = sorted({checkpoint.step for checkpoint in self.backlog.owed.values()})
        if not steps:
            problem = f"all was pushed to {self.url}, but it could not be checked afterwards: {cause}"
            if error and not isinstance(error, TransientError):
                return type(error)(problem)
            warn_from_thread(problem)
            return None
        failure = (type(error) if error else UnreachableError)(f"not pushed to {self.url}: step {some(steps)}: {cause}")
        if not error:  # An attempt that failed has told of itself. One that hangs cannot.
            self._repo.events.failed(steps[-1], self.url, started, "", failure)
        return failure

    def await_step(self, key: CheckpointId, is_out_of_time: Callable[[], bool]) -> None:
        """Waits until that step is no longer owed, but only for as long as the destination keeps answering."""
        with self._changed:
            ticket = self.hurry() if key in self.backlog.owed else 0
            while key in self.backlog.owed and self._failed_attempt <= ticket:
                if self._silent_from() <= clock.monotonic() or is_out_of_time():
                    return
                clock.wait(self._changed.wait, 0.1)

    def let_catch_up(self, going: Sequence[Checkpoint]) -> None:
        """Waits until a required destination has these steps, unless it stops answering or the job is ending."""
        if self.required:
            for checkpoint in going:
                self.await_step(checkpoint.id, self._schedule.is_ending)

    def release(self, going: Sequence[Checkpoint]) -> None:
        """Gives up steps that the local store is about to remove. One that was to stay there for good goes first."""
        lasting = list(filter(self.backlog.is_lasting, going))
        self.let_catch_up(lasting)
        unsent = {checkpoint.id for checkpoint in self.backlog.give_up([checkpoint.id for checkpoint in going])}
        if lost := [checkpoint.step for checkpoint in lasting if checkpoint.id in unsent]:
            self._lost_steps += lost
            self.destination.loss = NoSpaceError(
                f"step {some(sorted(self._lost_steps))} will not be pushed to {self.url}, which is down or too slow: "
                f"there was no room to keep it in {self.destination.local.url} any longer"
            )
            warn_from_thread(str(self.destination.loss))

    def unfinished(self) -> tuple[str, int] | None:
        """Returns None unless a push is due or under way, and then why the last attempt failed, with its number."""
        with self._changed:
            is_busy = self._is_pushing or self.backlog.is_urgent
            return (str(self._error or ""), self._failed_attempt) if is_busy else None

    def _has_work(self) -> bool:
        return self._needs_recheck or bool(self.backlog.owed)

    def _silent_from(self) -> float:
        return self._repo.answer_due if self._is_pushing or not self.probe.done() else math.inf

    # The failures that stop training. Any other is a warning until `wait` or `close`.

    def objection_to_start(self) -> CasckptError | None:
        """Returns what the check at the start has found, if the run should not train with that."""
        error = self._probe_error()
        return error if self._stops_training(error) else None

    def may_object(self) -> bool:
        """Tells, without waiting, whether `objection_to_save` may find something."""
        with self._changed:
            has_failed = self._stops_training(self._unreported) or self._was_never_writable()
        return self.destination.may_stop_training and (has_failed or bool(self.destination.objection()))

    def objection_to_save(self, await_offer: Callable[[], None] | None) -> CasckptError | None:
        """Returns, once, a failure that the run should not train on past.

        Rights that were missing at the start may have been granted since. So with `await_offer`, which waits until
        the step that is being saved is in the backlog, a push of that step decides.
        """
        if not self.destination.may_stop_training:
            return None
        error = self.destination.objection()
        if not error and await_offer and self._was_never_writable():
            await_offer()
            error = self.await_delivery(self.hurry(), math.inf, is_patient=False)
            if not self._needs_the_user(error):
                error = AccessError(f"{error}. If {_READ_ONLY_ADVICE}") if isinstance(error, AccessError) else None
        with self._changed:
            if not error and self._stops_training(self._unreported):
                error, self._unreported = self._unreported, None
        if error:
            self.destination.note_objection_raised()
        return error

    def _probe_error(self) -> CasckptError | None:
        return self.probe.result() if self.probe.done() else None

    def _was_never_writable(self) -> bool:
        return self.required and not self._pushed_at and isinstance(self._probe_error(), AccessError)

    def _stops_training(self, error: CasckptError | None) -> bool:
        return error is not None and (self._strict or self._needs_the_user(error))

    def _needs_the_user(self, error: CasckptError | None) -> bool:
        """Tells whether it is a refusal, which no retry can cure. A remote that is not required may be out of reach."""
        return isinstance(error, UsageError) and (self.required or not isinstance(error, UnreachableError))

    # Its thread.

    def _work(self) -> None:
        while True:
            try:
                if not self.probe.done():
                    self._check_access()
                if not (latest := self._await_turn()):
                    return
                self._push(latest)
            except BaseException as error:  # Whatever happens, the thread has to live and the caller has to hear.
                self._report(as_casckpt_error(error), None)

    def _check_access(self) -> None:
        delays = self._repo.backend.retry_delays[:_PROBE_RETRIES]
        self._repo.expect_answer()
        retrying(lambda: self.destination.create(self._repo), delays)
        self.destination.check_access(delays)
        self.probe.set_result(None)

    def _await_turn(self) -> Record | None:
        """Waits until an attempt is due, and returns the latest step. Returns None if the thread is to end."""
        with self._changed:
            while not self._is_parked or self.backlog.owed:
                delay = math.inf
                if self._failed_attempt <= self._hurried_ticket and self._has_work():
                    delay = 0
                elif self.backlog.latest and (self._is_parked or self.backlog.is_urgent):
                    delay = max(self._retry_at, self._rationed_until()) - clock.monotonic()
                if delay <= 0:
                    self._attempt += 1
                    self._is_pushing = True
                    self._repo.expect_answer()
                    return self.backlog.latest
                clock.wait(self._changed.wait, delay)
            self._repo.close()
            self.destination.local.close()
            self._is_running = False
            return None

    def _rationed_until(self) -> float:
        """Returns when a service that rations commits takes the next push. Hurried ones count against the hour too."""
        interval = self._repo.backend.push_interval
        if not interval or not self._pushed_at:
            return 0.0
        ration = max(1, int(_HOUR / interval))
        hour_is_over = self._pushed_at[-ration] + _HOUR if len(self._pushed_at) >= ration else 0.0
        return max(self._pushed_at[-1] + interval, hour_is_over)

    def _push(self, latest: Record) -> None:
        self._attempted_at = clock.monotonic()
        with self._changed:
            owes_steps = bool(self.backlog.owed)
            # Checking a folder takes long, so it gets a turn of its own, once the steps count as pushed.
            recheck = self._needs_recheck and not (self._repo.backend.cheap_reads and owes_steps)
            if recheck:
                self._needs_recheck = False
        with self._schedule.checking_grace(self.url) if owes_steps else nullcontext():
            self._repo.retrying(lambda: self.destination.create(self._repo))
            receipt = self.destination.push(latest, recheck)
        if receipt.sent:
            self._push_seconds.append(clock.monotonic() - self._attempted_at)
            self._pushed_at.append(clock.monotonic())
        # A step that was rotated out meanwhile, to keep within max_size, has been warned of.
        if failed := [key for key in receipt.failures if key in self.backlog.owed]:
            self._report(as_casckpt_error(receipt.failures[failed[0]]), failed)
        else:
            self._end_attempt(None, ())

    def _report(self, error: CasckptError, failed: Collection[CheckpointId] | None) -> None:
        """Tells of a failure: of those steps, or else of the whole attempt or the check at the start."""
        step = max((c.step for key, c in self.backlog.owed.items() if not failed or key in failed), default=None)
        what = "cannot push: " if step is None else f"step {step} was not pushed: "
        self._repo.events.failed(step, self.url, self._attempted_at, what, error)
        if self.probe.done():
            self._end_attempt(error, failed)
            return
        if not self._stops_training(error):
            advice = f"; if {_READ_ONLY_ADVICE}" if self.required and self._repo.manifests else ""
            warn_from_thread(f"checkpoints cannot be pushed for now: {error}{advice}")
        self.probe.set_result(error)

    def _end_attempt(self, error: CasckptError | None, failed: Collection[CheckpointId] | None) -> None:
        with self._changed:
            # Compared by kind, as a server's words may change with each request.
            if error and type(error) is not type(self._error):
                warn_from_thread(f"a push failed, and will be tried again: {error}")
            self.backlog.end(failed)
            self._is_pushing = False
            self._error = self._unreported = error
            if not self._has_work():
                self._hurried_ticket = -1
            if error:
                asked = error.retry_after if isinstance(error, TransientError) else None
                self._failed_attempt = self._attempt
                self._retry_at = clock.monotonic() + (asked or self._backoff)
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF) if error else _FIRST_BACKOFF
            self._changed.notify_all()
