"""Divides a push among the ranks, so that each sends about as much as the others, and only what its node has."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from casckpt._format.contents import INLINE_SIZE, Blob, Contents, Piece, Tensor, Tree
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.precision import compact_meta


class BlobTask(NamedTuple):
    """One blob that a rank is to send to a remote."""

    blob: Blob
    """The blob as the remote is to have it. If it is yet to be rounded, its `stored` is empty."""
    previous: bytes
    """The chunks that stood in its place in the last push."""
    position: float | None
    """For a shard: how far along its tensor it lies, from 0 to 1."""
    source: Blob
    """The blob as it is stored here, before the `rounding`, if there is one."""
    rounding: str


def owners_in(contents: Contents) -> dict[Blob, Tensor]:
    """Returns the tensor that each blob belongs to."""
    return {piece.blob: tensor for tensor in contents.tensors() for piece in tensor.pieces}


def as_flat_arrays(blobs: Iterable[Blob], owners: Mapping[Blob, Tensor]) -> Contents:
    """Returns the blobs that have chunks as a list of arrays. Each says how its owner was rounded, for the encoder."""
    arrays: list[Tree] = []
    for blob in blobs:
        if blob.size > INLINE_SIZE:
            owner, shape = owners.get(blob), (blob.size // ITEM_SIZES[blob.dtype],)
            dtype, meta = (owner.dtype, compact_meta(owner)) if owner else (blob.dtype, {})
            arrays.append(Tensor(dtype, shape, "numpy", (Piece((0,), shape, blob),), meta))
    return Contents(arrays)


def shard_positions(contents: Contents) -> dict[Blob, float]:
    """Returns how far along its tensor each shard lies, from 0 to 1."""
    sharded = (tensor.pieces for tensor in contents.tensors() if len(tensor.pieces) > 1)
    return {piece.blob: at / len(pieces) for pieces in sharded for at, piece in enumerate(pieces)}


def share_out(
    holders: Mapping[BlobTask, Sequence[int]], ranks_on: Mapping[int, Sequence[int]], avoided: Collection[int]
) -> dict[int, list[BlobTask]]:
    """Returns each rank's tasks. `holders` gives each task's nodes; those `avoided` get only what no other has."""
    loads = dict.fromkeys(ranks_on, 0.0)
    node_of = {}
    # Those that few nodes have go first, and then the largest.
    for task in sorted(holders, key=lambda task: (len(holders[task]), -task.blob.size)):
        node = node_of[task.blob] = min(holders[task], key=lambda node: (node in avoided, loads[node]))
        loads[node] += task.blob.size / len(ranks_on[node])
    by_node = defaultdict(list)
    for task in holders:
        by_node[node_of[task.blob]].append(task)
    rank_of: dict[Blob, int] = {}
    for node, tasks in by_node.items():
        rank_of |= _share_within_node(tasks, ranks_on[node])
    shares = defaultdict(list)
    for task in holders:  # In the order in which they are stored, so that reads merge here and on the remote.
        shares[rank_of[task.blob]].append(task)
    return shares


def _share_within_node(tasks: list[BlobTask], ranks: Sequence[int]) -> dict[Blob, int]:
    """Returns the rank that sends each blob.

    The shards are cut into equal runs by position, which gives each rank its own. The rest evens out the loads.
    """
    shards = sorted((task for task in tasks if task.position is not None), key=lambda task: task.position or 0)
    total, done = sum(task.blob.size for task in shards), 0
    loads = dict.fromkeys(ranks, 0)
    rank_of = {}
    for blob in (task.blob for task in shards):
        middle = (done + blob.size / 2) / total
        rank = rank_of[blob] = ranks[int(middle * len(ranks))]
        loads[rank] += blob.size
        done += blob.size
    least_loaded = sorted((load, rank) for rank, load in loads.items())
    for blob in sorted((task.blob for task in tasks if task.position is None), key=lambda blob: -blob.size):
        load, rank_of[blob] = least_loaded[0]
        heapq.heapreplace(least_loaded, (load + blob.size, rank_of[blob]))
    return rank_of
