"""Reads parts of stored tensors into host arrays, all in one batch."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from casckpt._base.allocation import MANY, cycle_collector_paused
from casckpt._base.errors import DamagedError, UsageError
from casckpt._format.casting import may_overflow, narrow
from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, INLINE_SIZE, Blob, Fetcher, LiveBlob, Piece, Tensor
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype
from casckpt._state.boxes import Box, Shape
from casckpt._state.memory import aligned_bytes, fits, flat_bytes
from casckpt._state.reused_memory import ReusedMemory

_SLAB_SIZE = 16 * CHUNK_SIZE
_dtype = functools.cache(numpy_dtype)
_whole = functools.lru_cache(256)(Box.whole)


@dataclass(eq=False, slots=True)
class _WantedPart:
    """One box of a tensor that some plan has asked for, with its values once they are read."""

    tensor: Tensor
    box: Box
    values: np.ndarray | None = None
    takers: int = 0
    """How many plans have yet to take the values."""
    needed_whole: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.box.shape) * ITEM_SIZES[self.tensor.dtype]

    @property
    def is_covered(self) -> bool:
        pieces, box = self.tensor.pieces, self.box
        if box.shape == self.tensor.shape:
            return sum(math.prod(piece.shape) for piece in pieces) == box.size
        overlaps = (box.overlap(Box(piece.start, piece.shape)) for piece in pieces)
        return sum(part.size for part in overlaps if part) == box.size


class TensorReader:
    """Reads parts of tensors. First `want` each part, then `fetch`, then call what `want` returned."""

    def __init__(self) -> None:
        self._requests: dict[tuple[Tensor, Box], _WantedPart] = {}
        self._fetcher: Fetcher | None = None
        self.is_tight = False
        """Whether `fetch` only checked the parts, and each is read again when it is taken."""

    def want(self, tensor: Tensor, box: Box | None = None) -> Callable[[], np.ndarray]:
        """Asks for a part. Those who want the same part get the same memory, unless memory is tight."""
        request = self._request(tensor, box)
        request.needed_whole = True
        return functools.partial(self._take, request)

    def want_slabs(self, tensor: Tensor, box: Box | None = None) -> Callable[[], Iterable[tuple[Box, np.ndarray]]]:
        """Asks for a part to copy into an array. It comes whole or, if memory is tight, a little at a time.

        Each slab's box counts from the start of the part.
        """
        return functools.partial(self._take_slabs, self._request(tensor, box))

    def _request(self, tensor: Tensor, box: Box | None) -> _WantedPart:
        box = box or _whole(tensor.shape)
        request = self._requests.setdefault((tensor, box), _WantedPart(tensor, box))
        request.takers += 1
        return request

    def missing_boxes(self) -> list[tuple[Shape, Box]]:
        """Returns the wanted parts that the pieces do not cover, each with its tensor's shape."""
        return [(request.tensor.shape, request.box) for request in self._requests.values() if not request.is_covered]

    def needed_blobs(self) -> list[Blob]:
        """Returns the stored blobs, or the runs of their chunks, that `fetch` will read."""
        return [blob for blob, _ in map(_needed_run, *_overlaps(self._requests.values()))]

    def fetch(self, fetcher: Fetcher, *, may_defer: bool = False, reused: ReusedMemory | None = None) -> None:
        """Reads all parts, into `reused` memory if given. If they do not fit and it `may_defer`, see `is_tight`."""
        if missing := self.missing_boxes():
            raise DamagedError(f"the stored pieces of a tensor of shape {missing[0][0]} do not cover it")
        requests = self._requests.values()
        total = sum(request.nbytes for request in requests)
        self._fetcher = fetcher
        # It stays taken between loads, so it must leave as much again for the program.
        if reused and not fits(total + max(total - reused.reclaim(), 0)):
            reused.free_spare()
            reused = None
        if fits(total):
            with cycle_collector_paused() if len(requests) >= MANY and total <= _SLAB_SIZE else nullcontext():
                _read(fetcher, requests, reused)
        elif may_defer and fits(max((request.nbytes for request in requests if request.needed_whole), default=0)):
            self.is_tight = True
            _check(fetcher, requests)
        else:
            raise UsageError(f"loading needs {total:,} bytes, more than the free memory. Load a part with only=...")

    def _take_slabs(self, request: _WantedPart) -> Iterator[tuple[Box, np.ndarray]]:
        part = _whole(request.box.shape)
        if not self.is_tight:
            yield part, self._take(request)
            return
        step = _SLAB_SIZE // ITEM_SIZES[request.tensor.dtype]
        for first in range(0, part.size, step):
            for slab in part.run(first, min(first + step, part.size)):
                start = tuple(map(operator.add, request.box.start, slab.start))
                yield slab, self._take(_WantedPart(request.tensor, Box(start, slab.shape)))

    def _take(self, request: _WantedPart) -> np.ndarray:
        if request.values is None:
            assert self._fetcher
            _read(self._fetcher, [request])
        values = request.values
        assert values is not None
        request.takers -= 1
        # Let go at once, so that a value which is only copied elsewhere does not add up.
        if self.is_tight or not request.takers:
            request.values = None
        return values


def _overlaps(requests: Iterable[_WantedPart]) -> tuple[list[Piece], list[list[_WantedPart]]]:
    """Returns the pieces that are needed, and for each the requests that need it."""
    found: dict[Piece, list[_WantedPart]] = {}
    for request in requests:
        whole = request.box.shape == request.tensor.shape
        for piece in request.tensor.pieces:
            if piece.blob.size and (whole or request.box.overlap(Box(piece.start, piece.shape))):
                found.setdefault(piece, []).append(request)
    return list(found), list(found.values())


def _allocate(request: _WantedPart, reused: ReusedMemory | None) -> np.ndarray:
    """Gives the request its memory, and returns that as bytes."""
    pieces, size = request.tensor.pieces, request.nbytes
    try:
        memory = reused.lend((pieces[0].blob.name, request.box), size) if reused and pieces else aligned_bytes(size)
        request.values = np.ndarray(request.box.shape, _dtype(request.tensor.dtype), memory)
    except (MemoryError, ValueError) as error:
        raise UsageError(f"cannot make a tensor of shape {request.box.shape}: {error}") from None
    return memory


def _read(fetcher: Fetcher, requests: Iterable[_WantedPart], reused: ReusedMemory | None = None) -> None:
    """Reads each request's values. A piece is decoded straight into place where it can be, and else copied there."""
    direct, scattered, in_parts = [], [], []
    for request in requests:
        memory, pieces = _allocate(request, reused), request.tensor.pieces
        blob = pieces[0].blob if len(pieces) == 1 else None
        if blob and blob.dtype == request.tensor.dtype and request.box.shape == request.tensor.shape:
            direct.append((blob, memory.data))
        else:
            in_parts.append(request)
    if reused:
        reused.free_spare()
    for piece, wanting in zip(*_overlaps(in_parts), strict=True):
        place = _place(piece, wanting[0]) if len(wanting) == 1 else None
        if place is None:
            scattered.append((piece, wanting, *_needed_run(piece, wanting)))
        else:
            direct.append((piece.blob, flat_bytes(place).data))
    fetcher.fill(direct)
    if not scattered:
        return
    chunks = iter(fetcher.stream([blob for _, _, blob, _ in scattered]))
    for piece, wanting, blob, first in scattered:
        end = first + blob.size // ITEM_SIZES[blob.dtype]
        while first < end:
            values = narrow(blob.name, np.frombuffer(next(chunks), _dtype(blob.dtype)), wanting[0].tensor.dtype)
            _scatter(values, first, piece, wanting)
            first += len(values)


def _check(fetcher: Fetcher, requests: Iterable[_WantedPart]) -> None:
    """Reads what the requests need and keeps none of it, to meet any damage or overflow now."""
    pieces, wanting = _overlaps(requests)
    blobs = [blob for blob, _ in map(_needed_run, pieces, wanting)]
    chunks = iter(fetcher.stream(blobs))
    for blob, (request, *_) in zip(blobs, wanting, strict=True):
        for chunk in itertools.islice(chunks, math.ceil(blob.size / CHUNK_SIZE)):
            if may_overflow(blob.dtype, request.tensor.dtype):
                narrow(blob.name, np.frombuffer(chunk, _dtype(blob.dtype)), request.tensor.dtype)


def _place(piece: Piece, request: _WantedPart) -> np.ndarray | None:
    """Returns the memory that the piece can be decoded straight into, if there is such."""
    values, box = request.values, Box(piece.start, piece.shape)
    if values is None or piece.blob.dtype != request.tensor.dtype:
        return None
    if box == request.box:
        return values
    if box.overlap(request.box) != box:
        return None
    place = values[box.slices(request.box.start)]
    return place if place.flags.c_contiguous else None


def _needed_run(piece: Piece, wanting: list[_WantedPart]) -> tuple[Blob, int]:
    """Returns the piece's chunks from the first needed to the last as a blob, and the element that it starts at."""
    blob, box = piece.blob, Box(piece.start, piece.shape)
    if blob.size <= CHUNK_SIZE or isinstance(blob, LiveBlob):
        return blob, 0
    per_chunk = CHUNK_SIZE // ITEM_SIZES[blob.dtype]
    parts = [part for request in wanting if (part := box.overlap(request.box))]
    first = min(box.position(part.start) for part in parts) // per_chunk
    last = max(box.position(tuple(a + n - 1 for a, n in zip(*part, strict=True))) for part in parts) // per_chunk
    if blob.size - first * CHUNK_SIZE <= INLINE_SIZE:
        first -= 1  # Alone, so short a tail would be taken for an inline blob.
    size = min(blob.size, (last + 1) * CHUNK_SIZE) - first * CHUNK_SIZE
    ids = blob.stored[first * ID_SIZE : (last + 1) * ID_SIZE]
    return Blob(blob.name, blob.dtype, size, stored=ids), first * per_chunk


def _scatter(values: np.ndarray, first: int, piece: Piece, wanting: list[_WantedPart]) -> None:
    """Copies the piece's elements from `first` on into each request that covers them."""
    for box in Box(piece.start, piece.shape).run(first, first + len(values)):
        block, values = values[: box.size].reshape(box.shape), values[box.size :]
        for request in wanting:
            if request.values is not None and (part := box.overlap(request.box)):
                request.values[part.slices(request.box.start)] = block[part.slices(box.start)]
