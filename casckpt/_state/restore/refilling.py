"""Puts restored values into the script's own containers and numpy arrays, which its variables still refer to."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from casckpt._format.contents import Path, Tensor, Tree, path_text, tensors_in
from casckpt._format.merge import same
from casckpt._state.adapter import Later, Planning
from casckpt._state.classes import fields_of, is_mutable_record, with_fields
from casckpt._state.collections import SCALARS, refill
from casckpt._state.frameworks.numpy import arrays
from casckpt._state.restore.overlaps import KeptArray, check_overlaps, is_view_of_writable

Close = Callable[[Any], object]


@dataclass(eq=False)
class Occurrence:
    """Where the state has a container or an array. It may have the same one in several places."""

    saved: Tree
    path: Path
    is_refilled: bool = False
    """Known after `Refiller.settle`."""

    @property
    def is_item(self) -> bool:
        """Whether it lies in a sequence, where a placeholder is often repeated, as in `[zeros] * 4`."""
        return any(type(key) is int for key in self.path)


@dataclass
class _Held:
    template: Any
    places: list[Occurrence] = field(default_factory=list)


def holds_jax(saved: Tree) -> bool:
    return any(tensor.kind.startswith("jax") for tensor in tensors_in(saved))


class Refiller:
    """First the planner names each place. Then `settle` decides which of them get the template's own object."""

    def __init__(self, planner: Planning) -> None:
        self._planner = planner
        self._held: dict[int, _Held] = {}
        self._arrays: dict[Occurrence, Later] = {}
        self._new_arrays: dict[Tensor, Later] = {}

    def _place(self, template: object, saved: Tree, path: Path) -> Occurrence:
        place = Occurrence(saved, path)
        self._held.setdefault(id(template), _Held(template)).places.append(place)
        return place

    def container(self, template: Any, make: Later, saved: Tree, path: Path) -> Later:
        """Plans a list, dict or set. `make` gives another, or a value of some other type to replace it."""
        if type(saved) in SCALARS:
            return make
        place = self._place(template, saved, path)

        def restore() -> object:
            made = make()
            return refill(template, made) if place.is_refilled and type(made) is type(template) else made

        return restore

    def closer(self, template: object, in_place: Close, anew: Close, saved: Tree, path: Path) -> Close:
        """Plans any other container, given both ways to put its items together."""
        place = self._place(template, saved, path)
        return lambda inner: in_place(inner) if place.is_refilled else anew(inner)

    def array(self, template: np.ndarray, saved: Tensor, path: Path) -> Later:
        """Plans an array that has the saved shape and dtype."""
        place = self._place(template, saved, path)
        return lambda: self._arrays[place]()

    def settle(self) -> None:
        views = []
        for held in self._held.values():
            self._choose(held)
            if isinstance(held.template, np.ndarray):
                views += self._plan_array(held.template, held.places)
        check_overlaps(views, self._planner)

    def _choose(self, held: _Held) -> None:
        # Two arrays with equal values were still two, and must not become one.
        is_one = (lambda a, b: a is b) if isinstance(held.template, np.ndarray) else same
        first, *others = [place for place in held.places if not place.is_item] or held.places
        rivals = [place for place in others if not is_one(first.saved, place.saved)]
        if not rivals:
            for place in held.places:
                place.is_refilled = place is first or is_one(first.saved, place.saved)
        # JAX's arrays never change, so a script that shares them replaces them, and reads them from the state.
        elif not first.is_item and not holds_jax(first.saved) and _can_change(held.template):
            problem = f"is the same {type(held.template).__name__} as {path_text(first.path)}"
            self._planner.differ(rivals[0].path, f"{problem}, but they differ in the checkpoint. Give each its own")

    def _plan_array(self, template: np.ndarray, places: list[Occurrence]) -> list[KeptArray]:
        """Returns the template as a `KeptArray` if it stays in the state."""
        reader, is_written = self._planner.reader, arrays.is_writable(template)
        views: list[KeptArray] = []
        own: Later = lambda: template  # noqa: E731
        for place in places:
            assert isinstance(place.saved, Tensor)
            if place.is_refilled and (is_written or (not place.is_item and is_view_of_writable(template))):
                self._arrays[place] = arrays.overwrite(template, place.saved, reader) if is_written else own
                views = [KeptArray(template, place.saved, place.path, is_written)]
            else:
                if place.saved not in self._new_arrays:
                    self._new_arrays[place.saved] = functools.cache(arrays.like(template, place.saved, reader))
                self._arrays[place] = self._new_arrays[place.saved]
        return views

    def packed(self, template: Any, make: Later) -> Later:
        """Has the items of a packed container, which have no places, go into those of the template."""

        def restore() -> object:
            uses = _uses(template)
            return _with_items(template, make(), lambda own: uses[id(own)] == 1 and id(own) not in self._held)

        return restore


def _can_change(template: object) -> bool:
    return not isinstance(template, np.ndarray) or arrays.is_writable(template)


def _children(value: Any) -> Iterable[object]:
    if type(value) is dict:
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return fields_of(value).values() if dataclasses.is_dataclass(value) else ()


def _uses(container: object) -> Counter[int]:
    """How often each object appears in it, by `id`."""
    uses: Counter[int] = Counter()
    waiting = [container]
    while waiting:
        for child in _children(waiting.pop()):
            if type(child) not in SCALARS:
                uses[id(child)] += 1
                if uses[id(child)] == 1:
                    waiting.append(child)
    return uses


def _with_items(own: Any, made: Any, is_free: Callable[[object], bool]) -> Any:
    """Returns `made`, with the items of `own` in the same positions refilled and put in place of its own."""
    if type(own) is dict and type(made) is dict:
        return made | {key: _merged(own[key], made[key], is_free) for key in own.keys() & made.keys()}
    if isinstance(own, list | tuple) and isinstance(made, list | tuple):
        items = [_merged(*pair, is_free) for pair in zip(own, made, strict=False)] + list(made[len(own) :])
        return tuple.__new__(type(made), items) if isinstance(made, tuple) else items
    return made


def _merged(own: Any, made: Any, is_free: Callable[[object], bool]) -> object:
    kind = type(own)
    if kind in SCALARS or kind is not type(made) or not is_free(own):
        return made
    if kind is np.ndarray:
        if not arrays.is_writable(own) or (own.shape, own.dtype) != (made.shape, made.dtype):
            return made
        own[...] = made
        return own
    if is_mutable_record(own):
        return with_fields(own, _with_items(fields_of(own), fields_of(made), is_free))
    made = _with_items(own, made, is_free)
    return refill(own, made) if kind is list or kind is dict else made
