"""A checkpoint's tensors as plain safetensors, in a folder or at a URL."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from casckpt._backends import retry
from casckpt._backends.base import Backend
from casckpt._base import system
from casckpt._base.errors import UsageError, warn
from casckpt._files.catalog import Entry
from casckpt._files.export.names import choose, companions, is_mixed, weights_name
from casckpt._files.formats import safetensors
from casckpt._files.output import already_there, check_names, staged, writing
from casckpt._files.paths import PathLike
from casckpt._files.restoring import write_files
from casckpt._files.values import cast, values
from casckpt._format.contents import Contents, Fetcher
from casckpt._format.dtypes import FLOATS, ITEM_SIZES, parse_float_dtype
from casckpt._format.selection import Patterns


@dataclass
class Exported:
    files: list[str]
    tensors: int
    tensor_size: int
    overflows: dict[str, int] = field(default_factory=dict)
    """For each tensor, how many finite values the cast made infinite or NaN."""


class _Export:
    def __init__(
        self, contents: Contents, fetcher: Fetcher, only: Patterns | None, dtype: object, shard_size: int
    ) -> None:
        self._fetcher = fetcher
        self._float = None if dtype is None else parse_float_dtype(dtype)
        self._entries = choose(contents, only)
        for name, entry in self._entries.items():
            if self._dtype(entry) not in safetensors.CODES:
                raise UsageError(
                    f"safetensors cannot hold {name!r} as {self._dtype(entry)}; "
                    "leave it out (--only), or choose another type (--dtype)"
                )
        entries = list(self._entries.values())
        self._companions = companions(contents, entries)
        if only is None and self._companions and is_mixed(entries):
            warn("every tensor is exported; for a folder that from_pretrained loads, add --only model")
        base = weights_name(entries)
        single, self._index = f"{base}.safetensors", f"{base}.safetensors.index.json"
        shards = self._cut(shard_size)
        self._shards = {single: shards[0]}
        if len(shards) > 1:
            self._shards = {
                f"{base}-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)
            }
        # An earlier export with another number of shards may have left this file, which a loader could prefer.
        self.rival = single if len(shards) > 1 else self._index
        index = [self._index] if len(shards) > 1 else []
        files = [*self._shards, *index, *(file.path for file in self._companions)]
        self.result = Exported(files, len(entries), sum(map(self._size, entries)))

    def _dtype(self, entry: Entry) -> str:
        return self._float if self._float and entry.tensor.dtype in FLOATS else entry.tensor.dtype

    def _size(self, entry: Entry) -> int:
        return math.prod(entry.shape) * ITEM_SIZES[self._dtype(entry)]

    def _cut(self, shard_size: int) -> list[list[str]]:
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
                    converted = cast(array, dtype)
                    if converted is not array:
                        with np.errstate(all="ignore"):
                            lost = int(np.count_nonzero(np.isfinite(array) & ~np.isfinite(converted)))
                        if lost:
                            self.result.overflows[name] = self.result.overflows.get(name, 0) + lost
                    file.write(converted.view(np.uint8).data)
            file.flush()
            system.sync_file(file.fileno())

    def write(self, folder: Path) -> Iterator[str]:
        """Writes the files, and yields each one's name once it is whole."""
        self.result.overflows.clear()
        for shard, names in self._shards.items():
            self._write_shard(folder / shard, names)
            yield shard
        if len(self._shards) > 1:
            weight_map = {name: shard for shard, names in self._shards.items() for name in names}
            index = {"metadata": {"total_size": self.result.tensor_size}, "weight_map": weight_map}
            (folder / self._index).write_text(json.dumps(index, indent=2) + "\n")
            yield self._index
        write_files(self._companions, self._fetcher, folder)
        yield from (file.path for file in self._companions)

    def refuse_rival(self, exists: Callable[[str], bool], place: object) -> None:
        if exists(self.rival):
            raise UsageError(
                f"{str(place)!r} has {self.rival}, which a loader could take in place of the new weights; "
                "remove it, or choose another place"
            )


def _upload(job: _Export, backend: Backend, overwrite: bool) -> None:
    retrying = partial(retry.retrying, delays=backend.retry_delays)

    def exists(name: str) -> bool:
        return bool(retrying(partial(backend.has_file, name)))

    def send() -> None:
        with (
            backend.transaction("Export weights with casckpt"),
            tempfile.TemporaryDirectory(prefix="casckpt-") as scratch,
            writing(scratch),
        ):
            for name in job.write(Path(scratch)):
                retrying(partial(backend.upload_file, name, Path(scratch, name)))
                Path(scratch, name).unlink()

    check_names(job.result.files)
    retrying(backend.create)
    job.refuse_rival(exists, backend.url)
    for name in job.result.files:
        if not overwrite and exists(name):
            raise already_there(f"{backend.url}/{name}")
    # Each upload has its own retries. A backend with commits can still fail at the end, so there all is repeated.
    retry.retrying(send, backend.retry_delays if backend.has_transactions else ())


def export(
    contents: Contents,
    fetcher: Fetcher,
    out: PathLike | Backend,
    *,
    only: Patterns | None,
    dtype: object,
    shard_size: int,
    overwrite: bool,
) -> Exported:
    """A tied tensor is written under each of its names, so that a loader need not know of the tie."""
    job = _Export(contents, fetcher, only, dtype, shard_size)
    if isinstance(out, Backend):
        _upload(job, out, overwrite)
    else:
        job.refuse_rival(lambda name: os.path.lexists(os.path.join(out, name)), out)
        with staged(out, job.result.files, overwrite=overwrite) as staging:
            for _ in job.write(staging):
                pass
    if overflows := job.result.overflows:
        warn(
            f"{sum(overflows.values()):,} values overflow {parse_float_dtype(dtype)}, first in "
            f"{next(iter(overflows))!r}, and were written as inf or NaN; export with a wider type"
        )
    return job.result
