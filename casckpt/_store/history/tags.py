"""Changing the tags of stored steps, and dropping the marks and manifests that have become needless."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from casckpt._base.clock import clock
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._format.tables import Root
from casckpt._format.tag import MarkName, TagMark
from casckpt._store.history.checkpoints import Checkpoint, Copy, merged_marks
from casckpt._store.history.history import History
from casckpt._store.history.parts import open_root, with_present_packs
from casckpt._store.repo.bases import stored_places
from casckpt._store.repo.objects import confirm
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import pins_its_packs
from casckpt._store.repo.transfer import rescue
from casckpt._store.repo.writer import WriteSession, write


def next_mark(history: History, tag: str, *, present: bool) -> TagMark:
    """Returns a mark above each in sight. The clock orders it against those on other machines."""
    marks = (checkpoint.tag_marks.get(tag) for checkpoint in history.marked)
    return TagMark(max([int(clock.time() * 1e6), *(mark.version + 1 for mark in marks if mark)]), present)


def remove_tag(
    repo: Repository, history: History, tag: str, leaving: Collection[Checkpoint] = (), mark: TagMark | None = None
) -> None:
    """Takes the tag from every step that ever had it, or it would return to one. Steps in `leaving` are skipped."""
    mark = mark or next_mark(history, tag, present=False)
    for checkpoint in history.marked:
        if checkpoint not in leaving and checkpoint.tag_marks.get(tag, mark).present:
            set_mark(repo, checkpoint, tag, mark)


def spread_removals(repo: Repository, history: History) -> None:
    """Takes each deleted tag from the steps that were in another store when it was deleted. Call it after a copy.

    The tag would otherwise return to one of them, once the step with the highest mark has gone.
    """
    for tag, mark in merged_marks(checkpoint.tag_marks for checkpoint in history.marked).items():
        if not mark.present:
            remove_tag(repo, history, tag, mark=mark)


def set_mark(repo: Repository, checkpoint: Checkpoint, tag: str, mark: TagMark) -> None:
    """Puts the mark. Giving a step a tag also replaces those of its marks that are damaged."""
    write(repo, lambda writer: add_marks(writer, checkpoint, {tag: mark}))
    if mark.present:
        # An older format's marks go with their manifest, which has to leave a twin.
        twins = [copy.name for copy in checkpoint.copies if copy.record]
        names = [mark.name for mark in checkpoint.damaged_marks]
        repo.delete_objects([n.path for n in names if isinstance(n, MarkName) or any(map(n.is_twin_of, twins))])
    drop_superseded(repo, [checkpoint])


def add_marks(writer: WriteSession, checkpoint: Checkpoint, marks: dict[str, TagMark]) -> None:
    """Puts those of the marks that a checkpoint in the writer's store lacks.

    A step that gains a tag also gets a second name. A rotation that listed the store before the mark came may be about
    to delete the first, and nothing can stop that delete.
    """
    known = checkpoint.tag_marks
    new = {tag: mark for tag, mark in marks.items() if tag not in known or known[tag] < mark}
    if any(mark.present for mark in new.values()):
        (repo, name), contents = hold(writer, checkpoint)
        record = repo.record(name)
        revision = max(record.revision + 1, *(mark.version for mark in new.values()))
        writer.commit(replace(record, tags=record.tags | new, revision=revision), contents, recount=False)
    else:
        writer.put_marks(Record(checkpoint.run, checkpoint.step, *checkpoint.id, tags=new))


def hold(writer: WriteSession, checkpoint: Checkpoint) -> tuple[Copy, Contents | Root]:
    """Opens a checkpoint of the writer's store, and copies those of its chunks that a collector is about to take."""
    if (opened := open_root(checkpoint)) and pins_its_packs(writer.repo, opened[1]):
        return opened
    if opened and opened[0].in_parts:
        return opened[0], with_present_packs(writer, *opened)
    copy, contents = checkpoint.open()
    if copy.in_parts:
        return copy, contents
    reader = ChunkReader([copy])
    reader.locate(contents.blobs())
    wanted = {chunk: place for chunk, place in stored_places(contents).items() if not writer.repo.index.held(chunk)}
    if unreadable := rescue(reader, writer, wanted):
        raise reader.failure(unreadable[0], contents.blobs())
    return copy, contents


def drop_superseded(repo: Repository, checkpoints: Sequence[Checkpoint]) -> None:
    """Lists the run of these checkpoints, and drops their spare copies."""
    if ids := {checkpoint.id for checkpoint in checkpoints}:
        listed = History.listed(repo, checkpoints[0].run).irregular
        drop_spare_copies(repo, [checkpoint for checkpoint in listed if checkpoint.id in ids])


def drop_spare_copies(repo: Repository, checkpoints: Sequence[Checkpoint]) -> None:
    """Leaves each checkpoint one manifest for each variant, and one mark for each tag."""
    crowded = [Checkpoint(c.copies) for c in checkpoints if c.copies[1:] or (c.marks[1:] and _spare_marks(c))]
    if not confirm(repo, [mark.name for checkpoint in crowded for mark in checkpoint.marks]):
        return  # The next prune goes by the marks themselves.
    for checkpoint in crowded:
        if len(checkpoint.copies) > 1:
            for copies in checkpoint.variants:
                repo.delete_manifests(copy.name for copy in _spare_copies(repo, copies))
        repo.delete_objects(_spare_marks(checkpoint))


def _latest_revision(copies: list[Copy]) -> Copy | None:
    """Returns the copy that stays. Every process ranks copies alike, so that no two delete each other's choice."""
    intact = [copy for copy in copies if copy.is_intact()]
    return max(intact, key=lambda c: (not c.in_parts, c.repo.record(c.name).revision, c.name.id), default=None)


def _spare_copies(repo: Repository, copies: list[Copy]) -> list[Copy]:
    """Returns those of one variant's manifests that can go, as the one that stays is held and has their marks."""
    if not copies[1:] or not (chosen := _latest_revision(copies)):
        return []
    # A sweep's listing can miss both the copy that comes and the one that goes, and so free their chunks.
    repo.refresh(manifests=False)
    if not chosen.is_held():
        return []
    staying = Checkpoint([chosen])
    only_in = {m.name for m in Checkpoint(copies).marks if not staying.has_mark(m)}
    return [copy for copy in copies if copy is not chosen and copy.name not in only_in]


def _spare_marks(checkpoint: Checkpoint) -> list[str]:
    """Returns the paths of the marks beside it that a higher one overrides, or that were damaged and put again."""
    beside = [mark for mark in checkpoint.marks if isinstance(mark.name, MarkName)]
    readable = sorted((tag, value, mark.name.path) for mark in beside for tag, value in mark.tags.items())
    highest = {tag: path for tag, _, path in readable}
    mended = [mark.name.path for mark in beside if mark.is_damaged and mark.digest in checkpoint.mark_digests]
    return [path for tag, _, path in readable if path != highest[tag]] + mended
