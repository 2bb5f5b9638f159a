"""What a framework's adapter provides."""

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from casckpt._format.contents import Buffer, LiveTensor, Path, Tensor, Tree
from casckpt._state.boxes import Shape
from casckpt._state.hyperparameters import Intent
from casckpt._state.tensor_reader import TensorReader

Later = Callable[[], Any]
"""Makes a value, once the tensors that it needs have been fetched."""

STRIDES = "strides"
"""In a tensor's `meta`: its strides in elements, if it was not in C order."""
DEVICE = "device"
"""In a tensor's `meta`: the type of device that it was on, if not the CPU."""
SUBCLASS = "torch.subclass"
"""The kind of node for a tensor that keeps its values in other tensors."""
SHARD = "torch.shard"
"""The kind of node for one rank's part of a DTensor over a subclass, which cannot be cut in another way."""


class Unsupported(Exception):
    """Why a value cannot be used, and what to do. Whoever knows its path reports it."""


def saved_strides(saved: Tensor) -> Shape | None:
    """The tensor's strides, or None for C order. They are only a hint, so any that do not fit it are ignored."""
    strides = saved.meta.get(STRIDES)
    if not isinstance(strides, tuple):
        return None
    numbers = tuple(stride for stride in strides if isinstance(stride, int) and 0 <= stride < 2**59)
    return numbers if len(numbers) == len(saved.shape) else None


class LiveSource:
    """A live array as a `LiveBlob.read`: its bytes in C order, whatever its layout and device."""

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
        """Page-locks `memory` where the driver allows, and returns what undoes that. Called only if `wants_pinned`."""
        return None


@dataclass(frozen=True)
class Recipe:
    """How to make an instance of a stored class when the template has none. It calls no method of the class."""

    accepts: Callable[[type], bool]
    make: Callable[[Any, Any, Mapping[str, Any]], object]
    """From the class, the restored value and the node's `meta`."""
    needs_class: bool = False
    """Whether the bare value is no substitute."""


@dataclass(slots=True)
class Opened:
    """A container seen as its plain `inner` value. `close` makes one like it around another such value."""

    kind: str | None
    """Of the `Typed` node to store; None stores `inner` alone."""
    inner: Any
    close: Callable[[Any], object]
    meta: Tree = None
    fixed: bool = False
    """Whether `close` needs exactly the keys of `inner`."""
    is_box: bool = False
    """Whether `close` takes a value of any type."""
    has_static_leaves: bool = False
    """Whether whatever is not data in it stays the template's."""
    recipe: Recipe | None = None
    """If set, the name of the class is stored too."""
    update: Callable[[Any], object] | None = None
    """Like `close`, but changes the container itself, for one that others refer to."""
    refill: Callable[[Any], object] | None = None
    """The same for a mutable container among the user's own entries. One inside an object's state gets `close`."""


class Mode(enum.Enum):
    """How closely a template has to match what was saved."""

    IN_PLACE = enum.auto()
    """The user's own entries: keys must match, and torch tensors are overwritten."""
    STRICT = enum.auto()
    """An object's state: its keys must be there. It gets new tensors, to load as it sees fit."""
    LOOSE = enum.auto()
    """Deeper in such state: keys may come and go."""


class Planning(Protocol):
    """What an adapter may ask of the planner. Differences are noted, not raised, so that one error lists them all."""

    reader: TensorReader
    last: list[Later]
    """Runs after all entries are restored."""
    checks: list[Later]
    """Runs once the tensors are fetched, before anything changes. Each may call `differ`."""
    intent: Intent

    def plan(self, template: object, saved: Tree, path: Path, mode: Mode) -> Later:
        """Makes a value like `template` from `saved`."""

    def plan_for_loader(self, template: object, saved: Tree, path: Path) -> Later:
        """Like `plan`, but shapes may differ, since the value goes to code that has the last word on them."""

    def build(self, saved: Tree, near: object = None) -> Later:
        """Makes a value without a template. What was saved from a device goes to that of the array `near`."""

    def is_array(self, value: object) -> bool: ...

    def check_array(self, template: object, saved: Tree, path: Path, *, written: bool) -> bool:
        """Whether `saved` fits `template`, which is `written` in place or else replaced."""

    def name_of(self, parameter: object) -> str | None:
        """The parameter's path, if it belongs to a module in the state."""

    def wants_all(self, path: Path) -> bool:
        """Whether `only=` takes in everything below `path`."""

    def differ(self, path: Path, problem: str, *, unless_doubted: str | None = None) -> Later:
        """Notes a difference, which stops the restore before it changes anything."""

    def doubt(self, path: Path, problem: str) -> None:
        """Notes a difference that the object's own loader may cope with. It is reported if the loader fails."""

    def lacks(self, path: Path) -> None:
        """Notes that the checkpoint has nothing for `path`."""


class RolledBack(Exception):
    """An object's loader failed, and the object has its earlier values again. The failure is the cause."""


@dataclass(slots=True)
class Live:
    """An object that is restored in place, through its own state."""

    kind: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    meta: Tree = None
    plan: Callable[[Planning, Tree, Path], Later | None] | None = None
    """Plans the restore from a saved dict. If it gives None, `set` gets a state modelled on what `get` gives."""
    parameters: Sequence[object] = ()
    """The arrays that an optimizer trains. It is a replica only if replicated modules hold them all."""
    unsynchronized: Callable[[], Collection[str]] | None = None
    """The keys of its state in which replicas may differ. If set, the first save compares samples of the rest."""
    owner: object = None
    """The object that it stands for, if that is not the value in the state, which may be a wrapper."""
    packs: bool = True
    """Whether large containers in its state may be packed, which hides their items from `plan`."""
    is_partitioned: bool = False
    """Whether each rank holds another slice of its state."""


class Arrays(Protocol):
    """A module that handles one framework's arrays."""

    TYPES: tuple[type, ...]
    OVERWRITES: bool
    """Whether every array among the user's own entries is given to `overwrite`."""

    def is_dense(self, array: Any, /) -> bool:
        """Whether it is one grid of numbers. If not, it is for `open`."""

    def identity(self, array: Any, /) -> Hashable:
        """A key that is equal for tied arrays, as long as both exist."""

    def describe(self, array: Any, name: str, alone: bool, /) -> LiveTensor:
        """The pieces that this process writes, with `LiveSource`s. It is `alone` if no other rank writes."""

    def signature(self, array: Any, /) -> tuple[str, Shape] | None:
        """The dtype and shape that `describe` would give; None if they are not known yet."""

    def revive(self, saved: Tensor, values: np.ndarray) -> object:
        """An array on the CPU, of the kind saved, in C order. It takes over `values`."""

    def arrange(self, array: Any, saved: Tensor, to_device: bool, near: object) -> object:
        """Gives a revived array its saved layout and, with `to_device`, the kind of device it was saved from."""

    def placement(self, template: Any) -> Hashable:
        """A key that is equal for templates that one restored array can stand in for."""

    def like(self, template: Any, saved: Tensor, reader: TensorReader) -> Later:
        """A new array with the template's placement."""

    def overwrite(self, template: Any, saved: Tensor, reader: TensorReader) -> Later:
        """Makes an array as `like` does, but is free to use the template's memory."""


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
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    """For each kind of `Typed` node that names a class."""
    named_parameters: Callable[[object], Iterable[tuple[str, object]]] | None = None
    """Those of a module, by their keys in its state; none for any other value."""
    extensions: Callable[[], Iterable[type]] | None = None
    """The optimizer and tensor classes that are loaded. Their packages supply classes where no live object does."""
    note_built: Callable[[object, bool], None] | None = None
    """Notes the settings of the optimizers and schedulers in a value. See `hyperparameters.note` for the flag."""
