"""The helper process: it carries out the functions of `calls`, and ends with its parent."""

import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import huggingface_hub
import msgpack
from huggingface_hub import HfApi, constants

from casckpt._backends.hub import calls
from casckpt._backends.hub.process import FailedRequest, receive, send

if TYPE_CHECKING:
    from httpx2 import Response  # Older clients use httpx or requests, which agree in all that is used here.

_KEY = secrets.token_hex(16).encode()
_session = huggingface_hub.get_session()
_plain_request: Callable[..., "Response"] = _session.request
_call = threading.local()


class _GivenUpError(Exception):
    """Carries a failed request past the client, which does not know this type, and so does not retry."""


def serve() -> None:
    """Prints its port and key, and then answers each connection in a thread."""
    # A scheduler may signal each process of a job, and the last push comes after that.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    vars(_session)["request"] = _request
    if share_session := getattr(huggingface_hub, "configure_http_backend", None):  # 0.x has one for each thread.
        share_session(lambda: _session)
    listener = socket.create_server(("127.0.0.1", 0))
    print("listening", listener.getsockname()[1], _KEY.decode(), flush=True)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        threading.Thread(target=_answer, args=(listener.accept()[0],), daemon=True).start()


def _exit_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


def _answer(connection: socket.socket) -> None:
    with suppress(OSError), connection, connection.makefile("rb") as stream:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not secrets.compare_digest(stream.read(len(_KEY)), _KEY):
            return
        function, arguments, place, settings = msgpack.unpackb(receive(stream), unicode_errors="surrogatepass")
        constants.ENDPOINT, constants.HF_HUB_DISABLE_XET, token, _call.timeout = settings
        _call.connection, body = connection, receive(stream)
        try:
            call = calls.HubCall(HfApi(settings[0], token or False, library_name="casckpt"), body, *place)
            reply = msgpack.packb([None, getattr(calls, function)(call, *arguments)])
        except Exception as error:
            reply = msgpack.packb([_failure(error), None], unicode_errors="replace")
        send(connection, reply)


def _request(method: str, url: str, **options: object) -> object:
    """Gives each request of the client one attempt and a timeout, and notices what the client lets pass."""
    try:
        response = _plain_request(method, url, **{**options, "timeout": getattr(_call, "timeout", 60)})
    except Exception as error:
        raise _GivenUpError(FailedRequest(0, str(error) or type(error).__name__)) from error
    if hasattr(_call, "connection"):
        send(_call.connection)
    status = response.status_code
    if status in (408, 409, 429) or status >= 500:
        raise _GivenUpError(_refusal(response))
    if method.upper() == "POST" and status in (200, 422) and response.text.startswith("{"):
        # It leaves ignored files out of a commit, and before version 2 overlooks the failures in a bucket's batch.
        for file in response.json().get("files") or ():
            if file.get("shouldIgnore"):
                raise ValueError(f"the repo's .gitignore excludes {file['path']}")
        for change in response.json().get("failed") or ():
            raise _GivenUpError(FailedRequest(409, str(change.get("error"))))
    return response


def _refusal(response: "Response") -> FailedRequest:
    headers = {name.lower(): value for name, value in response.headers.items()}
    return FailedRequest(response.status_code, response.text[:1000], headers, str(response.url))


def _failure(error: BaseException) -> FailedRequest:
    if isinstance(error, _GivenUpError):
        return FailedRequest(*error.args[0])
    if (response := getattr(error, "response", None)) is not None:
        return _refusal(response)
    if error.__cause__:
        return _failure(error.__cause__)
    if type(error) is ValueError:  # That is what the client's own checks raise.
        return FailedRequest(400, str(error))
    return FailedRequest(0, f"{type(error).__name__}: {error}")
