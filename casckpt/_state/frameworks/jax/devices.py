"""Moves JAX arrays between their devices and the host."""

from typing import Any

import jax
import numpy as np

from casckpt._format.contents import Buffer, Tensor
from casckpt._state.adapter import Later, Source
from casckpt._state.boxes import Box, Shape
from casckpt._state.frameworks.numpy.arrays import ArraySource, gather
from casckpt._state.tensor_reader import TensorReader


class _HostSource(Source):
    """A shard on the CPU, which numpy sees without a copy once it has been computed."""

    __slots__ = ("_shard",)

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def __call__(self, offset: int, size: int) -> Buffer:
        return ArraySource(np.asarray(self._shard))(offset, size)

    def copy(self, offset: int, out: np.ndarray) -> None:
        ArraySource(np.asarray(self._shard)).copy(offset, out)


class _DeviceSource(Source):
    """Read in slices: JAX keeps the host copy of a whole array for as long as the array lives."""

    __slots__ = ("_shard",)

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def copy(self, offset: int, out: np.ndarray) -> None:
        gather(self._shard, offset, out)


def source(shard: Any) -> Source:
    return _HostSource(shard) if shard.device.platform == "cpu" else _DeviceSource(shard)


def box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*part.indices(size)) for part, size in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _keyed(array: Any, saved: Tensor) -> Any:
    return jax.random.wrap_key_data(array, impl=saved.meta["impl"]) if saved.kind == "jax.key" else array


def _from_whole(saved: Tensor, values: np.ndarray, sharding: Any = None) -> Any:
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        return values  # With 64-bit types switched off, JAX would narrow it.
    if saved.meta.get("weak") and jax.numpy.result_type(zero := values.dtype.type(0).item()) == values.dtype:
        # A Python number makes a weakly typed array, and an update keeps that type.
        return jax.jit(lambda x: jax.numpy.full(x.shape, zero).at[...].set(x), out_shardings=sharding)(values)
    return _keyed(jax.device_put(values, sharding), saved)


def on_cpu(saved: Tensor, values: np.ndarray) -> Any:
    with jax.default_device("cpu"):
        return _from_whole(saved, values)


def place(template: Any, saved: Tensor, reader: TensorReader) -> Later:
    """A new array with the template's sharding."""
    sharding, shape = template.sharding, tuple(template.shape)
    abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    if abstract or not getattr(template, "committed", True):
        sharding = None
    if sharding is None or saved.meta.get("weak"):
        whole = reader.want(saved)
        return lambda: _from_whole(saved, whole(), sharding)
    # A key's data has dimensions of its own, after those that are sharded.
    inner = (slice(None),) * (len(saved.shape) - len(shape))
    parts = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        target = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        parts[target] = reader.want(saved, box_of((*index, *inner), saved.shape))

    def make() -> Any:
        shards = [_keyed(jax.device_put(take(), target), saved) for target, take in parts.items()]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return make
