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
from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, TransientError, UnreadableError
from casckpt._base.events import Events, Kind
from casckpt._base.pool import Pool
from casckpt._base.progress import Meter
from casckpt._format import names
from casckpt._format.body import BODY, parse_body
from casckpt._format.contents import Contents
from casckpt._format.log import SegmentName
from casckpt._format.names import ManifestName, PackName
from casckpt._format.pack import PackedChunk, index_range, parse_index
from casckpt._format.record import RECORD, Record, parse_record
from casckpt._format.score import ScoreName
from casckpt._format.summary import Summary
from casckpt._format.tables import Root, is_root, parse_root
from casckpt._format.tombstone import Tombstone, read_tombstones
from casckpt._store.repo import tables
from casckpt._store.repo.index import Findings, Index
from casckpt._store.repo.listing import Listing, StepObject
from casckpt._store.repo.objects import ObjectCache
from casckpt._store.repo.transactions import transact
from casckpt._store.repo.watch import Watch

T = TypeVar("T")

SILENCE = 10.0
"""Seconds without an answer after which a store that the caller can do without is given up."""
_MOST_LISTINGS = 10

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
        self.events = Events()
        self.other_view: Repository | None = None
        """Another thread's view of the same store. What that has read is not fetched again."""
        self.bypasses_page_cache = False
        """Set where no push is going to read new packs back at once."""
        self.answer_due = 0.0
        """When, by the monotonic clock, a store that has still not answered counts as silent."""

        self.format = 0
        """The store's version, or 0 if it has to be looked up, or has none."""
        self.listing = Listing()
        self.watch: Watch | None = None
        """While it stands, the listing is up to date. Set it to None to have the store listed again."""
        self.findings = findings or _findings[self.url]
        self.cache = ObjectCache(alarm_heard=self.findings.last_alarm)
        self.index = Index(self.findings)

        self._pending_events: list[Callable[[], None]] = []
        self._unsynced: set[str] = set()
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
        """The records that have been read, by their manifest's path."""
        return self.cache.parsed

    @property
    def received(self) -> int:
        """The number of bytes read so far."""
        return sum(list(self._received.values()))

    def start(self) -> None:
        """Starts the threads now, and not at their first use."""
        self.workers.start()
        self.uploads.start()

    def close(self) -> None:
        """Ends the threads. Later work starts new ones."""
        self.workers.close()
        self.uploads.close()

    # Requests.

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt`, and again after each error that may pass, as often as suits the backend."""
        result = retry.retrying(attempt, self.backend.retry_delays)
        self.expect_answer()
        return result

    def expect_answer(self, extra_seconds: float = 0) -> None:
        """Moves `answer_due` on, since the store has just answered or been asked."""
        self.answer_due = max(self.answer_due, clock.monotonic() + SILENCE + extra_seconds)

    def names(self, prefix: str) -> list[str]:
        """Lists the objects under a prefix."""
        return self.retrying(lambda: self.backend.list(prefix))

    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        """Reads a range of an object. A sector that stays unreadable counts as damage."""
        try:
            data = self.retrying(lambda: self.backend.get(name, offset, size))
        except UnreadableError as error:
            raise DamagedError(str(error)) from error
        self._received[threading.get_ident()] += len(data)
        return data

    def put_empty(self, name: str) -> None:
        """Puts an empty object. Unlike with any other, a retry uses the same name."""
        self.retrying(lambda: self.backend.put(name, []))

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            self.retrying(lambda: self.backend.delete(paths))

    def sync(self) -> None:
        """Makes durable what others put or deleted and may not have synced, before anything comes to depend on it."""
        if self._unsynced:
            self.retrying(lambda: self.backend.flush(list(self._unsynced)))
            self._unsynced.clear()

    def transact(self, message: str, work: Callable[[], T]) -> T:
        """Does `work`, as one commit where the backend has commits."""
        return transact(self, message, work, self._pending_events) if self.backend.has_transactions else work()

    def announce(self, kind: Kind, step: int, size: int, started: float) -> None:
        """Emits the event for a change to this store. In a transaction, the event waits until that has landed."""
        emit = partial(self.events.emit, kind, step, self.url, size, started)
        if self.backend.has_transactions:
            self._pending_events.append(emit)
        else:
            emit()

    # The format object and the runs' headers.

    def check_format(self, again: bool = False) -> None:
        """Looks up the store's format, unless it is known, and refuses one that is too new."""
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
        """Deletes the run's header. Do so before its last step goes, or it would say that the steps were lost."""
        self.watch = None
        self.delete([names.header_name(run)])
        self.listing = replace(self.listing, headers=self.headers - {run})

    # Listings.

    def refresh(self, *, manifests: bool = True, packs: bool = True, run: str | None = None) -> None:
        """Lists the manifests (of `run`, or all), then the tombstones, then the packs.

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

    def is_up_to_date(self, own_writer: str = "", *, after_write: bool = False) -> bool:
        """Returns whether a watch shows that nobody else has changed the store since it was listed."""
        watch = self.watch
        self.watch = None  # It stays so if the look fails.
        if not watch or not watch.stands(self, own_writer, after_write):
            return False
        self.watch = watch
        self.listing = replace(self.listing, has_current_packs=True)
        return True

    def _list_manifests(self, run: str | None) -> None:
        self.listing = replace(self.listing, has_current_packs=False, wrote_alone=False)
        prefix = "steps/" if run is None else names.run_prefix(run)
        listed = set(self.names(prefix))
        before = self.listing
        after = before.with_steps_listed(prefix, listed)
        changed = {name.path for name in after.changes_since(before)}
        # Removals count too: a manifest that came back after a power loss would lack its packs.
        self._unsynced.update(changed)
        self.cache.evict(changed - listed)
        if gone_segments := before.segments.keys() - after.segments.keys():
            self.cache.evict(gone_segments)
            self.cache.absorbed.clear()
        if before.headers - after.headers:  # The store may have been emptied.
            self.format = 0
            self.cache.summary = self.watch = None
        self.cache.largest_size = math.inf
        self.listing = after

    def _list_tombstones(self) -> dict[str, Tombstone]:
        return read_tombstones(self.names("doomed/"), self.listing.tombstones, self.get)

    def _take_packs(self, listed: set[str], tombstones: dict[str, Tombstone]) -> None:
        known = {pack.path: pack for pack in self.index.packs.values()}
        new = sorted(listed - known.keys())
        came = list(filter(None, map(PackName.parse, new)))
        self._unsynced.update(pack.path for pack in came)
        packs = {pack.id: pack for pack in known.values() if pack.path in listed} | {pack.id: pack for pack in came}
        self.index.update(packs, (pack_id for tombstone in tombstones.values() for pack_id in tombstone.among(packs)))
        self.index.unreadable = set()
        self.cache.largest_size = math.inf
        self.listing = self.listing.with_packs_listed(new, tombstones)
        if self.cache.alarm_heard != (alarm := self.findings.last_alarm):
            self._recheck_indexes()
            self.cache.alarm_heard = alarm

    def note_objects(self, came: Sequence[StepObject | SegmentName] = (), went: Collection[str] = ()) -> None:
        """Takes into the listing what this process has put under `steps/`, and the paths that it has deleted."""
        if came or went:
            self.listing = self.listing.with_objects(came, went)
            self.cache.evict(went)

    def delete_objects(self, paths: Sequence[str]) -> None:
        """Deletes objects under `steps/`, and takes them out of the listing."""
        self.delete(paths)
        self.note_objects(went=paths)

    def delete_manifests(self, going: Iterable[ManifestName]) -> None:
        """Deletes the manifests. A step's scores go with its last manifest, and its tag marks after that."""
        if not (leaving := {name.path: name for name in going}):
            return
        side = self.listing.orphans({each for name in leaving.values() for each in self.listing.beside(name)}, leaving)
        watch = self.watch
        self.watch = None  # If a delete fails, it is not known what has gone.
        self.sync()
        self.delete_objects([*leaving, *(name.path for name in side if isinstance(name, ScoreName))])
        self.delete_objects([name.path for name in side if not isinstance(name, ScoreName)])
        self.watch = watch

    def forget(self) -> None:
        """Drops all that was read, and all that is known of damage. From now on it reads each object itself."""
        self.index, self.cache = self.index.unread_copy(), ObjectCache(summary=Summary())
        self.findings.damaged.clear()

    # The packs' indexes.

    def read_indexes(self, only: Iterable[str] | None = None) -> None:
        """Reads the index of each listed pack, or of those in `only`, unless it is known."""
        unread = []
        for pack in self.index.unread(only):
            if self.other_view and (known := self.other_view.index.read.get(pack.id)):
                self.index.add(pack, known.entries)
            else:
                unread.append(pack)
        for pack, entries in at_once(self._read_index, unread, self.most_requests):
            if isinstance(entries, list):
                self.index.add(pack, entries)
            elif isinstance(entries, DamagedError):
                self.index.unreadable.add(pack.id)

    @property
    def most_requests(self) -> int:
        """How many small reads to have in flight. It is 0 where each is best made by the thread that needs it."""
        return self.backend.most_reads if self.threads and not self.backend.cheap_reads else 0

    def read_all_indexes_settled(self) -> None:
        """Lists the packs and reads their indexes, until two listings agree.

        A listing is not atomic, and can miss both a pack that a collector deletes and the one that replaces it.
        """
        earlier = None
        for _ in range(_MOST_LISTINGS):
            self.refresh(manifests=False)
            self.read_indexes()
            if self.index.packs.keys() == earlier:
                break
            earlier = set(self.index.packs)

    def _read_index(self, pack: PackName) -> tuple[PackName, list[PackedChunk] | CasckptError]:
        try:
            return pack, parse_index(pack, self.get(pack.path, *index_range(pack)))
        except (NotFoundError, DamagedError) as error:
            return pack, error

    def _recheck_indexes(self) -> None:
        """Reads the cached indexes again. If one has rotted on the disk, no other process can find its chunks."""
        packs = [self.index.packs[pack_id] for pack_id in self.index.read.keys() - self.index.pending]
        for pack, entries in self.workers.map(self._read_index, packs):
            if isinstance(entries, DamagedError):
                self.findings.damaged.update((pack.id, chunk) for chunk in self.index.read[pack.id].ids)

    def assume_packs(self, packs: Iterable[PackName]) -> None:
        """Takes these packs in place of a listing. A writer under another's lease gets them from the holder."""
        self.watch = None
        self.index.pending = set()
        self.index.update({pack.id: pack for pack in packs})

    def note_pack(self, pack: PackName, entries: list[PackedChunk]) -> None:
        """Takes into the index a pack that has just been put."""
        if self.backend.has_transactions:
            self.index.pending.add(pack.id)
        self.cache.largest_size += pack.size
        self.index.add(pack, entries)

    # Manifests.

    def record(self, name: ManifestName) -> Record:
        """Returns the record at the start of a manifest, which it reads only once."""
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
            body = data[name.record_size :]
            return parse_root(body) if is_root(body) else parse_body(body)
        except (NotFoundError, DamagedError) as error:
            raise self.explain(name, error) from None

    def contents(self, name: ManifestName) -> Contents:
        """Reads the whole step's contents, from its tables if it has them."""
        body = self.body(name)
        return tables.merge_tables(self, name, body) if isinstance(body, Root) else body

    def root(self, name: ManifestName) -> Root | None:
        """Returns the manifest's root, or None if the step has no tables."""
        record = self.records.get(name.path)
        if not self.cache.has_body(name) and (not record or record.ranks > 1):
            self.cache.note_body(name, self.body(name))
        return self.cache.roots.get(name.path)

    def chunk_ids(self, name: ManifestName) -> tuple[bytes, ...]:
        """Returns the chunks that the manifest needs, each once. A step in parts has some of them on other nodes."""
        cache = self.cache
        if not cache.has_body(name):
            cache.note_body(name, self.body(name))
        if name.path not in cache.chunk_ids:
            cache.note_chunks(name, tables.chunks_of_tables(self, name, cache.roots[name.path]))
        return cache.chunk_ids[name.path]

    def explain(self, name: ManifestName, error: CasckptError) -> CasckptError:
        """Returns the error to show for a step that has gone, or is damaged."""
        what = f"step {name.step} of run {name.run!r} in {self.url}"
        if isinstance(error, NotFoundError):
            return NotFoundError(f"{what} was removed by another process while it was read; try again")
        return DamagedError(
            f"{what} is damaged: {error}; mend it with `casckpt verify --repair-from URL`, or `casckpt rm` it"
        )
