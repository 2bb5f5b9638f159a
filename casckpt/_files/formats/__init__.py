"""Finds the tensors in a file by its contents, whatever its name."""

from collections.abc import Callable
from contextlib import suppress
from typing import IO

from casckpt._files.formats import numpy, safetensors, torch
from casckpt._files.formats.layout import Extent, Found, gaps
from casckpt._format.contents import items_of

PARSERS: dict[str, Callable[[IO[bytes], int], list[Found]]] = {
    "safetensors": safetensors.parse,
    "torch": torch.parse_zip,
    "torch-legacy": torch.parse_legacy,
    "npy": numpy.parse_npy,
    "npz": numpy.parse_npz,
}
"""Each raises `ValueError` for a file that is not its kind, or is malformed."""


def _names(found: Found) -> list[str]:
    tied, views = (items_of(found.meta.get(key)) for key in ("tied", "views"))
    return [found.name, *map(str, tied), *(str(items_of(view)[0]) for view in views)]


def split(file: IO[bytes], size: int) -> tuple[list[Found], list[Extent]]:
    """The tensors in ascending order, and the bytes between them. Together they are the whole file."""
    for parse in PARSERS.values():
        file.seek(0)
        with suppress(ValueError):
            found = sorted(parse(file, size), key=lambda tensor: (tensor.offset, tensor.size))
            for tensor in found:
                # This raises for a name that is not valid Unicode, which could not be exported later.
                "".join(_names(tensor)).encode()
            return found, gaps([Extent(tensor.offset, tensor.size) for tensor in found], size)
    return [], gaps([], size)
