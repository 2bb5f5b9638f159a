"""One resume: chooses a step, and has every rank fetch it from wherever it is intact."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from casckpt._backends.urls import open_backend
from casckpt._base.clock import clock
from casckpt._base.errors import DamagedError, UsageError, warn
from casckpt._base.progress import progress_bar
from casckpt._distributed.coordinator import Restorer, Restorers
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._format.selection import Selection
from casckpt._run.fetching import StepFetcher
from casckpt._run.finder import Finder
from casckpt._run.push.remote import Location, Remote
from casckpt._run.rotation import Rotation
from casckpt._store.history.history import History
from casckpt._store.history.parts import LostPartError
from casckpt._store.history.resolver import Ref, require_healthy, resolve_for_loading, resolve_whole, split_ref
from casckpt._store.history.retention import best_rule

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
        """From the arguments of `Run.resume`."""
        run, within = split_ref(ref, own_run)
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
        self._best = best_rule(rotation.keep)
        self._fetcher = StepFetcher(finder, rotation, restorers, pulls=not request.only and request.run == run)

    def resume(self, check_heads: Callable[[list[Record]], None]) -> tuple[Record | None, History]:
        """Returns the step that was restored, if any, and all the steps that the run has."""
        local, started = self._finder.local, clock.monotonic()
        local.meter.reset()
        try:
            with progress_bar("Resuming", [local.meter]):
                own, source = self._histories()
                check_heads(own.heads + source.heads)
                if start := self._fetch(source):
                    self._restorers.apply()
        except Exception as error:
            local.events.failed(None, local.url, started, "not resumed: ", error)
            raise
        if start:
            local.events.emit("resumed", start.step, self._fetcher.source.url, self._fetcher.received, started)
        return start, own

    def _histories(self) -> tuple[History, History]:
        """The run's own, and the one to resume from, which is the same except in a fork."""
        request, finder = self._request, self._finder
        own = finder.history_for_resuming(self._run, offline=request.offline)
        if self._restorers.fetch_newer_step(own):
            own = finder.history_for_resuming(self._run, offline=request.offline)
        if request.run == self._run:
            return own, own
        if request.source:
            source, ref = finder.history_elsewhere(request.source, request.ref)
        else:
            source, ref = finder.history_for_forking(request.run, request.ref, offline=request.offline)
        self._request = replace(request, ref=ref)
        if source.checkpoints and own.checkpoints:
            fork = f"{source.run}:{ref}"
            arguments = f"{fork!r}, source={request.source!r}" if request.source else repr(fork)
            raise UsageError(
                f"run {self._run!r} already has steps, which forking from {fork!r} again would rotate away; write "
                f"`run.resume(state) or run.resume(state, {arguments})`, or give this run another name"
            )
        return own, source

    def _fetch(self, history: History) -> Record | None:
        """Reads and checks the step that was asked for. Returns None for a start from step 0."""
        request, is_own = self._request, self._request.run == self._run
        if request.ref.lower() not in ("latest", "healthy"):
            best = self._best if is_own else None
            return self._fetcher.fetch(resolve_for_loading(history, request.ref, request.only, best))
        if is_own and not history.checkpoints:
            self._finder.require_fresh_start()
            return None
        return self._fetch_newest_intact(history, may_start_over=is_own and not request.offline)

    def _fetch_newest_intact(self, history: History, may_start_over: bool) -> Record | None:
        """Passes over steps that are damaged or lack a file. A latest step with NaN is the user's to decide on."""
        request = self._request
        usable, named = history.holding(request.only), resolve_whole(history, request.ref, request.only)
        if request.takes_suspect and named.is_suspect:
            with suppress(DamagedError):
                return self._fetcher.fetch(named)
        if not named.is_incomplete:
            require_healthy(named, request.ref)
        damage: list[DamagedError] = []
        candidates = [checkpoint for checkpoint in reversed(usable.checkpoints) if checkpoint.id <= named.id]
        for checkpoint in sorted(candidates, key=usable.is_abandoned):
            if checkpoint.record and checkpoint.record.suspect:
                damage.append(DamagedError(f"step {checkpoint.step} is suspect: {checkpoint.record.suspect}"))
                continue
            try:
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
        if may_start_over and all(isinstance(error, LostPartError) for error in damage):
            warn(f"STARTING FROM STEP 0, as no step was pushed before a node was lost: {damage[0]}")
            return None
        raise DamagedError(f"no step of run {history.run!r} is intact, of {len(damage)}: {damage[0]}")
