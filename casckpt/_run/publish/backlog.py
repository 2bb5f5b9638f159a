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
        super().__init__(publish.every)
        self.takes_last_save = not publish.tags or self.cadence.is_set
        self.lacks_best = BEST in publish.tags
        """Whether it is to follow the best step, and the run has had none."""
        self.due_as_best: CheckpointId | None = None
        """The wanted step, if nothing but being the best has made it due."""
        self.postponed_until: int | None = None
        self.is_due_at_once = False
        """Whether the next step is due, whatever the cadence."""
        self._tags = list(publish.tags)
        self._tagged = set[tuple[str, CheckpointId]]()

    def offer(self, history: History, latest: Record, *, final: bool) -> None:
        tagged = self._tagged_in(history, latest)
        # Where a suspect step is due, the last healthy one goes in its place.
        healthy = newest_healthy([c for c in history.standing if c.leads_to(latest)]) if latest.suspect else None
        with self.changed:
            if self.postponed_until is not None and latest.step >= self.postponed_until:
                self.postponed_until = None
                self._tagged, self.wanted = set(), {}
                self.is_due_at_once = True
            newly_tagged = tagged - self._tagged
            due = {key for tag, key in newly_tagged if tag != BEST}
            if (self._is_due(latest.step) or final or self.is_due_at_once) and self.takes_last_save:
                due.add(healthy.id if healthy else (latest.sequence, latest.author))
                self.cadence.restart(latest.step)
            self.latest, self._tagged = latest, tagged
            self.is_due_at_once = False
            candidates = map(history.with_id, due | {key for _, key in newly_tagged})
            # A rounded copy that was pulled must not replace the exact weights.
            fit = [c for c in candidates if c and not c.is_suspect and c.copies[0].name.variant == "w"]
            if chosen := max(fit, key=lambda checkpoint: checkpoint.id, default=None):
                self.due_as_best = None if chosen.id in due else chosen.id
                if chosen.id not in self.wanted:
                    self.wanted, self._pushed = {chosen.id: chosen}, {}
            self.changed.notify_all()

    def postpone_until(self, step: int) -> bool:
        """Has what is due offered again once training has reached `step`. Returns False if it has already."""
        with self.changed:
            if self.latest and self.latest.step >= step:
                return False
            self.postponed_until = step
            return True

    def _tagged_in(self, history: History, latest: Record) -> set[tuple[str, CheckpointId]]:
        """Returns each tag that is followed, with the step that has it."""
        patterns = [tag for tag in self._tags if tag != BEST]
        tagged = {
            (tag, checkpoint.id)
            for tag, checkpoint in history.tags.items()
            if any(tag == pattern or fnmatchcase(tag, pattern) for pattern in patterns)
        }
        if BEST in self._tags:
            with suppress(NotFoundError):
                tagged.add((BEST, resolve(history, BEST, latest.best).id))
                self.lacks_best = False
        return tagged
