"""Copies checkpoints from one store to another, sending only the chunks that the target lacks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from heapq import nlargest
from operator import attrgetter
from typing import Protocol

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, warn_from_thread
from casckpt._format.contents import Contents
from casckpt._format.precision import rules_in_effect
from casckpt._format.tables import Root
from casckpt._store.copy.difference import LocalBaseCache, send_rounded
from casckpt._store.copy.reduction import AS_SAVED, Reduction
from casckpt._store.copy.tables import CopiedTable, copy_tables, root_of
from casckpt._store.history.checkpoints import Checkpoint, Copy, merged_marks
from casckpt._store.history.commit import last_contents
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step
from casckpt._store.history.parts import open_root
from casckpt._store.history.tags import add_marks, drop_superseded, spread_removals
from casckpt._store.repo import log
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.side import copy_scores
from casckpt._store.repo.writer import WriteSession, write

STEPS_RECHECKED = 4
"""How many of a run's newest steps are checked for their chunks where a store already lists them."""


class Senders(Protocol):
    """Other ranks that can send a step's chunks, or that alone have some of them."""

    def is_needed(self, copy: Copy, contents: Contents) -> bool: ...

    def send(
        self, copy: Copy, contents: Contents, precision: dict[str, str], writer: WriteSession, bases: Bases
    ) -> Contents:
        """Gets all the chunks into the writer's store, and returns the contents as rounded."""

    def send_tables(self, copy: Copy, root: Root, precision: dict[str, str], writer: WriteSession) -> list[CopiedTable]:
        """Gets all the tables into the writer's store, with their chunks."""

    def merge_tables(self, copy: Copy, root: Root) -> Contents:
        """Returns the contents of a step whose tables may be on other nodes."""


def copy_checkpoints(
    checkpoints: Sequence[Checkpoint],
    target: Repository,
    reduction: Reduction = AS_SAVED,
    *,
    bases: Bases | None = None,
    pulling: bool = False,
    senders: Senders | None = None,
    on_unreadable: Callable[[CasckptError], object] | None = None,
) -> tuple[list[Checkpoint], int]:
    """Copies steps of one run, after the caller has refreshed the target's manifests.

    Returns those that the target lacked or had other tags or scores for, and the bytes that crossed the wire.
    `bases` is what the last copy to this target left. With `on_unreadable`, a step that is damaged or has gone is
    reported to that, and does not hold up the others.
    """
    if not checkpoints:
        return [], 0
    run = checkpoints[0].run
    source = checkpoints[0].copies[0].repo
    there = History(run).updated(target)
    owed = _owed(checkpoints, there, target, reduction)
    bases = bases or Bases(keeps_everything=True, source=LocalBaseCache(source))

    def work(writer: WriteSession) -> int:
        writer.extend_log(run, log.rows_to_copy(source, target, run))
        if not bases.previous and not pulling:
            bases.follow(last_contents(there))
        last_sent = None
        for checkpoint, present in list(owed.items()):
            if present:
                add_marks(writer, present, merged_marks([checkpoint.tag_marks, present.tag_marks]))
                continue
            parent = checkpoint.record.parent if checkpoint.record else None
            follows_last = parent and (parent.sequence, parent.author) == last_sent
            if not follows_last and (reduction.only or not open_root(checkpoint)):  # Tables name their own packs.
                writer.read_indexes_for(parent)
            try:
                copy_one(checkpoint, writer, reduction, bases, pulling=pulling, senders=senders)
                last_sent = checkpoint.id
            except (DamagedError, NotFoundError) as error:
                if not on_unreadable:
                    raise
                on_unreadable(error)
                del owed[checkpoint]
                writer.flush()  # The next step may share the chunks that did arrive.
        return writer.added

    sources = {copy.repo for checkpoint in checkpoints for copy in checkpoint.copies}
    received_before = sum(repo.received for repo in sources)
    added = write(target, work) if owed else 0
    drop_superseded(target, [checkpoint for checkpoint in owed if there.with_id(checkpoint.id)])
    if any(checkpoint.marks for checkpoint in owed):
        spread_removals(target, there.updated(target))
    for checkpoint in filter(attrgetter("damaged_marks"), owed):
        lack = DamagedError(
            f"step {checkpoint.step} of run {run!r} is in {target.url} without one of its tags, which is damaged in "
            f"{source.url}, so that tag may name an earlier step there; set it again with `casckpt tag`"
        )
        if on_unreadable:
            on_unreadable(lack)
        else:  # A run's pushes have to go on.
            warn_from_thread(str(lack))
    scored = copy_scores(source, target, run, {checkpoint.step for checkpoint in checkpoints})
    size = sum(repo.received for repo in sources) - received_before if pulling else added
    return [checkpoint for checkpoint in checkpoints if checkpoint in owed or checkpoint.step in scored], size


def _owed(
    checkpoints: Sequence[Checkpoint], there: History, target: Repository, reduction: Reduction
) -> dict[Checkpoint, Checkpoint | None]:
    """Returns the steps that the target lacks, with None, and those that lack only tags there, with their copy."""
    if not any(there.with_id(checkpoint.id) for checkpoint in checkpoints):
        return dict.fromkeys(checkpoints)
    if not target.listing.has_current_packs:
        target.refresh(manifests=False)
    newest = set(nlargest(STEPS_RECHECKED, (name.id for name in target.manifests.values())))
    recent = {checkpoint.id for checkpoint in checkpoints[-STEPS_RECHECKED:]}

    def is_whole(copy: Copy) -> bool:
        """Whether the copy has its chunks. In the cloud that costs requests, so only the newest are really read."""
        if target.backend.cheap_reads or copy.name.id in newest:
            return copy.is_held() and not copy.in_parts
        return (copy.name.sequence, copy.name.author) not in recent or has_its_packs(copy) or copy.is_held()

    owed = {}
    for checkpoint in checkpoints:
        present = reduction.serving(checkpoint, there.with_id(checkpoint.id), is_whole)
        if not present or merged_marks([checkpoint.tag_marks, present.tag_marks]) != present.tag_marks:
            owed[checkpoint] = present
    return owed


def has_its_packs(copy: Copy) -> bool:
    """Whether the packs that the manifest was written with are all listed, and none is about to go."""
    index, record = copy.repo.index, copy.record
    return record is not None and all(pack in index.packs and pack not in index.tombstoned for pack in record.packs)


def copy_one(
    checkpoint: Checkpoint,
    writer: WriteSession,
    reduction: Reduction,
    bases: Bases,
    *,
    pulling: bool,
    senders: Senders | None = None,
) -> None:
    """Sends one step's chunks and commits its manifest. A step with tables keeps them, unless only a part is taken."""
    body: Contents | Root
    opened = open_root(checkpoint)
    if opened and not reduction.only:
        copy, root = opened
        if senders:
            copied = senders.send_tables(copy, root, reduction.precision, writer)
        else:
            copied = copy_tables(copy, root, writer, reduction.precision, bases, pulling=pulling)
        body, rules = root_of(root, copied)
        precision = copy.repo.record(copy.name).precision | rules
    else:
        if opened and senders:
            copy, contents, reader = opened[0], senders.merge_tables(*opened), ChunkReader([opened[0]])
        else:
            copy, contents, reader = open_step(checkpoint)
        if reduction.only:
            contents = reduction.only.subset(contents)
        if senders and senders.is_needed(copy, contents):
            writer.repo.backend.restrict(contents.withheld)
            body = senders.send(copy, contents, reduction.precision, writer, bases)
        else:
            body = send_rounded(reader, writer, contents, reduction.precision, bases, pulling=pulling)
        bases.follow(body)
        precision = rules_in_effect(copy.repo.record(copy.name).precision | reduction.precision, body)
    record = reduction.applied_to(copy.repo.record(copy.name))
    writer.commit(replace(record, in_parts=False, tags=checkpoint.tag_marks, precision=precision), body)
