"""Takes SIGTERM, and the warnings SIGUSR1 and SIGUSR2, as a request for one last save."""

import os
import signal
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType

from casckpt._base.clock import clock
from casckpt._base.system import after_fork_in_child
from casckpt._run import loader_workers
from casckpt._run.loader_workers import SIGNALS, Phase

Handler = Callable[[int, FrameType | None], object] | int | None

_ECHO_SECONDS = 1.0
_TERMINATED = 128 + signal.SIGTERM


class Termination:
    """One run's view of the signals. While any run watches, a signal only raises a flag in each."""

    def __init__(self) -> None:
        self.reached_a_rank = False
        """Whether some rank has had a signal, so that this one has to end too."""
        self.numbers: set[int] = set()
        """The signals that it has had."""
        loader_workers.shield_new_workers()

    @property
    def received(self) -> bool:
        """Whether this run has had a signal."""
        return bool(self.numbers)

    @property
    def holds_a_handler(self) -> bool:
        """Whether a handler of the program's is waiting for the last push."""
        return bool(_process.held)

    def watch(self) -> None:
        """Puts casckpt's handlers on top of the program's, once. Python allows that only in the main thread."""
        if self in _process.watching or not _in_main_thread():
            return
        if not _process.watching:
            _start_afresh()
            loader_workers.enter(Phase.WATCHING)
        self.numbers.update(*(other.numbers for other in _process.watching))
        _process.watching.add(self)
        for number in SIGNALS:
            earlier = signal.getsignal(number)
            if not isinstance(earlier, _Flagger) and (number == signal.SIGTERM or earlier != signal.SIG_IGN):
                signal.signal(number, _Flagger(earlier or signal.SIG_DFL))

    def stop_watching(self) -> None:
        """Stops watching. The last run to do so gives the program its handlers back, and runs those that were held."""
        if self not in _process.watching:
            return
        _process.watching.remove(self)
        if _process.watching:
            return
        loader_workers.enter(Phase.IDLE)
        if _in_main_thread():
            _stop_listening_for_echoes()
            _give_handlers_back()
        _deferring_errors(self.run_held_handlers)

    def run_held_handlers(self) -> None:
        """Runs the program's handlers that have waited for the last push."""
        while _process.held:
            _process.held.popitem()[1]()

    def finish(self) -> None:
        """Stops watching, and lets a signal that was held back for the last save take its course.

        Without a handler of the program's own, that ends it with 143, so that a scheduler starts it again.
        """
        self.stop_watching()
        if _process.watching or not (self.received or self.reached_a_rank):
            return  # A run that is still watching has its last save to come, and will end the program.
        deferred, _process.deferred = _process.deferred, None
        if deferred:
            raise deferred
        if not all(map(_has_own_handler, self.numbers or [signal.SIGTERM])):
            raise SystemExit(_TERMINATED)


class _Echoes:
    """Tells a second SIGTERM from a launcher's echo of the first, by when it arrived.

    The clock in a handler cannot: Python runs that only once the C call under way has returned. But each signal
    writes its number to the wakeup socket at once.
    """

    def __init__(self) -> None:
        self._arrivals, self._wakeup = socket.socketpair()
        self._arrivals.setblocking(False)
        self._wakeup.setblocking(False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        self._are_over = False
        with suppress(RuntimeError):  # An interpreter that is exiting starts no thread.
            threading.Thread(target=self._discard_echoes, daemon=True).start()

    def _arrived(self) -> bytes:
        with suppress(OSError):
            return self._arrivals.recv(1 << 16)
        return b""

    def _discard_echoes(self) -> None:
        clock.wait(threading.Event().wait, _ECHO_SECONDS)
        self._arrived()
        self._are_over = True

    def is_second_request(self) -> bool:
        return self._are_over and signal.SIGTERM in self._arrived()

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        with suppress(OSError, ValueError):  # Its event loop may have closed it.
            signal.set_wakeup_fd(self._earlier_wakeup)
        self._arrivals.close()
        self._wakeup.close()


@dataclass
class _Process:
    """What the runs of this process share, from the first that watches to the last."""

    watching: "weakref.WeakSet[Termination]" = field(default_factory=weakref.WeakSet)
    held: dict[int, Callable[[], object]] = field(default_factory=dict)
    """The program's handlers of warnings. They requeue the job or exit, so they wait for the last push."""
    deferred: BaseException | None = None
    """What a handler of the program's raised, such as `SystemExit`."""
    has_had_sigterm: bool = False
    echoes: _Echoes | None = None


_process = _Process()


@dataclass(eq=False)
class _Flagger:
    """casckpt's handler of one signal, on top of the `earlier` one."""

    earlier: Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A later handler may keep calling it, also in a forked child.
        if not _process.watching:
            if callable(self.earlier):
                self.earlier(number, frame)
            elif _programs_handler(number) == signal.SIG_DFL:
                _end_now(number)
            return
        for termination in _process.watching:
            termination.numbers.add(number)
        loader_workers.enter(Phase.TERMINATING)
        if number != signal.SIGTERM:
            if callable(self.earlier):
                _process.held[number] = partial(self.earlier, number, frame)
            return
        if not _process.has_had_sigterm:
            _process.has_had_sigterm = True  # At once, since an echo may interrupt this handler.
            _process.echoes = _Echoes()
        elif _process.echoes and _process.echoes.is_second_request():
            _end_now(number)
        if callable(self.earlier):
            _deferring_errors(partial(self.earlier, number, frame))


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _deferring_errors(handler: Callable[[], object]) -> None:
    try:
        handler()
    except BaseException as error:
        _process.deferred = error


def _programs_handler(number: int) -> Handler:
    handler = signal.getsignal(number)
    while isinstance(handler, _Flagger):
        handler = handler.earlier
    return handler


def _has_own_handler(number: int) -> bool:
    """Tells whether the program decides how it ends. submitit does not count: it would report the job as done."""
    handler = _programs_handler(number)
    return handler != signal.SIG_DFL and not str(getattr(handler, "__module__", "")).startswith("submitit.")


def _end_now(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process is deaf to signals that it does not handle.


def _stop_listening_for_echoes() -> None:
    echoes, _process.echoes = _process.echoes, None
    if echoes:
        echoes.close()


def _give_handlers_back() -> None:
    for number in SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Flagger):
            signal.signal(number, handler.earlier)


def _start_afresh() -> None:
    global _process
    _stop_listening_for_echoes()
    _process = _Process()


after_fork_in_child(_start_afresh)
# A handler in Python waits for the C call under way, so with one a blocked child would outlive `terminate`.
after_fork_in_child(_give_handlers_back)
