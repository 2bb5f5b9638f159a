"""The two loops: beside a trainer that someone else started, and around a command."""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

from casckpt._base.errors import CasckptError, NotFoundError, UsageError, warn
from casckpt._base.system.guard import dying_with_this_process
from casckpt._base.units import format_size
from casckpt._files import naming
from casckpt._files.output import remove_leftovers
from casckpt._files.walk import MAX_FILES
from casckpt._run.best_metric import MisnamedMetricError
from casckpt._watch.folder_run import Stored
from casckpt._watch.restart import mend_folder, put_back
from casckpt._watch.series import kept_across_gaps
from casckpt._watch.watcher import PATIENCE, Trainer, Watcher

MOST_FILES, MOST_BYTES = 100_000, 50 * 10**9  # In a folder that a run starts on. Checkpoints' bytes do not count.
_POLL, _SHARE_AT_REST, _SHARE_IN_UNREST = 0.2, 0.012, 0.1
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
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
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._folder, self._stops = watcher, watcher.folder, 0
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []

    def watch(self, *, once: bool) -> None:
        """Until it is told to stop, which `once` does from the start, and what is there then has been stored."""
        if not os.path.isdir(self._folder.path):
            if once or os.path.exists(self._folder.path):
                raise NotFoundError(f"there is no folder at {self._folder.path!r}; check the path")
            self._watcher.say(f"Waiting for {self._folder.path} to appear.")
        # The trainer runs whatever a remote says, so its checkpoints are better stored than not.
        self._begin(self._watcher.go_on_from, only_watches=True)
        with _handling(_STOPPING, self._stop):
            self._watch_until(lambda: once or self._stops > 0)
            deadline = time.monotonic() + 5 * PATIENCE
            self._folder.look()
            self._watch_until(lambda: not self._folder.unrest or time.monotonic() > deadline)
            self._end(Trainer.FAILED)

    def run(self, command: Sequence[str]) -> int:
        """Returns the command's exit code. If that is 0, it raises unless the folder is stored and pushed."""
        remove_leftovers(self._folder.path)
        self._begin(lambda stored: put_back(self._watcher, stored), only_watches=False)
        mend_folder(self._watcher)
        with _handling((*_STOPPING, "SIGQUIT"), self._pass_on):
            try:
                child = self._child = subprocess.Popen(command)
            except OSError as error:
                raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
            for number in self._early:
                child.send_signal(number)
            with dying_with_this_process(child.pid):
                try:
                    self._watch_until(lambda: child.poll() is not None)
                except MisnamedMetricError:  # At the first checkpoint, while starting again costs least.
                    child.terminate()
                    child.wait()
                    raise
            try:
                self._end(Trainer.FAILED if child.returncode else Trainer.FINISHED)
            except CasckptError as error:
                if not child.returncode:
                    raise
                warn(str(error))
        return child.returncode if child.returncode >= 0 else _KILLED_BY - child.returncode

    def _begin(self, take: Callable[[Stored], None], *, only_watches: bool) -> None:
        """Finds the latest step, and says how much there is to store beside it."""
        folder, sizes = self._folder, Counter[str]()
        folder.look(MAX_FILES if self._watcher.run.note else MOST_FILES)
        self._watcher.spared = kept_across_gaps(folder.entries)
        self._watcher.run.begin(take, only_watches=only_watches)
        fresh = {path: entry.size for path, entry in folder.entries.items() if entry.is_fresh and entry.size}
        for path, size in fresh.items():
            is_weights = naming.may_hold_tensors(path) and not path.endswith((".bin", ".npy", ".npz", ".h5", ".pkl"))
            is_checkpoint = is_weights or naming.unit_of(path) != path or naming.count_in(path) is not None
            sizes[path.partition("/")[0]] += 0 if is_checkpoint else size
        most = "".join(f" {name} has {format_size(size)}." for name, size in sizes.most_common(3) if size)
        advice = f"{most} --exclude GLOB leaves out what the trainer does not need."
        if sizes.total() > MOST_BYTES and not self._watcher.latest:
            raise UsageError(f"{folder.path!r} has over {format_size(MOST_BYTES)} beside its checkpoints.{advice}")
        if fresh:
            self._watcher.say(f"{format_size(sum(fresh.values()))} in {len(fresh):,} files will be stored.{advice}")

    def _watch_until(self, is_over: Callable[[], bool]) -> None:
        """An unforeseen error ends neither the training nor the watching. The last image makes up for what it cost."""
        while not is_over():
            try:
                self._watcher.take_in(Trainer.RUNNING)
            except MisnamedMetricError:
                raise
            except Exception as error:
                warn(f"watching failed, and is tried again: {error!r}")
            share = _SHARE_IN_UNREST if self._folder.unrest else _SHARE_AT_REST
            end = time.monotonic() + max(_POLL, self._folder.cost / share)
            while not is_over() and time.monotonic() < end:
                time.sleep(_POLL / 2)

    def _end(self, trainer: Trainer) -> None:
        self._watcher.take_in(trainer)
        self._watcher.run.checkpointer.close()
        if self._watcher.failure:
            raise self._watcher.failure
        if not self._watcher.latest:
            raise NotFoundError(f"nothing was stored, as {self._folder.path!r} is empty; name the trainer's own folder")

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
