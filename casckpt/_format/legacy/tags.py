"""Formats 1 and 2 kept a checkpoint's tag marks in its record, and a hash of them in its manifest's name."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from casckpt._format.frame import natural, require, typed

MARKS_BESIDE = "00000000"
"""In place of a hash. An older job that is still running takes it for tags that it cannot read, and keeps the step."""

_TAG_HASH = re.compile(r"(steps/[^/]+/[0-9]+/[0-9]+-[0-9]+-[0-9a-f]{12}-[0-9a-z]+)-(0|[0-9a-f]{8})(-[^/]+)")


def without_tag_hash(path: str) -> str:
    """The path that the manifest would have today."""
    match = _TAG_HASH.fullmatch(path)
    return f"{match[1]}-0{match[3]}" if match else path


def digest_of_marks_in(path: str) -> str | None:
    """Stands for the marks in the record of the manifest at `path`. None if it has none."""
    match = _TAG_HASH.fullmatch(path)
    return match[2] if match and match[2] not in ("0", MARKS_BESIDE) else None


def digest_of_marks(marks: Iterable[tuple[str, int, bool]]) -> str | None:
    """What the name of a manifest would say whose record had just these marks."""
    ordered = sorted(marks)
    return hashlib.sha256(ascii(ordered).encode()).hexdigest()[:8] if ordered else None


def marks_in_record(path: str, record: dict[str, Any]) -> list[tuple[str, int, bool]]:
    """Each mark's tag, its version, and whether the tag is present."""
    listed = typed(record.get("tags", {}), dict)
    marks = sorted((typed(tag, str), natural(mark[0]), typed(mark[1], bool)) for tag, mark in listed.items())
    require(digest_of_marks(marks) == digest_of_marks_in(path), "it belongs under another name")
    return marks
