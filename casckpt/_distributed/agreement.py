"""What the ranks of a save have to agree on: its tags, its metrics, and the values of what is replicated.

A disagreement never costs the step. It is stored with all that each rank gave, and only then is the refusal raised.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from casckpt._distributed.channel import Channel, Handlers
from casckpt._state.replicas import Replicas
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


class Comparison:
    """One rank's side of comparing a step's replicas. Those that differ are then saved by every rank."""

    def __init__(self, step: int, replicas: Replicas) -> None:
        self._step, self._replicas = step, replicas
        self.unlike: list[str] = []
        self.refusal = ""
        """Both are set on every rank, if some differ."""
        self._is_done = False

    def lead(self, channel: Channel) -> None:
        """On rank 0, while the others answer with `handlers`. It does nothing when a write is tried again."""
        if self._is_done:
            return
        summaries: list[tuple[dict[str, str], str]] = []
        summaries += channel.ask("summarize", meanwhile=lambda: summaries.append(self._summarize()))
        own, *theirs = (digests for digests, _ in summaries)
        # What only rank 0 has, such as an average of the weights, is no disagreement.
        unlike = [
            (name, rank) for rank, digests in enumerate(theirs, 1) for name in digests if digests[name] != own.get(name)
        ]
        names = list(dict.fromkeys(name for name, _ in unlike))
        if unlike:
            name, rank = unlike[0]
            more = f" (and so do the {some(names[1:])})" if names[1:] else ""
            self.refusal = (
                f"step {self._step} is saved with each rank's own values, but the {name} differ between ranks 0 and "
                f"{rank}{more}. If they should be replicas, the ranks have drifted apart: check their seeds, and that "
                "all make the same updates. If each rank has its own, wrap it in casckpt.PerRank"
            )
        if sum(int(total) for _, total in summaries):
            names += self._unlike_dtensors(channel)
        self._keep_only(names, self.refusal)
        channel.ask("keep_only", names, self.refusal)
        self._is_done = True

    def _unlike_dtensors(self, channel: Channel) -> list[str]:
        """These need no refusal: like any tensor outside a replicated module, they resume as each rank had them."""
        totals = Counter[str]()
        for balances in [self._balances(), *channel.ask("balances")]:
            totals.update({name: int(balance) for name, balance in balances.items()})
        return [name for name, total in totals.items() if total]

    def _summarize(self) -> tuple[dict[str, str], str]:
        return self._replicas.digests(), str(sum(self._replicas.balances.values()))

    def _balances(self) -> dict[str, str]:
        """As text, since a message holds no integer of that size."""
        return {name: str(balance) for name, balance in self._replicas.balances.items()}

    def _keep_only(self, names: list[str], refusal: str) -> None:
        self._replicas.keep_only(names)
        self.unlike, self.refusal = names, refusal

    def handlers(self) -> Handlers:
        return {"summarize": self._summarize, "balances": self._balances, "keep_only": self._keep_only}
