"""One pass over a live value, which gives its tree."""

import functools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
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
from casckpt._state.adapter import GENERATORS, OPTIMIZER_KEYS, SUBCLASS, Arrays, Opened, Stateful, Unsupported
from casckpt._state.classes import KnownClasses, class_name, is_namedtuple, is_plain, open_instance
from casckpt._state.collections import SCALARS, Unreadable
from casckpt._state.containers import PerRank, open_value, parameter_names
from casckpt._state.frameworks.numpy import ArraySource
from casckpt._state.frameworks.registry import arrays_of, as_stateful
from casckpt._state.keys import key_note, plain_key
from casckpt._state.replicas import Replicas
from casckpt._state.save import packing
from casckpt._state.save.first_save import FirstSaveCheck, Surroundings, require_helper_class

_LONGEST_INLINE_BYTES = 4096
_MOST_KEYS_SHOWN = 12
_HOLDS_A_TOKEN = "it holds an access token. Keep that out of the state, as in an environment variable"
_PLAIN_KEYS = frozenset({str, int})


class Walker:
    """Turns a live value into a tree whose blobs read from it. `depth` counts the tree's nodes from 1 at its root.

    `replicas` hears of what other ranks may hold too, and `check` refuses what would not come back. A single
    value that cannot be stored is left out and noted in `withheld`, so that it need not cost the step.
    """

    subject = "state"
    """What error messages call the root."""

    def __init__(self, replicas: Replicas | None = None, check: FirstSaveCheck | None = None) -> None:
        self.replicas = replicas
        self.withheld = ""
        """The first value that was left out, and why."""
        self._check = check
        self._deepest = MAX_DEPTH - 1 if replicas else MAX_DEPTH  # Merging the ranks may add a level.
        self._root: object = None
        self._around = Surroundings()
        self._ancestors: set[int] = set()
        self._arrays: dict[Hashable, tuple[LiveTensor, object]] = {}
        """For each array, by its identity: its tensor, and the array itself to keep that identity taken."""
        self._helpers: dict[int, tuple[int, object]] = {}
        """For each helper object, by its `id`: its number, and the object itself to keep that `id` taken."""
        self._texts: dict[str, Path] = {}
        """The strings met. They are searched for tokens all at once, since a search has a high fixed cost."""
        self._labels: dict[str, Path] = {}
        """The same for keys and the text in `meta`, which cannot be left out."""

    def root(self, value: object) -> Tree:
        """Returns the tree of a whole value, or raises `UsageError` with the path of what cannot be stored."""
        self._root = value
        tree = self.walk(value, (), 1)
        if labels := _with_tokens(self._labels):
            raise UsageError(f"cannot save {self._place(min(labels.values(), key=len))}: {_HOLDS_A_TOKEN}")
        texts = _with_tokens(self._texts)
        if not texts:
            return tree
        self._withhold(next(iter(texts.values())), _HOLDS_A_TOKEN)
        return map_nodes(tree, lambda _, node: Typed(CODE, None) if type(node) is str and node in texts else node)

    def tensor_of(self, parameter: Any) -> LiveTensor | None:
        """Looks up a parameter among the tensors that have been met. A slice of one is not found."""
        arrays = arrays_of(parameter)
        seen = self._arrays.get(arrays.identity(parameter.detach())) if arrays else None
        return seen[0] if seen else None

    def walk(self, value: Any, path: Path, depth: int) -> Tree:
        """Returns the tree of one value."""
        kind = type(value)
        try:
            if depth > self._deepest:
                raise Unsupported(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it")
            if kind in SCALARS:
                if kind is str:
                    return self.text(value, path, self._texts)
                return self.bytes(value, path) if kind is bytes else value
            is_builtin = kind in packing.CONTAINERS
            if not is_builtin and (arrays := arrays_of(value)):
                return self.array(arrays, value, path, depth)
            if id(value) in self._ancestors:
                if value is self._around.owner:
                    return self._code(value)
                raise Unsupported("it contains itself. Remove the cycle")
            self._ancestors.add(id(value))
            try:
                if not is_builtin:
                    return self.other(value, path, depth)
                if len(value) < MANY:
                    return self._builtin(value, path, depth)
                with cycle_collector_paused():
                    return self._builtin(value, path, depth)
            finally:
                self._ancestors.remove(id(value))
        except Unsupported as reason:
            raise UsageError(f"cannot save {self._place(path)}: {reason}") from None
        except (CasckptError, CasckptWarning, MemoryError):
            raise
        except Exception as error:
            raise UsageError(
                f"cannot save {self._place(path)}: reading this {kind.__name__} raised {type(error).__name__}: {error}"
            ) from error

    def _walk_in(self, around: Surroundings, value: object, path: Path, depth: int) -> Tree:
        outer, self._around = self._around, around
        try:
            return self.walk(value, path, depth)
        finally:
            self._around = outer

    def _place(self, path: Path) -> str:
        place = self.subject + "".join(f"[{key!r}]" for key in path[:_MOST_KEYS_SHOWN])
        return f"{place}..." if len(path) > _MOST_KEYS_SHOWN else place

    def _withhold(self, path: Path, reason: str, amount: str = "") -> None:
        self.withheld = self.withheld or f"{amount}{self._place(path)}: {reason}"

    def text(self, text: str, path: Path, among: dict[str, Path]) -> str:
        """Returns a string as it is stored, and notes it for the search for tokens."""
        among[text] = path
        return text

    def bytes(self, data: bytes, path: Path) -> Tree:
        """Returns short bytes as they are, and long ones as a tensor."""
        if holds_token(data):
            raise Unsupported("these bytes hold an access token. Remove it")
        if len(data) <= _LONGEST_INLINE_BYTES:
            return data
        source = ArraySource(np.frombuffer(data, np.uint8))
        return Tensor.whole("bytes", (len(data),), LiveBlob(path_text(path), "uint8", len(data), source))

    def array(self, arrays: Arrays, array: Any, path: Path, depth: int) -> Tree:
        """Returns an array's tensor. Tied arrays get the same one."""
        identity = arrays.identity(array)
        seen = self._arrays.get(identity)
        if seen is None:
            tensor = arrays.describe(array, path_text(path), not self.replicas)
            seen = self._arrays[identity] = (self.replicas.note_tensor(tensor) if self.replicas else tensor, array)
        return seen[0]

    def _builtin(self, value: Any, path: Path, depth: int) -> Tree:
        may_pack = len(path) > self._around.packs_below and depth + packing.ADDED_DEPTH <= self._deepest
        if may_pack and len(value) >= packing.FEWEST_ITEMS and (packed := self.pack(value, path)):
            return packed
        if not isinstance(value, list | tuple):
            return self.keyed(value, path, depth + 1)
        items = [self.walk(child, (*path, index), depth + 1) for index, child in enumerate(value)]
        return items if type(value) is list else tuple(items)

    def keyed(self, value: Any, path: Path, below: int) -> Tree:
        """Returns the tree of a dict, set or frozenset, whose items lie at the depth `below`."""
        if type(value) is dict and _PLAIN_KEYS.issuperset(map(type, value)):  # As nearly all are.
            self._labels["\n".join([key for key in value if type(key) is str])] = path
            return self.with_keys(value, value, path, below)
        keys = self.plain_keys(value, path, below)
        # The state's own keys are always the template's.
        if path and (note := key_note(value, keys)):
            return Typed("fields", self.with_keys(value, keys, path, below + 1), {"keys": note})
        return self.with_keys(value, keys, path, below)

    def plain_keys(self, given: Collection[object], path: Path, depth: int) -> list[Tree]:
        """Returns a dict's keys or a set's members as they are stored."""
        keys = [self._with_texts(plain_key(key, self._deepest - depth), path) for key in given]
        if len(set(keys)) < len(keys):
            raise Unsupported("two of its keys are the same once stored as plain values. Rename one")
        return keys

    def _with_texts(self, key: Tree, path: Path) -> Tree:
        if isinstance(key, tuple | frozenset):
            return type(key)(self._with_texts(part, path) for part in key)
        return self.text(key, path, self._labels) if isinstance(key, str) else key

    def with_keys(self, value: Any, keys: Iterable[Any], path: Path, below: int) -> Tree:
        """Returns the tree of a dict, set or frozenset, given its stored keys."""
        if type(value) is not dict:
            return set(keys) if type(value) is set else frozenset(keys)
        entries = zip(keys, value.values(), strict=True)
        if not value.keys() >= OPTIMIZER_KEYS:
            return {key: self.walk(child, (*path, key), below) for key, child in entries}
        options = replace(self._owned_by("optimizer"), packs_below=MAX_DEPTH)
        moments = replace(options, has_template=False)
        return {
            key: self._walk_in(moments if key == "state" else options, child, (*path, key), below)
            for key, child in entries
        }

    def _owned_by(self, kind: str) -> Surroundings:
        """Returns the surroundings inside an optimizer's state or a tensor subclass, which may have no owner."""
        around = self._around
        return around if around.owner_kind else replace(around, classes=self._library_classes, owner_kind=kind)

    @functools.cached_property
    def _library_classes(self) -> KnownClasses:
        return KnownClasses.of_libraries()

    def pack(self, container: Collection[object], path: Path) -> Tree:
        """Returns a large container as columns, or None if it has to be stored item by item."""
        return packing.pack(container, path_text(path), self._record_meta)

    def _record_meta(self, value: object) -> dict[str, Tree] | None:
        """Returns what to store about the class of a packed item, if the item is no more than its fields."""
        if not is_plain(type(value)) or as_stateful(value):
            return None
        opened = open_value(value) or (open_instance(value) if self._around.owner_kind else None)
        if not opened or not opened.recipe or opened.kind not in ("fields", "instance"):
            return None
        if not is_namedtuple(type(value)) and list(opened.inner) != list(getattr(value, "__dict__", ())):
            return None
        self._check_opened(value, opened, self._around)
        return {"kind": opened.kind, "class": class_name(type(value))}

    def other(self, value: Any, path: Path, depth: int) -> Tree:
        """Returns the tree of a value that is neither a scalar, an array nor a built-in container."""
        around = self._around
        if isinstance(value, Unreadable):
            if value.error:
                self._withhold(path, f"reading it raised {type(value.error).__name__}: {value.error}. Leave it out")
            return Typed(CODE, None)
        if stateful := as_stateful(value):
            if self._check and not (around.owner_kind and stateful.kind in GENERATORS):
                self._check.require_template(value, around)
            return self.stateful(value, stateful, path, depth)
        if opened := open_value(value):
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
        """Returns the node for a value that is not stored, and stays the template's."""
        if self._check:
            self._check.require_template(value, self._around)
        return Typed(CODE, None)

    def _check_opened(self, value: object, opened: Opened, around: Surroundings) -> None:
        # Every save checks this much, since an optimizer may make its helpers only after the first.
        if opened.recipe and opened.recipe.needs_class and not around.has_template:
            require_helper_class(type(value), opened.recipe, around)
        elif self._check:
            self._check.check_opened(value, opened, around)

    def _opened(self, value: object, opened: Opened, path: Path, depth: int) -> Tree:
        """Returns the tree of a container, a record or a helper object."""
        around = self._owned_by(SUBCLASS) if opened.kind == SUBCLASS else self._around
        self._check_opened(value, opened, around)
        meta = opened.meta
        if opened.recipe:
            meta = {"class": class_name(type(value)), **(meta if isinstance(meta, dict) else {})}
            if opened.recipe.needs_class and around.owner_kind:
                meta["number"] = self._helpers.setdefault(id(value), (len(self._helpers), value))[0]
        inside = replace(
            around,
            has_template=around.has_template and opened.kind != "deque",
            allows_code=around.allows_code or opened.has_fixed_keys,
            has_static_leaves=around.has_static_leaves or opened.has_static_leaves,
            is_per_rank=around.is_per_rank or isinstance(value, PerRank),
            packs_below=max(around.packs_below, len(path)) if opened.has_fixed_keys else around.packs_below,
        )
        if opened.kind is None:
            return self._walk_in(inside, opened.inner, path, depth)
        return Typed(opened.kind, self._walk_in(inside, opened.inner, path, depth + 1), self._meta(meta, path, depth))

    def stateful(self, value: object, stateful: Stateful, path: Path, depth: int) -> Tree:
        """Returns the tree of an object's state. Every rank asks for that state, as the call may be collective."""
        inside = Surroundings(
            KnownClasses.of_object(value, stateful),
            value,
            stateful.kind,
            has_template=stateful.kind != "loader",
            allows_code=True,
            is_per_rank=self._around.is_per_rank,
            packs_below=len(path) if stateful.packs else MAX_DEPTH,
        )
        state, meta = stateful.get(), stateful.meta
        if problem := stateful.unsaved():
            self._withhold(path, problem, "a part of ")
        tree = self._walk_in(inside, state, path, depth + 1)
        if stateful.parameters and isinstance(meta, dict):
            meta = meta | {"names": [self._parameter_names.get(id(each)) for each in stateful.parameters]}
        node = Typed(stateful.kind, tree, self._meta(meta, path, depth))
        if self.replicas:
            self.replicas.note_object(path, node, stateful, inside.is_per_rank)
        return node

    @functools.cached_property
    def _parameter_names(self) -> dict[int, str]:
        return parameter_names(self._root)

    def _meta(self, meta: object, path: Path, depth: int) -> Tree:
        """Returns the tree of a node's `meta`. Its strings count as labels, and nothing in it is packed."""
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
    """Returns those of the strings that hold an access token."""
    if not holds_token("\n".join(places).encode(errors="replace")):
        return {}
    return {text: path for text, path in places.items() if holds_token(text.encode(errors="replace"))}
