"""Turns a live state into a tree whose blobs still read from the live tensors."""

from collections.abc import Collection
from dataclasses import dataclass

from casckpt._base.errors import UsageError
from casckpt._format.contents import LiveBlob, Path, Tree, tensors_in
from casckpt._format.merge import SHARDED
from casckpt._state.adapter import Arrays, Stateful
from casckpt._state.generators import global_states
from casckpt._state.replicas import REPLICATED, Replica, Replicas
from casckpt._state.save.first_save import FirstSaveCheck
from casckpt._state.save.walker import Walker

_SMALLEST_MEASURED = 1024


@dataclass(slots=True)
class Capture:
    """What one rank saves of a live state. Its blobs read from the tensors themselves, until it is staged."""

    tree: Tree
    """The state, with all its replicas. Once those are compared, `Replicas.apply` leaves them to their first rank."""
    rng: Tree
    """The global random number generators."""
    blobs: list[LiveBlob]
    """The blobs that go into the snapshot, each once."""
    withheld: str
    """What had to be left out of `tree`, and why. It is empty if the tree is complete."""
    sharded: bool
    """Whether this rank has to write pieces of a tensor that is spread over the ranks."""
    partitioned: bool
    """Whether it has a slice of an optimizer's state, of which each rank has another."""
    replicas: Replicas | None
    """What this rank has to compare with the others, if anything."""

    @property
    def unshared_bytes(self) -> int:
        """How many bytes this rank's snapshot holds that those of the other ranks do not."""
        return self.replicas.unshared_bytes if self.replicas else 0


def capture(
    state: object,
    rank: int = 0,
    ranks: int = 1,
    keeps_replicas: bool = False,
    *,
    check: bool = True,
    fresh_classes: set[type] | None = None,
) -> Capture:
    """Returns what this rank has to write of `state`. Until that is staged, the tensors must not change.

    With `check`, for a first save, it refuses whatever `resume` could not bring back into a state that starts with
    `fresh_classes`. With `keeps_replicas`, it includes this rank's share of what another rank saves.
    """
    replicas = Replicas(rank, ranks, keeps_replicas) if ranks > 1 else None
    walker = Walker(replicas, FirstSaveCheck(fresh_classes) if check else None)
    tree = walker.root(state)
    # After the tree: taking a loader's state may draw a seed.
    rng = Walker().walk(global_states(), ("<rng>",), 1)
    return _summarise(tree, rng, walker)


def measure(state: object, rank: int = 0, ranks: int = 1, keeps_replicas: bool = False) -> tuple[int, int]:
    """Estimates a snapshot's size, as the arguments for `Stager.prepare`. It has no side effects and never refuses."""
    measurer = _Measurer(Replicas(rank, ranks, keeps_replicas) if ranks > 1 else None)
    try:
        found = _summarise(measurer.root(state), None, measurer)
    except UsageError:
        return 0, 0
    return sum(blob.size for blob in found.blobs), found.unshared_bytes


def _summarise(tree: Tree, rng: Tree, walker: Walker) -> Capture:
    replicas = walker.replicas if walker.replicas and walker.replicas.finish(walker.tensor_of) else None
    in_snapshot = replicas.apply(tree, ()) if replicas else tree
    tensors = dict.fromkeys(tensors_in([in_snapshot, rng]))
    shards = (piece for tensor in tensors if SHARDED in tensor.meta for piece in tensor.pieces)
    return Capture(
        tree,
        rng,
        blobs=[piece.blob for tensor in tensors for piece in tensor.pieces],
        withheld=walker.withheld,
        sharded=any(not isinstance(piece, Replica) for piece in shards),
        partitioned=bool(walker.replicas and walker.replicas.has_partitions),
        replicas=replicas,
    )


class _Measurer(Walker):
    """Walks only what takes much memory."""

    def stateful(self, value: object, stateful: Stateful, path: Path, depth: int) -> Tree:
        # Other objects hold little, and may have no state yet or draw random numbers when asked for it.
        return super().stateful(value, stateful, path, depth) if stateful.kind in (*REPLICATED, "nnx") else None

    def array(self, arrays: Arrays, array: object, path: Path, depth: int) -> Tree:
        # Tiny arrays take most of the time and little of the memory. With ranks, they also tell what is a replica.
        is_negligible = not self.replicas and getattr(array, "nbytes", 0) < _SMALLEST_MEASURED
        return None if is_negligible else super().array(arrays, array, path, depth)

    def pack(self, container: Collection[object], path: Path) -> Tree:
        # Packing is most of a save's work, too much for an estimate. Leave out what looks as if it would pack.
        first = dict([next(iter(container.items()))]) if isinstance(container, dict) else [next(iter(container))]
        return super().pack(first, path)
