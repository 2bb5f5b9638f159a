"""Puts a script's edits to its hyperparameters back into effect, after a trainer has loaded a checkpoint over them."""

from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from casckpt._base.errors import UsageError
from casckpt._state.frameworks.torch import options, schedulers
from casckpt._state.hyperparameters import Intent, Settings

Record = dict[str, Any]
"""What a trainer's optimizers and schedulers were built with, as plain data."""


class Tuned:
    """A trainer's optimizers and schedulers, without the wrappers of Accelerate, Lightning and DeepSpeed."""

    def __init__(self, optimizers: Iterable[object], lr_schedulers: Iterable[object]) -> None:
        inner = [_innermost(each, "optimizer") for each in optimizers]
        self.optimizers = list(filter(options.has_options, inner))
        inner = [_innermost(each, "scheduler") for each in lr_schedulers]
        self.schedulers = [each for each in inner if isinstance(each, LRScheduler)]

    def note(self) -> None:
        """Remembers their settings as the script's. They have been neither loaded nor trained."""
        for optimizer in self.optimizers:
            options.note(optimizer)
        for scheduler in self.schedulers:
            schedulers.note(scheduler)

    def record(self) -> Record:
        return {
            "optimizers": list(map(options.record, self.optimizers)),
            "schedulers": list(map(schedulers.record, self.schedulers)),
        }


def _innermost(value: Any, attribute: str) -> object:
    while (inner := getattr(value, attribute, None)) is not None and inner is not value:
        value = inner
    return value


class Retuning:
    """Made before a trainer loads its checkpoint, and finished afterwards."""

    def __init__(self, tuned: Tuned, built: list[Settings] | None = None) -> None:
        """If it is too late for that, `built` says what the one optimizer's groups held, and schedulers follow it."""
        self._tuned = tuned
        self._optimizers = [options.OptimizerEdits(optimizer, built) for optimizer in tuned.optimizers]
        self._schedulers = list(map(schedulers.SchedulerEdits, tuned.schedulers)) if built is None else []

    def finish(self, intent: Intent, saved: Record) -> None:
        problems = []
        records = dict(enumerate(saved.get("optimizers", ())))
        for number, (optimizer, edits) in enumerate(zip(self._tuned.optimizers, self._optimizers, strict=True)):
            if problem := edits.choose(intent, optimizer.param_groups, records.get(number)):
                problems.append(f"the optimizer {problem}")
        records = dict(enumerate(saved.get("schedulers", ())))
        for number, (scheduler, shape) in enumerate(zip(self._tuned.schedulers, self._schedulers, strict=False)):
            if problem := shape.choose(intent, scheduler.state_dict(), records.get(number)):
                problems.append(f"the scheduler {problem}")
        if problems:
            raise UsageError(f"training is not resumed, as {problems[0]}")
        for edits in self._optimizers:
            edits.apply()
        for shape in self._schedulers:
            shape.apply()
        if not self._schedulers and any(edits.changes_a_rate for edits in self._optimizers):
            for scheduler in self._tuned.schedulers:
                schedulers.follow_optimizer(scheduler)
