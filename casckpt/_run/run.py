"""`Run`: what a training loop calls."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from concurrent.futures import wait as wait_for
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar

from casckpt._backends.urls import is_url, open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError, warn
from casckpt._base.units import parse_count, parse_duration
from casckpt._files import scan
from casckpt._format.contents import Contents
from casckpt._format.names import clean_run_name
from casckpt._format.precision import parse_precision
from casckpt._format.record import Best
from casckpt._format.selection import Patterns, Selection
from casckpt._run.best_metric import BestMetricWatch
from casckpt._run.cadence import Cadence, Every
from casckpt._run.finder import Finder
from casckpt._run.joint_resumer import FollowingResumer, LeadResumer
from casckpt._run.joint_saver import FollowingSaver, LeadSaver
from casckpt._run.pusher import Pusher
from casckpt._run.remote import Remote
from casckpt._run.resumer import Request, Resumer
from casckpt._run.saver import Saver, Snapshot
from casckpt._run.schedule import Schedule
from casckpt._run.team import Ranks, team_of
from casckpt._state import WORLD, capture, measure, plain_config
from casckpt._store import loading
from casckpt._store.history import Checkpoint, History, Ref, clean_tags, split_ref
from casckpt._store.info import StepInfo
from casckpt._store.lineage import Lineage, clean_metrics
from casckpt._store.repo import Repo, create_folder
from casckpt._store.retention import Keep, best_rule, checked_keep

T = TypeVar("T")
Location = str | os.PathLike[str]

_PROBE_PATIENCE = 5.0
# Files beyond this are not copied into memory; the save then streams, and returns when it is done.
_FILES_IN_MEMORY = 64 << 20

_dropped: list[Saver] = []
os.register_at_fork(after_in_child=_dropped.clear)


class Run:
    """One training run in a store. Use it as a context manager, from one thread at a time.

    Args:
        path: the local store, a folder. Runs in one store share chunks.
        name: the run's name in that store and its remotes.
        keep: what rotation keeps; None keeps everything.
        remotes: folders, URLs or `Remote`s that saves are pushed to and resumed from.
        every: for `due`: a number of steps, or a duration such as "10m".
        time_limit: for `due` and `should_stop`: a duration, counted from now.
        config: plain data, saved with each step and compared on resume.
        precision: rounds the float tensors under some paths, as in {"optimizer": "bf16"}.
        background: False streams each save with no copy, and returns once it is on disk.
        threads: by default, this process's share of the CPUs, up to 8.
        group: the ranks that save together: by default all those of torch.distributed or jax.distributed, if
            initialised; or a torch process group; or None, for this process alone. Each of them has to call
            `resume`, `due`, `save` and `close`.
    """

    def __init__(
        self,
        path: Location,
        name: str = "main",
        *,
        keep: Keep | None = None,
        remotes: Location | Remote | Iterable[Location | Remote] = (),
        every: Every = None,
        time_limit: float | str | timedelta | None = None,
        config: Any = None,
        precision: Mapping[str, object] | None = None,
        background: bool = True,
        threads: int | None = None,
        group: Any = WORLD,
    ) -> None:
        self._name, self._keep = clean_run_name(name), checked_keep(keep)
        self._config, self._background = plain_config(config), background
        self._schedule = Schedule(every, time_limit)
        self._counts_steps = bool(Cadence(every).steps)
        self._team = team = team_of(group, self._name)
        repo = Repo(open_backend(path), thread_count(threads))
        if not repo.backend.is_folder:
            raise UsageError(f"a run's own store is a folder; write Run('ckpt', remotes=[{repo.url!r}])")
        pushers = [Pusher(remote, self._name, keep, repo) for remote in _remotes(remotes)]
        urls = [pusher.url for pusher in pushers]
        for url in {url for url in urls if urls.count(url) > 1}:
            raise UsageError(f"{url} is given twice as a remote; give each remote its own folder or prefix")
        if repo.url in urls:
            raise UsageError(f"{repo.url} is the run's own store, so it cannot be a remote too")
        self._folders = [url for url in (repo.url, *urls) if not is_url(url)]
        self._finder = Finder(repo, self._name, pushers)
        pushers = [] if team.rank else pushers
        settings = (repo, self._name, keep, parse_precision(precision), pushers)
        self._saver: Saver
        self._resumer: type[Resumer]
        if not isinstance(team, Ranks):
            self._saver, self._resumer = Saver(*settings), Resumer
        elif team.rank:
            self._saver, self._resumer = FollowingSaver(team, *settings), FollowingResumer
        else:
            self._saver, self._resumer = LeadSaver(team, *settings), LeadResumer
        self._pid, self._closed, self._stopped = os.getpid(), False, False
        self._unfinished = ""
        self._best_metric = BestMetricWatch(keep.best if keep and not team.rank else None)
        create_folder(repo)
        repo.check_format()
        self._saver.start()
        wait_for([pusher.probe for pusher in pushers], _PROBE_PATIENCE)
        for pusher in pushers:
            if pusher.strict and pusher.probe.done() and pusher.probe.exception():
                self._saver.stop()
                pusher.probe.result()
        if self._schedule.is_set:
            self._schedule.signal.watch()
        # A notebook may drop a run without closing it. Its saves still land, at the latest on exit.
        self._when_dropped = weakref.finalize(self, _let_go, self._saver, self._schedule)
        self._when_dropped.atexit = False  # type: ignore[misc]

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            # After an error the other ranks may be anywhere, and must not be waited for.
            self._close(collective=error is None)
        except CasckptError as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            warn(str(failure))

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        tags: str | Iterable[str] = (),
        files: Mapping[str, Location] | None = None,
    ) -> None:
        """Saves `state` and the global random number generators. Returns once they may change again.

        `files` maps names to files or folders to keep with the step. If the save before this one failed in the
        background, its error is raised, and this one is not made.
        """
        self._require_open()
        saver, team = self._saver, self._team
        with team.together("save") as meeting:
            step, metrics, tags = parse_count(step, "the step", least=0), clean_metrics(metrics), clean_tags(tags)
            if not isinstance(files, Mapping | None):
                raise UsageError(f"files maps names to paths, as in {{'tokenizer': 'out/tok'}}, not {files!r:.100}")
            captured = capture(state, rank=team.rank, ranks=team.size)
            scanned = scan(files, skip=self._folders) if files else None
            saver.await_write()
            if not saver.lineage and not team.rank:
                self._begin_without_resume(step)
            contents = Contents(captured.tree, scanned.files if scanned else [], captured.rng, self._config)
            snapshot = Snapshot(step, contents, metrics, tags, scanned)
            detached = self._background and (not scanned or scanned.detach(_FILES_IN_MEMORY))
            staged = detached and saver.stager.stage(captured)
            meeting.call = f"save({step})"
            meeting.raise_flags(
                final=self._schedule.is_ending(saver.seconds_per_save),
                sharded=captured.sharded and team.rank > 0,
                strict=any(pusher.strict for pusher in saver.pushers),
            )
        snapshot.final, snapshot.sharded = "final" in meeting.flags, "sharded" in meeting.flags
        if snapshot.sharded:
            saver.require_shared_store()
        if staged:
            saver.save_in_background(snapshot)
        else:
            saver.save_now(snapshot)
        self._stopped = snapshot.final
        self._schedule.restart(step)
        self._best_metric.saved(metrics)
        if "strict" in meeting.flags:
            with team.together("the end of save"):
                saver.raise_strict_failure(step)

    def resume(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        *,
        only: Patterns | None = None,
        allow_changes: Patterns = (),
        offline: bool = False,
    ) -> int:
        """Restores a step into the dict `state`, and returns its number, or 0 for an empty run.

        Hashes, the config, keys, shapes and dtypes are checked before anything changes. `allow_changes` names
        config fields that may differ. A remote that does not answer is an error, unless `offline` is set.
        """
        self._require_open()
        saver, team = self._saver, self._team
        with team.together("resume") as meeting:
            request = Request(state, *split_ref(ref, self._name), only, self._config, allow_changes, offline)
            meeting.call = f"resume({request.run}:{request.ref})"
            _await_dropped_runs(saver)
            saver.drain()
            saver.await_write()
        step = self._resumer(team, saver, self._finder, best_rule(self._keep), request).resume()
        self._schedule.restart(step)
        if self._background:
            saver.prepare(*measure(state, rank=team.rank, ranks=team.size))
        return step

    def load(self, ref: Ref = "latest", *, only: Patterns | None = None) -> Any:
        """The saved tree in built-in containers. Nothing else is touched."""
        selection = None if only is None else Selection(only)
        return self._read(ref, lambda history, checkpoint: loading.load(checkpoint, selection), selection, True)

    def info(self, ref: Ref = "latest") -> StepInfo:
        """A step's metrics, tags, config and sizes."""
        return self._read(ref, lambda history, found: loading.full_info(history, found, self._saver.repo))

    def restore_files(self, out: Location, ref: Ref = "latest", *, overwrite: bool = False) -> None:
        """Writes the `files` of a step into the folder `out`."""
        self._read(ref, lambda history, checkpoint: loading.restore_files(checkpoint, out, overwrite))

    def steps(self) -> list[int]:
        """The steps in the local store, oldest save first."""
        self._saver.drain()
        return [checkpoint.step for checkpoint in self._finder.local_history(self._name).standing]

    def due(self, step: int) -> bool:
        """Whether to save now: by `every`, on SIGTERM, or near `time_limit`."""
        self._require_open()
        self._schedule.signal.watch()
        by_cadence = self._schedule.is_due(parse_count(step, "the step", least=0))
        ending = self._schedule.is_ending(self._saver.seconds_per_save) and not self._stopped
        # Ranks count the same steps, but each has its own clock and signals.
        if by_cadence and self._counts_steps:
            return True
        return self._team.anyone(by_cadence or ending)

    @property
    def should_stop(self) -> bool:
        """True once the last save after SIGTERM, or before `time_limit`, has been made."""
        return self._stopped

    def wait(self, timeout: float | str | timedelta | None = None) -> None:
        """Until saves are on disk, rotated and pushed. Raises if the store or a remote lacks what it is owed."""
        if self._unfinished:
            raise CasckptError(self._unfinished)
        if not self._closed:
            self._require_open()
            self._saver.wait(None if timeout is None else 0 if timeout == 0 else parse_duration(timeout, "timeout"))

    def close(self) -> None:
        """Like `wait`, and pushes the latest step whatever the cadence. Reading still works afterwards."""
        if self._unfinished:
            warn(self._unfinished)
        self._close(collective=True)

    def _close(self, collective: bool) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        self._when_dropped.detach()
        self._unfinished = (
            f"this Run was closed before all was saved and pushed; see `casckpt ls`, and `casckpt push` what "
            f"a remote lacks from {self._saver.repo.url}"
        )
        try:
            with self._team.parting(collective):
                self._saver.close()
            self._unfinished = ""
        finally:
            self._finder.close()
            self._schedule.signal.stop_watching()
        self._best_metric.conclude()
        if self._schedule.signal.deferred:
            raise self._schedule.signal.deferred

    def _require_open(self) -> None:
        if self._closed or os.getpid() != self._pid:
            reason = "is closed" if self._closed else "belongs to the process that this one was forked from"
            raise UsageError(f"this Run {reason}; make a new one")

    def _best(self, run: str) -> Best | None:
        return best_rule(self._keep) if run == self._name else None

    def _read(
        self,
        ref: Ref,
        use: Callable[[History, Checkpoint], T],
        only: Selection | None = None,
        whole: bool = False,
    ) -> T:
        run, within = split_ref(ref, self._name)

        def pick(history: History) -> Checkpoint:
            if whole:
                return loading.resolve_holding(history, within, only, self._best(run))
            return history.resolve(within, self._best(run))

        self._saver.drain()
        # A step that this process saved needs no word from the remotes, which may be slow.
        if own := self._saver.own:
            with suppress(NotFoundError, DamagedError):
                local = self._finder.local_history(run)
                if within != "best" and (checkpoint := pick(local)).author == own.author:
                    return use(local, checkpoint)
        return use(*self._finder.reachable_history(run, pick))

    def _begin_without_resume(self, step: int) -> None:
        saver = self._saver
        _await_dropped_runs(saver)
        saver.drain()
        local = self._finder.local_history(self._name)
        probes = [pusher.probe for pusher in saver.pushers if pusher.probe.done() and not pusher.probe.exception()]
        history = History.of(self._name, local.copies + [copy for probe in probes for copy in probe.result().copies])
        way_out = "call resume first, or give this run another name"
        saver.lineage = Lineage.without_resume(history, step, best_rule(self._keep), way_out)
        saver.bases.follow_last(local)


def _remotes(given: Location | Remote | Iterable[Location | Remote] | None) -> list[Remote]:
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given] * (given is not None)
    return [remote if isinstance(remote, Remote) else Remote(remote) for remote in several]  # type: ignore[arg-type]


def _let_go(saver: Saver, schedule: Schedule) -> None:
    _dropped.append(saver)
    saver.release_memory()
    schedule.signal.stop_watching()


def _await_dropped_runs(saver: Saver) -> None:
    """A notebook cell that is run again must find the step that its last `Run` is still writing."""
    for other in [other for other in _dropped if (other.repo.url, other.run) == (saver.repo.url, saver.run)]:
        other.drain()
        _dropped.remove(other)
