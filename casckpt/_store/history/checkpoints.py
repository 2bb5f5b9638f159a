"""A checkpoint: one save of a step, with its copies in one store or several."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UnreachableError
from casckpt._format.contents import Contents
from casckpt._format.legacy.tags import digest_of_marks
from casckpt._format.names import ManifestName
from casckpt._format.record import Best, Parent, Record
from casckpt._format.score import ScoreName
from casckpt._format.selection import Selection
from casckpt._format.tables import Root
from casckpt._format.tag import MarkName, TagMark
from casckpt._store.repo.listing import StepObject
from casckpt._store.repo.objects import read_all
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import pins_its_packs, read_table_body

CheckpointId = tuple[int, str]
"""Its sequence number and its author."""

_GONE = object()


class Copy(NamedTuple):
    """One manifest of a checkpoint, in one store. Unlike the checkpoint, it reads that store when it is asked."""

    repo: Repository
    name: ManifestName

    @property
    def record(self) -> Record | None:
        """The manifest's record, or None if it is damaged or has gone."""
        try:
            return self.repo.record(self.name)
        except (DamagedError, NotFoundError):
            return None

    @property
    def in_parts(self) -> bool:
        """Whether other nodes have some of its chunks. Only a node's own store has such copies."""
        return bool(self.repo.backend.folder and (record := self.record) and record.in_parts)

    def holds(self, only: Selection | None) -> bool:
        """Whether it has all the paths in `only`, or with None the whole step."""
        if not self.name.partial:
            return True
        record = self.record if only else None
        return bool(only and record and record.only and Selection(record.only).holds(only))

    def is_intact(self) -> bool:
        """Whether the whole manifest can be read now. It says nothing of the chunks."""
        try:
            if isinstance(body := self.repo.body(self.name), Root):
                for table in body.tables:
                    read_table_body(self.repo, table)
        except (DamagedError, NotFoundError):
            return False
        return True

    def is_held(self) -> bool:
        """Whether no collector can take its chunks. Refresh the packs after listing the manifest, and before this.

        That a manifest is there shows nothing: its writer's lease may have been revoked.
        """
        repo, name = self
        try:
            root = repo.root(name)
            if self.in_parts or (root and pins_its_packs(repo, root)):
                return True
            needed, hints = repo.chunk_ids(name), repo.record(name).packs
        except (DamagedError, NotFoundError):
            return False
        for packs in (hints, None):
            repo.read_indexes(packs)
            if all(map(repo.index.held, needed)):
                return True
        return False


class Mark(NamedTuple):
    """What one object says of a checkpoint's tags: a mark beside the manifest, or a manifest of an older format."""

    name: MarkName | ManifestName
    digest: str
    tags: dict[str, TagMark]
    """Empty if the object is damaged, or has gone."""
    is_damaged: bool


class Checkpoint:
    """One save. It has several manifests where it was copied, or put twice.

    It is a value: it holds all that its record and its side objects said when it was made. Only `open` reads the store.
    """

    def __init__(self, copies: list[Copy], found: dict[Repository, dict[Any, Any]] | None = None) -> None:
        """`found` is what `read_objects` gave for these copies, or for more."""
        found = found or read_objects(copies)
        # As saved, then rounded, then partial; within each, the first store first.
        self.copies = sorted(copies, key=lambda copy: "wrp".index(copy.name.variant[0])) if copies[1:] else copies
        name = self.copies[0].name
        self.run, self.sequence, self.author, self.step = name.run, name.sequence, name.author, name.step
        self.id = (name.sequence, name.author)
        self.partial = name.partial
        records: list[Record | None] = [found[repo].get(name) for repo, name in self.copies]
        self.record = record = next(filter(None, records), None)
        """The first of its copies' records that could be read."""
        self.is_suspect, self.is_incomplete = bool(record and record.suspect), bool(record and record.incomplete)
        self.in_parts = all(
            each and each.in_parts and repo.backend.folder for (repo, _), each in zip(self.copies, records, strict=True)
        )
        self.marks: list[Mark] = []
        self.scores: list[tuple[ScoreName, dict[str, float] | None]] = []
        """The scores of all saves of its step, oldest first. A damaged one has None for its metrics."""
        self.claims: list[ScoreName] = []
        for repo, name in copies:
            if digest := name.marks_digest:
                value = found[repo].get(name, _GONE)
                self.marks.append(Mark(name, digest, value.tags if isinstance(value, Record) else {}, value is None))
        for repo in dict.fromkeys(copy.repo for copy in copies):
            for side in repo.listing.beside(name):
                self._take(side, found[repo].get(side, _GONE))
        self.scores.sort(key=lambda score: score[0].version)

    def _take(self, name: MarkName | ScoreName, value: Any) -> None:
        """Files one side object, with what was read of it, as a mark, a claim or a score."""
        if isinstance(name, MarkName):
            self.marks.append(Mark(name, name.digest, dict([value]) if isinstance(value, tuple) else {}, value is None))
        elif name.is_claim and (name.sequence, name.author) == self.id:
            self.claims.append(name)
        elif value is not _GONE:
            self.scores.append((name, value))

    @property
    def label(self) -> str:
        """A ref that tells it from other writers' saves of the same step."""
        return f"{self.step}@{self.author[:6]}"

    @property
    def metrics(self) -> dict[str, float]:
        """Its metrics as saved, and as set since. A step that was saved again inherits those of the save before."""
        if not (record := self.record) or not self.scores:
            return record.metrics if record else {}
        inherited: dict[str, float] = {}
        own: dict[str, float] = {}
        for name, metrics in self.scores:
            if (name.sequence, name.author) == self.id:
                own |= metrics or {}
            elif Parent(name.run, name.step, name.sequence, name.author) == record.parent:
                inherited |= metrics or {}
        return inherited | record.metrics | own

    def may_have_lost(self, metric: str) -> bool:
        """Whether a score that cannot be read may have had the latest value of the metric."""
        readable = {name.version for name, metrics in self.scores if metrics is not None}
        last_set = max((name.version for name, metrics in self.scores if metrics and metric in metrics), default="")
        return any(name.version > last_set and name.version not in readable for name, _ in self.scores)

    @property
    def lacks_best_metric(self) -> bool:
        """Whether it was saved under a rule for the best step, and has no value for that yet."""
        if not (record := self.record):
            return False
        wanted = (record.best and record.best.metric, record.keep and record.keep.best)
        return any(metric not in self.metrics for metric in wanted if metric)

    @property
    def tag_marks(self) -> dict[str, TagMark]:
        """The highest mark that it has for each tag. A mark says that the tag was set, or deleted."""
        return merged_marks(mark.tags for mark in self.marks)

    @property
    def mark_digests(self) -> set[str]:
        """The digests of its marks that could be read. "0" is the digest of no marks at all."""
        return {"0", *(mark.digest for mark in self.marks if mark.tags)}

    def has_mark(self, mark: Mark) -> bool:
        """Whether it knows all that the mark says. If the mark is damaged, its digest may tell."""
        own = self.tag_marks
        if mark.tags:
            return merged_marks([mark.tags, own]) == own
        return mark.digest in {*self.mark_digests, digest_of_marks((tag, *each) for tag, each in own.items())}

    @property
    def damaged_marks(self) -> list[Mark]:
        """Its marks that cannot be read, and for which no other mark stands in."""
        return [mark for mark in self.marks if mark.is_damaged and not self.has_mark(mark)]

    @property
    def variants(self) -> list[list[Copy]]:
        """Its copies, by variant, best first. Those of one variant stand in for each other."""
        variants = dict.fromkeys(copy.name.variant for copy in self.copies)
        return [[copy for copy in self.copies if copy.name.variant == variant] for variant in variants]

    def open(self) -> tuple[Copy, Contents]:
        """Reads the first readable manifest of its best variant. A rounded copy never stands in for a damaged one."""
        errors: list[CasckptError] = []
        for copy in self.variants[0]:
            try:
                return copy, copy.repo.contents(copy.name)
            except UnreachableError as error:
                errors.insert(0, error)  # It comes first, as that store may have the step intact.
            except (DamagedError, NotFoundError) as error:
                errors.append(error)
        raise errors[0]

    def seen_by(self, head: Record) -> bool:
        """Whether the writer of `head` knew of it."""
        return self.sequence <= head.highest_seen(self.author)

    def leads_to(self, head: Record) -> bool:
        """Whether it is `head` or one of its ancestors, and so not abandoned."""
        return self.seen_by(head) and self.sequence < head.abandoned.get(self.author, math.inf)


def read_objects(copies: Iterable[Copy]) -> dict[Repository, dict[StepObject, Any]]:
    """Reads the copies' records, marks and scores in parallel, unless they are cached."""
    wanted: dict[Repository, dict[StepObject, None]] = defaultdict(dict)
    for repo, name in copies:
        wanted[repo][name] = None
        for side in repo.listing.beside(name):
            if isinstance(side, MarkName) or side.is_finished:
                wanted[repo][side] = None
    return {repo: read_all(repo, names) for repo, names in wanted.items()}


def read_checkpoints(copies: Iterable[Copy]) -> list[Checkpoint]:
    """Groups the copies by the save that they are of."""
    groups = defaultdict(list)
    for copy in copies:
        groups[copy.name.sequence, copy.name.author, copy.name.step].append(copy)
    found = read_objects(copy for group in groups.values() for copy in group)
    return [Checkpoint(group, found) for group in groups.values()]


def merged_marks(all_marks: Iterable[dict[str, TagMark]]) -> dict[str, TagMark]:
    """Returns the highest mark for each tag."""
    merged: dict[str, TagMark] = {}
    for marks in all_marks:
        merged |= {tag: max(mark, merged.get(tag, mark)) for tag, mark in marks.items()}
    return merged


def ranked(checkpoints: Sequence[Checkpoint], best: Best) -> list[Checkpoint]:
    """Returns the whole steps that have a value for the metric: the best first, and of equals the earliest."""
    values = {c: c.metrics.get(best.metric, math.nan) for c in checkpoints if not c.is_incomplete}
    rated = [checkpoint for checkpoint, value in values.items() if not math.isnan(value)]
    return sorted(rated, key=values.__getitem__, reverse=best.mode == "max")


def healthy_first(ranking: list[Checkpoint]) -> list[Checkpoint]:
    """Moves the suspect steps to the end, and otherwise keeps the order."""
    return sorted(ranking, key=attrgetter("is_suspect"))


def newest_healthy(line: Sequence[Checkpoint]) -> Checkpoint | None:
    return next((checkpoint for checkpoint in reversed(line) if checkpoint.record and not checkpoint.is_suspect), None)
