"""A stored step as entries of a trainer's folder, and whether those on disk are the same."""

import dataclasses
from typing import NamedTuple

import numpy as np

from casckpt._files import Scan
from casckpt._files.scanning import cut_like
from casckpt._files.trainers import TRAINER_STATE
from casckpt._files.values import cast
from casckpt._format.contents import Blob, Buffer, Contents, File, LiveBlob
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype
from casckpt._format.precision import COMPACT, compact_blobs, parse_compact, rounded
from casckpt._format.record import Record
from casckpt._store.history.checkpoints import Copy
from casckpt._store.repo import chunks
from casckpt._store.repo.reader import ChunkReader
from casckpt._watch.entries import Entry


class Stored(NamedTuple):
    """A step, with the means to read it."""

    record: Record
    contents: Contents
    reader: ChunkReader
    url: str

    @classmethod
    def of(cls, copy: Copy) -> "Stored":
        return cls(copy.repo.record(copy.name), copy.repo.contents(copy.name), ChunkReader([copy]), copy.repo.url)

    @property
    def files(self) -> list[File]:
        """Relative to the trainer's folder. Empty where the step was saved otherwise, and does not tell its name."""
        contents = self.contents
        # `FolderRun` alone saves an empty tree without the random number generators.
        if contents.tree == {} and contents.rng is None:
            return contents.files
        if any(file.path == TRAINER_STATE for file in contents.files):
            name = f"checkpoint-{self.record.step}"
            return [dataclasses.replace(file, path=f"{name}/{file.path}") for file in contents.files]
        return contents.files if contents.tree is None and len(contents.files) == 1 else []

    def files_of(self, name: str) -> list[File]:
        return [file for file in self.files if file.path.partition("/")[0] == name]

    def has(self, entry: Entry) -> bool:
        """Whether each file that is in the entry now has the same bytes here. The entry may have lost some."""
        own = {file.path: file for file in self.files_of(entry.name)}
        if not own or not isinstance(scanned := entry.scanned, Scan):
            return False
        is_same = all(file.path in own and _is_same(file, own[file.path]) for file in scanned.files if file.rest)
        scanned.check_unchanged()
        return is_same

    def read_back(self, name: str) -> None:
        """Raises unless all of that entry decodes, and passes its hashes."""
        for _ in self.reader.stream(Contents(files=self.files_of(name)).blobs()):
            pass


def _is_same(scanned: File[LiveBlob], stored: File) -> bool:
    if [span.offset for span in scanned.spans] != [span.offset for span in stored.spans] or scanned.size != stored.size:
        return False
    new, old = (Contents(files=[file]) for file in (cut_like(scanned, stored), stored))
    if not compact_blobs(old):
        return all(map(_is_same_blob, new.blobs(), old.blobs()))
    # Either it is the original, which rounds to what is stored, or it was restored. Then its moments are rounded
    # already, and its other bytes differ from the stored ones in their checksums.
    as_saved = rounded(new, parse_compact(COMPACT), is_part=True)
    tensors = ([span.tensor.pieces[0].blob for span in file.spans] for file in (scanned, stored))
    return all(map(_is_same_blob, as_saved.blobs(), old.blobs())) or all(map(_is_same_blob, *tensors))


def _is_same_blob(new: LiveBlob, old: Blob) -> bool:
    """`old` may be in a narrower type."""
    ratio = ITEM_SIZES[new.dtype] // ITEM_SIZES[old.dtype]

    def read(offset: int, size: int) -> Buffer:
        values = np.frombuffer(new.read(offset * ratio, size * ratio), numpy_dtype(new.dtype))
        return cast(values, old.dtype).view(np.uint8).data

    if new.size != old.size * ratio or (new.dtype != old.dtype and old.dtype != "bfloat16"):
        return False
    if not old.ids:
        return bytes(read(0, old.size)) == old.stored
    return all(chunks.chunk_id(read(offset, size)) == wanted for wanted, offset, size in old.chunks())
