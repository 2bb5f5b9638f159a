"""When to save, and when to save one last time: by cadence, on a signal or a notice, or before a time limit."""

import math
from collections.abc import Callable
from datetime import timedelta

from casckpt._base.clock import clock
from casckpt._base.units import parse_duration
from casckpt._run.cadence import Cadence, Every
from casckpt._run.launchers import ray_notice
from casckpt._run.signals import Termination

# Shares of the time limit, each with its most in seconds: for leaving the script, and for a save not yet timed.
_SLACK, _UNMEASURED = (0.02, 120.0), (0.1, 900.0)
# The last save may have to wait for the one before it, and the last step may be a slow one.
_SAFETY = 2


class Schedule:
    def __init__(self, every: Every, time_limit: float | str | timedelta | None) -> None:
        self._cadence = Cadence(every)
        self._limit = None if time_limit is None else parse_duration(time_limit, "time_limit")
        self._started = clock.monotonic()
        self._last_asked: tuple[int, float] | None = None
        self._longest_gap = 0.0
        self._ending = False
        self._answered_notice: object = None
        self.signal = Termination()

    @property
    def deadline(self) -> float:
        """By the monotonic clock: when waiting has to end, for the script to leave within its limit."""
        return math.inf if self._limit is None else self._started + self._limit - self._share(*_SLACK) / 2

    @property
    def counts_steps(self) -> bool:
        return bool(self._cadence.steps)

    @property
    def is_set(self) -> bool:
        return self._cadence.is_set or self._limit is not None

    def is_due(self, step: int) -> bool:
        """By the cadence alone."""
        if self._last_asked and self._last_asked[0] != step:
            self._cadence.last_step = self._last_asked[0]
        self._arrive(step)
        return self._cadence.is_due(step)

    @property
    def has_notice(self) -> bool:
        """Whether Ray has announced a pre-emption that no save has answered yet.

        Training goes on after that save, since Ray takes a function that returns for a finished one.
        """
        return ray_notice() not in (None, self._answered_notice)

    def answer_notice(self) -> bool:
        """For a save that is being made. Returns whether there was a notice to answer."""
        earlier, self._answered_notice = self._answered_notice, ray_notice()
        return self._answered_notice not in (None, earlier)

    def is_ending(self, save_seconds: Callable[[], float | None]) -> bool:
        """Whether the next save is the last. `save_seconds` measures one with its pushes, once there was one."""
        if self._limit is not None and not self._ending:
            measured = save_seconds()
            needed = self._share(*_UNMEASURED) if measured is None else _SAFETY * measured
            gap = max(self._longest_gap, clock.monotonic() - self._last_asked[1] if self._last_asked else 0)
            reserve = needed + _SAFETY * gap + self._share(*_SLACK)
            self._ending = clock.monotonic() - self._started + reserve >= self._limit
        return self._ending or self.signal.received

    def _share(self, share: float, most: float) -> float:
        return min((self._limit or 0) * share, most)

    def restart(self, step: int) -> None:
        """After a save or a resume."""
        self._cadence.restart(step)
        self._arrive(step)

    def _arrive(self, step: int) -> None:
        """The gap before a save counts too: an evaluation often stands between it and `due`."""
        now = clock.monotonic()
        if self._last_asked:
            self._longest_gap = max(self._longest_gap, now - self._last_asked[1])
        self._last_asked = (step, now)
