"""One call of `resume`: chooses a step, restores it, and has the next save follow from it."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._format.contents import Contents, Tree
from casckpt._format.record import Best
from casckpt._format.selection import Patterns, Selection
from casckpt._run.config import require_same_config
from casckpt._run.finder import Fetched, Finder
from casckpt._run.saver import Saver
from casckpt._run.team import Team
from casckpt._state import Plan, plan_restore
from casckpt._store import loading
from casckpt._store.history import Copy, History
from casckpt._store.lineage import Lineage
from casckpt._store.reader import Reader


@dataclass
class Request:
    state: MutableMapping[Any, Any]
    run: str
    ref: str
    only: Patterns | None
    config: Tree
    allow_changes: Patterns
    offline: bool

    def __post_init__(self) -> None:
        if not isinstance(self.state, MutableMapping):
            kind = type(self.state).__name__
            raise UsageError(f"resume restores into a dict, such as {{'model': model}}, not a {kind}")
        self.selection = None if self.only is None else Selection(self.only)
        self.allowed = Selection(self.allow_changes) if self.allow_changes else None


class Resumer:
    def __init__(self, team: Team, saver: Saver, finder: Finder, best: Best | None, request: Request) -> None:
        self._team, self._saver, self._finder, self._best, self._request = team, saver, finder, best, request
        self._plan: Plan

    def resume(self) -> int:
        finder, request, name = self._finder, self._request, self._saver.run
        own = finder.whole_history(name, offline=request.offline)
        history = own if request.run == name else finder.whole_history(request.run, offline=request.offline)
        if history is not own and history.checkpoints and own.checkpoints:
            fork = f"{request.run}:{request.ref}"
            raise UsageError(
                f"run {name!r} already has steps, which forking from {fork!r} again would rotate away; write "
                f"`run.resume(state) or run.resume(state, {fork!r})`, or give this run another name"
            )
        fetched = None
        if history.checkpoints or history is not own or request.ref != "latest":
            best = self._best if history is own else None
            checkpoint = loading.resolve_holding(history, request.ref, request.selection, best)
            if request.ref == "latest":
                fetched = finder.fetch_newest_intact(history, request.selection, self, request.offline)
            else:
                fetched = finder.fetch(checkpoint, request.selection, self, request.offline)
            self.apply(fetched.reencoded)
        return self._go_on_from(fetched, own)

    def plan(self, contents: Contents) -> None:
        request, team = self._request, self._team
        require_same_config(contents.config, request.config, request.allowed)
        self._contents = contents
        self._plan = plan_restore(request.state, contents, only=request.only, rank=team.rank, ranks=team.size)

    def fetch(self, copy: Copy) -> None:
        self._plan.fetch(Reader(*copy))

    def apply(self, reencoded: set[bytes]) -> None:
        self._plan.apply()
        self._saver.bases.follow(self._contents)
        self._saver.bases.barred = reencoded

    def _go_on_from(self, fetched: Fetched | None, own: History) -> int:
        saver, start = self._saver, fetched.record if fetched else None
        step = start.step if start else 0
        saver.lineage = Lineage(own, start, self._best)
        for pusher, repo in self._finder.remotes.items():
            pusher.resumed(step, History.of(saver.run, (copy for copy in own.copies if copy.repo is repo)))
        if start and own.heads == [start]:
            # The last process may have died before it pushed.
            saver.own = start
            saver.offer(final=True)
        return step
