"""A segment of a run's log, which has a row for every save, kept or not."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from casckpt._format.frame import Frame, natural, require, typed
from casckpt._format.names import COUNT, OBJECT_ID, run_of_header, run_prefix
from casckpt._format.record import Record, parse_metrics, parse_origin, parse_parent, parse_time

LOG = Frame("log", b"CASCKPTl", 16 << 20)

Row = dict[str, Any]
"""A map, so that a release which does not know a field still passes it on."""
Rows = dict[tuple[int, str], Row]
"""By sequence number and author."""

_FIELDS = ("time", "step", "sequence", "author", "parent", "metrics", "plain_size", "added_size")
_OPTIONAL_FIELDS = ("suspect", "incomplete", "precision", "commit")
_NAME = re.compile(rf"(steps/[^/]+/){COUNT}-{COUNT}-{COUNT}-({OBJECT_ID})\.log")


class SegmentName(NamedTuple):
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
        return cls(run, min(rows)[0], max(rows)[0], len(rows), object_id)

    @classmethod
    def parse(cls, path: str) -> "SegmentName | None":
        match = _NAME.fullmatch(path)
        if not match or (run := run_of_header(match[1] + "header")) is None:
            return None
        name = cls(run, int(match[2]), int(match[3]), int(match[4]), match[5])
        return name if name.path == path else None


def rows_of(records: Iterable[Record]) -> Rows:
    return {(record.sequence, record.author): _row(record) for record in records}


def _row(record: Record) -> Row:
    row = {key: getattr(record, key) for key in _FIELDS}
    row["parent"] = record.parent and list(record.parent)
    if record.origin:
        row["origin"] = list(record.origin)
    if record.ranks > 1:
        row["ranks"] = record.ranks
    return row | {key: value for key in _OPTIONAL_FIELDS if (value := getattr(record, key))}


def record_of(run: str, row: Row) -> Record:
    """Returns as much of the step's record as its row holds."""
    held = {key: row[key] for key in (*_FIELDS, *_OPTIONAL_FIELDS, "ranks") if key in row}
    held["parent"], held["origin"] = parse_parent(row["parent"]), parse_origin(row)
    return Record(run, **held)


def scores_in(row: Row) -> dict[str, dict[str, float]]:
    """The metrics that were set on the step later, by the version of each score."""
    return row.get("scores", {})


def merged(all_rows: Iterable[Rows]) -> Rows:
    """Where a row stands several times, it gets the scores of all."""
    result: Rows = {}
    for rows in all_rows:
        for key, row in rows.items():
            earlier = result.get(key)
            result[key] = (
                row | {"scores": scores_in(earlier) | scores_in(row)} if earlier and "scores" in earlier else row
            )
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
    for key in ("step", "sequence", "plain_size", "added_size"):
        natural(row[key])
    typed(row["author"], str)
    parse_time(row["time"])
    parse_parent(row["parent"])
    parse_metrics(row["metrics"])
    parse_origin(row)
    natural(row.get("ranks", 1))
    for text in (row.get("suspect", ""), row.get("commit", "")):
        typed(text, str)
    for path, dtype in typed(row.get("precision", {}), dict).items():
        require(type(path) is type(dtype) is str, "a row's precision")
    for version, metrics in typed(scores_in(row), dict).items():
        typed(version, str)
        parse_metrics(metrics)
    typed(row.get("incomplete", False), bool)
    return row
