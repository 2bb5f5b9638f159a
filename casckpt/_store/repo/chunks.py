"""Decoding one chunk, checking it against its id, and deciding whether a new step may rely on it."""

import threading
from collections.abc import Iterable, Mapping, Sequence

from blake3 import blake3

from casckpt._base.errors import DamagedError, NotFoundError, warn_from_thread
from casckpt._format.contents import CHUNK_SIZE, Buffer
from casckpt._format.pack import Entry
from casckpt._store.repo.index import Route, tick
from casckpt._store.repo.repo import Repo

# Two requests cost more than a few unwanted bytes between them.
_MERGE_GAP = 4096
# Each write checks this much again of what it reuses, so that rot in a frozen layer is met sooner or later.
_SCRUBBED_CHUNKS, _SCRUBBED_BYTES = 8, CHUNK_SIZE
_scratch = threading.local()


def chunk_id(plain: Buffer) -> bytes:
    return blake3(plain).digest()


def scratch(purpose: str, size: int) -> memoryview:
    """This thread's buffer for that purpose, valid until it asks again. Fresh pages are slow."""
    buffers: dict[str, memoryview] = vars(_scratch)
    if purpose not in buffers:
        buffers[purpose] = memoryview(bytearray(CHUNK_SIZE))
    return buffers[purpose][:size]


def fetch(repo: Repo, entries: Iterable[Entry]) -> dict[Entry, memoryview]:
    """The stored bytes, by merged range reads. An entry whose pack has gone is left out."""
    ranges: list[list[Entry]] = []
    for entry in sorted(set(entries), key=lambda entry: (entry.pack.id, entry.offset)):
        last = ranges[-1][-1] if ranges else None
        gap = min(_MERGE_GAP, entry.length // 16)
        if last and last.pack == entry.pack and entry.offset - last.offset - last.length <= gap:
            ranges[-1].append(entry)
        else:
            ranges.append([entry])
    found = {}
    while ranges:
        group = ranges.pop(0)
        start, end = group[0].offset, group[-1].offset + group[-1].length
        try:
            data = memoryview(repo.get(group[0].pack.path, start, end - start))
        except NotFoundError:
            continue
        except DamagedError:
            # A bad sector costs only the entry that lies on it, which gets no bytes and so does not decode.
            if len(group) > 1:
                ranges += [group[: len(group) // 2], group[len(group) // 2 :]]
                continue
            data = memoryview(b"")
        found.update({entry: data[entry.offset - start :][: entry.length] for entry in group})
    return found


def decode(repo: Repo, route: Route, stored: Mapping[Entry, Buffer], out: memoryview) -> bool:
    """Whether `out` now holds the chunk. If not, the entry at fault is marked as damaged."""
    started = tick()
    if decodes(route, stored, out):
        route[-1].verified_at = started
        return True
    # Only the result was hashed. Now find the first link that goes wrong.
    starts = (route[:length] for length in range(1, len(route)))
    culprit = next((start for start in starts if not decodes(start, stored, out)), route)[-1]
    if (culprit.pack.id, culprit.id) not in repo.findings.damaged:
        repo.findings.damaged.add((culprit.pack.id, culprit.id))
        repo.findings.raise_alarm()
    return False


def decodes(route: Route, stored: Mapping[Entry, Buffer], out: memoryview) -> bool:
    """If the route starts with a delta, `out` has to hold its base."""
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    try:
        for entry in route:
            codec.decode(stored[entry], out, out if entry.delta else None)
    except DamagedError:
        return False
    return chunk_id(out) == route[-1].id


def read_back(repo: Repo, route: Route, purpose: str) -> memoryview | None:
    """For a writer or collector: the checked chunk in this thread's scratch, or None if the route does not give it."""
    stored, out = fetch(repo, route), scratch(purpose, route[-1].size)
    if len(stored) < len(route):
        return None
    if decode(repo, route, stored, out):
        return out
    warn_from_thread(
        f"some stored bytes in {repo.url} are damaged. New steps do not rely on them, but earlier ones may: "
        "check the disk, and run `casckpt verify`"
    )
    return None


def is_sound(repo: Repo, chunk: bytes, *, recheck: bool = False) -> bool:
    """Whether the chunk is held, by a copy that this process wrote or has decoded since it last met damage."""
    tried = set()
    while (route := repo.index.held(chunk)) and route not in tried:
        is_verified = not recheck and route[-1].verified_at > repo.findings.last_alarm
        is_pending = any(entry.pack.id in repo.pending_packs for entry in route)
        if is_verified or is_pending or read_back(repo, route, "check") is not None:
            return True
        tried.add(route)
    return False


def can_rely_on(repo: Repo, chunk: bytes) -> bool:
    """Checking a chunk in the cloud would cost as much as sending it; `verify` does that on request."""
    if chunk not in repo.index.copies:
        return False
    return is_sound(repo, chunk) if repo.backend.cheap_reads else repo.index.held(chunk) is not None


def scrub(repo: Repo, reused: Sequence[bytes]) -> None:
    """Decodes the next few of these chunks again. Damage raises the alarm, which the caller has to look for."""
    if not repo.backend.cheap_reads:
        return
    findings, size = repo.findings, 0
    for _ in range(min(len(reused), _SCRUBBED_CHUNKS)):
        findings.scrubbed += 1
        if route := repo.index.held(chunk := reused[findings.scrubbed % len(reused)]):
            is_sound(repo, chunk, recheck=True)
            if (size := size + route[-1].size) >= _SCRUBBED_BYTES:
                return
