"""The options in an optimizer's groups: which are the user's to choose, and putting a script's edits into effect."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch.optim import Optimizer

from casckpt._format.contents import Tree, entries_of, items_of
from casckpt._state import hyperparameters
from casckpt._state.hyperparameters import Intent, Settings, built_with, differs, plain_settings

_ALWAYS_CHOSEN = frozenset({"lr", "betas", "eps", "weight_decay", "momentum"})
_NEVER_CHOSEN = frozenset({"params", "param_names", "step", "initial_lr"})
_SET_BY_SCHEDULERS = frozenset({"lr", "max_lr", "min_lr", "base_momentum", "max_momentum"})
"""A scheduler fixes these when it is made; `settings` gives the starting point for "lr"."""
_KERNELS = frozenset({"foreach", "fused", "capturable"})
"""A script may choose these by its hardware, so that another value is no edit."""


def arguments_of(value: object) -> frozenset[str]:
    """Returns the names that the constructors of the value's class and its bases take."""
    kind: type = type(value)
    return _arguments(kind)


@functools.lru_cache(maxsize=64)
def _arguments(kind: type) -> frozenset[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    functions = filter(inspect.isfunction, constructors)
    return frozenset(name for each in functions for name in inspect.signature(each).parameters)


def has_options(value: object) -> TypeGuard[Optimizer]:
    """Whether it is an optimizer as torch makes them. A wrapper may have the class, and not the attributes."""
    return isinstance(value, Optimizer) and all(hasattr(value, name) for name in ("defaults", "param_groups", "state"))


def settings(optimizer: Optimizer, group: Mapping[str, Any]) -> Settings:
    """Returns the options of a live or stored group. Where a scheduler moves one, its starting point counts."""
    # Some optimizers also keep counters and estimates in their defaults. Those are no arguments of the constructor.
    names = _ALWAYS_CHOSEN | arguments_of(optimizer)
    added = {name for name, value in group.items() if name not in optimizer.defaults and type(value) in (int, float)}
    values = {name: group[name] for name in group if name in names or name in added}
    if "initial_lr" in group:
        values["lr"] = group["initial_lr"]
    found = plain_settings({name: value for name, value in values.items() if name not in _NEVER_CHOSEN})
    if "base_momentum" in group and "betas" in found:
        found["betas"] = (None, *found["betas"][1:])
    elif "base_momentum" in group:
        found.pop("momentum", None)
    return found


def defaults(optimizer: Optimizer) -> Settings:
    """Returns what the constructor was given. A tensor is left out, as it is shared with the groups and moves."""
    given = {name: value for name, value in optimizer.defaults.items() if not torch.is_tensor(value)}
    return _recorded(settings(optimizer, given))


def _recorded(values: Settings) -> Settings:
    return {name: value for name, value in values.items() if name not in _KERNELS}


def _still_as_built(optimizer: Optimizer) -> list[Settings]:
    """Returns the options that training cannot have moved, for an optimizer that may have trained."""
    given = defaults(optimizer)
    known = []
    for group in optimizer.param_groups:
        now = settings(optimizer, group)
        certain = {name: value for name, value in given.items() if name in now and not differs(value, now[name])}
        if "initial_lr" in group:
            certain |= {name: value for name, value in now.items() if name in _SET_BY_SCHEDULERS}
        known.append(certain)
    return known


def note(optimizer: Optimizer, is_rollback: bool = False) -> None:
    """Remembers what the optimizer was built with. See `hyperparameters.note`."""
    if not has_options(optimizer):
        return
    now = [settings(optimizer, group) for group in optimizer.param_groups]
    certain = _still_as_built(optimizer) if any(optimizer.state.values()) else list(map(_recorded, now))
    hyperparameters.note(optimizer, now, certain, is_rollback)


def record(optimizer: Optimizer) -> dict[str, Any]:
    """Returns what a step says the optimizer was built with."""
    if optimizer not in built_with:
        built_with[optimizer] = _still_as_built(optimizer)
    return {"groups": built_with[optimizer], "defaults": defaults(optimizer)}


class OptimizerEdits:
    """The options that the script changed. It looks at the optimizer before a checkpoint is loaded into it."""

    def __init__(self, optimizer: Optimizer, built: list[Settings] | None = None) -> None:
        """`built` is for an optimizer that has been loaded already, and stands for what its groups held before."""
        self._optimizer = optimizer
        self._built = record(optimizer)["groups"] if built is None else built
        self._now = [settings(optimizer, group) for group in optimizer.param_groups] if built is None else built
        # None for a group without a scheduler.
        self._first_rates = [float(group["lr"]) if "initial_lr" in group else None for group in optimizer.param_groups]
        self._choices: list[hyperparameters.SettingsChoice] = []

    def choose(
        self, intent: Intent, groups: Sequence[Mapping[str, Any]], saved_record: Tree, sources: Sequence[int] = ()
    ) -> str | None:
        """Decides which options hold, or returns why it cannot. `sources` has each group's position among `groups`."""
        optimizer = self._optimizer
        saved = entries_of(saved_record)
        records = dict(enumerate(items_of(saved.get("groups"))))
        self._choices = []
        own_defaults, saved_defaults = defaults(optimizer), plain_settings(entries_of(saved.get("defaults")))
        for index, at in enumerate(sources or range(len(self._now))):
            built = self._built[index] if index < len(self._built) else {}
            # A run that never called `resume` was first seen after training had moved some options.
            inherited = hyperparameters.unmoved(built, own_defaults).keys() & own_defaults.keys()
            saved_built = {name: value for name, value in saved_defaults.items() if name in inherited}
            saved_built |= plain_settings(entries_of(records.get(at)))
            in_use = settings(optimizer, groups[at])
            self._choices.append(
                hyperparameters.choose(intent, now=self._now[index], built=built, saved=in_use, saved_built=saved_built)
            )
        return hyperparameters.refusal(self._choices)

    @property
    def changes_a_rate(self) -> bool:
        """Whether `apply` sets a learning rate."""
        return any("lr" in choice.applied for choice in self._choices)

    def apply(self) -> None:
        """Changes the loaded groups. A scheduled rate stays at the point of its schedule that it had reached."""
        for group, choice, first_rate in zip(
            self._optimizer.param_groups, self._choices, self._first_rates, strict=True
        ):
            for name, value in choice.applied.items():
                if name == "lr":
                    _set_base_rate(group, value, first_rate)
                elif name == "betas" and value[0] is None:
                    group[name] = (group[name][0], *value[1:])
                else:
                    set_option(group, name, value)
        built_with[self._optimizer] = [choice.built for choice in self._choices]


def _set_base_rate(group: dict[str, Any], base: float, first_rate: float | None) -> None:
    """Gives a group a new base rate, and scales the rate that its scheduler has reached to match."""
    if first_rate is None:
        set_option(group, "lr", base)
    elif group.get("initial_lr"):
        set_option(group, "lr", float(group["lr"]) * (base / float(group["initial_lr"])))
    else:
        set_option(group, "lr", first_rate)
    if first_rate is not None or "initial_lr" in group:
        set_option(group, "initial_lr", base)


def set_option(group: dict[str, Any], name: str, value: Any) -> None:
    """Sets an option of a group. One that is a tensor stays a tensor, on its device."""
    old = group.get(name)
    group[name] = torch.full_like(old, value) if isinstance(old, torch.Tensor) and not old.ndim else value
