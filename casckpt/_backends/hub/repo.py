"""A model or dataset repo on the Hugging Face Hub, where a transaction is one commit, or a chain if it is large."""

import os
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from casckpt._backends import cloud
from casckpt._backends.base import Buffer, Uploads
from casckpt._backends.hub import calls, chain
from casckpt._backends.hub.client import (
    BusyError,
    HubClient,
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


class _File(NamedTuple):
    size: int
    oid: str | None = None
    """The SHA-256 of a file in LFS storage. Any other file is in git itself."""
    receipt: bytes = b""
    """Stands for an upload that has yet to be committed."""
    content: bytes = b""
    """Kept until the commit, unless it is a pack or an exported file."""


@dataclass
class _Draft:
    """A revision, and the tree that is to follow it."""

    parent: str
    before: dict[str, _File]
    after: dict[str, _File]
    writes: bool = False
    discarded: set[str] = field(default_factory=set)
    """The oids of the deleted files that are to be purged."""


class HubRepoBackend(cloud.CloudBackend):
    has_transactions = True
    push_interval = _SECONDS_PER_COMMIT

    def __init__(self, url: str, kind: str, repo: str, branch: str, root: str) -> None:
        super().__init__(url, root)
        self._client = HubClient(url, kind, repo, branch)
        self._branch = quote(branch, safe="")
        self._purges = PurgeList(self._client, root)
        self._turn = threading.Lock()  # Held for the whole of a transaction.
        self._lock = threading.Lock()  # Guards a draft's tree.
        self._draft: _Draft | None = None
        self._for_another: Uploads | None = None
        self._listed: tuple[str, dict[str, _File]] = ("", {})
        # What failed transactions left: packs to commit, their leases, uploads to purge, and commits that may yet land.
        self._waiting: dict[str, _File] = {}
        self._leases: dict[str, str] = {}
        self._abandoned: set[str] = set()
        self._unanswered: list[tuple[str, str, set[str]]] = []

    def create(self, *, own: bool = False) -> None:
        try:
            try:
                self._client.call(calls.head)
            except MissingRepoError:
                self._client.create()
                self._client.call(calls.head)
        except MissingBranchError:
            with suppress(BusyError):  # Another process was first.
                self._client.call(calls.create_branch)

    def check_writable(self) -> None:
        self._client.check_writable()

    def rest_owed(self) -> float:
        return self._client.rest_owed()

    def is_public(self) -> bool:
        return not self._client.call(calls.is_private)

    def keep_uploads(self) -> None:
        if self._waiting:
            with self._new_draft("Keep the packs of an interrupted push") as draft:
                draft.writes = True

    def squash_history(self) -> None:
        self._client.call(calls.squash)

    @contextmanager
    def transaction(self, message: str) -> Iterator[None]:
        if self._draft:
            yield
            return
        with self._new_draft(message) as draft:
            try:
                self._draft = draft
                yield
            finally:
                self._draft = None

    @contextmanager
    def uploading_for_another(self) -> Iterator[Uploads]:
        self._for_another = []
        try:
            yield self._for_another
        finally:
            self._for_another = None

    def adopt_uploads(self, uploads: Uploads) -> None:
        with self._writing("Add packs") as draft, self._lock:
            draft.after |= {key: _File(size, oid, receipt) for key, size, oid, receipt in uploads}

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        key, size = self._key(name), sum(memoryview(part).nbytes for part in parts)
        if self._for_another is not None:
            # Anything empty is a heartbeat, which means nothing outside the transaction that has the lease.
            self._for_another += [(key, size, *self._client.upload(calls.upload, key, parts))] if size else []
            return
        with self._writing(f"Add {name}") as draft:
            oid, receipt = self._client.upload(calls.upload, key, parts) if size else (None, b"")
            file = _File(size, oid, receipt, b"" if self._is_in(key, "packs") else b"".join(parts))
            with self._lock:
                draft.after[key] = file

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key, size = self._file_key(name), cloud.file_size(path)
        with self._writing(f"Add {name}") as draft:
            file = _File(size, *self._client.upload(calls.upload, key, path)) if size else _File(0)
            with self._lock:
                draft.after[key] = file

    def delete(self, names: Sequence[str]) -> None:
        keys = [self._key(name) for name in names]
        if not keys:
            return
        with self._writing(f"Delete {len(keys)} objects") as draft, self._lock:
            for key in keys:
                file = draft.after.pop(key, None)
                if file and file.oid and key.endswith(_PURGED):
                    draft.discarded.add(file.oid)
                elif file and self._is_in(key, "writers") and key not in draft.before:
                    # A writer's heartbeats differ only after the last dash, and the latest is enough.
                    self._leases[key.rpartition("-")[0]] = key

    def list(self, prefix: str) -> list[str]:
        if draft := self._draft:
            with self._lock:
                return self._names(draft.after, prefix)
        return self._names(self._list_head()[1], prefix)

    def _keys_in(self, prefix: str) -> Sequence[str]:
        return [*self._list_head()[1]]

    def has_file(self, name: str) -> bool:
        if draft := self._draft:
            return self._file_key(name) in draft.after
        return super().has_file(name)

    def file_version(self, name: str) -> str | None:
        """The SHA-256 of a file in LFS storage."""
        tree = draft.after if (draft := self._draft) else self._list_head()[1]
        return tree.get(self._file_key(name), _File(0)).oid

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        draft = self._draft
        if not draft:
            return self._client.read(f"{self._branch}/{quote(key)}", first, last)
        file = draft.after.get(key)
        if file is None:
            raise NotFoundError(f"{self.url} has no such object")
        if file.content or not file.size:
            return file.content[first : None if last is None else last + 1]
        if file.receipt:
            raise NotFoundError(f"{self.url} cannot serve {key} before it is committed")
        try:
            return self._client.read(f"{draft.parent}/{quote(key)}", first, last)
        except (NotFoundError, AccessError, RefusedLinkError) as error:
            if self._client.call(calls.head) == draft.parent:
                raise
            raise ConflictError(f"{self.url} was rotated by another process meanwhile; try again") from error

    def _is_in(self, key: str, folder: str) -> bool:
        return key.startswith(f"{self._root}{folder}/")

    def _list_head(self) -> tuple[str, dict[str, _File]]:
        head, listed = self._client.call(calls.head), self._listed
        if listed[0] != head:
            tree = self._client.call(calls.tree, head, self._root)
            listed = self._listed = head, {key: _File(*facts) for key, facts in tree.items()}
        return listed

    @contextmanager
    def _writing(self, message: str) -> Iterator[_Draft]:
        """The open transaction, or else one that no other thread can join, and so return before it ends."""
        if draft := self._draft:
            draft.writes = True
            yield draft
        else:
            with self._new_draft(message) as draft:
                draft.writes = True
                yield draft

    @contextmanager
    def _new_draft(self, message: str) -> Iterator[_Draft]:
        with self._turn:
            head, tree = self._list_head()
            self._settle_unanswered(head)
            draft = _Draft(head, tree, {**self._waiting, **tree})
            for lease in self._leases.values():
                draft.after.pop(lease, None)
            try:
                yield draft
                if draft.writes:
                    self._commit(draft, message)
            except BaseException as error:
                self._keep_uploads(draft, reusable=not isinstance(error, LostUploadError))
                if isinstance(error, NoSpaceError):  # A missed purge may be the very reason.
                    self._catch_up(draft)
                raise

    def _commit(self, draft: _Draft, message: str) -> None:
        added = {key: file for key, file in draft.after.items() if not _same(file, draft.before.get(key))}
        deleted = [key for key in draft.before if key not in draft.after]
        if not added and not deleted:
            self._keep_uploads(draft)
            self._catch_up(draft)
            return
        owed = (draft.discarded | self._abandoned) - {file.oid for file in draft.after.values()}
        try:
            recorded = self._purges.read(draft.parent, draft.before)
            owed |= self._purges.still_stored(recorded)
        except NoSpaceError:  # Over its quota, the Hub may refuse reads. The list then stays as it is.
            recorded = owed
        if owed and owed != recorded:
            added[self._purges.path] = _File(0, content="".join(f"{oid}\n" for oid in sorted(owed)).encode())
        elif recorded and not owed:
            deleted.append(self._purges.path)
        leases = [key for key in self._leases.values() if key not in draft.before]
        decisive, tidying = chain.split(self._root, added, deleted, leases)
        self.push_interval = _SECONDS_PER_COMMIT * (len(decisive) + len(tidying))
        for changes in decisive:
            self._send(draft, message, changes, added)
        self._waiting, self._leases, self._abandoned, self._unanswered = {}, {}, set(), []
        with failure_as_warning():
            for changes in tidying:
                self._send(draft, message, changes, added)
        with failure_as_warning():
            self._purges.purge(owed)

    def _send(self, draft: _Draft, message: str, changes: Sequence[chain.FileChange], added: dict[str, _File]) -> None:
        """Makes one commit, and moves the draft's revision on to it."""
        new = {key: added.get(key, _File(0)) for key, adds in changes if adds}  # Leases are empty.
        gone = {key for key, adds in changes if not adds}
        # Without these characters there are no links, mentions or markup on the repo's page.
        title = re.sub(r"[^\w .,:=()+-]", "_", redact(message))[:150].strip() or "Update checkpoints"
        parent, mark = draft.parent, secrets.token_hex(16)
        self._unanswered.append((parent, mark, set(new)))
        sources = {key: (file.receipt, b"" if file.receipt else file.content) for key, file in new.items()}
        try:
            head = self._client.call(calls.commit, parent, title, mark, sources, sorted(gone))
        except TransientError:
            head = parent
            with suppress(CasckptError):  # Perhaps only the reply was lost.
                head = self._client.call(calls.find_commit, parent, mark) or parent
            if head == parent:
                raise
        except CasckptError:
            self._unanswered.pop()
            raise
        draft.parent, draft.before = head, {key: file for key, file in (draft.before | new).items() if key not in gone}
        self._unanswered.pop()

    def _catch_up(self, draft: _Draft) -> None:
        with failure_as_warning():
            self._purges.purge(self._purges.still_stored(self._purges.read(draft.parent, draft.before)))

    def _keep_uploads(self, draft: _Draft, reusable: bool = True) -> None:
        with self._lock:
            new = {key: file for key, file in draft.after.items() if file.receipt and key not in draft.before}
        self._waiting = {key: file for key, file in new.items() if reusable and self._is_in(key, "packs")}
        unused = {file.oid for key, file in new.items() if file.oid and key.endswith(".bin")}
        # `_commit` spares those that it finds a use for.
        self._abandoned |= unused | (draft.discarded - {file.oid for file in draft.before.values()})

    def _settle_unanswered(self, head: str) -> None:
        """If such a commit landed after all, its packs may since have been purged: never add them again."""
        for parent, mark, keys in [attempt for attempt in self._unanswered if attempt[0] != head]:
            if self._client.call(calls.find_commit, parent, mark) != parent:
                self._waiting = {key: file for key, file in self._waiting.items() if key not in keys}
            self._unanswered.remove((parent, mark, keys))


def _same(file: _File, old: _File | None) -> bool:
    """Whether writing `file` over `old` is known to change nothing."""
    if old is None or (file.size, file.oid) != (old.size, old.oid):
        return False
    return file is old or file.oid is not None or not file.size
