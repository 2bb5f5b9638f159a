"""`casckpt.json`: which step a `Publish` has put in its place, and which of the files there it wrote."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from casckpt._format.frame import typed
from casckpt._format.record import Best, Parent, Record

NOTE = "casckpt.json"

Hashes = dict[str, dict[str, str | None]]
"""By name, the SHA-256s that a file may have, each with the service's own mark of those contents, if known."""


@dataclass
class PublishedStep:
    """The step that a note describes."""

    run: str
    step: int
    author: str
    """In a note of version 0.1, only its first characters."""
    sequence: int | None
    """None in a note of version 0.1."""
    earlier_authors: list[str]
    metrics: dict[str, Any]
    unpushed_to: list[str]
    """The hashes of the URLs of the run's remotes, if none of them had a step yet."""

    def is_of(self, record: Record) -> bool:
        """Tells whether it is a step of that save's run, which may have been renamed since."""
        return self.run == record.run or self.shares_start_with(record)

    def leads_to(self, record: Record) -> bool:
        """Tells whether it is that save, or one of its ancestors."""
        if self.sequence is None:
            return self.shares_start_with(record) and self.step <= record.step
        return self.is_seen_by(record) and self.sequence < record.abandoned.get(self.author, math.inf)

    def leads_to_parent(self, parent: Parent) -> bool:
        """Tells the same of a save that is known only as another's parent."""
        is_no_later = self.step <= parent.step if self.sequence is None else self.sequence <= parent.sequence
        return self.run == parent.run and parent.author.startswith(self.author) and is_no_later

    def is_seen_by(self, record: Record) -> bool:
        if not self.is_of(record) or self.sequence is None:
            return False
        return self.sequence <= record.highest_seen(self.author)

    def is_abandoned_by(self, record: Record) -> bool:
        return self.is_seen_by(record) and not self.leads_to(record)

    def shares_start_with(self, record: Record) -> bool:
        """Tells whether both come from one start of a run, and do not merely have its name in common."""
        ours = (self.author, *self.earlier_authors)
        return any(author.startswith(ours) for author in (record.author, *record.seen))

    def beats(self, metrics: dict[str, float], best: Best) -> bool:
        """Tells whether it is at least as good as a step with those metrics."""
        ours, theirs = self.metrics.get(best.metric), metrics.get(best.metric)
        if not isinstance(ours, int | float) or theirs is None:
            return False
        return ours >= theirs if best.mode == "max" else ours <= theirs


@dataclass
class Note:
    """The contents of `casckpt.json`. The default stands for a place without one."""

    fields: dict[str, Any] = field(default_factory=lambda: {"step": None})
    published: PublishedStep | None = None
    hashes: Hashes = field(default_factory=dict)
    unhashed: set[str] = field(default_factory=set)
    """The files that version 0.1 wrote, which it noted by name alone."""
    is_torn: bool = False


def parse_note(data: bytes) -> Note:
    """Reads a note. One that makes no sense counts as torn."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        fields = typed(json.loads(data), dict)
        hashes = {name: typed(known, dict) for name, known in typed(fields.get("sha256", {}), dict).items()}
        unhashed = _texts(fields.get("unhashed", []) if "sha256" in fields else fields["files"])
        return Note(fields, None if fields["step"] is None else _published_step(fields), hashes, set(unhashed))
    return Note(is_torn=True)


def _published_step(fields: dict[str, Any]) -> PublishedStep:
    author = typed(fields.get("author") or typed(fields["ref"], str).partition("@")[2], str)
    if not author:
        raise ValueError("the note names no author")
    return PublishedStep(
        run=typed(fields["run"], str),
        step=typed(fields["step"], int),
        author=author,
        sequence=typed(fields["sequence"], int) if "sequence" in fields else None,
        earlier_authors=_texts(fields.get("earlier_authors", [])),
        metrics=typed(fields["metrics"], dict),
        unpushed_to=_texts(fields.get("unpushed_to", [])),
    )


def _texts(value: object) -> list[str]:
    return [typed(text, str) for text in typed(value, list)]
