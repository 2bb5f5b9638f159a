"""Telling whether another process still runs, noticing forks, and blocking signals."""

import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import psutil


def is_process_alive(pid: int) -> bool:
    """Returns whether a process on this machine still runs. A zombie does not; in doubt, it does."""
    if not 0 < pid < 1 << 31 or not psutil.pid_exists(pid):
        return False
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError):  # It has just ended, or it belongs to another user and is hidden from us.
        return psutil.pid_exists(pid)


@cache
def host_identity() -> tuple[str, ...]:
    """Returns a value that is equal only for processes that share ids: on one boot of a machine, in one container."""
    name = socket.gethostname()
    if sys.platform != "linux":
        # In minutes, because each process works the time out a little differently.
        return name, str(psutil.boot_time() // 60)
    try:
        return name, Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError:  # Nothing tells this container from the next, so claim to be like no other.
        return name, secrets.token_hex()


def can_block_signals() -> bool:
    """Returns whether this system has signal masks."""
    return hasattr(signal, "pthread_sigmask")


def block_signals(numbers: Iterable[int]) -> set[int]:
    """Blocks signals in this thread, and in the processes that it starts. Returns those that were not blocked."""
    if sys.platform == "win32":
        return set()
    return set(numbers) - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def unblock_signals(numbers: Iterable[int]) -> None:
    """Unblocks signals in this thread."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


class Unblocking:
    """Unblocks signals in the process that unpickles it, which need not import casckpt for that."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._numbers = list(numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            return tuple, ()
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, self._numbers)


def after_fork_in_child(callback: Callable[[], object]) -> None:
    """Has `callback` called in each child that this process forks. It cannot be undone, so do it once, on import."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


_fork_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_lock.acquire,
        after_in_parent=_fork_lock.release,
        after_in_child=_fork_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


def no_forking() -> AbstractContextManager[bool]:
    """Returns a context manager during which `os.fork` waits in other threads."""
    return _fork_lock
