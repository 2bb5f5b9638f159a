"""One resume by several ranks. Rank 0 chooses the step, and no rank changes its state until all have their bytes."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

from casckpt._base.errors import CasckptError
from casckpt._distributed.channel import Channel, Handlers
from casckpt._distributed.relay import RelayedBackend, relaying
from casckpt._distributed.team import Restorer, Views
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import Contents
from casckpt._format.names import ManifestName
from casckpt._store.history.checkpoints import Copy
from casckpt._store.repo.index import Findings
from casckpt._store.repo.repo import Repo


class _EveryRank:
    """A restorer on rank 0 that has the other ranks do the same at the same time, as `state_dict` may be collective."""

    def __init__(self, calls: Channel, own: Restorer, views: Views, relay: ExitStack) -> None:
        self._calls, self._own, self._views, self._relay = calls, own, views, relay

    def plan(self, contents: Contents) -> None:
        self._calls.ask("plan", seal_body(contents), meanwhile=partial(self._own.plan, contents))

    def fetch(self, copy: Copy) -> None:
        calls, repo = self._calls, copy.repo
        sees = calls.ask("locate", None if repo is self._views(None) else repo.url, copy.name.path)
        self._relay.close()
        # It stays open: a rank that is short of memory reads again while it restores.
        if blind := [rank for rank, has_it in enumerate(sees, 1) if not has_it]:
            self._relay.enter_context(relaying(calls.connection, repo.backend, blind))
        calls.ask("fetch", meanwhile=partial(self._own.fetch, copy))

    def apply(self) -> None:
        self._calls.ask("apply", meanwhile=self._own.apply)


def lead(calls: Channel, own: Restorer, views: Views, choose: Callable[[Restorer], int]) -> int:
    with ExitStack() as relay:
        return calls.lead(partial(choose, _EveryRank(calls, own, views, relay)))


def follow(calls: Channel, own: Restorer, views: Views) -> int:
    located: list[Copy] = []

    def locate(url: str | None, path: str) -> bool:
        """Whether this rank can read the manifest by itself, in the remote at `url` or else in its own store."""
        name, local = ManifestName.parse(path), views(None)
        assert name and local
        with suppress(CasckptError):
            if (repo := views(url)) and path in repo.backend.list(path.rpartition("/")[0] + "/"):
                located.append(Copy(repo, name))
                return True
        relayed = Repo(RelayedBackend(calls.connection, url or local.url), local.threads, findings=Findings())
        located.append(Copy(views_made.enter_context(closing(relayed)), name))
        return False

    handlers: Handlers = {
        "plan": lambda body: own.plan(parse_body(body)),
        "locate": locate,
        "fetch": lambda: own.fetch(located[-1]),
        "apply": own.apply,
    }
    with ExitStack() as views_made:
        return int(calls.follow(handlers))
