"""Keeps DataLoader workers alive until the last save, when a scheduler signals all the processes of a job.

If they died, the loop would raise as it waits for a batch, where nobody knows a state that is fit to save.
"""

import atexit
import enum
import importlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from multiprocessing.process import BaseProcess
from typing import Any

from casckpt._base.clock import clock
from casckpt._base.system import Unblocking, after_fork_in_child, block_signals, can_block_signals, unblock_signals

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
"""Those that ask for a last save."""

_PATIENCE = 60.0
"""Seconds for which a worker that has had SIGTERM waits for its parent to have one too."""
_TORCH_SIGNALS = "torch.utils.data._utils.signal_handling"


class Phase(enum.IntEnum):
    """What the runs of the workers' parent are doing."""

    IDLE = 0
    WATCHING = 1
    TERMINATING = 2


_phase = Phase.IDLE


@cache
def _shared_phase() -> Any:
    """Makes the byte through which workers see the phase. It takes a file, so it is made only with the first."""
    shared = multiprocessing.RawValue("b", _phase)
    # This runs before multiprocessing's own hook, which terminates the workers and waits for them.
    atexit.register(enter, Phase.IDLE)
    return shared


def enter(phase: Phase) -> None:
    """Tells the workers of the phase."""
    global _phase
    _phase = phase
    if _shared_phase.cache_info().currsize:
        _shared_phase().value = phase
    if phase == Phase.TERMINATING:
        _overlook_dead_workers()


def _overlook_dead_workers() -> None:
    """Keeps torch from raising, wherever training is, for older workers that have died of the same signal."""
    number = getattr(signal, "SIGCHLD", None)
    if number and getattr(signal.getsignal(number), "__module__", None) == _TORCH_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


@cache
def shield_new_workers() -> None:
    """Wraps `Process.start`, as a DataLoader has no other hook that all its start methods pass through."""
    if not can_block_signals():
        return
    start = BaseProcess.start

    @wraps(start)
    def start_shielded(process: Any) -> None:
        if not _is_loader_loop(getattr(process, "_target", None)):
            process._casckpt_mask = Unblocking(SIGNALS)  # It may be the child of a fork server that has them blocked.
            return start(process)
        process._target = partial(_work, process._target, _shared_phase())
        # The worker inherits the mask, and so is safe while it imports torch. So is a fork server that starts now.
        blocked = block_signals(SIGNALS)
        try:
            start(process)
        finally:
            unblock_signals(blocked)

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]


def _is_loader_loop(target: object) -> bool:
    package = str(getattr(target, "__module__", "")).partition(".")[0]
    return package in ("torch", "torchdata") and getattr(target, "__name__", "") == "_worker_loop"


def _work(loop: Callable[..., None], phase: Any, *arguments: Any, **options: Any) -> None:
    """Runs a worker's `loop`, with handlers that let it outlive the signals."""
    # The loop begins by setting torch's handlers, which would replace these.
    torch_signals = importlib.import_module(_TORCH_SIGNALS)
    torch_signals._set_worker_signal_handlers()
    vars(torch_signals)["_set_worker_signal_handlers"] = lambda: None
    # A thread hears of the signal, since a worker that is stuck in a read would never run a Python handler.
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    threading.Thread(target=_outlast_last_save, args=(arrivals, phase), name="casckpt-shield", daemon=True).start()
    for number in SIGNALS:
        signal.signal(number, lambda number, frame: None)
    unblock_signals(SIGNALS)
    loop(*arguments, **options)


def _outlast_last_save(arrivals: int, phase: Any) -> None:
    """Ends the worker after SIGTERM, once its parent has no more use for it."""
    while os.read(arrivals, 1)[0] != signal.SIGTERM:
        pass
    parent, deadline = multiprocessing.parent_process(), clock.monotonic() + _PATIENCE
    while parent and parent.is_alive() and phase.value != Phase.IDLE:
        if phase.value == Phase.WATCHING and clock.monotonic() > deadline:
            break  # The signal was meant for this worker alone.
        clock.sleep(0.05)
    os._exit(0)


def _forget_parents_phase() -> None:
    global _phase
    _phase = Phase.IDLE
    _shared_phase.cache_clear()


after_fork_in_child(_forget_parents_phase)
