"""Writes stored `File`s back onto a disk: byte for byte, unless their moments were rounded."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from casckpt._base import system
from casckpt._base.errors import warn
from casckpt._files.formats.archives import mend_checksums
from casckpt._files.formats.layout import extents_of, gaps
from casckpt._files.links import foreign_links
from casckpt._files.output import check_names, staged, writing
from casckpt._files.paths import PathLike, absolute
from casckpt._files.values import arrays_of
from casckpt._format.contents import Blob, Buffer, Fetcher, File
from casckpt._format.precision import kept_bits


def _blobs(file: File) -> list[tuple[Blob, str]]:
    """Returns the file's blobs, plain bytes first, each with the type that it had in the file."""
    tensors = [(piece.blob, span.tensor.dtype) for span in file.spans for piece in span.tensor.pieces]
    return [(blob, blob.dtype) for blob in file.rest] + tensors


def _write(path: Path, file: File, chunks: Iterator[Buffer]) -> None:
    """Writes a file from the next `chunks`, which are those of `_blobs(file)`."""
    arrays = (array for blob, dtype in _blobs(file) for array in arrays_of(blob, dtype, chunks))
    tensors = extents_of(file.spans)
    with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, file.mode)) as output:
        pending = memoryview(b"")
        for offset, size in gaps(tensors, file.size) + tensors:
            output.seek(offset)
            while size:
                pending = pending or next(arrays).view(np.uint8).data
                written = output.write(pending[:size])
                pending, size = pending[written:], size - written
        if rounded := {span.offset for span in file.spans if kept_bits(span.tensor) is not None}:
            with suppress(ValueError):  # torch's legacy format is no zip, and has no checksums.
                mend_checksums(output, file.size, rounded)
        output.flush()
        system.sync_file(output.fileno())


def write_files(files: Sequence[File], fetcher: Fetcher, folder: Path) -> None:
    """Writes regular files, with their modes under the umask. The caller has checked the paths and made the folders."""
    chunks = fetcher.stream([blob for file in files for blob, _ in _blobs(file)])
    for file in files:
        _write(folder / file.path, file, chunks)


def _set_mtimes(files: Sequence[File], folder: Path) -> None:
    for file in files:
        if file.mtime is None:
            continue
        times = (time.time_ns(), file.mtime)
        if file.link is None:
            os.utime(folder / file.path, ns=times)
        elif os.utime in os.supports_follow_symlinks:
            os.utime(folder / file.path, ns=times, follow_symlinks=False)


def restore(
    files: Sequence[File], fetcher: Fetcher, out: PathLike, *, overwrite: bool = False, store: PathLike | None = None
) -> None:
    """Writes the files, folders and links into the folder `out`. Whatever else is there stays.

    Only an image has mtimes. Other files get the present time, so that a trainer takes them for its latest.
    Nothing is written through a link. One that leads out of `out` is made only if it is known as this user's own, in
    their home or in the local `store`.
    """
    regular = [file for file in files if file.rest]
    links = [file for file in files if file.link is not None]
    folders = [file for file in files if not file.rest and file.link is None]
    check_names([file.path for file in (*regular, *links)], [file.path for file in folders])
    foreign = foreign_links(links, out, store)
    links = [link for link in links if link.path not in foreign]
    with staged(out, [file.path for file in regular], overwrite=overwrite, folders=folders, links=links) as staging:
        write_files(regular, fetcher, staging)
        _set_mtimes(regular, staging)
    with writing(out):  # Only now, since a folder's mtime changes with each file that it gains.
        _set_mtimes([*links, *folders], Path(absolute(out)))
    for path, target in foreign.items():
        warn(
            f"{path!r} is left out: it is a link out of the folder, to {target!r}. If you trust it, make it with ln -s"
        )
