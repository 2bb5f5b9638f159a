"""Keeps a folder at the newest export, and changes it from one to the next in a single rename.

Each export lies in a folder of its own below `.casckpt`, where the link `current` points at one of them. The served
folder's own entries are links through `current`.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from casckpt._base import system
from casckpt._base.errors import UsageError
from casckpt._files.export.jobs import Export
from casckpt._files.output import already_there, remove_leftovers, writing

_HIDDEN, _CURRENT = ".casckpt", "current"


class ServedFolder:
    """The folder that `export --follow` writes, and that a server reads."""

    def __init__(self, folder: str, overwrite: bool) -> None:
        self.path, self._overwrite = Path(folder), overwrite
        self.hidden = self.path / _HIDDEN

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other followers out. The lock ends with this process, however that ends."""
        lock = filelock.FileLock(self.hidden / "lock", blocking=False)
        with writing(self.path):
            self.hidden.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise UsageError(f"another export is following into {str(self.path)!r}; stop that one first") from None
        try:
            yield
        finally:
            lock.release()

    def update(self, job: Export, step: int) -> None:
        """Writes the export beside the current one, and then switches over to it."""
        names = {name.partition("/")[0] for name in job.result.files}
        version = self.hidden / f"step-{step}-{secrets.token_hex(4)}"
        job.refuse_rival(self._is_foreign, self.path)
        for name in filter(self._is_foreign, sorted(names)):
            if not self._overwrite:
                raise already_there(self.path / name)
        with writing(self.path):
            self._remove_old_versions()
            job.write_to_folder(version, overwrite=False)
            for folder in {(version / name).parent for name in job.result.files}:
                system.sync_folder(folder)
            # A new name leads nowhere until `current` moves, and one that is no longer used leads nowhere after.
            for name in sorted(names):
                if not self._is_own(name):
                    self._link(self.path / name, os.path.join(_HIDDEN, _CURRENT, name))
            self._link(self.hidden / _CURRENT, version.name)
            for name in set(filter(self._is_own, os.listdir(self.path))) - names:
                (self.path / name).unlink()

    def _is_own(self, name: str) -> bool:
        path = self.path / name
        return path.is_symlink() and os.readlink(path) == os.path.join(_HIDDEN, _CURRENT, name)

    def _is_foreign(self, name: str) -> bool:
        return os.path.lexists(self.path / name) and not self._is_own(name)

    def _link(self, path: Path, target: str) -> None:
        new = self.hidden / "new-link"
        new.unlink(missing_ok=True)
        new.symlink_to(target)
        system.replace_file(new, path)
        system.sync_folder(path.parent)

    def _remove_old_versions(self) -> None:
        """Removes all but the current export. That waits for the next update, so that a reader can finish."""
        remove_leftovers(str(self.hidden))
        current = (self.hidden / _CURRENT).resolve().name
        for version in self.hidden.glob("step-*"):
            if version.name != current:
                shutil.rmtree(version, ignore_errors=True)
