"""The plain bytes of the chunks at the ends of chains, kept so that the next save need not decode those chains."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from casckpt._base import system
from casckpt._base.cpus import ranks_on_node
from casckpt._base.errors import DamagedError
from casckpt._format.contents import Buffer

Key = tuple[Any, int]
"""A place in a step: a blob's slot, and an offset in it."""

_SHARE_OF_MEMORY = 1 / 4
_SMALLEST_MAPPED = 1 << 20


class Advance(NamedTuple):
    """A new link, which should turn the bytes in `buffer` into `plain`, those of the chunk `id`."""

    key: Key
    id: bytes
    plain: Buffer
    link: Buffer
    buffer: memoryview


class _Kept(NamedTuple):
    id: bytes
    buffer: memoryview
    checksum: int


class KeptChunks:
    """One chunk for each place in a step, within a share of the free memory. Threads may work on different places.

    It holds only what stored bytes have decoded to. Memory rots too, so each chunk is checked before it is used.
    """

    def __init__(self) -> None:
        self._chunks: dict[Key, _Kept] = {}
        self._room: float | None = None

    @property
    def is_empty(self) -> bool:
        return not self._chunks

    def take(self, wanted: Mapping[Key, bytes]) -> dict[Key, memoryview]:
        """Hands over the buffers of those places that have the chunk with the wanted id, intact."""
        from casckpt import _codec as codec  # Here, so that listing a store does not wait for numpy.

        found = {
            key: kept for key, chunk in wanted.items() if (kept := self._chunks.pop(key, None)) and kept.id == chunk
        }
        sums = codec.checksums([kept.buffer for kept in found.values()])
        return {key: kept.buffer for (key, kept), now in zip(found.items(), sums, strict=True) if now == kept.checksum}

    def copy_of(self, plain: Buffer) -> memoryview | None:
        """Returns a new buffer with these bytes, if there is room for it."""
        if self._room is None:
            held = self._size()
            self._room = (system.free_memory() / ranks_on_node() + held) * _SHARE_OF_MEMORY - held
        if self._room < len(plain):
            return None
        self._room -= len(plain)
        try:
            # After a fork, as for a data loader, writing to ordinary memory would copy it.
            is_small = len(plain) < _SMALLEST_MAPPED
            buffer = memoryview(bytearray(len(plain)) if is_small else system.anonymous_memory(len(plain), "zeroed"))
        except (MemoryError, OSError):
            self._room = 0
            return None
        buffer[:] = plain
        return buffer

    def advance(self, links: Sequence[Advance]) -> list[bool]:
        """Decodes each link onto its buffer, and keeps that. Returns for each whether it gave the plain bytes."""
        from casckpt import _codec as codec

        try:
            codec.decode_chains([([each.link], each.buffer) for each in links])
        except DamagedError:
            return [False] * len(links)
        sums = codec.checksums([data for each in links for data in (each.buffer, each.plain)])
        are_right = [got == wanted for got, wanted in zip(sums[::2], sums[1::2], strict=True)]
        for each, checksum, is_right in zip(links, sums[::2], are_right, strict=True):
            if is_right:
                self._chunks[each.key] = _Kept(each.id, each.buffer, checksum)
        return are_right

    def keep_only(self, id_at: Callable[[Key], bytes]) -> None:
        """Frees what is not the chunk at its place any more. It frees all if memory has become short."""
        self._chunks = {key: kept for key, kept in self._chunks.items() if kept.id == id_at(key)}
        self._room = None
        if self._chunks and system.free_memory() / ranks_on_node() < self._size():
            self._chunks = {}

    def _size(self) -> int:
        return sum(len(kept.buffer) for kept in list(self._chunks.values()))
