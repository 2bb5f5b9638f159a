"""Reads the items of mappings and sequences of any class, and makes another like them."""

import contextlib
import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

from casckpt._format.contents import Tree, Typed
from casckpt._format.frame import typed
from casckpt._state.adapter import Opened, Unsupported

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
FACTORIES = {factory.__name__: factory for factory in (int, float, str, list, dict, set)}
"""The factories with which a `defaultdict` comes back without a template."""


@dataclass(frozen=True)
class Unreadable:
    """Stands for an item that its container lists but does not give, such as an unset value in a config."""

    error: Exception | None
    """None if the container says itself that it has no value there."""


def _read(container: Any, key: object) -> object:
    try:
        return container[key]
    except MemoryError:
        raise
    except Exception as error:
        # OmegaConf raises for an item that is unset, or refers to something that is. Neither has a value to lose.
        is_unset = type(error).__module__.startswith("omegaconf.")
        return Unreadable(None if is_unset or (isinstance(container, Mapping) and key not in container) else error)


def open_mapping(mapping: Mapping[Any, Any]) -> Opened:
    """Opens any mapping as a dict."""
    kind: str | None = None
    meta: Tree = None
    if isinstance(mapping, OrderedDict):
        kind = "OrderedDict"
        versions = vars(mapping).get("_metadata")
        meta = versions and dict(versions)
    elif isinstance(mapping, Counter):
        kind = "Counter"
    elif isinstance(mapping, defaultdict):
        kind = "defaultdict"
        meta = next((name for name, factory in FACTORIES.items() if factory is mapping.default_factory), None)
    items = dict(mapping.items()) if isinstance(mapping, dict) else {key: _read(mapping, key) for key in mapping}
    return _opened(kind, mapping, items, meta)


def saved_metadata(tree: Tree) -> dict[str, Any] | None:
    """Returns the `_metadata` of a stored state dict: the versions of the modules that it was taken from."""
    while isinstance(tree, Typed):
        if tree.kind == "OrderedDict":
            return None if tree.meta is None else typed(tree.meta, dict)
        tree = tree.value
    return None


def with_metadata(made: Any, metadata: Mapping[str, Any] | None) -> object:
    """Gives a state dict its `_metadata`, and returns it."""
    if metadata is not None:
        made._metadata = OrderedDict((name, dict(entry)) for name, entry in metadata.items())
    return made


def open_sequence(sequence: Sequence[Any]) -> Opened:
    """Opens any sequence as a list, or a tuple's subclass as a tuple."""
    if isinstance(sequence, list | tuple | deque):
        items = tuple(sequence) if isinstance(sequence, tuple) else list(sequence)
    else:
        items = [_read(sequence, index) for index in range(len(sequence))]
    if isinstance(sequence, deque):
        return _opened("deque", sequence, items, sequence.maxlen)
    return _opened(None, sequence, items, None)


def _opened(kind: str | None, container: Any, items: Any, meta: Tree) -> Opened:
    opened = Opened(kind, items, lambda inner: _remade(container, items, inner), meta)
    if isinstance(container, MutableMapping | MutableSequence):
        opened.refill = lambda inner: _refilled(container, items, inner)
    return opened


def refill(container: Any, items: Any) -> object:
    """Gives a list, dict, set, deque or bytearray these items instead of its own."""
    container.clear()
    if isinstance(container, dict):
        # Not `update`, which adds in a `Counter`.
        for key, value in items.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
    return container


def _refilled(container: Any, before: Any, after: Any) -> object:
    """Gives the container the items `after`, or returns a new one if it cannot be changed."""
    if type(container) in (deque, OrderedDict, Counter, defaultdict):
        return refill(container, after)
    # A copy is tried first, so that one that is read-only after all, such as a frozen config, is left whole.
    try:
        _edited(_copied(container, before), before, after)
    except Exception:
        return _remade(container, before, after)
    return _edited(container, before, after)


def _remade(template: Any, before: Any, after: Any) -> object:
    """Returns a container like `template`, whose items are `before`, with the items `after`."""
    if type(template) is deque:
        return deque(after, template.maxlen)
    # Editing a copy keeps what the container has beside its items. One that refuses is constructed instead.
    if isinstance(template, MutableMapping | MutableSequence):
        with contextlib.suppress(Exception):
            return _edited(_copied(template, before), before, after)
    if isinstance(after, dict):
        after = {key: value for key, value in after.items() if not isinstance(value, Unreadable)}
    with contextlib.suppress(Exception):
        made = type(template)(after)
        if len(made) == len(after):
            return made
    raise Unsupported(f"a {type(template).__name__} can neither be copied and changed, nor made from its items")


def _copied(template: Any, items: Any) -> Any:
    if isinstance(template, dict | list):
        return copy.copy(template)
    # A shallow copy would share the storage inside it. The items themselves need no copy.
    values: Iterable[object] = items.values() if isinstance(items, dict) else items
    return copy.deepcopy(template, {id(item): item for item in values if not isinstance(item, Mapping | Sequence)})


def _edited(made: Any, before: Any, after: Any) -> object:
    """Changes the items of `made`. Unchanged ones are left alone: in a config, they may be unset or refer to others."""
    if not isinstance(after, dict):
        if len(after) != len(before):
            while made:
                made.pop()
            made.extend(after)
            return made
        before, after = dict(enumerate(before)), dict(enumerate(after))
    elif isinstance(made, dict) or list(before) != list(after)[: len(before)]:
        made.clear()
        before = {}
    for key, value in after.items():
        if not isinstance(value, Unreadable) and (key not in before or not _is_same(before[key], value)):
            made[key] = value
    return made


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) in SCALARS and type(a) is type(b) and repr(a) == repr(b))
