"""One view of a store: its backend, its threads, and a cache of the objects, which never change."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from casckpt._backends import retry
from casckpt._backends.base import TEMPORARY_SUFFIX, Backend
from casckpt._backends.folder import FolderBackend
from casckpt._base.errors import CasckptError, ConflictError, DamagedError, NotFoundError
from casckpt._base.pool import Pool
from casckpt._format import names
from casckpt._format.body import BODY, parse_body
from casckpt._format.contents import INLINE_SIZE, Contents
from casckpt._format.names import ManifestName, PackName
from casckpt._format.pack import Entry, index_range, parse_index
from casckpt._format.record import RECORD, Record, parse_record
from casckpt._store.index import Index

T = TypeVar("T")
Progress = Callable[[int, int], None]

_NETWORK_READS, _NETWORK_PUTS, _FOLDER_PUTS = 8, 4, 2
_COMMIT_ATTEMPTS = 8

_alarms: Counter[str] = Counter()
"""How often this process has found each store damaged."""


class Meter:
    """Reports plain bytes done and expected."""

    def __init__(self, report: Progress | None = None) -> None:
        self._report, self._done, self._total = report, 0, 0

    def expect(self, size: int) -> None:
        if self._done >= self._total:
            self._done = self._total = 0
        self._total += size

    def advance(self, size: int) -> None:
        self._done += size
        if self._report:
            self._report(self._done, max(self._done, self._total))


class Repo:
    """For one thread at a time. With `threads=0` it starts none of its own."""

    def __init__(
        self, backend: Backend, threads: int, *, twin: "Repo | None" = None, meter: Meter | None = None
    ) -> None:
        self.backend, self.url, self.threads = backend, backend.url, threads
        self.workers = Pool(threads if backend.is_folder or not threads else _NETWORK_READS)
        self.uploads = Pool(threads and (_FOLDER_PUTS if backend.is_folder else _NETWORK_PUTS))
        self.index: Index = Index(twin.index.damaged if twin else set())
        self.meter = meter or Meter()
        self.clock: Callable[[], float] = time.time
        self.delays = retry.FOLDER_DELAYS if backend.is_folder else retry.NETWORK_DELAYS
        self.spares_cache = False
        """Set where no push is going to read new packs back at once."""
        self.formatted = False
        self.headers: set[str] = set()
        self.doom_lists: list[str] = []
        self.unfinished: set[str] = set()
        """Temporary files that listings showed."""
        self.uncommitted: set[str] = set()
        """Packs put in a transaction that has not landed, whose bytes may be unreadable until it does."""
        self.chunk_ids: dict[str, bytes] = {}
        """What this process's own manifests need, until the ledger takes it over."""
        self._alarms_heard = _alarms[self.url]
        self._manifests: dict[str, ManifestName] = {}
        self._records: dict[str, Record] = {}
        self._packs: dict[str, PackName] = {}
        self._unflushed: set[str] = set()

    def start(self) -> None:
        self.workers.start()
        self.uploads.start()

    def close(self) -> None:
        self.workers.close()
        self.uploads.close()

    def retrying(self, attempt: Callable[[], T]) -> T:
        return retry.retrying(attempt, self.delays)

    def names(self, prefix: str) -> list[str]:
        return self.retrying(lambda: self.backend.list(prefix))

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        return self.retrying(lambda: self.backend.get(name, offset, size))

    def put_empty(self, name: str) -> None:
        """For permanent objects, the only ones that a retry may put under the same name."""
        self.retrying(lambda: self.backend.put(name, []))

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            self.retrying(lambda: self.backend.delete(paths))

    def flush(self) -> None:
        """Makes durable what others put and may not have synced, before anything comes to depend on it."""
        if self._unflushed:
            self.retrying(lambda: self.backend.flush(list(self._unflushed)))
            self._unflushed.clear()

    def transact(self, message: str, work: Callable[[], T]) -> T:
        """Does `work` as one commit where the backend has commits, and again if another got in first."""

        def attempt() -> T:
            with self.backend.transaction(message):
                result = work()
            self.uncommitted.clear()
            return result

        for number in range(1, _COMMIT_ATTEMPTS):
            try:
                # Elsewhere a transaction is nothing, and each call has had its retries.
                return self.retrying(attempt) if self.backend.push_interval else attempt()
            except ConflictError:
                retry.pause(self.delays[0] * number)
        return attempt()

    def check_format(self, again: bool = False) -> None:
        if again or not self.formatted:
            version = max(map(names.format_version, self.names("format/")), default=0)
            if version > names.FORMAT_VERSION:
                raise CasckptError(
                    f"{self.url} has format {version}, and this casckpt knows only up to "
                    f"{names.FORMAT_VERSION}; upgrade casckpt"
                )
            self.formatted = version > 0

    def list_manifests(self, run: str | None = None) -> list[ManifestName]:
        self.check_format()
        prefix = "steps/" if run is None else names.run_prefix(run)
        listed = self.names(prefix)
        paths = set(listed)
        self.headers -= {run} if run else set(self.headers)
        for path in paths - self._manifests.keys():
            if name := ManifestName.parse(path):
                self._manifests[path] = name
                self._unflushed.add(path)
            elif owner := names.run_of_header(path):
                self.headers.add(owner)
            elif path.endswith(TEMPORARY_SUFFIX):
                self.unfinished.add(path)
        for path in self._manifests.keys() - paths:
            if path.startswith(prefix):
                del self._manifests[path]
                self._unflushed.add(path)  # Were its removal undone by a power loss, it would lack its packs.
                self._records.pop(path, None)
                self.chunk_ids.pop(path, None)
        return list(filter(None, map(self._manifests.get, listed)))

    def list_packs(self) -> None:
        # In this order: a list is deleted only after its packs, so no doomed pack can pass for undoomed.
        self.doom_lists = [name for name in self.names("doomed/") if names.packs_of_doom_list(name)]
        found = {}
        for path in self.names("packs/"):
            if pack := self._packs.get(path):
                found[path] = pack
            elif pack := PackName.parse(path):
                found[path] = pack
                self._unflushed.add(path)
            elif path.endswith(TEMPORARY_SUFFIX):
                self.unfinished.add(path)
        self._packs = found
        doomed = {pack_id for name in self.doom_lists for pack_id in names.packs_of_doom_list(name)}
        self.index.update({pack.id: pack for pack in found.values()}, doomed)
        if self._alarms_heard != _alarms[self.url]:
            self._alarms_heard = _alarms[self.url]
            self._distrust_packs()

    def raise_alarm(self) -> None:
        """Where one chunk has rotted others may have, so each view of this store checks again what it relies on."""
        _alarms[self.url] += 1

    def _distrust_packs(self) -> None:
        # The entries stay known, as a collector may be in the middle of rescuing them.
        packs = [self.index.packs[pack_id] for pack_id in self.index.entries.keys() - self.uncommitted]
        for pack in packs:
            is_lost = isinstance(self._read_index(pack)[1], DamagedError)
            for entry in self.index.entries[pack.id]:
                entry.checked = False
                if is_lost:
                    self.index.mark_damaged(entry)

    def forget(self) -> None:
        """Drops the cached indexes and records, and with them the knowledge of which chunks have decoded."""
        packs, doomed = self.index.packs, self.index.doomed
        self.index.update({}, set())
        self.index.update(packs, doomed)
        self._records.clear()

    def read_indexes(self, only: Iterable[str] | None = None) -> None:
        """Reads the index of each listed pack, or of those in `only`, unless it is known."""
        wanted = self.index.packs.keys() if only is None else set(only)
        unread = [pack for pack in self.index.unread if pack.id in wanted]
        for pack, entries in self.workers.map(self._read_index, unread):
            if isinstance(entries, list):
                self.index.add(pack, entries)
            elif isinstance(entries, DamagedError):
                self.index.unreadable.add(pack.id)

    def _read_index(self, pack: PackName) -> tuple[PackName, list[Entry] | CasckptError]:
        try:
            return pack, parse_index(pack, self.get(pack.path, *index_range(pack)))
        except (NotFoundError, DamagedError) as error:
            return pack, error

    def record(self, name: ManifestName) -> Record:
        if not (record := self._records.get(name.path)):
            record = self._records[name.path] = self._read_record(name)
        return record

    def read_records(self, wanted: Iterable[ManifestName]) -> None:
        """Fills the cache in parallel. `record` reports what could not be read."""

        def read(name: ManifestName) -> None:
            try:
                self.record(name)
            except (NotFoundError, DamagedError):
                return

        unread = [name for name in wanted if name.path not in self._records]
        for _ in map(read, unread) if self.backend.is_folder else self.workers.map(read, unread):
            pass

    def _read_record(self, name: ManifestName) -> Record:
        try:
            RECORD.check_size(name.record_size)
            return parse_record(name, self.get(name.path, 0, name.record_size))
        except (NotFoundError, DamagedError) as error:
            raise self.explain(name, error) from None

    def contents(self, name: ManifestName) -> Contents:
        """A fresh copy, which the caller may change."""
        try:
            RECORD.check_size(name.record_size)
            BODY.check_size(name.size - name.record_size)
            data = self.get(name.path, 0, name.size)
            self._records[name.path] = parse_record(name, data[: name.record_size])
            return parse_body(data[name.record_size :])
        except (NotFoundError, DamagedError) as error:
            raise self.explain(name, error) from None

    def explain(self, name: ManifestName, error: CasckptError) -> CasckptError:
        what = f"step {name.step} of run {name.run!r} in {self.url}"
        if isinstance(error, NotFoundError):
            return NotFoundError(f"{what} was removed by another process while it was read; try again")
        return DamagedError(
            f"{what} is damaged: {error}; mend it with `casckpt verify --repair-from URL`, or `casckpt rm` it"
        )

    def note_pack(self, pack: PackName, entries: list[Entry]) -> None:
        self._packs[pack.path] = pack
        self.index.add(pack, entries)
        if self.backend.push_interval:
            self.uncommitted.add(pack.id)

    def note_manifest(self, name: ManifestName, record: Record, contents: Contents) -> None:
        self._manifests[name.path], self._records[name.path] = name, record
        self.chunk_ids[name.path] = joined_ids(contents)


def create_folder(repo: Repo) -> None:
    """Makes the place for a store of one's own. Unlike a remote's, the folders above it are made too."""
    if repo.backend.is_folder:
        for folder in reversed(Path(repo.url).parents):
            if not os.path.lexists(folder):
                repo.retrying(FolderBackend(folder).create)
    repo.retrying(repo.backend.create)


def joined_ids(contents: Contents) -> bytes:
    return b"".join(blob.stored or b"" for blob in contents.blobs() if blob.size > INLINE_SIZE)
