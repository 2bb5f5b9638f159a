"""Averages several steps' tensors. Each mean is computed a window at a time, as the export reads it."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor
from casckpt._files.export import adapters, torch_file
from casckpt._files.export.low_rank import require_one_start
from casckpt._files.export.model import ExportOptions, ExportSource, Model
from casckpt._files.formats.layout import joined
from casckpt._files.values import values
from casckpt._format.casting import PLAIN_FLOATS, Array, cast, narrow
from casckpt._format.contents import (
    CHUNK_SIZE,
    ID_SIZE,
    Blob,
    Buffer,
    Fetcher,
    LiveBlob,
    Piece,
    Read,
    Tensor,
    map_tensors,
)
from casckpt._format.dtypes import FLOATS, ITEM_SIZES

_COMPLEX = ("complex64", "complex128")
_WINDOW = 1 << 22
"""The elements that are summed at a time. The steps are read in turn, so memory does not grow with their number."""


class Term(NamedTuple):
    """One step of an average: the tensors that an export would take from it, by name."""

    label: str
    entries: Mapping[str, NamedTensor]
    fetcher: Fetcher
    weight: float


def average_into_first(models: list[Model], sources: Sequence[ExportSource], options: ExportOptions) -> None:
    """Replaces the first model's floats by the means over all."""
    model = models[0]
    if copied := next((file.path for file in model.files.values() if file.spans), None):
        raise UsageError(f"cannot average {copied!r}, which is copied as it is; save and export as safetensors")
    configs = [each.read_json(adapters.CONFIG) or {} for each in models]
    for key in ("lora_alpha", "alpha_pattern", "use_rslora"):
        if any((config.get(key) or None) != (configs[0].get(key) or None) for config in configs):
            raise UsageError(f"cannot average adapters that differ in {key}; merge each into its model (--merge-lora)")
    terms = [
        Term(source.label, {name: held[key] for held, key, name in each.every_tensor()}, each.fetcher, source.weight)
        for source, each in zip(sources, models, strict=True)
    ]
    is_torch = options.format == "torch"
    found = means(terms, lambda e: torch_file.dtype_of(e.tensor, options.dtype) if is_torch else options.dtype_of(e))
    in_tree: dict[Tensor, Tensor[Any]] = {}
    for tensors, key, name in model.every_tensor():
        if name in found:
            in_tree.setdefault(tensors[key].tensor, found[name])
            tensors[key] = replace(tensors[key], tensor=found[name], view=None)
    model.tree = map_tensors(model.tree, lambda _, tensor: in_tree.get(tensor, tensor))


def means(terms: Sequence[Term], dtype_of: Callable[[NamedTensor], str]) -> dict[str, Tensor[Any]]:
    """Returns the mean of each float tensor that differs between the steps, in the type that `dtype_of` gives it."""
    first = terms[0]
    for other in terms[1:]:
        _require_same_tensors(first, other)
    differing = [name for name in first.entries if not _are_identical([term.entries[name] for term in terms])]
    names = [name for name in differing if _can_be_averaged(name, terms)]
    # A single integer is a counter, such as BatchNorm's, which is expected to differ.
    codes = [n for n in differing if not _can_be_averaged(n, terms) and math.prod(first.entries[n].shape) > 1]
    _require_same_values(codes, terms)
    require_one_start([(term.entries, term.fetcher) for term in terms], [term.weight for term in terms], names)
    averager = _Averager(terms, {name: dtype_of(first.entries[name]) for name in names})
    return {name: averager.tensor(name) for name in names}


class _Averager:
    """Computes means a batch of windows at a time, and keeps the last. So small tensors share their requests."""

    def __init__(self, terms: Sequence[Term], dtypes: dict[str, str]) -> None:
        self._terms, self._dtypes = terms, dtypes
        self._batch: list[tuple[str, range]] = []  # The one that is being filled. Each window has its tensor's name.
        self._room = _WINDOW
        self._means: dict[tuple[str, range], memoryview] = {}

    def tensor(self, name: str) -> Tensor[Any]:
        """Adds a tensor's windows to the batches, and returns its mean, which is computed as it is read."""
        entry, dtype = self._terms[0].entries[name], self._dtypes[name]
        elements, width = range(math.prod(entry.shape)), ITEM_SIZES[dtype]
        step = _WINDOW if all(_can_be_cut(term.entries[name]) for term in self._terms) else max(len(elements), 1)
        segments: list[tuple[int, Read]] = []
        for window in (elements[start : start + step] for start in elements[::step]):
            if len(window) > self._room:
                self._batch, self._room = [], _WINDOW
            self._batch.append((name, window))
            self._room -= len(window)
            segments.append((len(window) * width, partial(self._read, self._batch, name, window)))
        blob = LiveBlob(name, dtype, len(elements) * width, joined(segments))
        return Tensor.whole(entry.tensor.kind, entry.shape, blob, entry.tensor.meta)

    def _read(self, batch: list[tuple[str, range]], name: str, window: range, offset: int, size: int) -> Buffer:
        if (mean := self._means.get((name, window))) is None:
            self._means = {}  # Frees the last batch first.
            self._means = computed = self._compute(batch)
            mean = computed[name, window]
        return mean[offset : offset + size]

    def _compute(self, batch: list[tuple[str, range]]) -> dict[tuple[str, range], memoryview]:
        totals = [np.zeros(len(window), "c16" if self._dtypes[name] in _COMPLEX else "f8") for name, window in batch]
        with np.errstate(all="ignore"):
            for term in self._terms:
                entries, starts = zip(*(_chunks_around(term.entries[n], window) for n, window in batch), strict=True)
                for total, at, arrays in zip(totals, starts, values(entries, term.fetcher), strict=True):
                    for array in arrays:
                        part = cast(array[max(-at, 0) : max(total.size - at, 0)], total.dtype.name)
                        total[max(at, 0) :][: part.size] += part if term.weight == 1 else part * term.weight
                        at += array.size
            for total in totals:
                total /= sum(term.weight for term in self._terms)
        return {
            (name, window): narrow(name, total, self._dtypes[name]).view(np.uint8).data
            for (name, window), total in zip(batch, totals, strict=True)
        }


def _can_be_cut(entry: NamedTensor) -> bool:
    return entry.is_in_order and all(isinstance(piece.blob, Blob) for piece in entry.tensor.pieces)


def _chunks_around(entry: NamedTensor, window: range) -> tuple[NamedTensor, int]:
    """Returns the chunks that hold the window as a flat tensor, and where that starts, counted from the window."""
    if len(window) == math.prod(entry.shape):
        return entry, 0
    pieces, at = [], 0
    for piece in sorted(entry.tensor.pieces, key=lambda piece: piece.start):
        blob, count = piece.blob, math.prod(piece.shape)
        if window.start < at + count and at < window.stop:
            per_chunk = CHUNK_SIZE // ITEM_SIZES[blob.dtype]
            # The last chunk never goes alone, as a short one would be taken for an inline blob.
            first = max(min((window.start - at) // per_chunk, count // per_chunk - 1), 0)
            end = math.ceil((window.stop - at) / per_chunk)
            length = min(end * per_chunk, count) - first * per_chunk
            stored = blob.stored[first * ID_SIZE : end * ID_SIZE] if blob.ids else blob.stored
            part = Blob(blob.name, blob.dtype, length * ITEM_SIZES[blob.dtype], stored)
            pieces.append(Piece((at + first * per_chunk,), (length,), part))
        at += count
    flat = Tensor(entry.tensor.dtype, (sum(piece.shape[0] for piece in pieces),), entry.tensor.kind, pieces)
    return NamedTensor(entry.name, flat), pieces[0].start[0] - window.start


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
    """Returns whether they are stored as the same chunks, without reading them."""

    def identity(entry: NamedTensor) -> object:
        pieces: list[Piece[Any]] = [piece for piece in entry.tensor.pieces if piece.blob.size]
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
