"""A segment of a run's log, which has a row for every save, kept or not."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from casckpt._format.frame import Frame, map_of, require, typed
from casckpt._format.names import COUNT, OBJECT_ID, RUN, run_prefix, unescaped_run
from casckpt._format.record import Record, parse_fields, parse_metrics, parse_origin, parse_parent

LOG = Frame("log", b"CASCKPTl", 16 << 20)

Row = dict[str, Any]
"""The fields of one save, as a map, so that a release which does not know a field still passes it on."""
Rows = dict[tuple[int, str], Row]
"""Rows by their sequence number and author."""

_FIELDS = ("time", "step", "sequence", "author", "parent", "metrics", "plain_size", "added_size")
_OPTIONAL_FIELDS = ("ranks", "suspect", "incomplete", "precision", "commit")
_NAME = re.compile(rf"steps/{RUN}/{COUNT}-{COUNT}-{COUNT}-({OBJECT_ID})\.log")


class SegmentName(NamedTuple):
    """The name of a segment, which tells how many rows it has and their range."""

    run: str
    first: int
    last: int
    """The highest sequence number in it, as `first` is the lowest."""
    rows: int
    id: str

    @property
    def path(self) -> str:
        return f"{run_prefix(self.run)}{self.first}-{self.last}-{self.rows}-{self.id}.log"

    @classmethod
    def of(cls, run: str, rows: Rows, object_id: str) -> "SegmentName":
        """Returns the name for a segment with those rows."""
        return cls(run, min(rows)[0], max(rows)[0], len(rows), object_id)

    @classmethod
    def parse(cls, path: str) -> "SegmentName | None":
        match = _NAME.fullmatch(path)
        if not match or (run := unescaped_run(match[1])) is None:
            return None
        name = cls(run, int(match[2]), int(match[3]), int(match[4]), match[5])
        return name if name.path == path else None


def rows_of(records: Iterable[Record]) -> Rows:
    """Returns the log's row for each record."""
    return {(record.sequence, record.author): _row(record) for record in records}


def _row(record: Record) -> Row:
    row = {key: getattr(record, key) for key in _FIELDS}
    row["parent"] = record.parent and list(record.parent)
    if record.origin:
        row["origin"] = list(record.origin)
    row |= {key: value for key in _OPTIONAL_FIELDS if (value := getattr(record, key))}
    if record.ranks == 1:
        del row["ranks"]
    return row


def record_of(run: str, row: Row) -> Record:
    """Returns as much of the step's record as its row holds."""
    held = {key: row[key] for key in (*_FIELDS, *_OPTIONAL_FIELDS) if row.get(key) is not None}
    held["parent"] = parse_parent(row["parent"])
    return Record(run, **held, origin=parse_origin(row))


def scores_in(row: Row) -> dict[str, dict[str, float]]:
    """Returns the metrics that were set on the step later, by the version of each score."""
    return row.get("scores", {})


def merged(all_rows: Iterable[Rows]) -> Rows:
    """Joins the rows of several segments. A row that stands in several gets the scores of all."""
    result: Rows = {}
    for rows in all_rows:
        for key, row in rows.items():
            if "scores" in result.get(key, ()):
                row = row | {"scores": scores_in(result[key]) | scores_in(row)}
            result[key] = row
    return result


def seal_segment(name: SegmentName, rows: Rows) -> bytes:
    return LOG.seal([name.id, [rows[key] for key in sorted(rows)]])


def parse_segment(name: SegmentName, data: bytes) -> Rows:
    def parse(value: object) -> Rows:
        object_id, listed = typed(value, list)
        rows = {(row["sequence"], row["author"]): row for row in map(_checked, typed(listed, list))}
        require(SegmentName.of(name.run, rows, object_id) == name, "it belongs under another name")
        return rows

    return LOG.open(data, parse)


def _checked(value: object) -> Row:
    row = typed(value, dict)
    parse_fields(row, _FIELDS, _OPTIONAL_FIELDS)
    parse_origin(row)
    map_of(parse_metrics, scores_in(row))
    return row
