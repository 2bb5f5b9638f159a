"""Joins what the ranks of a save have stored into the contents of one step."""

from typing import TypeVar

from casckpt._base.errors import UsageError
from casckpt._format.body import covers
from casckpt._format.contents import Contents, Path, Piece, Ranks, Tensor, Tree, Typed, bare, path_text
from casckpt._format.rank_files import join_files

T = TypeVar("T")

SHARDED = "sharded"
"""The key in the `meta` of a tensor whose pieces are spread over the ranks."""
ON_RANK_0 = "on rank 0"
"""The kind of node that the other ranks put where rank 0 saves a replicated object. Merging removes it."""
ABSENT = "absent"
"""The kind of a rank's value for a key that only other ranks have."""
_ABSENT_VALUE = Typed(ABSENT, None)


def merge_ranks(parts: list[Contents], *, are_all: bool = True) -> Contents:
    """Joins the ranks' stored contents, rank 0's first. Unless they `are_all`, sharded tensors may lack pieces."""
    states = [part.rng for part in parts]
    rng = states[0] if _all_same(states) else Ranks(states)
    tree = _Merger(are_all).merge([part.tree for part in parts], ())
    return Contents(tree, join_files([part.files for part in parts]), rng, parts[0].config)


def is_sharded(tensor: Tensor) -> bool:
    return SHARDED in tensor.meta


def is_kind(tree: Tree, kind: str) -> bool:
    """Whether the tree is a `Typed` node of that kind."""
    return isinstance(tree, Typed) and tree.kind == kind


def same(a: Tree, b: Tree) -> bool:
    """Whether two stored trees load as the same bits."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or _fingerprint(a) == _fingerprint(b)
    if isinstance(a, Typed) and isinstance(b, Typed):
        return a.kind == b.kind and same(a.meta, b.meta) and same(a.value, b.value)
    if isinstance(a, dict) and isinstance(b, dict):
        return same(list(a), list(b)) and all(map(same, a.values(), b.values()))
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b) if isinstance(a, (float, complex)) else a == b


def _fingerprint(tensor: Tensor) -> tuple[object, ...]:
    pieces = [(piece.start, piece.shape, piece.blob.dtype, piece.blob.stored) for piece in tensor.pieces]
    return tensor.kind, tensor.dtype, tensor.shape, tensor.meta, pieces


def _all_same(values: list[Tree]) -> bool:
    return all(same(values[0], value) for value in values[1:])


def _needs_others(tree: Tree) -> bool:
    """Whether this rank's tree is incomplete without the other ranks'."""
    if isinstance(tree, Typed):
        return tree.kind == ON_RANK_0 or _needs_others(tree.value)
    if isinstance(tree, (dict, list, tuple)):
        return any(map(_needs_others, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, Tensor) and is_sharded(tree)


def _replicated(values: list[Tree], path: Path) -> Tree:
    """Returns rank 0's value, which the other ranks have left to it."""
    if not all(is_kind(value, ON_RANK_0) or is_kind(value, ABSENT) for value in values[1:]):
        raise UsageError(f"only some ranks have a replica at {path_text(path)}. Wrap it in PerRank on all of them")
    return values[0]


def _of_type(values: list[Tree], kind: type[T]) -> list[T]:
    return [value for value in values if isinstance(value, kind)]


class _Merger:
    """Merges the ranks' trees by the rules in docs/contributing/format.md#roots-and-tables. Ties stay."""

    def __init__(self, are_all: bool) -> None:
        self._are_all = are_all
        self._joined: dict[tuple[Tensor, ...], Tree] = {}

    def merge(self, values: list[Tree], path: Path) -> Tree:
        """Returns the step's value at `path`, given each rank's."""
        present = [value for value in values if not is_kind(value, ABSENT)]
        first = present[0] if present else values[0]
        is_everywhere = len(present) == len(values)
        has_one_type = all(type(value) is type(first) for value in present)
        if not any(map(_needs_others, present)):
            if _all_same(values):
                return first
            # Dicts are merged key by key, so that what agrees can be resumed by any number of ranks.
            has_keys = isinstance(first, dict) or (not path and isinstance(bare(first), dict))
            if not (has_one_type and is_everywhere and has_keys):
                return Ranks(values)
        if any(is_kind(value, ON_RANK_0) for value in present):
            return _replicated(values, path)
        if has_one_type and isinstance(first, Tensor):
            joined = self._join(_of_type(present, Tensor), path)
            if isinstance(joined, Ranks) and not is_everywhere:
                own = iter(joined.values)
                return Ranks([value if is_kind(value, ABSENT) else next(own) for value in values])
            return joined
        if has_one_type and isinstance(first, dict):
            dicts = [value if isinstance(value, dict) else {} for value in values]
            keys = dict.fromkeys(key for each in dicts for key in each)
            return {key: self.merge([each.get(key, _ABSENT_VALUE) for each in dicts], (*path, key)) for key in keys}
        if isinstance(first, Typed) and all(is_kind(value, first.kind) for value in values):
            return Typed(first.kind, self.merge([value.value for value in _of_type(values, Typed)], path), first.meta)
        if has_one_type and is_everywhere and isinstance(first, (list, tuple)):
            sequences = [value for value in values if isinstance(value, (list, tuple))]
            if len(set(map(len, sequences))) == 1:
                rows = enumerate(zip(*sequences, strict=True))
                return type(first)(self.merge(list(row), (*path, index)) for index, row in rows)
        raise UsageError(f"the ranks have different things at {path_text(path)}. Give each its own key in the state")

    def _join(self, shards: list[Tensor], path: Path) -> Tree:
        # A rank without a piece cannot see a tie, so it has no say.
        key = tuple(shard for shard in shards if shard.pieces) or (shards[0],)
        if key not in self._joined:
            self._joined[key] = _whole_tensors(shards, path, self._are_all)
        return self._joined[key]


def _whole_tensors(shards: list[Tensor], path: Path, are_all: bool) -> Tree:
    """Returns the tensor that the ranks' shards make up.

    Under data parallelism around tensor parallelism, several groups of ranks each hold all of it. If their values
    differ, each rank gets its own group's.
    """
    first = shards[0]
    groups: list[dict[tuple[int, ...], Piece]] = [{}]
    group_of = []
    for shard in shards:
        starts = [piece.start for piece in shard.pieces]
        number = next((at for at, group in enumerate(groups) if group.keys().isdisjoint(starts)), len(groups))
        if number == len(groups):
            groups.append({})
        groups[number].update(zip(starts, shard.pieces, strict=True))
        group_of.append(number)
    agreed = all((shard.dtype, shard.shape) == (first.dtype, first.shape) for shard in shards)
    try:
        fits = agreed and (not are_all or all(covers(list(group.values()), first.shape) for group in groups))
    except ValueError as error:
        raise UsageError(f"the shards of {path_text(path)} could never be read back, as {error}") from None
    if not fits:
        raise UsageError(
            f"the ranks' shards of {path_text(path)} do not make up one tensor. All ranks that hold "
            "it must save it, and different tensors need different keys in the state"
        )
    wholes: list[Tree] = [first.with_pieces(group[start] for start in sorted(group)) for group in groups]
    return wholes[0] if _all_same(wholes) else Ranks([wholes[number] for number in group_of])
