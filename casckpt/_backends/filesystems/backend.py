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

from casckpt._backends import cloud
from casckpt._backends.base import Buffer, checked_name, is_probe, probe_name
from casckpt._backends.filesystems.connections import Connections, FileSystem
from casckpt._backends.filesystems.host_keys import checking_settings
from casckpt._backends.options import hiding_options, options_of
from casckpt._backends.window import at_once
from casckpt._base.errors import AccessError, CasckptError, NoSpaceError, NotFoundError, TransientError, UsageError

T = TypeVar("T")

_SLOWEST_LINK = 20_000
"""Bytes a second. Drivers tell nothing of a transfer's progress, so its size decides how long to wait."""
_LOGIN_FAILED = re.compile(r"(?i)authentication|error_perm|credential")
_CHECK_LOGIN = "check the credentials in storage_options or the environment, and their rights there"

_connections: dict[str, cloud.PerProcess[Connections]] = {}
"""By driver and settings. A run opens each remote several times, and a login takes long."""
_probed: set[tuple[str, str]] = set()
"""The places that have passed `check_writable`, by the same key and their root."""


class FileSystemBackend(cloud.CloudBackend):
    read_batch = cloud.READ_BATCH

    def __init__(self, url: str, address: str, driver: Any) -> None:
        """`address` is the URL without a query, and `driver` the class that fsspec has for it."""
        # paramiko knows no `~`, but takes a relative path to start at the home folder, as sshfs does.
        root = re.sub(r"^/~(?=/|$)", ".", driver._strip_protocol(address))
        super().__init__(url, root.rstrip("/") + "/")
        in_url = driver._get_kwargs_from_urls(address.partition("#")[0])  # What follows is only more of the path.
        self._driver, self._settings = driver, {**in_url, **options_of(url)}
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("AZURE_", "FSSPEC_")))
        connections = partial(Connections, self._connect, is_shared=driver.async_impl)
        key = tokenize(id(driver), variables, self._settings)
        self._connections = _connections.setdefault(key, cloud.PerProcess(connections))
        self._place = key, self._root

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
                raise NotFoundError(f"{self.url} has no such object") from None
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
        """By key, fsspec's type of each entry of a folder: "file", "directory", "link" or another."""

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
        """Also refuses a file system whose listings lag, or whose reads go wrong."""
        # A collector elsewhere may delete the probe at any time, so only what happens again counts.
        if self._flaw() and self._flaw() and (flaw := self._flaw()):
            raise UsageError(f"{self.url} cannot keep checkpoints safe, as {flaw}; use another kind of place")
        _probed.add(self._place)

    def _probe_before_changing(self, names: Sequence[str]) -> None:
        """A collector that misses a step in a listing would delete its packs, so no command goes without the probe."""
        if self._place not in _probed and not all(map(is_probe, map(checked_name, names))):
            with suppress(NoSpaceError):  # A full place has to let itself be emptied.
                self.check_writable()

    def _flaw(self) -> str | None:
        name, content = probe_name(), b"0123456789"
        self.list("writers/")  # Whatever cache there is then has a listing without the probe.
        self.put(name, [content])
        try:
            if name not in self.list("writers/"):
                return "its listings do not show a new file at once"
            with suppress(NotFoundError):
                if self._call(lambda fs: self._fetch(fs, self._key(name), 2, 5)) != content[2:5]:
                    return "its driver gives the wrong bytes for a part of a file"
        finally:
            self.delete([name])
        return "its listings still show a deleted file" if name in self.list("writers/") else None

    def _call(self, request: Callable[[FileSystem], T], size: int = 0, position: Callable[[], int] = int) -> T:
        """Makes a request that moves up to `size` bytes, or that many between two changes of `position`."""

        def uncached(fs: FileSystem) -> T:
            fs.invalidate_cache()
            return request(fs)

        with hiding_options(self.url):
            try:
                patience = cloud.TIMEOUT + size / _SLOWEST_LINK
                return self._connections.get().call(uncached, patience, position, self._is_fatal)
            except _ConnectError as failure:
                raise self._explain_login(failure.cause) from failure.cause
            except CasckptError:
                raise
            except Exception as error:  # Drivers share no types of error but those of the operating system.
                raise self._explain(error) from None  # The cause may quote a signed address.

    def _connect(self) -> FileSystem:
        """Serves every backend with these settings, so it must not name this one's URL."""
        try:
            settings = checking_settings(self._driver, self._settings) | self._settings
            fs = self._driver(**settings, skip_instance_cache=True)
        except Exception as error:
            raise _ConnectError(error) from None
        if fs.async_impl:  # Another thread's listing may fill the cache just after this one has emptied it.
            fs.dircache.use_listings_cache = False
        return fs

    def _is_fatal(self, error: BaseException) -> bool:
        """Whether the next request needs a new connection, and with it the credentials as they are by then."""
        return not isinstance(error, CasckptError | FileNotFoundError | PermissionError)

    def _explain_login(self, error: Exception) -> CasckptError:
        if isinstance(error, TypeError | ValueError | FileNotFoundError | ImportError):
            return AccessError(f"cannot use {self.url} ({cloud.one_line(error)}); check the URL and storage_options")
        return self._explain(error)

    def _explain(self, error: Exception) -> CasckptError:
        url, detail, number = self.url, cloud.one_line(error), getattr(error, "errno", None)
        if isinstance(status := getattr(error, "status_code", None), int):
            headers = getattr(getattr(error, "response", None), "headers", {})
            return cloud.refusal(url, status, detail, headers, _CHECK_LOGIN)
        if number in (errno.ENOSPC, errno.EDQUOT) or cloud.says_full(detail):
            return cloud.full(url, detail)
        if isinstance(error, NotImplementedError):
            return UsageError(f"{url} cannot keep checkpoints, as its driver cannot write or delete; use another place")
        if "host key" in detail.lower():
            return AccessError(
                f"{url} did not show the key that known_hosts has for it ({detail}); if its admin confirms a new key, "
                "remove the old one with `ssh-keygen -R HOST` (or '[HOST]:PORT'), and log in once with ssh"
            )
        is_refused = isinstance(error, PermissionError | NotADirectoryError) or number == errno.EROFS
        if is_refused or _LOGIN_FAILED.search(f"{type(error).__name__} {detail}"):
            return AccessError(f"{url} refused the request ({detail}); {_CHECK_LOGIN}")
        return cloud.no_answer(url, error)


class _ConnectError(Exception):
    """Keeps a missing key file, say, from passing for a missing object."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause
