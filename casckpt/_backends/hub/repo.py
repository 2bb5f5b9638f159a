"""A model or dataset repo on the Hugging Face Hub, where a transaction is one commit, or a chain if it is large."""

import os
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from casckpt._backends import cloud
from casckpt._backends.base import Buffer, Uploads
from casckpt._backends.hub import calls, chain
from casckpt._backends.hub.backend import (
    BusyError,
    HubBackend,
    LostUploadError,
    MissingBranchError,
    MissingRepoError,
    RefusedLinkError,
)
from casckpt._backends.hub.purge import PurgeList, failure_as_warning
from casckpt._base.errors import AccessError, CasckptError, ConflictError, NoSpaceError, NotFoundError, TransientError
from casckpt._base.tokens import redact

_SECONDS_PER_COMMIT = 65.0
_PURGED = (".bin", ".safetensors", ".pt")
"""Packs, manifests and published weights."""


class _RepoFile(NamedTuple):
    """A file in a repo's tree, committed or not."""

    size: int
    oid: str | None = None
    """The SHA-256 of a file in LFS storage. Any other file is in git itself."""
    receipt: bytes = b""
    """Stands for an upload that has yet to be committed."""
    content: bytes = b""
    """Kept until the commit, unless it is a pack or an exported file."""


@dataclass
class _Transaction:
    """The changes that are to follow the commit `parent`: its tree `before` them, and the tree `after`."""

    parent: str
    before: dict[str, _RepoFile]
    after: dict[str, _RepoFile]
    writes: bool = False
    discarded: set[str] = field(default_factory=set)
    """The oids of the deleted files that are to be purged."""


class HubRepoBackend(HubBackend):
    """Uploads large files as they are put, and commits all changes when their transaction ends."""

    has_transactions = True
    push_interval = _SECONDS_PER_COMMIT

    def __init__(self, url: str, root: str, kind: str, name: str, branch: str) -> None:
        super().__init__(url, root, kind, name, branch)
        self._purges = PurgeList(self, root)
        self._turn = threading.Lock()  # Held for the whole of a transaction.
        self._lock = threading.Lock()  # Guards a transaction's tree.
        self._open: _Transaction | None = None
        self._for_another: Uploads | None = None
        self._listed: tuple[str, dict[str, _RepoFile]] = ("", {})
        # The rest is what failed transactions have left to the next one.
        self._uncommitted_packs: dict[str, _RepoFile] = {}
        self._leases: dict[str, str] = {}
        """By writer, the key of the lease that protects its packs in a chain of commits."""
        self._abandoned_oids: set[str] = set()
        self._unanswered: list[tuple[str, str, set[str]]] = []
        """The parent, mark and added keys of each commit that got no reply, and may yet land."""

    def create(self, *, own: bool = False) -> None:
        try:
            try:
                self.call(calls.head)
            except MissingRepoError:
                self._create_private()
                self.call(calls.head)
        except MissingBranchError:
            with suppress(BusyError):  # Another process was first.
                self.call(calls.create_branch)

    def keep_uploads(self) -> None:
        if self._uncommitted_packs:
            with self._new_transaction("Keep the packs of an interrupted push") as pending:
                pending.writes = True

    def squash_history(self) -> None:
        self.call(calls.squash)

    @contextmanager
    def transaction(self, message: str) -> Iterator[None]:
        if self._open:
            yield
            return
        with self._new_transaction(message) as pending:
            try:
                self._open = pending
                yield
            finally:
                self._open = None

    @contextmanager
    def uploading_for_another(self) -> Iterator[Uploads]:
        self._for_another = []
        try:
            yield self._for_another
        finally:
            self._for_another = None

    def adopt_uploads(self, uploads: Uploads) -> None:
        with self._writing("Add packs") as pending, self._lock:
            pending.after |= {key: _RepoFile(size, oid, receipt) for key, size, oid, receipt in uploads}

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        key, size = self._key(name), sum(memoryview(part).nbytes for part in parts)
        if self._for_another is not None:
            # Anything empty is a heartbeat, which means nothing outside the transaction that has the lease.
            if size:
                self._for_another.append((key, size, *self._upload(calls.upload, key, parts)))
            return
        with self._writing(f"Add {name}") as pending:
            oid, receipt = self._upload(calls.upload, key, parts) if size else (None, b"")
            file = _RepoFile(size, oid, receipt, b"" if self._is_in(key, "packs") else b"".join(parts))
            with self._lock:
                pending.after[key] = file

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key, size = self._file_key(name), cloud.file_size(path)
        with self._writing(f"Add {name}") as pending:
            file = _RepoFile(size, *self._upload(calls.upload, key, path)) if size else _RepoFile(0)
            with self._lock:
                pending.after[key] = file

    def delete(self, names: Sequence[str]) -> None:
        keys = [self._key(name) for name in names]
        if not keys:
            return
        with self._writing(f"Delete {len(keys)} objects") as pending, self._lock:
            for key in keys:
                file = pending.after.pop(key, None)
                if file and file.oid and key.endswith(_PURGED):
                    pending.discarded.add(file.oid)
                elif file and self._is_in(key, "writers") and key not in pending.before:
                    # A writer's heartbeats differ only after the last dash, and the latest is enough.
                    self._leases[key.rpartition("-")[0]] = key

    def list(self, prefix: str) -> list[str]:
        if pending := self._open:
            with self._lock:
                return self._names(pending.after, prefix)
        return self._names(self._list_head()[1], prefix)

    def _keys_in(self, prefix: str) -> Sequence[str]:
        return [*self._list_head()[1]]

    def has_file(self, name: str) -> bool:
        if pending := self._open:
            return self._file_key(name) in pending.after
        return super().has_file(name)

    def file_version(self, name: str) -> str | None:
        """Returns the SHA-256 of a file in LFS storage."""
        tree = pending.after if (pending := self._open) else self._list_head()[1]
        return tree.get(self._file_key(name), _RepoFile(0)).oid

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        pending = self._open
        if not pending:
            return self.download(f"{self._quoted_branch}/{quote(key)}", first, last)
        file = pending.after.get(key)
        if file is None:
            raise self._no_object()
        if file.content or not file.size:
            return file.content[first : None if last is None else last + 1]
        if file.receipt:
            raise NotFoundError(f"{self.url} cannot serve {key} before it is committed")
        try:
            return self.download(f"{pending.parent}/{quote(key)}", first, last)
        except (NotFoundError, AccessError, RefusedLinkError) as error:
            if self.call(calls.head) == pending.parent:
                raise
            raise ConflictError(f"{self.url} was rotated by another process meanwhile; try again") from error

    def _is_in(self, key: str, folder: str) -> bool:
        return key.startswith(f"{self._root}{folder}/")

    def _list_head(self) -> tuple[str, dict[str, _RepoFile]]:
        """Returns the branch's latest commit, and its files under the root."""
        head = self.call(calls.head)
        listed = self._listed
        if listed[0] != head:
            tree = self.call(calls.tree, head, self._root)
            listed = self._listed = head, {key: _RepoFile(*facts) for key, facts in tree.items()}
        return listed

    @contextmanager
    def _writing(self, message: str) -> Iterator[_Transaction]:
        """Gives the open transaction, or else a new one, which no other thread joins, as it could return too early."""
        joined = self._open
        with nullcontext(joined) if joined else self._new_transaction(message) as pending:
            pending.writes = True
            yield pending

    @contextmanager
    def _new_transaction(self, message: str) -> Iterator[_Transaction]:
        """Starts from the latest commit and the packs that failed attempts uploaded, and commits at the end."""
        with self._turn:
            head, tree = self._list_head()
            self._settle_unanswered(head)
            pending = _Transaction(head, tree, {**self._uncommitted_packs, **tree})
            for lease in self._leases.values():
                pending.after.pop(lease, None)
            try:
                yield pending
                if pending.writes:
                    self._commit(pending, message)
            except BaseException as error:
                self._remember_uploads(pending, reusable=not isinstance(error, LostUploadError))
                if isinstance(error, NoSpaceError):  # A missed purge may be the very reason.
                    self._finish_purges(pending)
                raise

    def _commit(self, pending: _Transaction, message: str) -> None:
        """Commits the net change, with the list of what is to be purged, and then purges that."""
        added = {key: file for key, file in pending.after.items() if not _same(file, pending.before.get(key))}
        deleted = [key for key in pending.before if key not in pending.after]
        if not added and not deleted:
            self._remember_uploads(pending)
            self._finish_purges(pending)
            return
        owed = (pending.discarded | self._abandoned_oids) - {file.oid for file in pending.after.values()}
        try:
            recorded = self._purges.read(pending.parent, pending.before)
            owed |= self._purges.still_stored(recorded)
        except NoSpaceError:  # Over its quota, the Hub may refuse reads. The list then stays as it is.
            recorded = owed
        if owed and owed != recorded:
            added[self._purges.path] = _RepoFile(0, content="".join(f"{oid}\n" for oid in sorted(owed)).encode())
        elif recorded and not owed:
            deleted.append(self._purges.path)
        leases = [key for key in self._leases.values() if key not in pending.before]
        required, tidying = chain.split(self._root, added, deleted, leases)
        self.push_interval = _SECONDS_PER_COMMIT * (len(required) + len(tidying))
        for changes in required:
            self._make_commit(pending, message, changes, added)
        for leftovers in (self._uncommitted_packs, self._leases, self._abandoned_oids, self._unanswered):
            leftovers.clear()
        with failure_as_warning():
            for changes in tidying:
                self._make_commit(pending, message, changes, added)
        with failure_as_warning():
            self._purges.purge(owed)

    def _make_commit(
        self, pending: _Transaction, message: str, changes: Sequence[chain.FileChange], added: dict[str, _RepoFile]
    ) -> None:
        """Makes one commit, and moves the transaction's revision on to it."""
        new = {key: added.get(key, _RepoFile(0)) for key, adds in changes if adds}  # Leases are empty.
        gone = {key for key, adds in changes if not adds}
        # Without these characters there are no links, mentions or markup on the repo's page.
        title = re.sub(r"[^\w .,:=()+-]", "_", redact(message))[:150].strip() or "Update checkpoints"
        parent = pending.parent
        mark = secrets.token_hex(16)  # Tells this commit from another machine's, if its reply is lost.
        self._unanswered.append((parent, mark, set(new)))
        sources = {key: (file.receipt, b"" if file.receipt else file.content) for key, file in new.items()}
        try:
            head = self.call(calls.commit, parent, title, mark, sources, sorted(gone))
        except TransientError:
            head = parent
            with suppress(CasckptError):  # Perhaps only the reply was lost.
                head = self.call(calls.find_commit, parent, mark) or parent
            if head == parent:
                raise
        except CasckptError:
            self._unanswered.pop()
            raise
        pending.parent = head
        pending.before = {key: file for key, file in (pending.before | new).items() if key not in gone}
        self._unanswered.pop()

    def _finish_purges(self, pending: _Transaction) -> None:
        """Purges what earlier commits have listed, and nobody has purged."""
        with failure_as_warning():
            self._purges.purge(self._purges.still_stored(self._purges.read(pending.parent, pending.before)))

    def _remember_uploads(self, pending: _Transaction, reusable: bool = True) -> None:
        """Notes what a transaction uploaded and did not commit, for the next one to use or to purge."""
        with self._lock:
            new = {key: file for key, file in pending.after.items() if file.receipt and key not in pending.before}
        self._uncommitted_packs = {key: file for key, file in new.items() if reusable and self._is_in(key, "packs")}
        unused = {file.oid for key, file in new.items() if file.oid and key.endswith(".bin")}
        # `_commit` spares those that it finds a use for.
        self._abandoned_oids |= unused | (pending.discarded - {file.oid for file in pending.before.values()})

    def _settle_unanswered(self, head: str) -> None:
        """Forgets the packs of unanswered commits that landed after all. They may have been purged since."""
        for parent, mark, keys in [attempt for attempt in self._unanswered if attempt[0] != head]:
            if self.call(calls.find_commit, parent, mark) != parent:
                for key in keys:
                    self._uncommitted_packs.pop(key, None)
            self._unanswered.remove((parent, mark, keys))


def _same(file: _RepoFile, old: _RepoFile | None) -> bool:
    """Returns whether writing `file` over `old` is known to change nothing."""
    if old is None or (file.size, file.oid) != (old.size, old.oid):
        return False
    return file is old or file.oid is not None or not file.size
