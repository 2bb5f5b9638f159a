"""Tells the `casckpt` logger, and a run's `on_event`, what has happened."""

import inspect
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import Literal

from casckpt._base.clock import clock
from casckpt._base.errors import UsageError, as_casckpt_error, warn_from_thread
from casckpt._base.pool import Pool
from casckpt._base.text import escape_unprintable
from casckpt._base.tokens import redact
from casckpt._base.units import format_size

Kind = Literal["saved", "pushed", "removed", "resumed", "failed"]

CALLBACK_PATIENCE = 10.0
"""Seconds for which `wait` and `close` let `on_event` catch up."""

_logger = logging.getLogger("casckpt")
_LINES = {
    "saved": "saved step {step} to {url}: {size} added in {seconds}",
    "pushed": "pushed step {step} to {url}: {size} sent in {seconds}",
    "removed": "removed step {step} from {url}: {size} freed in {seconds}",
    "resumed": "resumed step {step} from {url}: {size} read in {seconds}",
    "failed": "failed after {seconds} in {url}: {cause}",
}


@dataclass(frozen=True)
class Event(str):
    """Something that a run has done. As text, it is the line that is logged, which for a failure gives the cause.

    It is a `str`, so that a log formatter that writes all of a record as JSON, as Ray's does, can take it.
    """

    kind: Kind
    step: int | None
    """None for a failure that concerns no single step."""
    url: str
    size: int
    """The stored bytes that were added, sent, freed or read."""
    seconds: float
    _cause: str = field(default="", repr=False)

    def __new__(cls, kind: Kind, step: int | None, url: str, size: int, seconds: float, _cause: str = "") -> "Event":
        line = _LINES[kind].format(step=step, url=url, size=format_size(size), seconds=f"{seconds:.2f} s", cause=_cause)
        return super().__new__(cls, escape_unprintable(line))

    def __reduce__(self) -> tuple[type["Event"], tuple[object, ...]]:
        return Event, astuple(self)


OnEvent = Callable[[Event], object]


def checked_callback(on_event: OnEvent | None) -> OnEvent | None:
    """Returns `on_event`, or refuses one that is not a plain function."""
    if on_event is not None and (not callable(on_event) or inspect.iscoroutinefunction(on_event)):
        raise UsageError(f"on_event is a plain function that takes an event, such as print, not {on_event!r:.100}")
    return on_event


class Events:
    """Hands a run's events to the logger, and to `on_event` in a thread where it cannot hold up or break a save."""

    def __init__(self, on_event: OnEvent | None = None) -> None:
        self._on_event = checked_callback(on_event)
        self._thread = Pool(1, "casckpt-events")
        self._lock = threading.Lock()
        self._last: Future[None] | None = None
        self._given_up_on: Future[None] | None = None
        self._listeners: set[int] = set()
        """The threads that are in the user's code."""
        self._warned_of: set[type] = set()

    @property
    def are_heard(self) -> bool:
        """Whether anybody listens. If not, the work of making an event can be spared."""
        return self._on_event is not None or _logger.isEnabledFor(logging.INFO)

    def start(self) -> None:
        """Starts the thread for `on_event`. It may be called again after `close`."""
        if self._on_event is not None:
            with self._lock:
                self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._thread.close()

    def emit(self, kind: Kind, step: int | None, url: str, size: int, started: float, cause: str = "") -> None:
        """Reports an event, from any thread. `started` is when the work began, by the monotonic clock."""
        if not self.are_heard:
            return
        event = Event(kind, step, redact(url), size, clock.monotonic() - started, redact(cause))
        if self._on_event is not None:
            # An interpreter that is exiting starts no thread.
            with self._lock, suppress(RuntimeError):
                self._last = self._thread.submit(self._call, self._on_event, event, BaseException)
        self._call(_log, event, Exception)

    def failed(self, step: int | None, url: str, started: float, what: str, error: BaseException) -> None:
        """Reports a failure, whose cause is `what` followed by the error."""
        self.emit("failed", step, url, 0, started, f"{what}{as_casckpt_error(error)}")

    def flush(self, deadline: float = math.inf) -> None:
        """Waits a while for `on_event` to have seen all so far. One that is still stuck is not waited for twice."""
        last, stuck = self._last, self._given_up_on
        if last and (not stuck or stuck.done()):
            patience = max(0.1, min(CALLBACK_PATIENCE, deadline - clock.monotonic()))
            if not clock.wait_for(last, patience):
                self._given_up_on = last
                warn_from_thread("on_event has not returned in time, and may miss the last events; keep it short")

    def refuse_reentry(self) -> None:
        """Raises if it is called from inside `on_event` or a log handler."""
        if threading.get_ident() in self._listeners:
            raise UsageError(
                "a Run cannot be used from its on_event or a log handler, which run beside the training thread; "
                "read with Store(event.url), or set a flag for the loop"
            )

    def _call(self, listener: OnEvent, event: Event, survived: type[BaseException]) -> None:
        """Calls the user's code. An error of the type `survived` becomes a warning, once for each type."""
        try:
            self._listeners.add(threading.get_ident())
            listener(event)
        except survived as error:
            if type(error) not in self._warned_of:
                self._warned_of.add(type(error))
                who = "a log handler" if listener is _log else "on_event"
                warn_from_thread(f"{who} raised at a {event.kind!r} event; the run goes on: {as_casckpt_error(error)}")
        finally:
            self._listeners.discard(threading.get_ident())


def _log(event: Event) -> None:
    _logger.info("%s", event, extra={"event": event})
