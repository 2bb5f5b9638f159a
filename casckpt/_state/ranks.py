"""Takes one rank's tree out of a step's."""

from collections.abc import Callable

from casckpt._base.errors import NotFoundError
from casckpt._format.contents import Path, Ranks, Tensor, Tree, Typed, entries_of, path_text
from casckpt._format.merge import ABSENT, is_kind, same
from casckpt._state.adapter import SHARD


def pick_ranks(tree: Tree, pick: Callable[[Path, list[Tree]], Tree], path: Path = ()) -> Tree:
    """Returns a copy of the tree with each `Ranks` node replaced by what `pick` takes from its values."""
    if isinstance(tree, Tensor):
        return tree
    if isinstance(tree, Ranks):
        return pick_ranks(pick(path, tree.values), pick, path)
    if isinstance(tree, Typed):
        return Typed(tree.kind, pick_ranks(tree.value, pick, path), tree.meta)
    if isinstance(tree, dict):
        chosen = ((key, pick_ranks(child, pick, (*path, key))) for key, child in tree.items())
        return {key: child for key, child in chosen if not is_kind(child, ABSENT)}
    if isinstance(tree, (list, tuple)):
        return type(tree)(pick_ranks(child, pick, (*path, index)) for index, child in enumerate(tree))
    return tree


def shard_problem(saved: Tree, place: Tree) -> str | None:
    """Says what is wrong if `saved` is a shard that cannot be cut again, from another `place` in its tensor."""
    if not isinstance(saved, Typed) or saved.kind != SHARD or saved.meta in (None, place):
        return None
    return (
        "is another shard than this rank saved, and quantized shards cannot be cut again. Resume on the same mesh, "
        "with the ranks in the same order"
    )


def generators_for(rank: int, saved: list[Tree]) -> Tree:
    """Returns one rank's states of the global generators, given those of each rank that saved.

    A rank that is new gets those on which all agreed. Its others go on from its own seeds, which no rank has used.
    """
    if rank < len(saved):
        return saved[rank]
    first, *others = map(entries_of, saved)
    return {name: state for name, state in first.items() if all(same(state, other.get(name)) for other in others)}


def for_rank(tree: Tree, rank: int) -> Tree:
    """Returns the tree as one of the ranks saved it."""

    def pick(path: Path, values: list[Tree]) -> Tree:
        if not 0 <= rank < len(values):
            raise NotFoundError(f"{path_text(path)} was saved by {len(values)} ranks, so not by rank {rank}")
        return values[rank]

    return pick_ranks(tree, pick)
