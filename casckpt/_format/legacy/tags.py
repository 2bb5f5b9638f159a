"""Formats 1 and 2 kept a checkpoint's tag marks in its record, and a hash of them in its manifest's name."""

from collections.abc import Iterable
from typing import Any

from casckpt._format.frame import map_of, natural, require, typed
from casckpt._format.names import ManifestName, short_hash
from casckpt._format.tag import TagMark


def digest_of_marks(marks: Iterable[tuple[str, int, bool]]) -> str | None:
    """Returns the `marks_digest` of a manifest whose record has just these marks."""
    ordered = sorted(marks)
    return short_hash(ordered) if ordered else None


def marks_in_record(name: ManifestName, stored: dict[str, Any]) -> dict[str, TagMark]:
    """Returns the marks in a stored record by tag, once they agree with the manifest's name."""

    def parse(mark: Any) -> TagMark:
        return TagMark(natural(mark[0]), typed(mark[1], bool))

    marks = dict(sorted(map_of(parse, stored.get("tags", {})).items()))
    digest = digest_of_marks((tag, *mark) for tag, mark in marks.items())
    require(digest == name.marks_digest, "it belongs under another name")
    return marks
