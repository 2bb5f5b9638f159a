"""Turns a stored tree into objects, with no template. It makes only the types listed here, and `KnownClasses`."""

import contextlib
import functools
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError, warn
from casckpt._format.contents import CODE, PACKED, Fetcher, Ranks, Tensor, Tree, Typed
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype
from casckpt._format.frame import typed
from casckpt._format.merge import ABSENT
from casckpt._state.adapter import DEVICE, STRIDES, SUBCLASS, Adapter, Later, Unsupported
from casckpt._state.classes import RECIPES, STANDARD, KnownClasses
from casckpt._state.collections import FACTORIES
from casckpt._state.containers import GENERATORS, is_optimizer_state, library_classes
from casckpt._state.frameworks.registry import Frameworks, adapter
from casckpt._state.keys import key_nodes
from casckpt._state.ranks import for_rank
from casckpt._state.restore.unpacking import Unpacker
from casckpt._state.tensor_reader import TensorReader

_FRAMEWORKS = {"numpy": "numpy", "numpy.scalar": "numpy", "torch": "torch", "jax": "jax", "jax.key": "jax"}
_TORCH_KINDS = {f"torch.{name}" for name in ("Size", "dtype", "device", "qscheme", "quantized", "sparse")}
_AS_STORED = {
    *("module", "optimizer", "scheduler", "loader", "object", "nnx"),
    *("fields", "instance", SUBCLASS, "torch.shard", "pytree", "enum", "path", CODE, ABSENT),
    *GENERATORS,
}


def with_metadata(made: Any, metadata: Mapping[str, Any] | None) -> object:
    """Gives a state dict the versions of the modules that it was taken from."""
    if metadata is not None:
        made._metadata = OrderedDict((name, dict(entry)) for name, entry in metadata.items())
    return made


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
    "numpy.dtype": lambda value, meta: numpy_dtype(value if value in ITEM_SIZES else ""),
}


@dataclass(frozen=True)
class Fidelity:
    """How far beyond plain values a tree is rebuilt. The defaults are what `load` gives."""

    layout: bool = False
    classes: KnownClasses | None = None
    in_object: bool = False
    """Whether it is for a live object's loader, which expects its tensors on their devices."""
    near: object = None
    """An array on the device to use."""
    helpers: dict[int, Later] | None = None
    """Set where helper objects may be. It has them by their numbers, so that one that was shared stays so."""
    insists: bool = False
    """Whether a helper of an unknown class is an error. If not, it comes as its fields."""

    def with_helpers(self) -> "Fidelity":
        """Allows helpers in an optimizer's state or a tensor subclass, which may lie outside any live object."""
        return self if self.helpers is not None else replace(self, classes=library_classes(Frameworks()), helpers={})

    def shared(self, saved: Tree, plan: Callable[[], Later]) -> Later:
        number = saved.meta.get("number") if isinstance(saved, Typed) and isinstance(saved.meta, dict) else None
        if self.helpers is None or not isinstance(number, int):
            return plan()
        if number not in self.helpers:
            self.helpers[number] = once(plan())
        return self.helpers[number]


def build(tree: Tree, fetcher: Fetcher, *, rank: int | None = None) -> Any:
    """Makes the objects of a stored tree. Where the ranks differ, it gives the value of `rank`, or a list of all."""
    reader = TensorReader()
    with malformed_is_damage():
        make = Builder(reader).plan(tree if rank is None else for_rank(tree, rank), Fidelity())
    reader.fetch(fetcher)
    with malformed_is_damage():
        return make()


@contextlib.contextmanager
def malformed_is_damage() -> Iterator[None]:
    """Reports errors as damage. Only for code that reads a stored tree and calls nothing of the user's."""
    try:
        yield
    except CasckptError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise DamagedError(f"the checkpoint holds a malformed value: {error!r}") from error
    except RuntimeError as error:
        # This is how torch and JAX report a lack of memory or of a backend, neither of which is damage.
        raise CasckptError(f"a value of the checkpoint could not be made in this process: {error}") from error


@functools.cache
def _installed(framework: str) -> Adapter | None:
    try:
        return adapter(framework)
    except ModuleNotFoundError:
        return None


def _unknown(kind: str) -> CasckptError:
    return CasckptError(f"the checkpoint holds a value of unknown kind {kind!r}. A newer casckpt may read it")


def once(make: Later) -> Later:
    """Gives the same object each time, which keeps a tie."""
    made: list[object] = []

    def get() -> object:
        if not made:
            made.append(make())
        return made[0]

    return get


class Builder:
    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._tensors: dict[Tensor, Later] = {}

    def plan(self, tree: Tree, fidelity: Fidelity) -> Later:
        if isinstance(tree, Tensor):
            if tree not in self._tensors:
                self._tensors[tree] = once(self._tensor(tree, fidelity))
            return self._tensors[tree]
        if isinstance(tree, dict):
            # This is bound for `load_state_dict`, and the layout decides the last bits of later steps.
            below = replace(fidelity.with_helpers(), layout=True) if is_optimizer_state(tree) else fidelity
            entries = {key: self.plan(child, below) for key, child in tree.items()}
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
        framework = _installed(_FRAMEWORKS[tensor.kind])
        if not framework or not (arrays := framework.arrays):
            return take
        if fidelity.layout and (STRIDES in tensor.meta or DEVICE in tensor.meta):
            return lambda: arrays.arrange(arrays.revive(tensor, take()), tensor, fidelity.in_object, fidelity.near)
        return lambda: arrays.revive(tensor, take())

    def _typed(self, node: Typed, fidelity: Fidelity) -> Later:
        if node.kind == PACKED:
            return Unpacker(self._reader, functools.partial(_maker, fidelity)).plan(node)
        if node.kind == SUBCLASS:
            fidelity = fidelity.with_helpers()
        make = self.plan(node.value, fidelity)
        if fidelity.classes and node.kind == "fields" and (nodes := key_nodes(node)):
            keys = {name: self.plan(each, fidelity) for name, each in nodes.items()}
            return lambda: _with_keys(make(), keys)
        if make_instance := _maker(fidelity, node.kind, node.meta):
            return lambda: make_instance(make())
        if node.kind in GENERATORS and fidelity.helpers is not None and (revive := _generator_maker(node.kind)):
            return lambda: revive(make(), node.meta)
        if node.kind in _AS_STORED or (node.kind in _TORCH_KINDS and not _installed("torch")):
            return make
        if node.kind in _TORCH_KINDS:
            rebuild = adapter("torch").rebuild[node.kind]
        elif node.kind in _REBUILD:
            rebuild = _REBUILD[node.kind]
        else:
            raise _unknown(node.kind)
        return lambda: rebuild(make(), node.meta)


def _with_keys(made: Any, keys: Mapping[object, Later]) -> object:
    """The dict or set with these keys in place of their plain values."""
    renamed = [keys[name]() if name in keys else name for name in made]
    return dict(zip(renamed, made.values(), strict=True)) if isinstance(made, dict) else type(made)(renamed)


def _generator_maker(kind: str) -> Callable[[Any, Tree], object] | None:
    if kind in _REBUILD:
        return _REBUILD[kind]
    framework = _installed(kind.partition(".")[0])
    return framework.rebuild[kind] if framework else None


def _maker(fidelity: Fidelity, kind: str, meta: Tree) -> Callable[[Any], object] | None:
    """What makes an instance of the class that `meta` names; None to leave the value plain."""
    if fidelity.classes and isinstance(meta, str):
        return STANDARD.get((kind, meta))
    if not fidelity.classes or not isinstance(meta, dict) or "class" not in meta:
        return None
    if kind == SUBCLASS and not _installed("torch"):
        return None
    recipe = adapter("torch").recipes[kind] if kind == SUBCLASS else RECIPES[kind]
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
