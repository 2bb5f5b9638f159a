"""Worker threads that, unlike `concurrent.futures`' pools, still take work while the interpreter exits."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from itertools import filterfalse
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_Tasks = SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[object, ...]] | None]


class Pool:
    """`size` daemon threads, started at first use. With size 0, work runs in the caller."""

    def __init__(self, size: int, name: str = "casckpt") -> None:
        self.size, self._name = size, name
        self._pid = 0
        self._tasks: _Tasks = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Starts the threads now: Python 3.12 starts none once the main script has ended."""
        if self._pid == os.getpid():
            return
        self.close()
        self._tasks, self._threads = SimpleQueue(), []
        weakref.finalize(self, self._tasks.put, None).atexit = False
        for _ in range(self.size):
            thread = threading.Thread(target=_work, args=(self._tasks,), name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._pid = os.getpid()

    def close(self) -> None:
        """Lets the threads end once the queued work is done. Later work starts new ones."""
        self._pid = 0
        self._tasks.put(None)

    def wait_until_idle(self, timeout: float | None = None) -> bool:
        """Waits until a pool of one thread has done all that was queued. Returns False if the time ran out."""
        if self._pid == os.getpid():
            return not wait([self.submit(tuple)], timeout).not_done
        for thread in self._threads:
            thread.join(timeout)
        return not any(thread.is_alive() for thread in self._threads)

    def submit(self, function: Callable[..., R], *args: object, future: Future[R] | None = None) -> Future[R]:
        """Queues a call. Pass a `future` to keep hold of it even if Ctrl-C comes just as it is queued."""
        future = future or Future()
        if self.size:
            self.start()
            self._tasks.put((future, function, args))
        else:
            future.set_result(function(*args))
        return future

    def map(self, function: Callable[[T], R], items: Iterable[T], ahead: int = 0) -> Generator[R, None, None]:
        """Yields the results in order, with at most `ahead` calls in flight (twice the threads by default).

        No call is still running once the generator has ended or been closed.
        """
        if not self.size:
            yield from map(function, items)
            return
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(Future())
                self.submit(function, item, future=pending[-1])
                if len(pending) >= (ahead or 2 * self.size):
                    pending[0].exception()  # This waits. Only then may it leave `pending`.
                    yield pending.popleft().result()
            while pending:
                pending[0].exception()
                yield pending.popleft().result()
        finally:
            wait(list(filterfalse(Future.cancel, pending)))


def run_in_thread(function: Callable[[], R], future: Future[R] | None = None) -> Future[R]:
    """Calls `function` in a daemon thread of its own, which can be left behind. `future` is as for `Pool.submit`."""
    future = future or Future()
    tasks: _Tasks = SimpleQueue()
    tasks.put((future, function, ()))
    tasks.put(None)
    try:
        threading.Thread(target=_work, args=(tasks,), name="casckpt-request", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread once the main script has ended.
        _work(tasks)
    return future


def _work(tasks: _Tasks) -> None:
    # This calls no helper outside the `try`: a MemoryError there would end the thread, and leave its futures waiting.
    while task := tasks.get():
        future, function, args = task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)
        del task, future, function, args  # An idle thread must not keep its last buffers alive.
    tasks.put(None)
