"""Merges a LoRA or DoRA adapter into the weights under it, a tensor at a time as an export reads them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._files.export import adapters
from casckpt._files.export.carried import ModelRecord
from casckpt._files.values import values
from casckpt._format.casting import PLAIN_FLOATS, Array, cast, narrow
from casckpt._format.contents import Buffer, Fetcher, LiveBlob, Tensor

_USE_PEFT = "load the step into the PEFT model with load_into, and call its merge_and_unload"


def merged(entries: Mapping[str, NamedTensor], record: ModelRecord, fetcher: Fetcher) -> dict[str, NamedTensor]:
    """Returns the tensors of the model that PEFT's `merge_and_unload` would give, by its names."""
    adapter, weights = adapters.active_adapter(record), adapters.base_entries(entries, record)
    unused = {key: entry for key, entry in entries.items() if adapter in key.split(".")[1:]}
    uses = Counter(entry.tensor for entry in weights.values())
    for key in [key for key in unused if f".modules_to_save.{adapter}." in key]:
        weights[adapters.base_name(key.replace(f".modules_to_save.{adapter}.", "."), record)] = unused.pop(key)
    for layer, (scale, is_transposed) in record.lora.items():
        name, bias = (adapters.base_name(f"{layer}.{part}", record) for part in ("weight", "bias"))
        is_embedding = f"{layer}.lora_embedding_A.{adapter}" in unused
        pattern = f"{layer}.lora_embedding_{{}}.{adapter}" if is_embedding else f"{layer}.lora_{{}}.{adapter}.weight"
        keys = [pattern.format(factor) for factor in "AB"]
        if name not in weights or not all(key in unused for key in keys):
            continue  # It was left out. Any part of it that was not is refused below.
        if uses[weights[name].tensor] > 1:
            raise UsageError(
                f"cannot merge into {name!r}: it is tied to another weight, which would change too, and the model "
                "with it; export the adapter unmerged, or train it with modules_to_save"
            )
        if (magnitude := f"{layer}.lora_magnitude_vector.{adapter}.weight") in unused and not is_embedding:
            keys.append(magnitude)
        merge = partial(_merged_weight, scale, is_transposed or is_embedding, is_embedding)
        weights[name] = _computed(name, merge, [weights[name], *map(unused.pop, keys)], fetcher)
        if (update := f"{layer}.lora_B.{adapter}.bias") in unused and bias in weights:
            weights[bias] = _computed(bias, partial(_merged_bias, scale), [weights[bias], unused.pop(update)], fetcher)
    if unused:
        raise UsageError(
            f"cannot merge {next(iter(unused))!r}: casckpt merges only LoRA, and DoRA on linear layers, into "
            f"unquantized weights; {_USE_PEFT}"
        )
    return weights


def _merged_weight(
    scale: float, is_transposed: bool, is_embedding: bool, base: Array, down: Array, up: Array, *magnitude: Array
) -> Array:
    """Adds the update to a weight. It rounds as PEFT does: to the factors' type, and an embedding to its own too."""
    update = _wide(up).reshape(len(up), -1) @ _wide(down).reshape(len(down), -1)
    update *= scale
    update = cast(cast(update, down.dtype.name), base.dtype.name if is_embedding else down.dtype.name)
    total = _wide(base) + _wide(update.T if is_transposed else update).reshape(base.shape)
    if magnitude:
        axis = 0 if is_transposed else 1
        total *= np.expand_dims(_wide(magnitude[0]) / np.linalg.norm(total, axis=axis), axis)
    return total


def _merged_bias(scale: float, base: Array, update: Array) -> Array:
    return _wide(base) + _wide(update) * scale


def _wide(array: Array) -> Array:
    return cast(array, "float32") if array.itemsize < 4 else array


def _computed(name: str, compute: Callable[..., Array], inputs: list[NamedTensor], fetcher: Fetcher) -> NamedTensor:
    """Returns a tensor like the first of `inputs`, which is computed at its first read and freed at its last."""
    base = inputs[0]
    held: list[memoryview] = []
    if any(entry.tensor.dtype not in PLAIN_FLOATS for entry in inputs) or not math.prod(base.shape):
        raise UsageError(f"cannot merge into {name!r}, which is quantized or empty; {_USE_PEFT}")

    def read(offset: int, size: int) -> Buffer:
        if not held:
            parts = zip(inputs, values(inputs, fetcher), strict=True)
            arrays = [np.concatenate(list(chunks)).reshape(entry.shape) for entry, chunks in parts]
            try:
                result = compute(*arrays)
            except (ValueError, IndexError, TypeError):
                raise UsageError(f"the adapter's shapes do not fit {name!r}; {_USE_PEFT}") from None
            held.append(narrow(name, result.reshape(-1), base.tensor.dtype).view(np.uint8).data)
        return (held.pop() if offset + size == base.nbytes else held[0])[offset : offset + size]

    return NamedTensor(name, Tensor.whole("torch", base.shape, LiveBlob(name, base.tensor.dtype, base.nbytes, read)))
