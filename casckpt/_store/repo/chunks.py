"""Decoding one chunk, checking it against its id, and deciding whether a new step may rely on it."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import NamedTuple, TypeVar

from blake3 import blake3

from casckpt._base.clock import clock
from casckpt._base.errors import DamagedError, NotFoundError, warn_from_thread
from casckpt._format.contents import CHUNK_SIZE, Buffer
from casckpt._format.pack import PackedChunk, check_index, checksums, index_range
from casckpt._store.repo.index import DeltaChain, tick
from casckpt._store.repo.repo import Repository

T = TypeVar("T")

SCRUB_PERIOD = 4
"""Within this many writes, all that they reuse has been checked again."""
_LEAST_SCRUBBED = 4 << 20
_CHECKED_AT_A_TIME = 8 << 20
# Two requests cost more than a few unwanted bytes between them.
_MERGE_GAP = 4096
_POSITION = attrgetter("pack.id", "offset")
_scratch = threading.local()


class Chunk(NamedTuple):
    """A chunk that has passed its hash."""

    chain: DeltaChain
    """The entries that were fetched for it. It starts with a delta if the base came from a nearer source."""
    stored: Mapping[PackedChunk, Buffer]
    plain: memoryview
    """It may be scratch, and then is valid only until this thread reads another chunk."""


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Groups the items in order. A group ends once its sizes add up to `limit`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def chunk_id(plain: Buffer) -> bytes:
    """Returns the hash that a chunk with these plain bytes is named by."""
    return blake3(plain).digest()


def scratch(purpose: str, size: int) -> memoryview:
    """Returns this thread's buffer for that purpose, valid until it asks again. Fresh pages are slow."""
    buffers: dict[str, memoryview] = vars(_scratch)
    if len(buffers.get(purpose, b"")) < max(size, 1):
        buffers[purpose] = memoryview(bytearray(max(size, CHUNK_SIZE)))
    return buffers[purpose][:size]


def fetch(repo: Repository, entries: Iterable[PackedChunk]) -> dict[PackedChunk, memoryview]:
    """Reads the entries' stored bytes, by merged range reads. An entry whose pack has gone is left out."""
    ranges: list[list[PackedChunk]] = []
    pack, end = None, 0
    for entry in sorted(set(entries), key=_POSITION):
        gap = entry.offset - end
        if entry.pack != pack or (gap and gap > min(_MERGE_GAP, entry.length // 16)):
            ranges.append([])
        ranges[-1].append(entry)
        pack, end = entry.pack, entry.offset + entry.length
    found = {}
    for group in ranges:  # It grows where a range has to be cut.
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
        for entry in group:
            found[entry] = data[entry.offset - start : entry.offset - start + entry.length]
    return found


def decode(repo: Repository, chain: DeltaChain, stored: Mapping[PackedChunk, Buffer], out: memoryview) -> bool:
    """Decodes a chunk into `out`, and returns whether it has the right hash. If not, it marks the entry at fault."""
    started = tick()
    if decodes(chain, stored, out):
        chain[-1].verified_at = started
        return True
    # Only the result was hashed. Now find the first link that goes wrong.
    starts = (chain[:length] for length in range(1, len(chain)))
    culprit = next((start for start in starts if not decodes(start, stored, out)), chain)[-1]
    repo.findings.note_damage([culprit])
    return False


def decodes(chain: DeltaChain, stored: Mapping[PackedChunk, Buffer], out: memoryview) -> bool:
    """Is like `decode`, but marks no damage. If the chain starts with a delta, `out` has to hold its base."""
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    if not chain[0].delta and codec.is_delta(stored[chain[0]]):
        return False  # It might pass by what `out` happens to hold.
    try:
        codec.decode_chains([([stored[entry] for entry in chain], out)])
    except DamagedError:
        return False
    return chunk_id(out) == chain[-1].id


def read_back(
    repo: Repository, chain: DeltaChain, purpose: str, fetched: Mapping[PackedChunk, Buffer] | None = None
) -> memoryview | None:
    """Decodes a chunk that a writer or collector is about to rely on, into this thread's scratch.

    Returns None if the chain does not give it, or if no other process could find it. `fetched` may have its bytes.
    """
    stored = fetched if fetched and all(entry in fetched for entry in chain) else fetch(repo, chain)
    out = scratch(purpose, chain[-1].size)
    if not all(entry in stored for entry in chain):
        return None
    if not decode(repo, chain, stored, out):
        _warn_of_damage(repo)
        return None
    for entry in chain:
        if entry.checksum is None:
            [entry.checksum] = checksums([stored[entry]])
    return out if _have_intact_indexes(repo, chain) else None


def is_sound(repo: Repository, chunk: bytes, *, recheck: bool = False) -> bool:
    """Returns whether the chunk is held, by a copy that this process wrote or has decoded since it last met damage."""
    tried = set()
    while (chain := repo.index.held(chunk)) and chain not in tried:
        is_verified = not recheck and chain[-1].verified_at > repo.findings.last_alarm
        is_pending = any(entry.pack.id in repo.index.pending for entry in chain)
        if is_verified or is_pending or read_back(repo, chain, "check") is not None:
            return True
        tried.add(chain)
    return False


def can_rely_on(repo: Repository, chunk: bytes) -> bool:
    """Returns whether a new step may name the chunk without storing it.

    A bucket is trusted, since a check there would cost as much as sending the chunk.
    """
    if chunk not in repo.index.copies:
        return False
    return is_sound(repo, chunk) if repo.backend.cheap_reads else repo.index.held(chunk) is not None


def check(repo: Repository, chains: Iterable[DeltaChain], deadline: float = math.inf) -> bool:
    """Returns whether these chains' stored bytes pass their checksums now, and their packs' indexes can still be read.

    A chain that lacks a checksum is decoded instead. What has rotted is marked as damaged. It works in parallel, and
    what it has not reached by the deadline on the monotonic clock does not pass.
    """
    started = tick()
    summed, unsummed = [], []
    for chain in dict.fromkeys(chains):
        if None in [entry.checksum for entry in chain]:
            unsummed.append(chain)
        else:
            summed.append(chain)

    def is_decodable(chain: DeltaChain) -> bool:
        return clock.monotonic() < deadline and read_back(repo, chain, "check") is not None

    # In the order of the packs, so that the links of all the chains are read together.
    entries = sorted(set().union(*summed), key=_POSITION)
    batches = batched(entries, attrgetter("length"), _CHECKED_AT_A_TIME)
    failed = set[PackedChunk]().union(*repo.workers.map(partial(_failing, repo, deadline), batches))
    for chain in summed:
        # A checksum does not stand in for the first decoding, as an index may be wrong about what a chunk holds.
        if chain[-1].verified_at > repo.findings.last_alarm and failed.isdisjoint(chain):
            chain[-1].verified_at = started
    return all(list(repo.workers.map(is_decodable, unsummed))) and not failed


def _failing(repo: Repository, deadline: float, entries: list[PackedChunk]) -> list[PackedChunk]:
    """Returns those of the entries that do not pass their checksums, and marks the rotten ones as damaged."""
    if clock.monotonic() >= deadline:
        return entries
    stored = fetch(repo, entries)
    sums = dict(zip(stored, checksums(list(stored.values())), strict=True))
    failed = [entry for entry in entries if sums.get(entry) != entry.checksum]
    if rotten := [entry for entry in failed if entry in stored]:
        repo.findings.note_damage(rotten)
        _warn_of_damage(repo)
    return failed if _have_intact_indexes(repo, entries) else entries


def scrub(repo: Repository, reused: Iterable[bytes]) -> None:
    """Looks for rot in what a write reuses: in the index of each pack, and in the chunks that have waited longest.

    Damage raises the alarm, which the caller has to look for.
    """
    if not repo.backend.cheap_reads:
        return
    chains = sorted(filter(None, map(repo.index.held, reused)), key=lambda chain: chain[-1].verified_at)
    share = max(sum(map(_stored_size, chains)) // SCRUB_PERIOD + 1, _LEAST_SCRUBBED)
    check(repo, next(batched(chains, _stored_size, share), []))
    _have_intact_indexes(repo, (entry for chain in chains for entry in chain))
    repo.index.checked_packs.clear()


def _stored_size(chain: DeltaChain) -> int:
    return sum(entry.length for entry in chain)


def _have_intact_indexes(repo: Repository, entries: Iterable[PackedChunk]) -> bool:
    """Reads the indexes of the entries' packs again. If one has rotted, no other process can find its chunks."""
    if not repo.backend.cheap_reads:
        return True
    index = repo.index
    are_intact = True
    packs = {entry.pack.id: entry.pack for entry in entries}
    for pack in (packs[pack_id] for pack_id in sorted(packs.keys() - index.checked_packs)):
        try:
            check_index(repo.get(pack.path, *index_range(pack)))
            index.checked_packs.add(pack.id)
        except NotFoundError:
            pass  # A collector has moved its chunks.
        except DamagedError:
            are_intact = False
            if known := index.read.get(pack.id):
                repo.findings.note_damage(known.entries)
            _warn_of_damage(repo)
    return are_intact


def _warn_of_damage(repo: Repository) -> None:
    warn_from_thread(
        f"some stored bytes in {repo.url} are damaged. New steps do not rely on them, but earlier ones may: "
        "check the disk, and run `casckpt verify`"
    )
