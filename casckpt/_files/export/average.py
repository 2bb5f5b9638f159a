"""The weighted mean of several steps' tensors, computed a window at a time as an export reads it."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._files.export.low_rank import require_one_start
from casckpt._files.values import values
from casckpt._format.casting import PLAIN_FLOATS, Array, cast, narrow
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, AnyBlob, Blob, Buffer, Fetcher, LiveBlob, Piece, Tensor
from casckpt._format.dtypes import FLOATS, ITEM_SIZES

_COMPLEX = ("complex64", "complex128")
_WINDOW = 1 << 22
"""The elements that are summed at a time. The steps are read in turn, so memory does not grow with their number."""


class Term(NamedTuple):
    """What an export would take from one of the steps."""

    label: str
    entries: Mapping[str, NamedTensor]
    fetcher: Fetcher
    weight: float


class _Span(NamedTuple):
    """Some elements of a tensor, in C order."""

    name: str
    start: int
    stop: int


def means(terms: Sequence[Term], dtype_of: Callable[[NamedTensor], str]) -> dict[str, Tensor[Any]]:
    """The mean of each float tensor that differs between the steps, in the type that `dtype_of` gives the first's."""
    first = terms[0]
    for other in terms[1:]:
        _require_same_tensors(first, other)
    differing = [name for name in first.entries if not _are_identical([term.entries[name] for term in terms])]
    names = [name for name in differing if _can_be_averaged(name, terms)]
    # A single integer is a counter, such as BatchNorm's, which is expected to differ.
    codes = [n for n in differing if not _can_be_averaged(n, terms) and math.prod(first.entries[n].shape) > 1]
    _require_same_values(codes, terms)
    require_one_start([(term.entries, term.fetcher) for term in terms], [term.weight for term in terms], names)
    windows = _Windows(terms, {name: dtype_of(first.entries[name]) for name in names})
    return {name: windows.tensor(name) for name in names}


class _Windows:
    """Cuts the tensors into windows, and keeps the means of the one that was last read."""

    def __init__(self, terms: Sequence[Term], dtypes: dict[str, str]) -> None:
        self._terms, self._dtypes = terms, dtypes
        self._spans: dict[str, list[tuple[_Span, list[_Span]]]] = {name: [] for name in dtypes}
        """For each tensor, its spans, each with all those of its window."""
        self._means: dict[_Span, memoryview] = {}
        window, filled = list[_Span](), 0
        for name in dtypes:
            count = math.prod(terms[0].entries[name].shape)
            step = _WINDOW if all(_can_be_cut(term.entries[name]) for term in terms) else max(count, 1)
            for span in (_Span(name, start, min(start + step, count)) for start in range(0, count, step)):
                if filled + span.stop - span.start > _WINDOW:
                    window, filled = [], 0
                window.append(span)
                filled += span.stop - span.start
                self._spans[name].append((span, window))

    def tensor(self, name: str) -> Tensor[LiveBlob]:
        entry, dtype = self._terms[0].entries[name], self._dtypes[name]
        blob = LiveBlob(name, dtype, math.prod(entry.shape) * ITEM_SIZES[dtype], partial(self._read, name))
        return replace(Tensor.whole(entry.tensor.kind, entry.shape, blob), meta=entry.tensor.meta)

    def _read(self, name: str, offset: int, size: int) -> Buffer:
        width, out = ITEM_SIZES[self._dtypes[name]], bytearray()
        for span, window in self._spans[name]:
            start, stop = span.start * width, span.stop * width
            if start < offset + size and offset < stop:
                if span not in self._means:
                    self._compute(window)
                out += self._means[span][max(offset - start, 0) : offset + size - start]
        return out

    def _compute(self, window: list[_Span]) -> None:
        self._means = {}
        totals = [np.zeros(s.stop - s.start, "c16" if self._dtypes[s.name] in _COMPLEX else "f8") for s in window]
        with np.errstate(all="ignore"):
            for term in self._terms:
                entries, starts = zip(*(_around(term.entries[span.name], span) for span in window), strict=True)
                for total, at, arrays in zip(totals, starts, values(entries, term.fetcher), strict=True):
                    for array in arrays:
                        part = cast(array[max(-at, 0) : max(total.size - at, 0)], total.dtype.name)
                        total[max(at, 0) :][: part.size] += part if term.weight == 1 else part * term.weight
                        at += array.size
            for span, total in zip(window, totals, strict=True):
                total /= sum(term.weight for term in self._terms)
                self._means[span] = narrow(span.name, total, self._dtypes[span.name]).view(np.uint8).data


def _can_be_cut(entry: NamedTensor) -> bool:
    """Whether it is stored, in pieces that follow each other in C order."""
    tensor = entry.tensor
    return not entry.view and all(isinstance(p.blob, Blob) and p.shape[1:] == tensor.shape[1:] for p in tensor.pieces)


def _around(entry: NamedTensor, span: _Span) -> tuple[NamedTensor, int]:
    """A flat tensor of the chunks that hold the span, and where it starts, counted from the span's start."""
    if span.stop - span.start == math.prod(entry.shape):
        return entry, 0
    pieces, at = [], 0
    for piece in sorted(entry.tensor.pieces, key=lambda piece: piece.start):
        blob, count = piece.blob, math.prod(piece.shape)
        if span.start < at + count and at < span.stop:
            per_chunk = CHUNK_SIZE // ITEM_SIZES[blob.dtype]
            # The last chunk never goes alone, as a short one would be taken for an inline blob.
            first = max(min((span.start - at) // per_chunk, count // per_chunk - 1), 0)
            end = math.ceil((span.stop - at) / per_chunk)
            length = min(end * per_chunk, count) - first * per_chunk
            stored = blob.stored[first * ID_SIZE : end * ID_SIZE] if blob.ids else blob.stored
            part = Blob(blob.name, blob.dtype, length * ITEM_SIZES[blob.dtype], stored)
            pieces.append(Piece((at + first * per_chunk,), (length,), part))
        at += count
    flat = Tensor(entry.tensor.dtype, (sum(piece.shape[0] for piece in pieces),), entry.tensor.kind, pieces)
    return NamedTensor(entry.name, flat), pieces[0].start[0] - span.start


def _can_be_averaged(name: str, terms: Sequence[Term]) -> bool:
    dtypes = {term.entries[name].tensor.dtype for term in terms}
    # bitsandbytes can pack its codes into floats.
    return dtypes <= {*PLAIN_FLOATS, *_COMPLEX} and f"{name}.absmax" not in terms[0].entries


def _require_same_values(names: list[str], terms: Sequence[Term]) -> None:
    """Raises unless those tensors are equal in all steps. It reads them, as they may be stored in different ways."""
    first, *others = (list(map(_digest, values([term.entries[n] for n in names], term.fetcher))) for term in terms)
    for term, digests in zip(terms[1:], others, strict=True):
        for name, ours, theirs in zip(names, first, digests, strict=True):
            if ours != theirs:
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
