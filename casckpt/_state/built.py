"""Finds the optimizers in a run's state, to note what they were built with before training or a resume moves that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._format.contents import CODE, Path, Tree, Typed, bare, entries_of, path_text
from casckpt._format.selection import Selection
from casckpt._state import hyperparameters
from casckpt._state.collections import SCALARS
from casckpt._state.containers import as_live, open_value
from casckpt._state.frameworks.registry import Frameworks
from casckpt._state.hyperparameters import RECORD, Intent, Settings, plain_settings

_MOST_SEARCHED, _DEEPEST_SEARCHED = 1000, 16
_INJECTED = "hyperparams"
"""The field in which `optax.inject_hyperparams` keeps an optimizer's settings."""
_HOLDERS = ("fields", "nnx")
"""The kinds of node that can hold the record of an optax state: its own, or one above it."""


class Built:
    """One run's notes. Objects are noted by their adapters. optax's states are new at each step, and go by path."""

    def __init__(self) -> None:
        self._has_step = False
        self._now: dict[Path, Settings] = {}
        self._built: dict[Path, Settings] = {}
        self._chosen: dict[Path, Settings] = {}

    def note(self, state: object, keep_hyperparameters: bool | None) -> None:
        """Notes the settings in a state. Called as each resume begins, also that of an empty run."""
        frameworks, is_rollback = Frameworks(), self._has_step and not keep_hyperparameters
        self._now = {}
        for path, value in _parts(state, (), frameworks):
            if type(value) is dict and _is_injected(value, frameworks):
                self._note_injected(path, value, frameworks, is_rollback)
            for adapter in frameworks.adapters:
                if adapter.note_built:
                    adapter.note_built(value, is_rollback)

    def _note_injected(self, path: Path, fields: dict[Any, Any], frameworks: Frameworks, is_rollback: bool) -> None:
        # One that follows a schedule is computed afresh at each step.
        scheduled = _opened(fields.get("hyperparams_states"), frameworks) or ()
        values = {name: _opened(value, frameworks) for name, value in _opened(fields[_INJECTED], frameworks).items()}
        values["count"] = _opened(fields.get("count"), frameworks)
        # A template's arrays may have been donated.
        now = plain_settings({name: value for name, value in values.items() if not _is_deleted(value)})
        is_fresh = now.pop("count", None) == 0
        self._now[path] = now = {name: value for name, value in now.items() if name not in scheduled}
        if is_fresh:
            self._built[path] = now
        elif not is_rollback:
            self._built[path] = hyperparameters.unmoved(self._built.get(path, {}), now)

    def settle(self, saved: Tree, only: Selection | None, intent: Intent) -> Tree:
        """The stored tree without the settings of optax that the script's replace."""
        self._chosen = {}
        for path, now in self._now.items():
            if only and not only.matches((*path, _INJECTED)):
                continue
            stored = plain_settings(entries_of(_at(saved, (*path, _INJECTED))))
            record = plain_settings(entries_of(_records(saved, path).get(path_text(path))))
            choice = hyperparameters.choose(
                intent, now=now, built=self._built.get(path, {}), saved=stored, saved_built=record
            )
            if problem := hyperparameters.refusal([choice]):
                raise UsageError(f"nothing was restored, as {path_text(path)} {problem}")
            for name in choice.applied.keys() & stored.keys():
                saved = _replaced(saved, (*path, _INJECTED, name), Typed(CODE, None))
            self._chosen[path] = choice.built
        return saved

    def restored(self) -> None:
        """Adopts the settings that `settle` chose, once its result is in the state."""
        self._built |= self._chosen
        self._has_step = True

    def record(self, tree: Tree) -> Tree:
        """Returns a tree that is about to be saved, with the notes on optax's states."""
        self._has_step = True
        for path, built in self._built.items():
            if found := _holder(tree, path):
                at, holder = found
                meta = entries_of(holder.meta) | {RECORD: _records(tree, path) | {path_text(path): built}}
                tree = _replaced(tree, at, replace(holder, meta=meta))
        return tree


def _parts(
    value: Any, path: Path, frameworks: Frameworks, above: tuple[int, ...] = ()
) -> Iterator[tuple[Path, object]]:
    """The objects in a state, and each container as the dict or list that is stored for it."""
    if type(value) in SCALARS or frameworks.of_array(value) or id(value) in above or len(above) > _DEEPEST_SEARCHED:
        return
    above = (*above, id(value))
    if type(value) not in (dict, list, tuple):
        # Before `as_live`, which takes an optimizer that has not been noted for one that may have trained.
        yield path, value
    if type(value) not in (dict, list, tuple) and (live := as_live(value, frameworks)):
        if live.kind != "nnx" or not hasattr(value, "opt_state"):
            return
        value = live.get()
    inner = _opened(value, frameworks)
    if type(inner) not in (dict, list, tuple):
        if inner is not value:
            yield from _parts(inner, path, frameworks, above)
    elif len(inner) <= _MOST_SEARCHED:
        yield path, inner
        for key, child in inner.items() if type(inner) is dict else enumerate(inner):
            yield from _parts(child, (*path, key), frameworks, above)


def _opened(value: Any, frameworks: Frameworks) -> Any:
    if type(value) in (dict, list, tuple) or type(value) in SCALARS or frameworks.of_array(value):
        return value
    try:
        opened = open_value(value, frameworks)
    except Exception:
        return value  # The template's own code has failed, which the planner reports with its path.
    return opened.inner if opened else value


def _is_injected(fields: dict[Any, Any], frameworks: Frameworks) -> bool:
    """Whether these are the fields of a state of `optax.inject_hyperparams`. nnx leaves out those that are empty."""
    names = fields.keys() - {"hyperparams_states", "inner_state"}
    return names == {"count", _INJECTED} and type(_opened(fields[_INJECTED], frameworks)) is dict


def _is_deleted(value: Any) -> bool:
    return hasattr(value, "is_deleted") and bool(value.is_deleted())


def _at(tree: Tree, path: Path) -> Tree:
    """The node at `path`, or None if there is none."""
    for key in path:
        inner = bare(tree)
        tree = (dict(enumerate(inner)) if isinstance(inner, list | tuple) else entries_of(inner)).get(key)
    return tree


def _holder(tree: Tree, path: Path) -> tuple[Path, Typed] | None:
    """Finds the node that has the record of the optax state at `path`."""
    nodes = ((path[:length], _at(tree, path[:length])) for length in range(len(path), 0, -1))
    return next(((at, node) for at, node in nodes if isinstance(node, Typed) and node.kind in _HOLDERS), None)


def _records(tree: Tree, path: Path) -> dict[Any, Tree]:
    found = _holder(tree, path)
    return entries_of(hyperparameters.record_in(found[1])) if found else {}


def _replaced(tree: Any, path: Path, new: Tree) -> Tree:
    """A copy of the tree, with `new` at `path`."""
    if not path:
        return new
    if isinstance(tree, Typed):
        return replace(tree, value=_replaced(tree.value, path, new))
    child = _replaced(tree[path[0]], path[1:], new)
    if isinstance(tree, dict):
        return tree | {path[0]: child}
    return type(tree)(child if index == path[0] else item for index, item in enumerate(tree))
