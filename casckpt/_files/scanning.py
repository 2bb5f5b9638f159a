"""Describes files on disk as `File`s, whose blobs read from the disk when they are stored."""

import io
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO

from casckpt._base.errors import CasckptError, DamagedError, UsageError
from casckpt._base.tokens import holds_token
from casckpt._codec.cutting import first_cut
from casckpt._files.credentials import holds_credentials
from casckpt._files.formats import FolderParser
from casckpt._files.formats.layout import ByteRange, Segments, extents_of, gaps, shifted
from casckpt._files.naming import blanked
from casckpt._files.paths import PathLike, absolute
from casckpt._files.walk import Walk, reading
from casckpt._format.contents import CHUNK_SIZE, File, LiveBlob, Read, Span, Tensor

_LONGEST_TOKEN = 8192
_NUMBER = re.compile(r"[0-9]+")
_HOW_TO_LEAVE_OUT = "leave it out: with exclude= or --exclude, or in files= by naming only what you want"


class SecretError(UsageError):
    """A file must not be stored, because anyone who reads the store would learn a secret from it."""


class ChangedError(CasckptError):
    """Another program wrote to a file, or removed it, while it was being read."""


def _changed(path: str) -> ChangedError:
    return ChangedError(f"{path!r} changed while it was being read; try again once it is complete")


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """Returns the inode, size, mtime and ctime. One of them differs after any change to a file."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileOnDisk:
    """Reads one file as it was listed. It is opened for each read, so that a large folder needs few descriptors."""

    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path, self.status, self.size = path, status, status.st_size
        self.copy: bytes | None = None

    def is_unchanged(self) -> bool:
        return version_of(os.stat(self.path)) == version_of(self.status)

    def check_unchanged(self) -> None:
        with suppress(OSError):
            if self.is_unchanged():
                return
        raise _changed(self.path)

    def check_size(self) -> None:
        """Raises if the file holds more than its size says, as those in /proc do."""
        with self.open() as file:
            file.seek(self.size)
            if file.read(1):
                raise _changed(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.copy is not None:
            yield io.BytesIO(self.copy)
            return
        self.check_unchanged()
        with reading(self.path), open(self.path, "rb") as file:
            yield file

    def read_into_memory(self) -> None:
        with self.open() as file:
            self.copy = file.read(self.size)
        self.check_unchanged()

    def reader(self, extents: list[ByteRange]) -> Read:
        """Returns a function that reads these extents of the file as one run of bytes."""
        segments = Segments(extent.size for extent in extents)

        def read(offset: int, size: int) -> bytes:
            parts = []
            with self.open() as file:
                for number, start, wanted in segments.covering(offset, size):
                    file.seek(extents[number].offset + start)
                    parts.append(file.read(wanted))
                    if len(parts[-1]) < wanted:
                        raise _changed(self.path)
            return b"".join(parts)

        return read

    def refuse_secrets_in(self, data: bytes) -> None:
        """Raises `SecretError` if this part of the file has a token."""
        if holds_token(data):
            raise SecretError(
                f"{self.path!r} holds an access token, which anyone who reads the store would get; write it without "
                f"the token (for Trainer, set HF_TOKEN in place of hub_token), or {_HOW_TO_LEAVE_OUT}"
            )

    def with_status(self, file: File[LiveBlob]) -> File[LiveBlob]:
        """Adds the mode. A restored file is its owner's to change, even if it was saved from a read-only cache."""
        return replace(file, mode=self.status.st_mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR) if file.rest else file


def _describe(name: str, label: str, source: FileOnDisk, parser: FolderParser) -> File[LiveBlob]:
    """Splits a regular file into its tensors and its plain bytes. Raises `SecretError` if it must not be stored."""
    found = parser.parse(name).spans
    source.check_size()
    with source.open() as file:
        if holds_credentials(source.path, file, source.size):
            raise SecretError(
                f"{source.path!r} may hold a password or a private key, which anyone who reads the store would get; "
                f"{_HOW_TO_LEAVE_OUT}"
            )
    extents, spans = extents_of(found), []
    for span, extent in zip(found, extents, strict=True):
        blob = LiveBlob(f"{label}:{span.name}", span.tensor.dtype, extent.size, source.reader([extent]))
        spans.append(Span(span.offset, span.name, Tensor.whole("file", span.tensor.shape, blob, span.tensor.meta)))
    return File(name, _plain_blobs(label, source, gaps(extents, source.size)), spans)


def _plain_blobs(label: str, source: FileOnDisk, extents: list[ByteRange]) -> tuple[LiveBlob, ...]:
    """Cuts a file's plain bytes by their content into at least one blob. The same pass searches them for secrets."""
    read, total = source.reader(extents), sum(extent.size for extent in extents)
    blobs: list[LiveBlob] = []
    start = 0
    while start < total or not blobs:
        data = bytes(read(start, CHUNK_SIZE + _LONGEST_TOKEN))
        size = first_cut(memoryview(data)[:CHUNK_SIZE]) if len(data) > CHUNK_SIZE else len(data)
        source.refuse_secrets_in(data[: size + _LONGEST_TOKEN])
        blobs.append(LiveBlob(label, "uint8", size, shifted(read, start)))
        start += size
    return tuple(blobs)


def labels(paths: Iterable[str]) -> dict[str, str]:
    """Gives each path a name that stays the same from step to step, which pairs a file with its base for deltas.

    Numbers are blanked, since one may be the step's. Paths that then look alike, such as those of ranks or
    shards, are told apart by their order.
    """
    seen: Counter[str] = Counter()
    found = {}
    for path in sorted(paths, key=lambda path: _NUMBER.sub(lambda number: number[0].zfill(20), path)):
        blank = blanked(path)
        found[path] = f"{blank}/{seen[blank]}" if seen[blank] else blank
        seen[blank] += 1
    return found


class Scan:
    """Holds files that are ready to be stored, and makes the checks that go with storing them."""

    def __init__(self, entries: Mapping[str, FileOnDisk], walk: Walk | None = None, is_part: bool = False) -> None:
        """Reads the files. With `is_part`, other ranks add theirs to the step, and may have those missing here."""
        self._walk = walk
        regular = {name: entry for name, entry in entries.items() if stat.S_ISREG(entry.status.st_mode)}
        self._sources = list(regular.values())
        self.parser = FolderParser({path: file.size for path, file in regular.items()}, lambda at: regular[at].open())
        self.files: list[File[LiveBlob]] = []
        self.secrets: dict[str, str] = {}
        """The files that were left out, each with the reason."""
        label_of = labels(entries)
        for name, entry in entries.items():
            try:
                file: File[LiveBlob] = File(name)
                if name in regular:
                    file = _describe(name, label_of[name], entry, self.parser)
                self.files.append(entry.with_status(file))
            except SecretError as error:
                self.secrets[name] = str(error)
        self.secret = next(iter(self.secrets.values()), None)
        self.suspect = self.parser.suspicion()
        """Why these files are not a whole checkpoint by themselves, if that shows."""
        self._lack = None if is_part and not self.parser.cut_short else self.suspect

    def suspect_in(self, step: Iterable[File]) -> str | None:
        """Returns why the step is not whole, given the files of all ranks."""
        if self.suspect:
            self._lack = self.parser.suspicion({file.path for file in step})
        return self._lack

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
        for source in self._sources:
            if source.copy is None:
                source.check_unchanged()
        if self._walk and (path := self._walk.changed_folder()):
            raise _changed(path)

    def detach(self, budget: int) -> bool:
        """Reads the files into memory if they fit in `budget` bytes. After True, they may be changed."""
        if sum(source.size for source in self._sources) > budget:
            return False
        for source in self._sources:
            source.read_into_memory()
        for source in self._sources:  # Each of them has to be as it was while all the others were read.
            source.check_unchanged()
        self.check_unchanged()
        self._walk = None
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
) -> Scan:
    """Describes files and folders by name, or one folder's contents, or one file under its base name.

    `exclude` has globs, tried on each relative path and on its last part. `skip` has the stores' folders.
    A file with a secret is refused, or with `leave_out_secrets` left for `Scan.require_whole` to report.
    Links are followed.
    """
    walk = Walk(exclude, skip)
    if isinstance(sources, Mapping):
        walk.add_named(sources)
    elif os.path.isdir(path := absolute(sources)):
        walk.add("", path)
    else:
        walk.add_named({os.path.basename(path.rstrip(os.sep)): path})
    scanned = Scan({name: FileOnDisk(*entry) for name, entry in walk.entries.items()}, walk, is_part)
    if scanned.secret and not leave_out_secrets:
        raise UsageError(scanned.secret)
    return scanned
