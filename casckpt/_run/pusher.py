"""A remote's own thread: which steps it is owed, and when to try."""

import threading
import time
from collections import deque
from concurrent.futures import Future

from casckpt._backends.retry import retrying
from casckpt._backends.urls import open_backend
from casckpt._base.errors import CasckptError, TransientError, UnreachableError, warn_from_thread
from casckpt._format.record import Record
from casckpt._run.cadence import Cadence
from casckpt._run.delivery import Delivery, Id
from casckpt._run.interpreter import prompt_gil
from casckpt._run.remote import Remote, keep_of, reduction_of
from casckpt._store.history import Checkpoint, History
from casckpt._store.repo import Repo
from casckpt._store.retention import Keep, best_of, milestones

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
_HOUR = 3600.0
# Fewer than usual, so that an outage shows while `Run` still waits to hear.
_PROBE_RETRIES = 2


class Pusher:
    def __init__(self, remote: Remote, run: str, keep: Keep | None, local: Repo) -> None:
        self.strict = remote.strict
        self._repo = Repo(open_backend(remote.url), local.threads)
        self.url = self._repo.url
        source = Repo(open_backend(local.url), local.threads, twin=local)
        self._delivery = Delivery(run, source, self._repo, reduction_of(remote), keep_of(remote, keep))
        self._policy = keep_of(remote, keep) or keep
        self._cadence = Cadence(remote.every)
        self._cadence.since = -float("inf")
        self.probe: Future[History] = Future()
        """What the remote held at the start, once it has shown that it can be written."""
        self.durations: deque[float] = deque(maxlen=5)

        self._changed = threading.Condition()
        self._own: Record | None = None
        self._ordinary: Id | None = None
        self._owed: dict[Id, Checkpoint] = {}
        self._sending: dict[Id, Checkpoint] = {}
        self._done: dict[Id, set[str]] = {}
        """With the tags that were pushed, by their hashes."""
        self._urgent = self._hurried = self._closed = False
        self._attempts = self._failed_attempt = 0
        self._error: CasckptError | None = None
        self._unreported: CasckptError | None = None
        self._backoff, self._not_before = _FIRST_BACKOFF, 0.0
        self._pushed_at: deque[float] = deque(maxlen=100)

    def start(self) -> None:
        self._repo.start()
        self._delivery.local.workers.start()
        threading.Thread(target=self._work, name="casckpt-push", daemon=True).start()

    def another_view(self) -> Repo:
        """For the training thread, which must not wait for a push."""
        return Repo(open_backend(self.url), self._repo.threads, twin=self._repo)

    def resumed(self, step: int, held: History) -> None:
        with self._changed:
            self._cadence.last_step = step
            self._done |= {checkpoint.id: checkpoint.tag_hashes for checkpoint in self._delivery.delivered(held)}

    def offer(self, history: History, own: Record, *, final: bool) -> None:
        """After each save. The newest due step replaces a waiting one; tagged, milestone and best steps stay."""
        # A rounded copy that was pulled must not push an exact step out of another remote.
        mine = [c for c in history.standing if c.seen_by(own) and c.copies[0].name.variant == "w"]
        line = [checkpoint for checkpoint in mine if checkpoint.leads_to(own)]
        marked = [
            c for c in history.checkpoints if c.mentions_tags and c.seen_by(own) and c.copies[0].name.variant == "w"
        ]
        # A step that lost its tag is sent only as an update to a copy that is there.
        tagged = {*history.tags.values()}
        pressing = [c for c in marked if c in tagged or c.id in self._done] + milestones(line, self._policy)
        best = best_of(line, self._policy, own)
        with self._changed:
            if self._cadence.last_step is None:
                self._cadence.last_step = min(0, own.step - 1)
            replaces = own.step == self._cadence.last_step
            if final or replaces or not self._cadence.is_set or self._cadence.is_due(own.step):
                self._ordinary = (own.sequence, own.author)
                self._cadence.restart(own.step)
            pressing += [checkpoint for checkpoint in mine if checkpoint.id == self._ordinary]
            self._own = own
            self._owed = {c.id: c for c in pressing + best if not c.tag_hashes <= self._done.get(c.id, set())}
            # A best step alone waits for the cadence, or every improvement would defeat it.
            self._urgent = any(checkpoint.id in self._owed for checkpoint in pressing)
            self._hurried |= final and bool(self._owed)
            self._changed.notify_all()

    @property
    def pinned(self) -> set[Id]:
        """What local rotation has to leave."""
        with self._changed:
            return self._owed.keys() | self._sending.keys()

    def take_failure(self) -> CasckptError | None:
        with self._changed:
            error, self._unreported = self._unreported, None
            return error

    def hurry(self) -> int:
        """Asks for an attempt now, whatever the backoff. Returns the ticket for `await_delivery`."""
        with self._changed:
            self._hurried = bool(self._owed)
            self._changed.notify_all()
            return self._attempts

    def await_delivery(self, ticket: int, timeout: float | None) -> CasckptError | None:
        """Waits until nothing is owed, or returns what prevents that."""
        with self._changed:
            ended = self._changed.wait_for(lambda: not self.pinned or self._failed_attempt > ticket, timeout)
            if not self.pinned:
                return None
            self._unreported = None
            steps = sorted({checkpoint.step for checkpoint in (self._owed | self._sending).values()})
            cause = self._error if ended else f"no answer in time{f' (before: {self._error})' * bool(self._error)}"
            kind = type(self._error) if ended and self._error else UnreachableError
            return kind(f"not pushed to {self.url}: step {', '.join(map(str, steps))}: {cause}")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        self._check_access()
        while own := self._await_turn():
            started = time.monotonic()
            try:
                with prompt_gil():
                    if self._error or self.probe.exception():
                        self._repo.retrying(self._repo.backend.create)
                    sent, failures = self._delivery.push(self._sending.keys(), own)
                if sent:
                    self.durations.append(time.monotonic() - started)
                    self._pushed_at.append(time.monotonic())
            except Exception as error:
                failures = dict.fromkeys(self._sending, _as_casckpt_error(error))
            self._conclude(failures)
        self._repo.close()
        self._delivery.local.close()

    def _check_access(self) -> None:
        try:
            retrying(self._repo.backend.create, self._repo.delays[:_PROBE_RETRIES])
            self._repo.check_format()
            retrying(self._repo.backend.check_writable, self._repo.delays[:_PROBE_RETRIES])
            history = History.listed(self._repo, self._delivery.run)
            _ = history.heads  # Read here, so that the first save need not.
            self.probe.set_result(history)
        except Exception as error:
            if not self.strict:
                warn_from_thread(f"checkpoints cannot be pushed for now: {_as_casckpt_error(error)}")
            self.probe.set_exception(_as_casckpt_error(error))

    def _await_turn(self) -> Record | None:
        with self._changed:
            while not self._closed:
                delay = 0.0 if self._hurried else max(self._not_before, self._rationed_until()) - time.monotonic()
                wanted = bool(self._owed) and (self._urgent or self._hurried)
                if wanted and delay <= 0:
                    self._sending, self._hurried = dict(self._owed), False
                    self._attempts += 1
                    return self._own
                self._changed.wait(delay if wanted else None)
            return None

    def _rationed_until(self) -> float:
        """Pushes that were hurried count against the hour's ration too."""
        interval = self._repo.backend.push_interval
        if not interval or not self._pushed_at:
            return 0.0
        ration = max(1, int(_HOUR / interval))
        hour_is_over = self._pushed_at[-ration] + _HOUR if len(self._pushed_at) >= ration else 0.0
        return max(self._pushed_at[-1] + interval, hour_is_over)

    def _conclude(self, failures: dict[Id, CasckptError]) -> None:
        error = next(iter(failures.values()), None)
        with self._changed:
            # By kind, as a server's words may change with each request.
            if error and type(error) is not type(self._error):
                warn_from_thread(f"a push failed, and will be tried again: {error}")
            for key in self._sending.keys() - failures.keys():
                self._done[key] = self._sending[key].tag_hashes
                if key in self._owed and self._owed[key].tag_hashes <= self._done[key]:
                    del self._owed[key]
            self._sending, self._error, self._unreported = {}, error, error
            self._hurried &= bool(self._owed)
            if error:
                asked = error.retry_after if isinstance(error, TransientError) else None
                self._failed_attempt, self._not_before = self._attempts, time.monotonic() + (asked or self._backoff)
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF) if error else _FIRST_BACKOFF
            self._changed.notify_all()


def _as_casckpt_error(error: Exception) -> CasckptError:
    """Whatever happens, the thread has to live and the caller has to hear of it."""
    if isinstance(error, CasckptError):
        return error.with_traceback(None)
    return CasckptError(f"{type(error).__name__}: {error}")
