"""Keeps as many requests in flight as the link can serve, each in a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_BYTES = 160 << 20
"""Of the answers that one window has asked for and not yet handed on."""
_SLOWEST_WANTED = 2.5
"""Seconds for a request. On a full link more requests only slow each other, until they look like silence."""
_SLOWER_THAN_MEMORY = 0.0004
"""Seconds that a request waits, beyond its own work, if it has had to go to a disk."""
_SLOW_IN_A_ROW = 4
"""Fewer may only have waited for another thread."""


class _Started(NamedTuple):
    size: int
    window: int
    """The window's size when it started."""
    answer: Future[tuple[object, float]]
    """With the seconds that it took."""


class RequestWindow(Generic[T, R]):
    """Starts `least` requests ahead, and up to `most` while their answers are awaited and still come quickly.

    With none ahead, whoever needs an answer makes the request. That is cheapest for files in the page cache.
    """

    def __init__(self, request: Callable[[T], R], least: int, most: int) -> None:
        self._request, self._least, self._most = request, min(least, most), most
        self.size, self._slow_in_a_row = self._least, 0

    def map(
        self, items: Iterable[T], size_of: Callable[[T], int] = lambda item: 0
    ) -> Generator[Callable[[], R], None, None]:
        """Yields for each item, in order, a function that gives its answer. No thread outlasts the generator."""
        pending: deque[_Started] = deque()
        try:
            for item in items:
                if not self.size:
                    yield partial(self._request_here, item)
                    continue
                pending.append(_Started(size_of(item), self.size, Future()))
                self._start(item, pending[-1].answer)
                while len(pending) >= self.size or sum(started.size for started in pending) >= MOST_BYTES:
                    yield self._take_first(pending)
            while pending:
                yield self._take_first(pending)
        finally:
            wait([started.answer for started in pending if not started.answer.cancel()])

    def _request_here(self, item: T) -> R:
        began, cpu_before = time.monotonic(), time.thread_time()
        answer = self._request(item)
        waited = time.monotonic() - began - (time.thread_time() - cpu_before)
        self._slow_in_a_row = self._slow_in_a_row + 1 if waited > _SLOWER_THAN_MEMORY else 0
        if self._slow_in_a_row >= _SLOW_IN_A_ROW:
            self.size = self.size or min(2, self._most)
        return answer

    def _start(self, item: T, answer: Future[tuple[object, float]]) -> None:
        def work() -> None:
            if answer.set_running_or_notify_cancel():
                began = time.monotonic()
                try:
                    answer.set_result((self._request(item), time.monotonic() - began))
                except BaseException as error:
                    answer.set_exception(error)

        try:
            threading.Thread(target=work, name="casckpt-request", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread once the main script has ended.
            work()

    def _take_first(self, pending: deque[_Started]) -> Callable[[], R]:
        first = pending[0]
        is_awaited = not first.answer.done()
        answer, seconds = first.answer.result()
        pending.popleft()
        if seconds > _SLOWEST_WANTED:
            self.size = max(int(first.window * _SLOWEST_WANTED / seconds), self._least, 1)
        elif is_awaited and 2 * seconds < _SLOWEST_WANTED:
            self.size = min(max(self.size, 2 * first.window), self._most)
        return lambda: answer  # type: ignore[return-value]


def at_once(request: Callable[[T], R], items: Iterable[T], most: int) -> list[R]:
    """Makes up to `most` requests at a time, or with 0 all in this thread, and returns their answers in order."""
    return [answer() for answer in RequestWindow(request, most, most).map(items)]
