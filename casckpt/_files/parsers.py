"""Finds the tensors in a file by its contents, whatever its name."""

from collections.abc import Callable
from contextlib import suppress
from typing import IO

from casckpt._files import numpy_files, safetensors_files, torch_files
from casckpt._files.layout import Extent, Found, gaps

PARSERS: dict[str, Callable[[IO[bytes], int], list[Found]]] = {
    "safetensors": safetensors_files.parse,
    "torch": torch_files.parse_zip,
    "torch-legacy": torch_files.parse_legacy,
    "npy": numpy_files.parse_npy,
    "npz": numpy_files.parse_npz,
}
"""Each raises `ValueError` for a file that is not its kind, or is malformed."""


def _names(found: Found) -> list[str]:
    return [found.name, *found.meta.get("tied", ()), *(view[0] for view in found.meta.get("views", ()))]


def split(file: IO[bytes], size: int) -> tuple[list[Found], list[Extent]]:
    """The tensors in ascending order, and the bytes between them. Together they are the whole file."""
    for parse in PARSERS.values():
        file.seek(0)
        with suppress(ValueError):
            found = sorted(parse(file, size), key=lambda tensor: (tensor.offset, tensor.size))
            for tensor in found:
                "".join(_names(tensor)).encode()  # Half a surrogate pair could not be exported.
            return found, gaps([Extent(tensor.offset, tensor.size) for tensor in found], size)
    return [], gaps([], size)
