"""Dict keys and set members. They are stored as plain values, with a note of the enums and paths among them."""

import enum
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from casckpt._format.contents import MAX_DEPTH, Tree, Typed
from casckpt._state.classes import class_name, standard_name
from casckpt._state.containers import plain_key


def key_note(given: Iterable[object], plain: Iterable[Tree]) -> dict[Tree, Tree]:
    """For each key that is not equal to its plain value, a tree that gives the key as it was."""
    return {name: _node(key) for key, name in zip(given, plain, strict=True) if name is not key and name != key}


def with_key_note(tree: Tree, note: dict[Tree, Tree]) -> Tree:
    return Typed("fields", tree, {"keys": note}) if note else tree


def _node(key: Any) -> Tree:
    if isinstance(key, enum.Enum):
        return Typed("enum", plain_key(key, MAX_DEPTH), {"class": class_name(type(key))})
    if isinstance(key, PurePath):
        return Typed("path", str(key), standard_name(key))
    return tuple(map(_node, key)) if isinstance(key, tuple) else plain_key(key, MAX_DEPTH)


def key_nodes(saved: Tree) -> dict[Any, Tree]:
    """The `key_note` of a stored dict or set."""
    while isinstance(saved, Typed):
        if (
            saved.kind == "fields"
            and isinstance(saved.meta, dict)
            and isinstance(nodes := saved.meta.get("keys"), dict)
        ):
            return nodes
        saved = saved.value
    return {}
