"""When to save, and when to save one last time: by cadence, on a signal or a notice, or before a time limit."""

import math
from collections import deque
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

from casckpt._base.clock import clock
from casckpt._base.units import parse_duration
from casckpt._run import launchers
from casckpt._run.cadence import Cadence, Every
from casckpt._run.signals import Termination

PUSH_AT_ONCE = "push at once"
"""The flag of a save that the remotes are to get whatever their cadence, as the job may not live much longer."""

# The last save may have to wait for the one before it, and the last step may be a slow one.
_SAFETY_FACTOR = 2
_TIMINGS_KEPT = 5


class Schedule:
    """Tells a training loop when to save and when to stop. The arguments are `Run`'s."""

    def __init__(self, every: Every, time_limit: float | str | timedelta | None) -> None:
        self.cadence = Cadence(every)
        self.signal = Termination()
        self.should_stop = False
        """Whether the last save after a signal, or before the time limit, has been made."""
        self.save_seconds = deque[float](maxlen=_TIMINGS_KEPT)
        """How long the latest saves took."""
        self._push_seconds: list[deque[float]] = []
        self._limit = math.inf if time_limit is None else parse_duration(time_limit, "time_limit")
        self._end = clock.monotonic() + self._limit
        self._seconds_to_exit = min(0.02 * self._limit, 120.0)
        self._is_near_limit = False
        self._last_step: int | None = None
        self._last_call: float | None = None
        self._longest_gap = 0.0
        self._ray = launchers.ray_notices()
        self._grace = launchers.torchrun_grace()

    @property
    def deadline(self) -> float:
        """The time, by the monotonic clock, at which waiting has to end for the script to exit within its limit."""
        return self._end - self._seconds_to_exit / 2

    @property
    def is_set(self) -> bool:
        """Whether there is a cadence or a time limit."""
        return self.cadence.is_set or self._limit < math.inf

    def is_due(self, step: int) -> bool:
        """Tells whether the cadence asks for a save of this step."""
        if self._last_step not in (None, step):
            self.cadence.last_step = self._last_step
        self._note_call(step)
        return self.cadence.is_due(step)

    def is_pressed(self) -> bool:
        """Tells whether a signal, a notice of pre-emption or the time limit asks for a save that is not made yet."""
        return (self.is_ending() and not self.should_stop) or bool(self._ray and self._ray.has_new())

    def is_ending(self) -> bool:
        """Tells whether the next save is the last, as a signal has come or the time limit is near."""
        if self._limit < math.inf and not self._is_near_limit:
            gap = max(self._longest_gap, self._current_gap())
            reserve = self._seconds_for_last_save() + _SAFETY_FACTOR * gap + self._seconds_to_exit
            self._is_near_limit = clock.monotonic() + reserve >= self._end
        return self._is_near_limit or bool(self.signal.numbers)

    def flags(self) -> dict[str, bool]:
        """Returns what this rank tells the others at a save, since each has its own clock and signals."""
        is_ending = self.is_ending()
        # Training goes on after Ray's notice, since Ray takes a function that returns for a finished one.
        has_notice = bool(self._ray and self._ray.take_new())
        return {"stop": is_ending, "terminated": bool(self.signal.numbers), PUSH_AT_ONCE: is_ending or has_notice}

    def note_save(self, step: int, flags: Collection[str]) -> None:
        """Notes that a step is being saved. `flags` are those that any rank has raised."""
        self.should_stop = "stop" in flags
        self.signal.reached_a_rank |= "terminated" in flags
        self.restart(step)

    def restart(self, step: int) -> None:
        """Starts the cadence over, after a save or a resume."""
        self.cadence.restart(step)
        self._note_call(step)

    def allow_for_pushes(self, seconds: deque[float]) -> None:
        """Has the last save leave time for one more destination, whose uploader keeps its timings in `seconds`."""
        self._push_seconds.append(seconds)

    def checking_grace(self, url: str) -> AbstractContextManager[None]:
        """Returns a context that warns if its write to that store takes longer than the launcher would allow."""
        return nullcontext() if self._grace is None else launchers.timed_against_grace(url, self._grace)

    def _seconds_for_last_save(self) -> float:
        """Estimates a save with its pushes. Until each of them has been timed, a share of the limit stands in."""
        saves, pushes = list(self.save_seconds), [list(seconds) for seconds in self._push_seconds]
        if not saves or not all(pushes):
            return min(0.1 * self._limit, 900.0)
        return _SAFETY_FACTOR * (max(saves) + max(map(max, pushes), default=0))

    def _current_gap(self) -> float:
        return 0.0 if self._last_call is None else clock.monotonic() - self._last_call

    def _note_call(self, step: int) -> None:
        """Measures the time since the last `due` or save. An evaluation often stands between the two."""
        self._longest_gap = max(self._longest_gap, self._current_gap())
        self._last_step = step
        self._last_call = clock.monotonic()
