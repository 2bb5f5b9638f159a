"""What repos and buckets share: calls to the helper process, ranged reads, and errors for what goes wrong."""

import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar
from urllib.parse import quote, urljoin, urlsplit

import msgpack
import urllib3
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send, is_google_colab

from casckpt._backends import cloud, failures
from casckpt._backends.base import Buffer
from casckpt._backends.hub import calls
from casckpt._backends.hub.process import HELPER, TOKEN_VARIABLES, FailedRequest
from casckpt._backends.options import known_options
from casckpt._base.clock import clock
from casckpt._base.errors import AccessError, CasckptError, ConflictError, NoSpaceError, TransientError

P = ParamSpec("P")
R = TypeVar("R")

GRACE = 10.0
"""Seconds beyond a request's timeout after which the helper counts as stuck."""
_MOST_REDIRECTS = 10
# An account has 1,000 API calls in five minutes. These keep a follower under a tenth of them.
_SECONDS_PER_CALL = 4.0
_CALLS_IN_A_BURST = 10
_LONGEST_REST = 300.0
_ITEMS_PER_PAGE = 1000
_SET_TOKEN = "set HF_TOKEN to a token with write access, or run hf auth login"
_LOST_UPLOAD = re.compile(r"(?i)lfs.*(not exist|not found|missing)")


class MissingRepoError(AccessError):
    """The repo or bucket does not exist, or is hidden from this user: the Hub does not say which."""


class MissingBranchError(AccessError):
    """The repo exists, but has no such branch."""


class BusyError(TransientError):
    """The Hub did not take a change, as it clashes with what is there or under way."""


class LostUploadError(TransientError):
    """The Hub no longer has content that was uploaded for a commit."""


class RefusedLinkError(TransientError):
    """The storage host refused a signed address: it has expired, or its file was purged."""


class HubBackend(cloud.CloudBackend):
    """A folder in a repo or bucket. `kind` is "model", "dataset" or "bucket", and `name` is `OWNER/NAME`."""

    def __init__(self, url: str, root: str, kind: str, name: str, branch: str = "") -> None:
        super().__init__(url, root)
        self._place = (kind, name, branch)
        self._quoted_branch = quote(branch, safe="")
        self._endpoint = os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")
        self._given_token = known_options(url, {"token": "token"}, "token").get("token")
        self._api = f"{self._endpoint}/api/{kind}s/{name}"
        self._site = f"{self._endpoint}/{name}" if kind == "model" else f"{self._endpoint}/{kind}s/{name}"
        self._noun = "bucket" if kind == "bucket" else f"{kind} repo"
        self._write_check = "xet-write-token" if kind == "bucket" else "auth-check/write"
        self._rested_at = -math.inf

    def check_writable(self) -> None:
        # The client has no such call for buckets, and in 0.34 none for repos.
        self._get(f"{self._api}/{self._write_check}")

    def is_public(self) -> bool:
        return not self.call(calls.is_private)

    def rest_owed(self) -> float:
        return max(0.0, self._rested_at - clock.monotonic())

    def _count_calls(self, number: int) -> None:
        """Adds API calls to those that a follower has to rest for."""
        now = clock.monotonic()
        start = max(self._rested_at, now - _CALLS_IN_A_BURST * _SECONDS_PER_CALL)
        self._rested_at = min(start + number * _SECONDS_PER_CALL, now + _LONGEST_REST)

    def call(self, function: Callable[Concatenate[calls.HubCall, P], R], *arguments: P.args, **_: P.kwargs) -> R:
        """Has the helper process run a function of `calls`, and returns its result."""
        self._count_calls(1)
        result = self._ask(function, arguments, self._token())
        self._count_calls(len(result) // _ITEMS_PER_PAGE if isinstance(result, list | dict) else 0)
        return result

    def _upload(
        self,
        function: Callable[[calls.HubCall, str, str | None], R],
        key: str,
        source: Sequence[Buffer] | os.PathLike[str] | str,
    ) -> R:
        """Calls `function` with the parts of an object, or with the path of a file."""
        self._count_calls(2)
        if isinstance(source, os.PathLike | str):
            return self._ask(function, (key, os.path.abspath(source)), self._token(), [], cloud.file_size(source))
        return self._ask(function, (key, None), self._token(), source, sum(map(len, source)))

    def _create_private(self) -> None:
        """Makes the repo or bucket, and checks that it is private."""
        try:
            is_private = self.call(calls.create)
        except BusyError:  # Another process was first.
            self.call(calls.is_private)
            return
        except AccessError as error:
            if not self._token():
                raise
            raise AccessError(
                f"{self.url}: this token can neither see nor create the {self._noun}; "
                f"check the owner's name, or {_SET_TOKEN}"
            ) from error
        if not is_private:
            raise AccessError(f"{self.url} was created, but not private; change that in its settings")

    def download(self, path: str, first: int = 0, last: int | None = None) -> bytes:
        """Returns a range of a file, which huggingface_hub cannot. In a repo, `path` starts with the revision."""
        wanted = {} if (first, last) == (0, None) else {"Range": cloud.byte_range(first, last)}
        try:
            status, content = self._get(f"{self._site}/resolve/{path}", wanted)
        except NoSpaceError as error:
            raise NoSpaceError(
                f"{self.url} cannot be read, as its account is out of space; raise the quota or delete something else, "
                "or, if another store has the steps, `casckpt rm --all` each run there and push them again"
            ) from error
        if status == 416:  # The range starts after the file's end.
            return b""
        return content if status == 206 else content[first:]

    def _ask(
        self,
        function: Callable[..., R],
        arguments: object,
        token: str | None,
        body: Sequence[Buffer] = (),
        size: int = 0,
    ) -> R:
        """Sends a call to the helper process. It gets more time if it uploads `size` bytes."""
        settings = (self._endpoint, constants.HF_HUB_DISABLE_XET, token, cloud.TIMEOUT)
        patience = cloud.TIMEOUT + GRACE + size / cloud.SLOWEST_LINK
        try:
            reply = HELPER.ask((function.__name__, arguments, self._place, settings), body, patience)
        except OSError as error:
            raise failures.no_answer(self.url, error) from error
        fields, result = msgpack.unpackb(reply)
        if not fields:
            return result
        failure = FailedRequest(*fields)
        if not failure.status and "xet-write-token" in failure.detail:
            # hf_xet passes on little of the Hub's answer, so ask what it asked.
            self._get(f"{self._api}/xet-write-token/{self._quoted_branch}".rstrip("/"))
        raise self._error_for(failure, token)

    def _get(self, address: str, headers: dict[str, str] | None = None) -> tuple[int, bytes]:
        """Returns the status and body of a GET from this process. Only the Hub gets the token, not a redirect."""
        token = self._token()
        for _ in range(_MOST_REDIRECTS):
            signature = {"Authorization": f"Bearer {token}"} if token and self._is_hub(address) else {}
            try:
                reply = cloud.http_get(address, {"User-Agent": "casckpt", **signature, **(headers or {})})
            except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
                raise failures.no_answer(self.url, error) from error
            if not (location := reply.get_redirect_location()):
                break
            address = urljoin(address, location)
        if reply.status in (200, 206, 416):
            return reply.status, reply.data
        fields = {name.lower(): value for name, value in reply.headers.items()}
        if reply.status == 404 and "x-error-code" not in fields and address.startswith(f"{self._site}/resolve/"):
            self.call(calls.is_private)  # A bare 404 does not say whether the file is all that is missing.
            fields["x-error-code"] = "EntryNotFound"
        detail = reply.data[:1000].decode(errors="replace")
        raise self._error_for(FailedRequest(reply.status, detail, fields, address), token)

    def _is_hub(self, address: str) -> bool:
        return not address or urlsplit(address.lower())[:2] == urlsplit(self._endpoint.lower())[:2]

    def _token(self) -> str | None:
        if constants.HF_HUB_OFFLINE:
            raise AccessError(f"{self.url} cannot be reached in offline mode; unset HF_HUB_OFFLINE")
        # Only this process sees its own environment and Colab's secrets. Renewing a stored token takes a request.
        is_here = self._given_token is not None or any(map(os.environ.get, TOKEN_VARIABLES)) or is_google_colab()
        try:
            token = get_token_to_send(self._given_token) if is_here else self._ask(calls.stored_token, (), None)
        except CasckptError:
            raise
        except Exception as error:
            raise AccessError(f"{self.url}: no token ({failures.one_line(error)}); {_SET_TOKEN}") from error
        if token and not (token.isascii() and token.isprintable()):  # The HTTP library's complaint would quote it.
            raise AccessError(f"{self.url}: the token has stray characters; {_SET_TOKEN}")
        return token

    def _error_for(self, failure: FailedRequest, token: str | None) -> CasckptError:
        url, status = self.url, failure.status
        code = failure.headers.get("x-error-code")
        detail = failures.one_line(failure.headers.get("x-error-message") or failure.detail)
        if code == "EntryNotFound":
            return self._no_object()
        if code == "RevisionNotFound":
            return MissingBranchError(f"{url}: the branch does not exist; check its name, or push to it")
        if code == "RepoNotFound" and status != 401:
            return MissingRepoError(
                f"{url}: the {self._noun} does not exist, or this token may not see it; check the URL and HF_TOKEN"
            )
        if status != 429 and failures.mentions_quota(detail):
            return failures.out_of_space(url, detail)
        if status in (400, 401, 403, 404, 410) and not self._is_hub(failure.address):
            return RefusedLinkError(f"{url}: its storage host refused a link ({status} {detail}); try again")
        if status == 401 and not token:
            return MissingRepoError(f"{url} needs a token and none was found; {_SET_TOKEN}")
        if status in (400, 404, 422) and _LOST_UPLOAD.search(detail):
            return LostUploadError(f"{url} lost an upload before its commit; try again")
        if status == 412:
            return ConflictError(f"{url} got another commit meanwhile; try again")
        if status == 409:
            return BusyError(f"{url} did not take a change ({detail}); try again")
        if not status:
            return failures.no_answer(url, OSError(detail))
        advice = {401: _SET_TOKEN, 402: "the account's download allowance may be spent", 403: _SET_TOKEN}
        return failures.for_status(
            url, status, detail, failure.headers, advice.get(status, "check the URL and the repo")
        )
