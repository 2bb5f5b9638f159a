"""Opt-in rounding: of the float tensors under a path to a narrower type, or of optimizer moments to a few bits."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from casckpt._base.errors import UsageError, warn
from casckpt._format.contents import AnyBlob, Contents, LiveBlob, Piece, Read, Tensor, Tree, leaves, path_text
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, parse_float_dtype
from casckpt._format.moments import find_moments, has_unstepped_optimizer
from casckpt._format.selection import Selection

Round = Callable[[Any, str], AnyBlob]
"""Rounds a blob to a float type, or to `COMPACT`."""
Precision = Literal["compact"] | Mapping[str, object] | None

COMPACT = "compact"
_COMPACT_RULES = {"moments": COMPACT}
_BITS = "mantissa_bits"
"""The key in a compact moment's `meta`."""
_KEPT_BITS = 1
# Of the others, float16 has too little range for a second moment, and float64 is chosen for its precision.
_COMPACTED_TYPES = frozenset({"float32", "bfloat16"})


def parse_precision(given: Precision) -> dict[str, str]:
    """Checks a user's `precision=`, and returns its rules as a step's record keeps them."""
    if isinstance(given, str) and given.strip().lower() == COMPACT:
        return dict(_COMPACT_RULES)
    if given is not None and (not isinstance(given, Mapping) or COMPACT in map(str, given.values())):
        raise UsageError(
            f"precision is 'compact', or maps paths to float types, as in {{'optimizer': 'bf16'}}, not {given!r}"
        )
    rules = {}
    for pattern, dtype in (given or {}).items():
        Selection(pattern)  # It raises for a malformed one.
        rules[pattern] = parse_float_dtype(dtype)
        if ITEM_SIZES[rules[pattern]] == 1:
            raise UsageError(f"{dtype!r} would need a scale for each tensor; round to bf16, fp16 or fp32")
    return rules


def parse_compact(given: str | None) -> dict[str, str]:
    """Does `parse_precision` for a writer of files, which has no state whose paths a rule could name."""
    if given is not None and str(given).strip().lower() != COMPACT:
        raise UsageError(f"precision can only be 'compact' here, not {given!r}; leave it out to save exactly")
    return {} if given is None else dict(_COMPACT_RULES)


def kept_bits(tensor: Tensor[Any]) -> int | None:
    """Returns how many bits of mantissa a compact moment has, or None for any other tensor."""
    bits = tensor.meta.get(_BITS)
    return bits if type(bits) is int and 0 <= bits <= 7 else None


def compact_meta(tensor: Tensor) -> dict[str, Tree]:
    """Returns the part of a tensor's `meta` that marks it as compact."""
    return {} if (bits := kept_bits(tensor)) is None else {_BITS: bits}


def compact_blobs(contents: Contents) -> set[AnyBlob]:
    """Returns the blobs of the compact moments."""
    return {piece.blob for tensor in contents.tensors() if kept_bits(tensor) is not None for piece in tensor.pieces}


def rules_in_effect(rules: dict[str, str], contents: Contents) -> dict[str, str]:
    """Returns the rules to record for a stored step. One without moments is exact, though it was to be compact."""
    if COMPACT not in rules.values() or compact_blobs(contents):
        return rules
    return {path: dtype for path, dtype in rules.items() if dtype != COMPACT}


def _round_if_live(blob: AnyBlob, rounding: str) -> AnyBlob:
    return round_blob(blob, rounding, blob.read) if isinstance(blob, LiveBlob) else blob


def rounded(
    contents: Contents, rules: dict[str, str], round_one: Round = _round_if_live, *, is_part: bool = False
) -> Contents:
    """Returns `contents` with new blobs that round as they are read. The last rule that matches a path wins.

    Single numbers stay exact, as does a tensor that is past the new type's range, or tied to one outside the rules.
    If it `is_part` of a step, a rule that matches nothing may be meant for another part, and gets no warning.
    """
    if not rules:
        return contents
    if rules == _COMPACT_RULES:
        return _compacted(contents, round_one, is_part)
    selections = {pattern: Selection(pattern) for pattern in rules}
    unused = set(rules)
    targets: dict[Tensor, str] = {}
    for path, leaf in leaves(contents.tree):
        matching = [pattern for pattern, selection in selections.items() if selection.matches(path)]
        unused.difference_update(matching)
        if type(leaf) is Tensor and leaf.dtype in FLOATS and not _is_single_numbers(leaf):
            wanted = rules[matching[-1]] if matching else leaf.dtype
            targets[leaf] = max(targets.get(leaf, wanted), wanted, key=ITEM_SIZES.__getitem__)
    if not is_part:
        for pattern in unused:
            warn(f"precision names {pattern!r}, which matches nothing in the state, so nothing there is rounded")

    def narrowed(piece: Piece[Any], dtype: str) -> Piece[Any]:
        is_narrower = ITEM_SIZES[dtype] < ITEM_SIZES[piece.blob.dtype]
        return piece.with_blob(round_one(piece.blob, dtype)) if is_narrower else piece

    result = contents.with_tensors(
        {old: old.with_pieces(narrowed(piece, dtype) for piece in old.pieces) for old, dtype in targets.items()}
    )
    return with_exact(contents, result, with_exact_shards(result))


def with_exact_shards(contents: Contents) -> list[str]:
    """Returns the paths of the sharded tensors that have a shard which is not rounded."""
    return [
        path
        for path, tensor in _sharded(contents)
        if any(piece.blob.size and piece.blob.dtype == tensor.dtype for piece in tensor.pieces)
    ]


def with_exact(original: Contents, result: Contents, paths: Iterable[str]) -> Contents:
    """Undoes the rounding of the sharded tensors at those paths. `result` is what `rounded` made of `original`."""
    wanted = set(paths)
    if not wanted:
        return result
    pairs = zip(_sharded(original), _sharded(result), strict=True)
    return result.with_tensors({after: before for (path, before), (_, after) in pairs if path in wanted})


def _sharded(contents: Contents) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in leaves(contents.tree):
        if type(leaf) is Tensor and any(piece.shape != leaf.shape for piece in leaf.pieces):
            yield path_text(path), leaf


def may_keep_shards_exact(rules: dict[str, str]) -> bool:
    """Whether a shard's values can keep it from being rounded, so that the ranks have to agree on that."""
    return bool(rules) and rules != _COMPACT_RULES


def _is_single_numbers(tensor: Tensor) -> bool:
    """Whether the tensor is one number, or a packed list of such tensors."""
    return math.prod(tensor.shape[1:] if tensor.meta.get("stacked") else tensor.shape) <= 1


def rounded_type(rounding: str) -> str:
    """Returns the type of the blobs that this rounding gives."""
    return "bfloat16" if rounding == COMPACT else rounding


def round_blob(blob: AnyBlob, rounding: str, source: Read) -> AnyBlob:
    """Returns a blob that rounds what `source` reads of `blob`; or `blob` itself, if its values do not fit the type."""
    from casckpt._format import rounded_blobs  # Here, so that listing a store does not wait for numpy.

    if rounding == COMPACT:
        return rounded_blobs.compact_blob(blob, _KEPT_BITS, source)
    return rounded_blobs.narrowed_blob(blob, rounding, source)


def warn_of_no_moments() -> None:
    warn(
        "precision='compact' finds nothing that it knows to be an optimizer's moment in float32 or bfloat16, so all is "
        "stored exactly. Save the optimizer too, or name what to round, as in precision={'optimizer': 'bf16'}"
    )


def _compacted(contents: Contents, round_one: Round, is_part: bool) -> Contents:
    moments = [tensor for tensor in find_moments(contents) if _can_compact(tensor)]
    if not moments and not is_part and not has_unstepped_optimizer(contents.tree):
        warn_of_no_moments()
    compacted = {}
    for tensor in moments:
        if kept_bits(tensor) is None:
            pieces = tuple(piece.with_blob(round_one(piece.blob, COMPACT)) for piece in tensor.pieces)
            # A moment that an earlier step stored exactly is not rounded now, so it must not be called compact.
            if not pieces or pieces[0].blob is not tensor.pieces[0].blob:
                compacted[tensor] = replace(tensor, pieces=pieces, meta={**tensor.meta, _BITS: _KEPT_BITS})
    return contents.with_tensors(compacted)


def _can_compact(moment: Tensor) -> bool:
    dtypes = {moment.dtype, *(piece.blob.dtype for piece in moment.pieces)}
    return dtypes <= _COMPACTED_TYPES and not _is_single_numbers(moment)
