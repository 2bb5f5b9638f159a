"""Waits for a run's new steps, through outages and from before the store exists."""

from collections.abc import Iterator
from contextlib import closing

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
    """Yields a run's new steps. It has threads of its own, so that a request which hangs can be left behind."""

    def __init__(self, repo: Repository, run: str | None, timeout: float, claims: bool = True) -> None:
        self._repo = Repository(repo.backend, repo.threads)
        self._run = run
        self._timeout = timeout
        self._may_claim = claims
        self._thread = Pool(1, "casckpt-follow")
        self._known: set[CheckpointId] = set()
        """The saves that were there with the last one yielded. None of them is news if it becomes the latest."""
        self._claims: dict[CheckpointId, str] = {}
        """The path of its claim on the last step that it yielded, if it made one."""

    def steps(self) -> Iterator[StepInfo]:
        with closing(self._thread), closing(self._repo):
            while info := self._wait_for_step():
                yield info

    def _wait_for_step(self) -> StepInfo | None:
        """Looks again and again until there is a new step. Returns None at the timeout, unless the last look failed."""
        start = clock.monotonic()
        has_warned = False
        while True:
            outcome = self._look_until(start + self._timeout)
            if isinstance(outcome, StepInfo):
                return outcome
            waited = clock.monotonic() - start
            is_absent = isinstance(outcome, NotFoundError)
            if is_absent and self._run and notices(self._repo, self._run, "to"):  # After a rename, no step will come.
                raise CasckptError(str(outcome))
            if waited >= self._timeout:
                if outcome and not (is_absent and self._known):
                    raise outcome  # To end quietly would say that the run has been followed to its end.
                return None
            if outcome and not has_warned and (not is_absent or waited >= _QUIET_WAIT):
                warn(f"still waiting for a step to follow: {outcome}")
                has_warned = True
            pause = max(_SHORTEST_PAUSE, min(waited / _LOOKS_PER_WAIT, _LONGEST_PAUSE))
            retry.pause(min(pause, self._timeout - waited))

    def _look_until(self, deadline: float) -> StepInfo | CasckptError | None:
        """Looks once, on its own thread, and returns the new step or the error, if there is either."""
        # The rest that a service is owed also counts what the caller has loaded through the same backend.
        if rest := min(self._repo.backend.rest_owed(), max(0, deadline - clock.monotonic())):
            clock.sleep(rest)
        looking = self._thread.submit(self._look)
        if not clock.wait_for(looking, max(deadline - clock.monotonic(), SILENCE)):
            return UnreachableError(f"{self._repo.url} did not answer in time; check the network and the endpoint")
        try:
            return looking.result()
        except CasckptError as error:
            return error

    def _look(self) -> StepInfo | None:
        """Lists the run, and returns its newest healthy step if that is news."""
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
        self._run = history.run
        self._known = {checkpoint.id for checkpoint in history.checkpoints}
        return info

    def _move_claim(self, history: History, checkpoint: Checkpoint) -> None:
        """Claims the step if it awaits a score. The claim before is withdrawn, unless its score has ended it."""
        repo = self._repo
        stale = [path for key, path in self._claims.items() if (old := history.with_id(key)) and old.lacks_best_metric]
        self._claims = {}

        def work() -> None:
            if checkpoint.lacks_best_metric:
                path = put_claim(repo, history.run, checkpoint.sequence, checkpoint.step, checkpoint.author)
                self._claims[checkpoint.id] = path
            repo.delete(stale)

        if self._may_claim and (stale or checkpoint.lacks_best_metric):
            try:
                repo.transact(f"Evaluate step {checkpoint.step}", work)
            except CasckptError as error:  # A follower that cannot write has no score to send either.
                self._may_claim = not isinstance(error, AccessError)
