"""Moves tensors between their devices and the host."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from casckpt._format.contents import Buffer
from casckpt._state.adapter import Source
from casckpt._state.boxes import Box
from casckpt._state.frameworks.torch.dtensors import local_part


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


def source(tensor: torch.Tensor) -> Source:
    flat = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return _FlatSource(tensor) if flat else _CopiedSource(tensor)


def placed_like(template: Any, values: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, moved to the device of `template` and sharded like it."""
    model = local_part(template)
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
    return values


def replicated_like(template: Any, values: torch.Tensor) -> torch.Tensor:
    """A whole tensor, on every rank of the mesh of the DTensor `template`."""
    return type(template).from_local(values, template.device_mesh)


def write(target: Any, values: torch.Tensor) -> Any:
    """Copies this rank's part of a tensor into `target`, and returns that."""
    local = local_part(target).detach()
    if values.numel():
        with torch.inference_mode() if local.is_inference() else contextlib.nullcontext():
            local.copy_(values)
    return target
