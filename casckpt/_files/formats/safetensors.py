"""Reads and writes the header of a safetensors file.

The safetensors library would not serve: it does not tell where a tensor lies, and writes only from tensors that are
all in memory. The tests check both directions against it.
"""

import json
import math
from collections.abc import Iterable
from typing import IO

from casckpt._files.formats.json import parse_object
from casckpt._files.formats.layout import MAX_HEADER, CutShortError, Parsed, is_shape, span_at, with_meta
from casckpt._format.dtypes import ITEM_SIZES

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
}
METADATA = "__metadata__"
_SUB_BYTE_CODES = ("F4", "F6_E2M3", "F6_E3M2")
_DTYPES = {code: dtype for dtype, code in CODES.items()}


def parse(file: IO[bytes], size: int) -> Parsed:
    head = file.read(9)
    length = int.from_bytes(head[:8], "little")
    if head[8:] != b"{" or not 2 <= length <= MAX_HEADER:
        raise ValueError("no header")
    if length > size - 8:
        raise CutShortError
    entries = parse_object((b"{" + file.read(length - 1)).decode())
    entries.pop(METADATA, None)
    found, unread, end_of_data = [], {}, 0
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
                is_shape(tuple(shape)) and start >= 0
            ):
                end_of_data = max(end_of_data, end)
                if code in _SUB_BYTE_CODES:  # It stays among the plain bytes.
                    unread[name] = code
                    continue
                if code in _DTYPES:
                    found.append(span_at(8 + length + start, name, _DTYPES[code], tuple(shape)))
                    if found[-1].tensor.nbytes == end - start:
                        continue
        raise ValueError("a malformed entry")
    if 8 + length + end_of_data > size:
        raise CutShortError
    if unread and not found:
        raise ValueError("no tensor has a known type")
    if unread:
        found[0] = with_meta(found[0], unread=list(unread))
    parsed = Parsed(classes={f"{code} tensors, as None" for code in unread.values()})
    parsed.tree = {span.name: parsed.add(span, "torch") for span in found} | dict.fromkeys(unread)
    return parsed


def header(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> bytes:
    """Returns the start of a file whose tensors follow in this order. Each is given as its name, dtype and shape."""
    # Transformers refuses a file without this format, whichever framework made the values.
    entries: dict[str, object] = {METADATA: {"format": "pt"}}
    position = 0
    for name, dtype, shape in tensors:
        end = position + math.prod(shape) * ITEM_SIZES[dtype]
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
