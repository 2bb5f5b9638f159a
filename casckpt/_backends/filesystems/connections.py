"""Gives a driver what few have: a limit on waiting, safety in threads and forks, and a new connection after a fault."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from casckpt._base import system
from casckpt._base.clock import clock
from casckpt._base.pool import run_in_thread

T = TypeVar("T")
FileSystem = Any
"""An instance of one of fsspec's drivers."""

_MOST_SHARED = 32
_MOST_SEPARATE = 4
_finalizers: list[weakref.finalize] = []


class _LazyConnection:
    """An instance of a driver, which the first request makes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instance: FileSystem = None

    def serve(self, connect: Callable[[], FileSystem], request: Callable[[FileSystem], T]) -> T:
        with self._lock:
            if self._instance is None:
                self._instance = connect()
                callbacks = (reference.__callback__ for reference in weakref.getweakrefs(self._instance))
                _finalizers.extend(callback for callback in callbacks if isinstance(callback, weakref.finalize))
        self._instance.invalidate_cache()
        return request(self._instance)


class ConnectionPool:
    """One process's connections to one server. An asynchronous driver's is shared; others serve one request each."""

    def __init__(self, *, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._idle = self._new_connections()
        self._turns = threading.Semaphore(len(self._idle))

    def call(
        self,
        connect: Callable[[], FileSystem],
        request: Callable[[FileSystem], T],
        patience: float,
        progress: Callable[[], int],
        breaks_connection: Callable[[BaseException], bool],
    ) -> T:
        """Makes a request, which is left behind with `TimeoutError` once `progress` stands still for `patience` s."""
        with self._turns:
            idle = self._idle
            try:
                connection = idle.pop()
                return _wait_while_moving(partial(connection.serve, connect, request), patience, progress)
            except BaseException as error:
                # After a timeout or Ctrl-C, the request still has the connection.
                is_busy = isinstance(error, TimeoutError) or not isinstance(error, Exception)
                if self._idle is idle and (is_busy or breaks_connection(error)):
                    self._idle = self._new_connections()  # What broke this one has likely broken the others too.
                raise
            finally:
                if self._idle is idle:
                    idle.append(connection)

    def _new_connections(self) -> list[_LazyConnection]:
        """Returns one entry for each request that may be under way at a time."""
        if self._is_shared:
            return [_LazyConnection()] * _MOST_SHARED
        return [_LazyConnection() for _ in range(_MOST_SEPARATE)]


def _wait_while_moving(work: Callable[[], T], patience: float, progress: Callable[[], int]) -> T:
    reached = progress()
    answer = run_in_thread(work)
    while not clock.wait_for(answer, patience):
        if reached == progress():
            raise TimeoutError("timed out")
        reached = progress()
    return answer.result()


def _detach_finalizers() -> None:
    """Keeps a forked child from running a driver's finalizer, which would wait forever for the parent's event loop."""
    while _finalizers:
        _finalizers.pop().detach()


system.after_fork_in_child(_detach_finalizers)
