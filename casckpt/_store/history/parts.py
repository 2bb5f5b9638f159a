"""Steps that are spread over nodes which share no disk.

Each rank commits its chunks on its own node, as a step of a companion run. The first rank then commits the whole
manifest, marked `in_parts`, which holds on to no chunk. A remote only ever gets whole steps.
"""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import INLINE_SIZE, Blob, Contents, Piece, Tensor, Tree
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.names import MAX_RUN_NAME_BYTES, short_hash
from casckpt._format.precision import compact_meta
from casckpt._format.record import Record
from casckpt._store.history.checkpoints import CheckpointId, History
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import Writer, write


class LostPartError(DamagedError):
    """A step has chunks that are on none of the nodes, and not on the remote."""


def parts_run(run: str) -> str:
    name = f"{run}.parts"
    return name if len(name.encode(errors="surrogatepass")) <= MAX_RUN_NAME_BYTES else f"{short_hash(run, 16)}.parts"


def parts_in(repo: Repo, run: str) -> History:
    """As the last listing of the whole store showed them."""
    parts = History(parts_run(run))
    return parts.updated(repo) if parts.run in repo.headers else parts


def owners_in(contents: Contents) -> dict[Blob, Tensor]:
    return {piece.blob: tensor for tensor in contents.tensors() for piece in tensor.pieces}


def as_part(blobs: Iterable[Blob], owners: Mapping[Blob, Tensor]) -> Contents:
    """A list of flat arrays. Each says as much of its owner as the encoder goes by: how it was rounded."""
    arrays: list[Tree] = []
    for blob in blobs:
        if blob.size > INLINE_SIZE:
            owner, shape = owners.get(blob), (blob.size // ITEM_SIZES[blob.dtype],)
            dtype, meta = (owner.dtype, compact_meta(owner)) if owner else (blob.dtype, {})
            arrays.append(Tensor(dtype, shape, "numpy", [Piece((0,), shape, blob)], meta))
    return Contents(arrays)


def commit_part(writer: Writer, run: str, step: int, whole: CheckpointId, part: Contents) -> None:
    """`whole` is the step of `run` that it belongs to. A node holds one part for each of its ranks."""
    if blobs := part.blobs():
        sequence, author = whole
        variant = "p" + short_hash([blob.stored for blob in blobs])
        record = Record(parts_run(run), step, sequence, author, time.time(), seen_floor=sequence, variant=variant)
        record.only = ["*"]
        writer.commit(record, part)


def commit_in_parts(repo: Repo, record: Record, contents: Contents) -> None:
    """For a step that was saved elsewhere, and whose parts are on the nodes. It does nothing if the step is here."""
    here = History.listed(repo, record.run).with_id((record.sequence, record.author))
    if not here or all(copy.name.variant != record.variant for copy in here.copies):
        write(repo, lambda writer: writer.commit(replace(record, in_parts=True), contents, recount=False))


def is_mostly_held(repo: Repo, contents: Contents) -> bool:
    """Whether so little is missing that the store may as well have the step whole."""
    repo.refresh(manifests=False)
    repo.read_indexes()
    sizes = {chunk: size for blob in contents.blobs() for chunk, _, size in blob.chunks()}
    return sum(size for chunk, size in sizes.items() if not repo.index.held(chunk)) <= sum(sizes.values()) / 16


def chunks_held(repo: Repo, run: str, whole: CheckpointId) -> set[bytes]:
    """Those of one step's chunks that the parts in this store name."""
    held: set[bytes] = set()
    checkpoint = History.listed(repo, parts_run(run)).with_id(whole)
    for copy in checkpoint.copies if checkpoint else []:
        with suppress(NotFoundError, DamagedError):
            held.update(repo.chunk_ids(copy.name))
    return held
