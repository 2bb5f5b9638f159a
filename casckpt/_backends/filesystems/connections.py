"""Gives a driver what few have: a limit on waiting, safety in threads and forks, and a new connection after a fault."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, TypeVar

from casckpt._base import system
from casckpt._base.pool import Pool

T = TypeVar("T")
FileSystem = Any

_MOST_SHARED, _MOST_SEPARATE = 32, 4
"""Requests at a time. An SSH server turns clients away once ten are logging in."""

_finalizers: list[weakref.finalize] = []


class _Connection:
    """An instance of the driver, made by the first request."""

    def __init__(self, connect: Callable[[], FileSystem]) -> None:
        self._connect, self._lock = connect, threading.Lock()
        self.instance: FileSystem = None

    def serve(self, request: Callable[[FileSystem], T]) -> T:
        with self._lock:
            if self.instance is None:
                self.instance = self._connect()
                callbacks = (reference.__callback__ for reference in weakref.getweakrefs(self.instance))
                _finalizers.extend(callback for callback in callbacks if isinstance(callback, weakref.finalize))
        return request(self.instance)


class Connections:
    """One process's connections to one server. An asynchronous driver's is shared; others serve one request each."""

    def __init__(self, connect: Callable[[], FileSystem], *, is_shared: bool) -> None:
        self._connect, self._is_shared = connect, is_shared
        self._turns = threading.Semaphore(_MOST_SHARED if is_shared else _MOST_SEPARATE)
        self._lock = threading.Lock()
        self._ready: list[_Connection] = []

    def call(
        self,
        request: Callable[[FileSystem], T],
        patience: float,
        position: Callable[[], int],
        is_fatal: Callable[[BaseException], bool],
    ) -> T:
        """Raises `TimeoutError` once `position` has stood still for `patience` seconds. The request may then go on."""
        with self._turns:
            connection = self._take()
            try:
                answer = _within(lambda: connection.serve(request), patience, position)
            except BaseException as error:
                # After a timeout or Ctrl-C, the request still has the connection.
                is_busy = isinstance(error, TimeoutError) or not isinstance(error, Exception)
                self._give_back(connection, is_usable=not is_busy and not is_fatal(error))
                raise
            self._give_back(connection, is_usable=True)
            return answer

    def _take(self) -> _Connection:
        with self._lock:
            if not self._ready:
                self._ready.append(_Connection(self._connect))
            return self._ready[-1] if self._is_shared else self._ready.pop()

    def _give_back(self, connection: _Connection, *, is_usable: bool) -> None:
        with self._lock:
            if is_usable and not self._is_shared:
                self._ready.append(connection)
            elif not is_usable and (connection in self._ready or not self._is_shared):
                # What broke this one has likely broken the idle ones too, and each would cost a retry.
                dropped, self._ready = [connection, *self._ready], []
                for each in [] if self._is_shared else dropped:
                    with suppress(Exception):  # paramiko's has a thread, which would keep it alive.
                        each.instance.client.close()


def _within(work: Callable[[], T], patience: float, position: Callable[[], int]) -> T:
    thread, reached = Pool(1, "casckpt-request"), position()
    try:
        answer = thread.submit(work)
    except RuntimeError:  # Python 3.12 starts no thread once the main script has ended.
        return work()
    thread.close()
    while wait([answer], patience).not_done:
        if reached == position():
            raise TimeoutError("timed out")
        reached = position()
    return answer.result()


def _disown() -> None:
    """At a forked child's exit, a driver's finalizer would wait forever for the parent's event loop."""
    while _finalizers:
        _finalizers.pop().detach()


system.after_fork_in_child(_disown)
