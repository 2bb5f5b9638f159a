"""Amazon S3 and the services that speak its protocol."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.session import get_session
from urllib3.exceptions import HTTPError

from casckpt._backends import cloud, s3_upload
from casckpt._backends.base import MOST_PEEKED, TEMPORARY_SUFFIX, Buffer
from casckpt._base.errors import AccessError, CasckptError, NotFoundError, TransientError

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import DeleteTypeDef, GetObjectRequestTypeDef

_KEYS_PER_DELETE = 1000
_FAST_UPLOAD = 12e6
"""Bytes a second for one put. Below it the link is likely to be full, and more connections would gain nothing."""
_CUT_SHORT = {"BadDigest", "IncompleteBody", "OperationAborted", "RequestTimeout"}
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    HTTPError,
    OSError,
)
# Each new session would otherwise parse the description of the service again, holding the GIL.
_loader = cache(create_loader)


class S3Backend(cloud.CloudBackend):
    most_reads, read_batch = cloud.MOST_REQUESTS, cloud.READ_BATCH
    put_threads = 5

    def __init__(self, url: str, bucket: str, root: str) -> None:
        super().__init__(url, root)
        self._bucket = bucket
        self._client = cloud.PerProcess(lambda: self._connect(attempts=1, sign_payload=False))
        # One failed part must not restart a file of many GB, and sending a part twice does no harm.
        self._file_client = cloud.PerProcess(lambda: self._connect(attempts=3, sign_payload=True))
        self._anonymous = cloud.PerProcess(lambda: self._connect(attempts=1, sign_payload=False, anonymous=True))
        self._fallback = cloud.AnonymousFallback(self._client, self._anonymous)
        self._is_link_fast = False
        self._can_put_in_parts: bool | None = None

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        key, size, began = self._key(name), sum(map(len, parts)), time.monotonic()
        is_large_pack = name.startswith("packs/") and size >= 2 * s3_upload.PART_SIZE
        with self._session() as client:
            if is_large_pack and self._is_link_fast and self._can_put_in_parts is None:
                self._can_put_in_parts = s3_upload.can_abort_uploads(client, self._bucket, key)
            if is_large_pack and self._is_link_fast and self._can_put_in_parts:
                self._put_in_parts(key, parts)
            else:
                s3_upload.put_whole(client, self._bucket, key, parts)
        if is_large_pack:
            self._is_link_fast = size > _FAST_UPLOAD * (time.monotonic() - began)

    def _put_in_parts(self, key: str, parts: Sequence[Buffer]) -> None:
        """After any failure, the caller's next attempt goes in one request, which every service understands."""
        try:
            with self._session() as client:
                s3_upload.put_in_parts(client, self._bucket, key, parts)
        except (AccessError, NotFoundError) as error:
            self._can_put_in_parts = False
            raise TransientError(str(error)) from error
        except TransientError:
            self._is_link_fast = False
            raise

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key = self._file_key(name)
        part_size = max(8 << 20, cloud.file_size(path) // 9000)  # An upload has at most 10,000 parts.
        with self._session(self._file_client) as client, open(path, "rb") as file:
            config = TransferConfig(multipart_chunksize=part_size)
            client.upload_fileobj(file, self._bucket, key, Config=config)

    def is_public(self) -> bool:
        return self._strangers_can(self._read_anonymously)

    def _read_anonymously(self, key: str) -> None:
        with self._session(self._anonymous) as client:
            client.get_object(Bucket=self._bucket, Key=key)["Body"].read()

    def file_version(self, name: str) -> str | None:
        with self._reading() as client:
            return client.head_object(Bucket=self._bucket, Key=self._file_key(name)).get("ETag")

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        request: GetObjectRequestTypeDef = {"Bucket": self._bucket, "Key": key}
        if (first, last) != (0, None):
            request["Range"] = cloud.byte_range(first, last)
        with self._reading() as client:
            try:
                reply = client.get_object(**request)
            except exceptions.ClientError as error:
                if _status(error) == 416:
                    return b""
                raise
            data = reply["Body"].read()
        return data if "ContentRange" in reply else data[first:]

    def list(self, prefix: str) -> list[str]:
        with self._reading() as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._root + prefix)
            keys = []
            for page in pages:
                if "IsTruncated" not in page:  # Any web page would otherwise pass for an empty bucket.
                    raise AccessError(f"{self.url} did not answer as S3 does; check AWS_ENDPOINT_URL")
                keys += [item["Key"] for item in page.get("Contents", ())]
        return self._names(keys, prefix)

    def _keys_in(self, prefix: str) -> Sequence[str]:
        with self._reading() as client:
            page = client.list_objects_v2(Bucket=self._bucket, Prefix=prefix, Delimiter="/", MaxKeys=MOST_PEEKED)
        folders = [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return folders + [item["Key"] for item in page.get("Contents", ())]

    def delete(self, names: Sequence[str]) -> None:
        keys = [self._key(name) for name in names]
        for name in names:
            if name.startswith("packs/") and name.endswith(TEMPORARY_SUFFIX):
                with suppress(AccessError), self._session() as client:  # Lacking this right must not stop a collector.
                    s3_upload.abort_uploads(client, self._bucket, self._key(name.removesuffix(TEMPORARY_SUFFIX)))
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            batch = keys[start : start + _KEYS_PER_DELETE]
            for key in self._delete_together(batch) if len(batch) > 1 else batch:
                with suppress(NotFoundError), self._session() as client:
                    client.delete_object(Bucket=self._bucket, Key=key)

    def _delete_together(self, keys: Sequence[str]) -> Sequence[str]:
        """Returns the keys that are left: some services lack this call, and it can fail key by key."""
        request: DeleteTypeDef = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        with self._session() as client:
            try:
                reply = client.delete_objects(Bucket=self._bucket, Delete=request)
            except exceptions.ClientError as error:
                if _status(error) in (400, 405, 501):
                    return keys
                raise
        failed = {failure.get("Key") for failure in reply.get("Errors", ())}
        return [key for key in keys if key in failed]

    def _connect(self, attempts: int, sign_payload: bool, anonymous: bool = False) -> "S3Client":
        core = get_session()
        core.register_component("data_loader", _loader(core.get_config_variable("data_path")))
        session = boto3.Session(botocore_session=core)
        if not anonymous and session.get_credentials() is None:
            raise cloud.NoCredentialsError(
                f"{self.url} needs credentials and none were found; "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            )
        config = Config(
            connect_timeout=cloud.TIMEOUT,  # Also governs sending.
            read_timeout=cloud.TIMEOUT,
            retries={"mode": "standard", "total_max_attempts": attempts},
            max_pool_connections=cloud.MOST_REQUESTS,
            signature_version=UNSIGNED if anonymous else None,
            # boto3's own checksums travel in trailers, which not every service understands.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            # `put` brings a checksum. Files have none, so there the signature covers the bytes.
            s3={"payload_signing_enabled": sign_payload},
        )
        return session.client("s3", config=config)

    @contextmanager
    def _reading(self) -> Iterator["S3Client"]:
        with self._explaining(), self._fallback.reader() as chosen, self._session(chosen) as client:
            yield client

    @contextmanager
    def _session(self, client: "cloud.PerProcess[S3Client] | None" = None) -> Iterator["S3Client"]:
        with self._explaining():
            yield (client or self._client).get()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except CasckptError:
            raise
        except exceptions.ClientError as error:
            raise self._refusal(error) from error
        except _NETWORK_ERRORS as error:
            raise cloud.no_answer(self.url, error) from error
        except Exception as error:  # A bad profile, endpoint or reply has no common type.
            raise AccessError(f"cannot use {self.url} ({cloud.one_line(error)}); check the AWS_* settings") from error

    def _refusal(self, error: exceptions.ClientError) -> CasckptError:
        code = error.response.get("Error", {}).get("Code", "")
        detail = f"{code}: {error.response.get('Error', {}).get('Message', '')}"
        if code == "NoSuchKey":
            return NotFoundError(f"{self.url} has no such object")
        if code == "NoSuchBucket":
            return AccessError(f"{self.url}: the bucket does not exist; create it, or check AWS_ENDPOINT_URL")
        if code in _CUT_SHORT or code.endswith("ChecksumMismatch"):
            return TransientError(f"{self.url} did not get the request whole ({code}); try again")
        headers = error.response["ResponseMetadata"].get("HTTPHeaders", {})
        advice = "check the AWS credentials, their rights on this bucket, and AWS_ENDPOINT_URL"
        return cloud.refusal(self.url, _status(error), detail, headers, advice)


def _status(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
