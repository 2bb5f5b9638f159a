"""One save, from top to bottom. A `SaveLayout` says where each rank's bytes go."""

from collections.abc import Callable
from typing import NamedTuple

from casckpt._base.errors import NoSpaceError
from casckpt._distributed.group import Group
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._format.tables import Root
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WRITE_ATTEMPTS, LeaseRevokedError, WriteSession, write_session

Merge = Callable[[list[Contents]], Contents]
"""Joins what the ranks have stored, in their order."""


class StoredStep(NamedTuple):
    """What rank 0 knows once all the chunks are stored."""

    own: Contents
    """What its next save can build on."""
    contents: Contents
    """The whole step, or for one with tables enough of it to judge its health."""
    body: Contents | Root
    """For its manifest."""


class SaveLayout:
    """This one is for a process that works alone. `gathered_save.py` and `sharded_save.py` have those for ranks."""

    def __init__(self, group: Group, repo: Repository, draft: Draft, bases: Bases, merge: Merge | None) -> None:
        self.group, self.repo, self.draft, self.bases, self.merge = group, repo, draft, bases, merge
        self.sequence = 0
        """That of the step, if this rank has a part of it that is nowhere else."""

    def store(self, writer: WriteSession) -> StoredStep:
        """On rank 0: stores its own chunks, and learns what the other ranks have stored."""
        writer.repo.read_indexes()
        contents = self.draft.store(self.bases, writer)
        contents = self.merge([contents]) if self.merge else contents
        return StoredStep(contents, contents, contents)

    def commit_on_other_nodes(self, record: Record, stored: StoredStep) -> None:
        """On rank 0, before its own commit: has each other node commit the step, to hold on to its chunks."""

    def contribute(self) -> Contents:
        """On any other rank: its side of both. Returns what its next save can build on."""
        raise NotImplementedError


def save_step(layout: SaveLayout, lineage: Lineage | None) -> Contents:
    """Collective. Stores the draft as the next step, and returns what this rank's next save can build on.

    Only rank 0 has a `lineage`. If a collector has taken any rank for dead, all start again.
    """
    for attempts_left in reversed(range(WRITE_ATTEMPTS)):
        try:
            with layout.group.barrier():
                return _lead(layout, lineage) if lineage else layout.contribute()
        except LeaseRevokedError:
            if not attempts_left:
                raise
        except NoSpaceError as error:
            raise lineage.explain_lack_of_space(error, layout.draft) if lineage else error from None
    raise AssertionError


def _lead(layout: SaveLayout, lineage: Lineage) -> Contents:
    repo, draft = layout.repo, layout.draft
    record = lineage.next_record(repo, draft)
    with write_session(repo) as writer:
        stored = layout.store(writer)
        record = lineage.examined(record, draft, stored.contents)
        layout.commit_on_other_nodes(record, stored)
        record = lineage.commit_record(writer, record, stored.body)
        writer.finish()
    lineage.advance(record, draft, repo.url)
    return stored.own
