"""Keeps a store no larger than plain files, where a chain has outlived the steps of its bases."""

from contextlib import suppress
from itertools import accumulate

from casckpt._base.errors import NoSpaceError, NotFoundError
from casckpt._store.gc.liveness import Liveness
from casckpt._store.repo.bases import ChunkPosition, stored_places
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.transfer import make_standalone
from casckpt._store.repo.writer import write

SPARE_ROOM = 1 << 20
"""The bytes that rewriting leaves free on a disk."""


def _costly_deltas(repo: Repository, liveness: Liveness) -> set[bytes]:
    """Returns the chunks that, with the bases that nothing else needs, outweigh their plain bytes."""
    costly = set()
    for chains in liveness.chains_on_lone_bases():
        ends = {chain[-1] for chain in chains}
        bases = {link for chain in chains for link in chain if link.id not in liveness.reference_counts}
        if sum(link.length for link in ends | bases) > sum(end.size for end in ends):
            readable = [chain for chain in chains if not any(link.pack.id in repo.index.pending for link in chain)]
            # The others may go through these, and cost little from then on.
            costly |= {chain[-1].id for chain in readable if ends.isdisjoint(chain[:-1])}
    return costly


def reencode_costly_deltas(repo: Repository, liveness: Liveness) -> bool:
    """Stores such chunks standalone, which leaves their deltas and bases dead. Returns whether it stored any."""
    if not (deltas := _costly_deltas(repo, liveness)):
        return False
    wanted: dict[bytes, ChunkPosition] = {}
    # Newest first, and only until each is found: a manifest is read just for the dtypes.
    for name in sorted(repo.manifests.values(), reverse=True):
        if len(wanted) < len(deltas) and any(c in deltas and c not in wanted for c in liveness.chunks_of(name)):
            with suppress(NotFoundError):
                found = stored_places(repo.contents(name))
                wanted |= {chunk: need for chunk, need in found.items() if chunk in deltas}
    if (room := repo.backend.free_bytes()) is not None:
        totals = accumulate(place.size for place in wanted.values())
        wanted = {
            chunk: wanted[chunk] for chunk, total in zip(wanted, totals, strict=True) if total < room - SPARE_ROOM
        }
    if not wanted:
        return False
    try:
        unreadable = write(repo, lambda writer: make_standalone(ChunkReader([repo]), writer, wanted))
    except NoSpaceError:  # What did fit is put to use by the next collection.
        return False
    return len(unreadable) < len(wanted)
