"""Finds the steps that would not load, and repairs them from another store."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from casckpt._base.errors import DamagedError, NotFoundError, UnreachableError
from casckpt._format.contents import Contents, Tensor, leaves, path_text, tensors_in
from casckpt._format.record import Record
from casckpt._store.copy.difference import send
from casckpt._store.copy.reduction import AS_SAVED, Reduction
from casckpt._store.copy.sync import copy_one
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.history.history import History
from casckpt._store.history.parts import chunks_held, contents_here, open_root
from casckpt._store.history.tags import drop_superseded
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases, ChunkPosition, stored_places
from casckpt._store.repo.reader import ChunkReader, ChunkRequest
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import pins_its_packs
from casckpt._store.repo.transfer import lacking, make_standalone
from casckpt._store.repo.writer import WriteSession, write
from casckpt._store.results import Damage


def find_damage(repo: Repository, histories: Iterable[History]) -> dict[Checkpoint, Damage]:
    """Returns what is wrong with each checkpoint that would not load. It decodes every chunk that they need, once."""
    repo.forget()
    repo.refresh(manifests=False)
    repo.read_indexes()
    intact: dict[ChunkRequest, bool] = {}
    reader = ChunkReader([repo])
    found = {}
    for history in histories:
        for checkpoint in history.checkpoints:
            problem, tensors = _inspect(reader, checkpoint, intact)
            # Another process may have rotated it away meanwhile.
            if problem and History.listed(repo, history.run).with_id(checkpoint.id):
                found[checkpoint] = Damage(history.run, checkpoint.step, problem, tensors)
    if found:
        repo.findings.raise_alarm()
    return found


def _inspect(
    reader: ChunkReader, checkpoint: Checkpoint, intact: dict[ChunkRequest, bool]
) -> tuple[str, tuple[str, ...]]:
    """Returns its problem, or "", and the tensors that are hit. `intact` has the verdicts on chunks so far."""
    for variant in map(Checkpoint, checkpoint.variants):
        try:
            contents = _contents(variant)
        except NotFoundError:
            continue
        except DamagedError:
            return "its manifest cannot be read", ()
        named = (ChunkRequest(chunk, size) for blob in contents.blobs() for chunk, _, size in blob.chunks())
        is_here = belongs_here(variant)
        needed = dict.fromkeys(request for request in named if is_here(request.id))
        fresh = [request for request in needed if request not in intact]
        reader.locate_chunks({request.id: request.size for request in fresh})
        intact.update({request: bool(result) for request, result in reader.read(fresh, lambda chunk: True)})
        if lost := {request.id for request in needed if not intact[request]}:
            return f"{len(lost)} of its {len(needed)} chunks are missing or fail their hash", _owners(contents, lost)
        if count := _vanished(reader.repo, variant, len(needed)):
            return f"{count} of the chunks that this node had of it are missing; pull it from the run's remote", ()
        if lost := _not_pinned(reader.repo, variant, {request.id for request in needed}):
            return f"{len(lost)} of its chunks are intact only in packs that it does not keep", _owners(contents, lost)
    return "one of its tags cannot be read" if checkpoint.damaged_marks else "", ()


def _contents(checkpoint: Checkpoint) -> Contents:
    return contents_here(checkpoint) if checkpoint.in_parts else checkpoint.open()[1]


def belongs_here(checkpoint: Checkpoint) -> Callable[[bytes], bool]:
    """Returns a test of whether the checkpoint's store should have one of its chunks, and not only another node.

    A root lists only this node's tables. A body in parts names all the nodes' chunks, so there the indexes decide.
    """
    if not checkpoint.in_parts or open_root(checkpoint):
        return lambda chunk: True
    repo = checkpoint.copies[0].repo
    repo.read_indexes()
    return lambda chunk: chunk in repo.index.copies


def _vanished(repo: Repository, checkpoint: Checkpoint, found: int) -> int:
    """Returns how many chunks of a step in parts have gone with a pack or its index. Which they are is not known."""
    expected = max(copy.record.chunks_here if copy.record else 0 for copy in checkpoint.copies)
    if not checkpoint.in_parts or found >= expected:
        return 0
    return max(0, expected - len(chunks_held(repo, checkpoint.run, checkpoint.id)))  # They may only have moved.


def _not_pinned(repo: Repository, checkpoint: Checkpoint, needed: set[bytes]) -> set[bytes]:
    """Returns those of these readable chunks that have rotted in the packs which its root pins.

    The copy that serves now goes with the steps that stored it again.
    """
    if not (opened := open_root(checkpoint)) or not pins_its_packs(repo, opened[1]):
        return set()
    index, others = repo.index, repo.index.packs.keys() - opened[1].pack_ids
    unchecked = {chunk for chunk in needed if index.delta_chain(chunk, others) != index.delta_chain(chunk)}
    chunks.check(repo, filter(None, (index.delta_chain(chunk, others) for chunk in unchecked)))
    return {chunk for chunk in unchecked if not index.delta_chain(chunk, others)}


def _owners(contents: Contents, lost: set[bytes]) -> tuple[str, ...]:
    """Returns the names of the tensors and files that need one of the lost chunks."""
    hit = {tensor for tensor in contents.tensors() for piece in tensor.pieces if not lost.isdisjoint(piece.blob.ids)}
    owners = [path_text(path) for path, leaf in leaves(contents.tree) if type(leaf) is Tensor and leaf in hit]
    if not hit.isdisjoint(tensors_in(contents.rng)):
        owners.append("the random number generators")
    for file in contents.files:
        if any(not lost.isdisjoint(blob.ids) for blob in file.rest):
            owners.append(file.path)
        owners += [f"{file.path}:{span.name}" for span in file.spans if span.tensor in hit]
    return tuple(dict.fromkeys(owners))


def repair(
    repo: Repository, checkpoint: Checkpoint, sources: Sequence[Repository], reduction: Reduction = AS_SAVED
) -> bool:
    """Gets the chunks, or the manifest, that a checkpoint lacks in `repo`. Returns whether it is whole now.

    `repo` itself is the first source: a pack whose index has rotted still serves a process that read it before.
    It raises if something is still missing and a source did not answer. `reduction` is what `repo` takes of a step.
    """
    twins, outages = _twins(checkpoint, sources)
    reader = ChunkReader([repo, *twins, *(source for source in sources if source not in outages)])
    if checkpoint.damaged_marks and twins:
        marked = Record(checkpoint.run, checkpoint.step, *checkpoint.id, tags=Checkpoint(twins).tag_marks)
        write(repo, lambda writer: writer.put_marks(marked))
        drop_superseded(repo, [checkpoint])
    mended = [_repair_variant(repo, Checkpoint(copies), reader, twins, reduction) for copies in checkpoint.variants]
    if outages and not all(mended):
        raise next(iter(outages.values()))
    return all(mended)


def _repair_variant(
    repo: Repository, checkpoint: Checkpoint, reader: ChunkReader, twins: list[Copy], reduction: Reduction
) -> bool:
    """Fetches the chunks that one variant lacks, or else copies it afresh from a twin. Returns whether it is whole."""
    try:
        places, is_here = stored_places(_contents(checkpoint)), belongs_here(checkpoint)
        if not write(repo, partial(_fetch, reader, {chunk: places[chunk] for chunk in filter(is_here, places)})):
            return True
        if not reduction.precision:  # Only rounded chunks can be made anew.
            return False
    except NotFoundError:
        return True  # Another process has removed it.
    except DamagedError:
        pass
    # What no source can give stays damaged, and must not hold up the other repairs.
    with suppress(DamagedError, NotFoundError):
        # A twin of a step in parts has all the nodes' shares, for which this node may have no room.
        if not checkpoint.in_parts and (originals := reduction.originals(checkpoint.copies[0], twins)):
            write(repo, partial(_copy_afresh, Checkpoint(originals), reduction))
            drop_superseded(repo, [checkpoint])
            return True
    return False


def _twins(
    checkpoint: Checkpoint, sources: Sequence[Repository]
) -> tuple[list[Copy], dict[Repository, UnreachableError]]:
    """Lists the sources. Returns their copies of the checkpoint, and the errors of those that did not answer."""
    twins, outages = [], {}
    for source in sources:
        try:
            twin = History.listed(source, checkpoint.run).with_id(checkpoint.id)
            source.refresh(manifests=False)
            twins += twin.copies if twin else []
        except UnreachableError as error:
            outages[source] = error
    return twins, outages


def _copy_afresh(twin: Checkpoint, reduction: Reduction, writer: WriteSession) -> None:
    writer.repo.read_indexes()
    copy_one(twin, writer, reduction, Bases(keeps_everything=True), pulling=True)


def _fetch(reader: ChunkReader, wanted: dict[bytes, ChunkPosition], writer: WriteSession) -> list[bytes]:
    """Stores the chunks that the writer's store lacks, and returns those that could not be read."""
    index, tried = writer.repo.index, set[bytes]()
    writer.repo.read_indexes()
    # Broken bases first: one may cure many deltas, even of steps that no source has. Each may hide another.
    while broken := {
        base: place
        for chunk, place in lacking(writer, wanted).items()
        for entry in index.remains(chunk)
        for base in entry.dependencies
        if base not in tried and not index.has_sound_copy(base)
    }:
        tried.update(broken)
        reader.locate_chunks({base: place.size for base, place in broken.items()})
        make_standalone(reader, writer, broken)
        writer.flush()
    return send(reader, writer, wanted, Bases(keeps_everything=True), pulling=True)
