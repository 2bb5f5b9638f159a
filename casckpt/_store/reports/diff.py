"""How the configs, metrics, tensors and files of two checkpoints differ. Chunks with the same id are not read."""

import dataclasses
import math
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from casckpt._base.display import Result
from casckpt._files.catalog import NamedTensor, catalog
from casckpt._files.scanning import labels
from casckpt._files.values import Array, cast, values
from casckpt._format.contents import INLINE_SIZE, Blob, Contents, Fetcher, File, Tensor
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.loading import open_step
from casckpt._store.repo.cache import ChunkCache
from casckpt._store.reports.configs import differing, fields_of


@dataclass(repr=False)
class Change(Result):
    """How one tensor or file differs between two steps."""

    path: str
    status: str
    """`same`, `changed`, `added` or `removed`."""
    relative_change: float | None = None
    """The L2 norm of the difference over that of the first tensor, within the chunks that differ."""
    nan: int | None = None
    """In the second tensor's new chunks, like `inf`."""
    inf: int | None = None
    note: str | None = None
    """The change of dtype or shape, and the path that it had in another file, if any."""


@dataclass(repr=False)
class ValueChange(Result):
    """A config field or a metric that differs, with its value in each step."""

    path: str
    status: str
    """`changed`, `added` or `removed`."""
    a: Any
    b: Any


@dataclass(repr=False)
class Difference(Result):
    """All that differs between two steps. The tensors and files that are the same are listed too."""

    tensors: list[Change]
    files: list[Change]
    config: list[ValueChange]
    metrics: list[ValueChange]


def _layout(entry: NamedTensor) -> object:
    """Returns what has to be equal for two tensors' chunks to be compared one by one."""
    pieces = [(piece.start, piece.shape, piece.blob.dtype) for piece in entry.tensor.pieces]
    return entry.tensor.dtype, entry.tensor.shape, pieces, entry.view and entry.view[1:]


def _stored(tensor: Tensor) -> list[bytes | None]:
    return [piece.blob.stored for piece in tensor.pieces]


def _some_chunks(blob: Blob, numbers: list[int]) -> Blob:
    """Returns a blob of only these chunks."""
    chunks = list(blob.chunks())
    size = sum(chunks[number][2] for number in numbers)
    if size <= INLINE_SIZE:
        # So short a blob would be taken for its own bytes; the chunk before comes along.
        return _some_chunks(blob, [numbers[0] - 1, *numbers]) if chunks else blob
    return Blob(blob.name, blob.dtype, size, stored=b"".join(chunks[number][0] for number in numbers))


def _differing(old: NamedTensor, new: NamedTensor) -> list[tuple[NamedTensor, NamedTensor]]:
    """Returns pairs of parts that match element for element, and hold all of the difference."""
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
    """Cuts two streams of arrays into pairs of equal length."""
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
    """Adds up, part by part, how far a tensor has moved, and its NaN and inf."""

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


def _name_below_top(entry: NamedTensor) -> str:
    """Returns the name that a tensor of a state would have in a file of weights."""
    return entry.name.removeprefix(f"{entry.top}.")


def _only_ones(entries: Iterable[NamedTensor], key: Callable[[NamedTensor], str]) -> dict[str, NamedTensor]:
    """Returns the entries that share their key with no other, by that key."""
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return {name: group[0] for name, group in groups.items() if len(group) == 1}


def _earlier_versions(old: list[NamedTensor], new: list[NamedTensor]) -> dict[NamedTensor, NamedTensor]:
    """Pairs the tensors by their paths, and then across files by their names, where only one fits."""
    by_path = {entry.path: entry for entry in old}
    pairs = {entry: by_path[entry.path] for entry in new if entry.path in by_path}
    for key in (attrgetter("name"), _name_below_top):
        taken = set(pairs.values())
        spare = _only_ones((entry for entry in old if entry not in taken), key)
        for name, entry in _only_ones((entry for entry in new if entry not in pairs), key).items():
            if name in spare and spare[name].file != entry.file:
                pairs[entry] = spare[name]
    return pairs


def _tensor_changes(old: list[NamedTensor], new: list[NamedTensor], fetchers: tuple[Fetcher, Fetcher]) -> list[Change]:
    """Compares the tensors. It first works out all that has to be read, and then reads each step in one stream."""
    earlier = _earlier_versions(old, new)
    changes = []
    compared: list[tuple[Change, list[tuple[NamedTensor, NamedTensor]]]] = []
    counted: list[tuple[Change, NamedTensor]] = []
    for entry in new:
        before = earlier.get(entry)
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
    for change, entry in zip(changes, new, strict=True):
        if entry in earlier and earlier[entry].path != entry.path:
            change.note = ", ".join(filter(None, [change.note, f"was {earlier[entry].path}"]))
    paired = set(earlier.values())
    return changes + [Change(entry.path, "removed") for entry in old if entry not in paired]


def _identity(file: File) -> object:
    """Returns what is equal for two files exactly if their contents are."""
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


def _value_changes(old: dict[str, Any], new: dict[str, Any]) -> list[ValueChange]:
    return [
        ValueChange(
            key, "added" if key not in old else "changed" if key in new else "removed", old.get(key), new.get(key)
        )
        for key in differing([old, new])
    ]


def compare_steps(a: Checkpoint, b: Checkpoint, cache: ChunkCache | None) -> Difference:
    """Returns how `b` differs from `a`."""
    _, old, old_reader = open_step(a, cache)
    _, new, new_reader = open_step(b, cache)
    renamed = _renamed_files(old, new)
    files = [dataclasses.replace(file, path=renamed.get(file.path, file.path)) for file in old.files]
    return Difference(
        _tensor_changes(catalog(dataclasses.replace(old, files=files)), catalog(new), (old_reader, new_reader)),
        _file_changes(files, new.files),
        _value_changes(fields_of(old.config), fields_of(new.config)),
        _value_changes(a.metrics, b.metrics),
    )
