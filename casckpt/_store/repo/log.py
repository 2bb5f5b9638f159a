"""A run's log: a row for every save, which outlives its step.

The rows lie in a few immutable segments. New rows go into a new segment together with the existing ones that are no
larger, which are then deleted. So a log of n rows has about log n objects, and a row is rewritten about log n times.
Two writers may store a row twice, but cannot lose it.
"""

from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from casckpt._base.errors import CasckptError
from casckpt._format.log import LOG, Row, Rows, SegmentName, rows_of, seal_segment
from casckpt._format.names import FORMAT_VERSION, new_writer_id
from casckpt._format.record import Record
from casckpt._store.repo import summary
from casckpt._store.repo.repo import Repository

_MOST_ROWS = 4096
_LARGEST_MERGED = LOG.limit // 4
"""Characters in the rows' text, which is longer than their packed form."""


class Append(NamedTuple):
    """A segment that is ready to be put."""

    name: SegmentName
    rows: Rows
    replaces: list[str]

    def put(self, repo: Repository) -> bool:
        """Returns whether it is stored. A step must not fail for the sake of its row. Any thread may call it."""
        with suppress(CasckptError):
            repo.backend.put(self.name.path, [seal_segment(self.name, self.rows)])
            return True
        return False

    def note(self, repo: Repository) -> None:
        repo.cache.parsed[self.name.path] = self.rows
        repo.note_objects([self.name], self.replaces)


def plan_append(repo: Repository, run: str, rows: Rows, object_id: str) -> Append | None:
    """None if the log, as last listed, has all these rows."""
    merged = _unlogged(repo, run, rows)
    if not merged:
        return None
    small, count = [], len(merged)
    for name in sorted(_segments(repo, run), key=attrgetter("rows")):
        if name.rows > count or count + name.rows > _MOST_ROWS:
            break
        small.append(name)
        count += name.rows
    replaced, size = [], 0
    for name, earlier in _read(repo, small).items():
        size += len(str(earlier))
        if size > _LARGEST_MERGED:
            break
        merged |= earlier
        replaced.append(name.path)
    return Append(SegmentName.of(run, merged, object_id), merged, replaced)


def ensure_logged(repo: Repository, run: str, records: Iterable[Record]) -> None:
    """Before steps are removed, adds the rows that a killed writer or an older release did not write."""
    if repo.format < FORMAT_VERSION:  # A removal alone leaves a store to the release that wrote it.
        return
    with suppress(CasckptError):
        append = plan_append(repo, run, rows_of(records), f"{new_writer_id(repo.clock())}.0")
        if append and append.put(repo):
            append.note(repo)
            repo.delete(append.replaces)


def rows_to_copy(source: Repository, target: Repository, run: str) -> Rows:
    """The rows that the source's log has and the target's lacks, as each was last listed."""
    rows: Rows = {}
    absorbed = target.cache.absorbed
    for name, segment in _read(source, [name for name in _segments(source, run) if name.path not in absorbed]).items():
        if lacking := _unlogged(target, run, segment):
            rows |= lacking
        else:
            absorbed.add(name.path)
    return rows


def read_log(repo: Repository, run: str) -> list[Row]:
    """Every save of the run, oldest first, as last listed. A step that has no row yet gets one from its record."""
    rows = {key: row for segment in _read(repo, _segments(repo, run)).values() for key, row in segment.items()}
    kept = (name for name in repo.manifests.values() if name.run == run)
    unlogged = [name for name in kept if (name.sequence, name.author) not in rows]
    rows |= rows_of(summary.read_records(repo, unlogged))
    return [rows[key] for key in sorted(rows)]


def delete_log(repo: Repository, run: str) -> None:
    repo.cache.absorbed.clear()
    repo.delete_objects([name.path for name in _segments(repo, run)])


def _unlogged(repo: Repository, run: str, rows: Rows) -> Rows:
    if not rows:
        return {}
    first, last = min(rows)[0], max(rows)[0]
    logged = _read(repo, [name for name in _segments(repo, run) if name.first <= last and first <= name.last]).values()
    return {key: row for key, row in rows.items() if not any(key in segment for segment in logged)}


def _segments(repo: Repository, run: str) -> list[SegmentName]:
    return sorted(name for name in repo.listing.segments.values() if name.run == run)


def _read(repo: Repository, wanted: list[SegmentName]) -> dict[SegmentName, Rows]:
    """Those that can be read, fetched in parallel. A damaged one costs only its own rows."""
    return {name: rows for name, rows in summary.read_all(repo, wanted).items() if rows}
