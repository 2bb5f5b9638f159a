"""A store of objects, such as Azure's, where a put is whole or absent by itself."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from fsspec.asyn import sync

from casckpt._backends import cloud, failures
from casckpt._backends.base import Buffer
from casckpt._backends.filesystems.backend import FileSystemBackend
from casckpt._backends.filesystems.connections import FileSystem
from casckpt._base.errors import AccessError, CasckptError


class ObjectStoreBackend(FileSystemBackend):
    """Puts each object straight under its name."""

    most_reads = 16
    _has_seen_bucket = False

    def _put(self, name: str, parts: Sequence[Buffer]) -> None:
        key, data = self._key(name), b"".join(parts)
        self._call(lambda fs: fs.pipe_file(key, data), len(data))

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key, size = self._file_key(name), cloud.file_size(path)
        self._call(lambda fs: fs.put_file(os.fspath(path), key), size)

    def file_version(self, name: str) -> str | None:
        key = self._file_key(name)
        facts = self._call(lambda fs: fs.info(key))
        return facts.get("etag") or facts.get("ETag")

    def _fetch(self, fs: FileSystem, key: str, first: int, end: int | None) -> bytes:
        try:
            return bytes(fs.cat_file(key, start=first or None, end=end))
        except Exception as error:
            if getattr(error, "status_code", None) == 416:  # The range starts after the object's end.
                return b""
            raise

    def list(self, prefix: str) -> list[str]:
        def find(fs: FileSystem) -> Sequence[str]:
            if not (keys := fs.find(self._root + prefix)):
                self._require_root(fs)
            return keys

        return self._names(self._call(find), prefix)

    def _require_root(self, fs: FileSystem) -> None:
        if not self._has_seen_bucket and (bucket := self._root.partition("/")[0]):  # In memory there are none.
            try:
                fs.info(bucket)
            except FileNotFoundError:
                raise self._no_bucket() from None
            except Exception as error:  # The right to its objects need not include the bucket's properties.
                if not isinstance(self._translate(error), AccessError):
                    raise
            self._has_seen_bucket = True

    def _no_bucket(self) -> AccessError:
        return AccessError(f"{self.url}: the container or bucket does not exist; create it, or check its name")


class AzureBackend(ObjectStoreBackend):
    """Azure Blob Storage through adlfs, with what only the client inside it can do."""

    def _connect(self) -> FileSystem:
        fs = super()._connect()
        with suppress(AttributeError):  # It would repeat a put under the same name, and wait a minute to give up.
            fs.service_client._config.retry_policy.total_retries = 0
        return fs

    def list(self, prefix: str) -> list[str]:
        # In one request. `find` takes up to four, and takes a missing container, or a web page, for an empty one.
        container, _, start = (self._root + prefix).partition("/")

        def require_azure(reply: Any) -> None:
            if reply.http_response.status_code == 200 and "x-ms-request-id" not in reply.http_response.headers:
                raise AccessError(f"{self.url} did not answer as Azure does; check the network and the endpoint")

        async def find(fs: FileSystem) -> Sequence[str]:
            client = fs.service_client.get_container_client(container)
            names = client.list_blob_names(name_starts_with=start, raw_response_hook=require_azure)
            return [f"{container}/{name}" async for name in names]

        return self._names(self._call(lambda fs: sync(fs.loop, find, fs)), prefix)

    def is_public(self) -> bool:
        return self._is_readable_by(self._read_anonymously)

    def _read_anonymously(self, key: str) -> None:
        def read(fs: FileSystem) -> None:
            account = fs.service_client.url.partition("?")[0].rstrip("/")
            reply = cloud.http_get(f"{account}/{quote(key)}", {})
            if reply.status != 200:
                raise failures.for_status(self.url, reply.status, "", reply.headers, "it is private")

        self._call(read)

    def _breaks_connection(self, error: BaseException) -> bool:
        return getattr(error, "status_code", None) in (401, 403)  # Otherwise the client reconnects by itself.

    def _translate(self, error: Exception) -> CasckptError:
        is_missing = getattr(error, "error_code", None) == "ContainerNotFound" or "No such container" in str(error)
        return self._no_bucket() if is_missing else super()._translate(error)
