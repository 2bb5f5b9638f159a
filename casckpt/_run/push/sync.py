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
from casckpt._run.push.backlog import RemoteBacklog, Steps
from casckpt._run.push.destination import Destination, Receipt
from casckpt._run.push.remote import Remote, keep_of, reduction_of
from casckpt._run.rotation import warn_if_diverged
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

_MEMORY_FOR_BASES = 8
"""One in so many free bytes."""


class RemoteSync(Destination):
    """A remote store. A push copies the steps that it is owed, and then applies its policy."""

    backlog: RemoteBacklog

    def __init__(self, settings: Remote, run: str, run_keep: Keep | None, own_store: Repository) -> None:
        super().__init__(settings.url, run, own_store)
        self.settings = settings
        self.keep = keep_of(settings, run_keep)
        self.backlog = RemoteBacklog(settings.every, self.keep, run_keep)
        self.reduction = replace(reduction_of(settings), keep=rules_of(self.keep))
        self.known = KnownRemote(self.url, self.reduction, settings.public)
        self.first_listing: History | None = None
        """The steps that the remote had at the start, once it has shown that it can be written."""
        # The local store has the remote's bases too, unless the remote skips steps or rounds them.
        needs_memory = (settings.every or self.reduction.precision) and not self.remote.backend.cheap_reads
        memory = free_memory() // _MEMORY_FOR_BASES // ranks_on_node() if needs_memory else 0
        self._local_bases = LocalBaseCache(self.local, memory)
        self._bases = Bases(keeps_everything=self.keep is None, source=self._local_bases)
        sender = Sender(self.local, self.remote, self.keep is None, self._local_bases)
        self.coordinator = PushCoordinator(sender, takes_whole_steps=not self.reduction.only)
        self._collector = Collector(self.remote)
        self._mender = Mender(self.remote, run, self.reduction)
        self._may_write = settings.public
        self._has_leftovers = False
        """Whether the remote may have packs of a step that will never be whole."""
        self._rotation_error: DamagedError | None = None
        self._here = self._there = History(run)
        self._inherited = set[CheckpointId]()
        """The steps that earlier jobs saved."""
        self._expected: Steps = {}
        """What the remote had or was sent, less what we rotated out. If one of these is missing, it was lost."""

    def check_access(self, retry_delays: Sequence[float]) -> None:
        remote = self.remote
        checks: list[Callable[[], None]] = [
            self._read_history,
            partial(retrying, remote.backend.check_writable, retry_delays),
            partial(retrying, partial(self._require_private, remote), retry_delays),
        ]
        # The start of the run waits for these, and none needs another's answer.
        at_once(lambda check: check(), checks, 0 if remote.backend.cheap_reads or not remote.threads else len(checks))
        self.first_listing = self._there

    def _read_history(self) -> None:
        self._there = History.listed(self.remote, self.run)
        self._expected = {checkpoint.id: checkpoint for checkpoint in self._there.checkpoints}
        self.backlog.note_held(self._there.checkpoints, claimed=())
        _ = self._there.heads  # Read here, so that the first save need not.

    def _require_private(self, view: Repository) -> None:
        """Refuses a public remote, unless the user has allowed it. Once it has passed, it asks no more."""
        if not self._may_write:
            refuse_if_public(view.backend)
            self._may_write = True

    def go_on_from(self, start: Record | None, known: History, *, is_resume: bool) -> None:
        self._inherited = {checkpoint.id for checkpoint in known.checkpoints}
        if is_resume:
            held = History.of(self.run, (copy for copy in known.copies if copy.repo.url == self.url))
            self.backlog.cadence.last_step = start.step if start else 0
            self.backlog.note_delivered(self._delivered(held))

    def push(self, latest: Record, recheck: bool) -> Receipt:
        remote = self.remote
        remote.retrying(partial(self._require_private, remote))
        steps = sorted(checkpoint.step for checkpoint in self.backlog.owed.values())
        message = f"Push step {', '.join(map(str, steps[-10:] or [latest.step]))}"
        expected = dict(self._expected)
        try:
            receipt = retrying_if_full(
                partial(remote.transact, message, partial(self._sync, latest, recheck)),
                partial(make_room, self._collector, self.run, self._policy(latest), partial(self._reconcile, latest)),
            )
        except BaseException:
            self._collector.expects_garbage = True
            if remote.backend.has_transactions:  # What was sent never landed, so it is not lost.
                self._expected = expected
            raise
        self.backlog.note_held(self._there.checkpoints, being_evaluated(self._there))
        note_holdings(self.local, remote, self.run)
        warn_if_diverged(self._there, self.backlog.latest or latest, remote.url)
        return receipt

    def _sync(self, latest: Record, recheck: bool) -> Receipt:
        """Lists the remote, sends it the steps that it is owed, mends it and rotates it."""
        remote = self.remote
        if recheck or not remote.is_up_to_date():
            remote.refresh(packs=False)
        self._reconcile(latest, self._there.updated(remote))
        latest, steps, arrears = self._begin(latest, recheck)
        receipt = self._send_all(steps, arrears, latest)
        if recheck:
            self._mender.check(self._bases)
        self._mender.mend([self.local], again=recheck)
        self._rotate(latest, receipt)
        if recheck and receipt.sent and not remote.backend.has_transactions:
            remote.refresh(packs=False)  # No later push would see a rename that came during the upload.
        self._reconcile(latest, self._there.updated(remote))
        self.trouble = self._mender.loss(self.keep, is_final=recheck) or self._lost_tag() or self._rotation_error
        # Last, so that the local rotation goes by every score that the remote's did.
        with suppress(NoSpaceError, AccessError):  # A full or read-only disk must not fail a push.
            copy_scores(remote, self.local, self.run)
        return receipt

    def _begin(self, latest: Record, recheck: bool) -> tuple[Record, list[Checkpoint], list[Checkpoint]]:
        """Takes the steps for this push. Returns the latest by now, the steps that go first, and the arrears."""
        backlog = self.backlog
        with backlog.changed:
            latest = backlog.latest or latest
            if arrears := set(backlog.arrears):  # No resume may have told the backlog what earlier jobs pushed.
                backlog.note_delivered(c for c in self._delivered(self._there) if c.id in arrears)
            owed = set(backlog.begin())
            if recheck:
                owed.update(sorted(self._expected.keys() & backlog.wanted.keys())[-STEPS_RECHECKED:])
        self._here = self._listed_here()
        steps = [checkpoint for checkpoint in self._here.checkpoints if checkpoint.id in owed]
        if removed := backlog.give_up(owed.difference(checkpoint.id for checkpoint in steps)):
            numbers = some([checkpoint.step for checkpoint in removed])
            warn_from_thread(f"step {numbers} was removed from {self.local.url} before it reached {self.url}")
        copy_scores(self.local, self.remote, self.run)  # First, as a new score may change which step is best there.
        steps = self._worth_sending(steps, latest)
        return latest, [c for c in steps if c.id not in arrears], [c for c in steps if c.id in arrears]

    def _send_all(self, steps: list[Checkpoint], arrears: list[Checkpoint], latest: Record) -> Receipt:
        """Sends the steps, and the arrears until a newer save waits. One always goes, or they might never arrive."""
        backlog, receipt = self.backlog, Receipt()
        catch_up_until = clock.monotonic() + self.remote.backend.push_interval
        for checkpoint in steps + arrears[:1]:
            self._send(checkpoint, receipt)
        for checkpoint in arrears[1:]:
            if backlog.latest is not latest and (backlog.is_final or clock.monotonic() > catch_up_until):
                backlog.postpone(checkpoint.id)
            else:
                self._send(checkpoint, receipt)
        backlog.sending = None
        return receipt

    def _send(self, checkpoint: Checkpoint, receipt: Receipt) -> None:
        started = clock.monotonic()
        self.backlog.sending = checkpoint.id
        self.remote.meter.reset()
        try:
            copied, size = copy_checkpoints(
                [checkpoint], self.remote, self.reduction, bases=self._bases, senders=self.coordinator
            )
            if copied:
                receipt.sent = True
                self.remote.announce("pushed", checkpoint.step, size, started)
            self._local_bases.keep_only(self._bases)
            self._expected.setdefault(checkpoint.id, checkpoint)
        except (DamagedError, NotFoundError) as error:
            # Nothing can bring back a node that an earlier job had, so that must not fail this one.
            if isinstance(error, LostPartError) and checkpoint.id in self._inherited:
                warn_from_thread(f"an earlier job's step cannot be pushed: {error}")
            else:
                receipt.failures[checkpoint.id] = error

    def _rotate(self, latest: Record, receipt: Receipt) -> None:
        if receipt.sent and self._has_leftovers:
            self._collector.expects_garbage = True
            self._has_leftovers = False
        if not receipt.sent and not self._collector.expects_garbage:
            return  # Resuming alone must not delete anything.
        try:
            prune(self._collector, self._there, self._policy(latest), report=partial(self._reconcile, latest))
            self._rotation_error = None
        except DamagedError as error:
            warn_from_thread(str(error))
            self._rotation_error = error

    def push_through(self, view: Repository, checkpoint: Checkpoint) -> None:
        """Pushes one step at once and rotates nothing. It is for another thread, with its own `view` of the remote."""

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

    def _policy(self, latest: Record) -> Policy:
        """Returns the remote's policy. A step that a follower of the local store is evaluating stays there too."""
        return Policy(self.keep, latest, {checkpoint.id for checkpoint in being_evaluated(self._here)}, spares="all")

    def _listed_here(self) -> History:
        self.local.refresh(packs=False, run=self.run)
        return self._here.updated(self.local)

    def _delivered(self, held: History) -> list[Checkpoint]:
        """Returns the steps that the remote lists, and that need no push."""
        # A writer that died after its lease was revoked may have left the last manifest without its packs.
        last = max((copy.name.id for copy in held.copies), default=None)
        return [
            checkpoint
            for checkpoint in held.checkpoints
            if (self.reduction.only or not checkpoint.partial) and all(c.name.id != last for c in checkpoint.copies)
        ]

    def _worth_sending(self, steps: list[Checkpoint], latest: Record) -> list[Checkpoint]:
        """Leaves out the steps that the remote would rotate out at once, as when it has a better one than our best."""
        if not self.keep or all(checkpoint.id == (latest.sequence, latest.author) for checkpoint in steps):
            return steps
        both = History.of(self.run, [*self._there.copies, *History(self.run, steps).copies])
        # A step that is there already has to hear that it lost its tag, or it would stay.
        wanted = {c.id for c in (*retained(both, Policy(self.keep, latest)), *self._there.checkpoints)}
        return [checkpoint for checkpoint in steps if checkpoint.id in wanted]

    def _reconcile(self, latest: Record, there: History, going: Sequence[Checkpoint] = ()) -> None:
        """Owes again what has gone from the remote, other than `going`, which is about to be rotated out.

        It runs after each listing, since the remote can be emptied in the middle of a push too.
        """
        listed = {checkpoint.id: checkpoint for checkpoint in there.checkpoints}
        missing = self._expected.keys() - listed.keys()
        if missing and not notices(self.remote, self.run, "to"):  # After a rename they are under the new name.
            was_emptied = self.run not in self.remote.headers
            self.backlog.owe_again(missing, was_emptied=was_emptied)
            if was_emptied:
                self._note_loss([self._expected[key] for key in sorted(missing)], latest)
        for checkpoint in going:
            del listed[checkpoint.id]
        self._there, self._expected = there, listed

    def _note_loss(self, missing: list[Checkpoint], latest: Record) -> None:
        """Notes the steps that only the emptied remote had, if they were kept for more than being recent."""
        here = self._listed_here()
        lost = [checkpoint for checkpoint in missing if not here.with_id(checkpoint.id)]
        if keep := self.keep:
            lasting = Keep(1, keep.best, keep.best_mode, keep.top, keep.every, healthy=keep.healthy)
            kept = retained(History(self.run, lost + here.checkpoints), Policy(lasting, latest))
            lost = [checkpoint for checkpoint in lost if checkpoint in kept or (keep.best and not checkpoint.record)]
        if lost:
            self.loss = DamagedError(
                f"{self.url} was emptied, and step {some([c.step for c in lost])} of run {self.run!r} cannot be sent "
                f"again, as it is no longer in {self.local.url}; push it from another copy if there is one"
            )
            warn_from_thread(str(self.loss))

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
