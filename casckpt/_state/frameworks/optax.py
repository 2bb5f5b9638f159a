"""The hyperparameters in a state of `optax.inject_hyperparams`. No library is imported here.

An optax state is made anew at each step, so what it was built with is remembered by its path in the run's state.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._format.contents import CODE, Path, Tree, Typed, bare, entries_of, path_text
from casckpt._format.selection import Selection
from casckpt._state import hyperparameters
from casckpt._state.containers import inner_of
from casckpt._state.hyperparameters import RECORD, Intent, Settings, plain_settings

_INJECTED = "hyperparams"
"""The field of the optax state that holds the settings."""
_HOLDERS = ("fields", "nnx")
"""The kinds of node whose `meta` can hold the record of an optax state: its own node, or one above it."""


class InjectedSettings:
    """The injected settings of all the optax states in one run's state."""

    def __init__(self) -> None:
        self.built: dict[Path, Settings] = {}
        """What each was built with."""
        self._now: dict[Path, Settings] = {}
        self._chosen: dict[Path, Settings] = {}

    def note(self, parts: Iterable[tuple[Path, object]], is_rollback: bool) -> None:
        """Notes the settings as a resume begins, by the rules of `hyperparameters.note`."""
        self._now = {}
        for path, fields in parts:
            if type(fields) is not dict or not _is_injected(fields):
                continue
            values = {**inner_of(fields[_INJECTED]), "count": fields["count"]}
            values = {name: inner_of(value) for name, value in values.items()}
            now = plain_settings({name: value for name, value in values.items() if not _is_donated(value)})
            is_fresh = now.pop("count", None) == 0
            # A setting that follows a schedule is computed afresh at each step.
            scheduled = inner_of(fields.get("hyperparams_states")) or ()
            now = self._now[path] = {name: value for name, value in now.items() if name not in scheduled}
            if is_fresh:
                self.built[path] = now
            elif not is_rollback:
                self.built[path] = hyperparameters.unmoved(self.built.get(path, {}), now)

    def choose(self, saved: Tree, only: Selection | None, intent: Intent) -> Tree:
        """Decides which settings hold, and returns the stored tree without those that the script's replace."""
        self._chosen = {}
        for path, now in self._now.items():
            if only and not only.matches((*path, _INJECTED)):
                continue
            stored = plain_settings(entries_of(_node_at(saved, (*path, _INJECTED))))
            holder = _find_holder(saved, path)
            record = _records_in(holder[1]).get(path_text(path)) if holder else None
            built, saved_built = self.built.get(path, {}), plain_settings(entries_of(record))
            choice = hyperparameters.choose(intent, now=now, built=built, saved=stored, saved_built=saved_built)
            if problem := hyperparameters.refusal([choice]):
                raise UsageError(f"nothing was restored, as {path_text(path)} {problem}")
            for name in choice.applied.keys() & stored.keys():
                saved = _replaced(saved, (*path, _INJECTED, name), Typed(CODE, None))
            self._chosen[path] = choice.built
        return saved

    def adopt_choice(self) -> None:
        """Makes later steps record what `choose` decided. Call it once the state has been restored."""
        self.built |= self._chosen

    def record(self, tree: Tree) -> Tree:
        """Returns a tree that is about to be saved, with a record of what each optax state was built with."""
        for path, built in self.built.items():
            if found := _find_holder(tree, path):
                at, holder = found
                meta = entries_of(holder.meta) | {RECORD: _records_in(holder) | {path_text(path): built}}
                tree = _replaced(tree, at, replace(holder, meta=meta))
        return tree


def _is_injected(fields: dict[Any, Any]) -> bool:
    """Whether these are the fields of a state of `optax.inject_hyperparams`. nnx leaves out those that are empty."""
    names = fields.keys() - {"hyperparams_states", "inner_state"}
    return names == {"count", _INJECTED} and type(inner_of(fields[_INJECTED])) is dict


def _is_donated(value: Any) -> bool:
    return hasattr(value, "is_deleted") and bool(value.is_deleted())


def _node_at(tree: Tree, path: Path) -> Tree:
    """Returns the node at `path`, or None if there is none."""
    for key in path:
        inner = bare(tree)
        children = dict(enumerate(inner)) if isinstance(inner, list | tuple) else entries_of(inner)
        tree = children.get(key)
    return tree


def _find_holder(tree: Tree, path: Path) -> tuple[Path, Typed] | None:
    """Returns the path and the node that has the record of the optax state at `path`."""
    for length in range(len(path), 0, -1):
        node = _node_at(tree, path[:length])
        if isinstance(node, Typed) and node.kind in _HOLDERS:
            return path[:length], node
    return None


def _records_in(holder: Typed) -> dict[Any, Tree]:
    return entries_of(hyperparameters.record_in(holder))


def _replaced(tree: Any, path: Path, new: Tree) -> Tree:
    """Returns a copy of the tree, with `new` at `path`."""
    if not path:
        return new
    if isinstance(tree, Typed):
        return replace(tree, value=_replaced(tree.value, path, new))
    child = _replaced(tree[path[0]], path[1:], new)
    if isinstance(tree, dict):
        return tree | {path[0]: child}
    return type(tree)(child if index == path[0] else item for index, item in enumerate(tree))
