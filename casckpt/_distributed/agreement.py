"""What the ranks of a save have to agree on: its tags, its metrics, and the values of what is replicated.

A disagreement never costs the step. It is stored with all that each rank gave, and only then is the refusal raised.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from casckpt._distributed.group import Group
from casckpt._state.replicas import Replicas
from casckpt._store.history.commit import Draft
from casckpt._store.history.resolver import some

# Ranks that each evaluate the same data may add it up in another order.
_TOLERANCE = 1e-6


class Claim(NamedTuple):
    """What one rank says of a step, or what all say together."""

    step: int
    tags: list[str]
    metrics: dict[str, float]
    best: list[str]
    """The metrics that best steps go by, here or on a remote. Rank 0's count."""
    refusal: str
    """Why the save is to raise, once the step is stored."""


def joined(claims: Sequence[Claim]) -> Claim:
    """All tags, and the lowest rank's value of each metric."""
    step, best = claims[0].step, claims[0].best
    metrics: dict[str, float] = {}
    for claim in claims:
        for name, value in claim.metrics.items():
            metrics.setdefault(name, value)
    refusal = next((claim.refusal for claim in claims if claim.refusal), "")
    for name in best:
        given = [(rank, claim.metrics[name]) for rank, claim in enumerate(claims) if name in claim.metrics]
        if unlike := [(rank, value) for rank, value in given if not _is_close(value, metrics[name])]:
            refusal = (
                f"step {step} is saved, but without the metric {name!r} that the best step goes by, which is "
                f"{metrics[name]} on rank {given[0][0]} and {unlike[0][1]} on rank {unlike[0][0]}. Average it over "
                "the ranks, as with all_reduce, or pass it on one rank only"
            )
            del metrics[name]  # One rank's value could push out the step that really is the best.
    tags = list(dict.fromkeys(tag for claim in claims for tag in claim.tags))
    return Claim(step, tags, metrics, best, refusal)


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_TOLERANCE) or (math.isnan(a) and math.isnan(b))


class Comparison(NamedTuple):
    """What came of comparing a step's replicas. It is the same on all ranks."""

    unlike: list[str]
    refusal: str


def compare_replicas(group: Group, draft: Draft, replicas: Replicas | None) -> Comparison:
    """Collective. Leaves in the draft the replicas that differ, and the others only on their first rank."""
    with group.barrier():
        balances = replicas.balances() if replicas else {}
        # Sums travel as text, since a message holds no integer of their size.
        summaries = group.gather([replicas.digests() if replicas else {}, str(sum(balances.values()))])
        unlike, refusal = _compare_digests(draft.step, [digests for digests, _ in summaries]) if summaries else ([], "")
        if group.broadcast(bool(sum(int(total) for _, total in summaries))):
            unlike += _unlike_dtensors(group.gather({name: str(total) for name, total in balances.items()}))
        comparison = Comparison(*group.broadcast([unlike, refusal]))
        if replicas:
            draft.contents = replace(draft.contents, tree=replicas.apply(draft.contents.tree, comparison.unlike))
    return comparison


def _compare_digests(step: int, by_rank: list[dict[str, str]]) -> Comparison:
    own, *theirs = by_rank
    # What only rank 0 has, such as an average of the weights, is no disagreement.
    unlike = [(name, rank) for rank, found in enumerate(theirs, 1) for name in found if found[name] != own.get(name)]
    if not unlike:
        return Comparison([], "")
    names = list(dict.fromkeys(name for name, _ in unlike))
    more = f" (and so do the {some(names[1:])})" if names[1:] else ""
    return Comparison(
        names,
        f"step {step} is saved with each rank's own values, but the {names[0]} differ between ranks 0 and "
        f"{unlike[0][1]}{more}. If they should be replicas, the ranks have drifted apart: check their seeds, and that "
        "all make the same updates. If each rank has its own, wrap it in casckpt.PerRank",
    )


def _unlike_dtensors(balances: list[Any]) -> list[str]:
    """These need no refusal: like any tensor outside a replicated module, they resume as each rank had them."""
    totals = Counter[str]()
    for own in balances:
        totals.update({name: int(balance) for name, balance in own.items()})
    return [name for name, total in totals.items() if total]
