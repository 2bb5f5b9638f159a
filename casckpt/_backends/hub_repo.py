"""A model or dataset repo on the Hugging Face Hub, where each transaction is one commit."""

import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from casckpt._backends import cloud
from casckpt._backends.base import Buffer
from casckpt._backends.hub_client import HubClient
from casckpt._backends.hub_git import Branch, File, LostUploadError
from casckpt._backends.hub_purge import Ledger, failure_as_warning
from casckpt._backends.hub_upload import LfsUploader
from casckpt._base.errors import (
    AccessError,
    CasckptError,
    ConflictError,
    NoSpaceError,
    NotFoundError,
    TransientError,
)


@dataclass
class _Draft:
    """A revision, and the tree that is to follow it."""

    parent: str
    before: dict[str, File]
    after: dict[str, File]
    writes: bool = False
    discarded: set[str] = field(default_factory=set)
    """The oids of the `.bin` objects that were deleted."""


class HubRepoBackend(cloud.CloudBackend):
    push_interval = 65.0

    def __init__(self, url: str, kind: str, repo: str, branch: str, root: str) -> None:
        super().__init__(url, root)
        self._kind, self._repo = kind, repo
        self._client = HubClient(url, kind, repo)
        self._branch = Branch(self._client, branch)
        self._uploader = LfsUploader(self._client, branch, self._branch.quoted)
        self._ledger = Ledger(self._client, self._branch, root)
        self._turn = threading.Lock()  # Held for the whole of a transaction.
        self._lock = threading.Lock()  # Guards a draft's tree.
        self._draft: _Draft | None = None
        self._listed: tuple[str, dict[str, File]] = ("", {})
        # What failed transactions left: packs to commit, uploads to purge, and commits that may yet land.
        self._waiting: dict[str, File] = {}
        self._abandoned: set[str] = set()
        self._unanswered: list[tuple[str, str]] = []

    def create(self) -> None:
        self._branch.create(self._kind, self._repo)

    def check_writable(self) -> None:
        self._client.request("GET", f"{self._client.api}/auth-check/write")

    def keep_uploads(self) -> None:
        if self._waiting:
            with self._new_draft("Keep the packs of an interrupted push") as draft:
                draft.writes = True

    def squash_history(self) -> None:
        self._branch.squash()

    @contextmanager
    def transaction(self, message: str) -> Iterator[None]:
        if self._draft:
            yield
            return
        with self._new_draft(message) as self._draft:
            try:
                yield
            finally:
                self._draft = None

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        key = self._key(name)
        with self._writing(f"Add {name}") as draft, cloud.PartsReader(parts) as body:
            content = None if self._is_pack(key) and body.size else body.read()
            file = File(body.size, self._uploader.upload(body, body.size) if body.size else None, content)
            with self._lock:
                draft.after[key] = file

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        key, size = self._file_key(name), cloud.file_size(path)
        with self._writing(f"Add {name}") as draft, open(path, "rb") as source:
            if self._branch.wants_lfs(key, size, source.read(512)):
                file = File(size, self._uploader.upload(source, size))
            else:
                source.seek(0)
                file = File(size, content=source.read())
            with self._lock:
                draft.after[key] = file

    def delete(self, names: Sequence[str]) -> None:
        keys = [self._key(name) for name in names]
        if not keys:
            return
        with self._writing(f"Delete {len(keys)} objects") as draft, self._lock:
            for key in keys:
                file = draft.after.pop(key, None)
                if file and file.oid and key.endswith(".bin"):
                    draft.discarded.add(file.oid)

    def list(self, prefix: str) -> list[str]:
        if draft := self._draft:
            with self._lock:
                return self._names(draft.after, prefix)
        return self._names(self._list_head()[1], prefix)

    def has_file(self, name: str) -> bool:
        if draft := self._draft:
            return self._file_key(name) in draft.after
        return super().has_file(name)

    def _read(self, key: str, first: int, last: int | None) -> bytes:
        draft = self._draft
        if not draft:
            return self._branch.read(self._branch.quoted, key, first, last)
        file = draft.after.get(key)
        if file is None:
            raise NotFoundError(f"{self.url} has no such object")
        if file.content is not None or not file.size:
            return (file.content or b"")[first : None if last is None else last + 1]
        if file != draft.before.get(key):
            raise NotFoundError(f"{self.url} cannot serve {key} before it is committed")
        try:
            return self._branch.read(draft.parent, key, first, last)
        except (NotFoundError, AccessError) as error:
            if self._branch.head() == draft.parent:
                raise
            raise ConflictError(f"{self.url} was rotated by another process meanwhile; try again") from error

    def _is_pack(self, key: str) -> bool:
        return key.startswith(f"{self._root}packs/")

    def _list_head(self) -> tuple[str, dict[str, File]]:
        head, listed = self._branch.head(), self._listed
        if listed[0] != head:
            listed = self._listed = head, self._branch.tree(head, self._root)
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
            draft = _Draft(head, tree, {**tree, **self._waiting})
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
        self._branch.check_not_ignored(added)
        recorded = self._ledger.read(draft.parent, draft.before)
        fresh = (draft.discarded | self._abandoned) - {file.oid for file in draft.after.values()}
        stored = None
        with suppress(CasckptError):  # That is no reason to hold back a checkpoint.
            stored = self._ledger.still_stored(recorded | fresh)
        owed = fresh | (recorded if stored is None else stored)
        if owed and owed != recorded:
            added[self._ledger.path] = Ledger.as_file(owed)
        elif recorded and not owed:
            deleted.append(self._ledger.path)
        self._send(draft.parent, message, added, deleted)
        self._waiting, self._abandoned, self._unanswered = {}, set(), []
        with failure_as_warning():
            self._ledger.purge(self._ledger.still_stored(owed) if stored is None else stored)

    def _send(self, parent: str, message: str, added: dict[str, File], deleted: Sequence[str]) -> None:
        mark = secrets.token_hex(16)
        self._unanswered.append((parent, mark))
        try:
            self._branch.commit(parent, message, mark, added, deleted)
        except TransientError:
            with suppress(CasckptError):
                if self._branch.has_commit(parent, mark):
                    return
            raise
        except CasckptError:
            self._unanswered.pop()
            raise

    def _catch_up(self, draft: _Draft) -> None:
        with failure_as_warning():
            self._ledger.purge(self._ledger.still_stored(self._ledger.read(draft.parent, draft.before)))

    def _keep_uploads(self, draft: _Draft, reusable: bool = True) -> None:
        with self._lock:
            new = {key: file for key, file in draft.after.items() if file.oid and key not in draft.before}
        self._waiting = {key: file for key, file in new.items() if reusable and self._is_pack(key)}
        unused = {file.oid for key, file in new.items() if file.oid and key.endswith(".bin")}
        # `_commit` spares those that it finds a use for.
        self._abandoned |= unused | (draft.discarded - {file.oid for file in draft.before.values()})

    def _settle_unanswered(self, head: str) -> None:
        """If such a commit landed after all, its packs may since have been purged: never add them again."""
        for parent, mark in [attempt for attempt in self._unanswered if attempt[0] != head]:
            if self._branch.has_commit(parent, mark) is not False:
                self._waiting = {}
            self._unanswered.remove((parent, mark))


def _same(file: File, old: File | None) -> bool:
    """Whether writing `file` over `old` is known to change nothing."""
    if old is None or (file.size, file.oid) != (old.size, old.oid):
        return False
    return file is old or file.oid is not None or not file.size
