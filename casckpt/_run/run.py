"""`Run`: what a training loop calls."""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import wait as wait_for
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from casckpt._backends.urls import is_url, open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import AccessError, CasckptError, DamagedError, NoSpaceError, NotFoundError, UsageError, warn
from casckpt._base.events import Events, OnEvent
from casckpt._base.system import after_fork_in_child
from casckpt._base.tokens import redact
from casckpt._base.units import parse_count, parse_duration
from casckpt._distributed.ranks import team_of
from casckpt._distributed.rendezvous import WORLD
from casckpt._files import scan
from casckpt._format.contents import Contents
from casckpt._format.names import clean_run_name
from casckpt._format.precision import Precision, parse_precision
from casckpt._format.selection import Patterns, Selection
from casckpt._run.best_metric import BestMetricWatch
from casckpt._run.cadence import Every
from casckpt._run.config import require_same_run
from casckpt._run.finder import Finder
from casckpt._run.progress import progress_bar
from casckpt._run.push.publisher import Publisher
from casckpt._run.push.pusher import Pusher
from casckpt._run.push.remote import Location, Remote, Remotes, as_remotes, keep_of, reduction_of
from casckpt._run.resume import Resumer, Resumption
from casckpt._run.saver import Saver
from casckpt._run.schedule import Schedule
from casckpt._state import PerRank, StateGuard, capture, measure, plain_config
from casckpt._state.built import Built
from casckpt._store.copy.known_remotes import note_remotes
from casckpt._store.history import loading
from casckpt._store.history.checkpoints import Checkpoint, History
from casckpt._store.history.commit import Draft, Lineage, clean_metrics, last_contents
from casckpt._store.history.resolver import Ref, clean_tags, resolve, resolve_for_loading, settled_history, split_ref
from casckpt._store.history.retention import Keep, best_rule, checked_keep
from casckpt._store.repo.repo import Repo
from casckpt._store.reports.info import StepInfo, describe_with_config

T = TypeVar("T")

_PROBE_PATIENCE = 5.0
# Files beyond this are not copied into memory; the save then streams, and returns when it is done.
_FILES_IN_MEMORY = 64 << 20

_unclosed: set[Saver] = set()
"""Of this process's runs, whether or not anything still refers to them."""
after_fork_in_child(_unclosed.clear)


class Run:
    """One training run in a store. Use it as a context manager, from one thread at a time.

    Args:
        path: the local store, a folder. Runs in one store share chunks.
        name: the run's name in that store and its remotes.
        keep: what rotation keeps; None keeps everything.
        remotes: folders, URLs or `Remote`s that saves are pushed to and resumed from; also `Publish`es.
        every: for `due`: a number of steps, or a duration such as "10m".
        time_limit: for `due` and `should_stop`: a duration, counted from now.
        config: plain data, saved with each step and compared on resume.
        precision: lossy. "compact" keeps a few bits of the optimizer's moments, and all else exactly. A mapping
            rounds the float tensors under some paths, as in {"optimizer": "bf16"}.
        background: False streams each save with no copy, and returns once it is on disk.
        threads: by default, this process's share of the CPUs, up to 8.
        group: the ranks that save together: by default all those of torch.distributed or jax.distributed, if
            initialised; or a torch process group; or None, for this process alone. Each of them has to call
            `resume`, `due`, `save` and `close`.
        on_event: called after each save, push, removal, resume and failure, in a thread of its own, on rank 0.
    """

    def __init__(
        self,
        path: Location,
        name: str = "main",
        *,
        keep: Keep | None = None,
        remotes: Remotes = (),
        every: Every = None,
        time_limit: float | str | timedelta | None = None,
        config: Any = None,
        precision: Precision = None,
        background: bool = True,
        threads: int | None = None,
        group: Any = WORLD,
        on_event: OnEvent | None = None,
    ) -> None:
        self._name, self._keep = clean_run_name(name), checked_keep(keep)
        self._config, self._precision, self._background = plain_config(config), parse_precision(precision), background
        self._schedule = schedule = Schedule(every, time_limit)
        self._team = team = team_of(group, self._name, lambda: schedule.signal.received)
        repo, remotes = Repo(open_backend(path), thread_count(threads)), as_remotes(remotes)
        if not repo.backend.folder:
            raise UsageError(f"a run's own store is a folder; write Run('ckpt', remotes=[{repo.url!r}])")
        repo.events = Events(on_event)
        sources = [Pusher(remote, self._name, keep, repo) for remote in remotes if isinstance(remote, Remote)]
        stores = [source for source in sources if not source.read_only]
        places = [place for place in remotes if not isinstance(place, Remote)]
        pushers = stores + [Publisher(place, self._name, repo, stores) for place in places]
        urls = [pusher.url for pusher in dict.fromkeys(sources + pushers)]
        for url in {url for url in urls if urls.count(url) > 1}:
            raise UsageError(f"{url} is given twice as a remote; give each remote its own folder or prefix")
        if repo.url in urls:
            raise UsageError(f"{repo.url} is the run's own store, so it cannot be a remote too")
        self._folders = [url for url in (repo.url, *urls) if not is_url(url)]
        subsets = (reduction_of(remote).only for remote in remotes if isinstance(remote, Remote))
        self._unmatched = [str(pattern) for only in subsets if only for pattern in only.patterns]
        """What the remotes' `only` names, until a save has shown that it is there."""
        self._finder = Finder(repo, sources, schedule.deadline, urls[len(sources) :])
        self._saver = saver = Saver(repo, self._name, keep, [] if team.rank else pushers, team, schedule)
        repo.bypasses_page_cache = not pushers
        team.attach(repo, {pusher.url: pusher.delivery.crew for pusher in stores}, saver.push_status)
        self._pid, self._closed, self._stopped, self._has_saved = os.getpid(), False, False, False
        self._guard = StateGuard()
        self._unfinished, self._built = "", Built()
        views = [repo, *(pusher.delivery.remote for pusher in stores)]
        keeps = [keep, *(keep_of(remote, None) for remote in remotes if isinstance(remote, Remote))]
        with_best = {each.best: each for each in keeps if each and each.best and not team.rank}
        self._best_metrics = [BestMetricWatch(each, self._name, views) for each in with_best.values()]
        self._why_read_only = _open_own_store(repo, writes=not team.rank)
        self._start()
        wait_for(
            [pusher.probe for pusher in saver.pushers], min(_PROBE_PATIENCE, (schedule.deadline - time.monotonic()) / 4)
        )
        for pusher in saver.pushers:
            if objection := pusher.objection_to_start():
                saver.stop()
                _unclosed.remove(saver)
                raise objection
        if sources and not team.rank:
            note_remotes(repo, self._name, [store.known for store in stores])
        if schedule.is_set:
            schedule.signal.watch()
        # A notebook may drop a run without closing it. Its saves still land, at the latest on exit.
        self._when_dropped = weakref.finalize(self, _let_go, saver, self._finder)
        self._when_dropped.atexit = False

    def __repr__(self) -> str:
        saver, remotes = self._saver, [pusher.url for pusher in self._saver.pushers]
        facts = [f"{self._name!r} in {saver.repo.url!r}"]
        facts += [f"at step {saver.own.step}"] if saver.own else []
        facts += [f"keep={self._keep!r}"] * bool(self._keep) + [f"remotes={remotes!r}"] * bool(remotes)
        facts += [f"rank {self._team.rank} of {self._team.size}"] * (self._team.size > 1) + ["closed"] * self._closed
        return redact(f"<Run {', '.join(facts)}>")

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            # After an error the other ranks may be anywhere, and must not be waited for.
            self._close(collective=error is None, has_failed=_is_failure(error))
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
        files: Mapping[str, Location | PerRank[Location]] | None = None,
    ) -> None:
        """Saves `state` and the global random number generators. Returns once they may change again.

        `files` maps names to files or folders to keep with the step. If the save before this one failed in the
        background, its error is raised, and this one is not made.
        """
        self._require_open()
        saver, team = self._saver, self._team
        with team.barrier("save") as barrier:
            step, metrics, tags = parse_count(step, "the step", least=0), clean_metrics(metrics), clean_tags(tags)
            if not isinstance(files, Mapping | None):
                raise UsageError(f"files maps names to paths, as in {{'tokenizer': 'out/tok'}}, not {files!r:.100}")
            if self._why_read_only:
                self._require_writable_store()
            is_first, fresh = not self._has_saved, self._guard.fresh_classes
            captured = capture(
                state, team.rank, team.size, team.seat.keeps_replicas, check=is_first, fresh_classes=fresh
            )
            self._built.record(captured.tree)
            paths = {name: path.value if isinstance(path, PerRank) else path for name, path in (files or {}).items()}
            scanned = None
            if paths:
                scanned = scan(paths, skip=self._folders, is_part=team.size > 1, leave_out_secrets=not is_first)
            lacks_a_file = bool(scanned and (scanned.suspect or scanned.secret))
            self._start()
            saver.await_write()
            if not self._has_saved and not self._finder.pushers and not team.rank:
                note_remotes(saver.repo, self._name, [])  # Those of an earlier job are the run's no longer.
            if not saver.lineage and not team.rank:
                best, way_out = best_rule(self._keep), "call resume first, or give this run another name"
                self._begin_without_resume(lambda history: Lineage.without_resume(history, step, best, way_out))
            contents = Contents(captured.tree, scanned.files if scanned else [], captured.rng, self._config)
            draft = Draft(step, contents, metrics, tags, scanned, self._precision, team.size)
            detached = self._background and (not scanned or scanned.detach(_FILES_IN_MEMORY))
            draft.is_snapshot = detached and saver.stager.stage(captured)
            objections = [error for watch in self._best_metrics if (error := watch.objection(step, metrics))]
            barrier.call = f"save({step})"
            team.propose(barrier, draft, [watch.metric for watch in self._best_metrics], captured.replicas)
            barrier.raise_flags(
                final=saver.is_ending(),
                terminated=self._schedule.signal.received,
                sharded=captured.sharded and team.rank > 0,
                partitioned=captured.partitioned or any(isinstance(path, PerRank) for path in (files or {}).values()),
                objects=bool(objections) or lacks_a_file or any(pusher.may_object for pusher in saver.pushers),
                **{f"has {pattern}": Selection(pattern).matches_in(contents) for pattern in self._unmatched},
                **self._guard.flags(captured),
            )
        self._guard.before_storing(barrier.flags)
        disagreement = team.agree(barrier, draft)
        sharded = team.arrange(draft, "sharded" in barrier.flags, "partitioned" in barrier.flags)
        saver.save(draft, final="final" in barrier.flags, sharded=sharded)
        self._stopped, self._has_saved = "final" in barrier.flags, True
        self._schedule.signal.reached_a_rank |= "terminated" in barrier.flags
        self._schedule.restart(step)
        # These refusals come only now, so that they do not cost the step.
        if disagreement:
            saver.await_write()
            raise UsageError(disagreement)
        if "objects" in barrier.flags:
            with team.barrier("the end of save"):
                if objections:
                    raise objections[0]
                if scanned and lacks_a_file:
                    saver.await_write()
                    scanned.require_whole(step)
                saver.raise_objections(step, is_offline=self._finder.is_offline)
        for watch in self._best_metrics:
            watch.saved(draft.metrics)
        self._guard.after_storing(step, captured, barrier.flags)
        unmatched, self._unmatched = self._unmatched, []
        for pattern in (pattern for pattern in unmatched if f"has {pattern}" not in barrier.flags):
            raise UsageError(
                f"step {step} is saved locally, but a remote's only={pattern!r} matches nothing in it, so nothing "
                "can be pushed there; name an entry of the state, such as 'model'"
            )

    def resume(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        *,
        only: Patterns | None = None,
        allow_changes: Patterns = (),
        offline: bool = False,
        keep_hyperparameters: bool | None = None,
    ) -> int:
        """Restores a step into the dict `state`, and returns its number, or 0 for an empty run.

        Hashes, the config, keys, shapes and dtypes are checked before anything changes. `allow_changes` names
        config fields that may differ. A remote that does not answer is an error, unless `offline` is set.
        `keep_hyperparameters` settles whose optimizer options and learning rates count: with True the script's, and
        with False the saved ones. By default, those that the script changed apply in a fork or with `allow_changes`,
        and are refused otherwise.
        """
        self._require_open()
        saver, team, finder = self._saver, self._team, self._finder
        with team.barrier("resume") as barrier:
            run, ref = split_ref(ref, self._name)
            allow_changes = list(allow_changes) if isinstance(allow_changes, Iterator) else allow_changes
            selection, allowed = _selection(only), _selection(allow_changes or None)
            asked = Resumption(
                state,
                run,
                ref,
                selection,
                self._config,
                allowed,
                offline,
                keep_hyperparameters,
                saver,
                team,
                built=self._built,
            )
            self._guard.before_resume(state)
            barrier.call = f"resume({run}:{ref})"
            self._start()
            _take_over(saver)
            saver.drain()
            saver.await_write()

        def view(url: str) -> Repo | None:
            return next((finder.view(pusher) for pusher in finder.pushers if pusher.url == url), None)

        step = team.resume(
            asked, view, lambda restorer: Resumer(asked, finder, best_rule(self._keep), restorer).resume()
        )
        self._config = asked.config
        self._guard.after_resume(state, asked.inherited)
        finder.close()
        self._schedule.restart(step)
        if self._background:
            saver.prepare(*measure(state, team.rank, team.size, team.seat.keeps_replicas))
        return step

    def load(self, ref: Ref = "latest", *, only: Patterns | None = None) -> Any:
        """The saved tree in built-in containers. Nothing else is touched."""
        selection = _selection(only)
        choose = partial(resolve_for_loading, only=selection)
        return self._read(ref, lambda history, checkpoint: loading.load(checkpoint, selection), choose)

    def info(self, ref: Ref = "latest") -> StepInfo:
        """A step's metrics, tags, config and sizes."""
        return self._read(ref, lambda history, found: describe_with_config(history, found, self._finder.local))

    def restore_files(self, out: Location, ref: Ref = "latest", *, overwrite: bool = False) -> None:
        """Writes the `files` of a step into the folder `out`. Where the ranks' differed, this rank gets its own."""
        rank, ranks = self._team.rank, self._team.size
        self._read(ref, lambda _, found: loading.restore_files(found, out, overwrite, rank=rank, ranks=ranks))

    def steps(self) -> list[int]:
        """The steps in the local store, oldest save first."""
        with self._reading() as finder:
            return [checkpoint.step for checkpoint in settled_history(finder.local, self._name).standing]

    def due(self, step: int) -> bool:
        """Whether to save now: by `every`, on SIGTERM, or near `time_limit`."""
        self._require_open()
        self._schedule.signal.watch()
        by_cadence = self._schedule.is_due(parse_count(step, "the step", least=0))
        ending = self._saver.is_ending() and not self._stopped
        # Ranks count the same steps, but each has its own clock and signals.
        if by_cadence and self._schedule.counts_steps:
            return True
        return self._team.anyone(by_cadence or ending)

    @property
    def should_stop(self) -> bool:
        """True once the last save after SIGTERM, or before `time_limit`, has been made."""
        return self._stopped

    def wait(self, timeout: float | str | timedelta | None = None) -> None:
        """Until saves are on disk, rotated and pushed. Raises if the store or a remote lacks what it is owed."""
        self._saver.repo.events.refuse_reentry()
        if self._unfinished:
            raise CasckptError(self._unfinished)
        if not self._closed:
            self._require_open()
            self._start()
            self._saver.wait(_deadline(timeout))
            self._team.raise_late_refusal()

    def close(self, timeout: float | str | timedelta | None = None) -> None:
        """Like `wait`, and pushes the latest step whatever the cadence. Reading still works afterwards.

        It raises after `timeout`, or at the run's `time_limit`, naming what has not been pushed. After SIGTERM it
        ends the program with `SystemExit(143)`, unless that has a handler of its own.
        """
        self._saver.repo.events.refuse_reentry()
        if self._unfinished:
            warn(self._unfinished)
        self._close(_deadline(timeout), collective=True)

    def _close(self, deadline: float = math.inf, *, collective: bool, has_failed: bool = False) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._start()
        self._closed = True
        self._when_dropped.detach()
        self._unfinished = (
            f"this Run was closed before all was saved and pushed; see `casckpt ls`, and `casckpt push` what "
            f"a remote lacks from {self._saver.repo.url}"
        )
        try:
            with self._team.closing(collective):
                self._saver.close(deadline)
            self._unfinished = ""
            # Only now: after Ctrl-C or a timeout a write may go on, and the next `Run` has to wait for it.
            _unclosed.discard(self._saver)
        finally:
            self._finder.close()
            self._schedule.signal.stop_watching()
        self._team.raise_late_refusal()
        self._schedule.signal.reached_a_rank |= self._team.closed_after_sigterm
        for watch in self._best_metrics:
            watch.conclude()
        if not has_failed:  # The error on its way says more than an exit code would.
            self._schedule.signal.finish()

    def _start(self) -> None:
        """Also after a later `Run` has taken over."""
        _unclosed.add(self._saver)
        self._saver.start()

    def _require_writable_store(self) -> None:
        """A read-only store can be loaded and resumed from, so only a save is refused."""
        self._why_read_only = _open_own_store(self._saver.repo, writes=True)
        if self._why_read_only:
            raise AccessError(
                "steps can be loaded from this store, but not saved to it; to go on from it, use another folder, and "
                f"pass this one as Remote(url, read_only=True): {self._why_read_only}"
            )

    def _require_open(self) -> None:
        self._saver.repo.events.refuse_reentry()
        if self._closed or os.getpid() != self._pid:
            reason = "is closed" if self._closed else "belongs to the process that this one was forked from"
            raise UsageError(f"this Run {reason}; make a new one")

    @contextmanager
    def _reading(self) -> Iterator[Finder]:
        self._saver.repo.events.refuse_reentry()
        finder = self._finder
        if self._pid == os.getpid():
            self._saver.drain()
        else:
            # The fork may have come in the middle of a save, whose threads and half-made changes stayed behind.
            local = Repo(open_backend(finder.local.url), finder.local.threads)
            finder = Finder(local, finder.pushers, math.inf)
        finder.local.meter.reset()
        try:
            with progress_bar("Reading", [] if self._team.rank else [finder.local.meter]):
                yield finder
        finally:
            finder.close()
            if self._closed or finder is not self._finder:
                finder.local.close()

    def _read(
        self, ref: Ref, use: Callable[[History, Checkpoint], T], choose: Callable[..., Checkpoint] = resolve
    ) -> T:
        run, within = split_ref(ref, self._name)
        pick = partial(choose, ref=within, best=best_rule(self._keep) if run == self._name else None)
        with self._reading() as finder:
            # A step that this process saved needs no word from the remotes, which may be slow.
            if (own := self._saver.own) and within != "best":
                with suppress(NotFoundError, DamagedError):
                    local = settled_history(finder.local, run)
                    if (checkpoint := pick(local)).author == own.author:
                        return use(local, checkpoint)
            return use(*finder.find(run, pick, within))

    def _begin_without_resume(self, lineage_of: Callable[[History], Lineage]) -> None:
        saver = self._saver
        _take_over(saver)
        saver.drain()
        local = settled_history(saver.repo, self._name)
        probes = [pusher.probe for pusher in saver.pushers if pusher.probe.done() and not pusher.probe.exception()]
        history = History.of(self._name, local.copies + [copy for probe in probes for copy in probe.result().copies])
        lineage = lineage_of(history)
        saver.require_directions([*history.heads, lineage.last] if lineage.last else history.heads)
        last = last_contents(local)
        if self._config is not None and history.checkpoints:
            is_here = local.with_id(history.checkpoints[-1].id)
            require_same_run(self._name, (last if is_here else last_contents(history)).config, self._config)
        saver.bases.follow(last)
        self._config = last.config if self._config is None else self._config
        saver.lineage = lineage
        for pusher in saver.pushers:
            pusher.go_on_from(lineage.last, is_resume=False)
            pusher.delivery.inherited = {checkpoint.id for checkpoint in history.checkpoints}


def _selection(patterns: Patterns | None) -> Selection | None:
    return None if patterns is None else Selection(patterns)


def _is_failure(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _deadline(timeout: float | str | timedelta | None) -> float:
    if timeout is None:
        return math.inf
    return time.monotonic() + (0 if timeout == 0 else parse_duration(timeout, "timeout"))


def _open_own_store(repo: Repo, writes: bool) -> AccessError | None:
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


def _let_go(saver: Saver, finder: Finder) -> None:
    if saver in _unclosed:
        saver.schedule.signal.stop_watching()
        saver.park()
        finder.close()


def _take_over(saver: Saver) -> None:
    """A notebook cell that is run again must find the step that its last `Run` is still writing, and leak nothing.

    That `Run` may be alive in a traceback. It works again if it is used again.
    """
    for other in list(_unclosed):
        if other is not saver and (other.repo.url, other.run) == (saver.repo.url, saver.run):
            other.schedule.signal.stop_watching()
            other.hand_over(saver)
            _unclosed.discard(other)
