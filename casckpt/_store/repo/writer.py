"""The one way that packs and manifests get into a store."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum, auto
from typing import TypeVar

from casckpt._base.errors import CasckptError, DamagedError, TransientError, UsageError
from casckpt._format import names
from casckpt._format.body import check_body, seal_body
from casckpt._format.contents import Buffer, Contents
from casckpt._format.log import Rows, rows_of
from casckpt._format.names import ManifestName, PackName
from casckpt._format.pack import MAX_CHUNKS_PER_PACK, PACK_SIZE, Encoded, PackedChunk, build_pack, is_link
from casckpt._format.record import Parent, Record, parse_record, seal_record
from casckpt._format.tables import Root, parse_root, seal_root
from casckpt._store.repo import leases, log, objects, summary
from casckpt._store.repo.index import tick
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.side import put_mark
from casckpt._store.repo.tombstones import unpin_rotten_packs
from casckpt._store.repo.watch import Watch

T = TypeVar("T")

WRITE_ATTEMPTS = 5
_FEW_PACKS = 64
SLOWEST_UPLOAD = 250_000
"""Bytes a second. A store that takes longer over a pack counts as silent."""


class LeaseRevokedError(CasckptError):
    """A collector took the writer for dead, so what it wrote may be incomplete."""


class _Lifetime(IntEnum):
    """How long a chunk is likely to be needed. Each kind has its own packs, so that a pack dies as a whole."""

    ROOT = auto()
    LINK = auto()
    ONE_STEP = auto()


def _lifetime(chunk: Encoded) -> _Lifetime:
    if is_link(chunk.delta, len(chunk.data), chunk.size):
        return _Lifetime.LINK
    return _Lifetime.ONE_STEP if chunk.delta or chunk.unlikely_base else _Lifetime.ROOT


class WriteSession:
    """A lease and open packs; get one from `write_session`. It may rely only on chunks that `repo.index.held` finds."""

    def __init__(self, repo: Repository, lease: Lease, serials: Iterator[int] | None = None) -> None:
        self.repo, self.lease = repo, lease
        self.added = 0
        """The bytes put so far."""
        self._added_before = 0
        """Those of them that belong to the steps which it has committed."""
        self._serials = serials or itertools.count()
        self._open: dict[_Lifetime, list[Encoded]] = {lifetime: [] for lifetime in _Lifetime}
        self._open_size = dict.fromkeys(_Lifetime, 0)
        self._uploads: deque[Future[tuple[PackName, list[PackedChunk]]]] = deque()
        self._unlogged: defaultdict[str, Rows] = defaultdict(dict)
        self.merged_segments: list[str] = []
        """The segments of logs that its own have replaced. They are deleted with the lease."""

    def run(self, work: Callable[["WriteSession"], T]) -> T:
        """Does `work`, and finishes."""
        result = work(self)
        self.finish()
        return result

    def finish(self) -> None:
        """Ends the work, which counts only if the lease still stands after its last put."""
        self.flush()
        # The logs are written while the lease is checked, so that they cost no request in series.
        appends = (log.plan_append(self.repo, run, rows, self._new_id()) for run, rows in self._unlogged.items())
        puts = [(append, self.repo.uploads.submit(append.put, self.repo)) for append in appends if append]
        try:
            self.require_lease()
        finally:
            for append, put in puts:
                if put.result():
                    append.note(self.repo)
                    self.merged_segments += append.replaces

    def extend_log(self, run: str, rows: Rows) -> None:
        """Adds to the run's log, when the work is done, those of the rows that it lacks."""
        self._unlogged[run] |= rows

    def put_marks(self, record: Record) -> None:
        """Puts a mark for each of the record's tags."""
        for tag, mark in record.tags.items():
            put_mark(self.repo, record, tag, mark, self._new_id)

    def require_lease(self) -> None:
        """Raises if a collector has revoked the lease."""
        if not self.lease.stands():
            raise LeaseRevokedError(
                f"{self.repo.url}: a collector took this writer for dead; save the step again, "
                "and check the clocks of the machines that share the store"
            )

    def read_indexes_for(self, parent: Parent | None) -> None:
        """Reads the indexes of the packs that may hold chunks of the step that follows `parent`.

        In a bucket with many packs, it reads only those that the parent or a run's newest step names, and those that
        no manifest came with, as an interrupted copy leaves them.
        """
        repo = self.repo
        if repo.backend.cheap_reads or len(repo.index.packs) <= _FEW_PACKS:
            return repo.read_indexes()
        known = sorted(repo.manifests.values())
        guides = list({(name.run, name.variant): name for name in known}.values())
        guides += [name for name in known if Parent(name.run, name.step, name.sequence, name.author) == parent]
        strays = set(summary.stray_packs(repo))
        if len(strays) > _FEW_PACKS // 2:
            strays -= objects.summary_of(repo).lone_packs
        hinted = (pack_id for record in objects.read_records(repo, guides) for pack_id in record.packs)
        repo.read_indexes([*strays, *hinted])

    def add(self, chunk: Encoded) -> None:
        """Adds a chunk to an open pack, which is put in the background once it is full."""
        lifetime = _lifetime(chunk)
        self._open[lifetime].append(chunk)
        self._open_size[lifetime] += len(chunk.data)
        if self._open_size[lifetime] >= PACK_SIZE or len(self._open[lifetime]) >= MAX_CHUNKS_PER_PACK:
            self._send(lifetime)

    def flush(self) -> None:
        """Puts the open packs, and returns once every chunk added is durable and in the index."""
        for lifetime in self._open:
            if self._open[lifetime]:
                self._send(lifetime)
        while self._uploads:
            self._await_oldest()
        unpin_rotten_packs(self.repo)

    def commit(self, record: Record, contents: Contents | Root, *, recount: bool = True) -> ManifestName:
        """Puts the manifest, after all that it needs, if a reader would take it. `recount` sets the record's sizes."""
        repo = self.repo
        self.flush()
        body = seal_root(contents) if isinstance(contents, Root) else seal_body(contents)
        check = parse_root if isinstance(contents, Root) else check_body
        with _as_a_reader():
            check(body)
        record = replace(record, packs=self.packs_holding(contents, in_parts=record.in_parts))
        repo.sync()
        if recount:
            added = self.added - self._added_before + len(body)
            record = replace(record, plain_size=contents.plain_size, added_size=added)

        # A mark means nothing without a manifest, so the step and its tags appear at once.
        self.put_marks(record)
        has_marks = bool(record.tags or record.revision)
        record = replace(record, tags={})

        def attempt() -> ManifestName:
            object_id = self._new_id()
            head = seal_record(record, object_id)
            identity = (record.run, record.sequence, record.step, record.author, record.variant)
            name = ManifestName(*identity, object_id, len(head), len(head) + len(body)).with_path(has_marks=has_marks)
            with _as_a_reader():
                if ManifestName.parse(name.path) != name:
                    raise DamagedError(f"{name.path} is no name for a manifest")
                parse_record(name, head)
            try:
                repo.backend.put(name.path, [head, body])
            except TransientError:
                # Only the reply may have been lost, and a retry would then leave two copies.
                if name.path not in repo.backend.list(names.run_prefix(record.run)):
                    raise
                repo.backend.flush([name.path])
            return name

        name = repo.retrying(attempt)
        self._added_before = self.added = self.added + name.size
        repo.records[name.path] = record
        repo.cache.note_body(name, contents)
        repo.cache.largest_size += name.size
        repo.note_objects([name])
        repo.findings.commits += 1
        repo.ensure_header(record.run)
        self._unlogged[record.run] = rows_of([record]) | self._unlogged[record.run]
        return name

    def packs_holding(self, contents: Contents | Root, *, in_parts: bool = False) -> list[str]:
        """Returns the packs with the contents' chunks. It raises if one is missing, unless the step is `in_parts`.

        A tombstone that came after the lease is no threat, so such a pack may count.
        """
        if isinstance(contents, Root):
            return self._packs_of_root(contents)
        index = self.repo.index
        packs: set[str] = set()
        for blob in contents.blobs():
            for chunk in blob.ids:
                if chain := index.held(chunk) or index.delta_chain(chunk):
                    packs.update(entry.pack.id for entry in chain)
                elif not in_parts:
                    self.require_lease()
                    raise DamagedError(f"a chunk of {blob.name!r} is in no pack of {self.repo.url}; save it again")
        return sorted(packs)

    def _packs_of_root(self, root: Root) -> list[str]:
        """Lists the store, as other ranks have put most of the root's packs, and raises if one is missing."""
        self.repo.refresh(manifests=False)
        if not self.repo.index.packs.keys() >= root.pack_ids:
            self.require_lease()
            raise DamagedError(f"a pack that another rank has put is not in {self.repo.url}; save the step again")
        return sorted(root.pack_ids)

    def put_pack(self, chunks: list[Encoded]) -> PackName:
        """Puts these chunks in a pack of their own, and waits for it."""
        self._upload(chunks, self.repo.backend.put)
        name, _ = self._uploads[-1].result()
        self.flush()
        return name

    def _new_id(self) -> str:
        """Returns an id for one put. A retry takes another, so that a late delete of the first cannot hit it."""
        return f"{self.lease.writer}.{next(self._serials)}"

    def _send(self, lifetime: _Lifetime) -> None:
        repo = self.repo
        chunks = self._open[lifetime]
        self._open[lifetime], self._open_size[lifetime] = [], 0
        is_read_soon = lifetime is not _Lifetime.ONE_STEP or not repo.bypasses_page_cache
        self._upload(chunks, repo.backend.put if is_read_soon else repo.backend.put_uncached)

    def _upload(self, chunks: list[Encoded], put: Callable[[str, Sequence[Buffer]], None]) -> None:
        repo = self.repo

        def attempt() -> tuple[PackName, list[PackedChunk]]:
            name, parts, entries = build_pack(self._new_id(), chunks)
            put(name.path, parts)
            return name, entries

        while len(self._uploads) >= max(1, repo.uploads.size):
            self._await_oldest()
        repo.expect_answer(sum(len(chunk.data) for chunk in chunks) / SLOWEST_UPLOAD)
        self._uploads.append(repo.uploads.submit(repo.retrying, attempt))

    def _await_oldest(self) -> None:
        name, entries = self._uploads[0].result()
        self._uploads.popleft()
        now = tick()
        for entry in entries:
            entry.verified_at = now
        self.added += name.size
        self.repo.note_pack(name, entries)
        self.lease.renew()

    def abandon(self) -> None:
        """Waits for the puts under way, and keeps the packs that arrived for the next attempt."""
        wait(self._uploads)
        for upload in self._uploads:
            if not upload.exception():
                self.repo.note_pack(*upload.result())


@contextmanager
def _as_a_reader() -> Iterator[None]:
    """Turns what a reader's checks find in a manifest that is not stored yet into a refusal to save it."""
    try:
        yield
    except DamagedError as error:
        raise UsageError(
            f"the step could never be read back, as {error}. Save that value in a plainer form, such as a whole tensor"
        ) from None


@contextmanager
def write_session(repo: Repository) -> Iterator[WriteSession]:
    """Puts a lease, and only then lists the packs. So a collector either waits for the writer, or is seen by it."""
    repo.check_format()
    lease = Lease(repo)
    garbage: list[str] = []
    try:
        writer = WriteSession(repo, lease)
        repo.ensure_format()
        _list_packs(repo, lease.writer)
        try:
            yield writer
            garbage = writer.merged_segments
        finally:
            writer.abandon()
    except BaseException:
        repo.watch = None  # A put that failed may have landed.
        raise
    finally:
        lease.release(garbage)


def _list_packs(repo: Repository, writer: str) -> None:
    """Brings the tombstones and packs up to date. Alone in a long history, it goes by a watch, or puts one."""
    if repo.is_up_to_date(writer):
        return
    if leases.is_worth_watching(repo) and not repo.listing.other_leases and not repo.listing.tombstones:
        repo.watch = Watch(repo, writer)
    else:
        repo.refresh(manifests=False)


def write(repo: Repository, work: Callable[[WriteSession], T]) -> T:
    """Does `work` under a lease, and again if a collector revoked that meanwhile."""
    for _ in range(WRITE_ATTEMPTS - 1):
        try:
            with write_session(repo) as writer:
                return writer.run(work)
        except LeaseRevokedError:
            continue
    with write_session(repo) as writer:
        return writer.run(work)
