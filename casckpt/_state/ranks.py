"""Joins the ranks' trees into one, and takes one rank's tree out again."""

import math
from collections.abc import Callable
from typing import Any

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._format.contents import Contents, Path, Ranks, Tensor, Tree, Typed, bare, leaves, path_text
from casckpt._format.names import short_hash
from casckpt._state.adapter import SHARDED

ON_RANK_0 = "on rank 0"
"""The kind of node that the other ranks put where rank 0 saves a replicated object. Merging removes it."""
ABSENT = "absent"
"""The kind of a rank's value for a key that only other ranks have."""


def merge_ranks(parts: list[Contents]) -> Contents:
    """Joins the ranks' stored contents. Of files with the same path, the lowest rank's is kept."""
    states = [part.rng for part in parts]
    rng = states[0] if _all_same(states) else Ranks(states)
    files = {file.path: file for part in reversed(parts) for file in part.files}
    tree = _Merger().merge([part.tree for part in parts], ())
    return Contents(tree, sorted(files.values(), key=lambda file: file.path), rng, parts[0].config)


def layout(node: Typed) -> str:
    """Equal for replicas of a module or optimizer, and not for pipeline stages with other names or shapes."""
    shapes = ((path, leaf.shape) for path, leaf in leaves(node) if type(leaf) is Tensor)
    return short_hash(node.meta["shapes"] if node.kind == "optimizer" else sorted(map(repr, shapes)), 16)


def _is(tree: Tree, kind: str) -> bool:
    return type(tree) is Typed and tree.kind == kind


def same(a: Tree, b: Tree) -> bool:
    """Whether two stored trees load as the same bits."""
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is Tensor:
        return a is b or _fingerprint(a) == _fingerprint(b)
    if kind is Typed:
        return a.kind == b.kind and same(a.meta, b.meta) and same(a.value, b.value)
    if kind is dict:
        return same(list(a), list(b)) and all(map(same, a.values(), b.values()))
    if kind is list or kind is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b) if kind is float or kind is complex else bool(a == b)


def _fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    pieces = [(piece.start, piece.shape, piece.blob.dtype, piece.blob.stored) for piece in tensor.pieces]
    return tensor.kind, tensor.dtype, tensor.shape, tensor.meta, pieces


def _all_same(values: list[Tree]) -> bool:
    return all(same(values[0], value) for value in values[1:])


def _needs_others(tree: Tree) -> bool:
    """Whether this rank's tree is incomplete without the other ranks'."""
    kind = type(tree)
    if kind is Typed:
        return tree.kind == ON_RANK_0 or _needs_others(tree.value)
    if kind is dict or kind is list or kind is tuple:
        return any(map(_needs_others, tree.values() if kind is dict else tree))
    return kind is Tensor and SHARDED in tree.meta


def _replicated(values: list[Tree], path: Path) -> Tree:
    first = values[0]
    if type(first) is not Typed or first.kind not in ("module", "optimizer"):
        raise UsageError(f"rank 0 has no module or optimizer at {path_text(path)}. Wrap it in PerRank")
    expected = Typed(ON_RANK_0, None, layout(first))
    if any(value != expected and not _is(value, ABSENT) for value in values[1:]):
        raise UsageError(
            f"the ranks' {first.kind}s at {path_text(path)} have different tensors, so rank 0's cannot stand for all. "
            "Wrap it in PerRank"
        )
    return first


class _Merger:
    def __init__(self) -> None:
        self._joined: dict[tuple[Any, ...], Tensor] = {}

    def merge(self, values: list[Tree], path: Path) -> Tree:
        present = [value for value in values if not _is(value, ABSENT)]
        first, kind = present[0], type(present[0])
        everywhere = len(present) == len(values)
        alike = all(type(value) is kind for value in present)
        shared = any(map(_needs_others, present))
        if not shared and _all_same(values):
            return first
        # Dicts are merged key by key, so that what agrees can be resumed by any number of ranks.
        keyed = kind is dict or (not path and type(bare(first)) is dict)
        if not shared and not (alike and everywhere and keyed):
            return Ranks(values)
        if any(_is(value, ON_RANK_0) for value in present):
            return _replicated(values, path)
        if alike and kind is Tensor:
            return self._join(present, path)
        if alike and kind is dict:
            keys = dict.fromkeys(key for value in present for key in value)
            absent = Typed(ABSENT, None)
            tables = [value if type(value) is dict else {} for value in values]
            return {key: self.merge([table.get(key, absent) for table in tables], (*path, key)) for key in keys}
        if alike and everywhere and kind is Typed and all(value.kind == first.kind for value in values):
            return Typed(first.kind, self.merge([value.value for value in values], path), first.meta)
        if alike and everywhere and kind in (list, tuple) and len(set(map(len, values))) == 1:
            rows = enumerate(zip(*values, strict=True))
            return kind(self.merge(list(row), (*path, index)) for index, row in rows)
        raise UsageError(f"the ranks have different things at {path_text(path)}. Give each its own key in the state")

    def _join(self, shards: list[Tensor], path: Path) -> Tensor:
        first = shards[0]
        # A rank without a piece cannot see a tie, so it has no say.
        key = tuple(shard for shard in shards if shard.pieces) or (first,)
        if key not in self._joined:
            pieces = sorted((piece for shard in shards for piece in shard.pieces), key=lambda piece: piece.start)
            agreed = all((shard.dtype, shard.shape) == (first.dtype, first.shape) for shard in shards)
            covered = sum(math.prod(piece.shape) for piece in pieces) == math.prod(first.shape)
            if not agreed or not covered or len({piece.start for piece in pieces}) < len(pieces):
                raise UsageError(
                    f"the ranks' shards of {path_text(path)} do not make up one tensor. All ranks that hold "
                    "it must save it, and different tensors need different keys in the state"
                )
            self._joined[key] = Tensor(first.dtype, first.shape, first.kind, pieces, first.meta)
        return self._joined[key]


def choose(tree: Tree, pick: Callable[[Path, list[Tree]], Tree], path: Path = ()) -> Tree:
    """A copy of the tree with each `Ranks` node replaced by what `pick` takes from its values."""
    kind = type(tree)
    if kind is Ranks:
        return choose(pick(path, tree.values), pick, path)
    if kind is Typed:
        return Typed(tree.kind, choose(tree.value, pick, path), tree.meta)
    if kind is dict:
        chosen = ((key, choose(child, pick, (*path, key))) for key, child in tree.items())
        return {key: child for key, child in chosen if not _is(child, ABSENT)}
    if kind is list or kind is tuple:
        return kind(choose(child, pick, (*path, index)) for index, child in enumerate(tree))
    return tree


def for_rank(tree: Tree, rank: int) -> Tree:
    def pick(path: Path, values: list[Tree]) -> Tree:
        if not 0 <= rank < len(values):
            raise NotFoundError(f"{path_text(path)} was saved by {len(values)} ranks, so not by rank {rank}")
        return values[rank]

    return choose(tree, pick)
