"""A step's tensors as torch's, for the loaders of Transformers and vLLM."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from casckpt._files.catalog import NamedTensor
from casckpt._format.casting import Array, narrow
from casckpt._format.contents import CHUNK_SIZE
from casckpt._format.dtypes import numpy_dtype
from casckpt._state.frameworks.torch.tensors import DTYPES


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def empty_like(entry: NamedTensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.empty(entry.shape, dtype=dtype or DTYPES[entry.tensor.dtype], device="cpu")


def bytes_of(tensor: torch.Tensor) -> Array:
    """Returns a view of a contiguous tensor's bytes."""
    return tensor.view(-1).view(torch.uint8).numpy()


def filled(tensor: torch.Tensor, name: str, arrays: Iterable[Array]) -> torch.Tensor:
    """Writes the elements into `tensor`, in its type, and returns it."""
    rest = bytes_of(tensor)
    for array in arrays:
        data = narrow(name, array, dtype_name(tensor.dtype)).view(np.uint8)
        rest[: data.size], rest = data, rest[data.size :]
    return tensor


def chunks_of(tensor: torch.Tensor) -> Iterator[Array]:
    """Returns views of the tensor's elements, a chunk at a time."""
    data, dtype = bytes_of(tensor), numpy_dtype(dtype_name(tensor.dtype))
    return (data[start : start + CHUNK_SIZE].view(dtype) for start in range(0, data.size, CHUNK_SIZE))
