"""One call of `resume`: chooses a step, fetches it from wherever it is intact, and has the next save follow from it."""

import time
from collections.abc import MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

from casckpt._base.errors import DamagedError, UsageError, warn
from casckpt._distributed.team import Restorers, Team
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._format.contents import Blob, Contents, Fetcher, Tree
from casckpt._format.record import Best, Record
from casckpt._format.selection import Selection
from casckpt._run.config import require_same_config
from casckpt._run.fetching import StepFetcher
from casckpt._run.finder import Finder
from casckpt._run.progress import progress_bar
from casckpt._run.saver import Saver
from casckpt._state import Plan, plan_restore
from casckpt._state.built import Built
from casckpt._state.hyperparameters import Intent
from casckpt._store.history.checkpoints import Copy, History
from casckpt._store.history.commit import Lineage
from casckpt._store.history.parts import LostPartError
from casckpt._store.history.resolver import require_healthy, resolve_for_loading, resolve_whole
from casckpt._store.repo.nearest import NearestFirst
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo


@dataclass
class Resumption:
    """What the caller asked for. On each rank it restores that rank's part."""

    state: MutableMapping[Any, Any]
    run: str
    ref: str
    only: Selection | None
    config: Tree
    """If the caller gave none, it becomes that of the step that was restored."""
    allowed: Selection | None
    offline: bool
    keep_hyperparameters: bool | None
    saver: Saver
    team: Team
    built: Built = field(default_factory=Built, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.state, MutableMapping):
            kind = type(self.state).__name__
            raise UsageError(f"resume restores into a dict, such as {{'model': model}}, not a {kind}")
        self._plan: Plan
        self.inherited: list[Tree] = []
        """The restored step's entries, unless the caller chose among them or is forking."""
        self.built.note(self.state, self.keep_hyperparameters)

    def plan(self, contents: Contents) -> None:
        require_same_config(contents.config, self.config, self.allowed)
        self._contents = replace(contents, tree={}) if holds_only_files(contents) else contents
        # The state inside files has to be read first, so `fetch` plans for that.
        self._is_in_files = holds_only_files(contents) and bool(self.state)
        if not self._is_in_files:
            self._make_plan()

    def _make_plan(self) -> None:
        may_differ = self.run != self.saver.run or bool(self.allowed)
        tree = self.built.settle(self._contents.tree, self.only, Intent(self.keep_hyperparameters, may_differ))
        self._plan = plan_restore(
            self.state,
            replace(self._contents, tree=tree),
            only=self.only.patterns if self.only else None,
            rank=self.team.rank,
            ranks=self.team.size,
            keep_hyperparameters=self.keep_hyperparameters,
            may_differ=may_differ,
        )

    def needed_blobs(self) -> list[Blob]:
        return [] if self._is_in_files else self._plan.needed_blobs()

    def fetch(self, copy: Copy, disk: Repo | None = None) -> None:
        reader = Reader(*copy)
        fetcher: Fetcher = NearestFirst(disk, reader) if disk else reader
        if self._is_in_files:
            self._contents, fetcher = state_in_files(self._contents, reader, self.state)
            self._make_plan()
        self._plan.fetch(fetcher)

    def apply(self) -> None:
        self._plan.apply()
        if self.run == self.saver.run and not self.only:
            self.inherited = self._plan.saved_names
        self.built.restored()
        self.saver.bases.follow(self._contents)
        if self.config is None and self.run == self.saver.run:
            self.config = self._contents.config


class Resumer:
    """Makes the choices, on the first rank alone, and has the `restorers` carry them out on all."""

    def __init__(self, asked: Resumption, finder: Finder, best: Best | None, restorers: Restorers) -> None:
        self._asked, self._finder, self._best, self._restorers = asked, finder, best, restorers
        self._fetcher = StepFetcher(finder, asked.saver, restorers, is_whole=not asked.only)

    def resume(self) -> int:
        local, started = self._finder.local, time.monotonic()
        local.meter.reset()
        try:
            with progress_bar("Resuming", [local.meter]):
                start, own = self._restore()
        except Exception as error:
            local.events.failed(None, local.url, started, "not resumed: ", error)
            raise
        if start:
            local.events.emit("resumed", start.step, self._fetcher.source.url, self._fetcher.received, started)
        return self._go_on_from(start, own)

    def _restore(self) -> tuple[Record | None, History]:
        asked, finder, name = self._asked, self._finder, self._asked.saver.run
        own = finder.history_for_resuming(name, offline=asked.offline)
        if self._restorers.fetch_newer_step(own):
            own = finder.history_for_resuming(name, offline=asked.offline)
        history = own if asked.run == name else finder.history_for_resuming(asked.run, offline=asked.offline)
        if history is not own and history.checkpoints and own.checkpoints:
            fork = f"{asked.run}:{asked.ref}"
            raise UsageError(
                f"run {name!r} already has steps, which forking from {fork!r} again would rotate away; write "
                f"`run.resume(state) or run.resume(state, {fork!r})`, or give this run another name"
            )
        asked.saver.require_directions(own.heads + history.heads)
        start: Record | None
        if asked.ref.lower() not in ("latest", "healthy"):
            best = self._best if history is own else None
            start = self._fetcher.fetch(resolve_for_loading(history, asked.ref, asked.only, best))
        elif history is own and not own.checkpoints:
            finder.require_fresh_start()
            start = None
        else:
            start = self._fetch_newest_intact(history, may_start_over=history is own and not asked.offline)
        if start:
            self._restorers.apply()
        return start, own

    def _go_on_from(self, start: Record | None, own: History) -> int:
        saver, step = self._asked.saver, start.step if start else 0
        saver.lineage = Lineage(own, start, self._best)
        for pusher in saver.pushers:
            pusher.go_on_from(start, is_resume=True)
            held = History.of(saver.run, (copy for copy in own.copies if copy.repo.url == pusher.url))
            pusher.backlog.resumed(step, pusher.delivery.delivered(held))
            pusher.delivery.inherited = {checkpoint.id for checkpoint in own.checkpoints}
        if start and own.heads == [start]:
            # The last process may have died before it pushed.
            saver.own = start
            saver.offer(final=True)
        return step

    def _fetch_newest_intact(self, history: History, may_start_over: bool) -> Record | None:
        """Passes over steps that are damaged or lack a file. A latest step with NaN is the user's to decide on."""
        asked = self._asked
        usable, named = history.holding(asked.only), resolve_whole(history, asked.ref, asked.only)
        if not named.is_incomplete:
            require_healthy(named, asked.ref)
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
