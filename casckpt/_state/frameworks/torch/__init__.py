"""torch's tensors, values and stateful objects."""

import functools
from typing import Any

import torch

from casckpt._state.adapter import SUBCLASS, Adapter, Live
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
)


def _live(value: object) -> Live | None:
    if isinstance(value, torch.nn.Module):
        return modules.live(value)
    if isinstance(value, torch.optim.Optimizer):
        return optimizers.live(value)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return schedulers.live(value)
    if isinstance(value, torch.Generator):
        return Live("torch.Generator", value.get_state, value.set_state, value.device.type)
    if (
        isinstance(value, torch.utils.data.DataLoader)
        and hasattr(value, "state_dict")
        and hasattr(value, "load_state_dict")
    ):
        return Live("loader", value.state_dict, functools.partial(_restore_loader, value))
    return holders.live(value)


def _restore_loader(loader: Any, state: Any) -> None:
    loader.load_state_dict(state)
    # This starts its iterator, which draws a seed. An unbroken run makes no such draw, so it has to
    # happen before the generators are restored, not in the training loop.
    loader.state_dict()


def note_built(value: object, is_rollback: bool) -> None:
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
    tensors,
    values.open,
    _live,
    values.REBUILD,
    {SUBCLASS: subclasses.RECIPE},
    modules.named_parameters,
    _extensions,
    note_built,
)
