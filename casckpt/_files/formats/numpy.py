"""Finds the arrays in `.npy` files and uncompressed `.npz` archives, without numpy."""

import math
import re
from contextlib import suppress
from typing import IO

from casckpt._files.formats.archives import stored_members
from casckpt._files.formats.layout import Found, contiguous_strides, is_shape
from casckpt._format.dtypes import ITEM_SIZES

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 4096
_HEADER = re.compile(
    r"\{'descr': '[<|]([biufc])([0-9]+)', 'fortran_order': (True|False), 'shape': \(([0-9, ]*)\), \}\s*"
)
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def _array(file: IO[bytes], offset: int, size: int, name: str) -> Found:
    file.seek(offset)
    head = file.read(min(size, _LONGEST_HEADER))
    if not head.startswith(_MAGIC):
        raise ValueError("no magic string")
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    header = _HEADER.fullmatch(head[start:end].decode("latin-1"))
    if header is None:
        raise ValueError("not an array of little-endian numbers")
    kind, item_size, fortran_order, sizes = header.groups()
    dtype = "bool" if kind == "b" else f"{_KINDS[kind]}{int(item_size) * 8}"
    shape = tuple(map(int, sizes.replace(",", " ").split()))
    if dtype not in ITEM_SIZES or not is_shape(shape) or end + math.prod(shape) * ITEM_SIZES[dtype] > size:
        raise ValueError("the header does not describe the data")
    if fortran_order == "False" or 0 in shape:
        return Found(offset + end, name, dtype, shape)
    view = (name, 0, shape, contiguous_strides(shape[::-1])[::-1])
    return Found(offset + end, name, dtype, (math.prod(shape),), {"views": [view]})


def parse_npy(file: IO[bytes], size: int) -> list[Found]:
    return [_array(file, 0, size, "")]


def parse_npz(file: IO[bytes], size: int) -> list[Found]:
    found = []
    for name, member in stored_members(file, size, b".npy").items():
        with suppress(ValueError):  # Strings and objects stay plain bytes.
            found.append(_array(file, member.offset, member.size, name.removesuffix(".npy")))
    return found
