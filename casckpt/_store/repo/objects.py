"""Reads a store's small objects, many at a time, and caches them. They never change, so the cache is never stale.

In a bucket, a value may come from the store's summary or from another view, which saves a request. Such a value is
unconfirmed: call `confirm` before anything is deleted or copied on its word.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from casckpt._base.errors import DamagedError, NotFoundError, warn_from_thread
from casckpt._format.contents import Contents
from casckpt._format.names import ManifestName, is_summary
from casckpt._format.record import Record, unpack_record
from casckpt._format.score import ScoreName
from casckpt._format.side import LARGEST, SideName, parse_side
from casckpt._format.summary import SUMMARY, Summary, parse_summary
from casckpt._format.tables import Root
from casckpt._store.repo.listing import StepObject

if TYPE_CHECKING:
    from casckpt._store.repo.repo import Repository

N = TypeVar("N", bound=ManifestName | SideName)

WORTH_A_SUMMARY = 24
"""The number of requests that reading or writing a summary has to save."""


@dataclass
class ObjectCache:
    """What one repository has read of its store's small objects, and worked out from them."""

    parsed: dict[str, Any] = field(default_factory=dict)
    """By path, each manifest's record and each side object's value. None stands for one that is damaged."""
    unconfirmed: dict[str, Any] = field(default_factory=dict)
    """Those of them that came from the summary, or from another view."""
    chunk_ids: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    roots: dict[str, Root] = field(default_factory=dict)
    summary: Summary | None = None
    histories: WeakValueDictionary[str, Any] = field(default_factory=WeakValueDictionary)
    """By run, the last `History` that was made from `parsed`. A new dict disowns all that were."""
    absorbed: set[str] = field(default_factory=set)
    """The paths of other stores' log segments, all of whose rows this store's logs have."""
    largest_size: float = math.inf
    """The store's size when it was last added up, with all that was put since. Each listing makes it unknown."""
    alarm_heard: int = 0
    """The last alarm after which the cached indexes were checked again."""
    rot_reported: set[tuple[str, bytes]] = field(default_factory=set)
    """The damaged entries whose packs no root pins any longer."""
    _last_ids: dict[bytes, bytes] = field(default_factory=dict)

    def evict(self, paths: Iterable[str]) -> None:
        """Drops what was read of these objects."""
        for path in paths:
            for cache in (self.parsed, self.chunk_ids, self.roots, self.unconfirmed):
                cache.pop(path, None)

    def has_body(self, name: ManifestName) -> bool:
        return name.path in self.roots or name.path in self.chunk_ids

    def note_body(self, name: ManifestName, body: Contents | Root) -> None:
        """Keeps what collection needs of a manifest's body: its root, or else the ids of its chunks."""
        if isinstance(body, Root):
            self.roots[name.path] = body
        else:
            self.note_chunks(name, (chunk for blob in body.blobs() for chunk in blob.ids))

    def note_chunks(self, name: ManifestName, ids: Iterable[bytes]) -> None:
        """Keeps each id once. Steps with frozen layers name the same chunks, so they share the objects in memory."""
        last = self._last_ids
        self._last_ids = shared = {chunk: chunk for chunk in (last.get(each, each) for each in ids)}
        self.chunk_ids[name.path] = tuple(shared)


def read_all(repo: "Repository", wanted: Iterable[N]) -> dict[N, Any]:
    """Returns each manifest's record and each side object's value, or None if it is damaged.

    Those that have gone are left out.
    """
    wanted = list(wanted)
    parsed = repo.cache.parsed
    # A record that was damaged gets another chance.
    unread = [name for name in wanted if not parsed.get(name.path)]
    if not repo.backend.cheap_reads:
        if other := repo.other_view:
            unread = _take_unconfirmed(repo, unread, lambda name: other.cache.parsed.get(name.path))
        if len(unread) >= WORTH_A_SUMMARY:
            unread = _take_unconfirmed(repo, unread, partial(summarized, summary_of(repo)))
    # Only reads that have to wait for the network gain from threads.
    each = map if repo.backend.cheap_reads or len(unread) < 2 else repo.workers.map
    list(each(partial(_read, repo), unread))
    return {name: parsed[name.path] for name in wanted if name.path in parsed}


def read_records(repo: "Repository", wanted: Sequence[ManifestName]) -> list[Record]:
    """Returns the records that can be read. `Repository.record` explains the others."""
    return list(filter(None, read_all(repo, wanted).values()))


def _read(repo: "Repository", name: ManifestName | SideName) -> None:
    """Reads one object into the cache, unless it has gone."""
    parsed = repo.cache.parsed
    try:
        if isinstance(name, ManifestName):
            repo.record(name)
        elif name.path not in parsed:
            parsed[name.path] = parse_side(name, repo.get(name.path, 0, LARGEST + 1))
    except NotFoundError:
        pass
    except DamagedError as error:
        parsed[name.path] = None
        if isinstance(name, ScoreName):
            warn_from_thread(
                f"metrics that were set on step {name.step} of run {name.run!r} in {repo.url} are lost, "
                f"as {error}; set them again"
            )


def _take_unconfirmed(repo: "Repository", unread: list[N], value_of: Callable[[N], Any]) -> list[N]:
    """Caches the values that are to be had without a request, and returns the names that are still unread."""
    parsed = repo.cache.parsed
    for name in unread:
        if name.path not in parsed and (value := value_of(name)):
            parsed[name.path] = repo.cache.unconfirmed[name.path] = value
    return [name for name in unread if not parsed.get(name.path)]


def confirm(repo: "Repository", wanted: Iterable[StepObject]) -> bool:
    """Reads those of the objects whose values are unconfirmed, and returns whether the values were right.

    If one was not, every unconfirmed value is dropped, and none is taken again.
    """
    cache = repo.cache

    def is_right(name: StepObject) -> bool:
        cache.parsed.pop(name.path, None)
        _read(repo, name)
        return repr(cache.parsed.get(name.path)) == repr(cache.unconfirmed[name.path])  # A NaN metric equals nothing.

    doubtful = {name for name in wanted if name.path in cache.unconfirmed}
    if all(list(repo.workers.map(is_right, doubtful))):
        for name in doubtful:
            del cache.unconfirmed[name.path]
        return True
    cache.summary = Summary()
    cache.histories = WeakValueDictionary()
    repo.other_view = None
    cache.evict(list(cache.unconfirmed))
    return False


def summary_of(repo: "Repository") -> Summary:
    """Returns the store's summary, or an empty one if there is none that can be read."""
    if repo.cache.summary is None:
        newest = max(filter(is_summary, repo.names("summary/")), default=None)
        try:
            repo.cache.summary = parse_summary(repo.get(newest, 0, SUMMARY.limit + 1)) if newest else Summary()
        except (NotFoundError, DamagedError):
            repo.cache.summary = Summary()
    return repo.cache.summary


def summarized(summary: Summary, name: ManifestName | SideName) -> Any:
    """Returns the value that the summary has for an object, or None."""
    with suppress(DamagedError):
        if packed := summary.records.get(name.path):
            return unpack_record(name, packed) if isinstance(name, ManifestName) else parse_side(name, packed)
    return None
