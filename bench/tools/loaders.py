"""Ways to read a plain file, each of which ends with the values in tensors that the caller owns."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from bench.tools.base import THREADS

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Loader:
    label: str
    load: Callable[..., Any]
    """Takes the path, and one of the `settings` as keywords."""
    settings: tuple[dict[str, Any], ...] = ({},)
    """Each is tried, and the fastest is measured."""


def grid(**choices: tuple[Any, ...]) -> tuple[dict[str, Any], ...]:
    return tuple(dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def described(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def torch_load(path: str) -> Tensors:
    return torch.load(path, weights_only=True)


def safetensors_mapped(path: str) -> Tensors:
    """The mapping alone reads nothing, and changes with the file."""
    return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}


def safetensors_pread(path: str) -> Tensors:
    return safetensors.torch.load_file(path, backend="pread")


def fastsafetensors(path: str, max_threads: int = 16, block_size: int = 16 << 30) -> Tensors:
    """Its tensors share one buffer, which they keep alive."""
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, "cpu", nogds=True, max_threads=max_threads)
    loader.add_filenames({0: [path]})
    files = loader.copy_files_to_device(max_copy_block_size=block_size)
    tensors = {key: files.get_tensor(key) for key in loader.get_keys()}
    files.close()
    loader.close()
    return tensors


def runai_stream(path: str, *, owned: bool, **settings: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A tensor that is not `owned` is valid only until the next one is asked for."""
    from runai_model_streamer import SafetensorsStreamer

    environment = {f"RUNAI_STREAMER_{name.upper()}": str(value) for name, value in settings.items()}
    with mock.patch.dict(os.environ, environment), SafetensorsStreamer() as streamer:
        streamer.stream_file(path, owned=owned)
        yield from streamer.get_tensors()


def runai(path: str, **settings: Any) -> Tensors:
    return dict(runai_stream(path, owned=True, **settings))


TORCH_LOAD = Loader("torch.load", torch_load)
RUNAI = "Run:ai model streamer"
SAFETENSORS_LOADERS = (
    Loader("safetensors, mapped and copied", safetensors_mapped),
    Loader("safetensors, pread", safetensors_pread),
    Loader("fastsafetensors", fastsafetensors, ({}, *grid(max_threads=(THREADS, 16), block_size=(32 << 20,)))),
    # Its default is direct I/O, where the kernel offers it.
    Loader(RUNAI, runai, ({}, *grid(fs_strategy=("sync_buffered",), concurrency=(THREADS, 16)))),
)
