"""Plain chunks in a local folder, so that reading the next step costs only its new links.

A file is named by its chunk's id, and whatever is made from it is hashed before use. So a file that is torn, damaged
or removed by another process is only a miss, and nothing needs a lock or a sync.
"""

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

from casckpt._backends.urls import open_backend
from casckpt._base import system
from casckpt._base.errors import UsageError, warn_from_thread
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, Buffer
from casckpt._format.names import ManifestName
from casckpt._format.pack import Entry
from casckpt._store.repo import chunks
from casckpt._store.repo.index import Route
from casckpt._store.repo.reader import Chunk, ChunkRequest, Reader, Routed
from casckpt._store.repo.repo import Repo

T = TypeVar("T")

_STEPS_HELD = 4
"""A follower needs two: the step that it has, and the roots that its chains start over from."""
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.chunk")


class ChunkCache:
    """Any thread may use it. It touches no file that it would not have made."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        backend = open_backend(location)
        if not backend.folder:
            raise UsageError(f"cache is a folder on this machine, not {backend.url}")
        self.folder = os.path.join(backend.folder, "chunks")
        self._lock = threading.Lock()
        self._largest_step = self._size = 0
        self._disk_room = self._limit = 0.0
        self._has_warned = False
        self._retired: deque[bytes] = deque()

    def prepare(self, step_size: int) -> None:
        """Before a step of this plain size is read."""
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
        """Over the limit, the files that were used longest ago go."""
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
        """Whether `out` was filled. Nothing has been checked."""
        try:
            with open(system.open_for_reading(self._path(chunk)), "rb") as file:
                return file.readinto(out) == len(out)
        except OSError:
            return False

    def put(self, chunk: bytes, plain: Buffer) -> bool:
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
        """It is of no more use. Writing over a file takes half the time of making one and deleting another."""
        if size == CHUNK_SIZE:
            self._retired.append(chunk)
        else:
            self.remove(chunk)

    def _take_retired(self, path: str) -> bool:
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


class CachingReader(Reader):
    """Starts each chunk from the last one on its route that the cache has. Only for loading: a `Chunk` that it gives
    lacks the stored bytes that a transfer needs, and says nothing of whether the store's own copy is sound.
    """

    def __init__(self, repo: Repo, name: ManifestName, cache: ChunkCache) -> None:
        super().__init__(repo, name)
        self._cache = cache
        self._asked: set[bytes] = set()
        cache.prepare(repo.record(name).plain_size)

    def can_read_again(self) -> bool:
        """Whether the cache has every chunk that was read so far."""
        return all(map(self._cache.has, self._asked))

    def read(
        self, requests: Iterable[ChunkRequest], use: Callable[[Chunk], T]
    ) -> Generator[tuple[ChunkRequest, T | None], None, None]:
        try:
            yield from super().read(requests, use)
        finally:
            self._cache.trim()

    def _routed(self, request: ChunkRequest) -> Routed:
        self._asked.add(request.id)
        route = self.repo.index.route(request.id, self._gone) or ()
        cached = next((end for end in range(len(route), 0, -1) if self._cache.has(route[end - 1].id)), 0)
        return request, route[:cached], route[cached:]

    def _decode(
        self, request: ChunkRequest, route: Route | None, stored: Mapping[Entry, Buffer], near: Route = ()
    ) -> Chunk | None:
        cache, route = self._cache, route or ()
        out = chunks.scratch("plain", request.size) if request.out is None else request.out
        # Even where links were fetched for it: another process may have made it since.
        if self._read_cached(request.id, out):
            for used in (request.id, *(root.id for root in near[:1])):
                cache.touch(used)
            return Chunk(route, stored, out)
        if not near:
            return self._decode_whole(request._replace(out=out), route, stored)
        if not route or not all(link in stored for link in route):
            return None
        if not (cache.read(near[-1].id, out) and chunks.decodes(route, stored, out)):
            self._read_cached(near[-1].id, out)  # This removes the base if it is at fault.
            return None
        # The chunk takes its base's place. But the root stays, as the chain will start over from it.
        if cache.put(request.id, out) and near[1:]:
            cache.retire(near[-1].id, request.size)
        cache.touch(near[0].id)
        return Chunk(route, stored, out)

    def _decode_whole(self, request: ChunkRequest, route: Route, stored: Mapping[Entry, Buffer]) -> Chunk | None:
        chunk = super()._decode(request, route, stored)
        if chunk and self._cache.put(request.id, chunk.plain) and route[1:]:
            root = chunks.scratch("root", request.size)
            if chunks.decodes(route[:1], stored, root):
                self._cache.put(route[0].id, root)
        return chunk

    def _read_cached(self, chunk: bytes, out: memoryview) -> bool:
        if not self._cache.has(chunk):
            return False
        if not (is_sound := self._cache.read(chunk, out) and chunks.chunk_id(out) == chunk):
            self._cache.remove(chunk)
        return is_sound

    def _read_one(self, request: ChunkRequest) -> Chunk | None:
        """First from what the cache has now: after a damaged base, that is its root."""
        _, near, route = self._routed(request)
        return self._decode(request, route, chunks.fetch(self.repo, route), near) or super()._read_one(request)


def reader_of(repo: Repo, name: ManifestName, cache: ChunkCache | None) -> Reader:
    return CachingReader(repo, name, cache) if cache else Reader(repo, name)
