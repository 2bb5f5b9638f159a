"""Groups thousands of tensors or files by their paths, so that they fit on a screen."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

_PART = re.compile(r"[^/]*/|[^.]*\.|[^.]+")
"""A folder, a file with tensors, or a module, each with the sign that ends it."""
_NUMBER = re.compile(r"(?<![A-Za-z])[0-9]+")


class _Named(Protocol):
    @property
    def path(self) -> str: ...


T = TypeVar("T", bound=_Named)


class _Module(Generic[T]):
    """All that lies below one path, in which any number counts as the same."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.children: dict[str, _Module[T]] = {}


def by_module(items: Sequence[T], most: int | None) -> list[tuple[str, list[T]]]:
    """Returns up to `most` groups with their names, as fine as fit. Each item is in one."""
    if most is None or len(items) <= most:
        return [(item.path, [item]) for item in items]
    root = _Module[T]()
    for item in items:
        module = root
        for part in [*_PART.findall(_NUMBER.sub("*", item.path)), ""]:
            module = module.children.setdefault(part, _Module())
            module.items.append(item)
    tops = list(root.children.values())
    if len(tops) > most:
        others = [item for module in tops[most - 1 :] for item in module.items]
        return [*((_name(module.items), module.items) for module in tops[: most - 1]), ("(others)", others)]
    groups, waiting = tops, deque(tops)
    while waiting:
        module = waiting.popleft()
        if module.children and len(groups) + len(module.children) - 1 <= most:
            at = groups.index(module)
            groups[at : at + 1] = module.children.values()
            waiting.extend(module.children.values())
    return [(_name(module.items), module.items) for module in groups]


def _name(items: Sequence[_Named]) -> str:
    """What the paths start with, with `*` for each number that varies."""
    name = ""
    for parts in map(set, zip(*(_PART.findall(item.path) for item in items), strict=False)):
        patterns = parts if len(parts) == 1 else {_NUMBER.sub("*", part) for part in parts}
        if len(patterns) > 1:
            break
        name += patterns.pop()
    return name.rstrip("./")
