"""The choice, for each new chunk, between three ways to store it.

1. A sparse delta on the chunk before it, which makes that one's chain a link longer.
2. A delta on the root of that chain, which starts the chain over.
3. Standalone, which makes it a new root.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from casckpt._format.contents import ID_SIZE, Buffer
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.pack import MAX_CHAIN_DEPTH, Delta, Encoded, PackedChunk, is_link
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases, ChunkPosition
from casckpt._store.repo.index import DeltaChain
from casckpt._store.repo.kept import Kept
from casckpt._store.repo.repo import Repository

_SMALLEST_DELTA = 1024
"""Below this size, a delta's base id and its second read outweigh what it could save."""

# Trying a delta on a small chunk costs more than storing it. After many misses, only a few are tried until one pays.
# The period is a prime, so that it does not fall in with a pattern, such as that of an optimizer's moments.
_LARGEST_SMALL = 16 << 10
_MISSES_IN_A_ROW = 64
_RETRY_PERIOD = 17

# A delta of a small sample predicts the whole chunk's. It is rough, so only a clearly bad result skips the attempt.
_SMALLEST_SAMPLED = 128 << 10
_SAMPLE_SLICES, _SAMPLE_SLICE = 16, 128
_SAMPLE_OVERHEAD = 96
_SAMPLE_DOUBT = 1.3

_MOST_LINK_BYTES = 7 / 8
"""The share of a chunk's size that all the deltas of one chain may take. It bounds the time that a load takes."""
_MOST_RESTART_BYTES = 0.45
"""The share of a chain's budget for its first delta. A larger one leaves room for too few links."""

_Prefetch = Callable[[], Mapping[PackedChunk, Buffer]] | None
"""Returns the stored bytes of a batch's small bases, which it fetches in a few reads when it is first called."""


class NewChunk(NamedTuple):
    """A chunk that the store lacks."""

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
        """The places whose values change too fast for any delta."""
        self._small_misses = 0
        self.unread_bases: list[DeltaChain] = []
        """The chains that new links build on without having read them. Check them before the step is committed."""

    def _would_outgrow_plain(self) -> bool:
        """Returns whether another link would make one step with its chains larger than a plain file.

        All its chains start over together, so that each pack of links dies as a whole and is never rewritten.
        """
        chains = self._previous.values()
        size = sum(link.length for chain in chains for link in chain)
        growth = sum(chain[-1].length for chain in chains if chain[1:])
        return size + growth * 9 / 8 > sum(place.plain_size for place in self._previous) * 63 / 64

    def previous(self, place: ChunkPosition) -> DeltaChain:
        """Returns the chain of the chunk that stood here in the step before, if it can serve as a base."""
        return self._previous.get(place, ())

    def can_read(self, base: PackedChunk) -> bool:
        """Returns whether the plain bytes of a base are within reach."""
        return not self._source or self._source.has(base)

    def allows(self, place: ChunkPosition, chain: DeltaChain) -> bool:
        """Returns whether a chunk may be stored as the end of this chain."""
        if len(chain) <= 2:
            return self._bases.keeps_everything or sum(link.length for link in chain) <= place.plain_size + 1
        return self._room_for_link(place, chain[:-1]) >= chain[-1].length

    def encode(self, place: ChunkPosition, chunk_id: bytes, plain: Buffer, other_base: DeltaChain = ()) -> Encoded:
        """Encodes a chunk in the way that pays best. `other_base` is tried where the chunk before cannot be read."""
        return self.encode_all([NewChunk(place, chunk_id, plain)], other_base)[0]

    def encode_all(self, batch: Sequence[NewChunk], other_base: DeltaChain = ()) -> list[Encoded]:
        """Encodes several chunks. The links on kept chunks are made in one call, and so are the standalone chunks."""
        from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

        done = self._links_on_kept(batch)
        small = [chunk.place for chunk in batch if chunk.id not in done and chunk.place.size <= _LARGEST_SMALL]
        small_bases = (entry for place in small for entry in self.previous(place))
        prefetch = cache(partial(chunks.fetch, self._repo, small_bases)) if self._repo.backend.cheap_reads else None
        for chunk in batch:
            if chunk.id not in done and (delta := self._delta(chunk, other_base, prefetch)):
                done[chunk.id] = delta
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

        kept = self._bases.kept
        if not kept or not kept.is_used:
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

    def delta(self, place: ChunkPosition, chunk_id: bytes, plain: Buffer) -> Encoded | None:
        """Encodes the chunk as a delta. Returns None if none pays, or is likely to."""
        return self._delta(NewChunk(place, chunk_id, plain), (), None)

    def _delta(self, chunk: NewChunk, other_base: DeltaChain, prefetch: _Prefetch) -> Encoded | None:
        """Finds the chain to build on, and tries a delta, unless many chunks this small have just failed to pay."""
        chain = self.previous(chunk.place)
        if other_base and not (chain and self.can_read(chain[-1])):
            chain = other_base
        if chunk.place.size < _SMALLEST_DELTA:
            return None
        if chunk.place.size > _LARGEST_SMALL or not chain:
            return self._try_delta(chunk, chain, None)
        is_tried = self._small_misses < _MISSES_IN_A_ROW or self._small_misses % _RETRY_PERIOD == 0
        encoded = self._try_delta(chunk, chain, prefetch) if is_tried else None
        self._small_misses = 0 if encoded else self._small_misses + 1
        return encoded

    def _try_delta(self, chunk: NewChunk, chain: DeltaChain, prefetch: _Prefetch) -> Encoded | None:
        """Tries a link on the end of the chain, and then a delta on its root."""
        from casckpt import _codec as codec

        place, chunk_id, plain = chunk
        dtype = place.blob.dtype
        if place.is_compact and not self._may_pay_when_compact(plain):
            self._hopeless.add(place)
            return None
        if not chain or not codec.has_delta(dtype) or _is_on(chain, chunk_id):
            return None
        root, last = chain[0], chain[-1]
        sample = _sample(plain)
        samples = self._bases.samples.get(place.key, {})

        def looks_sparse(base: PackedChunk) -> bool:
            return base.id not in samples or codec.is_sparse(sample, samples[base.id], dtype)

        def sparse_on(base: PackedChunk, before: Buffer, most: float) -> Encoded | None:
            encoded = _as_delta(chunk, codec.encode_sparse(plain, before, dtype), base, chain, most)
            return encoded if encoded and self._gives(chunk, encoded, before) else None

        room = self._room_after(place, chain)
        before = self._read(chain, prefetch) if room > 0 and looks_sparse(last) else None
        if before is not None and (link := sparse_on(last, before, room)):
            return link
        most = self._most_on_root(place, chain)
        if root.id in samples:
            likely = len(codec.encode_delta(sample, samples[root.id], dtype)) - _SAMPLE_OVERHEAD
            if likely / len(sample) > _SAMPLE_DOUBT * most / place.size:
                self._hopeless.add(place)
                return None
        if most <= ID_SIZE or (before := self._read(chain[:1], prefetch)) is None:
            return None
        sparse = sparse_on(root, before, most) if looks_sparse(root) else None
        return sparse or _as_delta(chunk, codec.encode_delta(plain, before, dtype), root, chain, most)

    def _gives(self, chunk: NewChunk, delta: Encoded, base: Buffer) -> bool:
        """Returns whether the delta decodes to the chunk. It keeps the result if the next save may build on that."""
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
            samples = {stored[-1].id: _sample(plain)}
            earlier = self._bases.samples.get(place.key, {})
            if stored[-1].delta and (chain := self.previous(place)) and chain[0].id in earlier:
                samples.setdefault(chain[0].id, earlier[chain[0].id])  # The chain may start over from its root.
            self._bases.samples[place.key] = samples
        if self._source:
            self._source.remember(place, stored)

    def _may_pay_when_compact(self, plain: Buffer) -> bool:
        """Returns whether a delta may pay for a rounded moment of an optimizer.

        A first moment, which is the one with negative values, changes too fast. A second moment's delta is half its
        size, but in a local store that rotates, its root would have to stay too.
        """
        has_negatives = not bytes(plain[1:_SMALLEST_DELTA:2]).isascii() or not _sample(plain)[1::2].isascii()
        return not has_negatives and (self._bases.keeps_everything or self._bases.source is not None)

    def _room_after(self, place: ChunkPosition, chain: DeltaChain) -> float:
        """Returns the most bytes that a new link may take. One is made only on a chain that ends in a link."""
        last = chain[-1]
        return self._room_for_link(place, chain) if is_link(last.delta, last.length, last.size) else 0

    def _room_for_link(self, place: ChunkPosition, chain: DeltaChain) -> float:
        """Returns the bytes that are left for further links on this chain."""
        if self._must_restart or len(chain) > MAX_CHAIN_DEPTH:
            return 0
        return place.size * _MOST_LINK_BYTES - sum(link.length for link in chain[1:])

    def _most_on_root(self, place: ChunkPosition, chain: DeltaChain) -> float:
        """Returns the most bytes that a delta on the chain's root may take, and still beat a new root."""
        root = chain[0]
        tally = _tally(chain)
        # Where the root's own step may go, root and delta together must not outgrow a plain file.
        budget = root.length if self._bases.keeps_everything else min(root.length, place.plain_size - root.length)
        # Once a delta costs more than the average save since its root, a new root is cheaper in the long run. But the
        # run may end before that pays back, so deltas go on until they cost an eighth more.
        average = tally.spent / tally.saves * 9 / 8
        return min(budget, max(average, budget * _MOST_RESTART_BYTES if len(chain) > 2 else 0))

    def _read(self, chain: DeltaChain, prefetch: _Prefetch) -> Buffer | None:
        """Returns the plain bytes at the end of the chain, if they can be had."""
        if self._source:
            return self._source.read(chain[-1])
        return chunks.read_back(self._repo, chain, "previous", prefetch() if prefetch else None)


def _is_on(chain: DeltaChain, chunk_id: bytes) -> bool:
    return chunk_id in [link.id for link in chain]


def _tally(chain: DeltaChain) -> Delta:
    """Tells how many saves there have been since the chain's root, and what they took."""
    return chain[-1].delta or Delta(chain[0].id, 1, chain[0].length)


def _as_delta(
    chunk: NewChunk, data: Buffer | None, base: PackedChunk, chain: DeltaChain, most: float
) -> Encoded | None:
    """Returns the chunk as a delta on `base`, which is on the chain before it, unless that takes over `most` bytes."""
    if data is None or len(data) + ID_SIZE > most:
        return None
    tally = _tally(chain)
    return Encoded(chunk.id, chunk.place.size, data, Delta(base.id, tally.saves + 1, tally.spent + len(data)))


def _sample(plain: Buffer) -> bytes:
    """Returns slices from all over a large chunk, each of whole elements. A small chunk has no sample."""
    stride = len(plain) // _SAMPLE_SLICES // 8 * 8
    starts = range(0, stride * _SAMPLE_SLICES, stride) if len(plain) >= _SMALLEST_SAMPLED else ()
    return b"".join(plain[start : start + _SAMPLE_SLICE] for start in starts)
