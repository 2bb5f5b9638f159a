"""Amazon S3 and the services that speak its protocol."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.session import get_session
from urllib3.exceptions import HTTPError

from casckpt._backends import cloud, failures, s3_upload
from casckpt._backends.base import MOST_PEEKED, TEMPORARY_SUFFIX, Buffer
from casckpt._backends.login import Login, NoCredentialsError, RejectedCredentialsError
from casckpt._backends.options import known_options
from casckpt._base.clock import clock
from casckpt._base.errors import AccessError, CasckptError, NotFoundError, TransientError, UsageError

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import DeleteTypeDef, GetObjectRequestTypeDef

_KEYS_PER_DELETE = 1000
_FAST_UPLOAD = 12e6
"""Bytes a second for one put. Below it the link is likely to be full, and more connections would gain nothing."""
_CUT_SHORT = {"BadDigest", "IncompleteBody", "OperationAborted", "RequestTimeout"}
_REJECTED = re.compile(r"Expired|Token|InvalidAccessKeyId|SignatureDoesNotMatch|Unauthorized")
_SESSION = ("profile_name", "aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_CLIENT = ("endpoint_url", "region_name", "verify")
_ENCRYPTION = ("ServerSideEncryption", "SSEKMSKeyId", "SSEKMSEncryptionContext", "BucketKeyEnabled")
# Both boto3's names and those of s3fs, which pandas passes on.
_OPTIONS = {name.lower().replace("_", ""): name for name in (*_SESSION, *_CLIENT, *_ENCRYPTION, "anon")}
_OPTIONS |= dict(zip(("profile", "key", "secret", "token"), _SESSION, strict=True), region="region_name")
_TAKES = "endpoint_url, profile, region, key, secret, token, anon, verify, ServerSideEncryption and SSEKMSKeyId"
_CONNECTION_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
# Each new session would otherwise parse the description of the service again, holding the GIL.
_loader = cache(create_loader)


class S3Backend(cloud.CloudBackend):
    """A prefix in a bucket, through boto3."""

    most_reads = cloud.MOST_REQUESTS
    read_batch = cloud.READ_BATCH
    put_threads = 5

    def __init__(self, url: str, bucket: str, root: str, profile: str | None) -> None:
        super().__init__(url, root)
        self._bucket = bucket
        self._options = known_options(url, _OPTIONS, _TAKES)
        if profile and self._options.setdefault("profile_name", profile) != profile:
            raise UsageError(f"{url} has one profile in its URL and another in storage_options; drop one")
        self._encryption = {name: self._options[name] for name in _ENCRYPTION if name in self._options}
        if "SSEKMSKeyId" in self._encryption:
            self._encryption.setdefault("ServerSideEncryption", "aws:kms")
        self._login = Login(partial(self._connect, attempts=1, sign_payload=False), self._translating_errors)
        # One failed part must not restart a file of many GB, and sending a part twice does no harm.
        self._login_for_files = Login(partial(self._connect, attempts=3, sign_payload=True), self._translating_errors)
        self._is_link_fast = False
        self._can_put_in_parts: bool | None = None
        self._settings_hint = "AWS_ENDPOINT_URL and the other AWS_* settings"
        if self._options:
            self._settings_hint = "storage_options and the profile"

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        key = self._key(name)
        size = sum(map(len, parts))
        began = clock.monotonic()
        is_large_pack = name.startswith("packs/") and size >= 2 * s3_upload.PART_SIZE
        if is_large_pack and self._is_link_fast and self._may_put_in_parts(key):
            self._put_in_parts(key, parts)
        else:
            with self._login.signed() as client:
                s3_upload.put_whole(client, self._bucket, key, parts)
        if is_large_pack:
            self._is_link_fast = size > _FAST_UPLOAD * (clock.monotonic() - began)

    def _may_put_in_parts(self, key: str) -> bool:
        if self._can_put_in_parts is None:
            with self._login.signed() as client:
                self._can_put_in_parts = s3_upload.can_abort_uploads(client, self._bucket, key)
        return self._can_put_in_parts

    def _put_in_parts(self, key: str, parts: Sequence[Buffer]) -> None:
        """Puts a pack in parts. After any failure the next attempt goes whole, which every service understands."""
        try:
            with self._login.signed() as client:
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
        with self._login_for_files.signed() as client, open(path, "rb") as file:
            client.upload_fileobj(file, self._bucket, key, Config=TransferConfig(multipart_chunksize=part_size))

    def is_public(self) -> bool:
        return self._is_readable_by(self._read_anonymously)

    def _read_anonymously(self, key: str) -> None:
        with self._login.anonymous() as client:
            client.get_object(Bucket=self._bucket, Key=key)["Body"].read()

    def file_version(self, name: str) -> str | None:
        with self._login.reading() as client:
            return client.head_object(Bucket=self._bucket, Key=self._file_key(name)).get("ETag")

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        request: GetObjectRequestTypeDef = {"Bucket": self._bucket, "Key": key}
        if (first, last) != (0, None):
            request["Range"] = cloud.byte_range(first, last)
        with self._login.reading() as client:
            try:
                reply = client.get_object(**request)
            except exceptions.ClientError as error:
                if _status(error) == 416:
                    return b""
                raise
            data = reply["Body"].read()
        return data if "ContentRange" in reply else data[first:]

    def list(self, prefix: str) -> list[str]:
        with self._login.reading() as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._root + prefix)
            keys = []
            for page in pages:
                if "IsTruncated" not in page:  # Any web page would otherwise pass for an empty bucket.
                    raise AccessError(f"{self.url} did not answer as S3 does; check {self._settings_hint}")
                keys += [item["Key"] for item in page.get("Contents", ())]
        return self._names(keys, prefix)

    def _keys_in(self, prefix: str) -> Sequence[str]:
        with self._login.reading() as client:
            page = client.list_objects_v2(Bucket=self._bucket, Prefix=prefix, Delimiter="/", MaxKeys=MOST_PEEKED)
        folders = [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return folders + [item["Key"] for item in page.get("Contents", ())]

    def delete(self, names: Sequence[str]) -> None:
        keys = [self._key(name) for name in names]
        for name in names:
            if name.startswith("packs/") and name.endswith(TEMPORARY_SUFFIX):
                # Lacking this right must not stop a collector.
                with suppress(AccessError), self._login.signed() as client:
                    s3_upload.abort_uploads(client, self._bucket, self._key(name.removesuffix(TEMPORARY_SUFFIX)))
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            batch: Sequence[str] = keys[start : start + _KEYS_PER_DELETE]
            if len(batch) > 1:
                batch = self._delete_together(batch)
            for key in batch:
                with suppress(NotFoundError), self._login.signed() as client:
                    client.delete_object(Bucket=self._bucket, Key=key)

    def _delete_together(self, keys: Sequence[str]) -> Sequence[str]:
        """Deletes in one request, and returns the keys that are left. Some services lack it, and any key can fail."""
        request: DeleteTypeDef = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        with self._login.signed() as client:
            try:
                reply = client.delete_objects(Bucket=self._bucket, Delete=request)
            except exceptions.ClientError as error:
                if _status(error) in (400, 405, 501):
                    return keys
                raise
        failed = {failure.get("Key") for failure in reply.get("Errors", ())}
        return [key for key in keys if key in failed]

    def _connect(self, anonymous: bool, *, attempts: int, sign_payload: bool) -> "S3Client":
        options = self._options
        core = get_session()
        core.register_component("data_loader", _loader(core.get_config_variable("data_path")))
        session = boto3.Session(botocore_session=core, **{name: options[name] for name in _SESSION if name in options})
        if not anonymous and (options.get("anon") or session.get_credentials() is None):
            raise NoCredentialsError(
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
        place = _place_in_profile(core) if "profile_name" in options else {}
        place |= {name: options[name] for name in _CLIENT if name in options}
        client = session.client("s3", config=config, **place)
        if self._encryption:
            for call in ("PutObject", "CreateMultipartUpload"):
                client.meta.events.register(f"provide-client-params.s3.{call}", self._ask_for_encryption)
            client.meta.events.register("after-call.s3.PutObject", self._require_encryption)
        return client

    def _ask_for_encryption(self, params: dict[str, Any], **_: object) -> None:
        params.update(self._encryption)

    def _require_encryption(self, http_response: Any, parsed: dict[str, Any], **_: object) -> None:
        """Refuses a reply that does not confirm the encryption. Some services ignore what they do not know."""
        if http_response.status_code == 200 and not parsed.get("ServerSideEncryption"):
            raise UsageError(f"{self.url} does not confirm the server-side encryption that was asked for; drop it")

    def _translate(self, error: Exception) -> CasckptError:
        if isinstance(error, exceptions.ClientError):
            return self._translate_reply(error)
        if isinstance(error, (*_CONNECTION_ERRORS, HTTPError, OSError)):
            return failures.no_answer(self.url, error)
        # A bad profile, endpoint or reply has no common type. The source of a role's credentials may only be busy.
        kind = TransientError if isinstance(error, exceptions.CredentialRetrievalError) else AccessError
        return kind(f"cannot use {self.url} ({failures.one_line(error)}); check {self._settings_hint}")

    def _translate_reply(self, error: exceptions.ClientError) -> CasckptError:
        code = error.response.get("Error", {}).get("Code", "")
        detail = f"{code}: {error.response.get('Error', {}).get('Message', '')}"
        if code == "NoSuchKey":
            return self._no_object()
        if code == "NoSuchBucket":
            return AccessError(f"{self.url}: the bucket does not exist; create it, or check {self._settings_hint}")
        if code in _CUT_SHORT or code.endswith("ChecksumMismatch"):
            return TransientError(f"{self.url} did not get the request whole ({code}); try again")
        headers = error.response["ResponseMetadata"].get("HTTPHeaders", {})
        advice = f"check the credentials, their rights on this bucket, and {self._settings_hint}"
        refusal = failures.for_status(self.url, _status(error), detail, headers, advice)
        is_rejection = isinstance(refusal, AccessError) and _REJECTED.search(code)
        return RejectedCredentialsError(str(refusal)) if is_rejection else refusal


def _place_in_profile(session: Any) -> dict[str, Any]:
    """Returns a named profile's endpoint and region. boto3 prefers the environment's, which are another service's."""
    profile = session.get_scoped_config()
    for_s3 = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    return {"endpoint_url": (profile | for_s3).get("endpoint_url"), "region_name": profile.get("region")}


def _status(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
