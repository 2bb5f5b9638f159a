"""Lists the files and folders below some paths."""

import fnmatch
import os
import stat
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from casckpt._base.errors import NotFoundError, UsageError
from casckpt._files.paths import PathLike, absolute, is_safe_path, parents
from casckpt._format.contents import MAX_DEPTH

MAX_FILES = 1_000_000
_KINDS_IN_IMAGES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
_UNLISTED = (FileNotFoundError, NotADirectoryError, PermissionError)


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns an `OSError` into an error that names the path and the cause."""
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
    """Lists files, less those that match the globs in `exclude` or lie in the folders in `skip`."""

    def __init__(self, exclude: str | Iterable[str], skip: Iterable[PathLike]) -> None:
        patterns = [exclude] if isinstance(exclude, str) else exclude
        self._patterns = [_composed(pattern).removeprefix("./").rstrip("/") for pattern in patterns]
        self._skip = {os.path.realpath(absolute(folder)) for folder in skip}
        self.entries: dict[str, tuple[str, os.stat_result]] = {}
        """What `add` has found: by name, the path and status of each file and each empty folder."""
        self._listings: dict[tuple[str, str], list[str]] = {}

    def is_excluded(self, name: str) -> bool:
        texts = (_composed(name), _composed(name.rpartition("/")[2]))
        return any(
            text == pattern or fnmatch.fnmatchcase(text, pattern) for pattern in self._patterns for text in texts
        )

    def leaves_out(self, name: str) -> bool:
        """Returns whether the entry is excluded, or a folder that it is in."""
        return any(map(self.is_excluded, (*parents(name), name)))

    def image(self, folder: str, most: int = MAX_FILES) -> dict[str, os.stat_result]:
        """Returns the status of each file, folder and link in a folder that is in use. No link is followed."""
        found: dict[str, os.stat_result] = {}
        pending = [("", os.path.realpath(folder))]
        while pending:
            prefix, path = pending.pop()
            # What has just been removed is not there, and a folder that cannot be read is listed as empty.
            with reading(path), suppress(*_UNLISTED), os.scandir(path) as listing:
                for item in listing:
                    if (self._patterns and self.is_excluded(prefix + item.name)) or item.path in self._skip:
                        continue
                    try:
                        status = item.stat(follow_symlinks=False)
                    except _UNLISTED:
                        continue
                    if stat.S_IFMT(status.st_mode) in _KINDS_IN_IMAGES and item.name != "lost+found":
                        found[prefix + item.name] = status
                        if stat.S_ISDIR(status.st_mode):
                            pending.append((f"{prefix}{item.name}/", item.path))
                    if len(found) > most or prefix.count("/") > MAX_DEPTH:
                        raise UsageError(
                            f"{folder!r} has over {most:,} files, or is over {MAX_DEPTH} folders deep, at {path!r}; "
                            "leave out data sets, environments and the like with --exclude GLOB"
                        )
        return found

    def _children(self, name: str, path: str) -> list[str]:
        with reading(path):
            listed = sorted(os.listdir(path))
        return [
            child
            for child in listed
            if not self.is_excluded(f"{name}/{child}".lstrip("/")) and not self._is_skipped(os.path.join(path, child))
        ]

    def changed_folder(self) -> str | None:
        """Returns the path of a folder whose list of files is no longer what `add` found."""
        for (name, path), children in self._listings.items():
            if not os.path.isdir(path) or self._children(name, path) != children:
                return path
        return None

    def _is_skipped(self, path: str) -> bool:
        return os.path.isdir(path) and os.path.realpath(path) in self._skip

    def add_named(self, sources: Mapping[str, PathLike]) -> None:
        """Adds files and folders under the names that the user gave them."""
        for given, source in sources.items():
            name = given.removeprefix("./").rstrip("/") if isinstance(given, str) else ""
            if not is_safe_path(name):
                raise UsageError(f"{given!r} cannot name a saved file: use a relative path such as 'config.json'")
            if not self.is_excluded(name):
                self.add(name, absolute(source))
        for name in self.entries:
            for parent in parents(name):
                if parent in self.entries and not stat.S_ISDIR(self.entries[parent][1].st_mode):
                    raise UsageError(f"{parent!r} names a file, so {name!r} cannot lie inside it")

    def add(self, name: str, path: str, above: tuple[str, ...] = ()) -> None:
        """Adds a file, or a folder's tree, following links. With an empty `name`, the children keep theirs."""
        try:
            name.encode()
        except UnicodeEncodeError:
            raise UsageError(f"the name of {path!r} is not UTF-8; rename or exclude it") from None
        with reading(path):
            status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            has_children = self._add_children(name, path, above)
            if not name or has_children:
                return
        elif not stat.S_ISREG(status.st_mode):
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
        children = self._listings[name, path] = self._children(name, path)
        for child in children:
            self.add(f"{name}/{child}".lstrip("/"), os.path.join(path, child), (*above, real))
        return bool(children)
