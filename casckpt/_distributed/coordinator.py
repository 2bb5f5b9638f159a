"""What a run needs from the ranks that share it. This class serves one process, and `RankCoordinator` several."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from casckpt._base.errors import UsageError
from casckpt._distributed.agreement import Claim
from casckpt._distributed.push import PushCoordinator
from casckpt._distributed.rendezvous import find_rendezvous
from casckpt._distributed.topology import RankTopology
from casckpt._format.contents import Blob, Contents
from casckpt._format.tables import Extent
from casckpt._state.replicas import Replicas
from casckpt._store.history.checkpoints import CheckpointId, Copy
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.history import History
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WriteSession

Views = Callable[[str], Repository | None]
"""This rank's view of the remote with that URL, if it has such a remote."""


class Restorer(Protocol):
    """The state that a step is fetched for."""

    def plan(self, contents: Contents) -> None:
        """Raises if they do not fit it."""

    def needed_blobs(self) -> list[Blob]:
        """Returns what the last plan is going to read."""

    def missing_extents(self) -> list[Extent]:
        """Returns the boxes that the last plan needs, and for which its contents had no pieces."""

    def fetch(self, copy: Copy, disk: Repository | None = None) -> None:
        """Reads and checks that. What the store `disk` has is taken from there."""

    def apply(self) -> None:
        """Changes the state."""


class Restorers:
    """Those of all ranks, as the first one drives them."""

    nodes = 1

    def __init__(self, own: Restorer) -> None:
        self._own = own

    def fetch_newer_step(self, known: History) -> bool:
        """The first rank may have been on another node, which then has the last manifest. Returns whether so."""
        return False

    def plan(self, copy: Copy, twins: Sequence[Copy]) -> None:
        """The `twins` hold the same chunks, for a rank that cannot read `copy`."""
        self._own.plan(copy.repo.contents(copy.name))

    def pull(self) -> bool:
        """Has each rank copy its part onto its node. Returns False if that failed on any."""
        return True

    def fetch(self, copy: Copy) -> None:
        """`copy` is the one that was planned for, or a new twin of it."""
        self._own.fetch(copy)

    def apply(self) -> None:
        self._own.apply()


class PushStatus(NamedTuple):
    """What rank 0 tells the ranks whose parts it is waiting to push."""

    done: int = 0
    """The sequence number of the newest step up to which nothing is owed."""
    failure: str = ""
    attempt: int = 0
    is_final: bool = False


@dataclass
class Barrier:
    call: str
    """Has to be the same on every rank."""
    flags: set[str] = field(default_factory=set)
    """What this rank raises; after the barrier, what any rank did."""
    claim: Claim | None = None
    """What this rank says of the step to save; after the barrier, what all do."""

    def raise_flags(self, **flags: bool) -> None:
        self.flags |= {name for name, raised in flags.items() if raised}


class Coordinator:
    rank, size = 0, 1
    topology = RankTopology()
    """Known after the first barrier."""
    closed_after_sigterm = False
    """Whether any rank had had SIGTERM by the end of a collective `closing`."""

    def __init__(self, group: object) -> None:
        self._group = group
        self.merge: Callable[[list[Contents]], Contents] | None = None
        """Joins the ranks' contents, if the format's own rules do not."""

    def attach(
        self, repo: Repository, coordinators: Mapping[str, PushCoordinator], status: Callable[[], PushStatus]
    ) -> None:
        """Gives it this rank's store and its remotes by URL, before any other call."""

    @contextmanager
    def barrier(self, call: str) -> Iterator[Barrier]:
        """Ends once every rank has done the block. If it raised on any, it raises on all."""
        if find_rendezvous(self._group):
            raise UsageError(
                "this Run was made before the ranks were initialised; make it afterwards, or pass group=None"
            )
        yield Barrier(call)

    def anyone(self, flag: bool) -> bool:
        """Whether `flag` holds on some rank, the same on all. For a flag that stays up, as it may be seen late."""
        return flag

    @contextmanager
    def closing(self, collective: bool) -> Iterator[None]:
        """For the last work, which is done whatever has become of the others. If `collective`, as in `barrier`."""
        yield

    def propose(self, barrier: Barrier, draft: Draft, best: list[str], replicas: Replicas | None = None) -> None:
        """In a save's barrier, once the last save is written. `best` names the metrics that best steps go by."""

    def agree(self, barrier: Barrier, draft: Draft) -> str:
        """Collective, after that barrier. Completes the draft, and returns what to raise once it is stored, if any."""
        return ""

    def raise_late_refusal(self) -> None:
        """Raises, once, if the last save's replicas were found to differ after it had returned."""

    def arrange(self, draft: Draft, has_shards: bool, has_partitions: bool) -> bool:
        """Collective. Returns whether each rank is to write its own chunks, and marks a draft that goes in parts.

        Shards can be saved in no other way. Partitions, such as FSDP1's moments, can also go through rank 0.
        """
        return False

    def save_step(
        self, repo: Repository, draft: Draft, bases: Bases, lineage: Lineage | None, sharded: bool
    ) -> Contents:
        """Collective. Stores the draft as the next step, and returns what this rank's next save can build on."""
        assert lineage

        def fill(writer: WriteSession) -> Contents:
            stored = draft.store(bases, writer)
            return self.merge([stored]) if self.merge else stored

        return lineage.commit(repo, draft, fill)

    def decide(self, question: Callable[[], bool]) -> bool:
        """Collective, between two attempts at a save. Returns the first rank's answer on all."""
        return question()

    def await_pushes(self, deadline: float) -> None:
        """On a rank other than the first: until the steps that it has a part of are pushed."""

    def prune_parts(self, wanted: Callable[[], Collection[CheckpointId]]) -> None:
        """On the first rank: has the other nodes remove the parts of all other steps."""

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorers], int], *, is_fork: bool) -> int:
        """Collective. The first rank calls `choose`."""
        return choose(Restorers(own))
