"""What a run needs from the ranks that share it. `Coordinator` serves one process, and `RankCoordinator` several."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from casckpt._base.errors import UsageError
from casckpt._format.contents import Blob, Contents
from casckpt._format.tables import Extent
from casckpt._state.replicas import Replicas
from casckpt._store.history.checkpoints import CheckpointId, Copy
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.history import History
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WriteSession

if TYPE_CHECKING:  # They import this module in turn.
    from casckpt._distributed.agreement import Proposal
    from casckpt._distributed.push import PushCoordinator

Views = Callable[[str], Repository | None]
"""Returns this rank's view of the remote with that URL, if it has such a remote."""


class Restorer(Protocol):
    """Restores a step into one rank's state."""

    def plan(self, contents: Contents) -> None:
        """Works out what to read, and raises if the contents do not fit the state."""

    def needed_blobs(self) -> list[Blob]:
        """Returns what the last plan is going to read."""

    def missing_extents(self) -> list[Extent]:
        """Returns the slices that the last plan needs, and for which its contents had no shards."""

    def fetch(self, copy: Copy, disk: Repository | None = None) -> None:
        """Reads and checks what the plan needs. What the store `disk` has is taken from there."""

    def apply(self) -> None:
        """Changes the state."""


class Restorers:
    """Drives the restorers of all ranks from the first rank. This class serves one process."""

    nodes = 1

    def __init__(self, own: Restorer) -> None:
        self._own = own

    def fetch_newer_step(self, known: History) -> bool:
        """Copies here the manifest of a newer step that only another node has. Returns whether there was one."""
        return False

    def plan(self, copy: Copy, twins: Sequence[Copy]) -> None:
        """Has each rank plan. The `twins` hold the same chunks, for a rank that cannot read `copy`."""
        self._own.plan(copy.repo.contents(copy.name))

    def pull(self) -> bool:
        """Has each rank copy what it needs onto its node. Returns False if that failed on any."""
        return True

    def fetch(self, copy: Copy) -> None:
        """Has each rank read its bytes. `copy` is the one that was planned for, or a new twin of it."""
        self._own.fetch(copy)

    def apply(self) -> None:
        """Has each rank change its state."""
        self._own.apply()


class PushStatus(NamedTuple):
    """How far rank 0's pushes have got, for the ranks that wait until their shards are pushed."""

    done: int = 0
    """The sequence number of the newest step up to which nothing is owed."""
    failure: str = ""
    attempt: int = 0
    is_final: bool = False


@dataclass
class Barrier:
    """What one rank brings to a barrier. Afterwards it holds what all the ranks brought."""

    call: str
    """Names the call, which has to be the same on every rank."""
    flags: set[str] = field(default_factory=set)
    proposal: "Proposal | None" = None

    def raise_flags(self, **flags: bool) -> None:
        """Adds the names of those that are true to `flags`."""
        self.flags |= {name for name, raised in flags.items() if raised}


class Coordinator:
    """Coordinates a run that has one process. Methods that are called collective have to be called on every rank."""

    rank, size = 0, 1
    keeps_replicas = False
    """Whether this rank stores a share of the replicated state, to help push it. Known after the first barrier."""
    closed_after_sigterm = False
    """Whether any rank had had SIGTERM by the end of a collective `closing`."""

    def __init__(self, *, is_for_all_ranks: bool = False) -> None:
        """If the run `is_for_all_ranks`, it is refused once this process turns out to be one of several."""
        self._is_for_all_ranks = is_for_all_ranks
        self.merge: Callable[[list[Contents]], Contents] | None = None
        """Joins the ranks' contents, if the format's own rules do not."""

    def attach(
        self, repo: Repository, coordinators: Mapping[str, "PushCoordinator"], status: Callable[[], PushStatus]
    ) -> None:
        """Gives it this rank's store and its remotes by URL, before any other call."""

    @contextmanager
    def barrier(self, call: str) -> Iterator[Barrier]:
        """Collective. Ends once every rank has done the block. If it raised on any, it raises on all."""
        if self._is_for_all_ranks and framework_with_ranks():
            raise UsageError(
                "this Run was made before the ranks were initialised; make it afterwards, or pass group=None"
            )
        yield Barrier(call)

    def anyone(self, flag: bool) -> bool:
        """Collective. Returns whether `flag` holds on some rank. It may be seen some calls late, so it must stay up."""
        return flag

    @contextmanager
    def closing(self, collective: bool) -> Iterator[None]:
        """Surrounds a run's last work, and then leaves the ranks. If `collective`, it ends in a barrier."""
        yield

    def propose(self, barrier: Barrier, draft: Draft, best: list[str], replicas: Replicas | None = None) -> None:
        """Brings this rank's tags and metrics to a save's barrier. `best` names the metrics that best steps go by."""

    def agree(self, barrier: Barrier, draft: Draft) -> str:
        """Collective. Completes the draft after that barrier. Returns what to raise once it is stored, if anything."""
        return ""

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
        """Collective. Returns the first rank's answer on all. It is for use between two attempts at a save."""
        return question()

    def await_pushes(self, deadline: float) -> None:
        """Waits, on a rank other than the first, until the steps that it has a part of are pushed."""

    def prune_parts(self, wanted: Callable[[], Collection[CheckpointId]]) -> None:
        """Has the other nodes remove their parts of the steps that are not `wanted`. Only the first rank acts."""

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorers], int], *, is_fork: bool) -> int:
        """Collective. The first rank calls `choose`, whose result all return, and the others do as it asks."""
        return choose(Restorers(own))


def framework_with_ranks() -> str | None:
    """Returns "torch" or "jax" if that has made this process one of several ranks. It imports neither."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return "torch"
    jax_state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax_state and jax_state.client is not None and jax_state.num_processes > 1:
        return "jax"
    return None
