"""Finds the arrays in `.npy` files and uncompressed `.npz` archives, without numpy."""

import math
import re
from typing import IO

from casckpt._files.formats.archives import stored_members
from casckpt._files.formats.layout import CutShortError, Parsed, contiguous_strides, is_shape, span_at
from casckpt._format.contents import Span, Tree
from casckpt._format.dtypes import ITEM_SIZES

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 4096
_HEADER = re.compile(
    r"\{'descr': '[<|]([biufc])([0-9]+)', 'fortran_order': (True|False), 'shape': \(([0-9, ]*)\), \}\s*"
)
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def dtype_name(kind: str, item_size: str) -> str:
    """Returns the type's name for one of numpy's codes, such as `f` and `4`. No such type need exist."""
    return "bool" if kind == "b" else f"{_KINDS[kind]}{int(item_size) * 8}"


def _array(file: IO[bytes], offset: int, size: int, name: str) -> Span:
    file.seek(offset)
    head = file.read(min(size, _LONGEST_HEADER))
    if not head.startswith(_MAGIC):
        raise ValueError("no magic string")
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    if end > size:
        raise CutShortError
    header = _HEADER.fullmatch(head[start:end].decode("latin-1"))
    if header is None:
        raise ValueError("not an array of little-endian numbers")
    kind, item_size, fortran_order, sizes = header.groups()
    dtype = dtype_name(kind, item_size)
    shape = tuple(map(int, sizes.replace(",", " ").split()))
    if dtype not in ITEM_SIZES or not is_shape(shape):
        raise ValueError("the header does not describe the data")
    if end + math.prod(shape) * ITEM_SIZES[dtype] > size:
        raise CutShortError
    if fortran_order == "False" or 0 in shape:
        return span_at(offset + end, name, dtype, shape)
    view = (name, 0, shape, contiguous_strides(shape[::-1])[::-1])
    return span_at(offset + end, name, dtype, (math.prod(shape),), views=[view])


def parse_npy(file: IO[bytes], size: int) -> Parsed:
    parsed = Parsed()
    parsed.tree = parsed.add(_array(file, 0, size, ""), "numpy")
    return parsed


def parse_npz(file: IO[bytes], size: int) -> Parsed:
    arrays: dict[str, Tree] = {}
    parsed, members = Parsed(tree=arrays), stored_members(file, size, b".npy")
    for name, member in members.items():
        name = name.removesuffix(".npy")
        try:
            arrays[name] = parsed.add(_array(file, member.offset, member.size, name), "numpy")
        except ValueError:  # Strings and objects stay plain bytes.
            arrays[name] = None
            parsed.classes.add("numpy.ndarray")
    if not members:
        raise ValueError("compressed")
    return parsed
