"""What the backends that reach across a network share."""

import io
import os
import ssl
import threading
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Generic, TypeVar
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3

from casckpt._backends import failures
from casckpt._backends.base import MOST_PEEKED, Backend, Buffer, checked_name, is_valid_name, probe_name
from casckpt._backends.options import hiding_options
from casckpt._base.errors import AccessError, CasckptError, NotFoundError, UsageError

T = TypeVar("T")

TIMEOUT = 60.0
"""Seconds of silence after which a request is given up. A transfer that moves may take any time."""
SLOWEST_LINK = 20_000
"""Bytes a second. Where a client tells nothing of a transfer's progress, its size decides how long to wait."""
MOST_REQUESTS = 48
"""Requests at a time to a bucket, whose connections each give far less than a fast link."""
READ_BATCH = 4 << 20


class CloudBackend(Backend):
    """Keeps its objects under the keys `root + name`, beside others that it leaves alone."""

    def __init__(self, url: str, root: str) -> None:
        self.url = url
        self._root = root

    @abstractmethod
    def _read(self, key: str, first: int, last: int | None) -> bytes:
        """Returns the bytes from `first` to `last`, both included, as far as the object has them."""

    @abstractmethod
    def _keys_in(self, prefix: str) -> Sequence[str]:
        """Returns a page of the keys right under `prefix`, folders with their `/`. Further keys do no harm."""

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        # HTTP has no empty range, and a missing object must still be noticed.
        last = None if size is None else offset + max(size, 1) - 1
        return self._read(self._key(name), offset, last)[:size]

    def has_file(self, name: str) -> bool:
        try:
            self.read_file(name, 0, 1)
        except NotFoundError:
            return False
        return True

    def read_file(self, name: str, offset: int, size: int) -> bytes:
        return self._read(self._file_key(name), offset, offset + size - 1)[:size]

    def _entries(self, folder: str) -> Sequence[str]:
        prefix = self._root + folder
        below = (key[len(prefix) :] for key in self._keys_in(prefix) if key.startswith(prefix))
        # Web consoles make a folder as an empty object whose key is the prefix itself.
        return sorted({"".join(path.partition("/")[:2]) for path in below if path})[:MOST_PEEKED]

    def _is_readable_by(self, read_anonymously: Callable[[str], object]) -> bool:
        """Puts an empty object, and returns whether a request for its key succeeds without credentials.

        Reading a bucket's policy takes rights that a writer seldom has, and each service has its own kinds.
        """
        self.put(name := probe_name(), [])
        try:
            read_anonymously(self._key(name))
        except (AccessError, NotFoundError):
            return False
        finally:
            self.delete([name])
        return True

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns a client library's errors into casckpt's, and keeps `storage_options` out of them."""
        with hiding_options(self.url):
            try:
                yield
            except CasckptError:
                raise
            except Exception as error:
                raise self._translate(error) from None  # The cause may quote a signed address.

    def _translate(self, error: Exception) -> CasckptError:
        """Returns casckpt's error for one of the client library's."""
        return failures.no_answer(self.url, error)

    def _no_object(self) -> NotFoundError:
        return NotFoundError(f"{self.url} has no such object")

    def _key(self, name: str) -> str:
        return self._root + checked_name(name)

    def _file_key(self, name: str) -> str:
        if not name.isprintable() or {"", ".", ".."} & set(name.split("/")):
            raise UsageError(f"{name!r} is not a valid file name")
        return self._root + name

    def _names(self, keys: Iterable[str], prefix: str) -> list[str]:
        """Returns the names of casckpt's objects under `prefix`, among these keys."""
        names = (key[len(self._root) :] for key in keys if key.startswith(self._root + prefix))
        return [name for name in names if is_valid_name(name)]


class PerProcess(Generic[T]):
    """A client that is made at first use, and again after a fork, since connections cannot be shared."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._clients: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._clients:
                self._clients[pid] = self._make()
            return self._clients[pid]

    def discard(self, client: T) -> None:
        """Has the next `get` make a new client, unless another thread has seen to that."""
        pid = os.getpid()
        with self._locks[pid]:
            if self._clients.get(pid) is client:
                del self._clients[pid]


_pools_by_proxy: dict[str | None, PerProcess[urllib3.PoolManager]] = {}


def http_get(address: str, headers: Mapping[str, str]) -> "urllib3.BaseHTTPResponse":
    """Makes one GET request through the environment's proxy, and follows no redirect."""
    scheme, host = urlsplit(address)[:2]
    proxy = None if proxy_bypass(host) else getproxies().get(scheme) or getproxies().get("all")
    pool = _pools_by_proxy.setdefault(proxy, PerProcess(partial(_new_pool, proxy))).get()
    return pool.request("GET", address, headers=headers, timeout=TIMEOUT, retries=False, redirect=False)


def _new_pool(proxy: str | None) -> urllib3.PoolManager:
    tls = ssl.create_default_context()
    tls.load_verify_locations(os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where())
    if not proxy:
        return urllib3.PoolManager(maxsize=16, ssl_context=tls)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib3.make_headers(proxy_basic_auth=unquote(urllib3.util.parse_url(proxy).auth or "") or None)
    return urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=16, ssl_context=tls)


def byte_range(first: int, last: int | None) -> str:
    """Returns the value of a `Range` header."""
    return f"bytes={first}-{'' if last is None else last}"


class PartsReader(io.BufferedIOBase):
    """Buffers as one seekable file, so that a pack is sent without first being joined."""

    def __init__(self, parts: Sequence[Buffer]) -> None:
        self._parts = [memoryview(part).cast("B") for part in parts if len(part)]
        self._starts = list(accumulate(map(len, self._parts), initial=0))
        self._position = 0
        self.size = self._starts[-1]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        return b"".join(self.read_views(self.size if size is None or size < 0 else size))

    def read_views(self, size: int) -> list[memoryview]:
        """Reads up to `size` bytes without copying them."""
        end = min(self.size, self._position + size)
        views = []
        while self._position < end:
            index = bisect_right(self._starts, self._position) - 1
            start = self._starts[index]
            views.append(self._parts[index][self._position - start : end - start])
            self._position += len(views[-1])
        return views

    def close(self) -> None:
        # A traceback can keep this object alive, and a view would stop the caller resizing its buffer.
        self._parts = []
        super().close()


def file_size(path: str | os.PathLike[str]) -> int:
    """Returns the size of a file to upload. The clients would report an unreadable one like a network fault."""
    try:
        with open(path, "rb") as file:
            return file.seek(0, os.SEEK_END)
    except OSError as error:
        raise CasckptError(f"cannot read {os.fspath(path)!r} to upload it: {error.strerror}") from error
