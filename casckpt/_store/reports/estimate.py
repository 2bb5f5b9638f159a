"""What files would take in a store: real saves, into a backend that keeps nothing."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from casckpt import _codec as codec
from casckpt._backends.base import Backend, Buffer
from casckpt._files import scan
from casckpt._format.contents import Blob, Contents
from casckpt._format.names import PackName
from casckpt._format.pack import parse_index
from casckpt._store.history.checkpoints import History
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.repo.encoding import Bases
from casckpt._store.repo.repo import Meter, Progress, Repo


@dataclass(frozen=True)
class Estimate:
    path: str
    plain_size: int
    added_size: int
    """What it would add after the paths before it."""


class _Scales(Backend):
    """Weighs what is put. When a delta needs its base, that is encoded again from the file it came from."""

    url = "the estimate"

    def __init__(self) -> None:
        self.sources: dict[bytes, tuple[Blob, int, int]] = {}
        self.sizes: list[int] = []
        self._chunks: dict[str, dict[int, bytes]] = {}

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        self.sizes.append(sum(map(len, parts)))
        pack = PackName.parse(name)
        entries = parse_index(pack, bytes(parts[-2])) if pack else []
        self._chunks[name] = {entry.offset: entry.id for entry in entries}

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        blob, start, length = self.sources[self._chunks[name][offset]]
        assert blob.read
        return bytes(codec.encode(blob.read(start, length), blob.dtype))

    def list(self, prefix: str) -> list[str]:
        return [name for name in tuple(self._chunks) if name.startswith(prefix)]

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self._chunks.pop(name, None)


def estimate(
    paths: Sequence[str | os.PathLike[str]],
    exclude: str | Iterable[str],
    threads: int,
    progress: Progress | None,
) -> list[Estimate]:
    exclude = exclude if isinstance(exclude, str) else tuple(exclude)
    scales, estimates = _Scales(), []
    repo = Repo(scales, threads, meter=Meter(progress))
    lineage, bases = Lineage(History("main"), None), Bases(keeps_everything=True)
    for number, path in enumerate(paths):
        scanned, before = scan(path, exclude=exclude), sum(scales.sizes)
        draft = Draft(number, Contents(files=scanned.files), files=scanned)
        bases.follow(contents := lineage.commit(repo, draft, partial(draft.store, bases)))
        for blob in contents.blobs():
            for chunk, offset, size in blob.chunks():
                scales.sources.setdefault(chunk, (blob, offset, size))
        estimates.append(Estimate(os.fspath(path), contents.plain_size, sum(scales.sizes) - before))
    return estimates
