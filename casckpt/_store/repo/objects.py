"""What a process has read of a store's small objects. They never change, so an entry is good until its object goes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from casckpt._format.summary import Summary
from casckpt._format.tables import Root


@dataclass
class ObjectCache:
    parsed: dict[str, Any] = field(default_factory=dict)
    """By path, each manifest's record and each side object's value. None stands for one that is damaged."""
    chunk_ids: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    roots: dict[str, Root] = field(default_factory=dict)
    summary: Summary | None = None
    unconfirmed: dict[str, Any] = field(default_factory=dict)
    """The values that came from the summary, or from another view."""
    histories: WeakValueDictionary[str, Any] = field(default_factory=WeakValueDictionary)
    """By run, the last `History` that was made from `parsed`. A new dict disowns all that were."""
    absorbed: set[str] = field(default_factory=set)
    """Other stores' segments, all of whose rows this store's logs have."""
    unreadable_packs: set[str] = field(default_factory=set)
    """The ids of those whose index was found damaged since the packs were listed."""
    largest_size: float = math.inf
    """The store's size when it was last added up, with all that was put since. Each listing makes it unknown."""
    alarm_heard: int = 0
    """The last alarm after which the cached indexes were checked again."""
    rot_reported: set[tuple[str, bytes]] = field(default_factory=set)
    """The damaged entries whose packs no root pins any longer."""
    _last_ids: dict[bytes, bytes] = field(default_factory=dict)

    def evict(self, paths: Iterable[str]) -> None:
        for path in paths:
            for cache in (self.parsed, self.chunk_ids, self.roots, self.unconfirmed):
                cache.pop(path, None)

    def interned(self, ids: Iterable[bytes]) -> tuple[bytes, ...]:
        """Each id once. Steps with frozen layers name the same chunks again and again, so they share the objects."""
        last = self._last_ids
        self._last_ids = shared = {(same := last.get(chunk, chunk)): same for chunk in ids}
        return tuple(shared)
