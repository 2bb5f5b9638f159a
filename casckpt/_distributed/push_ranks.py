"""The ranks that can help with the pushes to one remote, as rank 0 sees them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, warn_from_thread
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.group import Group
from casckpt._distributed.topology import RankTopology, first_ranks

Failures = dict[int, CasckptError]
"""By rank, in one push."""

_REST_SECONDS = 600.0
"""How long a rank that failed to push is spared the work that another can do."""


class PushRanks:
    """Without a `group` there is only rank 0."""

    def __init__(self, url: str, group: Group | None = None, topologies: Sequence[RankTopology] = ()) -> None:
        self._group, self._topologies = group, topologies or [RankTopology()]
        self.ranks = [rank for rank, topology in enumerate(topologies) if url in topology.remotes] or [0]
        self.size = len(self._topologies)
        self._resting: dict[int, float] = {}

    def by_node(self, failures: Failures) -> tuple[dict[int, list[int]], set[int]]:
        """Returns each node's ranks that are to be given work, and the nodes where all of those have failed lately."""
        now, able, rested = clock.monotonic(), defaultdict(list), defaultdict(list)
        for rank in self.ranks:
            if rank not in failures:
                able[self._topologies[rank].node].append(rank)
                if self._resting.get(rank, 0) <= now:
                    rested[self._topologies[rank].node].append(rank)
        return {node: rested.get(node, ranks) for node, ranks in able.items()}, able.keys() - rested.keys()

    def ask_other_nodes(self, question: str, arguments: tuple[Any, ...], failures: Failures) -> dict[int, Any]:
        """Asks the first rank of each, and returns the answers by node."""
        asked = dict.fromkeys(set(first_ranks(self._topologies)).intersection(self.ranks), arguments)
        return {self._topologies[rank].node: answer for rank, answer in self.ask(question, asked, failures).items()}

    def ask(
        self,
        question: str,
        arguments: dict[int, tuple[Any, ...]],
        failures: Failures,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[int, Any]:
        """Returns the answers of the ranks that did not fail. `meanwhile` is done at least once."""
        answers = {}
        if not self._group or not arguments:
            meanwhile()
            return {}
        try:
            for rank, outcome in self._group.outcomes(question, arguments, meanwhile).items():
                try:
                    answers[rank] = outcome.result()
                except CasckptError as error:
                    failures[rank] = error
        except LostRankError as error:
            failures |= dict.fromkeys(self.ranks[1:], error)
            meanwhile()  # It may not have had its turn.
        return answers

    def note_success(self, rank: int) -> None:
        self._resting.pop(rank, None)

    def note_failures(self, failures: Failures) -> None:
        """After a push that others have completed: warns of the ranks that failed, and lets them rest."""
        for rank, error in failures.items():
            if rank not in self._resting and not isinstance(error, LostRankError):
                warn_from_thread(f"other ranks had to push in place of rank {rank}, which is slower: {error}")
            self._resting[rank] = clock.monotonic() + _REST_SECONDS
