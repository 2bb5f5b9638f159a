"""Waits for a run's new steps, through outages and from before the store exists."""

from collections.abc import Iterator
from contextlib import closing, suppress

from casckpt._backends import retry
from casckpt._base.clock import clock
from casckpt._base.errors import AccessError, CasckptError, NotFoundError, UnreachableError, warn
from casckpt._base.pool import Pool
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, newest_healthy
from casckpt._store.history.history import History
from casckpt._store.repo.renames import notices, require_whole_run
from casckpt._store.repo.repo import SILENCE, Repository
from casckpt._store.repo.side import put_claim
from casckpt._store.reports.info import StepInfo, describe_with_config

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_LOOKS_PER_WAIT = 10
"""Pauses grow with the wait, so a step is noticed about a tenth of the time between two saves after it lands."""
_QUIET_WAIT = 60.0
"""Seconds for which a run that is not there yet is no cause for a warning."""


class Follower:
    """It has a view and threads of its own, so that a request which hangs can be left behind."""

    def __init__(self, repo: Repository, run: str | None, timeout: float, claims: bool = True) -> None:
        self._repo, self._run, self._timeout = Repository(repo.backend, repo.threads), run, timeout
        self._thread = Pool(1, "casckpt-follow")
        self._known: set[CheckpointId] = set()
        """The saves that were there with the last one yielded. None of them is news if it becomes the latest."""
        self._claim: tuple[CheckpointId, str] | None = None
        """The last step that it claimed, and the claim's path."""
        self._can_write = claims

    def steps(self) -> Iterator[StepInfo]:
        with closing(self._thread), closing(self._repo):
            while info := self._wait_for_step():
                yield info

    def _wait_for_step(self) -> StepInfo | None:
        start, has_warned = clock.monotonic(), False
        while True:
            problem: CasckptError | None = None
            # What the caller has loaded through the same backend counts too.
            if rest := min(self._repo.backend.rest_owed(), max(0, start + self._timeout - clock.monotonic())):
                clock.sleep(rest)
            try:
                if info := self._look_until(start + self._timeout):
                    return info
            except CasckptError as error:
                problem = error
            waited = clock.monotonic() - start
            is_over, is_absent = waited >= self._timeout, isinstance(problem, NotFoundError)
            if is_absent and self._run and notices(self._repo, self._run, "to"):  # No step is going to come.
                raise CasckptError(str(problem))
            if problem and is_over and not (is_absent and self._known):
                raise problem  # To end quietly would say that the run has been followed to its end.
            if is_over:
                return None
            if problem and not has_warned and (not is_absent or waited >= _QUIET_WAIT):
                warn(f"still waiting for a step to follow: {problem}")
                has_warned = True
            retry.pause(min(self._pause(waited), self._timeout - waited))

    def _pause(self, waited: float) -> float:
        return max(_SHORTEST_PAUSE, min(waited / _LOOKS_PER_WAIT, _LONGEST_PAUSE))

    def _look_until(self, deadline: float) -> StepInfo | None:
        looking = self._thread.submit(self._look)
        patience = max(deadline - clock.monotonic(), SILENCE)
        if not clock.wait_for(looking, patience):
            raise UnreachableError(f"{self._repo.url} did not answer in time; check the network and the endpoint")
        return looking.result()

    def _look(self) -> StepInfo | None:
        """The newest healthy step, if it is new."""
        if self._known and self._run:
            # One listing is enough. If it misses the steps, as it can beside a rotation, the next one has them.
            resolver.require_folder(self._repo)
            history = History.listed(self._repo, resolver.run_name(self._run))
            require_whole_run(self._repo, history.run)
        else:
            history, _ = resolver.history_of(self._repo, "latest", self._run)
        if not history.checkpoints or history.checkpoints[-1].id in self._known:
            return None
        latest = resolver.resolve(history, "latest")
        newest = newest_healthy(history.line) if latest.is_suspect else latest
        if not newest and not self._known:
            raise NotFoundError(f"run {history.run!r} has no healthy step; its latest, step {latest.step}, is suspect")
        if not newest or newest.id in self._known:
            return None
        info = describe_with_config(history, newest, self._repo)
        self._move_claim(history, newest)
        self._run, self._known = history.run, {checkpoint.id for checkpoint in history.checkpoints}
        return info

    def _move_claim(self, history: History, checkpoint: Checkpoint) -> None:
        """Claims the step if it awaits a score. The claim before is withdrawn, unless its score has ended it."""
        repo, before, self._claim = self._repo, self._claim, None
        skipped = before and history.with_id(before[0])
        stale = [before[1]] if before and skipped and skipped.lacks_best_metric else []

        def work() -> None:
            if checkpoint.lacks_best_metric:
                path = put_claim(repo, history.run, checkpoint.sequence, checkpoint.step, checkpoint.author)
                self._claim = checkpoint.id, path
            repo.delete(stale)

        if self._can_write and (stale or checkpoint.lacks_best_metric):
            with suppress(CasckptError):  # A follower that cannot write has no score to send either.
                try:
                    repo.transact(f"Evaluate step {checkpoint.step}", work)
                except AccessError:
                    self._can_write = False
