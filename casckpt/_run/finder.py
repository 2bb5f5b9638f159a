"""Looks for a run's steps in the local store and the remotes, without waiting on a remote for longer than it may."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for

from casckpt._backends.urls import open_backend
from casckpt._base.errors import AccessError, CasckptError, NotFoundError, UnreachableError, warn
from casckpt._base.pool import Pool
from casckpt._run.earlier_work import refuse_earlier_work
from casckpt._run.push.pusher import Pusher
from casckpt._store.copy.notes import note_holdings
from casckpt._store.history.checkpoints import Checkpoint, History
from casckpt._store.history.resolver import lost_steps, settled_history
from casckpt._store.repo.repo import Repo


class Finder:
    def __init__(self, local: Repo, pushers: Sequence[Pusher], limit: float, other_places: Sequence[str] = ()) -> None:
        """`limit` is when the job ends, by the monotonic clock. `other_places` are written to, but hold no steps."""
        self.local, self.pushers, self._limit, self.other_places = local, pushers, limit, list(other_places)
        self.is_offline = False
        """Whether the user has chosen to go without the remotes that do not answer."""
        self._unheard: list[CasckptError] = []
        self.views: dict[Pusher, Repo] = {}
        """Of the remotes that answered last time. The pushers' own views are busy in their own threads."""

    def close(self) -> None:
        for repo in self.views.values():
            repo.close()

    def view(self, pusher: Pusher) -> Repo:
        if pusher not in self.views:
            self.views[pusher] = Repo(open_backend(pusher.url), self.local.threads, meter=self.local.meter)
        return self.views[pusher]

    def history_for_resuming(self, run: str, *, offline: bool) -> History:
        """Every remote has to answer, unless it is not required or the caller is `offline`."""
        copies = settled_history(self.local, run).copies
        self.is_offline, self._unheard = offline, []
        needed = [pusher for pusher in self.pushers if pusher.required and not offline]
        answers = self._ask(lambda pusher, view: self._look_for_resuming(pusher, view, run, pusher in needed), needed)
        for pusher, answer in answers.items():
            if isinstance(answer, History):
                copies += answer.copies
                note_holdings(self.local, self.views[pusher], run)
            elif pusher in needed:
                raise answer
            else:
                self._unheard.append(answer)
                warn(f"resuming without {pusher.url}, which may hold later steps: {answer}")
        if not copies:
            for repo in (repo for repo in (self.local, *self.views.values()) if run in repo.headers):
                if repo is self.local or not offline:
                    raise lost_steps(repo, run)
        return History.of(run, copies)

    def _look_for_resuming(self, pusher: Pusher, view: Repo, run: str, is_needed: bool) -> History:
        is_proven = pusher.probe.done() and not pusher.probe.exception()
        reason = "a remote may hold later steps (offline=True goes without it)"
        try:
            view.retrying(lambda: pusher.create(view))
            history = settled_history(view, run)
            if is_needed and not is_proven and not pusher.read_only:
                reason = "a remote cannot be written, and has no steps to resume from"
                self._require_use(view)
        except UnreachableError as error:
            if is_needed:
                raise type(error)(f"cannot resume, as {reason}: {error}") from error
            raise
        return history

    def _require_use(self, view: Repo) -> None:
        """A read-only remote with steps, such as an earlier job's output, is there to be resumed from."""
        try:
            view.retrying(view.backend.check_writable)
        except AccessError:
            view.refresh(packs=False)
            if not view.manifests:
                raise

    def find(self, run: str, pick: Callable[[History], Checkpoint], ref: str = "latest") -> tuple[History, Checkpoint]:
        """Finds a step for reading. What a ref such as "latest" or "best" names, every required remote has a say in."""
        local = settled_history(self.local, run)
        awaited = [] if local.checkpoints else [pusher for pusher in self.pushers if pusher.required]
        answers = self._ask(lambda pusher, view: settled_history(view, run), awaited)
        heard = [answer for answer in (local, *answers.values()) if isinstance(answer, History)]
        history = History.of(run, [copy for one in heard for copy in one.copies])
        outages = {pusher: answer for pusher, answer in answers.items() if isinstance(answer, CasckptError)}
        try:
            checkpoint = pick(history)
        except NotFoundError as error:
            if outage := next(iter(outages.values()), None):
                raise type(outage)(f"{error}, but a remote did not answer: {outage}") from outage
            raise
        is_named = ref.partition("@")[0].isdecimal()
        for pusher, outage in outages.items():
            if pusher.required and not is_named and not self.is_offline:
                raise type(outage)(
                    f"{ref!r} may name another step on a remote that did not answer; to take step {checkpoint.step}, "
                    f"pass that number: {outage}"
                ) from outage
        return history, checkpoint

    def _ask(
        self, look: Callable[[Pusher, Repo], History], awaited: Sequence[Pusher]
    ) -> dict[Pusher, History | CasckptError]:
        """Asks all remotes at once. Those `awaited` have until the job ends, and the others until they fall silent."""
        asked: dict[Pusher, tuple[Repo, Future[History]]] = {}
        for pusher in self.pushers:
            # Taken out, since its thread may outlast this call. It is put back if it answers.
            view, thread = self.view(pusher), Pool(1)
            del self.views[pusher]
            view.expect_answer()
            asked[pusher] = view, thread.submit(look, pusher, view)
            thread.close()
        limit = self._limit if self._limit > time.monotonic() else math.inf
        answers: dict[Pusher, History | CasckptError] = {}
        for pusher, (view, future) in asked.items():
            while (left := min(limit, math.inf if pusher in awaited else view.answer_due) - time.monotonic()) > 0:
                if wait_for([future], min(left, 1.0)).done:
                    break
            try:
                if not future.done():
                    raise UnreachableError(f"{pusher.url} gave no answer in time; check the network and the endpoint")
                answers[pusher], self.views[pusher] = future.result(), view
            except CasckptError as error:
                answers[pusher] = error
        return answers

    def require_fresh_start(self) -> None:
        """Before a start from step 0: refuses it if an earlier run may lie in a place that was not understood."""
        if self._unheard and not self.is_offline:
            raise type(self._unheard[0])(
                "starting from step 0 is refused, as a remote that did not answer may hold steps "
                f"(offline=True goes without it): {self._unheard[0]}"
            )
        known_urls = [self.local.url, *(pusher.url for pusher in self.pushers), *self.other_places]
        for repo in (self.local, *self.views.values()):
            try:
                refuse_earlier_work(repo, known_urls)
            except UnreachableError:
                if not self.is_offline:
                    raise
