"""One pass over a live value, which gives its tree."""

import functools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from casckpt._base.allocation import MANY, cycle_collector_paused
from casckpt._base.errors import CasckptError, CasckptWarning, UsageError
from casckpt._base.tokens import holds_token
from casckpt._format.contents import (
    CODE,
    MAX_DEPTH,
    LiveBlob,
    LiveTensor,
    Path,
    Tensor,
    Tree,
    Typed,
    map_nodes,
    path_text,
    tensors_in,
)
from casckpt._format.merge import SHARDED
from casckpt._state.adapter import SHARD, SUBCLASS, Arrays, Live, Opened, Unsupported
from casckpt._state.classes import KnownClasses, class_name, classes_within, is_namedtuple, is_plain, open_instance
from casckpt._state.collections import SCALARS, Unreadable
from casckpt._state.containers import (
    GENERATORS,
    PerRank,
    as_live,
    is_optimizer_state,
    known_classes,
    library_classes,
    open_value,
    parameter_names,
    plain_key,
)
from casckpt._state.frameworks.numpy.arrays import ArraySource
from casckpt._state.frameworks.registry import Frameworks
from casckpt._state.keys import key_note, with_key_note
from casckpt._state.replicas import Replicas
from casckpt._state.save import packing

_LONGEST_INLINE_BYTES = 4096
_MOST_KEYS_SHOWN = 12
_HOLDS_A_TOKEN = "it holds an access token. Keep that out of the state, as in an environment variable"
_PLAIN_KEYS = frozenset({str, int})
# The kinds of node that say nothing of their class. None is for subclasses of the built-in types.
_NEED_A_TEMPLATE = (None, "fields", "pytree", "path")


@dataclass(frozen=True)
class _Surroundings:
    """What lies around a value decides whether it can come back."""

    classes: KnownClasses = field(default_factory=KnownClasses)
    owner: object = None
    """The live object whose state this is."""
    owner_kind: str | None = None
    """Also set in an optimizer's state or a tensor subclass that no live object holds."""
    has_template: bool = True
    """False in what a fresh program starts empty: a deque, or an optimizer's state."""
    allows_code: bool = False
    has_static_leaves: bool = False
    per_rank: bool = False
    packs_below: int = 0
    """Only containers with a longer path are packed, since `resume` has to see the keys of the others."""


class Walker:
    """Turns a live value into a tree whose blobs read from it. `depth` counts the tree's nodes from 1 at its root.

    With `check`, it refuses whatever could not be resumed into a state that starts with `fresh_classes`, if those are
    known. With `may_withhold`, a single value that cannot be stored is left out, so that it does not cost the step.
    """

    subject = "state"
    packs = True

    def __init__(
        self,
        replicas: Replicas | None = None,
        *,
        check: bool = False,
        fresh_classes: set[type] | None = None,
        may_withhold: bool = False,
    ) -> None:
        self.frameworks = Frameworks()
        self.replicas = replicas
        """None for a process that saves alone."""
        self.withheld = ""
        """The place of a value that was left out, and why."""
        self.has_partitions = False
        """Whether some object says that each rank holds another slice of its state."""
        self._check, self._fresh_classes, self._may_withhold = check, fresh_classes, may_withhold
        # Merging the ranks may add a level.
        self._deepest = MAX_DEPTH - 1 if replicas else MAX_DEPTH
        self._root: object = None
        self._around = _Surroundings()
        # Holding each array keeps its identity from passing to another.
        self._seen: dict[Hashable, tuple[LiveTensor, object]] = {}
        self._open: set[int] = set()
        self._shards_met = 0
        self._helpers: dict[int, tuple[int, object]] = {}
        """For each helper object, by its `id`: its number, and itself to keep that `id` taken."""
        self._texts: dict[str, Path] = {}
        """The strings met, for one search of all: a token is rare, and a search has a high fixed cost."""
        self._labels: dict[str, Path] = {}
        """Keys and the text in `meta`, which cannot be left out."""
        self._tried_closing: set[type] = set()
        self._classes_within: dict[int, set[type]] = {}

    def root(self, value: object) -> Tree:
        self._root = value
        tree = self.walk(value, (), 1)
        if labels := _with_tokens(self._labels):
            raise UsageError(f"cannot save {self._place(min(labels.values(), key=len))}: {_HOLDS_A_TOKEN}")
        texts = _with_tokens(self._texts)
        for path in texts.values():
            self._withhold(path, _HOLDS_A_TOKEN)
        if not texts:
            return tree
        return map_nodes(tree, lambda _, node: Typed(CODE, None) if type(node) is str and node in texts else node)

    def tensor_of(self, parameter: Any) -> LiveTensor | None:
        """Looks up a parameter among the tensors that have been met. A slice of one is not found."""
        arrays = self.frameworks.of_array(parameter)
        seen = self._seen.get(arrays.identity(parameter.detach())) if arrays else None
        return seen[0] if seen else None

    def _withhold(self, path: Path, reason: str) -> None:
        if not self._may_withhold:
            raise UsageError(f"cannot save {self._place(path)}: {reason}")
        self.withheld = self.withheld or f"{self._place(path)}: {reason}"

    def walk(self, value: Any, path: Path, depth: int) -> Tree:
        kind = type(value)
        try:
            if depth > self._deepest:
                raise Unsupported(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it")
            if kind in SCALARS:
                if kind is str:
                    return self.text(value, path, self._texts)
                return self.bytes(value, path) if kind is bytes else value
            if adapter := self.frameworks.of_array(value):
                return self.array(adapter, value, path, depth)
            if id(value) in self._open:
                if value is self._around.owner:
                    return self._code(value)
                raise Unsupported("it contains itself. Remove the cycle")
            self._open.add(id(value))
            try:
                if (kind is dict or kind is list) and len(value) >= MANY:
                    with cycle_collector_paused():
                        return self._container(value, path, depth)
                return self._container(value, path, depth)
            finally:
                self._open.remove(id(value))
        except Unsupported as reason:
            raise UsageError(f"cannot save {self._place(path)}: {reason}") from None
        except (CasckptError, CasckptWarning, MemoryError):
            raise
        except Exception as error:
            raise UsageError(
                f"cannot save {self._place(path)}: reading this {kind.__name__} raised {type(error).__name__}: {error}"
            ) from error

    def _needs_template(self, value: object) -> None:
        """At a first save, refuses a value that cannot be made from nothing, in a place that starts empty."""
        if self._check and not self._around.has_template:
            raise Unsupported(
                f"a {type(value).__name__} would not come back from here, since a deque, an optimizer's state and a "
                "loader's start empty. Keep plain values here, or move it to where the script builds it before resume"
            )

    def _place(self, path: Path) -> str:
        place = self.subject + "".join(f"[{key!r}]" for key in path[:_MOST_KEYS_SHOWN])
        return f"{place}..." if len(path) > _MOST_KEYS_SHOWN else place

    def _walk_in(self, around: _Surroundings, value: object, path: Path, depth: int) -> Tree:
        outer, self._around = self._around, around
        try:
            return self.walk(value, path, depth)
        finally:
            self._around = outer

    def _container(self, value: Any, path: Path, depth: int) -> Tree:
        kind, walk, below = type(value), self.walk, depth + 1
        if kind not in packing.CONTAINERS:
            return self.other(value, path, depth)
        if len(value) >= packing.FEWEST_ITEMS and self._may_pack(path, depth) and (packed := self.pack(value, path)):
            return packed
        if kind is list or kind is tuple:
            items = [walk(child, (*path, index), below) for index, child in enumerate(value)]
            return items if kind is list else tuple(items)
        is_state = self.subject == "state"
        # Nearly all dicts go this short way.
        if kind is dict and is_state and _PLAIN_KEYS.issuperset(map(type, value)):
            self._labels["\n".join([key for key in value if type(key) is str])] = path
            return self._dict(value, value, path, below)
        keys = self._keys(value, path, below)
        # The state's own keys are always the template's.
        note = key_note(value, keys) if path and is_state else {}
        if kind is dict:
            return with_key_note(self._dict(value, keys, path, below + 1 if note else below), note)
        return with_key_note(set(keys) if kind is set else frozenset(keys), note)

    def _dict(self, value: dict[Any, object], keys: Iterable[Any], path: Path, below: int) -> Tree:
        entries = zip(keys, value.values(), strict=True)
        if not is_optimizer_state(value):
            return {key: self.walk(child, (*path, key), below) for key, child in entries}
        options = replace(self._owned_by("optimizer"), packs_below=MAX_DEPTH)
        moments = replace(options, has_template=False)
        return {
            key: self._walk_in(moments if key == "state" else options, child, (*path, key), below)
            for key, child in entries
        }

    def _owned_by(self, kind: str) -> _Surroundings:
        around = self._around
        return around if around.owner_kind else replace(around, classes=self._library_classes, owner_kind=kind)

    @functools.cached_property
    def _library_classes(self) -> KnownClasses:
        return library_classes(self.frameworks)

    def _may_pack(self, path: Path, depth: int) -> bool:
        return self.packs and len(path) > self._around.packs_below and depth + packing.ADDED_DEPTH <= self._deepest

    def pack(self, container: Collection[object], path: Path) -> Tree:
        """Stores a large container as columns. None if it cannot be."""
        return packing.pack(container, path_text(path), self._as_record)

    def _as_record(self, value: object) -> dict[str, Tree] | None:
        """What to store about the class of a packed item, if the item is just its fields."""
        if not is_plain(type(value)) or as_live(value, self.frameworks):
            return None
        opened = open_value(value, self.frameworks) or (open_instance(value) if self._around.owner_kind else None)
        if not opened or opened.kind not in ("fields", "instance"):
            return None
        if not is_namedtuple(type(value)) and list(opened.inner) != list(getattr(value, "__dict__", ())):
            return None
        self._check_class(value, opened, self._around)
        return {"kind": opened.kind, "class": class_name(type(value))}

    def _keys(self, given: Collection[object], path: Path, depth: int) -> list[Tree]:
        keys = [self._key(key, path, depth) for key in given]
        if len(set(keys)) < len(keys):
            raise Unsupported("two of its keys are the same once stored as plain values. Rename one")
        return keys

    def _key(self, given: object, path: Path, depth: int) -> Tree:
        key = given if type(given) is str else plain_key(given, self._deepest - depth)
        if isinstance(key, str):
            return self.text(key, path, self._labels)
        if isinstance(key, (tuple, frozenset)):
            return type(key)(self._key(part, path, depth) for part in key)
        return key

    def text(self, text: str, path: Path, among: dict[str, Path]) -> str:
        among[text] = path
        return text

    def bytes(self, data: bytes, path: Path) -> Tree:
        if holds_token(data):
            raise Unsupported("these bytes hold an access token. Remove it")
        if len(data) <= _LONGEST_INLINE_BYTES:
            return data
        source = ArraySource(np.frombuffer(data, np.uint8))
        return Tensor.whole("bytes", (len(data),), LiveBlob(path_text(path), "uint8", len(data), source))

    def array(self, adapter: Arrays, array: Any, path: Path, depth: int) -> Tree:
        identity = adapter.identity(array)
        seen = self._seen.get(identity)
        if seen is None:
            tensor = adapter.describe(array, path_text(path), not self.replicas)
            seen = self._seen[identity] = self.replicas.note_tensor(tensor) if self.replicas else tensor, array
        self._shards_met += SHARDED in seen[0].meta
        return seen[0]

    def other(self, value: Any, path: Path, depth: int) -> Tree:
        around = self._around
        if isinstance(value, Unreadable):
            if value.error:
                self._withhold(path, f"reading it raised {type(value.error).__name__}: {value.error}. Leave it out")
            return Typed(CODE, None)
        if live := as_live(value, self.frameworks):
            if not (around.owner_kind and live.kind in GENERATORS):
                self._needs_template(value)
            return self.live(value, live, path, depth)
        if opened := open_value(value, self.frameworks):
            return self._opened(value, opened, path, depth)
        may_stay = around.has_static_leaves or (around.allows_code and (callable(value) or type(value) is object))
        is_function = callable(value) and hasattr(value, "__name__")
        if (around.owner_kind or around.has_static_leaves) and not is_function and (opened := open_instance(value)):
            try:
                return self._opened(value, opened, path, depth)
            except UsageError:
                if not may_stay:
                    raise
        if may_stay:
            return self._code(value)
        if is_function:
            advice = "If it is part of a state_dict(), put the object itself into the state. If not, leave it out"
        else:
            advice = "Give it state_dict() and load_state_dict(), save its plain values instead, or leave it out"
        raise Unsupported(f"a {type(value).__name__} is not data. {advice}")

    def _code(self, value: object) -> Tree:
        self._needs_template(value)
        return Typed(CODE, None)

    def _opened(self, value: object, opened: Opened, path: Path, depth: int) -> Tree:
        around, meta = self._owned_by(SUBCLASS) if opened.kind == SUBCLASS else self._around, opened.meta
        self._shards_met += opened.kind == SHARD
        if opened.recipe:
            self._check_class(value, opened, around)
            meta = {"class": class_name(type(value)), **(meta if isinstance(meta, dict) else {})}
            if opened.recipe.needs_class and around.owner_kind:
                meta["number"] = self._helpers.setdefault(id(value), (len(self._helpers), value))[0]
        elif opened.kind in _NEED_A_TEMPLATE and not opened.is_box and not _comes_back(opened):
            self._needs_template(value)
            # Only mappings and sequences are made in a way that is guessed.
            if self._check and opened.kind is None and type(value) not in self._tried_closing:
                self._tried_closing.add(type(value))
                _try_closing(opened)
        inside = replace(
            around,
            has_template=around.has_template and opened.kind != "deque",
            allows_code=around.allows_code or opened.fixed,
            has_static_leaves=around.has_static_leaves or opened.has_static_leaves,
            per_rank=around.per_rank or isinstance(value, PerRank),
            packs_below=max(around.packs_below, len(path)) if opened.fixed else around.packs_below,
        )
        tree = self._walk_in(inside, opened.inner, path, depth + (opened.kind is not None))
        return Typed(opened.kind, tree, self._meta(meta, path, depth)) if opened.kind else tree

    def _check_class(self, value: object, opened: Opened, around: _Surroundings) -> None:
        """Refuses an instance that could not be made again, if the template is going to lack it."""
        recipe, kind = opened.recipe, type(value)
        assert recipe
        if around.has_template:
            is_lacking = recipe.needs_class and not opened.update and self._appeared_in(around, kind)
        else:
            is_lacking = recipe.needs_class or self._check
        if not is_lacking or around.classes.find(class_name(kind), recipe):
            return
        if not recipe.needs_class:
            self._needs_template(value)
            return
        owner = "the optimizer" if around.owner is None else type(around.owner).__name__
        raise Unsupported(
            f"a {kind.__name__} could not be made again on resume. Its class has to be at the top level of a module in "
            f"the package of {owner}, without methods such as __del__ or __setstate__. Or save its plain values"
        )

    def _appeared_in(self, around: _Surroundings, kind: type) -> bool:
        """Whether an object has come to hold a helper of this class since the script built it."""
        if not self._check or self._fresh_classes is None or kind in self._fresh_classes:
            return False
        if around.owner_kind != "object" or around.has_static_leaves:
            return False
        # One that its `state_dict` makes on the spot is there in a new process too.
        if id(around.owner) not in self._classes_within:
            self._classes_within[id(around.owner)] = classes_within(around.owner)
        return kind in self._classes_within[id(around.owner)]

    def live(self, value: object, live: Live, path: Path, depth: int) -> Tree:
        inside = _Surroundings(
            known_classes(value, live),
            value,
            live.kind,
            has_template=live.kind != "loader",
            allows_code=True,
            per_rank=self._around.per_rank,
            packs_below=len(path) if live.packs else MAX_DEPTH,
        )
        shards_before, meta = self._shards_met, live.meta
        # On every rank, as `state_dict` may be collective.
        tree = self._walk_in(inside, live.get(), path, depth + 1)
        if live.parameters and isinstance(meta, dict):
            meta = meta | {"names": [self._names.get(id(parameter)) for parameter in live.parameters]}
        node = Typed(live.kind, tree, self._meta(meta, path, depth))
        if self.replicas:
            has_shards = self._shards_met > shards_before
            self.replicas.note_object(path, node, live, is_per_rank=inside.per_rank, has_shards=has_shards)
        self.has_partitions |= live.is_partitioned
        return node

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return parameter_names(self._root, self.frameworks)

    def _meta(self, meta: object, path: Path, depth: int) -> Tree:
        if meta is None:
            return None
        texts, self._texts = self._texts, self._labels
        try:
            tree = self._walk_in(replace(self._around, packs_below=MAX_DEPTH), meta, path, depth + 1)
        finally:
            self._texts = texts
        if tensors_in(tree):
            raise Unsupported("its _metadata holds a tensor. Keep that in get_extra_state() instead")
        return tree


def _with_tokens(places: dict[str, Path]) -> dict[str, Path]:
    if not holds_token("\n".join(places).encode(errors="replace")):
        return {}
    return {text: path for text, path in places.items() if holds_token(text.encode(errors="replace"))}


def _comes_back(opened: Opened) -> bool:
    """Whether it is made again without a template, or its plain value is equal to it."""
    return (opened.kind is not None and isinstance(opened.meta, str)) or (
        not opened.kind and type(opened.inner) in SCALARS
    )


def _try_closing(opened: Opened) -> None:
    try:
        opened.close(opened.inner)
    except Unsupported as reason:
        raise Unsupported(f"it could not be resumed, as {reason}. Save a dict or a list instead") from None
