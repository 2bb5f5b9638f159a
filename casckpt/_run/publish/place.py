"""The files in a `Publish`'s folder, bucket or repo. Only those that casckpt wrote are replaced or removed."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from casckpt._backends.base import is_valid_name
from casckpt._base import system
from casckpt._base.errors import NotFoundError, UsageError
from casckpt._files.export.jobs import Export
from casckpt._files.output import check_names, remove_leftovers, staged, writing
from casckpt._run.publish.note import NOTE, Hashes, Note, parse_note
from casckpt._store.repo.repo import Repository

_READ_SIZE = 32 << 20


class OccupiedError(UsageError):
    """The place holds something that is not this run's to replace."""


class PublishPlace:
    """Reads and replaces the published files and their note."""

    def __init__(self, repo: Repository) -> None:
        self._repo, self._backend, self._folder = repo, repo.backend, repo.backend.folder
        self._last_note: Note | None = None
        self._downloaded: dict[tuple[str, str], str] = {}
        """The hashes of files that had to be read, by their names and versions."""

    def read_note(self) -> Note:
        """Reads the note, without retries. If it is torn, the one that this process wrote last stands in."""
        try:
            note = parse_note(self._backend.get(NOTE))
        except NotFoundError:
            return Note()
        return self._last_note if note.is_torn and self._last_note else note

    def require_own(self, name: str, note: Note) -> None:
        """Raises if a file of that name is there, and casckpt did not write it."""
        if name in note.unhashed or not self._has(name):
            return
        if name not in note.hashes or self._hash_of(name, note) not in note.hashes[name]:
            raise self._foreign(name)

    def replace(self, job: Export, fields: dict[str, Any], note: Note) -> None:
        """Puts the export there, and then a note with `fields`. Every check comes before the first change."""
        files = job.result.files
        self.require_own(files[0], note)  # Before the work of writing them.
        others = [name for name in note.hashes if name not in files]
        stale = [name for name in others if is_valid_name(name) and self._hash_of(name, note) in note.hashes[name]]
        job.refuse_rival(lambda name: name not in stale and self._has(name), self._repo.url)
        with self._staging(files) as staging:
            written = {name: _sha256(_file_parts(staging / name)) for name in job.write(staging)}
            found = {name: self._hash_of(name, note) for name in files}
            own = self._own_among(written, found, note)
            changed = [name for name in files if written[name] != found[name]]
            if self._backend.has_transactions:
                # Deleting a file, even in the commit that brings its successor, is what has it purged.
                known = [name for name in changed if found[name] in note.hashes.get(name, {})]
                self._backend.delete(list(filter(is_valid_name, known)))
            else:
                # After a crash from here on, each file is the old or the new one, and both have to be known.
                either = {name: {written[name]: None} | note.hashes.get(name, {}) for name in own}
                pending = {"sha256": note.hashes | either, "unhashed": sorted(note.unhashed), "pending": True}
                self._write_note(note.fields | pending)
            if not self._folder:
                for name in changed:
                    self._repo.retrying(partial(self._backend.upload_file, name, staging / name))
        if stale:
            self._repo.retrying(partial(self._backend.delete, stale))
        hashes: Hashes = {name: note.hashes[name] for name in others if name not in stale}
        hashes |= {name: {written[name]: self._version_of(name)} for name in own}
        self._write_note(fields | {"sha256": hashes})

    def _own_among(self, written: dict[str, str], found: dict[str, str | None], note: Note) -> list[str]:
        """Returns the names that are free, or hold casckpt's files. Another's file must equal the new one."""
        own = []
        for name, there in found.items():
            if there is None or name in note.unhashed or there in note.hashes.get(name, {}):
                own.append(name)
            elif there != written[name]:
                raise self._foreign(name)
        return own

    def _foreign(self, name: str) -> OccupiedError:
        return OccupiedError(
            f"{self._repo.url} has a {name} that casckpt did not publish, and will not replace; "
            "move it, or publish to another place"
        )

    def _has(self, name: str) -> bool:
        if self._folder:
            return os.path.lexists(os.path.join(self._folder, name))
        return self._repo.retrying(partial(self._backend.has_file, name))

    def _version_of(self, name: str) -> str | None:
        return self._repo.retrying(partial(self._backend.file_version, name))

    def _hash_of(self, name: str, note: Note) -> str | None:
        """Returns a file's SHA-256, or None if it is missing. A service's own mark spares downloading it."""
        if not self._has(name):
            return None
        if self._folder:
            with writing(self._folder):
                return _sha256(_file_parts(Path(self._folder, name)))
        if not (version := self._version_of(name)):
            return _sha256(self._download(name))
        if self._backend.has_transactions:  # There the mark is the hash.
            return version
        for digest, known in note.hashes.get(name, {}).items():
            if known == version:
                return digest
        if (name, version) not in self._downloaded:
            self._downloaded[name, version] = _sha256(self._download(name))
        return self._downloaded[name, version]

    def _download(self, name: str) -> Iterator[bytes]:
        offset, is_whole = 0, False
        while not is_whole:
            yield (part := self._repo.retrying(partial(self._backend.read_file, name, offset, _READ_SIZE)))
            offset, is_whole = offset + len(part), len(part) < _READ_SIZE

    @contextmanager
    def _staging(self, files: list[str]) -> Iterator[Path]:
        """Gives a folder to write `files` in. If the place is a folder too, they then move there, durably."""
        if not self._folder:
            check_names(files)
            with TemporaryDirectory(prefix="casckpt-") as scratch, writing(scratch):
                yield Path(scratch)
            return
        with staged(self._folder, files, overwrite=True) as staging:
            yield staging
        with writing(self._folder):
            for folder in {os.path.dirname(name) for name in files}:
                system.sync_folder(os.path.join(self._folder, folder))

    def remove_leftovers(self) -> None:
        """Removes the temporary files of an export that was cut off."""
        if self._folder:
            remove_leftovers(self._folder)

    def _write_note(self, fields: dict[str, Any]) -> None:
        data = (json.dumps(fields, indent=2) + "\n").encode()
        with self._staging([NOTE]) as staging:
            with open(staging / NOTE, "xb") as file:
                file.write(data)
                file.flush()
                system.sync_file(file.fileno())
            if not self._folder:
                self._repo.retrying(partial(self._backend.upload_file, NOTE, staging / NOTE))
        self._last_note = parse_note(data)


def _file_parts(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _READ_SIZE), b"")


def _sha256(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
