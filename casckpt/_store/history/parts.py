"""Steps that are spread over nodes which share no disk.

Each node commits the step in its own store, marked `in_parts`. Such a manifest holds on to those of its chunks that are
there. A remote only ever gets whole steps.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError
from casckpt._format.contents import Contents, Ranks
from casckpt._format.legacy.parts import companion_run, is_part
from casckpt._format.names import ManifestName
from casckpt._format.record import Record, pack_record, unpack_record
from casckpt._format.tables import Root
from casckpt._format.tag import TagMark
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, Copy
from casckpt._store.history.history import History
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import read_tables
from casckpt._store.repo.writer import WriteSession, write


class LostPartError(DamagedError):
    """A step has chunks that are on none of the nodes, and not on the remote."""


def refuse_parts(history: History, way_out: str) -> None:
    """Raises if the store has only one node's share of some step of the run."""
    for checkpoint in history.checkpoints:
        repo, name = checkpoint.copies[0]
        if checkpoint.in_parts or is_part(name, checkpoint.record):
            raise UsageError(
                f"step {checkpoint.step} of run {history.run!r} is spread over several nodes, and {repo.url} is one; "
                + way_out
            )


def open_root(checkpoint: Checkpoint) -> tuple[Copy, Root] | None:
    """Returns a copy of the step with its root, a whole one if there is one. None if the step has no tables."""
    copies = checkpoint.variants[0]
    for copy in sorted(copies, key=lambda copy: copy.in_parts) if copies[1:] else copies:
        with suppress(CasckptError):  # Whoever opens the step in the ordinary way meets the error again.
            root = copy.repo.root(copy.name)
            return (copy, root) if root else None
    return None


def one_table(checkpoint: Checkpoint, rank: int = 0) -> Contents | None:
    """Reads that rank's table, or else the first that is here. None if the step has no tables."""
    if not (opened := open_root(checkpoint)):
        return None
    copy, root = opened
    table = root.table_of(rank) or next(iter(root.tables), None)
    return read_tables(*copy, [table])[0] if table else Contents()


def commit_in_parts(repo: Repository, record: Record, body: Contents | Root) -> None:
    """Commits a step that was saved elsewhere, so that this node keeps what it has of it. It may be here already."""

    def work(writer: WriteSession) -> None:
        repo.read_indexes()
        writer.commit(with_chunks_here(repo, replace(record, in_parts=True), body), body, recount=False)

    here = History.listed(repo, record.run).with_id((record.sequence, record.author))
    if not here or all(copy.name.variant != record.variant for copy in here.copies):
        write(repo, work)


def with_chunks_here(repo: Repository, record: Record, body: Contents | Root) -> Record:
    """Returns the record with the number of its chunks that this node has, so that a lost one can be noticed."""
    blobs = body.blobs() if record.in_parts and isinstance(body, Contents) else ()
    named = {chunk for blob in blobs for chunk in blob.ids}
    return replace(record, chunks_here=sum(1 for chunk in named if repo.index.held(chunk)))


def is_mostly_held(repo: Repository, contents: Contents) -> bool:
    """Whether so little is missing that the store may as well have the step whole."""
    repo.refresh(manifests=False)
    repo.read_indexes()
    sizes = {chunk: size for blob in contents.blobs() for chunk, _, size in blob.chunks()}
    return sum(size for chunk, size in sizes.items() if not repo.index.held(chunk)) <= sum(sizes.values()) / 16


def chunks_held(repo: Repository, run: str, step: CheckpointId) -> set[bytes]:
    """Lists this node's store, and returns the chunks that it has of a step."""
    named: set[bytes] = set()
    repo.refresh(packs=False)
    repo.read_all_indexes_settled()
    for name in repo.manifests.values():
        if name.run in (run, companion_run(run)) and (name.sequence, name.author) == step:
            with suppress(NotFoundError, DamagedError):
                named.update(repo.chunk_ids(name))
    return set(filter(repo.index.delta_chain, named))


def contents_here(checkpoint: Checkpoint) -> Contents:
    """Returns as much of a step in parts as this node can tell: all of its contents, or its own tables side by side."""
    if opened := open_root(checkpoint):
        tables = read_tables(*opened[0], opened[1].tables)
        files = [file for table in tables for file in table.files]
        return Contents(Ranks([table.tree for table in tables]), files, Ranks([table.rng for table in tables]))
    return checkpoint.open()[1]


def with_present_packs(writer: WriteSession, copy: Copy, root: Root) -> Root:
    """Returns the root of a step in parts with the packs that its chunks are in now. The tables stay as they are."""
    repo, tables = writer.repo, []
    repo.refresh(manifests=False)
    repo.read_indexes()
    for table, contents in zip(root.tables, read_tables(*copy, root.tables), strict=True):
        packs = writer.packs_holding(contents, in_parts=True)
        tables.append(table._replace(packs=tuple(repo.index.packs[pack_id] for pack_id in packs)))
    return replace(root, tables=tuple(tables))


def root_here(repo: Repository, run: str, step: CheckpointId) -> Root | None:
    """Lists the run, and returns the root with the tables that this node has of a step."""
    checkpoint = History.listed(repo, run).with_id(step)
    opened = open_root(checkpoint) if checkpoint else None
    return opened[1] if opened else None


def record_row(record: Record) -> list[Any]:
    """Returns the record as plain values, for a message to another node."""
    identity = [record.run, record.sequence, record.step, record.author, record.variant]
    return [identity, pack_record(record, ""), record.tags]


def parse_record_row(row: list[Any]) -> Record:
    """Returns the record that `record_row` was given."""
    (run, sequence, step, author, variant), packed, marks = row
    record = unpack_record(ManifestName(run, sequence, step, author, variant, "", 0, 0), packed)
    return replace(record, tags={tag: TagMark(*mark) for tag, mark in marks.items()})
