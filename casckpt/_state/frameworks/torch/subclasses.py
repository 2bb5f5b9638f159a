"""Tensor subclasses that keep their values in other tensors, as quantized weights and moments do."""

from collections.abc import Mapping
from typing import Any

import torch

from casckpt._format.contents import Tree
from casckpt._state.adapter import SHARD, SUBCLASS, Opened, Recipe
from casckpt._state.classes import fields_of, with_fields
from casckpt._state.frameworks.torch import devices
from casckpt._state.frameworks.torch.dtensors import is_distributed, local_part, place_of
from casckpt._state.frameworks.torch.tensors import DTYPES, is_wrapper_class, short_name


def _make(kind: type[torch.Tensor], fields: Mapping[str, object], meta: Mapping[str, Any]) -> torch.Tensor:
    """Makes a tensor of the subclass from its fields, without running any of its code."""
    # `__tensor_unflatten__` would run the constructor of a class that the checkpoint chose, on its arguments.
    inner = next(field for field in fields.values() if isinstance(field, torch.Tensor))
    made = torch.Tensor._make_wrapper_subclass(
        kind,
        meta["shape"],
        strides=meta["strides"],
        dtype=DTYPES[meta["dtype"]],
        device=inner.device,
        requires_grad=meta["requires_grad"],
    )
    with_fields(made, fields)
    return made


RECIPE = Recipe(lambda kind: is_wrapper_class(kind) and not hasattr(kind, "__del__"), _make, needs_class=True)


def open(tensor: torch.Tensor) -> Opened:
    """Opens a tensor subclass as its fields, or a DTensor over one as this rank's local tensor."""
    if is_distributed(tensor):
        return Opened(
            SHARD,
            {"local": local_part(tensor)},
            lambda inner: devices.sharded_like(tensor, inner["local"]),
            place_of(tensor),
            has_fixed_keys=True,
            update=lambda inner: tensor,
        )
    flatten = getattr(tensor, "__tensor_flatten__")  # noqa: B009
    # Its other attributes go along, since they include what the constructor worked out.
    fields = {name: getattr(tensor, name) for name in flatten()[0]} | fields_of(tensor)
    meta: dict[str, Tree] = {
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
        "dtype": short_name(tensor.dtype),
        "requires_grad": tensor.requires_grad,
    }
    return Opened(
        SUBCLASS,
        fields,
        lambda inner: _make(type(tensor), inner, meta),
        meta,
        recipe=RECIPE,
        update=lambda inner: with_fields(tensor, inner),
    )
