"""The ranks that share a run, as the training thread meets them. A process that works alone is a team of one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._run.lane import Lane, Outcome
from casckpt._run.link import Link, LostRankError
from casckpt._state import Group, find_group

# `anyone` asks about this often: seconds, and more for each rank, as rank 0 hears them one by one.
_ASKING_INTERVAL, _INTERVAL_PER_RANK = 0.2, 0.01
_LONGEST_STRIDE = 16


@dataclass
class Meeting:
    call: str
    """Has to be the same on every rank."""
    flags: set[str] = field(default_factory=set)
    """What this rank raises; after the meeting, what any rank did."""

    def raise_flags(self, **flags: bool) -> None:
        self.flags |= {name for name, raised in flags.items() if raised}


class Team:
    rank, size = 0, 1

    def __init__(self, group: Any) -> None:
        self._group = group

    @contextmanager
    def together(self, call: str) -> Iterator[Meeting]:
        """Ends once every rank has done the block. If it raised on any, it raises on all."""
        if find_group(self._group):
            raise UsageError(
                "this Run was made before the ranks were initialised; make it afterwards, or pass group=None"
            )
        yield Meeting(call)

    def anyone(self, flag: bool) -> bool:
        """Whether `flag` holds on some rank, the same on all. For a flag that stays up, as it may be seen late."""
        return flag

    @contextmanager
    def parting(self, collective: bool) -> Iterator[None]:
        """For the last work, which is done whatever has become of the others. If `collective`, as in `together`."""
        yield


class Ranks(Team):
    def __init__(self, group: Group, run: str) -> None:
        self.link = Link(group, run)
        self.rank, self.size = self.link.rank, self.link.size
        self.calls = Lane(self.link, "calls")
        self._stride, self._calls_left, self._asked_at = 1, 0, 0.0

    @contextmanager
    def together(self, call: str) -> Iterator[Meeting]:
        meeting = Meeting(call)
        with self.calls.in_step():
            self.link.join()
            try:
                yield meeting
            except Exception as error:
                self._settle(Outcome.of_error(error, self.rank))
                raise
            meeting.flags = set(self._settle(Outcome([meeting.call, sorted(meeting.flags)])).result())

    def _settle(self, own: Outcome) -> Outcome:
        link, lane = self.link, self.calls.name
        if self.rank:
            link.send(lane, 0, own)
            return Outcome(*link.receive(lane, 0)[1])
        verdict = _verdict([own, *(Outcome(*link.receive(lane, rank, remind=True)) for rank in link.peers)])
        self.calls.tell(None, verdict)
        return verdict

    def anyone(self, flag: bool) -> bool:
        # Quick steps do not each pay for a meeting: all ranks count off the same number of calls between two.
        if self._calls_left:
            self._calls_left -= 1
            return False
        slow = time.monotonic() - self._asked_at > _ASKING_INTERVAL + _INTERVAL_PER_RANK * self.size
        with self.together("due") as meeting:
            meeting.raise_flags(up=flag, slow=slow)
        self._stride = 1 if meeting.flags else min(2 * self._stride, _LONGEST_STRIDE)
        self._calls_left, self._asked_at = self._stride - 1, time.monotonic()
        return "up" in meeting.flags

    @contextmanager
    def parting(self, collective: bool) -> Iterator[None]:
        # A Run that was only read from has nobody to wait for.
        collective &= self.link.joined
        try:
            yield
        except Exception as error:
            if collective:
                with suppress(LostRankError), self.calls.in_step():
                    self._settle(Outcome.of_error(error, self.rank))
            raise
        else:
            if collective:
                with self.together("close"):
                    pass
        finally:
            self.link.leave()


def _verdict(outcomes: list[Outcome]) -> Outcome:
    if failure := next((outcome for outcome in outcomes if outcome.kind), None):
        return failure
    calls = [outcome.value[0] for outcome in outcomes]
    for rank, call in enumerate(calls):
        if call != calls[0]:
            problem = f"{calls[0]} on rank 0 met {call} on rank {rank}; every rank must make the same calls in turn"
            return Outcome.of_error(UsageError(problem), 0)
    return Outcome(sorted({flag for outcome in outcomes for flag in outcome.value[1]}))


def team_of(group: Any, run: str) -> Team:
    found = find_group(group)
    return Ranks(found, run) if found else Team(group)
