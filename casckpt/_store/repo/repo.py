"""One view of a store: what the last listings showed, and a cache of the objects, which never change."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from casckpt._backends import retry
from casckpt._backends.base import Backend
from casckpt._backends.window import at_once
from casckpt._base.clock import clock
from casckpt._base.errors import (
    CasckptError,
    ConflictError,
    DamagedError,
    NotFoundError,
    TransientError,
    UnreadableError,
    warn_from_thread,
)
from casckpt._base.events import Events, Kind
from casckpt._base.pool import Pool
from casckpt._format import names
from casckpt._format.body import BODY, parse_body
from casckpt._format.contents import Contents
from casckpt._format.log import SegmentName
from casckpt._format.names import ManifestName, PackName
from casckpt._format.pack import PackedChunk, index_range, parse_index
from casckpt._format.record import RECORD, Record, parse_record
from casckpt._format.score import ScoreName
from casckpt._format.side import LARGEST, SideName, parse_side
from casckpt._format.summary import Summary
from casckpt._format.tables import Root, is_root, parse_root
from casckpt._format.tombstone import Tombstone, read_tombstones
from casckpt._store.repo import tables
from casckpt._store.repo.index import Findings, Index
from casckpt._store.repo.listing import Listing, StepObject
from casckpt._store.repo.meter import Meter
from casckpt._store.repo.objects import ObjectCache

T = TypeVar("T")

SILENCE = 10.0
"""Seconds without an answer after which a store that the caller can do without is given up."""
_COMMIT_ATTEMPTS, _COMMIT_SECONDS = 8, 60.0

_findings: defaultdict[str, Findings] = defaultdict(Findings)


class Repository:
    """A backend, its latest listing, and caches. It is for one thread at a time; `threads=0` starts no others."""

    def __init__(
        self, backend: Backend, threads: int, *, meter: Meter | None = None, findings: Findings | None = None
    ) -> None:
        self.backend, self.threads = backend, threads
        self.workers = Pool(threads and (backend.read_threads or threads))
        self.uploads = Pool(threads and backend.put_threads)
        self.meter = meter or Meter()
        self.other_view: Repository | None = None
        """Another thread's view of the same store. What it has read is shared, and not fetched again."""
        self.events = Events()
        self.findings = findings or _findings[self.url]
        self.bypasses_page_cache = False
        """Set where no push is going to read new packs back at once."""
        self.answer_due = 0.0
        """By the monotonic clock: when a store that has still not answered counts as silent."""

        self.format = 0
        """The store's version, or 0 if it has to be looked up, or has none."""
        self.listing, self.cache = Listing(), ObjectCache(alarm_heard=self.findings.last_alarm)
        self.index = Index(self.findings)
        self.pending_packs: set[str] = set()
        """Put in a transaction that has not landed. Their bytes may be unreadable until it does."""

        self._unsynced: set[str] = set()
        self._pending_events: list[Callable[[], None]] = []
        self._received: Counter[int] = Counter()

    @property
    def url(self) -> str:
        return self.backend.url

    @property
    def manifests(self) -> dict[str, ManifestName]:
        return self.listing.manifests

    @property
    def headers(self) -> frozenset[str]:
        return self.listing.headers

    @property
    def records(self) -> dict[str, Record | None]:
        """Those that have been read, by their manifest's path."""
        return self.cache.parsed

    @property
    def tombstones(self) -> dict[str, Tombstone]:
        return self.listing.tombstones

    def start(self) -> None:
        self.workers.start()
        self.uploads.start()

    def close(self) -> None:
        """Ends the threads. Later work starts new ones."""
        self.workers.close()
        self.uploads.close()

    def retrying(self, attempt: Callable[[], T]) -> T:
        result = retry.retrying(attempt, self.backend.retry_delays)
        self.expect_answer()
        return result

    def expect_answer(self, extra_seconds: float = 0) -> None:
        self.answer_due = max(self.answer_due, clock.monotonic() + SILENCE + extra_seconds)

    def names(self, prefix: str) -> list[str]:
        return self.retrying(lambda: self.backend.list(prefix))

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        try:
            data = self.retrying(lambda: self.backend.get(name, offset, size))
        except UnreadableError as error:
            raise DamagedError(str(error)) from error
        self._received[threading.get_ident()] += len(data)
        return data

    @property
    def received(self) -> int:
        """The bytes read so far."""
        return sum(list(self._received.values()))

    def put_empty(self, name: str) -> None:
        """Puts an empty object that is never needed under a new name, as a retry uses the same one."""
        self.retrying(lambda: self.backend.put(name, []))

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            self.retrying(lambda: self.backend.delete(paths))

    def sync(self) -> None:
        """Makes durable what others put or deleted and may not have synced, before anything comes to depend on it."""
        if self._unsynced:
            self.retrying(lambda: self.backend.flush(list(self._unsynced)))
            self._unsynced.clear()

    def announce(self, kind: Kind, step: int, size: int, started: float) -> None:
        """Emits the event for a change to this store. In a transaction, it waits until that has landed."""
        emit = partial(self.events.emit, kind, step, self.url, size, started)
        if self.backend.has_transactions:
            self._pending_events.append(emit)
        else:
            emit()

    def transact(self, message: str, work: Callable[[], T]) -> T:
        """Does `work` as one commit where the backend has commits, and again if another got in first."""
        if not self.backend.has_transactions:
            return work()

        def attempt() -> T:
            self._pending_events.clear()
            try:
                with self.backend.transaction(message):
                    result = work()
                    self.expect_answer(_COMMIT_SECONDS)
            except BaseException:
                self.format = 0  # The format object may have been part of what did not land.
                raise
            self.pending_packs.clear()
            while self._pending_events:
                self._pending_events.pop(0)()
            return result

        for number in range(1, _COMMIT_ATTEMPTS):
            try:
                return self.retrying(attempt)
            except ConflictError:
                retry.pause(self.backend.retry_delays[0] * number)
        return attempt()

    def check_format(self, again: bool = False) -> None:
        if again or not self.format:
            version = max(map(names.format_version, self.names("format/")), default=0)
            if version > names.FORMAT_VERSION:
                raise CasckptError(
                    f"{self.url} has format {version}, and this casckpt knows only up to "
                    f"{names.FORMAT_VERSION}; upgrade casckpt"
                )
            self.format = version

    def ensure_format(self) -> None:
        """Marks the store as one of this format, also if it began in an older one."""

        def put() -> None:
            try:
                self.backend.put(names.FORMAT_NAME, [])
            except TransientError:  # Runs that start together all put it, and a name may take one write a second.
                if names.FORMAT_NAME not in self.backend.list("format/"):
                    raise

        if self.format < names.FORMAT_VERSION:
            self.retrying(put)
            self.format = names.FORMAT_VERSION

    def ensure_header(self, run: str) -> None:
        """Puts the run's header, after which a listing that shows none of its steps cannot pass for an empty run."""
        if run not in self.headers:
            self.put_empty(names.header_name(run))
            self.listing = replace(self.listing, headers=self.headers | {run})

    def delete_header(self, run: str) -> None:
        self.drop_watch()
        self.delete([names.header_name(run)])
        self.listing = replace(self.listing, headers=self.headers - {run})

    def refresh(self, *, manifests: bool = True, packs: bool = True, run: str | None = None) -> None:
        """Lists the manifests (of `run`, or all), then the tombstones, then the packs. Nothing else lists them.

        A manifest is put after its packs, so the packs of each one that is listed are listed too. A tombstone is
        deleted after its packs, so a pack that is about to go is never taken for one that stays.
        """
        self.check_format()
        if manifests:
            self._list_manifests(run)
        if packs:
            tombstones = self._list_tombstones()
            self._take_packs(set(self.names("packs/")), tombstones)

    def refresh_at_once(self) -> None:
        """Lists the format, the manifests, the tombstones and the packs in parallel, and so in no order.

        It is only for a sweep whose writers have ended. Their packs are all there by then, and a sweep reads each
        copy that it relies on, so it cannot count on a pack that has just gone with its tombstone.
        """
        # With no threads they run in the worst order, which is what the interleaving tests should see.
        requests: list[Callable[[], Any]] = [partial(self.names, "packs/"), self._list_tombstones]
        requests += [partial(self._list_manifests, None), partial(self.check_format, again=True)]
        packs, tombstones, *_ = self.workers.map(lambda request: request(), requests)
        self._take_packs(set(packs), tombstones)
        self.listing = replace(self.listing, has_current_packs=False)

    def _list_manifests(self, run: str | None) -> None:
        self.listing = replace(self.listing, has_current_packs=False, wrote_alone=False)
        prefix = "steps/" if run is None else names.run_prefix(run)
        listed, before = set(self.names(prefix)), self.listing
        after = before.with_steps_listed(prefix, listed)
        changed = [name.path for name in after.changes_since(before)]
        # Removals count too: a manifest that came back after a power loss would lack its packs.
        self._unsynced.update(changed)
        self.cache.evict({*changed, *(before.segments.keys() - after.segments.keys())} - listed)
        if before.segments.keys() - after.segments.keys():
            self.cache.absorbed.clear()
        if before.headers - after.headers:
            self.format, self.cache.summary = 0, None  # The store may have been emptied.
            after = replace(after, watch=None)
        self.listing, self.cache.largest_size = after, math.inf

    def drop_watch(self) -> None:
        """Has the store listed again before the next write or prune."""
        self.listing = replace(self.listing, watch=None)

    def note_objects(self, came: Sequence[StepObject | SegmentName] = (), went: Collection[str] = ()) -> None:
        """Takes into the listing what this process has put under `steps/`, and the paths that it has deleted."""
        if came or went:
            self.listing = self.listing.with_objects(came, went)
            self.cache.evict(went)

    def delete_objects(self, paths: Sequence[str]) -> None:
        """Deletes objects under `steps/`, and takes them out of the listing."""
        self.delete(paths)
        self.note_objects(went=paths)

    def _list_tombstones(self) -> dict[str, Tombstone]:
        return read_tombstones(self.names("doomed/"), self.tombstones, self.get)

    def _take_packs(self, listed: set[str], tombstones: dict[str, Tombstone]) -> None:
        listing = self.listing.with_packs_listed(listed, tombstones)
        self._unsynced.update(listing.packs.keys() - self.listing.packs.keys())
        packs = {pack.id: pack for pack in listing.packs.values()}
        self.index.update(packs, (pack_id for tombstone in tombstones.values() for pack_id in tombstone.among(packs)))
        self.listing = listing
        self.cache.unreadable_packs, self.cache.largest_size = set(), math.inf
        if self.cache.alarm_heard != (alarm := self.findings.last_alarm):
            self._recheck_indexes()
            self.cache.alarm_heard = alarm

    def _recheck_indexes(self) -> None:
        """A cached index may have rotted on the disk, and no other process could then find the pack's chunks."""
        packs = [self.index.packs[pack_id] for pack_id in self.index.read.keys() - self.pending_packs]
        for pack, entries in self.workers.map(self._read_index, packs):
            if isinstance(entries, DamagedError):
                self.findings.damaged.update((pack.id, chunk) for chunk in self.index.read[pack.id].ids)

    def forget(self) -> None:
        """Drops all that was read, and all that is known of damage. From now on it reads each object itself."""
        index = Index(self.findings)
        index.update(dict(self.index.packs), self.index.tombstoned)
        self.index, self.cache = index, ObjectCache(summary=Summary())
        self.findings.damaged.clear()

    @property
    def unread_packs(self) -> list[str]:
        """The ids of the packs whose index has not been read, newest first."""
        return sorted(self.index.packs.keys() - self.index.read.keys() - self.cache.unreadable_packs, reverse=True)

    def read_indexes(self, only: Iterable[str] | None = None) -> None:
        """Reads the index of each listed pack, or of those in `only`, unless it is known."""
        packs, read = self.index.packs, self.index.read
        if len(read) == len(packs):
            return
        wanted = self.unread_packs if only is None else sorted(set(only) - self.cache.unreadable_packs, reverse=True)
        for pack_id in wanted:
            if pack_id in packs and self.other_view and (known := self.other_view.index.read.get(pack_id)):
                self.index.add(packs[pack_id], known.entries)
        unread = [packs[pack_id] for pack_id in wanted if pack_id in packs and pack_id not in read]
        most_requests = self.backend.most_reads if self.threads and not self.backend.cheap_reads else 0
        for pack, entries in at_once(self._read_index, unread, most_requests):
            if isinstance(entries, list):
                self.index.add(pack, entries)
            elif isinstance(entries, DamagedError):
                self.cache.unreadable_packs.add(pack.id)

    def _read_index(self, pack: PackName) -> tuple[PackName, list[PackedChunk] | CasckptError]:
        try:
            return pack, parse_index(pack, self.get(pack.path, *index_range(pack)))
        except (NotFoundError, DamagedError) as error:
            return pack, error

    def read(self, name: ManifestName | SideName) -> Any:
        """Returns a manifest's record or a side object's value, or None if that is damaged. Raises if it has gone."""
        parsed = self.cache.parsed
        try:
            if isinstance(name, ManifestName):
                return self.record(name)
            if name.path not in parsed:
                parsed[name.path] = parse_side(name, self.get(name.path, 0, LARGEST + 1))
        except DamagedError as error:
            parsed[name.path] = None
            if isinstance(name, ScoreName):
                warn_from_thread(
                    f"metrics that were set on step {name.step} of run {name.run!r} in {self.url} are lost, "
                    f"as {error}; set them again"
                )
        return parsed[name.path]

    def record(self, name: ManifestName) -> Record:
        if not (record := self.records.get(name.path)):
            try:
                RECORD.check_size(name.record_size)
                record = self.records[name.path] = parse_record(name, self.get(name.path, 0, name.record_size))
            except (NotFoundError, DamagedError) as error:
                raise self.explain(name, error) from None
        return record

    def body(self, name: ManifestName) -> Contents | Root:
        """Reads the manifest, and returns what follows its record."""
        try:
            RECORD.check_size(name.record_size)
            BODY.check_size(name.size - name.record_size)
            data = self.get(name.path, 0, name.size)
            self.records[name.path] = parse_record(name, data[: name.record_size])
            return parse_root(body) if is_root(body := data[name.record_size :]) else parse_body(body)
        except (NotFoundError, DamagedError) as error:
            raise self.explain(name, error) from None

    def contents(self, name: ManifestName) -> Contents:
        """Reads the whole step's contents, from its tables if it has them."""
        body = self.body(name)
        return tables.merge_tables(self, name, body) if isinstance(body, Root) else body

    def root(self, name: ManifestName) -> Root | None:
        """Returns the manifest's root, or None if the step has no tables."""
        cache, record = self.cache, self.records.get(name.path)
        if name.path not in cache.roots and name.path not in cache.chunk_ids and (not record or record.ranks > 1):
            self._note_body(name, self.body(name))
        return cache.roots.get(name.path)

    def chunk_ids(self, name: ManifestName) -> tuple[bytes, ...]:
        """Returns the chunks that the manifest holds on to, each once. A step in parts has some on other nodes."""
        cache = self.cache
        if name.path not in cache.roots and name.path not in cache.chunk_ids:
            self._note_body(name, self.body(name))
        if name.path not in cache.chunk_ids:
            cache.chunk_ids[name.path] = cache.interned(tables.chunks_of_tables(self, name, cache.roots[name.path]))
        return cache.chunk_ids[name.path]

    def _note_body(self, name: ManifestName, body: Contents | Root) -> None:
        if isinstance(body, Root):
            self.cache.roots[name.path] = body
        else:
            self.cache.chunk_ids[name.path] = self.cache.interned(chunk for blob in body.blobs() for chunk in blob.ids)

    def explain(self, name: ManifestName, error: CasckptError) -> CasckptError:
        what = f"step {name.step} of run {name.run!r} in {self.url}"
        if isinstance(error, NotFoundError):
            return NotFoundError(f"{what} was removed by another process while it was read; try again")
        return DamagedError(
            f"{what} is damaged: {error}; mend it with `casckpt verify --repair-from URL`, or `casckpt rm` it"
        )

    def assume_packs(self, packs: Iterable[PackName]) -> None:
        """Takes these packs in place of a listing. A writer under another's lease gets them from the holder."""
        self.pending_packs = set()
        self.drop_watch()
        self.index.update({pack.id: pack for pack in packs})

    def note_pack(self, pack: PackName, entries: list[PackedChunk]) -> None:
        if self.backend.has_transactions:
            self.pending_packs.add(pack.id)
        self.cache.largest_size += pack.size
        self.index.add(pack, entries)

    def note_manifest(self, name: ManifestName, record: Record, body: Contents | Root) -> None:
        self.records[name.path] = record
        self._note_body(name, body)
        self.note_objects([name])
        self.findings.commits += 1
        self.cache.largest_size += name.size

    def delete_manifests(self, going: Iterable[ManifestName]) -> None:
        """Deletes them. A step's scores go with its last manifest, and its tag marks after that."""
        listing, leaving = self.listing, {name.path: name for name in going}
        side = listing.orphans({each for name in leaving.values() for each in listing.beside(name)}, leaving)
        if leaving:
            self.drop_watch()  # If a delete fails, it is not known what has gone.
            self.sync()
            self.delete_objects([*leaving, *(name.path for name in side if isinstance(name, ScoreName))])
            self.delete_objects([name.path for name in side if not isinstance(name, ScoreName)])
            self.listing = replace(self.listing, watch=listing.watch)

    def delete_packs(self, pack_ids: set[str]) -> None:
        packs = self.index.packs
        if paths := [packs[pack_id].path for pack_id in sorted(pack_ids) if pack_id in packs]:
            self.sync()
            self.delete(paths)
            self.index.update({key: pack for key, pack in packs.items() if key not in pack_ids})
