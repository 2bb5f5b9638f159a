"""Opt-in rounding: the float tensors under a path are stored in a narrower type."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from casckpt._base.errors import UsageError, warn
from casckpt._format.contents import (
    CHUNK_SIZE,
    Blob,
    Buffer,
    Contents,
    Path,
    Piece,
    Tensor,
    leaves,
    map_tensors,
    path_text,
)
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, numpy_dtype, parse_float_dtype
from casckpt._format.selection import Selection

Read = Callable[[int, int], Buffer]


def parse_precision(given: Mapping[str, object] | None) -> dict[str, str]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"precision maps paths to float types, as in {{'optimizer': 'bf16'}}, not {given!r}")
    rules = {}
    for pattern, dtype in (given or {}).items():
        Selection(pattern)
        rules[pattern] = parse_float_dtype(dtype)
        if ITEM_SIZES[rules[pattern]] == 1:
            raise UsageError(f"{dtype!r} would need a scale for each tensor; round to bf16, fp16 or fp32")
    return rules


def rounded(
    contents: Contents, rules: dict[str, str], reader: Callable[[Blob], Read | None] = lambda blob: blob.read
) -> Contents:
    """`contents` with new blobs that round as they are read. The last rule that matches a path wins.

    Single numbers stay exact, and so does a tensor that is tied to one outside the rules.
    """
    if not rules:
        return contents
    selections = {pattern: Selection(pattern) for pattern in rules}
    unused = set(rules)
    targets: dict[Tensor, str] = {}
    for path, leaf in leaves(contents.tree):
        matching = [pattern for pattern, selection in selections.items() if selection.matches(path)]
        unused.difference_update(matching)
        if type(leaf) is Tensor and leaf.dtype in FLOATS and not _is_single_numbers(leaf):
            wanted = rules[matching[-1]] if matching else leaf.dtype
            targets[leaf] = max(targets.get(leaf, wanted), wanted, key=ITEM_SIZES.__getitem__)
    for pattern in unused:
        warn(f"precision names {pattern!r}, which matches nothing in the state, so nothing there is rounded")
    done: dict[Tensor, Tensor] = {}

    def change(path: Path, tensor: Tensor) -> Tensor:
        if tensor in targets and tensor not in done:
            pieces = [_narrowed(piece, targets[tensor], reader, path) for piece in tensor.pieces]
            done[tensor] = replace(tensor, pieces=pieces)
        return done.get(tensor, tensor)

    return replace(contents, tree=map_tensors(contents.tree, change))


def _is_single_numbers(tensor: Tensor) -> bool:
    return math.prod(tensor.shape[1:] if tensor.meta.get("stacked") else tensor.shape) <= 1


def _narrowed(piece: Piece, dtype: str, reader: Callable[[Blob], Read | None], path: Path) -> Piece:
    import ml_dtypes
    import numpy as np

    blob = piece.blob
    if ITEM_SIZES[dtype] >= ITEM_SIZES[blob.dtype] or not (source := reader(blob)):
        return piece
    wide, narrow = numpy_dtype(blob.dtype), numpy_dtype(dtype)
    ratio, largest = wide.itemsize // narrow.itemsize, float(ml_dtypes.finfo(narrow).max)
    # From fp32 to bf16 the range is the same but for rounding, so the extra pass is spared.
    if (blob.dtype, dtype) != ("float32", "bfloat16"):
        for offset in range(0, blob.size, CHUNK_SIZE):
            values = np.frombuffer(source(offset, min(CHUNK_SIZE, blob.size - offset)), wide)
            if np.abs(values[np.isfinite(values)]).max(initial=0) > largest:
                warn(f"{path_text(path)!r} has values beyond the range of {dtype}, so it is stored exactly")
                return piece

    def read(offset: int, size: int) -> Buffer:
        values = np.frombuffer(source(offset * ratio, size * ratio), wide)
        with np.errstate(all="ignore"):
            # A mask filled with the lowest float must not round to infinity.
            if not -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
                values = np.where(np.isfinite(values), values.clip(-largest, largest), values)
            return values.astype(narrow).view(np.uint8).data

    return replace(piece, blob=Blob(blob.name, dtype, blob.size // ratio, read))
