"""Starts the helper process, and sends it calls.

Each call has a loopback connection of its own. Unlike a pipe, that has timeouts on every system and needs no
thread here, where none can be started while the interpreter exits.
"""

import atexit
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import msgpack

from casckpt._backends.base import Buffer
from casckpt._base import system

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from casckpt._backends.hub.helper import serve; serve()"


class FailedRequest(NamedTuple):
    """A request that went wrong. The status is 0 if there was no proper answer."""

    status: int
    detail: str
    headers: Mapping[str, str] = {}
    address: str = ""


def send(connection: socket.socket, *parts: Buffer) -> None:
    """Sends the parts as one message, with its length in front."""
    for part in (sum(memoryview(part).nbytes for part in parts).to_bytes(8, "big"), *parts):
        connection.sendall(part)


def receive(stream: BinaryIO) -> bytes:
    """Returns the next message that `send` made."""
    size = int.from_bytes(prefix := stream.read(8), "big")
    if len(prefix) < 8 or len(message := stream.read(size)) < size:
        raise ConnectionError("the helper process ended")
    return message


class HelperProcess:
    """The parent's handle on the helper, which is started at the first call, and again whenever it has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._port, self._key = 0, b""

    def ask(self, request: object, body: Sequence[Buffer], patience: float) -> bytes:
        """Returns the packed reply, or raises `OSError`. A helper that stands still for `patience` s is killed."""
        with self._lock:
            process = self._process
            if not self._port or not process or process.poll() is not None:
                process = self._start()
            address, key = ("127.0.0.1", self._port), self._key
        try:
            with socket.create_connection(address, patience) as connection, connection.makefile("rb") as stream:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(key)
                send(connection, msgpack.packb(request, unicode_errors="surrogatepass"))
                send(connection, *body)
                while not (reply := receive(stream)):  # An empty message is a sign of progress.
                    pass
                return reply
        except TimeoutError:
            _kill(process)
            raise

    def stop(self) -> None:
        if self._process:
            _kill(self._process)

    def disown(self) -> None:
        """Lets go of the helper in a forked child, whose copy of the pipe would keep it alive after its parent."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.poll()  # It is no child of this process, so this marks it as ended.
        self._lock = threading.Lock()
        self._process = None

    def _start(self) -> "subprocess.Popen[bytes]":
        self._port = 0
        self.stop()
        environment = {name: value for name, value in os.environ.items() if name not in TOKEN_VARIABLES}
        with system.no_forking():  # `Popen` would wait for the end of a child that inherited one of its pipes.
            process = self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, sys.path)],
                bufsize=0,
                stdin=subprocess.PIPE,  # Never written to: the helper exits when it closes.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**environment, "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                start_new_session=True,  # Out of reach of Ctrl-C, and of signals to the process group.
            )
        assert process.stdout
        line = b""
        with process.stdout:
            for line in process.stdout:
                if ready := re.search(rb"listening (\d+) (\w+)", line):
                    self._key, self._port = ready[2], int(ready[1])
                    return process
        raise ConnectionError(f"the helper process did not start: {line.decode(errors='replace')}")


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    if process.stdin:
        process.stdin.close()


HELPER = HelperProcess()
"""Serves every Hub backend of this process. It holds no state, so a new one can take over at any time."""
system.after_fork_in_child(HELPER.disown)
atexit.register(HELPER.stop)
