"""The local store's thread: it writes each snapshot, hands it to the pushers, and rotates."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from contextlib import suppress
from dataclasses import dataclass, field, replace

from casckpt._base.errors import CasckptError, NoSpaceError, TransientError, warn_from_thread
from casckpt._base.pool import Pool, _run
from casckpt._files import Scan
from casckpt._format.contents import Contents
from casckpt._format.precision import rounded
from casckpt._format.record import Record
from casckpt._run.delivery import warn_if_diverged
from casckpt._run.interpreter import call_at_exit, cancel_at_exit, prompt_gil
from casckpt._run.pusher import Pusher
from casckpt._state import Stager
from casckpt._store.collector import Collector
from casckpt._store.encoding import Bases, store_blobs
from casckpt._store.history import History
from casckpt._store.lineage import Lineage
from casckpt._store.repo import Repo
from casckpt._store.retention import Keep, size_cap
from casckpt._store.rotation import rotate
from casckpt._store.writer import Writer, write

LAST_PUSH_PATIENCE = 20.0
"""Seconds in which `close` starts another attempt at a remote that may come back."""
_LAST_COLLECTION_PATIENCE = 2.0


@dataclass
class Snapshot:
    step: int
    contents: Contents
    metrics: dict[str, float]
    tags: list[str]
    files: Scan | None
    final: bool = False
    sharded: bool = False
    """Whether ranks other than 0 have shards to write."""
    taken: float = field(default_factory=time.monotonic)


class Saver:
    """Its `repo` is the caller's to use between `drain` and the next `save`."""

    ranks = 1

    def __init__(
        self, repo: Repo, run: str, keep: Keep | None, precision: dict[str, str], pushers: Sequence[Pusher]
    ) -> None:
        self.repo, self.run, self.pushers = repo, run, pushers
        self._keep, self._precision = keep, precision
        repo.spares_cache = not pushers
        self.stager = Stager(repo.workers)
        self.lineage: Lineage | None = None
        self.bases = Bases(keeps_everything=keep is None)
        self.own: Record | None = None
        """The newest step that this process answers for."""
        self._collector = Collector(repo)
        self._history = History(run, [])
        self._thread = Pool(1)
        self._writing: Future[None] | None = None
        self._last_task: Future[None] | None = None
        self._unfinished_step: int | None = None
        self._has_collected = self._has_pins = self._saved = self._offer_failed = self._is_queued = False
        self._durations: deque[float] = deque(maxlen=5)

    def start(self) -> None:
        self.repo.start()
        self._thread.start()
        for pusher in self.pushers:
            pusher.start()
        call_at_exit(self.close)

    def seconds_per_save(self) -> float | None:
        """The longest recent save with its pushes, or None until each has been timed."""
        own, *pushes = [list(timed) for timed in (self._durations, *(pusher.durations for pusher in self.pushers))]
        return max(own) + max(map(max, pushes), default=0) if own and all(pushes) else None

    def prepare(self, nbytes: int, pinned: bool, replicated: int) -> None:
        self._last_task = self._thread.submit(self.stager.prepare, nbytes, pinned, replicated)

    def release_memory(self) -> None:
        self._thread.submit(self.stager.release)

    def require_shared_store(self) -> None:
        """Collective. Raises unless every rank sees this store."""

    def save_in_background(self, snapshot: Snapshot) -> None:
        self._unfinished_step = snapshot.step
        # Recorded before it is queued: after Ctrl-C in between, the next save must still leave its memory alone.
        self._writing, self._is_queued = Future(), False
        self._thread.submit(_run, self._writing, self._write_or_warn, (snapshot,))
        self._is_queued = True
        self._last_task = self._thread.submit(self._tidy, snapshot.final)

    def save_now(self, snapshot: Snapshot) -> None:
        """In the caller's thread: were it interrupted while waiting, live tensors would be read as they change."""
        self.drain()
        self._write(snapshot)
        self._tidy(snapshot.final)

    def await_write(self) -> None:
        """Waits until the snapshot's memory is free, and raises if it was not stored."""
        if self._writing and not self._is_queued and self._writing.cancel():
            self._writing = None
        if self._writing:
            wait_for([self._writing])
            writing, self._writing = self._writing, None
            writing.result()

    def drain(self, timeout: float | None = None) -> None:
        if self._last_task and wait_for([self._last_task], timeout).not_done:
            raise CasckptError(f"step {self._unfinished_step} is still being saved to {self.repo.url}; wait longer")

    def offer(self, *, final: bool) -> None:
        if self.own and self.pushers:
            self._offer_failed = True
            history = self._listed()
            for pusher in self.pushers:
                pusher.offer(history, self.own, final=final)
            self._offer_failed = False

    def raise_strict_failure(self, step: int) -> None:
        for pusher in self.pushers:
            if pusher.strict and (failure := pusher.take_failure()):
                raise type(failure)(f"step {step} is saved locally, but a push to {pusher.url} failed: {failure}")

    def wait(self, timeout: float | None = None, *, final: bool = False) -> None:
        """Pushes are awaited even after a local failure; the first error is raised, naming all."""
        started = time.monotonic()

        def left() -> float | None:
            return None if timeout is None else max(0.0, started + timeout - time.monotonic())

        self.drain(timeout)
        errors: list[CasckptError] = []
        try:
            self.await_write()
        except CasckptError as error:
            errors.append(error)
        try:
            if self._offer_failed or (final and self._saved):
                self.offer(final=final and self._saved)
        except CasckptError as error:
            errors.append(error)
        patience = LAST_PUSH_PATIENCE if final else 0
        for pusher, ticket in [(pusher, pusher.hurry()) for pusher in self.pushers]:
            failure = pusher.await_delivery(ticket, left())
            while isinstance(failure, TransientError) and time.monotonic() < started + patience:
                time.sleep(min(failure.retry_after or 1, patience))
                failure = pusher.await_delivery(pusher.hurry(), left())
            errors += [failure] if failure else []
        # A step that could not be offered is not pinned, and must not be rotated away.
        if (self._has_pins or self._collector.is_waiting) and not self._offer_failed:
            self._rotate(_LAST_COLLECTION_PATIENCE if final else 0)
        if errors:
            raise errors[0] if len(errors) == 1 else type(errors[0])("; ".join(map(str, errors)))

    def close(self) -> None:
        self.drain()
        try:
            self.wait(final=True)
        finally:
            self.stop()

    def stop(self) -> None:
        cancel_at_exit(self.close)
        for pusher in self.pushers:
            pusher.close()
        self.stager.release()
        self._thread.close()
        self.repo.close()

    def _write_or_warn(self, snapshot: Snapshot) -> None:
        try:
            with prompt_gil():
                self._write(snapshot)
        except CasckptError as error:
            warn_from_thread(str(error))
            raise
        except Exception as error:
            raise CasckptError(f"step {snapshot.step} was not saved: {type(error).__name__}: {error}") from error

    def _write(self, snapshot: Snapshot) -> None:
        try:
            try:
                self._commit(snapshot)
            except NoSpaceError:
                # A killed process may have left debris. No checkpoint is deleted to make room.
                self._collect_debris()
                self._commit(snapshot)
        except CasckptError as error:
            self._collect_debris()
            raise type(error)(f"step {snapshot.step} was not saved, and earlier steps are intact: {error}") from error
        finally:
            if snapshot.files:
                snapshot.files.close()
        self._time(snapshot)

    def _listed(self) -> History:
        self._history = self._history.relisted(self.repo)
        return self._history

    def _time(self, snapshot: Snapshot) -> None:
        self._durations.append(time.monotonic() - snapshot.taken)

    def _commit(self, snapshot: Snapshot) -> None:
        assert self.lineage
        repo, contents = self.repo, rounded(snapshot.contents, self._precision)
        record = self.lineage.record(snapshot.step, snapshot.metrics, snapshot.tags, self._listed())
        record = replace(record, precision=self._precision, ranks=self.ranks)

        def work(writer: Writer) -> tuple[Record, Contents]:
            repo.read_indexes()
            stored = self._store(writer, contents, snapshot)
            sized = replace(record, plain_size=stored.plain_size)
            writer.commit(sized, stored)
            return sized, stored

        self.own, stored = write(repo, work)
        self.lineage.last = self.own
        self.bases.follow(stored)
        self._saved = True

    def _store(self, writer: Writer, contents: Contents, snapshot: Snapshot) -> Contents:
        """Puts the chunks, and returns what the manifest is to hold."""
        store_blobs(writer, contents, self.bases)
        if snapshot.files:
            snapshot.files.check_unchanged()
        return contents

    def _collect_debris(self) -> None:
        self._has_collected = False
        with suppress(CasckptError):  # The save's own error is the one to report.
            self.repo.list_packs()
            self._collector.collect()

    def _tidy(self, final: bool) -> None:
        try:
            with prompt_gil():
                self.offer(final=final)
                self._rotate()
        except Exception as error:
            warn_from_thread(f"steps in {self.repo.url} could not be queued for pushing or rotated: {error}")

    def _rotate(self, patience: float = 0) -> None:
        if not self.own or not self._saved:
            return
        repo, keep = self.repo, self._keep
        history = self._listed()
        pinned = set().union(*(pusher.pinned for pusher in self.pushers))
        self._has_pins = bool(pinned)
        try:
            if rotate(self._collector, history, keep, self.own, pinned) or repo.doom_lists or not self._has_collected:
                self._has_collected = False
                self._collector.collect(cap=size_cap(keep), patience=patience)
                self._has_collected = True
        except CasckptError as error:
            warn_from_thread(f"old steps could not be rotated out of {repo.url} this time: {error}")
        warn_if_diverged(history, self.own, repo.url)
