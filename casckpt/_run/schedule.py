"""When to save, and when to save one last time: by cadence, on SIGTERM, or before a time limit."""

import os
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

from casckpt._base.units import parse_duration
from casckpt._run.cadence import Cadence, Every

# Shares of the time limit, each with its most in seconds: for leaving the script, and for a save not yet timed.
_SLACK, _UNMEASURED = (0.02, 120.0), (0.1, 900.0)
# The last save may have to wait for the one before it, and the last step may be a slow one.
_SAFETY = 2


class Schedule:
    def __init__(self, every: Every, time_limit: float | str | timedelta | None) -> None:
        self._cadence = Cadence(every)
        self._limit = None if time_limit is None else parse_duration(time_limit, "time_limit")
        self._started = time.monotonic()
        self._last_asked: tuple[int, float] | None = None
        self._longest_gap = 0.0
        self._ending = False
        self.signal = Termination()

    @property
    def is_set(self) -> bool:
        return self._cadence.is_set or self._limit is not None

    def is_due(self, step: int) -> bool:
        """By the cadence alone."""
        if self._last_asked and self._last_asked[0] != step:
            self._cadence.last_step = self._last_asked[0]
        self._arrive(step)
        return self._cadence.is_due(step)

    def is_ending(self, save_seconds: Callable[[], float | None]) -> bool:
        """Whether the next save is the last. `save_seconds` measures one with its pushes, once there was one."""
        if self._limit is not None and not self._ending:
            measured = save_seconds()
            needed = self._share(*_UNMEASURED) if measured is None else _SAFETY * measured
            gap = max(self._longest_gap, time.monotonic() - self._last_asked[1] if self._last_asked else 0)
            reserve = needed + _SAFETY * gap + self._share(*_SLACK)
            self._ending = time.monotonic() - self._started + reserve >= self._limit
        return self._ending or self.signal.received

    def _share(self, share: float, most: float) -> float:
        return min((self._limit or 0) * share, most)

    def restart(self, step: int) -> None:
        """After a save or a resume."""
        self._cadence.restart(step)
        self._arrive(step)

    def _arrive(self, step: int) -> None:
        """The gap before a save counts too: an evaluation often stands between it and `due`."""
        now = time.monotonic()
        if self._last_asked:
            self._longest_gap = max(self._longest_gap, now - self._last_asked[1])
        self._last_asked = (step, now)


class Termination:
    """Turns SIGTERM into a flag. A handler that was there before still runs at once."""

    def __init__(self) -> None:
        self.received = False
        self.deferred: BaseException | None = None
        """What that handler raised, such as `SystemExit`; it has to wait for the last save."""
        self._previous: Any = None
        self._pid: int | None = None
        self._active = True

    def watch(self) -> None:
        if self._pid is None and threading.current_thread() is threading.main_thread():
            self._pid = os.getpid()
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def stop_watching(self) -> None:
        self._active = False
        if signal.getsignal(signal.SIGTERM) == self._handle and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)

    @property
    def _is_live(self) -> bool:
        return self._active and os.getpid() == self._pid

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A forked worker inherits the handler, and a later handler may keep calling it.
        if not self._is_live:
            if callable(self._previous):
                self._previous(number, frame)
            elif self._previous == signal.SIG_DFL and _only_idle_handlers():
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        self.received = True
        try:
            if callable(self._previous):
                self._previous(number, frame)
        except BaseException as error:
            self.deferred = error


def _only_idle_handlers() -> bool:
    """Whether the whole chain of handlers belongs to runs that have closed, or to a parent process."""
    handler = signal.getsignal(signal.SIGTERM)
    while isinstance(owner := getattr(handler, "__self__", None), Termination) and not owner._is_live:
        handler = owner._previous
    return handler == signal.SIG_DFL
