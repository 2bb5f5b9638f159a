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
    """Rank 0 posts its `status`, and the others read it."""

    def __init__(self, connection: Connection, status: Callable[[], PushStatus]) -> None:
        self._connection, self._status, self._posted = connection, status, PushStatus()
        self.last_part = 0
        """The sequence number of the newest step that cannot be pushed without this rank."""

    def start(self, interval: float) -> None:
        self._connection.before_leaving = self._stay_for_pushes if self._connection.rank else self._post
        if not self._connection.rank:
            self._connection.repeat(self._post, interval)

    def _post(self) -> None:
        with suppress(LostRankError):
            if (status := self._status()) != self._posted:
                self._connection.post(status)
                self._posted = status

    def await_pushes(self, deadline: float) -> None:
        """Waits until this rank's parts are pushed. An earlier failure does not count, as rank 0 tries again."""
        seen: list[PushStatus] = []

        def is_over(notice: Any) -> bool:
            status = PushStatus(*notice or ())
            seen[1:] = [status]
            has_failed = status.is_final or (status.failure and status.attempt != seen[0].attempt)
            return bool(status.done >= self.last_part or has_failed or clock.monotonic() >= deadline)

        if self.last_part:
            self._connection.await_notice(0, is_over)
            if seen[-1].done < self.last_part:
                cause = seen[-1].failure or "no answer in time"
                raise UnreachableError(f"the last step is on the nodes' disks, but has not been pushed: {cause}")

    def _stay_for_pushes(self) -> None:
        """Keeps a rank that ends by an exception or at exit until its part is pushed, as that is nowhere else."""
        with suppress(CasckptError):
            if self.last_part:
                self.await_pushes(math.inf)
                until = clock.monotonic() + _GRACE
                self._connection.await_notice(
                    0, lambda notice: PushStatus(*notice or ()).done < self.last_part or clock.monotonic() >= until
                )
                self.await_pushes(math.inf)
