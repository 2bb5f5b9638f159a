"""Coordinates several ranks. Rank 0 leads: it alone commits, and decides what is rotated, pushed and resumed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from casckpt._backends.urls import open_backend
from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, UsageError
from casckpt._distributed.agreement import Claim, Comparison, compare_replicas, joined
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._distributed.coordinator import Barrier, Coordinator, PushStatus, Restorer, Restorers, Views
from casckpt._distributed.group import Group
from casckpt._distributed.push import PushCoordinator
from casckpt._distributed.push_progress import PushProgress
from casckpt._distributed.rendezvous import Rendezvous, find_rendezvous
from casckpt._distributed.resume import resume_together
from casckpt._distributed.save import RankSave
from casckpt._distributed.shared_lease import require_shared
from casckpt._distributed.topology import RankTopology, first_ranks, survey
from casckpt._format.contents import Contents
from casckpt._format.names import short_hash
from casckpt._state.replicas import Replicas
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.parts import prune_parts
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.commit import Draft, Lineage, last_contents
from casckpt._store.history.history import History
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repository

# `anyone` asks about this often: seconds, and more for each rank, as rank 0 hears them one by one.
_ASKING_INTERVAL, _INTERVAL_PER_RANK = 0.2, 0.01
_LONGEST_STRIDE = 16
# One key-value store answers all ranks, so with many of them each looks for questions less often.
_LOOKING_INTERVAL, _LOOKING_INTERVAL_PER_RANK = 0.02, 0.001


class RankCoordinator(Coordinator):
    def __init__(self, rendezvous: Rendezvous, run: str, is_terminating: Callable[[], bool]) -> None:
        super().__init__(rendezvous)
        self._run, self._is_terminating = run, is_terminating
        self._is_failing = False
        self.connection = Connection(rendezvous, run, lambda: self._is_failing or is_terminating())
        self.rank, self.size = self.connection.rank, self.connection.size
        self._calls, self._rotation = Group(self.connection, "calls"), Group(self.connection, "rotation")
        self._saves = Group(self.connection, "saves", in_background=True)
        self._is_shared = self._has_saved = False
        self._replicas: Replicas | None = None
        """Those of the save that has been proposed."""
        self._compares_later = False
        self._refusal = self._late_refusal = ""
        """What came of a comparison in the background: before its step is stored, and then until it is raised."""
        self._topologies: list[RankTopology] = []
        """Rank 0 knows all, and the others their own."""
        self._stride, self._calls_left, self._asked_at = 1, 0, 0.0

    def attach(
        self, repo: Repository, coordinators: Mapping[str, PushCoordinator], status: Callable[[], PushStatus]
    ) -> None:
        self._repo, self._coordinators = repo, coordinators
        self._progress = PushProgress(self.connection, status)

    def _join(self) -> None:
        """Meets the other ranks. Each of those starts the threads that answer rank 0 as it pushes and rotates."""
        connection = self.connection
        with self._calls.in_step():
            connection.join()
        remotes = {url: coordinator.takes_whole_steps for url, coordinator in self._coordinators.items()}
        self._topologies = survey(self._calls, self._repo, remotes)
        self.topology, interval = self._topologies[0], _LOOKING_INTERVAL + _LOOKING_INTERVAL_PER_RANK * self.size
        for url in self.topology.remotes:
            pushes, coordinator = Group(connection, f"push-{short_hash(url)}"), self._coordinators[url]
            coordinator.connect(pushes, self._topologies)
            if self.rank:
                connection.repeat(partial(pushes.answer, 0, coordinator.sender), interval)
        if self.topology.leads_another_node:
            prune = partial(self._prune_own_parts, Collector(Repository(open_backend(self._repo.url), 0)))
            connection.repeat(partial(self._rotation.answer, 0, SimpleNamespace(prune=prune)), interval)
        if self.topology.can_spread:
            self._progress.start(interval)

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
        slow = clock.monotonic() - self._asked_at > _ASKING_INTERVAL + _INTERVAL_PER_RANK * self.size
        with self.barrier("due") as barrier:
            barrier.raise_flags(up=flag, slow=slow)
        self._stride = 1 if barrier.flags else min(2 * self._stride, _LONGEST_STRIDE)
        self._calls_left, self._asked_at = self._stride - 1, clock.monotonic()
        return "up" in barrier.flags

    @contextmanager
    def closing(self, collective: bool) -> Iterator[None]:
        self._is_failing = not collective  # Most likely a rank has died, and the restart waits for this one.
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
                self._progress.last_part = 0  # Rank 0 has finished, or has given up.
            self.connection.leave()

    def propose(self, barrier: Barrier, draft: Draft, best: list[str], replicas: Replicas | None = None) -> None:
        self._replicas = replicas
        barrier.claim = Claim(draft.step, draft.tags, draft.metrics, best, self._late_refusal)
        # The first save refuses by itself, so that a wrong state shows at once.
        is_urgent = not self._has_saved or bool(replicas and replicas.are_live)
        barrier.raise_flags(replicas=bool(replicas), compare_now=is_urgent)

    def agree(self, barrier: Barrier, draft: Draft) -> str:
        assert barrier.claim
        draft.tags, draft.metrics, refusal = barrier.claim.tags, barrier.claim.metrics, barrier.claim.refusal
        self._refusal, self._late_refusal, self._has_saved = "", "", True
        has_replicas = "replicas" in barrier.flags
        self._compares_later = has_replicas and "compare_now" not in barrier.flags and not refusal
        if self._compares_later or not has_replicas:
            return refusal
        comparison = self._compare_replicas(self._calls, draft)
        if comparison.unlike:
            draft.is_snapshot = False  # What this rank now has to save may have been left out of it.
        return comparison.refusal or refusal

    def _compare_replicas(self, group: Group, draft: Draft) -> Comparison:
        replicas, self._replicas, self._compares_later = self._replicas, None, False
        return compare_replicas(group, draft, replicas)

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

    def save_step(
        self, repo: Repository, draft: Draft, bases: Bases, lineage: Lineage | None, sharded: bool
    ) -> Contents:
        if self._compares_later:
            self._refusal = self._compare_replicas(self._saves, draft).refusal
        draft.is_part = bool(self.rank)
        if self.rank and not bases.previous:  # This is a first save that did not follow a resume.
            with suppress(CasckptError):
                bases.follow(last_contents(History.listed(repo, self._run), self.rank))
        own = RankSave(self._saves, repo, self._run, draft, bases, self.merge, self._topologies, sharded)
        sequence = own.save(lineage)
        if self.rank and draft.in_parts:
            self._progress.last_part = sequence
        self._late_refusal = self._refusal
        return own.stored

    def decide(self, question: Callable[[], bool]) -> bool:
        with self._saves.barrier():
            return self._saves.lead(question)

    def await_pushes(self, deadline: float) -> None:
        self._progress.await_pushes(deadline)

    def prune_parts(self, wanted: Callable[[], Collection[CheckpointId]]) -> None:
        if not self.rank and (ranks := first_ranks(self._topologies)):
            with suppress(LostRankError):  # The training thread hears of it, and the next job prunes.
                self._rotation.ask("prune", dict.fromkeys(ranks, (list(wanted()),)))

    def _prune_own_parts(self, collector: Collector, wanted: list[CheckpointId]) -> None:
        prune_parts(collector, self._run, {(sequence, author) for sequence, author in wanted})

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorers], int], *, is_fork: bool) -> int:
        return resume_together(self._calls, own, self._repo, is_fork, self._topologies, views, choose)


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
