"""Turns live state into a tree whose blobs still read from the live tensors."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from casckpt._base.errors import UsageError, warn
from casckpt._base.tokens import holds_token, redact
from casckpt._format.contents import MAX_DEPTH, Blob, Path, Tensor, Tree, Typed, path_text, tensors_in
from casckpt._state.adapter import SHARDED, Arrays, Live, Source, Unsupported
from casckpt._state.containers import SCALARS, PerRank, as_live, open_value, plain_key
from casckpt._state.frameworks.numpy.arrays import ArraySource
from casckpt._state.frameworks.registry import Frameworks
from casckpt._state.generators import global_states
from casckpt._state.ranks import ON_RANK_0, layout

_LONGEST_INLINE_BYTES = 4096
_REPLICATED = ("module", "optimizer")
_MAY_HOLD_CODE = ("scheduler", "optimizer")


@dataclass(slots=True)
class Capture:
    tree: Tree
    rng: Tree
    blobs: list[Blob]
    """Those of `tree` and `rng`, each once."""
    nbytes: int
    pinned: bool
    """Whether some tensor would be copied faster into pinned memory."""
    sharded: bool
    """Whether this rank has to write pieces of a tensor that is spread over the ranks."""
    replicated_bytes: int
    """The part of `nbytes` that rank 0 saves for all."""


def capture(state: Any, *, rank: int = 0, ranks: int = 1, check: bool = False) -> Capture:
    """What this rank has to write of `state`. Until it is staged, the tensors must not change."""
    walker = Walker(rank, ranks)
    tree = walker.root(state)
    # After the tree: taking a loader's state may draw a seed.
    rng = Walker().walk(global_states(), ("<rng>",), 1)
    return _summary(tree, rng, walker)


def measure(state: Any, *, rank: int = 0, ranks: int = 1) -> tuple[int, bool, int]:
    """The arguments for `Stager.prepare`. Unlike `capture`, it has no side effects and refuses nothing."""
    measurer = _Measurer(rank, ranks)
    try:
        found = _summary(measurer.walk(state, (), 1), None, measurer)
    except UsageError:
        return 0, False, 0
    return found.nbytes, found.pinned, found.replicated_bytes


def _summary(tree: Tree, rng: Tree, walker: "Walker") -> Capture:
    tensors = dict.fromkeys(tensors_in(tree) + tensors_in(rng))
    blobs = [piece.blob for tensor in tensors for piece in tensor.pieces]
    pinned = any(isinstance(blob.read, Source) and blob.read.wants_pinned for blob in blobs)
    sharded = any(SHARDED in tensor.meta and tensor.pieces for tensor in tensors)
    replicated = sum(tensor.nbytes for tensor in tensors if tensor in walker.replicated)
    return Capture(tree, rng, blobs, sum(blob.size for blob in blobs), pinned, sharded, replicated)


class Walker:
    """One pass over a value. `depth` counts the tree's nodes from 1 at its root."""

    subject = "state"

    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        self.frameworks = Frameworks()
        self._rank, self._alone = rank, ranks == 1
        # Merging the ranks may add a level.
        self._deepest = MAX_DEPTH - (ranks > 1)
        # Holding each array keeps its identity from passing to another.
        self._seen: dict[Hashable, tuple[Tensor, Any]] = {}
        self._open: set[int] = set()
        self._texts: list[str] = []
        self._redacting = self._per_rank = self._code_allowed = False
        self._shards = 0
        self.replicated: set[Tensor] = set()
        """What rank 0 saves for all."""

    def root(self, value: Any) -> Tree:
        tree = self.walk(value, (), 1)
        # One search of all the text, since a token is rare and a search has a high fixed cost.
        if _holds_token("\n".join(self._texts)):
            self._redacting, self._seen = True, {}
            tree = self.walk(value, (), 1)
        return tree

    def walk(self, value: Any, path: Path, depth: int) -> Tree:
        kind = type(value)
        try:
            if depth > self._deepest:
                raise Unsupported(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it")
            if kind in SCALARS:
                if kind is str:
                    return self._text(value, path)
                return self.bytes(value, path) if kind is bytes else value
            if adapter := self.frameworks.of_array(value):
                return self.array(adapter, value, path, depth)
            if id(value) in self._open:
                raise Unsupported("it contains itself. Remove the cycle")
            self._open.add(id(value))
            tree = self._container(value, path, depth)
            self._open.remove(id(value))
            return tree
        except Unsupported as reason:
            place = self.subject + "".join(f"[{key!r}]" for key in path[:12]) + "..." * (len(path) > 12)
            raise UsageError(f"cannot save {place}: {reason}") from None

    def _container(self, value: Any, path: Path, depth: int) -> Tree:
        kind, walk, below = type(value), self.walk, depth + 1
        if kind is dict:
            keys = self._keys(value, path, below)
            return {key: walk(child, (*path, key), below) for key, child in zip(keys, value.values(), strict=True)}
        if kind is list or kind is tuple:
            return kind([walk(child, (*path, index), below) for index, child in enumerate(value)])
        if kind is set or kind is frozenset:
            return kind(self._keys(value, path, below))
        return self.other(value, path, depth)

    def _keys(self, given: Any, path: Path, depth: int) -> list[Tree]:
        keys = [self._key(key, path, depth) for key in given]
        if len(set(keys)) < len(keys):
            raise Unsupported("two of its keys are the same once stored as plain values. Rename one")
        return keys

    def _key(self, key: Any, path: Path, depth: int) -> Tree:
        if type(key) is not str:
            key = plain_key(key, self._deepest - depth)
        if type(key) in (tuple, frozenset):
            return type(key)(self._key(part, path, depth) for part in key)
        return self._text(key, path) if type(key) is str else key

    def _text(self, text: str, path: Path) -> str:
        if not self._redacting:
            self._texts.append(text)
        elif _holds_token(text):
            warn(f"an access token in {path_text((self.subject, *path))} was saved as '<token>'")
            return redact(text)
        return text

    def bytes(self, data: bytes, path: Path) -> Tree:
        if holds_token(data):
            raise Unsupported("these bytes hold an access token. Remove it")
        if len(data) <= _LONGEST_INLINE_BYTES:
            return data
        source = ArraySource(np.frombuffer(data, np.uint8))
        return Tensor.whole("bytes", (len(data),), Blob(path_text(path), "uint8", len(data), source))

    def array(self, adapter: Arrays, array: Any, path: Path, depth: int) -> Tree:
        identity = adapter.identity(array)
        seen = self._seen.get(identity)
        if seen is None:
            seen = self._seen[identity] = adapter.describe(array, path_text(path), self._alone), array
        self._shards += SHARDED in seen[0].meta
        return seen[0]

    def other(self, value: Any, path: Path, depth: int) -> Tree:
        if live := as_live(value, self.frameworks):
            return self.live(live, path, depth)
        if opened := open_value(value, self.frameworks):
            outer, self._per_rank = self._per_rank, self._per_rank or isinstance(value, PerRank)
            tree = self.walk(opened.inner, path, depth + (opened.kind is not None))
            self._per_rank = outer
            return Typed(opened.kind, tree, self._meta(opened.meta, path, depth)) if opened.kind else tree
        if self._code_allowed and callable(value):
            return Typed("code", None)
        raise Unsupported(
            f"a {type(value).__name__} is not data. Give it state_dict() and load_state_dict(), "
            "save its plain values instead, or leave it out"
        )

    def live(self, live: Live, path: Path, depth: int) -> Tree:
        outer, self._code_allowed = self._code_allowed, live.kind in _MAY_HOLD_CODE
        shards = self._shards
        # On every rank, as `state_dict` may be collective.
        tree = self.walk(live.get(), path, depth + 1)
        self._code_allowed = outer
        node = Typed(live.kind, tree, self._meta(live.meta, path, depth))
        if not self._alone and live.kind in _REPLICATED and not self._per_rank and shards == self._shards:
            if self._rank:
                return Typed(ON_RANK_0, None, layout(node))
            self.replicated.update(tensors_in(tree))
        return node

    def _meta(self, meta: Any, path: Path, depth: int) -> Tree:
        tree = self.walk(meta, path, depth + 1)
        if tensors_in(tree):
            raise Unsupported("its _metadata holds a tensor. Keep that in get_extra_state() instead")
        return tree


class _Measurer(Walker):
    def live(self, live: Live, path: Path, depth: int) -> Tree:
        # Other objects hold little, and may have no state yet or draw random numbers when asked for it.
        return super().live(live, path, depth) if live.kind in (*_REPLICATED, "nnx") else None


def _holds_token(text: str) -> bool:
    return holds_token(text.encode(errors="replace"))
