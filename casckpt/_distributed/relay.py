"""Rank 0's view of a store, lent to ranks that do not see it. Chunks travel encoded, and are checked on arrival."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from casckpt._backends.base import Backend, Buffer
from casckpt._base.errors import UsageError
from casckpt._distributed.connection import Connection, LostRankError, polling
from casckpt._distributed.group import Group

_CHANNEL = "relay"


class RelayedBackend(Backend):
    """Reads a store by asking rank 0 to."""

    def __init__(self, connection: Connection, url: str) -> None:
        self.url = url
        self._group = Group(connection, _CHANNEL)
        self._lock = threading.Lock()

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        return bytes(self._ask("get", name, offset, size))

    def list(self, prefix: str) -> list[str]:
        return [*self._ask("list", prefix)]

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        raise UsageError(f"only rank 0 writes to {self.url}")

    def delete(self, names: Sequence[str]) -> None:
        raise UsageError(f"only rank 0 deletes from {self.url}")

    def _ask(self, question: str, *arguments: Any) -> Any:
        with self._lock:
            return self._group.ask(question, {0: arguments})[0]


@contextmanager
def relaying(connection: Connection, backend: Backend, ranks: list[int]) -> Iterator[None]:
    """Has a thread on rank 0 answer those ranks' reads until the block ends."""
    group = Group(connection, _CHANNEL)
    done = threading.Event()

    def serve() -> None:
        with suppress(LostRankError):  # The training thread finds out for itself.
            while not done.is_set():
                for _ in polling():  # The pauses start afresh after each question.
                    if sum(group.answer(rank, backend) for rank in ranks) or done.is_set():
                        break

    thread = threading.Thread(target=serve, name="casckpt-relay", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
