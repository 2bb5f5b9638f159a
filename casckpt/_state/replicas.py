"""Finds what several ranks hold. The first replica is saved, once the others have been compared with it.

All can help to push it, so each of the others keeps a share, which it stores on its own node. A push goes by hashes,
so a share that differs from the first replica is simply not used.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blake3 import blake3

from casckpt._format.contents import (
    Contents,
    LiveBlob,
    LiveTensor,
    Path,
    Piece,
    Tensor,
    Tree,
    Typed,
    entries_of,
    leaves,
    map_nodes,
    map_tensors,
    tensors_in,
)
from casckpt._format.merge import ON_RANK_0, SHARDED
from casckpt._state.adapter import SHARD, Stateful
from casckpt._state.checksums import checksum

REPLICATED = ("module", "optimizer")
"""The kinds of object that rank 0 may save for all."""

# FSDP1 and activation checkpointing put such a name into a buffer's path, but not into its key in the state.
_WRAPPER_NAME = re.compile(r"\b_\w+_wrapped_module\.")


@dataclass(frozen=True, eq=False, slots=True)
class Replica(Piece[LiveBlob]):
    """A piece that another rank saves. This rank has these `numbers` of its `count` replicas."""

    numbers: Collection[int]
    count: int


@dataclass(frozen=True, eq=False, slots=True)
class Original(Piece[LiveBlob]):
    """A piece of a DTensor that this rank saves, as the first of `count` replicas."""

    count: int


class _ObjectCopy(NamedTuple):
    """This rank's copy of one module or optimizer."""

    node: Typed
    parameters: Sequence[object]
    buffers: Collection[str] | None
    """The keys that may differ between the ranks. None if they are not known, so that no values can be compared."""


class Replicas:
    """One rank's copies of the modules and optimizers that should be the same on all ranks, and of DTensors' shards.

    The walker notes what it meets, and then calls `finish`. The ranks compare `digests` and `balances`, and each
    calls `apply` with the result.

    Copies are compared where they are, before `save` returns, so only their first rank takes them into its snapshot.
    """

    def __init__(self, rank: int, ranks: int, keeps_share: bool) -> None:
        self._rank, self._ranks = rank, ranks
        self._keeps_share = keeps_share
        self.has_partitions = False
        """Whether some optimizer holds this rank's slice of a state that no rank has whole."""
        self.unshared_bytes = 0
        """What this rank's snapshot holds, and those of the other ranks do not."""
        self._copies: dict[Path, _ObjectCopy] = {}
        self._replicated_dtensors: list[LiveTensor] = []
        """The DTensors whose placements say that other ranks hold this rank's pieces too."""
        self._shares: dict[LiveTensor, LiveTensor] = {}
        """What this rank stores of each tensor whose replicas agree."""
        self._per_rank: set[LiveTensor] = set()
        self._bytes_dealt: dict[int, list[int]] = {}
        self._on_devices: dict[LiveBlob, object] = {}
        """The sources of the blobs that lie on a device. Staging replaces a blob's own."""

    def note_tensor(self, tensor: LiveTensor) -> LiveTensor:
        """Hears of each tensor once, and returns what is to stand for it in the tree."""
        if SHARDED not in tensor.meta or not any(isinstance(piece, Replica | Original) for piece in tensor.pieces):
            return tensor
        count = max((piece.count for piece in tensor.pieces if isinstance(piece, Replica)), default=0)
        turn = self._take_turn(tensor, count) if self._keeps_share and count else None
        share = tensor.with_pieces(p for p in tensor.pieces if not isinstance(p, Replica) or turn in p.numbers)
        if tensor.kind != "torch":  # JAX keeps its own replicas equal.
            return share
        self._replicated_dtensors.append(tensor)
        self._shares[tensor] = share
        return tensor

    def note_object(self, path: Path, node: Typed, stateful: Stateful, is_per_rank: bool) -> None:
        """Hears of each stateful object, once its tree is made."""
        self.has_partitions |= stateful.is_partitioned
        if is_per_rank:
            self._per_rank.update(tensors_in(node))
        elif stateful.kind in REPLICATED and not _has_shards(node):
            buffers = stateful.unsynchronized() if stateful.unsynchronized else None
            self._copies[path] = _ObjectCopy(node, stateful.parameters, buffers)

    def finish(self, tensor_of: Callable[[object], LiveTensor | None]) -> bool:
        """Ends the search, and returns whether there is anything to compare. `tensor_of` looks up a parameter."""
        self._drop_other_optimizers(tensor_of)
        found = self._copies
        self._copies = {path: found[path] for path in found if not any(path[:n] in found for n in range(len(path)))}
        in_copies = dict.fromkeys(tensors_in([copy.node for copy in self._copies.values()]))
        blobs = [piece.blob for tensor in (*in_copies, *self._replicated_dtensors) for piece in tensor.pieces]
        self._on_devices = {blob: blob.read for blob in blobs if getattr(blob.read, "device", None) is not None}
        if self._rank == 0:
            whole = [tensor for tensor in self._replicated_dtensors if tensor.pieces[0].shape == tensor.shape]
            self.unshared_bytes = sum(tensor.nbytes for tensor in (*in_copies, *whole))
        return bool(self._copies or self._replicated_dtensors)

    def _drop_other_optimizers(self, tensor_of: Callable[[object], LiveTensor | None]) -> None:
        """Forgets each optimizer whose parameters are not all in replicated modules."""
        in_modules = set(tensors_in([copy.node for copy in self._copies.values() if not copy.parameters]))
        for path, copy in list(self._copies.items()):
            if not in_modules.issuperset(tensors := list(map(tensor_of, copy.parameters))):
                del self._copies[path]
                # As under FSDP1, whose module gives whole tensors and whose optimizer has slices.
                self.has_partitions |= bool(in_modules) and self._per_rank.isdisjoint(tensors)

    def digests(self) -> dict[str, str]:
        """Returns a hash of each copy's tensor names, types, shapes and values, by a name for messages."""
        return {_name(path, copy.node): self._digest(copy) for path, copy in self._copies.items()}

    def _digest(self, copy: _ObjectCopy) -> str:
        buffers = {_WRAPPER_NAME.sub("", key) for key in copy.buffers or ()}
        # An optimizer has no tensors before its first step, but knows the shapes of its parameters.
        rows = [repr(entries_of(copy.node.meta).get("shapes"))]
        for path, leaf in leaves(copy.node):
            if isinstance(leaf, Tensor):
                is_compared = copy.buffers is not None and not (path and path[0] in buffers)
                values = self._checksum(leaf.pieces[0].blob) if is_compared else ""
                rows.append(repr((path, leaf.dtype, leaf.shape, values)))
        return blake3("\n".join(sorted(rows)).encode()).hexdigest(16)

    def balances(self) -> dict[str, int]:
        """Returns a number for each DTensor. Those of all ranks add up to 0 if all its replicas agree.

        A replica adds its hash, and the original takes its own away once for each, so no rank need know the others.
        """
        balances: defaultdict[str, int] = defaultdict(int)
        for tensor in self._replicated_dtensors:
            for piece in tensor.pieces:
                text = repr((piece.blob.name, self._checksum(piece.blob)))
                weight = 1 - piece.count if isinstance(piece, Original) else 1
                balances[_shard_name(tensor)] += weight * int(blake3(text.encode()).hexdigest(16), 16)
        return balances

    def _checksum(self, blob: LiveBlob) -> str:
        return checksum(blob, self._on_devices.get(blob))

    def apply(self, tree: Tree, unlike: Collection[str]) -> Tree:
        """Returns what this rank saves of the tree: the copies and DTensors named `unlike`, and shares of the rest."""
        saved = {
            tensor: tensor.with_pieces(Piece(piece.start, piece.shape, piece.blob) for piece in tensor.pieces)
            if _shard_name(tensor) in unlike
            else self._shares[tensor]
            for tensor in self._replicated_dtensors
        }

        def change(path: Path, node: Tree) -> Tree:
            if isinstance(node, Tensor):
                return saved.get(node, node)
            if self._rank and isinstance(node, Typed) and path in self._copies:
                is_agreed = node.kind == self._copies[path].node.kind and _name(path, node) not in unlike
                return Typed(ON_RANK_0, self._share_of(node.value)) if is_agreed else node
            return node

        return map_nodes(tree, change) if saved or self._rank else tree

    def _share_of(self, replica: Tree) -> Tree:
        """Returns this rank's share: the same tree, to be rounded as rank 0's is, with only some pieces."""
        if not self._keeps_share:
            return None
        rank, ranks = self._rank, self._ranks
        for tensor in sorted(tensors_in(replica), key=lambda tensor: -tensor.nbytes):
            if tensor not in self._shares:
                pieces = tensor.pieces if self._take_turn(tensor, ranks) == rank else ()
                self._shares[tensor] = tensor.with_pieces(
                    Replica(p.start, p.shape, p.blob, [rank], ranks) for p in pieces
                )
        return map_tensors(replica, lambda _, tensor: self._shares[tensor])

    def _take_turn(self, tensor: LiveTensor, count: int) -> int:
        """Deals tensors out among `count` replicas, evenly by size. All ranks meet the same ones in the same order."""
        dealt = self._bytes_dealt[count] = self._bytes_dealt.get(count) or [0] * count
        number = dealt.index(min(dealt))
        dealt[number] += tensor.nbytes
        return number


def without_replicas(contents: Contents) -> Contents:
    """Returns the contents without the share of the replicas."""
    return contents.with_tensors(
        {
            tensor: tensor.with_pieces(piece for piece in tensor.pieces if not isinstance(piece, Replica))
            for tensor in contents.tensors()
            if any(isinstance(piece, Replica) for piece in tensor.pieces)
        }
    )


def _has_shards(tree: Tree) -> bool:
    if isinstance(tree, Typed):
        return tree.kind == SHARD or _has_shards(tree.value)
    if isinstance(tree, dict | list | tuple):
        return any(map(_has_shards, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, Tensor) and SHARDED in tree.meta


def _name(path: Path, node: Typed) -> str:
    return f"{node.kind}s at state" + "".join(f"[{key!r}]" for key in path)


def _shard_name(tensor: LiveTensor) -> str:
    return tensor.pieces[0].blob.name.rpartition("@")[0]
