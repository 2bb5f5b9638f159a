"""Describes a trainer's folder for an image: links stay links, and every entry keeps its mode and mtime."""

import itertools
import os
import re
import stat
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace

from casckpt._base.errors import NotFoundError
from casckpt._base.tokens import secret_variables
from casckpt._files.formats.layout import extents_of, joined, shifted
from casckpt._files.naming import is_in_a_checkpoint, may_hold_tensors
from casckpt._files.paths import PathLike
from casckpt._files.scanning import ChangedError, FileOnDisk, Scan, SecretError, version_of
from casckpt._files.walk import reading
from casckpt._format.contents import Buffer, File, LiveBlob

IMAGE_MEMORY = 64 << 20
"""So many bytes of an image are read into memory first, after which their files may change."""
_SAMPLE = 1024
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a]")
# Binary files that no trainer resumes from: logs, key files, bytecode, and Trainer's record of its arguments.
_NEVER_NEEDED = re.compile(r"tfevents[^/]*$|\.(wandb|log|p12|pfx|pyc)$|training_args\.bin$")


def is_text(start: bytes) -> bool:
    """Returns whether a file that starts so is text."""
    return not _BINARY.search(start[:_SAMPLE])


class _FileInImage(FileOnDisk):
    """Reads a file, folder or link of an image. A log may grow meanwhile, and is read as far as it was listed."""

    def __init__(self, path: str, status: os.stat_result, is_log: bool, secrets: Mapping[str, bytes]) -> None:
        super().__init__(path, status)
        self._is_log, self._secrets = is_log, secrets

    def is_unchanged(self) -> bool:
        now = os.lstat(self.path)
        has_grown = self._is_log and now.st_ino == self.status.st_ino and now.st_size > self.size
        return has_grown or version_of(now) == version_of(self.status)

    def check_size(self) -> None:
        pass

    def refuse_secrets_in(self, data: bytes) -> None:
        """Also looks for variables that are only named like a secret, since nobody chose these files."""
        super().refuse_secrets_in(data)
        for name, value in self._secrets.items():
            if value in data:
                raise SecretError(
                    f"{self.path!r} holds the value of {name}, which anyone who reads the store would get; have the "
                    f"trainer write it without that, or --exclude it. If {name} is no secret, set it for the trainer "
                    f"alone, as in `-- env {name}=... python train.py`"
                )

    def with_status(self, file: File[LiveBlob]) -> File[LiveBlob]:
        if not stat.S_ISLNK(self.status.st_mode):
            return replace(file, mode=self.status.st_mode & 0o777, mtime=self.status.st_mtime_ns)
        with reading(self.path):
            target = os.readlink(self.path)
        self.check_unchanged()
        return replace(file, link=target, mtime=self.status.st_mtime_ns)


class ImageScan(Scan):
    """Describes entries of `Walk.image` as they were listed, or raises `ChangedError`. The `logs` may have grown."""

    def __init__(self, folder: PathLike, statuses: Mapping[str, os.stat_result], logs: Container[str] = ()) -> None:
        secrets = {name: os.fsencode(value) for name, value in secret_variables().items()}
        self.unreadable: dict[str, str] = {}
        """The entries that this user may not read, each with the reason."""
        self._entries: dict[str, _FileInImage] = {}
        self._logs = logs
        for name, status in statuses.items():
            path = os.path.join(folder, name)
            if stat.S_ISLNK(status.st_mode) or os.access(path, os.R_OK) or not os.path.lexists(path):
                self._entries[name] = _FileInImage(path, status, name in logs, secrets)
            else:
                self.unreadable[name] = "this user may not read it; allow that, or --exclude it"
        room = IMAGE_MEMORY
        try:
            for entry in sorted(self._entries.values(), key=lambda entry: entry.size):
                if stat.S_ISREG(entry.status.st_mode) and entry.size <= room:
                    room -= entry.size
                    entry.read_into_memory()
            super().__init__(self._entries)
        except NotFoundError as error:
            raise ChangedError(str(error)) from None

    def suspect_in(self, step: Iterable[File]) -> None:
        """Finds no fault. What is torn is for the watcher to judge, which knows the rest of the folder."""

    def refused_checkpoints(self) -> dict[str, str]:
        """Returns those of `secrets` that a trainer may need in order to resume. In doubt, a binary file is one."""
        return {path: reason for path, reason in self.secrets.items() if self._may_be_needed(path)}

    def _may_be_needed(self, path: str) -> bool:
        if path in self._logs or _NEVER_NEEDED.search(path):
            return False
        if may_hold_tensors(path) or (path.endswith(".json") and is_in_a_checkpoint(path)):
            return True
        with self._entries[path].open() as file:
            return not is_text(file.read(_SAMPLE))


def is_same_file(file: File[LiveBlob], stored: File, chunk_id: Callable[[Buffer], bytes]) -> bool:
    """Returns whether they have the same bytes, or are links with the same target, or are folders."""
    if not (file.rest and stored.rest):
        return (file.rest, file.link) == (stored.rest, stored.link)
    if file.size != stored.size or extents_of(file.spans) != extents_of(stored.spans):
        return False
    # An earlier release may have cut the plain bytes elsewhere.
    plain = joined([(blob.size, blob.read) for blob in file.rest])
    starts = itertools.accumulate((blob.size for blob in stored.rest), initial=0)
    reads = [span.tensor.pieces[0].blob.read for span in file.spans] + [shifted(plain, start) for start in starts]
    blobs = [span.tensor.pieces[0].blob for span in stored.spans] + list(stored.rest)
    return all(
        all(chunk_id(read(offset, size)) == wanted for wanted, offset, size in blob.chunks())
        if blob.ids
        else bytes(read(0, blob.size)) == blob.stored
        for read, blob in zip(reads, blobs, strict=False)
    )
