"""A run's checkpoints, in one store or across several, and how they follow from each other."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from operator import attrgetter

from casckpt._base.caching import cached_property
from casckpt._format.record import Record
from casckpt._format.selection import Selection
from casckpt._format.tag import TagMark
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, Copy, read_marks, read_records, unseen
from casckpt._store.repo.listing import Listing
from casckpt._store.repo.repo import Repository

_FEW_CHANGES = 16


def _span(checkpoints: list[Checkpoint], sequence: int) -> slice:
    """Where those with this sequence number are, or would be."""
    key = attrgetter("sequence")
    return slice(bisect_left(checkpoints, sequence, key=key), bisect_right(checkpoints, sequence, key=key))


def _is_irregular(checkpoint: Checkpoint) -> bool:
    return checkpoint.mentions_tags or checkpoint.partial or len(checkpoint.copies) > 1


def _steps_rise(checkpoints: Sequence[Checkpoint]) -> bool:
    return all(earlier.step < later.step for earlier, later in pairwise(checkpoints))


class History:
    """A run's checkpoints. It never changes; `updated` gives the one that follows.

    It carries a few facts from one to the next, so that a save does not have to visit each step of a long history.
    """

    def __init__(self, run: str, checkpoints: Iterable[Checkpoint] = ()) -> None:
        self.run = run
        self.checkpoints = sorted(checkpoints, key=attrgetter("id"))
        """Oldest save first."""
        self.irregular = list(filter(_is_irregular, self.checkpoints))
        """The few that have tag marks or several manifests, or are partial."""
        self._highest = dict(map(attrgetter("author", "sequence"), self.checkpoints))
        """For each author, a sequence number that none of its checkpoints is above."""
        self._steps_rise = _steps_rise(self.checkpoints)
        """If true, no step was saved twice."""
        self._complete = range(0)
        """Sequence numbers among which no checkpoint is incomplete."""
        self._winners: dict[Hashable, tuple[int, list[Checkpoint]]] = {}
        """For each rule, a sequence number, and the winners among the checkpoints below it."""
        self._made_from: Listing | None = None

    @classmethod
    def of(cls, run: str, copies: Iterable[Copy]) -> "History":
        groups = defaultdict(list)
        for copy in copies:
            groups[copy.name.sequence, copy.name.author, copy.name.step].append(copy)
        return cls(run, map(Checkpoint, groups.values()))

    @classmethod
    def listed(cls, repo: Repository, run: str) -> "History":
        repo.refresh(packs=False, run=run)
        return cls(run).updated(repo)

    def updated(self, repo: Repository) -> "History":
        """The run as `repo` now knows it, without a listing. It builds only the checkpoints that have changed."""
        listing, before = repo.listing, self._made_from
        if before and before.version is listing.version:
            return self
        changes = listing.changes_since(before) if before else []
        if not before or len(changes) > _FEW_CHANGES + len(self.checkpoints) // 2:
            own = sorted(name for name in listing.manifests.values() if name.run == self.run)
            history = History.of(self.run, (Copy(repo, name) for name in own))
        else:
            history = History(self.run)
            history.checkpoints, history.irregular = self.checkpoints.copy(), self.irregular.copy()
            history._highest, history._steps_rise = self._highest.copy(), self._steps_rise
            history._complete = self._complete
            history._winners = {} if listing.side.scores is not before.side.scores else self._winners.copy()
            changed: dict[int, set[str]] = defaultdict(set)
            for name in changes:
                if name.run == self.run:
                    changed[name.sequence].add(name.path)
            for sequence, paths in sorted(changed.items()):
                history._rebuild(repo, sequence, paths)
        history._made_from = listing
        return history

    def _rebuild(self, repo: Repository, sequence: int, changed_paths: set[str]) -> None:
        """While `updated` builds it: replaces the checkpoints that have this sequence number."""
        span = _span(self.checkpoints, sequence)
        paths = changed_paths.union(copy.name.path for old in self.checkpoints[span] for copy in old.copies)
        listed = sorted(repo.manifests[path] for path in paths if path in repo.manifests)
        new = History.of(self.run, (Copy(repo, name) for name in listed))
        self._winners = {
            rule: (end, winners)
            for rule, (end, winners) in self._winners.items()
            if sequence >= end or not (new.checkpoints or any(old in winners for old in self.checkpoints[span]))
        }
        self.checkpoints[span] = new.checkpoints
        self.irregular[_span(self.irregular, sequence)] = new.irregular
        self._highest |= {author: max(sequence, self._highest.get(author, 0)) for author in new._highest}
        if sequence in self._complete and new.checkpoints:
            self._complete = range(sequence + 1, self._complete.stop)
        neighbours = self.checkpoints[max(0, span.start - 1) : span.start + len(new.checkpoints) + 1]
        self._steps_rise = self._steps_rise and _steps_rise(neighbours)

    @property
    def marked(self) -> list[Checkpoint]:
        """Those with a tag mark."""
        return [checkpoint for checkpoint in self.irregular if checkpoint.mentions_tags]

    def newest_are_complete(self, count: int) -> bool:
        """Whether none of the last `count` checkpoints is incomplete. It looks only at those that are new to it."""
        everyone, known = self.checkpoints, self._complete
        start = max(0, len(everyone) - count)
        first = everyone[start].sequence
        unknown = everyone[_span(everyone, known.stop).start if first in known else start :]
        read_records(unknown)
        if any(checkpoint.is_incomplete for checkpoint in unknown):
            return False
        self._complete = range(first, everyone[-1].sequence + 1)
        return True

    def winners(self, rule: Hashable, choose: Callable[[list[Checkpoint]], list[Checkpoint]]) -> list[Checkpoint]:
        """What `choose` makes of all its checkpoints, for a rule under which a loser can never win later."""
        end, earlier = self._winners.get(rule, (0, []))
        chosen = choose(earlier + self.checkpoints[_span(self.checkpoints, end).start :])
        if self.checkpoints:
            self._winners[rule] = self.checkpoints[-1].sequence + 1, sorted(chosen, key=attrgetter("id"))
        return chosen

    def unseen_by(self, head: Record) -> list[Checkpoint]:
        if all(sequence <= head.highest_seen(author) for author, sequence in self._highest.items()):
            return []
        return unseen(self.checkpoints, head)

    @property
    def copies(self) -> list[Copy]:
        return [copy for checkpoint in self.checkpoints for copy in checkpoint.copies]

    def with_id(self, wanted: CheckpointId) -> Checkpoint | None:
        candidates = self.checkpoints[_span(self.checkpoints, wanted[0])]
        return next((checkpoint for checkpoint in reversed(candidates) if checkpoint.id == wanted), None)

    def holding(self, only: Selection | None) -> "History":
        """The history without its partial copies, other than those that hold all of `only`."""

        def serves(copy: Copy) -> bool:
            if not copy.name.partial:
                return True
            record = only and copy.record
            return bool(only and record and all(map(Selection(record.only or []).matches, only.patterns)))

        return History.of(self.run, filter(serves, self.copies))

    @cached_property
    def heads(self) -> list[Record]:
        """The saves that no later one knew of, newest first. More than one means that writers diverged."""
        if self.checkpoints and (latest := self.checkpoints[-1].record) and not self.unseen_by(latest):
            return [latest]
        heads: list[Record] = []
        rest = list(self.checkpoints)
        while rest:
            if head := rest.pop().record:
                heads.append(head)
                rest = unseen(rest, head)
        return heads

    @cached_property
    def tags(self) -> dict[str, Checkpoint]:
        marked = self.marked
        read_marks(marked)
        winners: dict[str, tuple[TagMark, Checkpoint]] = {}
        for checkpoint in marked:
            for tag, mark in checkpoint.tag_marks.items():
                if tag not in winners or mark >= winners[tag][0]:
                    winners[tag] = (mark, checkpoint)
        return {tag: checkpoint for tag, (mark, checkpoint) in winners.items() if mark.present}

    @cached_property
    def standing(self) -> list[Checkpoint]:
        """All but those that a later save of the same step replaced."""
        if self._steps_rise or len(set(map(attrgetter("step"), self.checkpoints))) == len(self.checkpoints):
            return self.checkpoints
        later: dict[int, list[Checkpoint]] = {}
        standing = []
        for checkpoint in reversed(self.checkpoints):
            rivals = later.setdefault(checkpoint.step, [])
            if not rivals or not any(self._replaces(rival, checkpoint) for rival in rivals):
                rivals.append(checkpoint)
                standing.append(checkpoint)
        return standing[::-1]

    def _replaces(self, later: Checkpoint, earlier: Checkpoint) -> bool:
        if not later.record or not earlier.seen_by(later.record) or later.partial > earlier.partial:
            return False
        if later.is_suspect > earlier.is_suspect or later.is_incomplete > earlier.is_incomplete:
            return False
        return self.is_abandoned(earlier) or not self.is_abandoned(later)

    @cached_property
    def line(self) -> list[Checkpoint]:
        """The standing steps that no rewind has left behind."""
        if not any(head.abandoned for head in self.heads):
            return self.standing
        return [checkpoint for checkpoint in self.standing if not self.is_abandoned(checkpoint)]

    def is_abandoned(self, checkpoint: Checkpoint) -> bool:
        heads = [head for head in self.heads if checkpoint.seen_by(head)]
        return bool(heads) and not any(map(checkpoint.leads_to, heads))
