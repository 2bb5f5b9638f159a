"""JAX's arrays and pytrees, and flax's nnx objects. See `adapter.Adapter`."""

import functools
import sys
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from casckpt._format.contents import Blob, Buffer, Piece, Tensor, Tree
from casckpt._state.adapter import SHARDED, Later, Live, Opened, Source, Unsupported
from casckpt._state.boxes import Box, Shape
from casckpt._state.numpy_adapter import ArraySource, dtype_name, gather
from casckpt._state.reader import Reader

ARRAYS = (jax.Array, jax.ShapeDtypeStruct)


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


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*part.indices(size)) for part, size in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def is_dense(array: Any) -> bool:
    return True


def identity(array: Any) -> Hashable:
    return id(array)


def describe(array: Any, name: str, alone: bool) -> Tensor:
    if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise Unsupported("an abstract array has no values. Save real arrays, outside jit")
    if array.is_deleted():
        raise Unsupported("this array was donated or deleted. Put the step's results back in the state")
    kind = "jax"
    meta: dict[str, Tree] = {}
    if _is_key(array):
        kind, meta["impl"] = "jax.key", str(jax.random.key_impl(array))
        array = jax.random.key_data(array)
    elif array.weak_type:
        meta["weak"] = True
    if not array.is_fully_addressable and not alone:
        meta[SHARDED] = True
    dtype, shape = dtype_name(array.dtype), array.shape
    if len(array.sharding.device_set) == 1:
        shards = {Box.whole(shape): array}
    else:
        wanted = (shard for shard in array.addressable_shards if SHARDED not in meta or not shard.replica_id)
        shards = {_box(shard.index, shape): shard.data for shard in wanted}
    if alone and sum(box.size for box in shards) != array.size:
        raise Unsupported("other processes hold parts of this array. Save it on all, without group=None")
    pieces = []
    for box, shard in shards.items():
        source = _HostSource(shard) if shard.device.platform == "cpu" else _DeviceSource(shard)
        label = name if box.shape == shape else f"{name}@{box.start}"
        pieces.append(Piece(*box, Blob(label, dtype, shard.nbytes, source)))
    return Tensor(dtype, shape, kind, pieces, meta)


def signature(array: Any) -> tuple[str, Shape] | None:
    if _is_key(array):
        array = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(array.shape, array.dtype))
    return dtype_name(array.dtype), tuple(array.shape)


def _keyed(array: Any, saved: Tensor) -> Any:
    return jax.random.wrap_key_data(array, impl=saved.meta["impl"]) if saved.kind == "jax.key" else array


def _from_whole(saved: Tensor, values: np.ndarray, sharding: Any = None) -> Any:
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        return values  # With 64-bit types switched off, JAX would narrow it.
    if saved.meta.get("weak") and jax.numpy.result_type(zero := values.dtype.type(0).item()) == values.dtype:
        # A Python number makes a weakly typed array, and an update keeps that type.
        return jax.jit(lambda x: jax.numpy.full(x.shape, zero).at[...].set(x), out_shardings=sharding)(values)
    return _keyed(jax.device_put(values, sharding), saved)


def revive(saved: Tensor, values: np.ndarray) -> Any:
    with jax.default_device("cpu"):
        return _from_whole(saved, values)


def placement(template: Any) -> Hashable:
    # Two arrays stay two, or donating both to one call would fail.
    return id(template)


def like(template: Any, saved: Tensor, reader: Reader) -> Later:
    if _is_key(template) != (saved.kind == "jax.key"):
        raise Unsupported("only one of it and the saved array is a typed key. Make both with jax.random.key")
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
        place = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        parts[place] = reader.want(saved, _box((*index, *inner), saved.shape))

    def make() -> Any:
        shards = [_keyed(jax.device_put(take(), place), saved) for place, take in parts.items()]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return make


def _name(key: Any) -> Any:
    for attribute in ("name", "key", "idx"):
        if hasattr(key, attribute):
            return getattr(key, attribute)
    return str(key)


def open(value: Any) -> Opened | None:
    """One level of a registered pytree. Its static fields are not saved: they come from the template."""
    if jax.tree_util.all_leaves([value]):
        return None
    # The root is asked about first, and may hold itself.
    asked = iter([False])
    keyed, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda _: next(asked, True))
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, nnx.Variable):
        return Opened(None, keyed[0][1], lambda inner: structure.unflatten([inner]), is_box=True)
    children = {_name(path[0]): child for path, child in keyed}
    if len(children) < len(keyed):
        children = {index: child for index, (_, child) in enumerate(keyed)}
    names = list(children)
    return Opened("pytree", children, lambda inner: structure.unflatten([inner[name] for name in names]), fixed=True)


def live(value: Any) -> Live | None:
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object):
        return Live("nnx", functools.partial(nnx.state, value), functools.partial(nnx.update, value))
    return None
