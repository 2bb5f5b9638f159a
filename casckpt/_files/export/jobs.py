"""The files of an export, in each format."""

import json
import math
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from casckpt._base import system
from casckpt._base.display import Result
from casckpt._base.errors import UsageError
from casckpt._files import naming
from casckpt._files.catalog import NamedTensor, catalog
from casckpt._files.export import adapters, modules, torch_file
from casckpt._files.export.average import Average, Term
from casckpt._files.export.casting import may_overflow, narrow, require_in_range
from casckpt._files.export.names import choose, companions, is_mixed, unread_files, weights_name
from casckpt._files.formats import dcp, safetensors
from casckpt._files.formats.json import parse_object
from casckpt._files.restoring import write_files
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._files.stored import RandomFetcher, StoredFiles
from casckpt._files.values import values
from casckpt._format.contents import Contents, Fetcher, File, Tree, map_tensors
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, parse_float_dtype
from casckpt._format.selection import Patterns, Selection

FORMATS = ("safetensors", "peft", "torch")
_LARGEST_CONFIG = 16 << 20
_LARGEST_HEADER = 100_000_000
"""That the safetensors library reads."""

SaveWithTorch = Callable[[Tree, Fetcher, Path], None]


class ExportSource(NamedTuple):
    """A step to export, and what messages call it."""

    label: str
    contents: Contents
    reader: RandomFetcher
    unpacked: Callable[[list[str] | None], Contents] | None = None
    """Given `only`, the contents with a tensor for each array in a packed container."""


@dataclass(repr=False)
class Exported(Result):
    files: list[str]
    tensors: int
    tensor_size: int


class ExportOptions:
    """What to export, checked before any store is asked."""

    def __init__(self, only: Patterns | None, dtype: object, format: str, shard_size: float = math.inf) -> None:
        self.only = None if only is None else list(map(str, Selection(only).patterns))
        self.dtype = None if dtype is None else parse_float_dtype(dtype)
        self.format, self.shard_size = str(format).strip().lower(), shard_size
        if self.format not in FORMATS:
            raise UsageError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")


class Export(ABC):
    """The plan of an export in one format, which can then write its files."""

    result: Exported
    rival: str
    """An earlier export of another form may have left this file, which a loader could prefer."""

    def __init__(self, fetcher: Fetcher, choice: ExportOptions, beside: list[File]) -> None:
        self._fetcher, self._float, self._beside = fetcher, choice.dtype, beside
        self._written: dict[str, object] = {}
        """JSON files that are made here."""
        self._terms: list[dict[str, NamedTensor]] = []
        """If it is an average, the tensors of each step."""

    @abstractmethod
    def _write_weights(self, folder: Path) -> Iterator[str]: ...

    @abstractmethod
    def _tensors(self) -> dict[str, NamedTensor]: ...

    @abstractmethod
    def _take_means(self, average: Average) -> None: ...

    def average_with(self, others: Sequence["Export"], labels: Sequence[str]) -> None:
        """Replaces its floats by the means over it and `others`, which were planned alike."""
        if copied := next((file.path for file in self._beside if file.spans), None):
            raise UsageError(f"cannot average {copied!r}, which is copied as it is; save and export as safetensors")
        jobs = zip(labels, [self, *others], strict=True)
        terms = [Term(label, job._tensors(), job._fetcher) for label, job in jobs]
        self._fetcher, self._terms = Average(terms), [dict(term.entries) for term in terms]
        self._take_means(self._fetcher)

    def write(self, folder: Path) -> Iterator[str]:
        """Writes the files, and yields each one's name once it is whole."""
        for name in self.result.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        yield from self._write_weights(folder)
        for name, value in self._written.items():
            _write_json(folder / name, value)
            yield name
        write_files(self._beside, self._fetcher, folder)
        for file in self._beside:
            if self._float and posixpath.basename(file.path) == "config.json" and file.size <= _LARGEST_CONFIG:
                _set_dtype(folder / file.path, self._float)
            yield file.path

    def check_range(self) -> None:  # noqa: B027
        """Raises now if `write` would find a value past its new type's range after yielding a file."""

    def refuse_rival(self, exists: Callable[[str], bool], place: object) -> None:
        if self.rival and exists(self.rival):
            raise UsageError(
                f"{str(place)!r} has {self.rival}, which a loader could take in place of the new weights; "
                "remove it, or choose another place"
            )


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
    _sync(path)


def _sync(path: Path) -> None:
    with open(path, "r+b") as file:
        system.sync_file(file.fileno())


def _set_dtype(config: Path, dtype: str) -> None:
    """Writes the type into a config and into those of its parts, since Transformers loads each in the type named."""

    def updated(fields: dict[str, object]) -> dict[str, object]:
        return fields | {key: dtype for key in ("dtype", "torch_dtype") if str(fields.get(key)) in FLOATS}

    # It cannot build a model in an 8-bit type, so there the config stays.
    if ITEM_SIZES[dtype] > 1:
        with suppress(ValueError, RecursionError):
            _write_json(config, parse_object(config.read_bytes(), updated))


class _TorchExport(Export):
    """Writes one `torch.save` file."""

    def __init__(
        self,
        contents: Contents,
        fetcher: Fetcher,
        choice: ExportOptions,
        in_modules: list[File],
        name: str,
        save: SaveWithTorch,
    ) -> None:
        tree = torch_file.chosen(contents, choice.only)
        is_model = not name and torch_file.is_state_dict(tree)
        super().__init__(fetcher, choice, companions(contents, []) + in_modules if is_model else [])
        self._tree, self._save = torch_file.for_torch(tree, choice.dtype), save
        self._entries = list(zip(catalog(Contents(tree)), catalog(Contents(self._tree)), strict=True))
        self.rival = "model.safetensors" if is_model else ""
        name = name or ("pytorch_model.bin" if is_model else "checkpoint.pt")
        size = sum(entry.nbytes for _, entry in self._entries)
        self.result = Exported([name, *(file.path for file in self._beside)], len(self._entries), size)

    def _tensors(self) -> dict[str, NamedTensor]:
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
                require_in_range(entry.name, array, dtype)
        with np.errstate(all="ignore"):
            self._save(self._tree, self._fetcher, folder / self.result.files[0])
        _sync(folder / self.result.files[0])
        yield self.result.files[0]


class _SafetensorsExport(Export):
    """Writes safetensors files. A tied tensor goes under each of its names, so a loader need not know of the tie."""

    def __init__(
        self,
        contents: Contents,
        fetcher: Fetcher,
        choice: ExportOptions,
        in_modules: list[File],
        only: list[str] | None,
    ) -> None:
        has_only_modules = any(file.spans for file in in_modules) and not catalog(contents)
        self._entries = {} if has_only_modules else choose(contents, only)
        super().__init__(fetcher, choice, companions(contents, list(self._entries.values())))
        if choice.format == "peft":
            self._take_adapter(contents)
        has_config = any(file.path == "config.json" for file in self._beside)
        if only is None and has_config and is_mixed(list(self._entries.values())):
            raise UsageError(
                "the step has a config.json, and tensors besides the model's; for a folder that from_pretrained "
                "loads, name the model, as in --only model. For every tensor, pass --only '*'"
            )
        self._shards: dict[str, dict[str, str]] = {}
        """For each file, the names of its tensors there, with their keys in `_entries`."""
        self.rival = ""
        if self._entries:
            self._plan_shards(choice)
        self._take_modules(in_modules)
        for name, entry in self._entries.items():
            if self._dtype(entry) not in safetensors.CODES:
                raise UsageError(
                    f"safetensors cannot hold {name!r} as {self._dtype(entry)}; "
                    "leave it out (--only), or choose another type (--dtype)"
                )
        files = [*self._shards, *self._written, *(file.path for file in self._beside)]
        self.result = Exported(files, len(self._entries), sum(map(self._size, self._entries.values())))

    def _plan_shards(self, choice: ExportOptions) -> None:
        entries, is_adapter = list(self._entries.values()), choice.format == "peft"
        base = "adapter_model" if is_adapter else weights_name(entries)
        single, index = f"{base}.safetensors", f"{base}.safetensors.index.json"
        shards = self._cut(math.inf if is_adapter else choice.shard_size)
        for number, names in enumerate(shards, 1):
            file = f"{base}-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else single
            self._shards[file] = {name: name for name in names}
        self.rival = single if len(shards) > 1 else index
        if len(shards) > 1:
            weight_map = {name: shard for shard, names in self._shards.items() for name in names}
            self._written[index] = {"metadata": {"total_size": sum(map(self._size, entries))}, "weight_map": weight_map}

    def _take_modules(self, in_modules: list[File]) -> None:
        """Adds the modules' files. Safetensors are written anew, to be cast and averaged too; others are copied."""
        for file in in_modules:
            if file.spans and file.path.endswith(".safetensors"):
                entries = catalog(Contents(files=[file]))
                self._shards[file.path] = {entry.name: entry.path for entry in entries}
                self._entries |= {entry.path: entry for entry in entries}
            else:
                self._beside.append(file)

    def check_range(self) -> None:
        if len(self._shards) == 1:
            return
        terms = self._terms or [self._entries]
        at_risk = {
            name: entry
            for name, entry in self._entries.items()
            if any(may_overflow(term[name].tensor.dtype, self._dtype(entry)) for term in terms)
        }
        for (name, entry), arrays in zip(at_risk.items(), values([*at_risk.values()], self._fetcher), strict=True):
            for array in arrays:
                narrow(name, array, self._dtype(entry))

    def _take_adapter(self, contents: Contents) -> None:
        adapter = adapters.the_adapter(self._entries)
        attached = next((file.rest for file in self._beside if file.path == adapters.CONFIG), None)
        if attached:
            config = adapters.parse_config(b"".join(self._fetcher.stream(attached)))
        else:
            config = self._written[adapters.CONFIG] = adapters.saved_config(contents, adapter)
        self._entries = adapters.adapter_entries(self._entries, adapter, config)
        # Beside a config.json, Transformers would take the folder for a whole model.
        self._beside = [file for file in self._beside if file.path != "config.json"]

    def _tensors(self) -> dict[str, NamedTensor]:
        return dict(self._entries)

    def _take_means(self, average: Average) -> None:
        for name in average.names:
            self._entries[name] = NamedTensor(name, average.mean(name, self._dtype(self._entries[name])))

    def _dtype(self, entry: NamedTensor) -> str:
        return self._float if self._float and entry.tensor.dtype in FLOATS else entry.tensor.dtype

    def _size(self, entry: NamedTensor) -> int:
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

    def _write_shard(self, path: Path, keys: dict[str, str]) -> None:
        # Widest first, so that each tensor is aligned for a reader that maps the file.
        names = sorted(keys, key=lambda name: -ITEM_SIZES[self._dtype(self._entries[keys[name]])])
        entries = [self._entries[keys[name]] for name in names]
        dtypes = [self._dtype(entry) for entry in entries]
        header = safetensors.header(zip(names, dtypes, (entry.shape for entry in entries), strict=True))
        if len(header) > _LARGEST_HEADER:
            raise UsageError(f"a safetensors file cannot list {len(names):,} tensors; leave some out (--only)")
        with open(path, "xb") as file:
            file.write(header)
            for name, dtype, arrays in zip(names, dtypes, values(entries, self._fetcher), strict=True):
                for array in arrays:
                    file.write(narrow(keys[name], array, dtype).view(np.uint8).data)
            file.flush()
            system.sync_file(file.fileno())

    def _write_weights(self, folder: Path) -> Iterator[str]:
        for shard, names in self._shards.items():
            self._write_shard(folder / shard, names)
            yield shard


def plan_export(
    source: ExportSource, choice: ExportOptions, save: SaveWithTorch, file_name: str = "", *, for_average: bool = False
) -> Export:
    """Chooses an export's tensors and files. `file_name` is for the torch format, if the user named the file."""
    contents, only, is_torch = source.contents, choice.only, choice.format == "torch"
    is_files, in_modules = holds_only_files(contents), list[File]()
    fetcher = StoredFiles([], source.reader)
    if source.unpacked and (for_average or not is_torch):  # A torch file takes containers as they are.
        contents = source.unpacked(only)
    if is_files and only in (None, ["model"]):
        contents = replace(contents, files=modules.model_among(contents.files))
    paths = {file.path for file in contents.files}
    is_trainers = is_files and "trainer_state.json" in paths and any(map(naming.is_weight_file, paths))
    if only is None and is_trainers and not is_torch:
        only = ["model"]
    if not is_torch or (only and not file_name):
        files, in_modules = modules.split_off_modules(contents.files, only)
        contents = replace(contents, files=files)
    if only is None and (unread := unread_files(contents)) and catalog(contents) and (is_files or not is_torch):
        raise UsageError(
            f"casckpt cannot read {', '.join(map(repr, unread[:12]))}, which may hold tensors; `restore` gives the "
            "files. To export the rest, name it, as in --only model, or pass --only '*'"
        )
    if is_files and (is_torch or any(file.path.endswith(dcp.SUFFIX) for file in contents.files)):
        state, fetcher = state_in_files(contents, source.reader)
        contents = replace(state, files=[file for file in contents.files if naming.is_companion(file.path)])
    if is_torch:
        return _TorchExport(contents, fetcher, choice, in_modules, file_name, save)
    return _SafetensorsExport(contents, fetcher, choice, in_modules, only)
