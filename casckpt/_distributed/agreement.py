"""What the ranks of a save have to agree on: its tags, its metrics, and the values of what is replicated.

A disagreement never costs the step. It is stored with all that each rank gave, and only then is the refusal raised.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from casckpt._distributed.group import Group
from casckpt._state.replicas import Replicas
from casckpt._store.history.commit import Draft
from casckpt._store.history.resolver import some

# Ranks that each evaluate the same data may add it up in another order.
_TOLERANCE = 1e-6


class Proposal(NamedTuple):
    """The tags and metrics that one rank gives a step, or that all give it together."""

    step: int
    tags: list[str]
    metrics: dict[str, float]
    best: list[str]
    """The metrics that best steps go by, here or on a remote. Only rank 0's list counts."""
    refusal: str = ""
    """Why the save is to raise, once the step is stored."""


def join_proposals(proposals: Sequence[Proposal]) -> Proposal:
    """Returns a proposal with all the ranks' tags, and the lowest rank's value of each metric."""
    first = proposals[0]
    metrics: dict[str, float] = {}
    for proposal in proposals:
        for name, value in proposal.metrics.items():
            metrics.setdefault(name, value)
    refusal = ""
    for name in first.best:
        given = {rank: each.metrics[name] for rank, each in enumerate(proposals) if name in each.metrics}
        if unlike := [rank for rank, value in given.items() if not _is_close(value, metrics[name])]:
            refusal = (
                f"step {first.step} is saved, but without the metric {name!r} that the best step goes by, which is "
                f"{metrics[name]} on rank {min(given)} and {given[unlike[0]]} on rank {unlike[0]}. Average it over "
                "the ranks, as with all_reduce, or pass it on one rank only"
            )
            del metrics[name]  # One rank's value could push out the step that really is the best.
    tags = list(dict.fromkeys(tag for proposal in proposals for tag in proposal.tags))
    return Proposal(first.step, tags, metrics, first.best, refusal)


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_TOLERANCE) or (math.isnan(a) and math.isnan(b))


def compare_replicas(group: Group, draft: Draft, replicas: Replicas | None) -> str:
    """Collective. Finds the replicas that differ between ranks, and returns the refusal for that, if any.

    Those that differ stay in every rank's draft, and the others only in their first rank's. Modules and optimizers
    are compared by digests. The replicas of a DTensor's shard have balances, which add up to 0 if they are equal.
    """
    with group.barrier():
        # Balances travel as text, since a message holds no integer of their size.
        balances = replicas.balances() if replicas else {}
        summaries = group.gather([replicas.digests() if replicas else {}, str(sum(balances.values()))])
        unlike, refusal = _compare_digests(draft.step, [digests for digests, _ in summaries])
        if group.broadcast(sum(int(total) for _, total in summaries) != 0):
            # These need no refusal: like any tensor outside a replicated module, they resume as each rank had them.
            totals = Counter[str]()
            for own in group.gather({name: str(balance) for name, balance in balances.items()}):
                totals.update({name: int(balance) for name, balance in own.items()})
            unlike += [name for name, total in totals.items() if total]
        unlike, refusal = group.broadcast([unlike, refusal])
        if replicas:
            draft.contents = replace(draft.contents, tree=replicas.apply(draft.contents.tree, unlike))
    if unlike:
        draft.is_snapshot = False  # What this rank now has to save was left out of its snapshot.
    return refusal


def _compare_digests(step: int, by_rank: list[dict[str, str]]) -> tuple[list[str], str]:
    """Returns the names whose digest on some rank is not rank 0's, and the refusal. Rank 0 may have more names."""
    lowest_unlike: dict[str, int] = {}
    for rank, digests in enumerate(by_rank):
        for name, digest in digests.items():
            if digest != by_rank[0].get(name):
                lowest_unlike.setdefault(name, rank)
    if not lowest_unlike:
        return [], ""
    first, *others = lowest_unlike
    more = f" (and so do the {some(others)})" if others else ""
    return list(lowest_unlike), (
        f"step {step} is saved with each rank's own values, but the {first} differ between ranks 0 and "
        f"{lowest_unlike[first]}{more}. If they should be replicas, the ranks have drifted apart: check their seeds, "
        "and that all make the same updates. If each rank has its own, wrap it in casckpt.PerRank"
    )
