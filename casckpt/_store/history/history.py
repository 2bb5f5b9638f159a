"""A run's checkpoints, in one store or across several, and how they follow from each other."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Hashable, Iterable
from operator import attrgetter
from typing import NamedTuple

from casckpt._base.caching import cached_property
from casckpt._format.record import Record
from casckpt._format.selection import Selection
from casckpt._format.tag import TagMark
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, Copy, read_checkpoints
from casckpt._store.repo.listing import Listing
from casckpt._store.repo.repo import Repository

Winners = dict[int, Checkpoint]
"""The steps that one rule keeps, by their rank or by the multiple that they are the milestone of."""

_ID, _SEQUENCE = attrgetter("id"), attrgetter("sequence")


class Past(NamedTuple):
    """A history as one save, the head, knew it. Each list is oldest first."""

    head: Record
    line: list[Checkpoint]
    """The standing steps that lead to the head."""
    abandoned: list[Checkpoint]
    """The other standing steps that it has seen."""
    out_of_view: list[Checkpoint]
    """Those that it has not seen, or that were replaced."""


class History:
    """A run's checkpoints, as a value. Only the methods that make another from copies or from a store read anything.

    It carries a few indexes from one to the next, so that a save does not have to visit each step of a long history.
    """

    def __init__(self, run: str, checkpoints: Iterable[Checkpoint] = ()) -> None:
        self.run = run
        self.checkpoints: list[Checkpoint] = []
        """Oldest save first."""
        self.irregular: list[Checkpoint] = []
        """The few that have marks, claims or several manifests, or are partial, incomplete or unreadable."""
        self._by_step: dict[int, tuple[Checkpoint, ...]] = {}
        self._saved_twice: set[int] = set()
        self._highest: dict[str, int] = {}
        """For each author, a sequence number that none of its checkpoints is above."""
        self._winners: dict[Hashable, tuple[set[Checkpoint], int, Winners]] = {}
        """For each rule: what was replaced then, a sequence number, and the winners among the checkpoints below it."""
        self._listing, self._cached_in = Listing(), object()
        """The listing that `updated` made it from, and the repository's cache of histories at that time."""
        for checkpoint in sorted(checkpoints, key=_ID):
            self._add(checkpoint)

    @classmethod
    def of(cls, run: str, copies: Iterable[Copy]) -> "History":
        """Reads a history from manifests, which may be in several stores."""
        return cls(run, read_checkpoints(copies))

    @classmethod
    def listed(cls, repo: Repository, run: str) -> "History":
        """Lists the run in the store, and returns its history there."""
        repo.refresh(packs=False, run=run)
        return cls(run).updated(repo)

    def updated(self, repo: Repository) -> "History":
        """Returns the run as `repo` now knows it, without a listing. It reads only the steps that have changed."""
        listing, cached = repo.listing, repo.cache.histories
        known = self if self._cached_in is cached else cached.get(self.run) or History(self.run)
        if known._listing.version is listing.version:
            return known
        changes = [name for name in listing.changes_since(known._listing) if name.run == self.run]
        steps = {name.step for name in changes} | {c.step for c in known.irregular if not c.record}
        old = [checkpoint for step in steps for checkpoint in known.saves_of(step)]
        paths = {name.path for name in changes}.union(name.path for each in old for _, name in each.copies)
        listed = sorted(listing.manifests[path] for path in paths if path in listing.manifests)
        history = known._replacing(old, read_checkpoints(Copy(repo, name) for name in listed))
        history._listing, history._cached_in, cached[self.run] = listing, cached, history
        return history

    def _replacing(self, old: list[Checkpoint], new: list[Checkpoint]) -> "History":
        """Returns a history in which `new` take the place of `old`, which are all the saves of some steps."""
        history, steps = History(self.run), {checkpoint.step for checkpoint in old}
        history.checkpoints = _without(self.checkpoints, old)
        history.irregular = _without(self.irregular, list(filter(_is_irregular, old)))
        history._by_step, history._highest = self._by_step.copy(), self._highest.copy()
        history._saved_twice = self._saved_twice - steps
        for step in steps:
            del history._by_step[step]
        for checkpoint in sorted(new, key=_ID):
            history._add(checkpoint)
        for rule, (replaced, end, winners) in self._winners.copy().items():
            if all(c.sequence >= end for c in new) and not (old and set(old).intersection(winners.values())):
                history._winners[rule] = replaced, end, winners
        return history

    def _add(self, checkpoint: Checkpoint) -> None:
        """Adds a checkpoint to the lists and indexes. It is called only while the history is being made."""
        insort(self.checkpoints, checkpoint, key=_ID)
        if _is_irregular(checkpoint):
            insort(self.irregular, checkpoint, key=_ID)
        if checkpoint.step in self._by_step:
            self._saved_twice.add(checkpoint.step)
        self._by_step[checkpoint.step] = (*self.saves_of(checkpoint.step), checkpoint)
        self._highest[checkpoint.author] = max(checkpoint.sequence, self._highest.get(checkpoint.author, 0))

    @property
    def copies(self) -> list[Copy]:
        return [copy for checkpoint in self.checkpoints for copy in checkpoint.copies]

    @property
    def marked(self) -> list[Checkpoint]:
        """The checkpoints that have a tag mark."""
        return [checkpoint for checkpoint in self.irregular if checkpoint.marks]

    def saves_of(self, step: int) -> tuple[Checkpoint, ...]:
        return self._by_step.get(step, ())

    def with_id(self, wanted: CheckpointId) -> Checkpoint | None:
        return next((c for c in reversed(self._numbered(wanted[0], wanted[0])) if c.id == wanted), None)

    def _numbered(self, first: int, last: float) -> list[Checkpoint]:
        """Returns those whose sequence number is in this range."""
        start, end = (bisect_left(self.checkpoints, sequence, key=_SEQUENCE) for sequence in (first, last + 1))
        return self.checkpoints[start:end]

    def unseen_by(self, head: Record) -> list[Checkpoint]:
        """Returns the checkpoints that the writer of `head` did not know of."""
        behind = [seen for author, last in self._highest.items() if (seen := head.highest_seen(author)) < last]
        return [c for c in self._numbered(min(behind) + 1, float("inf")) if not c.seen_by(head)] if behind else []

    def holding(self, only: Selection | None) -> "History":
        """Returns the history without its partial checkpoints, other than those that hold all of `only`."""
        if any(copy.name.partial for checkpoint in self.irregular for copy in checkpoint.copies):
            return History.of(self.run, (copy for copy in self.copies if copy.holds(only)))
        return self

    @cached_property
    def heads(self) -> list[Record]:
        """The saves that no later one knew of, newest first. More than one means that writers diverged."""
        heads: list[Record] = []
        rest = self.checkpoints
        while head := next((checkpoint.record for checkpoint in reversed(rest) if checkpoint.record), None):
            rest = [c for c in rest if not c.seen_by(head)] if heads else self.unseen_by(head)
            heads.append(head)
        return heads

    @cached_property
    def tags(self) -> dict[str, Checkpoint]:
        """The checkpoint that each tag names, which is the one with the highest mark for it."""
        winners: dict[str, tuple[TagMark, Checkpoint]] = {}
        for checkpoint in self.marked:
            for tag, mark in checkpoint.tag_marks.items():
                if tag not in winners or mark >= winners[tag][0]:
                    winners[tag] = (mark, checkpoint)
        return {tag: checkpoint for tag, (mark, checkpoint) in winners.items() if mark.present}

    @cached_property
    def replaced(self) -> set[Checkpoint]:
        """The checkpoints whose place a later save of the same step has taken."""
        replaced = set()
        for step in self._saved_twice:
            standing: list[Checkpoint] = []
            for checkpoint in reversed(self.saves_of(step)):
                if any(self._replaces(later, checkpoint) for later in standing):
                    replaced.add(checkpoint)
                else:
                    standing.append(checkpoint)
        return replaced

    def _replaces(self, later: Checkpoint, earlier: Checkpoint) -> bool:
        """Whether `later` knew of `earlier`, and is no worse: not more partial, suspect or abandoned."""
        if not later.record or not earlier.seen_by(later.record) or later.partial > earlier.partial:
            return False
        if later.is_suspect > earlier.is_suspect or later.is_incomplete > earlier.is_incomplete:
            return False
        return self.is_abandoned(earlier) or not self.is_abandoned(later)

    @cached_property
    def standing(self) -> list[Checkpoint]:
        """The checkpoints that were not replaced."""
        return _without(self.checkpoints, self.replaced)

    @cached_property
    def line(self) -> list[Checkpoint]:
        """The standing steps that no rewind has left behind."""
        doubtful = {checkpoint for head in self.heads for checkpoint in self.past_of(head).abandoned}
        return _without(self.standing, list(filter(self.is_abandoned, doubtful)))

    def is_abandoned(self, checkpoint: Checkpoint) -> bool:
        """Whether a rewind has left it behind: some head knew of it, and it leads to none that did."""
        heads = [head for head in self.heads if checkpoint.seen_by(head)]
        return bool(heads) and not any(map(checkpoint.leads_to, heads))

    def past_of(self, head: Record) -> Past:
        """Sorts the checkpoints by what they are to `head`."""
        out_of_view = self.replaced.union(self.unseen_by(head))
        abandoned = [
            checkpoint
            for author, first in head.abandoned.items()
            for checkpoint in self._numbered(first, head.highest_seen(author))
            if checkpoint.author == author and checkpoint not in out_of_view
        ]
        line = _without(self.checkpoints, [*abandoned, *out_of_view])
        return Past(head, line, sorted(abandoned, key=_ID), sorted(out_of_view, key=_ID))

    def winners(self, rule: Hashable, past: Past, extend: Callable[[Winners, list[Checkpoint]], Winners]) -> Winners:
        """Returns the steps of the line that a rule keeps, looking only at those saved since the last call.

        Under the rule, a step that has lost must never win later. `extend` gets the winners so far, which it must not
        change, and the steps since.
        """
        key, line = (rule, past.head.author), past.line
        now = line[-1].sequence + 1 if line else 0
        replaced, end, winners = self._winners.get(key, (self.replaced, 0, {}))
        if replaced != self.replaced or end > now:
            end, winners = 0, {}
        if since := line[bisect_left(line, end, key=_SEQUENCE) :]:
            winners = extend(winners, since)
        self._winners[key] = self.replaced, now, winners
        return winners


def _is_irregular(checkpoint: Checkpoint) -> bool:
    is_odd = checkpoint.partial or checkpoint.is_incomplete or not checkpoint.record
    return bool(is_odd or checkpoint.marks or checkpoint.claims or checkpoint.copies[1:])


def _without(checkpoints: list[Checkpoint], some: Collection[Checkpoint]) -> list[Checkpoint]:
    """Returns a copy of a sorted list without some of its items. It does not visit the others."""
    rest = checkpoints.copy()
    for checkpoint in some:
        del rest[rest.index(checkpoint, bisect_left(rest, checkpoint.id, key=_ID))]
    return rest
