"""What a framework's adapter provides, and which adapters are in use."""

import importlib
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from casckpt._format.contents import Buffer, Tensor, Tree
from casckpt._state.boxes import Shape

if TYPE_CHECKING:
    from casckpt._state.reader import Reader

Later = Callable[[], Any]
"""Makes a value, once the tensors that it needs have been fetched."""

SHARDED = "sharded"
"""In a tensor's `meta`: its pieces come from several ranks."""

_MODULES = {"numpy": "numpy_adapter", "torch": "torch_adapter", "jax": "jax_adapter"}


class Unsupported(Exception):
    """Why a value cannot be used, and what to do. Whoever knows its path reports it."""


class Source:
    """A live array as a `Blob.read`: its bytes in C order, whatever its layout and device."""

    __slots__ = ()
    device: Any = None
    """If set, `copy` belongs in the training thread, and is done only after `finish`."""
    wants_pinned = False

    def __call__(self, offset: int, size: int) -> Buffer:
        out = np.empty(size, np.uint8)
        self.copy(offset, out)
        self.finish()
        return out.data

    def copy(self, offset: int, out: np.ndarray) -> None:
        """Fills the bytes `out` from `offset` on."""
        raise NotImplementedError

    def finish(self) -> None:
        """Waits for the copies from `device`."""


@dataclass(slots=True)
class Opened:
    """A container seen as its plain `inner` value. `close` makes one like it around another such value."""

    kind: str | None
    """Of the `Typed` node to store; None stores `inner` alone."""
    inner: Any
    close: Callable[[Any], Any]
    meta: Tree = None
    fixed: bool = False
    """Whether `close` needs exactly the keys of `inner`."""
    is_box: bool = False
    """Whether `close` takes a value of any type."""


@dataclass(slots=True)
class Live:
    """An object that is restored in place, through its own state."""

    kind: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    meta: Tree = None


class Adapter(Protocol):
    ARRAYS: tuple[type, ...]

    def is_dense(self, array: Any) -> bool:
        """Whether it is one grid of numbers. If not, it is for `open`."""

    def identity(self, array: Any) -> Hashable:
        """Equal for tied arrays, as long as both exist."""

    def describe(self, array: Any, name: str, alone: bool) -> Tensor:
        """The pieces that this process writes, with `Source`s. It is `alone` if no other rank writes."""

    def signature(self, array: Any) -> tuple[str, Shape] | None:
        """The dtype and shape that `describe` would give; None if they are not known yet."""

    def revive(self, saved: Tensor, values: np.ndarray) -> Any:
        """An array on the CPU, of the kind saved. It takes over `values`."""

    def placement(self, template: Any) -> Hashable:
        """Equal for templates that one restored array can stand in for."""

    def like(self, template: Any, saved: Tensor, reader: "Reader") -> Later:
        """A new array with the template's placement."""

    def open(self, value: Any) -> Opened | None:
        """The framework's own containers and small values."""

    def live(self, value: Any) -> Live | None:
        """The framework's own stateful objects."""


def adapter(framework: str) -> Adapter:
    """Imports the framework, which may raise ImportError."""
    return cast(Adapter, importlib.import_module(f"casckpt._state.{_MODULES[framework]}"))


class Frameworks:
    """The adapters of the frameworks that are already imported: no value can belong to another."""

    def __init__(self) -> None:
        self.adapters = [adapter(name) for name in _MODULES if sys.modules.get(name)]
        self._by_type: dict[type, Adapter | None] = {}

    def of_array(self, value: Any) -> Adapter | None:
        kind = type(value)
        if kind not in self._by_type:
            self._by_type[kind] = next((each for each in self.adapters if isinstance(value, each.ARRAYS)), None)
        found = self._by_type[kind]
        return found if found and found.is_dense(value) else None
