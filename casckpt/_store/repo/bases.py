"""Which chunk of the step before stood where each new chunk stands, and so may serve as its base."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, INLINE_SIZE, AnyBlob, Blob, Buffer, Contents, LiveBlob
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.pack import Encoded, PackedChunk
from casckpt._format.precision import compact_blobs
from casckpt._store.repo.kept import KeptChunks, Key

# The same blob from one step to the next: its name, its type, and which of that name it is.
Slot = tuple[str, str, int]


class ChunkPosition(NamedTuple):
    """Where a chunk stands in its step."""

    blob: AnyBlob
    slot: Slot
    offset: int
    size: int
    plain_size: int
    """Before any rounding."""
    is_compact: bool

    def id_in(self, joined_ids: bytes) -> bytes:
        return _id_at(joined_ids, self.offset)

    @property
    def key(self) -> Key:
        """What stays the same from step to step."""
        return self.slot, self.offset


def _id_at(joined_ids: bytes, offset: int) -> bytes:
    at = offset // CHUNK_SIZE * ID_SIZE
    return joined_ids[at : at + ID_SIZE]


class BaseSource(Protocol):
    """Gives the plain bytes of a base, where the store itself is too far away to be asked."""

    def has(self, base: PackedChunk) -> bool: ...

    def read(self, base: PackedChunk) -> Buffer | None: ...

    def remember(self, place: ChunkPosition, stored: Sequence[Encoded]) -> None:
        """Hears of all that is stored."""


@dataclass
class Bases:
    """What one save or push hands to the next, so that it can store differences."""

    keeps_everything: bool
    source: BaseSource | None = None
    kept: KeptChunks | None = None
    """For a writer that saves step after step."""
    previous: dict[Slot, bytes] = field(default_factory=dict)
    """The chunk ids of the step before."""
    finite: dict[Slot, bytes] = field(default_factory=dict)
    """Those of them that are known to hold no NaN or inf, and so need not be searched again."""
    samples: dict[Key, dict[bytes, bytes]] = field(default_factory=dict)
    """A little of each likely base, by its id, to tell without reading it back that a delta would be too large."""

    def follow(self, contents: Contents) -> None:
        """Takes these stored contents as the step before."""
        slotted = slots(contents)
        self.previous = {slot: blob.stored for slot, blob in slotted}
        are_all_finite = all(blob.flaws == 0 for _, blob in slotted)
        self.finite = self.previous if are_all_finite else {s: blob.stored for s, blob in slotted if blob.flaws == 0}
        if self.kept:
            self.kept.keep_only(lambda key: _id_at(self.previous.get(key[0], b""), key[1]))

    def is_finite(self, place: ChunkPosition, chunk: bytes) -> bool:
        return place.id_in(self.finite.get(place.slot, b"")) == chunk

    def previous_id(self, place: ChunkPosition) -> bytes:
        return place.id_in(self.previous.get(place.slot, b""))


def slots(contents: Contents) -> Iterable[tuple[Slot, Any]]:
    """Each blob that has chunks, with its slot."""
    found: dict[Slot, Blob] = {}
    repeats: Counter[Slot] = Counter()
    for blob in contents.blobs():
        if blob.size > INLINE_SIZE:
            slot = (blob.name, blob.dtype, 0)
            if slot in found:
                repeats[slot] += 1
                slot = (blob.name, blob.dtype, repeats[slot])
            found[slot] = blob
    return found.items()


def places(contents: Contents) -> list[ChunkPosition]:
    widenings = {
        piece.blob: ITEM_SIZES[tensor.dtype] // ITEM_SIZES[piece.blob.dtype]
        for tensor in contents.tensors()
        for piece in tensor.pieces
        if piece.blob.dtype != tensor.dtype
    }
    compact = compact_blobs(contents)
    return [
        ChunkPosition(
            blob, slot, at, size := min(CHUNK_SIZE, blob.size - at), size * widenings.get(blob, 1), blob in compact
        )
        for slot, blob in slots(contents)
        for at in range(0, blob.size, CHUNK_SIZE)
    ]


def stored_places(contents: Contents) -> dict[bytes, ChunkPosition]:
    """The places of the stored blobs' chunks, by chunk id."""
    return {place.id_in(place.blob.stored): place for place in places(contents) if not isinstance(place.blob, LiveBlob)}
