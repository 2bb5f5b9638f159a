"""Makes the objects of a stored tree, with no template. It makes only the types listed here, and `KnownClasses`."""

import contextlib
import functools
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError, warn
from casckpt._format.contents import CODE, PACKED, Fetcher, Ranks, Tensor, Tree, Typed
from casckpt._format.frame import typed
from casckpt._format.merge import ABSENT
from casckpt._state.adapter import DEVICE, GENERATORS, OPTIMIZER_KEYS, SHARD, STRIDES, SUBCLASS, Later, Unsupported
from casckpt._state.classes import RECIPES, STANDARD_MAKERS, KnownClasses
from casckpt._state.collections import FACTORIES, with_metadata
from casckpt._state.frameworks.registry import installed_adapter
from casckpt._state.keys import saved_key_note
from casckpt._state.restore.unpacking import Unpacker
from casckpt._state.tensor_reader import TensorReader

_FRAMEWORKS = {"numpy": "numpy", "numpy.scalar": "numpy", "torch": "torch", "jax": "jax", "jax.key": "jax"}
"""The library that makes each kind of tensor."""
_AS_STORED = {
    *("module", "optimizer", "scheduler", "loader", "object", "nnx"),
    *("fields", "instance", SUBCLASS, SHARD, "pytree", "enum", "path", CODE, ABSENT),
}
"""The kinds of node that give their plain value, unless their class is known."""


def _python_generator(state: Any, meta: Tree) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


_REBUILD: dict[str, Callable[[Any, Any], object]] = {
    "OrderedDict": lambda value, meta: with_metadata(OrderedDict(value.items()), meta),
    "Counter": lambda value, meta: Counter(dict(value.items())),
    "defaultdict": lambda value, meta: defaultdict(FACTORIES.get(meta), value),
    "deque": deque,
    "random.Random": _python_generator,
    "bytearray": lambda value, meta: bytearray(memoryview(value)),
    "range": lambda value, meta: range(*value),
}


@dataclass(frozen=True)
class Fidelity:
    """How far beyond plain values a tree is rebuilt. The defaults are what `load` gives."""

    layout: bool = False
    """Whether arrays get their saved strides."""
    classes: KnownClasses | None = None
    """The classes of which instances may be made."""
    in_object: bool = False
    """Whether the value is for a stateful object's loader, which expects its tensors on their devices."""
    near: object = None
    """An array on the device to use for those."""
    helpers: dict[int, Later] | None = None
    """Set where helper objects may be. It has them by their numbers, so that one that was shared stays so."""
    insists: bool = False
    """Whether a helper of an unknown class is an error. If not, it comes as a dict of its fields."""

    def with_helpers(self) -> "Fidelity":
        """Allows helpers in an optimizer's state or a tensor subclass, which may lie outside any stateful object."""
        return self if self.helpers is not None else replace(self, classes=KnownClasses.of_libraries(), helpers={})

    def shared(self, saved: Tree, plan: Callable[[], Later]) -> Later:
        """Returns the result of `plan`, or the earlier plan if `saved` is a helper that has been met before."""
        number = saved.meta.get("number") if isinstance(saved, Typed) and isinstance(saved.meta, dict) else None
        if self.helpers is None or not isinstance(number, int):
            return plan()
        if number not in self.helpers:
            self.helpers[number] = once(plan())
        return self.helpers[number]


def build(tree: Tree, fetcher: Fetcher) -> Any:
    """Makes the objects of a stored tree. Where the ranks differ, it gives a list of their values."""
    reader = TensorReader()
    with malformed_is_damage():
        make = Builder(reader).plan(tree, Fidelity())
    reader.fetch(fetcher)
    with malformed_is_damage():
        return make()


@contextlib.contextmanager
def malformed_is_damage() -> Iterator[None]:
    """Reports errors as damage. It is only for code that reads a stored tree and calls nothing of the user's."""
    try:
        yield
    except CasckptError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise DamagedError(f"the checkpoint holds a malformed value: {error!r}") from error
    except RuntimeError as error:
        # This is how torch and JAX report a lack of memory or of a backend, neither of which is damage.
        raise CasckptError(f"a value of the checkpoint could not be made in this process: {error}") from error


def once(make: Later) -> Later:
    """Returns a function that gives the same object each time, which keeps a tie."""
    made: list[object] = []

    def get() -> object:
        if not made:
            made.append(make())
        return made[0]

    return get


class Builder:
    """Plans new objects. It asks `reader` for the tensors, and each plan can be run once those are fetched."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._tensors: dict[Tensor, Later] = {}

    def plan(self, tree: Tree, fidelity: Fidelity) -> Later:
        """Plans the value of any tree."""
        if isinstance(tree, Tensor):
            if tree not in self._tensors:
                self._tensors[tree] = once(self._tensor(tree, fidelity))
            return self._tensors[tree]
        if isinstance(tree, dict):
            if tree.keys() >= OPTIMIZER_KEYS:
                # This is bound for `load_state_dict`, and the layout decides the last bits of later steps.
                fidelity = replace(fidelity.with_helpers(), layout=True)
            entries = {key: self.plan(child, fidelity) for key, child in tree.items()}
            return lambda: {key: make() for key, make in entries.items()}
        if isinstance(tree, (list, tuple)):
            kind, items = type(tree), [self.plan(child, fidelity) for child in tree]
            return lambda: kind([make() for make in items])
        if isinstance(tree, Ranks):
            return self.plan(list(tree.values), fidelity)
        if isinstance(tree, Typed):
            return fidelity.shared(tree, lambda: self._typed(tree, fidelity))
        return tree.copy if isinstance(tree, set) else lambda: tree

    def _tensor(self, tensor: Tensor, fidelity: Fidelity) -> Later:
        take = self._reader.want(tensor)
        if tensor.kind == "bytes":
            return lambda: take().tobytes()
        if tensor.kind not in _FRAMEWORKS:
            raise _unknown(tensor.kind)
        adapter = installed_adapter(_FRAMEWORKS[tensor.kind])
        if not adapter or not adapter.arrays:
            return take
        revive, arrange = adapter.arrays.revive, adapter.arrays.arrange
        if arrange and fidelity.layout and (STRIDES in tensor.meta or DEVICE in tensor.meta):
            return lambda: arrange(revive(tensor, take()), tensor, fidelity.in_object, fidelity.near)
        return lambda: revive(tensor, take())

    def _typed(self, node: Typed, fidelity: Fidelity) -> Later:
        """Plans a typed node: as an instance of its class, as a known kind of value, or as its plain value."""
        if node.kind == PACKED:
            return Unpacker(self._reader, functools.partial(_instance_maker, fidelity)).plan(node)
        if node.kind == SUBCLASS:
            fidelity = fidelity.with_helpers()
        make = self.plan(node.value, fidelity)
        if fidelity.classes and node.kind == "fields" and (note := saved_key_note(node)):
            keys = {name: self.plan(key, fidelity) for name, key in note.items()}
            return lambda: _with_keys(make(), keys)
        if make_instance := _instance_maker(fidelity, node.kind, node.meta):
            return lambda: make_instance(make())
        # A generator is made only where a helper would be. Elsewhere its state is what the user can apply.
        is_plain = node.kind in _AS_STORED or (node.kind in GENERATORS and fidelity.helpers is None)
        if is_plain or not (rebuild := _rebuilder(node.kind)):
            return make
        return lambda: rebuild(make(), node.meta)


def _with_keys(made: Any, keys: Mapping[object, Later]) -> object:
    """Returns the dict or set with these keys in place of their plain values."""
    renamed = [keys[name]() if name in keys else name for name in made]
    return dict(zip(renamed, made.values(), strict=True)) if isinstance(made, dict) else type(made)(renamed)


def _rebuilder(kind: str) -> Callable[[Any, Tree], object] | None:
    """Returns the function that makes a value of this kind, or None if its library is not installed."""
    if kind in _REBUILD:
        return _REBUILD[kind]
    framework = kind.partition(".")[0]
    if framework in ("numpy", "torch"):
        adapter = installed_adapter(framework)
        if not adapter:
            return None
        if kind in adapter.rebuild:
            return adapter.rebuild[kind]
    raise _unknown(kind)


def _instance_maker(fidelity: Fidelity, kind: str, meta: Tree) -> Callable[[Any], object] | None:
    """Returns the function that makes an instance of the class that `meta` names, or None to leave the value plain."""
    if fidelity.classes and isinstance(meta, str):
        return STANDARD_MAKERS.get((kind, meta))
    if not fidelity.classes or not isinstance(meta, dict) or "class" not in meta:
        return None
    if kind != SUBCLASS:
        recipe = RECIPES[kind]
    elif torch := installed_adapter("torch"):
        recipe = torch.recipes[kind]
    else:
        return None
    name = typed(meta["class"], str)
    if found := fidelity.classes.find(name, recipe):
        return lambda value: recipe.make(found, value, meta)
    if recipe.needs_class and fidelity.insists:
        raise Unsupported(
            f"the checkpoint holds a {name!r:.200}, which the template lacks. Such a class has to be a plain one "
            "from the object's own package, and imported already"
        )
    if recipe.needs_class:
        warn(f"a {name!r:.200} is loaded as a dict of its fields; for the object itself, import its package first")
    return None


def _unknown(kind: str) -> CasckptError:
    return CasckptError(f"the checkpoint holds a value of unknown kind {kind!r}. A newer casckpt may read it")
