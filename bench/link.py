"""A relay on loopback that makes a server seem far away: each reply starts late, and each connection is slow."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

from bench.harness import Worker
from tests.servers.buckets import S3Server

_PIECE = 512 << 10
_MOST_CREDIT = 0.01
"""Seconds by which a sender may make up for having been woken late."""


class _Pace:
    def __init__(self, rate: float) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def reserve(self, size: int) -> float:
        """Returns when that many more bytes will have passed."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic() - _MOST_CREDIT) + size / self._rate
            return self._free_at


class _Relay:
    def __init__(self, port: int, delay: float, connection_rate: float, link_rate: float) -> None:
        self._port, self._delay, self._connection_rate = port, delay, connection_rate
        self._up, self._down = _Pace(link_rate), _Pace(link_rate)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        threading.Thread(target=self._accept, daemon=True).start()

    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        reply_due = 0.0

        def asked() -> float:
            nonlocal reply_due
            reply_due = time.monotonic() + self._delay
            return 0.0

        time.sleep(self._delay)  # The handshake.
        with client, socket.create_connection(("127.0.0.1", self._port)) as server:
            asking = threading.Thread(target=self._pass_on, args=(client, server, self._up, asked), daemon=True)
            asking.start()
            self._pass_on(server, client, self._down, lambda: reply_due)
            asking.join()

    def _pass_on(self, source: socket.socket, sink: socket.socket, link: _Pace, due: Callable[[], float]) -> None:
        """The bytes stay in the kernel, as the relay shares its cores with what is measured."""
        (out_of, into), own = os.pipe(), _Pace(self._connection_rate)
        with suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIECE)
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while size := os.splice(source.fileno(), into, _PIECE):
                _sleep_until(due())
                _sleep_until(max(own.reserve(size), link.reserve(size)))
                while size:
                    size -= os.splice(out_of, sink.fileno(), size)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        os.close(out_of)
        os.close(into)


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


@contextmanager
def far_away(server: S3Server, delay: float, connection_rate: float, link_rate: float) -> Iterator[SimpleNamespace]:
    """Gives an object with the `environment` that reaches the server that way. Rates are bytes a second, each way."""
    with Worker() as relay:
        relay.create(_Relay, urlsplit(server.endpoint).port, delay, connection_rate, link_rate)
        yield SimpleNamespace(environment=server.environment | {"AWS_ENDPOINT_URL": relay.call("endpoint")})
