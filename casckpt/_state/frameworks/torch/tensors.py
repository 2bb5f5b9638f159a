"""Describes and restores torch's dense tensors. `adapter.Arrays` says what its functions are for."""

import ctypes
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np
import torch

from casckpt._format.contents import LiveBlob, LiveTensor, Piece, Tensor, Tree
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.merge import SHARDED
from casckpt._state.adapter import DEVICE, STRIDES, Arrays, Later, Unsupported, saved_strides
from casckpt._state.boxes import Box, Shape, outermost_first
from casckpt._state.frameworks.torch import devices
from casckpt._state.frameworks.torch.dtensors import ORDINARY, Tile, is_distributed, local_part, tiles
from casckpt._state.memory import flat_bytes
from casckpt._state.replicas import Original, Replica
from casckpt._state.tensor_reader import TensorReader

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if type(each) is torch.dtype}
_STORABLE = {dtype: name for name, dtype in DTYPES.items() if name in ITEM_SIZES}
SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}

_ALSO_IN_NUMPY = frozenset({"float64", "float32", "float16", "int64", "int32", "int8", "uint8"})
_WORTH_ADOPTING = 1 << 16
# A slice gets its gaps back only if the memory that it spans is at most this many times its own.
_WIDEST_SPAN = 64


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


def _blob(tensor: torch.Tensor, name: str) -> LiveBlob:
    _check_has_values(tensor)
    size = tensor.nbytes
    if size and (tensor.is_cpu or tensor.is_cuda) and not tensor.untyped_storage().nbytes():
        raise Unsupported("this tensor's memory has been freed, as FSDP does. Save its module instead")
    return LiveBlob(name, _dtype_name(tensor), size, devices.source(tensor))


def _identity(tensor: torch.Tensor) -> Hashable:
    # By memory, since `state_dict` gives tied weights as separate objects.
    local = tensor if type(tensor) in ORDINARY else local_part(tensor)
    if type(local) not in ORDINARY or local.is_nested or local.is_mkldnn or not (address := local.data_ptr()):
        return id(tensor)
    flags = (local.is_conj(), local.is_neg(), tensor.requires_grad, None if local is tensor else _placement(tensor))
    return (address, local.device, local.dtype, local.shape, local.stride(), *flags)


def _describe(tensor: torch.Tensor, name: str, alone: bool) -> LiveTensor:
    meta: dict[str, Tree] = {}
    if tensor.requires_grad:
        meta["requires_grad"] = True
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
        meta["parameter"] = True
    if is_distributed(tensor):
        pieces = _shard_pieces(tensor, name, alone)
        return Tensor(_dtype_name(tensor), tuple(tensor.shape), "torch", pieces, {SHARDED: True} | meta)
    blob = _blob(tensor, name)
    if not tensor.is_contiguous() and 0 not in tensor.stride():
        meta[STRIDES] = tensor.stride()
    if not tensor.is_cpu:
        meta[DEVICE] = tensor.device.type
    return Tensor.whole("torch", tuple(tensor.shape), blob, meta)


def _shard_pieces(tensor: "DTensor", name: str, alone: bool) -> tuple[Piece[LiveBlob], ...]:
    """Returns this rank's pieces of a DTensor, marked as replicas or originals if other ranks have them too."""
    held, local = tiles(tensor), local_part(tensor)
    if alone and sum(tile.box.size for tile in held) != tensor.numel():
        raise Unsupported("other ranks hold parts of this DTensor. Save it on all, without group=None")
    number, count = 0, 1  # This rank is replica `number` of `count`.
    place = tensor.device_mesh.get_coordinate() or ()
    for index, size, placement in zip(place, tensor.device_mesh.shape, tensor.placements, strict=False):
        if placement.is_replicate():
            number, count = number * size + index, count * size
    pieces: list[Piece[LiveBlob]] = []
    for box, within in held:
        blob = _blob(local if len(held) == 1 else local[within.slices()], f"{name}@{box.start}")
        if alone or count == 1:
            pieces.append(Piece(*box, blob))
        else:
            pieces.append(Replica(*box, blob, [number], count) if number else Original(*box, blob, count))
    return tuple(pieces)


def _signature(tensor: torch.Tensor) -> tuple[str, Shape] | None:
    if type(tensor) not in ORDINARY and torch.nn.parameter.is_lazy(tensor):
        return None
    _check_has_values(tensor if type(tensor) in ORDINARY else local_part(tensor))
    return _dtype_name(tensor), tuple(tensor.shape)


def _viewing(values: np.ndarray, dtype: str) -> torch.Tensor:
    if dtype in _ALSO_IN_NUMPY:
        return torch.from_numpy(values)
    return torch.from_numpy(flat_bytes(values)).view(DTYPES[dtype]).view(values.shape)


def from_numpy(values: np.ndarray, dtype: str) -> torch.Tensor:
    """Returns a tensor with these values. A large one takes over their memory."""
    if values.nbytes >= _WORTH_ADOPTING:
        return _viewing(values, dtype)
    # A small one moves to torch's own memory, which is aligned and can be resized.
    tensor = torch.empty(values.shape, dtype=DTYPES[dtype], device="cpu")
    ctypes.memmove(tensor.data_ptr(), values.tobytes(), tensor.nbytes)
    return tensor


def _with_flags(tensor: torch.Tensor, saved: Tensor) -> torch.Tensor:
    """Makes the tensor a `Parameter`, or has it require a gradient, if the saved one did."""
    requires_grad = bool(saved.meta.get("requires_grad"))
    if requires_grad and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError("a tensor of integers cannot require a gradient")
    if saved.meta.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _revive(saved: Tensor, values: np.ndarray) -> object:
    return _with_flags(from_numpy(values, saved.dtype), saved) if saved.dtype in DTYPES else values


def _arrange(array: object, saved: Tensor, to_device: bool, near: object) -> object:
    if not isinstance(array, torch.Tensor):
        return array
    tensor, kind = array.detach(), saved.meta.get(DEVICE)
    if to_device and isinstance(kind, str):
        if isinstance(near, torch.Tensor) and not near.is_meta:
            tensor = tensor.to(near.device)
        elif kind in ("cuda", "mps", "xpu") and hasattr(torch, kind) and getattr(torch, kind).is_available():
            tensor = tensor.to(kind)
    return _with_flags(_laid_out(tensor, saved), saved)


def _laid_out(tensor: torch.Tensor, saved: Tensor) -> torch.Tensor:
    """Gives a tensor its saved strides. They choose the kernels, and so the last bits of later results."""
    strides = saved_strides(saved)
    if not strides or not tensor.numel():
        return tensor
    order = outermost_first(strides)
    span = 1
    is_disjoint = True
    for dimension in reversed(order):
        is_disjoint &= tensor.shape[dimension] == 1 or strides[dimension] >= span
        span += (tensor.shape[dimension] - 1) * strides[dimension]
    if is_disjoint and span <= _WIDEST_SPAN * tensor.numel():
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


def _want_local(template: torch.Tensor, saved: Tensor, reader: TensorReader) -> Callable[[], torch.Tensor]:
    """Plans a host tensor with this rank's part of the values."""
    takes = [(tile, reader.want(saved, tile.box)) for tile in _tiles_of(template, saved)]
    if len(takes) == 1:
        return lambda: from_numpy(takes[0][1](), saved.dtype)

    def assemble() -> torch.Tensor:
        values = torch.empty(local_part(template).shape, dtype=DTYPES[saved.dtype], device="cpu")
        for tile, take in takes:
            values[tile.local.slices()] = _viewing(take(), saved.dtype)
        return values

    return assemble


def _tiles_of(template: torch.Tensor, saved: Tensor) -> tuple[Tile, ...]:
    if is_distributed(template):
        return tiles(template)
    whole = Box.whole(saved.shape)
    return (Tile(whole, whole),)


def _placement(template: torch.Tensor) -> Hashable:
    return (template.device_mesh, template.placements) if is_distributed(template) else template.device


def _like(template: torch.Tensor, saved: Tensor, reader: TensorReader) -> Later:
    if is_distributed(template):
        return laid_out_like(template, saved, reader)
    take = _want_local(template, saved, reader)
    return lambda: _with_flags(_laid_out(take().to(template.device), saved), saved)


def laid_out_like(template: torch.Tensor, saved: Tensor, reader: TensorReader, outgoing: object = None) -> Later:
    """Plans a tensor with the template's placement and strides. Short of memory, it reuses the tensor `outgoing`."""
    if type(outgoing) is torch.Tensor and type(template) in ORDINARY and not outgoing.is_meta:
        is_alike = _signature(outgoing) == (saved.dtype, saved.shape) and outgoing.stride() == template.stride()
        if is_alike and not outgoing.is_set_to(template):
            reuse = want_into(outgoing, saved, reader, must_write=False)
            return lambda: _with_flags(reuse() if reader.is_tight else devices.placed_like(template, reuse()), saved)
    take = _want_local(template, saved, reader)
    return lambda: _with_flags(devices.placed_like(template, take()), saved)


def want_into(
    target: torch.Tensor, saved: Tensor, reader: TensorReader, *, must_write: bool = True
) -> Callable[[], torch.Tensor]:
    """Plans writing the values into `target`. Unless it must, or memory is tight, the plan gives the values instead."""
    takes = [(tile, reader.want_slabs(saved, tile.box)) for tile in _tiles_of(target, saved)]

    def make() -> torch.Tensor:
        is_one_slab = len(takes) == 1 and not reader.is_tight
        for tile, take in takes:
            for slab, values in take():
                if is_one_slab and not must_write:
                    return from_numpy(values, saved.dtype)
                if values.size:
                    place = target if is_one_slab else local_part(target).detach()[tile.local.slices()][slab.slices()]
                    devices.write(place, _viewing(values, saved.dtype))
                del values  # Or it would still take memory while the next slab is read.
        return target

    return make


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that keeps its values in other tensors."""
    return is_wrapper_class(type(tensor)) and not tensor.is_nested


def is_wrapper_class(kind: type) -> bool:
    """Whether tensors of this class keep their values in other tensors."""
    if not issubclass(kind, torch.Tensor) or not hasattr(kind, "__tensor_flatten__"):
        return False
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is one grid of numbers, and not sparse, quantized or a wrapper around other tensors."""
    if tensor.layout is torch.strided:
        return not tensor.is_quantized and (type(tensor) in ORDINARY or not is_wrapper(local_part(tensor)))
    return short_name(tensor.layout) not in SPARSE_PARTS


def short_name(constant: object) -> str:
    """Returns the name of a dtype, layout or the like, without "torch."."""
    return str(constant).removeprefix("torch.")


ARRAYS = Arrays(
    (torch.Tensor,), _describe, _signature, _revive, _like, want_into, _arrange, is_dense, _identity, _placement
)
