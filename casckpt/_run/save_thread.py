"""The thread that writes a run's snapshots, one at a time."""

import math
from collections.abc import Callable
from concurrent.futures import Future

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, as_casckpt_error, warn_from_thread
from casckpt._base.pool import Pool


class SaveThread:
    """Runs work in order, and keeps the outcome of the last write for the next call to raise."""

    def __init__(self, url: str) -> None:
        self._url, self._pool = url, Pool(1)
        self._writing: Future[None] | None = None
        self._is_queued = False
        self._step: int | None = None

    def start(self) -> None:
        self._pool.start()

    def submit(self, work: Callable[[], object]) -> None:
        self._pool.submit(work)

    def close(self) -> None:
        """Ends the thread once its work is done, without waiting for that."""
        self._pool.close()

    def submit_write(self, step: int, write: Callable[[], None]) -> None:
        # Recorded before it is queued, so that even after Ctrl-C the next save leaves its memory alone.
        self._step, self._is_queued, self._writing = step, False, Future()
        self._pool.submit(_warning_of_failure, write, future=self._writing)
        self._is_queued = True

    def await_write(self) -> None:
        """Waits until the snapshot's memory is free, and raises if it was not stored."""
        if not (writing := self._writing):
            return
        if not self._is_queued and writing.cancel():
            self._writing = None
            return
        error, self._writing = writing.exception(), None
        if isinstance(error, CasckptError):
            raise error
        if error:
            raise CasckptError(f"step {self._step} was not saved: {as_casckpt_error(error)}") from error

    def becomes_idle(self, seconds: float | None) -> bool:
        return self._pool.wait_until_idle(seconds)

    def drain(self, deadline: float = math.inf) -> None:
        """Waits for all its work. Until more is submitted, the local store is then the caller's to use."""
        if not self.becomes_idle(None if deadline == math.inf else max(0.01, deadline - clock.monotonic())):
            raise CasckptError(f"step {self._step} is still being saved to {self._url}; wait longer")


def _warning_of_failure(write: Callable[[], None]) -> None:
    """The next call, which raises the error, may be many minutes away."""
    try:
        write()
    except CasckptError as error:
        warn_from_thread(str(error))
        raise
