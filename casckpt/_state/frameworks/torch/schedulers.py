"""Saves torch's learning-rate schedulers, and puts a script's edits to them into effect."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LRScheduler

from casckpt._format.contents import Path, Tree, entries_of, items_of
from casckpt._state import hyperparameters
from casckpt._state.adapter import Stateful
from casckpt._state.frameworks.torch import options
from casckpt._state.hyperparameters import BASE_RATES, RECORD, Intent, Settings, built_with, differs, plain_settings
from casckpt._state.restore.planner import Planner

_DERIVED = frozenset({"_milestones", "_schedule_phases", "_anneal_func_type", "total_size", "step_ratio", "min_lrs"})
"""Where torch's schedulers keep arguments under other names."""
_NO_SETTINGS = frozenset({"optimizer", "last_epoch", "verbose"})


def stateful(scheduler: LRScheduler) -> Stateful:
    """Describes a scheduler. Its own loader restores it, and then the script's edits apply."""

    def plan(planner: Planner, saved: Tree, path: Path) -> None:
        edits = SchedulerEdits(scheduler)
        if problem := edits.choose(planner.intent, entries_of(saved), hyperparameters.record_in(saved)):
            planner.differ(path, problem)
        planner.last.append(edits.apply)

    meta: Tree = {RECORD: record(scheduler)}
    return Stateful("scheduler", scheduler.state_dict, scheduler.load_state_dict, meta, plan, packs=False)


def parts(scheduler: Any) -> Iterator[Any]:
    """Yields a scheduler, and those that it chains or runs in turn."""
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from parts(part)


def _saved_parts(state: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield state
    for part in items_of(state.get("_schedulers")):
        yield from _saved_parts(entries_of(part))


def _settings(part: Any, state: Mapping[str, Any]) -> Settings:
    """Returns a scheduler's rates and its shape, as opposed to its position."""
    names = (BASE_RATES | _DERIVED | options.arguments_of(part)) - _NO_SETTINGS
    return plain_settings({name: value for name, value in state.items() if name in names})


def _is_torchs(part: object) -> bool:
    """Whether the scheduler is torch's own. Another class may change its own arguments as it runs."""
    return type(part).__module__.startswith("torch.")


def note(scheduler: LRScheduler, is_rollback: bool = False) -> None:
    """Remembers what the scheduler was built with. See `hyperparameters.note`."""
    now = [_settings(part, vars(part)) for part in parts(scheduler)]
    is_fresh = getattr(scheduler, "last_epoch", 0) <= 0
    hyperparameters.note(scheduler, now, now if is_fresh else record(scheduler), is_rollback)


def record(scheduler: LRScheduler) -> list[Any]:
    """Returns what a step says each of the scheduler's parts was built with."""
    if scheduler not in built_with:
        built_with[scheduler] = [_settings(part, vars(part)) if _is_torchs(part) else {} for part in parts(scheduler)]
    return built_with[scheduler]


class SchedulerEdits:
    """The arguments that the script changed. It looks at the scheduler before a checkpoint is loaded into it."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler, self._parts = scheduler, list(parts(scheduler))
        self._now = [_settings(part, vars(part)) for part in self._parts]
        pairs = zip(self._parts, self._now, strict=True)
        self._own = [{name: copy.deepcopy(vars(part)[name]) for name in now} for part, now in pairs]
        self._choices: list[hyperparameters.SettingsChoice] = []

    def choose(self, intent: Intent, state: Mapping[str, Any], saved_record: Tree) -> str | None:
        """Decides which arguments hold, or returns why it cannot."""
        self._choices = []
        states, records = dict(enumerate(_saved_parts(state))), dict(enumerate(items_of(saved_record)))
        for index, (part, built) in enumerate(zip(self._parts, record(self._scheduler), strict=True)):
            saved = _settings(part, states.get(index, {}))
            saved_built = plain_settings(entries_of(records.get(index)))
            if not _is_torchs(part):
                saved = {name: value for name, value in saved.items() if name in BASE_RATES or name in saved_built}
            self._choices.append(
                hyperparameters.choose(intent, now=self._now[index], built=built, saved=saved, saved_built=saved_built)
            )
        return hyperparameters.refusal(self._choices)

    def apply(self) -> None:
        """Changes the loaded scheduler. Its optimizer has to have been loaded and changed first."""
        pairs = zip(self._own, self._choices, strict=True)
        _retune(self._scheduler, [{name: own[name] for name in choice.applied} for own, choice in pairs])
        built_with[self._scheduler] = [choice.built for choice in self._choices]


def follow_optimizer(scheduler: LRScheduler) -> None:
    """Gives a scheduler the base rates that its optimizer now has."""
    rates = [group.get("initial_lr", group["lr"]) for group in scheduler.optimizer.param_groups]
    _retune(scheduler, [{"base_lrs": list(rates)} if hasattr(part, "base_lrs") else {} for part in parts(scheduler)])


def _retune(scheduler: Any, changes: list[dict[str, Any]]) -> None:
    """Sets attributes of each part, and moves the rates to where the new schedule has them.

    The optimizer has scaled its rates like the base rates. That is right unless a curve has a floor or a new shape.
    """
    if not any(changes):
        return
    groups = scheduler.optimizer.param_groups
    saved_rates = tuple(map(float, getattr(scheduler, "_last_lr", ())))
    for part, attributes in zip(parts(scheduler), changes, strict=True):
        old_rates = _rates_on_curve(part)
        if "T_0" in attributes and isinstance(part, CosineAnnealingWarmRestarts):
            part.T_i = part.T_i // part.T_0 * attributes["T_0"]
        vars(part).update(attributes)
        # A part that waits for its turn, or shares the rate with another, does not account for the saved rates.
        if old_rates and not differs(old_rates, saved_rates):
            for group, rate in zip(groups, _rates_on_curve(part), strict=True):
                options.set_option(group, "lr", rate)
    scheduler._last_lr = [group["lr"].clone() if torch.is_tensor(group["lr"]) else group["lr"] for group in groups]


def _rates_on_curve(part: Any) -> tuple[float, ...]:
    """Returns the rates that follow from its position and arguments alone, if it has such a formula."""
    if isinstance(part, CosineAnnealingWarmRestarts):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That `get_last_lr` is the method to call.
            return tuple(map(float, part.get_lr()))
    if hasattr(part, "_get_closed_form_lr") and _is_torchs(part) and part.last_epoch >= 0:
        return tuple(map(float, part._get_closed_form_lr()))
    return ()
