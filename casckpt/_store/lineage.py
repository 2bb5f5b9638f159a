"""What a writer knows of a run's past, and passes on in each record."""

import numbers
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._base.tokens import redact
from casckpt._format.record import Best, Parent, Record, TagMark
from casckpt._store.history import History

_MOST_AUTHORS = 256


class Lineage:
    """One author's line of saves. It has seen all of `history`, and goes on from `start`."""

    def __init__(self, history: History, start: Record | None, best: Best | None = None) -> None:
        seen: dict[str, int] = {}
        for head in history.heads:
            seen |= {author: max(last, seen.get(author, 0)) for author, last in head.seen.items()}
        for checkpoint in history.checkpoints:
            seen[checkpoint.author] = max(checkpoint.sequence, seen.get(checkpoint.author, 0))
        ancestor = start if start and start.run == history.run else None
        abandoned = dict(ancestor.abandoned) if ancestor else {}
        for author, last in seen.items():
            if last > (known := ancestor.highest_seen(author) if ancestor else 0):
                abandoned.setdefault(author, known + 1)
        by_age = sorted(seen, key=seen.__getitem__, reverse=True)
        floors = [
            *(head.seen_floor for head in history.heads),
            *map(seen.__getitem__, by_age[_MOST_AUTHORS:]),
        ]
        self.last = start
        self._next = Record(
            run=history.run,
            step=0,
            sequence=max([*seen.values(), *floors], default=0) + 1,
            author=secrets.token_hex(6),
            seen={author: seen[author] for author in by_age[:_MOST_AUTHORS]},
            seen_floor=max(floors, default=0),
            abandoned=abandoned,
            best=best or (ancestor.best if ancestor else None),
        )

    @classmethod
    def without_resume(cls, history: History, step: int, best: Best | None, way_out: str) -> "Lineage":
        """For a writer that did not resume. It may extend the history, but never start it over."""
        if not history.checkpoints:
            return cls(history, None, best)
        latest = history.latest()
        if step <= latest.step:
            raise UsageError(
                f"run {history.run!r} is already at step {latest.step}, and step {step} would start it over; {way_out}"
            )
        return cls(history, next(iter(history.heads), None), best)

    def record(self, step: int, metrics: dict[str, float], tags: Sequence[str], stored: History) -> Record:
        """The next record, numbered above all in `stored`. Set `last` once it is committed."""
        sequence = max([self._next.sequence, *(checkpoint.sequence + 1 for checkpoint in stored.checkpoints[-1:])])
        self._next.sequence = sequence + 1
        last = self.last
        return replace(
            self._next,
            step=step,
            sequence=sequence,
            time=time.time(),
            parent=Parent(last.run, last.step, last.sequence, last.author) if last else None,
            metrics=metrics,
            tags={tag: next_mark(stored, tag, present=True) for tag in tags},
        )


def next_mark(history: History, tag: str, *, present: bool) -> TagMark:
    """Above each mark in sight; the clock orders it against those on other machines."""
    marks = (checkpoint.tag_marks.get(tag) for checkpoint in history.checkpoints if checkpoint.mentions_tags)
    return TagMark(max([time.time_ns() // 1000, *(mark.version + 1 for mark in marks if mark)]), present)


def clean_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Plain numbers from any library's scalars. `None` counts as not measured."""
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
