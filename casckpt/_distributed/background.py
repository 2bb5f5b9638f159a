"""What the ranks do for each other in the background, between their collective calls.

Rank 0 decides when to push and to rotate, and the others have a thread that answers for each.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from casckpt._backends.urls import open_backend
from casckpt._base.errors import CasckptError, UnreachableError
from casckpt._base.interpreter import prompt_gil
from casckpt._distributed.channel import Channel, Handlers
from casckpt._distributed.connection import Connection, LostRankError
from casckpt._distributed.coordinator import PushStatus
from casckpt._distributed.push import PushCoordinator
from casckpt._distributed.topology import RankTopology, first_ranks
from casckpt._format.names import short_hash
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.parts import prune_parts
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.repo.repo import Repository

# One key-value store answers all ranks, so with many of them each looks less often.
_LOOKING_INTERVAL, _INTERVAL_PER_RANK = 0.02, 0.001
_GRACE = 3.0
"""Seconds that a rank which ends by itself gives rank 0 to begin its last push."""


class BackgroundService:
    def __init__(
        self,
        connection: Connection,
        repo: Repository,
        run: str,
        coordinators: Mapping[str, PushCoordinator],
        status: Callable[[], PushStatus],
    ) -> None:
        self._connection, self._repo, self._run, self._coordinators, self._status = (
            connection,
            repo,
            run,
            coordinators,
            status,
        )
        self._interval = _LOOKING_INTERVAL + _INTERVAL_PER_RANK * connection.size
        self._rotation = Channel(connection, "rotation")
        self._first_ranks: list[int] = []
        self._posted = PushStatus()
        self.last_part = 0
        """The sequence number of the newest step that cannot be pushed without this rank."""

    def start(self, topologies: Sequence[RankTopology]) -> None:
        connection, topology = self._connection, topologies[0]
        for url in topology.remotes:
            channel, coordinator = Channel(connection, f"push-{short_hash(url)}"), self._coordinators[url]
            if connection.rank:
                self._serve(channel, coordinator.sender.handlers(connection.rank, connection.size))
            else:
                coordinator.connect(channel, topologies)
        if not connection.rank:
            self._first_ranks = first_ranks(topologies)
            if topology.can_spread:
                connection.repeat(self._post_status, self._interval)
        elif topology.leads_another_node:
            view = Repository(open_backend(self._repo.url), 0)
            self._serve(self._rotation, {"prune": partial(self._prune, Collector(view))})
        if topology.can_spread:
            connection.before_leaving = self._stay_for_pushes if connection.rank else self._post_last_status

    def _serve(self, channel: Channel, handlers: Handlers) -> None:
        def answer() -> None:
            while self._connection.has_mail(channel.name, 0):
                with prompt_gil():
                    channel.answer(0, handlers)

        self._connection.repeat(answer, self._interval)

    def prune_parts(self, wanted: Callable[[], Collection[CheckpointId]]) -> None:
        if self._first_ranks:
            with suppress(LostRankError):  # The training thread hears of it, and the next job prunes.
                self._rotation.ask_each("prune", dict.fromkeys(self._first_ranks, (list(wanted()),)))

    def _prune(self, collector: Collector, wanted: list[tuple[int, str]]) -> None:
        prune_parts(collector, self._run, {(sequence, author) for sequence, author in wanted})

    def _post_status(self) -> None:
        if (status := self._status()) != self._posted:
            self._connection.post(status)
            self._posted = status

    def _post_last_status(self) -> None:
        with suppress(LostRankError):
            self._post_status()

    def await_pushes(self, deadline: float) -> None:
        """Waits until this rank's parts are pushed. An earlier failure does not count, as rank 0 tries again."""
        seen: list[PushStatus] = []

        def is_over(notice: Any) -> bool:
            status = PushStatus(*notice or ())
            seen[1:] = [status]
            has_failed = status.is_final or (status.failure and status.attempt != seen[0].attempt)
            return bool(status.done >= self.last_part or has_failed or time.monotonic() >= deadline)

        if self.last_part:
            self._connection.await_notice(0, is_over)
            if seen[-1].done < self.last_part:
                cause = seen[-1].failure or "no answer in time"
                raise UnreachableError(f"the last step is on the nodes' disks, but has not been pushed: {cause}")

    def _stay_for_pushes(self) -> None:
        """Keeps a rank that ends by an exception or at exit until its part is pushed, as that is nowhere else."""
        with suppress(CasckptError):
            if self.last_part:
                self.await_pushes(math.inf)
                until = time.monotonic() + _GRACE
                self._connection.await_notice(
                    0, lambda notice: PushStatus(*notice or ()).done < self.last_part or time.monotonic() >= until
                )
                self.await_pushes(math.inf)
