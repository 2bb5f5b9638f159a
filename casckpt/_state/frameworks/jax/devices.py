"""Moves JAX arrays between their devices and the host."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from casckpt._format.contents import CHUNK_SIZE, Buffer, Tensor
from casckpt._state.adapter import FetchedSource, Later, LiveSource
from casckpt._state.boxes import Box, Shape
from casckpt._state.frameworks.numpy import ArraySource
from casckpt._state.tensor_reader import TensorReader

_HOST_PLATFORMS = ("cpu",)
_STAGED_WINDOW = 32 << 20


@contextlib.contextmanager
def _outside_training() -> Iterator[None]:
    """Lifts the thread's mesh, under which no program may run on a single device, and its guard on transfers."""
    with jax.set_mesh(None) if hasattr(jax, "set_mesh") else contextlib.nullcontext(), jax.transfer_guard("allow"):
        yield


class _HostSource(LiveSource):
    """A shard on the CPU, which numpy sees without a copy once it has been computed."""

    __slots__ = ("_shard",)

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def __call__(self, offset: int, size: int) -> Buffer:
        return ArraySource(np.asarray(self._shard))(offset, size)

    def copy(self, offset: int, out: np.ndarray) -> None:
        ArraySource(np.asarray(self._shard)).copy(offset, out)


class _DeviceSource(LiveSource):
    """A shard on an accelerator, for any thread. A large one is read through a window, which bounds the memory used.

    The window has one shape and its position is an argument, so one compiled program serves all of the shard.
    """

    __slots__ = ("_shard",)

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def __call__(self, offset: int, size: int) -> Buffer:
        out = np.empty(size, np.uint8)
        self._read(offset, out, CHUNK_SIZE)
        return out.data

    def copy(self, offset: int, out: np.ndarray) -> None:
        self._read(offset, out, _STAGED_WINDOW)

    def _read(self, offset: int, out: np.ndarray, window_bytes: int) -> None:
        shard, itemsize = self._shard, self._shard.dtype.itemsize
        whole, window = Box.whole(shard.shape), _window(shard.shape, window_bytes // itemsize)
        with _outside_training():
            while len(out):
                index = map(int, np.unravel_index(offset // itemsize, shard.shape))
                start = tuple(min(at, size - span) for at, size, span in zip(index, shard.shape, window, strict=True))
                part = _alias(shard) if window == shard.shape else _slice(shard, start, window)
                skipped = offset - whole.position(start) * itemsize
                count = min(len(out), part.nbytes - skipped)
                ArraySource(np.asarray(part)).copy(skipped, out[:count])
                offset, out = offset + count, out[count:]


def _window(shape: Shape, count: int) -> Shape:
    """Returns a shape whose elements are adjacent in C order, and that holds `count` of them from anywhere in a row."""
    for axis, size in enumerate(shape):
        row = math.prod(shape[axis + 1 :])
        if row <= count:
            return (*(1,) * axis, min(size, count // row + 2), *shape[axis + 1 :])
    return shape


@functools.partial(jax.jit, static_argnums=2)
def _slice(shard: Any, start: Shape, window: Shape) -> Any:
    return jax.lax.dynamic_slice(shard, start, window)


def _alias(shard: Any) -> Any:
    """Returns another array on the same memory. JAX keeps an array's host copy for as long as that array lives."""
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


def source(shard: Any) -> LiveSource:
    """Returns the reader for an array that lies on one device."""
    (device,) = shard.devices()
    if device.platform in _HOST_PLATFORMS:
        return _HostSource(shard)
    if shard.sharding.memory_kind in (None, "device"):
        return _DeviceSource(shard)
    # An accelerator keeps this one in host memory. Slicing would move it to the device, so it is read whole.
    fetch = _outside_training()(lambda: ArraySource(np.asarray(_alias(shard))))
    return FetchedSource(shard.sharding, shard.nbytes, fetch)


def box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    """Returns the box that a shard's index selects."""
    spans = [range(*part.indices(size)) for part, size in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _keyed(array: Any, saved: Tensor) -> Any:
    return jax.random.wrap_key_data(array, impl=str(saved.meta["impl"])) if saved.kind == "jax.key" else array


def _from_whole(saved: Tensor, values: np.ndarray, sharding: Any = None) -> Any:
    """Makes an array from all its values, as a typed key or with a weak type if it was saved so."""
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        return values  # With 64-bit types switched off, JAX would narrow it.
    if saved.meta.get("weak") and jax.numpy.result_type(zero := values.dtype.type(0).item()) == values.dtype:
        # A Python number makes a weakly typed array, and an update keeps that type.
        return jax.jit(lambda x: jax.numpy.full(x.shape, zero).at[...].set(x), out_shardings=sharding)(values)
    return _keyed(jax.device_put(values, sharding), saved)


def on_cpu(saved: Tensor, values: np.ndarray) -> Any:
    """Makes an array on the CPU, as `load` gives it."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        # JAX_PLATFORMS leaves the CPU out. A checkpoint may not fit on the accelerator, so only what numpy cannot
        # stand in for goes there.
        if saved.kind != "jax.key" and not saved.meta.get("weak"):
            return values
        cpu = None
    with _outside_training(), jax.default_device(cpu):
        return _from_whole(saved, values)


def _sharding_of(template: Any) -> Any:
    """Returns the template's sharding, or None if it is not bound to any devices."""
    sharding = template.sharding
    mesh = getattr(sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        # `jax.eval_shape` gives these under `jax.set_mesh`, whose mesh has the devices.
        current = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
        if current is None or current.empty or current.abstract_mesh != mesh:
            return None
        return jax.sharding.NamedSharding(current, sharding.spec, memory_kind=sharding.memory_kind)
    return sharding if getattr(template, "committed", True) else None


def place(template: Any, saved: Tensor, reader: TensorReader) -> Later:
    """Plans a new array with the template's sharding."""
    sharding, shape = _sharding_of(template), tuple(template.shape)
    if sharding is None or saved.meta.get("weak"):
        whole = reader.want(saved)
        return _outside_training()(lambda: _from_whole(saved, whole(), sharding))
    # A key's data has dimensions of its own, after those that are sharded.
    inner = (slice(None),) * (len(saved.shape) - len(shape))
    parts = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        target = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        parts[target] = reader.want(saved, box_of((*index, *inner), saved.shape))

    @_outside_training()
    def make() -> Any:
        shards = [_keyed(jax.device_put(take(), target), saved) for target, take in parts.items()]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return make
