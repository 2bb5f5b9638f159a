"""What an uploader needs of the place that it delivers to: a remote store, or the place of a `Publish`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from casckpt._backends.urls import open_backend
from casckpt._base.errors import CasckptError
from casckpt._format.record import Record
from casckpt._run.push.backlog import Backlog
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.history import History
from casckpt._store.repo.repo import Repository


@dataclass
class Receipt:
    """The outcome of one push."""

    sent: bool = False
    """Whether the destination lacked anything."""
    failures: dict[CheckpointId, CasckptError] = field(default_factory=dict)
    """The steps that could not be read here, which must not hold up the others."""


class Destination(ABC):
    """One place, and how a step gets there. Its two repositories belong to the uploader's thread."""

    backlog: Backlog

    def __init__(self, url: str | os.PathLike[str], run: str, local: Repository) -> None:
        self.run = run
        self.remote = Repository(open_backend(url), local.threads)
        self.remote.events = local.events
        self.url = self.remote.url
        self.local = Repository(open_backend(local.url), local.threads, meter=self.remote.meter)
        self.local.other_view = local
        self.loss: CasckptError | None = None
        """Why it lacks steps that it should keep, and that cannot be sent any more."""
        self.trouble: CasckptError | None = None
        """What the last push found wrong there, such as rot. The user may mend it, so each wait looks again."""
        self.may_stop_training = True
        """Whether a save may raise for it. If not, what goes wrong waits for `wait` or `close`."""
        self._exists = False

    def create(self, view: Repository) -> None:
        """Makes the place, but only at first. One that has gone since lies on a drive that was unmounted."""
        if not self._exists:
            view.backend.create()
            self._exists = True

    @abstractmethod
    def check_access(self, retry_delays: Sequence[float]) -> None:
        """Raises unless steps may be sent there."""

    @abstractmethod
    def go_on_from(self, start: Record | None, known: History, *, is_resume: bool) -> None:
        """Notes which step the run goes on from, and all that earlier jobs saved. It may refuse a resume."""

    @abstractmethod
    def push(self, latest: Record, recheck: bool) -> Receipt:
        """Delivers what the backlog owes. With `recheck`, it makes sure that the newest steps there are whole."""

    def objection(self) -> CasckptError | None:
        """Returns why it will take no step of this run, as far as that is known without waiting."""
        return None

    def note_objection_raised(self) -> None:  # noqa: B027
        """Notes that a save has raised for this destination."""

    def objection_to_end(self) -> CasckptError | None:
        """Returns what will now never reach it, once training has run to its end."""
        return None
