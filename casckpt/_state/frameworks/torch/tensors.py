"""torch's dense tensors. See `adapter.Arrays`."""

import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from casckpt._format.contents import Blob, Piece, Tensor
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._state.adapter import SHARDED, Later, Unsupported
from casckpt._state.boxes import Shape
from casckpt._state.frameworks.torch import devices
from casckpt._state.frameworks.torch.dtensors import ORDINARY, is_distributed, local_box, local_part
from casckpt._state.tensor_reader import TensorReader, flat_bytes

TYPES: tuple[type, ...] = (torch.Tensor,)

DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if type(each) is torch.dtype}
_STORABLE = {dtype: name for name, dtype in DTYPES.items() if name in ITEM_SIZES}
SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}

_WORTH_ADOPTING = 1 << 16


def _dtype_name(tensor: torch.Tensor) -> str:
    if tensor.dtype not in _STORABLE:
        raise Unsupported(f"tensors of {tensor.dtype} cannot be stored. Save a .view() of it as an integer type")
    return _STORABLE[tensor.dtype]


def _check_has_values(tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise Unsupported("a tensor on the meta device has no values. Give it some, as with module.to_empty()")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise Unsupported("nested and MKL-DNN tensors cannot be stored. Use .unbind() or .to_dense()")
    if type(tensor) in ORDINARY:
        return
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("a lazy parameter has no values yet. Run the module once first")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(tensor, "local_shards"):
        raise Unsupported(f"a {type(tensor).__name__} does not hold its own values. Convert it to a plain tensor")


def _blob(tensor: torch.Tensor, name: str) -> Blob:
    _check_has_values(tensor)
    size = tensor.nbytes
    if size and (tensor.is_cpu or tensor.is_cuda) and not tensor.untyped_storage().nbytes():
        raise Unsupported("this tensor's memory has been freed, as FSDP does. Save its module instead")
    return Blob(name, _dtype_name(tensor), size, devices.source(tensor))


def identity(tensor: Any) -> Hashable:
    # By memory, since `state_dict` gives tied weights as separate objects.
    local = local_part(tensor)
    if type(local) not in ORDINARY or local.is_nested or local.is_mkldnn or not (address := local.data_ptr()):
        return id(tensor)
    flags = (local.is_conj(), local.is_neg(), tensor.requires_grad, local is tensor)
    return (address, local.device, local.dtype, local.shape, local.stride(), *flags)


def describe(tensor: Any, name: str, alone: bool) -> Tensor:
    if is_distributed(tensor):
        described = _describe_shard(tensor, name, alone)
    else:
        blob = _blob(tensor, name)
        described = Tensor.whole("torch", tuple(tensor.shape), blob)
    if tensor.requires_grad:
        described.meta["requires_grad"] = True
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
        described.meta["parameter"] = True
    return described


def _describe_shard(tensor: Any, name: str, alone: bool) -> Tensor:
    box, place = local_box(tensor), tensor.device_mesh.get_coordinate()
    if alone and box.size != tensor.numel():
        raise Unsupported("other ranks hold parts of this DTensor. Save it on all, without group=None")
    first_replica = place is not None and not any(
        index and each.is_replicate() for index, each in zip(place, tensor.placements, strict=True)
    )
    pieces = []
    if box.size and (alone or first_replica):
        pieces.append(Piece(*box, _blob(local_part(tensor), f"{name}@{box.start}")))
    return Tensor(_dtype_name(tensor), tuple(tensor.shape), "torch", pieces, {SHARDED: True})


def signature(tensor: Any) -> tuple[str, Shape] | None:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    _check_has_values(local_part(tensor))
    return _dtype_name(tensor), tuple(tensor.shape)


def from_numpy(values: np.ndarray, dtype: str) -> torch.Tensor:
    if values.nbytes >= _WORTH_ADOPTING:
        return torch.from_numpy(flat_bytes(values)).view(DTYPES[dtype]).view(values.shape)
    # A small one moves to torch's own memory, which is aligned and can be resized.
    tensor = torch.empty(values.shape, dtype=DTYPES[dtype], device="cpu")
    ctypes.memmove(tensor.data_ptr(), values.tobytes(), tensor.nbytes)
    return tensor


def _with_flags(tensor: torch.Tensor, saved: Tensor) -> torch.Tensor:
    requires_grad = bool(saved.meta.get("requires_grad"))
    if saved.meta.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def revive(saved: Tensor, values: np.ndarray) -> Any:
    return _with_flags(from_numpy(values, saved.dtype), saved) if saved.dtype in DTYPES else values


def want_local(template: Any, saved: Tensor, reader: TensorReader) -> Later:
    take = reader.want(saved, local_box(template) if is_distributed(template) else None)
    return lambda: from_numpy(take(), saved.dtype)


def placement(template: Any) -> Hashable:
    return (template.device_mesh, template.placements) if is_distributed(template) else template.device


def like(template: Any, saved: Tensor, reader: TensorReader) -> Later:
    take = want_local(template, saved, reader)

    def make() -> torch.Tensor:
        return _with_flags(devices.placed_like(template, take()), saved)

    return make


def overwrite(target: Any, saved: Tensor, reader: TensorReader) -> Later:
    take = want_local(target, saved, reader)
    return lambda: devices.write(target, take())


def is_dense(tensor: Any) -> bool:
    if tensor.layout is torch.strided:
        return not tensor.is_quantized
    return short_name(tensor.layout) not in SPARSE_PARTS


def short_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")
