"""The adapter for torch's tensors, values and stateful objects."""

import functools
from typing import Any

import torch

from casckpt._state.adapter import SUBCLASS, Adapter, Stateful
from casckpt._state.classes import subclasses_of
from casckpt._state.frameworks.torch import (
    holders,
    modules,
    optimizers,
    options,
    schedulers,
    subclasses,
    tensors,
    values,
    wrappers,
)


def _stateful(value: object) -> Stateful | None:
    if isinstance(value, torch.nn.Module):
        return modules.stateful(value)
    if isinstance(value, torch.optim.Optimizer):
        return optimizers.stateful(value)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return schedulers.stateful(value)
    if isinstance(value, torch.Generator):
        return Stateful("torch.Generator", value.get_state, value.set_state, value.device.type)
    is_loader = isinstance(value, torch.utils.data.DataLoader)
    if is_loader and hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful("loader", value.state_dict, functools.partial(_restore_loader, value))
    return holders.stateful(value)


def _restore_loader(loader: Any, state: Any) -> None:
    loader.load_state_dict(state)
    # This starts its iterator, which draws a seed. An unbroken run makes no such draw, so it has to
    # happen before the generators are restored, not in the training loop.
    loader.state_dict()


def _note_built(value: object, is_rollback: bool) -> None:
    if isinstance(value, torch.optim.Optimizer):
        options.note(value, is_rollback)
    elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        schedulers.note(value, is_rollback)
    else:
        for optimizer in holders.held_optimizers(value):
            options.note(optimizer, is_rollback)


def _extensions() -> list[type]:
    return [*subclasses_of(torch.optim.Optimizer), *filter(tensors.is_wrapper_class, subclasses_of(torch.Tensor))]


ADAPTER = Adapter(
    tensors.ARRAYS,
    values.open,
    _stateful,
    values.REBUILD,
    {SUBCLASS: subclasses.RECIPE},
    wrappers.named_parameters,
    _extensions,
    _note_built,
)
