"""Keeps a store no larger than plain files, where a delta has outlived the step of its base."""

from contextlib import suppress

from casckpt._base.errors import NoSpaceError, NotFoundError
from casckpt._store.gc.liveness import Liveness
from casckpt._store.repo.encoding import widenings
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.transfer import Wanted, transfer, wanted_chunks
from casckpt._store.repo.writer import write

SPARE_ROOM = 1 << 20
"""Bytes that rewriting leaves free on a disk."""


def costly_deltas(repo: Repo, liveness: Liveness) -> set[bytes]:
    """The deltas that, with a base that nothing else needs, outweigh their plain bytes."""
    return {
        delta.id
        for base, deltas in liveness.lone_bases().items()
        if base.length + sum(delta.length for delta in deltas) > sum(delta.size for delta in deltas)
        for delta in deltas
        if delta.pack.id not in repo.pending_packs
    }


def reencode(repo: Repo, liveness: Liveness, deltas: set[bytes]) -> bool:
    """Stores them standalone, which leaves them and their bases dead. Returns whether it stored any."""
    if not deltas:
        return False
    wanted: dict[bytes, Wanted] = {}
    # Newest first, and only until each is found: a manifest is read just for the dtypes.
    for name in sorted(repo.manifests.values(), reverse=True):
        if len(wanted) < len(deltas) and any(c in deltas and c not in wanted for c in liveness.chunks_of(name)):
            with suppress(NotFoundError):
                contents = repo.contents(name)
                found = wanted_chunks(contents.blobs(), widenings(contents))
                wanted |= {chunk: need for chunk, need in found.items() if chunk in deltas}
    if (room := repo.backend.free_bytes()) is not None:
        room -= SPARE_ROOM
        wanted = {chunk: need for chunk, need in wanted.items() if (room := room - need.size) > 0}
    with suppress(NoSpaceError):  # What did fit is put to use by the next collection.
        if wanted:
            return len(write(repo, lambda writer: transfer(Reader(repo), writer, wanted, None))) < len(wanted)
    return False
