"""A bucket on the Hugging Face Hub: no commits, and a delete frees its space at once."""

import os
from collections.abc import Sequence
from urllib.parse import quote

import huggingface_hub

from casckpt._backends import cloud
from casckpt._backends.base import MOST_PEEKED, Buffer
from casckpt._backends.hub import calls
from casckpt._backends.hub.client import BusyError, HubClient, MissingRepoError
from casckpt._base.errors import UsageError


class HubBucketBackend(cloud.CloudBackend):
    def __init__(self, url: str, bucket: str, root: str) -> None:
        if "batch_bucket_files" not in dir(huggingface_hub):
            raise UsageError(
                f"{url} is a bucket, which huggingface_hub {huggingface_hub.__version__} does not know; "
                "run pip install 'huggingface_hub>=1.27', or use a repo: hf://datasets/OWNER/NAME"
            )
        super().__init__(url, root)
        self._client = HubClient(url, "bucket", bucket)

    def create(self, *, own: bool = False) -> None:
        try:
            self._client.call(calls.is_private)
        except MissingRepoError:
            self._client.create()

    def check_writable(self) -> None:
        self._client.check_writable()

    def rest_owed(self) -> float:
        return self._client.rest_owed()

    def is_public(self) -> bool:
        return not self._client.call(calls.is_private)

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        self._client.upload(calls.add_to_bucket, self._key(name), parts)

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        self._client.upload(calls.add_to_bucket, self._file_key(name), path)

    def file_version(self, name: str) -> str | None:
        return self._client.call(calls.hash_in_bucket, self._file_key(name))

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        return self._client.read(quote(key), first, last)

    def list(self, prefix: str) -> list[str]:
        return self._names(self._client.call(calls.list_bucket, (self._root + prefix).rstrip("/")), prefix)

    def _keys_in(self, prefix: str) -> Sequence[str]:
        return self._client.call(calls.bucket_entries, prefix.rstrip("/"), MOST_PEEKED)

    def delete(self, names: Sequence[str]) -> None:
        keys: Sequence[str] = [self._key(name) for name in names]
        while keys:
            try:
                return self._client.call(calls.delete_from_bucket, keys)
            except BusyError:  # Deleting what is already gone may count as a failure there, but not here.
                asked, keys = keys, self._client.call(calls.found_in_bucket, keys)
                if len(keys) == len(asked):
                    raise
