"""Describes and restores JAX's arrays. `adapter.Arrays` says what each function is for."""

from collections import defaultdict

import jax

from casckpt._format.contents import LiveBlob, LiveTensor, Piece, Tensor, Tree
from casckpt._format.merge import SHARDED
from casckpt._state.adapter import Arrays, Later, Unsupported
from casckpt._state.boxes import Box, Shape
from casckpt._state.frameworks.jax import devices
from casckpt._state.frameworks.numpy import dtype_name
from casckpt._state.replicas import Replica
from casckpt._state.tensor_reader import TensorReader

Array = jax.Array | jax.ShapeDtypeStruct


def _is_key(array: Array) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _describe(array: Array, name: str, alone: bool) -> LiveTensor:
    """Returns one piece for each distinct shard here. One that another process saves is marked as a replica."""
    if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise Unsupported("an abstract array has no values. Save real arrays, outside jit")
    if array.is_deleted():
        raise Unsupported("this array was donated or deleted. Put the step's results back in the state")
    kind = "jax"
    meta: dict[str, Tree] = {}
    if _is_key(array):
        kind = "jax.key"
        meta["impl"] = str(jax.random.key_impl(array))
        array = jax.random.key_data(array)
    elif array.weak_type:
        meta["weak"] = True
    if not array.is_fully_addressable and not alone:
        meta[SHARDED] = True
    dtype, shape = dtype_name(array.dtype), array.shape
    shards: dict[Box, jax.Array] = {}
    replicas: defaultdict[Box, set[int]] = defaultdict(set)
    if len(array.sharding.device_set) == 1:
        shards[Box.whole(shape)] = array
    else:
        for each in array.addressable_shards:
            shards.setdefault(box := devices.box_of(each.index, shape), each.data)
            replicas[box].add(each.replica_id)
    if alone and sum(box.size for box in shards) != array.size:
        raise Unsupported("other processes hold parts of this array. Save it on all, without group=None")
    pieces: list[Piece[LiveBlob]] = []
    for box, shard in shards.items():
        blob = LiveBlob(
            name if box.shape == shape else f"{name}@{box.start}", dtype, shard.nbytes, devices.source(shard)
        )
        if SHARDED not in meta or min(replicas[box], default=0) == 0:
            pieces.append(Piece(*box, blob))
        elif box.size:
            pieces.append(Replica(*box, blob, replicas[box], len(array.sharding.device_set) * box.size // array.size))
    return Tensor(dtype, shape, kind, tuple(pieces), meta)


def _signature(array: Array) -> tuple[str, Shape] | None:
    if _is_key(array):
        array = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(array.shape, array.dtype))
    return dtype_name(array.dtype), tuple(array.shape)


def _like(template: Array, saved: Tensor, reader: TensorReader) -> Later:
    if _is_key(template) != (saved.kind == "jax.key"):
        raise Unsupported("only one of it and the saved array is a typed key. Make both with jax.random.key")
    return devices.place(template, saved, reader)


# The default `placement` keeps two templates two arrays. Donating one array twice to a call would fail.
ARRAYS = Arrays((jax.Array, jax.ShapeDtypeStruct), _describe, _signature, devices.on_cpu, _like)
