"""What every part needs: options, scratch folders, clocks, worker processes and comparisons."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from bench.workloads import CACHE, MOMENTS, State, Workload, flatten, unflatten

T = TypeVar("T")
Results = dict[str, Any]
MIB = 1 << 20


@dataclass(frozen=True)
class Options:
    """What to measure. An empty choice means everything."""

    quick: bool = False
    samples: int = 3
    workloads: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()

    def sized(self, workload: Workload) -> Workload:
        return replace(workload, shrink=16) if self.quick else workload


def chosen(name: str, choice: Sequence[str]) -> bool:
    return not choice or name in choice


def in_turn(items: Sequence[T], turn: int) -> list[T]:
    """`items` starting from another one each turn, so that none always runs first."""
    start = turn % len(items) if items else 0
    return [*items[start:], *items[:start]]


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder in the cache: the system's temporary folder may be in memory."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tmp-", dir=CACHE) as folder:
        yield Path(folder)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def warm(folder: Path) -> None:
    """Brings every file into the page cache."""
    buffer = bytearray(MIB)
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(folder: Path) -> None:
    """Drops every file from the page cache. It has to have been synced."""
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def raw(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's bytes, not copied."""
    return tensor.reshape(-1).view(torch.uint8).numpy()


def require_same(saved: State, loaded: State) -> None:
    """Raises unless the two have the same keys, shapes, dtypes and bits."""
    found = dict(flatten(loaded))
    if found.keys() != dict(flatten(saved)).keys():
        raise ValueError("the load has other keys than were saved")
    for key, tensor in flatten(saved):
        other = found[key]
        word = f"u{tensor.element_size()}"
        if (tensor.shape, tensor.dtype) != (other.shape, other.dtype) or not np.array_equal(
            raw(tensor).view(word), raw(other).view(word)
        ):
            raise ValueError(f"{key} loaded unlike what was saved")


def require_compact(saved: State, loaded: State) -> None:
    """Raises unless the weights are the same, and each moment is off by at most half of itself."""
    require_same({"model": saved["model"]}, {"model": loaded["model"]})
    for key, tensor in flatten({moment: saved[moment] for moment in MOMENTS}):
        moment, name = key.split(".", 1)
        other = loaded[moment][name]
        if other.dtype != tensor.dtype or not torch.allclose(other, tensor, 0.5, torch.finfo(tensor.dtype).tiny):
            raise ValueError(f"{key} loaded too unlike what was saved")


def blank(state: State) -> State:
    """Live tensors of the same shapes, whose memory has been touched."""
    return unflatten((key, torch.zeros_like(tensor)) for key, tensor in flatten(state))


def shared(state: State) -> State:
    """Moves `state` to shared memory, so that one copy serves every worker."""
    for _, tensor in flatten(state):
        tensor.share_memory_()
    return state


def touch(state: State) -> None:
    """Maps a shared state into this process, so that no measurement pays for the page faults."""
    for _, tensor in flatten(state):
        raw(tensor)[::4096].sum()


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


class MemoryGauge:
    """How far this process's resident memory has peaked above where it stood at first. Needs Linux."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
        self._start = _status_bytes("VmRSS")

    def extra(self) -> int:
        return _status_bytes("VmHWM") - self._start


_resident: Any = None


def _create(factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
    global _resident
    _resident = factory(*args)


def _call(method: str, args: tuple[Any, ...]) -> Any:
    return getattr(_resident, method)(*args)


def _fresh_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.tools"])  # Imports torch once for all workers.
    return ProcessPoolExecutor(1, context)


def isolated(function: Callable[..., T], *args: Any) -> T:
    with _fresh_process() as process:
        return process.submit(function, *args).result()


class Worker:
    """An object that lives in a process of its own, where its heap and threads disturb no other."""

    def __init__(self) -> None:
        self._process = _fresh_process()

    def create(self, factory: Callable[..., Any], *args: Any) -> None:
        self._process.submit(_create, factory, args).result()

    def call(self, method: str, *args: Any) -> Any:
        return self._process.submit(_call, method, args).result()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.shutdown()
