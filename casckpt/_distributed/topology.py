"""Finds out which ranks write to the same store. Those count as one node, even if a cluster's disk joins them."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError
from casckpt._distributed.group import Group
from casckpt._format.names import LeaseName, new_writer_id
from casckpt._store.repo.repo import Repository


class RankTopology(NamedTuple):
    """Where one rank stands. The default is that of a run without remotes, which has no need to know."""

    node: int = 0
    """Rank 0's is the first."""
    nodes: int = 1
    local_rank: int = 0
    """Its number among the ranks of its node."""
    ranks_on_node: int = 1
    remotes: Sequence[str] = ()
    """The URLs of rank 0's remotes that this rank has too."""
    can_spread: bool = False
    """Whether there are several nodes, and a remote that all ranks have and that takes whole steps."""

    @property
    def keeps_replicas(self) -> bool:
        """Whether it needs a share of the replicated state on its own disk, in order to help with the pushes."""
        return bool(self.node and self.remotes)

    @property
    def leads_another_node(self) -> bool:
        """Whether it is the first rank of a node other than rank 0's, and so commits and rotates there."""
        return bool(self.node) and not self.local_rank


def survey(group: Group, repo: Repository, remotes: dict[str, bool]) -> list[RankTopology]:
    """Collective. Returns every rank's topology on rank 0, and elsewhere only the rank's own.

    `remotes` says for each URL whether it takes whole steps. Each rank leaves a marker in its store, and sees whose
    else are there. A marker is a lease, so that collectors leave it alone, with the survey's id in place of a host.
    """
    markers: list[str] = []
    try:
        with group.barrier():
            if not (survey_id := group.broadcast(secrets.token_hex(6) if remotes else None)):
                return [RankTopology()] * (1 if group.rank else group.size)
            markers.append(LeaseName(new_writer_id(clock.time()), survey_id, group.rank + 1).path)
            with suppress(CasckptError):  # A rank that cannot write here is a node by itself, or sees the others.
                repo.put_empty(markers[0])
            urls = group.gather(list(remotes))
            group.broadcast(None)  # All markers are there.
            found = _topologies(group.gather(_lowest_rank(repo, survey_id, group.rank)), urls, remotes)
            own = RankTopology(*group.scatter(found))
        return found or [own]
    finally:
        with suppress(CasckptError):
            repo.delete(markers)


def _lowest_rank(repo: Repository, survey_id: str, rank: int) -> int:
    with suppress(CasckptError):
        leases = filter(None, map(LeaseName.parse, repo.names("writers/")))
        return min([rank, *(lease.pid - 1 for lease in leases if lease.host == survey_id)])
    return rank


def _topologies(lowest_seen: list[int], urls: list[Any], remotes: dict[str, bool]) -> list[RankTopology]:
    by_lowest = defaultdict(list)
    for rank, lowest in enumerate(lowest_seen):
        by_lowest[lowest].append(rank)
    has_common_remote = any(is_whole and all(url in own for own in urls) for url, is_whole in remotes.items())
    nodes, found = len(by_lowest), {}
    for node, ranks in enumerate(by_lowest.values()):
        for local_rank, rank in enumerate(ranks):
            shared = [url for url in remotes if url in urls[rank]]
            found[rank] = RankTopology(node, nodes, local_rank, len(ranks), shared, has_common_remote and nodes > 1)
    return [found[rank] for rank in sorted(found)]


def first_ranks(topologies: Sequence[RankTopology]) -> list[int]:
    """Returns the first rank of each node other than rank 0's."""
    return [rank for rank, topology in enumerate(topologies) if topology.leads_another_node]
