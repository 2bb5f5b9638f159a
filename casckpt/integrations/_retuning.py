"""Puts a script's edits to its hyperparameters back into effect, after a trainer has loaded a checkpoint over them."""

from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from casckpt._base.errors import UsageError
from casckpt._state.frameworks.torch import options, schedulers
from casckpt._state.hyperparameters import Intent, Settings

BuiltWith = dict[str, Any]
"""What a trainer's optimizers and schedulers were built with, as plain data."""


class Optimizers:
    """A trainer's optimizers and schedulers, without the wrappers of Accelerate, Lightning and DeepSpeed."""

    def __init__(self, optimizers: Iterable[object], lr_schedulers: Iterable[object]) -> None:
        inner = [_innermost(each, "optimizer") for each in optimizers]
        self.optimizers = list(filter(options.has_options, inner))
        inner = [_innermost(each, "scheduler") for each in lr_schedulers]
        self.schedulers = [each for each in inner if isinstance(each, LRScheduler)]

    def note(self) -> None:
        """Remembers their settings as the script's. Call it before they are loaded or trained."""
        for optimizer in self.optimizers:
            options.note(optimizer)
        for scheduler in self.schedulers:
            schedulers.note(scheduler)

    def built_with(self) -> BuiltWith:
        return {
            "optimizers": list(map(options.record, self.optimizers)),
            "schedulers": list(map(schedulers.record, self.schedulers)),
        }


def _innermost(value: Any, attribute: str) -> object:
    while (inner := getattr(value, attribute, None)) is not None and inner is not value:
        value = inner
    return value


class Retuning:
    """Applies or refuses a script's edits. Make it before a trainer loads its checkpoint, and finish it afterwards."""

    def __init__(self, live: Optimizers, built: list[Settings] | None = None) -> None:
        """If it is too late for that, `built` says what the one optimizer's groups held, and schedulers follow it."""
        self._live = live
        self._optimizer_edits = [options.OptimizerEdits(optimizer, built) for optimizer in live.optimizers]
        self._scheduler_edits = list(map(schedulers.SchedulerEdits, live.schedulers)) if built is None else []

    def finish(self, intent: Intent, saved: BuiltWith) -> None:
        """Changes the loaded optimizers and schedulers as `intent` says, or raises before it has changed any."""
        records = dict(enumerate(saved.get("optimizers", ())))
        for number, edits in enumerate(self._optimizer_edits):
            if problem := edits.choose(intent, self._live.optimizers[number].param_groups, records.get(number)):
                raise UsageError(f"training is not resumed, as the optimizer {problem}")
        records = dict(enumerate(saved.get("schedulers", ())))
        for number, curve in enumerate(self._scheduler_edits):
            if problem := curve.choose(intent, self._live.schedulers[number].state_dict(), records.get(number)):
                raise UsageError(f"training is not resumed, as the scheduler {problem}")
        for edits in self._optimizer_edits:
            edits.apply()
        for curve in self._scheduler_edits:
            curve.apply()
        if not self._scheduler_edits and any(edits.changes_a_rate for edits in self._optimizer_edits):
            for scheduler in self._live.schedulers:
                schedulers.follow_optimizer(scheduler)
