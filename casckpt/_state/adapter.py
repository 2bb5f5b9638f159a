"""The terms in which an adapter describes a library's values.

Apart from Python's scalars and built-in containers, a value is one of three things:

- an array, which its library's `Arrays` reads and makes;
- a `Stateful` object, such as a module, which gives its state and loads it again;
- an `Opened` value, such as a dataclass, which is taken apart into plain containers and put together again.
"""

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from casckpt._format.contents import Buffer, LiveTensor, Path, Tensor, Tree
from casckpt._state.boxes import Shape
from casckpt._state.tensor_reader import TensorReader

if TYPE_CHECKING:
    from casckpt._state.restore.planner import Planner

Later = Callable[[], Any]
"""Makes or restores a value, once the tensors that it needs have been fetched."""

STRIDES = "strides"
"""In a tensor's `meta`: its strides in elements, if it was not in C order."""
DEVICE = "device"
"""In a tensor's `meta`: the type of device that it was on, if not the CPU."""
SUBCLASS = "torch.subclass"
"""The kind of node for a tensor that keeps its values in other tensors."""
SHARD = "torch.shard"
"""The kind of node for one rank's part of a DTensor over a subclass, which cannot be cut in another way."""
GENERATORS = frozenset({"random.Random", "numpy.Generator", "numpy.RandomState", "torch.Generator"})
"""The kinds of node for random number generators."""
OPTIMIZER_KEYS = frozenset({"param_groups", "state"})
"""A dict with these keys is an optimizer's `state_dict()`. Its "state" is empty until the optimizer has stepped."""


class Unsupported(Exception):
    """Says why a value cannot be saved or restored, and what to do. The caller adds the value's path."""


class RolledBack(Exception):
    """An object's loader failed, and the object has its earlier values again. The failure is the cause."""


def saved_strides(saved: Tensor) -> Shape | None:
    """Returns the tensor's strides, or None for C order. They are only a hint, so any that do not fit are ignored."""
    strides = saved.meta.get(STRIDES)
    if not isinstance(strides, tuple):
        return None
    numbers = tuple(stride for stride in strides if isinstance(stride, int) and 0 <= stride < 2**59)
    return numbers if len(numbers) == len(saved.shape) else None


class LiveSource:
    """Reads a live array's bytes in C order, whatever its layout and device. It serves as a `LiveBlob.read`."""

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
        """Fills `out` with the bytes from `offset` on."""
        raise NotImplementedError

    def finish(self) -> None:
        """Waits for the copies from `device`."""

    def pin(self, memory: np.ndarray) -> Callable[[], None] | None:
        """Page-locks `memory` where the driver allows, and returns what undoes that. Called only if `wants_pinned`."""
        return None


class FetchedSource(LiveSource):
    """Reads an array that has to leave its device whole. The host's copy is kept until its last byte has been read."""

    __slots__ = ("_fetch", "_fetched", "_size", "device")

    def __init__(self, device: object, size: int, fetch: Callable[[], LiveSource]) -> None:
        self.device, self._size, self._fetch = device, size, fetch
        self._fetched: LiveSource | None = None

    def copy(self, offset: int, out: np.ndarray) -> None:
        fetched = self._fetched or self._fetch()
        self._fetched = fetched if offset + len(out) < self._size else None
        fetched.copy(offset, out)


@dataclass(frozen=True)
class Arrays:
    """The functions that handle one library's arrays."""

    types: tuple[type, ...]
    describe: Callable[[Any, str, bool], LiveTensor]
    """Returns the pieces that this process writes. It takes the array, its name, and whether no other rank writes."""
    signature: Callable[[Any], tuple[str, Shape] | None]
    """Returns the dtype and shape that a saved tensor has to have, or None if any will do."""
    revive: Callable[[Tensor, np.ndarray], object]
    """Makes an array on the CPU, in C order. It takes over the memory of the values."""
    like: Callable[[Any, Tensor, TensorReader], Later]
    """Plans a new array with a template's device and sharding."""
    overwrite: Callable[[Any, Tensor, TensorReader], Later] | None = None
    """If set, it plans writing into a template, which is how all arrays among the user's own entries are restored."""
    arrange: Callable[[Any, Tensor, bool, object], object] | None = None
    """Gives a revived array its saved layout. With the flag it also goes to a device: that of the last argument."""
    is_dense: Callable[[Any], bool] = lambda array: True
    """Whether it is one grid of numbers. Any other array goes to `Adapter.open`."""
    identity: Callable[[Any], Hashable] = id
    """Returns a key that is equal for tied arrays, as long as both exist."""
    placement: Callable[[Any], Hashable] = id
    """Returns a key that is equal for templates that one restored array can stand in for."""


@dataclass(frozen=True)
class Recipe:
    """How to make an instance of a stored class when the template has none. It calls no method of the class."""

    accepts: Callable[[type], bool]
    make: Callable[[Any, Any, Mapping[str, Any]], object]
    """Takes the class, the restored value and the node's `meta`."""
    needs_class: bool = False
    """Whether the plain value is no substitute. That is so for a helper object, but not for a record or an enum."""


@dataclass(slots=True)
class Opened:
    """A value seen as the plain `inner` value that is stored for it. `close` makes one like it around another."""

    kind: str | None
    """The kind of `Typed` node to store. With None, `inner` is stored alone."""
    inner: Any
    close: Callable[[Any], object]
    meta: Tree = None
    has_fixed_keys: bool = False
    """Whether `close` needs exactly the keys of `inner`."""
    is_wrapper: bool = False
    """Whether `close` takes a value of any type."""
    has_static_leaves: bool = False
    """Whether anything in it that is not data stays the template's."""
    recipe: Recipe | None = None
    """If set, the name of the class is stored too."""
    refill: Callable[[Any], object] | None = None
    """Like `close`, but changes the value itself. It is used among the user's own entries, not in an object's state."""
    update: Callable[[Any], object] | None = None
    """The same for a tensor subclass. It is used wherever a plain tensor would be overwritten."""


class Mode(enum.Enum):
    """How closely a template has to match what was saved."""

    IN_PLACE = enum.auto()
    """For the user's own entries: keys must match, and torch tensors are overwritten."""
    STRICT = enum.auto()
    """For an object's state: its keys must be there. It gets new tensors, to load as it sees fit."""
    LOOSE = enum.auto()
    """For what lies deeper in such state: keys may come and go."""


@dataclass(slots=True)
class Stateful:
    """An object that is saved and restored through its own state."""

    kind: str
    get: Callable[[], Any]
    set: Callable[[Any], object] | None
    """Loads a state. It may be None if `plan` always does the work."""
    meta: Tree = None
    plan: Callable[["Planner", Tree, Path], Later | None] | None = None
    """Plans the restore from a saved dict. If it returns None, `set` gets a state modelled on what `get` gives."""
    owner: object = None
    """The object whose package may supply helper classes, if the value in the state is only a wrapper around it."""
    parameters: Sequence[object] = ()
    """The arrays that an optimizer trains."""
    packs: bool = True
    """Whether large containers in its state may be packed, which hides their items from `plan`."""
    unsaved: Callable[[], str | None] = lambda: None
    """Says what the object holds just now that `get` cannot give, and what to do about it."""
    unsynchronized: Callable[[], Collection[str]] | None = None
    """Returns the keys of its state in which ranks may differ. Only if it is set are the other values compared."""
    is_partitioned: bool = False
    """Whether each rank holds another slice of its state."""


@dataclass(frozen=True)
class Adapter:
    """All that casckpt knows of one library. An adapter gives only the parts that its library has."""

    arrays: Arrays | None = None
    open: Callable[[object], Opened | None] = lambda value: None
    """Recognises the library's containers and small values."""
    stateful: Callable[[object], Stateful | None] = lambda value: None
    """Recognises its stateful objects."""
    rebuild: Mapping[str, Callable[[Any, Tree], object]] = field(default_factory=dict)
    """For each kind of `Typed` node that it can make with no template, a function of the value and the `meta`."""
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    """For each of its kinds of `Typed` node that name a class, how to make an instance."""
    named_parameters: Callable[[object], Iterable[tuple[str, object]]] = lambda value: ()
    """Returns a module's parameters, by their keys in its state."""
    extensions: Callable[[], Iterable[type]] = tuple
    """Returns the optimizer and tensor classes that are imported. Their packages may supply helper classes."""
    note_built: Callable[[object, bool], None] = lambda value, is_rollback: None
    """Notes the settings of the optimizers and schedulers in a value. See `hyperparameters.note` for the flag."""
