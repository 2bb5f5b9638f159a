"""What the backends on fsspec's drivers share. A driver is taken at its word as little as possible."""

import errno
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fsspec.utils import tokenize

from casckpt._backends import cloud, failures
from casckpt._backends.base import Buffer, checked_name, is_probe, probe_name
from casckpt._backends.filesystems.connections import ConnectionPool, FileSystem
from casckpt._backends.options import options_of
from casckpt._backends.window import at_once
from casckpt._base.errors import AccessError, CasckptError, NoSpaceError, NotFoundError, TransientError, UsageError

T = TypeVar("T")

_LOGIN_FAILED = re.compile(r"(?i)authentication|error_perm|credential")
_CHECK_LOGIN = "check the credentials in storage_options or the environment, and their rights there"

_pools: dict[tuple[int, str], ConnectionPool] = {}
"""By process, and by driver and settings. A run opens each remote several times, and a login takes long."""
_probed: set[tuple[str, str]] = set()
"""The places that have passed `check_writable`, by driver and settings, and by root."""


class FileSystemBackend(cloud.CloudBackend):
    """Makes requests through a driver, and checks its answers. Subclasses know how to put, read and list."""

    read_batch = cloud.READ_BATCH

    def __init__(self, url: str, address: str, driver: Any) -> None:
        """`address` is the URL without a query, and `driver` the class that fsspec has for it."""
        # A relative path starts at the home folder, also with a driver that knows no `~`.
        root = re.sub(r"^/~(?=/|$)", ".", driver._strip_protocol(address))
        super().__init__(url, root.rstrip("/") + "/")
        self._driver = driver
        in_url = driver._get_kwargs_from_urls(address.partition("#")[0])  # What follows is only more of the path.
        self._settings = {**in_url, **options_of(url)}
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("AZURE_", "FSSPEC_")))
        self._login_key = tokenize(id(driver), variables, self._settings)

    @abstractmethod
    def _put(self, name: str, parts: Sequence[Buffer]) -> None:
        """Stores an object whole or not at all."""

    @abstractmethod
    def _fetch(self, fs: FileSystem, key: str, first: int, end: int | None) -> bytes:
        """Asks the driver for the bytes from `first` up to `end`."""

    @abstractmethod
    def _require_root(self, fs: FileSystem) -> None:
        """Raises if the folder or bucket is missing, which must not pass for an empty store."""

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        end = None if last is None else last + 1

        def read(fs: FileSystem) -> bytes:
            try:
                data = self._fetch(fs, key, first, end)
                if end is not None and len(data) == end - first:
                    return data
                size = fs.size(key)
            except FileNotFoundError:
                self._require_root(fs)
                raise self._no_object() from None
            if len(data) != (expected := len(range(size)[first:end])):
                raise TransientError(
                    f"{self.url} gave {len(data):,} bytes for a range of {expected:,}; if that lasts, its driver "
                    "cannot read parts of files: upgrade it, or use another kind of place"
                )
            return data

        return self._call(read, size=0 if end is None else min(end - first, 2 * self.read_batch))

    def _keys_in(self, prefix: str) -> Sequence[str]:
        return [key + ("/" if kind == "directory" else "") for key, kind in self._kinds_in(prefix).items()]

    def _kinds_in(self, prefix: str) -> dict[str, str]:
        """Returns fsspec's type of each entry of a folder, by key: "file", "directory", "link" or another."""

        def entries(fs: FileSystem) -> dict[str, str]:
            try:
                listed = fs.ls(prefix.rstrip("/") or "/", detail=True)
            except FileNotFoundError:
                self._require_root(fs)
                return {}
            # Drivers differ in how they spell the path before a name, and some list the folder itself.
            inside = [entry for entry in listed if entry["name"].strip("/") != prefix.strip("/")]
            return {prefix + entry["name"].rstrip("/").rpartition("/")[2]: entry["type"] for entry in inside}

        return self._call(entries)

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        self._probe_before_changing([name])
        self._put(name, parts)

    def delete(self, names: Sequence[str]) -> None:
        def remove(key: str, fs: FileSystem) -> None:
            try:
                self._remove(fs, key)
            except FileNotFoundError:
                self._require_root(fs)

        self._probe_before_changing(names)
        at_once(self._call, [partial(remove, self._key(name)) for name in names], self.most_reads)

    def _remove(self, fs: FileSystem, key: str) -> None:
        fs.rm_file(key)  # `rm` takes patterns, and adlfs's passes over failures.

    def check_writable(self) -> None:
        """Raises unless this user may write here, listings are up to date, and ranged reads are right."""
        for _ in range(3):  # A collector elsewhere may delete the probe at any time, so only a lasting flaw counts.
            if not (flaw := self._probe()):
                _probed.add((self._login_key, self._root))
                return
        raise UsageError(f"{self.url} cannot keep checkpoints safe, as {flaw}; use another kind of place")

    def _probe_before_changing(self, names: Sequence[str]) -> None:
        """Checks the place once. A collector that misses a step in a listing would delete its packs."""
        if (self._login_key, self._root) not in _probed and not all(is_probe(checked_name(name)) for name in names):
            with suppress(NoSpaceError):  # A full place has to let itself be emptied.
                self.check_writable()

    def _probe(self) -> str | None:
        """Writes, lists, reads and deletes a small file. Returns what went wrong, if anything."""
        name = probe_name()
        self.list("writers/")  # Whatever cache there is then has a listing without the probe.
        self.put(name, [b"0123456789"])
        try:
            if name not in self.list("writers/"):
                return "its listings do not show a new file at once"
            with suppress(NotFoundError):
                if self._call(lambda fs: self._fetch(fs, self._key(name), 2, 5)) != b"234":
                    return "its driver gives the wrong bytes for a part of a file"
        finally:
            self.delete([name])
        return "its listings still show a deleted file" if name in self.list("writers/") else None

    def _call(self, request: Callable[[FileSystem], T], size: int = 0, progress: Callable[[], int] = lambda: 0) -> T:
        """Makes a request that moves up to `size` bytes, or that many between two changes of `progress`."""
        pool = _pools.setdefault((os.getpid(), self._login_key), ConnectionPool(is_shared=self._driver.async_impl))
        patience = cloud.TIMEOUT + size / cloud.SLOWEST_LINK
        with self._translating_errors():
            return pool.call(self._connect, request, patience, progress, self._breaks_connection)

    def _connect(self) -> FileSystem:
        try:
            fs = self._driver(**self._default_settings() | self._settings, skip_instance_cache=True)
        except Exception as error:  # Translated here, so that a missing key file cannot pass for a missing object.
            raise self._translate_login(error) from None
        if fs.async_impl:  # Another thread's listing may fill the cache just after this one has emptied it.
            fs.dircache.use_listings_cache = False
        return fs

    def _default_settings(self) -> dict[str, object]:
        """Returns the driver's arguments that apply unless the user gives others."""
        return {}

    def _breaks_connection(self, error: BaseException) -> bool:
        """Returns whether the next request needs a new connection, and with it the credentials as they are by then."""
        return not isinstance(error, CasckptError | FileNotFoundError | PermissionError)

    def _translate_login(self, error: Exception) -> CasckptError:
        if isinstance(error, TypeError | ValueError | FileNotFoundError | ImportError):
            return AccessError(f"cannot use {self.url} ({failures.one_line(error)}); check the URL and storage_options")
        return self._translate(error)

    def _translate(self, error: Exception) -> CasckptError:
        # Drivers share no types of error but those of the operating system.
        url = self.url
        detail = failures.one_line(error)
        number = getattr(error, "errno", None)
        if isinstance(status := getattr(error, "status_code", None), int):
            headers = getattr(getattr(error, "response", None), "headers", {})
            return failures.for_status(url, status, detail, headers, _CHECK_LOGIN)
        if number in (errno.ENOSPC, errno.EDQUOT) or failures.mentions_quota(detail):
            return failures.out_of_space(url, detail)
        if isinstance(error, NotImplementedError):
            return UsageError(f"{url} cannot keep checkpoints, as its driver cannot write or delete; use another place")
        is_refused = isinstance(error, PermissionError | NotADirectoryError) or number == errno.EROFS
        if is_refused or _LOGIN_FAILED.search(f"{type(error).__name__} {detail}"):
            return AccessError(f"{url} refused the request ({detail}); {_CHECK_LOGIN}")
        return failures.no_answer(url, error)
