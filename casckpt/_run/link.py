"""Ordered messages between ranks, over the rendezvous store, and knowing when a rank is gone.

No process group is used, so any thread may talk at any time, whatever backend the training has.
"""

import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgpack

from casckpt._base.errors import CasckptError, warn_from_thread
from casckpt._format.names import short_hash
from casckpt._run.interpreter import call_at_exit, cancel_at_exit
from casckpt._state import Board, Group

SILENCE = 120.0
"""Seconds without a pulse after which a rank counts as dead."""
JOIN_PATIENCE = 1800.0
"""Seconds that the first collective call waits for the other ranks."""
REMINDER = 60.0
"""Seconds after which a rank says whom it is waiting for."""

_PULSE_INTERVAL, _LINGER = 1.0, 5.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.05
# Both stores refuse values of a few megabytes.
_PART_SIZE = 2 << 20
_MORE, _LAST, _ALIVE, _LEFT = b"+", b".", b"a", b"l"
_ALL_MUST_CALL = "every rank must call resume, due, save and close; for a Run on one rank alone, pass group=None"


class LostRankError(CasckptError):
    """The ranks can no longer work together."""


def polling() -> Iterator[float]:
    """Yields the seconds waited so far, with pauses that add about a tenth to the wait."""
    started = time.monotonic()
    while True:
        yield (waited := time.monotonic() - started)
        time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))


class Link:
    """Rank 0 talks to each other rank. Messages on one `lane` keep their order; lanes are independent."""

    def __init__(self, group: Group, name: str) -> None:
        self.rank, self.size = group.rank, len(group.members)
        self.peers = [0] if self.rank else list(range(1, self.size))
        self.joined = False
        self._connect, self._lobby = group.connect, f"casckpt/{short_hash((group.members, name), 16)}"
        self._board: Board
        self._session = ""
        self._counts: Counter[tuple[str, int, int]] = Counter()
        self._lost: str | None = None
        self._leaving = threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="casckpt-pulse", daemon=True)

    def join(self) -> None:
        """Agrees on fresh keys: the store may still hold those of an earlier run, or of a restarted job."""
        with self._reaching():
            if self.joined:
                return
            self._board = self._connect()
            if self.rank:
                self._knock()
            else:
                self._admit()
        self.joined = True
        self._pulse.start()
        call_at_exit(self.leave)

    def _admit(self) -> None:
        board, self._session = self._board, f"{self._lobby}-{secrets.token_hex(8)}"
        board.put(self._lobby, self._session.encode())
        tickets: dict[int, bytes] = {}
        for rank in self.peers:
            for _ in self._awaiting(rank, JOIN_PATIENCE):
                if ticket := board.get(f"{self._session}/knock/{rank}"):
                    tickets[rank] = ticket
                    break
        for rank, ticket in tickets.items():
            board.put(f"{self._session}/welcome/{rank}", ticket)

    def _knock(self) -> None:
        board, ticket = self._board, secrets.token_bytes(8)
        for _ in self._awaiting(0, JOIN_PATIENCE):
            if (session := board.get(self._lobby)) and session.decode() != self._session:
                self._session = session.decode()
                board.put(f"{self._session}/knock/{self.rank}", ticket)
            if session and board.get(f"{self._session}/welcome/{self.rank}") == ticket:
                return

    def _awaiting(self, rank: int, patience: float | None = None) -> Iterator[float]:
        reminded = False
        for waited in polling():
            yield waited
            if patience and waited > patience:
                raise LostRankError(f"rank {rank} did not come in {patience:.0f} s; {_ALL_MUST_CALL}")
            if waited > REMINDER and not reminded:
                reminded = True
                warn_from_thread(f"rank {self.rank} is waiting for rank {rank}; {_ALL_MUST_CALL}")

    def leave(self, reason: str | None = None) -> None:
        """Tells the others at once. Without a `reason`, this rank has simply finished."""
        if not self.joined or self._leaving.is_set():
            return
        self._lost = reason or f"rank {self.rank} has closed its Run, or ended"
        self._leaving.set()
        cancel_at_exit(self.leave)
        self._pulse.join(_LINGER)
        with suppress(RuntimeError):
            self._board.put(self._pulse_key(self.rank), _LEFT + self._lost.encode(errors="replace"))
            # The store may end with rank 0's process, and the others have yet to read its last words.
            staying = [] if self.rank else self.peers
            for waited in polling():
                staying = [rank for rank in staying if not self._pulse_of(rank).startswith(_LEFT)]
                if not staying or waited > min(_LINGER, SILENCE):
                    break

    def send(self, lane: str, rank: int, value: Any) -> None:
        data = msgpack.packb(value, unicode_errors="surrogatepass")
        with self._reaching():
            for start in range(0, len(data), _PART_SIZE):
                end = start + _PART_SIZE
                self._board.put(
                    self._key(lane, self.rank, rank), (_MORE if end < len(data) else _LAST) + data[start:end]
                )
                self._counts[lane, self.rank, rank] += 1

    def has_mail(self, lane: str, rank: int) -> bool:
        with self._reaching():
            return self._board.get(self._key(lane, rank, self.rank)) is not None

    def receive(self, lane: str, rank: int, *, remind: bool = False) -> Any:
        """Waits for as long as the rank shows that it is alive."""
        data = bytearray()
        with self._reaching():
            while True:
                key = self._key(lane, rank, self.rank)
                part = self._await_key(key, rank, self._awaiting(rank) if remind else polling())
                self._board.delete(key)
                self._counts[lane, rank, self.rank] += 1
                data += memoryview(part)[1:]
                if part.startswith(_LAST):
                    return msgpack.unpackb(data, unicode_errors="surrogatepass")

    def _await_key(self, key: str, rank: int, waits: Iterator[float]) -> bytes:
        pulse, checked, silent = b"", 0.0, 0.0
        while (value := self._board.get(key)) is None:
            if self._lost or pulse.startswith(_LEFT):
                raise LostRankError(self._lost or pulse[1:].decode())
            if silent > SILENCE:
                raise LostRankError(f"rank {rank} has shown no sign of life for {SILENCE:.0f} s")
            if (waited := next(waits)) - checked >= _PULSE_INTERVAL / 4:
                before, pulse, checked = pulse, self._pulse_of(rank), waited
                # Counted in looks, not by the clock: this process may itself have been suspended.
                silent = silent + _PULSE_INTERVAL / 4 if pulse == before else 0.0
        return value

    def _key(self, lane: str, sender: int, receiver: int) -> str:
        return f"{self._session}/{lane}/{sender}-{receiver}-{self._counts[lane, sender, receiver]}"

    def _pulse_key(self, rank: int) -> str:
        return f"{self._session}/pulse/{rank}"

    def _pulse_of(self, rank: int) -> bytes:
        return self._board.get(self._pulse_key(rank)) or b""

    def _beat(self) -> None:
        with suppress(RuntimeError):  # The next message finds out too, and has someone to tell.
            for number in itertools.count():
                self._board.put(self._pulse_key(self.rank), _ALIVE + b"%d" % number)
                if self._leaving.wait(_PULSE_INTERVAL):
                    return

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        if self._lost:
            raise LostRankError(self._lost)
        try:
            try:
                yield
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise LostRankError(f"the ranks' rendezvous store is gone, as when rank 0 dies: {cause}") from error
        except LostRankError as error:
            self.leave(str(error))
            raise
