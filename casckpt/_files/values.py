"""Streams the elements of stored tensors as flat numpy arrays."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from casckpt._files.catalog import NamedTensor
from casckpt._files.formats.layout import StridedView
from casckpt._format.casting import Array, cast
from casckpt._format.contents import CHUNK_SIZE, Blob, Buffer, Fetcher, Piece, Tensor
from casckpt._format.dtypes import numpy_dtype


def arrays_of(blob: Blob, dtype: str, chunks: Iterator[Buffer]) -> Iterator[Array]:
    """Takes a blob's chunks from `chunks`, and gives each as an array of `dtype`."""
    for _ in range(0, blob.size, CHUNK_SIZE):
        yield cast(np.frombuffer(next(chunks), numpy_dtype(blob.dtype)), dtype)


def _assembled(tensor: Tensor, chunks: Iterator[Buffer]) -> Array:
    """Puts a tensor's pieces together in memory, and returns it flat."""
    whole: Any = np.empty(tensor.shape, numpy_dtype(tensor.dtype))
    for piece in _in_order(tensor):
        edges = zip(piece.start, piece.shape, strict=True)
        box, position = whole[(*(slice(start, start + size) for start, size in edges), ...)], 0
        flat = box.reshape(-1) if box.flags.c_contiguous else box.flat
        for array in arrays_of(piece.blob, tensor.dtype, chunks):
            flat[position : position + array.size] = array
            position += array.size
    return whole.reshape(-1)


def viewed(buffer: Array, view: StridedView) -> Any:
    """Returns the view's elements in C order, as opaque bytes that can be sliced."""
    strides = [
        stride * buffer.itemsize if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    # `as_strided` knows only numpy's own dtypes.
    laid = as_strided(buffer[view.start :].view(f"V{buffer.itemsize}"), view.shape, strides)
    return laid.reshape(-1) if view.is_contiguous else laid.flat


def _slices(entry: NamedTensor, buffer: Array) -> Iterator[Array]:
    flat = viewed(buffer, entry.view) if entry.view else buffer
    step = CHUNK_SIZE // buffer.itemsize
    for start in range(0, len(flat), step):
        yield flat[start : start + step].view(buffer.dtype)


def _in_order(tensor: Tensor) -> list[Piece]:
    return sorted(tensor.pieces, key=lambda piece: piece.start)


def values(entries: Sequence[NamedTensor], fetcher: Fetcher) -> Iterator[Iterator[Array]]:
    """Yields, for each entry, its elements in C order. Finish one entry's arrays before taking the next.

    Memory is bounded, except that a tensor sharded by columns, or the buffer under a view, is held whole.
    """
    # Neighbouring views of one buffer share a read of it.
    groups = [list(same) for _, same in groupby(entries, lambda entry: object() if entry.is_in_order else entry.tensor)]
    chunks = fetcher.stream([piece.blob for group in groups for piece in _in_order(group[0].tensor)])
    for group in groups:
        tensor = group[0].tensor
        if group[0].is_in_order:
            yield chain.from_iterable([arrays_of(piece.blob, tensor.dtype, chunks) for piece in _in_order(tensor)])
        else:
            buffer = _assembled(tensor, chunks)
            yield from (_slices(entry, buffer) for entry in group)
