"""Ordered messages between ranks, over the rendezvous store, and knowing when a rank is gone.

No process group is used, so any thread may talk at any time, whatever backend the training has.
"""

import itertools
import os
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgpack

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, warn_from_thread
from casckpt._base.interpreter import call_at_exit, cancel_at_exit
from casckpt._base.system import is_process_alive
from casckpt._distributed.rendezvous import KeyValueStore, Rendezvous
from casckpt._format.names import short_hash
from casckpt._store.repo.leases import this_host

SILENCE = 120.0
"""Seconds without a heartbeat after which a rank counts as dead."""
SILENCE_AFTER_SIGTERM = 10.0
"""The same once this rank has been told to end, which is what launchers do when another has died."""
JOIN_PATIENCE = 1800.0
"""Seconds that the first collective call waits for the other ranks."""
REMINDER = 60.0
"""Seconds after which a rank says whom it is waiting for."""

_HEARTBEAT_INTERVAL = 1.0
_LINGER = 5.0
"""Seconds for which rank 0 stays, when it leaves, for the others to read its last messages."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.05
# Both stores refuse values of a few megabytes.
_PART_SIZE = 2 << 20
_MORE, _LAST = b"+", b"."
"""The first byte of each part of a message."""
_ALIVE, _LEFT = b"a", b"l"
"""The first byte of a heartbeat. The process follows, or the reason for leaving."""
_ALL_MUST_CALL = (
    "every rank must call resume, due, save and close, on a Run of the same name; for a Run on one rank alone, "
    "pass group=None"
)


class LostRankError(CasckptError):
    """The ranks can no longer work together."""


def polling() -> Iterator[float]:
    """Yields the seconds waited so far, with pauses that add about a tenth to the wait."""
    started = clock.monotonic()
    while True:
        yield (waited := clock.monotonic() - started)
        clock.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _has_gone(heartbeat: bytes) -> bool:
    """Returns whether the heartbeat's rank has left, or was a process on this machine that has ended."""
    if not heartbeat.startswith(_ALIVE):
        return heartbeat.startswith(_LEFT)
    host, pid, _ = heartbeat[1:].decode().split()
    return host == this_host() and not is_process_alive(int(pid))


class Connection:
    """Carries messages between rank 0 and each other rank. Those on one channel keep their order."""

    def __init__(self, group: Rendezvous, name: str, is_terminating: Callable[[], bool]) -> None:
        self._is_terminating = is_terminating
        self.rank, self.size = group.rank, len(group.members)
        self.peers = [0] if self.rank else list(range(1, self.size))
        self.joined = False
        self._connect = group.connect
        self._lobby = f"casckpt/{short_hash((group.members, group.label, name), 16)}"
        """The key under which rank 0 announces the session, which is the prefix of all other keys."""
        self._store: KeyValueStore
        self._session = ""
        self._counts: Counter[tuple[str, int, int]] = Counter()
        self._lost: str | None = None
        """Why the ranks can no longer talk."""
        self._dead_rank: int | None = None
        self._beats = itertools.count()
        self._leaving = threading.Event()
        self._threads: list[threading.Thread] = []
        self.before_leaving: Callable[[], None] = lambda: None

    def join(self) -> None:
        """Meets the other ranks, and agrees on fresh keys, as the store may still hold those of an earlier run."""
        with self._talking():
            if self.joined:
                return
            self._store = self._connect()
            if self.rank:
                self._knock()
            else:
                self._admit()
        self.joined = True
        self.repeat(self._beat, _HEARTBEAT_INTERVAL)
        call_at_exit(self.leave)

    def repeat(self, work: Callable[[], object], interval: float) -> None:
        """Does `work` again and again in a thread of its own, until this rank leaves."""

        def loop() -> None:
            # The next message finds out about a lost rank too, and has someone to tell.
            with suppress(RuntimeError, LostRankError):
                work()
                while not self._leaving.wait(interval):
                    work()

        self._threads.append(threading.Thread(target=loop, name="casckpt-ranks", daemon=True))
        self._threads[-1].start()

    def _admit(self) -> None:
        """Announces a new session, waits for a ticket from each rank, and returns the tickets once all have come."""
        store = self._store
        self._session = f"{self._lobby}-{secrets.token_hex(8)}"
        store.put(self._lobby, self._session.encode())
        tickets: dict[int, bytes] = {}
        for rank in self.peers:
            for _ in self._polling_for(rank, JOIN_PATIENCE):
                if ticket := store.get(f"{self._session}/knock/{rank}"):
                    tickets[rank] = ticket
                    break
        for rank, ticket in tickets.items():
            store.put(f"{self._session}/welcome/{rank}", ticket)

    def _knock(self) -> None:
        """Leaves a ticket in each session that is announced, until rank 0 returns it. The first may be an old one."""
        store = self._store
        ticket = secrets.token_bytes(8)
        for _ in self._polling_for(0, JOIN_PATIENCE):
            if (session := store.get(self._lobby)) and session.decode() != self._session:
                self._session = session.decode()
                store.put(f"{self._session}/knock/{self.rank}", ticket)
            if session and store.get(f"{self._session}/welcome/{self.rank}") == ticket:
                return

    def _polling_for(self, rank: int, patience: float | None = None) -> Iterator[float]:
        """Polls, with a warning if the rank keeps this one waiting, and an error after `patience`."""
        reminded = False
        for waited in polling():
            yield waited
            if patience and waited > patience:
                raise LostRankError(f"rank {rank} did not come in {patience:.0f} s; {_ALL_MUST_CALL}")
            if waited > REMINDER and not reminded:
                reminded = True
                warn_from_thread(f"rank {self.rank} is waiting for rank {rank}; {_ALL_MUST_CALL}")

    def leave(self, reason: str | None = None) -> None:
        """Ends the connection, and tells the others at once. Without a `reason`, this rank has simply finished."""
        if self.joined and not reason and not self._lost:
            self.before_leaving()
        if not self.joined or self._leaving.is_set():
            return
        self._lost = reason or f"rank {self.rank} has closed its Run, or ended"
        self._leaving.set()
        cancel_at_exit(self.leave)
        # The heartbeat must not overwrite the last words, and no thread may be in the store's code as Python ends.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_LINGER if thread is self._threads[0] else _HEARTBEAT_INTERVAL)
        with suppress(RuntimeError):
            self._store.put(self._heartbeat_key(self.rank), _LEFT + self._lost.encode(errors="replace"))
            # The store may end with rank 0's process, and the others have yet to read its last words.
            staying = [] if self.rank else self.peers
            for waited in polling():
                staying = [
                    rank for rank in staying if rank != self._dead_rank and not _has_gone(self._heartbeat_of(rank))
                ]
                if not staying or waited > min(_LINGER, SILENCE):
                    break

    def send(self, channel: str, rank: int, value: Any) -> None:
        data = msgpack.packb(value, unicode_errors="surrogatepass")
        with self._talking():
            for start in range(0, len(data), _PART_SIZE):
                end = start + _PART_SIZE
                marker = _MORE if end < len(data) else _LAST
                self._store.put(self._key(channel, self.rank, rank), marker + data[start:end])
                self._counts[channel, self.rank, rank] += 1

    def has_mail(self, channel: str, rank: int) -> bool:
        with self._talking():
            return self._store.get(self._key(channel, rank, self.rank)) is not None

    def receive(self, channel: str, rank: int, *, remind: bool = False) -> Any:
        """Returns the next message from that rank. It waits for as long as the rank shows that it is alive."""
        data = bytearray()
        with self._talking():
            while True:
                key = self._key(channel, rank, self.rank)
                part = self._await(
                    partial(self._store.get, key), rank, self._polling_for(rank) if remind else polling()
                )
                self._store.delete(key)
                self._counts[channel, rank, self.rank] += 1
                data += memoryview(part)[1:]
                if part.startswith(_LAST):
                    return msgpack.unpackb(data, unicode_errors="surrogatepass")

    def post(self, notice: Any) -> None:
        """Puts up a notice for all ranks to read, in place of this rank's last one."""
        with self._talking():
            self._store.put(f"{self._session}/notice/{self.rank}", msgpack.packb(notice, unicode_errors="replace"))

    def await_notice(self, rank: int, is_awaited: Callable[[Any], bool]) -> None:
        """Shows each notice of that rank to `is_awaited`, or None before the first, for as long as the rank lives."""

        def look() -> bytes | None:
            notice = self._store.get(f"{self._session}/notice/{rank}")
            return b"" if is_awaited(notice and msgpack.unpackb(notice)) else None

        with self._talking():
            self._await(look, rank, polling())

    def _await(self, look: Callable[[], bytes | None], rank: int, waits: Iterator[float]) -> bytes:
        """Returns the first value that `look` finds. Raises if the rank leaves, dies or falls silent before that."""
        heartbeat = b""
        checked = silent = 0.0
        has_died = False
        while (value := look()) is None:
            if self._lost or heartbeat.startswith(_LEFT):
                raise LostRankError(self._lost or heartbeat[1:].decode())
            patience = min(SILENCE, SILENCE_AFTER_SIGTERM) if self._is_terminating() else SILENCE
            if has_died or silent > patience:
                self._dead_rank = rank
                fate = "has died" if has_died else f"has shown no sign of life for {patience:.0f} s"
                raise LostRankError(f"rank {rank} {fate}")
            if (waited := next(waits)) - checked >= _HEARTBEAT_INTERVAL / 4:
                checked = waited
                before, heartbeat = heartbeat, self._heartbeat_of(rank)
                # Counted in looks, not by the clock: this process may itself have been suspended.
                silent = silent + _HEARTBEAT_INTERVAL / 4 if heartbeat == before else 0.0
                has_died = heartbeat == before and _has_gone(heartbeat)
        return value

    def _key(self, channel: str, sender: int, receiver: int) -> str:
        return f"{self._session}/{channel}/{sender}-{receiver}-{self._counts[channel, sender, receiver]}"

    def _heartbeat_key(self, rank: int) -> str:
        return f"{self._session}/heartbeat/{rank}"

    def _heartbeat_of(self, rank: int) -> bytes:
        return self._store.get(self._heartbeat_key(rank)) or b""

    def _beat(self) -> None:
        signs = f"{this_host()} {os.getpid()} {next(self._beats)}"
        self._store.put(self._heartbeat_key(self.rank), _ALIVE + signs.encode())

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Surrounds a use of the store. If that or a rank has gone, this rank leaves too."""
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
