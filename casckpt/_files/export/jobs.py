"""Plans an export in one of the formats, and writes its files to a folder or a URL."""

import math
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from casckpt._backends import retry
from casckpt._backends.base import Backend
from casckpt._base import system
from casckpt._base.display import Result
from casckpt._base.errors import UsageError
from casckpt._files.catalog import NamedTensor, catalog
from casckpt._files.export import adapters, torch_file
from casckpt._files.export.average import average_into_first
from casckpt._files.export.model import ExportOptions, ExportSource, Model, choose_model
from casckpt._files.formats import safetensors
from casckpt._files.output import already_there, check_names, staged, writing
from casckpt._files.paths import PathLike
from casckpt._files.restoring import write_files
from casckpt._files.values import values
from casckpt._format.casting import may_overflow, narrow
from casckpt._format.contents import Contents, Fetcher, LiveBlob, Tree
from casckpt._format.dtypes import ITEM_SIZES

_LARGEST_HEADER = 100_000_000  # That the safetensors library reads.

SaveWithTorch = Callable[[Tree, Fetcher, Path], None]


@dataclass(repr=False)
class Exported(Result):
    """What an export wrote: the names of its files, and the number and the bytes of its tensors."""

    files: list[str]
    tensors: int
    tensor_size: int


class Export(ABC):
    """The plan of an export in one format, which can then write its files."""

    def __init__(self, model: Model, weights: list[str], sizes: list[int], rivals: list[str]) -> None:
        """`rivals` are the files that an export of another form may have left, and that a loader would prefer."""
        self._model, self._rivals = model, rivals
        self.result = Exported([*weights, *model.files], len(sizes), sum(sizes))
        if "config.json" in model.files and adapters.CONFIG not in model.files:
            self._rivals.append(adapters.CONFIG)

    @abstractmethod
    def _write_weights(self, folder: Path) -> Iterator[str]: ...

    def _check_range(self) -> None:  # noqa: B027
        """Raises now if `write` would find a value past its new type's range after yielding a file."""

    def refuse_rival(self, exists: Callable[[str], bool], place: object) -> None:
        """Raises if the place has a file that a loader would take in place of the new weights."""
        if rival := next(filter(exists, self._rivals), None):
            raise UsageError(
                f"{str(place)!r} has {rival}, which a loader could take in place of the new weights; "
                "remove it, or choose another place"
            )

    def write(self, folder: Path) -> Iterator[str]:
        """Writes the files, and yields each one's name once it is whole."""
        for name in self.result.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        yield from self._write_weights(folder)
        write_files(list(self._model.files.values()), self._model.fetcher, folder)
        yield from self._model.files

    def write_to_folder(self, folder: PathLike, overwrite: bool) -> None:
        """Writes the files, none of which appears before all are whole."""
        self.refuse_rival(lambda name: os.path.lexists(os.path.join(folder, name)), folder)
        with staged(folder, self.result.files, overwrite=overwrite) as staging:
            for _ in self.write(staging):
                pass

    def upload(self, backend: Backend, overwrite: bool) -> None:
        """Uploads the files. They pass through the temporary folder, one at a time."""
        retrying = partial(retry.retrying, delays=backend.retry_delays)

        def exists(name: str) -> bool:
            return bool(retrying(partial(backend.has_file, name)))

        def send() -> None:
            with (
                backend.transaction("Export weights with casckpt"),
                tempfile.TemporaryDirectory(prefix="casckpt-") as scratch,
                writing(scratch),
            ):
                for name in self.write(Path(scratch)):
                    retrying(partial(backend.upload_file, name, Path(scratch, name)))
                    Path(scratch, name).unlink()

        check_names(self.result.files)
        retrying(backend.create)
        self.refuse_rival(exists, backend.url)
        if not overwrite and (name := next(filter(exists, self.result.files), None)):
            raise already_there(f"{backend.url}/{name}")
        if backend.has_transactions:  # The commit can still fail at the end, and then all is repeated.
            retrying(send)
        else:  # Each file takes effect at once.
            self._check_range()
            send()


class _TorchExport(Export):
    """Writes one `torch.save` file."""

    def __init__(self, model: Model, dtype: str | None, name: str, save: SaveWithTorch) -> None:
        self._tree, self._save = torch_file.for_torch(model.tree, dtype), save
        usual = {"": "checkpoint.pt", "model": "pytorch_model.bin"}.get(model.stem, f"{model.stem}.bin")
        sizes = [entry.nbytes for entry in catalog(Contents(self._tree))]
        super().__init__(model, [name or usual], sizes, [f"{model.stem}.safetensors"] if model.stem else [])

    def _write_weights(self, folder: Path) -> Iterator[str]:
        path = folder / self.result.files[0]
        self._save(self._tree, self._model.fetcher, path)
        with open(path, "r+b") as file:
            system.sync_file(file.fileno())
        yield self.result.files[0]


class _SafetensorsExport(Export):
    """Writes safetensors files: the weights, in shards if they are large, and those of adapters and modules."""

    def __init__(self, model: Model, options: ExportOptions) -> None:
        self._dtype_of = options.dtype_of
        for tensors, name, _ in model.every_tensor():
            if (dtype := options.dtype_of(tensors[name])) not in safetensors.CODES:
                raise UsageError(
                    f"safetensors cannot hold {name!r} as {dtype}; "
                    "leave it out (--only), or choose another type (--dtype)"
                )
        single, index = f"{model.stem}.safetensors", f"{model.stem}.safetensors.index.json"
        shards = self._cut(model.tensors, math.inf if options.format == "peft" else options.shard_size)
        self._files = {single: shards[0]} if shards else {}
        if len(shards) > 1:
            self._files = {f"{model.stem}-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}
            weight_map = {name: file for file, shard in self._files.items() for name in shard}
            size = sum(map(self._size, model.tensors.values()))
            model.put_json(index, {"metadata": {"total_size": size}, "weight_map": weight_map})
        self._files |= model.further
        sizes = [self._size(entry) for tensors in self._files.values() for entry in tensors.values()]
        super().__init__(model, list(self._files), sizes, [single if len(shards) > 1 else index] if shards else [])

    def _size(self, entry: NamedTensor) -> int:
        return math.prod(entry.shape) * ITEM_SIZES[self._dtype_of(entry)]

    def _cut(self, tensors: dict[str, NamedTensor], shard_size: float) -> list[dict[str, NamedTensor]]:
        shards: list[dict[str, NamedTensor]] = []
        filled = 0
        for name, entry in tensors.items():
            if not shards or filled + self._size(entry) > shard_size:
                shards.append({})
                filled = 0
            shards[-1][name] = entry
            filled += self._size(entry)
        return shards

    def _check_range(self) -> None:
        for tensors in list(self._files.values())[1:]:
            for _ in self._bytes({name: entry for name, entry in tensors.items() if self._may_overflow(entry)}):
                pass

    def _may_overflow(self, entry: NamedTensor) -> bool:
        is_computed = any(isinstance(piece.blob, LiveBlob) for piece in entry.tensor.pieces)
        return is_computed or may_overflow(entry.tensor.dtype, self._dtype_of(entry))

    def _bytes(self, tensors: dict[str, NamedTensor]) -> Iterator[memoryview]:
        stored = values(list(tensors.values()), self._model.fetcher)
        for (name, entry), arrays in zip(tensors.items(), stored, strict=True):
            for array in arrays:
                yield narrow(name, array, self._dtype_of(entry)).view(np.uint8).data

    def _write_weights(self, folder: Path) -> Iterator[str]:
        for path, tensors in self._files.items():
            # Widest first, so that each tensor is aligned for a reader that maps the file.
            tensors = dict(sorted(tensors.items(), key=lambda item: -ITEM_SIZES[self._dtype_of(item[1])]))
            header = safetensors.header((name, self._dtype_of(entry), entry.shape) for name, entry in tensors.items())
            if len(header) > _LARGEST_HEADER:
                raise UsageError(f"a safetensors file cannot list {len(tensors):,} tensors; leave some out (--only)")
            with open(folder / path, "xb") as file:
                file.write(header)
                file.writelines(self._bytes(tensors))
                file.flush()
                system.sync_file(file.fileno())
            yield path


def plan_export(
    sources: Sequence[ExportSource], options: ExportOptions, save: SaveWithTorch, file_name: str = ""
) -> Export:
    """Plans the export of one step, or of the mean of several. `file_name` names a torch file, if the user did."""
    models = [choose_model(source, options, is_one_file=bool(file_name)) for source in sources]
    if len(models) > 1:
        average_into_first(models, sources, options)
    if options.format == "torch":
        return _TorchExport(models[0], options.dtype, file_name, save)
    return _SafetensorsExport(models[0], options)
