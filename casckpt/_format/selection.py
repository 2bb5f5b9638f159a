"""Paths and globs that name part of a checkpoint, as in `only=` and `precision=`."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable
from types import EllipsisType

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._format.contents import PACKED, Contents, Path, Ranks, Tree, Typed, leaves, path_text

Patterns = str | Iterable[str]


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("/", ".")


class Selection:
    """Matches a path, and all below it. `.` and `/` both separate keys; `*`, `?` and `[]` are globs."""

    def __init__(self, patterns: Patterns) -> None:
        self.patterns = (
            list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
        )
        if not self.patterns or not all(isinstance(text, str) and text.strip() for text in self.patterns):
            raise UsageError(f"expected a path such as 'model', a glob, or a list of them, not {patterns!r}")
        choices = []
        for text in (_clean(str(pattern).strip()).strip(".") for pattern in self.patterns):
            choices += [fnmatch.translate(text), fnmatch.translate(text + ".*"), re.escape(text) + r"(\.|\Z)"]
        self._match = re.compile("|".join(choices)).match

    def matches(self, path: Path | str) -> bool:
        return self._match(_clean(path if isinstance(path, str) else path_text(path))) is not None

    def matches_in(self, contents: Contents) -> bool:
        return self._prune(contents.tree, ()) is not ... or any(self.matches(file.path) for file in contents.files)

    def prune(self, tree: Tree) -> Tree:
        """The matching part of the tree, in its place. A list that loses items becomes a dict by index."""
        pruned = self._prune(tree, ())
        return {} if pruned is ... else pruned

    def _prune(self, tree: Tree, path: Path) -> Tree | EllipsisType:
        """Gives `...` if nothing matches."""
        if path and self.matches(path):
            return tree
        if isinstance(tree, Typed) and tree.kind == PACKED:
            # It cannot be split, so a path into it takes all of it.
            inside = _clean(path_text(path)) + "."
            return tree if any(_clean(pattern).startswith(inside) for pattern in self.patterns) else ...
        if isinstance(tree, Typed):
            value = self._prune(tree.value, path)
            return Typed(tree.kind, value, tree.meta) if value is not ... and type(value) is type(tree.value) else value
        if isinstance(tree, Ranks):
            values = [self._prune(value, path) for value in tree.values]
            found = any(value is not ... for value in values)
            return Ranks([{} if value is ... else value for value in values]) if found else ...
        if not isinstance(tree, (dict, list, tuple)):
            return ...
        children = tree.items() if isinstance(tree, dict) else enumerate(tree)
        kept = {key: part for key, child in children if (part := self._prune(child, (*path, key))) is not ...}
        if not kept:
            return ...
        return type(tree)(kept.values()) if not isinstance(tree, dict) and len(kept) == len(tree) else kept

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
