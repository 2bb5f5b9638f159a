"""`Group`: how the ranks talk. They make collective calls, or rank 0 asks and some of the others answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from casckpt._base import errors
from casckpt._base.errors import CasckptError
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._store.history.parts import LostPartError
from casckpt._store.repo.writer import LeaseRevokedError

T = TypeVar("T")
Join = Callable[[list[Any]], Any]
Arguments = Mapping[int, Sequence[Any]]
"""The ranks that get a question, and what each is given with it."""

_VALUE, _ABORT, _END = range(3)
_ERRORS = {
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
        """Returns the value, or raises the error."""
        if self.kind:
            # An error that rank 0 passes on already says where it arose.
            where = "" if "on rank " in self.value else f"on rank {self.rank}: "
            raise _ERRORS.get(self.kind, CasckptError)(where + self.value)
        return self.value


@dataclass
class Vote:
    """Holds the value that a rank brings to a barrier, and afterwards what rank 0 has made of all the ranks' values."""

    value: Any = None


class _AbortedError(Exception):
    """Ends this rank's block, as rank 0 has given up on its own."""


class Group:
    """One conversation, for one thread at a time on each rank. All values pass through rank 0, as msgpack."""

    def __init__(self, connection: Connection, channel: str, *, in_background: bool = False) -> None:
        """In the background, long waits are usual, and an error says on which rank it arose even on that rank."""
        self.connection = connection
        self._channel = channel
        self._in_background = in_background
        self.rank, self.size = connection.rank, connection.size
        self._is_interrupted = False
        self._ended: dict[int, Outcome] = {}
        """On rank 0: how each rank that has left the current block left it."""

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Refuses to talk after Ctrl-C in an earlier block, whose leftovers would pass for this one's messages."""
        if self._is_interrupted:
            reason = f"rank {self.rank} was interrupted in a collective call; make a new Run on every rank"
            self.connection.leave(reason)
            raise LostRankError(reason)
        try:
            yield
        except BaseException as error:
            self._is_interrupted = not isinstance(error, Exception)
            raise

    @contextmanager
    def barrier(self, join: Join = lambda values: values[0]) -> Iterator[Vote]:
        """Ends once every rank has done the block. If it raised on any, the same kind of error is raised on all.

        The other collective calls belong inside such a block, so that a rank which fails leaves nobody waiting.
        """
        vote = Vote()
        self._ended = {}
        with self.interruptible():
            try:
                yield vote
            except LostRankError:
                raise
            except _AbortedError:
                verdict = self._settle(Outcome(), join)
            except Exception as error:
                verdict = self._settle(Outcome.of_error(error, self.rank), join)
                if verdict.kind == type(error).__name__ and not (self._in_background and self.rank):
                    raise
            else:
                verdict = self._settle(Outcome(vote.value), join)
            vote.value = verdict.result()

    def gather(self, value: Any) -> list[Any]:
        """Collective. Returns all the ranks' values on rank 0, and nothing elsewhere."""
        if self.rank:
            self._send(0, _VALUE, value)
            return []
        return [value, *(self._value_from(rank, remind=True) for rank in self.connection.peers)]

    def scatter(self, values: Sequence[Any]) -> Any:
        """Collective. Returns this rank's item of the values that rank 0 gives."""
        if self.rank:
            return self._value_from(0)
        for rank in self.connection.peers:
            self._send(rank, _VALUE, values[rank])
        return values[0]

    def broadcast(self, value: Any) -> Any:
        """Collective. Returns the value that rank 0 gives."""
        return self.scatter([value] * self.size)

    def lead(self, work: Callable[[], T], answerer: object = None) -> T:
        """Collective. Does `work` on rank 0 alone, and returns its result on all. The others `answer` meanwhile."""
        # The last message asks no question, and has the result.
        message = self.broadcast(None if self.rank else [None, work()])
        while message[0]:
            self._reply(0, answerer, *message)
            message = self._value_from(0)
        result: T = message[1]
        return result

    def ask(self, question: str, arguments: Arguments, meanwhile: Callable[[], object] = tuple) -> dict[int, Any]:
        """Asks those ranks, and returns their answers. Once all have answered, it raises if any has failed."""
        return {rank: outcome.result() for rank, outcome in self.outcomes(question, arguments, meanwhile).items()}

    def outcomes(self, question: str, arguments: Arguments, meanwhile: Callable[[], object]) -> dict[int, Outcome]:
        """Asks those ranks, calls `meanwhile`, and returns the outcome on each."""

        def answers() -> dict[int, Outcome]:
            return {rank: Outcome(*self._value_from(rank)) for rank in arguments}

        for rank, given in arguments.items():
            self._send(rank, _VALUE, [question, given])
        try:
            meanwhile()
        except Exception:
            answers()
            raise
        return answers()

    def answer(self, rank: int, answerer: object) -> bool:
        """Answers the questions that have come from `rank`, each by the method of that name. False if none had."""
        had_mail = False
        while self.connection.has_mail(self._channel, rank):
            self._reply(rank, answerer, *self._value_from(rank))
            had_mail = True
        return had_mail

    def _reply(self, rank: int, answerer: object, question: str, arguments: list[Any]) -> None:
        try:
            outcome = Outcome(getattr(answerer, question)(*arguments))
        except Exception as error:
            outcome = Outcome.of_error(error, self.rank)
        self._send(rank, _VALUE, outcome)

    def _value_from(self, rank: int, *, remind: bool = False) -> Any:
        """Returns the next value from that rank, or raises if it has left the block."""
        kind, value = self._receive(rank, remind)
        if kind == _VALUE:
            return value
        if self.rank:
            raise _AbortedError
        self._ended[rank] = Outcome(*value)
        self._ended[rank].result()
        raise CasckptError(f"rank {rank} is out of step with rank 0; give all ranks the same casckpt")

    def _settle(self, own: Outcome, join: Join) -> Outcome:
        """Returns the verdict on a block, which is the same on all ranks: the first error, or the joined values."""
        if self.rank:
            self._send(0, _END, own)
            return self._await_end(0)
        if own.kind:
            self._send_to_all(_ABORT, None)
        outcomes = [own, *(self._ended.get(rank) or self._await_end(rank) for rank in self.connection.peers)]
        failures = [outcome for outcome in outcomes if outcome.kind]
        try:
            verdict = failures[0] if failures else Outcome(join([outcome.value for outcome in outcomes]))
        except CasckptError as error:
            verdict = Outcome.of_error(error, 0)
        self._send_to_all(_END, verdict)
        return verdict

    def _await_end(self, rank: int) -> Outcome:
        """Returns how that rank left the block. It skips what the rank sent for the rest of one that has failed."""
        while (message := self._receive(rank, remind=True))[0] != _END:
            pass
        return Outcome(*message[1])

    def _send_to_all(self, kind: int, value: Any) -> None:
        for rank in self.connection.peers:
            self._send(rank, kind, value)

    def _send(self, rank: int, kind: int, value: Any) -> None:
        self.connection.send(self._channel, rank, [kind, value])

    def _receive(self, rank: int, remind: bool) -> Any:
        return self.connection.receive(self._channel, rank, remind=remind and not self._in_background and not self.rank)
