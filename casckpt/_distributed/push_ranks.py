"""The ranks that can help with the pushes to one remote, as rank 0 sees them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, warn_from_thread
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.group import Group, Outcome
from casckpt._distributed.topology import RankTopology, other_node_leaders

_REST_SECONDS = 600.0
"""How long a rank that failed to push is spared the work that another can do."""


class PushRanks:
    """Asks the ranks that have one remote, and remembers which have failed. Without a `group` there is only rank 0."""

    def __init__(self, url: str, group: Group | None = None, topologies: Sequence[RankTopology] = ()) -> None:
        self._group = group
        self._topologies = topologies or [RankTopology()]
        self.size = len(self._topologies)
        self.ranks = [rank for rank, topology in enumerate(topologies) if url in topology.remotes] or [0]
        self.failures: dict[int, CasckptError] = {}
        """Those of the push under way, by rank."""
        self.resting_until: dict[int, float] = {}
        self._lock = threading.Lock()  # `resume` may push too.

    @contextmanager
    def pushing(self) -> Iterator[None]:
        """Surrounds one push. If that succeeds, it warns of the ranks that failed in it, and lets them rest."""
        with self._lock:
            self.failures = {}
            yield
            for rank, error in self.failures.items():
                if rank not in self.resting_until and not isinstance(error, LostRankError):
                    warn_from_thread(f"other ranks had to push in place of rank {rank}, which is slower: {error}")
                self.resting_until[rank] = clock.monotonic() + _REST_SECONDS

    def by_node(self) -> tuple[dict[int, list[int]], set[int]]:
        """Returns each node's ranks that are to be given work, and the nodes where all of those have failed lately."""
        now = clock.monotonic()
        able, rested = defaultdict(list), defaultdict(list)
        for rank in self.ranks:
            if rank not in self.failures:
                able[self._topologies[rank].node].append(rank)
                if self.resting_until.get(rank, 0) <= now:
                    rested[self._topologies[rank].node].append(rank)
        return {node: rested.get(node, ranks) for node, ranks in able.items()}, able.keys() - rested.keys()

    def ask_other_nodes(self, question: str, *arguments: Any) -> dict[int, Any]:
        """Asks the leader of each other node, and returns the answers by node."""
        asked = dict.fromkeys(set(other_node_leaders(self._topologies)).intersection(self.ranks), arguments)
        return {self._topologies[rank].node: answer for rank, answer in self.ask(question, asked).items()}

    def ask(
        self, question: str, arguments: dict[int, tuple[Any, ...]], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[int, Any]:
        """Returns the answers of the ranks that did not fail. `meanwhile` is done at least once."""
        try:
            if self._group:
                return self.successes(self._group.outcomes(question, arguments, meanwhile))
        except LostRankError as error:
            self.failures |= dict.fromkeys(self.ranks[1:], error)
        meanwhile()
        return {}

    def successes(self, outcomes: dict[int, Outcome]) -> dict[int, Any]:
        """Returns the results of the ranks that succeeded, and notes the failures of the others."""
        results = {}
        for rank, outcome in outcomes.items():
            try:
                results[rank] = outcome.result()
            except CasckptError as error:
                self.failures[rank] = error
        return results
