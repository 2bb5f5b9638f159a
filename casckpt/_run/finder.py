"""Looks for a run's steps in the local store and the remotes, without waiting on a remote for longer than it may."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from casckpt._backends.time_limit import TimeLimit, no_answer
from casckpt._backends.urls import open_backend
from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, NotFoundError, UnreachableError
from casckpt._base.pool import Pool
from casckpt._run.publish.publish import Publish
from casckpt._run.push.remote import Remote
from casckpt._run.push.sync import RemoteSync
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.history.history import History
from casckpt._store.history.resolver import is_glob, matching_names, require_healthy, settled_history, winner
from casckpt._store.repo.reader import ChunkReader, Keeper
from casckpt._store.repo.renames import require_whole_run
from casckpt._store.repo.repo import SILENCE, Repository

T = TypeVar("T")


class RemoteSource(NamedTuple):
    """A remote that steps may be read from."""

    url: str
    required: bool
    sync: RemoteSync | None
    """What pushes to it, unless it is read-only."""


Outages = dict[RemoteSource, CasckptError]
"""The remotes that gave no listing, and why."""


def sources_of(remotes: Sequence[Remote | Publish], syncs: Sequence[RemoteSync]) -> list[RemoteSource]:
    """Returns a source for each of the remotes that is a store."""
    by_url = {sync.url: sync for sync in syncs}
    urls = [(open_backend(remote.url).url, remote) for remote in remotes if isinstance(remote, Remote)]
    return [RemoteSource(url, remote.required, by_url.get(url)) for url, remote in urls]


class Finder:
    """Finds a run's steps. It has its own view of each remote, as the uploaders' views are busy in their threads."""

    def __init__(
        self, local: Repository, sources: Sequence[RemoteSource], limit: float, other_places: Sequence[str] = ()
    ) -> None:
        """`limit` is when the job ends, by the monotonic clock. `other_places` are all that the run writes to."""
        self.local, self.sources, self.other_places = local, sources, list(other_places)
        self.views: dict[RemoteSource, Repository] = {}
        """The views of the remotes that answered last time."""
        self.is_offline = False
        """Whether the user has chosen to go without the remotes that do not answer."""
        self.passed_over: Outages = {}
        """The remotes that the last resume went without."""
        self.keeper: Keeper | None = None
        """Set while what a resume reads is also to go into the local store."""
        self._limit = limit
        self._time_limit = TimeLimit(self._deadline())
        self._elsewhere: dict[str, Repository] = {}

    def close(self) -> None:
        """Ends the threads of its views. Later work starts new ones."""
        for repo in (*self.views.values(), *self._elsewhere.values()):
            repo.close()

    def stores(self) -> list[Repository]:
        """Returns the local store, and the remotes that answered last time."""
        return [self.local, *self.views.values()]

    def elsewhere(self, url: str) -> Repository:
        """Returns a view of a store to fork from. It has no say in what the run's own steps are."""
        if url not in self._elsewhere:
            self._elsewhere[url] = self._open(url)
        return self._elsewhere[url]

    def view_of(self, url: str) -> Repository | None:
        """Returns the view of the remote, or of the store to fork from, that has this URL."""
        self._time_limit.deadline = self._deadline()
        return next((self._view(source) for source in self.sources if source.url == url), self._elsewhere.get(url))

    def views_until(self, deadline: float) -> list[Repository]:
        """Returns a view of each remote. Its reads end at the deadline, or with the job."""
        self._time_limit.deadline = min(deadline, self._deadline())
        return [self._view(source) for source in self.sources]

    def reader(self, copy: Copy, disk: Repository | None = None) -> ChunkReader:
        """Returns a reader that tries `disk`, then `copy`, and after a remote's copy the other remotes.

        Damage in the local store is not hidden by the remotes, since it has to be repaired.
        """
        others = [(view, copy.name) for view in self._usable_views()]
        reader = ChunkReader([copy] if copy.repo is self.local else [copy, *others])
        if copy.repo in self._elsewhere.values():  # An earlier fork may have left some of its chunks here.
            disk = self.local
        if disk:
            disk.refresh(manifests=False)
            reader.prefer(disk)
        if self.keeper:
            reader.keeper = self.keeper
            reader.prefer(self.local)
        return reader

    def passing_over_silence(self, read: Callable[[], T]) -> T:
        """Calls `read`, and lets a remote that falls silent fail, so that another is tried.

        The remote may only have been slow. So if no other could stand in for it, `read` is called again, and waits.
        """
        limit = self._time_limit
        if len(self.views) > 1:
            limit.silence = SILENCE
            try:
                return read()
            except UnreachableError:
                if not limit.silent:
                    raise
            finally:
                limit.silence, limit.silent = math.inf, set()
        return read()

    def run_and_ref(self, run: str, ref: str) -> tuple[str, str]:
        """Returns the run and the ref as they are, or for a glob with `best` those of the best step in any store."""
        if ref != "best" or not is_glob(run):
            return run, ref
        copies = defaultdict[str, list[Copy]](list)
        for repo in (self.local, *self._usable_views()):
            repo.refresh(packs=False)
            for manifest in repo.manifests.values():
                copies[manifest.run].append(Copy(repo, manifest))
        if run in copies or not (names := matching_names(run, sorted(copies))):
            return run, ref
        best = require_healthy(winner([History.of(name, copies[name]) for name in names]), ref)
        return best.run, best.label

    def find(self, run: str, pick: Callable[[History], Checkpoint], ref: str) -> tuple[History, Checkpoint]:
        """Finds a step for reading. What a ref such as "latest" or "best" names, every required remote has a say in."""
        local = settled_history(self.local, run)
        awaited = [] if local.checkpoints else [source for source in self.sources if source.required]
        copies, outages = self.ask_remotes(lambda source, view: settled_history(view, run), awaited)
        for repo in self.stores():
            require_whole_run(repo, run)
        history = History.of(run, local.copies + copies)
        try:
            checkpoint = pick(history)
        except NotFoundError as error:
            if outage := next(iter(outages.values()), None):
                raise type(outage)(f"{error}, but a remote did not answer: {outage}") from outage
            raise
        is_named = ref.partition("@")[0].isdecimal()
        for source, outage in outages.items():
            if source.required and not is_named and not self.is_offline:
                raise type(outage)(
                    f"{ref!r} may name another step on a remote that did not answer; to take step {checkpoint.step}, "
                    f"pass that number: {outage}"
                ) from outage
        return history, checkpoint

    def ask_remotes(
        self, look: Callable[[RemoteSource, Repository], History], awaited: Collection[RemoteSource]
    ) -> tuple[list[Copy], Outages]:
        """Lists all remotes at once. Those `awaited` have until the job ends, and the others until they fall silent."""
        self._time_limit.deadline = limit = self._deadline()
        asked: dict[RemoteSource, tuple[Repository, Future[History]]] = {}
        for source in self.sources:
            view, thread = self._view(source), Pool(1)
            del self.views[source]  # Its thread may outlast this call. It is put back if it answers.
            view.expect_answer()
            asked[source] = view, thread.submit(look, source, view)
            thread.close()
        copies: list[Copy] = []
        outages: Outages = {}
        for source, (view, answer) in asked.items():
            while (left := min(limit, math.inf if source in awaited else view.answer_due) - clock.monotonic()) > 0:
                if clock.wait_for(answer, min(left, 1.0)):
                    break
            try:
                if not answer.done():
                    raise no_answer(source.url)
                copies += answer.result().copies
                self.views[source] = view
            except CasckptError as error:
                outages[source] = error
        return copies, outages

    def _usable_views(self) -> list[Repository]:
        return [self._view(source) for source in self.sources if source not in self.passed_over]

    def _view(self, source: RemoteSource) -> Repository:
        if source not in self.views:
            self.views[source] = view = self._open(source.url)
            view.other_view = source.sync.remote if source.sync else None
        return self.views[source]

    def _open(self, url: str) -> Repository:
        return Repository(self._time_limit.wrap(open_backend(url)), self.local.threads, meter=self.local.meter)

    def _deadline(self) -> float:
        """Returns when the job ends. One that has outlived its limit was not bound by it."""
        return self._limit if self._limit > clock.monotonic() else math.inf
