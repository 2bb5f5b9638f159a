"""Turns a stored tree into objects, with no template. Only the types listed here are ever made."""

import contextlib
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from casckpt._base.errors import CasckptError, DamagedError
from casckpt._format.contents import Fetcher, Ranks, Tensor, Tree, Typed
from casckpt._format.dtypes import ITEM_SIZES, numpy_dtype
from casckpt._state.adapter import Adapter, Later
from casckpt._state.containers import FACTORIES, GENERATORS
from casckpt._state.frameworks.registry import adapter
from casckpt._state.ranks import ABSENT, for_rank
from casckpt._state.tensor_reader import TensorReader

_FRAMEWORKS = {"numpy": "numpy", "numpy.scalar": "numpy", "torch": "torch", "jax": "jax", "jax.key": "jax"}
_TORCH_KINDS = {f"torch.{name}" for name in ("Size", "dtype", "device", "qscheme", "quantized", "sparse")}
_AS_STORED = {
    *("module", "optimizer", "scheduler", "loader", "object", "nnx"),
    *("fields", "pytree", "enum", "path", "code", ABSENT),
    *GENERATORS,
}


def with_metadata(made: Any, metadata: Tree) -> Any:
    """Gives a state dict the versions of the modules that it was taken from."""
    if metadata is not None:
        made._metadata = OrderedDict((name, dict(entry)) for name, entry in metadata.items())
    return made


_REBUILD: dict[str, Callable[[Any, Tree], Any]] = {
    "OrderedDict": lambda value, meta: with_metadata(OrderedDict(value.items()), meta),
    "Counter": lambda value, meta: Counter(dict(value.items())),
    "defaultdict": lambda value, meta: defaultdict(FACTORIES.get(meta), value),
    "deque": deque,
    "bytearray": lambda value, meta: bytearray(memoryview(value)),
    "range": lambda value, meta: range(*value),
    "numpy.dtype": lambda value, meta: numpy_dtype(value if value in ITEM_SIZES else ""),
}


def build(tree: Tree, fetcher: Fetcher, *, rank: int | None = None) -> Any:
    """Where the ranks differ it gives the value of `rank`, or a list of them all."""
    reader = TensorReader()
    with malformed_is_damage():
        make = Builder(reader).plan(tree if rank is None else for_rank(tree, rank))
    reader.fetch(fetcher)
    with malformed_is_damage():
        return make()


@contextlib.contextmanager
def malformed_is_damage() -> Iterator[None]:
    try:
        yield
    except CasckptError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise DamagedError(f"the checkpoint holds a malformed value: {error!r}") from error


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
    made: list[Any] = []

    def get() -> Any:
        if not made:
            made.append(make())
        return made[0]

    return get


class Builder:
    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._tensors: dict[Tensor, Later] = {}

    def plan(self, tree: Tree) -> Later:
        kind = type(tree)
        if kind is Tensor:
            if tree not in self._tensors:
                self._tensors[tree] = once(self._tensor(tree))
            return self._tensors[tree]
        if kind is dict:
            entries = {key: self.plan(child) for key, child in tree.items()}
            return lambda: {key: make() for key, make in entries.items()}
        if kind is list or kind is tuple:
            items = [self.plan(child) for child in tree]
            return lambda: kind([make() for make in items])
        if kind is Ranks:
            return self.plan(list(tree.values))
        if kind is Typed:
            return self._typed(tree)
        return tree.copy if kind is set else lambda: tree

    def _tensor(self, tensor: Tensor) -> Later:
        take = self._reader.want(tensor)
        if tensor.kind == "bytes":
            return lambda: take().tobytes()
        if tensor.kind not in _FRAMEWORKS:
            raise _unknown(tensor.kind)
        framework = _installed(_FRAMEWORKS[tensor.kind])
        arrays = framework.arrays if framework else None
        return (lambda: arrays.revive(tensor, take())) if arrays else take

    def _typed(self, typed: Typed) -> Later:
        make = self.plan(typed.value)
        if typed.kind in _AS_STORED or (typed.kind in _TORCH_KINDS and not _installed("torch")):
            return make
        if typed.kind in _TORCH_KINDS:
            rebuild = adapter("torch").rebuild[typed.kind]
        elif typed.kind in _REBUILD:
            rebuild = _REBUILD[typed.kind]
        else:
            raise _unknown(typed.kind)
        return lambda: rebuild(make(), typed.meta)
