"""The clients of a bucket: with the user's credentials, with renewed ones, and with none."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Generic, TypeVar
from weakref import WeakSet

from casckpt._backends.cloud import PerProcess
from casckpt._backends.retry import pause
from casckpt._base.errors import AccessError, TransientError

T = TypeVar("T")

_PAUSES_BETWEEN_SEARCHES = (0.1, 0.3)


class NoCredentialsError(AccessError):
    """The search found none. A metadata server that many processes ask at once may only have been slow."""


class RejectedCredentialsError(AccessError):
    """The credentials are not valid at all, as opposed to lacking a right."""


class Login(Generic[T]):
    """Lends out the clients that `connect(anonymous)` makes. They are made and used inside `translating_errors`."""

    def __init__(
        self, connect: Callable[[bool], T], translating_errors: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._signed = PerProcess(lambda: connect(False))
        self._anonymous = PerProcess(lambda: connect(True))
        self._translating_errors = translating_errors
        self._proven: WeakSet[T] = WeakSet()
        """The clients whose credentials have worked."""
        self._found_none = False  # Remembered, because a vain search for credentials takes seconds.
        self._pauses: tuple[float, ...] = _PAUSES_BETWEEN_SEARCHES

    @contextmanager
    def signed(self) -> Iterator[T]:
        """Gives a client with credentials. If they are rejected, the next client reads them anew."""
        client = self._search_patiently()
        try:
            with self._translating_errors():
                yield client
        except RejectedCredentialsError as error:
            self._signed.discard(client)
            if client in self._proven:  # They have expired, and may have been renewed since.
                raise TransientError(str(error)) from error
            raise
        self._proven.add(client)

    @contextmanager
    def anonymous(self) -> Iterator[T]:
        """Gives a client without credentials."""
        with self._translating_errors():
            yield self._anonymous.get()

    @contextmanager
    def reading(self) -> Iterator[T]:
        """Gives a client with credentials, or one without if there are none, which is enough for a public bucket."""
        try:
            if not self._found_none:
                self._search()
        except NoCredentialsError:
            self._found_none = True
        is_anonymous = self._found_none
        try:
            with self.anonymous() if is_anonymous else self.signed() as client:
                yield client
        except AccessError as error:
            if not is_anonymous:
                raise
            self._found_none = False
            self._search_patiently()
            raise TransientError(f"{error}, or try again with the credentials that have turned up since") from error

    def _search(self) -> T:
        with self._translating_errors():
            return self._signed.get()

    def _search_patiently(self) -> T:
        for seconds in self._pauses:
            with suppress(NoCredentialsError):
                return self._search()
            pause(seconds)
        self._pauses = ()  # There really seem to be none.
        return self._search()
