"""Finds the steps that would not load, and mends them from another store."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import Contents, Tensor, leaves, path_text, tensors_in
from casckpt._store.encoding import widenings
from casckpt._store.history import Checkpoint, Copy, History
from casckpt._store.reader import Reader, Request
from casckpt._store.repo import Repo
from casckpt._store.revisions import drop_superseded
from casckpt._store.sync import AS_SAVED, copy_one
from casckpt._store.transfer import Deltas, Wanted, lacking, transfer, wanted_chunks
from casckpt._store.writer import Writer, write


@dataclass(frozen=True)
class Damage:
    """A step that would not load. `step` is None where a run has lost all its steps."""

    run: str
    step: int | None
    problem: str
    tensors: tuple[str, ...] = ()
    """The tensors and files affected."""


def find_damage(repo: Repo, histories: Iterable[History]) -> dict[Checkpoint, Damage]:
    """Decodes every chunk that the checkpoints need, once."""
    repo.forget()
    repo.list_packs()
    repo.read_indexes()
    intact: dict[Request, bool] = {}
    reader, found = Reader(repo), {}
    for history in histories:
        for checkpoint in history.checkpoints:
            problem, tensors = _inspect(reader, checkpoint, intact)
            # Another process may have rotated it away meanwhile.
            if problem and any(c.id == checkpoint.id for c in History.listed(repo, history.run).checkpoints):
                found[checkpoint] = Damage(history.run, checkpoint.step, problem, tensors)
    if found:
        repo.raise_alarm()
    return found


def _variants(copies: Sequence[Copy]) -> list[Checkpoint]:
    """Manifests of one variant stand in for each other; those of different variants need different chunks."""
    variants = dict.fromkeys(copy.name.variant for copy in copies)
    return [Checkpoint([copy for copy in copies if copy.name.variant == variant]) for variant in variants]


def _inspect(reader: Reader, checkpoint: Checkpoint, intact: dict[Request, bool]) -> tuple[str, tuple[str, ...]]:
    for variant in _variants(checkpoint.copies):
        try:
            contents = variant.open()[1]
        except NotFoundError:
            continue
        except DamagedError:
            return "its manifest cannot be read", ()
        needed = dict.fromkeys(Request(chunk, size) for blob in contents.blobs() for chunk, _, size in blob.chunks())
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


def mend(repo: Repo, copies: Sequence[Copy], source: Repo) -> None:
    """Gets from `source` what it has of the chunks, or the manifest, that this checkpoint lacks in `repo`."""
    for variant in _variants(copies):
        # What the source cannot give stays damaged, and must not hold up the other repairs.
        with suppress(DamagedError, NotFoundError):
            _mend_variant(repo, variant, source)


def _mend_variant(repo: Repo, checkpoint: Checkpoint, source: Repo) -> None:
    run = checkpoint.copies[0].name.run
    try:
        contents = checkpoint.open()[1]
    except DamagedError:
        for twin in History.listed(source, run).checkpoints:
            if twin.id == checkpoint.id:
                write(repo, lambda writer, twin=twin: _copy_afresh(writer, twin))  # type: ignore[misc]
                drop_superseded(repo, run, checkpoint.id)
        return
    source.list_packs()
    source.read_indexes()
    wanted = wanted_chunks(contents.blobs(), widenings(contents))
    write(repo, lambda writer: _fetch(writer, source, wanted))


def _copy_afresh(writer: Writer, twin: Checkpoint) -> None:
    writer.repo.read_indexes()
    copy_one(twin, writer, AS_SAVED, Deltas(any_size=True))


def _fetch(writer: Writer, source: Repo, wanted: dict[bytes, Wanted]) -> None:
    index = writer.repo.index
    writer.repo.read_indexes()
    missing = lacking(writer, wanted)
    # Bases first: one may cure many deltas, even of steps that the source never had.
    bases = {
        entry.delta.base: need
        for chunk, need in missing.items()
        for entry in index.copies.get(chunk, ())
        if entry.delta and not index.held_base(entry.delta.base)
    }
    transfer(Reader(source), writer, bases, None)
    writer.flush()
    transfer(Reader(source), writer, lacking(writer, missing), Deltas(any_size=True))
