"""S3's two ways to put an object: in one request, or in parts over several connections.

The parts of an upload that never ends take space, and no listing of objects shows them. So an empty `KEY.tmp` stands
for them meanwhile, as a temporary file does in a folder, and whoever deletes that aborts the upload.
"""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from botocore.exceptions import ClientError

from casckpt._backends.base import TEMPORARY_SUFFIX, Buffer
from casckpt._backends.cloud import PartsReader
from casckpt._backends.window import at_once

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

PART_SIZE = 5 << 20
"""The least that S3 takes."""
_PARTS_AT_A_TIME = 8


def put_whole(client: "S3Client", bucket: str, key: str, buffers: Sequence[Buffer]) -> None:
    """Puts an object in one request, with a checksum that the server tests."""
    with PartsReader(buffers) as body:
        # With a body boto3 asks for "100 Continue", which servers mishandle when it is empty.
        content = {"Body": body, **_checksum(client, buffers)} if body.size else {}
        client.put_object(Bucket=bucket, Key=key, **content)


def put_in_parts(client: "S3Client", bucket: str, key: str, buffers: Sequence[Buffer]) -> None:
    """Puts an object as a multipart upload. If that fails, `KEY.tmp` stays, and a collector clears up."""

    def send(numbered: tuple[int, list[memoryview]]) -> Any:
        number, views = numbered
        checksum = _checksum(client, views)
        with PartsReader(views) as body:
            reply = client.upload_part(**upload, PartNumber=number, Body=body, **checksum)
        checksum.pop("ContentMD5", None)  # The ETag stands for it.
        return {"PartNumber": number, "ETag": reply["ETag"], **checksum}

    put_whole(client, bucket, key + TEMPORARY_SUFFIX, [])
    algorithm: dict[str, Any] = {"ChecksumAlgorithm": "CRC32"} if _takes_crc32(client) else {}
    upload_id = client.create_multipart_upload(Bucket=bucket, Key=key, **algorithm)["UploadId"]
    upload: dict[str, Any] = {"Bucket": bucket, "Key": key, "UploadId": upload_id}
    with PartsReader(buffers) as whole:
        pieces = (whole.read_views(PART_SIZE) for _ in range(0, whole.size, PART_SIZE))
        parts = at_once(send, enumerate(pieces, 1), _PARTS_AT_A_TIME)
    client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    client.delete_object(Bucket=bucket, Key=key + TEMPORARY_SUFFIX)


def abort_uploads(client: "S3Client", bucket: str, key: str) -> None:
    """Frees the parts of every unfinished upload to `key`."""
    for upload in client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", ()):
        with suppress(client.exceptions.NoSuchUpload):
            client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])


def can_abort_uploads(client: "S3Client", bucket: str, key: str) -> bool:
    """Returns whether this user could clear up after `put_in_parts`. The right to write is not enough."""
    try:
        abort_uploads(client, bucket, key)
        with suppress(client.exceptions.NoSuchUpload):
            client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId="none")
    except ClientError:
        return False
    return True


def _takes_crc32(client: "S3Client") -> bool:
    """Returns whether the service is known to check CRC32. It is several times faster than MD5, which all check."""
    address = urlsplit(client.meta.endpoint_url)
    return address.scheme == "http" or (address.hostname or "").endswith(".amazonaws.com")


def _checksum(client: "S3Client", buffers: Sequence[Buffer]) -> dict[str, Any]:
    if _takes_crc32(client):
        crc = 0
        for buffer in buffers:
            crc = zlib.crc32(buffer, crc)
        return {"ChecksumCRC32": base64.b64encode(crc.to_bytes(4, "big")).decode()}
    md5 = hashlib.md5(usedforsecurity=False)
    for buffer in buffers:
        md5.update(buffer)
    return {"ContentMD5": base64.b64encode(md5.digest()).decode()}
