"""What Transformers' Trainer built its optimizer with. No callback is called before it loads a checkpoint into it."""

from typing import Any

from torch.optim import Optimizer
from transformers import TrainingArguments

from casckpt._base.errors import UsageError
from casckpt._state.frameworks.torch import options
from casckpt._state.hyperparameters import Intent, Settings, built_with, differs, edits_apply, plain_settings
from casckpt.integrations._retuning import Record, Retuning, Tuned


class TrainerSettings:
    """Follows one Trainer's optimizer and scheduler, on every rank."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args = args
        self._tuned = Tuned([], [])
        self._given: Retuning | None = None

    def note_given(self, optimizer: object, scheduler: object) -> None:
        """For those of `Trainer(optimizers=...)`, which can be seen before they are loaded."""
        tuned = Tuned([optimizer], [scheduler])
        tuned.note()
        self._given = Retuning(tuned) if tuned.schedulers else None

    def begin(self, optimizer: object, scheduler: object, resumed: tuple[Intent, Record] | None) -> None:
        """`resumed` has what the user asked for and the checkpoint's record, unless training starts from nothing."""
        self._tuned = tuned = Tuned([optimizer], [scheduler])
        given, self._given = self._given, None
        if not resumed:
            tuned.note()
        elif given:
            given.finish(*resumed)
        elif tuned.optimizers:
            (inner,) = tuned.optimizers
            built = built_with.get(inner) or self._from_arguments(inner, *resumed)
            Retuning(tuned, built).finish(*resumed)

    def record(self) -> Record:
        return self._tuned.record() | {"weight_decay": self._args.weight_decay}

    def _from_arguments(self, optimizer: Optimizer, intent: Intent, saved: Record) -> list[Settings]:
        """A group that had the old value of an argument has its new one. The constructor's outlive the loading."""
        groups = [options.settings(optimizer, group) for group in optimizer.param_groups]
        before: dict[str, Any] = groups[0]
        if saved.get("optimizers"):
            (record,) = saved["optimizers"]
            before = plain_settings(record["defaults"]) | {"weight_decay": saved["weight_decay"]}
            for index, built in enumerate(record["groups"][: len(groups)]):
                groups[index] = groups[index] | plain_settings(built)
        now = options.defaults(optimizer) | {"weight_decay": self._args.weight_decay}
        changed = {name: value for name, value in now.items() if differs(value, before.get(name, value))}
        follows = {name: _followers(groups, name, before[name]) for name in changed}
        unclear = [name for name, followers in follows.items() if followers is None]
        is_compared = edits_apply(intent) or (intent.keep_hyperparameters is None and saved.get("optimizers"))
        if unclear and is_compared:
            raise UsageError(
                f"training is not resumed, as {unclear[0]} was changed to {changed[unclear[0]]!r}, and it is not known "
                "which of the optimizer's groups that is for. Build the optimizer yourself, for "
                "Trainer(optimizers=(optimizer, None)) and keep_hyperparameters=True, or give resume "
                "keep_hyperparameters=False for the checkpoint's values"
            )
        return [
            {name: changed[name] if index in (follows.get(name) or ()) else value for name, value in group.items()}
            for index, group in enumerate(groups)
        ]


def _followers(groups: list[Settings], name: str, old: object) -> list[int] | None:
    """The groups that take an option from Trainer's arguments, if that can be told."""
    same = [index for index, group in enumerate(groups) if name in group and not differs(group[name], old)]
    if name != "weight_decay":
        return same if len(same) == len(groups) else None
    # Trainer makes a group that decays and one that never does, in that order.
    if not old:
        return [0] if len(groups) <= 2 else None
    return same
