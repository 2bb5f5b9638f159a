"""One call of `resume`: chooses a step, fetches it from wherever it is intact, and has the next save follow from it."""

import time
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError, NoSpaceError, UsageError, warn
from casckpt._distributed.team import Restorer, Team
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._format.contents import Contents, Fetcher, Tree
from casckpt._format.record import Best, Record
from casckpt._format.selection import Selection
from casckpt._run.config import require_same_config
from casckpt._run.finder import Finder
from casckpt._run.progress import progress_bar
from casckpt._run.saver import Saver
from casckpt._state import Plan, plan_restore
from casckpt._store.copy.repair import repair
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.history.checkpoints import Checkpoint, Copy, History
from casckpt._store.history.commit import Lineage
from casckpt._store.history.health import ways_out
from casckpt._store.history.resolver import resolve_for_loading
from casckpt._store.repo.reader import Reader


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
    keep_hyperparameters: bool
    saver: Saver
    team: Team

    def __post_init__(self) -> None:
        if not isinstance(self.state, MutableMapping):
            kind = type(self.state).__name__
            raise UsageError(f"resume restores into a dict, such as {{'model': model}}, not a {kind}")
        self._plan: Plan

    def plan(self, contents: Contents) -> None:
        require_same_config(contents.config, self.config, self.allowed)
        self._contents = replace(contents, tree={}) if holds_only_files(contents) else contents
        # The state inside files has to be read first, so `fetch` plans for that.
        self._is_in_files = holds_only_files(contents) and bool(self.state)
        if not self._is_in_files:
            self._make_plan()

    def _make_plan(self) -> None:
        self._plan = plan_restore(
            self.state,
            self._contents,
            only=self.only.patterns if self.only else None,
            rank=self.team.rank,
            ranks=self.team.size,
            keep_hyperparameters=self.keep_hyperparameters,
            may_differ=self.run != self.saver.run or bool(self.allowed),
        )

    def fetch(self, copy: Copy) -> None:
        reader = Reader(*copy)
        fetcher: Fetcher = reader
        if self._is_in_files:
            self._contents, fetcher = state_in_files(self._contents, reader, self.state)
            self._make_plan()
        self._plan.fetch(fetcher)

    def apply(self) -> None:
        self._plan.apply()
        self.saver.bases.follow(self._contents)
        if self.config is None and self.run == self.saver.run:
            self.config = self._contents.config


class Resumer:
    """Makes the choices, on the first rank alone, and has `restorer` carry them out on all."""

    def __init__(self, asked: Resumption, finder: Finder, best: Best | None, restorer: Restorer) -> None:
        self._asked, self._finder, self._best, self._restorer = asked, finder, best, restorer
        self._source, self._received_before = finder.local, 0
        """The store that the step comes from, and what had been read from it by then."""

    def resume(self) -> int:
        local, started = self._finder.local, time.monotonic()
        local.meter.reset()
        try:
            with progress_bar("Resuming", [local.meter]):
                start, own = self._restore()
                size = self._source.received - self._received_before
        except Exception as error:
            local.events.failed(None, local.url, started, "not resumed: ", error)
            raise
        if start:
            local.events.emit("resumed", start.step, self._source.url, size, started)
        return self._go_on_from(start, own)

    def _restore(self) -> tuple[Record | None, History]:
        asked, finder, name = self._asked, self._finder, self._asked.saver.run
        own = finder.history_for_resuming(name, offline=asked.offline)
        history = own if asked.run == name else finder.history_for_resuming(asked.run, offline=asked.offline)
        if history is not own and history.checkpoints and own.checkpoints:
            fork = f"{asked.run}:{asked.ref}"
            raise UsageError(
                f"run {name!r} already has steps, which forking from {fork!r} again would rotate away; write "
                f"`run.resume(state) or run.resume(state, {fork!r})`, or give this run another name"
            )
        if history is own and not own.checkpoints and asked.ref == "latest":
            finder.warn_of_earlier_work()
            return None, own
        checkpoint = resolve_for_loading(history, asked.ref, asked.only, self._best if history is own else None)
        start = self._fetch_newest_intact(history) if asked.ref == "latest" else self._fetch(checkpoint)
        if start.suspect:
            advice = "The ref 'healthy' names the last good step"
            if not start.incomplete and history is own and [start] == history.heads:
                advice = ways_out(checkpoint.copies[0].repo.url, name)
            warn(f"RESUMING FROM THE SUSPECT STEP {start.step}: {start.suspect}. {advice}")
        self._restorer.apply()
        return start, own

    def _go_on_from(self, start: Record | None, own: History) -> int:
        saver, step = self._asked.saver, start.step if start else 0
        saver.lineage = Lineage(own, start, self._best)
        for pusher in saver.pushers:
            held = History.of(saver.run, (copy for copy in own.copies if copy.repo.url == pusher.url))
            pusher.backlog.resumed(step, pusher.delivery.delivered(held))
        if start and own.heads == [start]:
            # The last process may have died before it pushed.
            saver.own = start
            saver.offer(final=True)
        return step

    def _fetch_newest_intact(self, history: History) -> Record:
        usable, damage = history.holding(self._asked.only), []
        for checkpoint in sorted(reversed(usable.checkpoints), key=usable.is_abandoned):
            try:
                record = self._fetch(checkpoint)
            except DamagedError as error:
                damage.append(error)
                continue
            newest = history.checkpoints[-1]
            if damage:
                warn(f"RESUMING FROM THE OLDER STEP {checkpoint.step}, the newest that is intact: {damage[0]}")
            elif newest.id != checkpoint.id:
                warn(f"resuming from step {checkpoint.step}, as there is only a partial copy of step {newest.step}")
            return record
        raise DamagedError(f"no step of run {history.run!r} is intact, of {len(damage)}: {damage[0]}")

    def _fetch(self, checkpoint: Checkpoint) -> Record:
        """Reads and checks all that the state needs. A damaged local copy is repaired from the remotes."""
        local = self._finder.local
        is_here = any(copy.repo is local for copy in checkpoint.copies)
        pull = not is_here and not self._asked.only and checkpoint.run == self._asked.saver.run
        errors: list[CasckptError] = []
        for copy in checkpoint.copies:
            sources = list(self._finder.views.values()) if copy.repo is local else []
            while True:
                try:
                    record = self._fetch_copy(copy, pull)
                except DamagedError as error:
                    errors.append(error)
                else:
                    if errors and record.precision and copy.name.variant != checkpoint.copies[0].name.variant:
                        warn(f"RESUMING FROM THE ROUNDED COPY in {copy.repo.url}, as {errors[0]}")
                    return record
                if not sources:
                    break
                try:
                    repair(local, Checkpoint([copy]), sources.pop(0))
                except NoSpaceError as error:
                    errors.append(error)  # The remote's own copy comes next, and needs no room.
                    self._asked.saver.make_room()
                copy = self._local_twin(copy)
        raise errors[0]

    def _local_twin(self, copy: Copy) -> Copy:
        listed = History.listed(self._finder.local, copy.name.run).copies
        return next((twin for twin in listed if twin.name.is_twin_of(copy.name)), copy)

    def _fetch_copy(self, copy: Copy, pull: bool) -> Record:
        self._source, self._received_before = copy.repo, copy.repo.received
        self._restorer.plan(copy.repo.contents(copy.name))
        record, obstacle = copy.repo.record(copy.name), None
        if pull:
            try:
                local = self._finder.local
                copy_checkpoints([Checkpoint([copy])], local, pulling=True)
                copy = self._local_twin(copy)
            except (NoSpaceError, DamagedError) as error:
                obstacle = error  # Damage may lie in a part that the state does not need, such as an attached file.
                if isinstance(error, NoSpaceError):
                    self._asked.saver.make_room()  # Or the part that did fit would fill the disk until the next save.
        self._restorer.fetch(copy)
        if obstacle:
            warn(f"step {record.step} is restored straight from the remote, as it cannot be copied: {obstacle}")
        return record
