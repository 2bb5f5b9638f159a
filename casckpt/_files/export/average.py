"""The mean of several steps' tensors, computed a chunk at a time as an export reads it."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._files.export.casting import narrow
from casckpt._files.export.low_rank import require_one_start
from casckpt._files.values import Array, cast, values
from casckpt._format.contents import CHUNK_SIZE, AnyBlob, Blob, Buffer, Fetcher, LiveBlob, Piece, Tensor
from casckpt._format.dtypes import FLOAT8, FLOATS, ITEM_SIZES

_COMPLEX = ("complex64", "complex128")


class Term(NamedTuple):
    """What an export would take from one of the steps."""

    label: str
    entries: Mapping[str, NamedTensor]
    fetcher: Fetcher


class Average:
    """A `Fetcher` for the tensors that `mean` makes, and for all else of the first step."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms
        self._means: set[Blob] = set()
        first = terms[0]
        for other in terms[1:]:
            _require_same_tensors(first, other)
        differing = [name for name in first.entries if not _are_identical([term.entries[name] for term in terms])]
        self.names = [name for name in differing if _can_be_averaged(name, terms)]
        """The tensors to average. One that is the same in all steps is left out, and so is read only once."""
        # A single integer is a counter, such as BatchNorm's, which is expected to differ.
        codes = [n for n in differing if not _can_be_averaged(n, terms) and math.prod(first.entries[n].shape) > 1]
        _require_same_values(codes, terms)
        require_one_start([(term.entries, term.fetcher) for term in terms], self.names)

    def mean(self, name: str, dtype: str) -> Tensor:
        entry = self._terms[0].entries[name]
        self._means.add(blob := Blob(name, dtype, math.prod(entry.shape) * ITEM_SIZES[dtype], stored=b""))
        piece = Piece((0,) * len(entry.shape), entry.shape, blob)
        return replace(entry.tensor, dtype=dtype, shape=entry.shape, pieces=[piece])

    def fill(self, jobs: Sequence[tuple[Blob, memoryview]]) -> None:
        self._terms[0].fetcher.fill([(blob, out) for blob, out in jobs if blob not in self._means])
        jobs = [(blob, out) for blob, out in jobs if blob in self._means]
        chunks = self.stream([blob for blob, _ in jobs])
        for blob, out in jobs:
            for offset in range(0, blob.size, CHUNK_SIZE):
                out[offset : offset + CHUNK_SIZE] = next(chunks)

    def stream(self, blobs: Sequence[Blob]) -> Iterator[Buffer]:
        names = [blob.name for blob in blobs if blob in self._means]
        tensors = [values([term.entries[name] for name in names], term.fetcher) for term in self._terms]
        stored = self._terms[0].fetcher.stream([blob for blob in blobs if blob not in self._means])
        for blob in blobs:
            if blob in self._means:
                yield from self._chunks(blob, [_Cursor(next(each)) for each in tensors])
            else:
                yield from (next(stored) for _ in range(0, blob.size, CHUNK_SIZE))

    def _chunks(self, blob: Blob, cursors: list["_Cursor"]) -> Iterator[Buffer]:
        for offset in range(0, blob.size, CHUNK_SIZE):
            count = min(CHUNK_SIZE, blob.size - offset) // ITEM_SIZES[blob.dtype]
            total: Array = np.zeros(count, np.complex128 if blob.dtype in _COMPLEX else np.float64)
            with np.errstate(all="ignore"):
                for cursor in cursors:
                    cursor.add_to(total)
                total /= len(cursors)
            yield narrow(blob.name, total, blob.dtype).view(np.uint8).data


class _Cursor:
    """A position in one step's tensor. Steps may be cut into arrays differently, as when their types differ."""

    def __init__(self, arrays: Iterator[Array]) -> None:
        self._arrays = arrays
        self._left: Array = np.empty(0)

    def add_to(self, total: Array) -> None:
        while total.size:
            left = self._left if self._left.size else next(self._arrays)
            count = min(left.size, total.size)
            total[:count] += cast(left[:count], "float32") if left.itemsize < 4 else left[:count]
            total, self._left = total[count:], left[count:]


def _can_be_averaged(name: str, terms: Sequence[Term]) -> bool:
    dtypes = {term.entries[name].tensor.dtype for term in terms}
    # 8-bit floats mean nothing without their scales, and bitsandbytes can pack its codes into floats.
    return dtypes <= {*FLOATS, *_COMPLEX} and dtypes.isdisjoint(FLOAT8) and f"{name}.absmax" not in terms[0].entries


def _require_same_values(names: list[str], terms: Sequence[Term]) -> None:
    """Raises unless those tensors are equal in all steps. It reads them, as they may be stored in different ways."""
    streams = [values([term.entries[name] for name in names], term.fetcher) for term in terms]
    for name in names:
        first, *others = (_digest(next(stream)) for stream in streams)
        for term, digest in zip(terms[1:], others, strict=True):
            if digest != first:
                raise UsageError(
                    f"cannot average: {name!r} is quantized, or holds integers or flags, and differs between "
                    f"{terms[0].label} and {term.label}; average unquantized weights, or leave it out (--only)"
                )


def _digest(arrays: Iterator[Array]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.view(np.uint8).data)
    return digest.digest()


def _are_identical(entries: list[NamedTensor]) -> bool:
    def identity(entry: NamedTensor) -> object:
        pieces: list[Piece[AnyBlob]] = [piece for piece in entry.tensor.pieces if piece.blob.size]
        # A blob that is computed from a file has no ids, and so equals only itself.
        values = [p.blob if isinstance(p.blob, LiveBlob) else p.blob.stored for p in pieces]
        return entry.view, [(p.start, p.shape, p.blob.dtype, value) for p, value in zip(pieces, values, strict=True)]

    return all(identity(entry) == identity(entries[0]) for entry in entries[1:])


def _require_same_tensors(first: Term, other: Term) -> None:
    def form(entry: NamedTensor | None) -> str:
        if not entry:
            return "missing"
        return f"{'float' if entry.tensor.dtype in FLOATS else entry.tensor.dtype} {list(entry.shape)}"

    for name in (*first.entries, *other.entries):
        if (ours := form(first.entries.get(name))) != (theirs := form(other.entries.get(name))):
            raise UsageError(
                f"cannot average: {name!r} is {ours} in {first.label}, but {theirs} in {other.label}; "
                "leave out that step, or that tensor (--only)"
            )
