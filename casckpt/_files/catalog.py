"""Lists a step's tensors by name, whether they were saved from a live state or found in files."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from casckpt._base.errors import DamagedError
from casckpt._files.formats.layout import StridedView
from casckpt._format.contents import Contents, File, Span, Tensor, leaves, path_text
from casckpt._format.dtypes import ITEM_SIZES
from casckpt._format.precision import kept_bits


@dataclass(eq=False, slots=True)
class NamedTensor:
    """A tensor as the user knows it: at a path in the state, or under a name in a file."""

    name: str
    """Its path in the tree, or its name in its file."""
    tensor: Tensor
    file: str = ""
    view: StridedView | None = None
    """If set, `tensor` is a flat buffer, and the view says which of its elements make up this entry."""
    top: str = ""
    """The top-level key of the tree that it lies below."""

    @property
    def path(self) -> str:
        return "/".join(part for part in (self.file, self.name) if part)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape if self.view else self.tensor.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.tensor.dtype]

    @property
    def is_in_order(self) -> bool:
        """Whether its pieces follow each other in C order, as shards do that were cut along the first dimension."""
        return self.view is None and all(piece.shape[1:] == self.tensor.shape[1:] for piece in self.tensor.pieces)

    @property
    def is_attribute(self) -> bool:
        """Whether it is a plain attribute of a pickled module, and so in no state dict."""
        return type(names := self.tensor.meta.get("attributes")) is list and self.name in names

    @property
    def rounded_to(self) -> str | None:
        """The precision that it was stored with, if that is less than its own."""
        if (bits := kept_bits(self.tensor)) is not None:
            return f"{bits}-bit mantissa"
        dtypes = (piece.blob.dtype for piece in self.tensor.pieces)
        return next((dtype for dtype in dtypes if dtype != self.tensor.dtype), None)


def _in_span(file: File, span: Span) -> Iterator[NamedTensor]:
    """Yields each tensor that a span stands for: its views, or itself under each of its names."""
    tensor = span.tensor
    views, tied = tensor.meta.get("views", []), tensor.meta.get("tied", [])
    if type(views) is not list or type(tied) is not list or any(type(name) is not str for name in tied):
        raise DamagedError(f"the record of {file.path!r} is malformed")
    for fields in views:
        match fields:
            case (str(), _, _, _) if (view := StridedView._make(fields)).fits(math.prod(tensor.shape)):
                yield NamedTensor(view.name, tensor, file.path, view)
            case _:
                raise DamagedError(f"the record of {file.path!r} has a tensor outside its buffer")
    if not views:
        yield from (NamedTensor(str(name), tensor, file.path) for name in (span.name, *tied))


def catalog(contents: Contents) -> list[NamedTensor]:
    """Lists the tensors, a tied one under each name. Where names repeat, as across ranks, `#1`, `#2` is added."""
    found = [
        NamedTensor(path_text(path) or "tensor", leaf, top=str(path[0]) if len(path) > 1 else "")
        for path, leaf in leaves(contents.tree)
        if type(leaf) is Tensor
    ]
    found += [entry for file in contents.files for span in file.spans for entry in _in_span(file, span)]
    repeats: Counter[str] = Counter()
    taken: set[str] = set()
    for entry in found:
        name, path = entry.name, entry.path
        while entry.path in taken:
            repeats[path] += 1
            entry.name = f"{name}#{repeats[path]}"
        taken.add(entry.path)
    return found
