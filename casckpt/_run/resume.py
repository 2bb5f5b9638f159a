"""One resume: chooses a step, and has every rank fetch it from wherever it is intact."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from casckpt._backends.urls import open_backend
from casckpt._base.clock import clock
from casckpt._base.errors import AccessError, DamagedError, NoSpaceError, UnreachableError, UsageError, warn
from casckpt._base.progress import progress_bar
from casckpt._distributed.coordinator import Restorer, Restorers
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._format.selection import Selection
from casckpt._run.earlier_work import refuse_earlier_work
from casckpt._run.fetching import StepFetcher
from casckpt._run.finder import Finder, RemoteSource
from casckpt._run.push.remote import Location, Remote
from casckpt._run.rotation import Rotation
from casckpt._store.copy.notes import note_holdings
from casckpt._store.history import resolver
from casckpt._store.history.history import History
from casckpt._store.history.parts import LostPartError
from casckpt._store.history.resolver import Ref
from casckpt._store.history.retention import best_rule
from casckpt._store.repo.renames import require_whole_run, require_writable_name
from casckpt._store.repo.repo import Repository

Source = Location | Remote | None


@dataclass(frozen=True)
class ResumeRequest:
    """Which step a caller wants, and how much of it."""

    run: str
    ref: str = "latest"
    only: Selection | None = None
    offline: bool = False
    takes_suspect: bool = False
    """Whether a latest step with NaN will do."""
    source: str | None = None
    """The URL of another store to fork from. Then `run` is empty, and `ref` is as the user gave it."""

    @classmethod
    def of(
        cls, own_run: str, ref: Ref, source: Source, *, only: Selection | None = None, offline: bool = False
    ) -> "ResumeRequest":
        """Makes one from the arguments of `Run.resume`."""
        run, within = resolver.split_ref(ref, own_run)
        if source is None:
            return cls(run, within, only, offline)
        url = open_backend(source.url if isinstance(source, Remote) else source).url
        return cls("", ref if isinstance(ref, str) else within, only, offline, source=url)


class Target(Restorer, Protocol):
    """What a step is restored into, on one rank: a training state, or a trainer's folder."""

    request: ResumeRequest
    restored: Contents | None
    """The step's contents, once they have been applied."""


class Resumer:
    """Makes the choices, on the first rank alone, and has the `restorers` carry them out on all."""

    def __init__(
        self, run: str, request: ResumeRequest, finder: Finder, rotation: Rotation, restorers: Restorers
    ) -> None:
        """In a fork, `run` is not the one that the request names."""
        self._run, self._request, self._finder, self._restorers = run, request, finder, restorers
        self._is_fork = request.run != run
        self._best = None if self._is_fork else best_rule(rotation.keep)
        self._fetcher = StepFetcher(finder, rotation, restorers, pulls=not request.only and not self._is_fork)

    def resume(self, check_heads: Callable[[list[Record]], None]) -> tuple[Record | None, History]:
        """Restores the step. Returns it, or None for a start from step 0, and all the steps that the run has."""
        local, started = self._finder.local, clock.monotonic()
        local.meter.reset()
        try:
            with progress_bar("Resuming", [local.meter]):
                own = self._own_history()
                if self._restorers.fetch_newer_step(own):
                    own = self._own_history()
                history, ref = self._history_to_fork(own) if self._is_fork else (own, self._request.ref)
                check_heads(own.heads + history.heads)
                if start := self._fetch(history, ref):
                    self._restorers.apply()
        except Exception as error:
            local.events.failed(None, local.url, started, "not resumed: ", error)
            raise
        if start:
            local.events.emit("resumed", start.step, self._fetcher.source.url, self._fetcher.received, started)
        return start, own

    def _own_history(self) -> History:
        history = self._list_everywhere(self._run)
        for repo in self._finder.stores():
            require_writable_name(repo, self._run)
        return history

    def _history_to_fork(self, own: History) -> tuple[History, str]:
        """Lists the run to fork from, and returns it with the ref within it. Only an empty run may fork."""
        request, finder = self._request, self._finder
        if request.source:
            history, ref = resolver.history_of(finder.elsewhere(request.source), request.ref, None)
            if any(checkpoint.in_parts for checkpoint in history.checkpoints):
                raise UsageError(
                    f"run {history.run!r} is spread over several nodes, and {request.source} is one; "
                    "fork from its remote"
                )
        else:
            run, ref = finder.run_and_ref(request.run, request.ref)
            history = self._list_everywhere(run)
            for repo in finder.stores():
                require_whole_run(repo, run)
        if history.checkpoints and own.checkpoints:
            fork = f"{history.run}:{ref}"
            arguments = f"{fork!r}, source={request.source!r}" if request.source else repr(fork)
            raise UsageError(
                f"run {self._run!r} already has steps, which forking from {fork!r} again would rotate away; write "
                f"`run.resume(state) or run.resume(state, {arguments})`, or give this run another name"
            )
        return history, ref

    def _list_everywhere(self, run: str) -> History:
        """Lists a run in all its stores. Each required remote has to answer, unless the user is offline."""
        finder, offline = self._finder, self._request.offline
        here = resolver.settled_history(finder.local, run)
        needed = [source for source in finder.sources if source.required and not offline]
        finder.is_offline = offline
        copies, finder.passed_over = finder.ask_remotes(partial(_list_remote, here, needed), needed)
        for view in finder.views.values():
            note_holdings(finder.local, view, run)
        for source, outage in finder.passed_over.items():
            if source in needed:
                finder.passed_over = {}
                raise outage
            warn(f"resuming without {source.url}, which may hold later steps: {outage}")
        if not here.copies and not copies:
            for repo in [finder.local] if offline else finder.stores():
                if run in repo.headers:
                    raise resolver.lost_steps(repo, run)
        return History.of(run, here.copies + copies)

    def _fetch(self, history: History, ref: str) -> Record | None:
        """Reads and checks the step that was asked for. Returns None for a start from step 0."""
        if ref.lower() not in ("latest", "healthy"):
            return self._fetcher.fetch(resolver.resolve_for_loading(history, ref, self._request.only, self._best))
        if history.checkpoints or self._is_fork:
            return self._fetch_newest_intact(history, ref)
        self._require_fresh_start()
        return None

    def _fetch_newest_intact(self, history: History, ref: str) -> Record | None:
        """Passes over steps that are damaged or lack a file. A latest step with NaN is the user's to decide on."""
        request = self._request
        named = resolver.resolve_whole(history, ref, request.only)
        if request.takes_suspect and named.is_suspect:
            with suppress(DamagedError):
                return self._fetcher.fetch(named)
        if not named.is_incomplete:
            resolver.require_healthy(named, ref)
        usable = history.holding(request.only)
        candidates = [checkpoint for checkpoint in reversed(usable.checkpoints) if checkpoint.id <= named.id]
        damage: list[DamagedError] = []
        for checkpoint in sorted(candidates, key=usable.is_abandoned):
            try:
                if checkpoint.record and checkpoint.record.suspect:
                    raise DamagedError(f"step {checkpoint.step} is suspect: {checkpoint.record.suspect}")
                record = self._fetcher.fetch(checkpoint)
            except DamagedError as error:
                damage.append(error)
                continue
            newest = history.checkpoints[-1]
            if damage:
                warn(f"RESUMING FROM THE OLDER STEP {checkpoint.step}, the newest that is intact: {damage[0]}")
            elif newest.partial and newest.id != checkpoint.id:
                warn(f"resuming from step {checkpoint.step}, as there is only a partial copy of step {newest.step}")
            return record
        # A node was lost before the first push had ended. No later start could do any better.
        if not self._is_fork and not request.offline and all(isinstance(error, LostPartError) for error in damage):
            warn(f"STARTING FROM STEP 0, as no step was pushed before a node was lost: {damage[0]}")
            return None
        raise DamagedError(f"no step of run {history.run!r} is intact, of {len(damage)}: {damage[0]}")

    def _require_fresh_start(self) -> None:
        """Refuses a start from step 0 if an earlier run may lie in a place that was not heard, or not understood."""
        finder = self._finder
        if not finder.is_offline and (outage := next(iter(finder.passed_over.values()), None)):
            raise type(outage)(
                "starting from step 0 is refused, as a remote that did not answer may hold steps "
                f"(offline=True goes without it): {outage}"
            )
        for repo in finder.stores():
            try:
                refuse_earlier_work(repo, [finder.local.url, *finder.other_places])
            except UnreachableError:
                if not finder.is_offline:
                    raise


def _list_remote(here: History, needed: list[RemoteSource], source: RemoteSource, view: Repository) -> History:
    """Lists one remote's steps of the run. One that is `needed` must also take pushes, or have steps to resume from."""
    sync = source.sync
    reason = "a remote may hold later steps (offline=True goes without it)"
    try:
        if sync:
            view.retrying(partial(sync.create, view))
        history = resolver.settled_history(view, here.run)
        if sync and not sync.first_listing and source in needed:
            reason = "a remote cannot be written, and has no steps to resume from"
            _require_writable_or_filled(view)
    except (UnreachableError, NoSpaceError) as error:
        # Over its quota, a service may refuse all reads. Its listing still shows whether it has any news.
        if isinstance(error, NoSpaceError) and _has_nothing_new(view, here):
            return History(here.run)
        if source in needed:
            raise type(error)(f"cannot resume, as {reason}: {error}") from error
        raise
    return history


def _require_writable_or_filled(view: Repository) -> None:
    try:
        view.retrying(view.backend.check_writable)
    except NoSpaceError:
        pass  # A push makes room, or says so.
    except AccessError:
        view.refresh(packs=False)
        if not view.manifests:
            raise


def _has_nothing_new(view: Repository, here: History) -> bool:
    """Tells whether the remote has listed steps of the run, and only such as the local ones came after."""
    names = [name for name in view.manifests.values() if name.run == here.run]
    return bool(names) and all(any(n.sequence <= head.highest_seen(n.author) for head in here.heads) for n in names)
