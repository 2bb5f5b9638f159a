"""Several ranks as one team. Rank 0 leads: it alone commits, rotates, pushes and chooses the step to resume."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from casckpt._base.errors import UsageError
from casckpt._distributed import resume, save
from casckpt._distributed.channel import Channel, Outcome
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._distributed.rendezvous import Group, find_group
from casckpt._distributed.shared_lease import require_shared
from casckpt._distributed.team import Barrier, Restorer, Team, Views
from casckpt._format.contents import Contents
from casckpt._store.history.commit import Draft, Fill
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repo

# `anyone` asks about this often: seconds, and more for each rank, as rank 0 hears them one by one.
_ASKING_INTERVAL, _INTERVAL_PER_RANK = 0.2, 0.01
_LONGEST_STRIDE = 16


class RankTeam(Team):
    def __init__(self, group: Group, run: str, is_terminating: Callable[[], bool]) -> None:
        self.connection = Connection(group, run, is_terminating)
        self.rank, self.size = self.connection.rank, self.connection.size
        self.calls = Channel(self.connection, "calls")
        self._saves = Channel(self.connection, "saves")  # Used in the background, beside the training thread's calls.
        self._is_shared = False
        self._stride, self._calls_left, self._asked_at = 1, 0, 0.0

    @contextmanager
    def barrier(self, call: str) -> Iterator[Barrier]:
        barrier = Barrier(call)
        with self.calls.in_step():
            self.connection.join()
            try:
                yield barrier
            except Exception as error:
                self._settle(Outcome.of_error(error, self.rank))
                raise
            barrier.flags = set(self._settle(Outcome([barrier.call, sorted(barrier.flags)])).result())

    def _settle(self, own: Outcome) -> Outcome:
        connection, channel = self.connection, self.calls.name
        if self.rank:
            connection.send(channel, 0, own)
            return Outcome(*connection.receive(channel, 0)[1])
        verdict = _verdict(
            [own, *(Outcome(*connection.receive(channel, rank, remind=True)) for rank in connection.peers)]
        )
        self.calls.tell(None, verdict)
        return verdict

    def anyone(self, flag: bool) -> bool:
        # Quick steps do not each pay for a barrier: all ranks count off the same number of calls between two.
        if self._calls_left:
            self._calls_left -= 1
            return False
        slow = time.monotonic() - self._asked_at > _ASKING_INTERVAL + _INTERVAL_PER_RANK * self.size
        with self.barrier("due") as barrier:
            barrier.raise_flags(up=flag, slow=slow)
        self._stride = 1 if barrier.flags else min(2 * self._stride, _LONGEST_STRIDE)
        self._calls_left, self._asked_at = self._stride - 1, time.monotonic()
        return "up" in barrier.flags

    @contextmanager
    def closing(self, collective: bool) -> Iterator[None]:
        # A Run that was only read from has nobody to wait for.
        collective &= self.connection.joined
        try:
            yield
        except Exception as error:
            if collective:
                with suppress(LostRankError), self.calls.in_step():
                    self._settle(Outcome.of_error(error, self.rank))
            raise
        else:
            if collective:
                with self.barrier("close"):
                    pass
        finally:
            self.connection.leave()

    def require_shared_store(self, repo: Repo) -> None:
        def show_lease() -> None:
            lease = Lease(repo)
            try:
                self.calls.ask("look", lease.writer)
            finally:
                lease.release()

        if self._is_shared:
            return
        if self.rank:
            self.calls.follow({"look": lambda writer: require_shared(repo, writer)})
        else:
            self.calls.lead(show_lease)
        self._is_shared = True

    def save(
        self, repo: Repo, draft: Draft, bases: Bases, sharded: bool, commit: Callable[[Fill], Contents]
    ) -> Contents:
        if self.rank:
            return save.follow(self._saves, repo, draft, bases)
        return save.lead(self._saves, draft, bases, sharded, commit)

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorer], int]) -> int:
        return resume.follow(self.calls, own, views) if self.rank else resume.lead(self.calls, own, views, choose)


def _verdict(outcomes: list[Outcome]) -> Outcome:
    if failure := next((outcome for outcome in outcomes if outcome.kind), None):
        return failure
    calls = [outcome.value[0] for outcome in outcomes]
    for rank, call in enumerate(calls):
        if call != calls[0]:
            problem = f"{calls[0]} on rank 0 met {call} on rank {rank}; every rank must make the same calls in turn"
            return Outcome.of_error(UsageError(problem), 0)
    return Outcome(sorted({flag for outcome in outcomes for flag in outcome.value[1]}))


def team_of(group: object, run: str, is_terminating: Callable[[], bool]) -> Team:
    found = find_group(group)
    return RankTeam(found, run, is_terminating) if found else Team(group)
