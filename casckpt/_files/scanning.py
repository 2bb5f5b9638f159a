"""Files on disk as `File`s whose blobs read from them."""

import io
import itertools
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError
from casckpt._base.tokens import holds_token, likely_secrets
from casckpt._codec.cutting import first_cut
from casckpt._files.credentials import holds_credentials
from casckpt._files.formats import Folder
from casckpt._files.formats.layout import ByteRange, Segments, extents_of, gaps, joined, shifted
from casckpt._files.naming import blanked, may_hold_tensors
from casckpt._files.paths import PathLike, absolute, is_safe_path, parents
from casckpt._files.walk import Walk, reading
from casckpt._format.contents import CHUNK_SIZE, Buffer, File, LiveBlob, Read, Span, Tensor

IMAGE_MEMORY = 64 << 20
"""So many bytes of an image are read into memory first, after which their files may change."""
_LONGEST_TOKEN = 8192
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_NUMBER = re.compile(r"[0-9]+")
_HOW_TO_LEAVE_OUT = "leave it out: with exclude= or --exclude, or in files= by naming only what you want"


class _SecretError(UsageError):
    """A file must not be stored."""


class ChangedError(CasckptError):
    """Another program wrote to a file, or removed it, while it was being read."""


def _changed(path: str) -> ChangedError:
    return ChangedError(f"{path!r} changed while it was being read; try again once it is complete")


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """What differs after any change to a file."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _FileOnDisk:
    """One file. It is opened anew for each read, so that a large folder cannot use up the descriptors."""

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
        """Some files, as in /proc, hold more than their size says."""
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

    def holds_secret(self, data: memoryview) -> bool:
        return holds_token(data)

    def with_status(self, file: File[LiveBlob]) -> File[LiveBlob]:
        # A copy is its owner's to change, even if it was made from a read-only cache.
        return replace(file, mode=self.status.st_mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR) if file.rest else file


class _FileInImage(_FileOnDisk):
    """A file, folder or link that keeps its mode and its mtime. A log may grow, and is read as far as it was listed."""

    def __init__(self, path: str, status: os.stat_result, is_log: bool, secrets: re.Pattern[bytes]) -> None:
        super().__init__(path, status)
        self._is_log, self._secrets = is_log, secrets

    def is_unchanged(self) -> bool:
        now = os.lstat(self.path)
        has_grown = self._is_log and now.st_ino == self.status.st_ino and now.st_size > self.size
        return has_grown or version_of(now) == version_of(self.status)

    def check_size(self) -> None:
        pass

    def holds_secret(self, data: memoryview) -> bool:
        # Nobody chose these files, and logs and configs tend to repeat the environment.
        may_be_a_log = is_text(data) or (self.size <= IMAGE_MEMORY and not may_hold_tensors(self.path))
        return bool(self._secrets.search(data)) if may_be_a_log else holds_token(data)

    def with_status(self, file: File[LiveBlob]) -> File[LiveBlob]:
        if not stat.S_ISLNK(self.status.st_mode):
            return replace(file, mode=self.status.st_mode & 0o777, mtime=self.status.st_mtime_ns)
        with reading(self.path):
            target = os.readlink(self.path)
        self.check_unchanged()
        return replace(file, link=target, mtime=self.status.st_mtime_ns)


def is_text(start: bytes | memoryview) -> bool:
    """Whether a file that starts so is text."""
    return not _BINARY.search(start[:1024])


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


def _refuse_credentials(source: _FileOnDisk) -> None:
    with source.open() as file:
        if holds_credentials(source.path, file, source.size):
            raise _SecretError(
                f"{source.path!r} may hold a password or a private key, which anyone who reads the store would get; "
                f"{_HOW_TO_LEAVE_OUT}"
            )


def _cut_and_search(source: _FileOnDisk, read: Read, size: int) -> list[int]:
    """The sizes of the blobs for a file's plain bytes. One pass over them also searches for tokens, and raises."""
    sizes: list[int] = []
    start = 0
    while start < size or not sizes:
        data = memoryview(read(start, CHUNK_SIZE + _LONGEST_TOKEN))
        sizes.append(first_cut(data[:CHUNK_SIZE]) if len(data) > CHUNK_SIZE else len(data))
        if source.holds_secret(data[: sizes[-1] + _LONGEST_TOKEN]):
            raise _SecretError(
                f"{source.path!r} holds an access token, which anyone who reads the store would get; write it without "
                f"the token (for Trainer, set HF_TOKEN in place of hub_token), or {_HOW_TO_LEAVE_OUT}"
            )
        start += sizes[-1]
    return sizes


def _plain_blobs(label: str, read: Read, sizes: list[int]) -> tuple[LiveBlob, ...]:
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(LiveBlob(label, "uint8", size, shifted(read, at)) for size, at in zip(sizes, starts, strict=False))


def is_same_file(file: File[LiveBlob], stored: File, chunk_id: Callable[[Buffer], bytes]) -> bool:
    """Whether they have the same bytes, or are links with the same target, or are folders."""
    if not (file.rest and stored.rest):
        return (file.rest, file.link) == (stored.rest, stored.link)
    if file.size != stored.size or extents_of(file.spans) != extents_of(stored.spans):
        return False
    # An earlier release may have cut the plain bytes elsewhere.
    plain = joined([(blob.size, blob.read) for blob in file.rest])
    starts = itertools.accumulate((blob.size for blob in stored.rest), initial=0)
    reads = [span.tensor.pieces[0].blob.read for span in file.spans] + [shifted(plain, start) for start in starts]
    blobs = [span.tensor.pieces[0].blob for span in stored.spans] + list(stored.rest)
    return all(
        all(chunk_id(read(offset, size)) == wanted for wanted, offset, size in blob.chunks())
        if blob.ids
        else bytes(read(0, blob.size)) == blob.stored
        for read, blob in zip(reads, blobs, strict=False)
    )


def _describe(name: str, label: str, source: _FileOnDisk, folder: Folder) -> File[LiveBlob]:
    """A regular file's tensors and plain bytes."""
    found = folder.parse(name).spans
    source.check_size()
    _refuse_credentials(source)
    spans = []
    for span, extent in zip(found, extents_of(found), strict=True):
        tensor = span.tensor
        blob = LiveBlob(f"{label}:{span.name}", tensor.dtype, extent.size, _reader(source, [extent]))
        spans.append(Span(span.offset, span.name, replace(Tensor.whole("file", tensor.shape, blob), meta=tensor.meta)))
    around = gaps(extents_of(found), source.size)
    read = _reader(source, around)
    sizes = _cut_and_search(source, read, sum(extent.size for extent in around))
    return File(name, _plain_blobs(label, read, sizes), spans)


def labels(paths: Iterable[str]) -> dict[str, str]:
    """A name for each path that stays the same from step to step.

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
    """Files that are ready to be stored, and the checks that go with storing them."""

    def __init__(self, entries: Mapping[str, _FileOnDisk], walk: Walk | None = None, is_part: bool = False) -> None:
        """Reads the files. With `is_part`, other ranks add theirs to the step, and may have those missing here."""
        self._walk = walk
        sources = {name: entry for name, entry in entries.items() if stat.S_ISREG(entry.status.st_mode)}
        self._sources = list(sources.values())
        self.folder = Folder({name: source.size for name, source in sources.items()}, lambda name: sources[name].open())
        self.files: list[File[LiveBlob]] = []
        self.secrets: dict[str, str] = {}
        """The files that were left out, each with the reason."""
        label_of = labels(entries)
        for name, entry in entries.items():
            try:
                file: File[LiveBlob] = (
                    _describe(name, label_of[name], entry, self.folder) if name in sources else File(name)
                )
                self.files.append(entry.with_status(file))
            except _SecretError as error:
                self.secrets[name] = str(error)
        self.unreadable: dict[str, str] = {}
        """Of an image: the entries that this user may not read, each with the reason."""
        self.secret = next(iter(self.secrets.values()), None)
        self.suspect = self._lack = self.folder.suspicion()
        """Why the files are not a whole checkpoint, if that shows."""
        self._may_be_completed = is_part and bool(self.suspect) and not self.folder.cut_short
        if self._may_be_completed:
            self._lack = None

    def suspect_in(self, step: Iterable[File]) -> str | None:
        """Why the step is not whole, given the files of all ranks."""
        if self._may_be_completed:
            self._lack = self.folder.suspicion({file.path for file in step})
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
        for source in self._sources:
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
    scanned = Scan({name: _FileOnDisk(*entry) for name, entry in walk.entries.items()}, walk, is_part)
    if not leave_out_secrets:
        scanned.refuse_secrets()
    return scanned


def scan_image(folder: PathLike, statuses: Mapping[str, os.stat_result], logs: Container[str] = ()) -> Scan:
    """Describes entries of `Walk.image` as they were listed, or raises `ChangedError`. Files with secrets are left out.

    An image has links as links, every folder, and all their modes and mtimes. The `logs` may grow meanwhile.
    """
    secrets, room = re.compile(os.fsencode(likely_secrets().pattern)), IMAGE_MEMORY
    entries, unreadable = {}, {}
    for name, status in statuses.items():
        path = os.path.join(folder, name)
        if stat.S_ISLNK(status.st_mode) or os.access(path, os.R_OK) or not os.path.lexists(path):
            entries[name] = _FileInImage(path, status, name in logs, secrets)
        else:
            unreadable[name] = "this user may not read it; allow that, or --exclude it"
    try:
        for entry in sorted(entries.values(), key=lambda entry: entry.size):
            if stat.S_ISREG(entry.status.st_mode) and (room := room - entry.size) >= 0:
                entry.read_into_memory()
        scanned = Scan(entries)
    except NotFoundError as error:
        raise ChangedError(str(error)) from None
    # What is torn is for the caller to judge, who knows the rest of the folder.
    scanned.unreadable, scanned._lack = unreadable, None
    return scanned
