"""Takes apart the values that are neither arrays nor stateful objects, and searches a state for what is in it."""

import argparse
import copy
import dataclasses
import enum
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any, Generic, TypeVar

from casckpt._format.contents import Path, path_text
from casckpt._state.adapter import Opened
from casckpt._state.classes import RECIPES, STANDARD_NAMES, fields_of, is_mutable_record, is_namedtuple, with_fields
from casckpt._state.collections import SCALARS, open_mapping, open_sequence, refill
from casckpt._state.frameworks.registry import adapters, arrays_of, as_stateful, open_by_adapter
from casckpt._state.keys import BASE_VALUES

T = TypeVar("T", covariant=True)

_PLAIN = (dict, list, tuple)
_MOST_SEARCHED = 1000
_DEEPEST_MODULE, _DEEPEST_OPTIMIZER = 4, 16


class PerRank(Generic[T]):
    """Marks a module, an optimizer or one of `files` that differs between ranks, so that each rank saves its own."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def open_value(value: Any) -> Opened | None:
    """Opens a container, a record or a small value. Returns None for anything else."""
    if isinstance(value, PerRank):
        return Opened(None, value.value, lambda inner: with_fields(value, {"value": inner}), is_wrapper=True)
    if isinstance(value, enum.Enum):
        return Opened("enum", value.value, type(value), recipe=RECIPES["enum"])
    if type(value) in (OrderedDict, Counter, defaultdict):
        return open_mapping(value)
    opened = open_by_adapter(value)
    if is_namedtuple(type(value)):
        return _open_namedtuple(value, opened)
    if not opened:
        return _open_standard(value)
    # A dict that is a registered pytree too keeps its own keys, unless the registration holds more than its items.
    if isinstance(value, dict) and set(map(id, opened.inner.values())) <= set(map(id, value.values())):
        return dataclasses.replace(open_mapping(value), has_static_leaves=True)
    # Equinox's modules are not frozen as dataclasses, but by a `__setattr__` of their own.
    if is_mutable_record(value) and type(value).__setattr__ is object.__setattr__:
        close = opened.close
        opened.refill = lambda inner: with_fields(value, fields_of(close(inner)))
    return opened


def _open_namedtuple(value: Any, as_pytree: Opened | None) -> Opened:
    fields = dict(zip(value._fields, value, strict=True))
    opened = _open_record(fields, lambda inner: tuple.__new__(type(value), map(inner.get, fields)))
    # To JAX every namedtuple is a pytree, but one that is registered may keep some fields out of its children.
    opened.has_static_leaves = as_pytree is not None and len(as_pytree.inner) != len(fields)
    return opened


def _open_record(fields: dict[str, object], close: Callable[[Any], object]) -> Opened:
    return Opened("fields", fields, close, has_fixed_keys=True, recipe=RECIPES["fields"])


def _open_standard(value: Any) -> Opened | None:
    """Opens a value of the standard library, or of a subclass of one of its types."""
    kind = type(value)
    if isinstance(value, Mapping):
        return open_mapping(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        opened = _open_record({name: getattr(value, name) for name in names}, partial(_copy_with, value))
        if is_mutable_record(value):
            opened.refill = partial(_set_attributes, value)
        return opened
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        close, in_place = partial(_copy_with, value), partial(_set_attributes, value)
        return Opened("fields", dict(vars(value)), close, STANDARD_NAMES.get(kind), refill=in_place)
    if isinstance(value, PurePath):
        return Opened("path", str(value), kind, STANDARD_NAMES.get(kind))
    if isinstance(value, bytearray):
        return Opened("bytearray", bytes(value), kind, refill=partial(refill, value))
    if isinstance(value, range):
        return Opened("range", (value.start, value.stop, value.step), lambda inner: range(*inner))
    for base in (int, float, str, complex, bytes, set, frozenset):
        if isinstance(value, base):
            plain = BASE_VALUES.get(base, base)(value)
            return Opened(None, plain, kind, refill=partial(refill, value) if base is set else None)
    return open_sequence(value) if isinstance(value, Sequence) else None


def _copy_with(template: Any, attributes: dict[str, Any]) -> Any:
    return _set_attributes(copy.copy(template), attributes)


def _set_attributes(made: Any, attributes: dict[str, Any]) -> Any:
    """Sets attributes, also of a frozen dataclass. A stored name cannot reach the likes of `__class__`."""
    for name, value in attributes.items():
        if hasattr(made, "__dict__") and not hasattr(type(made), name):
            vars(made)[name] = value
        elif not name.startswith("__"):
            object.__setattr__(made, name, value)
    return made


def parts_of(root: object) -> Iterator[Any]:
    """Yields a value and all that is in it, apart from scalars. It does not enter arrays or stateful objects."""
    waiting: list[Any] = [root]
    seen = {}
    while waiting:
        value = waiting.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if type(value) in _PLAIN:
            waiting.extend(value.values() if type(value) is dict else value)
        elif type(value) in (set, frozenset) or arrays_of(value) or as_stateful(value):
            continue
        elif opened := open_value(value):
            waiting.append(opened.inner)


def inner_of(value: Any) -> Any:
    """Returns the plain value that is stored for a container or a wrapper, and any other value as it is."""
    if type(value) in _PLAIN or type(value) in SCALARS or arrays_of(value):
        return value
    try:
        opened = open_value(value)
    except Exception:
        return value  # The template's own code has failed, which the planner reports with its path.
    return opened.inner if opened else value


def search_for_optimizers(value: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, object]]:
    """Yields, with its path, each object in a state, and each small container as the dict or list stored for it."""
    if type(value) in SCALARS or id(value) in above or len(above) > _DEEPEST_OPTIMIZER or arrays_of(value):
        return
    above = (*above, id(value))
    if type(value) not in _PLAIN:
        # Before `as_stateful`, which takes an optimizer that has not been noted for one that may have trained.
        yield path, value
        if stateful := as_stateful(value):
            if stateful.kind != "nnx" or not hasattr(value, "opt_state"):
                return
            value = stateful.get()
    inner = inner_of(value)
    if type(inner) not in _PLAIN:
        if inner is not value:
            yield from search_for_optimizers(inner, path, above)
    elif len(inner) <= _MOST_SEARCHED:
        yield path, inner
        for key, child in inner.items() if type(inner) is dict else enumerate(inner):
            yield from search_for_optimizers(child, (*path, key), above)


def parameter_names(value: object, path: Path = ()) -> dict[int, str]:
    """Returns the paths of the parameters of the modules in a state, by the parameters' `id`."""
    while isinstance(value, PerRank):
        value = value.value
    names: dict[int, str] = {}
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_SEARCHED and len(path) < _DEEPEST_MODULE:
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                for parameter, name in parameter_names(child, (*path, key)).items():
                    names.setdefault(parameter, name)
    elif type(value) not in SCALARS:
        for adapter in adapters():
            for name, found in adapter.named_parameters(value):
                names[id(found)] = path_text((*path, name))
    return names
