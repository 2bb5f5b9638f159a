"""Looks for a run's steps in the local store and the remotes, without waiting on a remote for longer than it may."""

import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for

from casckpt._backends.urls import open_backend
from casckpt._base.errors import AccessError, CasckptError, NotFoundError, UnreachableError, warn
from casckpt._base.pool import Pool
from casckpt._run.push.pusher import Pusher
from casckpt._store.copy.notes import note_holdings
from casckpt._store.history.checkpoints import Checkpoint, History
from casckpt._store.history.resolver import lost_steps, settled_history, some
from casckpt._store.repo.repo import Repo

_CHECKPOINT_NAME = re.compile(
    r"(?i)(.*/)??((checkpoint|ckpt|iter|step|epoch|global_step)[-_=]?[0-9]+[^/]*/|[^/]+\.(pt|pth|ckpt|safetensors)$)"
)
_INNER_STORE = re.compile(r"(.+)/format/(casckpt-.*)?")


class Finder:
    def __init__(self, local: Repo, pushers: Sequence[Pusher], limit: float) -> None:
        """`limit` is when the job ends, by the monotonic clock."""
        self.local, self.pushers, self._limit = local, pushers, limit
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
        needed = [pusher for pusher in self.pushers if pusher.required and not offline]
        answers = self._ask(lambda pusher, view: self._look_for_resuming(pusher, view, run, pusher in needed), needed)
        for pusher, answer in answers.items():
            if isinstance(answer, History):
                copies += answer.copies
                note_holdings(self.local, self.views[pusher], run)
            elif pusher in needed:
                raise answer
            else:
                warn(f"resuming without {pusher.url}, which may hold later steps: {answer}")
        if not copies:
            for repo in (repo for repo in (self.local, *self.views.values()) if run in repo.headers):
                if repo is self.local or any(pusher.url == repo.url for pusher in needed):
                    raise lost_steps(repo, run)
                warn(str(lost_steps(repo, run)))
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

    def find(self, run: str, pick: Callable[[History], Checkpoint]) -> tuple[History, Checkpoint]:
        """For reading: a remote that does not answer is a warning, unless the step is nowhere else."""
        local = settled_history(self.local, run)
        awaited = [] if local.checkpoints else [pusher for pusher in self.pushers if pusher.required]
        answers = self._ask(lambda pusher, view: settled_history(view, run), awaited).values()
        history = History.of(run, [c for one in (local, *answers) if isinstance(one, History) for c in one.copies])
        outages = [answer for answer in answers if isinstance(answer, CasckptError)]
        try:
            checkpoint = pick(history)
        except NotFoundError as error:
            for outage in outages:
                raise type(outage)(f"{error}, but a remote did not answer: {outage}") from outage
            raise
        for outage in outages:
            warn(f"step {checkpoint.step} was chosen without a remote that did not answer: {outage}")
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

    def warn_of_earlier_work(self) -> None:
        """Before a start from step 0: whatever suggests that the user expected to resume."""
        for repo in (self.local, *self.views.values()):
            try:
                hint = _earlier_work(repo)
            except CasckptError as error:
                hint = f"could not be searched for earlier checkpoints ({error})"
            if hint:
                warn(f"starting from step 0, but {repo.url} {hint}")


def _earlier_work(repo: Repo) -> str | None:
    paths = repo.retrying(repo.backend.peek)
    for match in filter(None, map(_INNER_STORE.fullmatch, paths)):
        return f"holds a store further down; if that is the one you mean, use {f'{repo.url}/{match[1]}'!r}"
    if found := sorted({match[0] for match in map(_CHECKPOINT_NAME.match, paths) if match}):
        return (
            f"holds checkpoints that casckpt did not write ({some(list(map(repr, found)))}); "
            "load one as you used to, and save from there, or take it in with `casckpt save`"
        )
    repo.refresh(manifests=False)
    if repo.index.packs:
        repo.refresh(packs=False)
        if not repo.manifests:
            return (
                "holds packs and no steps, as after a first save or push that was cut off; if it is an unfinished "
                "copy of a store, copy its `steps` folder too"
            )
    return None
