"""The part of a DTensor that this rank holds."""

import importlib
import sys
from typing import TYPE_CHECKING, TypeGuard

import torch

from casckpt._state.adapter import Unsupported
from casckpt._state.boxes import Box

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

ORDINARY = (torch.Tensor, torch.nn.Parameter)
_PACKAGE = "torch.distributed.tensor" if torch.__version__ >= "2.5" else "torch.distributed._tensor"


def is_distributed(tensor: object) -> TypeGuard["DTensor"]:
    if type(tensor) in ORDINARY:
        return False
    module = sys.modules.get(_PACKAGE)
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_box(tensor: "DTensor") -> Box:
    if any(each.is_partial() for each in tensor.placements):
        raise Unsupported("this DTensor holds partial sums. Call .redistribute() on it first")
    if tensor.device_mesh.get_coordinate() is None:
        return Box.whole((0,) * tensor.ndim)
    utils = importlib.import_module(f"{_PACKAGE}._utils")
    shape, start = utils.compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    if 0 not in shape and tuple(shape) != tuple(local_part(tensor).shape):
        raise Unsupported("this DTensor's shards are not cut as its placements say. Use .full_tensor()")
    return Box(tuple(start), tuple(shape))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        local = tensor.to_local().detach()
    return local.wait() if hasattr(local, "wait") else local
