"""Compares a run's configuration with the one that a step was saved with."""

from collections.abc import Iterator

from casckpt._base.errors import UsageError
from casckpt._base.tokens import differ_only_in_secrets
from casckpt._format.contents import Path, Tree, bare, leaves, path_text
from casckpt._format.selection import Patterns, Selection

_MOST_LISTED = 50


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


def _fields(config: Tree, other: Tree) -> dict[Path, object]:
    """Returns its values by path. An empty list or dict counts as one, unless the other config has filled it."""
    filled = {path[:length] for path, _ in leaves(other) for length in range(len(path))}
    filled |= {path[:length] for path, _ in _empty_containers(other) for length in range(len(path))}
    return dict(leaves(config)) | {path: empty for path, empty in _empty_containers(config) if path not in filled}


def _empty_containers(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, object]]:
    tree = bare(tree)
    if isinstance(tree, dict | list | tuple):
        if not tree:
            yield path, {} if isinstance(tree, dict) else []
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _empty_containers(child, (*path, key))


def allowed_changes(patterns: Patterns) -> Selection | None:
    """Returns the fields that `allow_changes` names, or None if it is empty."""
    patterns = list(patterns) if isinstance(patterns, Iterator) else patterns
    return Selection(patterns) if patterns else None


def require_same_config(saved: Tree, current: Tree, allowed: Selection | None) -> None:
    """Refuses to resume from a step with another config."""
    if changes := _changes(saved, current, allowed):
        raise UsageError(
            f"the config differs from the saved one, so nothing was restored:\n{_listed(changes)}\n"
            f"Change it back, or pass allow_changes={list(changes)[:_MOST_LISTED]!r}"
        )


def require_same_run(run: str, saved: Tree, current: Tree) -> None:
    """Refuses a save without a resume, where the config shows that the run's steps are another experiment's."""
    if changes := _changes(saved, current, None):
        raise UsageError(
            f"run {run!r} has steps with another config, which saving to it would rotate away:\n{_listed(changes)}\n"
            "Give this run another name, or call resume first, with allow_changes"
        )


def _changes(saved: Tree, current: Tree, allowed: Selection | None) -> dict[str, str]:
    """Describes each field that differs. Where either side has no config, there is nothing to compare."""
    if saved is None or current is None:
        return {}
    before, after, absent = _fields(saved, current), _fields(current, saved), _Absent()
    changes = {}
    for path in before | after:
        old, new = before.get(path, absent), after.get(path, absent)
        both_nan = old != old and new != new
        is_same = old == new or both_nan or differ_only_in_secrets(old, new)
        if not is_same and not (allowed and allowed.matches(path or "config")):
            changes[path_text(path) or "config"] = f"{old!r:.200} -> {new!r:.200}"
    return changes


def _listed(changes: dict[str, str]) -> str:
    shown = list(changes)[:_MOST_LISTED]
    lines = [f"  {field if field.isprintable() else repr(field)}: {changes[field]}" for field in shown]
    if len(changes) > len(shown):
        lines.append(f"  and {len(changes) - len(shown)} more")
    return "\n".join(lines)
