"""How the tensors and files of two checkpoints differ. Chunks with the same id are not read."""

import dataclasses
import math
import stat
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from casckpt._base.display import Result
from casckpt._files.catalog import NamedTensor, catalog
from casckpt._files.scanning import labels
from casckpt._files.values import Array, cast, values
from casckpt._format.contents import INLINE_SIZE, Blob, Contents, Fetcher, File, Tensor
from casckpt._format.dtypes import ITEM_SIZES


@dataclass(repr=False)
class Change(Result):
    path: str
    status: str
    """`same`, `changed`, `added` or `removed`."""
    relative_change: float | None = None
    """The L2 norm of the difference over that of the first tensor, within the chunks that differ."""
    nan: int | None = None
    """In the second tensor's new chunks, like `inf`."""
    inf: int | None = None
    note: str | None = None
    """The change of dtype or shape, if any."""


@dataclass(repr=False)
class Difference(Result):
    tensors: list[Change]
    files: list[Change]


def _layout(entry: NamedTensor) -> object:
    pieces = [(piece.start, piece.shape, piece.blob.dtype) for piece in entry.tensor.pieces]
    return entry.tensor.dtype, entry.tensor.shape, pieces, entry.view and entry.view[1:]


def _stored(tensor: Tensor) -> list[bytes | None]:
    return [piece.blob.stored for piece in tensor.pieces]


def _some_chunks(blob: Blob, numbers: list[int]) -> Blob:
    chunks = list(blob.chunks())
    size = sum(chunks[number][2] for number in numbers)
    if size <= INLINE_SIZE:
        # So short a blob would be taken for its own bytes; the chunk before comes along.
        return _some_chunks(blob, [numbers[0] - 1, *numbers]) if chunks else blob
    return Blob(blob.name, blob.dtype, size, stored=b"".join(chunks[number][0] for number in numbers))


def _differing(old: NamedTensor, new: NamedTensor) -> list[tuple[NamedTensor, NamedTensor]]:
    """Pairs of parts, element for element, that hold all of the difference."""
    if _layout(old) != _layout(new) or new.view:
        return [(old, new)]

    def part(blob: Blob, numbers: list[int]) -> NamedTensor:
        blob = _some_chunks(blob, numbers)
        flat = Tensor.whole("", (blob.size // ITEM_SIZES[blob.dtype],), blob)
        return NamedTensor(new.name, dataclasses.replace(flat, dtype=new.tensor.dtype))

    pairs = []
    for first, second in zip(old.tensor.pieces, new.tensor.pieces, strict=True):
        if first.blob.stored != second.blob.stored:
            ids = enumerate(zip(first.blob.ids, second.blob.ids, strict=True))
            numbers = [number for number, (one, other) in ids if one != other]
            pairs.append((part(first.blob, numbers), part(second.blob, numbers)))
    return pairs


def _aligned(old: Iterator[Array], new: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    pending: Array = np.empty(0)
    for second in new:
        while second.size:
            pending = pending if pending.size else next(old)
            count = min(pending.size, second.size)
            yield pending[:count], second[:count]
            pending, second = pending[count:], second[count:]


def _wide(array: Array) -> Array:
    return cast(array, "complex128" if array.dtype.kind == "c" else "float64")


class _Tally:
    def __init__(self) -> None:
        self.nan = self.inf = 0
        self.moved = self.size = 0.0
        self.equal = True

    def count(self, wide: Array) -> None:
        self.nan += int(np.count_nonzero(np.isnan(wide)))
        self.inf += int(np.count_nonzero(np.isinf(wide)))

    def compare(self, old: Array, new: Array) -> None:
        self.equal = self.equal and old.dtype == new.dtype and old.tobytes() == new.tobytes()
        old, new = _wide(old), _wide(new)
        self.count(new)
        finite = np.isfinite(old) & np.isfinite(new)
        if not finite.all():
            old, new = old[finite], new[finite]
        with np.errstate(all="ignore"):
            self.moved = math.hypot(self.moved, np.linalg.norm(new - old))
            self.size = math.hypot(self.size, np.linalg.norm(old))

    @property
    def relative(self) -> float | None:
        ratio = self.moved / self.size if self.size else math.inf if self.moved else 0.0
        return ratio if math.isfinite(ratio) else None


def _kind(entry: NamedTensor) -> str:
    return f"{entry.tensor.dtype}{list(entry.shape)}"


def _tensor_changes(
    old: dict[str, NamedTensor], new: list[NamedTensor], fetchers: tuple[Fetcher, Fetcher]
) -> list[Change]:
    changes = []
    compared: list[tuple[Change, list[tuple[NamedTensor, NamedTensor]]]] = []
    counted: list[tuple[Change, NamedTensor]] = []
    for entry in new:
        before = old.pop(entry.path, None)
        changes.append(change := Change(entry.path, "changed" if before else "added"))
        if before and _kind(before) != _kind(entry):
            change.note = f"{_kind(before)} -> {_kind(entry)}"
        if before is None or before.shape != entry.shape:
            counted.append((change, entry))
        elif _layout(before) == _layout(entry) and _stored(before.tensor) == _stored(entry.tensor):
            change.status = "same"
        else:
            compared.append((change, _differing(before, entry)))

    firsts = values([pair[0] for _, pairs in compared for pair in pairs], fetchers[0])
    seconds = values([pair[1] for _, pairs in compared for pair in pairs] + [e for _, e in counted], fetchers[1])
    for change, pairs in compared:
        tally = _Tally()
        for _ in pairs:
            for first, second in _aligned(next(firsts), next(seconds)):
                tally.compare(first, second)
        if tally.equal and not change.note:
            change.status = "same"
        else:
            change.relative_change, change.nan, change.inf = tally.relative, tally.nan, tally.inf
    for change, _ in counted:
        tally = _Tally()
        for array in next(seconds):
            tally.count(_wide(array))
        change.nan, change.inf = tally.nan, tally.inf
    return changes + [Change(path, "removed") for path in old]


def _identity(file: File) -> object:
    rest = [(blob.size, blob.stored) for blob in file.rest]
    is_executable = bool(file.rest and file.mode & stat.S_IXUSR)
    return rest, is_executable, file.link, [(span.offset, _stored(span.tensor)) for span in file.spans]


def _file_changes(old: list[File], new: list[File]) -> list[Change]:
    before = {file.path: _identity(file) for file in old}
    changes = []
    for file in new:
        identity = before.pop(file.path, None)
        status = "added" if identity is None else "same" if identity == _identity(file) else "changed"
        changes.append(Change(file.path, status))
    return changes + [Change(path, "removed") for path in before]


def _renamed_files(old: Contents, new: Contents) -> dict[str, str]:
    """Pairs files whose names differ only in a number, such as the step's."""
    old_paths, new_paths = ({file.path for file in contents.files} for contents in (old, new))
    arrived = {label: path for path, label in labels(new_paths - old_paths).items()}
    return {path: arrived[label] for path, label in labels(old_paths - new_paths).items() if label in arrived}


def difference(old: Contents, new: Contents, fetchers: tuple[Fetcher, Fetcher]) -> Difference:
    renamed = _renamed_files(old, new)
    files = [dataclasses.replace(file, path=renamed.get(file.path, file.path)) for file in old.files]
    before = {entry.path: entry for entry in catalog(dataclasses.replace(old, files=files))}
    return Difference(_tensor_changes(before, catalog(new), fetchers), _file_changes(files, new.files))
