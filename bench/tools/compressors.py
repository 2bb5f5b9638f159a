"""The peers that compress, or store differences."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.harness import raw, warm
from bench.tools.base import NUMPY_DTYPES, THREADS, FolderPerStep, Tool, fsync_step
from bench.tools.checkpointers import Safetensors
from bench.workloads import State, flatten, unflatten


class Zipnn(FolderPerStep):
    """Copies with numpy, because torch's threads spin after their work and would slow ZipNN's own."""

    name, label = "zipnn", "ZipNN"
    settings = "threshold 0.99; the best of three chunk sizes; on a copy, as it overwrites its input; fsync added"
    chunk_sizes: tuple[int, ...] = (16 << 10, 32 << 10, 256 << 10)

    def open(self) -> None:
        from zipnn import ZipNN

        tensors = [tensor for _, tensor in flatten(self.template)]
        (dtype,) = {NUMPY_DTYPES[tensor.dtype].name for tensor in tensors}
        codecs = [
            ZipNN(bytearray_dtype=dtype, threads=THREADS, compression_threshold=0.99, compression_chunk=size)
            for size in self.chunk_sizes
        ]
        if len(codecs) > 1:
            codecs.sort(key=lambda codec: sum(len(codec.compress(raw(one).copy().data)) for one in tensors))
        self._codec = codecs[0]

    def expendable(self, key: str, plain: np.ndarray) -> np.ndarray:
        """What to compress, in memory that may be overwritten."""
        return plain.copy()

    def write(self, folder: Path, state: State) -> None:
        folder.mkdir()
        with (folder / "state.znn").open("wb") as file:
            for key, tensor in flatten(state):
                packed = self._codec.compress(self.expendable(key, raw(tensor)).data)
                file.writelines([len(packed).to_bytes(8, "little"), packed])
        fsync_step(folder)

    def read(self, folder: Path) -> State:
        return unflatten(self._decompress(folder))

    def _decompress(self, folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
        with (folder / "state.znn").open("rb") as file:
            for key, like in flatten(self.template):
                plain = self._codec.decompress(file.read(int.from_bytes(file.read(8), "little")))
                yield key, torch.frombuffer(plain, dtype=like.dtype).view(like.shape)


class ZipnnDelta(Zipnn):
    """ZipNN's delta mode is an XOR before the same codec. Doing the XOR here saves copies."""

    name, label = "zipnn-delta", "ZipNN, delta"
    settings = "XOR with the previous step, or under rotation with the first; base in memory; fsync added"
    chunk_sizes = (256 << 10,)  # Smaller chunks make deltas larger.

    def open(self) -> None:
        super().open()
        self._bases: dict[str, np.ndarray] = {}

    def expendable(self, key: str, plain: np.ndarray) -> np.ndarray:
        if key not in self._bases:
            self._bases[key] = plain.copy()
            return plain.copy()
        difference = plain ^ self._bases[key]
        if not self.last:
            self._bases[key][:] = plain
        return difference

    def load(self, step: int) -> State:
        first, *later = self.steps()
        tensors = dict(self._decompress(self.folder / str(first)))
        for link in later:
            if link == step or (link < step and not self.last):
                for key, difference in self._decompress(self.folder / str(link)):
                    plain = raw(tensors[key])
                    plain ^= raw(difference)
        return unflatten(tensors.items())

    def expired(self) -> list[int]:
        return super().expired()[1:]

    def warm(self, step: int) -> None:
        warm(self.folder)


class Fireworks(Safetensors):
    """A delta needs every one before it, so nothing can be rotated out."""

    name, label = "fireworks", "fireworks-delta-compression"
    settings = (
        "`arc_v3` on the save before, which stays in memory; the first is safetensors; a thread a core; fsync added"
    )

    def open(self) -> None:
        import fireworks_delta_compression

        self._deltas, self._threads = fireworks_delta_compression, ThreadPoolExecutor(THREADS)
        self._before: dict[str, torch.Tensor] = {}

    def write(self, folder: Path, state: State) -> None:
        tensors = dict(flatten(state))
        if not self._before:
            self._before = {key: tensor.clone() for key, tensor in tensors.items()}
            return super().write(folder, state)
        folder.mkdir()
        self._deltas.delta_compress_dicts_to_file(src=self._before, dst=tensors, **self._arguments(folder))
        fsync_step(folder)
        for key, tensor in tensors.items():
            np.copyto(raw(self._before[key]), raw(tensor))

    def load(self, step: int) -> State:
        first, *later = (self.folder / str(link) for link in self.steps() if link <= step)
        tensors = dict(flatten(self.read(first)))
        for folder in later:
            tensors = self._deltas.delta_decompress_dict_from_file(src=tensors, **self._arguments(folder))
        return unflatten(tensors.items())

    def _arguments(self, folder: Path) -> dict[str, Any]:
        return {
            "diff_file": str(folder / "delta.safetensors"),
            "compression_format": "arc_v3",
            "executor": self._threads,
        }

    def expired(self) -> list[int]:
        return []

    def warm(self, step: int) -> None:
        warm(self.folder)


class Moonclip(Tool):
    name, label = "moonclip", "moonclip, delta"
    settings = "deltas against the first step, which stays in memory; zstd level 1; fsyncs"

    def open(self) -> None:
        import moonclip

        self._moonclip = moonclip
        most = self.last + 1 if self.last else 1000  # Its cap counts the base as one of the kept steps.
        self._manager = moonclip.MoonclipManager(
            str(self.folder),
            compression_level=1,
            max_rollback_snapshots=0,
            max_total_snapshots=most,
            max_deltas_per_full=1000,
        )

    def save(self, step: int, state: State) -> None:
        tensors, _ = self._moonclip.flatten_state_dict(state, "state", as_tensors=True)
        self._manager.save_tensors(step, tensors)

    def wait(self) -> None:
        self._manager.flush()

    def _snapshots(self) -> dict[int, str]:
        return {snapshot["step"]: snapshot["id"] for snapshot in self._manager.list_snapshots()}

    def load(self, step: int) -> State:
        return self._moonclip.unflatten_state_dict(self._manager.load(self._snapshots()[step]))["state"]

    def steps(self) -> list[int]:
        return sorted(self._snapshots())
