"""What a framework's adapter provides."""

import enum
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from casckpt._format.contents import Buffer, Path, Tensor, Tree
from casckpt._state.boxes import Shape
from casckpt._state.tensor_reader import TensorReader

Later = Callable[[], Any]
"""Makes a value, once the tensors that it needs have been fetched."""

SHARDED = "sharded"
"""In a tensor's `meta`: its pieces come from several ranks."""


class Unsupported(Exception):
    """Why a value cannot be used, and what to do. Whoever knows its path reports it."""


class Source:
    """A live array as a `Blob.read`: its bytes in C order, whatever its layout and device."""

    __slots__ = ()
    device: Any = None
    """If set, only the thread that captured the array may read it, and a `copy` is done only after `finish`."""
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

    def pin(self, memory: np.ndarray) -> Callable[[], None] | None:
        """If `wants_pinned`: page-locks `memory` where the driver allows, and returns what undoes that."""
        return None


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


class Mode(enum.Enum):
    """How closely a template has to match what was saved."""

    IN_PLACE = enum.auto()
    """The user's own entries: keys must match, and torch tensors are overwritten."""
    STRICT = enum.auto()
    """An object's state: its keys must be there. It gets new tensors, to load as it sees fit."""
    LOOSE = enum.auto()
    """Deeper in such state: only arrays must match."""


class Planning(Protocol):
    """What an adapter may ask of the planner. Differences are noted, not raised, so that one error lists them all."""

    reader: TensorReader

    def plan(self, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
        """Makes a value like `template` from `saved`."""

    def build(self, saved: Tree) -> Later:
        """Makes the value that `load` would give."""

    def is_array(self, value: object) -> bool: ...

    def check_array(self, template: object, saved: Tree, path: Path, *, written: bool) -> bool:
        """Whether `saved` fits `template`, which is `written` in place or else replaced."""

    def wants_all(self, path: Path) -> bool:
        """Whether `only=` takes in everything below `path`."""

    def differ(self, path: Path, problem: str) -> Later:
        """Notes a difference, which stops the restore before it changes anything."""

    def lacks(self, path: Path) -> None:
        """Notes that the checkpoint has nothing for `path`."""


@dataclass(slots=True)
class Live:
    """An object that is restored in place, through its own state."""

    kind: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    meta: Tree = None
    plan: Callable[[Planning, Tree, Path], Later | None] | None = None
    """Plans the restore from a saved dict. If it gives None, `set` gets a state modelled on what `get` gives."""


class Arrays(Protocol):
    """A module that handles one framework's arrays."""

    TYPES: tuple[type, ...]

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

    def like(self, template: Any, saved: Tensor, reader: TensorReader) -> Later:
        """A new array with the template's placement."""


@dataclass(frozen=True)
class Adapter:
    """A framework gives the parts that it has."""

    arrays: Arrays | None = None
    open: Callable[[object], Opened | None] | None = None
    """Recognises its containers and small values."""
    live: Callable[[object], Live | None] | None = None
    """Recognises its stateful objects."""
    rebuild: Mapping[str, Callable[[Any, Tree], object]] = field(default_factory=dict)
    """For each kind of `Typed` node that it can make with no template: from the value and the `meta`."""
