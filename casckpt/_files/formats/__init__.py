"""Finds the tensors in files by their contents, and tells a file that is cut short from one of an unknown format."""

import pickletools
import posixpath
import re
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, suppress
from typing import IO

from casckpt._files.formats import dcp, json, numpy, safetensors, torch
from casckpt._files.formats.layout import (
    LONGEST_NAME,
    MAX_HEADER,
    CutShortError,
    Parsed,
    as_moment,
    extents_of,
    gaps,
    names_of,
)
from casckpt._format.contents import leaves, path_text
from casckpt._format.moments import torch_moments

PARSERS: dict[str, Callable[[IO[bytes], int], Parsed]] = {
    "safetensors": safetensors.parse,
    "torch": torch.parse_zip,
    "torch-legacy": torch.parse_legacy,
    "npy": numpy.parse_npy,
    "npz": numpy.parse_npz,
}
"""Each raises `ValueError` for a file that is not its kind, or that it does not understand wholly."""

# A file with such a name is never shorter than its format's magic number.
_NEVER_TINY = re.compile(r"(\.(pt|pth|ckpt|safetensors|npy|npz)|(model|optimizer|scheduler)[^/]*\.bin)$")
_UNFINISHED = "checkpoint-is-incomplete.txt"
_SHORTEST_MAGIC = 16
_LARGEST_JSON = 4 << 20
_LARGEST_HEADER_PICKLE = 64 << 10


def _checked(parsed: Parsed, size: int) -> Parsed:
    """Sorts the tensors. Raises `ValueError` if they overlap or lie outside the file."""
    parsed.spans.sort(key=lambda span: (span.offset, span.tensor.nbytes))
    gaps(extents_of(parsed.spans), size)
    for span in parsed.spans:
        # This raises for a name that is not valid Unicode, which could not be exported later.
        "".join(names_of(span)).encode()
    return parsed


def _with_moments_marked(parsed: Parsed) -> Parsed:
    """Marks an optimizer's moments now, since the options that show them to be such will be stored as plain bytes."""
    names = (path_text(path) for path, _ in leaves(parsed.tree))
    moments = torch_moments([name for name in names if len(name) <= LONGEST_NAME])
    parsed.spans = [as_moment(span) if moments.issuperset(names_of(span)) else span for span in parsed.spans]
    return parsed


def parse(file: IO[bytes], size: int) -> Parsed | None:
    """Finds a file's tensors, in ascending order and without overlap. None if it is unknown. Raises `CutShortError`."""
    for parser in PARSERS.values():
        file.seek(0)
        try:
            return _with_moments_marked(_checked(parser(file, size), size))
        except CutShortError:
            raise
        except ValueError:
            continue
    return None


def _ends_early(name: str, file: IO[bytes], size: int) -> bool:
    """Returns whether a file that no parser knows is cut short. One that is merely malformed does not count."""
    file.seek(0)
    if name.endswith(".json"):
        return size <= _LARGEST_JSON and json.ends_early(file.read(size))
    head = file.read(_SHORTEST_MAGIC)
    if name.endswith((".pkl", ".pickle", dcp.METADATA)) and head[:1] in b"\x80":
        file.seek(max(0, size - 1))
        return file.read(1) != b"." and not _starts_with_a_whole_pickle(file)
    # Text, as SpeechBrain writes to a .ckpt file, is the start of no such format.
    is_text = re.fullmatch(rb"(?!PK?$)[\s -~]+", head) and not name.endswith(".safetensors")
    return size < _SHORTEST_MAGIC and not is_text and bool(_NEVER_TINY.search(name))


def _starts_with_a_whole_pickle(file: IO[bytes]) -> bool:
    """Returns whether the file starts with a whole pickle, which may be a header with raw bytes after it."""
    file.seek(0)
    with suppress(ValueError):
        return any(op.name == "STOP" for op, _, _ in pickletools.genops(file.read(_LARGEST_HEADER_PICKLE)))
    return False


class FolderParser:
    """Parses the files of one checkpoint, given by their relative paths. Some formats spread over several files."""

    def __init__(self, sizes: dict[str, int], open_file: Callable[[str], AbstractContextManager[IO[bytes]]]) -> None:
        self._sizes, self._open = sizes, open_file
        self.cut_short: list[str] = []
        """The files that have been parsed, and were found to end too soon."""
        self.dcp: dict[str, dcp.Metadata] = {}
        """The metadata of each folder that is a DCP checkpoint."""
        for folder in {posixpath.dirname(name) for name in sizes if name.endswith(dcp.SUFFIX)}:
            with suppress(ValueError):
                self.dcp[folder] = dcp.Metadata(self._small(posixpath.join(folder, dcp.METADATA)))

    def _small(self, name: str) -> bytes:
        if not 0 < self._sizes.get(name, 0) <= MAX_HEADER:
            return b""
        with self._open(name) as file:
            return file.read(self._sizes[name])

    def _json(self, name: str) -> dict[str, object]:
        """Returns the object in a JSON file. It is empty if the file is missing, or holds anything else."""
        try:
            return json.parse_object(self._small(name))
        except ValueError:
            return {}

    def parse(self, name: str) -> Parsed:
        """Finds a file's tensors and its tree. Both are empty unless it is understood wholly."""
        size, (folder, base) = self._sizes[name], posixpath.split(name)
        with self._open(name) as file:
            try:
                if name.endswith(dcp.SUFFIX):
                    is_known = folder in self.dcp and base in self.dcp[folder].items
                    return _checked(self.dcp[folder].parse(base, file, size), size) if is_known else Parsed()
                if parsed := parse(file, size):
                    return parsed
                if _ends_early(name, file, size):
                    self.cut_short.append(name)
            except CutShortError:
                self.cut_short.append(name)
            except ValueError:
                pass
        return Parsed()

    def suspicion(self, elsewhere: Container[str] = ()) -> str | None:
        """Returns why the checkpoint is not whole, even with the files `elsewhere`. Parse all files first."""
        return next(iter(self.torn(elsewhere).values()), None)

    def torn(self, elsewhere: Container[str] = ()) -> dict[str, str]:
        """Returns the files that are cut short, or that need one which is missing, each with the reason."""
        needed = {posixpath.join(folder, dcp.METADATA): list(metadata.items) for folder, metadata in self.dcp.items()}
        for name in self._sizes:
            if name.endswith(dcp.SUFFIX):
                needed[name] = [dcp.METADATA]
            elif name.endswith(".index.json") and isinstance(shards := self._json(name).get("weight_map"), dict):
                files = sorted(set(map(str, shards.values())))
                # An index with none of its shards is that of a format that was left out on purpose.
                if any(posixpath.join(posixpath.dirname(name), file) in self._sizes for file in files):
                    needed[name] = files
        found = {name: f"{name!r} is cut short" for name in self.cut_short}
        found |= {name: f"{name!r} is still there" for name in self._sizes if posixpath.basename(name) == _UNFINISHED}
        for name, files in needed.items():
            for path in (posixpath.join(posixpath.dirname(name), file) for file in files):
                if path not in self._sizes and path not in elsewhere:
                    found.setdefault(name, f"{path!r} is missing")
        return found
