"""The one clock that casckpt reads and waits by, so that a test can pass a time limit without waiting it out."""

import math
import time
from collections.abc import Callable
from concurrent import futures


class Clock:
    """The system's time. Only the timeouts of sockets, which the system keeps itself, go past it."""

    def time(self) -> float:
        """Returns the seconds since 1970."""
        return time.time()

    def monotonic(self) -> float:
        """Returns seconds that never go back. Deadlines are on this scale."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Returns after that many seconds."""
        time.sleep(seconds)

    def wait(self, block: Callable[[float | None], bool], seconds: float) -> bool:
        """Calls a wait that takes a timeout, such as `Event.wait`. Returns False if the time ran out."""
        return block(None if seconds == math.inf else max(0.0, seconds))

    def wait_for(self, future: futures.Future, seconds: float) -> bool:
        """Waits for a future to end. Returns False if the time ran out."""
        return self.wait(lambda timeout: bool(futures.wait([future], timeout).done), seconds)


clock = Clock()
