"""Keeps as many requests in flight as the link can serve, each in a thread of its own."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from casckpt._base.clock import clock
from casckpt._base.pool import run_in_thread

T = TypeVar("T")
R = TypeVar("R")

_MOST_BYTES = 160 << 20
"""The size of the answers that one window may have asked for and not yet handed on."""
_SLOWEST_WANTED = 2.5
"""Seconds for a request. On a full link more requests only slow each other, until they look like silence."""
_SLOWER_THAN_MEMORY = 0.0004
"""Seconds that a request waits, beyond its own work, if it has had to go to a disk."""
_SLOW_IN_A_ROW = 4
"""So many slow requests start the reading ahead. Fewer may only have waited for another thread."""


class _InFlight(NamedTuple):
    """A request whose answer has not been handed on."""

    size: int
    window_at_start: int
    answer_and_seconds: Future[tuple[Any, float]]


class RequestWindow(Generic[T, R]):
    """Starts `least` requests ahead, and up to `most` while their answers are awaited and still come quickly.

    With none ahead, whoever needs an answer makes the request. That is cheapest for files in the page cache.
    """

    def __init__(self, request: Callable[[T], R], least: int, most: int) -> None:
        self._request, self._least, self._most = request, min(least, most), most
        self.size = self._least
        self._slow_in_a_row = 0

    def map(
        self, items: Iterable[T], size_of: Callable[[T], int] = lambda item: 0
    ) -> Generator[Callable[[], R], None, None]:
        """Yields for each item, in order, a function that gives its answer. No thread outlasts the generator."""
        pending: deque[_InFlight] = deque()
        try:
            for item in items:
                if not self.size:
                    yield partial(self._request_here, item)
                    continue
                pending.append(_InFlight(size_of(item), self.size, Future()))
                run_in_thread(partial(self._timed_request, item), pending[-1].answer_and_seconds)
                while len(pending) >= self.size or sum(request.size for request in pending) >= _MOST_BYTES:
                    yield self._take_first(pending)
            while pending:
                yield self._take_first(pending)
        finally:
            wait([future for _, _, future in pending if not future.cancel()])

    def _timed_request(self, item: T) -> tuple[R, float]:
        began = clock.monotonic()
        return self._request(item), clock.monotonic() - began

    def _request_here(self, item: T) -> R:
        """Makes a request in the calling thread, and opens the window once requests keep waiting for a disk."""
        cpu_before = time.thread_time()
        answer, seconds = self._timed_request(item)
        waited = seconds - (time.thread_time() - cpu_before)
        self._slow_in_a_row = self._slow_in_a_row + 1 if waited > _SLOWER_THAN_MEMORY else 0
        if self._slow_in_a_row >= _SLOW_IN_A_ROW:
            self.size = self.size or min(2, self._most)
        return answer

    def _take_first(self, pending: deque[_InFlight]) -> Callable[[], R]:
        """Waits for the oldest request, and resizes the window by how long it took."""
        _, window_at_start, future = pending[0]
        is_awaited = not future.done()
        answer, seconds = future.result()
        pending.popleft()
        if seconds > _SLOWEST_WANTED:
            self.size = max(int(window_at_start * _SLOWEST_WANTED / seconds), self._least, 1)
        elif is_awaited and 2 * seconds < _SLOWEST_WANTED:
            self.size = min(max(self.size, 2 * window_at_start), self._most)
        return lambda: answer


def at_once(request: Callable[[T], R], items: Iterable[T], most: int) -> list[R]:
    """Makes up to `most` requests at a time, or with 0 all in this thread, and returns their answers in order."""
    return [answer() for answer in RequestWindow(request, most, most).map(items)]
