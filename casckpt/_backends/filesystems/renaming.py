"""A file system with folders, such as SFTP. A file is written under a temporary name, and then renamed."""

import os
import posixpath
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedIOBase

from fsspec.caching import ReadAheadCache

from casckpt._backends import cloud, failures
from casckpt._backends.base import TEMPORARY_SUFFIX, Buffer, is_valid_name, probe_name
from casckpt._backends.filesystems.backend import FileSystemBackend
from casckpt._backends.filesystems.connections import FileSystem
from casckpt._backends.window import at_once
from casckpt._base.errors import AccessError, CasckptError, TransientError

_BLOCK = 4 << 20


class RenamingBackend(FileSystemBackend):
    """Makes a put whole or absent by renaming. It makes folders as they are needed."""

    def create(self, *, own: bool = False) -> None:
        self._call(lambda fs: _make_folder(fs, self._root))

    def _put(self, name: str, parts: Sequence[Buffer]) -> None:
        key = self._key(name)
        # After a kill, a collector removes the temporary files in those two folders, and the probes.
        temporary = key + TEMPORARY_SUFFIX if name.startswith(("packs/", "steps/")) else self._key(probe_name())
        with cloud.PartsReader(parts) as body:
            self._store(body, body.size, temporary if body.size else key, key)

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key, size = self._file_key(name), cloud.file_size(path)
        folder, file_name = posixpath.split(key)
        stem = f"{folder}/.{file_name}.casckpt-"
        for leftover in self._keys_in(f"{folder}/"):
            if re.fullmatch(rf"{re.escape(stem)}[0-9a-f]{{12}}{re.escape(TEMPORARY_SUFFIX)}", leftover):
                self._discard(leftover)
        with open(path, "rb") as file:
            self._store(file, size, f"{stem}{secrets.token_hex(6)}{TEMPORARY_SUFFIX}", key)

    def _store(self, source: BufferedIOBase, size: int, temporary: str, key: str) -> None:
        """Writes `source` to `temporary`, checks its size there, and renames it to `key` if that differs."""

        def write(fs: FileSystem) -> None:
            try:
                for folder in {posixpath.dirname(path) or "/" for path in (key, temporary)}:
                    if not fs.isdir(folder):
                        self._require_root(fs)
                        _make_folder(fs, folder)
                with fs.open(temporary, "wb") as file:
                    _write_and_sync(source, file)
            except Exception as error:
                if str(error) != "Failure":  # OpenSSH has no other word for a full disk or quota.
                    raise
                raise failures.out_of_space(
                    self.url, "or so it seems, as the server says only that a write failed"
                ) from error
            if size and (arrived := fs.size(temporary)) != size:
                raise TransientError(f"{self.url} took {arrived:,} bytes of {size:,}; check its free space")

        try:
            self._call(write, min(size, _BLOCK), source.tell)
        except CasckptError as error:
            if temporary != key and not isinstance(error, TransientError):
                self._discard(temporary)
            raise
        if temporary != key:  # In a request of its own, so that a write which was given up never lands.
            self._call(lambda fs: fs.mv(temporary, key))

    def _discard(self, key: str) -> None:
        with suppress(CasckptError):
            self._call(lambda fs: fs.rm_file(key))

    def _fetch(self, fs: FileSystem, key: str, first: int, end: int | None) -> bytes:
        # Not `cat_file`, for which sshfs ignores the range.
        with fs.open(key, "rb") as file:
            if isinstance(getattr(file, "cache", None), ReadAheadCache):
                file.cache.blocksize = 0
            file.seek(first)
            return bytes(file.read(-1 if end is None else end - first))

    def list(self, prefix: str) -> list[str]:
        # Not `find`, which takes a folder that it cannot list for an empty one.
        names = []
        folders = [self._root + prefix]
        while folders:
            listings = at_once(self._kinds_in, folders, self.most_reads)
            folders = []
            for key, kind in (entry for listing in listings for entry in listing.items()):
                if not is_valid_name(name := key[len(self._root) :]):
                    continue
                if kind == "link":  # A collector would not see the steps behind it, and would delete their packs.
                    raise AccessError(f"{self.url}: {name} is a link; put what it leads to there instead")
                if kind == "directory":
                    folders.append(f"{key}/")
                else:
                    names.append(name)
        return names

    def _remove(self, fs: FileSystem, key: str) -> None:
        try:
            fs.rm_file(key)
        except Exception:
            fs.info(key)  # FTP has one answer for a missing file and a forbidden one.
            raise

    def _require_root(self, fs: FileSystem) -> None:
        try:
            fs.info(self._root.rstrip("/") or "/")
        except FileNotFoundError:
            raise AccessError(f"{self.url}: the folder does not exist; check the path, or push to it") from None


def _make_folder(fs: FileSystem, path: str) -> None:
    """Makes a folder and those above it. Each may fail once, if another process is making it too."""
    path = path.rstrip("/") or "/"
    for _ in range(path.count("/") + 1):
        with suppress(Exception):
            return fs.makedirs(path, exist_ok=True)
    fs.makedirs(path, exist_ok=True)


def _write_and_sync(source: BufferedIOBase, file: FileSystem) -> None:
    """Writes all of `source`, and has the server sync it where both can."""
    while block := source.read(_BLOCK):
        file.write(block)
    try:
        if source.tell():
            getattr(file, "fsync", file.flush)()
    except Exception as error:
        if "Unsupported" not in type(error).__name__:
            raise
