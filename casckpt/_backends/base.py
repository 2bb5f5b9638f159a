"""What casckpt needs from a place that keeps objects."""

import os
import re
import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from casckpt._base.errors import UsageError

Buffer = bytes | bytearray | memoryview
Uploads = list[tuple[str, int, str | None, bytes]]
"""The key, size, hash and receipt of each object that is uploaded but not committed."""

TEMPORARY_SUFFIX = ".tmp"
_SEGMENT = r"[a-z0-9=_-][a-z0-9=_.-]*"
_NAME = re.compile(rf"{_SEGMENT}(/{_SEGMENT})*")
MOST_PEEKED = 200
"""The entries of one folder that `peek` looks at."""
_STORES_FOLDERS = {"doomed/", "format/", "packs/", "purge/", "set-aside/", "steps/", "summary/", "writers/"}


def is_valid_name(name: str) -> bool:
    """Returns whether casckpt could have given an object this name. Other files in a store are left alone."""
    return _NAME.fullmatch(name) is not None


def checked_name(name: str) -> str:
    """Returns the name, or refuses one that is not valid, and so could lead out of the store."""
    if not is_valid_name(name):
        raise UsageError(f"{name!r} is not a valid object name")
    return name


def probe_name() -> str:
    """Returns a name that any collector clears away. Each is new, as some services limit the writes to one name."""
    return f"writers/probe-{secrets.token_hex(6)}{TEMPORARY_SUFFIX}"


def is_probe(name: str) -> bool:
    """Returns whether `probe_name` made this name."""
    return name.startswith("writers/probe-")


class Backend(ABC):
    """Immutable objects under `/`-separated names, with read-after-write listing.

    Methods are thread-safe, make one attempt with a timeout, and raise only `CasckptError`s, each a single
    line that names the URL, the cause and the way out: `TransientError` where another attempt may work,
    `AccessError` where the user must act, `NoSpaceError`, and `NotFoundError` for a missing object alone.
    Constructing one does no I/O.
    """

    url: str
    """The location in its clean form, free of credentials. `open_backend` opens it again, with its options."""

    # What it can do. The defaults are those of an object store across a network.
    folder: str | None = None
    """Its path, if it is a folder that this machine can open."""
    cheap_reads = False
    """Whether reading a chunk back costs far less than putting it again."""
    has_transactions = False
    """Whether changes take effect together, as a commit at the end of `transaction`."""
    push_interval = 0.0
    """The fewest seconds between two pushes, on average, that the service's rate limits allow."""
    retry_delays: Sequence[float] = (0.2, 0.6, 1.5, 4.0)
    """The seconds to pause before each further attempt."""
    read_threads: int | None = 8
    """The threads that read and decode. None means one for each CPU, as there is little waiting."""
    put_threads = 4
    """The packs that are put at a time."""
    most_reads = 8
    """The batches of chunks that may be on their way at once, if the link keeps up."""
    read_batch = 8 << 20
    """The plain bytes of one such batch."""

    @abstractmethod
    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        """Stores the concatenation of `parts` (none for an empty object), whole or not at all, durably.

        The request is never repeated here: the caller retries under a new name. `parts` stay the caller's.
        """

    def put_uncached(self, name: str, parts: Sequence[Buffer]) -> None:
        """Does a `put`, for an object that nobody is going to read soon."""
        self.put(name, parts)

    @abstractmethod
    def get(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        """Returns `size` bytes from `offset`, or all the rest; fewer, or none, only where the object ends."""

    @abstractmethod
    def list(self, prefix: str) -> list[str]:
        """Returns the valid names under `prefix`, which ends in `/`, at any depth and in any order."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Removes the objects, in any order. A missing one is no error."""

    def upload_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Streams a file of any size to `name`, an ordinary file name, replacing what is there.

        In a transaction it joins the one commit; `path` may be removed as soon as this returns.
        """
        raise UsageError(f"{self.url} takes no uploads; write the file there directly")

    def has_file(self, name: str) -> bool:
        """Returns whether `upload_file` would replace something."""
        raise UsageError(f"{self.url} takes no uploads; look for the file there directly")

    def read_file(self, name: str, offset: int, size: int) -> bytes:
        """Does a `get`, for a name that `upload_file` takes."""
        raise UsageError(f"{self.url} takes no uploads; read the file there directly")

    def file_version(self, name: str) -> str | None:
        """Returns the service's mark of an existing file's contents, if it has one. It changes when they do."""
        return None

    def create(self, *, own: bool = False) -> None:  # noqa: B027
        """Makes the folder, or the private repo or Hub bucket, if it is missing. `own` means that it is no remote."""

    def peek(self) -> Sequence[str]:
        """Returns some of the paths in the top three levels, whatever their names. Those of folders end in `/`.

        It does not go into a store's own folders, and lists only so many others, as the place may hold anything.
        """
        found: list[str] = []
        folders = deque([""])
        for _ in range(100 if self.cheap_reads else 10):
            if not folders:
                break
            folder = folders.popleft()
            entries = sorted(self._entries(folder))
            found += (folder + entry for entry in entries)
            if folder.count("/") < 2:
                folders += (folder + entry for entry in entries if entry.endswith("/") and entry not in _STORES_FOLDERS)
        return found

    def _entries(self, folder: str) -> Sequence[str]:
        """Returns the names of about `MOST_PEEKED` files and folders in `folder`, which is empty or ends in `/`."""
        return []

    def check_writable(self) -> None:
        """Raises unless this user may write here. Leaves nothing behind."""
        self.put(name := probe_name(), [])
        self.delete([name])

    def is_public(self) -> bool:
        """Returns whether anyone could read what is put here. Finding out may take the right to write."""
        return False

    def restrict(self, withheld: int) -> None:  # noqa: B027
        """Takes the permission bits in `withheld` from all steps, stored or still to come, if objects have any."""

    def flush(self, names: Sequence[str]) -> None:  # noqa: B027
        """Makes listed objects durable, where one can be seen before its writer has finished the put."""

    def rest_owed(self) -> float:
        """Returns the seconds for which a follower has to pause, to stay within its share of a rate limit."""
        return 0.0

    def free_bytes(self) -> int | None:
        """Returns the room that is left, where that is known."""
        return None

    @contextmanager
    def transaction(self, message: str) -> Iterator[None]:
        """Groups calls into one commit, where the service has commits. Elsewhere each call acts at once.

        Inside, reads see one revision plus this transaction's own puts and deletes, except that the bytes
        of a pack put in it cannot be read back. Leaving commits the net change, if any, or raises
        `ConflictError` if the revision has moved. After any failure, the packs that were uploaded are
        still listed in the next transaction, and are committed with it unless it deletes them.
        A nested transaction joins the outer one.
        """
        yield

    @contextmanager
    def uploading_for_another(self) -> Iterator[Uploads]:
        """Uploads the packs that are put inside for another process to commit, and lists them for `adopt_uploads`."""
        yield []

    def adopt_uploads(self, uploads: Uploads) -> None:  # noqa: B027
        """Adds another process's uploads to the open transaction."""

    def keep_uploads(self) -> None:  # noqa: B027
        """Commits the packs that failed transactions uploaded, which only this object knows of until then."""

    def squash_history(self) -> None:
        """Replaces all commits by one, where the service has commits."""
        raise UsageError(f"{self.url} keeps no history to squash; only Hub repos do")


def refuse_if_public(backend: Backend) -> None:
    """Refuses a place that anyone can read. Call it after `create`, and before the first step is sent."""
    if backend.is_public():
        raise UsageError(
            f"{backend.url} is public, so anyone could read the checkpoints; make it private, or allow publishing "
            "with public=True, as in Remote(url, public=True), or --public. To only resume from it, pass "
            "Remote(url, read_only=True)"
        )
