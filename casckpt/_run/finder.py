"""Looks for a run's steps in the local store and the remotes, without waiting on a remote for longer than it may."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from casckpt._backends.time_limit import TimeLimit, no_answer
from casckpt._backends.urls import open_backend
from casckpt._base.clock import clock
from casckpt._base.errors import (
    AccessError,
    CasckptError,
    NoSpaceError,
    NotFoundError,
    UnreachableError,
    UsageError,
    warn,
)
from casckpt._base.pool import Pool
from casckpt._run.earlier_work import refuse_earlier_work
from casckpt._run.publish.publish import Publish
from casckpt._run.push.remote import Remote
from casckpt._run.push.sync import RemoteSync
from casckpt._run.push.uploader import Uploader
from casckpt._store.copy.notes import note_holdings
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.history.history import History
from casckpt._store.history.resolver import (
    history_of,
    is_glob,
    lost_steps,
    matching_names,
    require_healthy,
    settled_history,
    winner,
)
from casckpt._store.repo.reader import ChunkReader, Keeper
from casckpt._store.repo.renames import require_whole_run, require_writable_name
from casckpt._store.repo.repo import SILENCE, Repository

T = TypeVar("T")


class RemoteSource(NamedTuple):
    """A remote that steps may be read from."""

    url: str
    required: bool
    uploader: Uploader[RemoteSync] | None
    """None if it is read-only."""


def sources_of(remotes: Sequence[Remote | Publish], stores: Sequence[Uploader[RemoteSync]]) -> list[RemoteSource]:
    uploaders = {store.url: store for store in stores}
    urls = [(open_backend(remote.url).url, remote) for remote in remotes if isinstance(remote, Remote)]
    return [RemoteSource(url, remote.required, uploaders.get(url)) for url, remote in urls]


class Finder:
    """Finds a run's steps, with a view of each remote that is its own."""

    def __init__(
        self, local: Repository, sources: Sequence[RemoteSource], limit: float, other_places: Sequence[str] = ()
    ) -> None:
        """`limit` is when the job ends, by the monotonic clock. `other_places` are written to, but hold no steps."""
        self.local, self.sources, self._limit, self.other_places = local, sources, limit, list(other_places)
        self.is_offline = False
        """Whether the user has chosen to go without the remotes that do not answer."""
        self._time_limit = TimeLimit(self._deadline())
        self._unheard: dict[RemoteSource, CasckptError] = {}
        """The remotes that a resume goes without, and why."""
        self.views: dict[RemoteSource, Repository] = {}
        """Of the remotes that answered last time. The uploaders' own views are busy in their own threads."""
        self._elsewhere: dict[str, Repository] = {}
        """By URL, the stores that were only named to fork from."""
        self.keeper: Keeper | None = None
        """Set while what a resume reads is also to go into the local store."""

    def close(self) -> None:
        for repo in (*self.views.values(), *self._elsewhere.values()):
            repo.close()

    def view(self, source: RemoteSource) -> Repository:
        if source not in self.views:
            self.views[source] = view = self._open(source.url)
            view.other_view = source.uploader.destination.remote if source.uploader else None
        return self.views[source]

    def elsewhere(self, url: str) -> Repository:
        """Returns a view of a store to fork from. It has no say in what the run's own steps are."""
        if url not in self._elsewhere:
            self._elsewhere[url] = self._open(url)
        return self._elsewhere[url]

    def _open(self, url: str) -> Repository:
        return Repository(self._time_limit.wrap(open_backend(url)), self.local.threads, meter=self.local.meter)

    def view_of(self, url: str) -> Repository | None:
        self._time_limit.deadline = self._deadline()
        return next((self.view(source) for source in self.sources if source.url == url), self._elsewhere.get(url))

    def views_until(self, deadline: float) -> list[Repository]:
        """Returns a view of each remote. Its reads end at the deadline, or with the job."""
        self._time_limit.deadline = min(deadline, self._deadline())
        return [self.view(source) for source in self.sources]

    def reader(self, copy: Copy, disk: Repository | None = None) -> ChunkReader:
        """Returns a reader that tries `disk`, then `copy`, and after a remote's copy the other remotes.

        Damage in the local store is not hidden by the remotes, since it has to be repaired.
        """
        others = [self.view(source) for source in self.sources if source not in self._unheard]
        reader = ChunkReader([copy] if copy.repo is self.local else [copy, *((view, copy.name) for view in others)])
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

    def _deadline(self) -> float:
        """Returns when the job ends. One that has outlived its limit was not bound by it."""
        return self._limit if self._limit > clock.monotonic() else math.inf

    def history_for_resuming(self, run: str, *, offline: bool) -> History:
        """Lists the run that is to go on."""
        history = self._history_everywhere(run, offline)
        for repo in (self.local, *self.views.values()):
            require_writable_name(repo, run)
        return history

    def history_for_forking(self, run: str, ref: str, *, offline: bool) -> tuple[History, str]:
        """Lists another run of these stores. Returns it, and the ref within it."""
        run, ref = self.run_and_ref(run, ref)
        history = self._history_everywhere(run, offline)
        for repo in (self.local, *self.views.values()):
            require_whole_run(repo, run)
        return history, ref

    def run_and_ref(self, run: str, ref: str) -> tuple[str, str]:
        """For a glob with `best`, returns the run that has the best step in all the stores, and that step's ref."""
        if ref != "best" or not is_glob(run):
            return run, ref
        copies = defaultdict[str, list[Copy]](list)
        for repo in (self.local, *(self.view(source) for source in self.sources if source not in self._unheard)):
            repo.refresh(packs=False)
            for manifest in repo.manifests.values():
                copies[manifest.run].append(Copy(repo, manifest))
        if run in copies or not (names := matching_names(run, sorted(copies))):
            return run, ref
        best = require_healthy(winner([History.of(name, copies[name]) for name in names]), ref)
        return best.run, best.label

    def history_elsewhere(self, url: str, ref: str) -> tuple[History, str]:
        """Lists the run that `ref` names in another store, as `Store` would. Returns it, and the ref within it."""
        history, within = history_of(self.elsewhere(url), ref, None)
        if any(checkpoint.in_parts for checkpoint in history.checkpoints):
            raise UsageError(
                f"run {history.run!r} is spread over several nodes, and {url} is one; fork from its remote"
            )
        return history, within

    def _history_everywhere(self, run: str, offline: bool) -> History:
        """Each remote has to answer, unless it is not required or the caller is `offline`."""
        here = settled_history(self.local, run)
        copies = here.copies
        self.is_offline, self._unheard = offline, {}
        needed = [source for source in self.sources if source.required and not offline]
        answers = self._ask(lambda source, view: self._look_for_resuming(source, view, here, source in needed), needed)
        for source, answer in answers.items():
            if isinstance(answer, History):
                copies += answer.copies
                note_holdings(self.local, self.views[source], run)
            elif source in needed:
                raise answer
            else:
                self._unheard[source] = answer
                warn(f"resuming without {source.url}, which may hold later steps: {answer}")
        if not copies:
            for repo in (repo for repo in (self.local, *self.views.values()) if run in repo.headers):
                if repo is self.local or not offline:
                    raise lost_steps(repo, run)
        return History.of(run, copies)

    def _look_for_resuming(self, source: RemoteSource, view: Repository, here: History, is_needed: bool) -> History:
        uploader = source.uploader
        may_be_closed = uploader and not (uploader.probe.done() and not uploader.probe.exception())
        reason = "a remote may hold later steps (offline=True goes without it)"
        try:
            if uploader:
                view.retrying(lambda: uploader.destination.create(view))
            history = settled_history(view, here.run)
            if is_needed and may_be_closed:
                reason = "a remote cannot be written, and has no steps to resume from"
                self._require_use(view)
        except (UnreachableError, NoSpaceError) as error:
            # Over its quota, a service may refuse all reads. Its listing still shows whether it has any news.
            if isinstance(error, NoSpaceError) and _has_nothing_new(view, here):
                return History(here.run)
            if is_needed:
                raise type(error)(f"cannot resume, as {reason}: {error}") from error
            raise
        return history

    def _require_use(self, view: Repository) -> None:
        """Raises for a remote that cannot be written, unless it has steps to resume from, as an earlier job's may."""
        try:
            view.retrying(view.backend.check_writable)
        except NoSpaceError:
            pass  # A push makes room, or says so.
        except AccessError:
            view.refresh(packs=False)
            if not view.manifests:
                raise

    def find(self, run: str, pick: Callable[[History], Checkpoint], ref: str) -> tuple[History, Checkpoint]:
        """Finds a step for reading. What a ref such as "latest" or "best" names, every required remote has a say in."""
        local = settled_history(self.local, run)
        awaited = [] if local.checkpoints else [source for source in self.sources if source.required]
        answers = self._ask(lambda source, view: settled_history(view, run), awaited)
        heard = [answer for answer in (local, *answers.values()) if isinstance(answer, History)]
        for repo in (self.local, *self.views.values()):
            require_whole_run(repo, run)
        history = History.of(run, [copy for one in heard for copy in one.copies])
        outages = {source: answer for source, answer in answers.items() if isinstance(answer, CasckptError)}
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

    def _ask(
        self, look: Callable[[RemoteSource, Repository], History], awaited: Sequence[RemoteSource]
    ) -> dict[RemoteSource, History | CasckptError]:
        """Asks all remotes at once. Those `awaited` have until the job ends, and the others until they fall silent."""
        self._time_limit.deadline = limit = self._deadline()
        asked: dict[RemoteSource, tuple[Repository, Future[History]]] = {}
        for source in self.sources:
            # Taken out, since its thread may outlast this call. It is put back if it answers.
            view, thread = self.view(source), Pool(1)
            del self.views[source]
            view.expect_answer()
            asked[source] = view, thread.submit(look, source, view)
            thread.close()
        answers: dict[RemoteSource, History | CasckptError] = {}
        for source, (view, future) in asked.items():
            while (left := min(limit, math.inf if source in awaited else view.answer_due) - clock.monotonic()) > 0:
                if clock.wait_for(future, min(left, 1.0)):
                    break
            try:
                if not future.done():
                    raise no_answer(source.url)
                answers[source], self.views[source] = future.result(), view
            except CasckptError as error:
                answers[source] = error
        return answers

    def require_fresh_start(self) -> None:
        """Refuses a start from step 0 if an earlier run may lie in a place that was not understood."""
        if self._unheard and not self.is_offline:
            outage = next(iter(self._unheard.values()))
            raise type(outage)(
                "starting from step 0 is refused, as a remote that did not answer may hold steps "
                f"(offline=True goes without it): {outage}"
            )
        known_urls = [self.local.url, *(source.url for source in self.sources), *self.other_places]
        for repo in (self.local, *self.views.values()):
            try:
                refuse_earlier_work(repo, known_urls)
            except UnreachableError:
                if not self.is_offline:
                    raise


def _has_nothing_new(view: Repository, here: History) -> bool:
    """Whether the remote has listed steps of the run, and only such as the local ones came after."""
    names = [name for name in view.manifests.values() if name.run == here.run]
    return bool(names) and all(any(n.sequence <= head.highest_seen(n.author) for head in here.heads) for n in names)
