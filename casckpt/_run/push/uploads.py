"""All the uploaders of one run: offering them each step, and waiting for them together."""

import math
from collections.abc import Sequence
from typing import Any

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, TransientError, UsageError, warn_from_thread
from casckpt._base.progress import progress_bar
from casckpt._distributed.coordinator import PushStatus
from casckpt._format.record import Record
from casckpt._run.publish.export import PublishExport
from casckpt._run.publish.publish import Publish
from casckpt._run.push.remote import Remote
from casckpt._run.push.sync import RemoteSync
from casckpt._run.push.uploader import Uploader
from casckpt._store.history.history import History
from casckpt._store.history.retention import Keep
from casckpt._store.repo.repo import Repository

LAST_PUSH_PATIENCE = 20.0
"""Seconds in which `close` starts another attempt at a remote that may come back."""


class Uploads:
    """The uploaders for a run's `remotes`. Only the first rank's run; the others help through their senders."""

    def __init__(
        self, remotes: Sequence[Remote | Publish], run: str, keep: Keep | None, local: Repository, *, is_leader: bool
    ) -> None:
        self.stores = [
            Uploader(RemoteSync(remote, run, keep, local), required=remote.required, strict=remote.strict)
            for remote in remotes
            if isinstance(remote, Remote) and not remote.read_only
        ]
        self.exports = [
            Uploader(PublishExport(publish, run, local, self.stores), required=publish.required)
            for publish in remotes
            if isinstance(publish, Publish)
        ]
        self.active: list[Uploader[Any]] = [*self.stores, *self.exports] if is_leader else []
        self.offered: Record | None = None
        """The latest step, once every backlog has heard of it."""

    def start(self) -> None:
        for uploader in self.active:
            uploader.start()

    def park(self) -> None:
        for uploader in self.active:
            uploader.park()

    def check_access(self, patience: float) -> None:
        """Waits a while for each access check, and raises what should stop the run before it trains."""
        deadline = clock.monotonic() + patience
        for uploader in self.active:
            clock.wait_for(uploader.probe, deadline - clock.monotonic())
        for uploader in self.active:
            if objection := uploader.objection_to_start():
                raise objection

    def probed_history(self, run: str) -> History:
        """The steps of the remotes that have passed their access check so far."""
        probes = [uploader.probe for uploader in self.active if uploader.probe.done()]
        return History.of(run, (copy for probe in probes if not probe.exception() for copy in probe.result().copies))

    def offer(self, history: History, latest: Record, *, final: bool) -> None:
        for uploader in self.active:
            uploader.backlog.offer(history, latest, final=final)
            if final:
                uploader.hurry()
        self.offered = latest

    def status(self, latest: Record | None) -> PushStatus:
        """How far the required remotes have got, for the other ranks. Any thread may ask."""
        is_offered = self.offered is latest
        unfinished = [state for uploader in self.active if uploader.required and (state := uploader.unfinished())]
        done = latest.sequence if latest and is_offered and not unfinished else 0
        return PushStatus(done, *max(unfinished, default=("", 0)))

    def longest_push(self) -> float | None:
        """The seconds of the slowest recent push, or None until each destination has been timed."""
        timings = [list(uploader.durations) for uploader in self.active if uploader.backlog.takes_last_save]
        return max(map(max, timings), default=0) if all(timings) else None

    def wait(
        self, deadline: float, *, limit: float | None, is_late: bool, is_last: bool, is_done: bool
    ) -> list[CasckptError]:
        """Waits until all that is owed has been delivered, and returns the failures of the required destinations.

        `limit` is the end of the job, if it is closing, and `is_late` says that it began to close after that.
        `is_last` says that it has saved, and `is_done` that training has run to its end.
        """
        now, errors = clock.monotonic(), []
        # A job that has outlived its limit was not bound by it, so there only silence ends the wait.
        if not is_late:
            deadline = min(deadline, math.inf if limit is None else limit)
        tickets = [uploader.hurry(recheck=is_last) for uploader in self.active]
        with progress_bar("Pushing", [uploader.destination.remote.meter for uploader in self.active]):
            for uploader, ticket in zip(self.active, tickets, strict=True):
                is_patient = uploader.required and not is_late
                retry_until = min(now + LAST_PUSH_PATIENCE, deadline) if limit is not None and is_patient else 0
                failure = uploader.await_delivery(ticket, deadline, is_patient)
                while isinstance(failure, TransientError) and clock.monotonic() < retry_until:
                    clock.sleep(max(0, min(failure.retry_after or 1, retry_until - clock.monotonic())))
                    failure = uploader.await_delivery(uploader.hurry(), deadline, is_patient)
                if is_last and is_done and not failure:
                    failure = uploader.destination.objection_to_end()
                if failure and uploader.required:
                    errors.append(failure)
                elif failure:
                    warn_from_thread(str(failure))
        return errors


def require_distinct(own: str, others: Sequence[str]) -> None:
    """Refuses a place that a run was given twice."""
    if own in others:
        raise UsageError(f"{own} is the run's own store, so it cannot be a remote too")
    for url in others:
        if others.count(url) > 1:
            raise UsageError(f"{url} is given twice as a remote; give each remote its own folder or prefix")
