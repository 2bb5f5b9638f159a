"""What follows once `save` has taken a step: it is written and offered to the uploaders, and the store is rotated."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, as_casckpt_error, warn_from_thread
from casckpt._base.interpreter import call_at_exit, cancel_at_exit
from casckpt._base.pool import Pool
from casckpt._base.system import after_fork_in_child
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.coordinator import Coordinator, PushStatus
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._run.finder import Finder
from casckpt._run.push.uploader import Uploader
from casckpt._run.push.uploads import await_deliveries, objections_to_end
from casckpt._run.rotation import Rotation
from casckpt._run.schedule import Schedule
from casckpt._state import Capture, Stager
from casckpt._store.copy.mending import Mender, StepInMemory
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.retention import Keep
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.kept import KeptChunks

_LAST_COLLECTION_PATIENCE = 2.0

_unclosed: set["SavePipeline"] = set()
"""The pipelines of this process that may still write, whether or not the program refers to them."""
after_fork_in_child(_unclosed.clear)


class SavePipeline:
    """Does the background work of one run in one thread, in order. It outlives a run that is dropped unclosed.

    The local store belongs to that thread, other than between a `drain` and the next `submit`.
    """

    def __init__(
        self,
        finder: Finder,
        run: str,
        keep: Keep | None,
        uploaders: Sequence[Uploader],
        coordinator: Coordinator,
        schedule: Schedule,
    ) -> None:
        self.repo, self.run, self.uploaders = finder.local, run, uploaders
        self._finder, self.coordinator, self._schedule = finder, coordinator, schedule
        self.rotation = Rotation(self.repo, run, keep, uploaders, coordinator)
        self.lineage: Lineage | None = None
        """On the first rank, what the next step follows from."""
        self.bases = Bases(keeps_everything=keep is None, kept=KeptChunks())
        self.latest: Record | None = None
        """The newest step that this process answers for."""
        self.has_saved = self.is_parked = False
        self._offered: Record | None = None
        """The latest step, once every uploader has heard of it."""
        self._thread, self._stager, self._mender = Pool(1), Stager(self.repo.workers), Mender(self.repo, run)
        self._last_step: StepInMemory | None = None
        self._step: int | None = None
        self._writing: Future[None] | None = None
        """The background write of that step, until its outcome has been taken."""
        self._is_queued = False
        self._final_status: PushStatus | None = None

    # A save.

    def prepare(self, nbytes: int, replicated: int) -> None:
        """Has the memory for the first snapshot made ready in the background."""
        self._thread.submit(partial(self._stager.prepare, nbytes, replicated=replicated))

    def copy_tensors(self, live: Capture | None) -> bool:
        """Copies live tensors over the last snapshot, which has to be written by now. Returns whether they fit."""
        self._last_step = None
        return bool(live and self._stager.stage(live))

    def submit(self, draft: Draft, *, sharded: bool, final: bool) -> None:
        """Writes, pushes and rotates. Only a snapshot goes to the background, as live tensors may change."""
        write = partial(self._write, draft, sharded, clock.monotonic())
        if draft.is_snapshot:
            # Recorded before it is queued, so that even after Ctrl-C the next save leaves its memory alone.
            self._step, self._is_queued, self._writing = draft.step, False, Future()
            self._thread.submit(_warning_of_failure, write, future=self._writing)
            self._is_queued = True
            self._thread.submit(self._push_and_rotate, final)
        else:
            self.drain()
            write()
            self._push_and_rotate(final)

    def _write(self, draft: Draft, sharded: bool, started: float) -> None:
        is_leader = not self.coordinator.rank
        try:
            with self._schedule.checking_grace(self.repo.url):
                stored = self._commit(draft, sharded)
            self.bases.follow(stored)
            if sharded or is_leader:
                self._last_step = StepInMemory.of(draft, None if sharded else stored, self.latest)
        except Exception as error:
            if is_leader:
                self.repo.events.failed(draft.step, self.repo.url, started, "", error)
            raise
        finally:
            if draft.files:
                draft.files.close()
        self._schedule.save_seconds.append(clock.monotonic() - started)
        if self.latest and is_leader:
            self.repo.announce("saved", draft.step, self.latest.added_size, started)

    def _commit(self, draft: Draft, sharded: bool) -> Contents:
        """Stores the step, on all ranks together. Returns what this rank's next save can build on."""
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

    def _push_and_rotate(self, final: bool) -> None:
        try:
            if self._offered is not self.latest:
                self.offer(final=final)
            if self.latest and self.rotation.is_due:
                self._mender.mend()
                self.rotation.prune(self.latest)
        except Exception as error:  # `wait` and `close` try again, and raise.
            warn_from_thread(f"steps in {self.repo.url} could not be queued for pushing or rotated: {error}")

    def offer(self, *, final: bool) -> None:
        """Tells the uploaders of the latest step. A `final` one goes at once. If this fails, a wait tries again."""
        if self.latest and not self.latest.interim and self.uploaders:
            self._offered = None
            if final:  # Another process may have tagged a step since the last save.
                self.repo.refresh(packs=False, run=self.run)
            for uploader in self.uploaders:
                uploader.backlog.offer(self.rotation.history(), self.latest, final=final)
                if final:
                    uploader.hurry()
        self._offered = self.latest

    def push_status(self) -> PushStatus:
        """Returns how far the required remotes have got, for the other ranks. Any thread may ask."""
        latest = self.latest
        is_offered = self._offered is latest
        unfinished = [state for uploader in self.uploaders if uploader.required and (state := uploader.unfinished())]
        done = latest.sequence if latest and is_offered and not unfinished else 0
        return self._final_status or PushStatus(done, *max(unfinished, default=("", 0)))

    # Waiting.

    def await_write(self) -> None:
        """Waits until the snapshot's memory is free, and raises if its step was not stored."""
        if not (writing := self._writing):
            return
        was_never_queued = not self._is_queued and writing.cancel()
        error = None if was_never_queued else writing.exception()
        self._writing = None
        if isinstance(error, CasckptError):
            raise error
        if error:
            raise CasckptError(f"step {self._step} was not saved: {as_casckpt_error(error)}") from error

    def drain(self, deadline: float = math.inf) -> None:
        """Waits until the thread has done all its work. A failed write is left for `await_write` to raise."""
        if not self._thread.wait_until_idle(None if deadline == math.inf else max(0.01, deadline - clock.monotonic())):
            raise CasckptError(f"step {self._step} is still being saved to {self.repo.url}; wait longer")

    def wait(self, deadline: float) -> None:
        """Waits until the saves are written, pushed and rotated, and raises for all that is not."""
        self.drain(deadline)
        _attempt_each(
            self.await_write,
            self._offer_if_missed,
            lambda: self._mend(deadline),
            lambda: self.coordinator.await_pushes(deadline),
            lambda: _raise_together(await_deliveries(self.uploaders, deadline) if self.uploaders else []),
            lambda: self._rotate(patience=0),
            lambda: self._require_mended(is_final=False),
            lambda: self.repo.events.flush(min(deadline, self._schedule.deadline)),
        )

    def close(self, deadline: float) -> None:
        """Does the same as `wait`, and then stops. It also checks the last step, and pushes it whatever the cadence."""
        schedule = self._schedule
        try:
            self.drain(deadline)
            # If the latest step is withheld from the remotes, they may have nothing yet to check.
            is_last = self.has_saved and not self.is_parked and not (self.latest and self.latest.interim)
            # Both are asked before the check and the pushes use up the time.
            is_late = schedule.deadline <= clock.monotonic()  # A job that has outlived its limit was not bound by it.
            has_run_to_its_end = is_last and not schedule.is_ending()

            def await_last_pushes() -> None:
                until = deadline if is_late else min(deadline, schedule.deadline)
                failures = await_deliveries(self.uploaders, until, recheck=is_last, retry=True, is_late=is_late)
                if has_run_to_its_end:
                    failures += objections_to_end(self.uploaders)
                _raise_together(failures)

            _attempt_each(
                self.await_write,
                partial(self.offer, final=True) if is_last else self._offer_if_missed,
                lambda: self._check_last_step(min(deadline, schedule.deadline)),
                lambda: self._mend(deadline),
                await_last_pushes,
                lambda: self._rotate(patience=min(_LAST_COLLECTION_PATIENCE, max(0, deadline - clock.monotonic()))),
                lambda: self._require_mended(is_final=True),
                lambda: self.repo.events.flush(min(deadline, schedule.deadline)),
            )
        finally:
            self.stop()

    def _offer_if_missed(self) -> None:
        if self._offered is not self.latest:
            self.offer(final=False)

    def _check_last_step(self, deadline: float) -> None:
        """Checks every stored byte of the last step, and stores from memory again what has rotted."""
        if self._last_step and not self._mender.check(self.bases, deadline, is_leader=not self.coordinator.rank):
            self._last_step.store_again(self.repo, self.run)

    def _mend(self, deadline: float) -> None:
        """Repairs the local steps in which damage has been found, also from the remotes."""
        if self.has_saved or self._last_step:  # Only the rank that saved a shard finds rot in it.
            self._mender.mend(self._finder.views_until(deadline) if self._finder.sources else [], again=True)

    def _require_mended(self, *, is_final: bool) -> None:
        if loss := self._mender.loss(self.rotation.keep, is_final=is_final):
            raise loss

    def _rotate(self, patience: float) -> None:
        # A step that could not be offered is not owed to a remote yet, and must not be rotated away.
        if self.latest and self.rotation.is_due and self._offered is self.latest and not self.is_parked:
            try:
                self.rotation.prune(self.latest, patience)
            except CasckptError as error:
                raise type(error)(f"old steps could not be rotated out of {self.repo.url}: {error}") from error

    # The life of its threads.

    def start(self) -> None:
        """Starts the threads. It may be called again, also after another run has taken over."""
        _unclosed.add(self)
        if self.is_parked:
            self.drain()
            self._offered = None if self.has_saved else self.latest
        self._final_status = None
        self.repo.start()
        self.repo.events.start()
        self._thread.start()
        for uploader in self.uploaders:
            uploader.start()
        call_at_exit(self._close_at_exit)
        self.is_parked = False

    def stop(self) -> None:
        """Ends the threads without waiting. A write that is under way keeps its memory and threads until it ends."""
        cancel_at_exit(self._close_at_exit)
        self._final_status = self.push_status()._replace(is_final=True)
        self.has_saved = False
        if not self.is_parked:
            self.is_parked = True
            if self._thread.wait_until_idle(0.1):
                self._release()
            else:
                self._thread.submit(self._release)
            self._thread.close()
        for uploader in self.uploaders:
            uploader.backlog.give_up()
        self.repo.events.close()

    def forget(self) -> None:
        """Notes that its work is done, so that a later run need not take over from it."""
        _unclosed.discard(self)

    def park(self) -> None:
        """Lets the saves and pushes end by themselves, at the latest when the program exits, and then the threads."""
        if self not in _unclosed:  # Then this is a forked child.
            return
        self._schedule.signal.stop_watching()
        if not self.is_parked:
            self.is_parked = True
            self._thread.submit(lambda: self.offer(final=True) if self.has_saved else None)
            self._thread.submit(self._release)
            self._thread.close()
        self._finder.close()

    def take_over(self) -> None:
        """Waits for the saves of this run's earlier pipelines, and for its own. It pushes what those still owed.

        A notebook cell that is run again leaves one behind, which may be alive in a traceback and may be used again.
        """
        own_urls = {uploader.url for uploader in self.uploaders}
        self.drain()
        for other in list(_unclosed):
            if other is self or (other.repo.url, other.run) != (self.repo.url, self.run):
                continue
            other.park()
            other.drain()
            shared = [uploader for uploader in other.uploaders if uploader.url in own_urls]
            if any(uploader.backlog.owed for uploader in shared):
                self.latest = other.latest
                self.offer(final=True)
            for uploader in shared:
                uploader.backlog.give_up()
            if len(shared) == len(other.uploaders):
                cancel_at_exit(other._close_at_exit)
            other.forget()

    def _release(self) -> None:
        for uploader in self.uploaders:
            uploader.park()
        self._last_step = None
        self.bases.kept = KeptChunks()
        self._stager.release()
        self.repo.close()

    def _close_at_exit(self) -> None:
        self.close(math.inf)
        self._schedule.signal.finish()


def _warning_of_failure(write: Callable[[], None]) -> None:
    """Warns at once if the write fails, since the next call, which raises the error, may be many minutes away."""
    try:
        write()
    except CasckptError as error:
        warn_from_thread(str(error))
        raise


def _attempt_each(*steps: Callable[[], None]) -> None:
    """Calls each step even if one before it has failed, and then raises for all that did."""
    errors = []
    for step in steps:
        try:
            step()
        except CasckptError as error:
            errors.append(error)
    _raise_together(errors)


def _raise_together(errors: list[CasckptError]) -> None:
    if errors:
        raise errors[0] if len(errors) == 1 else type(errors[0])("; ".join(map(str, errors)))
