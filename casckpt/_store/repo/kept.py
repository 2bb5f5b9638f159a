"""The plain bytes of the chunks at the ends of chains, kept so that the next save need not decode those chains."""

from collections.abc import Callable
from typing import Any, NamedTuple

from casckpt._base import system
from casckpt._base.cpus import ranks_on_node

Key = tuple[Any, int]
"""A place in a step: a blob's slot, and an offset in it."""

_SHARE_OF_MEMORY = 1 / 4
_SMALLEST_MAPPED = 1 << 20


class Kept(NamedTuple):
    """A chunk's plain bytes. Memory rots too, so they come with their checksum."""

    id: bytes
    buffer: memoryview
    checksum: int


class KeptChunks:
    """Holds one chunk for each place in a step, within a share of the free memory.

    It holds only what stored bytes have decoded to. Threads may work on different places.
    """

    def __init__(self) -> None:
        self.is_used = False
        """Whether a buffer was ever asked for. Only a run with chains of 8- or 16-bit values does that."""
        self._chunks: dict[Key, Kept] = {}
        self._room: float | None = None

    def take(self, key: Key, chunk: bytes) -> Kept | None:
        """Hands over what the place has, if it is that chunk."""
        kept = self._chunks.pop(key, None)
        return kept if kept and kept.id == chunk else None

    def put(self, key: Key, kept: Kept) -> None:
        """Keeps a chunk whose buffer came from `allocate` or `take`."""
        self._chunks[key] = kept

    def allocate(self, size: int) -> memoryview | None:
        """Returns a buffer for a chunk, if there is room for it."""
        self.is_used = True
        if self._room is None:
            held = self._size()
            self._room = (system.free_memory() / ranks_on_node() + held) * _SHARE_OF_MEMORY - held
        if self._room < size:
            return None
        self._room -= size
        try:
            # After a fork, as for a data loader, writing to ordinary memory would copy it.
            return memoryview(bytearray(size) if size < _SMALLEST_MAPPED else system.anonymous_memory(size, "zeroed"))
        except (MemoryError, OSError):
            self._room = 0
            return None

    def keep_only(self, id_at: Callable[[Key], bytes]) -> None:
        """Frees what is not the chunk at its place any more. It frees all if memory has become short."""
        self._chunks = {key: kept for key, kept in self._chunks.items() if kept.id == id_at(key)}
        self._room = None
        if self._chunks and system.free_memory() / ranks_on_node() < self._size():
            self._chunks = {}

    def _size(self) -> int:
        return sum(len(kept.buffer) for kept in list(self._chunks.values()))
