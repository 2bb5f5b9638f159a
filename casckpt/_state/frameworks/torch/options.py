"""The options in an optimizer's groups: which are the user's to choose, and keeping those over a resume."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from casckpt._format.contents import Tree
from casckpt._state.hyperparameters import plain_setting, saved_setting

_ALWAYS_CHOSEN = frozenset({"lr", "betas", "eps", "weight_decay", "momentum"})
_NEVER_CHOSEN = frozenset({"params", "param_names", "step"})


def chosen(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """Some optimizers also keep counters and estimates in their groups. Those are no arguments of the constructor."""
    constructors = (vars(base).get("__init__") for base in type(optimizer).__mro__)
    arguments = {
        name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters
    }
    names = (_ALWAYS_CHOSEN | arguments | (group.keys() - optimizer.defaults.keys())) - _NEVER_CHOSEN
    return {name: value for name, value in group.items() if name in names}


def _cycled(group: Mapping[str, object]) -> str | None:
    """The option that a scheduler moves along with the rate."""
    return ("betas" if "betas" in group else "momentum") if "base_momentum" in group else None


def compared(own: Mapping[str, object], saved: Mapping[str, Tree]) -> list[tuple[str, object, object]]:
    """Each option's name and two values. Where a scheduler moves the rate, its starting point counts."""
    rate = (
        "lr",
        plain_setting(own.get("initial_lr", own.get("lr"))),
        saved_setting(saved.get("initial_lr", saved.get("lr"))),
    )
    others = (name for name in own if name in saved and name not in ("lr", "initial_lr", _cycled(own)))
    return [rate, *((name, plain_setting(own[name]), saved_setting(saved[name])) for name in others)]


def kept(own: Mapping[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The restored group `saved` with the options `own`, at the point of its schedule that it had reached."""
    group = saved | dict(own)
    if "initial_lr" not in own:
        if "initial_lr" in saved:
            group["initial_lr"] = own["lr"]
    elif saved.get("initial_lr"):
        group["lr"] = saved["lr"] * (own["initial_lr"] / saved["initial_lr"])
    name = _cycled(own)
    if name and name == _cycled(saved):
        group[name] = (saved[name][0], *own[name][1:]) if name == "betas" else saved[name]
    return group
