"""Lists the files and folders below some paths."""

import fnmatch
import os
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._files.paths import PathLike, absolute
from casckpt._format.contents import MAX_DEPTH

MAX_FILES = 1_000_000


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if os.path.islink(path) and not os.path.exists(path):
            raise UsageError(
                f"{path!r} is a link to {os.readlink(path)!r}, which leads nowhere; remove or exclude it"
            ) from error
        if isinstance(error, FileNotFoundError):
            raise NotFoundError(f"{path!r} does not exist") from error
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from error


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


class Walk:
    """Collects `entries`: for each name, its path and status.

    It follows links, and of the folders only empty ones are entries. With `as_image`, all folders and links are.
    """

    def __init__(self, exclude: str | Iterable[str], skip: Iterable[PathLike], as_image: bool = False) -> None:
        self.as_image = as_image
        patterns = [exclude] if isinstance(exclude, str) else exclude
        self._patterns = [_composed(pattern).removeprefix("./").rstrip("/") for pattern in patterns]
        self._skip = {os.path.realpath(absolute(folder)) for folder in skip}
        self.entries: dict[str, tuple[str, os.stat_result]] = {}
        self.listings: dict[tuple[str, str], list[str]] = {}
        self.links: dict[str, str] = {}
        """The target of each entry that is a link."""

    def is_excluded(self, name: str) -> bool:
        texts = (_composed(name), _composed(name.rpartition("/")[2]))
        return any(
            text == pattern or fnmatch.fnmatchcase(text, pattern) for pattern in self._patterns for text in texts
        )

    def children(self, name: str, path: str) -> list[str]:
        with reading(path):
            listed = sorted(os.listdir(path))
        return [
            child
            for child in listed
            if not self.is_excluded(f"{name}/{child}".lstrip("/")) and not self._is_skipped(os.path.join(path, child))
        ]

    def _is_skipped(self, path: str) -> bool:
        return os.path.isdir(path) and os.path.realpath(path) in self._skip

    def add(self, name: str, path: str, above: tuple[str, ...] = ()) -> None:
        """Adds a file, or a folder's tree. `name` is empty for a folder whose children are named without it."""
        try:
            name.encode()
        except UnicodeEncodeError:
            raise UsageError(f"the name of {path!r} is not UTF-8; rename or exclude it") from None
        with reading(path):
            status = os.lstat(path) if self.as_image and name else os.stat(path)
            if stat.S_ISLNK(status.st_mode):
                self.links[name] = os.readlink(path)
        if stat.S_ISDIR(status.st_mode):
            has_children = self._add_children(name, path, above)
            if not name or (has_children and not self.as_image):
                return
        elif not stat.S_ISREG(status.st_mode) and name not in self.links:
            raise UsageError(f"{path!r} is a pipe, socket or device, not a file; remove or exclude it")
        if name in self.entries:
            raise UsageError(f"{self.entries[name][0]!r} and {path!r} would both be saved as {name!r}")
        if len(self.entries) >= MAX_FILES:
            raise UsageError(f"there are over {MAX_FILES:,} files, at {path!r}; exclude or archive some")
        self.entries[name] = path, status

    def _add_children(self, name: str, path: str, above: tuple[str, ...]) -> bool:
        real = os.path.realpath(path)
        if real in self._skip:
            raise UsageError(f"{path!r} is the store itself; keep the store in a folder of its own")
        if real in above:
            raise UsageError(f"{path!r} is a link back to {real!r}, which makes a loop; remove or exclude it")
        if len(above) >= MAX_DEPTH:
            raise UsageError(f"{path!r} is over {MAX_DEPTH} folders deep; exclude or archive it")
        children = self.listings[name, path] = self.children(name, path)
        for child in children:
            self.add(f"{name}/{child}".lstrip("/"), os.path.join(path, child), (*above, real))
        return bool(children)
