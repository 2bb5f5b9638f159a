"""Lets a rank wait for the push of a step that it has a part of, which rank 0 decides on."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, UnreachableError
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._distributed.coordinator import PushStatus

_GRACE = 3.0
"""Seconds that a rank which ends by itself gives rank 0 to begin its last push."""


class PushProgress:
    """Has rank 0 post the status of its pushes, and lets the other ranks wait on that."""

    def __init__(self, connection: Connection, status: Callable[[], PushStatus]) -> None:
        self._connection = connection
        self._status, self._posted = status, PushStatus()
        self.last_part = 0
        """The sequence number of the newest step that cannot be pushed without this rank."""

    def start(self, interval: float) -> None:
        if self._connection.rank:
            self._connection.before_leaving = self._stay_for_pushes
        else:
            self._connection.before_leaving = self._post
            self._connection.repeat(self._post, interval)

    def _post(self) -> None:
        with suppress(LostRankError):
            if (status := self._status()) != self._posted:
                self._connection.post(status)
                self._posted = status

    def await_pushes(self, deadline: float) -> None:
        """Waits until this rank's parts are pushed. An earlier failure does not count, as rank 0 tries again."""
        if not self.last_part:
            return
        first: PushStatus | None = None
        status = PushStatus()

        def is_over(notice: Any) -> bool:
            nonlocal first, status
            status = PushStatus(*notice or ())
            first = first or status
            has_failed = status.is_final or (status.failure and status.attempt != first.attempt)
            return bool(status.done >= self.last_part or has_failed or clock.monotonic() >= deadline)

        self._connection.await_notice(0, is_over)
        if status.done < self.last_part:
            cause = status.failure or "no answer in time"
            raise UnreachableError(f"the last step is on the nodes' disks, but has not been pushed: {cause}")

    def _stay_for_pushes(self) -> None:
        """Keeps a rank that ends by an exception or at exit until its part is pushed, as that is nowhere else."""
        if not self.last_part:
            return
        with suppress(CasckptError):
            self.await_pushes(math.inf)
            # A step that a remote's cadence has skipped is owed again once rank 0 ends too.
            until = clock.monotonic() + _GRACE
            self._connection.await_notice(
                0, lambda notice: PushStatus(*notice or ()).done < self.last_part or clock.monotonic() >= until
            )
            self.await_pushes(math.inf)
