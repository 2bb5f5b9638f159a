"""Compares a run's configuration with the one that a step was saved with."""

from casckpt._base.errors import UsageError
from casckpt._format.contents import Tree, leaves, path_text
from casckpt._format.selection import Selection

_MOST_LISTED = 50


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


def require_same_config(saved: Tree, current: Tree, allowed: Selection | None) -> None:
    """Where either side has none, there is nothing to compare."""
    if saved is None or current is None:
        return
    before, after, absent = dict(leaves(saved)), dict(leaves(current)), _Absent()
    changes = {}
    for path in before | after:
        old, new = before.get(path, absent), after.get(path, absent)
        both_nan = old != old and new != new
        if old != new and not both_nan and not (allowed and allowed.matches(path or "config")):
            changes[path_text(path) or "config"] = f"{old!r:.200} -> {new!r:.200}"
    if changes:
        listed = list(changes)[:_MOST_LISTED]
        lines = [f"  {field if field.isprintable() else repr(field)}: {changes[field]}" for field in listed]
        lines += [f"  and {len(changes) - len(listed)} more"] * (len(changes) > len(listed))
        raise UsageError(
            "the config differs from the saved one, so nothing was restored:\n"
            + "\n".join(lines)
            + f"\nChange it back, or pass allow_changes={listed!r}"
        )
