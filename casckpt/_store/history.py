"""A run's checkpoints, in one store or across several, and what refs mean among them."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from casckpt._backends import retry
from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError
from casckpt._base.units import parse_count
from casckpt._format.contents import Contents
from casckpt._format.names import ManifestName, clean_run_name
from casckpt._format.record import Best, Record, TagMark
from casckpt._format.selection import Selection
from casckpt._store.repo import Repo

Ref = int | str

_STEP_REF = re.compile(r"([0-9]{1,19})(?:@([0-9a-f]{1,12}))?")
_MAX_TAG_LENGTH = 200
_LISTINGS = 6


class Copy(NamedTuple):
    repo: Repo
    name: ManifestName

    def is_intact(self) -> bool:
        """Whether the whole manifest can be read now. It says nothing of the chunks."""
        try:
            self.repo.contents(self.name)
        except (DamagedError, NotFoundError):
            return False
        return True


class Checkpoint:
    """One save. It has several manifests where it was copied, tagged or put twice."""

    __slots__ = ("_record", "author", "copies", "id", "mentions_tags", "partial", "sequence", "step")

    def __init__(self, copies: list[Copy]) -> None:
        # As saved, then rounded, then partial; within each, the first store first.
        self.copies = sorted(copies, key=lambda copy: "wrp".index(copy.name.variant[0])) if copies[1:] else copies
        name = copies[0].name
        self.sequence, self.author, self.step = name.sequence, name.author, name.step
        self.id = (name.sequence, name.author)
        self.partial = self.copies[0].name.partial
        self.mentions_tags = any(copy.name.tag_hash != "0" for copy in copies)
        self._record: Record | None = None

    @property
    def label(self) -> str:
        """A ref that tells it from other saves of the same step."""
        return f"{self.step}@{self.author[:6]}"

    @property
    def record(self) -> Record | None:
        """None if no copy's record can be read."""
        self._record = self._record or next(filter(None, map(_record_of, self.copies)), None)
        return self._record

    @property
    def tag_hashes(self) -> set[str]:
        """Tells, without a read, that one set of copies has all the tags of another."""
        return {"0", *(copy.name.tag_hash for copy in self.copies)}

    @property
    def tag_marks(self) -> dict[str, TagMark]:
        records = (_record_of(copy) for copy in self.copies if copy.name.tag_hash != "0")
        return merged_marks(record.tags for record in records if record)

    @property
    def twins(self) -> list[Copy]:
        """The copies of its best variant."""
        return [copy for copy in self.copies if copy.name.variant == self.copies[0].name.variant]

    def open(self) -> tuple[Copy, Contents]:
        """The first readable manifest of its best variant."""
        twins = self.twins
        for copy in twins[:-1]:
            with suppress(DamagedError, NotFoundError):
                return copy, copy.repo.contents(copy.name)
        return twins[-1], twins[-1].repo.contents(twins[-1].name)

    def seen_by(self, head: Record) -> bool:
        return self.sequence <= head.highest_seen(self.author)

    def leads_to(self, head: Record) -> bool:
        """Whether it is `head` or one of its ancestors, and so not abandoned."""
        return self.seen_by(head) and self.sequence < head.abandoned.get(self.author, math.inf)


def unseen(checkpoints: Iterable[Checkpoint], head: Record) -> list[Checkpoint]:
    """Those not `seen_by` it, in a fraction of the time."""
    highest, floor = head.seen | {head.author: head.sequence}, head.seen_floor
    return [checkpoint for checkpoint in checkpoints if checkpoint.sequence > highest.get(checkpoint.author, floor)]


def _record_of(copy: Copy) -> Record | None:
    try:
        return copy.repo.record(copy.name)
    except (DamagedError, NotFoundError):
        return None


def merged_marks(all_marks: Iterable[dict[str, TagMark]]) -> dict[str, TagMark]:
    merged: dict[str, TagMark] = {}
    for marks in all_marks:
        merged |= {tag: max(mark, merged.get(tag, mark)) for tag, mark in marks.items()}
    return merged


class History:
    def __init__(self, run: str, checkpoints: Iterable[Checkpoint]) -> None:
        self.run = run
        self.checkpoints = sorted(checkpoints, key=attrgetter("id"))
        """Oldest save first."""

    @classmethod
    def of(cls, run: str, copies: Iterable[Copy]) -> "History":
        groups = defaultdict(list)
        for copy in copies:
            groups[copy.name.sequence, copy.name.author, copy.name.step].append(copy)
        return cls(run, map(Checkpoint, groups.values()))

    @classmethod
    def listed(cls, repo: Repo, run: str) -> "History":
        return cls.of(run, (Copy(repo, name) for name in repo.list_manifests(run)))

    def relisted(self, repo: Repo) -> "History":
        """Like `listed`, for a history of `repo` alone. It builds only what has changed, which is little."""
        names = {name.path: name for name in repo.list_manifests(self.run)}
        same = [c for c in self.checkpoints if len(c.copies) == 1 and c.copies[0].name.path in names]
        for checkpoint in same:
            del names[checkpoint.copies[0].name.path]
        changed = History.of(self.run, (Copy(repo, name) for name in names.values())).checkpoints
        sequences = {checkpoint.sequence for checkpoint in changed}
        if twins := [checkpoint for checkpoint in same if checkpoint.sequence in sequences]:
            same = [checkpoint for checkpoint in same if checkpoint.sequence not in sequences]
            changed = History.of(self.run, History(self.run, twins + changed).copies).checkpoints
        return History(self.run, same + changed)

    @property
    def copies(self) -> list[Copy]:
        return [copy for checkpoint in self.checkpoints for copy in checkpoint.copies]

    def holding(self, only: Selection | None) -> "History":
        """Without the partial copies, other than those that hold all of `only`."""

        def serves(copy: Copy) -> bool:
            if not copy.name.partial:
                return True
            record = only and _record_of(copy)
            return bool(only and record and all(map(Selection(record.only or []).matches, only.patterns)))

        return History.of(self.run, filter(serves, self.copies))

    def read_records(self) -> None:
        by_repo = defaultdict(list)
        for repo, name in self.copies:
            by_repo[repo].append(name)
        for repo, wanted in by_repo.items():
            repo.read_records(wanted)

    @cached_property
    def heads(self) -> list[Record]:
        """The saves that no later one knew of, newest first. More than one means that writers diverged."""
        heads: list[Record] = []
        rest = list(self.checkpoints)
        while rest:
            if head := rest.pop().record:
                heads.append(head)
                rest = unseen(rest, head)
        return heads

    @cached_property
    def tags(self) -> dict[str, Checkpoint]:
        marked = [checkpoint for checkpoint in self.checkpoints if checkpoint.mentions_tags]
        History(self.run, marked).read_records()
        winners: dict[str, tuple[TagMark, Checkpoint]] = {}
        for checkpoint in marked:
            for tag, mark in checkpoint.tag_marks.items():
                if tag not in winners or mark >= winners[tag][0]:
                    winners[tag] = (mark, checkpoint)
        return {tag: checkpoint for tag, (mark, checkpoint) in winners.items() if mark.present}

    @cached_property
    def standing(self) -> list[Checkpoint]:
        """All but those that a later save of the same step replaced."""
        if len({checkpoint.step for checkpoint in self.checkpoints}) == len(self.checkpoints):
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
        return self.is_abandoned(earlier) or not self.is_abandoned(later)

    def is_abandoned(self, checkpoint: Checkpoint) -> bool:
        heads = [head for head in self.heads if checkpoint.seen_by(head)]
        return bool(heads) and not any(map(checkpoint.leads_to, heads))

    def latest(self) -> Checkpoint:
        if len(self.heads) > 1:
            choices = " and ".join(f"'{head.step}@{head.author[:6]}'" for head in self.heads)
            raise CasckptError(
                f"run {self.run!r} has diverged: several writers continued it, up to steps {choices}; "
                "every history is kept, so name the step that you want"
            )
        if not self.checkpoints:
            raise NotFoundError(f"run {self.run!r} has no steps")
        return self.checkpoints[-1]

    def resolve(self, ref: str, best: Best | None = None) -> Checkpoint:
        """`ref` as `split_ref` returns it."""
        if ref == "latest" or not self.checkpoints:
            return self.latest()
        if ref == "best":
            return self._best(best or next((head.best for head in self.heads if head.best), None))
        if match := _STEP_REF.fullmatch(ref):
            return self._step(int(match[1]), match[2])
        if ref not in self.tags:
            known = f"its tags are {_some(list(map(repr, self.tags)))}" if self.tags else "it has no tags"
            raise NotFoundError(f"run {self.run!r} has no tag {ref!r:.200}; {known}, or give a step, latest or best")
        return self.tags[ref]

    def _best(self, best: Best | None) -> Checkpoint:
        if not best:
            raise NotFoundError(f"run {self.run!r} has no rule for its best step; save with Keep(best=METRIC)")
        self.read_records()
        ranking = ranked([checkpoint for checkpoint in self.standing if not self.is_abandoned(checkpoint)], best)
        if not ranking:
            raise NotFoundError(f"no step of run {self.run!r} has a value for {best.metric!r}, so none is best")
        return ranking[0]

    def _step(self, step: int, author: str | None) -> Checkpoint:
        among = self.checkpoints if author else self.standing
        found = [c for c in among if c.step == step and c.author.startswith(author or "")]
        found = [checkpoint for checkpoint in found if not self.is_abandoned(checkpoint)] or found
        if not found:
            steps = _some([str(checkpoint.step) for checkpoint in self.standing])
            raise NotFoundError(f"run {self.run!r} has no step {step}{f'@{author}' * bool(author)}; it has {steps}")
        if len(labels := {checkpoint.label for checkpoint in found}) > 1:
            raise UsageError(f"several writers saved step {step}; name one of {', '.join(map(repr, sorted(labels)))}")
        return found[-1]


def ranked(checkpoints: Sequence[Checkpoint], best: Best) -> list[Checkpoint]:
    """Those with a value for the metric, best first; of equals, the earliest."""
    values = {c: c.record.metrics.get(best.metric, math.nan) for c in checkpoints if c.record}
    rated = [checkpoint for checkpoint, value in values.items() if not math.isnan(value)]
    return sorted(rated, key=values.__getitem__, reverse=best.mode == "max")


def _some(items: list[str]) -> str:
    return ", ".join(items if len(items) <= 12 else [*items[:3], "...", *items[-8:]])


def settled_copies(repo: Repo, run: str) -> list[Copy]:
    """The run's manifests, listed until two listings agree: beside a rotation, one can miss every step."""
    found = repo.list_manifests(run)
    for number in range(_LISTINGS):
        if not found and run in repo.headers:
            retry.pause(repo.delays[0] * number / _LISTINGS)
        before, found = found, repo.list_manifests(run)
        if set(before) == set(found) and (found or run not in repo.headers):
            break
    return [Copy(repo, name) for name in found]


def require_no_lost_steps(history: History, repos: Iterable[Repo]) -> None:
    for repo in repos if not history.checkpoints else ():
        if history.run in repo.headers:
            raise DamagedError(
                f"run {history.run!r} has had steps in {repo.url}, but none is there now; "
                "pull them from a copy, or start afresh under another run name"
            )


def split_ref(ref: Any, run: str) -> tuple[str, str]:
    """The run that `ref` names, or else `run`, and the ref within it in its clean form."""
    if not isinstance(ref, str):
        return run, str(parse_count(ref, "a step", least=0))
    other, colon, ref = unicodedata.normalize("NFC", ref).rpartition(":")
    ref = ref.strip()
    return clean_run_name(other) if colon else run, ref.lower() if ref.lower() in ("latest", "best") else ref


def clean_tags(tags: str | Iterable[str] | None) -> list[str]:
    cleaned = []
    several = isinstance(tags, Iterable) and not isinstance(tags, str)
    for tag in () if tags is None else tags if several else [tags]:
        if not isinstance(tag, str) or not 0 < len(tag.strip()) <= _MAX_TAG_LENGTH:
            raise UsageError(f"a tag must be text of 1 to {_MAX_TAG_LENGTH} characters, not {tag!r:.100}")
        clean = unicodedata.normalize("NFC", tag.strip())
        if ":" in clean or clean.lower() in ("latest", "best") or _STEP_REF.fullmatch(clean):
            raise UsageError(f"the tag {tag!r} would read as a step, latest, best or RUN:REF; choose another")
        cleaned.append(clean)
    return cleaned
