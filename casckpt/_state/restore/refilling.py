"""Puts restored values into the script's own containers and numpy arrays, which its variables still refer to."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from casckpt._format.contents import Path, Tensor, Tree, path_text, tensors_in
from casckpt._format.merge import same
from casckpt._state.adapter import Later
from casckpt._state.classes import fields_of, is_mutable_record, with_fields
from casckpt._state.collections import SCALARS, refill
from casckpt._state.frameworks.numpy import like
from casckpt._state.restore.overlaps import KeptArray, check_overlaps

if TYPE_CHECKING:
    from casckpt._state.restore.planner import Planner

Close = Callable[[Any], object]


@dataclasses.dataclass(eq=False)
class _Occurrence:
    """A place where the state has a container or an array. It may have the same object in several."""

    template: Any
    saved: Any
    path: Path
    is_refilled: bool = False

    @property
    def is_item(self) -> bool:
        """Whether it lies in a sequence, where a placeholder is often repeated, as in `[zeros] * 4`."""
        return any(type(key) is int for key in self.path)


def holds_jax(saved: Tree) -> bool:
    """Whether there is a JAX array in a stored tree."""
    return any(tensor.kind.startswith("jax") for tensor in tensors_in(saved))


class Refiller:
    """Decides which places in the state keep the template's own object, and which get a new one.

    The planner first names each place. `settle` then decides, as only then is it known which objects are shared.
    """

    def __init__(self, planner: "Planner") -> None:
        self._planner = planner
        self._places: dict[int, list[_Occurrence]] = {}
        """The places of each object, by its `id`."""
        self._array_plans: dict[_Occurrence, Later] = {}
        self._new_arrays: dict[Tensor, Later] = {}

    def _add(self, template: object, saved: Tree, path: Path) -> _Occurrence:
        place = _Occurrence(template, saved, path)
        self._places.setdefault(id(template), []).append(place)
        return place

    def builtin(self, template: Any, make: Later, saved: Tree, path: Path) -> Later:
        """Plans a list, dict or set. `make` gives a new one, or a value of some other type to replace it."""
        if type(saved) in SCALARS:
            return make
        place = self._add(template, saved, path)

        def restore() -> object:
            made = make()
            return refill(template, made) if place.is_refilled and type(made) is type(template) else made

        return restore

    def container(self, template: object, in_place: Close, anew: Close, saved: Tree, path: Path) -> Close:
        """Returns the function that puts any other container together, given both ways to do that."""
        place = self._add(template, saved, path)
        return lambda inner: in_place(inner) if place.is_refilled else anew(inner)

    def array(self, template: np.ndarray, saved: Tensor, path: Path) -> Later:
        """Plans an array that has the saved shape and dtype."""
        place = self._add(template, saved, path)
        return lambda: self._array_plans[place]()

    def packed(self, template: Any, make: Later) -> Later:
        """Plans a packed container. Its items have no paths, so those that the state has only once are refilled."""

        def restore() -> object:
            uses = _count_uses(template)
            return _merge_items(template, make(), lambda own: uses[id(own)] == 1 and id(own) not in self._places)

        return restore

    def settle(self) -> None:
        """Decides for every place, and notes as a difference an object that would need two values."""
        kept: dict[int, KeptArray] = {}
        for places in self._places.values():
            self._choose(places)
            if isinstance(places[0].template, np.ndarray):
                for place in places:
                    self._array_plans[place] = self._plan_array(place, kept)
        check_overlaps(list(kept.values()), self._planner)

    def _choose(self, places: list[_Occurrence]) -> None:
        """Decides which of one object's places keep it. A place under a key goes before those in sequences."""
        template = places[0].template
        is_array = isinstance(template, np.ndarray)
        # Two arrays with equal values were still two, and must not become one.
        is_one = operator.is_ if is_array else same
        first, *others = [place for place in places if not place.is_item] or places
        rival = next((place for place in others if not is_one(first.saved, place.saved)), None)
        if not rival:
            for place in places:
                place.is_refilled = place is first or is_one(first.saved, place.saved)
        # JAX's arrays never change, so a script that shares them replaces them, and reads them from the state.
        elif not first.is_item and not holds_jax(first.saved) and (not is_array or _is_writable(template)):
            problem = f"is the same {type(template).__name__} as {path_text(first.path)}"
            self._planner.differ(rival.path, f"{problem}, but they differ in the checkpoint. Give each its own")

    def _plan_array(self, place: _Occurrence, kept: dict[int, KeptArray]) -> Later:
        """Plans one place of an array, and adds the array to `kept` if it stays in the state."""
        template, saved, reader = place.template, place.saved, self._planner.reader
        is_written = _is_writable(template)
        if not place.is_refilled or not (is_written or (not place.is_item and _is_view_of_writable(template))):
            if saved not in self._new_arrays:
                self._new_arrays[saved] = functools.cache(like(template, saved, reader))
            return self._new_arrays[saved]
        kept[id(template)] = KeptArray(template, saved, place.path, is_written)
        take = reader.want_slabs(saved) if is_written else tuple

        def overwrite() -> object:
            for slab, values in take():
                np.asarray(template)[slab.slices()] = values
                del values  # Or it would still take memory while the next slab is read.
            return template

        return overwrite


def _repeats_elements(array: np.ndarray) -> bool:
    return any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))


def _is_writable(array: np.ndarray) -> bool:
    return not _repeats_elements(array) and array.flags.writeable and not hasattr(array, "mask")


def _is_view_of_writable(array: np.ndarray) -> bool:
    """Whether its values may change through another array, although it is read-only itself."""
    try:
        array.view().flags.writeable = True
    except ValueError:
        return False
    return not _repeats_elements(array)


def _count_uses(container: object) -> Counter[int]:
    """Counts how often each object appears in a container at any depth, by its `id`."""
    uses: Counter[int] = Counter()
    waiting = [container]
    while waiting:
        for child in _children(waiting.pop()):
            if type(child) not in SCALARS:
                uses[id(child)] += 1
                if uses[id(child)] == 1:
                    waiting.append(child)
    return uses


def _children(value: Any) -> Iterable[object]:
    if type(value) is dict:
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return fields_of(value).values() if dataclasses.is_dataclass(value) else ()


def _merge_items(own: Any, made: Any, may_refill: Callable[[object], bool]) -> Any:
    """Returns a container like `made`, whose items are those of `own` in the same positions, refilled."""
    if type(own) is dict and type(made) is dict:
        return made | {key: _merge(own[key], made[key], may_refill) for key in own.keys() & made.keys()}
    if isinstance(own, list | tuple) and isinstance(made, list | tuple):
        items = [_merge(*pair, may_refill) for pair in zip(own, made, strict=False)] + list(made[len(own) :])
        return tuple.__new__(type(made), items) if isinstance(made, tuple) else items
    return made


def _merge(own: Any, made: Any, may_refill: Callable[[object], bool]) -> object:
    """Returns `own` with the values of `made` if it can take them, and else `made`."""
    kind = type(own)
    if kind in SCALARS or kind is not type(made) or not may_refill(own):
        return made
    if kind is np.ndarray:
        if not _is_writable(own) or (own.shape, own.dtype) != (made.shape, made.dtype):
            return made
        own[...] = made
        return own
    if is_mutable_record(own):
        return with_fields(own, _merge_items(fields_of(own), fields_of(made), may_refill))
    made = _merge_items(own, made, may_refill)
    return refill(own, made) if kind is list or kind is dict else made
