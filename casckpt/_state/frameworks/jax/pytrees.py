"""Registered pytrees, and flax's nnx objects."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax

from casckpt._format.contents import Tree
from casckpt._state.adapter import Opened, Stateful
from casckpt._state.classes import class_name, is_namedtuple


def _name(key: Any) -> Any:
    for attribute in ("name", "key", "idx"):
        if hasattr(key, attribute):
            return getattr(key, attribute)
    return str(key)


def open(value: Any) -> Opened | None:
    """Opens one level of a registered pytree. Its static fields are not saved: they come from the template."""
    if jax.tree_util.all_leaves([value]):
        return None
    # The root is asked about first, and may hold itself.
    asked = iter([False])
    keyed, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda _: next(asked, True))
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, nnx.Variable):
        return Opened(
            None, keyed[0][1], lambda inner: jax.tree_util.tree_unflatten(structure, [inner]), is_wrapper=True
        )
    children = {_name(path[0]): child for path, child in keyed}
    if len(children) < len(keyed):
        children = {index: child for index, (_, child) in enumerate(keyed)}
    names = list(children)

    def close(inner: dict[Any, Any]) -> object:
        return jax.tree_util.tree_unflatten(structure, [inner[name] for name in names])

    return Opened("pytree", children, close, has_fixed_keys=True, has_static_leaves=True)


def stateful(value: Any) -> Stateful | None:
    """Recognises an nnx object."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object):
        # `nnx.state` turns optax's classes into mappings, and only the classes tell which arrays are moments.
        classes = dict(_classes(getattr(value, "opt_state", None), "opt_state"))
        meta: Tree = {"classes": classes} if classes else None
        return Stateful("nnx", functools.partial(nnx.state, value), functools.partial(nnx.update, value), meta)
    return None


def _classes(value: Any, path: str) -> Iterator[tuple[str, Tree]]:
    """Yields the dotted path and the class of each named tuple in an optax state."""
    if is_namedtuple(type(value)):
        yield path, class_name(type(value))
        value = value._asdict()
    if isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _classes(child, f"{path}.{key}")
