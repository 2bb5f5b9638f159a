"""Reads instances as their fields, and decides which classes a checkpoint may have made without a template.

A checkpoint names a class but never gets it imported or called. The name is looked up among classes that are
loaded already, an empty instance is allocated, and the fields are put straight into it.
"""

import argparse
import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import pathlib
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from casckpt._format.contents import Tree, Typed
from casckpt._state.adapter import Opened, Recipe, Stateful
from casckpt._state.frameworks.registry import adapters

# Python, `copy` or an optimizer's loader would run these on an instance, without the program asking for it.
_HOOKS = frozenset(
    f"__{name}__"
    for name in (
        *("new", "del", "call", "iter", "getattr", "getattribute"),
        *("reduce", "reduce_ex", "getstate", "setstate", "copy", "deepcopy"),
    )
)
# These hold thousands of classes, and none that their own objects need back without a template.
_NOT_OWN_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "jax", "numpy", "casckpt"}) - {"__main__"}
_MOST_SURVEYED, _MOST_ITEMS_SURVEYED = 50_000, 200


def class_name(kind: type) -> str:
    """Returns the name under which a class is stored."""
    return f"{kind.__module__}:{kind.__qualname__}"


def is_namedtuple(kind: type) -> bool:
    """Whether the class is a named tuple."""
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_mutable_record(value: Any) -> bool:
    """Whether the value is a dataclass instance that is not frozen."""
    return dataclasses.is_dataclass(type(value)) and not value.__dataclass_params__.frozen


def _find_slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType)}


_slots: Callable[[type], dict[str, types.MemberDescriptorType]] = functools.lru_cache(256)(_find_slots)


def fields_of(value: object) -> dict[str, object]:
    """Returns an instance's attributes, from its `__dict__` and its slots."""
    fields = dict(getattr(value, "__dict__", ()))
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            fields[name] = slot.__get__(value)
    return fields


def with_fields(made: object, fields: Mapping[str, object]) -> object:
    """Sets the fields without going through a property or `__setattr__`."""
    slots = _slots(type(made))
    for name, value in fields.items():
        if name in slots:
            slots[name].__set__(made, value)
        else:
            vars(made)[name] = value
    return made


def classes_within(root: object) -> set[type]:
    """Returns the classes of what `root` refers to, within a limit. It runs none of the objects' code."""
    found: set[type] = set()
    seen: set[int] = set()
    waiting = deque([root])
    while waiting and len(seen) < _MOST_SURVEYED:
        value = waiting.popleft()
        kind = type(value)
        found.add(kind)
        if id(value) in seen or issubclass(kind, (str, int, float, type, types.ModuleType)):
            continue
        seen.add(id(value))
        waiting.extend(itertools.islice(_items(value), _MOST_ITEMS_SURVEYED))
        with contextlib.suppress(AttributeError):
            waiting.extend(object.__getattribute__(value, "__dict__").values())
        for slot in _slots(kind).values():
            with contextlib.suppress(AttributeError):
                waiting.append(slot.__get__(value))
    return found


def _items(value: Any) -> Iterable[object]:
    if issubclass(type(value), dict):
        return dict.values(value)
    return next((base.__iter__(value) for base in (list, tuple, deque) if issubclass(type(value), base)), ())


def is_plain(kind: type) -> bool:
    """Whether an instance is no more than its fields, and does nothing until the program calls it."""
    bases = (base for base in kind.__mro__ if base is not object and base is not tuple)
    hooks = (vars(base)[name] for base in bases for name in _HOOKS.intersection(vars(base)))
    # Those that `namedtuple` and `dataclass` generate are harmless.
    origins = (str(getattr(getattr(hook, "__func__", hook), "__module__", "")) for hook in hooks)
    return all(origin == "dataclasses" or origin.startswith("namedtuple_") for origin in origins)


def _make_instance(kind: Any, fields: Mapping[str, object], meta: Mapping[str, Any]) -> object:
    if is_namedtuple(kind):
        return tuple.__new__(kind, [fields[name] for name in kind._fields])
    return with_fields(object.__new__(kind), fields)


def _is_record(kind: type) -> bool:
    return (is_namedtuple(kind) or dataclasses.is_dataclass(kind)) and is_plain(kind)


def _is_ordinary_enum(kind: type) -> bool:
    # Looking a member up would run a `_missing_` of the class's own.
    return issubclass(kind, enum.Enum) and kind._missing_.__module__ == "enum"


RECIPES = {
    "enum": Recipe(_is_ordinary_enum, lambda kind, value, meta: enum.Enum.__new__(kind, value)),
    "fields": Recipe(_is_record, _make_instance),
    "instance": Recipe(is_plain, _make_instance, needs_class=True),
}
"""How to make an instance for each kind of node that names a Python class."""

STANDARD_MAKERS: dict[tuple[str, Tree], Callable[[Any], object]] = {
    ("path", "Path"): pathlib.Path,
    ("path", "PurePath"): pathlib.PurePath,
    ("fields", "Namespace"): lambda fields: with_fields(argparse.Namespace(), fields),
    ("fields", "SimpleNamespace"): lambda fields: with_fields(types.SimpleNamespace(), fields),
}
"""How to make the standard library's values without a template, by a node's kind and `meta`."""
STANDARD_NAMES: dict[type, str] = {
    type(pathlib.Path()): "Path",
    type(pathlib.PurePath()): "PurePath",
    argparse.Namespace: "Namespace",
    types.SimpleNamespace: "SimpleNamespace",
}
"""The `meta` that is stored for each of those classes. A subclass has none."""


def open_instance(value: object) -> Opened | None:
    """Opens an instance of an ordinary Python class. Returns None if it has state outside its fields."""
    kind: Any = type(value)
    if kind is object or (kind.__reduce_ex__, kind.__reduce__) != (object.__reduce_ex__, object.__reduce__):
        return None
    try:
        _, arguments, state, *items = tuple(value.__reduce_ex__(2))
        object.__new__(kind)
    except TypeError:
        return None
    if arguments != (kind,) or any(items):
        return None
    if hasattr(kind, "__setstate__"):
        return Opened("instance", state, functools.partial(_with_state, kind), recipe=RECIPES["instance"])
    # `__getstate__` may leave out fields, such as a lock. They stay the template's.
    fields = state if type(state) is dict else fields_of(value)
    left_out = {name: field for name, field in fields_of(value).items() if name not in fields}

    def close(inner: dict[str, object]) -> object:
        return with_fields(object.__new__(kind), left_out | inner)

    return Opened("instance", dict(fields), close, recipe=RECIPES["instance"])


def is_saved_class(opened: Opened, template: object, saved: Tree) -> bool:
    """Whether the template's class will do for a saved value. A helper's has to be the one saved, in any module."""
    if not opened.recipe or not opened.recipe.needs_class:
        return True
    name = saved.meta.get("class") if isinstance(saved, Typed) and isinstance(saved.meta, dict) else None
    return isinstance(name, str) and name.endswith(f":{type(template).__qualname__}")


def _with_state(kind: Any, state: object) -> object:
    made = object.__new__(kind)
    made.__setstate__(state)
    return made


def subclasses_of(kind: type) -> Iterator[type]:
    """Yields the subclasses that are defined by now, at any depth."""
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield subclass
        yield from subclasses_of(subclass)


def _defined_in_function(name: str) -> type | None:
    """Finds the latest class of that name. A namedtuple's or an enum's does not show that it is local."""
    classes: list[type] = [object] if "<locals>" in name else [tuple, enum.Enum]
    seen: set[int] = set()
    for base in classes:
        subclasses: list[type] = type.__subclasses__(base)
        classes += [kind for kind in subclasses if id(kind) not in seen]
        seen.update(map(id, subclasses))
    qualified = name.partition(":")[2]
    # The plain name first, and without a metaclass's say, as some classes compute or lack the rest.
    named = (kind for kind in reversed(classes) if type.__getattribute__(kind, "__qualname__") == qualified)
    return next((kind for kind in named if class_name(kind) == name), None)


def _package(module: str) -> str:
    return module.partition(".")[0]


class KnownClasses:
    """The classes that a checkpoint may name in one place: records, and those in the packages of the `owners`."""

    def __init__(self, owners: Iterable[type] = ()) -> None:
        self._seen = {class_name(kind): kind for kind in set(owners)}
        bases = (base for kind in self._seen.values() for base in kind.__mro__)
        self._local = functools.cache(_defined_in_function)
        self._packages = {_package(base.__module__) for base in bases} - _NOT_OWN_PACKAGES

    @classmethod
    def of_object(cls, value: object, stateful: Stateful) -> "KnownClasses":
        """Admits the packages of a stateful object, of the stateful objects that it wraps, and of its parameters."""
        owner = value if stateful.owner is None else stateful.owner
        wrapped = (field for field in fields_of(owner).values() if hasattr(type(field), "load_state_dict"))
        return cls(map(type, [owner, *wrapped, *stateful.parameters]))

    @classmethod
    def of_libraries(cls) -> "KnownClasses":
        """Admits the packages of all imported optimizers and tensor subclasses, for a state with no object at hand."""
        return cls(kind for adapter in adapters() for kind in adapter.extensions())

    def add(self, kind: type) -> None:
        """Admits a class that the template has an instance of."""
        self._seen[class_name(kind)] = kind

    def find(self, name: str, recipe: Recipe) -> type | None:
        """Returns the class of that name, if it is admitted here and the recipe accepts it."""
        kind = self._seen.get(name) or self._loaded(name, recipe)
        if not kind and not recipe.needs_class:
            kind = self._local(name)
        return kind if kind and recipe.accepts(kind) else None

    def _loaded(self, name: str, recipe: Recipe) -> type | None:
        """Looks the class up in the modules that are imported, without running any of their code."""
        module, _, qualified = name.partition(":")
        found: object = sys.modules.get(module)
        for part in qualified.split("."):
            # Not `getattr`, on which a lazy module would import.
            is_namespace = issubclass(type(found), type | types.ModuleType)
            found = inspect.getattr_static(found, part, None) if is_namespace else None
        if not issubclass(type(found), type) or not isinstance(found, type):
            return None
        # A record has no behaviour that its owner would call, so it may come from any module.
        return found if not recipe.needs_class or _package(found.__module__) in self._packages else None
