"""The peers that frameworks come with."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from bench.harness import raw
from bench.tools.base import NUMPY_DTYPES, THREADS, FolderPerStep, fsync_step
from bench.workloads import State, flatten, unflatten

warnings.filterwarnings("ignore", "torch.distributed is disabled")


class TorchSave(FolderPerStep):
    name = label = "torch.save"
    settings = "without the zip's CRC-32; fsync added"

    def open(self) -> None:
        torch.serialization.set_crc32_options(False)

    def write(self, folder: Path, state: State) -> None:
        folder.mkdir()
        torch.save(state, folder / "state.pt")
        fsync_step(folder)

    def read(self, folder: Path) -> State:
        return torch.load(folder / "state.pt", weights_only=True)


class Safetensors(FolderPerStep):
    name = label = "safetensors"
    settings = "fsync added; loads copy out of the mapping, which alone reads nothing"

    def write(self, folder: Path, state: State) -> None:
        folder.mkdir()
        safetensors.torch.save_file(dict(flatten(state)), folder / "state.safetensors")
        fsync_step(folder)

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


class Orbax(FolderPerStep):
    name, label = "orbax", "Orbax"
    settings = "`AsyncCheckpointer` on numpy views, OCDBT and zstd; fsyncs its data"

    def open(self) -> None:
        import orbax.checkpoint as ocp

        self._checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())

    def write(self, folder: Path, state: State) -> Callable[[], Any]:
        arrays = {
            key: raw(tensor).view(NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape) for key, tensor in flatten(state)
        }
        self._checkpointer.save(folder, arrays)
        return self._checkpointer.wait_until_finished

    def read(self, folder: Path) -> State:
        return unflatten(
            (key, torch.from_numpy(array.view("uint8")).view(getattr(torch, array.dtype.name)))
            for key, array in self._checkpointer.restore(folder).items()
        )
