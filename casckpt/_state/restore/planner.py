"""Compares a live template with a stored tree, and works out how to restore it. It changes nothing."""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from casckpt._base.errors import CasckptError
from casckpt._format.casting import PLAIN_FLOATS
from casckpt._format.contents import CODE, PACKED, Path, Tensor, Tree, Typed, bare, path_text, tensors_in
from casckpt._format.legacy.body import is_masked
from casckpt._format.merge import is_kind, same
from casckpt._format.selection import Selection
from casckpt._state import hyperparameters
from casckpt._state.adapter import GENERATORS, OPTIMIZER_KEYS, Arrays, Later, Mode, Opened, Stateful, Unsupported
from casckpt._state.classes import KnownClasses, is_saved_class, open_instance
from casckpt._state.collections import SCALARS, saved_metadata, with_metadata
from casckpt._state.containers import open_value, parameter_names, parts_of
from casckpt._state.frameworks.registry import arrays_of, as_stateful
from casckpt._state.keys import plain_key, saved_key_note
from casckpt._state.ranks import shard_problem
from casckpt._state.restore.build import Builder, Fidelity, malformed_is_damage, once
from casckpt._state.restore.differences import (
    Mismatch,
    Mismatches,
    array_problems,
    is_same_type,
    naming_failure,
    type_problem,
)
from casckpt._state.restore.refilling import Refiller, holds_jax
from casckpt._state.tensor_reader import TensorReader


@dataclass(frozen=True)
class _Scope(Fidelity):
    """The rules that hold at one place in the template. They change on the way into an object's state."""

    refills: bool = True
    """Whether containers and numpy arrays here are the script's own, and so are restored in place."""
    loader_decides: bool = False
    """Whether an array may differ from its template, since the owner's loader has the last word on it."""
    keeps_base_rates: bool = False
    """Whether a scheduler that has no adapter keeps the base rates that the script gave it."""


def _constant(value: object) -> Later:
    return lambda: value


class Planner:
    """Walks a template and a stored tree side by side. Adapters use its public members to plan their own objects."""

    def __init__(
        self, state: object, whole: Tree, selection: Selection | None, intent: hyperparameters.Intent, *, casts: bool
    ) -> None:
        """`whole` is the step's tree before `selection` was applied to it."""
        self.reader = TensorReader()
        self.intent = intent
        self.mismatches = Mismatches()
        self.refiller = Refiller(self)
        self.checks: list[Later] = []
        """Functions that run once the tensors are fetched, before anything changes. Each may call `differ`."""
        self.last: list[Later] = []
        """Functions that run after all entries are restored."""
        self.doubtful_modules: set[Path] = set()
        self.skipped: list[Path] = []
        """The template's paths that `only` does not take."""
        self._state, self._selection, self._casts = state, selection, casts
        self._split_paths = selection.split_paths(whole) if selection else set()
        self._scope = _Scope(layout=True, classes=KnownClasses(), insists=True)
        self._builder = Builder(self.reader)
        self._written: dict[Hashable, tuple[object, Tensor, Path]] = {}
        """For each array that will be written into, by its identity: itself, and its first saved tensor and path."""
        self._new_arrays: dict[Hashable, Later] = {}
        self._cast_tensors: dict[tuple[Tensor, str], Tensor] = {}

    def plan(self, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
        """Plans a value like `template` from `saved`."""
        try:
            return self._plan(template, saved, path, mode)
        except Unsupported as reason:
            return self.differ(path, f"cannot be restored: {reason}")
        except (CasckptError, MemoryError):
            raise
        except Exception as error:
            # The template's own code runs here, so an exception says nothing about the checkpoint.
            raised = f"examining this {type(template).__name__} raised {type(error).__name__}: {error}"
            return self.differ(path, f"cannot be restored: {raised}")

    def plan_for_loader(self, template: object, saved: Tree, path: Path) -> Later:
        """Plans a value whose shapes may differ from the template's, as it goes to code that has the last word."""
        with self._within(replace(self._scope, loader_decides=True)):
            return self.plan(template, saved, path, Mode.LOOSE)

    def build(self, saved: Tree, near: object = None) -> Later:
        """Plans a value without a template. What was saved from a device goes to that of the array `near`."""
        if type(saved) in SCALARS:
            return _constant(saved)
        with malformed_is_damage():
            return self._builder.plan(saved, self._scope if near is None else replace(self._scope, near=near))

    def differ(self, path: Path, problem: str, *, unless_doubted: str | None = None) -> Later:
        """Notes a difference that stops the restore, and returns a plan that is never run."""
        self.mismatches.certain.append(Mismatch(path, problem, unless_doubted))
        return _constant(None)

    def doubt(self, path: Path, problem: str) -> None:
        """Notes a difference that the object's own loader may cope with."""
        self.mismatches.doubts.append(Mismatch(path, problem))

    def lacks(self, path: Path) -> None:
        """Notes that the checkpoint has nothing for `path`, unless `only` leaves that out."""
        if self.wants_all(path):
            self.differ(path, "is not in the checkpoint")

    def wants_all(self, path: Path) -> bool:
        """Whether `only` takes in everything below `path`."""
        if self._selection is None or (self._selection.matches(path) and path not in self._split_paths):
            return True
        self.skipped.append(path)
        return False

    @functools.cached_property
    def parameter_names(self) -> dict[int, str]:
        """The paths of the parameters of the state's modules, by the parameters' `id`."""
        return parameter_names(self._state)

    @contextlib.contextmanager
    def _within(self, scope: _Scope) -> Iterator[None]:
        outer, self._scope = self._scope, scope
        try:
            yield
        finally:
            self._scope = outer

    def _plan(self, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        kind = type(template)
        if is_kind(saved, CODE) or (kind is str and isinstance(saved, str) and is_masked(saved, template)):
            return _constant(template)
        if kind in SCALARS or kind is frozenset:
            return self.build(saved)
        if kind is tuple:
            return self._sequence(template, saved, path, mode)
        if kind in (dict, list, set):
            plan = self._dict if kind is dict else self._sequence
            make = self.build(saved) if kind is set else plan(template, saved, path, mode)
            return self.refiller.builtin(template, make, saved, path) if self._scope.refills else make
        if arrays := arrays_of(template):
            return self._array(arrays, template, saved, path, mode)
        if stateful := as_stateful(template):
            return self._stateful(stateful, template, saved, path)
        opened = open_value(template) or (open_instance(template) if is_kind(saved, "instance") else None)
        if not opened:
            return self.build(saved)
        if opened.is_wrapper:
            inner = self.plan(opened.inner, saved, path, mode)
            return naming_failure(path, lambda: opened.close(inner()))
        return self._scope.shared(saved, lambda: self._opened(opened, template, saved, path, mode))

    def _replace(self, template: object, saved: Tree, path: Path) -> Later:
        """Plans a saved value in place of a template of another type, unless that would drop some of the state."""
        if self._holds_state(template) or not self.wants_all(path):
            return self.differ(path, type_problem(template, saved))
        return self.build(saved)

    def _holds_state(self, template: object, *, arrays: bool = True) -> bool:
        """Whether there is a stateful object in the template or, with `arrays`, an array that is no placeholder."""
        for value in parts_of(template):
            if arrays_of(value):
                is_state = value.shape or getattr(value, "requires_grad", False)
                if is_state and arrays and not self._scope.loader_decides:
                    return True
            elif type(value) not in (dict, list, tuple) and as_stateful(value):
                return True
        return False

    def fit(self, template: object, saved: Tree, path: Path, *, is_written: bool) -> Tensor | None:
        """Returns the tensor to read for an array, cast if need be. If it does not fit, notes why and returns None."""
        arrays = arrays_of(template)
        assert arrays
        try:
            signature = arrays.signature(template)
        except Unsupported as reason:
            self.differ(path, f"cannot be restored: {reason}")
            return None
        if not isinstance(saved, Tensor):
            self.differ(path, type_problem(template, saved))
            return None
        if signature is None:
            return saved
        tensor = self._cast(saved, signature[0]) if signature[0] != saved.dtype else saved
        problems = array_problems(signature, tensor)
        if is_written:
            _, other, place = self._written.setdefault(arrays.identity(template), (template, saved, path))
            if other is not saved and not same(other, saved):
                problems.append(f"is tied to {path_text(place)}, but they differ in the checkpoint")
        for problem in problems:
            self.differ(path, problem)
        return None if problems else tensor

    def _cast(self, saved: Tensor, dtype: str) -> Tensor:
        """Returns a tensor that reads the saved values as `dtype`, if that is allowed. A tie may be read as several."""
        if not self._casts or not {dtype, saved.dtype} <= PLAIN_FLOATS:
            return saved
        # The reader converts each piece to one dtype, so this tensor gets pieces of its own.
        cast = replace(saved, dtype=dtype, pieces=tuple(replace(piece) for piece in saved.pieces))
        return self._cast_tensors.setdefault((saved, dtype), cast)

    def _array(self, arrays: Arrays, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        """Plans an array: written in place where it can be, and else made anew with the template's placement."""
        signature = arrays.signature(template)
        if signature is None:
            return self.build(saved)
        overwrite = arrays.overwrite if mode is Mode.IN_PLACE else None
        shape = signature[1]
        may_change = 0 in shape or self._scope.loader_decides  # An empty array stands for one that grows.
        if not isinstance(saved, Tensor):
            is_counter = not shape and not overwrite and type(saved) in SCALARS  # It may be an array or a number.
            if may_change or is_counter:
                return self.build(saved, template)
        elif may_change and (problems := array_problems(signature, saved)):
            for problem in problems:
                self.doubt(path, problem)
            return self.build(saved, template)
        tensor = self.fit(template, saved, path, is_written=bool(overwrite))
        if not tensor:
            return _constant(None)
        if overwrite:
            return overwrite(template, tensor, self.reader)
        if self._scope.refills and isinstance(template, np.ndarray):
            return self.refiller.array(template, tensor, path)
        key = (tensor, arrays.placement(template))
        if key not in self._new_arrays:
            self._new_arrays[key] = once(arrays.like(template, tensor, self.reader))
        return self._new_arrays[key]

    def _dict(self, template: dict[Any, Any], saved: Tree, path: Path, mode: Mode, grows: bool = False) -> Later:
        """Plans a new dict. One that `grows` may have other keys than the saved one, even among the user's entries."""
        entries, scope = bare(saved), self._scope
        if isinstance(entries, Typed) and entries.kind == PACKED:
            return self._packed(template, entries, path)
        if not isinstance(entries, dict):
            return self._replace(template, saved, path)
        if entries.keys() >= OPTIMIZER_KEYS and scope.helpers is None:
            # The user took it with `state_dict()`, so no optimizer is there to supply classes.
            with self._within(replace(scope, classes=KnownClasses.of_libraries(), helpers={})):
                return self._dict(template, saved, path, mode)
        below = Mode.LOOSE if mode is Mode.STRICT else mode
        own = {plain_key(key): key for key in template}
        parts: dict[object, Later] = {}
        for name, key in own.items():
            place = (*path, name)
            if name in entries and scope.keeps_base_rates and name in hyperparameters.BASE_RATES:
                parts[key] = _constant(template[key])
            elif name in entries:
                parts[key] = self.plan(template[key], entries[name], place, below)
            elif not self.wants_all(place):
                parts[key] = _constant(template[key])
            elif (mode is not Mode.LOOSE and not grows) or self._holds_state(template[key]):
                self.lacks(place)
        extra = [name for name in entries if name not in own]
        takes_no_arrays = bool(extra) and mode is Mode.IN_PLACE and not grows and self._holds_state(template)
        for name in extra:
            if takes_no_arrays and any(tensor.shape for tensor in tensors_in(entries[name])):
                self.differ((*path, name), "is in the checkpoint, but not in the state")
            parts[name] = self.build(entries[name])
        if self.wants_all(path):  # The saved order, which loops over the dict depend on.
            parts = {own.get(name, name): parts[own.get(name, name)] for name in entries} | parts
        new_keys = {name: self.build(node) for name, node in saved_key_note(saved).items() if name not in own}
        return lambda: {new_keys[key]() if key in new_keys else key: make() for key, make in parts.items()}

    def _sequence(self, template: Any, saved: Tree, path: Path, mode: Mode, grows: bool = False) -> Later:
        """Plans a new list or tuple. One that `grows` may have another number of arrays than the saved one."""
        items, kind = bare(saved), type(template)
        if isinstance(items, Typed) and items.kind == PACKED:
            return self._packed(template, items, path)
        if isinstance(items, dict) and not self.wants_all(path):  # `only` has picked some items by their numbers.
            make = self._dict(dict(enumerate(template)), items, path, mode)
            return lambda: kind(make().values())
        if not isinstance(items, (list, tuple)):
            return self._replace(template, saved, path)
        if len(items) != len(template) and self._holds_state(template, arrays=not grows):
            return self.differ(path, f"has {len(template)} items, but {len(items)} in the checkpoint")
        below = mode if mode is Mode.IN_PLACE and len(items) == len(template) and not grows else Mode.LOOSE
        pairs = enumerate(zip(template, items, strict=False))
        parts = [self.plan(own, item, (*path, index), below) for index, (own, item) in pairs]
        parts += map(self.build, items[len(parts) :])
        return lambda: kind([make() for make in parts])

    def _packed(self, template: Any, saved: Typed, path: Path) -> Later:
        """Plans a packed container. Its items are not compared with the template's, whose first may supply classes."""
        first = list(itertools.islice(template.values() if isinstance(template, dict) else template, 1))
        if not is_same_type(template, saved) or self._holds_state(first, arrays=False):
            return self._replace(template, saved, path)
        for part in parts_of(first):
            self._admit_class(part)
        make = self.refiller.packed(template, self.build(saved)) if self._scope.refills and first else self.build(saved)
        return make if type(template).__name__ == saved.meta else lambda: type(template)(make())

    def _admit_class(self, instance: object) -> None:
        if self._scope.classes:
            self._scope.classes.add(type(instance))

    def _opened(self, opened: Opened, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
        """Plans a container, record or small value: first its plain value, and then the value around that."""
        value, close = bare(saved), opened.close
        if opened.recipe:
            self._admit_class(template)
        if opened.kind == "enum":
            return self._enum_member(type(template), value, path)
        if problem := shard_problem(saved, opened.meta):
            return self.differ(path, problem)
        if opened.kind in ("torch.sparse", "torch.quantized"):
            # Its parts have other shapes each time, so it is made whole first.
            make, close = self.build(saved), lambda made: made
        elif not is_saved_class(opened, template, saved) or (
            not is_same_type(opened.inner, value) and self.wants_all(path)
        ):
            return self._replace(template, saved, path)
        else:
            if opened.update and mode is Mode.IN_PLACE:
                close = opened.update
            # A script may keep an earlier pytree, such as a reference model, and counts on all of it being immutable.
            is_immutable = opened.update or (opened.has_fixed_keys and not opened.refill and holds_jax(saved))
            with self._within(replace(self._scope, refills=False) if is_immutable else self._scope):
                make = self._inner(opened, template, saved, path, Mode.LOOSE if opened.kind == "instance" else mode)
        if self._scope.refills and opened.refill:
            close = self.refiller.container(template, opened.refill, close, saved, path)
        if opened.kind == "OrderedDict":
            return naming_failure(path, lambda: with_metadata(close(make()), saved_metadata(saved)))
        return naming_failure(path, lambda: close(make()))

    def _inner(self, opened: Opened, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
        """Plans the plain value inside an opened one."""
        inner, value = opened.inner, bare(saved)
        if type(inner) is list:
            return self._sequence(inner, value, path, mode, grows=opened.kind == "deque")
        if type(inner) is not dict:
            return self.plan(inner, value, path, mode)
        if opened.has_fixed_keys and isinstance(value, dict):
            for name in value.keys() - inner.keys():
                self.differ((*path, name), f"is in the checkpoint, but not in {type(template).__name__}")
            return self._dict(inner, value, path, Mode.STRICT if mode is Mode.LOOSE else mode)
        grows = isinstance(template, Counter | defaultdict) or bool(opened.update)
        return self._dict(inner, saved, path, mode, grows)

    def _enum_member(self, kind: type, value: Tree, path: Path) -> Later:
        try:
            return _constant(kind(value))
        except ValueError:
            if value is None:
                return _constant(None)
            return self.differ(path, f"is a {kind.__name__}, which has no value {value!r}")

    def _stateful(self, stateful: Stateful, template: object, saved: Tree, path: Path) -> Later:
        """Plans an object's restore. The plan gives the object itself, which stays in the state."""
        scope = _Scope(
            layout=True,
            classes=KnownClasses.of_object(template, stateful),
            in_object=True,
            helpers={},
            insists=True,
            refills=False,
            # A module says for each entry whether its loader can adapt, and nnx has no loader of its own.
            loader_decides=stateful.kind not in ("module", "nnx"),
            keeps_base_rates=stateful.kind == "object" and hyperparameters.edits_apply(self.intent),
        )
        doubts_before = len(self.mismatches.doubts)
        with self._within(scope):
            restore = self._object_state(stateful, template, saved, path)
        if stateful.kind == "module" and len(self.mismatches.doubts) > doubts_before:
            self.doubtful_modules.add(path)

        def load() -> object:
            restore()
            return template

        return naming_failure(path, load)

    def _object_state(self, stateful: Stateful, template: object, saved: Tree, path: Path) -> Later:
        """Plans loading a saved state into its object: by the adapter's own plan, or else through `set`."""
        kind, load, is_dict = stateful.kind, stateful.set, isinstance(bare(saved), dict)
        if stateful.plan:
            if not is_dict:
                return self.differ(path, type_problem(template, saved))
            if restore := stateful.plan(self, saved, path):
                return restore
        assert load
        if not self.wants_all(path) and kind != "nnx":
            return self.differ(path, "can only be restored whole. Name all of it in only=...")
        if kind in GENERATORS:
            if not isinstance(saved, Typed) or (saved.kind, saved.meta) != (kind, stateful.meta):
                return self.differ(path, "is not the kind of generator that was saved")
            with self._within(_Scope()):
                position = self.build(saved)
            self.last.append(naming_failure(path, lambda: load(position())))  # After whatever might draw from it.
            return _constant(None)
        own = _current_state(stateful)
        if isinstance(own, dict) and not is_dict:
            return self.differ(path, type_problem(template, saved))
        mode = {"object": Mode.STRICT, "nnx": Mode.IN_PLACE}.get(kind, Mode.LOOSE)
        state = self.plan(own, saved.value if isinstance(saved, Typed) and saved.kind == kind else saved, path, mode)
        return lambda: load(state())


def _current_state(stateful: Stateful) -> object:
    """Returns an object's state, to serve as a template, or None if it has none to give."""
    if stateful.kind == "loader":
        return None  # Asking would start its workers and draw a seed.
    try:
        return stateful.get()
    except MemoryError:
        raise
    except Exception:
        return None  # An object may have no state before it has run, which leaves nothing to check.
