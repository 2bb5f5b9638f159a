"""Pieces that several ranks hold. The first replica is the one that is saved, but all can help to push it.

So each of the others keeps a share of them, which it stores on its own node. A push goes by hashes, so a replica that
differs from the first is simply not used.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from casckpt._format.contents import Blob, Contents, Path, Piece, Tensor, Tree, map_tensors


@dataclass(eq=False, slots=True)
class Replica(Piece):
    """A piece that another rank saves. This rank has these `numbers` of its `count` replicas."""

    numbers: Collection[int]
    count: int


class Turns:
    """Deals tensors out evenly by size. Every rank meets the same ones in the same order, so all agree."""

    def __init__(self) -> None:
        self._loads: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, tensor: Tensor, count: int) -> int:
        """The number of the replica whose turn it is."""
        loads = self._loads[count] = self._loads[count] or [0] * count
        number = loads.index(min(loads))
        loads[number] += tensor.nbytes
        return number


def replica_blobs(contents: Contents) -> list[Blob]:
    return [piece.blob for tensor in contents.tensors() for piece in tensor.pieces if isinstance(piece, Replica)]


def without_replicas(contents: Contents) -> Contents:
    done: dict[Tensor, Tensor] = {}

    def strip(path: Path, tensor: Tensor) -> Tree:
        if tensor not in done:
            own = [piece for piece in tensor.pieces if not isinstance(piece, Replica)]
            done[tensor] = tensor if len(own) == len(tensor.pieces) else replace(tensor, pieces=own)
        return done[tensor]

    return replace(contents, tree=map_tensors(contents.tree, strip))
