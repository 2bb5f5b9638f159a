"""Turns live state into a tree whose blobs still read from the live tensors."""

from collections.abc import Collection
from dataclasses import dataclass

from casckpt._base.errors import UsageError
from casckpt._format.contents import LiveBlob, Path, Tree, tensors_in
from casckpt._format.merge import SHARDED
from casckpt._state.adapter import Arrays, Live, LiveSource
from casckpt._state.generators import global_states
from casckpt._state.replicas import REPLICATED, Replica, Replicas
from casckpt._state.save.walker import Walker

_SMALLEST_MEASURED = 1024


@dataclass(slots=True)
class Capture:
    """What one rank saves of a live state. Its blobs read from the tensors themselves, until it is staged."""

    tree: Tree
    """It has all the replicas. Once those have been compared, `Replicas.apply` leaves them to their first rank."""
    rng: Tree
    blobs: list[LiveBlob]
    """Those that go into the snapshot, each once."""
    nbytes: int
    pinned: bool
    """Whether some tensor would be copied faster into pinned memory."""
    sharded: bool
    """Whether this rank has to write pieces of a tensor that is spread over the ranks."""
    partitioned: bool
    """Whether it has a slice of an optimizer's state, of which each rank has another."""
    replicas: Replicas | None
    """None if this rank has nothing to compare with the others."""
    withheld: str
    """The place of a value that was left out of `tree`, and why; or empty."""

    @property
    def unshared_bytes(self) -> int:
        """What this rank's snapshot holds, and those of the other ranks do not."""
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
    """What this rank has to write of `state`. Until it is staged, the tensors must not change.

    With `check`, for a first save, it refuses whatever `resume` could not bring back into a state that starts with
    `fresh_classes`. Without, it withholds a string that it would refuse.
    With `keeps_replicas`, it includes this rank's share of what another rank saves.
    """
    replicas = Replicas(rank, ranks, keeps_replicas) if ranks > 1 else None
    walker = Walker(replicas, check=check, fresh_classes=fresh_classes, may_withhold=not check)
    tree = walker.root(state)
    # After the tree: taking a loader's state may draw a seed.
    rng = Walker().walk(global_states(), ("<rng>",), 1)
    return _summary(tree, rng, walker)


def measure(state: object, rank: int = 0, ranks: int = 1, keeps_replicas: bool = False) -> tuple[int, bool, int]:
    """The arguments for `Stager.prepare`. Unlike `capture`, it has no side effects and refuses nothing."""
    measurer = _Measurer(Replicas(rank, ranks, keeps_replicas) if ranks > 1 else None)
    try:
        found = _summary(measurer.root(state), None, measurer)
    except UsageError:
        return 0, False, 0
    return found.nbytes, found.pinned, found.unshared_bytes


def _summary(tree: Tree, rng: Tree, walker: Walker) -> Capture:
    replicas = walker.replicas if walker.replicas and walker.replicas.finish(walker.tensor_of) else None
    tensors = dict.fromkeys(tensors_in([replicas.apply(tree, ()) if replicas and replicas.are_live else tree, rng]))
    blobs = [piece.blob for tensor in tensors for piece in tensor.pieces]
    pinned = any(isinstance(blob.read, LiveSource) and blob.read.wants_pinned for blob in blobs)
    shards = (piece for tensor in tensors if SHARDED in tensor.meta for piece in tensor.pieces)
    sharded = any(not isinstance(piece, Replica) for piece in shards)
    size = sum(blob.size for blob in blobs)
    partitioned = walker.has_partitions or bool(walker.replicas and walker.replicas.has_partitions)
    return Capture(tree, rng, blobs, size, pinned, sharded, partitioned, replicas, walker.withheld)


class _Measurer(Walker):
    """Walks only what takes much memory, and has no side effects."""

    def live(self, value: object, live: Live, path: Path, depth: int) -> Tree:
        # Other objects hold little, and may have no state yet or draw random numbers when asked for it.
        return super().live(value, live, path, depth) if live.kind in (*REPLICATED, "nnx") else None

    def array(self, adapter: Arrays, array: object, path: Path, depth: int) -> Tree:
        # Tiny arrays take most of the time and little of the memory. With ranks, they also tell what is a replica.
        is_negligible = not self.replicas and getattr(array, "nbytes", 0) < _SMALLEST_MEASURED
        return None if is_negligible else super().array(adapter, array, path, depth)

    def pack(self, container: Collection[object], path: Path) -> Tree:
        # Packing is most of a save's work, too much for an estimate. Leave out what looks as if it would pack.
        first = dict([next(iter(container.items()))]) if isinstance(container, dict) else [next(iter(container))]
        return super().pack(first, path)
