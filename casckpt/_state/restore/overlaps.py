"""Checks numpy arrays that share memory, of which the one restored last would overwrite the others."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from casckpt._format.contents import Path, Tensor, path_text

if TYPE_CHECKING:
    from casckpt._state.restore.planner import Planner

_READ_ONLY = "is a read-only view, so it cannot be restored. Put the array that it views in the state, or a copy"


class KeptArray(NamedTuple):
    """An array that stays in the state. One that is not written has to get its values from those that are."""

    array: np.ndarray
    saved: Tensor
    path: Path
    is_written: bool


def check_overlaps(kept: list[KeptArray], planner: "Planner") -> None:
    """Has the planner check, once the tensors are fetched, that each array would end up with its saved values."""
    groups: list[list[KeptArray]] = []
    end = 0
    for view in sorted((view for view in kept if view.array.size), key=lambda view: _bounds(view.array)):
        start, stop = _bounds(view.array)
        if start >= end:
            groups.append([])
        groups[-1].append(view)
        end = max(end, stop)
    for group in groups:
        if len(group) > 1 or not group[0].is_written:
            takes = [planner.reader.want(view.saved) for view in group]
            planner.checks.append(functools.partial(_rehearse, group, takes, planner))


def _bounds(array: np.ndarray) -> tuple[int, int]:
    """Returns the address of the array's first byte in memory, and the one after its last."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _rehearse(group: list[KeptArray], takes: list[Callable[[], np.ndarray]], planner: "Planner") -> None:
    """Restores the group into spare memory that is laid out like its own, and notes each array that ends up wrong."""
    start, end = _bounds(group[0].array)[0], max(_bounds(view.array)[1] for view in group)
    memory = np.empty(end - start, np.uint8)
    trials = []
    for view, take in zip(group, takes, strict=True):
        array = view.array
        double = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - start, array.strides)
        double[...] = array
        trials.append((view, double, take()))
    for view, double, values in trials:
        if view.is_written:
            double[...] = values
    for view, double, values in trials:
        if double.astype(values.dtype, copy=False).tobytes() == values.tobytes():
            continue
        problem = _READ_ONLY
        if view.is_written:
            other = next(each for each in group if each is not view and np.may_share_memory(each.array, view.array))
            problem = f"shares memory with {path_text(other.path)}, but they differ in the checkpoint. Use a copy"
        planner.differ(view.path, problem)
