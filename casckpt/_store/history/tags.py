"""Tags. A manifest never changes, so a change of tags is a new manifest for the same checkpoint."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from casckpt._format.contents import Contents
from casckpt._format.record import TagMark
from casckpt._store.history.checkpoints import Checkpoint, Copy, History
from casckpt._store.repo.bases import stored_places
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.transfer import rescue
from casckpt._store.repo.writer import Writer, write


def next_mark(history: History, tag: str, *, present: bool) -> TagMark:
    """Above each mark in sight; the clock orders it against those on other machines."""
    marks = (checkpoint.tag_marks.get(tag) for checkpoint in history.checkpoints if checkpoint.mentions_tags)
    return TagMark(max([time.time_ns() // 1000, *(mark.version + 1 for mark in marks if mark)]), present)


def remove_tag(
    repo: Repo, history: History, tag: str, leaving: Collection[Checkpoint] = (), mark: TagMark | None = None
) -> None:
    """From every step that ever had it, or the tag would return to one. Steps about to go are spared the work."""
    mark = mark or next_mark(history, tag, present=False)
    for checkpoint in history.checkpoints:
        if checkpoint not in leaving and checkpoint.tag_marks.get(tag, mark).present:
            set_mark(repo, checkpoint, tag, mark)


def set_mark(repo: Repo, checkpoint: Checkpoint, tag: str, mark: TagMark) -> None:
    write(repo, lambda writer: retag(writer, checkpoint, checkpoint.tag_marks | {tag: mark}))
    drop_superseded(repo, [checkpoint])


def retag(writer: Writer, checkpoint: Checkpoint, marks: dict[str, TagMark]) -> None:
    """Commits a checkpoint again with other marks, under a new name that no late delete can hit."""
    (repo, name), contents = hold(writer, checkpoint)
    writer.commit(replace(repo.record(name), tags=marks), contents, recount=False)


def hold(writer: Writer, checkpoint: Checkpoint) -> tuple[Copy, Contents]:
    """Opens a checkpoint of the writer's store, and copies those of its chunks that a collector is about to take."""
    copy, contents = checkpoint.open()
    if copy.in_parts:
        return copy, contents
    reader = Reader(*copy)
    reader.locate(contents.blobs())
    wanted = {chunk: place for chunk, place in stored_places(contents).items() if not writer.repo.index.held(chunk)}
    for chunk in rescue(reader, writer, wanted):
        raise reader.failure(chunk, contents.blobs())
    return copy, contents


def drop_superseded(repo: Repo, checkpoints: Sequence[Checkpoint]) -> None:
    """Deletes the manifests of these checkpoints, all of one run, that a newer copy has made needless."""
    if ids := {checkpoint.id for checkpoint in checkpoints}:
        listed = History.listed(repo, checkpoints[0].run).checkpoints
        drop_spare_copies(repo, [checkpoint for checkpoint in listed if checkpoint.id in ids])


def drop_spare_copies(repo: Repo, checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        if len(checkpoint.copies) > 1:
            for copies in checkpoint.variants:
                repo.delete_manifests(copy.name for copy in _spare_copies(repo, copies))


def _spare_copies(repo: Repo, copies: list[Copy]) -> list[Copy]:
    """Every collector ranks copies alike, so that no two delete each other's choice."""
    intact = {copy: repo.record(copy.name).tags for copy in copies if copy.is_intact()}
    if not intact:
        return []
    ranked = sorted(intact, key=lambda copy: (sum(mark.version + 1 for mark in intact[copy].values()), copy.name.id))

    def covers(better: Copy, copy: Copy) -> bool:
        return all(tag in intact[better] and mark <= intact[better][tag] for tag, mark in intact[copy].items())

    spare = [copy for at, copy in enumerate(ranked) if any(covers(better, copy) for better in ranked[at + 1 :])]
    known_tags = {"0", *(copy.name.tag_hash for copy in intact)}
    spare += [copy for copy in copies if copy not in intact and copy.name.tag_hash in known_tags]
    if not spare:
        return []
    # A sweep's listing can miss both the copy that comes and the one that goes, and so free their chunks.
    repo.refresh(manifests=False)
    return spare if ranked[-1].is_held() else []
