"""Stored `File`s back onto a disk: byte for byte, unless their moments were rounded."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from casckpt._backends.modes import withheld_by
from casckpt._base import system
from casckpt._files.formats.archives import mend_checksums
from casckpt._files.formats.layout import Extent, gaps
from casckpt._files.output import staged
from casckpt._files.paths import PathLike
from casckpt._files.values import cast
from casckpt._format.contents import CHUNK_SIZE, Blob, Buffer, Fetcher, File
from casckpt._format.dtypes import numpy_dtype
from casckpt._format.precision import kept_bits


def _blobs(file: File) -> list[Blob]:
    return [*file.rest, *(piece.blob for span in file.spans for piece in span.tensor.pieces)]


def _extents(file: File) -> list[Extent]:
    """Where the bytes of `_blobs(file)` go, in the order that they come."""
    spans = [Extent(span.offset, span.tensor.nbytes) for span in file.spans]
    return gaps(spans, file.size) + spans


def _widened(file: File, chunks: Iterator[Buffer]) -> Iterator[Buffer]:
    """The chunks of `_blobs(file)`, each in the type that it had in the file."""
    dtypes = [*(blob.dtype for blob in file.rest), *(span.tensor.dtype for span in file.spans)]
    for blob, dtype in zip(_blobs(file), dtypes, strict=True):
        for _ in range(0, blob.size, CHUNK_SIZE):
            chunk = next(chunks)
            if blob.dtype != dtype:
                chunk = cast(np.frombuffer(chunk, numpy_dtype(blob.dtype)), dtype).view(np.uint8).data
            yield chunk


def _write(path: Path, file: File, chunks: Iterator[Buffer]) -> None:
    mode = (0o777 if file.mode & stat.S_IXUSR else 0o666) & ~withheld_by(file.mode)
    with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as output:
        pending = memoryview(b"")
        for offset, size in _extents(file):
            output.seek(offset)
            while size:
                pending = pending or memoryview(next(chunks))
                written = output.write(pending[:size])
                pending, size = pending[written:], size - written
        if rounded := {span.offset for span in file.spans if kept_bits(span.tensor) is not None}:
            with suppress(ValueError):  # torch's legacy format is no zip, and has no checksums.
                mend_checksums(output, file.size, rounded)
        output.flush()
        system.sync_file(output.fileno())


def write_files(files: Sequence[File], fetcher: Fetcher, folder: Path) -> None:
    """The caller has checked the paths, made the parent folders, and left out the entries for empty folders."""
    chunks = fetcher.stream([blob for file in files for blob in _blobs(file)])
    for file in files:
        _write(folder / file.path, file, _widened(file, chunks))


def restore(files: Sequence[File], fetcher: Fetcher, out: PathLike, *, overwrite: bool = False) -> None:
    """Writes the files into the folder `out`. Whatever else is there stays."""
    plain = [file for file in files if file.rest]
    folders = [file.path for file in files if not file.rest]
    with staged(out, [file.path for file in plain], folders, overwrite=overwrite) as staging:
        write_files(plain, fetcher, staging)
