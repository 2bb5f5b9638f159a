"""Finds out which ranks write to the same store. Here those are one node, even if a cluster's disk joins them."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from casckpt._base.errors import CasckptError
from casckpt._distributed.channel import Channel
from casckpt._format.names import LeaseName, new_writer_id
from casckpt._store.repo.repo import Repo


class Seat(NamedTuple):
    """Where one rank stands. The default is that of a run without remotes, which has no need to know."""

    node: int = 0
    """Rank 0's is the first."""
    nodes: int = 1
    number: int = 0
    """Among the ranks of its node."""
    neighbours: int = 1
    """How many those are."""
    remotes: Sequence[str] = ()
    """The URLs of rank 0's remotes that this rank has too."""
    can_spread: bool = False
    """Whether there are several nodes, and a remote that all ranks have and that takes whole steps."""

    @property
    def keeps_replicas(self) -> bool:
        """Whether it needs a share of the replicated state on its own disk, in order to help with the pushes."""
        return bool(self.node and self.remotes)


class _Mark:
    """A lease, so that collectors leave it alone. It has the survey in place of a host, and the rank as its process."""

    def __init__(self, repo: Repo, rank: int) -> None:
        self._repo, self._rank = repo, rank
        self._name: LeaseName | None = None

    def put(self, survey: str) -> None:
        self._name = LeaseName(new_writer_id(self._repo.clock()), survey, self._rank + 1)
        with suppress(CasckptError):  # A rank that cannot write here is a node by itself, or sees the others' marks.
            self._repo.put_empty(self._name.path)

    def lowest_rank(self, survey: str) -> int:
        with suppress(CasckptError):
            leases = filter(None, map(LeaseName.parse, self._repo.names("writers/")))
            return min([self._rank, *(lease.pid - 1 for lease in leases if lease.host == survey)])
        return self._rank

    def remove(self) -> None:
        with suppress(CasckptError):
            self._repo.delete([self._name.path] if self._name else [])


def lead_survey(calls: Channel, repo: Repo, remotes: dict[str, bool]) -> list[Seat]:
    """Every rank's seat. `remotes` says for each URL whether it takes whole steps."""
    mark, survey, size = _Mark(repo, 0), secrets.token_hex(6), calls.connection.size
    seats = [Seat()] * size

    def work() -> None:
        theirs = [list(remotes), *calls.ask("mark", survey, meanwhile=lambda: mark.put(survey))]
        by_lowest = defaultdict(list)
        for rank, lowest in enumerate([0, *calls.ask("look", survey)]):
            by_lowest[lowest].append(rank)
        is_common = any(is_whole and all(url in urls for urls in theirs) for url, is_whole in remotes.items())
        for node, ranks in enumerate(by_lowest.values()):
            for number, rank in enumerate(ranks):
                urls = [url for url in remotes if url in theirs[rank]]
                seats[rank] = Seat(node, len(by_lowest), number, len(ranks), urls, is_common and len(by_lowest) > 1)
        calls.ask_each("sit", {rank: tuple(seats[rank]) for rank in calls.connection.peers})

    try:
        calls.lead(work if remotes else lambda: None)
    finally:
        mark.remove()
    return seats


def follow_survey(calls: Channel, repo: Repo, remotes: list[str]) -> Seat:
    mark, seats = _Mark(repo, calls.connection.rank), [Seat()]

    def put_mark(survey: str) -> list[str]:
        mark.put(survey)
        return remotes

    def sit(*fields: int) -> None:
        mark.remove()
        seats.append(Seat._make(fields))

    calls.follow({"mark": put_mark, "look": mark.lowest_rank, "sit": sit})
    return seats[-1]


def first_ranks(seats: Sequence[Seat]) -> list[int]:
    """The rank that speaks for each node other than rank 0's."""
    return [rank for rank, seat in enumerate(seats) if seat.node and not seat.number]
