"""Runs the loops of `casckpt watch` and `casckpt run`, and handles their signals."""

import os
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, NotFoundError, UsageError, warn
from casckpt._base.system.guard import dying_with_this_process
from casckpt._base.units import format_size
from casckpt._files import naming
from casckpt._files.output import remove_leftovers
from casckpt._files.walk import MAX_FILES
from casckpt._run.best_metric import MisnamedMetricError
from casckpt._watch.folder_run import StoredImage
from casckpt._watch.restart import mend_folder, put_back
from casckpt._watch.series import kept_across_gaps
from casckpt._watch.watcher import PATIENCE, TrainerStatus, Watcher

MOST_FILES, MOST_BYTES = 100_000, 50 * 10**9  # In a folder that a run starts on. Checkpoints' bytes do not count.
_POLL = 0.2
_CPU_SHARE_AT_REST, _CPU_SHARE_IN_CHANGES = 0.012, 0.1  # What looking at a large folder may take of a core.
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KILLED_BY = 128


@contextmanager
def _handling(names: Sequence[str], handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handles the named signals meanwhile. One that is ignored, as under `nohup`, stays so."""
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
    """Returns whether the terminal sends Ctrl-C to the command too, so that it must not be passed on."""
    if not hasattr(os, "tcgetpgrp"):
        return True
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class WatchSession:
    """Drives a watcher, beside a trainer that someone else has started or around a command."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._folder = watcher, watcher.folder
        self._stops = 0
        self._child: subprocess.Popen[bytes] | None = None
        self._early_signals: list[int] = []

    def watch(self, *, once: bool) -> None:
        """Watches until a signal comes, or with `once` not at all, and then stores and pushes what is there."""
        if not os.path.isdir(self._folder.path):
            if once or os.path.exists(self._folder.path):
                raise NotFoundError(f"there is no folder at {self._folder.path!r}; check the path")
            self._watcher.say(f"Waiting for {self._folder.path} to appear.")
        # The trainer runs whatever a remote says, so its checkpoints are better stored than not.
        self._begin(self._watcher.go_on_from, only_watches=True)
        with _handling(_STOPPING, self._stop):
            self._watch_until(lambda: once or self._stops > 0)
            deadline = clock.monotonic() + 5 * PATIENCE
            self._folder.look()
            self._watch_until(lambda: not self._folder.changes or clock.monotonic() > deadline)
            self._end(TrainerStatus.FAILED)

    def run(self, command: Sequence[str]) -> int:
        """Runs the command, and returns its exit code. If that is 0, raises unless the folder is stored and pushed."""
        remove_leftovers(self._folder.path)
        self._begin(lambda stored: put_back(self._watcher, stored), only_watches=False)
        mend_folder(self._watcher)
        with _handling((*_STOPPING, "SIGQUIT"), self._pass_on):
            try:
                child = self._child = subprocess.Popen(command)
            except OSError as error:
                raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
            for number in self._early_signals:
                child.send_signal(number)
            with dying_with_this_process(child.pid):
                try:
                    self._watch_command(child)
                except UsageError:  # At the first checkpoint, while starting again costs least.
                    child.terminate()
                    child.wait()
                    raise
            try:
                self._end(TrainerStatus.FAILED if child.returncode else TrainerStatus.FINISHED)
            except CasckptError as error:
                if not child.returncode:
                    raise
                warn(str(error))
        return child.returncode if child.returncode >= 0 else _KILLED_BY - child.returncode

    def _watch_command(self, child: "subprocess.Popen[bytes]") -> None:
        """Watches until the command ends. Raises if its first checkpoint holds a secret, as then all of them will."""
        watcher = self._watcher
        earlier = {*self._folder.entries.values(), *watcher.refused}  # The trainer may have been mended since.
        steps: set[int] = set()

        def is_over() -> bool:
            if watcher.latest:
                steps.add(watcher.latest.record.step)
            # Beside the step that it began with, a part of the first checkpoint may have been stored.
            reason = next((reason for entry, reason in watcher.refused.items() if entry not in earlier), None)
            if reason and len(steps) <= 2 and child.poll() is None:
                raise UsageError(f"the command was stopped, as its checkpoint is not stored: {reason}")
            return child.poll() is not None

        self._watch_until(is_over)

    def _begin(self, take: Callable[[StoredImage], None], *, only_watches: bool) -> None:
        """Finds the latest step, and says how much there is to store beside it."""
        folder, sizes = self._folder, Counter[str]()
        folder.look(MAX_FILES if self._watcher.run.note else MOST_FILES)
        self._watcher.spared = kept_across_gaps(folder.entries)
        self._watcher.run.begin(take, only_watches=only_watches)
        new = {path: entry.size for path, entry in folder.entries.items() if entry.is_new and entry.size}
        for path, size in new.items():
            is_weights = naming.may_hold_tensors(path) and not path.endswith((".bin", ".npy", ".npz", ".h5", ".pkl"))
            is_checkpoint = is_weights or naming.save_of(path) != path or naming.count_in(path) is not None
            sizes[path.partition("/")[0]] += 0 if is_checkpoint else size
        most = "".join(f" {name} has {format_size(size)}." for name, size in sizes.most_common(3) if size)
        advice = f"{most} --exclude GLOB leaves out what the trainer does not need."
        if sizes.total() > MOST_BYTES and not self._watcher.latest:
            raise UsageError(f"{folder.path!r} has over {format_size(MOST_BYTES)} beside its checkpoints.{advice}")
        if new:
            self._watcher.say(f"{format_size(sum(new.values()))} in {len(new):,} files will be stored.{advice}")

    def _watch_until(self, is_over: Callable[[], bool]) -> None:
        """Takes images until `is_over`. An unforeseen error ends neither the training nor the watching."""
        while not is_over():
            try:
                self._watcher.take_in(TrainerStatus.RUNNING)
            except MisnamedMetricError:
                raise
            except Exception as error:
                warn(f"watching failed, and is tried again: {error!r}")
            share = _CPU_SHARE_IN_CHANGES if self._folder.changes else _CPU_SHARE_AT_REST
            end = clock.monotonic() + max(_POLL, self._folder.cost / share)
            while not is_over() and clock.monotonic() < end:
                clock.sleep(_POLL / 2)

    def _end(self, trainer: TrainerStatus) -> None:
        """Stores and pushes the folder's last state, or raises."""
        self._watcher.take_in(trainer)
        self._watcher.run.checkpointer.close()
        if self._watcher.failure:
            raise self._watcher.failure
        if not self._watcher.latest:
            raise NotFoundError(f"nothing was stored, as {self._folder.path!r} is empty; name the trainer's own folder")

    def _stop(self, number: int, frame: FrameType | None) -> None:
        """Asks for the last push. Only a second Ctrl-C cuts that short, as schedulers repeat the other signals."""
        self._stops += 1
        if self._stops > 1 and number == signal.SIGINT:
            raise KeyboardInterrupt

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if not self._child:
            self._early_signals.append(number)
        elif self._child.poll() is not None:
            self._stop(number, frame)
        elif number != signal.SIGINT or not _is_in_the_foreground():
            self._child.send_signal(number)
