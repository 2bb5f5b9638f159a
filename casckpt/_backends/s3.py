"""Amazon S3 and the services that speak its protocol."""

import base64
import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.session import get_session
from urllib3.exceptions import HTTPError

from casckpt._backends import cloud
from casckpt._backends.base import MOST_PEEKED, Buffer
from casckpt._base.errors import AccessError, CasckptError, NotFoundError, TransientError

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import DeleteTypeDef, GetObjectRequestTypeDef, PutObjectRequestTypeDef

_KEYS_PER_DELETE = 1000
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
    def __init__(self, url: str, bucket: str, root: str) -> None:
        super().__init__(url, root)
        self._bucket = bucket
        self._client = cloud.PerProcess(lambda: self._connect(attempts=1, sign_payload=False))
        # One failed part must not restart a file of many GB, and sending a part twice does no harm.
        self._file_client = cloud.PerProcess(lambda: self._connect(attempts=3, sign_payload=True))
        self._anonymous = cloud.PerProcess(lambda: self._connect(attempts=1, sign_payload=False, anonymous=True))
        self._fallback = cloud.AnonymousFallback(self._client, self._anonymous)

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        key = self._key(name)
        with self._session() as client, cloud.PartsReader(parts) as body:
            request: PutObjectRequestTypeDef = {"Bucket": self._bucket, "Key": key}
            if body.size:  # With a body boto3 asks for "100 Continue", which servers mishandle when it is empty.
                request["Body"] = body
                _add_checksum(request, client.meta.endpoint_url, parts)
            client.put_object(**request)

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
            max_pool_connections=32,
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


def _add_checksum(request: "PutObjectRequestTypeDef", endpoint: str, parts: Sequence[Buffer]) -> None:
    """CRC32 is several times faster, but only MD5 is understood by every hosted service."""
    address = urlsplit(endpoint)
    if address.scheme == "http" or (address.hostname or "").endswith(".amazonaws.com"):
        crc = 0
        for part in parts:
            crc = zlib.crc32(part, crc)
        request["ChecksumCRC32"] = base64.b64encode(crc.to_bytes(4, "big")).decode()
    else:
        md5 = hashlib.md5(usedforsecurity=False)
        for part in parts:
            md5.update(part)
        request["ContentMD5"] = base64.b64encode(md5.digest()).decode()
