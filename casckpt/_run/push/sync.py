"""One push to one remote: the steps, then that remote's rotation, as a single commit where there are commits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from casckpt._backends.base import refuse_if_public
from casckpt._backends.retry import retrying
from casckpt._backends.window import at_once
from casckpt._base.clock import clock
from casckpt._base.cpus import ranks_on_node
from casckpt._base.errors import AccessError, CasckptError, DamagedError, NoSpaceError, NotFoundError, warn_from_thread
from casckpt._base.system import free_memory
from casckpt._distributed.push import PushCoordinator
from casckpt._distributed.sender import Sender
from casckpt._format.record import Record
from casckpt._run.push.backlog import Backlog
from casckpt._run.push.destination import Destination, Receipt
from casckpt._run.push.remote import Remote, keep_of, reduction_of
from casckpt._store.copy.difference import LocalBaseCache
from casckpt._store.copy.known_remotes import KnownRemote
from casckpt._store.copy.mending import Mender
from casckpt._store.copy.notes import note_holdings
from casckpt._store.copy.sync import STEPS_RECHECKED, copy_checkpoints
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.prune import prune
from casckpt._store.gc.room import make_room, retrying_if_full
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.history import History
from casckpt._store.history.parts import LostPartError
from casckpt._store.history.resolver import some
from casckpt._store.history.retention import Keep, Policy, being_evaluated, retained, rules_of
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.renames import notices
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.side import copy_scores
from casckpt._store.repo.watch import is_up_to_date

_MEMORY_FOR_BASES = 8
"""One in so many free bytes."""


class RemoteSync(Destination):
    """A remote store. A push copies the steps that it is owed, and then applies its policy."""

    def __init__(self, settings: Remote, run: str, run_keep: Keep | None, own_store: Repository) -> None:
        self.keep = keep = keep_of(settings, run_keep)
        super().__init__(settings.url, run, own_store, Backlog(settings.every, keep, run_keep))
        local, remote, backlog = self.local, self.remote, self.backlog
        self.reduction = reduction = replace(reduction_of(settings), keep=rules_of(keep))
        self.known = KnownRemote(self.url, reduction, settings.public)
        self._may_write = settings.public
        # The local store has the remote's bases too, unless the remote skips steps or rounds them.
        needs_memory = (backlog.has_cadence or reduction.precision) and not remote.backend.cheap_reads
        self._local_bases = LocalBaseCache(
            local, free_memory() // _MEMORY_FOR_BASES // ranks_on_node() if needs_memory else 0
        )
        self.coordinator = PushCoordinator(
            Sender(local, remote, keep is None, self._local_bases), takes_whole_steps=not reduction.only
        )
        self.rounds = bool(reduction.precision)
        self._inherited: set[CheckpointId] = set()
        """The steps that earlier jobs saved."""
        self._bases = Bases(keeps_everything=keep is None, source=self._local_bases)
        self._collector, self._mender = Collector(remote), Mender(remote, run, reduction)
        self._has_leftovers = False
        """Whether the remote may have packs of a step that will never be whole."""
        self._here = self._there = History(run)
        self._expected: dict[CheckpointId, Checkpoint] = {}
        """What the remote had or was sent, less what we rotated out. If one of these is missing, it was lost."""

    def check_access(self, retry_delays: Sequence[float]) -> History:
        remote = self.remote
        checks: list[Callable[[], None]] = [
            self._read_history,
            partial(retrying, remote.backend.check_writable, retry_delays),
            partial(retrying, partial(self._require_private, remote), retry_delays),
        ]
        # The start of the run waits for these, and none needs another's answer.
        at_once(lambda check: check(), checks, 0 if remote.backend.cheap_reads or not remote.threads else len(checks))
        return self._there

    def _read_history(self) -> None:
        self._there = History.listed(self.remote, self.run)
        self._expected = {checkpoint.id: checkpoint for checkpoint in self._there.checkpoints}
        self.backlog.held = list(self._expected)
        _ = self._there.heads  # Read here, so that the first save need not.

    def go_on_from(self, start: Record | None, known: History, *, is_resume: bool) -> None:
        self._inherited = {checkpoint.id for checkpoint in known.checkpoints}
        if is_resume:
            held = History.of(self.run, (copy for copy in known.copies if copy.repo.url == self.url))
            self.backlog.resumed(start.step if start else 0, self._delivered(held))

    def _require_private(self, view: Repository) -> None:
        """Refuses a public remote, unless the user has allowed it. Once it has passed, it asks no more."""
        if not self._may_write:
            refuse_if_public(view.backend)
            self._may_write = True

    def _delivered(self, held: History) -> list[Checkpoint]:
        """Of the steps that the remote lists, those that need no push."""
        # A writer that died after its lease was revoked may have left the last manifest without its packs.
        last = max((copy.name.id for copy in held.copies), default=None)
        return [
            checkpoint
            for checkpoint in held.checkpoints
            if (self.reduction.only or not checkpoint.partial) and all(c.name.id != last for c in checkpoint.copies)
        ]

    def push(self, latest: Record, recheck: bool) -> Receipt:
        remote, collector = self.remote, self._collector
        remote.retrying(partial(self._require_private, remote))
        steps = sorted(checkpoint.step for checkpoint in self.backlog.owed.values())
        message = f"Push step {', '.join(map(str, steps[-10:] or [latest.step]))}"
        expected = dict(self._expected)
        try:
            receipt = retrying_if_full(
                partial(remote.transact, message, partial(self._send_and_prune, latest, recheck)),
                partial(make_room, collector, self.run, self._policy(latest), partial(self._reconcile_remote, latest)),
            )
        except BaseException:
            collector.expects_garbage = True
            if remote.backend.has_transactions:  # What was sent never landed, so it is not lost.
                self._expected = expected
            raise
        claimed = {checkpoint.id for checkpoint in being_evaluated(self._there)}
        with self.backlog.changed:
            self.backlog.held = [checkpoint.id for checkpoint in self._there.checkpoints]
            self.backlog.claimed = claimed
        note_holdings(self.local, remote, self.run)
        warn_if_diverged(self._there, self.backlog.own or latest, remote.url)
        return receipt

    def push_through(self, view: Repository, checkpoint: Checkpoint) -> None:
        """One step at once, with no rotation, for another thread and its own `view` of the remote."""

        def work() -> int:
            view.refresh(packs=False)
            return copy_checkpoints([checkpoint], view, self.reduction, senders=self.coordinator)[1]

        started = clock.monotonic()
        view.retrying(partial(self._require_private, view))
        try:
            size = view.transact(f"Push step {checkpoint.step}", work)
        except CasckptError:
            self._has_leftovers = True
            raise
        self.remote.events.emit("pushed", checkpoint.step, view.url, size, started)

    def _send_and_prune(self, latest: Record, recheck: bool) -> Receipt:
        remote, backlog, receipt = self.remote, self.backlog, Receipt()
        if recheck or not is_up_to_date(remote):
            remote.refresh(packs=False)
        self._reconcile_remote(latest, self._there.updated(remote))
        with backlog.changed:  # A save may have come since the push was decided on.
            if backlog.arrears:  # No resume may have told the backlog what earlier jobs pushed.
                backlog.note_held(c for c in self._delivered(self._there) if c.id in backlog.arrears)
            owed, latest, arrears = set(backlog.begin()), backlog.own or latest, set(backlog.arrears)
        if recheck:
            owed.update(sorted(self._expected.keys() & backlog.wanted.keys())[-STEPS_RECHECKED:])
        self._here = self._listed_here()
        copy_scores(self.local, remote, self.run)
        going = [checkpoint for checkpoint in self._here.checkpoints if checkpoint.id in owed]
        if removed := backlog.give_up(owed.difference(checkpoint.id for checkpoint in going)):
            steps = some([checkpoint.step for checkpoint in removed])
            warn_from_thread(f"step {steps} was removed from {self.local.url} before it reached {remote.url}")
        catch_up_until = clock.monotonic() + remote.backend.push_interval
        has_caught_up = False
        for checkpoint in sorted(self._worth_sending(going, self._there, latest), key=lambda c: c.id in arrears):
            if checkpoint.id in arrears:
                # A newer save goes first. But each push takes some older steps along, or they might never arrive.
                if (
                    backlog.own is not latest
                    and has_caught_up
                    and (backlog.is_final or clock.monotonic() > catch_up_until)
                ):
                    backlog.postpone(checkpoint.id)
                    continue
                has_caught_up = True
            backlog.sending, started = checkpoint, clock.monotonic()
            remote.meter.reset()
            try:
                copied, size = copy_checkpoints(
                    [checkpoint], remote, self.reduction, bases=self._bases, senders=self.coordinator
                )
                if copied:
                    receipt.sent = True
                    remote.announce("pushed", checkpoint.step, size, started)
                self._local_bases.keep_only(self._bases)
                self._expected.setdefault(checkpoint.id, checkpoint)
            except (DamagedError, NotFoundError) as error:
                # Nothing can bring back a node that an earlier job had, so that must not fail this one.
                if isinstance(error, LostPartError) and checkpoint.id in self._inherited:
                    warn_from_thread(f"an earlier job's step cannot be pushed: {error}")
                else:
                    receipt.failures[checkpoint.id] = error
        backlog.sending = None
        if recheck:
            self._mender.check(self._bases)
        self._mender.mend([self.local], again=recheck)
        if receipt.sent and self._has_leftovers:
            self._collector.expects_garbage, self._has_leftovers = True, False
        # Resuming alone must not delete anything.
        if receipt.sent or self._collector.expects_garbage:
            try:
                prune(
                    self._collector, self._there, self._policy(latest), report=partial(self._reconcile_remote, latest)
                )
                self.rotation_error = None
            except DamagedError as error:
                warn_from_thread(str(error))
                self.rotation_error = error
        if recheck and receipt.sent and not remote.backend.has_transactions:
            remote.refresh(packs=False)  # No later push would see a rename that came during the upload.
        self._reconcile_remote(latest, self._there.updated(remote))
        self.damage = self._mender.loss(self.keep, is_final=recheck) or self._lost_tag()
        # Last, so that the local rotation goes by every score that the remote's did.
        with suppress(NoSpaceError, AccessError):  # A full or read-only disk must not fail a push.
            copy_scores(remote, self.local, self.run)
        return receipt

    def _lost_tag(self) -> DamagedError | None:
        """Returns the error for a tag that rotted here before the remote got it. There it may name an earlier step."""
        for checkpoint in self._here.marked:
            there = self._there.with_id(checkpoint.id)
            if there and not all(map(there.has_mark, checkpoint.damaged_marks)):
                return DamagedError(
                    f"a tag of step {checkpoint.step} is damaged in {self.local.url}, and {self.url} lacks it; "
                    "set it again with `casckpt tag`"
                )
        return None

    def _policy(self, latest: Record) -> Policy:
        """A step that a follower of the local store is evaluating stays on the remote too."""
        return Policy(self.keep, latest, {checkpoint.id for checkpoint in being_evaluated(self._here)}, spares="all")

    def _listed_here(self) -> History:
        self.local.refresh(packs=False, run=self.run)
        return self._here.updated(self.local)

    def _reconcile_remote(self, latest: Record, there: History, going: Sequence[Checkpoint] = ()) -> None:
        """Owes again what has gone from the remote, other than `going`, which is about to be rotated out.

        It runs after each listing, since the remote can be emptied in the middle of a push too.
        """
        listed = {checkpoint.id: checkpoint for checkpoint in there.checkpoints}
        missing = self._expected.keys() - listed.keys()
        if missing and not notices(self.remote, self.run, "to"):  # After a rename they are under the new name.
            self.backlog.owe_again(missing, was_emptied=self.run not in self.remote.headers)
            if self.run not in self.remote.headers:
                self._note_loss([self._expected[key] for key in sorted(missing)], latest)
        for checkpoint in going:
            del listed[checkpoint.id]
        self._there, self._expected = there, listed

    def _worth_sending(self, going: list[Checkpoint], there: History, latest: Record) -> list[Checkpoint]:
        """Without those that the remote would rotate out at once, as when it has a better step than our best."""
        if not self.keep or all(checkpoint.id == (latest.sequence, latest.author) for checkpoint in going):
            return going
        both = History.of(self.run, [*there.copies, *History(self.run, going).copies])
        # A step that is there already has to hear that it lost its tag, or it would stay.
        wanted = {checkpoint.id for checkpoint in (*retained(both, Policy(self.keep, latest)), *there.checkpoints)}
        return [checkpoint for checkpoint in going if checkpoint.id in wanted]

    def _note_loss(self, missing: list[Checkpoint], latest: Record) -> None:
        """The remote was emptied. Steps that only it had matter if they were kept for more than being recent."""
        keep, here = self.keep, self._listed_here()
        gone = [checkpoint for checkpoint in missing if not here.with_id(checkpoint.id)]
        lasting = keep and Policy(
            Keep(1, keep.best, keep.best_mode, keep.top, keep.every, healthy=keep.healthy), latest
        )
        kept = retained(History(self.run, gone + here.checkpoints), lasting) if lasting else gone
        if lost := [c.step for c in gone if c in kept or (keep and keep.best and not c.record)]:
            self.loss = DamagedError(
                f"{self.remote.url} was emptied, and step {some(lost)} of run {self.run!r} cannot be sent again, "
                f"as it is no longer in {self.local.url}; push it from another copy if there is one"
            )
            warn_from_thread(str(self.loss))


def warn_if_diverged(history: History, latest: Record, url: str) -> None:
    """Warns of a second line of steps. Steps that only follow ours, as after a notebook cell ran again, are none."""
    if len(history.heads) > 1 and (foreign := history.unseen_by(latest)):
        warn_from_thread(
            f"another writer ({foreign[-1].author[:6]}) is also continuing run {history.run!r} in {url}; both "
            "histories are kept, and `resume` will ask which to take. Give each its own run name"
        )
