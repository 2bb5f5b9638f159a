"""Reads many small objects at once. In a long history the store's summary spares a new process most of the requests.

Nothing is deleted on a summary's word. What it supplies is read again before a step or a mark goes and before a score
is copied, and its list of manifests only tells whether a collection can wait.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, DamagedError, NoSpaceError, NotFoundError, UsageError
from casckpt._format import names
from casckpt._format.names import ManifestName
from casckpt._format.record import Record, pack_record, unpack_record
from casckpt._format.side import SideName, parse_side, seal_side
from casckpt._format.summary import SUMMARY, Summary, parse_summary, seal_summary
from casckpt._store.repo.listing import StepObject
from casckpt._store.repo.repo import Repository

N = TypeVar("N", bound=ManifestName | SideName)

LONG_HISTORY = 64
"""The manifests from which on a store has a summary."""
_WORTH_A_SUMMARY = 24
"""Reads or objects."""


def has_long_history(repo: Repository) -> bool:
    return len(repo.manifests) >= LONG_HISTORY


def read_all(repo: Repository, wanted: Iterable[N]) -> dict[N, Any]:
    """Returns `Repository.read` of each, fetched in parallel. Those that have gone are left out."""
    wanted, parsed = list(wanted), repo.cache.parsed
    # A record that was damaged gets another chance.
    unread = [name for name in wanted if not parsed.get(name.path)]
    if not repo.backend.cheap_reads:
        if other := repo.other_view:
            unread = _take_unconfirmed(repo, unread, lambda name: other.cache.parsed.get(name.path))
        if len(unread) >= _WORTH_A_SUMMARY:
            unread = _take_unconfirmed(repo, unread, partial(_summarized, summary_of(repo)))

    def read(name: N) -> None:
        with suppress(NotFoundError):
            repo.read(name)

    # Only a read that has to wait for the network gains from threads.
    list(map(read, unread) if repo.backend.cheap_reads or len(unread) < 2 else repo.workers.map(read, unread))
    return {name: parsed[name.path] for name in wanted if name.path in parsed}


def _take_unconfirmed(repo: Repository, unread: list[N], value_of: Callable[[N], Any]) -> list[N]:
    """Caches the values that are to be had without a request, and returns the names that are still unread."""
    parsed = repo.cache.parsed
    for name in unread:
        if name.path not in parsed and (value := value_of(name)):
            parsed[name.path] = repo.cache.unconfirmed[name.path] = value
    return [name for name in unread if not parsed.get(name.path)]


def read_records(repo: Repository, wanted: Sequence[ManifestName]) -> list[Record]:
    """Returns the records that can be read. `Repository.record` explains the others."""
    return list(filter(None, read_all(repo, wanted).values()))


def confirm(repo: Repository, wanted: Iterable[StepObject]) -> bool:
    """Whether the objects bear out what the summary or another view said of them. If not, all that is forgotten."""
    cache = repo.cache

    def is_true(name: StepObject) -> bool:
        cache.parsed.pop(name.path, None)
        with suppress(NotFoundError):
            return repr(repo.read(name)) == repr(cache.unconfirmed[name.path])  # A NaN metric equals nothing.
        return False

    doubtful = {name for name in wanted if name.path in cache.unconfirmed}
    if is_sound := all(list(repo.workers.map(is_true, doubtful))):
        for name in doubtful:
            del cache.unconfirmed[name.path]
    else:
        cache.summary, cache.histories, repo.other_view = Summary(), WeakValueDictionary(), None
        cache.evict(list(cache.unconfirmed))
    return is_sound


def summary_of(repo: Repository) -> Summary:
    """Returns the store's summary, or an empty one if there is none that can be read."""
    if repo.cache.summary is None:
        newest = max(filter(names.is_summary, repo.names("summary/")), default=None)
        try:
            repo.cache.summary = parse_summary(repo.get(newest, 0, SUMMARY.limit + 1)) if newest else Summary()
        except (NotFoundError, DamagedError):
            repo.cache.summary = Summary()
    return repo.cache.summary


def stray_packs(repo: Repository) -> list[str]:
    """Returns the packs whose writer has no manifest: it failed, or its step has been removed."""
    committed = {name.id[: names.WRITER_SIZE] for name in repo.manifests.values()}
    return [pack_id for pack_id in repo.index.packs if pack_id[: names.WRITER_SIZE] not in committed]


def estimate_garbage(repo: Repository) -> tuple[int, int] | None:
    """Returns how many steps have gone since the last collection, and about how many bytes with them, if it knows."""
    if not (known := summary_of(repo)).records:
        return None
    strays = [repo.index.packs[pack_id] for pack_id in stray_packs(repo) if pack_id not in known.lone_packs]
    paths = known.records.keys() - repo.manifests.keys() - repo.listing.side.keys()
    gone = list(filter(None, map(ManifestName.parse, paths)))
    records = filter(None, (_summarized(known, name) for name in gone))
    return len(gone), max(sum(pack.size for pack in strays), sum(record.added_size for record in records))


def extend_summary(repo: Repository, *, at_once: bool = False) -> None:
    """Puts a new summary if the last one lacks many objects, or `at_once`."""
    if not has_long_history(repo):
        return
    with suppress(CasckptError):  # The steps are stored all the same.
        before = summary_of(repo)
        if repo.backend.cheap_reads:
            is_due = len(repo.manifests) - len(before.records) >= max(_WORTH_A_SUMMARY, len(repo.manifests) // 8)
        else:  # What it lacks costs each new process a request.
            is_due = len(_objects(repo).keys() - before.records.keys()) >= _WORTH_A_SUMMARY
        if at_once or is_due:
            # The removed manifests stay listed, as they stand for space that has not been freed yet.
            _put(repo, Summary(before.records | _packed(repo), before.lone_packs))


def renew_summary(repo: Repository, *, is_thorough: bool) -> None:
    """Starts the summary over. Call it after a collection, which has just listed the store."""
    if has_long_history(repo):
        _put(repo, Summary(_packed(repo), frozenset(stray_packs(repo))))
    elif is_thorough:
        repo.delete(repo.names("summary/"))


def _summarized(summary: Summary, name: ManifestName | SideName) -> Any:
    with suppress(DamagedError):
        if packed := summary.records.get(name.path):
            return unpack_record(name, packed) if isinstance(name, ManifestName) else parse_side(name, packed)
    return None


def _objects(repo: Repository) -> dict[str, StepObject]:
    """Returns those that belong in a summary. A disk's side objects are read as quickly from where they are."""
    return {**repo.manifests, **({} if repo.backend.cheap_reads else repo.listing.side)}


def _packed(repo: Repository) -> dict[str, bytes]:
    before, objects = repo.cache.summary.records if repo.cache.summary else {}, _objects(repo)

    def packed(name: StepObject) -> bytes:
        data = before.get(name.path, b"")
        if not data and (value := repo.cache.parsed.get(name.path)):
            data = pack_record(value, name.id) if isinstance(name, ManifestName) else seal_side(name, value)
        return data if len(data) <= SUMMARY.limit // 2 // len(objects) else b""

    return {path: packed(name) for path, name in objects.items()}


def _put(repo: Repository, summary: Summary) -> None:
    def attempt() -> None:
        object_id = names.new_writer_id(clock.time())
        repo.backend.put(names.summary_name(object_id), [seal_summary(summary, object_id)])

    repo.cache.summary, older = summary, repo.names("summary/")
    with suppress(NoSpaceError, UsageError):  # The second is for a history too long even for a summary.
        repo.retrying(attempt)
    repo.delete(older)
