"""How values other than arrays are taken apart, and put together again from a template."""

import argparse
import copy
import dataclasses
import enum
import functools
import random
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Generic, TypeVar

import numpy as np

from casckpt._format.contents import Path, Tree, Typed, path_text
from casckpt._format.frame import typed
from casckpt._state.adapter import Live, Opened, Unsupported
from casckpt._state.classes import (
    RECIPES,
    KnownClasses,
    fields_of,
    is_mutable_record,
    is_namedtuple,
    standard_name,
    with_fields,
)
from casckpt._state.collections import SCALARS, open_mapping, open_sequence, refill
from casckpt._state.frameworks.registry import Frameworks

T = TypeVar("T", covariant=True)

GENERATORS = frozenset({"random.Random", "numpy.Generator", "numpy.RandomState", "torch.Generator"})
_MOST_SEARCHED, _DEEPEST_SEARCHED = 1000, 4

_EXACT: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    **{kind: kind for kind in (complex, bytes, set, frozenset)},
}


class PerRank(Generic[T]):
    """Marks a module, an optimizer or one of `files` that differs between ranks, so that each rank saves its own."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def saved_metadata(tree: Tree) -> dict[str, Any] | None:
    """The `_metadata` of a stored state dict."""
    while isinstance(tree, Typed):
        if tree.kind == "OrderedDict":
            return None if tree.meta is None else typed(tree.meta, dict)
        tree = tree.value
    return None


def is_optimizer_state(entries: Mapping[Any, object]) -> bool:
    """Whether it is laid out as an optimizer's `state_dict()`, whose "state" is empty until it has stepped."""
    return "param_groups" in entries and "state" in entries


def parameter_names(value: object, frameworks: Frameworks, path: Path = ()) -> dict[int, str]:
    """The paths of the parameters of the modules in a state, by their `id`."""
    while isinstance(value, PerRank):
        value = value.value
    names: dict[int, str] = {}
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_SEARCHED and len(path) < _DEEPEST_SEARCHED:
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                for parameter, name in parameter_names(child, frameworks, (*path, key)).items():
                    names.setdefault(parameter, name)
    elif type(value) not in SCALARS:
        for search in filter(None, (adapter.named_parameters for adapter in frameworks.adapters)):
            names.update((id(parameter), path_text((*path, name))) for name, parameter in search(value))
    return names


def known_classes(value: object, live: Live) -> KnownClasses:
    """The classes of a live object's own package, of the stateful objects that it wraps, and of its parameters."""
    owner = value if live.owner is None else live.owner
    wrapped = (field for field in fields_of(owner).values() if hasattr(type(field), "load_state_dict"))
    return KnownClasses(map(type, [owner, *wrapped, *live.parameters]))


def library_classes(frameworks: Frameworks) -> KnownClasses:
    """The classes allowed in an optimizer's state or a tensor subclass outside any live object, as in Lightning."""
    return KnownClasses(kind for adapter in frameworks.adapters if adapter.extensions for kind in adapter.extensions())


def as_live(value: Any, frameworks: Frameworks) -> Live | None:
    for adapter in frameworks.adapters:
        if adapter.live and (live := adapter.live(value)):
            return live
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Live("random.Random", value.getstate, value.setstate)
    # Intent of the class first: attribute dictionaries answer to any name, or raise KeyError.
    owner = type(value) if isinstance(value, Mapping | type) else value
    if callable(getattr(owner, "state_dict", None)) and callable(getattr(owner, "load_state_dict", None)):
        return Live("object", value.state_dict, value.load_state_dict)
    return None


def open_value(value: Any, frameworks: Frameworks) -> Opened | None:
    if isinstance(value, PerRank):
        return Opened(None, value.value, functools.partial(_set_value, value), is_box=True)
    if isinstance(value, enum.Enum):
        return Opened("enum", value.value, type(value), recipe=RECIPES["enum"])
    if type(value) in (OrderedDict, Counter, defaultdict):
        return open_mapping(value)
    if is_namedtuple(type(value)):
        return _open_namedtuple(value, frameworks)
    opened = _open_by_adapter(value, frameworks)
    # Equinox's modules are not frozen as dataclasses, but by a `__setattr__` of their own.
    if opened and is_mutable_record(value) and type(value).__setattr__ is object.__setattr__:
        close = opened.close
        opened.refill = lambda inner: with_fields(value, fields_of(close(inner)))
    if not isinstance(value, dict):
        return opened or _open_standard(value)
    # A dict that is a registered pytree too keeps its own keys, unless the registration holds more than its items.
    if opened and not set(map(id, opened.inner.values())) <= set(map(id, value.values())):
        return opened
    return dataclasses.replace(open_mapping(value), has_static_leaves=opened is not None)


def parts_of(root: object, frameworks: Frameworks) -> Iterator[Any]:
    """All that is in a value, down to arrays and live objects, but for scalars."""
    waiting: list[Any] = [root]
    seen = {}
    while waiting:
        value = waiting.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if type(value) in (dict, list, tuple):
            waiting.extend(value.values() if type(value) is dict else value)
        elif type(value) in (set, frozenset) or frameworks.of_array(value) or as_live(value, frameworks):
            continue
        elif opened := open_value(value, frameworks):
            waiting.append(opened.inner)


def _open_by_adapter(value: object, frameworks: Frameworks) -> Opened | None:
    return next(filter(None, (adapter.open(value) for adapter in frameworks.adapters if adapter.open)), None)


def _open_namedtuple(value: Any, frameworks: Frameworks) -> Opened:
    kind, fields = type(value), dict(zip(value._fields, value, strict=True))
    opened = _open_fields(fields, lambda inner: tuple.__new__(kind, map(inner.get, fields)))
    if kind not in frameworks.has_static_fields:
        # To JAX every namedtuple is a pytree, but one that is registered may keep some fields out of its children.
        pytree = _open_by_adapter(value, frameworks)
        frameworks.has_static_fields[kind] = pytree is not None and len(pytree.inner) != len(fields)
    opened.has_static_leaves = frameworks.has_static_fields[kind]
    return opened


def _open_fields(fields: dict[str, object], close: Callable[[Any], object]) -> Opened:
    return Opened("fields", fields, close, fixed=True, recipe=RECIPES["fields"])


def _set_value(wrapper: PerRank[Any], value: Any) -> PerRank[Any]:
    wrapper.value = value
    return wrapper


def _open_standard(value: Any) -> Opened | None:
    kind = type(value)
    if isinstance(value, Mapping):
        return open_mapping(value)
    if dataclasses.is_dataclass(kind):
        fields = {
            each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)
        }
        opened = _open_fields(fields, functools.partial(_copy_with, value))
        if is_mutable_record(value):
            opened.refill = functools.partial(_with_attributes, value)
        return opened
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        close, in_place = functools.partial(_copy_with, value), functools.partial(_with_attributes, value)
        return Opened("fields", dict(vars(value)), close, standard_name(value), refill=in_place)
    if isinstance(value, PurePath):
        return Opened("path", str(value), kind, standard_name(value))
    if isinstance(value, bytearray):
        return Opened("bytearray", bytes(value), kind, refill=functools.partial(refill, value))
    if isinstance(value, range):
        return Opened("range", (value.start, value.stop, value.step), lambda inner: range(*inner))
    for base, exact in _EXACT.items():
        if isinstance(value, base):
            return Opened(None, exact(value), kind, refill=functools.partial(refill, value) if base is set else None)
    return open_sequence(value) if isinstance(value, Sequence) else None


def _copy_with(template: Any, attributes: dict[str, Any]) -> Any:
    return _with_attributes(copy.copy(template), attributes)


def _with_attributes(made: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        # Frozen dataclasses too; and a stored name must not reach the likes of `__class__`.
        if hasattr(made, "__dict__") and not hasattr(type(made), name):
            vars(made)[name] = value
        elif not name.startswith("__"):
            object.__setattr__(made, name, value)
    return made


def plain_key(key: Any, room: int) -> Tree:
    """A dict key or set member as it is stored, if it is nested at most `room` deep."""
    if room < 0:
        raise Unsupported("a key is nested too deeply. Use a flatter one")
    if type(key) in SCALARS:
        return key
    if isinstance(key, enum.Enum):
        return plain_key(key.value, room)
    if isinstance(key, np.number | np.bool_) and type(key.item()) in SCALARS:
        return key.item()
    if isinstance(key, tuple | frozenset):
        return (tuple if isinstance(key, tuple) else frozenset)(plain_key(part, room - 1) for part in key)
    if isinstance(key, PurePath):
        return str(key)
    for base in (int, float, str):
        if isinstance(key, base):
            return _EXACT[base](key)
    raise Unsupported(f"a {type(key).__name__} cannot be a key or a set member. Use strings, numbers or tuples")
