"""Looks for a run's steps in the local store and the remotes, and gets one ready to restore."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from casckpt._base.errors import (
    CasckptError,
    DamagedError,
    NoSpaceError,
    NotFoundError,
    UnreachableError,
    warn,
)
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._format.selection import Selection
from casckpt._run.pusher import Pusher
from casckpt._store.history import Checkpoint, Copy, History, require_no_lost_steps, settled_copies
from casckpt._store.holdings import note_holdings
from casckpt._store.repo import Repo
from casckpt._store.sync import copy_checkpoints
from casckpt._store.verify import mend


class Target(Protocol):
    """The state that a step is fetched for."""

    def plan(self, contents: Contents) -> None:
        """Raises if they do not fit it."""

    def fetch(self, copy: Copy) -> None:
        """Reads and checks what the last plan needs."""


@dataclass
class Fetched:
    record: Record
    reencoded: set[bytes] = field(default_factory=set)
    """Chunks that are standalone here, and deltas on the remote."""


class Finder:
    def __init__(self, local: Repo, run: str, pushers: Sequence[Pusher]) -> None:
        self.local, self.run = local, run
        self.remotes = {pusher: pusher.another_view() for pusher in pushers}

    def close(self) -> None:
        for repo in self.remotes.values():
            repo.close()

    def local_history(self, run: str) -> History:
        return History.of(run, settled_copies(self.local, run))

    def whole_history(self, run: str, *, offline: bool) -> History:
        """For resuming: every remote has to answer, and to accept writes."""
        copies = settled_copies(self.local, run)
        for pusher, repo in () if offline else self.remotes.items():
            is_proven = pusher.probe.done() and not pusher.probe.exception()
            reason = "a remote may hold later steps (offline=True goes without it)"
            try:
                if not is_proven:
                    repo.retrying(repo.backend.create)
                copies += settled_copies(repo, run)
                reason = "a remote cannot be written (to only read it, `casckpt pull` it and leave it out of remotes)"
                if not is_proven:
                    repo.retrying(repo.backend.check_writable)
            except UnreachableError as error:
                raise type(error)(f"cannot resume, as {reason}: {error}") from error
            note_holdings(self.local, repo.url, run, (name for owner, name in copies if owner is repo))
        history = History.of(run, copies)
        require_no_lost_steps(history, [self.local, *(() if offline else self.remotes.values())])
        return history

    def reachable_history(self, run: str, pick: Callable[[History], Checkpoint]) -> tuple[History, Checkpoint]:
        """For reading: a remote that does not answer is a warning, unless the step is nowhere else."""
        copies, outages = settled_copies(self.local, run), []
        for repo in self.remotes.values():
            try:
                copies += settled_copies(repo, run)
            except UnreachableError as error:
                outages.append(error)
        history = History.of(run, copies)
        try:
            checkpoint = pick(history)
        except NotFoundError as error:
            for outage in outages:
                raise type(outage)(f"{error}, but a remote did not answer: {outage}") from outage
            raise
        for outage in outages:
            warn(f"step {checkpoint.step} was chosen without a remote that did not answer: {outage}")
        return history, checkpoint

    def fetch_newest_intact(self, history: History, only: Selection | None, target: Target, offline: bool) -> Fetched:
        usable, damage = history.holding(only), []
        for checkpoint in sorted(reversed(usable.checkpoints), key=usable.is_abandoned):
            try:
                fetched = self.fetch(checkpoint, only, target, offline)
            except DamagedError as error:
                damage.append(error)
                continue
            newest = history.checkpoints[-1]
            if damage:
                warn(f"RESUMING FROM THE OLDER STEP {checkpoint.step}, the newest that is intact: {damage[0]}")
            elif newest.id != checkpoint.id:
                warn(f"resuming from step {checkpoint.step}, as there is only a partial copy of step {newest.step}")
            return fetched
        raise DamagedError(f"no step of run {history.run!r} is intact, of {len(damage)}: {damage[0]}")

    def fetch(
        self,
        checkpoint: Checkpoint,
        only: Selection | None,
        target: Target,
        offline: bool,
    ) -> Fetched:
        """Reads and checks all that the target needs. A damaged local copy is mended from the remotes."""
        errors: list[CasckptError] = []
        for copy in checkpoint.copies:
            is_new = all(other.repo is not self.local for other in checkpoint.copies)
            menders = list(self.remotes.values()) if copy.repo is self.local and not offline else []
            while True:
                try:
                    fetched = self._fetch_copy(copy, target, keep=is_new and not only and copy.name.run == self.run)
                except DamagedError as error:
                    errors.append(error)
                else:
                    if errors and fetched.record.precision and copy.name.variant != checkpoint.copies[0].name.variant:
                        warn(f"RESUMING FROM THE ROUNDED COPY in {copy.repo.url}, as {errors[0]}")
                    return fetched
                if not menders:
                    break
                copy = self._mended(copy, menders.pop(0))
        raise errors[0]

    def _mended(self, copy: Copy, source: Repo) -> Copy:
        try:
            mend(self.local, [copy], source)
        except DamagedError:
            return copy
        return self._local_twin(copy) or copy

    def _local_twin(self, copy: Copy) -> Copy | None:
        listed = self.local.list_manifests(copy.name.run)
        return next((Copy(self.local, name) for name in listed if name[:5] == copy.name[:5]), None)

    def _fetch_copy(self, copy: Copy, target: Target, keep: bool) -> Fetched:
        target.plan(copy.repo.contents(copy.name))
        fetched = Fetched(copy.repo.record(copy.name))
        if keep:
            try:
                pulled = [Checkpoint([copy])]
                copy_checkpoints(pulled, self.local, pulling=True, on_standalone=fetched.reencoded.add)
                copy = self._local_twin(copy) or copy
            except (NoSpaceError, DamagedError) as error:
                # The damage may lie in a part that the state does not need, such as an attached file.
                target.fetch(copy)
                warn(f"step {copy.name.step} is restored straight from the remote, as it cannot be copied: {error}")
                return fetched
        target.fetch(copy)
        return fetched
