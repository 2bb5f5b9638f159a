"""The one way that packs and manifests get into a store."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from casckpt._base.errors import CasckptError, TransientError
from casckpt._format import names
from casckpt._format.body import seal_body
from casckpt._format.contents import Contents
from casckpt._format.names import ManifestName, PackName
from casckpt._format.pack import MAX_CHUNKS_PER_PACK, PACK_SIZE, Encoded, Entry, build_pack
from casckpt._format.record import Record, seal_record
from casckpt._store.markers import Presence
from casckpt._store.repo import Repo

T = TypeVar("T")

WRITE_ATTEMPTS = 5


class Writer:
    """Use it through `write`. It may rely only on chunks that `repo.index.held` finds."""

    def __init__(self, repo: Repo, presence: Presence) -> None:
        self.repo, self.presence = repo, presence
        self.added = 0
        """Bytes put so far."""
        self._serials = itertools.count()
        # Bases outlive their own step, so mixing them with chunks that do not would leave packs half dead.
        self._open: dict[bool, list[Encoded]] = {False: [], True: []}
        self._open_size = {False: 0, True: 0}
        self._uploads: deque[Future[tuple[PackName, list[Entry]]]] = deque()

    def add(self, chunk: Encoded) -> None:
        fleeting = chunk.delta is not None or chunk.unlikely_base
        self._open[fleeting].append(chunk)
        self._open_size[fleeting] += len(chunk.data)
        if self._open_size[fleeting] >= PACK_SIZE or len(self._open[fleeting]) >= MAX_CHUNKS_PER_PACK:
            self._send(fleeting)

    def flush(self) -> None:
        """Returns once every chunk added is durable and in the index."""
        for fleeting in self._open:
            if self._open[fleeting]:
                self._send(fleeting)
        while self._uploads:
            self._await_oldest()

    def commit(self, record: Record, contents: Contents, *, recount: bool = True) -> ManifestName:
        """Puts the manifest, after all that it needs. `recount` sets the record's `added_size`."""
        repo = self.repo
        self.flush()
        repo.flush()
        body = seal_body(contents)
        routes = (repo.index.held(chunk_id) for blob in contents.blobs() for chunk_id in blob.ids)
        packs = sorted({entry.pack.id for route in routes if route for entry in route.entries})
        record = replace(record, packs=packs, added_size=self.added + len(body) if recount else record.added_size)

        def attempt() -> ManifestName:
            object_id = self._new_id()
            head = seal_record(record, object_id)
            identity = (record.run, record.sequence, record.step, record.author, record.variant)
            name = ManifestName(*identity, record.tag_hash, object_id, len(head), len(head) + len(body)).with_path()
            try:
                repo.backend.put(name.path, [head, body])
            except TransientError:
                # Only the reply may have been lost, and a retry would then leave two copies.
                if name.path not in repo.backend.list(names.run_prefix(record.run)):
                    raise
                repo.backend.flush([name.path])
            return name

        name = repo.retrying(attempt)
        self.added += name.size
        repo.note_manifest(name, record, contents)
        ensure_header(repo, record.run)
        return name

    def _new_id(self) -> str:
        # Also for each retry: a collector's late delete of the first name must not hit the second put.
        return f"{self.presence.writer}.{next(self._serials)}"

    def _send(self, fleeting: bool) -> None:
        chunks, self._open[fleeting], self._open_size[fleeting] = self._open[fleeting], [], 0

        def attempt() -> tuple[PackName, list[Entry]]:
            name, parts, entries = build_pack(self._new_id(), chunks)
            backend = self.repo.backend
            (backend.put_uncached if fleeting and self.repo.spares_cache else backend.put)(name.path, parts)
            return name, entries

        while len(self._uploads) >= max(1, self.repo.uploads.size):
            self._await_oldest()
        self._uploads.append(self.repo.uploads.submit(self.repo.retrying, attempt))

    def _await_oldest(self) -> None:
        name, entries = self._uploads.popleft().result()
        for entry in entries:
            entry.checked = True
        self.added += name.size
        self.repo.note_pack(name, entries)
        self.presence.beat()

    def abandon(self) -> None:
        """Waits for the puts under way, and keeps the packs that arrived for the next attempt."""
        wait(self._uploads)
        for upload in self._uploads:
            if not upload.exception():
                self.repo.note_pack(*upload.result())


@contextmanager
def writing(repo: Repo) -> Iterator[Writer]:
    """One attempt. What it wrote counts only if `writer.presence.stands()` after its last put."""
    repo.check_format()
    writer = Writer(repo, Presence(repo))
    try:
        if not repo.formatted:
            repo.put_empty(names.FORMAT_NAME)
            repo.formatted = True
        repo.list_packs()
        yield writer
    finally:
        writer.abandon()
        writer.presence.withdraw()


def write(repo: Repo, work: Callable[[Writer], T]) -> T:
    """Does `work` under a marker, and again if a collector gave the writer up meanwhile."""
    for _ in range(WRITE_ATTEMPTS):
        with writing(repo) as writer:
            result = work(writer)
            writer.flush()
            if writer.presence.stands():
                return result
    raise given_up(repo)


def given_up(repo: Repo) -> CasckptError:
    return CasckptError(
        f"{repo.url}: a collector took this writer for dead {WRITE_ATTEMPTS} times; "
        "check the clocks of the machines that share the store"
    )


def ensure_header(repo: Repo, run: str) -> None:
    """From now on, a listing that shows no step of the run cannot pass for an empty run."""
    if run not in repo.headers:
        repo.put_empty(names.header_name(run))
        repo.headers.add(run)
