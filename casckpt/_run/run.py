"""`Run`: what a training loop calls."""

import math
from collections.abc import Iterable, Mapping, MutableMapping
from datetime import timedelta
from types import TracebackType
from typing import Any

from casckpt._base.clock import clock
from casckpt._base.events import OnEvent
from casckpt._base.tokens import redact
from casckpt._base.units import parse_duration
from casckpt._distributed.rendezvous import WORLD
from casckpt._format.precision import Precision, parse_precision
from casckpt._format.selection import Patterns
from casckpt._run.cadence import Every
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.push.remote import Location, Remote, Remotes
from casckpt._run.schedule import Schedule
from casckpt._run.state import TrainingState
from casckpt._state import PerRank, plain_config
from casckpt._store.history.resolver import Ref
from casckpt._store.history.retention import Keep
from casckpt._store.reports.info import StepInfo


class Run:
    """Saves and resumes one training run. Use it as a context manager, from one thread at a time.

    Args:
        path: the local store, a folder. Runs in one store share chunks.
        name: the run's name in that store and its remotes.
        keep: what rotation keeps; None keeps everything.
        remotes: folders, URLs or `Remote`s that saves are pushed to and resumed from; also `Publish`es.
        every: for `due`: a number of steps, or a duration such as "10m".
        time_limit: for `due` and `should_stop`: a duration, counted from now.
        config: plain data, saved with each step and compared on resume.
        precision: lossy. "compact" keeps a few bits of the optimizer's moments, and all else exactly. A mapping
            rounds the float tensors under some paths, as in {"optimizer": "bf16"}.
        background: False streams each save with no copy, and returns once it is on disk.
        threads: by default, this process's share of the CPUs, up to 8.
        group: the ranks that save together: by default all those of torch.distributed or jax.distributed, if
            initialised; or a torch process group; or None, for this process alone. Each of them has to call
            `resume`, `due`, `save` and `close`.
        on_event: called after each save, push, removal, resume and failure, in a thread of its own, on rank 0.
    """

    def __init__(
        self,
        path: Location,
        name: str = "main",
        *,
        keep: Keep | None = None,
        remotes: Remotes = (),
        every: Every = None,
        time_limit: float | str | timedelta | None = None,
        config: Any = None,
        precision: Precision = None,
        background: bool = True,
        threads: int | None = None,
        group: Any = WORLD,
        on_event: OnEvent | None = None,
    ) -> None:
        schedule, rounding = Schedule(every, time_limit), parse_precision(precision)
        self._checkpointer = Checkpointer(
            path,
            name,
            keep=keep,
            remotes=remotes,
            schedule=schedule,
            config=plain_config(config),
            threads=threads,
            group=group,
            on_event=on_event,
        )
        self._state = TrainingState(self._checkpointer, rounding, background=background)

    def __repr__(self) -> str:
        checkpointer, coordinator = self._checkpointer, self._checkpointer.coordinator
        facts = [f"{checkpointer.run!r} in {checkpointer.repo.url!r}"]
        if latest := checkpointer.pipeline.latest:
            facts.append(f"at step {latest.step}")
        if checkpointer.keep:
            facts.append(f"keep={checkpointer.keep!r}")
        if remotes := [uploader.url for uploader in checkpointer.uploaders]:
            facts.append(f"remotes={remotes!r}")
        if coordinator.size > 1:
            facts.append(f"rank {coordinator.rank} of {coordinator.size}")
        if checkpointer.is_closed:
            facts.append("closed")
        return redact(f"<Run {', '.join(facts)}>")

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._checkpointer.__exit__(kind, error, traceback)

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        tags: str | Iterable[str] = (),
        files: Mapping[str, Location | PerRank[Location]] | None = None,
    ) -> None:
        """Saves `state` and the global random number generators. Returns once they may change again.

        `files` maps names to files or folders to keep with the step. If the save before this one failed in the
        background, its error is raised, and this one is not made.
        """
        self._state.save(step, state, metrics, tags, files)

    def resume(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        *,
        only: Patterns | None = None,
        allow_changes: Patterns = (),
        offline: bool = False,
        keep_hyperparameters: bool | None = None,
        source: Location | Remote | None = None,
    ) -> int:
        """Restores a step into the dict `state`, and returns its number, or 0 for an empty run.

        Hashes, the config, keys, shapes and dtypes are checked before anything changes. `allow_changes` names
        config fields that may differ. A remote that does not answer is an error, unless `offline` is set.
        `keep_hyperparameters` settles whose optimizer options and learning rates count: with True the script's, and
        with False the saved ones. By default, those that the script changed apply in a fork or with `allow_changes`,
        and are refused otherwise. `source` is another store to fork from, in which `ref` then counts. It is only read.
        """
        return self._state.resume(state, ref, only, allow_changes, offline, keep_hyperparameters, source)

    def load(self, ref: Ref = "latest", *, only: Patterns | None = None) -> Any:
        """Returns the saved tree in built-in containers. Nothing else is touched."""
        return self._checkpointer.reader.load(ref, only)

    def info(self, ref: Ref = "latest") -> StepInfo:
        """Returns a step's metrics, tags, config and sizes."""
        return self._checkpointer.reader.info(ref)

    def restore_files(self, out: Location, ref: Ref = "latest", *, overwrite: bool = False) -> None:
        """Writes the `files` of a step into the folder `out`. Where the ranks' differed, this rank gets its own."""
        self._checkpointer.reader.restore_files(out, ref, overwrite=overwrite)

    def steps(self) -> list[int]:
        """Returns the steps in the local store, oldest save first."""
        return self._checkpointer.reader.steps()

    def due(self, step: int) -> bool:
        """Tells whether to save now: by `every`, after a signal, or near `time_limit`."""
        return self._checkpointer.is_due(step)

    @property
    def should_stop(self) -> bool:
        """Tells whether to leave the loop: the last save after a signal, or before `time_limit`, has been made."""
        return self._checkpointer.is_stopping

    def wait(self, timeout: float | str | timedelta | None = None) -> None:
        """Waits until saves are on disk, rotated and pushed. Raises if the store or a remote lacks what it is owed."""
        self._checkpointer.wait(_deadline(timeout))

    def close(self, timeout: float | str | timedelta | None = None) -> None:
        """Ends the run: pushes the latest step whatever the cadence, and waits as `wait` does. Reading still works.

        It raises after `timeout`, or at the run's `time_limit`, naming what has not been pushed. After SIGTERM it
        ends the program with `SystemExit(143)`, unless that has a handler of its own.
        """
        self._checkpointer.close(_deadline(timeout))


def _deadline(timeout: float | str | timedelta | None) -> float:
    if timeout is None:
        return math.inf
    return clock.monotonic() + (0 if timeout == 0 else parse_duration(timeout, "timeout"))
