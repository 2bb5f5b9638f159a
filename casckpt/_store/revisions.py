"""Tags. A manifest never changes, so a change of tags is a new manifest for the same checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.record import Record, TagMark
from casckpt._store.history import Checkpoint, Copy, History
from casckpt._store.lineage import next_mark
from casckpt._store.reader import Reader
from casckpt._store.repo import Repo
from casckpt._store.transfer import AS_STORED, transfer, wanted_chunks
from casckpt._store.writer import Writer, write


def add_tag(repo: Repo, history: History, checkpoint: Checkpoint, tag: str) -> None:
    _mark(repo, history.run, checkpoint, {tag: next_mark(history, tag, present=True)})


def remove_tag(repo: Repo, history: History, tag: str, leaving: Sequence[Checkpoint] = ()) -> None:
    """From every step that ever had it, or the tag would return to one. Steps about to go are spared the work."""
    mark = next_mark(history, tag, present=False)
    for checkpoint in history.checkpoints:
        if checkpoint not in leaving and checkpoint.tag_marks.get(tag, mark).present:
            _mark(repo, history.run, checkpoint, {tag: mark})


def _mark(repo: Repo, run: str, checkpoint: Checkpoint, change: dict[str, TagMark]) -> None:
    marks = checkpoint.tag_marks | change
    write(repo, lambda writer: rewrite(writer, checkpoint.copies, lambda record: replace(record, tags=marks)))
    drop_superseded(repo, run, checkpoint.id)


def rewrite(writer: Writer, copies: Sequence[Copy], change: Callable[[Record], Record]) -> None:
    """Commits a checkpoint again with another record, under a new name that no late delete can hit."""
    (repo, name), contents = Checkpoint(list(copies)).open()
    record, reader = repo.record(name), Reader(repo, name)
    reader.locate(contents.blobs())
    wanted = wanted_chunks(contents.blobs(), {})
    wanted = {chunk: need for chunk, need in wanted.items() if not repo.index.held(chunk)}
    for chunk in transfer(reader, writer, wanted, AS_STORED):
        raise reader.failure(chunk, contents.blobs())
    writer.commit(change(record), contents, recount=False)


def drop_superseded(repo: Repo, run: str, checkpoint_id: tuple[int, str]) -> None:
    """Deletes the manifests of one checkpoint that a newer copy has made needless."""
    for checkpoint in History.listed(repo, run).checkpoints:
        if checkpoint.id == checkpoint_id:
            drop_spare_copies(repo, checkpoint)


def drop_spare_copies(repo: Repo, checkpoint: Checkpoint) -> None:
    for variant in dict.fromkeys(copy.name.variant for copy in checkpoint.copies):
        copies = [copy for copy in checkpoint.copies if copy.name.variant == variant]
        if len(copies) > 1 and (spare := _spare_copies(repo, copies)):
            repo.flush()
            repo.delete([copy.name.path for copy in spare])


def is_held(copy: Copy) -> bool:
    """Whether no collector can take its chunks. Call `repo.list_packs` after listing the manifest, and before this.

    That a manifest is there shows nothing: its writer may have been given up.
    """
    repo, name = copy
    try:
        needed = [chunk for blob in repo.contents(name).blobs() for chunk in blob.ids]
    except (DamagedError, NotFoundError):
        return False
    for packs in (repo.record(name).packs, None):
        repo.read_indexes(packs)
        if all(map(repo.index.held, needed)):
            return True
    return False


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
    # A sweep's listing can miss both the copy that comes and the one that goes.
    repo.list_packs()
    return spare if is_held(ranked[-1]) else []
