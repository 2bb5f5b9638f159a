"""Coordinates several ranks. Rank 0 leads: it alone commits, and decides what is rotated, pushed and resumed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from casckpt._backends.urls import open_backend
from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, UsageError
from casckpt._distributed.agreement import Proposal, compare_replicas, join_proposals
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._distributed.coordinator import Barrier, Coordinator, PushStatus, Restorer, Restorers, Views
from casckpt._distributed.group import Group
from casckpt._distributed.push import PushCoordinator
from casckpt._distributed.push_progress import PushProgress
from casckpt._distributed.rendezvous import Rendezvous, find_rendezvous
from casckpt._distributed.resume import resume_together
from casckpt._distributed.save import RankSave
from casckpt._distributed.shared_lease import sees_lease
from casckpt._distributed.topology import RankTopology, other_node_leaders, survey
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
_ASKING_INTERVAL, _ASKING_INTERVAL_PER_RANK = 0.2, 0.01
_LONGEST_STRIDE = 16
# One key-value store answers all ranks, so with many of them each looks for questions less often.
_LOOKING_INTERVAL, _LOOKING_INTERVAL_PER_RANK = 0.02, 0.001


def coordinator_of(group: object, run: str, is_terminating: Callable[[], bool]) -> Coordinator:
    """Returns the coordinator for the ranks that `Run`'s argument `group` names."""
    if rendezvous := find_rendezvous(group):
        return RankCoordinator(rendezvous, run, is_terminating)
    return Coordinator(is_for_all_ranks=isinstance(group, str))


class RankCoordinator(Coordinator):
    """Coordinates a run that has several ranks. `Coordinator` says what each method does."""

    def __init__(self, rendezvous: Rendezvous, run: str, is_terminating: Callable[[], bool]) -> None:
        super().__init__()
        self._run = run
        self._is_terminating = is_terminating
        self._is_failing = False
        self.connection = Connection(rendezvous, run, lambda: self._is_failing or is_terminating())
        self.rank, self.size = self.connection.rank, self.connection.size
        # Each thread that talks has a conversation of its own.
        self._calls = Group(self.connection, "calls")
        self._saves = Group(self.connection, "saves", in_background=True)
        self._rotation = Group(self.connection, "rotation")
        self._topologies: list[RankTopology] = []
        """Rank 0 knows all, and the others their own. It is empty until the ranks have met."""
        self._has_shared_store = False
        self._replicas: Replicas | None = None
        """Those of the save that has been proposed, until they are compared."""
        self._stride, self._calls_to_skip = 1, 0
        self._asked_at = 0.0

    def attach(
        self, repo: Repository, coordinators: Mapping[str, PushCoordinator], status: Callable[[], PushStatus]
    ) -> None:
        self._repo, self._pushes = repo, coordinators
        self._progress = PushProgress(self.connection, status)

    def _join(self) -> None:
        """Meets the other ranks. Each of those starts the threads that answer rank 0 as it pushes and rotates."""
        connection = self.connection
        with self._calls.interruptible():
            connection.join()
        remotes = {url: push.takes_whole_steps for url, push in self._pushes.items()}
        self._topologies = survey(self._calls, self._repo, remotes)
        own = self._topologies[0]
        self.keeps_replicas = bool(own.node and own.remotes)
        interval = _LOOKING_INTERVAL + _LOOKING_INTERVAL_PER_RANK * self.size
        for url in own.remotes:
            group = Group(connection, f"push-{short_hash(url)}")
            self._pushes[url].connect(group, self._topologies)
            if self.rank:
                connection.repeat(partial(group.answer, 0, self._pushes[url].sender), interval)
        if own.leads_another_node:
            prune = partial(self._prune_own_parts, Collector(Repository(open_backend(self._repo.url), 0)))
            connection.repeat(partial(self._rotation.answer, 0, SimpleNamespace(prune=prune)), interval)
        if own.can_save_in_parts:
            self._progress.start(interval)

    @contextmanager
    def barrier(self, call: str) -> Iterator[Barrier]:
        if not self._topologies:
            self._join()
        barrier = Barrier(call)
        with self._calls.barrier(_join_barriers) as vote:
            yield barrier
            vote.value = [barrier.call, sorted(barrier.flags), barrier.proposal]
        flags, proposal = vote.value
        barrier.flags = set(flags)
        barrier.proposal = Proposal(*proposal) if proposal else None

    def anyone(self, flag: bool) -> bool:
        # Quick steps do not each pay for a barrier: all ranks skip the same number of calls between two.
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return False
        slow = clock.monotonic() - self._asked_at > _ASKING_INTERVAL + _ASKING_INTERVAL_PER_RANK * self.size
        with self.barrier("due") as barrier:
            barrier.raise_flags(up=flag, slow=slow)
        self._stride = 1 if barrier.flags else min(2 * self._stride, _LONGEST_STRIDE)
        self._calls_to_skip = self._stride - 1
        self._asked_at = clock.monotonic()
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
        barrier.proposal = Proposal(draft.step, draft.tags, draft.metrics, best)
        barrier.raise_flags(replicas=bool(replicas))

    def agree(self, barrier: Barrier, draft: Draft) -> str:
        assert barrier.proposal
        draft.tags, draft.metrics = barrier.proposal.tags, barrier.proposal.metrics
        replicas, self._replicas = self._replicas, None
        drift = compare_replicas(self._calls, draft, replicas) if "replicas" in barrier.flags else ""
        return drift or barrier.proposal.refusal

    def arrange(self, draft: Draft, has_shards: bool, has_partitions: bool) -> bool:
        draft.in_parts = self._topologies[0].can_save_in_parts and (has_shards or has_partitions)
        if has_shards and not draft.in_parts and not self._has_shared_store:
            self._require_shared_store()
        return has_shards or draft.in_parts

    def _require_shared_store(self) -> None:
        """Collective. Raises unless every rank sees a lease that rank 0 puts."""
        with ExitStack() as leases, self._calls.barrier():
            if not self.rank:
                lease = Lease(self._repo)
                leases.callback(lease.release)
                self._calls.broadcast(lease.writer)
            elif not sees_lease(self._repo, self._calls.broadcast(None)):
                raise UsageError(
                    "sharded state needs a store that all ranks see, or else a remote that all ranks have, and "
                    f"{self._repo.url} here is not the folder that the first rank writes to; use a shared disk, or "
                    "pass remotes=[URL] with the same URL on every rank"
                )
        self._has_shared_store = True

    def save_step(
        self, repo: Repository, draft: Draft, bases: Bases, lineage: Lineage | None, sharded: bool
    ) -> Contents:
        draft.is_part = bool(self.rank)
        if self.rank and not bases.previous:  # This is a first save that did not follow a resume.
            with suppress(CasckptError):
                bases.follow(last_contents(History.listed(repo, self._run), self.rank))
        own = RankSave(self._saves, repo, self._run, draft, bases, self.merge, self._topologies, sharded)
        sequence = own.save(lineage)
        if self.rank and draft.in_parts:
            self._progress.last_part = sequence
        return own.stored

    def decide(self, question: Callable[[], bool]) -> bool:
        with self._saves.barrier():
            return self._saves.lead(question)

    def await_pushes(self, deadline: float) -> None:
        self._progress.await_pushes(deadline)

    def prune_parts(self, wanted: Callable[[], Collection[CheckpointId]]) -> None:
        if not self.rank and (ranks := other_node_leaders(self._topologies)):
            with suppress(LostRankError):  # The training thread hears of it, and the next job prunes.
                self._rotation.ask("prune", dict.fromkeys(ranks, (list(wanted()),)))

    def _prune_own_parts(self, collector: Collector, wanted: list[CheckpointId]) -> None:
        prune_parts(collector, self._run, {(sequence, author) for sequence, author in wanted})

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorers], int], *, is_fork: bool) -> int:
        return resume_together(self._calls, own, self._repo, is_fork, self._topologies, views, choose)


def _join_barriers(votes: list[Any]) -> list[Any]:
    """Returns the flags that any rank raised, and the joined proposal. Raises if the ranks made different calls."""
    calls, flags, proposals = zip(*votes, strict=True)
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise UsageError(
                f"{calls[0]} on rank 0 met {call} on rank {rank}; every rank must make the same calls in turn"
            )
    given = [Proposal(*proposal) for proposal in proposals if proposal]
    return [sorted(set().union(*flags)), join_proposals(given) if given else None]
