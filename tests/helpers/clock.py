"""A clock that a test moves, in place of the system's."""

import math
import threading
import time

from casckpt._base.clock import clock as system_clock

_GLANCE = 0.005


class MovableClock:
    """Runs with the real time until it is given another speed, and jumps with `advance`. A sleep is such a jump."""

    def __init__(self):
        self._lock = threading.Lock()
        self._speed, self._elapsed, self._read_at = 1.0, 0.0, time.monotonic()
        self._first_monotonic, self._first_time = self._read_at, time.time()
        self._waits = {}

    def install(self, monkeypatch):
        for name in ("time", "monotonic", "wait"):
            monkeypatch.setitem(vars(system_clock), name, getattr(self, name))
        monkeypatch.setitem(vars(system_clock), "sleep", lambda seconds: self.sleep(seconds))  # A test may replace it.
        return self

    @property
    def elapsed(self):
        """The seconds since it was made."""
        return self.advance(0)

    @property
    def longest_wait(self):
        """The limit of the longest wait under way. Look before a jump, since a wait that begins later misses that."""
        return max(self._waits.copy().values(), default=0)

    def advance(self, seconds):
        with self._lock:
            now = time.monotonic()
            self._elapsed += seconds + (now - self._read_at) * self._speed
            self._read_at = now
            return self._elapsed

    def set_speed(self, speed):
        """At 0 it stands still. Speed it up only while nothing but a wait is under way, or work will look slow."""
        self.advance(0)
        self._speed = speed

    def time(self):
        return self._first_time + self.elapsed

    def monotonic(self):
        return self._first_monotonic + self.elapsed

    def sleep(self, seconds):
        self.advance(seconds)
        time.sleep(0)

    def wait(self, block, seconds):
        if seconds == math.inf:
            return block(None)
        if isinstance(getattr(block, "__self__", None), threading.Condition):
            # A notify that comes with a glance's timeout is lost. So this wakes early, and its caller looks again.
            block(_GLANCE)
            return True
        end = self.elapsed + seconds
        self._waits[threading.get_ident()] = seconds
        try:
            while not block(_GLANCE):
                if self.elapsed >= end:
                    return False
            return True
        finally:
            del self._waits[threading.get_ident()]
