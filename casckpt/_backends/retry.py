"""Backoff, kept outside the backends so that each has only its one attempt to get right."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from casckpt._base.clock import clock
from casckpt._base.errors import TransientError

T = TypeVar("T")

# The Hub counts requests in windows of five minutes.
_LONGEST_RETRY_AFTER = 330.0

# Not the global generator: its state is part of the user's checkpoint.
_jitter = random.SystemRandom()


def pause(seconds: float) -> None:
    """Sleeps about that long; the jitter parts machines that collided."""
    clock.sleep(seconds * _jitter.uniform(0.75, 1.25))


def retrying(attempt: Callable[[], T], delays: Sequence[float]) -> T:
    """Calls `attempt`, and after a `TransientError` again, once for each of the `delays` in seconds."""
    for delay in delays:
        try:
            return attempt()
        except TransientError as error:
            if (error.retry_after or 0) > _LONGEST_RETRY_AFTER:
                raise
            clock.sleep(error.retry_after or 0)
            pause(delay)
    return attempt()
