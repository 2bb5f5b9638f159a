"""How values other than arrays are taken apart, and put together again from a template."""

import argparse
import copy
import dataclasses
import enum
import functools
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any, Generic, TypeVar

import numpy as np

from casckpt._format.contents import Tree, Typed
from casckpt._state.adapter import Live, Opened, Unsupported
from casckpt._state.frameworks.registry import Frameworks

T = TypeVar("T")

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
GENERATORS = frozenset({"random.Random", "numpy.Generator", "numpy.RandomState", "torch.Generator"})
FACTORIES = {factory.__name__: factory for factory in (int, float, str, list, dict, set)}

_EXACT: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    **{kind: kind for kind in (complex, bytes, list, tuple, set, frozenset)},
}


class PerRank(Generic[T]):
    """Marks a module or optimizer that differs between ranks, so that each rank saves and resumes its own."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def saved_metadata(tree: Tree) -> Tree:
    """The `_metadata` of a stored state dict, or None."""
    while type(tree) is Typed:
        if tree.kind == "OrderedDict":
            return tree.meta
        tree = tree.value
    return None


def as_live(value: Any, frameworks: Frameworks) -> Live | None:
    for adapter in frameworks.adapters:
        if adapter.live and (live := adapter.live(value)):
            return live
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Live("random.Random", value.getstate, value.setstate)
    # Asked of the class first: attribute dictionaries answer to any name, or raise KeyError.
    owner = type(value) if isinstance(value, Mapping | type) else value
    if callable(getattr(owner, "state_dict", None)) and callable(getattr(owner, "load_state_dict", None)):
        return Live("object", value.state_dict, value.load_state_dict)
    return None


def open_value(value: Any, frameworks: Frameworks) -> Opened | None:
    if isinstance(value, PerRank):
        return Opened(None, value.value, functools.partial(_set_value, value), is_box=True)
    if isinstance(value, enum.Enum):
        return Opened("enum", value.value, type(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = dict(zip(value._fields, value, strict=True))
        return Opened("fields", fields, lambda inner: type(value)(**inner), fixed=True)
    if isinstance(value, dict):
        return _open_mapping(value)
    for adapter in frameworks.adapters:
        if adapter.open and (opened := adapter.open(value)):
            return opened
    return _open_standard(value)


def _set_value(wrapper: PerRank[Any], value: Any) -> PerRank[Any]:
    wrapper.value = value
    return wrapper


def _open_standard(value: Any) -> Opened | None:
    kind = type(value)
    if isinstance(value, Mapping):
        return _open_mapping(value)
    if dataclasses.is_dataclass(kind):
        fields = {
            each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)
        }
        return Opened("fields", fields, functools.partial(_with_attributes, value), fixed=True)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return Opened("fields", dict(vars(value)), functools.partial(_with_attributes, value))
    if isinstance(value, PurePath):
        return Opened("path", str(value), kind)
    if isinstance(value, deque):
        return Opened("deque", list(value), lambda inner: kind(inner, value.maxlen), value.maxlen)
    if isinstance(value, bytearray):
        return Opened("bytearray", bytes(value), kind)
    if isinstance(value, range):
        return Opened("range", (value.start, value.stop, value.step), lambda inner: range(*inner))
    for base, exact in _EXACT.items():
        if isinstance(value, base):
            return Opened(None, exact(value), kind)
    return None


def _with_attributes(template: Any, attributes: dict[str, Any]) -> Any:
    made = copy.copy(template)
    for name, value in attributes.items():
        # Frozen dataclasses too; and a stored name must not reach the likes of `__class__`.
        if hasattr(made, "__dict__") and not hasattr(type(made), name):
            vars(made)[name] = value
        elif not name.startswith("__"):
            object.__setattr__(made, name, value)
    return made


def _open_mapping(mapping: Mapping[Any, Any]) -> Opened:
    def close(inner: dict[Any, Any]) -> Any:
        if not isinstance(mapping, dict):
            return type(mapping)(inner)  # type: ignore[call-arg]
        made: MutableMapping[Any, Any] = copy.copy(mapping)
        made.clear()
        for key, value in inner.items():
            made[key] = value
        return made

    kind, meta = None, None
    if isinstance(mapping, OrderedDict):
        kind, meta = "OrderedDict", vars(mapping).get("_metadata")
        meta = meta and dict(meta)
    elif isinstance(mapping, Counter):
        kind = "Counter"
    elif isinstance(mapping, defaultdict):
        kind = "defaultdict"
        meta = next((name for name, factory in FACTORIES.items() if factory is mapping.default_factory), None)
    return Opened(kind, dict(mapping.items()), close, meta)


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
