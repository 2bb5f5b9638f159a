"""Plain chunks in a local folder, so that reading the next step costs only its new links.

A file is named by its chunk's id, and whatever is made from it is hashed before use. So a file that is torn, damaged
or removed by another process is only a miss, and nothing needs a lock or a sync.

`load_into` also reuses its memory, where the chunks of the step before still lie. One that has not changed is then
neither read nor decoded, and a link is applied in place.
"""

import ctypes
import os
import re
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from casckpt._backends.urls import open_backend
from casckpt._base import system
from casckpt._base.errors import UsageError, warn_from_thread
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, Buffer
from casckpt._format.pack import PackedChunk
from casckpt._store.repo import chunks
from casckpt._store.repo.chunks import Chunk
from casckpt._store.repo.index import DeltaChain

_STEPS_HELD = 4
"""A follower needs two: the step that it has, and the roots that its chains start over from."""
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.chunk")


class _LeftInMemory(NamedTuple):
    """A chunk that passed its hash at some address."""

    id: bytes
    checksum: int
    """Tells whether it is still there, several times faster than the hash."""


class ChunkCache:
    """A folder of plain chunks. Any thread may use it, and it touches no file that it would not have made."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        from casckpt._state.reused_memory import ReusedMemory  # Here, so that listing a store does not wait for numpy.

        backend = open_backend(location)
        if not backend.folder:
            raise UsageError(f"cache is a folder on this machine, not {backend.url}")
        self.folder = os.path.join(backend.folder, "chunks")
        self._lock = threading.Lock()
        self._largest_step = self._size = 0
        self._disk_room = self._limit = 0.0
        self._has_warned = False
        self._retired: deque[bytes] = deque()
        self.memory = ReusedMemory()
        self.left_in_memory: dict[int, _LeftInMemory] = {}
        """The chunks that the last read of a step left in memory, by address."""

    def free_memory(self) -> None:
        """Lets go of the memory that the last read left its chunks in."""
        self.memory, self.left_in_memory = type(self.memory)(), {}

    def prepare(self, step_size: int) -> None:
        """Makes room for reading a step of this plain size."""
        try:
            os.makedirs(self.folder, exist_ok=True)
        except OSError as error:
            self._warn(error.strerror)
        self._largest_step = max(self._largest_step, step_size)
        self._size = sum(status.st_size for _, status in self._files())
        free = system.free_disk_space(self.folder)
        self._disk_room = float("inf") if free is None else (self._size + free) / 2
        # On a small disk, old files make way for this step, but never all of them: some are its bases.
        self._limit = min(_STEPS_HELD * self._largest_step, max(self._disk_room - step_size, self._disk_room / 2))
        self.trim()

    def trim(self) -> None:
        """Removes the retired files, and then those that were used longest ago, until the rest is within the limit."""
        with suppress(IndexError):
            while True:
                self.remove(self._retired.popleft())
        if self._size <= self._limit:
            return
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        self._size = sum(status.st_size for _, status in files)
        for path, _ in files:
            if self._size > self._limit:
                self._remove(path)

    def has(self, chunk: bytes) -> bool:
        return os.path.isfile(self._path(chunk))

    def read(self, chunk: bytes, out: memoryview) -> bool:
        """Reads the chunk's file into `out`, unchecked, and returns whether that filled it."""
        try:
            with open(system.open_for_reading(self._path(chunk)), "rb") as file:
                return file.readinto(out) == len(out)
        except OSError:
            return False

    def put(self, chunk: bytes, plain: Buffer) -> bool:
        """Writes a chunk's file, and returns whether there was room for it."""
        # Another process must not meet it half written. If this one dies, the file ages out like any other.
        unnamed = self._path(os.urandom(ID_SIZE))
        is_recycled = len(plain) == CHUNK_SIZE and self._take_retired(unnamed)
        if not is_recycled and not self._reserve(len(plain)):
            self._warn("it may take only half of the free disk")
            return False
        try:
            with open(unnamed, "r+b" if is_recycled else "xb") as file:
                file.write(plain)
            system.replace_file(unnamed, self._path(chunk))
        except OSError as error:
            self._remove(unnamed)
            if not isinstance(error, FileNotFoundError):  # Or else someone has just emptied the cache.
                self._warn(error.strerror)
            return False
        return True

    def retire(self, chunk: bytes, size: int) -> None:
        """Gives up a chunk. Its file is reused, which takes half the time of making one and deleting another."""
        if size == CHUNK_SIZE:
            self._retired.append(chunk)
        else:
            self.remove(chunk)

    def _take_retired(self, path: str) -> bool:
        """Renames a retired file to `path`, and returns whether there was one."""
        try:
            system.replace_file(self._path(self._retired.popleft()), path)
        except (IndexError, OSError):
            return False
        return True

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if has_room := self._size + size <= self._disk_room:
                self._size += size
        return has_room

    def touch(self, chunk: bytes) -> None:
        """Counts the chunk as used just now, so that others are removed before it."""
        with suppress(OSError):
            os.utime(self._path(chunk))

    def remove(self, chunk: bytes) -> None:
        self._remove(self._path(chunk))

    def _remove(self, path: str) -> None:
        with suppress(OSError):
            size = os.lstat(path).st_size
            system.remove_file(path)
            with self._lock:
                self._size -= size

    def _path(self, chunk: bytes) -> str:
        return os.path.join(self.folder, f"{chunk.hex()}.chunk")

    def _files(self) -> list[tuple[str, os.stat_result]]:
        found = []
        with suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _FILE_NAME.fullmatch(entry.name):
                        found.append((entry.path, entry.stat(follow_symlinks=False)))
        return found

    def _warn(self, cause: str | None) -> None:
        with self._lock:
            had_warned, self._has_warned = self._has_warned, True
        if not had_warned:
            warn_from_thread(
                f"the cache {self.folder} cannot keep all that is read ({cause}), so the rest is fetched whole "
                "each time; give it a writable folder on a disk with more room"
            )


class CacheSource:
    """The cache as a source for reading one step. What it gives says nothing of whether a store's copy is sound."""

    def __init__(self, cache: ChunkCache, step_size: int) -> None:
        self._cache = cache
        self._asked: set[bytes] = set()
        self.wanted: set[bytes] = set()
        """The chunks that the step needs, as far as the reader knows. One may be another's base too."""
        self._left_before, cache.left_in_memory = cache.left_in_memory, {}
        cache.prepare(step_size)

    def can_read_again(self) -> bool:
        """Returns whether the cache has every chunk that was read so far."""
        return all(map(self._cache.has, self._asked))

    def split(self, chain: DeltaChain) -> tuple[DeltaChain, DeltaChain]:
        """Cuts a chain after the last chunk on it that is cached."""
        cached = next((end for end in range(len(chain), 0, -1) if self._cache.has(chain[end - 1].id)), 0)
        return chain[:cached], chain[cached:]

    def read(self, chunk: bytes, base: DeltaChain, out: memoryview) -> bool:
        """Returns whether the chunk is cached, and is now in `out`. It then counts as used, and so does its root."""
        self._asked.add(chunk)
        left = self._left_in(out, chunk)
        if left and self._cache.has(chunk) and xxh3_128_intdigest(out) == left.checksum:
            self._cache.left_in_memory[_address(out)] = left
        elif self._read_checked(chunk, out):
            self._note_in_memory(chunk, out)
        else:
            return False
        for used in (chunk, *(root.id for root in base[:1])):
            self._cache.touch(used)
        return True

    def apply(self, base: DeltaChain, links: DeltaChain, stored: Mapping[PackedChunk, Buffer], out: memoryview) -> bool:
        """Decodes a store's links onto a cached base, and caches the result."""
        cache = self._cache
        is_done = self._left_in(out, base[-1].id) and chunks.decodes(links, stored, out)
        if not (is_done or (cache.read(base[-1].id, out) and chunks.decodes(links, stored, out))):
            self._read_checked(base[-1].id, out)  # This removes the base if it is at fault.
            return False
        self._note_in_memory(links[-1].id, out)
        # The chunk takes its base's place. But the root stays, as the chain will start over from it.
        if cache.put(links[-1].id, out) and base[1:] and base[-1].id not in self.wanted:
            cache.retire(base[-1].id, len(out))
        cache.touch(base[0].id)
        return True

    def keep(self, chunk: Chunk) -> None:
        """Caches a chunk that was decoded from its whole chain, and that chain's root."""
        chain, stored, plain = chunk
        self._note_in_memory(chain[-1].id, plain)
        if self._cache.put(chain[-1].id, plain) and chain[1:]:
            root = chunks.scratch("root", len(plain))
            if chunks.decodes(chain[:1], stored, root):
                self._cache.put(chain[0].id, root)

    def trim(self) -> None:
        self._cache.trim()

    def _left_in(self, out: memoryview, chunk: bytes) -> _LeftInMemory | None:
        """Returns the note that the last read left this chunk in `out`, where anything may have happened since."""
        left = self._left_before.get(_address(out))
        return left if left and left.id == chunk else None

    def _note_in_memory(self, chunk: bytes, out: memoryview) -> None:
        self._cache.left_in_memory[_address(out)] = _LeftInMemory(chunk, xxh3_128_intdigest(out))

    def _read_checked(self, chunk: bytes, out: memoryview) -> bool:
        """Reads a cached chunk, and returns whether it passes its hash. If it does not, its file is removed."""
        if not self._cache.has(chunk):
            return False
        if not (is_sound := self._cache.read(chunk, out) and chunks.chunk_id(out) == chunk):
            self._cache.remove(chunk)
        return is_sound


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
