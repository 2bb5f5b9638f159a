"""Paths and globs that name part of a checkpoint, as in `only=` and `precision=`."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._format.contents import Contents, Path, Ranks, Tree, Typed, leaves, path_text

Patterns = str | Iterable[str]

_NOTHING = object()


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("/", ".")


class Selection:
    """Matches a path, and all below it. `.` and `/` both separate keys; `*`, `?` and `[]` are globs."""

    def __init__(self, patterns: Patterns) -> None:
        several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        self.patterns: list[Any] = list(patterns) if several else [patterns]
        if not self.patterns or not all(isinstance(text, str) and text.strip() for text in self.patterns):
            raise UsageError(f"expected a path such as 'model', a glob, or a list of them, not {patterns!r}")
        choices = []
        for text in (_clean(str(pattern).strip()).strip(".") for pattern in self.patterns):
            choices += [fnmatch.translate(text), fnmatch.translate(text + ".*"), re.escape(text) + r"(\.|\Z)"]
        self._match = re.compile("|".join(choices)).match

    def matches(self, path: Path | str) -> bool:
        return self._match(_clean(path if isinstance(path, str) else path_text(path))) is not None

    def matches_in(self, contents: Contents) -> bool:
        return self._prune(contents.tree, ()) is not _NOTHING or any(self.matches(file.path) for file in contents.files)

    def prune(self, tree: Tree) -> Tree:
        """The matching part of the tree, in its place. A list that loses items becomes a dict by index."""
        pruned = self._prune(tree, ())
        return {} if pruned is _NOTHING else pruned

    def _prune(self, tree: Tree, path: Path) -> Tree:
        kind = type(tree)
        if path and self.matches(path):
            return tree
        if kind is Typed:
            value = self._prune(tree.value, path)
            return Typed(tree.kind, value, tree.meta) if type(value) is type(tree.value) else value
        if kind is Ranks:
            values = [self._prune(value, path) for value in tree.values]
            found = any(value is not _NOTHING for value in values)
            return Ranks([{} if value is _NOTHING else value for value in values]) if found else _NOTHING
        if kind not in (dict, list, tuple):
            return _NOTHING
        children = tree.items() if kind is dict else enumerate(tree)
        kept = {key: part for key, child in children if (part := self._prune(child, (*path, key))) is not _NOTHING}
        if not kept:
            return _NOTHING
        return kind(kept.values()) if kind is not dict and len(kept) == len(tree) else kept

    def subset(self, contents: Contents) -> Contents:
        """The matching entries and files, without the random number generators. Each pattern must match."""
        for pattern in map(str, self.patterns):
            if not Selection(pattern).matches_in(contents):
                raise NotFoundError(f"{pattern!r} matches nothing; the checkpoint has {_top_names(contents)}")
        files = [file for file in contents.files if self.matches(file.path)]
        return Contents(self.prune(contents.tree), files, None, contents.config)


def _top_names(contents: Contents) -> str:
    names = [str(path[0]) for path, _ in leaves(contents.tree) if path]
    names = list(dict.fromkeys(names + [file.path.partition("/")[0] for file in contents.files]))
    return ", ".join(map(repr, names[:12])) + (" and more" if len(names) > 12 else "") or "no entries"
