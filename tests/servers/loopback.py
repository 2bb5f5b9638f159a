"""An HTTP server in a thread that counts its traffic and fails on demand, and a proxy built on it."""

import http.client
import math
import re
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class _Fault:
    act: Callable[[Request], Reply | None]
    match: str
    times: float


def free_port():
    """Also serves as a port that nothing answers on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(size))
        reply = self.server.owner.serve(request) if len(request.body) == size else None
        if reply is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # Tests kill their clients.
            self.close_connection = True

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    tls = None

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address


class LoopbackServer:
    """`requests` logs "METHOD target" lines; `bytes_up` and `bytes_down` count bodies.

    A fault applies to the next `times` requests whose line matches the regular expression `match`.
    """

    def __init__(self):
        self._lock = threading.RLock()
        self._faults = []
        self._released = threading.Event()
        self.reset_counts()
        self._servers = []
        self.endpoint = self.listen()
        self._server = self._servers[0]

    def listen(self):
        """Opens a further port, which clients take for another host. Call it before entering."""
        self._servers.append(_Server(("127.0.0.1", 0), _Handler))
        self._servers[-1].owner = self
        return f"http://127.0.0.1:{self._servers[-1].server_port}"

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.recover()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def answer(self, request):
        raise NotImplementedError

    def use_tls(self, certificate, key):
        """Returns the endpoint to use from now on."""
        self._server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server.tls.load_cert_chain(certificate, key)
        return f"https://localhost:{self._server.server_port}"

    def reset_counts(self):
        self.requests, self.bytes_up, self.bytes_down = [], 0, 0

    def count(self, match=""):
        return sum(bool(re.search(match, line)) for line in self.requests)

    def intercept(self, act, *, match="", times=math.inf):
        """`act(request)` gives the reply, or None to hang up. It may call `answer`."""
        with self._lock:
            self._faults.append(_Fault(act, match, times))

    def fail(self, status, *, body=b"", headers=None, **when):
        self.intercept(lambda request: Reply(status, body, headers or {}), **when)

    def hang(self, **when):
        """Holds requests until `recover`, then hangs up without having served them."""
        released = self._released
        self.intercept(lambda request: released.wait() and None, **when)

    def drop_reply(self, *, match="", times=1):
        """Serves the request, then hangs up."""
        self.intercept(lambda request: self.answer(request) and None, match=match, times=times)

    def recover(self):
        with self._lock:
            self._faults.clear()
            self._released.set()
            self._released = threading.Event()

    def serve(self, request):
        line = f"{request.method} {request.target}"
        with self._lock:
            self.requests.append(line)
            self.bytes_up += len(request.body)
            fault = next((f for f in self._faults if f.times > 0 and re.search(f.match, line)), None)
            if fault:
                fault.times -= 1
        reply = fault.act(request) if fault else self.answer(request)
        with self._lock:
            self.bytes_down += len(reply.body) if reply else 0
        return reply


class Proxy(LoopbackServer):
    """Stands in front of an `S3Server`, a `GcsServer` or an `Azurite`."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream = upstream
        self._address = urlsplit(upstream.endpoint).netloc
        self.new_url = upstream.new_url
        self.environment = {
            name: value.replace(upstream.endpoint, self.endpoint) for name, value in upstream.environment.items()
        }

    def answer(self, request):
        # Host is passed on as it came, because the signature covers it.
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        connection = http.client.HTTPConnection(self._address, timeout=60)
        try:
            connection.request(request.method, request.target, request.body or None, headers)
            reply = connection.getresponse()
            own = ("connection", "transfer-encoding")
            kept = {name.title(): value for name, value in reply.getheaders() if name.lower() not in own}
            return Reply(reply.status, reply.read(), kept)
        finally:
            connection.close()
