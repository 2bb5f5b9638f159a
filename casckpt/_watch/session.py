"""The two loops: beside a trainer that someone else started, and around a command."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType

from casckpt._base.errors import CasckptError, NotFoundError, UsageError, warn
from casckpt._watch.originals import delete_originals
from casckpt._watch.restart import prepare_folder
from casckpt._watch.watcher import PATIENCE, SETTLE, Trainer, Watcher
from casckpt._watch.wholeness import State

_POLL, _SECONDS_PER_FILE = 0.2, 0.001
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP")
_PASSED_ON = (*_STOPPING, "SIGQUIT", "SIGUSR1", "SIGUSR2")
_KILLED_BY = 128


@contextmanager
def _handling(names: Sequence[str], handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so."""
    numbers = [number for number in signal.Signals if number.name in names]
    before = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        for number in before:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    """There the terminal sends Ctrl-C to the command too, which would take a second one for impatience."""
    if not hasattr(os, "tcgetpgrp"):
        return True
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class Session:
    def __init__(self, watcher: Watcher, *, deletes_originals: bool) -> None:
        self._watcher = watcher
        if deletes_originals:
            watcher.after_each_step = partial(delete_originals, watcher)
        self._stops = 0
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []

    def watch(self, *, once: bool) -> None:
        """Until it is told to stop, which `once` does from the start, and what is there then has been stored."""
        watcher = self._watcher
        if not os.path.isdir(watcher.folder):
            if once or os.path.exists(watcher.folder):
                raise NotFoundError(f"there is no folder at {watcher.folder!r}; check the path")
            watcher.say(f"Waiting for {watcher.folder} to appear.")
        # The trainer runs whatever a remote says, so its checkpoints are better stored than not.
        watcher.run.begin(watcher.go_on_from, offline=True)
        with _handling(_STOPPING, self._stop):
            while not once and not self._stops:
                watcher.take_in(Trainer.RUNNING)
                time.sleep(self._pause())
            deadline = time.monotonic() + PATIENCE[State.UNSURE] + 2 * SETTLE
            watcher.take_in(Trainer.RUNNING)
            while watcher.is_waiting and time.monotonic() < deadline:
                time.sleep(_POLL)
                watcher.take_in(Trainer.RUNNING)
            if once and not watcher.entries:
                warn(f"{watcher.folder!r} has nothing that looks like a checkpoint")
            self._end(is_fatal=once)

    def run(self, command: Sequence[str]) -> int:
        """Returns the command's exit code. If that is 0, a checkpoint that is not stored and pushed is an error."""
        watcher = self._watcher
        prepare_folder(watcher)
        with _handling(_PASSED_ON, self._pass_on):
            try:
                child = self._child = subprocess.Popen(command)
            except OSError as error:
                raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
            for number in self._early:
                child.send_signal(number)
            try:
                while child.poll() is None:
                    watcher.take_in(Trainer.RUNNING)
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(self._pause())
            except Exception as error:  # Training is worth more than its watcher.
                warn(f"checkpoints are not watched until the command ends: {error!r}")
            code = child.wait()
            try:
                watcher.take_in(Trainer.FAILED if code else Trainer.FINISHED)
                if not watcher.latest and not watcher.entries:
                    warn(f"the command wrote nothing that looks like a checkpoint into {watcher.folder!r}")
                self._end(is_fatal=not code)
            except CasckptError as error:
                if not code:
                    raise
                warn(str(error))
        return code if code >= 0 else _KILLED_BY - code

    def _pause(self) -> float:
        """Each look asks for the status of every file."""
        return max(_POLL, sum(len(entry.files) for entry in self._watcher.entries) * _SECONDS_PER_FILE)

    def _end(self, is_fatal: bool) -> None:
        self._watcher.after_each_step()  # An earlier process may have stored steps, and not lived to do this.
        failure = self._watcher.failure
        if failure and not is_fatal:
            warn(str(failure))
        self._watcher.run.close()
        if failure and is_fatal:
            raise failure

    def _stop(self, number: int, frame: FrameType | None) -> None:
        """The first signal asks for the last push. Only Ctrl-C cuts that short, as schedulers repeat the others."""
        self._stops += 1
        if self._stops > 1 and number == signal.SIGINT:
            raise KeyboardInterrupt

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if not self._child:
            self._early.append(number)
        elif self._child.poll() is not None:
            self._stop(number, frame)
        elif number != signal.SIGINT or not _is_in_the_foreground():
            self._child.send_signal(number)
