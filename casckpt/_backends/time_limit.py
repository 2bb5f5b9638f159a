"""A wrapper that bounds how long a backend's reads and listings may take, retries included."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from casckpt._backends.base import Backend
from casckpt._backends.retry import retrying
from casckpt._base.clock import clock
from casckpt._base.errors import DamagedError, TransientError, UnreachableError, UnreadableError
from casckpt._base.pool import run_in_thread

T = TypeVar("T")


@dataclass
class TimeLimit:
    """How long to wait for the backends that share it. Its owner changes it between operations."""

    deadline: float = math.inf
    """When all requests are given up, by the monotonic clock."""
    silence: float = math.inf
    """The seconds after which a request is given up."""
    silent: set[str] = field(default_factory=set)
    """The URLs of the backends that stayed silent for that long. They are asked nothing more."""

    def wrap(self, backend: Backend) -> Backend:
        """Returns the backend, with its reads and listings held to this limit."""
        return cast(Backend, _TimeLimited(backend, self))


class _TimeLimited:
    """Makes each request in a thread that can be left behind. Neither a socket nor a hung mount can be interrupted."""

    def __init__(self, backend: Backend, limit: TimeLimit) -> None:
        self._backend, self._limit = backend, limit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        return self._call(partial(self._backend.get, name, offset, size))

    def list(self, prefix: str) -> list[str]:
        return self._call(partial(self._backend.list, prefix))

    def _call(self, request: Callable[[], T]) -> T:
        limit, url = self._limit, self._backend.url
        seconds = min(limit.silence, limit.deadline - clock.monotonic())
        if seconds == math.inf:
            return request()
        if seconds > 0 and url not in limit.silent:
            answer = run_in_thread(partial(self._with_retries, request))
            if clock.wait_for(answer, seconds):
                return answer.result()
            if seconds == limit.silence:
                limit.silent.add(url)
        raise no_answer(url)

    def _with_retries(self, request: Callable[[], T]) -> T:
        """Retries here, and raises no error that the caller would retry, whose pauses could outlast the limit."""
        try:
            return retrying(request, self._backend.retry_delays)
        except UnreadableError as error:
            raise DamagedError(str(error)) from error
        except TransientError as error:
            raise UnreachableError(str(error)) from error


def no_answer(url: str) -> UnreachableError:
    """Returns the error for a backend that ran past its limit."""
    return UnreachableError(f"{url} gave no answer in time; check the network and the endpoint")
