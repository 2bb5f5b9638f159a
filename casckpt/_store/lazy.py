"""What `Store.open` returns: a step's tensors, of which a slice reads only the chunks that it touches."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate

import numpy as np

from casckpt._base.errors import NotFoundError
from casckpt._files.catalog import NamedTensor, catalog
from casckpt._files.slicing import ChunkSlice, select
from casckpt._files.values import Array
from casckpt._format.contents import CHUNK_SIZE, Contents
from casckpt._format.dtypes import numpy_dtype
from casckpt._store.repo.reader import ChunkReader, ChunkRequest

_RECENT_CHUNKS = 8
"""Kept in memory, so that a loop over rows does not fetch a chunk for each."""


class NoSuchTensorError(NotFoundError, KeyError):
    """A path that an open step does not have."""

    __str__ = NotFoundError.__str__  # A KeyError would print its message in quotes.


class _SliceReader:
    """Reads the chunks for slices of one step's tensors, and keeps the last few."""

    def __init__(self, contents: Contents, reader: ChunkReader) -> None:
        self._reader = reader
        blobs = contents.blobs()
        *starts, self._size = accumulate((blob.size for blob in blobs), initial=0)
        self._starts = dict(zip(blobs, starts, strict=True))
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()

    def fill(self, parts: Sequence[ChunkSlice]) -> None:
        """Gives each part the plain bytes of its chunk."""
        waiting: dict[bytes, list[ChunkSlice]] = defaultdict(list)
        for part in parts:
            if not (chunk := part.chunk_id):
                part.fill(part.blob.stored or b"")
            elif len(self._recent.get(chunk, b"")) == part.chunk_size:
                self._recent.move_to_end(chunk)
                part.fill(self._recent[chunk])
            else:
                waiting[chunk].append(part)
        if not waiting:
            return
        sizes = {chunk: max(part.chunk_size for part in wanting) for chunk, wanting in waiting.items()}
        middle = parts[len(parts) // 2]
        self._reader.locate_chunks(sizes, (self._starts[middle.blob] + middle.number * CHUNK_SIZE) / self._size)
        requests = [ChunkRequest(chunk, size) for chunk, size in sizes.items()]
        with closing(self._reader.read(requests, lambda chunk: bytes(chunk.plain))) as results:
            for request, plain in results:
                if plain is None:
                    raise self._reader.failure(request.id, [part.blob for part in waiting[request.id]])
                for part in waiting[request.id]:
                    part.fill(plain)
                self._recent[request.id] = plain
                if len(self._recent) > _RECENT_CHUNKS:
                    self._recent.popitem(last=False)


class LazyTensor:
    """A stored tensor. Indexing it reads that part, and gives a numpy array of its own."""

    __slots__ = ("_entry", "_reader")

    def __init__(self, entry: NamedTensor, reader: _SliceReader) -> None:
        self._entry, self._reader = entry, reader

    @property
    def shape(self) -> tuple[int, ...]:
        return self._entry.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return numpy_dtype(self._entry.tensor.dtype)

    def __getitem__(self, index: object) -> Array:
        values, parts = select(self._entry, index)
        self._reader.fill(parts)
        has_dots = any(item is ... for item in (index if isinstance(index, tuple) else [index]))
        return values if values.shape or has_dots else values[()]

    def __array__(self, dtype: np.dtype[np.generic] | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._entry.path!r} is a single number, and has no length; read it with [()]")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<lazy tensor {self._entry.path!r}, {self._entry.tensor.dtype} {self.shape}>"


class LazyStep(Mapping[str, LazyTensor]):
    """A step's tensors, by the paths that `show` lists. As in `only=`, `/` and `.` may stand for each other."""

    def __init__(self, label: str, contents: Contents, reader: ChunkReader) -> None:
        self._label = label
        shared = _SliceReader(contents, reader)
        self._tensors = {entry.path: LazyTensor(entry, shared) for entry in catalog(contents)}
        self._dotted = {path.replace("/", "."): tensor for path, tensor in self._tensors.items()}

    def __getitem__(self, path: str) -> LazyTensor:
        dotted = path.replace("/", ".") if isinstance(path, str) else ""
        if tensor := self._tensors.get(path) or self._dotted.get(dotted):
            return tensor
        alike = [known for known in self._tensors if dotted in known.replace("/", ".")] or list(self._tensors)
        known = ", ".join(map(repr, alike[:5])) + (" and more" if alike[5:] else "")
        raise NoSuchTensorError(f"{self._label} has no tensor {path!r:.200}; it has {known or 'none'}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{self._label}: {len(self):,} lazy tensors>"
