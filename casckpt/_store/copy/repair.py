"""Finds the steps that would not load, and repairs them from another store."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import Contents, Tensor, leaves, path_text, tensors_in
from casckpt._store.copy.difference import send
from casckpt._store.copy.sync import AS_SAVED, copy_one
from casckpt._store.history.checkpoints import Checkpoint, History
from casckpt._store.history.tags import drop_superseded
from casckpt._store.repo.bases import Bases, Place, stored_places
from casckpt._store.repo.reader import ChunkRequest, Reader
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.transfer import lacking, make_standalone
from casckpt._store.repo.writer import Writer, write
from casckpt._store.results import Damage


def find_damage(repo: Repo, histories: Iterable[History]) -> dict[Checkpoint, Damage]:
    """Decodes every chunk that the checkpoints need, once."""
    repo.forget()
    repo.refresh(manifests=False)
    repo.read_indexes()
    intact: dict[ChunkRequest, bool] = {}
    reader, found = Reader(repo), {}
    for history in histories:
        for checkpoint in history.checkpoints:
            problem, tensors = _inspect(reader, checkpoint, intact)
            # Another process may have rotated it away meanwhile.
            if problem and History.listed(repo, history.run).with_id(checkpoint.id):
                found[checkpoint] = Damage(history.run, checkpoint.step, problem, tensors)
    if found:
        repo.findings.raise_alarm()
    return found


def _inspect(reader: Reader, checkpoint: Checkpoint, intact: dict[ChunkRequest, bool]) -> tuple[str, tuple[str, ...]]:
    for variant in map(Checkpoint, checkpoint.variants):
        try:
            contents = variant.open()[1]
        except NotFoundError:
            continue
        except DamagedError:
            return "its manifest cannot be read", ()
        blobs = [] if variant.in_parts else contents.blobs()  # The parts are steps of their own.
        needed = dict.fromkeys(ChunkRequest(chunk, size) for blob in blobs for chunk, _, size in blob.chunks())
        fresh = [request for request in needed if request not in intact]
        reader.locate_chunks({request.id: request.size for request in fresh})
        intact.update({request: bool(result) for request, result in reader.read(fresh, lambda chunk: True)})
        if lost := {request.id for request in needed if not intact[request]}:
            return f"{len(lost)} of its {len(needed)} chunks are missing or fail their hash", _owners(contents, lost)
    return "", ()


def _owners(contents: Contents, lost: set[bytes]) -> tuple[str, ...]:
    hit = {tensor for tensor in contents.tensors() for piece in tensor.pieces if not lost.isdisjoint(piece.blob.ids)}
    owners = [path_text(path) for path, leaf in leaves(contents.tree) if type(leaf) is Tensor and leaf in hit]
    if not hit.isdisjoint(tensors_in(contents.rng)):
        owners.append("the random number generators")
    for file in contents.files:
        owners += [file.path] if file.rest and not lost.isdisjoint(file.rest.ids) else []
        owners += [f"{file.path}:{span.name}" for span in file.spans if span.tensor in hit]
    return tuple(dict.fromkeys(owners))


def repair(repo: Repo, checkpoint: Checkpoint, source: Repo) -> None:
    """Gets from `source` what it has of the chunks, or the manifest, that this checkpoint lacks in `repo`."""
    for variant in map(Checkpoint, checkpoint.variants):
        # What the source cannot give stays damaged, and must not hold up the other repairs.
        with suppress(DamagedError, NotFoundError):
            _repair_variant(repo, variant, source)


def _repair_variant(repo: Repo, checkpoint: Checkpoint, source: Repo) -> None:
    try:
        contents = checkpoint.open()[1]
    except DamagedError:
        if twin := History.listed(source, checkpoint.run).with_id(checkpoint.id):
            write(repo, partial(_copy_afresh, twin))
            drop_superseded(repo, [checkpoint])
        return
    source.refresh(manifests=False)
    source.read_indexes()
    write(repo, partial(_fetch, source, stored_places(contents)))


def _copy_afresh(twin: Checkpoint, writer: Writer) -> None:
    writer.repo.read_indexes()
    copy_one(twin, writer, AS_SAVED, Bases(keeps_everything=True), pulling=True)


def _fetch(source: Repo, wanted: dict[bytes, Place], writer: Writer) -> None:
    index, tried = writer.repo.index, set[bytes]()
    writer.repo.read_indexes()
    # Broken bases first: one may cure many deltas, even of steps that the source never had. Each may hide another.
    while broken := {
        base: place
        for chunk, place in lacking(writer, wanted).items()
        for entry in index.remains(chunk)
        for base in entry.dependencies
        if base not in tried and not index.has_sound_copy(base)
    }:
        tried.update(broken)
        make_standalone(Reader(source), writer, broken)
        writer.flush()
    send(Reader(source), writer, wanted, Bases(keeps_everything=True), pulling=True)
