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
from casckpt._run.best_metric import MisnamedMetricError
from casckpt._watch.originals import delete_originals
from casckpt._watch.restart import prepare_folder
from casckpt._watch.watcher import PATIENCE, SETTLE, Trainer, Watcher, no_checkpoint_in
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
        watcher.run.begin(watcher.folder, watcher.go_on_from, only_watches=True)
        with _handling(_STOPPING, self._stop):
            while not once and not self._stops:
                watcher.take_in(Trainer.RUNNING)
                time.sleep(self._pause())
            deadline = time.monotonic() + PATIENCE[State.UNSURE] + 2 * SETTLE
            watcher.take_in(Trainer.RUNNING)
            while watcher.is_waiting and time.monotonic() < deadline:
                time.sleep(_POLL)
                watcher.take_in(Trainer.RUNNING)
            self._end(is_fatal=True)
            if once and not any(entry.is_checkpoint for entry in watcher.entries):
                raise no_checkpoint_in(watcher.folder)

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
            crash = self._watch_until_exit(child)
            code = child.wait()
            try:
                watcher.take_in(Trainer.FAILED if code else Trainer.FINISHED)
                self._end(is_fatal=not code)
                if crash:
                    raise CasckptError(f"checkpoints may have been missed, as watching failed: {crash}")
            except CasckptError as error:
                if not code:
                    raise
                warn(str(error))
        return code if code >= 0 else _KILLED_BY - code

    def _watch_until_exit(self, child: subprocess.Popen[bytes]) -> str | None:
        """Returns the last unforeseen error, if there was one. It ends neither the training nor the watching."""
        crash = None
        while child.poll() is None:
            try:
                self._watcher.take_in(Trainer.RUNNING)
            except MisnamedMetricError:  # At the first checkpoint, while starting again costs least.
                child.terminate()
                child.wait()
                raise
            except Exception as error:
                if not crash:
                    warn(f"watching failed, and is tried again: {error!r}")
                crash = repr(error)
            with suppress(subprocess.TimeoutExpired):
                child.wait(self._pause())
        return crash

    def _pause(self) -> float:
        """Each look asks for the status of every file."""
        return max(_POLL, sum(len(entry.files) for entry in self._watcher.entries) * _SECONDS_PER_FILE)

    def _end(self, is_fatal: bool) -> None:
        self._watcher.after_each_step()  # An earlier process may have stored steps, and not lived to do this.
        failure = self._watcher.shortfall()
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
