"""Dict keys and set members. They are stored as plain values, with a note of the enums and paths among them."""

import enum
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

from casckpt._format.contents import MAX_DEPTH, Tree, Typed
from casckpt._state.adapter import Unsupported
from casckpt._state.classes import STANDARD_NAMES, class_name
from casckpt._state.collections import SCALARS

BASE_VALUES: dict[type, Callable[[Any], Any]] = {int: int.__int__, float: float.__float__, str: str.__str__}
"""For each of these types, what gives the plain value of a subclass's instance, whatever the subclass overrides."""


def plain_key(key: Any, room: int = MAX_DEPTH) -> Tree:
    """Returns a dict key or set member as it is stored. It may be nested at most `room` deep."""
    if room < 0:
        raise Unsupported("a key is nested too deeply. Use a flatter one")
    if type(key) in SCALARS:
        return key
    if isinstance(key, enum.Enum):
        return plain_key(key.value, room)
    if isinstance(key, np.number | np.bool_) and type(key.item()) in SCALARS:
        return key.item()
    if isinstance(key, tuple | frozenset):
        kind = tuple if isinstance(key, tuple) else frozenset
        return kind(plain_key(part, room - 1) for part in key)
    if isinstance(key, PurePath):
        return str(key)
    for base, plain in BASE_VALUES.items():
        if isinstance(key, base):
            return plain(key)
    raise Unsupported(f"a {type(key).__name__} cannot be a key or a set member. Use strings, numbers or tuples")


def key_note(given: Iterable[object], plain: Iterable[Tree]) -> dict[Tree, Tree]:
    """Returns, for each key that is not equal to its plain value, a tree from which it can be made again."""
    return {name: _key_tree(key) for key, name in zip(given, plain, strict=True) if name is not key and name != key}


def _key_tree(key: Any) -> Tree:
    if isinstance(key, enum.Enum):
        return Typed("enum", plain_key(key), {"class": class_name(type(key))})
    if isinstance(key, PurePath):
        return Typed("path", str(key), STANDARD_NAMES.get(type(key)))
    return tuple(map(_key_tree, key)) if isinstance(key, tuple) else plain_key(key)


def saved_key_note(saved: Tree) -> dict[Any, Tree]:
    """Returns the `key_note` that was stored with a dict or set."""
    while isinstance(saved, Typed):
        note = saved.meta.get("keys") if saved.kind == "fields" and isinstance(saved.meta, dict) else None
        if isinstance(note, dict):
            return note
        saved = saved.value
    return {}
