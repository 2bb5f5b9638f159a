"""Copies checkpoints from one store to another, sending only the chunks that the target lacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from casckpt._format import names
from casckpt._format.names import ManifestName
from casckpt._format.precision import rounded
from casckpt._format.record import Record
from casckpt._format.selection import Selection
from casckpt._store.encoding import Bases, store_blobs, widenings
from casckpt._store.history import Checkpoint, Copy, merged_marks
from casckpt._store.reader import Reader
from casckpt._store.repo import Repo
from casckpt._store.revisions import drop_superseded, is_held, rewrite
from casckpt._store.transfer import Deltas, lacking, transfer, wanted_chunks
from casckpt._store.writer import Writer, write

_FEW_PACKS = 64
_STEPS_RECHECKED = 4


@dataclass(frozen=True)
class Reduction:
    """What a remote takes of each checkpoint."""

    only: Selection | None = None
    precision: dict[str, str] = field(default_factory=dict)

    def variant(self, source: str) -> str:
        if not self.only and not self.precision:
            return source
        kind = "p" if self.only or source[0] == "p" else "r"
        return kind + names.short_hash((source, self.only and self.only.patterns, self.precision))


AS_SAVED = Reduction()


def copy_checkpoints(
    checkpoints: Sequence[Checkpoint],
    target: Repo,
    reduction: Reduction = AS_SAVED,
    *,
    keeps_everything: bool = True,
    pulling: bool = False,
    on_standalone: Callable[[bytes], None] | None = None,
) -> tuple[list[Checkpoint], int]:
    """Of one run. Returns those that the target lacked or had other tags for, and the bytes put."""
    if not checkpoints:
        return [], 0
    known = target.list_manifests()
    there: dict[tuple[str, int, str], list[ManifestName]] = {}
    for name in known:
        there.setdefault((name.run, name.sequence, name.author), []).append(name)
    if any((checkpoint.copies[0].name.run, *checkpoint.id) in there for checkpoint in checkpoints):
        target.list_packs()
    owed: dict[Checkpoint, list[Copy]] = {}
    for checkpoint in checkpoints:
        source = checkpoint.copies[0].name
        variant = reduction.variant(source.variant)
        found = there.get((source.run, *checkpoint.id), [])
        # A reduced copy adds nothing beside a whole one, or beside its own source, other than its tags.
        serving = [variant, *(() if reduction.only else ("w", source.variant))]
        twins = ([Copy(target, name) for name in found if name.variant == kind] for kind in dict.fromkeys(serving))
        # A writer that was given up may have left a torn copy. In the cloud each look costs requests, so the
        # older steps of a long history are taken on trust.
        is_trusted = not target.backend.is_folder and checkpoint not in checkpoints[-_STEPS_RECHECKED:]
        present = next((copies for copies in twins if copies and (is_trusted or any(map(is_held, copies)))), [])
        if not present or _adds_tags(checkpoint, Checkpoint(present)):
            owed[checkpoint] = present
    # A base is worth sending along when more steps are likely to build on it.
    run = checkpoints[0].copies[0].name.run
    series = pulling or len(checkpoints) > 1 or any(name.run == run for name in known)
    deltas = Deltas(any_size=keeps_everything, with_base=series)

    # One writer for all: each lists the whole store.
    def work(writer: Writer) -> int:
        last = None
        for checkpoint, present in owed.items():
            if present:
                marks = merged_marks([checkpoint.tag_marks, Checkpoint(present).tag_marks])
                rewrite(writer, present, partial(replace, tags=marks))
                continue
            record = checkpoint.record
            if not (record and record.parent and (record.parent.sequence, record.parent.author) == last):
                learn_packs(target, known, record)
            copy_one(checkpoint, writer, reduction, deltas, on_standalone)
            last = checkpoint.id
        return writer.added

    added = write(target, work) if owed else 0
    for checkpoint in owed:
        if (run, *checkpoint.id) in there:
            drop_superseded(target, run, checkpoint.id)
    return list(owed), added


def _adds_tags(source: Checkpoint, present: Checkpoint) -> bool:
    if source.tag_hashes <= present.tag_hashes:
        return False
    return merged_marks([source.tag_marks, present.tag_marks]) != present.tag_marks


def learn_packs(repo: Repo, known: Sequence[ManifestName], coming: Record | None) -> None:
    """Reads the pack indexes that may hold chunks of the `coming` step.

    In the cloud, a long history's are not all read: only those that the step's parent and each run's newest
    step point to, and those that no manifest came with, as an interrupted copy leaves them.
    """
    if repo.backend.is_folder or len(repo.index.packs) <= _FEW_PACKS:
        repo.read_indexes()
        return
    parent = coming and coming.parent and (coming.parent.run, coming.parent.sequence, coming.parent.author)
    guides = list({(name.run, name.variant): name for name in sorted(known)}.values())
    guides += [name for name in known if (name.run, name.sequence, name.author) == parent]
    repo.read_records(guides)
    records = filter(None, (Checkpoint([Copy(repo, name)]).record for name in guides))
    committed = {names.writer_of(name.id) for name in known}
    strays = [pack_id for pack_id in repo.index.packs if names.writer_of(pack_id) not in committed]
    repo.read_indexes([*strays, *(pack_id for record in records for pack_id in record.packs)])


def copy_one(
    checkpoint: Checkpoint,
    writer: Writer,
    reduction: Reduction,
    deltas: Deltas,
    on_standalone: Callable[[bytes], None] | None = None,
) -> ManifestName:
    (repo, name), contents = checkpoint.open()
    record, reader = repo.record(name), Reader(repo, name)
    if reduction.only:
        contents = reduction.only.subset(contents)
    if reduction.precision:
        reader.locate(contents.blobs())
        contents = rounded(contents, reduction.precision, reader.random_access)
    stored = [blob for blob in contents.blobs() if not blob.read]
    wanted = lacking(writer, wanted_chunks(stored, widenings(contents)))
    reader.locate_chunks({chunk: need.size for chunk, need in wanted.items()})
    for chunk in transfer(reader, writer, wanted, deltas, on_standalone):
        raise reader.failure(chunk, stored)
    store_blobs(writer, contents, Bases(keeps_everything=False))
    record = replace(
        record,
        tags=checkpoint.tag_marks,
        variant=reduction.variant(name.variant),
        only=list(map(str, reduction.only.patterns)) if reduction.only else record.only,
        precision=record.precision | reduction.precision,
        plain_size=contents.plain_size,
    )
    return writer.commit(record, contents)
