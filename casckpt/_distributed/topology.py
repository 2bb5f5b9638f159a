"""Finds out which ranks write to the same store. Those count as one node, even if a cluster's disk joins them."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError
from casckpt._distributed.group import Group
from casckpt._format.names import LeaseName, new_writer_id
from casckpt._store.repo.repo import Repository


class RankTopology(NamedTuple):
    """Where one rank stands among the nodes. The default is that of a run without remotes, which need not know."""

    node: int = 0
    """The number of its node. Rank 0 is on node 0."""
    nodes: int = 1
    local_rank: int = 0
    """Its number among the ranks of its node. The first is the node's leader, which commits and rotates there."""
    ranks_on_node: int = 1
    remotes: Sequence[str] = ()
    """The URLs of rank 0's remotes that this rank has too."""
    can_save_in_parts: bool = False
    """Whether there are several nodes, and a remote that all ranks have and that takes whole steps."""

    @property
    def leads_another_node(self) -> bool:
        """Whether it is the leader of a node other than rank 0's."""
        return self.node > 0 and self.local_rank == 0


def other_node_leaders(topologies: Sequence[RankTopology]) -> list[int]:
    """Returns the leader of each node other than rank 0's."""
    return [rank for rank, topology in enumerate(topologies) if topology.leads_another_node]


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
            found = _topologies(group.gather(_lowest_rank_seen(repo, survey_id, group.rank)), urls, remotes)
            own = RankTopology(*group.scatter(found))
        return found or [own]
    finally:
        with suppress(CasckptError):
            repo.delete(markers)


def _lowest_rank_seen(repo: Repository, survey_id: str, rank: int) -> int:
    with suppress(CasckptError):
        leases = filter(None, map(LeaseName.parse, repo.names("writers/")))
        return min([rank, *(lease.pid - 1 for lease in leases if lease.host == survey_id)])
    return rank


def _topologies(lowest_seen: list[int], urls: list[list[str]], remotes: dict[str, bool]) -> list[RankTopology]:
    """Puts the ranks that saw the same lowest rank on one node. `urls` has the remotes of each rank."""
    nodes = defaultdict(list)
    for rank, lowest in enumerate(lowest_seen):
        nodes[lowest].append(rank)
    has_common_remote = any(is_whole and all(url in own for own in urls) for url, is_whole in remotes.items())
    in_parts = has_common_remote and len(nodes) > 1
    found = {}
    for node, ranks in enumerate(nodes.values()):
        for local_rank, rank in enumerate(ranks):
            shared = [url for url in remotes if url in urls[rank]]
            found[rank] = RankTopology(node, len(nodes), local_rank, len(ranks), shared, in_parts)
    return [found[rank] for rank in sorted(found)]
