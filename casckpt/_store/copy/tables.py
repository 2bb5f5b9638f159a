"""Copies a step that has tables, one table at a time."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import Contents
from casckpt._format.names import PackName
from casckpt._format.precision import rules_in_effect
from casckpt._format.tables import Root, Table
from casckpt._store.copy.difference import send_rounded
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.parts import LostPartError
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import newest_root, put_table, read_table, read_tables
from casckpt._store.repo.writer import WriteSession


class CopiedTable(NamedTuple):
    """A table as the target store has it."""

    table: Table
    precision: dict[str, str]
    """Those of the rules that have rounded something in it."""


def copy_table(
    source: Repository,
    table: Table,
    contents: Contents,
    previous: Table | None,
    writer: WriteSession,
    precision: dict[str, str],
    bases: Bases,
    *,
    pulling: bool = False,
) -> CopiedTable:
    """Sends the chunks of one table, and then writes it as the target has it. The caller has listed the source's packs.

    `previous` is the target's table of the step before, which the deltas build on.
    """
    bases.follow(Contents())
    if previous:
        writer.repo.read_indexes(pack.id for pack in previous.packs)
        with suppress(DamagedError, NotFoundError):
            bases.follow(read_table(writer.repo, previous))
    source.read_indexes(pack.id for pack in table.packs)
    contents = send_rounded(ChunkReader([source]), writer, contents, precision, bases, pulling=pulling, is_part=True)
    bases.follow(contents)
    return CopiedTable(put_table(writer, table.rank, contents), rules_in_effect(precision, contents))


def last_tables(target: Repository, run: str) -> dict[int, Table]:
    """Returns by rank the tables of the run's newest step in the target, each with only its packs that are held."""
    root, index = newest_root(target, run), target.index

    def is_held(pack: PackName) -> bool:
        return pack.id in index.packs and pack.id not in index.tombstoned

    return {t.rank: t._replace(packs=tuple(filter(is_held, t.packs))) for t in root.tables} if root else {}


def copy_tables(
    copy: Copy, root: Root, writer: WriteSession, precision: dict[str, str], bases: Bases, *, pulling: bool
) -> list[CopiedTable]:
    """Copies all the tables in this one process."""
    if len(root.tables) < root.ranks:
        raise LostPartError(
            f"step {copy.name.step} of run {copy.name.run!r} is spread over several nodes, and {copy.repo.url} has "
            "only a part of it; copy it from the run's remote, once it has been pushed"
        )
    copy.repo.refresh(manifests=False)
    writer.repo.read_indexes()
    previous = {} if pulling else last_tables(writer.repo, copy.name.run)
    copied = []
    for table in root.tables:
        (contents,) = read_tables(*copy, [table])
        last = previous.get(table.rank)
        copied.append(copy_table(copy.repo, table, contents, last, writer, precision, bases, pulling=pulling))
    return copied


def root_of(original: Root, copied: list[CopiedTable]) -> tuple[Root, dict[str, str]]:
    """Returns the root of the copy, and the rules that have rounded it."""
    rules = {pattern: dtype for each in copied for pattern, dtype in each.precision.items()}
    return replace(original, tables=tuple(sorted(each.table for each in copied))), rules
