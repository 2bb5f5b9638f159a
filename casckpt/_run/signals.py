"""SIGTERM as a request for one last save, which DataLoader workers have to survive too."""

import mmap
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType

from casckpt._base.system import after_fork_in_child

# Launchers pass on a signal that the whole process group has just had, and that echo is no second request.
_ECHO_SECONDS = 1.0
_WORKER_GRACE_SECONDS = 60.0
_TERMINATED = 128 + signal.SIGTERM
_IDLE, _WATCHING, _TERMINATING = range(3)
_LOADER_SIGNALS = "torch.utils.data._utils.signal_handling"

_watching: "weakref.WeakSet[Termination]" = weakref.WeakSet()


class Termination:
    """Turns SIGTERM into a flag. A handler that was there before still runs at once. A second ends the process."""

    def __init__(self) -> None:
        self.deferred: BaseException | None = None
        """What that handler raised, such as `SystemExit`; it has to wait for the last save."""
        self.reached_a_rank = False
        """Whether some rank has had the signal, so that this one has to end too."""
        self._received_at: float | None = None
        self._previous: Callable[[int, FrameType | None], object] | int = signal.SIG_DFL
        self._pid: int | None = None
        self._phase = mmap.mmap(-1, 1)  # Shared with forked children.

    @property
    def received(self) -> bool:
        return self._received_at is not None

    def watch(self) -> None:
        if self._pid is None and threading.current_thread() is threading.main_thread():
            self._pid = os.getpid()
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        if self._pid == os.getpid() and self._phase[0] == _IDLE:
            self._phase[0] = _WATCHING
            _watching.add(self)

    def stop_watching(self) -> None:
        if self._pid != os.getpid():
            return
        self._phase[0] = _IDLE
        if signal.getsignal(signal.SIGTERM) == self._handle and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)
            self._pid = None

    def finish(self) -> None:
        """Stops watching, and lets a signal that was held back for the last save take its course.

        Without a handler of the program's own, that ends it with 143, so that a scheduler starts it again.
        """
        self.stop_watching()
        deferred, self.deferred = self.deferred, None
        is_terminated = self.received or self.reached_a_rank
        if deferred:
            raise deferred
        # While another run is still watching, its last save is yet to come, and it will end the program.
        if is_terminated and _only_idle_handlers():
            raise SystemExit(_TERMINATED)

    @property
    def _is_live(self) -> bool:
        return self._phase[0] != _IDLE and os.getpid() == self._pid

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A forked child inherits the handler, and a later handler may keep calling it.
        if not self._is_live:
            if callable(self._previous):
                self._previous(number, frame)
            elif self._previous == signal.SIG_DFL and _only_idle_handlers():
                _end_now()
            return
        if self._received_at is None:
            self._received_at, self._phase[0] = time.monotonic(), _TERMINATING
            _overlook_dead_workers()
        elif time.monotonic() - self._received_at >= _ECHO_SECONDS:
            _end_now()
        try:
            if callable(self._previous):
                self._previous(number, frame)
        except BaseException as error:
            self.deferred = error


def _end_now() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(_TERMINATED)  # A container's first process is deaf to signals that it does not handle.


def _only_idle_handlers() -> bool:
    """Whether the whole chain of handlers belongs to runs that have closed, or to a parent process."""
    handler: object = signal.getsignal(signal.SIGTERM)
    while isinstance(owner := getattr(handler, "__self__", None), Termination) and not owner._is_live:
        handler = owner._previous
    return handler == signal.SIG_DFL


def _overlook_dead_workers() -> None:
    """Workers that we could not shield have died of the same signal, and torch would raise wherever training is."""
    if (number := getattr(signal, "SIGCHLD", None)) and (
        getattr(signal.getsignal(number), "__module__", None) == _LOADER_SIGNALS
    ):
        signal.signal(number, signal.SIG_DFL)


def _shield_if_loader_worker() -> None:
    """In each forked child. A DataLoader worker begins by setting torch's handlers, so ours is set right after."""
    phases = [termination._phase for termination in _watching if termination._phase[0] != _IDLE]
    if not phases or not (module := sys.modules.get(_LOADER_SIGNALS)):
        return
    set_handlers = module._set_worker_signal_handlers

    def outlast_the_last_save(signals: int) -> None:
        while os.read(signals, 1)[0] != signal.SIGTERM:
            pass
        # If the parent was not told too, the signal was meant for this worker alone.
        deadline = time.monotonic() + _WORKER_GRACE_SECONDS
        while (phase := max(phase[0] for phase in phases)) == _TERMINATING or (phase and time.monotonic() < deadline):
            time.sleep(0.05)
        os._exit(0)

    def set_handlers_and_shield() -> None:
        set_handlers()
        # A thread hears of the signal, since a worker that is stuck in a read would never run a Python handler.
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        signal.set_wakeup_fd(wakeup)
        threading.Thread(target=outlast_the_last_save, args=(signals,), name="casckpt-shield", daemon=True).start()

    vars(module)["_set_worker_signal_handlers"] = set_handlers_and_shield


after_fork_in_child(_shield_if_loader_worker)
