"""Packs: encoded chunks, one after another, and then their index."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, Buffer
from casckpt._format.frame import Frame, natural, require, typed
from casckpt._format.legacy import packs as legacy
from casckpt._format.names import PackName

PACK_SIZE = 32 << 20
MAX_CHUNKS_PER_PACK = 1 << 16
MAX_CHAIN_DEPTH = 32
"""The most deltas between a chunk and a standalone one."""
_MAX_ENCODING_OVERHEAD = 256
_INDEX = Frame("index", b"CASCKPTI", 16 << 20)
_TRAILER_SIZE = 8


class Delta(NamedTuple):
    """Names a delta's base, and tells a writer when a new standalone chunk pays off."""

    base: bytes
    saves: int
    """How many versions of this chunk were stored since the last standalone one, both included."""
    spent: int
    """The bytes that those took."""


def is_link(delta: Delta | None, length: int, size: int) -> bool:
    """Whether a stored chunk is a delta that is small enough for the next one to build on."""
    return delta is not None and length < size // 4


class Encoded(NamedTuple):
    """A chunk that is encoded, and not in a pack yet."""

    id: bytes
    size: int
    data: Buffer
    delta: Delta | None = None
    unlikely_base: bool = False
    """Whether it changes too fast for the next save to build on it."""


@dataclass(eq=False, slots=True)
class PackedChunk:
    """One stored copy of a chunk."""

    id: bytes
    size: int
    """Its plain size."""
    delta: Delta | None
    pack: PackName
    offset: int
    length: int
    """Its size as stored."""
    checksum: int | None = None
    """The stored bytes' checksum. Where the index has none, it is set once the chunk has decoded to the right hash."""
    verified_at: int = 0
    """When this process wrote it, or last found it intact."""

    @property
    def dependencies(self) -> tuple[bytes, ...]:
        """The chunks that have to be decoded before it."""
        return (self.delta.base,) if self.delta else ()


def checksums(stored: Sequence[Buffer]) -> list[int]:
    """Returns a checksum of each chunk's stored bytes. It finds rot many times faster than decoding and hashing."""
    from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

    return codec.checksums(stored)


def build_pack(pack_id: str, chunks: Sequence[Encoded]) -> tuple[PackName, list[Buffer], list[PackedChunk]]:
    """Returns the pack's name, its bytes in several parts, and where each chunk lies in it."""
    parts = [chunk.data for chunk in chunks]
    summed = list(zip(chunks, checksums(parts), strict=True))
    # Tuples, which the cycle collector soon stops tracking.
    rows = [(chunk.id, chunk.size, len(chunk.data), checksum, *(chunk.delta or ())) for chunk, checksum in summed]
    # The id makes the content unique, which matters where files are purged by their hash.
    index = _INDEX.seal([pack_id, rows])
    *offsets, index_offset = accumulate(map(len, parts), initial=0)
    name = PackName.make(pack_id, index_offset, index_offset + len(index) + _TRAILER_SIZE)
    entries = []
    for (chunk, checksum), offset in zip(summed, offsets, strict=True):
        _check_sizes(chunk.size, len(chunk.data))  # One chunk past a reader's limits would spoil all of the pack.
        entries.append(PackedChunk(chunk.id, chunk.size, chunk.delta, name, offset, len(chunk.data), checksum))
    return name, [*parts, index, index_offset.to_bytes(_TRAILER_SIZE, "little")], entries


def _check_sizes(size: int, length: int) -> None:
    require(0 < size <= CHUNK_SIZE, "a chunk's size is past the limit")
    require(0 < length <= 2 * size + _MAX_ENCODING_OVERHEAD, "a chunk's encoding is too long for it")


def index_rows(entries: Sequence[PackedChunk]) -> list[list[object]]:
    """Returns a pack's entries as the rows of its index, for a message between ranks."""
    return [[entry.id, entry.size, entry.length, entry.checksum, *(entry.delta or ())] for entry in entries]


def index_range(name: PackName) -> tuple[int, int]:
    """Returns the offset and the size of a pack's index."""
    size = name.size - name.index_offset - _TRAILER_SIZE
    _INDEX.check_size(size)
    return name.index_offset, size


def parse_index(name: PackName, data: bytes) -> list[PackedChunk]:
    """Returns the chunks that a pack's index lists, in any format."""
    if data.startswith(legacy.INDEX.magic):
        return legacy.INDEX.open(data, lambda value: _entries(name, legacy.upgrade_index(value)))
    return _INDEX.open(data, lambda value: _entries(name, value))


def check_index(data: bytes) -> None:
    """Raises `DamagedError` if an index has rotted. It does not parse the rows."""
    frame = legacy.INDEX if data.startswith(legacy.INDEX.magic) else _INDEX
    frame.open(data, lambda value: None)


def _entries(name: PackName, value: Any) -> list[PackedChunk]:
    pack_id, rows = typed(value, list)
    require(pack_id == name.id, "it belongs to another pack")
    return entries_from(name, rows)


def entries_from(name: PackName, rows: Any) -> list[PackedChunk]:
    """Checks the rows of an index, and returns the chunks that they list."""
    require(len(typed(rows, list)) <= MAX_CHUNKS_PER_PACK, "it lists too many chunks")
    entries = []
    offset = 0
    for row in rows:
        chunk_id, size, length, stored_sum, *rest = typed(row, list)
        _check_sizes(natural(size), natural(length))
        require(stored_sum is None or typed(stored_sum, int) >= 0, "a chunk's checksum")
        delta = None
        if rest:
            base, saves, spent = rest
            require(natural(saves) and base != chunk_id, "a delta's base")
            delta = Delta(_chunk_id(base), saves, natural(spent))
        entries.append(PackedChunk(_chunk_id(chunk_id), size, delta, name, offset, length, stored_sum))
        offset += length
    require(offset == name.index_offset, "its chunks do not add up to the pack")
    return entries


def _chunk_id(value: Any) -> bytes:
    require(len(typed(value, bytes)) == ID_SIZE, "a chunk's id")
    return value
