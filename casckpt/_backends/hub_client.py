"""Requests to the Hugging Face Hub.

They go through huggingface_hub's session, with its token and proxy settings, but not through `HfApi`: its
calls take no timeout, retry by themselves, use thread pools and draw progress bars, and what can be
switched off there is switched off for the whole process.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from huggingface_hub import constants, get_session
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers

from casckpt._backends import cloud
from casckpt._base.errors import AccessError, CasckptError, ConflictError, NotFoundError, TransientError

_SET_TOKEN = "set HF_TOKEN to a token with write access, or run hf auth login"


class MissingRepoError(AccessError):
    """The repo or bucket does not exist, or is hidden from this user: the Hub does not say which."""


class MissingBranchError(AccessError):
    pass


class HubClient:
    """One repo or bucket. `kind` is "model", "dataset" or "bucket"."""

    def __init__(self, url: str, kind: str, repo: str) -> None:
        self.url = url
        self.endpoint = os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")
        self.api = f"{self.endpoint}/api/{kind}s/{repo}"
        self.site = f"{self.endpoint}/{repo}" if kind == "model" else f"{self.endpoint}/{kind}s/{repo}"
        self._noun = "bucket" if kind == "bucket" else f"{kind} repo"

    def request(
        self,
        method: str,
        address: str,
        *,
        accept: Collection[int] = (),
        headers: dict[str, str] | None = None,
        with_token: bool = True,
        **options: Any,
    ) -> Any:
        """One attempt. A status other than 2xx raises, unless it is in `accept`."""
        headers = {**(self.headers() if with_token else {}), **(headers or {})}
        try:
            reply = get_session().request(
                method, address, headers=headers, timeout=cloud.TIMEOUT, follow_redirects=True, **options
            )
        except OfflineModeIsEnabled as error:
            raise AccessError(f"{self.url} cannot be reached in offline mode; unset HF_HUB_OFFLINE") from error
        except Exception as error:  # The types differ between huggingface_hub 1 and 2.
            raise cloud.no_answer(self.url, error) from error
        if reply.is_success or reply.status_code in accept:
            return reply
        raise self.refusal(reply)

    def headers(self) -> dict[str, str]:
        try:
            headers = build_hf_headers(library_name="casckpt")
        except Exception as error:
            raise AccessError(f"{self.url}: no token ({cloud.one_line(error)}); {_SET_TOKEN}") from error
        token = headers.get("authorization", "")
        if not (token.isascii() and token.isprintable()):  # The HTTP library's complaint would quote it.
            raise AccessError(f"{self.url}: the token has stray characters; {_SET_TOKEN}")
        return headers

    def call(self, method: str, address: str, **options: Any) -> Any:
        return self.parse(self.request(method, address, **options))

    def parse(self, reply: Any) -> Any:
        try:
            return reply.json()
        except ValueError as error:
            raise TransientError(f"{self.url} did not answer as the Hub does; check HF_ENDPOINT") from error

    def post_lines(self, address: str, lines: Iterable[object], accept: Collection[int] = ()) -> Any:
        content = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        headers = {"Content-Type": "application/x-ndjson"}
        return self.request("POST", address, content=content, headers=headers, accept=accept)

    def pages(self, address: str) -> Iterator[Any]:
        """The items of a listing. A folder that is not there has none."""
        try:
            reply = self.request("GET", address)
        except NotFoundError:
            return
        yield from self.parse(reply)
        while "next" in reply.links:
            try:
                reply = self.request("GET", reply.links["next"]["url"])
            except NotFoundError as error:
                raise TransientError(f"{self.url} changed while it was listed; try again") from error
            yield from self.parse(reply)

    def read(self, address: str, first: int, last: int | None) -> bytes:
        """A range of a file. The Hub rations these apart from API calls, and more generously."""
        headers = {"Accept-Encoding": "identity"}
        if (first, last) != (0, None):
            headers["Range"] = cloud.byte_range(first, last)
        reply = self.request("GET", address, headers=headers, accept=(404, 416))
        if reply.status_code == 404:
            if "x-error-code" in reply.headers:
                raise self.refusal(reply)
            self.call("GET", self.api)  # A bare 404 does not say whether the file is all that is missing.
            raise NotFoundError(f"{self.url} has no such object")
        if reply.status_code == 416:
            return b""
        return reply.content if reply.status_code == 206 else reply.content[first:]

    def create(self, address: str, fields: dict[str, str]) -> None:
        """Makes the repo or bucket, private."""
        reply = self.request("POST", address, json={**fields, "visibility": "private"}, accept=(401, 403, 409))
        if reply.status_code in (401, 403):
            if "authorization" not in reply.request.headers:
                raise self.refusal(reply)
            raise AccessError(
                f"{self.url}: this token can neither see nor create the {self._noun} "
                f"({cloud.one_line(_detail(reply))}); check the owner's name, or {_SET_TOKEN}"
            )
        if not self.call("GET", self.api).get("private") and reply.is_success:
            raise AccessError(f"{self.url} was created, but not private; change that in its settings")

    def refusal(self, reply: Any) -> CasckptError:
        status, code = reply.status_code, reply.headers.get("x-error-code")
        signed_in = "authorization" in reply.request.headers
        if code == "EntryNotFound":
            return NotFoundError(f"{self.url} has no such object")
        if code == "RevisionNotFound":
            return MissingBranchError(f"{self.url}: the branch does not exist; check its name, or push to it")
        if status == 401 and not signed_in and not reply.history:
            return MissingRepoError(f"{self.url} needs a token and none was found; {_SET_TOKEN}")
        if code == "RepoNotFound":
            return MissingRepoError(
                f"{self.url}: the {self._noun} does not exist, or this token may not see it; check the URL and HF_TOKEN"
            )
        if status == 412:
            return ConflictError(f"{self.url} got another commit meanwhile; try again")
        if status == 409:
            return TransientError(f"{self.url} is busy with another change; try again")
        advice = _SET_TOKEN if status in (401, 403) else "check the URL, HF_ENDPOINT and the Hub's limits"
        return cloud.refusal(self.url, status, _detail(reply), reply.headers, advice)


def _detail(reply: Any) -> str:
    return reply.headers.get("x-error-message") or reply.text[:1000] or reply.reason_phrase
