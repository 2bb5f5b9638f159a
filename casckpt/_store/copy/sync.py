"""Copies checkpoints from one store to another, sending only the chunks that the target lacks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from heapq import nlargest
from operator import attrgetter
from typing import Protocol

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, warn_from_thread
from casckpt._format.contents import AnyBlob, Blob, Contents
from casckpt._format.names import ManifestName
from casckpt._format.precision import round_blob, rounded, rules_in_effect
from casckpt._format.tables import Root
from casckpt._store.copy.difference import LocalBaseCache, send_contents
from casckpt._store.copy.reduction import AS_SAVED, Reduction
from casckpt._store.copy.tables import CopiedTable, copy_tables, root_of
from casckpt._store.history.checkpoints import Checkpoint, Copy, merged_marks
from casckpt._store.history.commit import last_contents
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step
from casckpt._store.history.parts import open_root
from casckpt._store.history.tags import add_marks, drop_superseded, spread_removals
from casckpt._store.repo import log, summary
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.side import copy_scores
from casckpt._store.repo.writer import WriteSession, write

STEPS_RECHECKED = 4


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


def survey_target(target: Repository, copies: Iterable[Sequence[Checkpoint]]) -> None:
    """Lists the target, and reads at once what several calls of `copy_checkpoints` would read in turn."""

    def read_manifest(name: ManifestName) -> None:
        with suppress(DamagedError, NotFoundError):
            target.chunk_ids(name)

    target.refresh(packs=False)
    recent = {(c.run, *c.id) for checkpoints in copies for c in checkpoints[-STEPS_RECHECKED:]}
    if there := [name for name in target.manifests.values() if (name.run, name.sequence, name.author) in recent]:
        target.refresh(manifests=False)
        newest = nlargest(STEPS_RECHECKED, there, key=attrgetter("id"))
        for _ in target.workers.map(read_manifest, newest):
            pass
        summary.read_records(target, there)
        target.read_indexes(pack for record in summary.read_records(target, newest) for pack in record.packs)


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
    there = {checkpoint.id: checkpoint for checkpoint in History(checkpoints[0].run).updated(target).checkpoints}
    if any(checkpoint.id in there for checkpoint in checkpoints) and not target.listing.has_current_packs:
        target.refresh(manifests=False)
    owed: dict[Checkpoint, Checkpoint | None] = {}
    newest = set(nlargest(STEPS_RECHECKED, (name.id for name in target.manifests.values()))) if there else set()

    def is_whole(is_recent: bool, copy: Copy) -> bool:
        """Whether the copy has its chunks. In the cloud that costs requests, so only the newest are really read."""
        if target.backend.cheap_reads or copy.name.id in newest:
            return copy.is_held() and not copy.in_parts
        return not is_recent or has_its_packs(copy) or copy.is_held()

    for number, checkpoint in enumerate(checkpoints):
        check = partial(is_whole, number >= len(checkpoints) - STEPS_RECHECKED)
        present = reduction.serving(checkpoint, there.get(checkpoint.id), check)
        if not present or _adds_tags(checkpoint, present):
            owed[checkpoint] = present
    source = checkpoints[0].copies[0].repo
    bases = bases or Bases(keeps_everything=True, source=LocalBaseCache(source))

    def work(writer: WriteSession) -> int:
        last = None
        writer.extend_log(checkpoints[0].run, log.rows_to_copy(source, writer.repo, checkpoints[0].run))
        if not bases.previous and not pulling:
            bases.follow(last_contents(History(checkpoints[0].run, there.values())))
        for checkpoint, present in list(owed.items()):
            if present:
                add_marks(writer, present, merged_marks([checkpoint.tag_marks, present.tag_marks]))
                continue
            parent = checkpoint.record.parent if checkpoint.record else None
            if (not parent or (parent.sequence, parent.author) != last) and (
                reduction.only or not open_root(checkpoint)
            ):
                writer.read_indexes_for(parent)
            try:
                copy_one(checkpoint, writer, reduction, bases, pulling=pulling, senders=senders)
                last = checkpoint.id
            except (DamagedError, NotFoundError) as error:
                if not on_unreadable:
                    raise
                on_unreadable(error)
                del owed[checkpoint]
                writer.flush()  # The next step may share the chunks that did arrive.
        return writer.added

    sources = {copy.repo for checkpoint in checkpoints for copy in checkpoint.copies}
    received = -sum(repo.received for repo in sources)
    added = write(target, work) if owed else 0
    drop_superseded(target, [checkpoint for checkpoint in owed if checkpoint.id in there])
    if any(checkpoint.mentions_tags for checkpoint in owed):
        spread_removals(target, History(checkpoints[0].run).updated(target))
    for checkpoint in filter(attrgetter("damaged_marks"), owed):
        lack = DamagedError(
            f"step {checkpoint.step} of run {checkpoint.run!r} is in {target.url} without one of its tags, which is "
            f"damaged in {source.url}, so that tag may name an earlier step there; set it again with `casckpt tag`"
        )
        if on_unreadable:
            on_unreadable(lack)
        else:  # A run's pushes have to go on.
            warn_from_thread(str(lack))
    scored = copy_scores(source, target, checkpoints[0].run, {checkpoint.step for checkpoint in checkpoints})
    received += sum(repo.received for repo in sources)
    return [c for c in checkpoints if c in owed or c.step in scored], received if pulling else added


def has_its_packs(copy: Copy) -> bool:
    """Whether the packs that the manifest was written with are all listed, and none is about to go."""
    index, record = copy.repo.index, copy.record
    return record is not None and all(pack in index.packs and pack not in index.tombstoned for pack in record.packs)


def _adds_tags(source: Checkpoint, present: Checkpoint) -> bool:
    if source.mark_digests <= present.mark_digests:
        return False
    return merged_marks([source.tag_marks, present.tag_marks]) != present.tag_marks


def copy_one(
    checkpoint: Checkpoint,
    writer: WriteSession,
    reduction: Reduction,
    bases: Bases,
    *,
    pulling: bool,
    senders: Senders | None = None,
) -> None:
    """Sends one step's chunks and commits its manifest."""
    body: Contents | Root
    if (opened := open_root(checkpoint)) and not reduction.only:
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
        body = _send_reduced(copy, contents, reader, writer, reduction, bases, pulling, senders)
        precision = rules_in_effect(copy.repo.record(copy.name).precision | reduction.precision, body)
    record = reduction.applied_to(copy.repo.record(copy.name))
    writer.commit(replace(record, in_parts=False, tags=checkpoint.tag_marks, precision=precision), body)


def _send_reduced(
    copy: Copy,
    contents: Contents,
    reader: ChunkReader,
    writer: WriteSession,
    reduction: Reduction,
    bases: Bases,
    pulling: bool,
    senders: Senders | None,
) -> Contents:
    """Sends what the target takes of the contents, and returns that as stored."""

    def round_stored(blob: Blob, rounding: str) -> AnyBlob:
        return round_blob(blob, rounding, reader.random_access(blob))

    if reduction.only:
        contents = reduction.only.subset(contents)
    writer.repo.backend.restrict(contents.withheld)
    if senders and senders.is_needed(copy, contents):
        contents = senders.send(copy, contents, reduction.precision, writer, bases)
    else:
        if reduction.precision:
            # With no size, as the meter counts these once they are rounded.
            reader.locate_chunks({chunk: 0 for blob in contents.blobs() for chunk in blob.ids})
            contents = rounded(contents, reduction.precision, round_stored)
        contents = send_contents(reader, writer, contents, bases, pulling=pulling)
    bases.follow(contents)
    return contents
