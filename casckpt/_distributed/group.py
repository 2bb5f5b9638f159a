"""`Group`: gather, scatter, broadcast and barrier. Every rank makes the same calls in the same order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from casckpt._base.errors import CasckptError
from casckpt._distributed.channel import Channel, Outcome
from casckpt._distributed.connection import LostRankError

T = TypeVar("T")
Join = Callable[[list[Any]], Any]

_VALUE, _ABORT, _END = range(3)


@dataclass
class Vote:
    value: Any = None
    """What this rank brings to a barrier. Afterwards, what rank 0 has made of all the ranks' values."""


def _first(values: list[Any]) -> Any:
    return values[0]


class Group:
    """The group of one process. `RankGroup` has several, between which values travel as msgpack."""

    rank, size = 0, 1

    @contextmanager
    def barrier(self, join: Join = _first) -> Iterator[Vote]:
        """Ends once every rank has done the block. If it raised on any, the same kind of error is raised on all.

        The other calls belong inside such a block, so that a rank which fails leaves nobody waiting.
        """
        yield (vote := Vote())
        vote.value = join([vote.value])

    def gather(self, value: Any) -> list[Any]:
        """Returns all the ranks' values on rank 0, and nothing elsewhere."""
        return [value]

    def scatter(self, values: Sequence[Any]) -> Any:
        """Returns this rank's item of the values that rank 0 gives."""
        return values[0]

    def broadcast(self, value: Any) -> Any:
        """Returns the value that rank 0 gives."""
        return self.scatter([value] * self.size)

    def decide(self, work: Callable[[], T]) -> T:
        """Does `work` on rank 0 alone, and returns its result on all."""
        with self.barrier() as vote:
            vote.value = None if self.rank else work()
        result: T = vote.value
        return result


class _AbortedError(Exception):
    """Ends this rank's block, as rank 0 has given up on its own."""


class RankGroup(Group):
    """For one thread at a time on each rank. All messages pass through rank 0."""

    def __init__(self, channel: Channel, *, in_background: bool = False) -> None:
        """In the background, long waits are usual, and an error says on which rank it arose even on that rank."""
        self._in_background = in_background
        self._channel, self._connection = channel, channel.connection
        self.rank, self.size = channel.connection.rank, channel.connection.size
        self._ended: dict[int, Outcome] = {}
        """On rank 0: how each rank that has left the current block left it."""

    @contextmanager
    def barrier(self, join: Join = _first) -> Iterator[Vote]:
        vote, self._ended = Vote(), {}
        with self._channel.in_step():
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
        if self.rank:
            self._send(0, _VALUE, value)
            return []
        values = [value]
        for rank in self._connection.peers:
            kind, given = self._receive(rank)
            if kind == _END:
                self._ended[rank] = Outcome(*given)
                self._ended[rank].result()
                raise CasckptError(f"rank {rank} is out of step with rank 0; give all ranks the same casckpt")
            values.append(given)
        return values

    def scatter(self, values: Sequence[Any]) -> Any:
        if self.rank:
            kind, value = self._receive(0)
            if kind != _VALUE:
                raise _AbortedError
            return value
        for rank in self._connection.peers:
            self._send(rank, _VALUE, values[rank])
        return values[0]

    def _settle(self, own: Outcome, join: Join) -> Outcome:
        """Returns the verdict on a block, which is the same on all ranks: the first error, or the joined values."""
        if self.rank:
            self._send(0, _END, own)
            return self._await_end(0)
        if own.kind:
            self._send_to_all(_ABORT, None)
        outcomes = [own, *(self._ended.get(rank) or self._await_end(rank) for rank in self._connection.peers)]
        try:
            verdict = next((each for each in outcomes if each.kind), None) or Outcome(join([o.value for o in outcomes]))
        except CasckptError as error:
            verdict = Outcome.of_error(error, 0)
        self._send_to_all(_END, verdict)
        return verdict

    def _await_end(self, rank: int) -> Outcome:
        """Skips what that rank sent for the rest of a block that has failed."""
        while (message := self._receive(rank))[0] != _END:
            pass
        return Outcome(*message[1])

    def _send_to_all(self, kind: int, value: Any) -> None:
        for rank in self._connection.peers:
            self._send(rank, kind, value)

    def _send(self, rank: int, kind: int, value: Any) -> None:
        self._connection.send(self._channel.name, rank, [kind, value])

    def _receive(self, rank: int) -> Any:
        return self._connection.receive(self._channel.name, rank, remind=not self._in_background and not self.rank)
