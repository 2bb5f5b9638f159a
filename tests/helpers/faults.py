"""A wrapper for any backend that lets one chosen call go wrong."""

import importlib
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from casckpt._backends import retry
from casckpt._backends.urls import open_backend
from casckpt._base.errors import AccessError, NoSpaceError, TransientError

# More than the retries of one call.
_OUTAGE = 6


def is_change(method, args):
    return method in ("put", "delete")


def takes_space(method, args):
    return method == "put" and bool(args[1])


def is_call(method, args):
    return True


class Fault:
    """Goes wrong at call number `at`, counted over all backends, among those that `counts(method, args)`."""

    def __init__(self, kind=None, at=None, counts=is_call):
        self.kind, self.at, self._counts = kind, at, counts
        self.calls = []
        self.since = 0
        """How many calls there have been since the fault struck, that one included."""
        self.hanging = None
        """The request that timed out. Call it to let it land."""
        self._counted = 0
        self._lock = threading.Lock()

    def call(self, backend, method, args, options):
        with self._lock:
            self.calls.append((method, *args[:1]))
            self._counted += self._counts(method, args)
            self.since += self.at is not None and self._counted > self.at
            since = self.since

        def perform():
            return getattr(backend, method)(*args, **options)

        if self.kind == "crash" and since:
            if since == 1 and takes_space(method, args) and backend.folder:
                torn = Path(backend.url, args[0] + ".tmp")
                torn.parent.mkdir(parents=True, exist_ok=True)
                torn.write_bytes(bytes(args[1][0])[:100])
            # To the store, a process none of whose calls arrive any more is dead.
            raise AccessError("the process has crashed")
        if self.kind == "full" and since and takes_space(method, args):
            raise NoSpaceError("No space left on device")
        if (self.kind == "blip" and since == 1) or (self.kind == "outage" and 0 < since <= _OUTAGE):
            raise TransientError("Input/output error" if backend.folder else "503 Service Unavailable")
        if self.kind == "lost reply" and since == 1:
            perform()
            raise TransientError("the connection was reset")
        if self.kind == "hang" and since == 1:
            args = (args[0], [bytes(part) for part in args[1]]) if method == "put" else args
            self.hanging = perform
            raise TransientError("timed out")
        return perform()


class FaultyBackend:
    def __init__(self, backend, fault, as_bucket):
        self._backend, self._fault = backend, fault
        if as_bucket:
            self.folder, self.cheap_reads = None, False

    def __getattr__(self, name):
        if name in ("put", "delete", "get", "list", "flush", "create", "check_writable"):
            return lambda *args, **options: self._fault.call(self._backend, name, args, options)
        return getattr(self._backend, name)


@contextmanager
def injected(fault, buckets=()):
    """Wraps each backend that a `Run` or `Store` opens. The folders in `buckets` are treated as in the cloud."""

    def opener(location, *options):
        backend = open_backend(location, *options)
        return FaultyBackend(backend, fault, backend.url in map(str, buckets))

    for home in ("casckpt._run.run", "casckpt._store.store"):
        importlib.import_module(home)
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith(("casckpt._run", "casckpt._store")) and hasattr(module, "open_backend"):
                patch.setattr(module, "open_backend", opener)
        patch.setattr(retry, "pause", lambda seconds: None)
        patch.setattr("casckpt._run.push.uploads.LAST_PUSH_PATIENCE", 0)
        yield fault
