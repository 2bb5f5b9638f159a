"""Coordinates several ranks. Rank 0 leads: it alone commits, and decides what is rotated, pushed and resumed."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from casckpt._base.errors import CasckptError, UsageError
from casckpt._distributed import resume
from casckpt._distributed.agreement import Claim, compare_replicas, joined
from casckpt._distributed.background import BackgroundService
from casckpt._distributed.channel import Channel
from casckpt._distributed.connection import Connection
from casckpt._distributed.coordinator import Barrier, Coordinator, PushStatus, Restorer, Restorers, Views
from casckpt._distributed.gathered_save import GatheredSave
from casckpt._distributed.group import RankGroup
from casckpt._distributed.push import PushCoordinator
from casckpt._distributed.rendezvous import Rendezvous, find_rendezvous
from casckpt._distributed.save import SaveLayout
from casckpt._distributed.sharded_save import ShardedSave
from casckpt._distributed.shared_lease import require_shared
from casckpt._distributed.topology import RankTopology, survey
from casckpt._state.replicas import Replicas
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.commit import Draft, last_contents
from casckpt._store.history.history import History
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repository

# `anyone` asks about this often: seconds, and more for each rank, as rank 0 hears them one by one.
_ASKING_INTERVAL, _INTERVAL_PER_RANK = 0.2, 0.01
_LONGEST_STRIDE = 16


class RankCoordinator(Coordinator):
    def __init__(self, rendezvous: Rendezvous, run: str, is_terminating: Callable[[], bool]) -> None:
        super().__init__(rendezvous)
        self._run, self._is_terminating = run, is_terminating
        self.connection = Connection(rendezvous, run, is_terminating)
        self.rank, self.size = self.connection.rank, self.connection.size
        self._channel = Channel(self.connection, "calls")
        self._calls = RankGroup(self._channel)
        self._saves = RankGroup(Channel(self.connection, "saves"), in_background=True)
        self._is_shared = self._has_saved = False
        self._replicas: Replicas | None = None
        """Those of the save that has been proposed, until they are compared."""
        self._refusal = self._late_refusal = ""
        self._topologies: list[RankTopology] = []
        """Rank 0 knows all, and the others their own."""
        self._stride, self._calls_left, self._asked_at = 1, 0, 0.0

    def attach(
        self, repo: Repository, coordinators: Mapping[str, PushCoordinator], status: Callable[[], PushStatus]
    ) -> None:
        self._repo, self._coordinators = repo, coordinators
        self._service = BackgroundService(self.connection, repo, self._run, coordinators, status)

    def _join(self) -> None:
        with self._channel.in_step():
            self.connection.join()
        remotes = {url: coordinator.takes_whole_steps for url, coordinator in self._coordinators.items()}
        self._topologies = survey(self._calls, self._repo, remotes)
        self.topology = self._topologies[0]
        self._service.start(self._topologies)

    @contextmanager
    def barrier(self, call: str) -> Iterator[Barrier]:
        if not self._topologies:
            self._join()
        with self._calls.barrier(_join_barriers) as vote:
            yield (barrier := Barrier(call))
            vote.value = [barrier.call, sorted(barrier.flags), barrier.claim]
        flags, claim = vote.value
        barrier.flags, barrier.claim = set(flags), Claim(*claim) if claim else None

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
        collective &= bool(self._topologies)
        try:
            yield
        except Exception:
            if collective:
                with suppress(Exception), self._calls.barrier():  # This only tells the others.
                    raise
            raise
        else:
            if collective:
                with self.barrier("close") as barrier:
                    barrier.raise_flags(terminated=self._is_terminating())
                self.closed_after_sigterm = "terminated" in barrier.flags
        finally:
            if collective:
                self._service.last_part = 0  # Rank 0 has finished, or has given up.
            self.connection.leave()

    def propose(self, barrier: Barrier, draft: Draft, best: list[str], replicas: Replicas | None = None) -> None:
        self._replicas = replicas or Replicas([], self.rank, self.size, None)
        barrier.claim = Claim(draft.step, draft.tags, draft.metrics, best, self._late_refusal)
        # The first save refuses by itself, so that a wrong state shows at once.
        barrier.raise_flags(replicas=bool(replicas), compare_now=self._replicas.are_live or not self._has_saved)

    def agree(self, barrier: Barrier, draft: Draft) -> str:
        assert barrier.claim
        self._refusal = ""
        draft.tags, draft.metrics = barrier.claim.tags, barrier.claim.metrics
        replicas, self._late_refusal, self._has_saved = self._replicas, "", True
        if "replicas" in barrier.flags and "compare_now" not in barrier.flags and not barrier.claim.refusal:
            return ""  # They are compared in the background.
        self._replicas = None
        if "replicas" not in barrier.flags or replicas is None:
            return barrier.claim.refusal
        comparison = compare_replicas(self._calls, draft.step, replicas)
        if comparison.unlike:
            draft.is_snapshot = False  # What this rank now has to save may have been left out of it.
        return comparison.refusal or barrier.claim.refusal

    def raise_late_refusal(self) -> None:
        refusal, self._late_refusal = self._late_refusal, ""
        if refusal:
            raise UsageError(refusal)

    def arrange(self, draft: Draft, has_shards: bool, has_partitions: bool) -> bool:
        draft.in_parts = self.topology.can_spread and (has_shards or has_partitions)
        if has_shards and not draft.in_parts:
            self._require_shared_store()
        return has_shards or draft.in_parts

    def _require_shared_store(self) -> None:
        if self._is_shared:
            return
        with ExitStack() as leases, self._calls.barrier():
            if self.rank:
                require_shared(self._repo, self._calls.broadcast(None))
            else:
                leases.callback((lease := Lease(self._repo)).release)
                self._calls.broadcast(lease.writer)
        self._is_shared = True

    @contextmanager
    def saving(self, repo: Repository, draft: Draft, bases: Bases, *, sharded: bool) -> Iterator[SaveLayout]:
        replicas, self._replicas = self._replicas, None
        if replicas is not None:
            self._refusal = compare_replicas(self._saves, draft.step, replicas).refusal
        draft.is_part = bool(self.rank)
        if self.rank and not bases.previous:  # This is a first save that did not follow a resume.
            with suppress(CasckptError):
                bases.follow(last_contents(History.listed(repo, self._run), self.rank))
        arguments = (self._saves, repo, draft, bases, self.merge, self._topologies)
        yield (layout := ShardedSave(*arguments, self._run) if sharded else GatheredSave(*arguments))
        self._service.last_part = max(self._service.last_part, layout.sequence)
        self._late_refusal = self._refusal

    def decide(self, question: Callable[[], bool]) -> bool:
        return self._saves.decide(question)

    def await_pushes(self, deadline: float) -> None:
        self._service.await_pushes(deadline)

    def prune_parts(self, wanted: Callable[[], Collection[CheckpointId]]) -> None:
        self._service.prune_parts(wanted)

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorers], int]) -> int:
        if self.rank:
            return resume.follow(self._channel, own, self._repo, self._run, self.topology, views)
        return resume.lead(self._channel, own, self._repo, self._run, self._topologies, choose)


def _join_barriers(votes: list[Any]) -> list[Any]:
    calls, flags, claims = zip(*votes, strict=True)
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise UsageError(
                f"{calls[0]} on rank 0 met {call} on rank {rank}; every rank must make the same calls in turn"
            )
    given = [Claim(*claim) for claim in claims if claim]
    return [sorted(set().union(*flags)), joined(given) if given else None]


def coordinator_of(group: object, run: str, is_terminating: Callable[[], bool]) -> Coordinator:
    found = find_rendezvous(group)
    return RankCoordinator(found, run, is_terminating) if found else Coordinator(group)
