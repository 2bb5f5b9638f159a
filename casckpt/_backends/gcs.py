"""Google Cloud Storage, with application default credentials."""

import os
from collections.abc import Sequence
from typing import Any

import google.auth
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.cloud.storage import Blob, Bucket, Client
from google.cloud.storage.retry import DEFAULT_RETRY

from casckpt._backends import cloud, failures
from casckpt._backends.base import MOST_PEEKED, Buffer
from casckpt._backends.login import Login, NoCredentialsError, RejectedCredentialsError
from casckpt._backends.options import known_options
from casckpt._base.errors import AccessError, CasckptError, TransientError

_LOG_IN = "run gcloud auth application-default login, or set GOOGLE_APPLICATION_CREDENTIALS"
_FILE_PIECE = 32 << 20


class GcsBackend(cloud.CloudBackend):
    """A prefix in a bucket, through google-cloud-storage."""

    most_reads = cloud.MOST_REQUESTS
    read_batch = cloud.READ_BATCH

    def __init__(self, url: str, bucket: str, root: str) -> None:
        super().__init__(url, root)
        self._name = bucket
        self._options = known_options(url, {"token": "token", "project": "project"}, "token and project")
        self._login = Login(self._connect, self._translating_errors)

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        key = self._key(name)
        with self._login.signed() as bucket, cloud.PartsReader(parts) as body:
            # Told of a small size, the client would draw a MIME boundary from `random`, which training draws from.
            bucket.blob(key).upload_from_file(body, size=None, checksum="crc32c", **_one_attempt())

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key, size = self._file_key(name), cloud.file_size(path)
        # One failed piece must not restart a file of many GB, and sending a piece twice does no harm.
        retry = DEFAULT_RETRY.with_timeout(cloud.TIMEOUT) if size > _FILE_PIECE else None
        with self._login.signed() as bucket, open(path, "rb") as file:
            blob = bucket.blob(key, chunk_size=_FILE_PIECE)
            blob.upload_from_file(file, size=size, checksum="crc32c", timeout=cloud.TIMEOUT, retry=retry)

    def is_public(self) -> bool:
        # An emulator has no accounts, so it takes everyone for the owner.
        return not os.environ.get("STORAGE_EMULATOR_HOST") and self._is_readable_by(self._read_anonymously)

    def _read_anonymously(self, key: str) -> None:
        with self._login.anonymous() as bucket:
            bucket.blob(key).download_as_bytes(raw_download=True, checksum=None, **_one_attempt())

    def file_version(self, name: str) -> str | None:
        with self._login.reading() as bucket:
            blob = bucket.get_blob(self._file_key(name), **_one_attempt())
            return str(blob.generation) if blob and blob.generation else None

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        with self._login.reading() as bucket:
            try:
                return bucket.blob(key).download_as_bytes(
                    start=first, end=last, raw_download=True, checksum=None, **_one_attempt()
                )
            except exceptions.RequestRangeNotSatisfiable:
                return b""
            except exceptions.NotFound:
                self._require_bucket(bucket)
                raise self._no_object() from None

    def list(self, prefix: str) -> list[str]:
        with self._login.reading() as bucket:
            blobs = bucket.list_blobs(prefix=self._root + prefix, fields="items(name),nextPageToken", **_one_attempt())
            return self._names((blob.name for blob in blobs), prefix)

    def _keys_in(self, prefix: str) -> Sequence[str]:
        with self._login.reading() as bucket:
            page = next(
                bucket.list_blobs(prefix=prefix, delimiter="/", max_results=MOST_PEEKED, **_one_attempt()).pages
            )
            return [*page.prefixes, *(blob.name for blob in page)]

    def delete(self, names: Sequence[str]) -> None:
        missing: set[Blob] = set()
        keys = [self._key(name) for name in names]
        with self._login.signed() as bucket:
            bucket.delete_blobs(keys, on_error=missing.add, **_one_attempt())
            if missing:
                self._require_bucket(bucket)

    def _require_bucket(self, bucket: Bucket) -> None:
        """Raises if the bucket is missing, which gets the same 404 as an object. A listing takes no further right."""
        next(bucket.list_blobs(prefix=f"{self._root}format/", max_results=1, **_one_attempt()), None)

    def _connect(self, anonymous: bool) -> Bucket:
        token = self._options.get("token", "google_default")
        if anonymous or token == "anon":
            client = Client.create_anonymous_client()
        else:
            client = Client(project=self._options.get("project"), credentials=_credentials(token))
        # By default it keeps ten connections, and makes the others anew.
        for adapter in client._http.adapters.values():
            adapter.poolmanager.connection_pool_kw["maxsize"] = cloud.MOST_REQUESTS
        return client.bucket(self._name)

    def _translate(self, error: Exception) -> CasckptError:
        if isinstance(error, exceptions.GoogleAPICallError):
            return self._translate_reply(error)
        if isinstance(error, auth_exceptions.DefaultCredentialsError):  # Also an anonymous client's answer to a 401.
            return NoCredentialsError(f"{self.url} needs credentials and no usable ones were found; {_LOG_IN}")
        is_outage = isinstance(error.__cause__, auth_exceptions.TransportError)
        if isinstance(error, auth_exceptions.RefreshError) and not error.retryable and not is_outage:
            detail = failures.one_line(error)
            return RejectedCredentialsError(f"{self.url}: the credentials failed ({detail}); {_LOG_IN}")
        return failures.no_answer(self.url, error)

    def _translate_reply(self, error: exceptions.GoogleAPICallError) -> CasckptError:
        status = int(error.code or 500)
        if status == 410 or (status == 404 and "upload_id=" in str(getattr(error.response, "url", ""))):
            return TransientError(f"{self.url} has dropped an upload ({status}); start it again")
        if status == 404:
            return AccessError(f"{self.url}: the bucket does not exist; create it, or check its name")
        advice = "check the account's rights on this bucket, and on a GCE machine its access scopes"
        detail = getattr(error.response, "text", "") or error.message
        refusal = failures.for_status(self.url, status, detail, getattr(error.response, "headers", {}), advice)
        return RejectedCredentialsError(str(refusal)) if status == 401 else refusal


def _credentials(token: Any) -> Any:
    """Returns the credentials for the option `token`, as gcsfs takes it: a key file, its contents, or credentials."""
    if token == "google_default":
        return None
    if isinstance(token, str | os.PathLike):
        return google.auth.load_credentials_from_file(os.fspath(token))[0]
    return google.auth.load_credentials_from_dict(token)[0] if isinstance(token, dict) else token


def _one_attempt() -> dict[str, float | None]:
    return {"timeout": cloud.TIMEOUT, "retry": None}
