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

Slot = tuple[str, str, int]
"""What identifies a blob from one step to the next: its name, its type, and which of that name it is."""


class ChunkPosition(NamedTuple):
    """Where a chunk stands in its step."""

    blob: AnyBlob
    slot: Slot
    offset: int
    size: int
    plain_size: int
    """Its size before any rounding."""
    is_compact: bool

    def id_in(self, joined_ids: bytes) -> bytes:
        """Picks this chunk's id out of a blob's ids. The result is empty if that blob is shorter."""
        return _id_at(joined_ids, self.offset)

    @property
    def key(self) -> Key:
        """What identifies the position from one step to the next."""
        return self.slot, self.offset


def _id_at(joined_ids: bytes, offset: int) -> bytes:
    at = offset // CHUNK_SIZE * ID_SIZE
    return joined_ids[at : at + ID_SIZE]


class BaseSource(Protocol):
    """Gives the plain bytes of a base, where the store itself is too far away to be asked."""

    def has(self, base: PackedChunk) -> bool: ...

    def read(self, base: PackedChunk) -> Buffer | None: ...

    def remember(self, place: ChunkPosition, stored: Sequence[Encoded]) -> None:
        """Is told of each chunk that is stored, in case it is asked for later."""


@dataclass
class Bases:
    """What one save or push hands to the next, so that it can store differences."""

    keeps_everything: bool
    """Whether no step is rotated out of the store, so that a base costs nothing to keep."""
    source: BaseSource | None = None
    kept: KeptChunks | None = None
    """The plain bytes of likely bases, for a writer that saves step after step."""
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
        self.finite = {slot: blob.stored for slot, blob in slotted if blob.flaws == 0}
        if self.kept and self.kept.is_used:
            self.kept.keep_only(lambda key: _id_at(self.previous.get(key[0], b""), key[1]))

    def is_finite(self, place: ChunkPosition, chunk: bytes) -> bool:
        """Returns whether the chunk stood here in the step before, and had no NaN or inf."""
        return place.id_in(self.finite.get(place.slot, b"")) == chunk

    def previous_id(self, place: ChunkPosition) -> bytes:
        """Returns the id of the chunk that stood here in the step before, or nothing."""
        return place.id_in(self.previous.get(place.slot, b""))


def slots(contents: Contents) -> Iterable[tuple[Slot, Any]]:
    """Returns each blob that has chunks, with its slot."""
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
    """Returns the position of each chunk of the contents, in order."""
    widenings = {
        piece.blob: ITEM_SIZES[tensor.dtype] // ITEM_SIZES[piece.blob.dtype]
        for tensor in contents.tensors()
        for piece in tensor.pieces
        if piece.blob.dtype != tensor.dtype
    }
    compact = compact_blobs(contents)
    found = []
    for slot, blob in slots(contents):
        for at in range(0, blob.size, CHUNK_SIZE):
            size = min(CHUNK_SIZE, blob.size - at)
            found.append(ChunkPosition(blob, slot, at, size, size * widenings.get(blob, 1), blob in compact))
    return found


def stored_places(contents: Contents) -> dict[bytes, ChunkPosition]:
    """Returns the positions of the stored blobs' chunks, by chunk id."""
    return {place.id_in(place.blob.stored): place for place in places(contents) if not isinstance(place.blob, LiveBlob)}
