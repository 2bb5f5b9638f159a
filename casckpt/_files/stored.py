"""Reads the files of a stored step where they are, as the trees that their own loaders would give."""

import bisect
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from casckpt._files.formats import FolderParser
from casckpt._files.formats.layout import RangeFile, StridedView, joined, shifted
from casckpt._files.values import cast, viewed
from casckpt._format.contents import (
    CHUNK_SIZE,
    AnyBlob,
    Blob,
    Buffer,
    Fetcher,
    File,
    LiveBlob,
    Path,
    Read,
    Span,
    Tensor,
    Tree,
    map_tensors,
)
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype


class RandomFetcher(Fetcher, Protocol):
    """A `Fetcher` that can also read any range of a blob, once it has located it."""

    def locate(self, blobs: Sequence[Blob]) -> None: ...

    def random_access(self, blob: Blob) -> Read: ...


class StoredFiles:
    """Reads stored files as trees, and is the `Fetcher` for those. It computes views and pickled arrays itself."""

    def __init__(self, files: Sequence[File], fetcher: RandomFetcher) -> None:
        self._files = {file.path: file for file in files if file.rest}
        self._fetcher = fetcher
        self._located: set[Blob] = set()
        self._chunk = lru_cache(4)(self._fetch_chunk)
        self._reader = cache(self._new_reader)
        self._buffer = lru_cache(1)(lambda path, offset, size: self._reader(path)(offset, size))
        self._view = lru_cache(1)(self._lay_out)
        self.classes: set[str] = set()
        """The classes whose objects the trees have as plain values."""
        self.parser = FolderParser({path: file.size for path, file in self._files.items()}, self._open)

    def tree(self, path: str) -> Tree:
        """Returns what the file's own loader would give, or None if it is not understood."""
        parsed = self.parser.parse(path)
        spans = {span.offset: span.tensor for span in self._files[path].spans}
        made: dict[str, Tensor] = {}
        self.classes |= parsed.classes

        def attach(_: Path, tensor: Tensor) -> Tensor:
            """Gives a tensor its bytes: a stored blob if that is just the tensor, or else one that reads the file."""
            if tensor.pieces:  # An array that was pickled in place.
                return tensor
            meta: Any = tensor.meta
            offset, strides = meta["offset"], meta["strides"]
            view, span = StridedView("", 0, tensor.shape, strides), spans.get(offset)
            if span and view.is_contiguous and (span.dtype, span.nbytes) == (tensor.dtype, tensor.nbytes):
                blob: AnyBlob = span.pieces[0].blob
            elif view.is_contiguous:
                blob = LiveBlob("", tensor.dtype, tensor.nbytes, shifted(self._reader(path), offset))
            else:
                buffer = parsed.spans[bisect.bisect_right(parsed.spans, offset, key=attrgetter("offset")) - 1]
                view = view._replace(start=(offset - buffer.offset) // ITEM_SIZES[tensor.dtype])
                blob = LiveBlob("", tensor.dtype, tensor.nbytes, partial(self._read_view, path, buffer, view))
            whole = replace(Tensor.whole(tensor.kind, tensor.shape, blob), dtype=tensor.dtype)
            # Equal tensors are a tie. They are looked up by text, since a file can choose numbers that hash alike.
            return made.setdefault(f"{offset} {strides} {tensor.dtype} {tensor.shape}", whole)

        return map_tensors(parsed.tree, attach)

    def fill(self, jobs: Sequence[tuple[AnyBlob, memoryview]]) -> None:
        self._fetcher.fill([(blob, out) for blob, out in jobs if not isinstance(blob, LiveBlob)])
        for blob, out in jobs:
            if isinstance(blob, LiveBlob) and blob.size:
                out[:] = blob.read(0, blob.size)

    def stream(self, blobs: Sequence[AnyBlob]) -> Iterator[Buffer]:
        stored = self._fetcher.stream([blob for blob in blobs if not isinstance(blob, LiveBlob)])
        for blob in blobs:
            for offset in range(0, blob.size, CHUNK_SIZE):
                size = min(CHUNK_SIZE, blob.size - offset)
                yield blob.read(offset, size) if isinstance(blob, LiveBlob) else next(stored)

    def _read_view(self, path: str, buffer: Span, view: StridedView, offset: int, size: int) -> Buffer:
        return self._view(path, buffer.offset, buffer.tensor, view)[offset : offset + size]

    def _lay_out(self, path: str, offset: int, buffer: Tensor, view: StridedView) -> memoryview:
        """Returns the elements of a view with gaps or in another order. Views of one buffer share a read of it."""
        elements = np.frombuffer(self._buffer(path, offset, buffer.nbytes), numpy_dtype(buffer.dtype))
        return np.ascontiguousarray(viewed(elements, view)[: math.prod(view.shape)]).view(np.uint8).data

    def _open(self, path: str) -> io.BytesIO:
        return RangeFile(self._reader(path), self._files[path].size)

    def _new_reader(self, path: str) -> Read:
        """Returns a function that reads any range of the file, from its tensors and its plain bytes."""
        file = self._files[path]
        rest = joined([(blob.size, partial(self._read_blob, blob, blob.dtype)) for blob in file.rest])
        segments: list[tuple[int, Read]] = []
        end = end_in_rest = 0
        for span in file.spans:
            tensor, gap = span.tensor, span.offset - end
            segments.append((gap, shifted(rest, end_in_rest)))
            segments.append((tensor.nbytes, partial(self._read_blob, tensor.pieces[0].blob, tensor.dtype)))
            end, end_in_rest = span.offset + tensor.nbytes, end_in_rest + gap
        return joined([*segments, (file.size - end, shifted(rest, end_in_rest))])

    def _read_blob(self, blob: Blob, dtype: str, offset: int, size: int) -> bytes:
        """Reads a blob as it was in its file, where its type was `dtype`."""
        step = CHUNK_SIZE // ITEM_SIZES[blob.dtype] * ITEM_SIZES[dtype]
        starts = range(offset - offset % step, offset + size, step)
        return b"".join(self._chunk(blob, dtype, at // step)[max(0, offset - at) : offset + size - at] for at in starts)

    def _fetch_chunk(self, blob: Blob, dtype: str, index: int) -> memoryview:
        if blob not in self._located:
            self._fetcher.locate([blob])
            self._located.add(blob)
        data = self._fetcher.random_access(blob)(index * CHUNK_SIZE, min(CHUNK_SIZE, blob.size - index * CHUNK_SIZE))
        return cast(np.frombuffer(data, numpy_dtype(blob.dtype)), dtype).view(np.uint8).data
