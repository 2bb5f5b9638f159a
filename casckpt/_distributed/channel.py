"""A conversation in which rank 0 asks and the others answer, and which an error on any rank ends on all."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from casckpt._base import errors
from casckpt._base.errors import CasckptError
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._store.history.parts import LostPartError
from casckpt._store.repo.writer import LeaseRevokedError

T = TypeVar("T")
Handlers = Mapping[str, Callable[..., Any]]

_KINDS = {
    kind.__name__: kind for kind in vars(errors).values() if type(kind) is type and issubclass(kind, CasckptError)
} | {kind.__name__: kind for kind in (LeaseRevokedError, LostPartError)}


class Outcome(NamedTuple):
    """A value or an error, in a form that can be sent."""

    value: Any = None
    kind: str | None = None
    rank: int = 0

    @classmethod
    def of_error(cls, error: Exception, rank: int) -> "Outcome":
        kind = type(error).__name__
        return cls(str(error) if isinstance(error, CasckptError) else f"{kind}: {error}", kind, rank)

    def result(self) -> Any:
        if self.kind:
            # An error that rank 0 passes on already says where it arose.
            where = "" if "on rank " in self.value else f"on rank {self.rank}: "
            raise _KINDS.get(self.kind, CasckptError)(where + self.value)
        return self.value


class Channel:
    """For one thread at a time on each rank."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.connection, self.name = connection, name
        self._interrupted = False

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """After Ctrl-C in the middle of a conversation, its leftovers must not pass for the next one's messages."""
        if self._interrupted:
            reason = f"rank {self.connection.rank} was interrupted in a collective call; make a new Run on every rank"
            self.connection.leave(reason)
            raise LostRankError(reason)
        try:
            yield
        except BaseException as error:
            self._interrupted = not isinstance(error, Exception)
            raise

    def tell(self, question: str | None, arguments: Any) -> None:
        for rank in self.connection.peers:
            self.connection.send(self.name, rank, [question, arguments])

    def lead(self, work: Callable[[], T]) -> T:
        """On rank 0, while the others `follow`. They get its result, or its error."""
        with self.in_step():
            try:
                result = work()
            except LostRankError:
                raise
            except Exception as error:
                self.tell(None, Outcome.of_error(error, 0))
                raise
            self.tell(None, Outcome(result))
            return result

    def ask(self, question: str, *arguments: Any, meanwhile: Callable[[], object] = lambda: None) -> list[Any]:
        """Each other rank's answer, in order."""
        return self.ask_each(question, dict.fromkeys(self.connection.peers, arguments), meanwhile)

    def ask_each(
        self, question: str, arguments: Mapping[int, tuple[Any, ...]], meanwhile: Callable[[], object] = lambda: None
    ) -> list[Any]:
        return [outcome.result() for outcome in self.outcomes(question, arguments, meanwhile).values()]

    def outcomes(
        self, question: str, arguments: Mapping[int, tuple[Any, ...]], meanwhile: Callable[[], object]
    ) -> dict[int, Outcome]:
        def answers() -> dict[int, Outcome]:
            return {rank: Outcome(*self.connection.receive(self.name, rank)) for rank in arguments}

        for rank, given in arguments.items():
            self.connection.send(self.name, rank, [question, given])
        try:
            meanwhile()
        except Exception:
            answers()
            raise
        return answers()

    def follow(self, handlers: Handlers) -> Any:
        with self.in_step():
            while not (end := self.answer(0, handlers)):
                pass
            return end.result()

    def answer(self, rank: int, handlers: Handlers) -> Outcome | None:
        """Answers the next question from `rank`, or returns how that rank ended the conversation."""
        question, arguments = self.connection.receive(self.name, rank)
        if question is None:
            return Outcome(*arguments)
        try:
            outcome = Outcome(handlers[question](*arguments))
        except Exception as error:
            outcome = Outcome.of_error(error, self.connection.rank)
        self.connection.send(self.name, rank, outcome)
        return None
