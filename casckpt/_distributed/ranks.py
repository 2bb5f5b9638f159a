"""Several ranks as one team. Rank 0 leads: it alone commits, and decides what is rotated, pushed and resumed."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from casckpt._base.errors import UsageError
from casckpt._distributed import resume
from casckpt._distributed.agreement import Claim, Comparison, joined
from casckpt._distributed.channel import Channel, Outcome
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._distributed.duties import Duties
from casckpt._distributed.nodes import Seat, follow_survey, lead_survey
from casckpt._distributed.push import Crew
from casckpt._distributed.rendezvous import Group, find_group
from casckpt._distributed.save import Save
from casckpt._distributed.shared_lease import require_shared
from casckpt._distributed.team import Barrier, PushStatus, Restorer, Restorers, Team, Views
from casckpt._format.contents import Contents
from casckpt._state import merge_ranks
from casckpt._state.replicas import Replicas
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.commit import Draft, Fill
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repo

# `anyone` asks about this often: seconds, and more for each rank, as rank 0 hears them one by one.
_ASKING_INTERVAL, _INTERVAL_PER_RANK = 0.2, 0.01
_LONGEST_STRIDE = 16


class RankTeam(Team):
    def __init__(self, group: Group, run: str, is_terminating: Callable[[], bool]) -> None:
        self._run, self.merge, self._is_terminating = run, merge_ranks, is_terminating
        self.connection = Connection(group, run, is_terminating)
        self.rank, self.size = self.connection.rank, self.connection.size
        self.calls = Channel(self.connection, "calls")
        self._saves = Channel(self.connection, "saves")  # Used in the background, beside the training thread's calls.
        self._is_shared = self._has_saved = False
        self._replicas = Replicas([], self.rank, self.size, None)
        """Those of the save that has been proposed."""
        self._comparison: Comparison | None = None
        """What the next save has to do before it writes."""
        self._late_refusal = ""
        self._seats: list[Seat] = []
        """Rank 0 knows all, and the others their own."""
        self._stride, self._calls_left, self._asked_at = 1, 0, 0.0

    def attach(self, repo: Repo, crews: Mapping[str, Crew], status: Callable[[], PushStatus]) -> None:
        self._repo, self._crews = repo, crews
        self._duties = Duties(self.connection, repo, self._run, crews, status)

    def _join(self) -> None:
        self.connection.join()
        if self.rank:
            self._seats = [follow_survey(self.calls, self._repo, list(self._crews))]
        else:
            remotes = {url: crew.takes_whole_steps for url, crew in self._crews.items()}
            self._seats = lead_survey(self.calls, self._repo, remotes)
        self.seat = self._seats[0]
        self._duties.start(self._seats)

    @contextmanager
    def barrier(self, call: str) -> Iterator[Barrier]:
        barrier = Barrier(call)
        with self.calls.in_step():
            if not self._seats:
                self._join()
            try:
                yield barrier
            except Exception as error:
                self._settle(Outcome.of_error(error, self.rank))
                raise
            flags, claim = self._settle(Outcome([barrier.call, sorted(barrier.flags), barrier.claim])).result()
            barrier.flags, barrier.claim = set(flags), Claim(*claim) if claim else None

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
        collective &= bool(self._seats)
        try:
            yield
        except Exception as error:
            if collective:
                with suppress(LostRankError), self.calls.in_step():
                    self._settle(Outcome.of_error(error, self.rank))
            raise
        else:
            if collective:
                with self.barrier("close") as barrier:
                    barrier.raise_flags(terminated=self._is_terminating())
                self.closed_after_sigterm = "terminated" in barrier.flags
        finally:
            if collective:
                self._duties.last_part = 0  # Rank 0 has finished, or has given up.
            self.connection.leave()

    def propose(self, barrier: Barrier, draft: Draft, best: list[str], replicas: Replicas | None = None) -> None:
        self._replicas = replicas or Replicas([], self.rank, self.size, None)
        barrier.claim = Claim(draft.step, draft.tags, draft.metrics, best, self._late_refusal)
        # The first save refuses by itself, so that a wrong state shows at once.
        barrier.raise_flags(replicas=bool(replicas), compare_now=self._replicas.are_live or not self._has_saved)

    def agree(self, barrier: Barrier, draft: Draft) -> str:
        assert barrier.claim
        draft.tags, draft.metrics = barrier.claim.tags, barrier.claim.metrics
        comparison = Comparison(draft.step, self._replicas)
        self._replicas = Replicas([], self.rank, self.size, None)
        self._comparison, self._late_refusal, self._has_saved = None, "", True
        if "replicas" not in barrier.flags:
            return barrier.claim.refusal
        if "compare_now" not in barrier.flags and not barrier.claim.refusal:
            self._comparison = comparison
            return ""
        if self.rank:
            self.calls.follow(comparison.handlers())
        else:
            self.calls.lead(partial(comparison.lead, self.calls))
        if comparison.unlike:
            draft.is_snapshot = False  # What this rank now has to save may have been left out of it.
        return comparison.refusal or barrier.claim.refusal

    def raise_late_refusal(self) -> None:
        refusal, self._late_refusal = self._late_refusal, ""
        if refusal:
            raise UsageError(refusal)

    def arrange(self, draft: Draft, has_shards: bool, has_partitions: bool) -> bool:
        draft.in_parts = self.seat.can_spread and (has_shards or has_partitions)
        if has_shards and not draft.in_parts:
            self._require_shared_store()
        return has_shards or draft.in_parts

    def _require_shared_store(self) -> None:
        repo = self._repo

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

    def save(self, draft: Draft, bases: Bases, sharded: bool, commit: Callable[[Fill], Contents]) -> Contents:
        comparison, self._comparison = self._comparison, None
        save = Save(self._saves, self._repo, self._run, draft, bases, comparison)
        if self.rank:
            contents = save.follow()
            self._duties.last_part = max(self._duties.last_part, save.sequence)
        else:
            contents = save.lead(sharded, self.merge, commit)
        if comparison:
            self._late_refusal = comparison.refusal
        return contents

    def await_pushes(self, deadline: float) -> None:
        self._duties.await_pushes(deadline)

    def prune_parts(self, wanted: Callable[[], Collection[CheckpointId]]) -> None:
        self._duties.prune_parts(wanted)

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorers], int]) -> int:
        if self.rank:
            return resume.follow(self.calls, own, self._repo, self._run, self.seat, views)
        return resume.lead(self.calls, own, self._repo, self._run, self._seats, choose)


def _verdict(outcomes: list[Outcome]) -> Outcome:
    if failure := next((outcome for outcome in outcomes if outcome.kind), None):
        return failure
    calls = [outcome.value[0] for outcome in outcomes]
    for rank, call in enumerate(calls):
        if call != calls[0]:
            problem = f"{calls[0]} on rank 0 met {call} on rank {rank}; every rank must make the same calls in turn"
            return Outcome.of_error(UsageError(problem), 0)
    flags = sorted({flag for outcome in outcomes for flag in outcome.value[1]})
    claims = [Claim(*outcome.value[2]) for outcome in outcomes if outcome.value[2]]
    return Outcome([flags, joined(claims) if claims else None])


def team_of(group: object, run: str, is_terminating: Callable[[], bool]) -> Team:
    found = find_group(group)
    return RankTeam(found, run, is_terminating) if found else Team(group)
