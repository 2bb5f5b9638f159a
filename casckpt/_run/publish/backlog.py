"""Which step a `Publish` is owed."""

from contextlib import suppress
from fnmatch import fnmatchcase

from casckpt._base.errors import NotFoundError
from casckpt._format.record import Record
from casckpt._run.publish.publish import BEST, Publish
from casckpt._run.push.backlog import Backlog
from casckpt._store.history.checkpoints import CheckpointId, newest_healthy
from casckpt._store.history.history import History
from casckpt._store.history.resolver import resolve


class PublishBacklog(Backlog):
    """A place shows one step, so each that falls due takes the place of the one before."""

    def __init__(self, publish: Publish) -> None:
        super().__init__(publish.every, None)
        self._patterns = [tag for tag in publish.tags if tag != BEST]
        self._follows_best = BEST in publish.tags
        self._tagged: set[tuple[str, CheckpointId]] = set()
        self.follows_tags_alone = bool(publish.tags) and not self._cadence.is_set
        self.takes_last_save = not self.follows_tags_alone
        self.lacks_best = self._follows_best
        """Whether it is to follow the best step, and the run has had none."""
        self.due_as_best: CheckpointId | None = None
        """The wanted step, if nothing but being the best has made it due."""
        self.postponed_until: int | None = None
        self.is_due_at_once = False
        """Whether the next step is due, whatever the cadence."""

    def offer(self, history: History, own: Record, *, final: bool) -> None:
        tagged = self._tagged_in(history, own)
        # Where a suspect step is due, the last healthy one goes in its place.
        healthy = newest_healthy([c for c in history.standing if c.leads_to(own)]) if own.suspect else None
        with self.changed:
            if self.postponed_until is not None and own.step >= self.postponed_until:
                self.postponed_until, self._tagged, self.wanted, self.is_due_at_once = None, set(), {}, True
            cadence, newly_tagged = self._cadence, tagged - self._tagged
            due = {step for tag, step in newly_tagged if tag != BEST}
            if cadence.last_step is None:
                cadence.last_step = min(0, own.step - 1)
            is_due = final or self.is_due_at_once or not cadence.is_set or cadence.is_due(own.step)
            if is_due and not self.follows_tags_alone:
                due.add(healthy.id if healthy else (own.sequence, own.author))
                cadence.restart(own.step)
            self.own, self._tagged, self.is_due_at_once = own, tagged, False
            candidates = map(history.with_id, due | {step for _, step in newly_tagged})
            # A rounded copy that was pulled must not replace the exact weights.
            fit = [c for c in candidates if c and not c.is_suspect and c.copies[0].name.variant == "w"]
            if chosen := max(fit, key=lambda checkpoint: checkpoint.id, default=None):
                self.due_as_best = None if chosen.id in due else chosen.id
                if chosen.id not in self.wanted:
                    self.wanted, self._pressing, self._pushed = {chosen.id: chosen}, {chosen.id}, {}
            self.changed.notify_all()

    def postpone_until(self, step: int) -> bool:
        """Has what is due offered again once training has reached `step`. Returns False if it has already."""
        with self.changed:
            if self.own and self.own.step >= step:
                return False
            self.postponed_until = step
            return True

    def _tagged_in(self, history: History, own: Record) -> set[tuple[str, CheckpointId]]:
        tagged = set()
        for pattern in self._patterns:
            tagged |= {(tag, c.id) for tag, c in history.tags.items() if tag == pattern or fnmatchcase(tag, pattern)}
        if self._follows_best:
            with suppress(NotFoundError):
                tagged.add((BEST, resolve(history, BEST, own.best).id))
                self.lacks_best = False
        return tagged
