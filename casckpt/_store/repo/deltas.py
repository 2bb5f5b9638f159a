"""The choice, for each new chunk, between three ways to store it.

1. A sparse delta on the chunk before it, which makes that one's chain a link longer.
2. A delta on the root of that chain, which starts the chain over.
3. Standalone, which makes it a new root.
"""

import threading
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from casckpt._format.contents import ID_SIZE, Buffer
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.pack import MAX_CHAIN_DEPTH, Delta, Encoded, PackedChunk, is_link
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases, ChunkPosition
from casckpt._store.repo.index import DeltaChain
from casckpt._store.repo.kept import Kept
from casckpt._store.repo.repo import Repository

# Below this, a delta's base id and its second read outweigh what it could save.
_SMALLEST_DELTA = 1024
_LARGEST_SMALL, _MISSES_IN_A_ROW, _RETRY_PERIOD = 16 << 10, 64, 17
"""Trying a delta on a small chunk costs more than storing it. After many misses, only a few are tried until one pays.

The period is a prime, so that it does not fall in with a pattern, such as that of an optimizer's moments.
"""
_SMALLEST_SAMPLED, _SAMPLE_SLICES, _SAMPLE_SLICE = 128 << 10, 16, 128
# A delta of a small sample predicts the whole chunk's. It is rough, so only a clearly bad result skips the attempt.
_SAMPLE_OVERHEAD, _SAMPLE_DOUBT = 96, 1.3
_MOST_LINK_BYTES = 7 / 8
"""Of a chunk's size, for all the deltas of one chain. It bounds the time that a load takes."""
_MOST_RESTART_BYTES = 0.45
"""Of a chain's budget. A larger first delta leaves room for too few links, and a new root is cheaper."""


class NewChunk(NamedTuple):
    place: ChunkPosition
    id: bytes
    plain: Buffer


class Encoder:
    """Encodes the new chunks of one step, under one lease. Any thread may use it."""

    def __init__(self, repo: Repository, bases: Bases, places: Iterable[ChunkPosition]) -> None:
        self._repo, self._bases = repo, bases
        # Reading a base back from the store itself, where that is cheap, also shows that the new delta will decode.
        self._source = None if repo.backend.cheap_reads else bases.source
        self._previous = {
            place: chain
            for place in (places if bases.previous else ())
            if place.size >= _SMALLEST_DELTA
            and (chain := repo.index.held(bases.previous_id(place)))
            and chain[0].size == place.size
        }
        self._must_restart = not bases.keeps_everything and self._would_outgrow_plain()
        self._hopeless: set[ChunkPosition] = set()
        """Where the values change too fast for any delta."""
        self._small_misses = 0
        self._batch = threading.local()
        self.unread_bases: list[DeltaChain] = []
        """The chains that new links build on without having read them. Check them before the step is committed."""

    def _would_outgrow_plain(self) -> bool:
        """Whether another link would make one step with its chains larger than a plain file.

        All its chains start over together, so that each pack of links dies as a whole and is never rewritten.
        """
        chains = self._previous.values()
        size = sum(link.length for chain in chains for link in chain)
        growth = sum(chain[-1].length for chain in chains if chain[1:])
        return size + growth * 9 / 8 > sum(place.plain_size for place in self._previous) * 63 / 64

    def _expect(self, places: Iterable[ChunkPosition]) -> None:
        """Notes which chunks this thread may encode next, so that the small ones' bases are fetched in a few reads."""
        small = [place for place in places if place.size <= _LARGEST_SMALL] if self._repo.backend.cheap_reads else []
        entries = (entry for place in small for entry in self.previous(place))
        self._batch.fetch_bases = cache(lambda: chunks.fetch(self._repo, entries))

    def previous(self, place: ChunkPosition) -> DeltaChain:
        return self._previous.get(place, ())

    def can_read(self, base: PackedChunk) -> bool:
        return not self._source or self._source.has(base)

    def allows(self, place: ChunkPosition, chain: DeltaChain) -> bool:
        """Whether a chunk may be stored as the end of this chain."""
        if len(chain) <= 2:
            return self._bases.keeps_everything or sum(link.length for link in chain) <= place.plain_size + 1
        return self._room_for_link(place, chain[:-1]) >= chain[-1].length

    def encode(self, place: ChunkPosition, chunk_id: bytes, plain: Buffer, other_base: DeltaChain = ()) -> Encoded:
        """Encodes a chunk in the way that pays best. `other_base` is tried where the chunk before cannot be read."""
        return self.encode_all([NewChunk(place, chunk_id, plain)], other_base)[0]

    def encode_all(self, batch: Sequence[NewChunk], other_base: DeltaChain = ()) -> list[Encoded]:
        """Like `encode`. The links on kept chunks are made together, and so are the standalone chunks."""
        from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

        done = self._links_on_kept(batch)
        self._expect(chunk.place for chunk in batch if chunk.id not in done)
        for place, chunk_id, plain in batch:
            if chunk_id not in done and (delta := self.delta(place, chunk_id, plain, other_base)):
                done[chunk_id] = delta
        rest = [chunk for chunk in batch if chunk.id not in done]
        standalone = codec.encode_all([(chunk.plain, chunk.place.blob.dtype) for chunk in rest])
        for (place, chunk_id, _), data in zip(rest, standalone, strict=True):
            done[chunk_id] = Encoded(chunk_id, place.size, data, None, place in self._hopeless)
        for place, chunk_id, plain in batch:
            if place.size >= _SMALLEST_DELTA:
                self.remember(place, plain, [done[chunk_id]])
        return [done[chunk.id] for chunk in batch]

    def _links_on_kept(self, batch: Sequence[NewChunk]) -> dict[bytes, Encoded]:
        """Makes a link for each chunk whose base is still in memory, and whose chain has room. Returns them by id."""
        from casckpt import _codec as codec

        if not (kept := self._bases.kept):
            return {}
        jobs = [
            (chunk, chain, base, room)
            for chunk in batch
            if (chain := self.previous(chunk.place))
            and (base := kept.take(chunk.place.key, chain[-1].id))
            and chain[-1].verified_at > self._repo.findings.last_alarm
            and (room := self._room_after(chunk.place, chain)) > 0
            and not _is_on(chain, chunk.id)
        ]
        links = codec.advance_all([(c.plain, base.buffer, base.checksum, c.place.blob.dtype) for c, _, base, _ in jobs])
        done = {}
        for (chunk, chain, base, room), link in zip(jobs, links, strict=True):
            if link and (encoded := _as_delta(chunk, link[0], chain[-1], chain, room)):
                self.unread_bases.append(chain)
                kept.put(chunk.place.key, Kept(chunk.id, base.buffer, link[1]))
                done[chunk.id] = encoded
        return done

    def delta(
        self, place: ChunkPosition, chunk_id: bytes, plain: Buffer, other_base: DeltaChain = ()
    ) -> Encoded | None:
        """Encodes the chunk as a delta. Returns None if none pays, or is likely to."""
        if place.size < _SMALLEST_DELTA:
            return None
        if place.size > _LARGEST_SMALL or not (other_base or place in self._previous):
            return self._try_delta(place, chunk_id, plain, other_base)
        misses = self._small_misses
        is_tried = misses < _MISSES_IN_A_ROW or misses % _RETRY_PERIOD == 0
        encoded = self._try_delta(place, chunk_id, plain, other_base) if is_tried else None
        self._small_misses = 0 if encoded else self._small_misses + 1
        return encoded

    def _try_delta(
        self, place: ChunkPosition, chunk_id: bytes, plain: Buffer, other_base: DeltaChain
    ) -> Encoded | None:
        from casckpt import _codec as codec

        if place.is_compact and not self._may_pay_when_compact(plain):
            self._hopeless.add(place)
            return None
        chain, dtype = self.previous(place), place.blob.dtype
        if other_base and not (chain and self.can_read(chain[-1])):
            chain = other_base
        if not chain or not codec.has_delta(dtype) or _is_on(chain, chunk_id):
            return None
        chunk, root, last = NewChunk(place, chunk_id, plain), chain[0], chain[-1]
        sample, samples = _sample(plain), self._bases.samples.get(place.key, {})

        def looks_sparse(base: PackedChunk) -> bool:
            return base.id not in samples or codec.is_sparse(sample, samples[base.id], dtype)

        def sparse_on(base: PackedChunk, before: Buffer, most: float) -> Encoded | None:
            encoded = _as_delta(chunk, codec.encode_sparse(plain, before, dtype), base, chain, most)
            return encoded if encoded and self._gives(chunk, encoded, before) else None

        room = self._room_after(place, chain)
        if room > 0 and looks_sparse(last) and (before := self._read(chain)) is not None:  # noqa: SIM102
            if link := sparse_on(last, before, room):
                return link
        most = self._most_on_root(place, chain)
        if root.id in samples:
            likely = len(codec.encode_delta(sample, samples[root.id], dtype)) - _SAMPLE_OVERHEAD
            if likely / len(sample) > _SAMPLE_DOUBT * most / place.size:
                self._hopeless.add(place)
                return None
        if most <= ID_SIZE or (before := self._read(chain[:1])) is None:
            return None
        sparse = sparse_on(root, before, most) if looks_sparse(root) else None
        return sparse or _as_delta(chunk, codec.encode_delta(plain, before, dtype), root, chain, most)

    def _gives(self, chunk: NewChunk, delta: Encoded, base: Buffer) -> bool:
        """Whether the delta decodes to the chunk. The result is kept if the next save is likely to build on it."""
        from casckpt import _codec as codec

        kept, place = self._bases.kept, chunk.place
        is_likely_base = ITEM_SIZES[place.blob.dtype] <= 2 and is_link(delta.delta, len(delta.data), place.size)
        lasting = kept.allocate(place.size) if kept and is_likely_base else None
        buffer = lasting or chunks.scratch("link", place.size)
        buffer[:] = base
        if (checksum := codec.advance(buffer, delta.data, chunk.plain)) is None:
            return False
        if kept and lasting:
            kept.put(place.key, Kept(chunk.id, lasting, checksum))
        return True

    def remember(self, place: ChunkPosition, plain: Buffer, stored: Sequence[Encoded]) -> None:
        """Notes what the next step needs to know of a chunk, which is the last of `stored`."""
        if place.size >= _SMALLEST_SAMPLED:
            key, root = place.key, self.previous(place)[:1] if stored[-1].delta else ()
            before = self._bases.samples.get(key, {})
            self._bases.samples[key] = {e.id: before[e.id] for e in root if e.id in before} | {
                stored[-1].id: _sample(plain)
            }
        if self._source:
            self._source.remember(place, stored)

    def _may_pay_when_compact(self, plain: Buffer) -> bool:
        """A first moment, which is the one with negative values, changes too fast.

        A second moment's delta is half its size. But in a local store that rotates, its root would have to stay too.
        """
        has_negatives = not bytes(plain[1:_SMALLEST_DELTA:2]).isascii() or not _sample(plain)[1::2].isascii()
        return not has_negatives and (self._bases.keeps_everything or self._bases.source is not None)

    def _room_after(self, place: ChunkPosition, chain: DeltaChain) -> float:
        """Like `_room_for_link`, for a new link, which builds only on another."""
        last = chain[-1]
        return self._room_for_link(place, chain) if is_link(last.delta, last.length, last.size) else 0

    def _room_for_link(self, place: ChunkPosition, chain: DeltaChain) -> float:
        if self._must_restart or len(chain) > MAX_CHAIN_DEPTH:
            return 0
        return place.size * _MOST_LINK_BYTES - sum(link.length for link in chain[1:])

    def _most_on_root(self, place: ChunkPosition, chain: DeltaChain) -> float:
        root, line = chain[0], _line(chain)
        # Where the root's own step may go, root and delta together must not outgrow a plain file.
        budget = root.length if self._bases.keeps_everything else min(root.length, place.plain_size - root.length)
        # Once a delta costs more than the average save since its root, a new root is cheaper in the long run. But the
        # run may end before that pays back, so deltas go on until they cost an eighth more.
        average = line.spent / line.saves * 9 / 8
        return min(budget, max(average, budget * _MOST_RESTART_BYTES if len(chain) > 2 else 0))

    def _read(self, chain: DeltaChain) -> Buffer | None:
        if self._source:
            return self._source.read(chain[-1])
        fetch_bases = getattr(self._batch, "fetch_bases", None) if chain[-1].size <= _LARGEST_SMALL else None
        return chunks.read_back(self._repo, chain, "previous", fetch_bases() if fetch_bases else None)


def _is_on(chain: DeltaChain, chunk_id: bytes) -> bool:
    return chunk_id in [link.id for link in chain]


def _line(chain: DeltaChain) -> Delta:
    """Tells how many saves there have been since the chain's root, and what they took."""
    return chain[-1].delta or Delta(chain[0].id, 1, chain[0].length)


def _as_delta(
    chunk: NewChunk, data: Buffer | None, base: PackedChunk, chain: DeltaChain, most: float
) -> Encoded | None:
    """Returns the chunk as a delta on `base`, which is on the chain before it, unless that takes over `most` bytes."""
    if data is None or len(data) + ID_SIZE > most:
        return None
    line = _line(chain)
    return Encoded(chunk.id, chunk.place.size, data, Delta(base.id, line.saves + 1, line.spent + len(data)))


def _sample(plain: Buffer) -> bytes:
    """Slices from all over a large chunk, each of whole elements."""
    stride = len(plain) // _SAMPLE_SLICES // 8 * 8
    starts = range(0, stride * _SAMPLE_SLICES, stride) if len(plain) >= _SMALLEST_SAMPLED else ()
    return b"".join(plain[start : start + _SAMPLE_SLICE] for start in starts)
