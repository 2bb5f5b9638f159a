"""`Checkpointer`: saves, restores and rotates one run. `Run`, `watch` and the integrations each hold one."""

import math
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any

from casckpt._backends.urls import is_url, open_backend
from casckpt._base.clock import clock
from casckpt._base.cpus import thread_count
from casckpt._base.errors import (
    AccessError,
    CasckptError,
    NoSpaceError,
    UsageError,
    warn,
)
from casckpt._base.events import Events, OnEvent
from casckpt._base.git import script_commit
from casckpt._base.units import parse_count
from casckpt._distributed.coordinator import Restorers
from casckpt._distributed.ranks import coordinator_of
from casckpt._format.contents import Tree
from casckpt._format.names import clean_run_name
from casckpt._format.record import Best, Record
from casckpt._run.checks import MAY_REFUSE, SaveChecks
from casckpt._run.config import require_same_run
from casckpt._run.finder import Finder, sources_of
from casckpt._run.pipeline import SavePipeline
from casckpt._run.push.remote import Location, Remotes, as_remotes
from casckpt._run.push.uploads import Uploads, require_distinct
from casckpt._run.reading import RunReader
from casckpt._run.resume import Resumer, Target
from casckpt._run.schedule import Schedule
from casckpt._run.snapshot import Snapshot
from casckpt._store.copy.known_remotes import note_remotes
from casckpt._store.history.commit import Draft, Lineage, last_contents
from casckpt._store.history.direction import settled
from casckpt._store.history.history import History
from casckpt._store.history.resolver import settled_history
from casckpt._store.history.retention import Keep, best_rule, checked_keep, rules_of
from casckpt._store.repo.renames import require_writable_name
from casckpt._store.repo.repo import Repository

GoOn = Callable[[History, int], Lineage]
"""Gives the lineage for a first save of that step, in a run with that history."""

_ACCESS_PATIENCE = 5.0


class Checkpointer:
    """One run in a local store and its remotes. The arguments are `Run`'s. Use it from one thread at a time."""

    def __init__(
        self,
        path: Location,
        run: str,
        *,
        keep: Keep | None = None,
        remotes: Remotes = (),
        schedule: Schedule | None = None,
        config: Tree = None,
        threads: int | None = None,
        group: Any = None,
        on_event: OnEvent | None = None,
    ) -> None:
        self.run, self.keep, self.config = clean_run_name(run), checked_keep(keep), config
        self.schedule = schedule = schedule or Schedule(None, None)
        """Its deadline bounds only the waits for remotes: giving up a local save would help nobody."""
        self.coordinator = coordinator = coordinator_of(group, self.run, lambda: schedule.signal.received)
        self.repo = repo = Repository(open_backend(path), thread_count(threads))
        if not repo.backend.folder:
            raise UsageError(f"a run's own store is a folder; write Run('ckpt', remotes=[{repo.url!r}])")
        remotes = as_remotes(remotes)
        repo.events, repo.bypasses_page_cache = Events(on_event), not remotes
        self.uploads = uploads = Uploads(remotes, self.run, keep, repo, is_leader=not coordinator.rank)
        sources, exports = sources_of(remotes, uploads.stores), [export.url for export in uploads.exports]
        require_distinct(repo.url, urls := [source.url for source in sources] + exports)
        self.folders = [url for url in (repo.url, *urls) if not is_url(url)]
        """The store's own, and then those of the remotes."""
        self.finder = Finder(repo, sources, schedule.deadline, exports)
        self.is_stopping = False
        """Whether the last save after SIGTERM, or before the time limit, has been made."""
        self.is_closed = False
        self.start: Record | None = None
        """On the first rank, the step that the last resume restored."""
        self._commit = None if coordinator.rank else script_commit()
        self.trainer_best: Best | None = None
        """For an integration to set: the rule by which its trainer tags the best step."""

        self._pipeline = SavePipeline(repo, self.run, keep, uploads, coordinator, schedule, self.finder)
        self.reader = RunReader(self._pipeline, self.finder)
        self._checks = SaveChecks(self.run, keep, repo, uploads, is_leader=not coordinator.rank)
        self._pid, self._unfinished = os.getpid(), ""
        coordinator.attach(
            repo, {store.url: store.destination.coordinator for store in uploads.stores}, self._pipeline.push_status
        )
        self._why_read_only = _open_own_store(repo, writes=not coordinator.rank)
        self._pipeline.start()
        try:
            uploads.check_access(min(_ACCESS_PATIENCE, (schedule.deadline - clock.monotonic()) / 4))
        except CasckptError:
            self._pipeline.stop()
            self._pipeline.forget()
            raise
        if sources and not coordinator.rank:
            note_remotes(repo, self.run, [store.destination.known for store in uploads.stores])
        if schedule.is_set:
            schedule.signal.watch()
        # A notebook may drop a run without closing it.
        self._when_dropped = weakref.finalize(self, self._pipeline.let_go)
        self._when_dropped.atexit = False

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
        try:
            # After an error the other ranks may be anywhere, and must not be waited for.
            self._close(collective=error is None, has_failed=has_failed)
        except CasckptError as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            warn(str(failure))

    @property
    def latest(self) -> Record | None:
        """The newest step that this process answers for."""
        return self._pipeline.latest

    def is_due(self, step: int) -> bool:
        """Whether to save now: by the cadence, a signal, a notice or the time limit. It is the same on all ranks."""
        self.require_open()
        self.schedule.signal.watch()
        if self.is_stopping and self.schedule.signal.holds_a_handler:  # The loop leaves it to that handler to stop.
            self.wait()
            self.schedule.signal.run_held_handlers()
        by_cadence = self.schedule.is_due(parse_count(step, "the step", least=0))
        ending = self._pipeline.is_ending() and not self.is_stopping
        # Ranks count the same steps, but each has its own clock and signals.
        if by_cadence and self.schedule.counts_steps:
            return True
        return self.coordinator.anyone(by_cadence or ending or self.schedule.has_notice)

    def save(self, take: Callable[[], Snapshot], go_on: GoOn | None = None) -> CasckptError | None:
        """Stores what `take` gives as the next step, on all ranks together, and has it pushed and rotated.

        Without a resume the step has to be above the run's latest, unless `go_on` says what it follows from. Returns
        the reason not to train on, if there is one, for the caller to raise: the step is stored all the same.
        """
        self.require_open()
        coordinator = self.coordinator
        with coordinator.barrier("save") as barrier:
            self._require_writable_store()
            snapshot = take()
            draft = self._detach(snapshot, go_on or self._extend)
            barrier.call = f"save({draft.step})"
            coordinator.propose(
                barrier, draft, self._checks.best_metrics, snapshot.live.replicas if snapshot.live else None
            )
            barrier.raise_flags(**self._flags(snapshot), **self._checks.flags(snapshot), **snapshot.flags)
        flags = barrier.flags
        if snapshot.check_flags:
            snapshot.check_flags(flags)
        disagreement = coordinator.agree(barrier, draft)
        sharded = coordinator.arrange(draft, "sharded" in flags, "partitioned" in flags)
        is_final = "final" in flags or "notice" in flags
        self._pipeline.submit(draft, sharded=sharded, final=is_final)
        self.is_stopping = "final" in flags
        self.schedule.signal.reached_a_rank |= "terminated" in flags
        self.schedule.restart(draft.step)
        return self._refusal(snapshot, flags, disagreement)

    def _detach(self, snapshot: Snapshot, go_on: GoOn) -> Draft:
        """Waits for the save before, and then copies the live tensors if there is memory for that."""
        draft = snapshot.draft
        self._pipeline.start()
        self._pipeline.thread.await_write()
        self._pipeline.last_step = None  # Its memory is about to be written over.
        if not self.coordinator.rank and not self._pipeline.lineage:
            self._begin_without_resume(lambda history: go_on(history, draft.step))
        if not self.coordinator.rank and not self._pipeline.has_saved and not self.finder.sources:
            note_remotes(self.repo, self.run, [])  # Those of an earlier job are the run's no longer.
        draft.contents, draft.keep = replace(draft.contents, config=self.config), rules_of(self.keep)
        draft.commit = self._commit
        draft.trainer_best = self.trainer_best
        draft.is_snapshot = bool(snapshot.may_detach and snapshot.live and self._pipeline.stager.stage(snapshot.live))
        return draft

    def _flags(self, snapshot: Snapshot) -> dict[str, bool]:
        return {
            "final": snapshot.is_last or self._pipeline.is_ending(),
            "notice": self.schedule.answer_notice(),
            "terminated": self.schedule.signal.received,
            "sharded": snapshot.has_shards,
            "partitioned": snapshot.has_partitions,
        }

    def _refusal(self, snapshot: Snapshot, flags: set[str], disagreement: str) -> CasckptError | None:
        try:
            if disagreement:
                self._pipeline.thread.await_write()
                return UsageError(disagreement)
            if MAY_REFUSE in flags:
                with self.coordinator.barrier("the end of save"):
                    self._checks.refuse(snapshot, flags, self._pipeline.thread, is_offline=self.finder.is_offline)
        except CasckptError as refusal:
            return refusal
        self._checks.saved(snapshot.draft)
        return None

    def _require_writable_store(self) -> None:
        """Refuses a save to a read-only store. Loading and resuming from one are fine."""
        if self._why_read_only:
            self._why_read_only = _open_own_store(self.repo, writes=True)
        if self._why_read_only:
            raise AccessError(
                "steps can be loaded from this store, but not saved to it; to go on from it, use another folder, and "
                f"pass this one as Remote(url, read_only=True): {self._why_read_only}"
            )

    def prepare(self, nbytes: int, pinned: bool, replicated: int) -> None:
        """Has the memory for the first snapshot made ready in the background."""
        pipeline = self._pipeline
        pipeline.thread.submit(partial(pipeline.stager.prepare, nbytes, pinned, replicated))

    def resume(self, make_target: Callable[[], Target]) -> int:
        """Restores a step into a target, on all ranks together. Returns its number, or 0 for an empty run."""
        self.require_open()
        with self.coordinator.barrier("resume") as barrier:
            request = (target := make_target()).request
            barrier.call = f"resume({request.run}:{request.ref})"
            if request.source:
                self.finder.elsewhere(request.source)
            self._pipeline.start()
            self._pipeline.take_over()
            self._pipeline.thread.drain()
            self._pipeline.thread.await_write()

        def lead(restorers: Restorers) -> int:
            resumer = Resumer(self.run, request, self.finder, self._pipeline.rotation, restorers)
            start, known = resumer.resume(self._require_directions)
            self._go_on(Lineage(known, start, best_rule(self.keep), request.source), known, is_resume=True)
            self.start = start
            if start and known.heads == [start]:  # The last process may have died before it pushed.
                self._pipeline.latest = start
                self._pipeline.offer(final=True)
            return start.step if start else 0

        step = self.coordinator.resume(target, self.finder.view_of, lead, is_fork=request.run != self.run)
        self.finder.close()
        if target.restored:
            self._pipeline.bases.follow(target.restored)
            if self.config is None and request.run == self.run:
                self.config = target.restored.config
        self.schedule.restart(step)
        return step

    def reader_of(self, source: str | None) -> RunReader:
        """Returns a reader of that other store, or else the run's own."""
        return RunReader(self._pipeline, Finder(self.finder.elsewhere(source), [], math.inf)) if source else self.reader

    def _extend(self, history: History, step: int) -> Lineage:
        way_out = "call resume first, or give this run another name"
        return Lineage.without_resume(history, step, best_rule(self.keep), way_out)

    def _begin_without_resume(self, lineage_of: Callable[[History], Lineage]) -> None:
        self._pipeline.take_over()
        self._pipeline.thread.drain()
        local = settled_history(self.repo, self.run)
        for repo in (self.repo, *(store.destination.remote for store in self.uploads.stores)):
            require_writable_name(repo, self.run)
        known = History.of(self.run, local.copies + self.uploads.probed_history(self.run).copies)
        lineage, last = lineage_of(known), last_contents(local)
        self._require_directions([*known.heads, lineage.last] if lineage.last else known.heads)
        if self.config is None:
            self.config = last.config
        elif known.checkpoints:
            is_here = local.with_id(known.checkpoints[-1].id)
            require_same_run(self.run, (last if is_here else last_contents(known)).config, self.config)
        self._pipeline.bases.follow(last)
        self._go_on(lineage, known, is_resume=False)

    def _go_on(self, lineage: Lineage, known: History, *, is_resume: bool) -> None:
        self._pipeline.lineage = lineage
        for uploader in self.uploads.active:
            uploader.destination.go_on_from(lineage.last, known, is_resume=is_resume)

    def _require_directions(self, heads: list[Record]) -> None:
        """Refuses a rule for the best step, the run's or a remote's, if it is not clear which end is best."""
        for keep in (self.keep, *(store.destination.keep for store in self.uploads.stores)):
            if keep and keep.best:
                settled(Best(keep.best, keep.best_mode or ""), heads)

    def require_open(self) -> None:
        self.repo.events.refuse_reentry()
        if self.is_closed or os.getpid() != self._pid:
            reason = "is closed" if self.is_closed else "belongs to the process that this one was forked from"
            raise UsageError(f"this Run {reason}; make a new one")

    def wait(self, deadline: float = math.inf) -> None:
        """Waits until the saves are on disk, rotated and pushed, and raises if they are not."""
        self.repo.events.refuse_reentry()
        if self._unfinished:
            raise CasckptError(self._unfinished)
        if not self.is_closed:
            self.require_open()
            self._pipeline.start()
            self._pipeline.finish(deadline, is_closing=False)
            self.coordinator.raise_late_refusal()

    def close(self, deadline: float = math.inf) -> None:
        """Like `wait`, and pushes the latest step whatever the cadence. After SIGTERM it ends the program."""
        self.repo.events.refuse_reentry()
        if self._unfinished:
            warn(self._unfinished)
        self._close(deadline, collective=True)

    def _close(self, deadline: float = math.inf, *, collective: bool, has_failed: bool = False) -> None:
        if self.is_closed or os.getpid() != self._pid:
            return
        signal = self.schedule.signal
        self._pipeline.start()
        self.is_closed = True
        self._when_dropped.detach()
        self._unfinished = (
            f"this Run was closed before all was saved and pushed; see `casckpt ls`, and `casckpt push` what "
            f"a remote lacks from {self.repo.url}"
        )
        try:
            with self.coordinator.closing(collective):
                self._pipeline.finish_and_stop(deadline)
            self._unfinished = ""
            # Only now: after Ctrl-C or a timeout a write may go on, and the next run has to wait for it.
            self._pipeline.forget()
        finally:
            self.finder.close()
            signal.stop_watching()
        self.coordinator.raise_late_refusal()
        self._checks.conclude()
        signal.reached_a_rank |= self.coordinator.closed_after_sigterm
        if not has_failed:  # The error on its way says more than an exit code would.
            signal.finish()


def _open_own_store(repo: Repository, writes: bool) -> AccessError | None:
    """Makes the store if it is missing. Returns why it cannot be written, if so."""
    repo.retrying(partial(repo.backend.create, own=True))
    repo.check_format()
    try:
        if writes:
            repo.retrying(repo.backend.check_writable)
            repo.ensure_format()
    except AccessError as error:
        return error
    except NoSpaceError:
        pass  # The first save makes room, or says so.
    return None
