"""What the backends that speak HTTP share."""

import io
import os
import re
import ssl
import threading
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Generic, TypeVar
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3

from casckpt._backends.base import (
    MOST_PEEKED,
    Backend,
    Buffer,
    checked_file_name,
    checked_name,
    is_valid_name,
    probe_name,
)
from casckpt._base.errors import AccessError, CasckptError, NoSpaceError, NotFoundError, TransientError
from casckpt._base.tokens import redact

T = TypeVar("T")

TIMEOUT = 60.0
"""Seconds of silence after which a request is given up. A transfer that moves may take any time."""
MOST_REQUESTS, READ_BATCH = 48, 4 << 20
"""For a bucket, whose requests are not rationed, and whose connections each give far less than a fast link."""

_FULL = re.compile(r"(?i)storage.?(limit|quota|full)|quota.?exceeded|(exceed|bucket).*quota|cap exceeded")


class CloudBackend(Backend):
    """Keeps its objects under the keys `root + name`, beside others that it leaves alone."""

    def __init__(self, url: str, root: str) -> None:
        self.url = url
        self._root = root

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        # HTTP has no empty range, and a missing object must still be noticed.
        return self._read(self._key(name), offset, None if size is None else offset + max(size, 1) - 1)[:size]

    def has_file(self, name: str) -> bool:
        try:
            self._read(self._file_key(name), 0, 0)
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

    @abstractmethod
    def _keys_in(self, prefix: str) -> Sequence[str]:
        """From one page of a listing, the keys of files and folders right under `prefix`. Others do no harm."""

    @abstractmethod
    def _read(self, key: str, first: int, last: int | None) -> bytes:
        """The bytes from `first` to `last`, both included, as far as the object has them."""

    def _strangers_can(self, read: Callable[[str], object]) -> bool:
        """Puts an empty object, and tries `read`, which has no credentials, on its key.

        Reading a bucket's policy takes rights that a writer seldom has, and each service has its own kinds.
        """
        self.put(name := probe_name(), [])
        try:
            read(self._key(name))
        except (AccessError, NotFoundError):
            return False
        finally:
            self.delete([name])
        return True

    def _key(self, name: str) -> str:
        return self._root + checked_name(name)

    def _file_key(self, name: str) -> str:
        return self._root + checked_file_name(name)

    def _names(self, keys: Iterable[str], prefix: str) -> list[str]:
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
        """Has the next call make a new one, unless another thread has seen to that."""
        pid = os.getpid()
        with self._locks[pid]:
            if self._clients.get(pid) is client:
                del self._clients[pid]


def _connect(proxy: str | None) -> urllib3.PoolManager:
    tls = ssl.create_default_context()
    tls.load_verify_locations(os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where())
    if not proxy:
        return urllib3.PoolManager(maxsize=16, ssl_context=tls)
    login = urllib3.make_headers(proxy_basic_auth=unquote(urllib3.util.parse_url(proxy).auth or "") or None)
    return urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=16, ssl_context=tls)


_pools: dict[str | None, PerProcess[urllib3.PoolManager]] = {}


def http_pool(address: str) -> urllib3.PoolManager:
    """For the requests that no client library makes. There is one for each proxy, and one for going without."""
    scheme, host = urlsplit(address)[:2]
    proxy = None if proxy_bypass(host) else getproxies().get(scheme) or getproxies().get("all")
    proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
    return _pools.setdefault(proxy, PerProcess(partial(_connect, proxy))).get()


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
        end = self.size if size is None or size < 0 else min(self.size, self._position + size)
        pieces = []
        while self._position < end:
            index = bisect_right(self._starts, self._position) - 1
            start = self._starts[index]
            pieces.append(self._parts[index][self._position - start : end - start])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def close(self) -> None:
        # A traceback can keep this object alive, and a view would stop the caller resizing its buffer.
        self._parts = []
        super().close()


def byte_range(first: int, last: int | None) -> str:
    return f"bytes={first}-{'' if last is None else last}"


def one_line(text: object) -> str:
    """Text from a server or a client library, made short and safe for a terminal."""
    printable = "".join(char if char.isprintable() else " " for char in redact(str(text))[:1000])
    return " ".join(printable.split())[:200].rstrip(".")


def says_full(detail: str) -> bool:
    return _FULL.search(detail) is not None


def full(url: str, detail: str) -> NoSpaceError:
    return NoSpaceError(f"{url} is out of space ({detail}); keep fewer steps there, or raise its quota")


def no_answer(url: str, error: BaseException) -> TransientError:
    while cause := error.__cause__ or error.__context__:
        error = cause  # The clients wrap the one telling line in several layers.
    detail = one_line(error) or type(error).__name__
    return TransientError(f"{url} did not answer ({detail}); check the network and the endpoint")


def refusal(url: str, status: int, detail: str, headers: Mapping[str, str], advice: str) -> CasckptError:
    """The error for an HTTP status. `advice` says what to do about a refusal that will not pass."""
    detail = one_line(f"{status} {detail}")
    if status == 507 or (status != 429 and says_full(detail)):
        return full(url, detail)
    if status in (408, 429) or (status >= 500 and status != 501):
        # The Hub gives the wait in its RateLimit header.
        wait = re.fullmatch(r"(\d{1,9})", headers.get("retry-after", "")) or (
            re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", "")) if status == 429 else None
        )
        return TransientError(f"{url} is busy or down ({detail}); try again later", float(wait[1]) if wait else None)
    return AccessError(f"{url} refused the request ({detail}); {advice}")


def file_size(path: str | os.PathLike[str]) -> int:
    """Also tells an unreadable file from a network fault, which the clients report as an OSError too."""
    try:
        with open(path, "rb") as file:
            return file.seek(0, os.SEEK_END)
    except OSError as error:
        raise CasckptError(f"cannot read {os.fspath(path)!r} to upload it: {error.strerror}") from error
