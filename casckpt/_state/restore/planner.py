"""Compares a live template with a stored tree, and works out how to restore it. Changes nothing."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from casckpt._base.errors import CasckptError
from casckpt._format.casting import PLAIN_FLOATS
from casckpt._format.contents import CODE, MAX_DEPTH, PACKED, Path, Tensor, Tree, Typed, bare, path_text, tensors_in
from casckpt._format.legacy.body import is_masked
from casckpt._format.merge import same
from casckpt._format.selection import Selection
from casckpt._state import hyperparameters
from casckpt._state.adapter import Arrays, Later, Live, Mode, Opened, Unsupported
from casckpt._state.classes import KnownClasses, open_instance
from casckpt._state.collections import SCALARS
from casckpt._state.containers import (
    GENERATORS,
    as_live,
    is_optimizer_state,
    known_classes,
    library_classes,
    open_value,
    parameter_names,
    parts_of,
    plain_key,
    saved_metadata,
)
from casckpt._state.frameworks.registry import Frameworks
from casckpt._state.keys import key_nodes
from casckpt._state.ranks import misplaced
from casckpt._state.restore.build import Builder, Fidelity, malformed_is_damage, once, with_metadata
from casckpt._state.restore.differences import Mismatch, alike, described, is_same_class, naming, unlike
from casckpt._state.restore.refilling import Refiller, holds_jax
from casckpt._state.tensor_reader import TensorReader


def _nothing() -> None:
    """Stands for the plan of something that cannot be restored."""


def _constant(value: object) -> Later:
    return lambda: value


class Planner:
    """Walks a template and a stored tree side by side. `adapter.Planning` describes what adapters may ask of it."""

    def __init__(self, state: object, selection: Selection | None, intent: hyperparameters.Intent) -> None:
        self.frameworks = Frameworks()
        self.reader = TensorReader()
        self.intent = intent
        self.last: list[Later] = []
        self.checks: list[Later] = []
        self.refiller = Refiller(self)
        self.doubts: list[Mismatch] = []
        self.doubtful_modules: set[Path] = set()
        self.split_paths: set[Path] = set()
        """Below which `only` leaves something out."""
        self.skipped: list[Path] = []
        """The template's paths that `only` does not take."""
        self.casts: dict[Tensor, Tensor] = {}
        """For each float tensor that is unlike its template in type, one that is read in that type."""
        self._differences: list[Mismatch] = []
        self._state, self._selection = state, selection
        self._builder = Builder(self.reader)
        self._written: dict[Hashable, tuple[object, Tensor, Path]] = {}
        self._made: dict[Hashable, Later] = {}
        self._in_immutable = False
        # These change on the way into a live object.
        self._classes = KnownClasses()
        self._fidelity = Fidelity(layout=True, classes=self._classes, insists=True)
        self._loader_decides = self._keeps_base_rates = False

    @property
    def _refills(self) -> bool:
        """Whether containers and numpy arrays here are the script's own, and not part of some object's state."""
        return not self._fidelity.in_object and not self._in_immutable

    def differences(self) -> list[Mismatch]:
        doubted = {path_text(doubt.path) for doubt in self.doubts}
        return [each for each in self._differences if each.unless_doubted not in doubted]

    def differ(self, path: Path, problem: str, *, unless_doubted: str | None = None) -> Later:
        self._differences.append(Mismatch(path, problem, unless_doubted))
        return _nothing

    def doubt(self, path: Path, problem: str) -> None:
        self.doubts.append(Mismatch(path, problem))

    def build(self, saved: Tree, near: object = None) -> Later:
        return self._build(saved, self._fidelity if near is None else replace(self._fidelity, near=near))

    def _build(self, saved: Tree, fidelity: Fidelity) -> Later:
        if type(saved) in SCALARS:
            return _constant(saved)
        with malformed_is_damage():
            return self._builder.plan(saved, fidelity)

    def is_array(self, value: object) -> bool:
        return self.frameworks.of_array(value) is not None

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return parameter_names(self._state, self.frameworks)

    def name_of(self, parameter: object) -> str | None:
        return self._names.get(id(parameter))

    def wants_all(self, path: Path) -> bool:
        if self._selection is None or (self._selection.matches(path) and path not in self.split_paths):
            return True
        self.skipped.append(path)
        return False

    def lacks(self, path: Path) -> None:
        if self.wants_all(path):
            self.differ(path, "is not in the checkpoint")

    def plan(self, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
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
        outer, self._loader_decides = self._loader_decides, True
        make = self.plan(template, saved, path, Mode.LOOSE)
        self._loader_decides = outer
        return make

    def _plan(self, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        kind, saved_kind = type(template), saved.kind if isinstance(saved, Typed) else None
        if saved_kind == CODE:
            return _constant(template)
        if kind is str and isinstance(saved, str) and is_masked(saved, template):
            return _constant(template)
        if kind in SCALARS:
            return self.build(saved)
        if adapter := self.frameworks.of_array(template):
            return self._array(adapter, template, saved, path, mode)
        if kind in (dict, list, tuple, set, frozenset):
            make = self._builtin(template, saved, path, mode)
            is_refilled = self._refills and kind in (dict, list, set)
            return self.refiller.container(template, make, saved, path) if is_refilled else make
        if live := as_live(template, self.frameworks):
            return self._live(live, template, saved, path)
        opened = open_value(template, self.frameworks) or (
            open_instance(template) if saved_kind == "instance" else None
        )
        if opened and opened.is_box:
            return self._closing(opened.close, self.plan(opened.inner, saved, path, mode), path)
        if opened:
            return self._fidelity.shared(saved, lambda: self._opened(opened, template, saved, path, mode))
        return self.build(saved)

    def _builtin(self, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        """Makes a new container, and leaves the template itself alone."""
        if type(template) is dict:
            return self._dict(template, saved, path, mode)
        if type(template) in (list, tuple):
            return self._sequence(template, saved, path, mode)
        return self.build(saved)

    def _holds_state(self, template: object, *, arrays: bool = True) -> bool:
        """Whether there is an array or a live object in it, which replacing it outright would drop."""
        for value in parts_of(template, self.frameworks):
            if self.is_array(value):
                if arrays and not self._loader_decides and (value.shape or getattr(value, "requires_grad", False)):
                    return True
            elif type(value) not in (dict, list, tuple) and as_live(value, self.frameworks):
                return True
        return False

    def _replace(self, template: object, saved: Tree, path: Path) -> Later:
        if self._holds_state(template) or not self.wants_all(path):
            return self._mismatch(template, saved, path)
        return self.build(saved)

    def _mismatch(self, template: object, saved: Tree, path: Path) -> Later:
        return self.differ(path, f"is of type {type(template).__name__}, but the checkpoint has {described(saved)}")

    def check_array(self, template: object, saved: Tree, path: Path, *, written: bool) -> bool:
        adapter = self.frameworks.of_array(template)
        assert adapter
        try:
            signature = adapter.signature(template)
        except Unsupported as reason:
            self.differ(path, f"cannot be restored: {reason}")
            return False
        if not isinstance(saved, Tensor):
            self._mismatch(template, saved, path)
            return False
        return not signature or self._fits(adapter, template, signature, saved, path, written)

    def _fits(
        self, adapter: Arrays, template: object, signature: tuple[object, ...], saved: Tensor, path: Path, written: bool
    ) -> bool:
        before = len(self._differences)
        if signature[0] != saved.dtype and {signature[0], saved.dtype} <= PLAIN_FLOATS:
            self.casts[saved] = replace(saved, dtype=str(signature[0]))
        for problem in unlike(signature, saved):
            self.differ(path, problem)
        if written:
            _, other, place = self._written.setdefault(adapter.identity(template), (template, saved, path))
            if other is not saved and not same(other, saved):
                self.differ(path, f"is tied to {path_text(place)}, but they differ in the checkpoint")
        return len(self._differences) == before

    def _array(self, adapter: Arrays, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        signature = adapter.signature(template)
        written = mode is Mode.IN_PLACE and adapter.OVERWRITES
        if signature is None:
            return self.build(saved)
        if not isinstance(saved, Tensor):
            # A counter may be an array or a number.
            is_counter = not signature[1] and not written and type(saved) in SCALARS
            may_change = is_counter or 0 in signature[1] or self._loader_decides
            return self.build(saved, template) if may_change else self._mismatch(template, saved, path)
        # An empty array stands for one that grows.
        if signature != (saved.dtype, saved.shape) and (0 in signature[1] or self._loader_decides):
            for problem in unlike(signature, saved):
                self.doubt(path, problem)
            return self.build(saved, template)
        if not self._fits(adapter, template, signature, saved, path, written):
            return _nothing
        if written:
            return adapter.overwrite(template, saved, self.reader)
        if self._refills and isinstance(template, np.ndarray):
            return self.refiller.array(template, saved, path)
        key = (saved, adapter.placement(template))
        if key not in self._made:
            self._made[key] = once(adapter.like(template, saved, self.reader))
        return self._made[key]

    def _packed(self, template: Any, saved: Typed, path: Path) -> Later:
        """Plans a packed container. Its items are not compared with the template's, whose first may supply classes."""
        first = list(itertools.islice(template.values() if isinstance(template, dict) else template, 1))
        if not alike(template, saved) or self._holds_state(first, arrays=False):
            return self._replace(template, saved, path)
        for part in parts_of(first, self.frameworks):
            self._classes.add(type(part))
        make = self.refiller.packed(template, self.build(saved)) if self._refills and first else self.build(saved)
        return (lambda: type(template)(make())) if type(template).__name__ != saved.meta else make

    def _dict(self, template: dict[Any, Any], saved: Tree, path: Path, mode: Mode, open_ended: bool = False) -> Later:
        entries = bare(saved)
        if isinstance(entries, Typed) and entries.kind == PACKED:
            return self._packed(template, entries, path)
        if not isinstance(entries, dict):
            return self._replace(template, saved, path)
        if is_optimizer_state(entries) and self._fidelity.helpers is None:
            return self._optimizer_state(template, saved, path, mode)
        below = Mode.LOOSE if mode is Mode.STRICT else mode
        parts: dict[object, Later] = {}
        own = {key if type(key) is str else plain_key(key, MAX_DEPTH): key for key in template}
        for name, key in own.items():
            place = (*path, name)
            if name in entries:
                is_kept = self._keeps_base_rates and name in hyperparameters.BASE_RATES
                parts[key] = (
                    _constant(template[key]) if is_kept else self.plan(template[key], entries[name], place, below)
                )
            elif not self.wants_all(place):
                parts[key] = _constant(template[key])
            elif (mode is not Mode.LOOSE and not open_ended) or self._holds_state(template[key]):
                self.lacks(place)
        extra = [name for name in entries if name not in own]
        fixed = bool(extra) and mode is Mode.IN_PLACE and not open_ended and self._holds_state(template)
        for name in extra:
            if fixed and any(tensor.shape for tensor in tensors_in(entries[name])):
                self.differ((*path, name), "is in the checkpoint, but not in the state")
            parts[name] = self.build(entries[name])
        # The saved order, which loops over the dict depend on.
        order = [own.get(name, name) for name in entries] if self.wants_all(path) else list(parts)
        order += [key for name, key in own.items() if name not in entries and key in parts and self.wants_all(path)]
        new_keys = {name: self.build(node) for name, node in key_nodes(saved).items() if name not in own}
        return lambda: {new_keys[key]() if key in new_keys else key: parts[key]() for key in order}

    def _optimizer_state(self, template: dict[Any, Any], saved: Tree, path: Path, mode: Mode) -> Later:
        """Plans a state that the user took with `state_dict()`, so that no optimizer is there to supply classes."""
        outer = self._classes, self._fidelity
        self._classes = library_classes(self.frameworks)
        self._fidelity = replace(self._fidelity, classes=self._classes, helpers={})
        try:
            return self._dict(template, saved, path, mode)
        finally:
            self._classes, self._fidelity = outer

    def _sequence(self, template: Any, saved: Tree, path: Path, mode: Mode, grows: bool = False) -> Later:
        items, kind = bare(saved), type(template)
        if isinstance(items, Typed) and items.kind == PACKED:
            return self._packed(template, items, path)
        if isinstance(items, dict) and not self.wants_all(path):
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

    def _opened(self, opened: Opened, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
        inner, close, value = opened.inner, opened.close, bare(saved)
        if opened.recipe:
            self._classes.add(type(template))
        if opened.kind in ("torch.sparse", "torch.quantized"):
            if not (self._refills and opened.refill):
                return self.build(saved)
            # Its parts have other shapes each time, so it is made whole first.
            put = self.refiller.closer(template, opened.refill, lambda made: made, saved, path)
            return self._closing(put, self.build(saved), path)
        if problem := misplaced(saved, opened.meta):
            return self.differ(path, problem)
        if opened.kind == "enum":
            return self._member(type(template), value, path)
        if not is_same_class(opened, template, saved) or (not alike(inner, value) and self.wants_all(path)):
            return self._replace(template, saved, path)
        if opened.update and mode is Mode.IN_PLACE:
            close = opened.update
        elif opened.kind == "instance":
            mode = Mode.LOOSE
        outer = self._in_immutable
        # A script may keep an earlier pytree, such as a reference model, and counts on all of it being immutable.
        if opened.update or (opened.fixed and not opened.refill and holds_jax(saved)):
            self._in_immutable = True
        try:
            make = self._inside(opened, template, saved, path, mode)
        finally:
            self._in_immutable = outer
        if self._refills and opened.refill:
            close = self.refiller.closer(template, opened.refill, close, saved, path)
        if opened.kind == "OrderedDict":
            return self._closing(lambda items: with_metadata(close(items), saved_metadata(saved)), make, path)
        return self._closing(close, make, path)

    def _inside(self, opened: Opened, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
        inner, value = opened.inner, bare(saved)
        if opened.kind == "deque":
            return self._sequence(inner, value, path, mode, grows=True)
        if type(inner) is list:
            return self._sequence(inner, value, path, mode)
        if type(inner) is not dict:
            return self.plan(inner, value, path, mode)
        if opened.fixed and isinstance(value, dict):
            return self._fields(inner, value, type(template).__name__, path, mode)
        open_ended = isinstance(template, Counter | defaultdict) or bool(opened.update)
        return self._dict(inner, saved, path, mode, open_ended)

    def _closing(self, close: Callable[[Any], object], make: Later, path: Path) -> Later:
        return naming(path, lambda: close(make()))

    def _fields(self, own: dict[Any, Any], saved: dict[Any, Tree], owner: str, path: Path, mode: Mode) -> Later:
        for name in saved.keys() - own.keys():
            self.differ((*path, name), f"is in the checkpoint, but not in {owner}")
        return self._dict(own, saved, path, Mode.STRICT if mode is Mode.LOOSE else mode)

    def _member(self, kind: type, value: Tree, path: Path) -> Later:
        try:
            return _constant(kind(value))
        except ValueError:
            if value is None:
                return _constant(None)
            return self.differ(path, f"is a {kind.__name__}, which has no value {value!r}")

    def _live(self, live: Live, template: object, saved: Tree, path: Path) -> Later:
        outer, doubts = (self._classes, self._fidelity, self._loader_decides, self._keeps_base_rates), len(self.doubts)
        self._classes = known_classes(template, live)
        self._fidelity = Fidelity(layout=True, classes=self._classes, in_object=True, helpers={}, insists=True)
        # A module says for each entry whether its loader can adapt, and nnx has no loader of its own.
        self._loader_decides = live.kind not in ("module", "nnx")
        # For the schedulers of other libraries. torch's own have an adapter, which sees to their rates.
        self._keeps_base_rates = live.kind == "object" and hyperparameters.edits_apply(self.intent)
        try:
            make = self._live_state(live, template, saved, path)
        finally:
            self._classes, self._fidelity, self._loader_decides, self._keeps_base_rates = outer
        if live.kind == "module" and len(self.doubts) > doubts:
            self.doubtful_modules.add(path)

        def load() -> object:
            make()
            return template

        return naming(path, load)

    def _live_state(self, live: Live, template: object, saved: Tree, path: Path) -> Later:
        is_dict = isinstance(bare(saved), dict)
        if live.plan:
            if not is_dict:
                return self._mismatch(template, saved, path)
            if make := live.plan(self, saved, path):
                return make
        if not self.wants_all(path) and live.kind != "nnx":
            return self.differ(path, "can only be restored whole. Name all of it in only=...")
        if live.kind in GENERATORS:
            if not isinstance(saved, Typed) or (saved.kind, saved.meta) != (live.kind, live.meta):
                return self.differ(path, "is not the kind of generator that was saved")
            drawn = self._build(saved, Fidelity())
            # After whatever might draw from it.
            self.last.append(naming(path, lambda: live.set(drawn())))
            return _nothing
        own = _own_state(live)
        if isinstance(own, dict) and not is_dict:
            return self._mismatch(template, saved, path)
        mode = {"object": Mode.STRICT, "nnx": Mode.IN_PLACE}.get(live.kind, Mode.LOOSE)
        state = self.plan(
            own, saved.value if isinstance(saved, Typed) and saved.kind == live.kind else saved, path, mode
        )
        return lambda: live.set(state())


def _own_state(live: Live) -> object:
    # Asking a loader for its state would start its workers and draw a seed.
    if live.kind == "loader":
        return None
    try:
        return live.get()
    except MemoryError:
        raise
    except Exception:
        return None  # An object may have none to give before it has run, which leaves nothing to check.
