"""One push to one remote: the steps, then that remote's rotation, as a single commit where there are commits."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from casckpt._backends.base import refuse_if_public
from casckpt._base.cpus import ranks_on_node
from casckpt._base.errors import AccessError, CasckptError, DamagedError, NoSpaceError, NotFoundError, warn_from_thread
from casckpt._base.system import free_memory
from casckpt._distributed.push import Crew, Sender
from casckpt._format.record import Record
from casckpt._run.push.backlog import Backlog
from casckpt._store.copy.difference import BasesAtHome
from casckpt._store.copy.notes import note_holdings
from casckpt._store.copy.sync import STEPS_RECHECKED, Reduction, copy_checkpoints
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.prune import prune
from casckpt._store.gc.room import make_room, retrying_if_full
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, History, unseen
from casckpt._store.history.parts import LostPartError
from casckpt._store.history.resolver import some
from casckpt._store.history.retention import Keep, Policy, being_evaluated, retained, rules_of
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.scores import copy_scores

_MEMORY_FOR_BASES = 8
"""One in so many free bytes."""


@dataclass
class Receipt:
    sent: bool = False
    """Whether the remote lacked anything."""
    failures: dict[CheckpointId, CasckptError] = field(default_factory=dict)
    """The steps that could not be read here, which must not hold up the others."""


class Delivery:
    def __init__(
        self,
        run: str,
        local: Repo,
        remote: Repo,
        backlog: Backlog,
        reduction: Reduction,
        keep: Keep | None,
        *,
        public: bool,
    ) -> None:
        self._may_write = public
        self.run, self.local, self.remote, self._backlog = run, local, remote, backlog
        self.rotation_error: DamagedError | None = None
        """Why the remote's last rotation freed nothing."""
        self.loss: CasckptError | None = None
        """Why the remote lacks steps that it should keep, and that cannot be sent any more."""
        self.reduction, self._keep = replace(reduction, keep=rules_of(keep)), keep
        # The local store has the remote's bases too, unless the remote skips steps or rounds them.
        needs_memory = (backlog.has_cadence or reduction.precision) and not remote.backend.cheap_reads
        self._at_home = BasesAtHome(local, free_memory() // _MEMORY_FOR_BASES // ranks_on_node() if needs_memory else 0)
        self.crew = Crew(Sender(local, remote, keep is None, self._at_home), takes_whole_steps=not reduction.only)
        self.rounds = bool(reduction.precision)
        self.inherited: set[CheckpointId] = set()
        """The steps that earlier jobs saved."""
        self._bases = Bases(keeps_everything=keep is None, source=self._at_home)
        self._collector = Collector(remote)
        self._has_leftovers = False
        """Whether the remote may have packs of a step that will never be whole."""
        self._here = self._there = History(run)
        self._expected: dict[CheckpointId, Checkpoint] = {}
        """What the remote had or was sent, less what we rotated out. If one of these is missing, it was lost."""

    def look(self) -> History:
        self._there = History.listed(self.remote, self.run)
        self._expected = {checkpoint.id: checkpoint for checkpoint in self._there.checkpoints}
        self._backlog.held = list(self._expected)
        return self._there

    def require_private(self, view: Repo) -> None:
        """Refuses a public remote, unless the user has allowed it. Once it has passed, it asks no more."""
        if not self._may_write:
            refuse_if_public(view.backend)
            self._may_write = True

    def delivered(self, held: History) -> list[Checkpoint]:
        """Of the steps that the remote lists, those that need no push."""
        # A writer that died after its lease was revoked may have left the last manifest without its packs.
        last = max((copy.name.id for copy in held.copies), default=None)
        return [
            checkpoint
            for checkpoint in held.checkpoints
            if (self.reduction.only or not checkpoint.partial) and all(c.name.id != last for c in checkpoint.copies)
        ]

    def push(self, own: Record, recheck: bool) -> Receipt:
        """With `recheck`, it also makes sure that the newest steps that were pushed before are still whole there."""
        remote, collector = self.remote, self._collector
        remote.retrying(partial(self.require_private, remote))
        steps = sorted(checkpoint.step for checkpoint in self._backlog.owed.values())
        message = f"Push step {', '.join(map(str, steps[-10:] or [own.step]))}"
        expected = dict(self._expected)
        try:
            receipt = retrying_if_full(
                partial(remote.transact, message, partial(self._send_and_prune, own, recheck)),
                partial(make_room, collector, self.run, self._policy(own), partial(self._take_stock, own)),
            )
        except BaseException:
            collector.expects_garbage = True
            if remote.backend.has_transactions:  # What was sent never landed, so it is not lost.
                self._expected = expected
            raise
        claimed = {checkpoint.id for checkpoint in being_evaluated(self._there)}
        with self._backlog.changed:
            self._backlog.held = [checkpoint.id for checkpoint in self._there.checkpoints]
            self._backlog.claimed = claimed
        note_holdings(self.local, remote, self.run)
        warn_if_diverged(self._there, self._backlog.own or own, remote.url)
        return receipt

    def push_through(self, view: Repo, checkpoint: Checkpoint) -> None:
        """One step at once, with no rotation, for another thread and its own `view` of the remote."""

        def work() -> int:
            view.refresh(packs=False)
            return copy_checkpoints([checkpoint], view, self.reduction, senders=self.crew)[1]

        started = time.monotonic()
        view.retrying(partial(self.require_private, view))
        try:
            size = view.transact(f"Push step {checkpoint.step}", work)
        except CasckptError:
            self._has_leftovers = True
            raise
        self.remote.events.emit("pushed", checkpoint.step, view.url, size, started)

    def _send_and_prune(self, own: Record, recheck: bool) -> Receipt:
        remote, backlog, receipt = self.remote, self._backlog, Receipt()
        remote.refresh(packs=False)
        self._take_stock(own, self._there.updated(remote))
        with backlog.changed:  # A save may have come since the push was decided on.
            if backlog.arrears:  # No resume may have told the backlog what earlier jobs pushed.
                backlog.note_held(c for c in self.delivered(self._there) if c.id in backlog.arrears)
            owed, own, arrears = set(backlog.begin()), backlog.own or own, set(backlog.arrears)
        if recheck:
            owed.update(sorted(self._expected.keys() & backlog.wanted.keys())[-STEPS_RECHECKED:])
        self._here = self._listed_here()
        copy_scores(self.local, remote, self.run)
        going = [checkpoint for checkpoint in self._here.checkpoints if checkpoint.id in owed]
        if removed := backlog.give_up(owed.difference(checkpoint.id for checkpoint in going)):
            steps = some([checkpoint.step for checkpoint in removed])
            warn_from_thread(f"step {steps} was removed from {self.local.url} before it reached {remote.url}")
        catch_up_until = time.monotonic() + remote.backend.push_interval
        has_caught_up = False
        for checkpoint in sorted(self._worth_sending(going, self._there, own), key=lambda c: c.id in arrears):
            if checkpoint.id in arrears:
                # A newer save goes first. But each push takes some older steps along, or they might never arrive.
                if backlog.own is not own and has_caught_up and (backlog.is_final or time.monotonic() > catch_up_until):
                    backlog.postpone(checkpoint.id)
                    continue
                has_caught_up = True
            backlog.sending, started = checkpoint, time.monotonic()
            remote.meter.reset()
            try:
                copied, size = copy_checkpoints(
                    [checkpoint], remote, self.reduction, bases=self._bases, senders=self.crew
                )
                if copied:
                    receipt.sent = True
                    remote.announce("pushed", checkpoint.step, size, started)
                self._at_home.keep_only(self._bases)
                self._expected.setdefault(checkpoint.id, checkpoint)
            except (DamagedError, NotFoundError) as error:
                # Nothing can bring back a node that an earlier job had, so that must not fail this one.
                if isinstance(error, LostPartError) and checkpoint.id in self.inherited:
                    warn_from_thread(f"an earlier job's step cannot be pushed: {error}")
                else:
                    receipt.failures[checkpoint.id] = error
        backlog.sending = None
        if receipt.sent and self._has_leftovers:
            self._collector.expects_garbage, self._has_leftovers = True, False
        # Resuming alone must not delete anything.
        if receipt.sent or self._collector.expects_garbage:
            try:
                prune(self._collector, self._there, self._policy(own), report=partial(self._take_stock, own))
                self.rotation_error = None
            except DamagedError as error:
                warn_from_thread(str(error))
                self.rotation_error = error
        self._take_stock(own, self._there.updated(remote))
        # Last, so that the local rotation goes by every score that the remote's did.
        with suppress(NoSpaceError, AccessError):  # A full or read-only disk must not fail a push.
            copy_scores(remote, self.local, self.run)
        return receipt

    def _policy(self, own: Record) -> Policy:
        """A step that a follower of the local store is evaluating stays on the remote too."""
        return Policy(self._keep, own, {checkpoint.id for checkpoint in being_evaluated(self._here)}, spares="all")

    def _listed_here(self) -> History:
        self.local.refresh(packs=False, run=self.run)
        return self._here.updated(self.local)

    def _take_stock(self, own: Record, there: History, going: Sequence[Checkpoint] = ()) -> None:
        """After each listing, since the remote can be emptied in the middle of a push too. We remove `going` next."""
        listed = {checkpoint.id: checkpoint for checkpoint in there.checkpoints}
        if missing := self._expected.keys() - listed.keys():
            self._backlog.owe_again(missing, was_emptied=self.run not in self.remote.headers)
            if self.run not in self.remote.headers:
                self._note_loss([self._expected[key] for key in sorted(missing)], own)
        for checkpoint in going:
            del listed[checkpoint.id]
        self._there, self._expected = there, listed

    def _worth_sending(self, going: list[Checkpoint], there: History, own: Record) -> list[Checkpoint]:
        """Without those that the remote would rotate out at once, as when it has a better step than our best."""
        if not self._keep or all(checkpoint.id == (own.sequence, own.author) for checkpoint in going):
            return going
        both = History.of(self.run, [*there.copies, *History(self.run, going).copies])
        # A step that is there already has to hear that it lost its tag, or it would stay.
        wanted = {checkpoint.id for checkpoint in (*retained(both, Policy(self._keep, own)), *there.checkpoints)}
        return [checkpoint for checkpoint in going if checkpoint.id in wanted]

    def _note_loss(self, missing: list[Checkpoint], own: Record) -> None:
        """The remote was emptied. Steps that only it had matter if they were kept for more than being recent."""
        keep, here = self._keep, self._listed_here()
        gone = [checkpoint for checkpoint in missing if not here.with_id(checkpoint.id)]
        lasting = keep and Policy(Keep(1, keep.best, keep.best_mode, keep.top, keep.every, healthy=keep.healthy), own)
        kept = retained(History(self.run, gone + here.checkpoints), lasting) if lasting else gone
        if lost := [c.step for c in gone if c in kept or (keep and keep.best and not c.record)]:
            self.loss = DamagedError(
                f"{self.remote.url} was emptied, and step {some(lost)} of run {self.run!r} cannot be sent again, "
                f"as it is no longer in {self.local.url}; push it from another copy if there is one"
            )
            warn_from_thread(str(self.loss))


def warn_if_diverged(history: History, own: Record, url: str) -> None:
    foreign = unseen(history.checkpoints, own)
    if foreign:
        warn_from_thread(
            f"another writer ({foreign[-1].author[:6]}) is also continuing run {history.run!r} in {url}; both "
            "histories are kept, and `resume` will ask which to take. Give each its own run name"
        )
