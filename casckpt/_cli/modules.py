"""Groups thousands of tensors or files by their paths, so that they fit on a screen."""

import re
from collections.abc import Sequence
from typing import Protocol, TypeVar

_PART = re.compile(r"[^/]*/|[^.]*\.|[^.]+")
"""A folder, a file with tensors, or a module, each with the sign that ends it."""
_NUMBER = re.compile(r"(?<![A-Za-z])[0-9]+")


class _HasPath(Protocol):
    @property
    def path(self) -> str: ...


T = TypeVar("T", bound=_HasPath)


def by_module(items: Sequence[T], most: int | None) -> list[tuple[str, list[T]]]:
    """Returns up to `most` named groups, by as many leading parts of the paths as fit. All numbers count as equal."""
    if most is None or len(items) <= most:
        return [(item.path, [item]) for item in items]
    paths = [tuple(_PART.findall(_NUMBER.sub("*", item.path))) for item in items]
    distinct = set(paths)
    depth, deepest = 1, max(map(len, distinct))
    while depth < deepest and len({path[: depth + 1] for path in distinct}) <= most:
        depth += 1
    by_start: dict[tuple[str, ...], list[T]] = {}
    for path, item in zip(paths, items, strict=True):
        by_start.setdefault(path[:depth], []).append(item)
    groups = [(_name(group), group) for group in by_start.values()]
    if len(groups) > most:
        groups[most - 1 :] = [("(others)", [item for _, group in groups[most - 1 :] for item in group])]
    return groups


def _name(items: Sequence[_HasPath]) -> str:
    """Returns what the paths start with, with `*` for each number that varies."""
    name = ""
    for parts in map(set, zip(*(_PART.findall(item.path) for item in items), strict=False)):
        patterns = parts if len(parts) == 1 else {_NUMBER.sub("*", part) for part in parts}
        if len(patterns) > 1:
            break
        name += patterns.pop()
    return name.rstrip("./")
