"""torch's learning-rate schedulers."""

import functools
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from casckpt._format.contents import Path, Tree, entries_of, items_of
from casckpt._state.adapter import Live, Planning
from casckpt._state.hyperparameters import saved_setting


def live(scheduler: LRScheduler) -> Live:
    def plan(planner: Planning, saved: Tree, path: Path) -> None:
        if planner.keep_hyperparameters:
            planner.last.append(functools.partial(_follow_new_rates, scheduler, entries_of(saved)))

    return Live("scheduler", scheduler.state_dict, scheduler.load_state_dict, plan=plan, packs=False)


def _follow_new_rates(scheduler: LRScheduler, saved: dict[str, Tree]) -> None:
    """The optimizer has scaled its rates like the base rates, but a cosine scales only what is above its floor."""
    groups, rates = scheduler.optimizer.param_groups, saved_setting(saved.get("_last_lr"))
    if not isinstance(rates, tuple):
        return
    parts = zip(
        getattr(scheduler, "_schedulers", ()), map(entries_of, items_of(saved.get("_schedulers"))), strict=False
    )
    for part, state in [(scheduler, saved), *parts]:
        floor, bases = getattr(part, "eta_min", None), saved_setting(state.get("base_lrs"))
        is_running = saved_setting(state.get("_last_lr")) == rates and state.get("last_epoch", -1) != -1
        if floor and is_running and isinstance(bases, tuple):
            for group, rate, old, new in zip(groups, rates, bases, part.base_lrs, strict=True):
                if old not in (floor, new):
                    _set_rate(group, floor + (rate - floor) * (float(new) - floor) / (old - floor))
    scheduler._last_lr = [group["lr"].clone() if torch.is_tensor(group["lr"]) else group["lr"] for group in groups]


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if torch.is_tensor(group["lr"]):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
