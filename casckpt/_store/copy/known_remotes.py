"""A run's remotes, as noted in its local store for the changes that are made by hand.

Anyone can put a URL into a store. So the note says which folder it was written in, and is signed with a key that
stays in its user's home. A URL is contacted only from that folder, and by that user.
"""

import hmac
import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError
from casckpt._base.system.files import state_folder
from casckpt._format.frame import typed
from casckpt._format.names import short_hash
from casckpt._format.record import parse_rules, rules_as_map
from casckpt._format.selection import Selection
from casckpt._store.copy.notes import NOTE
from casckpt._store.copy.reduction import Reduction
from casckpt._store.repo.repo import Repository


class KnownRemote(NamedTuple):
    """A remote of a run, with what it takes of each step, and whether it may be public."""

    url: str
    reduction: Reduction
    public: bool
    is_trusted: bool = True
    """Whether this user noted it. Otherwise it may be named, but not contacted."""


def note_remotes(local: Repository, run: str, remotes: Sequence[KnownRemote]) -> None:
    """Notes the remotes that the run writes to, in place of any earlier note. With an untrusted one, it is unsigned."""
    if not local.backend.folder:
        return
    with suppress(CasckptError, OSError):  # A full or read-only disk must not keep a run from resuming.
        if not remotes:
            return local.backend.delete([_note_name(run)])
        facts = [run, *_place(local), [_as_row(remote) for remote in remotes]]
        key = (_users_key() or _new_key()) if all(remote.is_trusted for remote in remotes) else b""
        local.backend.put(_note_name(run), [NOTE.seal([facts, _signature(key, facts) if key else ""])])


def noted_remotes(local: Repository, run: str) -> list[KnownRemote]:
    """Returns the remotes in the run's note. A copy of a store has none, and neither has a store in the cloud."""

    def parse(value: Any) -> list[KnownRemote]:
        facts, signature = value
        noted_run, path, inode, rows = facts
        own_path, own_inode = _place(local)
        # A store that was moved, or is mounted elsewhere, keeps its inode.
        if noted_run != run or (path != own_path and (inode == "0" or inode != own_inode)):
            return []
        key = _users_key()
        is_trusted = bool(key) and signature == _signature(key, facts)
        return [
            _from_row(*row) if is_trusted else KnownRemote(typed(row[0], str), Reduction(), False, False)
            for row in rows
        ]

    if not local.backend.folder:
        return []
    try:
        return NOTE.open(local.get(_note_name(run), 0, NOTE.limit + 1), parse)
    except NotFoundError:
        return []
    except DamagedError as error:
        raise DamagedError(
            f"the note of the remotes of run {run!r} in {local.url} is damaged: {error}; the next start of the run "
            "writes it again, and --local does without it"
        ) from None


def _note_name(run: str) -> str:
    return f"remotes/{short_hash(run, 16)}.run"


def _place(local: Repository) -> tuple[str, str]:
    """Returns the folder's real path and its inode."""
    folder = str(local.backend.folder)
    return os.path.realpath(folder), str(os.stat(folder).st_ino)


def _as_row(remote: KnownRemote) -> list[object]:
    only, precision, keep = remote.reduction.only, remote.reduction.precision, remote.reduction.keep
    return [remote.url, only and list(map(str, only.patterns)), precision, keep and rules_as_map(keep), remote.public]


def _from_row(url: str, only: list[str] | None, precision: dict[str, str], keep: object, public: bool) -> KnownRemote:
    rules = None if keep is None else parse_rules(keep)
    return KnownRemote(url, Reduction(Selection(only) if only else None, precision, rules), public)


def _signature(key: bytes, facts: object) -> str:
    return hmac.new(key, ascii(facts).encode(), "sha256").hexdigest()


def _key_path() -> Path:
    return state_folder() / "key"


def _users_key() -> bytes:
    """Returns the key in the user's home, or no bytes if there is none."""
    try:
        return _key_path().read_bytes()
    except (OSError, RuntimeError):  # The second is for a user without a home.
        return b""


def _new_key() -> bytes:
    """Makes the key, or returns no bytes if the home cannot be written. Of two made at once, the later wins."""
    with suppress(OSError, RuntimeError):
        path = _key_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:  # Only its owner can read it.
            file.write(secrets.token_bytes(32))
        os.replace(file.name, path)
    return _users_key()
