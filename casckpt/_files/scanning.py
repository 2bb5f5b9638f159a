"""Files on disk as `File`s whose blobs read from them."""

import bisect
import io
import itertools
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO

from casckpt._base.errors import CasckptError, DamagedError, UsageError
from casckpt._base.tokens import holds_token
from casckpt._files.credentials import holds_credentials
from casckpt._files.formats import Folder
from casckpt._files.formats.layout import Extent, gaps
from casckpt._files.paths import PathLike, absolute, is_safe_path, parents
from casckpt._files.walk import Walk, reading
from casckpt._format.contents import CHUNK_SIZE, File, LiveBlob, Span, Tensor

_LONGEST_TOKEN = 8192
_NUMBER = re.compile(r"[0-9]+")
_HOW_TO_LEAVE_OUT = "leave it out: with exclude= or --exclude, or in files= by naming only what you want"


class _SecretError(UsageError):
    """A file must not be stored."""


def _changed(path: str) -> CasckptError:
    return CasckptError(f"{path!r} changed while it was being read; try again once it is complete")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Source:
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


class _Joined:
    """Some extents of a file, read as one."""

    def __init__(self, source: _Source, extents: list[Extent]) -> None:
        self._source, self._extents = source, extents
        self._starts = [0, *itertools.accumulate(extent.size for extent in extents)]
        self.size = self._starts[-1]

    def read(self, offset: int, size: int) -> bytes:
        parts, end = [], min(offset + size, self.size)
        with self._source.open() as file:
            while offset < end:
                index = bisect.bisect_right(self._starts, offset) - 1
                wanted = min(end, self._starts[index + 1]) - offset
                file.seek(self._extents[index].offset + offset - self._starts[index])
                parts.append(file.read(wanted))
                if len(parts[-1]) < wanted:
                    raise _changed(self._source.path)
                offset += wanted
        return b"".join(parts)


def _refuse_secrets(path: str, rest: _Joined) -> None:
    """`rest` is what lies outside the file's tensors."""
    with reading(path):
        if holds_credentials(path):
            raise _SecretError(
                f"{path!r} may hold a password or a private key, which anyone who reads the store would get; "
                f"{_HOW_TO_LEAVE_OUT}"
            )
    for offset in range(0, rest.size, CHUNK_SIZE):
        if holds_token(rest.read(offset, CHUNK_SIZE + _LONGEST_TOKEN)):
            raise _SecretError(
                f"{path!r} holds an access token, which anyone who reads the store would get; write it without "
                f"the token (for Trainer, set HF_TOKEN in place of hub_token), or {_HOW_TO_LEAVE_OUT}"
            )


def _describe(name: str, label: str, source: _Source, mode: int, folder: Folder) -> File[LiveBlob]:
    found = folder.parse(name).found
    with source.open() as file:
        file.seek(source.size)
        if file.read(1):
            raise _changed(source.path)
    rest = _Joined(source, gaps([Extent(tensor.offset, tensor.size) for tensor in found], source.size))
    _refuse_secrets(source.path, rest)
    spans = []
    for tensor in found:
        data = _Joined(source, [Extent(tensor.offset, tensor.size)])
        blob = LiveBlob(f"{label}:{tensor.name}", tensor.dtype, data.size, data.read)
        spans.append(Span(tensor.offset, tensor.name, Tensor.whole("file", tensor.shape, blob)))
        spans[-1].tensor.meta.update(tensor.meta)
    return File(name, (LiveBlob(label, "uint8", rest.size, rest.read),), spans, mode & 0o777)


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
    files: list[File[LiveBlob]]
    suspect: str | None
    """Why the files are not a whole checkpoint, if that shows."""
    secret: str | None
    """Why a file was left out, if one was."""

    def __init__(self, walk: Walk, is_part: bool = False) -> None:
        """With `is_part`, other ranks add their files to the step, and may have those that are missing here."""
        self._walk = walk
        self._detached = False
        sources = {name: _Source(*entry) for name, entry in walk.entries.items() if stat.S_ISREG(entry[1].st_mode)}
        self._sources = list(sources.values())
        folder = Folder({name: source.size for name, source in sources.items()}, lambda name: sources[name].open())
        label_of = labels(walk.entries)
        self.files, self.secret = [], None
        for name, (_, status) in walk.entries.items():
            if name not in sources:
                self.files.append(File(name))
                continue
            try:
                self.files.append(_describe(name, label_of[name], sources[name], status.st_mode, folder))
            except _SecretError as error:
                self.secret = self.secret or str(error)
        self.suspect = folder.suspicion()
        self._incomplete = folder if is_part and self.suspect and not folder.cut_short else None
        self._lack = None if self._incomplete else self.suspect

    def suspect_in(self, step: Iterable[File]) -> str | None:
        """As `suspect`, once the files of all ranks are known."""
        if self._incomplete:
            self._lack = self._incomplete.suspicion({file.path for file in step})
        return self._lack

    def refuse_secrets(self) -> None:
        if self.secret:
            raise UsageError(self.secret)

    def require_whole(self, step: int) -> None:
        """Call it once the step is committed. Raises if a file was left out, is cut short or is missing."""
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
) -> Scan:
    """Describes files and folders by name, or one folder's contents, or one file under its base name.

    `exclude` has globs, tried on each relative path and on its last part. `skip` has the stores' folders.
    A file with a secret is refused, or with `leave_out_secrets` left for `Scan.require_whole` to report.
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
    scanned = Scan(walk, is_part)
    if not leave_out_secrets:
        scanned.refuse_secrets()
    return scanned
