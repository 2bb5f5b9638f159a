"""What several ranks hold. The first replica is the one that is saved, once the others have been compared with it.

All can help to push it, so each of the others keeps a share, which it stores on its own node. A push goes by hashes,
so a share that differs from the first replica is simply not used.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from blake3 import blake3

from casckpt._format.contents import (
    Contents,
    LiveBlob,
    Path,
    Piece,
    Tensor,
    Tree,
    Typed,
    leaves,
    map_tensors,
    tensors_in,
)
from casckpt._format.merge import ON_RANK_0
from casckpt._state.adapter import Live
from casckpt._state.checksums import checksum
from casckpt._state.memory import fits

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


class Turns:
    """Deals tensors out evenly by size. Every rank meets the same ones in the same order, so all agree."""

    def __init__(self) -> None:
        self._loads: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, tensor: Tensor[LiveBlob], count: int) -> int:
        """The number of the replica whose turn it is."""
        loads = self._loads[count] = self._loads[count] or [0] * count
        number = loads.index(min(loads))
        loads[number] += tensor.nbytes
        return number


@functools.lru_cache(8)
def _has_room_for(nbytes: int) -> bool:
    """Asked once for each size: it takes time, and the snapshots themselves would change the answer."""
    return fits(nbytes)


def _is_on_a_device(blob: LiveBlob) -> bool:
    return getattr(blob.read, "device", None) is not None


class _Copy:
    """This rank's copy of one module or optimizer."""

    def __init__(self, path: Path, node: Typed, live: Live) -> None:
        self.name = f"{node.kind}s at state" + "".join(f"[{key!r}]" for key in path)
        self.node, self.own = node, replace(node)
        """`node` is in the tree, and may be changed to a mark. `own` stays as it was captured."""
        self.may_differ = live.unsynchronized() if live.unsynchronized else None
        """The keys of its buffers. None if they are not known, so that no values can be compared."""


class _Mirror:
    """This rank's pieces of a DTensor, which its placements say that other ranks hold too."""

    def __init__(self, tensor: Tensor[LiveBlob], held: list[Piece[LiveBlob]]) -> None:
        self.name = held[0].blob.name.rpartition("@")[0]
        self.tensor, self.held, self.share = tensor, held, tensor.pieces


class Replicas:
    """This rank's copies of the modules and optimizers that should be the same on all ranks, and of DTensors' shards.

    A copy that turns out to differ has to be saved, so its values must last until it has been compared. Those in host
    memory go into the rank's snapshot, which is taken while rank 0 takes its own, and are compared in the background.
    Copying from every GPU would slow rank 0's copy and take the host's memory, so those are compared where they are.
    """

    def __init__(
        self,
        found: Sequence[tuple[Path, Typed, Live]],
        rank: int,
        ranks: int,
        turns: Turns | None,
        shards: Mapping[Tensor[LiveBlob], list[Piece[LiveBlob]]] | None = None,
    ) -> None:
        """`shards` has all that this rank holds of each sharded tensor, whose own `pieces` are those that it stores."""
        self._rank, self._ranks, self._turns = rank, ranks, turns
        paths = {path for path, _, _ in found}
        self._copies = [
            _Copy(path, node, live)
            for path, node, live in found
            if not any(path[:length] in paths for length in range(len(path)))
        ]
        self._mirrors = [
            _Mirror(tensor, held)
            for tensor, held in (shards or {}).items()
            if tensor.kind == "torch" and held and isinstance(held[0], Replica | Original)
        ]
        tensors = dict.fromkeys(tensors_in([copy.own for copy in self._copies]))
        whole = [piece.blob for tensor in tensors for piece in tensor.pieces]
        whole += [mirror.held[0].blob for mirror in self._mirrors if mirror.held[0].shape == mirror.tensor.shape]
        nbytes = sum(blob.size for blob in whole)
        # All the ranks may be on this machine, and not every launcher says how many are. The replicas of a shard cost
        # their node no more than the original costs its own.
        self.are_live = any(map(_is_on_a_device, whole)) or (nbytes > 0 and not _has_room_for(nbytes * ranks))
        """Whether only the first rank takes a snapshot of them, so they must be compared before training goes on."""
        self.unshared_bytes = nbytes if self.are_live and not rank else 0
        """What this rank's snapshot holds, and those of the other ranks do not."""
        self._on_devices: dict[LiveBlob, object] = {}
        if self.are_live:
            blobs = whole + [piece.blob for mirror in self._mirrors for piece in mirror.held]
            self._on_devices = {blob: blob.read for blob in blobs if _is_on_a_device(blob)}
            self.keep_only(())
        else:
            for mirror in self._mirrors:
                mirror.tensor.pieces = mirror.held

    def __bool__(self) -> bool:
        return bool(self._copies or self._mirrors)

    def digests(self) -> dict[str, str]:
        """For each copy, by a name for messages: a hash of its tensors' names, types, shapes and values."""
        return {copy.name: self._digest(copy) for copy in self._copies}

    def _digest(self, copy: _Copy) -> str:
        buffers = {_WRAPPER_NAME.sub("", key) for key in copy.may_differ or ()}
        meta = copy.own.meta
        # An optimizer has no tensors before its first step, but knows the shapes of its parameters.
        rows = [repr(meta.get("shapes"))] if isinstance(meta, dict) and "shapes" in meta else []
        for path, leaf in leaves(copy.own):
            if isinstance(leaf, Tensor):
                is_compared = copy.may_differ is not None and not (path and path[0] in buffers)
                blob = leaf.pieces[0].blob
                values = checksum(blob, self._on_devices.get(blob)) if is_compared else ""
                rows.append(repr((path, leaf.dtype, leaf.shape, values)))
        return blake3("\n".join(sorted(rows)).encode()).hexdigest(16)

    @functools.cached_property
    def balances(self) -> dict[str, int]:
        """For each DTensor, a number. Those of all ranks add up to 0 if every piece is the same as its replicas.

        A replica adds its hash, and the original takes its own away once for each, so no rank need know the others.
        """
        balances: defaultdict[str, int] = defaultdict(int)
        for mirror in self._mirrors:
            for piece in mirror.held:
                text = repr((piece.blob.name, checksum(piece.blob, self._on_devices.get(piece.blob))))
                weight = 1 - piece.count if isinstance(piece, Original) else 1
                balances[mirror.name] += weight * int(blake3(text.encode()).hexdigest(16), 16)
        return balances

    def keep_only(self, names: Collection[str]) -> None:
        """Has this rank save the named copies and DTensors itself, and leave the others to their first rank."""
        for mirror in self._mirrors:
            own = [Piece(piece.start, piece.shape, piece.blob) for piece in mirror.held]
            mirror.tensor.pieces = own if mirror.name in names else mirror.share
        if not self._rank:
            return
        for copy in self._copies:
            node, whole = copy.node, copy.own
            if copy.name in names:
                node.kind, node.value, node.meta = whole.kind, whole.value, whole.meta
            elif node.kind != ON_RANK_0:
                node.kind, node.value, node.meta = ON_RANK_0, self._share_of(whole.value), None

    def _share_of(self, replica: Tree) -> Tree:
        """The same tree, so that it is rounded as rank 0's is, with pieces only where it is this rank's turn."""
        if not self._turns:
            return None
        shares: dict[Tensor[LiveBlob], Tree] = {}
        for tensor in sorted(dict.fromkeys(tensors_in(replica)), key=lambda tensor: -tensor.nbytes):
            is_mine = self._turns.take(tensor, self._ranks) == self._rank
            pieces = [Replica(p.start, p.shape, p.blob, [self._rank], self._ranks) for p in tensor.pieces if is_mine]
            shares[tensor] = replace(tensor, pieces=[*pieces])
        return map_tensors(replica, lambda _, tensor: shares[tensor])


def without_replicas(contents: Contents) -> Contents:
    done: dict[Tensor, Tensor] = {}

    def strip(path: Path, tensor: Tensor) -> Tree:
        if tensor not in done:
            own = [piece for piece in tensor.pieces if not isinstance(piece, Replica)]
            done[tensor] = tensor if len(own) == len(tensor.pieces) else replace(tensor, pieces=own)
        return done[tensor]

    return replace(contents, tree=map_tensors(contents.tree, strip))
