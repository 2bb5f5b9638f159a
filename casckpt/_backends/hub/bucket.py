"""A bucket on the Hugging Face Hub: no commits, and a delete frees its space at once."""

import os
from collections.abc import Sequence
from urllib.parse import quote

import huggingface_hub

from casckpt._backends.base import MOST_PEEKED, Buffer
from casckpt._backends.hub import calls
from casckpt._backends.hub.backend import BusyError, HubBackend, MissingRepoError
from casckpt._base.errors import UsageError


class HubBucketBackend(HubBackend):
    """Makes each put and delete as a request of its own."""

    def __init__(self, url: str, bucket: str, root: str) -> None:
        if "batch_bucket_files" not in dir(huggingface_hub):
            raise UsageError(
                f"{url} is a bucket, which huggingface_hub {huggingface_hub.__version__} does not know; "
                "run pip install 'huggingface_hub>=1.27', or use a repo: hf://datasets/OWNER/NAME"
            )
        super().__init__(url, root, "bucket", bucket)

    def create(self, *, own: bool = False) -> None:
        try:
            self.call(calls.is_private)
        except MissingRepoError:
            self._create_private()

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        self._upload(calls.add_to_bucket, self._key(name), parts)

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        self._upload(calls.add_to_bucket, self._file_key(name), path)

    def file_version(self, name: str) -> str | None:
        return self.call(calls.hash_in_bucket, self._file_key(name))

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        return self.download(quote(key), first, last)

    def list(self, prefix: str) -> list[str]:
        return self._names(self.call(calls.list_bucket, (self._root + prefix).rstrip("/")), prefix)

    def _keys_in(self, prefix: str) -> Sequence[str]:
        return self.call(calls.bucket_entries, prefix.rstrip("/"), MOST_PEEKED)

    def delete(self, names: Sequence[str]) -> None:
        keys: Sequence[str] = [self._key(name) for name in names]
        while keys:
            try:
                return self.call(calls.delete_from_bucket, keys)
            except BusyError:  # Deleting what is already gone may count as a failure there, but not here.
                left = self.call(calls.found_in_bucket, keys)
                if len(left) == len(keys):
                    raise
                keys = left
