"""The one way that a new step joins a run: `Lineage.commit`."""

import numbers
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from casckpt._base.clock import clock
from casckpt._base.errors import DamagedError, NoSpaceError, NotFoundError, UsageError
from casckpt._base.tokens import redact
from casckpt._format.contents import Contents
from casckpt._format.log import rows_of
from casckpt._format.precision import rounded, rules_in_effect
from casckpt._format.record import Best, Origin, Parent, Record, Rules
from casckpt._format.tables import Root
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.direction import has_doubtful_best, settled
from casckpt._store.history.health import Diagnosis, diagnose, warn_if_suspect, with_health
from casckpt._store.history.history import History
from casckpt._store.history.parts import one_table
from casckpt._store.history.resolver import resolve
from casckpt._store.history.tags import next_mark
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WriteSession, write

if TYPE_CHECKING:
    from casckpt._files import Scan

Fill = Callable[[WriteSession], Contents | Root]
"""Puts a step's chunks, and returns what its manifest is to hold. It may be called again under a new writer."""

_MOST_AUTHORS = 256
_EARLIER_POLICY = "Steps that were saved under another `keep` stay until `casckpt gc --keep-last N` removes them"


@dataclass
class Draft:
    """A step that is not stored yet."""

    step: int
    contents: Contents
    metrics: dict[str, float] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    files: "Scan | None" = None
    precision: dict[str, str] = field(default_factory=dict)
    ranks: int = 1
    is_snapshot: bool = False
    """Whether the contents are a copy, which nothing else writes to."""
    is_part: bool = False
    """Whether the contents are one rank's addition to a step that another leads."""
    in_parts: bool = False
    """Whether each rank's chunks stay on its own node."""
    id: CheckpointId = (0, "")
    """Its sequence number and author, which each attempt to commit it sets."""
    suspect: str | None = None
    """What its files lack, if the caller knows of anything."""
    verdict: Diagnosis | None = None
    """The diagnosis to record in place of examining its tensors."""
    keep: Rules | None = None
    """The policy that it is saved under."""
    trainer_best: Best | None = None
    """The rule behind its tag `trainer-best`."""
    commit: str | None = None
    """The git commit of the script that made it."""
    interim: bool = False
    """Whether the remotes are to hear of it only with a later step, as it must never be their latest."""

    @cached_property
    def rounded(self) -> Contents:
        """The contents as they are to be stored, under `precision`."""
        return rounded(self.contents, self.precision, is_part=self.is_part)

    @property
    def reads_devices(self) -> bool:
        """Whether it has live tensors on a device, which only the thread that saves may touch."""
        return any(getattr(blob.read, "device", None) is not None for blob in self.contents.live_blobs())

    def store(self, bases: Bases, writer: WriteSession) -> Contents:
        """Puts the step's chunks, and returns its contents as stored."""
        stored = store_blobs(
            writer, self.rounded, bases, is_snapshot=self.is_snapshot, reads_devices=self.reads_devices
        )
        self.check_files()
        return stored

    def check_files(self) -> None:
        """Raises if one of its files has changed since it was scanned."""
        if self.files:
            self.files.check_unchanged()


class Lineage:
    """Commits one author's saves, each after the one before. It has seen all of `history`, and goes on from `start`.

    `commit` does it all in one process. Several ranks call its parts: `next_record`, `examined`, `commit_record` and
    `advance`.
    """

    def __init__(
        self, history: History, start: Record | None, best: Best | None = None, source: str | None = None
    ) -> None:
        """`source` is the URL of the store that `start` came from, in a fork from another store."""
        origin = start.origin if start else None
        if start and (source or start.run != history.run):
            origin = Origin(start.run, start.step, source and redact(source))
            if origin.url:  # Its run may be named like this one, and must not be taken for it.
                start = replace(start, run=f"{origin.url}:{start.run}")
        ancestor = start if start and start.run == history.run else None
        inherited = ancestor.best if ancestor and not has_doubtful_best(ancestor) else None
        rule = settled(best, [*history.heads, start] if start else history.heads) or inherited
        self.last = start
        """The step that the next save follows."""
        self._next = replace(_first_record(history, ancestor), best=rule, origin=origin)
        self._stored = History(history.run)
        self._has_warned = False

    @classmethod
    def without_resume(cls, history: History, step: int, best: Best | None, way_out: str) -> "Lineage":
        """Returns the lineage of a writer that did not resume. It may extend the run, but never start it over."""
        if not history.checkpoints:
            return cls(history, None, best)
        latest = resolve(history, "latest")
        if step < latest.step or (step == latest.step and not latest.is_incomplete):
            raise UsageError(
                f"run {history.run!r} is already at step {latest.step}, and step {step} would start it over; {way_out}"
            )
        return cls(history, next(iter(history.heads), None), best)

    def commit(self, repo: Repository, draft: Draft, fill: Fill) -> Contents:
        """Stores the draft as the next step, which `last` then is."""
        record = self.next_record(repo, draft)

        def work(writer: WriteSession) -> tuple[Record, Contents]:
            writer.read_indexes_for(record.parent)
            body = fill(writer)
            contents = draft.contents if isinstance(body, Root) else body
            return self.commit_record(writer, self.examined(record, draft, contents), body), contents

        try:
            stored, contents = repo.transact(f"Save step {draft.step}", lambda: write(repo, work))
        except NoSpaceError as error:
            raise self.explain_lack_of_space(error, draft) from None
        self.advance(stored, draft, repo.url)
        return contents

    def next_record(self, repo: Repository, draft: Draft) -> Record:
        """Lists the run, and numbers the draft above all that is stored."""
        if not repo.is_up_to_date():
            repo.refresh(packs=False, run=self._next.run)
        self._stored = self._stored.updated(repo)
        record = self._record(draft)
        draft.id = (record.sequence, record.author)
        return record

    def examined(self, record: Record, draft: Draft, contents: Contents) -> Record:
        """Returns the record with what the stored contents show: their precision and their health."""
        lack = draft.suspect or (draft.files.suspect_in(contents.files) if draft.files else None)
        diagnosis = draft.verdict or diagnose(contents, self.last, self._stored, draft.in_parts)
        judged = with_health(record, diagnosis, lack, self.last)
        return replace(judged, precision=rules_in_effect(draft.precision, contents))

    def commit_record(self, writer: WriteSession, record: Record, contents: Contents | Root) -> Record:
        """Puts the manifest, and returns its record as stored."""
        if self.last and self.last.run == record.run:  # Its writer may have been killed before it was logged.
            writer.extend_log(record.run, rows_of([self.last]))
        return writer.repo.record(writer.commit(record, contents))

    def advance(self, stored: Record, draft: Draft, url: str) -> None:
        """Goes on from a step that has been committed under a lease that stood."""
        self.last = stored
        if not draft.verdict:
            self._has_warned = warn_if_suspect(stored, url, self._has_warned)

    def explain_lack_of_space(self, error: NoSpaceError, draft: Draft) -> NoSpaceError:
        """Adds to the error that steps of an earlier policy take up room, if there are any."""
        if draft.keep and any(c.record and c.record.keep != draft.keep for c in self._stored.checkpoints):
            return NoSpaceError(f"{error}. {_EARLIER_POLICY}")
        return error

    def _record(self, draft: Draft) -> Record:
        """Returns the draft's record, numbered above all that is stored."""
        stored, last = self._stored, self.last
        sequence = max([self._next.sequence, *(checkpoint.sequence + 1 for checkpoint in stored.checkpoints[-1:])])
        self._next = replace(self._next, sequence=sequence + 1)
        # A loop often saves its last step again as it ends. That replaces the step, but not what was measured on it.
        measured: dict[str, float] = {}
        if last and (last.run, last.step) == (stored.run, draft.step):
            repeated = stored.with_id((last.sequence, last.author))
            measured = last.metrics | (repeated.metrics if repeated else {})
        return replace(
            self._next,
            step=draft.step,
            sequence=sequence,
            time=clock.time(),
            parent=Parent(last.run, last.step, last.sequence, last.author) if last else None,
            metrics=measured | draft.metrics,
            tags={tag: next_mark(stored, tag, present=True) for tag in draft.tags},
            ranks=draft.ranks,
            in_parts=draft.in_parts,
            keep=draft.keep,
            trainer_best=draft.trainer_best,
            commit=draft.commit,
            interim=draft.interim,
        )


def _first_record(history: History, ancestor: Record | None) -> Record:
    """Returns the record of a new author, which has seen all of `history` and abandons what `ancestor` had not seen."""
    seen: dict[str, int] = {}
    saves = [(checkpoint.author, checkpoint.sequence) for checkpoint in history.checkpoints]
    for author, sequence in chain(*(head.seen.items() for head in history.heads), saves):
        seen[author] = max(sequence, seen.get(author, 0))
    abandoned = dict(ancestor.abandoned) if ancestor else {}
    for author, last in seen.items():
        known = ancestor.highest_seen(author) if ancestor else 0
        if last > known:
            abandoned.setdefault(author, known + 1)
    # Only the latest authors are listed. One number, the floor, stands for the others.
    newest_first = sorted(seen.items(), key=lambda pair: pair[1], reverse=True)
    floors = [head.seen_floor for head in history.heads] + [last for _, last in newest_first[_MOST_AUTHORS:]]
    return Record(
        run=history.run,
        step=0,
        sequence=max([*seen.values(), *floors], default=0) + 1,
        author=secrets.token_hex(6),
        seen=dict(newest_first[:_MOST_AUTHORS]),
        seen_floor=max(floors, default=0),
        abandoned=abandoned,
    )


def last_contents(history: History, rank: int = 0) -> Contents:
    """Returns what the next step can build on: the newest one's contents or this rank's table, if readable."""
    with suppress(DamagedError, NotFoundError):
        if history.checkpoints:
            return one_table(history.checkpoints[-1], rank) or history.checkpoints[-1].open()[1]
    return Contents()


def clean_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Turns any library's scalars into plain numbers. `None` counts as not measured."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError(f"metrics maps names to numbers, as in {{'val_loss': 2.1}}, not {metrics!r:.100}")
    cleaned = {}
    for name, given in (metrics or {}).items():
        try:
            value = given.item() if hasattr(given, "item") else given
        except (ValueError, RuntimeError, TypeError):
            value = given
        too_large = type(value) is int and abs(value) > sys.float_info.max
        if not isinstance(name, str) or not isinstance(value, numbers.Real | None) or too_large:
            raise UsageError(f"the metric {name!r} must be named by text and be one number, not {given!r:.100}")
        if value is not None:
            cleaned[redact(name)] = value if type(value) is int and abs(value) < 2**63 else float(value)
    return cleaned
