"""torch's small values, and its sparse and quantized tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from casckpt._format.contents import Tree
from casckpt._state.adapter import Opened, Unsupported
from casckpt._state.frameworks.torch import subclasses
from casckpt._state.frameworks.torch.dtensors import local_part
from casckpt._state.frameworks.torch.tensors import DTYPES, SPARSE_PARTS, is_wrapper, short_name


def open(value: object) -> Opened | None:
    """Opens a size, dtype, device or quantization scheme, or a tensor that is not dense."""
    if isinstance(value, torch.Size):
        return _opened("torch.Size", tuple(value))
    if isinstance(value, torch.dtype | torch.device | torch.qscheme):
        return _opened(f"torch.{type(value).__name__}", short_name(value))
    if not isinstance(value, torch.Tensor):
        return None
    if is_wrapper(local_part(value)):
        return subclasses.open(value)
    if value.is_quantized:
        return _opened("torch.quantized", _quantized_parts(value), functools.partial(_refill, value))
    layout = short_name(value.layout)
    parts = {name.lstrip("_"): getattr(value.detach(), name)() for name in SPARSE_PARTS[layout]}
    parts |= {"layout": layout, "shape": tuple(value.shape), "coalesced": value.is_sparse and value.is_coalesced()}
    return _opened("torch.sparse", parts, functools.partial(_refill, value))


def _opened(kind: str, inner: object, refill: Callable[[Any], object] | None = None) -> Opened:
    return Opened(kind, inner, lambda restored: REBUILD[kind](restored, None), refill=refill)


def _refill(template: torch.Tensor, made: object) -> object:
    """Copies a whole restored tensor into a sparse or quantized one, unless it is of another form."""

    def form(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.layout, tensor.dtype, tensor.shape, tensor.is_quantized and tensor.qscheme()

    if not isinstance(made, torch.Tensor) or form(made) != form(template):
        return made
    with torch.no_grad():
        made = made.to(template.device)
        if not template.is_quantized and not template.is_sparse:
            template.resize_as_sparse_(made)  # The compressed layouts copy only among equal numbers of elements.
        return template.copy_(made)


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
    arguments = [*(parts[name.lstrip("_")] for name in SPARSE_PARTS[layout]), parts["shape"]]
    # Unchecked indices would let a stored file corrupt memory.
    try:
        if layout == "sparse_coo":
            return torch.sparse_coo_tensor(*arguments, is_coalesced=parts["coalesced"], check_invariants=True)
        return torch.sparse_compressed_tensor(*arguments, layout=getattr(torch, layout), check_invariants=True)
    except RuntimeError as error:
        if "allocate" in str(error):
            raise
        raise ValueError(str(error)) from None


def _generator(state: torch.Tensor, device: Tree) -> torch.Generator:
    return torch.Generator(str(device)).set_state(state)


_QSCHEMES = {short_name(each): each for each in vars(torch).values() if type(each) is torch.qscheme}
REBUILD: dict[str, Callable[[Any, Tree], Any]] = {
    "torch.Size": lambda value, meta: torch.Size(value),
    "torch.dtype": lambda value, meta: DTYPES[value],
    "torch.device": lambda value, meta: torch.device(value),
    "torch.qscheme": lambda value, meta: _QSCHEMES[value],
    "torch.quantized": _quantized,
    "torch.sparse": _sparse,
    "torch.Generator": _generator,
}
