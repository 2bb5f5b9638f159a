"""`Checkpointer`: saves, restores and rotates one run. `Run`, `watch` and the integrations each hold one."""

import math
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any

from casckpt._backends.urls import is_url, open_backend
from casckpt._base.clock import clock
from casckpt._base.cpus import thread_count
from casckpt._base.errors import AccessError, CasckptError, NoSpaceError, UsageError, warn
from casckpt._base.events import Events, OnEvent
from casckpt._base.git import script_commit
from casckpt._base.units import parse_count
from casckpt._distributed.coordinator import Restorers
from casckpt._distributed.ranks import coordinator_of
from casckpt._format.contents import Tree
from casckpt._format.names import clean_run_name
from casckpt._format.record import Best, Record
from casckpt._run.checks import SaveChecks
from casckpt._run.config import require_same_run
from casckpt._run.finder import Finder, sources_of
from casckpt._run.pipeline import SavePipeline
from casckpt._run.publish.publish import Publish
from casckpt._run.push.remote import Location, Remote, Remotes, as_remotes, distinct_urls
from casckpt._run.push.sync import RemoteSync
from casckpt._run.push.uploads import check_access, make_uploaders
from casckpt._run.reading import RunReader
from casckpt._run.resume import Resumer, Target
from casckpt._run.schedule import PUSH_AT_ONCE, Schedule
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
        self.coordinator = coordinator_of(group, self.run, lambda: schedule.signal.received)
        self.repo = repo = Repository(open_backend(path), thread_count(threads))
        if not repo.backend.folder:
            raise UsageError(f"a run's own store is a folder; write Run('ckpt', remotes=[{repo.url!r}])")
        remotes = as_remotes(remotes)
        repo.events = Events(on_event)
        repo.bypasses_page_cache = not remotes
        urls = distinct_urls(repo.url, remotes)
        self.folders = [url for url in (repo.url, *urls) if not is_url(url)]
        """The store's own folder, and then those of the remotes."""
        self.is_closed = False
        self.start: Record | None = None
        """On the first rank, the step that the last resume restored."""
        self.trainer_best: Best | None = None
        """For an integration to set: the rule by which its trainer tags the best step."""
        self._is_leader = not self.coordinator.rank
        self._git_commit = script_commit() if self._is_leader else None
        self._pid = os.getpid()
        self._has_passed_checks = self._was_cut_short = False

        writable = [remote for remote in remotes if isinstance(remote, Remote) and not remote.read_only]
        publishes = [remote for remote in remotes if isinstance(remote, Publish)]
        self._syncs = syncs = [RemoteSync(remote, self.run, keep, repo) for remote in writable]
        self.uploaders = make_uploaders(syncs, publishes, self.run, repo, schedule) if self._is_leader else []
        self.finder = Finder(repo, sources_of(remotes, syncs), schedule.deadline, other_places=urls)
        self.pipeline = SavePipeline(self.finder, self.run, keep, self.uploaders, self.coordinator, schedule)
        self.reader = RunReader(self.pipeline, self.finder)
        self._checks = SaveChecks(self.run, keep, repo, syncs, self.uploaders)
        self.coordinator.attach(repo, {sync.url: sync.coordinator for sync in syncs}, self.pipeline.push_status)
        self._why_read_only = _open_own_store(repo, writes=self._is_leader)
        self._start_pipeline()
        if self.finder.sources and self._is_leader:
            note_remotes(repo, self.run, [sync.known for sync in syncs])
        if schedule.is_set:
            schedule.signal.watch()
        self._when_dropped = weakref.finalize(self, self.pipeline.park)  # A notebook may never close its run.
        self._when_dropped.atexit = False

    def _start_pipeline(self) -> None:
        """Starts the background threads, and raises for a remote that the run should not train with."""
        self.pipeline.start()
        now = clock.monotonic()
        try:
            check_access(self.uploaders, now + min(_ACCESS_PATIENCE, (self.schedule.deadline - now) / 4))
        except CasckptError:
            self.pipeline.stop()
            self.pipeline.forget()
            raise

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
        try:
            # After an error the other ranks may be anywhere, and must not be waited for.
            if self._close(math.inf, collective=error is None) and not has_failed:
                self.schedule.signal.finish()  # An error on its way says more than this exit code would.
        except CasckptError as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            warn(str(failure))

    @property
    def is_stopping(self) -> bool:
        """Whether the last save after a signal, or before the time limit, has been made."""
        return self.schedule.should_stop

    def is_due(self, step: int) -> bool:
        """Tells whether to save now: by the cadence, a signal, a notice or the time limit. All ranks get one answer."""
        self._require_open()
        schedule = self.schedule
        schedule.signal.watch()
        if schedule.should_stop and schedule.signal.holds_a_handler:  # The loop leaves it to that handler to stop.
            self.wait()
            schedule.signal.run_held_handlers()
        by_cadence = schedule.is_due(parse_count(step, "the step", least=0))
        # Ranks count the same steps, but each has its own clock and signals.
        if by_cadence and schedule.cadence.steps:
            return True
        return self.coordinator.anyone(by_cadence or schedule.is_pressed())

    def save(self, take: Callable[[], Snapshot], go_on: GoOn | None = None) -> CasckptError | None:
        """Stores what `take` gives as the next step, on all ranks together, and has it pushed and rotated.

        Without a resume the step has to be above the run's latest, unless `go_on` says what it follows from. Returns
        the reason not to train on, if there is one, for the caller to raise: the step is stored all the same.
        """
        self._require_open()
        coordinator = self.coordinator
        with coordinator.barrier("save") as barrier:
            self._require_writable_store()
            snapshot = take()
            draft = self._detach(snapshot, go_on or self._extend)
            barrier.call = f"save({draft.step})"
            replicas = snapshot.live.replicas if snapshot.live else None
            coordinator.propose(barrier, draft, self._checks.best_metrics, replicas)
            barrier.raise_flags(**self._flags(snapshot))
        flags = barrier.flags
        if snapshot.check_flags:
            snapshot.check_flags(flags)
        disagreement = coordinator.agree(barrier, draft)
        sharded = coordinator.arrange(draft, "sharded" in flags, "partitioned" in flags)
        self.pipeline.submit(draft, sharded=sharded, final=snapshot.is_last or PUSH_AT_ONCE in flags)
        self.schedule.note_save(draft.step, flags)
        try:
            self._check(snapshot, flags, disagreement)
        except CasckptError as refusal:
            self.pipeline.await_write()  # On every rank, or one would raise a failed write again at the next save.
            if PUSH_AT_ONCE in flags and coordinator.size > 1:
                # Once a rank fails, its launcher kills the one that pushes. `close` reports a push that has failed.
                with suppress(CasckptError), coordinator.barrier("the last push"):
                    self.pipeline.wait(self.schedule.deadline)
            return refusal
        return None

    def _detach(self, snapshot: Snapshot, go_on: GoOn) -> Draft:
        """Waits for the save before, completes the draft, and copies the live tensors if there is memory for that."""
        draft, pipeline = snapshot.draft, self.pipeline
        pipeline.start()
        pipeline.await_write()
        if self._is_leader and not pipeline.lineage:
            self._begin_without_resume(go_on, draft.step)
        if self._is_leader and not pipeline.has_saved and not self.finder.sources:
            note_remotes(self.repo, self.run, [])  # Those of an earlier job are the run's no longer.
        draft.contents = replace(draft.contents, config=self.config)
        draft.keep = rules_of(self.keep)
        draft.commit = self._git_commit
        draft.trainer_best = self.trainer_best
        draft.is_snapshot = pipeline.copy_tensors(snapshot.live if snapshot.may_detach else None)
        return draft

    def _flags(self, snapshot: Snapshot) -> dict[str, bool]:
        """Returns what this rank tells the others of a save."""
        return {
            "sharded": snapshot.has_shards,
            "partitioned": snapshot.has_partitions,
            "may refuse": bool(snapshot.refuse_once_stored) or self._checks.may_refuse(snapshot.draft),
            **self.schedule.flags(),
            **self._checks.flags(snapshot.draft),
            **snapshot.flags,
        }

    def _check(self, snapshot: Snapshot, flags: set[str], disagreement: str) -> None:
        """Raises on all ranks if there is a reason not to train on. The step may still be being written."""
        draft, pipeline = snapshot.draft, self.pipeline
        if disagreement:
            raise UsageError(disagreement)
        if "may refuse" in flags:
            with self.coordinator.barrier("the end of save"):
                if snapshot.refuse_once_stored:
                    pipeline.drain()  # Only the write shows whether a file is whole.
                    snapshot.refuse_once_stored()
                refusal: CasckptError | None = self._checks.unmatched_path(draft.step, flags)
                if self._is_leader and not refusal:
                    refusal = self._checks.refusal(draft, None if self.finder.is_offline else pipeline.drain)
                if refusal:
                    raise refusal
        if self._is_leader:
            self._has_passed_checks = True
            self._checks.note_save(draft)

    def _require_writable_store(self) -> None:
        """Refuses a save to a read-only store. Loading and resuming from one are fine."""
        if self._why_read_only:
            self._why_read_only = _open_own_store(self.repo, writes=True)
        if self._why_read_only:
            raise AccessError(
                "steps can be loaded from this store, but not saved to it; to go on from it, use another folder, and "
                f"pass this one as Remote(url, read_only=True): {self._why_read_only}"
            )

    def resume(self, make_target: Callable[[], Target]) -> int:
        """Restores a step into a target, on all ranks together. Returns its number, or 0 for an empty run."""
        self._require_open()
        with self.coordinator.barrier("resume") as barrier:
            target = make_target()
            request = target.request
            barrier.call = f"resume({request.run}:{request.ref})"
            if request.source:
                self.finder.elsewhere(request.source)
            self.pipeline.start()
            self.pipeline.take_over()
            self.pipeline.await_write()
        is_fork = request.run != self.run
        step = self.coordinator.resume(target, self.finder.view_of, partial(self._lead_resume, target), is_fork=is_fork)
        self.finder.close()
        if target.restored:
            self.pipeline.bases.follow(target.restored)
            if self.config is None and not is_fork:
                self.config = target.restored.config
        self.schedule.restart(step)
        return step

    def _lead_resume(self, target: Target, restorers: Restorers) -> int:
        """Chooses the step, on the first rank, and has the next save follow from it."""
        resumer = Resumer(self.run, target.request, self.finder, self.pipeline.rotation, restorers)
        start, known = resumer.resume(self._require_directions)
        self._go_on(Lineage(known, start, best_rule(self.keep), target.request.source), known, is_resume=True)
        self.start = start
        if start and known.heads == [start]:  # The last process may have died before it pushed.
            self.pipeline.latest = start
            self.pipeline.offer(final=True)
        return start.step if start else 0

    def _begin_without_resume(self, go_on: GoOn, step: int) -> None:
        """Finds what a first save follows from, and refuses one that would rotate another experiment away."""
        self.pipeline.take_over()
        local = settled_history(self.repo, self.run)
        for repo in (self.repo, *(sync.remote for sync in self._syncs)):
            require_writable_name(repo, self.run)
        pushed = [copy for sync in self._syncs if sync.first_listing for copy in sync.first_listing.copies]
        known = History.of(self.run, local.copies + pushed)
        lineage = go_on(known, step)
        last = last_contents(local)
        self._require_directions([*known.heads, lineage.last] if lineage.last else known.heads)
        if self.config is None:
            self.config = last.config
        elif known.checkpoints:
            is_here = local.with_id(known.checkpoints[-1].id)
            require_same_run(self.run, (last if is_here else last_contents(known)).config, self.config)
        self.pipeline.bases.follow(last)
        self._go_on(lineage, known, is_resume=False)

    def _extend(self, history: History, step: int) -> Lineage:
        way_out = "call resume first, or give this run another name"
        return Lineage.without_resume(history, step, best_rule(self.keep), way_out)

    def _go_on(self, lineage: Lineage, known: History, *, is_resume: bool) -> None:
        self.pipeline.lineage = lineage
        for uploader in self.uploaders:
            uploader.destination.go_on_from(lineage.last, known, is_resume=is_resume)

    def _require_directions(self, heads: list[Record]) -> None:
        """Refuses a rule for the best step, the run's or a remote's, if it is not clear which end is best."""
        for keep in (self.keep, *(sync.keep for sync in self._syncs)):
            if keep and keep.best:
                settled(Best(keep.best, keep.best_mode or ""), heads)

    def reader_of(self, source: str | None) -> RunReader:
        """Returns a reader of that other store, or else the run's own."""
        return RunReader(self.pipeline, Finder(self.finder.elsewhere(source), [], math.inf)) if source else self.reader

    def wait(self, deadline: float = math.inf) -> None:
        """Waits until the saves are on disk, rotated and pushed, and raises if they are not."""
        self.repo.events.refuse_reentry()
        if self._was_cut_short:
            raise CasckptError(self._unfinished())
        if not self.is_closed:
            self._require_open()
            self.pipeline.start()
            self.pipeline.wait(deadline)

    def close(self, deadline: float = math.inf) -> None:
        """Waits as `wait` does, and pushes the latest step whatever the cadence. After SIGTERM it ends the program."""
        self.repo.events.refuse_reentry()
        if self._was_cut_short:
            warn(self._unfinished())
        if self._close(deadline, collective=True):
            self.schedule.signal.finish()

    def _close(self, deadline: float, *, collective: bool) -> bool:
        """Closes the run. Returns False if it is closed already, or is another process's."""
        if self.is_closed or os.getpid() != self._pid:
            return False
        self.pipeline.start()
        self.is_closed = self._was_cut_short = True
        self._when_dropped.detach()
        try:
            with self.coordinator.closing(collective):
                self.pipeline.close(deadline)
            self._was_cut_short = False
            # Only now: after Ctrl-C or a timeout a write may go on, and the next run has to wait for it.
            self.pipeline.forget()
        finally:
            self.finder.close()
            self.schedule.signal.stop_watching()
        if self._has_passed_checks:
            self._checks.conclude()
        self.schedule.signal.reached_a_rank |= self.coordinator.closed_after_sigterm
        return True

    def _unfinished(self) -> str:
        return (
            "this Run was closed before all was saved and pushed; see `casckpt ls`, and `casckpt push` what "
            f"a remote lacks from {self.repo.url}"
        )

    def _require_open(self) -> None:
        self.repo.events.refuse_reentry()
        if self.is_closed or os.getpid() != self._pid:
            reason = "is closed" if self.is_closed else "belongs to the process that this one was forked from"
            raise UsageError(f"this Run {reason}; make a new one")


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
