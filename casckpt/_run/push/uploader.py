"""`Uploader`, a destination's own thread: when to push, when to try again, and what to tell those who wait."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Generic, TypeVar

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
from casckpt._run.launchers import timed_against_grace
from casckpt._run.push.destination import Destination
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.history import History
from casckpt._store.history.resolver import some

D = TypeVar("D", bound=Destination)

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
_HOUR = 3600.0
# Fewer than usual, so that an outage shows while `Run` still waits to hear.
_PROBE_RETRIES = 2


class Uploader(Generic[D]):
    """Delivers one destination's backlog in a thread of its own, with retries and within the service's rations."""

    def __init__(self, destination: D, *, required: bool, strict: bool = False) -> None:
        self.destination, self.required, self.strict = destination, required, strict
        self.url, self.backlog, self._repo = destination.url, destination.backlog, destination.remote
        self.probe: Future[History] = Future()
        """What the remote held at the start, once it has shown that it can be written."""
        self.durations: deque[float] = deque(maxlen=5)

        self._changed = self.backlog.changed
        self._is_running = self._is_parked = self._is_hurried = self._was_hurried = self._is_pushing = False
        self._needs_recheck = False
        self._given_up: list[int] = []
        self._attempts = self._failed_attempt = 0
        self._error: CasckptError | None = None
        self._unreported: CasckptError | None = None
        self._backoff, self._not_before = _FIRST_BACKOFF, 0.0
        self._pushed_at: deque[float] = deque(maxlen=100)
        self._attempted_at = clock.monotonic()

    def start(self) -> None:
        with self._changed:
            self._is_parked = False
            if not self._is_running:
                self._repo.start()
                self.destination.local.workers.start()
                threading.Thread(target=self._work, name="casckpt-push", daemon=True).start()
                self._is_running = True

    def park(self) -> None:
        """Lets the threads end once nothing is owed. `start` brings them back."""
        with self._changed:
            self._is_parked, self._needs_recheck = True, False
            self._changed.notify_all()

    def unfinished(self) -> tuple[str, int] | None:
        """None if no push is due or under way. Otherwise why the last attempt failed, if it did, and its number."""
        with self._changed:
            is_busy = self._is_pushing or self.backlog.is_urgent
            return (str(self._error or ""), self._failed_attempt) if is_busy else None

    def objection_to_start(self) -> CasckptError | None:
        """What the access check has shown that should stop the run before it trains."""
        error = self._probe_error
        return error if error and (self.strict or self._needs_the_user(error)) else None

    @property
    def may_object(self) -> bool:
        """Whether `objection_to_save` may find something."""
        has_failure = self.strict or self._needs_the_user(self._unreported) or self.was_never_writable
        return self.destination.may_stop_training and bool(has_failure or self.destination.objection())

    def objection_to_save(self, *, is_offline: bool) -> CasckptError | None:
        """After a save: a failure that the run should not train on past. Each is returned once."""
        destination = self.destination
        if not destination.may_stop_training:
            return None
        if error := destination.objection() or self._failure_to_raise(is_offline):
            destination.has_objected()
        return error

    def _failure_to_raise(self, is_offline: bool) -> CasckptError | None:
        if self.was_never_writable and not is_offline:
            # The rights may have been mended since the start, so a push decides.
            failure = self.await_delivery(self.hurry(), math.inf, is_patient=False)
            if self._needs_the_user(failure):
                return failure
            if isinstance(failure, AccessError):
                return AccessError(f"{failure}. If it is only to be resumed from, pass Remote(url, read_only=True)")
        with self._changed:
            error, self._unreported = self._unreported, None
            return error if self.strict or self._needs_the_user(error) else None

    @property
    def _probe_error(self) -> CasckptError | None:
        error = self.probe.exception() if self.probe.done() else None
        return as_casckpt_error(error) if error else None

    @property
    def was_never_writable(self) -> bool:
        return self.required and not self._pushed_at and isinstance(self._probe_error, AccessError)

    def _needs_the_user(self, error: CasckptError | None) -> bool:
        """Whether it is a refusal, which no retry can cure. A remote that is not required may be out of reach."""
        return isinstance(error, UsageError) and (self.required or not isinstance(error, UnreachableError))

    def give_up(self, going: Sequence[Checkpoint]) -> None:
        """Forgets steps that the local store has no room for. If the remote was to keep one, that is an error."""
        with self._changed:
            lasting = {checkpoint.id for checkpoint in going if self.backlog.is_lasting(checkpoint)}
            unsent = self.backlog.give_up(checkpoint.id for checkpoint in going)
        if lost := [checkpoint.step for checkpoint in unsent if checkpoint.id in lasting]:
            self._given_up += lost
            self.destination.loss = NoSpaceError(
                f"step {some(sorted(self._given_up))} will not be pushed to {self.url}, which is down or too slow: "
                f"there was no room to keep it in {self.destination.local.url} any longer"
            )
            warn_from_thread(str(self.destination.loss))

    def hurry(self, recheck: bool = False) -> int:
        """Asks for an attempt now, whatever the cadence and the backoff. Returns the ticket for `await_delivery`."""
        with self._changed:
            # The user may have mended what the last push found.
            had_trouble = bool(self.destination.rotation_error or self.destination.damage)
            can_push = self._is_running and self.backlog.own is not None
            self._needs_recheck |= can_push and (recheck or had_trouble)
            self._is_hurried = bool(self.backlog.owed) or self._needs_recheck
            self._changed.notify_all()
            return self._attempts

    def await_delivery(self, ticket: int, deadline: float, is_patient: bool) -> CasckptError | None:
        """Waits until nothing is owed, or returns what prevents that. Without patience, silence ends the wait."""
        started = clock.monotonic()
        failure = self._await_delivery(ticket, deadline, is_patient)
        # An attempt that failed has told of itself. One that hangs cannot.
        if isinstance(failure, UnreachableError) and self._failed_attempt <= ticket:
            step = max((checkpoint.step for checkpoint in self.backlog.owed.values()), default=None)
            self._repo.events.failed(step, self.url, started, "", failure)
        return failure

    def _await_delivery(self, ticket: int, deadline: float, is_patient: bool) -> CasckptError | None:
        with self._changed:
            while (is_busy := self._needs_recheck or self._is_pushing or self.backlog.owed) and (
                self._failed_attempt <= ticket
            ):
                until = deadline if is_patient else min(deadline, self._silent_from())
                if until <= clock.monotonic() or not self._is_running:
                    break
                clock.wait(self._changed.wait, min(until - clock.monotonic(), 1.0))
            has_failed = self._failed_attempt > ticket
            error = self._error if has_failed else None
            if not is_busy and not error:
                return self.destination.loss or self.destination.damage or self.destination.rotation_error
            self._unreported = None
            cause = error or f"no answer in time{f' (before: {self._error})' if self._error else ''}"
            kind = type(error) if error else UnreachableError
            if steps := sorted({checkpoint.step for checkpoint in self.backlog.owed.values()}):
                return kind(f"not pushed to {self.url}: step {some(steps)}: {cause}")
            problem = f"all was pushed to {self.url}, but it could not be checked afterwards: {cause}"
            if error and not isinstance(error, TransientError):
                return kind(problem)
        warn_from_thread(problem)
        return None

    def await_step(self, step: CheckpointId, is_ending: Callable[[], bool]) -> None:
        """Waits until that step is no longer owed, but only for as long as the remote keeps answering."""
        with self._changed:
            ticket = self.hurry() if step in self.backlog.owed else 0
            while step in self.backlog.owed and self._failed_attempt <= ticket:
                if self._silent_from() <= clock.monotonic() or is_ending():
                    return
                self._changed.wait(0.1)

    def _silent_from(self) -> float:
        return self._repo.answer_due if self._is_pushing or not self.probe.done() else math.inf

    def _work(self) -> None:
        while True:
            try:
                if not self.probe.done():
                    self._check_access()
                if not (own := self._await_turn()):
                    return
                self._push(own)
            except BaseException as error:  # Whatever happens, the thread has to live and the caller has to hear.
                self._conclude(None, as_casckpt_error(error))

    def _check_access(self) -> None:
        repo, delays = self._repo, self._repo.backend.retry_delays[:_PROBE_RETRIES]
        repo.expect_answer()
        retrying(lambda: self.destination.create(repo), delays)
        self.probe.set_result(self.destination.check_access(delays))

    def _await_turn(self) -> Record | None:
        with self._changed:
            while not self._is_parked or self.backlog.owed:
                is_hurried = self._is_hurried and (self._needs_recheck or bool(self.backlog.owed))
                delay = 0.0 if is_hurried else max(self._not_before, self._rationed_until()) - clock.monotonic()
                is_wanted = is_hurried or self._is_parked or self.backlog.is_urgent
                if is_wanted and delay <= 0 and self.backlog.own:
                    self._attempts += 1
                    self._is_pushing, self._is_hurried, self._was_hurried = True, False, is_hurried
                    self._repo.expect_answer()
                    return self.backlog.own
                clock.wait(self._changed.wait, delay if is_wanted and delay > 0 else math.inf)
            self._repo.close()
            self.destination.local.close()
            self._is_running = False
            return None

    def _rationed_until(self) -> float:
        """Pushes that were hurried count against the hour's ration too."""
        interval = self._repo.backend.push_interval
        if not interval or not self._pushed_at:
            return 0.0
        ration = max(1, int(_HOUR / interval))
        hour_is_over = self._pushed_at[-ration] + _HOUR if len(self._pushed_at) >= ration else 0.0
        return max(self._pushed_at[-1] + interval, hour_is_over)

    def _push(self, own: Record) -> None:
        started = self._attempted_at = clock.monotonic()
        with self._changed:
            # Checking a folder takes long, so it gets a turn of its own, once the steps count as pushed.
            recheck = self._needs_recheck and not (self._repo.backend.cheap_reads and self.backlog.owed)
            self._needs_recheck &= not recheck
        with timed_against_grace(self.url) if self.backlog.owed else nullcontext():
            self._repo.retrying(lambda: self.destination.create(self._repo))
            receipt = self.destination.push(own, recheck)
        if receipt.sent:
            self.durations.append(clock.monotonic() - started)
            self._pushed_at.append(clock.monotonic())
        # A step that was rotated out meanwhile, to keep within max_size, has been warned of.
        failures = {key: error for key, error in receipt.failures.items() if key in self.backlog.owed}
        self._conclude(failures, as_casckpt_error(next(iter(failures.values()))) if failures else None)

    def _conclude(self, failed: dict[CheckpointId, CasckptError] | None, error: CasckptError | None) -> None:
        if error:
            owed = self.backlog.owed
            step = max((owed[key].step for key in owed if not failed or key in failed), default=None)
            what = "cannot push: " if step is None else f"step {step} was not pushed: "
            self._repo.events.failed(step, self.url, self._attempted_at, what, error)
        if error and not self.probe.done():
            if not self.strict and not self._needs_the_user(error):
                advice = "; if it is only to be resumed from, pass Remote(url, read_only=True)"
                is_readable = self.required and self._repo.manifests
                warn_from_thread(f"checkpoints cannot be pushed for now: {error}{advice if is_readable else ''}")
            self.probe.set_exception(error)
            return
        with self._changed:
            # By kind, as a server's words may change with each request.
            if error and type(error) is not type(self._error):
                warn_from_thread(f"a push failed, and will be tried again: {error}")
            self.backlog.end(failed)
            self._is_pushing, self._error, self._unreported = False, error, error
            self._is_hurried |= self._was_hurried and not error  # Whoever waits is owed the older steps too.
            self._is_hurried &= bool(self.backlog.owed) or self._needs_recheck
            if error:
                asked = error.retry_after if isinstance(error, TransientError) else None
                self._failed_attempt, self._not_before = self._attempts, clock.monotonic() + (asked or self._backoff)
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF) if error else _FIRST_BACKOFF
            self._changed.notify_all()
