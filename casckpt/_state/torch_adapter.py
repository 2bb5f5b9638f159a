"""torch's tensors and small values. See `adapter.Adapter`."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from casckpt._format.contents import Blob, Buffer, Piece, Tensor, Tree
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._state.adapter import SHARDED, Later, Live, Opened, Source, Unsupported
from casckpt._state.boxes import Box, Shape
from casckpt._state.reader import Reader, flat_bytes

ARRAYS = (torch.Tensor,)

_DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if type(each) is torch.dtype}
_STORABLE = {dtype: name for name, dtype in _DTYPES.items() if name in ITEM_SIZES}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_WORTH_ADOPTING = 1 << 16
_SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}


class _FlatSource(Source):
    """Read by address: `Tensor.numpy()` would forbid resizing the tensor's storage for good."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    @property
    def __array_interface__(self) -> dict[str, Any]:
        address = self._tensor.data_ptr()
        return {"version": 3, "typestr": "|u1", "shape": (self._tensor.nbytes,), "data": (address, True)}

    def __call__(self, offset: int, size: int) -> Buffer:
        return np.asarray(self)[offset : offset + size].data if size else b""

    def copy(self, offset: int, out: np.ndarray) -> None:
        out[:] = np.asarray(self)[offset : offset + len(out)]


class _CopiedSource(Source):
    """A tensor on a device, or one whose memory does not hold its values in order."""

    __slots__ = ("_stream", "_tensor", "device", "wants_pinned")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        self.device = None if tensor.is_cpu else tensor.device
        self.wants_pinned = tensor.is_cuda
        # A copy made by another thread must still queue behind the training step.
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def copy(self, offset: int, out: np.ndarray) -> None:
        if not len(out):
            return
        tensor = self._tensor
        rest = torch.from_numpy(out).view(tensor.dtype)
        first = offset // tensor.itemsize
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            for box in Box.whole(tuple(tensor.shape)).run(first, first + len(rest)):
                part = tensor[box.slices()].resolve_conj().resolve_neg()
                rest[: box.size].view(box.shape).copy_(part, non_blocking=tensor.is_cuda)
                rest = rest[box.size :]

    def finish(self) -> None:
        if self._stream:
            self._stream.synchronize()


def pin(memory: np.ndarray) -> Callable[[], Any] | None:
    """Page-locks `memory` if the driver allows, and returns what undoes that.

    torch's own pinned allocator would round the size up to a power of two.
    """
    runtime, address = torch.cuda.cudart(), memory.ctypes.data
    portable = 1
    if int(runtime.cudaHostRegister(address, memory.nbytes, portable)) == 0:
        return lambda: runtime.cudaHostUnregister(address)
    # The next kernel launch reports the failure and clears it. That must not be one of the user's.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")
    return None


def is_distributed(tensor: Any) -> bool:
    if type(tensor) in _ORDINARY:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def _local_box(tensor: Any) -> Box:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(each.is_partial() for each in tensor.placements):
        raise Unsupported("this DTensor holds partial sums. Call .redistribute() on it first")
    if tensor.device_mesh.get_coordinate() is None:
        return Box.whole((0,) * tensor.ndim)
    shape, start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    if 0 not in shape and tuple(shape) != tuple(_local(tensor).shape):
        raise Unsupported("this DTensor's shards are not cut as its placements say. Use .full_tensor()")
    return Box(tuple(start), tuple(shape))


def _local(tensor: Any) -> torch.Tensor:
    if not is_distributed(tensor):
        return tensor
    local = tensor.detach().to_local()
    return local.wait() if hasattr(local, "wait") else local


def _dtype_name(tensor: torch.Tensor) -> str:
    if tensor.dtype not in _STORABLE:
        raise Unsupported(f"tensors of {tensor.dtype} cannot be stored. Save a .view() of it as an integer type")
    return _STORABLE[tensor.dtype]


def _check_has_values(tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise Unsupported("a tensor on the meta device has no values. Give it some, as with module.to_empty()")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise Unsupported("nested and MKL-DNN tensors cannot be stored. Use .unbind() or .to_dense()")
    if type(tensor) in _ORDINARY:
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
    flat = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return Blob(name, _dtype_name(tensor), size, _FlatSource(tensor) if flat else _CopiedSource(tensor))


def identity(tensor: Any) -> Hashable:
    # By memory, since `state_dict` gives tied weights as separate objects.
    local = _local(tensor)
    if type(local) not in _ORDINARY or local.is_nested or local.is_mkldnn or not (address := local.data_ptr()):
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
    box, place = _local_box(tensor), tensor.device_mesh.get_coordinate()
    if alone and box.size != tensor.numel():
        raise Unsupported("other ranks hold parts of this DTensor. Save it on all, without group=None")
    first_replica = place is not None and not any(
        index and each.is_replicate() for index, each in zip(place, tensor.placements, strict=True)
    )
    pieces = []
    if box.size and (alone or first_replica):
        pieces.append(Piece(*box, _blob(_local(tensor), f"{name}@{box.start}")))
    return Tensor(_dtype_name(tensor), tuple(tensor.shape), "torch", pieces, {SHARDED: True})


def signature(tensor: Any) -> tuple[str, Shape] | None:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    _check_has_values(_local(tensor))
    return _dtype_name(tensor), tuple(tensor.shape)


def from_numpy(values: np.ndarray, dtype: str) -> torch.Tensor:
    if values.nbytes >= _WORTH_ADOPTING:
        return torch.from_numpy(flat_bytes(values)).view(_DTYPES[dtype]).view(values.shape)
    # A small one moves to torch's own memory, which is aligned and can be resized.
    tensor = torch.empty(values.shape, dtype=_DTYPES[dtype], device="cpu")
    ctypes.memmove(tensor.data_ptr(), values.tobytes(), tensor.nbytes)
    return tensor


def _with_flags(tensor: torch.Tensor, saved: Tensor) -> torch.Tensor:
    requires_grad = bool(saved.meta.get("requires_grad"))
    if saved.meta.get("parameter"):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def revive(saved: Tensor, values: np.ndarray) -> Any:
    return _with_flags(from_numpy(values, saved.dtype), saved) if saved.dtype in _DTYPES else values


def want_local(template: Any, saved: Tensor, reader: Reader) -> Later:
    take = reader.want(saved, _local_box(template) if is_distributed(template) else None)
    return lambda: from_numpy(take(), saved.dtype)


def placement(template: Any) -> Hashable:
    return (template.device_mesh, template.placements) if is_distributed(template) else template.device


def like(template: Any, saved: Tensor, reader: Reader) -> Later:
    take = want_local(template, saved, reader)

    def make() -> torch.Tensor:
        model, values = _local(template), take()
        if not values.numel() and model is not template:
            values = model.new_empty(model.shape, dtype=values.dtype)
        elif not (model.is_cpu and model.is_contiguous()):
            # Strides too: fused optimizers need moments laid out like their parameters.
            values = torch.empty_like(model, dtype=values.dtype).copy_(values)
        if model is not template:
            values = type(template).from_local(
                values,
                template.device_mesh,
                template.placements,
                shape=template.shape,
                stride=template.stride(),
            )
        return _with_flags(values, saved)

    return make


def write(target: Any, values: torch.Tensor) -> Any:
    """Copies this rank's part of a tensor into `target`, and returns that."""
    local = _local(target).detach()
    if values.numel():
        with torch.inference_mode() if local.is_inference() else contextlib.nullcontext():
            local.copy_(values)
    return target


def overwrite(target: Any, saved: Tensor, reader: Reader) -> Later:
    take = want_local(target, saved, reader)
    return lambda: write(target, take())


def is_dense(tensor: Any) -> bool:
    if tensor.layout is torch.strided:
        return not tensor.is_quantized
    return _short(tensor.layout) not in _SPARSE_PARTS


def _short(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def open(value: Any) -> Opened | None:
    kind: str
    inner: Any
    if isinstance(value, torch.Size):
        kind, inner = "torch.Size", tuple(value)
    elif isinstance(value, torch.dtype | torch.device | torch.qscheme):
        kind, inner = f"torch.{type(value).__name__}", _short(value)
    elif not isinstance(value, torch.Tensor):
        return None
    elif value.is_quantized:
        kind, inner = "torch.quantized", _quantized_parts(value)
    else:
        layout = _short(value.layout)
        inner = {name.lstrip("_"): getattr(value.detach(), name)() for name in _SPARSE_PARTS[layout]}
        coalesced = value.is_sparse and value.is_coalesced()
        kind, inner = (
            "torch.sparse",
            inner | {"layout": layout, "shape": tuple(value.shape), "coalesced": coalesced},
        )
    return Opened(kind, inner, lambda restored: REBUILD[kind](restored, None))


def _quantized_parts(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise Unsupported(f"tensors of {tensor.dtype} cannot be stored. Save its .dequantize()")
    parts = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return parts | {"scale": scale, "zero_point": zero_point, "axis": tensor.q_per_channel_axis()}


def _quantized(parts: dict[str, Any], meta: Tree) -> torch.Tensor:
    values, scale, zero_point = parts["values"], parts["scale"], parts["zero_point"]
    if "axis" not in parts:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)
    if not scale.shape == zero_point.shape == (values.shape[parts["axis"]],):
        raise ValueError("a quantized tensor needs one scale for each channel")
    return torch._make_per_channel_quantized_tensor(values, scale, zero_point, parts["axis"])


def _sparse(parts: dict[str, Any], meta: Tree) -> torch.Tensor:
    layout = parts["layout"]
    arguments = [*(parts[name.lstrip("_")] for name in _SPARSE_PARTS[layout]), parts["shape"]]
    # Unchecked indices would let a stored file corrupt memory.
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(*arguments, is_coalesced=parts["coalesced"], check_invariants=True)
    return torch.sparse_compressed_tensor(*arguments, layout=getattr(torch, layout), check_invariants=True)


_QSCHEMES = {_short(each): each for each in vars(torch).values() if type(each) is torch.qscheme}
REBUILD: dict[str, Callable[[Any, Tree], Any]] = {
    "torch.Size": lambda value, meta: torch.Size(value),
    "torch.dtype": lambda value, meta: _DTYPES[value],
    "torch.device": lambda value, meta: torch.device(value),
    "torch.qscheme": lambda value, meta: _QSCHEMES[value],
    "torch.quantized": _quantized,
    "torch.sparse": _sparse,
}


def live(value: Any) -> Live | None:
    from casckpt._state import torch_objects

    return torch_objects.live(value)
