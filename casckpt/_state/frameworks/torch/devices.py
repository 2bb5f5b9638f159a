"""Moves tensors between their devices and the host.

torch keeps a current device and stream for each thread. A new thread starts on GPU 0, where its first call opens a
context of several hundred megabytes, and MPS is not safe for threads at all. So a tensor on a device is only ever
touched by the thread that saves it, and every call names that tensor's device.
"""

import contextlib
import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from casckpt._format.contents import Buffer
from casckpt._state.adapter import FetchedSource, LiveSource
from casckpt._state.boxes import Box
from casckpt._state.checksums import COLUMNS, ROW_SIZE
from casckpt._state.frameworks.torch.dtensors import is_distributed, local_part

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
# Up to this size, a copy by way of `bytes` is faster than making an array.
_LARGEST_COPIED_TWICE = 8 << 10


class _FlatSource(LiveSource):
    """A contiguous host tensor. It is read by address, as `Tensor.numpy()` would forbid resizing it for good."""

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
        if len(out) <= _LARGEST_COPIED_TWICE:
            out.data[:] = ctypes.string_at(self._tensor.data_ptr() + offset, len(out))
        else:
            out[:] = np.asarray(self)[offset : offset + len(out)]


class _CopiedSource(LiveSource):
    """A tensor on a device, or one whose memory does not hold its values in order."""

    __slots__ = ("_tensor", "device")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        self.device = None if tensor.is_cpu else tensor.device

    def copy(self, offset: int, out: np.ndarray) -> None:
        _gather(self._tensor, offset, out)


class _CudaSource(_CopiedSource):
    """A tensor on a GPU. Its copies queue on the device's current stream, behind the training step."""

    __slots__ = ()
    wants_pinned = True

    def copy(self, offset: int, out: np.ndarray) -> None:
        _gather(self._tensor, offset, out, non_blocking=True)

    def finish(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def column_sums(self) -> bytes:
        """Gives `checksum` the sums of the whole rows, and then the bytes that are left. Only these leave the GPU."""
        data = self._tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        if data.storage_offset() % torch.int64.itemsize:
            data = data.clone()
        end = len(data) - len(data) % ROW_SIZE
        sums = data[:end].view(torch.int64).view(-1, COLUMNS).sum(dim=0)
        return torch.cat([sums.view(torch.uint8), data[end:]]).cpu().numpy().tobytes()

    def pin(self, memory: np.ndarray) -> Callable[[], None] | None:
        # torch's own pinned allocator would round the size up to a power of two, and never give it back.
        device = self.device

        def unpin() -> None:
            # After a fatal CUDA error every call raises, and the pages are no longer locked anyway.
            with contextlib.suppress(RuntimeError), torch.cuda.device(device):
                torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)

        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, _FOR_ALL_DEVICES)) == 0:
                return unpin
            # The next kernel launch reports the failure and clears it. That must not be one of the user's.
            with contextlib.suppress(RuntimeError):
                self._tensor.new_ones(1)
        return None


def _gather(tensor: torch.Tensor, offset: int, out: np.ndarray, non_blocking: bool = False) -> None:
    """Fills `out` with the tensor's bytes in C order, from `offset` on."""
    if not len(out):
        return
    rest = torch.from_numpy(out).view(tensor.dtype)
    first = offset // tensor.itemsize
    for box in Box.whole(tuple(tensor.shape)).run(first, first + len(rest)):
        part = tensor[box.slices()].resolve_conj().resolve_neg()
        rest[: box.size].view(box.shape).copy_(part, non_blocking=non_blocking)
        rest = rest[box.size :]


def source(tensor: torch.Tensor) -> LiveSource:
    """Returns the reader for a tensor's bytes."""
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return _FlatSource(tensor)
    if tensor.device.type in ("xla", "lazy"):  # Each slice would compile a program.
        detached = tensor.detach()
        return FetchedSource(tensor.device, tensor.nbytes, lambda: _CopiedSource(detached.cpu()))
    return _CudaSource(tensor) if tensor.device.type == "cuda" else _CopiedSource(tensor)


def placed_like(template: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of a tensor, moved to the device of `template` and sharded like it."""
    model = local_part(template)
    if not values.numel() and model is not template:
        values = model.new_empty(model.shape, dtype=values.dtype)
    elif not (model.is_cpu and model.is_contiguous()):
        # Strides too: fused optimizers need moments laid out like their parameters.
        values = torch.empty_like(model, dtype=values.dtype).copy_(values)
    return sharded_like(template, values) if is_distributed(template) else values


def sharded_like(template: "DTensor", local: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor that is placed like `template`, around this rank's `local`."""
    return _on_mesh(template, local, placements=template.placements, shape=template.shape, stride=template.stride())


def replicated_like(template: "DTensor", values: torch.Tensor) -> torch.Tensor:
    """Returns a whole tensor as a DTensor that every rank of the template's mesh has."""
    return _on_mesh(template, values.to(local_part(template).device))


def _on_mesh(template: "DTensor", local: torch.Tensor, **layout: Any) -> torch.Tensor:
    """Returns a DTensor around `local`, which stays where it is.

    `from_local` moves all but meta tensors to the mesh's device, which would undo FSDP's CPU offload.
    """
    kind = type(template)
    # Not `empty_like`, which a quantized `local` may lack.
    stand_in = torch.empty_strided(local.shape, local.stride(), dtype=local.dtype, device="meta")
    empty = kind.from_local(stand_in, template.device_mesh, run_check=False, **layout)
    return kind(local, empty._spec, requires_grad=False)


def write(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Copies this rank's part of a tensor into `target`, and returns that."""
    local = local_part(target)
    if not values.numel():
        return target
    if local.is_inference():
        with torch.inference_mode():
            local.copy_(values)
    else:
        (local.detach() if local.requires_grad else local).copy_(values)
    return target
