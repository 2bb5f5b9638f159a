"""What a run needs from the ranks that share it. This class is the team of one process; `RankTeam` has several."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from casckpt._base.errors import UsageError
from casckpt._distributed.rendezvous import find_group
from casckpt._format.contents import Contents
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.commit import Draft, Fill
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.repo import Repo

Views = Callable[[str | None], Repo | None]
"""This rank's view of the remote with that URL, if it has such a remote, or with None of its own store."""


class Restorer(Protocol):
    """The state that a step is fetched for."""

    def plan(self, contents: Contents) -> None:
        """Raises if they do not fit it."""

    def fetch(self, copy: Copy) -> None:
        """Reads and checks what the last plan needs."""

    def apply(self) -> None:
        """Changes the state."""


@dataclass
class Barrier:
    call: str
    """Has to be the same on every rank."""
    flags: set[str] = field(default_factory=set)
    """What this rank raises; after the barrier, what any rank did."""

    def raise_flags(self, **flags: bool) -> None:
        self.flags |= {name for name, raised in flags.items() if raised}


class Team:
    rank, size = 0, 1

    def __init__(self, group: object) -> None:
        self._group = group

    @contextmanager
    def barrier(self, call: str) -> Iterator[Barrier]:
        """Ends once every rank has done the block. If it raised on any, it raises on all."""
        if find_group(self._group):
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

    def require_shared_store(self, repo: Repo) -> None:
        """Collective. Raises unless every rank sees this store."""

    def save(
        self, repo: Repo, draft: Draft, bases: Bases, sharded: bool, commit: Callable[[Fill], Contents]
    ) -> Contents:
        """Collective. The first rank calls `commit`. Returns what this rank's next save can build on."""
        return commit(partial(draft.store, bases))

    def resume(self, own: Restorer, views: Views, choose: Callable[[Restorer], int]) -> int:
        """Collective. The first rank calls `choose`, with a restorer that drives every rank's `own`."""
        return choose(own)
