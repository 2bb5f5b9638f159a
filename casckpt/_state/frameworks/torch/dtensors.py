"""Works out which parts of a DTensor this rank holds."""

import functools
import itertools
import math
import sys
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch

from casckpt._state.adapter import Unsupported
from casckpt._state.boxes import Box, Shape

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

ORDINARY = (torch.Tensor, torch.nn.Parameter)
_PACKAGE = "torch.distributed.tensor" if torch.__version__ >= "2.5" else "torch.distributed._tensor"


def is_distributed(tensor: object) -> TypeGuard["DTensor"]:
    """Whether the value is a DTensor. It does not import torch's package for those."""
    if type(tensor) in ORDINARY:
        return False
    module = sys.modules.get(_PACKAGE)
    return isinstance(tensor, getattr(module, "DTensor", ()))


class Tile(NamedTuple):
    """A box of the whole tensor, and where this rank's local tensor holds it."""

    box: Box
    local: Box


class _Cut(NamedTuple):
    """How one dimension of the mesh shards a tensor."""

    dimension: int
    groups: int
    """The dimension is first cut into this many groups, as into a fused gate and up projection. Each is sharded."""
    ranks: int
    rank: int


def tiles(tensor: "DTensor") -> tuple[Tile, ...]:
    """Returns what this rank holds: one box, none, or several if the placement is strided.

    torch's own helper gives one box in any case, so for a strided placement it names values that lie elsewhere.
    """
    if any(each.is_partial() for each in tensor.placements):
        raise Unsupported("this DTensor holds partial sums. Call .redistribute() on it first")
    mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if place is None:
        return ()
    cuts = []
    for axis in _sharding_order(tensor):
        placement = tensor.placements[axis]
        if (dimension := getattr(placement, "dim", None)) is not None:
            groups = int(getattr(placement, "split_factor", 1))
            cuts.append(_Cut(dimension % tensor.ndim, groups, mesh.shape[axis], place[axis]))
        elif not placement.is_replicate():
            raise Unsupported(
                f"where a DTensor with the placement {placement!r} has its values is unknown. Use .full_tensor()"
            )
    shape, found = _tiles(tuple(tensor.shape), tuple(cuts))
    local = local_part(tensor)
    if shape != tuple(local.shape) and (found or local.numel()):
        raise Unsupported("this DTensor's shards are not cut as its placements say. Use .full_tensor()")
    return found


def _sharding_order(tensor: "DTensor") -> list[int]:
    """Returns the mesh's dimensions in the order that they apply: left to right, unless it is stated."""
    axes = list(range(len(tensor.placements)))
    if any(hasattr(each, "split_factor") for each in tensor.placements):
        return axes
    stated = [axis for entry in getattr(tensor._spec, "shard_order", None) or () for axis in entry.mesh_dims]
    return list(dict.fromkeys(stated + axes))


@functools.lru_cache(1024)
def _tiles(shape: Shape, cuts: tuple[_Cut, ...]) -> tuple[Shape, tuple[Tile, ...]]:
    """Returns the local shape and its tiles."""
    held = [[range(size)] if size else [] for size in shape]
    for cut in _as_made(cuts):
        runs = held[cut.dimension]
        groups = (_chunk(runs, cut.groups, number) for number in range(cut.groups))
        held[cut.dimension] = _joined([run for group in groups for run in _chunk(group, cut.ranks, cut.rank)])
    placed = [list(zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False)) for runs in held]
    found = []
    for sides in itertools.product(*placed):
        extent = tuple(len(run) for run, _ in sides)
        start, local_start = tuple(run.start for run, _ in sides), tuple(offset for _, offset in sides)
        found.append(Tile(Box(start, extent), Box(local_start, extent)))
    return tuple(sum(map(len, runs)) for runs in held), tuple(found)


def _as_made(cuts: tuple[_Cut, ...]) -> list[_Cut]:
    """Returns the cuts in the order in which they were made.

    FSDP cuts last, but comes first in the mesh. It says so with one group for each shard that the later cuts make.
    """
    if not cuts:
        return []
    first, later = cuts[0], _as_made(cuts[1:])
    if first.groups > 1 and first.groups == math.prod(cut.ranks for cut in later if cut.dimension == first.dimension):
        return [*later, first._replace(groups=1)]
    return [first, *later]


def _chunk(runs: list[range], count: int, number: int) -> list[range]:
    """Returns one of the `count` parts that `torch.chunk` makes of these indices, taken as one sequence."""
    size = -(-sum(map(len, runs)) // count)
    first, end, taken = number * size, (number + 1) * size, []
    for run in runs:
        if part := run[max(first, 0) : max(end, 0)]:
            taken.append(part)
        first, end = first - len(run), end - len(run)
    return taken


def _joined(runs: list[range]) -> list[range]:
    """Joins the ranges that follow each other without a gap."""
    joined: list[range] = []
    for run in runs:
        if joined and joined[-1].stop == run.start:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


def place_of(tensor: "DTensor") -> tuple[tuple[Shape, Shape], ...]:
    """Returns the start and shape of each tile, as plain values."""
    return tuple((tile.box.start, tile.box.shape) for tile in tiles(tensor))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's local tensor of a DTensor, and any other tensor as it is."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        local = tensor.to_local().detach()
    return local.wait() if hasattr(local, "wait") else local
