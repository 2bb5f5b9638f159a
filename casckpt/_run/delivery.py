"""One push to one remote: the steps, then that remote's rotation, as a single commit where there are commits."""

from collections.abc import Collection
from contextlib import suppress

from casckpt._base.errors import CasckptError, DamagedError, NoSpaceError, NotFoundError, warn_from_thread
from casckpt._format.record import Record
from casckpt._store.collector import Collector
from casckpt._store.history import Checkpoint, History
from casckpt._store.holdings import note_holdings
from casckpt._store.repo import Repo
from casckpt._store.retention import Keep, retained, size_cap
from casckpt._store.rotation import rotate
from casckpt._store.sync import Reduction, copy_checkpoints

Id = tuple[int, str]


class Delivery:
    def __init__(self, run: str, local: Repo, remote: Repo, reduction: Reduction, keep: Keep | None) -> None:
        self.run, self.local, self.remote = run, local, remote
        self._reduction, self._keep = reduction, keep
        self._collector = Collector(remote)
        self._has_debris = False

    def push(self, ids: Collection[Id], own: Record) -> dict[Id, CasckptError]:
        """Returns the steps that could not be read here, which must not hold up the others."""
        going = [checkpoint for checkpoint in History.listed(self.local, self.run).checkpoints if checkpoint.id in ids]
        if len(going) < len(ids):
            warn_from_thread(
                f"a step of run {self.run!r} was removed from {self.local.url} before it reached {self.remote.url}"
            )
        message = f"Push step {', '.join(str(checkpoint.step) for checkpoint in going[-10:])}"
        try:
            failures, history = self.remote.transact(message, lambda: self._send_and_rotate(going, own))
        except CasckptError as error:
            self._has_debris = True
            if isinstance(error, NoSpaceError):
                with suppress(CasckptError):  # The first error is the one to report.
                    self.remote.transact("Collect garbage", self._collect)
            raise
        self._has_debris = False
        note_holdings(self.local, self.remote.url, self.run, (copy.name for copy in history.copies))
        warn_if_diverged(history, own, self.remote.url)
        return failures

    def _send_and_rotate(self, going: list[Checkpoint], own: Record) -> tuple[dict[Id, CasckptError], History]:
        remote, keep = self.remote, self._keep
        if keep and len(going) > 1:
            # The best step of this machine may be worse than one that the remote has.
            both = History.of(self.run, [*History.listed(remote, self.run).copies, *History(self.run, going).copies])
            wanted = {checkpoint.id for checkpoint in retained(both, keep, own)}
            going = [checkpoint for checkpoint in going if checkpoint.id in wanted]
        failures: dict[Id, CasckptError] = {}
        for checkpoint in going:
            try:
                copy_checkpoints([checkpoint], remote, self._reduction, keeps_everything=keep is None)
            except (DamagedError, NotFoundError) as error:
                failures[checkpoint.id] = error
        history = History.listed(remote, self.run)
        try:
            removed = rotate(self._collector, history, keep, own)
            history = History(self.run, set(history.checkpoints) - set(removed))
            if removed or remote.doom_lists or self._has_debris:
                self._collect()
        except DamagedError as error:
            warn_from_thread(str(error))
        return failures, history

    def _collect(self) -> None:
        self.remote.list_packs()
        self._collector.collect(cap=size_cap(self._keep))


def warn_if_diverged(history: History, own: Record, url: str) -> None:
    foreign = [checkpoint for checkpoint in history.checkpoints if not checkpoint.seen_by(own)]
    if foreign:
        warn_from_thread(
            f"another writer ({foreign[-1].author[:6]}) is also continuing run {history.run!r} in {url}; both "
            "histories are kept, and `resume` will ask which to take. Give each its own run name"
        )
