"""casckpt and its peers behind one interface, each peer at its best lossless settings.

Peers are imported where they are used, so that one that is missing fails alone.
"""

import os
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import casckpt
from bench.harness import files_in, folder_bytes, raw, warm
from bench.workloads import State, flatten, unflatten, with_optimizer, without_optimizer

THREADS = len(os.sched_getaffinity(0))

warnings.filterwarnings("ignore", "torch.distributed is disabled")


class Tool(ABC):
    """Saves states shaped like `template` in `folder`, keeping the `last` few, or all if None."""

    name: str
    label: str
    settings: str
    is_compact = False

    def __init__(self, folder: Path, last: int | None, template: State) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.last, self.template = folder, last, template
        self.open()

    def open(self) -> None:  # noqa: B027 (optional)
        """Set-up that a script does once, before training."""

    @abstractmethod
    def save(self, step: int, state: State) -> None:
        """Returns once `state` may be changed again."""

    @abstractmethod
    def wait(self) -> None:
        """Returns once the last save is durable and older ones are rotated out."""

    @abstractmethod
    def load(self, step: int) -> State:
        """New tensors, wholly read into memory."""

    @abstractmethod
    def steps(self) -> list[int]:
        """Those that can be loaded."""

    def warm(self, step: int) -> None:
        warm(self.folder)

    def bytes_if_all_kept(self) -> int | None:
        """Known only where each checkpoint stands alone."""
        return None

    def close(self) -> None:
        self.wait()


class Casckpt(Tool):
    name = label = "casckpt"
    settings = "defaults; fsyncs; each load opens the store anew"

    def open(self) -> None:
        keep = casckpt.Keep(last=self.last) if self.last else None
        self.run = casckpt.Run(self.folder, keep=keep, precision="compact" if self.is_compact else None)

    def save(self, step: int, state: State) -> None:
        self.run.save(step, state)

    def wait(self) -> None:
        self.run.wait()

    def load(self, step: int) -> State:
        with casckpt.Run(self.folder) as reader:
            return reader.load(step)

    def steps(self) -> list[int]:
        return self.run.steps()

    def close(self) -> None:
        self.run.close()


class CasckptCompact(Casckpt):
    name, label = "casckpt-compact", "casckpt, compact"
    settings = 'the same with `precision="compact"`, which is lossy; the state is laid out as an optimizer\'s'
    is_compact = True

    def save(self, step: int, state: State) -> None:
        super().save(step, with_optimizer(state))

    def load(self, step: int) -> State:
        return without_optimizer(super().load(step))


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fsync_step(folder: Path) -> None:
    for path in [*files_in(folder), folder, folder.parent]:
        _fsync(path)


class FolderPerStep(Tool):
    """A peer that leaves rotation to its user. The deleting is done for it, off the training thread."""

    def __init__(self, folder: Path, last: int | None, template: State) -> None:
        self._background = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._written = 0
        super().__init__(folder, last, template)

    @abstractmethod
    def write(self, folder: Path, state: State) -> Callable[[], Any] | None:
        """Saves durably, or starts to and returns a function that waits for the rest."""

    @abstractmethod
    def read(self, folder: Path) -> State: ...

    def save(self, step: int, state: State) -> None:
        self.wait()
        folder = self.folder / str(step)
        self._pending = self._background.submit(self._finish, folder, self.write(folder, state))

    def _finish(self, folder: Path, rest: Callable[[], Any] | None) -> None:
        if rest:
            rest()
        self._written += folder_bytes(folder)
        for step in self.expired():
            shutil.rmtree(self.folder / str(step))

    def expired(self) -> list[int]:
        return self.steps()[: -self.last] if self.last else []

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def load(self, step: int) -> State:
        return self.read(self.folder / str(step))

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.iterdir() if path.name.isdigit())

    def warm(self, step: int) -> None:
        warm(self.folder / str(step))

    def bytes_if_all_kept(self) -> int | None:
        return self._written


class TorchSave(FolderPerStep):
    name = label = "torch.save"
    settings = "without the zip's CRC-32; fsync added"

    def open(self) -> None:
        torch.serialization.set_crc32_options(False)

    def write(self, folder: Path, state: State) -> None:
        folder.mkdir()
        torch.save(state, folder / "state.pt")
        _fsync_step(folder)

    def read(self, folder: Path) -> State:
        return torch.load(folder / "state.pt", weights_only=True)


class Safetensors(FolderPerStep):
    name = label = "safetensors"
    settings = "fsync added; loads copy out of the mapping, which alone reads nothing"

    def write(self, folder: Path, state: State) -> None:
        folder.mkdir()
        safetensors.torch.save_file(dict(flatten(state)), folder / "state.safetensors")
        _fsync_step(folder)

    def read(self, folder: Path) -> State:
        mapped = safetensors.torch.load_file(folder / "state.safetensors")
        return unflatten((key, tensor.clone()) for key, tensor in mapped.items())


class Dcp(FolderPerStep):
    name, label = "dcp", "DCP async_save"
    settings = "one writer thread a core; fsyncs"
    stager: DefaultStager | None = None

    def write(self, folder: Path, state: State) -> Callable[[], Any]:
        writer = dcp.FileSystemWriter(folder, thread_count=THREADS)
        return dcp.async_save(state, storage_writer=writer, async_stager=self.stager, no_dist=True).result

    def read(self, folder: Path) -> State:
        state = unflatten((key, torch.empty_like(tensor)) for key, tensor in flatten(self.template))
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        return state


class DcpStaged(Dcp):
    name, label = "dcp-staged", "DCP, reused staging"
    settings = "the same, with one `DefaultStager` kept between saves"

    def open(self) -> None:
        self.stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=False,
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
        )


class TorchCheckpointing(FolderPerStep):
    name = label = "torch_checkpointing"
    settings = "asynchronous, through shared memory; without direct I/O or the zip's CRC-32; fsync added"

    def open(self) -> None:
        from torch_checkpointing import AsyncCheckpointSaverConfig, CheckpointManager, CheckpointStagerConfig
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        # The state may change once `save` returns, so there is nothing for staging to overlap with.
        staging = CheckpointStagerConfig(use_pinned_memory=False, use_async_staging=False, use_non_blocking_copy=False)
        self._manager = CheckpointManager.Config(
            save=AsyncCheckpointSaverConfig(staging_config=staging),
            # With direct I/O, its default, the writes are unaligned, which ext4 refuses.
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
            subprocess_init_fn=torch.serialization.set_crc32_options,
            subprocess_init_args=(False,),
        ).build()

    def write(self, folder: Path, state: State) -> Callable[[], Any]:
        written = self._manager.save(str(folder), state)
        return lambda: (written.result(), _fsync_step(folder))

    def read(self, folder: Path) -> State:
        state = unflatten((key, torch.empty_like(tensor)) for key, tensor in flatten(self.template))
        return dict(self._manager.load(folder, into=state))

    def close(self) -> None:
        super().close()
        self._manager.close()


_NUMPY_DTYPES = {torch.float32: np.dtype("float32"), torch.bfloat16: np.dtype(ml_dtypes.bfloat16)}


class Orbax(FolderPerStep):
    name, label = "orbax", "Orbax"
    settings = "`AsyncCheckpointer` on numpy views, OCDBT and zstd; fsyncs its data"

    def open(self) -> None:
        import orbax.checkpoint as ocp

        self._checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())

    def write(self, folder: Path, state: State) -> Callable[[], Any]:
        arrays = {
            key: raw(tensor).view(_NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape) for key, tensor in flatten(state)
        }
        self._checkpointer.save(folder, arrays)
        return self._checkpointer.wait_until_finished

    def read(self, folder: Path) -> State:
        return unflatten(
            (key, torch.from_numpy(array.view("uint8")).view(getattr(torch, array.dtype.name)))
            for key, array in self._checkpointer.restore(folder).items()
        )


class Zipnn(FolderPerStep):
    """Copies with numpy, because torch's threads spin after their work and would slow ZipNN's own."""

    name, label = "zipnn", "ZipNN"
    settings = "threshold 0.99; the best of three chunk sizes; on a copy, as it overwrites its input; fsync added"
    chunk_sizes: tuple[int, ...] = (16 << 10, 32 << 10, 256 << 10)

    def open(self) -> None:
        from zipnn import ZipNN

        tensors = [tensor for _, tensor in flatten(self.template)]
        (dtype,) = {_NUMPY_DTYPES[tensor.dtype].name for tensor in tensors}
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
        _fsync_step(folder)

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

    def bytes_if_all_kept(self) -> None:
        return None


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
        _fsync_step(folder)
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

    def bytes_if_all_kept(self) -> None:
        return None


class Moonclip(Tool):
    name = label = "moonclip"
    settings = "full snapshots only; zstd level 1; fsyncs"

    def retention(self) -> dict[str, Any]:
        return {"max_full_snapshots": self.last or 1000, "max_deltas_per_full": 0}

    def open(self) -> None:
        import moonclip

        self._moonclip = moonclip
        self._manager = moonclip.MoonclipManager(
            str(self.folder), compression_level=1, max_rollback_snapshots=0, **self.retention()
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


class MoonclipDelta(Moonclip):
    name, label = "moonclip-delta", "moonclip, delta"
    settings = "deltas against the first step, which stays in memory; zstd level 1; fsyncs"

    def retention(self) -> dict[str, Any]:
        # Its cap counts the base as one of the kept steps.
        return {"max_total_snapshots": self.last + 1 if self.last else 1000, "max_deltas_per_full": 1000}


PEERS = (
    *(TorchSave, Safetensors, Dcp, DcpStaged, TorchCheckpointing, Orbax),
    *(Moonclip, MoonclipDelta, Zipnn, ZipnnDelta, Fireworks),
)
TOOLS: dict[str, type[Tool]] = {tool.name: tool for tool in (Casckpt, CasckptCompact, *PEERS)}
# How many of the newest steps each policy keeps.
POLICIES = {"last=2": 2, "all": None}
