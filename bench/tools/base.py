"""What every tool has to do, and the rotation for those that have none."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from bench.harness import files_in, warm
from bench.workloads import State

THREADS = len(os.sched_getaffinity(0))
NUMPY_DTYPES = {torch.float32: np.dtype("float32"), torch.bfloat16: np.dtype(ml_dtypes.bfloat16)}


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

    def close(self) -> None:
        self.wait()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_step(folder: Path) -> None:
    for path in [*files_in(folder), folder, folder.parent]:
        _fsync(path)


class FolderPerStep(Tool):
    """A peer that leaves rotation to its user. The deleting is done for it, off the training thread."""

    def __init__(self, folder: Path, last: int | None, template: State) -> None:
        self._background = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        super().__init__(folder, last, template)

    @abstractmethod
    def write(self, folder: Path, state: State) -> Callable[[], Any] | None:
        """Saves durably, or starts to and returns a function that waits for the rest."""

    @abstractmethod
    def read(self, folder: Path) -> State: ...

    def save(self, step: int, state: State) -> None:
        self.wait()
        folder = self.folder / str(step)
        self._pending = self._background.submit(self._finish, self.write(folder, state))

    def _finish(self, rest: Callable[[], Any] | None) -> None:
        if rest:
            rest()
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
