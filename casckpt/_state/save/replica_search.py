"""Finds out, as one of several ranks walks its state, which parts of it the other ranks hold too."""

from collections.abc import Callable

from casckpt._format.contents import LiveBlob, Path, Piece, Tensor, Typed, tensors_in
from casckpt._format.merge import SHARDED
from casckpt._state.adapter import Live
from casckpt._state.replicas import Replica, Replicas, Turns

REPLICATED = ("module", "optimizer")
"""The kinds of object that rank 0 may save for all."""


class ReplicaSearch:
    """Hears from the walker of each tensor and live object. With `keeps_replicas`, this rank takes a share of them."""

    def __init__(self, rank: int, ranks: int, keeps_replicas: bool) -> None:
        self._rank, self._ranks = rank, ranks
        self._turns = Turns() if keeps_replicas else None
        self.shards_met = 0
        """Counts up, so that the walker can tell whether an object holds a shard."""
        self.has_partitions = False
        """Whether some optimizer holds this rank's slice of a state that no rank has whole."""
        self._held: dict[Tensor[LiveBlob], list[Piece[LiveBlob]]] = {}
        """All that this rank holds of each sharded tensor, replicas included."""
        self._replicated: list[tuple[Path, Typed, Live]] = []
        self._optimizers: list[tuple[Path, Typed, Live]] = []
        self._in_replicas: set[Tensor[LiveBlob]] = set()
        self._per_rank: set[Tensor[LiveBlob]] = set()

    def note_tensor(self, tensor: Tensor[LiveBlob]) -> None:
        """Leaves a sharded tensor the pieces that this rank saves, and the replicas for which it is its turn."""
        if SHARDED not in tensor.meta:
            return
        self.shards_met += 1
        if tensor not in self._held:
            pieces = self._held[tensor] = tensor.pieces
            count = max((piece.count for piece in pieces if isinstance(piece, Replica)), default=0)
            turn = self._turns.take(tensor, count) if self._turns and count else None
            tensor.pieces = [piece for piece in pieces if not isinstance(piece, Replica) or turn in piece.numbers]

    def note_object(self, path: Path, node: Typed, live: Live, *, is_per_rank: bool, has_shards: bool) -> None:
        if is_per_rank:
            self._per_rank.update(tensors_in(node))
        elif live.kind in REPLICATED and not has_shards:
            if live.parameters:
                self._optimizers.append((path, node, live))
            else:
                self._in_replicas.update(tensors_in(node))
                self._replicated.append((path, node, live))

    def finish(self, tensor_of: Callable[[object], Tensor[LiveBlob] | None]) -> Replicas:
        """Returns what rank 0 can save for all, if it proves to be the same. `tensor_of` looks up a parameter.

        An optimizer is a replica if all its parameters are. That is known only now, as it may come before its module.
        """
        for path, node, live in self._optimizers:
            tensors = [tensor_of(parameter) for parameter in live.parameters]
            if self._in_replicas.issuperset(tensors):
                self._replicated.append((path, node, live))
            elif self._in_replicas:  # As under FSDP1, whose module gives whole tensors and whose optimizer has slices.
                self.has_partitions |= self._per_rank.isdisjoint(tensors)
        return Replicas(self._replicated, self._rank, self._ranks, self._turns, self._held)
