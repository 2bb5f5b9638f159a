"""Worker threads that, unlike `concurrent.futures`' pools, still take work while the interpreter exits."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def _run(future: Future[Any], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)


def _work(tasks: SimpleQueue[Any]) -> None:
    while task := tasks.get():
        _run(*task)
        del task  # An idle thread must not keep its last buffers alive.
    tasks.put(None)


class Pool:
    """`size` daemon threads, started at first use. With size 0, work runs in the caller."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pid = 0
        self._tasks: SimpleQueue[Any] = SimpleQueue()

    def start(self) -> None:
        """Starts the threads now: Python 3.12 starts none once the main script has ended."""
        if self._pid == os.getpid():
            return
        self._pid, self._tasks = os.getpid(), SimpleQueue()
        weakref.finalize(self, self._tasks.put, None).atexit = False  # type: ignore[misc]
        for _ in range(self.size):
            threading.Thread(target=_work, args=(self._tasks,), name="casckpt", daemon=True).start()

    def close(self) -> None:
        """Lets the threads end once the queued work is done. Later work starts new ones."""
        self._tasks.put(None)
        self._pid = 0

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        future: Future[R] = Future()
        if self.size:
            self.start()
            self._tasks.put((future, function, args))
        else:
            _run(future, function, args)
        return future

    def map(self, function: Callable[[T], R], items: Iterable[T], ahead: int = 0) -> Generator[R, None, None]:
        """Results in order, at most `ahead` in flight (twice the threads by default).

        No call is still running once the generator has ended or been closed.
        """
        if not self.size:
            yield from map(function, items)
            return
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(self.submit(function, item))
                if len(pending) >= (ahead or 2 * self.size):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])
