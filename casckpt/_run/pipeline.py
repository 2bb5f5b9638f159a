"""What follows once `save` has taken a step: it is written and offered to the uploaders, and the store is rotated."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, warn_from_thread
from casckpt._base.interpreter import call_at_exit, cancel_at_exit
from casckpt._base.system import after_fork_in_child
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.coordinator import Coordinator, PushStatus
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._run.finder import Finder
from casckpt._run.launchers import timed_against_grace
from casckpt._run.push.uploads import Uploads
from casckpt._run.rotation import Rotation
from casckpt._run.save_thread import SaveThread
from casckpt._run.schedule import Schedule
from casckpt._state import Stager
from casckpt._store.copy.mending import Mender, StepInMemory
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.retention import Keep
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.kept import KeptChunks
from casckpt._store.repo.repo import Repository

_LAST_COLLECTION_PATIENCE = 2.0

_unclosed: set["SavePipeline"] = set()
"""Of this process, whether or not the program still refers to them."""
after_fork_in_child(_unclosed.clear)


class SavePipeline:
    """The background work of one run, and the life of its threads. It outlives a run that is dropped unclosed."""

    def __init__(
        self,
        repo: Repository,
        run: str,
        keep: Keep | None,
        uploads: Uploads,
        coordinator: Coordinator,
        schedule: Schedule,
        finder: Finder,
    ) -> None:
        self.repo, self.run, self.uploads, self.coordinator, self.schedule = repo, run, uploads, coordinator, schedule
        self.rotation = Rotation(repo, run, keep, uploads, coordinator, self.is_ending)
        self.thread, self.stager = SaveThread(repo.url), Stager(repo.workers)
        self.lineage: Lineage | None = None
        self.bases = Bases(keeps_everything=keep is None, kept=KeptChunks())
        self.latest: Record | None = None
        """The newest step that this process answers for."""
        self.last_step: StepInMemory | None = None
        self._mender, self._finder = Mender(repo, run), finder
        self.has_saved = self.is_parked = False
        self._durations: deque[float] = deque(maxlen=5)
        self._last_status: PushStatus | None = None

    def submit(self, draft: Draft, *, sharded: bool, final: bool) -> None:
        """Writes, pushes and rotates. Only a snapshot goes to the background, as live tensors may change."""
        write = partial(self._write, draft, sharded, clock.monotonic())
        if draft.is_snapshot:
            self.thread.submit_write(draft.step, write)
            self.thread.submit(partial(self._push_and_rotate, final=final))
        else:
            self.thread.drain()
            write()
            self._push_and_rotate(final=final)

    def _write(self, draft: Draft, sharded: bool, started: float) -> None:
        try:
            with timed_against_grace(self.repo.url):
                stored = self._save(draft, sharded)
            self.bases.follow(stored)
            if sharded or not self.coordinator.rank:
                self.last_step = StepInMemory.of(draft, None if sharded else stored, self.latest)
        except Exception as error:
            if not self.coordinator.rank:
                self.repo.events.failed(draft.step, self.repo.url, started, "", error)
            raise
        finally:
            if draft.files:
                draft.files.close()
        self._durations.append(clock.monotonic() - started)
        if self.latest and not self.coordinator.rank:
            self.repo.announce("saved", draft.step, self.latest.added_size, started)

    def _save(self, draft: Draft, sharded: bool) -> Contents:
        """Collective. Returns what this rank's next save can build on."""
        lineage = self.lineage
        previous = lineage.last if lineage and lineage.last and lineage.last.run == self.run else None
        try:
            save = partial(self.coordinator.save_step, self.repo, draft, self.bases, lineage, sharded)
            stored = self.rotation.with_room(save, previous)
        except CasckptError as error:
            fate = "confirmed" if isinstance(error, LostRankError) else "saved"
            raise type(error)(f"step {draft.step} was not {fate}, and earlier steps are intact: {error}") from error
        if lineage:
            self.latest, self.has_saved = lineage.last, True
        return stored

    def _push_and_rotate(self, *, final: bool) -> None:
        try:
            if self.uploads.offered is not self.latest:
                self.offer(final=final)
            if self.latest and self.rotation.is_due:
                self._mender.mend()
                self.rotation.prune(self.latest)
        except Exception as error:  # `wait` and `close` try again, and raise.
            warn_from_thread(f"steps in {self.repo.url} could not be queued for pushing or rotated: {error}")

    def offer(self, *, final: bool) -> None:
        """Tells the uploaders of the latest step. If that fails, the next wait tries again."""
        if not self.latest or self.latest.interim or not self.uploads.active:
            self.uploads.offered = self.latest
            return
        self.uploads.offered = None
        if final:  # Another process may have tagged a step since the last save.
            self.repo.refresh(packs=False, run=self.run)
        self.uploads.offer(self.rotation.history(), self.latest, final=final)

    def is_ending(self) -> bool:
        """Whether the next save is the last, after SIGTERM or before the time limit."""
        return self.schedule.is_ending(self._seconds_per_save)

    def _seconds_per_save(self) -> float | None:
        own, push = list(self._durations), self.uploads.longest_push()
        return max(own) + push if own and push is not None else None

    def push_status(self) -> PushStatus:
        return self._last_status or self.uploads.status(self.latest)

    def finish(self, deadline: float, *, is_closing: bool) -> None:
        """Awaits the write, the pushes and the rotation. Each is tried even if one before failed; all are named."""
        self.thread.drain(deadline)
        errors: list[CasckptError] = []
        is_withheld = bool(self.latest and self.latest.interim)  # Then a remote may have nothing yet to check.
        is_last = is_closing and self.has_saved and not self.is_parked and not is_withheld
        with _collecting(errors):
            self.thread.await_write()
        if is_last or self.uploads.offered is not self.latest:
            with _collecting(errors):
                self.offer(final=is_last)
        is_late = is_closing and self.schedule.deadline <= clock.monotonic()  # Before the check uses up the time.
        with _collecting(errors):
            self._mend(deadline, is_closing)
        if not is_closing:  # At the end, the other ranks hear the outcome from the first.
            with _collecting(errors):
                self.coordinator.await_pushes(deadline)
        limit = self.schedule.deadline if is_closing else None
        is_done = is_last and not self.is_ending()
        errors += self.uploads.wait(deadline, limit=limit, is_late=is_late, is_last=is_last, is_done=is_done)
        # A step that could not be offered is not owed to a remote yet, and must not be rotated away.
        if self.latest and self.rotation.is_due and self.uploads.offered is self.latest and not self.is_parked:
            patience = min(_LAST_COLLECTION_PATIENCE, deadline - clock.monotonic()) if is_closing else 0
            with _collecting(errors, f"old steps could not be rotated out of {self.repo.url}: "):
                self.rotation.prune(self.latest, max(0, patience))
        with _collecting(errors):
            if loss := self._mender.loss(self.rotation.keep, is_final=is_closing):
                raise loss
        self.repo.events.flush(min(deadline, self.schedule.deadline))
        if errors:
            raise errors[0] if len(errors) == 1 else type(errors[0])("; ".join(map(str, errors)))

    def _mend(self, deadline: float, is_closing: bool) -> None:
        """Repairs the local steps from the remotes. At the end, it first checks all of the last step."""
        if is_closing and self.last_step:
            in_time = min(deadline, self.schedule.deadline)
            if not self._mender.check(self.bases, in_time, is_leader=not self.coordinator.rank):
                self.last_step.store_again(self.repo, self.run)
        if self.has_saved or self.last_step:  # Only the rank that saved a shard finds rot in it.
            self._mender.mend(self._finder.views_until(deadline), again=True)

    def finish_and_stop(self, deadline: float) -> None:
        try:
            self.finish(deadline, is_closing=True)
        finally:
            self.stop()

    def _close_at_exit(self) -> None:
        self.finish_and_stop(math.inf)
        self.schedule.signal.finish()

    def start(self) -> None:
        """Starts the threads. It may be called again, also after another run has taken over."""
        _unclosed.add(self)
        if self.is_parked:
            self.thread.drain()
            self.uploads.offered = None if self.has_saved else self.latest
        self._last_status = None
        self.repo.start()
        self.repo.events.start()
        self.thread.start()
        self.uploads.start()
        call_at_exit(self._close_at_exit)
        self.is_parked = False

    def park(self) -> None:
        """Lets the saves and pushes end by themselves, and then the threads."""

        def wind_down() -> None:
            try:
                if self.has_saved:
                    self.offer(final=True)
            finally:
                self._release()

        self.schedule.signal.stop_watching()
        if not self.is_parked:
            self.is_parked = True
            self.thread.submit(wind_down)
            self.thread.close()

    def stop(self) -> None:
        """Ends the threads without waiting. A write that is under way keeps its memory and threads until it ends."""
        cancel_at_exit(self._close_at_exit)
        self._last_status = self.push_status()._replace(is_final=True)
        self.has_saved = False
        if not self.is_parked:
            self.is_parked = True
            if self.thread.becomes_idle(0.1):
                self._release()
            else:
                self.thread.submit(self._release)
            self.thread.close()
        for uploader in self.uploads.active:
            uploader.backlog.give_up()
        self.repo.events.close()

    def _release(self) -> None:
        self.uploads.park()
        self.last_step, self.bases.kept = None, KeptChunks()
        self.stager.release()
        self.repo.close()

    def take_over(self) -> None:
        """Waits for the saves of an earlier pipeline of this run, and pushes what it still owed.

        A notebook cell that is run again leaves one behind, which may be alive in a traceback and may be used again.
        """
        own_urls = {uploader.url for uploader in self.uploads.active}
        for other in list(_unclosed):
            if other is self or (other.repo.url, other.run) != (self.repo.url, self.run):
                continue
            other.park()
            other.thread.drain()
            shared = [uploader for uploader in other.uploads.active if uploader.url in own_urls]
            if any(uploader.backlog.owed for uploader in shared):
                self.thread.drain()
                self.latest = other.latest
                self.offer(final=True)
            for uploader in shared:
                uploader.backlog.give_up()
            if shared == other.uploads.active:
                cancel_at_exit(other._close_at_exit)
            _unclosed.discard(other)

    def forget(self) -> None:
        """Notes that its work is done, so that a later run need not take over from it."""
        _unclosed.discard(self)

    def let_go(self) -> None:
        """For a run that the program has dropped without closing it. Its saves still land, at the latest on exit."""
        if self in _unclosed:  # Not in a forked child.
            self.park()
            self._finder.close()


@contextmanager
def _collecting(errors: list[CasckptError], prefix: str = "") -> Iterator[None]:
    try:
        yield
    except CasckptError as error:
        errors.append(type(error)(f"{prefix}{error}") if prefix else error)
