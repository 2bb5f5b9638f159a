"""A save without shards. Rank 0's store gets the whole step: the others name their chunks, and send those it lacks.

Other nodes also keep a share of the replicated state, so that their ranks can help to push it.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from casckpt._base.errors import CasckptError
from casckpt._codec.finiteness import flaws_in
from casckpt._distributed.group import Group
from casckpt._distributed.save import Merge, SaveLayout, StoredStep
from casckpt._distributed.topology import RankTopology
from casckpt._format.body import parse_body, seal_body
from casckpt._format.contents import CHUNK_SIZE, INLINE_SIZE, Blob, Buffer, Contents, LiveBlob
from casckpt._format.merge import merge_ranks
from casckpt._format.record import Record
from casckpt._state.replicas import without_replicas
from casckpt._store.history.commit import Draft
from casckpt._store.history.parts import commit_in_parts, parse_record_row, record_row
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WriteSession, write

_SENT_AT_A_TIME = 128 << 20


class GatheredSave(SaveLayout):
    def __init__(
        self,
        group: Group,
        repo: Repository,
        draft: Draft,
        bases: Bases,
        merge: Merge | None,
        topologies: Sequence[RankTopology],
    ) -> None:
        super().__init__(group, repo, draft, bases, merge)
        self._topologies = topologies
        self._helping_nodes: set[int] = set()

    def store(self, writer: WriteSession) -> StoredStep:
        writer.repo.read_indexes()
        own = self.draft.store(self.bases, writer)
        _, *answers = self.group.gather(None)
        theirs = [parse_body(body, one_rank=True) for body, _ in answers]
        self._helping_nodes = {self._topologies[rank].node for rank, (_, helps) in enumerate(answers, 1) if helps}
        contents = self._fetch_lacking(writer, (self.merge or merge_ranks)([own, *theirs]), theirs)
        self.group.gather(None)  # No rank's files have changed.
        return StoredStep(contents, contents, contents)

    def commit_on_other_nodes(self, record: Record, stored: StoredStep) -> None:
        manifest = [record_row(record), seal_body(stored.contents)] if self._helping_nodes else None
        told = (each.leads_another_node and each.node in self._helping_nodes for each in self._topologies)
        self.group.scatter([manifest if is_told else None for is_told in told])

    def contribute(self) -> Contents:
        draft, group = self.draft, self.group
        live = without_replicas(draft.rounded).blobs()
        hashed = map(_hashed, live) if draft.reads_devices else self.repo.workers.map(_hashed, live)
        contents = draft.rounded.with_blobs(dict(zip(live, hashed, strict=True)))
        own, with_share = without_replicas(contents), self._store_share(contents)
        group.gather([seal_body(own), bool(with_share)])
        while (numbers := group.scatter([])) is not None:
            group.gather([_chunks_of(live[number]) for number in numbers])
        draft.check_files()
        group.gather(None)
        if manifest := group.scatter([]):
            with suppress(CasckptError):  # Rank 0 has all of it too, so the push is only slower.
                commit_in_parts(self.repo, parse_record_row(manifest[0]), parse_body(manifest[1]))
        return with_share or own

    def _store_share(self, contents: Contents) -> Contents | None:
        """Stores the blobs that are still live, which are this rank's share of the replicas."""

        def work(writer: WriteSession) -> Contents:
            writer.repo.read_indexes()
            options = {"is_snapshot": self.draft.is_snapshot, "reads_devices": self.draft.reads_devices}
            return store_blobs(writer, contents, self.bases, **options)

        if contents.live_blobs():
            with suppress(CasckptError):  # As above.
                return write(self.repo, work)
        return None

    def _fetch_lacking(self, writer: WriteSession, merged: Contents, theirs: list[Contents]) -> Contents:
        """Stores the other ranks' blobs that `merged` needs and the store lacks."""
        owners = {blob: (rank, at) for rank, one in enumerate(theirs, 1) for at, blob in enumerate(one.blobs())}
        writer.flush()
        lacking = (
            blob
            for blob in merged.blobs()
            if blob in owners and not all(chunks.can_rely_on(writer.repo, chunk) for chunk in blob.ids)
        )
        for batch in chunks.batched(lacking, lambda blob: blob.size, _SENT_AT_A_TIME):
            by_rank: list[list[Blob]] = [[] for _ in range(self.group.size)]
            for blob in batch:
                by_rank[owners[blob][0]].append(blob)
            self.group.scatter([[owners[blob][1] for blob in blobs] for blobs in by_rank])
            received = {
                blob: LiveBlob(blob.name, blob.dtype, blob.size, partial(_chunk_at, data))
                for blobs, sent in zip(by_rank, self.group.gather([]), strict=True)
                for blob, data in zip(blobs, sent, strict=True)
            }
            merged = store_blobs(writer, merged.with_blobs(received), self.bases)
            writer.flush()
        self.group.broadcast(None)
        return merged


def _chunks_of(blob: LiveBlob) -> list[Buffer]:
    return [blob.read(offset, min(CHUNK_SIZE, blob.size - offset)) for offset in range(0, blob.size, CHUNK_SIZE)]


def _hashed(blob: LiveBlob) -> Blob:
    """Returns the blob as it would be stored."""
    digest, digests, flaws = bytes if blob.size <= INLINE_SIZE else chunks.chunk_id, [], 0
    for offset in range(0, blob.size, CHUNK_SIZE):
        plain = blob.read(offset, min(CHUNK_SIZE, blob.size - offset))
        digests.append(digest(plain))
        flaws |= flaws_in(plain, blob.dtype)
    return Blob(blob.name, blob.dtype, blob.size, stored=b"".join(digests), flaws=flaws)


def _chunk_at(data: list[bytes], offset: int, size: int) -> Buffer:
    return data[offset // CHUNK_SIZE]
