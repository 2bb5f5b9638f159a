"""One rank's side of a push. Under rank 0's lease it sends a share of a step's blobs, or some of its tables.

A rank other than 0 lists no packs on the remote. Rank 0 names those that it may rely on.
"""

from collections.abc import Iterator
from typing import Any

from casckpt._base.errors import AccessError, CasckptError
from casckpt._distributed.group import Outcome
from casckpt._distributed.messages import indexes_of, parse_packs
from casckpt._distributed.shared_lease import guest_writer, sees_lease, serials_of
from casckpt._format.body import parse_body
from casckpt._format.names import writer_of
from casckpt._format.precision import round_blob
from casckpt._format.tables import parse_table_row, table_row
from casckpt._store.copy.difference import LocalBaseCache, send_contents
from casckpt._store.copy.tables import copy_table
from casckpt._store.history.parts import chunks_held, root_here
from casckpt._store.repo.bases import Bases, slots
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import read_table, read_table_body
from casckpt._store.repo.writer import WriteSession


class Sender:
    """Sends from this rank's store to one remote. Its methods are the answers to rank 0's questions."""

    def __init__(
        self, local: Repository, remote: Repository, keeps_everything: bool, local_bases: LocalBaseCache
    ) -> None:
        self.local, self.remote = local, remote
        self._local_bases = local_bases
        self._bases = Bases(keeps_everything, local_bases)
        self._serials: dict[str, Iterator[int]] = {}

    def held(self, run: str, sequence: int, author: str) -> bytes:
        """Returns the ids of the chunks that this node has of a step."""
        return b"".join(chunks_held(self.local, run, (sequence, author)))

    def tables(self, run: str, sequence: int, author: str) -> list[Any]:
        """Returns the rows that describe this node's tables of a step."""
        root = root_here(self.local, run, (sequence, author))
        return list(map(table_row, root.tables)) if root else []

    def table_bodies(self, rows: list[Any]) -> list[bytes]:
        """Returns those tables themselves."""
        return [read_table_body(self.local, parse_table_row(row)) for row in rows]

    def send_blobs(
        self, local: Repository, writer: WriteSession, body: bytes, roundings: list[str], previous: list[bytes]
    ) -> list[Any]:
        """Rounds and sends the blobs of `body`. Returns the type, size, chunks and flaws of each, as sent."""
        local.refresh(manifests=False)
        local.read_indexes()
        reader = ChunkReader([local])
        share = parse_body(body)
        to_round = ((blob, rounding) for blob, rounding in zip(share.blobs(), roundings, strict=True) if rounding)
        share = share.with_blobs({blob: round_blob(blob, to, reader.random_access(blob)) for blob, to in to_round})
        before = dict(zip(share.blobs(), previous, strict=True))
        self._bases.previous = {slot: before[blob] for slot, blob in slots(share)}
        share = send_contents(reader, writer, share, self._bases, pulling=False)
        writer.flush()
        self._bases.follow(share)
        return [(blob.dtype, blob.size, blob.stored, blob.flaws) for blob in share.blobs()]

    def send_tables(
        self, local: Repository, writer: WriteSession, jobs: list[Any], precision: dict[str, str]
    ) -> list[Any]:
        """Sends tables, and returns them as sent. Each job has one, and the remote's last of the same rank."""
        local.refresh(manifests=False)
        copied = []
        for row, previous in jobs:
            table, last = parse_table_row(row), previous and parse_table_row(previous)
            copied.append(copy_table(local, table, read_table(local, table), last, writer, precision, self._bases))
        return [[table_row(table), rules] for table, rules in copied]

    def send_as_guest(self, method: str, rank: int, ranks: int, lease: str, packs: list[str], *share: Any) -> list[Any]:
        """Calls `send_blobs` or `send_tables` under rank 0's lease, relying only on the `packs` that it has named.

        Returns the packs that it has put, what rank 0's backend needs to commit them, and the outcome.
        """
        remote = self.remote
        # A lease in a transaction is in sight of nobody else.
        if not remote.backend.has_transactions and not sees_lease(remote, lease):
            raise AccessError(f"{remote.url} here is not the place that the first rank pushes to; give all the same")
        remote.assume_packs(parse_packs(packs))
        remote.read_indexes()
        if lease not in self._serials:  # Under one lease they go on counting, as no name may be used twice.
            self._serials = {lease: serials_of(rank, ranks)}
        before = set(remote.index.packs)
        with remote.backend.uploading_for_another() as uploads:
            try:
                with guest_writer(remote, lease, self._serials[lease]) as writer:
                    outcome = Outcome(getattr(self, method)(self.local, writer, *share))
                self._local_bases.keep_only(self._bases)
            except CasckptError as error:
                outcome = Outcome.of_error(error, rank)
        # Also after a failure: the packs that did arrive are worth keeping.
        new = [pack_id for pack_id in remote.index.read.keys() - before if writer_of(pack_id) == lease]
        put = indexes_of(remote, new) if method == "send_blobs" else [remote.index.packs[key].path for key in new]
        return [put, uploads, outcome]
