"""Treats the side objects as one kind: the tag marks, scores and log segments that lie beside a run's manifests."""

from typing import Any

from casckpt._format.log import LOG, SegmentName, parse_segment, seal_segment
from casckpt._format.score import ScoreName, parse_score, seal_score
from casckpt._format.tag import MarkName, parse_mark, seal_mark

SideName = MarkName | ScoreName | SegmentName

LARGEST = LOG.limit
"""The most bytes that a side object may have."""


def parse_side_name(path: str) -> SideName | None:
    if path.endswith(".log"):
        return SegmentName.parse(path)
    if path.endswith(".tag"):
        return MarkName.parse(path)
    return ScoreName.parse(path) if "-score-" in path else None


def seal_side(name: SideName, value: Any) -> bytes:
    """Returns the object's bytes. The value is a tag with its mark, a score's metrics, or the rows of a segment."""
    if isinstance(name, MarkName):
        return seal_mark(name, *value)
    return seal_score(name, value) if isinstance(name, ScoreName) else seal_segment(name, value)


def parse_side(name: SideName, data: bytes) -> Any:
    """Undoes `seal_side`."""
    if isinstance(name, MarkName):
        return parse_mark(name, data)
    return parse_score(name, data) if isinstance(name, ScoreName) else parse_segment(name, data)
