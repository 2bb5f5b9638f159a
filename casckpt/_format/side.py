"""The side objects as one kind: the small frames that lie beside a run's manifests, so that one listing finds all."""

from typing import Any

from casckpt._format.log import LOG, SegmentName, parse_segment, seal_segment
from casckpt._format.score import ScoreName, parse_score, seal_score
from casckpt._format.tag import MarkName, parse_mark, seal_mark

SideName = MarkName | ScoreName | SegmentName

LARGEST = LOG.limit


def parse_side_name(path: str) -> SideName | None:
    return ScoreName.parse(path) or MarkName.parse(path) or SegmentName.parse(path)


def seal_side(name: SideName, value: Any) -> bytes:
    """The value is a tag with its mark, a score's metrics, or the rows of a segment."""
    if isinstance(name, MarkName):
        return seal_mark(name, *value)
    return seal_score(name, value) if isinstance(name, ScoreName) else seal_segment(name, value)


def parse_side(name: SideName, data: bytes) -> Any:
    if isinstance(name, MarkName):
        return parse_mark(name, data)
    return parse_score(name, data) if isinstance(name, ScoreName) else parse_segment(name, data)
