"""One resume by several ranks. Rank 0 chooses the step, and no rank changes its state until all have their bytes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from casckpt._base.errors import CasckptError
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import Contents
from casckpt._format.names import ManifestName
from casckpt._run.lane import Handlers
from casckpt._run.relay import RelayedBackend, relaying
from casckpt._run.resumer import Resumer
from casckpt._run.team import Ranks
from casckpt._store.history import Copy
from casckpt._store.repo import Repo


class LeadResumer(Resumer):
    _team: Ranks

    def resume(self) -> int:
        with ExitStack() as self._relay:
            return self._team.calls.lead(super().resume)

    def plan(self, contents: Contents) -> None:
        # At the same time everywhere, as `state_dict` may be collective.
        self._team.calls.ask("plan", seal_body(contents), meanwhile=partial(super().plan, contents))

    def fetch(self, copy: Copy) -> None:
        calls, repo = self._team.calls, copy.repo
        sees = calls.ask("locate", None if repo is self._finder.local else repo.url, copy.name.path)
        self._relay.close()
        # It stays open: a rank that is short of memory reads again while it restores.
        if blind := [rank for rank, has_it in enumerate(sees, 1) if not has_it]:
            self._relay.enter_context(relaying(calls.link, repo.backend, blind))
        calls.ask("fetch", meanwhile=partial(super().fetch, copy))

    def apply(self, reencoded: set[bytes]) -> None:
        self._team.calls.ask("apply", list(reencoded), meanwhile=partial(super().apply, reencoded))


class FollowingResumer(Resumer):
    _team: Ranks

    def resume(self) -> int:
        handlers: Handlers = {
            "plan": lambda body: self.plan(parse_body(body)),
            "locate": self._locate,
            "fetch": lambda: self.fetch(self._copy),
            "apply": lambda reencoded: self.apply(set(reencoded)),
        }
        with ExitStack() as self._relayed:
            return int(self._team.calls.follow(handlers))

    def _locate(self, url: str | None, path: str) -> bool:
        """Whether this rank can read the manifest by itself, in the remote at `url` or else in its own store."""
        name, finder = ManifestName.parse(path), self._finder
        assert name
        for repo in [repo for repo in finder.remotes.values() if repo.url == url] if url else [finder.local]:
            with suppress(CasckptError):
                if path in repo.backend.list(path.rpartition("/")[0] + "/"):
                    self._copy = Copy(repo, name)
                    return True
        self._copy = Copy(self._relayed.enter_context(self._through_rank_0(url or finder.local.url)), name)
        return False

    @contextmanager
    def _through_rank_0(self, url: str) -> Iterator[Repo]:
        repo = Repo(RelayedBackend(self._team.link, url), self._finder.local.threads)
        try:
            yield repo
        finally:
            repo.close()
