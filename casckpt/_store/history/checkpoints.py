"""A checkpoint: one save of a step, with its copies in one store or several."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from casckpt._base.caching import cached_property
from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import Contents
from casckpt._format.legacy.tags import digest_of_marks, digest_of_marks_in
from casckpt._format.names import ManifestName
from casckpt._format.record import Best, Parent, Record
from casckpt._format.score import ScoreName
from casckpt._format.tables import Root
from casckpt._format.tag import MarkName, TagMark
from casckpt._store.repo import summary
from casckpt._store.repo.marks import read_mark
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.scores import read_score, read_scores
from casckpt._store.repo.tables import pins_its_packs, read_table_body

CheckpointId = tuple[int, str]
"""Its sequence number and its author."""


class Copy(NamedTuple):
    """One manifest of a checkpoint, in one store."""

    repo: Repository
    name: ManifestName

    @property
    def record(self) -> Record | None:
        try:
            return self.repo.record(self.name)
        except (DamagedError, NotFoundError):
            return None

    @property
    def in_parts(self) -> bool:
        """Whether other nodes have some of its chunks. Only a node's own store has such copies."""
        return bool(self.repo.backend.folder and (record := self.record) and record.in_parts)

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


class Checkpoint:
    """One save. It has several manifests where it was copied, or put twice."""

    def __init__(self, copies: list[Copy]) -> None:
        # As saved, then rounded, then partial; within each, the first store first.
        self.copies = sorted(copies, key=lambda copy: "wrp".index(copy.name.variant[0])) if copies[1:] else copies
        name = copies[0].name
        self.run, self.sequence, self.author, self.step = name.run, name.sequence, name.author, name.step
        self.id = (name.sequence, name.author)
        self.partial = self.copies[0].name.partial
        repos = dict.fromkeys(copy.repo for copy in copies)
        self.marks = [(repo, mark) for repo in repos for mark in repo.listing.marks_of(name)]
        self._marked_copies = {copy: digest for copy in copies if (digest := digest_of_marks_in(copy.name.path))}
        self.mentions_tags = bool(self.marks or self._marked_copies)
        self._record: Record | None = None

    @property
    def label(self) -> str:
        """A ref that tells it from other writers' saves of the same step."""
        return f"{self.step}@{self.author[:6]}"

    @property
    def record(self) -> Record | None:
        """The first record that can be read of any copy, or None."""
        self._record = self._record or next(filter(None, (copy.record for copy in self.copies)), None)
        return self._record

    @property
    def scores(self) -> list[tuple[Repository, ScoreName]]:
        """The scores of any save of its step, in the stores that hold it, oldest first."""
        found = [(repo, name) for repo, _ in self.copies for name in repo.listing.scores_of(self.run, self.step)]
        return sorted(found, key=lambda score: score[1].version) if found[1:] else found

    @property
    def metrics(self) -> dict[str, float]:
        """Its metrics as saved, and as set since. A step that was saved again inherits those of the save before."""
        record, scores = self.record, self.scores
        if not record or not scores:
            return record.metrics if record else {}
        inherited: dict[str, float] = {}
        own: dict[str, float] = {}
        for repo, name in scores:
            if (name.sequence, name.author) == self.id:
                own |= read_score(repo, name) or {}
            elif Parent(name.run, name.step, name.sequence, name.author) == record.parent:
                inherited |= read_score(repo, name) or {}
        return inherited | record.metrics | own

    def may_have_lost(self, metric: str) -> bool:
        """Whether a score that cannot be read may have had the latest value of the metric."""
        scores = [(name.version, read_score(repo, name)) for repo, name in self.scores]
        readable = {version for version, metrics in scores if metrics is not None}
        last_set = max((version for version, metrics in scores if metrics and metric in metrics), default="")
        return any(version > last_set and version not in readable for version, _ in scores)

    @property
    def lacks_best_metric(self) -> bool:
        """Whether it was saved under a rule for the best step, and has no value for that yet."""
        if not (record := self.record):
            return False
        wanted = (record.best and record.best.metric, record.keep and record.keep.best)
        return any(metric not in self.metrics for metric in wanted if metric)

    @cached_property
    def is_suspect(self) -> bool:
        return bool(self.record and self.record.suspect)

    @property
    def is_incomplete(self) -> bool:
        return bool(self.record and self.record.incomplete)

    @property
    def in_parts(self) -> bool:
        return all(copy.in_parts for copy in self.copies)

    @property
    def mark_digests(self) -> set[str]:
        """Tells, without a read, that one set of copies has all the tags of another."""
        not_damaged = (name for repo, name in self.marks if repo.cache.marks.get(name.path, True))
        return {"0", *self._marked_copies.values(), *(name.digest for name in not_damaged)}

    @property
    def damaged_marks(self) -> list[MarkName]:
        """Those of which no copy can be read."""
        unreadable = [name for repo, name in self.marks if not read_mark(repo, name) and name.path in repo.cache.marks]
        return [name for name in unreadable if name.digest not in self.mark_digests]

    @property
    def tag_marks(self) -> dict[str, TagMark]:
        """The highest of its marks for each tag."""
        in_records = [record.tags for copy in self._marked_copies if (record := copy.record)]
        beside = [dict([found]) for repo, name in self.marks if (found := read_mark(repo, name))]
        return merged_marks(in_records + beside)

    @property
    def may_have_lost_a_tag(self) -> bool:
        """Whether one of its marks cannot be read."""
        in_records = all(copy.record for copy in self._marked_copies)
        return not in_records or not all(read_mark(repo, name) for repo, name in self.marks)

    def has_marks_of(self, other: "Checkpoint") -> bool:
        if other.mark_digests <= self.mark_digests:
            return True
        marks = self.tag_marks
        # The name of an older manifest tells its marks, even if its record has rotted.
        if other.mark_digests - self.mark_digests == {digest_of_marks((tag, *mark) for tag, mark in marks.items())}:
            return True
        return not other.may_have_lost_a_tag and merged_marks([other.tag_marks, marks]) == marks

    @property
    def variants(self) -> list[list[Copy]]:
        """Its copies, by variant, best first. Those of one variant stand in for each other."""
        variants = dict.fromkeys(copy.name.variant for copy in self.copies)
        return [[copy for copy in self.copies if copy.name.variant == variant] for variant in variants]

    def open(self) -> tuple[Copy, Contents]:
        """The first readable manifest of its best variant."""
        *others, last = self.variants[0]
        for copy in others:
            with suppress(DamagedError, NotFoundError):
                return copy, copy.repo.contents(copy.name)
        return last, last.repo.contents(last.name)

    def seen_by(self, head: Record) -> bool:
        return self.sequence <= head.highest_seen(self.author)

    def leads_to(self, head: Record) -> bool:
        """Whether it is `head` or one of its ancestors, and so not abandoned."""
        return self.seen_by(head) and self.sequence < head.abandoned.get(self.author, math.inf)


def unseen(checkpoints: Sequence[Checkpoint], head: Record) -> list[Checkpoint]:
    """The checkpoints that `head` did not know of."""
    highest, floor = head.seen | {head.author: head.sequence}, head.seen_floor
    return [checkpoint for checkpoint in checkpoints if checkpoint.sequence > highest.get(checkpoint.author, floor)]


def merged_marks(all_marks: Iterable[dict[str, TagMark]]) -> dict[str, TagMark]:
    merged: dict[str, TagMark] = {}
    for marks in all_marks:
        merged |= {tag: max(mark, merged.get(tag, mark)) for tag, mark in marks.items()}
    return merged


def read_records(checkpoints: Iterable[Checkpoint]) -> None:
    """Reads their records in parallel, ahead of their use."""
    by_repo = defaultdict(list)
    for checkpoint in checkpoints:
        if not checkpoint._record:
            for repo, name in checkpoint.copies:
                by_repo[repo].append(name)
    for repo, wanted in by_repo.items():
        summary.read_records(repo, wanted)


def read_marks(checkpoints: Sequence[Checkpoint]) -> None:
    """Reads their tag marks in parallel, ahead of their use."""
    read_records(checkpoint for checkpoint in checkpoints if checkpoint._marked_copies)
    by_repo = defaultdict(list)
    for checkpoint in checkpoints:
        for repo, name in checkpoint.marks:
            if name.path not in repo.cache.marks:
                by_repo[repo].append(name)
    for repo, wanted in by_repo.items():
        repo.read_each(partial(read_mark, repo), wanted)


def read_metrics(checkpoints: Sequence[Checkpoint]) -> None:
    """Reads their records and their scores in parallel, ahead of their use."""
    read_records(checkpoints)
    by_repo = defaultdict(set)
    for checkpoint in checkpoints:
        for repo, name in checkpoint.scores:
            by_repo[repo].add(name)
    for repo, wanted in by_repo.items():
        read_scores(repo, wanted)


def ranked(checkpoints: Sequence[Checkpoint], best: Best) -> list[Checkpoint]:
    """Those with a value for the metric, best first; of equals, the earliest. Suspect ones too, if they are whole."""
    read_metrics(checkpoints)
    values = {c: c.metrics.get(best.metric, math.nan) for c in checkpoints if not c.is_incomplete}
    rated = [checkpoint for checkpoint, value in values.items() if not math.isnan(value)]
    return sorted(rated, key=values.__getitem__, reverse=best.mode == "max")


def healthy_first(ranking: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(ranking, key=attrgetter("is_suspect"))


def newest_healthy(line: Sequence[Checkpoint]) -> Checkpoint | None:
    if line and line[-1].is_suspect:
        read_records(line)
    return next((checkpoint for checkpoint in reversed(line) if checkpoint.record and not checkpoint.is_suspect), None)
