"""Sends content to the Hub's storage. It gets a name only later, in a commit or a bucket's batch."""

import hashlib
import io
import time
from collections.abc import Iterator
from typing import Any

from huggingface_hub import constants

from casckpt._backends import cloud
from casckpt._backends.hub_client import HubClient
from casckpt._base.errors import AccessError, TransientError

try:
    import hf_xet
except ImportError:  # It is not built for every platform.
    hf_xet = None  # type: ignore[assignment]

_PIECE = 4 << 20
_LFS_HEADERS = {"Accept": "application/vnd.git-lfs+json", "Content-Type": "application/vnd.git-lfs+json"}


def _pieces(file: io.BufferedIOBase, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    for offset in range(start, end, _PIECE):
        yield file.read(min(_PIECE, end - offset))


def _xet_session() -> Any:
    config = hf_xet.XetConfig()
    if constants.HF_HUB_DISABLE_TELEMETRY and "telemetry.enabled" in dict(config.items()):
        config = config.with_config("telemetry.enabled", False)
    return hf_xet.XetSession(config=config)


class XetUploader:
    """hf_xet has its own timeouts and native threads. What it retries is nameless, so that is harmless."""

    def __init__(self, client: HubClient, token_address: str) -> None:
        self._client = client
        self._token_address = token_address
        self._session = cloud.PerProcess(_xet_session)
        self._grant: dict[str, Any] = {"exp": 0}

    def upload(self, file: io.BufferedIOBase, size: int, sha256: str | None = None) -> str:
        """Returns the content's Xet hash. A repo finds the content by `sha256` instead."""
        url = self._client.url
        if hf_xet is None:
            raise AccessError(f"writing to {url} needs hf_xet; run pip install hf_xet, or use a Hub repo")
        if self._grant["exp"] < time.time() + 120:
            self._grant = self._client.call("GET", self._token_address)
        grant, headers = self._grant, self._client.headers()
        try:
            with self._session.get().new_upload_commit(
                endpoint=grant["casUrl"],
                token=grant["accessToken"],
                token_expiry_unix_secs=grant["exp"],
                token_refresh_url=self._token_address,
                token_refresh_headers=headers,
            ) as upload:
                stream = upload.start_upload_stream(sha256=sha256 or hf_xet.SKIP_SHA256)
                for piece in _pieces(file, 0, size):
                    stream.write(piece)
                result = stream.finish()
        except Exception as error:
            self._grant = {"exp": 0}  # Asking for a new one shows a refusal for what it is.
            detail = cloud.one_line(error)
            raise (cloud.full(url, detail) if cloud.says_full(detail) else cloud.no_answer(url, error)) from error
        return result.xet_info.hash


class LfsUploader:
    """Large files of a repo: through Xet, or plain LFS where huggingface_hub would use that too."""

    def __init__(self, client: HubClient, branch: str, quoted_branch: str) -> None:
        self._client = client
        self._branch = branch
        self._xet = XetUploader(client, f"{client.api}/xet-write-token/{quoted_branch}")

    def upload(self, file: io.BufferedIOBase, size: int) -> str:
        """Returns the content's SHA-256, which LFS calls its oid."""
        digest = hashlib.sha256()
        for piece in _pieces(file, 0, size):
            digest.update(piece)
        oid = digest.hexdigest()
        if hf_xet is None or constants.HF_HUB_DISABLE_XET:
            self._upload_plain(file, size, oid)
        else:
            self._xet.upload(file, size, oid)
        return oid

    def _upload_plain(self, file: io.BufferedIOBase, size: int, oid: str) -> None:
        client, identity = self._client, {"oid": oid, "size": size}
        request = {
            "operation": "upload",
            "transfers": ["basic", "multipart"],
            "objects": [identity],
            "hash_algo": "sha256",
            "ref": {"name": self._branch},
        }
        reply = client.call("POST", f"{client.site}.git/info/lfs/objects/batch", json=request, headers=_LFS_HEADERS)
        (answer,) = reply["objects"]
        if error := answer.get("error"):
            raise cloud.refusal(client.url, error["code"], error["message"], {}, "check the Hub's limits")
        actions = answer.get("actions") or {}  # There are none if the Hub has this content already.
        if "upload" in actions:
            address, fields = actions["upload"]["href"], actions["upload"].get("header") or {}
            if "chunk_size" in fields:
                self._send_parts(address, fields, file, size, oid)
            else:
                self._send(address, file, 0, size)
        if "verify" in actions:
            client.request("POST", actions["verify"]["href"], json=identity)

    def _send_parts(self, address: str, fields: Any, file: io.BufferedIOBase, size: int, oid: str) -> None:
        step = int(fields["chunk_size"])
        targets = {int(key): target for key, target in fields.items() if key.isdigit()}
        parts = [
            {"partNumber": number, "etag": self._send(targets[number], file, start, min(start + step, size))}
            for number, start in enumerate(range(0, size, step), 1)
        ]
        self._client.request("POST", address, json={"oid": oid, "parts": parts}, headers=_LFS_HEADERS, with_token=False)

    def _send(self, address: str, file: io.BufferedIOBase, start: int, end: int) -> str | None:
        # The address is signed, and belongs to a storage service that must not see the token.
        reply = self._client.request(
            "PUT",
            address,
            content=_pieces(file, start, end),
            headers={"Content-Length": str(end - start)},
            with_token=False,
            accept=(400, 403),
        )
        if not reply.is_success:
            raise TransientError(f"{self._client.url}: an upload stalled or its address expired; try again")
        return reply.headers.get("etag")
