"""A run's log: a row for every save, which outlives its step.

The rows lie in a few immutable segments. New rows go into a new segment together with the existing ones that are no
larger, which are then deleted. So a log of n rows has about log n objects, and a row is rewritten about log n times.
Two writers may store a row twice, but cannot lose it.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, warn
from casckpt._format.log import LOG, Rows, SegmentName, merged, rows_of, scores_in, seal_segment
from casckpt._format.names import FORMAT_VERSION, new_writer_id
from casckpt._format.record import Record
from casckpt._store.repo.objects import read_all
from casckpt._store.repo.repo import Repository

_MOST_ROWS = 4096
_LISTINGS = 6
_LARGEST_MERGED = LOG.limit // 4
"""The most characters in the text of a segment's rows, which is longer than their packed form."""


class Append(NamedTuple):
    """Segments that are ready to be put. There are several only where a long log is copied."""

    segments: dict[SegmentName, Rows]
    replaces: list[str]
    """The paths of the segments that may be deleted once these are stored."""

    def put(self, repo: Repository) -> bool:
        """Puts the segments, on any thread, and returns whether that worked: no step may fail for its row's sake."""
        with suppress(CasckptError):
            for name, rows in self.segments.items():
                repo.backend.put(name.path, [seal_segment(name, rows)])
            return True
        return False

    def note(self, repo: Repository) -> None:
        """Takes the segments into the listing and the cache, once they are stored."""
        repo.cache.parsed.update((name.path, rows) for name, rows in self.segments.items())
        repo.note_objects(list(self.segments), self.replaces)


def plan_append(repo: Repository, run: str, rows: Rows, object_id: str) -> Append | None:
    """Makes the segments that add these rows to the log. Returns None if the log, as last listed, has them all."""
    if not (new := _unlogged(repo, run, rows)):
        return None
    *full, rest = _in_pieces(new)
    small, count = [], len(rest)
    for name in sorted(_segments(repo, run), key=attrgetter("rows")):
        if name.rows > count or count + name.rows > _MOST_ROWS:
            break
        small.append(name)
        count += name.rows
    replaced, size = {}, 0
    for name, earlier in _read(repo, small).items():
        size += len(str(earlier))
        if size > _LARGEST_MERGED:
            break
        replaced[name.path] = earlier
    rest = merged([rest, *replaced.values()])
    segments = {SegmentName.of(run, piece, _new_id()): piece for piece in full}
    return Append(segments | {SegmentName.of(run, rest, object_id): rest}, list(replaced))


def _in_pieces(rows: Rows) -> Iterator[Rows]:
    """Cuts the rows into pieces that each fit in a segment."""
    piece: Rows = {}
    size = 0
    for key in sorted(rows):
        if len(piece) == _MOST_ROWS or size > _LARGEST_MERGED:
            yield piece
            piece, size = {}, 0
        piece[key] = rows[key]
        size += len(str(rows[key]))
    yield piece


def _new_id() -> str:
    return f"{new_writer_id(clock.time())}.0"


def append_rows(repo: Repository, run: str, rows: Rows) -> None:
    """Adds those of the rows that the log lacks, with no lease."""
    if repo.format < FORMAT_VERSION:  # A removal alone leaves a store to the release that wrote it.
        return
    with suppress(CasckptError):
        append = plan_append(repo, run, rows, _new_id())
        if append and append.put(repo):
            append.note(repo)
            repo.delete(append.replaces)


def ensure_logged(repo: Repository, run: str, records: Iterable[Record]) -> None:
    """Logs these steps with their scores. Call it before they are removed, as their writer may have been killed."""
    rows = rows_of(records)
    listed = {name for row in rows.values() for name in repo.listing.scores_of(run, row["step"])}
    with suppress(CasckptError):
        for name, metrics in read_all(repo, listed).items():
            if metrics and (row := rows.get((name.sequence, name.author))):
                row.setdefault("scores", {})[name.version] = metrics
        append_rows(repo, run, rows)


def rows_to_copy(source: Repository, target: Repository, run: str) -> Rows:
    """Returns the rows that the source's log has and the target's lacks, as each was last listed."""
    found = []
    absorbed = target.cache.absorbed
    for name, segment in _read(source, [name for name in _segments(source, run) if name.path not in absorbed]).items():
        if lacking := _unlogged(target, run, segment):
            found.append(lacking)
        else:
            absorbed.add(name.path)
    return merged(found)


def read_ahead(repo: Repository, runs: Iterable[str]) -> None:
    """Fetches the logs of several runs at once."""
    _read(repo, [name for run in runs for name in _segments(repo, run)])


def logged_rows(repo: Repository, run: str) -> Rows:
    """Returns all the rows of the run's log. It lists the run again if a writer has merged a segment meanwhile."""
    found: dict[SegmentName, Rows | None] = {}
    for _ in range(_LISTINGS):
        listed = _segments(repo, run)
        found |= read_all(repo, listed)
        if all(name in found for name in listed):
            break
        repo.refresh(packs=False, run=run)
    if lost := sum(name.rows for name in listed if not found.get(name)):
        warn(f"the history of run {run!r} in {repo.url} lacks up to {lost:,} saves, as a part of it cannot be read")
    return merged(filter(None, found.values()))


def delete_log(repo: Repository, run: str) -> None:
    """Deletes every listed segment of the run's log."""
    repo.cache.absorbed.clear()
    repo.delete_objects([name.path for name in _segments(repo, run)])


def _unlogged(repo: Repository, run: str, rows: Rows) -> Rows:
    """Returns those of the rows that the log lacks, or has without one of their scores."""
    if not rows:
        return {}
    first, last = min(rows)[0], max(rows)[0]
    logged = _read(repo, [name for name in _segments(repo, run) if name.first <= last and first <= name.last]).values()
    lacking = {}
    for key, row in rows.items():
        copies = [segment[key] for segment in logged if key in segment]
        if not copies or scores_in(row).keys() - {version for copy in copies for version in scores_in(copy)}:
            lacking[key] = row
    return lacking


def _segments(repo: Repository, run: str) -> list[SegmentName]:
    return sorted(name for name in repo.listing.segments.values() if name.run == run)


def _read(repo: Repository, wanted: list[SegmentName]) -> dict[SegmentName, Rows]:
    """Returns the rows of each segment that can be read. A damaged one costs only its own rows."""
    return {name: rows for name, rows in read_all(repo, wanted).items() if rows}
