"""The files of an export, in each format."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from casckpt._base import system
from casckpt._base.display import Result
from casckpt._base.errors import UsageError, warn
from casckpt._files import naming
from casckpt._files.catalog import Entry, catalog
from casckpt._files.export import adapters, torch_file
from casckpt._files.export.average import Average, Term
from casckpt._files.export.names import choose, companions, is_mixed, unread_files, weights_name
from casckpt._files.formats import dcp, safetensors
from casckpt._files.restoring import write_files
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._files.stored import RandomFetcher
from casckpt._files.values import Array, cast, values
from casckpt._format.contents import Contents, Fetcher, File, Tree, map_tensors
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, parse_float_dtype
from casckpt._format.selection import Patterns, Selection

FORMATS = ("safetensors", "peft", "torch")
_LARGEST_CONFIG = 16 << 20

SaveWithTorch = Callable[[Tree, Fetcher, Path], None]


class Source(NamedTuple):
    """A step to export, and what messages call it."""

    label: str
    contents: Contents
    reader: RandomFetcher


@dataclass(repr=False)
class Exported(Result):
    files: list[str]
    tensors: int
    tensor_size: int
    overflows: dict[str, int] = field(default_factory=dict)
    """For each tensor, how many finite values the cast made infinite or NaN."""


class Choice:
    """What to export, checked before any store is asked."""

    def __init__(self, only: Patterns | None, dtype: object, format: str, shard_size: float = math.inf) -> None:
        self.only = None if only is None else list(map(str, Selection(only).patterns))
        self.dtype = None if dtype is None else parse_float_dtype(dtype)
        self.format, self.shard_size = str(format).strip().lower(), shard_size
        if self.format not in FORMATS:
            raise UsageError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")


class Export(ABC):
    result: Exported
    rival: str
    """An earlier export of another form may have left this file, which a loader could prefer."""

    def __init__(self, fetcher: Fetcher, choice: Choice, beside: list[File]) -> None:
        self._fetcher, self._float, self._beside = fetcher, choice.dtype, beside
        self._written: dict[str, object] = {}
        """JSON files that are made here."""

    @abstractmethod
    def _write_weights(self, folder: Path) -> Iterator[str]: ...

    @abstractmethod
    def _tensors(self) -> dict[str, Entry]: ...

    @abstractmethod
    def _take_means(self, average: Average) -> None: ...

    def average_with(self, others: Sequence["Export"], labels: Sequence[str]) -> None:
        """From now on its floats are the means over it and `others`, which were planned alike."""
        jobs = zip(labels, [self, *others], strict=True)
        self._fetcher = Average([Term(label, job._tensors(), job._fetcher) for label, job in jobs], self._cast)
        self._take_means(self._fetcher)

    def write(self, folder: Path) -> Iterator[str]:
        """Writes the files, and yields each one's name once it is whole."""
        self.result.overflows.clear()
        yield from self._write_weights(folder)
        for name, value in self._written.items():
            _write_json(folder / name, value)
            yield name
        write_files(self._beside, self._fetcher, folder)
        for file in self._beside:
            if self._float and file.path == "config.json" and file.size <= _LARGEST_CONFIG:
                _set_dtype(folder / file.path, self._float)
            yield file.path

    def _cast(self, name: str, array: Array, dtype: str) -> Array:
        converted = cast(array, dtype)
        if converted is not array:
            with np.errstate(all="ignore"):
                lost = int(np.count_nonzero(np.isfinite(array) & ~np.isfinite(converted)))
            if lost:
                self.result.overflows[name] = self.result.overflows.get(name, 0) + lost
        return converted

    def warn_of_overflows(self) -> None:
        if overflows := self.result.overflows:
            warn(
                f"{sum(overflows.values()):,} values overflow {self._float}, first in "
                f"{next(iter(overflows))!r}, and were written as inf or NaN; export with a wider type"
            )

    def refuse_rival(self, exists: Callable[[str], bool], place: object) -> None:
        if self.rival and exists(self.rival):
            raise UsageError(
                f"{str(place)!r} has {self.rival}, which a loader could take in place of the new weights; "
                "remove it, or choose another place"
            )


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _set_dtype(config: Path, dtype: str) -> None:
    """Transformers loads a model in the type that its config names, and each part in that of the part's config."""

    def updated(fields: dict[str, object]) -> dict[str, object]:
        return fields | {key: dtype for key in ("dtype", "torch_dtype") if str(fields.get(key)) in FLOATS}

    # It cannot build a model in an 8-bit type, so there the config stays.
    if ITEM_SIZES[dtype] > 1:
        with suppress(ValueError, RecursionError):
            _write_json(config, json.loads(config.read_bytes(), object_hook=updated))


class _TorchExport(Export):
    def __init__(self, contents: Contents, fetcher: Fetcher, choice: Choice, name: str, save: SaveWithTorch) -> None:
        tree = torch_file.chosen(contents, choice.only)
        is_model = not name and torch_file.is_state_dict(tree)
        super().__init__(fetcher, choice, companions(contents, []) if is_model else [])
        self._tree, self._save = torch_file.for_torch(tree, choice.dtype), save
        self._entries = list(zip(catalog(Contents(tree)), catalog(Contents(self._tree)), strict=True))
        self.rival = "model.safetensors" if is_model else ""
        name = name or ("pytorch_model.bin" if is_model else "checkpoint.pt")
        size = sum(entry.nbytes for _, entry in self._entries)
        self.result = Exported([name, *(file.path for file in self._beside)], len(self._entries), size)

    def _tensors(self) -> dict[str, Entry]:
        return {entry.name: entry for entry, _ in self._entries if not entry.tensor.is_column}

    def _take_means(self, average: Average) -> None:
        cast_to = {entry.name: new.tensor for entry, new in self._entries}
        means = {cast_to[name]: average.mean(name, cast_to[name].dtype) for name in average.names}
        self._tree = map_tensors(self._tree, lambda _, tensor: means.get(tensor, tensor))
        self._entries = [(entry, new) for entry, new in self._entries if new.tensor not in means]

    def _write_weights(self, folder: Path) -> Iterator[str]:
        changed = {entry: new.tensor.dtype for entry, new in self._entries if new.tensor.dtype != entry.tensor.dtype}
        for (entry, dtype), arrays in zip(changed.items(), values(list(changed), self._fetcher), strict=True):
            for array in arrays:
                self._cast(entry.name, array, dtype)
        with np.errstate(all="ignore"):
            self._save(self._tree, self._fetcher, folder / self.result.files[0])
        yield self.result.files[0]


class _SafetensorsExport(Export):
    """A tied tensor is written under each of its names, so that a loader need not know of the tie."""

    def __init__(self, contents: Contents, fetcher: Fetcher, choice: Choice, only: list[str] | None) -> None:
        self._entries = choose(contents, only)
        super().__init__(fetcher, choice, companions(contents, list(self._entries.values())))
        if choice.format == "peft":
            self._take_adapter(contents)
        for name, entry in self._entries.items():
            if self._dtype(entry) not in safetensors.CODES:
                raise UsageError(
                    f"safetensors cannot hold {name!r} as {self._dtype(entry)}; "
                    "leave it out (--only), or choose another type (--dtype)"
                )
        entries = list(self._entries.values())
        if only is None and self._beside and is_mixed(entries):
            warn("every tensor is exported; for a folder that from_pretrained loads, add --only model")
        base = "adapter_model" if choice.format == "peft" else weights_name(entries)
        single, index = f"{base}.safetensors", f"{base}.safetensors.index.json"
        shards, size = (
            self._cut(math.inf if choice.format == "peft" else choice.shard_size),
            sum(map(self._size, entries)),
        )
        self._shards, self.rival = {single: shards[0]}, index
        if len(shards) > 1:
            self._shards = {
                f"{base}-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)
            }
            weight_map = {name: shard for shard, names in self._shards.items() for name in names}
            self._written[index], self.rival = {"metadata": {"total_size": size}, "weight_map": weight_map}, single
        self.result = Exported(
            [*self._shards, *self._written, *(file.path for file in self._beside)], len(entries), size
        )

    def _take_adapter(self, contents: Contents) -> None:
        adapter = adapters.the_adapter(self._entries)
        attached = next((file.rest for file in self._beside if file.path == adapters.CONFIG), None)
        if attached:
            config = adapters.parse_config(b"".join(self._fetcher.stream([attached])))
        else:
            config = self._written[adapters.CONFIG] = adapters.saved_config(contents, adapter)
        self._entries = adapters.adapter_entries(self._entries, adapter, config)
        # Beside a config.json, Transformers would take the folder for a whole model.
        self._beside = [file for file in self._beside if file.path != "config.json"]

    def _tensors(self) -> dict[str, Entry]:
        return dict(self._entries)

    def _take_means(self, average: Average) -> None:
        for name in average.names:
            self._entries[name] = Entry(name, average.mean(name, self._dtype(self._entries[name])))

    def _dtype(self, entry: Entry) -> str:
        return self._float if self._float and entry.tensor.dtype in FLOATS else entry.tensor.dtype

    def _size(self, entry: Entry) -> int:
        return math.prod(entry.shape) * ITEM_SIZES[self._dtype(entry)]

    def _cut(self, shard_size: float) -> list[list[str]]:
        shards: list[list[str]] = [[]]
        filled = 0
        for name, entry in self._entries.items():
            if shards[-1] and filled + self._size(entry) > shard_size:
                shards.append([])
                filled = 0
            shards[-1].append(name)
            filled += self._size(entry)
        return shards

    def _write_shard(self, path: Path, names: list[str]) -> None:
        # Widest first, so that each tensor is aligned for a reader that maps the file.
        names = sorted(names, key=lambda name: -ITEM_SIZES[self._dtype(self._entries[name])])
        entries = [self._entries[name] for name in names]
        dtypes = [self._dtype(entry) for entry in entries]
        with open(path, "xb") as file:
            shapes = (entry.shape for entry in entries)
            file.write(safetensors.header(zip(names, dtypes, shapes, strict=True)))
            for name, dtype, arrays in zip(names, dtypes, values(entries, self._fetcher), strict=True):
                for array in arrays:
                    file.write(self._cast(name, array, dtype).view(np.uint8).data)
            file.flush()
            system.sync_file(file.fileno())

    def _write_weights(self, folder: Path) -> Iterator[str]:
        for shard, names in self._shards.items():
            self._write_shard(folder / shard, names)
            yield shard


def plan_export(
    contents: Contents, reader: RandomFetcher, choice: Choice, save: SaveWithTorch, file_name: str = ""
) -> Export:
    """`file_name` is for the torch format, where the user has named the file itself."""
    fetcher: Fetcher = reader
    only, is_files = choice.only, holds_only_files(contents)
    if is_files and only in (None, ["model"]):
        contents = replace(contents, files=naming.checkpoint_among(contents.files))
    if is_files and (choice.format == "torch" or any(file.path.endswith(dcp.SUFFIX) for file in contents.files)):
        state, fetcher = state_in_files(contents, reader)
        contents = replace(state, files=[file for file in contents.files if naming.is_companion(file.path)])
    if choice.format == "torch":
        return _TorchExport(contents, fetcher, choice, file_name, save)
    paths = {file.path for file in contents.files}
    if only is None and is_files and "trainer_state.json" in paths and any(map(naming.is_weight_file, paths)):
        only = ["model"]
    export = _SafetensorsExport(contents, fetcher, choice, only)
    if only is None and (unread := unread_files(contents)):
        warn(f"left out, as casckpt cannot read them: {', '.join(map(repr, unread[:12]))}. `restore` gives the files")
    return export
