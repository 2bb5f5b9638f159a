"""What files would take in a store: real saves, into a backend that keeps nothing."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from casckpt._backends.base import Backend, Buffer
from casckpt._base.display import Result
from casckpt._base.errors import NotFoundError
from casckpt._base.progress import Meter, Progress
from casckpt._files import scan
from casckpt._format.contents import Contents, LiveBlob
from casckpt._format.pack import Encoded, PackedChunk
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.health import Diagnosis
from casckpt._store.history.history import History
from casckpt._store.repo.bases import Bases, ChunkPosition
from casckpt._store.repo.repo import Repository


@dataclass(frozen=True, repr=False)
class Estimate(Result):
    """What one file or folder would take as a step."""

    path: str
    plain_size: int
    added_size: int
    """What it would add after the paths before it."""


class _CountingBackend(Backend):
    """Counts the bytes that are put, and keeps only the objects' names."""

    url = "the estimate"

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._names: set[str] = set()

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        self.sizes.append(sum(map(len, parts)))
        self._names.add(name)

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        raise NotFoundError(f"{self.url} keeps no bytes")

    def list(self, prefix: str) -> list[str]:
        return [name for name in tuple(self._names) if name.startswith(prefix)]

    def delete(self, names: Sequence[str]) -> None:
        self._names.difference_update(names)


class _BasesInFiles:
    """Reads each base again from the file that it came from."""

    def __init__(self) -> None:
        self._places: dict[bytes, ChunkPosition] = {}

    def has(self, base: PackedChunk) -> bool:
        return base.id in self._places

    def read(self, base: PackedChunk) -> Buffer | None:
        place = self._places[base.id]
        return place.blob.read(place.offset, place.size) if isinstance(place.blob, LiveBlob) else None

    def remember(self, place: ChunkPosition, stored: Sequence[Encoded]) -> None:
        self._places[stored[-1].id] = place


def estimate(
    paths: Sequence[str | os.PathLike[str]], exclude: str | Iterable[str], threads: int, progress: Progress | None
) -> list[Estimate]:
    """Saves each path as the next step of a store that keeps nothing, and returns what each added."""
    exclude = exclude if isinstance(exclude, str) else tuple(exclude)
    backend = _CountingBackend()
    repo = Repository(backend, threads, meter=Meter(progress))
    lineage = Lineage(History("main"), None)
    bases = Bases(keeps_everything=True, source=_BasesInFiles())
    estimates = []
    for number, path in enumerate(paths):
        backend.sizes.clear()
        scanned = scan(path, exclude=exclude)
        draft = Draft(number, Contents(files=scanned.files), files=scanned, verdict=Diagnosis(None, None))
        contents = lineage.commit(repo, draft, partial(draft.store, bases))
        bases.follow(contents)
        estimates.append(Estimate(os.fspath(path), contents.plain_size, sum(backend.sizes)))
    return estimates
