"""A bucket on the Hugging Face Hub: no commits, and a delete frees its space at once."""

import io
import os
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from casckpt._backends import cloud
from casckpt._backends.base import Buffer
from casckpt._backends.hub_client import HubClient, MissingRepoError
from casckpt._backends.hub_upload import XetUploader
from casckpt._base.errors import CasckptError, TransientError

_PATHS_PER_BATCH = 1000


class HubBucketBackend(cloud.CloudBackend):
    def __init__(self, url: str, bucket: str, root: str) -> None:
        super().__init__(url, root)
        self._client = HubClient(url, "bucket", bucket)
        self._token_address = f"{self._client.api}/xet-write-token"
        self._uploader = XetUploader(self._client, self._token_address)

    def create(self) -> None:
        try:
            self._client.call("GET", self._client.api)
        except MissingRepoError:
            self._client.create(self._client.api, {})

    def check_writable(self) -> None:
        self._client.call("GET", self._token_address)

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        with cloud.PartsReader(parts) as body:
            self._add(self._key(name), body, body.size)

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key, size = self._file_key(name), cloud.file_size(path)
        with open(path, "rb") as file:
            self._add(key, file, size)

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        return self._client.read(f"{self._client.site}/resolve/{quote(key)}", first, last)

    def list(self, prefix: str) -> list[str]:
        folder = quote((self._root + prefix).rstrip("/"), safe="")
        items = self._client.pages(f"{self._client.api}/tree/{folder}?recursive=true")
        return self._names((item["path"] for item in items if item["type"] == "file"), prefix)

    def delete(self, names: Sequence[str]) -> None:
        keys = [self._key(name) for name in names]
        for start in range(0, len(keys), _PATHS_PER_BATCH):
            batch = keys[start : start + _PATHS_PER_BATCH]
            failure = self._apply([{"type": "deleteFile", "path": key} for key in batch])
            # Deleting what is already gone may count as a failure there, but not here.
            if failure and self._client.call("POST", f"{self._client.api}/paths-info", json={"paths": batch}):
                raise failure

    def _add(self, key: str, file: io.BufferedIOBase, size: int) -> None:
        xet_hash = self._uploader.upload(file, size)
        change = {"type": "addFile", "path": key, "xetHash": xet_hash, "mtime": int(time.time() * 1000)}
        if failure := self._apply([change]):
            raise failure

    def _apply(self, changes: Sequence[Any]) -> CasckptError | None:
        """A batch can fail in part, inside a reply that says 200."""
        reply = self._client.post_lines(f"{self._client.api}/batch", changes, accept=(422,))
        failed = self._client.parse(reply).get("failed")
        if not failed:
            return None if reply.is_success else self._client.refusal(reply)
        detail = cloud.one_line(failed[0].get("error"))
        if cloud.says_full(detail):
            return cloud.full(self.url, detail)
        return TransientError(f"{self.url} did not take a change ({detail}); try again")
