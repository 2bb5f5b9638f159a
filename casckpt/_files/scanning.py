"""Files on disk as `File`s whose blobs read from them."""

import io
import itertools
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

from casckpt._base.errors import CasckptError, DamagedError, UsageError
from casckpt._base.tokens import holds_token
from casckpt._codec.cutting import first_cut
from casckpt._files.credentials import holds_credentials
from casckpt._files.formats import Folder
from casckpt._files.formats.layout import ByteRange, Segments, extents_of, gaps, joined, shifted
from casckpt._files.paths import PathLike, absolute, is_safe_path, parents
from casckpt._files.walk import Walk, reading
from casckpt._format.contents import CHUNK_SIZE, File, LiveBlob, Read, Span, Tensor

_LONGEST_TOKEN = 8192
_NUMBER = re.compile(r"[0-9]+")
_HOW_TO_LEAVE_OUT = "leave it out: with exclude= or --exclude, or in files= by naming only what you want"


class _SecretError(UsageError):
    """A file must not be stored."""


def _changed(path: str) -> CasckptError:
    return CasckptError(f"{path!r} changed while it was being read; try again once it is complete")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _FileOnDisk:
    """One file. It is opened anew for each read, so that a large folder cannot use up the descriptors."""

    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path, self.size, self._version = path, status.st_size, _version(status)
        self.copy: bytes | None = None

    def check_unchanged(self) -> None:
        try:
            same = _version(os.stat(self.path)) == self._version
        except OSError:
            same = False
        if not same:
            raise _changed(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.copy is not None:
            yield io.BytesIO(self.copy)
            return
        self.check_unchanged()
        with reading(self.path), open(self.path, "rb") as file:
            yield file


def _reader(source: _FileOnDisk, extents: list[ByteRange]) -> Read:
    """Reads some extents of a file as one."""
    segments = Segments(extent.size for extent in extents)

    def read(offset: int, size: int) -> bytes:
        parts = []
        with source.open() as file:
            for number, start, wanted in segments.covering(offset, size):
                file.seek(extents[number].offset + start)
                parts.append(file.read(wanted))
                if len(parts[-1]) < wanted:
                    raise _changed(source.path)
        return b"".join(parts)

    return read


def _refuse_credentials(path: str) -> None:
    with reading(path):
        if holds_credentials(path):
            raise _SecretError(
                f"{path!r} may hold a password or a private key, which anyone who reads the store would get; "
                f"{_HOW_TO_LEAVE_OUT}"
            )


def _cut_and_search(path: str, read: Read, size: int) -> list[int]:
    """The sizes of the blobs for a file's plain bytes. One pass over them also searches for tokens, and raises."""
    sizes: list[int] = []
    start = 0
    while start < size or not sizes:
        data = memoryview(read(start, CHUNK_SIZE + _LONGEST_TOKEN))
        sizes.append(first_cut(data[:CHUNK_SIZE]) if len(data) > CHUNK_SIZE else len(data))
        if holds_token(data[: sizes[-1] + _LONGEST_TOKEN]):
            raise _SecretError(
                f"{path!r} holds an access token, which anyone who reads the store would get; write it without "
                f"the token (for Trainer, set HF_TOKEN in place of hub_token), or {_HOW_TO_LEAVE_OUT}"
            )
        start += sizes[-1]
    return sizes


def _plain_blobs(label: str, read: Read, sizes: list[int]) -> tuple[LiveBlob, ...]:
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(LiveBlob(label, "uint8", size, shifted(read, at)) for size, at in zip(sizes, starts, strict=False))


def cut_like(file: File[LiveBlob], stored: File) -> File[LiveBlob]:
    """The file with its plain bytes cut as those of `stored` are, so that the two can be compared blob by blob."""
    sizes = [blob.size for blob in stored.rest]
    if sum(sizes) != sum(blob.size for blob in file.rest):
        return file
    read = joined([(blob.size, blob.read) for blob in file.rest])
    return replace(file, rest=_plain_blobs(file.rest[0].name, read, sizes))


def _describe(name: str, label: str, source: _FileOnDisk, folder: Folder) -> File[LiveBlob]:
    """A regular file's tensors and plain bytes."""
    found = folder.parse(name).spans
    with source.open() as file:
        file.seek(source.size)
        if file.read(1):
            raise _changed(source.path)
    _refuse_credentials(source.path)
    spans = []
    for span, extent in zip(found, extents_of(found), strict=True):
        tensor = span.tensor
        blob = LiveBlob(f"{label}:{span.name}", tensor.dtype, extent.size, _reader(source, [extent]))
        spans.append(Span(span.offset, span.name, replace(Tensor.whole("file", tensor.shape, blob), meta=tensor.meta)))
    around = gaps(extents_of(found), source.size)
    read = _reader(source, around)
    sizes = _cut_and_search(source.path, read, sum(extent.size for extent in around))
    return File(name, _plain_blobs(label, read, sizes), spans)


def _with_status(file: File[LiveBlob], status: os.stat_result, as_image: bool) -> File[LiveBlob]:
    mode = status.st_mode & 0o777
    if as_image:
        return replace(file, mode=file.mode if file.link else mode, mtime=status.st_mtime_ns)
    # A copy is its owner's to change, even if it was made from a read-only cache.
    return replace(file, mode=mode | stat.S_IRUSR | stat.S_IWUSR) if file.rest else file


def labels(paths: Iterable[str]) -> dict[str, str]:
    """A name for each path that stays the same from step to step.

    Numbers are blanked, since one may be the step's. Paths that then look alike, such as those of ranks or
    shards, are told apart by their order.
    """
    seen: Counter[str] = Counter()
    found = {}
    for path in sorted(paths, key=lambda path: _NUMBER.sub(lambda number: number[0].zfill(20), path)):
        blank = _NUMBER.sub("#", path)
        found[path] = f"{blank}/{seen[blank]}" if seen[blank] else blank
        seen[blank] += 1
    return found


class Scan:
    """The files that a walk found, ready to be stored, and the checks that go with storing them."""

    files: list[File[LiveBlob]]
    suspect: str | None
    """Why the files are not a whole checkpoint, if that shows."""
    secret: str | None
    """Why a file was left out, if one was."""

    def __init__(self, walk: Walk, is_part: bool = False) -> None:
        """Reads the files. With `is_part`, other ranks add theirs to the step, and may have those missing here."""
        self._walk = walk
        self._detached = False
        sources = {name: _FileOnDisk(*entry) for name, entry in walk.entries.items() if stat.S_ISREG(entry[1].st_mode)}
        self._sources = list(sources.values())
        folder = Folder({name: source.size for name, source in sources.items()}, lambda name: sources[name].open())
        label_of = labels(walk.entries)
        self.files, self.secret = [], None
        for name, (_, status) in walk.entries.items():
            try:
                if name in sources:
                    file = _describe(name, label_of[name], sources[name], folder)
                else:
                    file = File(name, link=walk.links.get(name))
                self.files.append(_with_status(file, status, walk.as_image))
            except _SecretError as error:
                self.secret = self.secret or str(error)
        self.suspect = folder.suspicion(walk.links)
        self._incomplete = folder if is_part and self.suspect and not folder.cut_short else None
        self._lack = None if self._incomplete else self.suspect

    def suspect_in(self, step: Iterable[File]) -> str | None:
        """Why the step is not whole, given the files of all ranks."""
        if self._incomplete:
            self._lack = self._incomplete.suspicion({file.path for file in step})
        return self._lack

    def refuse_secrets(self) -> None:
        if self.secret:
            raise UsageError(self.secret)

    def require_whole(self, step: int) -> None:
        """Raises if a file was left out, is cut short or is missing. Call it once the step is committed."""
        if self.secret:
            raise UsageError(f"step {step} is saved, but without a file: {self.secret}")
        if self._lack:
            raise DamagedError(
                f"step {step} is saved as it is, but is not whole: {self._lack}. It takes the place of no whole step. "
                "Save it again once its files are complete, or without that file"
            )

    def check_unchanged(self) -> None:
        """Raises if a file, or the list of a folder's files, has changed. Call it before the commit."""
        if self._detached:
            return
        for source in self._sources:
            source.check_unchanged()
        for (name, path), children in self._walk.listings.items():
            if not os.path.isdir(path) or self._walk.children(name, path) != children:
                raise _changed(path)
        for name, target in self._walk.links.items():
            path, _ = self._walk.entries[name]
            if not os.path.islink(path) or os.readlink(path) != target:
                raise _changed(path)

    def detach(self, budget: int) -> bool:
        """Reads the files into memory if they fit in `budget` bytes. After True, they may be changed."""
        if sum(source.size for source in self._sources) > budget:
            return False
        for source in self._sources:
            with source.open() as file:
                source.copy = file.read(source.size)
        self.check_unchanged()
        self._detached = True
        return True

    def close(self) -> None:
        """Frees what `detach` read."""
        for source in self._sources:
            source.copy = None


def scan(
    sources: Mapping[str, PathLike] | PathLike,
    *,
    exclude: str | Iterable[str] = (),
    skip: Iterable[PathLike] = (),
    is_part: bool = False,
    leave_out_secrets: bool = False,
    as_image: bool = False,
) -> Scan:
    """Describes files and folders by name, or one folder's contents, or one file under its base name.

    `exclude` has globs, tried on each relative path and on its last part. `skip` has the stores' folders.
    A file with a secret is refused, or with `leave_out_secrets` left for `Scan.require_whole` to report.
    Links are followed, unless `as_image` is set. An image has links as links, every folder, and all their mtimes.
    """
    walk = Walk(exclude, skip, as_image)
    if not isinstance(sources, Mapping):
        path = absolute(sources)
        sources = {} if os.path.isdir(path) else {os.path.basename(path.rstrip(os.sep)): path}
        if not sources:
            walk.add("", path)
    for given, source in sources.items():
        name = given.removeprefix("./").rstrip("/") if isinstance(given, str) else ""
        if not is_safe_path(name):
            raise UsageError(f"{given!r} cannot name a saved file: use a relative path such as 'config.json'")
        if not walk.is_excluded(name):
            walk.add(name, absolute(source))
    for name in walk.entries:
        for parent in parents(name):
            if parent in walk.entries and not stat.S_ISDIR(walk.entries[parent][1].st_mode):
                raise UsageError(f"{parent!r} names a file, so {name!r} cannot lie inside it")
    scanned = Scan(walk, is_part)
    if not leave_out_secrets:
        scanned.refuse_secrets()
    return scanned
