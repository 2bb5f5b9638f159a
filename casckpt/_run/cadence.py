"""How often something is due: every so many steps, or so much time."""

import re
from datetime import timedelta

from casckpt._base.clock import clock
from casckpt._base.errors import UsageError
from casckpt._base.units import parse_count, parse_duration

Every = int | str | timedelta | None


class Cadence:
    """Tells when something is due again. `every` is a number of steps or a duration; with None it never is."""

    def __init__(self, every: Every) -> None:
        self.steps: int | None = None
        self.seconds: float | None = None
        counted = re.fullmatch(r"\s*([0-9]{1,18})\s*(steps?)?\s*", every.lower()) if isinstance(every, str) else None
        if counted and not counted[2]:
            raise UsageError(f"every={every!r} could mean steps or seconds; write {counted[1]} or '{counted[1]}s'")
        if isinstance(every, str | timedelta) and not counted:
            self.seconds = parse_duration(every, "every")
        elif every is not None:
            self.steps = parse_count(int(counted[1]) if counted else every, "every, a number of steps,")
        self.since = clock.monotonic()
        self.last_step: int | None = None

    @property
    def is_set(self) -> bool:
        return bool(self.steps or self.seconds)

    def is_due(self, step: int) -> bool:
        """Tells whether the time has passed, or `step` is the first at or past a multiple since `last_step`."""
        if self.steps:
            before = step - 1 if self.last_step is None or self.last_step > step else self.last_step
            return step // self.steps > before // self.steps
        return self.seconds is not None and clock.monotonic() - self.since >= self.seconds

    def restart(self, step: int) -> None:
        """Counts anew from now, and from this step."""
        self.since = clock.monotonic()
        self.last_step = step
