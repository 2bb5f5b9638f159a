"""Paths and globs that name part of a checkpoint, as in `only=` and `precision=`."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._format.contents import PACKED, Contents, Path, Ranks, Tree, Typed, leaves, path_text

Patterns = str | Iterable[str]


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("/", ".")


def _matcher(patterns: list[str]) -> Callable[[Path | str], bool]:
    """Returns a test of whether a path matches one of the patterns, or lies below a match."""
    choices = []
    for text in (_clean(pattern).strip(".") for pattern in patterns):
        choices += [fnmatch.translate(text), fnmatch.translate(text + ".*"), re.escape(text) + r"(\.|\Z)"]
    match = re.compile("|".join(choices)).match
    return lambda path: bool(choices and match(_clean(path if isinstance(path, str) else path_text(path))))


def _may_overlap(*patterns: str) -> bool:
    """Whether some path could match both patterns, judged by their text before the first glob."""
    one, other = (re.split(r"[*?[]", _clean(pattern).strip(".") + ".")[0] for pattern in patterns)
    return one.startswith(other) or other.startswith(one)


class Selection:
    """Matches a path, and all below it. `.` and `/` both separate keys; `*`, `?` and `[]` are globs.

    A pattern that starts with `!` leaves a path out: of what the others match, or else of everything.
    """

    def __init__(self, patterns: Patterns) -> None:
        is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        self.patterns: list[Any] = list(patterns) if is_many else [patterns]
        if not self.patterns or not all(isinstance(text, str) and text.strip().lstrip("!") for text in self.patterns):
            raise UsageError(f"expected a path such as 'model', a glob, or a list of them, not {patterns!r}")
        texts = [str(pattern).strip() for pattern in self.patterns]
        self.included = [text for text in texts if text[0] != "!"]
        self.excluded = [text[1:].strip() for text in texts if text[0] == "!"]
        self._takes = _matcher(self.included or ["*"])
        self.leaves_out = _matcher(self.excluded)

    def matches(self, path: Path | str) -> bool:
        return self._takes(path) and not self.leaves_out(path)

    def holds(self, other: "Selection") -> bool:
        """Whether a copy that was made with it has all that `other` takes."""
        wanted = other.included or ["*"]
        missed = (gap for gap in self.excluded for pattern in wanted if _may_overlap(gap, pattern))
        return all(map(self._takes, wanted)) and all(map(other.leaves_out, missed))

    def split_paths(self, tree: Tree) -> set[Path]:
        """Returns the paths below which it leaves something out."""
        if not self.excluded:
            return set()
        gaps = (path for path, _ in leaves(tree) if self.leaves_out(path))
        return {path[:length] for path in gaps for length in range(len(path))}

    def matches_in(self, contents: Contents) -> bool:
        """Whether it matches any entry or file."""
        return self._prune(contents.tree, ()) is not ... or any(self.matches(file.path) for file in contents.files)

    def prune(self, tree: Tree) -> Tree:
        """Returns the matching part of the tree, in its place. A list that loses items becomes a dict by index."""
        pruned = self._prune(tree, ())
        return {} if pruned is ... else pruned

    def _prune(self, tree: Tree, path: Path) -> Tree | EllipsisType:
        """Does `prune` for the tree at `path`, but returns `...` if nothing matches."""
        if path and self.leaves_out(path):
            return ...
        is_taken = bool(path) and self._takes(path)
        if isinstance(tree, Typed) and tree.kind == PACKED:
            # It cannot be split, so a path into it takes all of it.
            inside = _clean(path_text(path)) + "."
            if any(_clean(pattern).startswith(inside) for pattern in self.excluded):
                raise UsageError(f"{path_text(path)!r} is stored as a whole, so no part of it can be left out")
            return tree if is_taken or any(_clean(pattern).startswith(inside) for pattern in self.included) else ...
        may_lose_items = self.excluded and tree and isinstance(tree, (dict, list, tuple, Typed, Ranks))
        if is_taken and not may_lose_items:
            return tree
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

    def subset(self, contents: Contents, *, checks_excluded: bool = True) -> Contents:
        """Returns the matching entries and files, without the random number generators. Each pattern must match."""
        for pattern in self.included:
            if not Selection(pattern).matches_in(contents):
                raise NotFoundError(f"{pattern!r} matches nothing; the checkpoint has {_top_names(contents)}")
        if checks_excluded:
            self.check_excluded(contents)
        files = [file for file in contents.files if self.matches(file.path)]
        return Contents(self.prune(contents.tree), files, None, contents.config)

    def check_excluded(self, contents: Contents, others: Sequence[Path | str] = ()) -> None:
        """Raises for a `!` pattern that matches nothing in `contents` or among `others`, as a misspelt one does."""
        if contents.rng is None:  # It may be a subset, which lacks the path for that very reason.
            return
        for pattern in self.excluded:
            if not Selection(pattern).matches_in(contents) and not any(map(_matcher([pattern]), others)):
                raise NotFoundError(f"{'!' + pattern!r} leaves nothing out; check the path with `casckpt show`")


def _top_names(contents: Contents) -> str:
    names = [str(path[0]) for path, _ in leaves(contents.tree) if path]
    names = list(dict.fromkeys(names + [file.path.partition("/")[0] for file in contents.files]))
    shown = ", ".join(map(repr, names[:12])) or "no entries"
    return f"{shown} and more" if len(names) > 12 else shown
