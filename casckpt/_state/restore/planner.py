"""Compares a live template with a stored tree, and works out how to restore it. Changes nothing."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from casckpt._base.tokens import redact
from casckpt._format.contents import MAX_DEPTH, Path, Tensor, Tree, Typed, bare, path_text, tensors_in
from casckpt._format.selection import Selection
from casckpt._state.adapter import Arrays, Later, Live, Mode, Opened, Unsupported
from casckpt._state.containers import (
    GENERATORS,
    SCALARS,
    as_live,
    open_value,
    plain_key,
    saved_metadata,
)
from casckpt._state.frameworks.registry import Frameworks
from casckpt._state.ranks import same
from casckpt._state.restore.build import Builder, once, with_metadata
from casckpt._state.tensor_reader import TensorReader


def _nothing() -> None:
    """Stands for the plan of something that cannot be restored."""


def _described(saved: Tree) -> str:
    saved = bare(saved)
    if type(saved) is Tensor:
        return f"a tensor of shape {saved.shape}"
    return "None" if saved is None else f"a value of type {type(saved).__name__}"


class Planner:
    """`plan` notes differences instead of raising, so that one error can list them all."""

    def __init__(self, selection: Selection | None) -> None:
        self.frameworks = Frameworks()
        self.reader = TensorReader()
        self.builder = Builder(self.reader)
        self.differences: list[tuple[Path, str]] = []
        self.last: list[Later] = []
        """Restores the generator objects, after whatever might draw from them."""
        self._selection = selection
        self._written: dict[Hashable, tuple[Any, Tensor, Path]] = {}
        self._made: dict[Hashable, Later] = {}

    def differ(self, path: Path, problem: str) -> Later:
        self.differences.append((path, problem))
        return _nothing

    def build(self, saved: Tree) -> Later:
        return self.builder.plan(saved)

    def is_array(self, value: object) -> bool:
        return self.frameworks.of_array(value) is not None

    def wants_all(self, path: Path) -> bool:
        return self._selection is None or self._selection.matches(path)

    def lacks(self, path: Path) -> None:
        if self.wants_all(path):
            self.differ(path, "is not in the checkpoint")

    def plan(self, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        try:
            return self._plan(template, saved, path, mode)
        except Unsupported as reason:
            return self.differ(path, f"cannot be restored: {reason}")

    def _plan(self, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        kind = type(template)
        if type(saved) is Typed and saved.kind == "code":
            return lambda: template
        if kind is str and type(saved) is str and "<token>" in saved and redact(template) == saved:
            return lambda: template
        if kind in SCALARS or kind is set or kind is frozenset:
            return self.builder.plan(saved)
        if adapter := self.frameworks.of_array(template):
            return self._array(adapter, template, saved, path, mode)
        if kind is dict:
            return self._dict(template, saved, path, mode)
        if kind is list or kind is tuple:
            return self._sequence(template, saved, path, mode)
        if live := as_live(template, self.frameworks):
            return self._live(live, template, saved, path)
        if opened := open_value(template, self.frameworks):
            return self._opened(opened, template, saved, path, mode)
        return self.builder.plan(saved)

    def _holds_state(self, template: Any) -> bool:
        """Whether there is an array or a live object in it, which replacing it outright would drop."""
        waiting, seen = [template], {}
        while waiting:
            value = waiting.pop()
            if type(value) in SCALARS or id(value) in seen:
                continue
            seen[id(value)] = value
            if type(value) in (dict, list, tuple):
                waiting.extend(value.values() if type(value) is dict else value)
            elif self.frameworks.of_array(value):
                if value.shape or getattr(value, "requires_grad", False):
                    return True
            elif as_live(value, self.frameworks):
                return True
            elif type(value) not in (set, frozenset) and (opened := open_value(value, self.frameworks)):
                waiting.append(opened.inner)
        return False

    def _replace(self, template: Any, saved: Tree, path: Path, problem: str = "") -> Later:
        if self._holds_state(template) or not self.wants_all(path):
            return self._mismatch(template, saved, path, problem)
        return self.builder.plan(saved)

    def _mismatch(self, template: Any, saved: Tree, path: Path, problem: str = "") -> Later:
        kinds = f"is of type {type(template).__name__}, but the checkpoint has {_described(saved)}"
        return self.differ(path, problem or kinds)

    def check_array(self, template: Any, saved: Tree, path: Path, *, written: bool) -> bool:
        """Whether `saved` fits `template`, which is `written` in place or else replaced."""
        adapter = self.frameworks.of_array(template)
        assert adapter
        before = len(self.differences)
        try:
            signature = adapter.signature(template)
        except Unsupported as reason:
            self.differ(path, f"cannot be restored: {reason}")
            return False
        if type(saved) is not Tensor:
            self._mismatch(template, saved, path)
        elif signature:
            for name, own, stored in zip(("dtype", "shape"), signature, (saved.dtype, saved.shape), strict=True):
                if own != stored:
                    self.differ(path, f"has {name} {own}, but {stored} in the checkpoint")
            if written:
                _, other, place = self._written.setdefault(adapter.identity(template), (template, saved, path))
                if other is not saved and not same(other, saved):
                    self.differ(path, f"is tied to {path_text(place)}, but they differ in the checkpoint")
        return len(self.differences) == before

    def _array(self, adapter: Arrays, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        signature = adapter.signature(template)
        overwrite = getattr(adapter, "overwrite", None) if mode is Mode.IN_PLACE else None
        if signature is None:
            return self.builder.plan(saved)
        # An empty array stands for one that grows, and a counter may be an array or a number.
        if 0 in signature[1] and not (type(saved) is Tensor and signature == (saved.dtype, saved.shape)):
            return self.builder.plan(saved)
        if not signature[1] and not overwrite and type(saved) in SCALARS:
            return self.builder.plan(saved)
        if not self.check_array(template, saved, path, written=bool(overwrite)):
            return _nothing
        if overwrite:
            return overwrite(template, saved, self.reader)  # type: ignore[no-any-return]
        key = (saved, adapter.placement(template))
        if key not in self._made:
            self._made[key] = once(adapter.like(template, saved, self.reader))
        return self._made[key]

    def _dict(self, template: dict[Any, Any], saved: Tree, path: Path, mode: Mode, open_ended: bool = False) -> Later:
        entries = bare(saved)
        if type(entries) is not dict:
            return self._replace(template, saved, path)
        below = Mode.LOOSE if mode is Mode.STRICT else mode
        parts: dict[Any, Later] = {}
        own = {plain_key(key, MAX_DEPTH): key for key in template}
        for name, key in own.items():
            place = (*path, name)
            if name in entries:
                parts[key] = self.plan(template[key], entries[name], place, below)
            elif not self.wants_all(place):
                parts[key] = lambda value=template[key]: value  # type: ignore[misc]
            elif (mode is not Mode.LOOSE and not open_ended) or self._holds_state(template[key]):
                self.lacks(place)
        extra = [name for name in entries if name not in own]
        fixed = bool(extra) and mode is Mode.IN_PLACE and not open_ended and self._holds_state(template)
        for name in extra:
            if fixed and any(tensor.shape for tensor in tensors_in(entries[name])):
                self.differ((*path, name), "is in the checkpoint, but not in the state")
            parts[name] = self.builder.plan(entries[name])
        # The saved order, which loops over the dict depend on.
        order = [own.get(name, name) for name in entries] if self.wants_all(path) else list(parts)
        return lambda: {key: parts[key]() for key in order}

    def _sequence(self, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        items, kind = bare(saved), type(template)
        if type(items) is dict and not self.wants_all(path):
            make = self._dict(dict(enumerate(template)), items, path, mode)
            return lambda: kind(make().values())
        if type(items) not in (list, tuple):
            return self._replace(template, saved, path)
        if len(items) != len(template) and self._holds_state(template):
            return self.differ(path, f"has {len(template)} items, but {len(items)} in the checkpoint")
        below = mode if mode is Mode.IN_PLACE and len(items) == len(template) else Mode.LOOSE
        parts = [
            self.plan(template[index] if index < len(template) else None, item, (*path, index), below)
            for index, item in enumerate(items)
        ]
        return lambda: kind([make() for make in parts])

    def _opened(self, opened: Opened, template: Any, saved: Tree, path: Path, mode: Mode) -> Later:
        inner, close = opened.inner, opened.close
        if opened.is_box:
            make = self.plan(inner, saved, path, mode)
        elif opened.kind in ("torch.sparse", "torch.quantized"):
            return self.builder.plan(saved)
        elif opened.kind == "enum":
            return self._member(type(template), saved, path)
        elif not _alike(inner, bare(saved)) and self.wants_all(path):
            return self._replace(template, saved, path)
        elif type(inner) is dict:
            if opened.fixed:
                mode = Mode.STRICT if mode is Mode.LOOSE else mode
                for name in bare(saved).keys() - inner.keys():
                    self.differ((*path, name), f"is in the checkpoint, but not in {type(template).__name__}")
            make = self._dict(inner, saved, path, mode, isinstance(template, Counter | defaultdict))
        else:
            make = self.plan(inner, bare(saved), path, mode)
        if opened.kind == "OrderedDict":
            return lambda: with_metadata(close(make()), saved_metadata(saved))
        return lambda: close(make())

    def _member(self, kind: type, saved: Tree, path: Path) -> Later:
        try:
            member = kind(bare(saved))
        except ValueError:
            if saved is not None:
                return self.differ(path, f"is a {kind.__name__}, which has no value {bare(saved)!r}")
            member = None
        return lambda: member

    def _live(self, live: Live, template: Any, saved: Tree, path: Path) -> Later:
        if live.plan:
            if type(bare(saved)) is not dict:
                return self._mismatch(template, saved, path)
            if make := live.plan(self, saved, path):
                return make
        if not self.wants_all(path) and live.kind != "nnx":
            return self.differ(path, "can only be restored whole. Name all of it in only=...")
        if live.kind in GENERATORS:
            if type(saved) is not Typed or (saved.kind, saved.meta) != (live.kind, live.meta):
                return self.differ(path, "is not the kind of generator that was saved")
            state = self.builder.plan(saved)
            self.last.append(lambda: live.set(state()))
            return lambda: template
        own = None
        # Asking a loader for its state would start its workers and draw a seed. Another object may have
        # none to give before it has run, which leaves nothing to check.
        if live.kind != "loader":
            with contextlib.suppress(Exception):
                own = live.get()
        if isinstance(own, dict) and type(bare(saved)) is not dict:
            return self._mismatch(template, saved, path)
        mode = {"object": Mode.STRICT, "nnx": Mode.IN_PLACE}.get(live.kind, Mode.LOOSE)
        state = self.plan(own, saved.value if type(saved) is Typed and saved.kind == live.kind else saved, path, mode)

        def load() -> Any:
            live.set(state())
            return template

        return load


def _alike(inner: Any, saved: Tree) -> bool:
    if type(inner) in (list, tuple):
        return type(saved) in (list, tuple)
    return type(inner) is type(saved) or (type(inner) is bytes and type(saved) is Tensor)
