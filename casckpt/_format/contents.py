"""A checkpoint's contents as plain values and typed bytes: what `_state` and `_files` hand to the store.

A **tree** is None, a bool, int, float, complex, str or bytes; a list, tuple, set, frozenset or dict of trees
(exactly these types; keys and set members are scalars, tuples or frozensets); or a `Tensor`, `Typed` or
`Ranks`. The same `Tensor` object in two places is a tie, and loads as one.

A tensor's bytes are in `LiveBlob`s until they are stored, and in `Blob`s from then on. All else is frozen, and the
containers of a tree are never changed either: storing, rounding and merging return new contents.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

from casckpt._backends.modes import withheld_by
from casckpt._format.dtypes import ITEM_SIZES

Buffer = bytes | bytearray | memoryview
Path = tuple[Any, ...]
"""The keys and indexes that lead to a node of a tree."""
Read = Callable[[int, int], Buffer]
"""Gives the flat bytes at an offset and of a size."""

CHUNK_SIZE = 2 << 20
ID_SIZE = 32
INLINE_SIZE = 64
"""A blob up to this size is kept in the manifest, where it costs less than an id and an index row."""
MAX_DEPTH = 100
MAX_DIMENSIONS = 64
CODE = "code"
"""The kind of node that stands for a function, or for anything else that stays the template's."""
PACKED = "packed"
"""The kind of `Typed` node that holds a large container column by column. Its items have no paths of their own."""
NO_META: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, eq=False, slots=True)
class Blob:
    """A stored run of `size` bytes of `dtype` elements, cut into chunks of `CHUNK_SIZE`."""

    name: str
    """The name by which the next step finds a base for its deltas. It need not be unique."""
    dtype: str
    size: int
    stored: bytes
    """The bytes themselves up to `INLINE_SIZE`, else the chunk ids, joined."""
    flaws: int | None = None
    """`HAS_NAN`, `HAS_INF` or 0. None if it is not known whether its bytes were searched."""

    @property
    def ids(self) -> list[bytes]:
        """The ids of its chunks. A blob that is kept in the manifest has none."""
        stored = self.stored
        if self.size <= INLINE_SIZE:
            return []
        return [stored[start : start + ID_SIZE] for start in range(0, len(stored), ID_SIZE)]

    def chunks(self) -> Iterator[tuple[bytes, int, int]]:
        """Yields each stored chunk's id, offset and size."""
        for number, chunk_id in enumerate(self.ids):
            offset = number * CHUNK_SIZE
            yield chunk_id, offset, min(CHUNK_SIZE, self.size - offset)


@dataclass(eq=False, slots=True)
class LiveBlob:
    """Bytes that are not stored yet, such as those of a tensor in use, of a snapshot, or of a file."""

    name: str
    dtype: str
    size: int
    read: Read
    """Gives the bytes at an offset and of a size, both multiples of the item size, perhaps as a view of live memory.

    It may be asked for the same bytes again. Any thread may call it, unless it has a `device`.
    Taking the snapshot replaces it with one that reads the copy.
    """


AnyBlob = Blob | LiveBlob
if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    B = TypeVarWithDefault("B", bound=AnyBlob, default=Blob, covariant=True)
else:
    B = TypeVar("B")


@dataclass(frozen=True, eq=False, slots=True)
class Piece(Generic[B]):
    """A box of a tensor, in C order. The blob's dtype is narrower than the tensor's if it was rounded."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    blob: B

    def with_blob(self, blob: AnyBlob) -> "Piece[Any]":
        """Returns a copy with another blob. A subclass keeps its other fields."""
        whole: Piece[Any] = self
        return Piece(self.start, self.shape, blob) if type(self) is Piece else replace(whole, blob=blob)


@functools.cache
def _origin(dimensions: int) -> tuple[int, ...]:
    return (0,) * dimensions


@dataclass(frozen=True, eq=False, slots=True)
class Tensor(Generic[B]):
    """An array, as its pieces. `Tensor` alone is a stored one, and `LiveTensor` one that is yet to be stored."""

    dtype: str
    shape: tuple[int, ...]
    kind: str
    """What it was: "torch", "numpy", "jax", ... `_state` gives it meaning."""
    pieces: Sequence[Piece[B]]
    """Disjoint boxes that cover the tensor: one, unless it was sharded."""
    meta: Mapping[str, "Tree"] = field(default_factory=lambda: NO_META)
    """Plain values that `_state` needs to rebuild it."""

    @staticmethod
    def whole(kind: str, shape: tuple[int, ...], blob: AnyBlob, meta: Mapping[str, Any] = NO_META) -> "Tensor[Any]":
        """Returns a tensor of one piece."""
        return Tensor(blob.dtype, shape, kind, (Piece(_origin(len(shape)), shape, blob),), meta or NO_META)

    def with_pieces(self, pieces: Iterable[Piece[Any]]) -> "Tensor[Any]":
        return Tensor(self.dtype, self.shape, self.kind, tuple(pieces), self.meta)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def is_column(self) -> bool:
        """Whether it is a part of a packed container, and so no array of the user's."""
        return self.kind == "scalars" or "stacked" in self.meta


LiveTensor: TypeAlias = Tensor[LiveBlob]


@dataclass(frozen=True, slots=True)
class Typed:
    """A value with a type that `_state` can rebuild, such as a `Counter`. Paths pass through it."""

    kind: str
    value: "Tree"
    meta: "Tree" = None
    """Plain values, without tensors."""
    __hash__ = None  # type: ignore[assignment]  # So that a forged body cannot have one for a key.


@dataclass(frozen=True, slots=True)
class Ranks:
    """One value for each rank, where they differ. Paths pass through it."""

    values: list["Tree"]


Scalar: TypeAlias = bool | int | float | complex | str | bytes | None
Tree: TypeAlias = (
    Scalar
    | list["Tree"]
    | tuple["Tree", ...]
    | set[Any]
    | frozenset[Any]
    | dict[Any, "Tree"]
    | Tensor[Any]
    | Typed
    | Ranks
)


@dataclass(frozen=True, slots=True)
class Span(Generic[B]):
    """A one-piece tensor found inside a file, at byte `offset`."""

    offset: int
    name: str
    tensor: Tensor[B]


@dataclass(frozen=True, slots=True)
class File(Generic[B]):
    """A regular file, a folder or a link. `path` is relative and `/`-separated."""

    path: str
    rest: tuple[B, ...] = ()
    """The bytes outside `spans`, joined and then cut into blobs of one name. Only a regular file has any, and it has
    at least one."""
    spans: list[Span[B]] = field(default_factory=list)
    """The tensors in it, in ascending order and without overlap."""
    mode: int = 0o777
    """Its permission bits."""
    mtime: int | None = None
    """Its time of modification in nanoseconds since 1970, if the step is an image of a folder."""
    link: str | None = None
    """A link's target."""

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.rest) + sum(span.tensor.nbytes for span in self.spans)


@dataclass(frozen=True, slots=True)
class Contents:
    """All that a step holds, apart from its record."""

    tree: Tree = None
    files: list[File[Any]] = field(default_factory=list)
    rng: Tree = None
    """The global random number generators."""
    config: Tree = None
    """Plain values, without tensors."""
    _tensors: Sequence[Tensor[Any]] | None = field(default=None, init=False, repr=False, compare=False)
    _blobs: Sequence[Any] | None = field(default=None, init=False, repr=False, compare=False)
    frame: bytes | None = field(default=None, init=False, repr=False, compare=False)
    """The body that it was parsed from, if a store may take that as it is."""

    def knowing(self, tensors: Iterable[Tensor[Any]], frame: bytes | None = None) -> "Contents":
        """Notes the result of `tensors`, for a maker that has them at hand, and returns itself."""
        object.__setattr__(self, "_tensors", tuple(tensors))
        object.__setattr__(self, "frame", frame)
        return self

    def tensors(self) -> Sequence[Tensor[Any]]:
        """Returns each tensor once, in a stable order. Only the first call walks the tree."""
        if self._tensors is None:
            in_files = (span.tensor for file in self.files for span in file.spans)
            self.knowing(dict.fromkeys([*tensors_in([self.tree, self.rng]), *in_files]))
        return self._tensors or ()

    def blobs(self) -> Sequence[Any]:
        """Returns each blob once, live or stored, in a stable order."""
        if self._blobs is None:
            found = [piece.blob for tensor in self.tensors() for piece in tensor.pieces]
            found += [blob for file in self.files for blob in file.rest]
            object.__setattr__(self, "_blobs", tuple(dict.fromkeys(found)))
        return self._blobs or ()

    def live_blobs(self) -> list[LiveBlob]:
        return [blob for blob in self.blobs() if isinstance(blob, LiveBlob)]

    def with_blobs(self, new: Mapping[Any, AnyBlob]) -> "Contents":
        """Returns a copy in which those blobs are replaced."""

        def replaced(piece: Piece[Any]) -> Piece[Any]:
            return piece.with_blob(new[piece.blob]) if piece.blob in new else piece

        files = [replace(file, rest=tuple(new.get(blob, blob) for blob in file.rest)) for file in self.files]
        tensors = {tensor: tensor.with_pieces(map(replaced, tensor.pieces)) for tensor in self.tensors()}
        return replace(self, files=files).with_tensors(tensors).knowing(tensors.values())

    def with_tensors(self, new: Mapping[Tensor[Any], Tensor[Any]]) -> "Contents":
        """Returns a copy in which those tensors are replaced. Ties stay."""
        if not new:
            return self
        tree, rng = (map_tensors(tree, lambda _, tensor: new.get(tensor, tensor)) for tree in (self.tree, self.rng))
        files = [
            replace(file, spans=[replace(span, tensor=new.get(span.tensor, span.tensor)) for span in file.spans])
            for file in self.files
        ]
        return Contents(tree, files, rng, self.config)

    @property
    def withheld(self) -> int:
        """The permission bits of those who may not read one of its files or folders."""
        bits = 0
        for file in self.files:
            bits |= withheld_by(file.mode)
        return bits

    @property
    def plain_size(self) -> int:
        """What the tensors and files would take as plain files."""
        rest = sum(blob.size for file in self.files for blob in file.rest)
        return rest + sum(tensor.nbytes for tensor in self.tensors())


class Fetcher(Protocol):
    """Reads stored blobs, in parallel, checking every hash. Raises `DamagedError` rather than misread."""

    def fill(self, jobs: Sequence[tuple[Blob, memoryview]]) -> None:
        """Decodes each blob into its writable, flat byte view of `blob.size`. Pass many at once."""

    def stream(self, blobs: Sequence[Blob]) -> Iterator[Buffer]:
        """Yields the blobs' chunks in order, in bounded memory. An empty blob yields nothing."""


def bare(tree: Tree) -> Tree:
    """Returns the value inside any `Typed` nodes. A packed container stays as it is."""
    while isinstance(tree, Typed) and tree.kind != PACKED:
        tree = tree.value
    return tree


def entries_of(tree: Tree) -> dict[Any, Tree]:
    """Returns the dict inside any `Typed` nodes, or an empty one if something else is there."""
    tree = bare(tree)
    return tree if isinstance(tree, dict) else {}


def items_of(tree: Tree) -> Sequence[Tree]:
    """Returns the list or tuple inside any `Typed` nodes, or an empty one if something else is there."""
    tree = bare(tree)
    return tree if isinstance(tree, list | tuple) else ()


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    """Yields every tensor and scalar (a set counts as one) with its path. Each rank's value has the same path."""
    if isinstance(tree, (dict, list, tuple)):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(child, (*path, key))
    elif isinstance(tree, Typed):
        yield from leaves(tree.value, path)
    elif isinstance(tree, Ranks):
        for value in tree.values:
            yield from leaves(value, path)
    else:
        yield path, tree


def tensors_in(tree: Tree) -> list[Tensor[Any]]:
    """Returns the tensors of a tree in order. A tied one is listed for each of its places."""
    found: list[Tensor[Any]] = []
    _collect_tensors([tree], found)
    return found


def _collect_tensors(trees: Iterable[Tree], found: list[Tensor[Any]]) -> None:
    # `leaves` would spend most of its time on paths.
    for tree in trees:
        if isinstance(tree, Tensor):
            found.append(tree)
        elif isinstance(tree, (list, tuple)):
            _collect_tensors(tree, found)
        elif isinstance(tree, dict):
            _collect_tensors(tree.values(), found)
        elif isinstance(tree, Typed):
            _collect_tensors([tree.value], found)
        elif isinstance(tree, Ranks):
            _collect_tensors(tree.values, found)


def map_nodes(tree: Tree, change: Callable[[Path, Any], Tree], path: Path = ()) -> Tree:
    """Returns a copy of the tree with each node replaced, after those below it."""
    if isinstance(tree, dict):
        tree = {key: map_nodes(child, change, (*path, key)) for key, child in tree.items()}
    elif isinstance(tree, (list, tuple)):
        tree = type(tree)(map_nodes(child, change, (*path, key)) for key, child in enumerate(tree))
    elif isinstance(tree, Typed):
        tree = Typed(tree.kind, map_nodes(tree.value, change, path), tree.meta)
    elif isinstance(tree, Ranks):
        tree = Ranks([map_nodes(value, change, path) for value in tree.values])
    return change(path, tree)


def map_tensors(tree: Tree, change: Callable[[Path, Tensor[Any]], Tree], path: Path = ()) -> Tree:
    """Returns a copy of the tree with each tensor replaced."""
    return map_nodes(tree, lambda at, node: change(at, node) if isinstance(node, Tensor) else node, path)


def path_text(path: Path) -> str:
    return ".".join(map(str, path))
