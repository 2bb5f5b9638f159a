"""One push to one remote: the steps, then that remote's rotation, as a single commit where there are commits."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from casckpt._base.errors import CasckptError, DamagedError, NoSpaceError, NotFoundError, warn_from_thread
from casckpt._format.record import Record
from casckpt._store.collector import Collector
from casckpt._store.history import Checkpoint, History, unseen
from casckpt._store.holdings import note_holdings
from casckpt._store.repo import Repo
from casckpt._store.retention import Keep, retained, size_cap
from casckpt._store.rotation import rotate
from casckpt._store.sync import Reduction, copy_checkpoints

Id = tuple[int, str]


class Outcome(NamedTuple):
    sent: bool
    """Whether the remote lacked anything."""
    failures: dict[Id, CasckptError]
    """The steps that could not be read here, which must not hold up the others."""


class Delivery:
    def __init__(self, run: str, local: Repo, remote: Repo, reduction: Reduction, keep: Keep | None) -> None:
        self.run, self.local, self.remote = run, local, remote
        self._reduction, self._keep = reduction, keep
        self._collector = Collector(remote)
        self._has_debris = False

    def delivered(self, held: History) -> list[Checkpoint]:
        """Of the steps that the remote lists, those that need no push."""
        # A writer that was given up and then died may have left the last manifest without its packs.
        last = max((copy.name.id for copy in held.copies), default=None)
        return [
            checkpoint
            for checkpoint in held.checkpoints
            if (self._reduction.only or not checkpoint.partial) and all(c.name.id != last for c in checkpoint.copies)
        ]

    def push(self, ids: Collection[Id], own: Record) -> Outcome:
        going = [checkpoint for checkpoint in History.listed(self.local, self.run).checkpoints if checkpoint.id in ids]
        if len(going) < len(ids):
            warn_from_thread(
                f"a step of run {self.run!r} was removed from {self.local.url} before it reached {self.remote.url}"
            )
        message = f"Push step {', '.join(str(checkpoint.step) for checkpoint in going[-10:])}"
        try:
            outcome, history = self.remote.transact(message, lambda: self._send_and_rotate(going, own))
        except CasckptError as error:
            self._has_debris = True
            if isinstance(error, NoSpaceError):
                with suppress(CasckptError):  # The first error is the one to report.
                    self.remote.transact("Collect garbage", self._collect)
            raise
        self._has_debris = False
        note_holdings(self.local, self.remote.url, self.run, (copy.name for copy in history.copies))
        warn_if_diverged(history, own, self.remote.url)
        return outcome

    def _send_and_rotate(self, going: list[Checkpoint], own: Record) -> tuple[Outcome, History]:
        remote, keep = self.remote, self._keep
        if keep and any(checkpoint.id != (own.sequence, own.author) for checkpoint in going):
            # The best step of this machine may be worse than one that the remote has.
            there = History.listed(remote, self.run)
            both = History.of(self.run, [*there.copies, *History(self.run, going).copies])
            # A step that is there already has to hear that it lost its tag, or it would stay.
            wanted = {checkpoint.id for checkpoint in (*retained(both, keep, own), *there.checkpoints)}
            going = [checkpoint for checkpoint in going if checkpoint.id in wanted]
        failures: dict[Id, CasckptError] = {}
        sent = False
        for checkpoint in going:
            try:
                sent |= bool(copy_checkpoints([checkpoint], remote, self._reduction, keeps_everything=keep is None)[0])
            except (DamagedError, NotFoundError) as error:
                failures[checkpoint.id] = error
        history = History.listed(remote, self.run)
        # Resuming alone must not delete anything.
        return Outcome(sent, failures), self._rotate(history, own) if sent or self._has_debris else history

    def _rotate(self, history: History, own: Record) -> History:
        """Returns what is left."""
        try:
            removed = rotate(self._collector, history, self._keep, own)
            history = History(self.run, set(history.checkpoints) - set(removed))
            if removed or self.remote.doom_lists or self._has_debris:
                self._collect()
        except DamagedError as error:
            warn_from_thread(str(error))
        return history

    def _collect(self) -> None:
        self.remote.list_packs()
        self._collector.collect(cap=size_cap(self._keep))


def warn_if_diverged(history: History, own: Record, url: str) -> None:
    foreign = unseen(history.checkpoints, own)
    if foreign:
        warn_from_thread(
            f"another writer ({foreign[-1].author[:6]}) is also continuing run {history.run!r} in {url}; both "
            "histories are kept, and `resume` will ask which to take. Give each its own run name"
        )
