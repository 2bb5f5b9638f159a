"""Decoding one chunk, and checking it against its id."""

import threading
from collections.abc import Mapping

from blake3 import blake3

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import CHUNK_SIZE, Buffer
from casckpt._format.pack import Entry
from casckpt._store.index import Route
from casckpt._store.repo import Repo

# Two requests cost more than a few unwanted bytes between them.
_MERGE_GAP = 4096
_scratch = threading.local()


def chunk_id(plain: Buffer) -> bytes:
    return blake3(plain).digest()


def scratch(purpose: str, size: int) -> memoryview:
    """This thread's buffer for that purpose, valid until it asks again. Fresh pages are slow."""
    if not hasattr(_scratch, purpose):
        setattr(_scratch, purpose, memoryview(bytearray(CHUNK_SIZE)))
    return getattr(_scratch, purpose)[:size]


def fetch(repo: Repo, entries: set[Entry]) -> dict[Entry, memoryview]:
    """The stored bytes, by merged range reads. Entries whose pack has gone are left out."""
    ranges: list[list[Entry]] = []
    for entry in sorted(entries, key=lambda entry: (entry.pack.id, entry.offset)):
        last = ranges[-1][-1] if ranges else None
        gap = min(_MERGE_GAP, entry.length // 16)
        if last and last.pack == entry.pack and entry.offset - last.offset - last.length <= gap:
            ranges[-1].append(entry)
        else:
            ranges.append([entry])
    found = {}
    for group in ranges:
        start, end = group[0].offset, group[-1].offset + group[-1].length
        try:
            data = memoryview(repo.get(group[0].pack.path, start, end - start))
        except NotFoundError:
            continue
        found.update({entry: data[entry.offset - start :][: entry.length] for entry in group})
    return found


def decode(repo: Repo, route: Route, stored: Mapping[Entry, Buffer], out: memoryview) -> bool:
    """Whether `out` now holds the chunk. If not, the entry at fault is marked as damaged."""
    entry, base = route
    base_plain = scratch("base", base.size) if base else None
    if base and base_plain and not _decodes(stored[base], base_plain, None):
        repo.index.mark_damaged(base)
        return False
    if len(out) == entry.size and _decodes(stored[entry], out, base_plain) and chunk_id(out) == entry.id:
        entry.checked = True
        return True
    base_is_wrong = base and base_plain and chunk_id(base_plain) != base.id
    repo.index.mark_damaged(base if base and base_is_wrong else entry)
    return False


def _decodes(stored: Buffer, out: memoryview, base: memoryview | None) -> bool:
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    try:
        codec.decode(stored, out, base)
    except DamagedError:
        return False
    return True


def read_route(repo: Repo, route: Route, purpose: str) -> memoryview | None:
    """The checked chunk in this thread's scratch, or None if this route does not give it."""
    stored, out = fetch(repo, set(route.entries)), scratch(purpose, route.entry.size)
    return out if len(stored) == len(route.entries) and decode(repo, route, stored, out) else None


def is_sound(repo: Repo, wanted: bytes, *, recheck: bool = False) -> bool:
    """Whether the chunk is held, by a copy that this process wrote or has seen decode."""
    tried = set()
    while (route := repo.index.held(wanted)) and route not in tried:
        trusted = route.entry.checked and (not recheck or route.entry.pack.id in repo.uncommitted)
        if trusted or read_route(repo, route, "check") is not None:
            return True
        tried.add(route)
    return False


def can_rely_on(repo: Repo, wanted: bytes) -> bool:
    """Checking a chunk in the cloud would cost as much as sending it; `verify` does that on request."""
    return is_sound(repo, wanted) if repo.backend.is_folder else repo.index.held(wanted) is not None
