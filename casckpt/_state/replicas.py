"""What several ranks hold. The first replica is the one that is saved, once the others have been compared with it.

All can help to push it, so each of the others keeps a share, which it stores on its own node. A push goes by hashes,
so a share that differs from the first replica is simply not used.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from blake3 import blake3

from casckpt._format.contents import Blob, Contents, Path, Piece, Tensor, Tree, Typed, leaves, map_tensors, tensors_in
from casckpt._state.adapter import Live
from casckpt._state.checksums import checksum
from casckpt._state.memory import fits
from casckpt._state.ranks import ON_RANK_0

# FSDP1 and activation checkpointing put such a name into a buffer's path, but not into its key in the state.
_WRAPPER_NAME = re.compile(r"\b_\w+_wrapped_module\.")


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


class _Copy:
    """This rank's copy of one module or optimizer."""

    def __init__(self, path: Path, node: Typed, live: Live) -> None:
        self.name = f"{node.kind}s at state" + "".join(f"[{key!r}]" for key in path)
        self.node, self.own = node, replace(node)
        """`node` is in the tree, and may be changed to a mark. `own` stays as it was captured."""
        self.may_differ = live.unsynchronized() if live.unsynchronized else None
        """The keys of its buffers. None if they are not known, so that no values can be compared."""


class Replicas:
    """This rank's copies of the modules and optimizers that should be the same on all ranks.

    A copy that turns out to differ has to be saved, so its values must last until it has been compared. Those in host
    memory go into the rank's snapshot, which is taken while rank 0 takes its own, and are compared in the background.
    Copying from every GPU would slow rank 0's copy and take the host's memory, so those are compared where they are.
    """

    def __init__(self, found: Sequence[tuple[Path, Typed, Live]], rank: int, ranks: int, turns: Turns | None) -> None:
        self._rank, self._ranks, self._turns = rank, ranks, turns
        paths = {path for path, _, _ in found}
        self._copies = [
            _Copy(path, node, live)
            for path, node, live in found
            if not any(path[:length] in paths for length in range(len(path)))
        ]
        tensors = dict.fromkeys(tensors_in([copy.own for copy in self._copies]))
        blobs = [piece.blob for tensor in tensors for piece in tensor.pieces]
        nbytes = sum(blob.size for blob in blobs)
        self._on_devices = {blob: blob.read for blob in blobs if getattr(blob.read, "device", None) is not None}
        # All the ranks may be on this machine, and not every launcher says how many are.
        self.are_live = bool(self._on_devices) or (nbytes > 0 and not fits(nbytes * ranks))
        """Whether only rank 0 takes a snapshot of them, so that they must be compared before training goes on."""
        self.unshared_bytes = nbytes if self.are_live and not rank else 0
        """What this rank's snapshot holds, and those of the other ranks do not."""
        if self.are_live:
            self.keep_only(())

    def __bool__(self) -> bool:
        return bool(self._copies)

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

    def keep_only(self, names: Collection[str]) -> None:
        """Has this rank save the named copies itself, and leave the others to rank 0."""
        if not self._rank:
            return
        for copy in self._copies:
            node, own = copy.node, copy.own
            if copy.name in names:
                node.kind, node.value, node.meta = own.kind, own.value, own.meta
            elif node.kind != ON_RANK_0:
                node.kind, node.value, node.meta = ON_RANK_0, self._share_of(own.value), None

    def _share_of(self, replica: Tree) -> Tree:
        """The same tree, so that it is rounded as rank 0's is, with pieces only where it is this rank's turn."""
        if not self._turns:
            return None
        shares: dict[Tensor, Tree] = {}
        for tensor in sorted(dict.fromkeys(tensors_in(replica)), key=lambda tensor: -tensor.nbytes):
            is_mine = self._turns.take(tensor, self._ranks) == self._rank
            pieces = [Replica(p.start, p.shape, p.blob, [self._rank], self._ranks) for p in tensor.pieces if is_mine]
            shares[tensor] = replace(tensor, pieces=[*pieces])
        return map_tensors(replica, lambda _, tensor: shares[tensor])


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
