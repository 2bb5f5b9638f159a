"""What Transformers' Trainer built its optimizer with. No callback is called before it loads a checkpoint into it."""

from typing import Any

from torch.optim import Optimizer
from transformers import TrainingArguments

from casckpt._base.errors import UsageError
from casckpt._state.frameworks.torch import options
from casckpt._state.hyperparameters import Intent, Settings, built_with, differs, edits_apply, plain_settings
from casckpt.integrations._retuning import BuiltWith, Optimizers, Retuning


class TrainerSettings:
    """Follows one Trainer's optimizer and scheduler, on every rank."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args = args
        self._live = Optimizers([], [])
        self._given: Retuning | None = None

    def note_given(self, optimizer: object, scheduler: object) -> None:
        """Notes those of `Trainer(optimizers=...)`, which can be seen before they are loaded."""
        live = Optimizers([optimizer], [scheduler])
        live.note()
        self._given = Retuning(live) if live.schedulers else None

    def begin(self, optimizer: object, scheduler: object, resumed: tuple[Intent, BuiltWith] | None) -> None:
        """Applies or refuses the script's edits, if training has `resumed` from a checkpoint."""
        self._live = live = Optimizers([optimizer], [scheduler])
        given, self._given = self._given, None
        if not resumed:
            live.note()
        elif given:
            given.finish(*resumed)
        elif live.optimizers:
            (inner,) = live.optimizers
            built = built_with.get(inner) or self._from_arguments(inner, *resumed)
            Retuning(live, built).finish(*resumed)

    def built_with(self) -> BuiltWith:
        return self._live.built_with() | {"weight_decay": self._args.weight_decay}

    def _from_arguments(self, optimizer: Optimizer, intent: Intent, saved: BuiltWith) -> list[Settings]:
        """Works out what the groups of a loaded optimizer were built with, from its defaults, which outlive loading.

        A group that had the old value of an argument is taken to have been given the new one.
        """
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
    """Returns the groups that take an option from Trainer's arguments, if that can be told."""
    same = [index for index, group in enumerate(groups) if name in group and not differs(group[name], old)]
    if name != "weight_decay":
        return same if len(same) == len(groups) else None
    # Trainer makes a group that decays and one that never does, in that order.
    if not old:
        return [0] if len(groups) <= 2 else None
    return same
