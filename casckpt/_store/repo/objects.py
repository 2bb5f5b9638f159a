"""What a process has read of a store's small objects. They never change, so an entry is good until its object goes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from casckpt._format.log import Rows
from casckpt._format.record import Record
from casckpt._format.summary import Summary
from casckpt._format.tables import Root
from casckpt._format.tag import TagMark


@dataclass
class ObjectCache:
    """By path. None stands for an object that is damaged."""

    records: dict[str, Record] = field(default_factory=dict)
    chunk_ids: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    roots: dict[str, Root] = field(default_factory=dict)
    scores: dict[str, dict[str, float] | None] = field(default_factory=dict)
    marks: dict[str, tuple[str, TagMark] | None] = field(default_factory=dict)
    segments: dict[str, Rows | None] = field(default_factory=dict)
    absorbed: set[str] = field(default_factory=set)
    """Other stores' segments, all of whose rows this store's logs have."""
    summary: Summary | None = None
    unconfirmed: dict[str, Record] = field(default_factory=dict)
    """The records that came from the summary."""
    alarm_heard: int = 0
    """The last alarm after which the cached indexes were checked again."""
    _last_ids: dict[bytes, bytes] = field(default_factory=dict)

    def evict(self, paths: Iterable[str]) -> None:
        caches = (self.records, self.chunk_ids, self.roots, self.scores, self.marks, self.segments, self.unconfirmed)
        for path in paths:
            for cache in caches:
                cache.pop(path, None)

    def interned(self, ids: Iterable[bytes]) -> tuple[bytes, ...]:
        """Each id once. Steps with frozen layers name the same chunks again and again, so they share the objects."""
        last = self._last_ids
        self._last_ids = shared = {(same := last.get(chunk, chunk)): same for chunk in ids}
        return tuple(shared)
