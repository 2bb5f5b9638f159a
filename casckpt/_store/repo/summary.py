"""Spares a new process from reading a long history, step by step.

Nothing is deleted on a summary's word. It supplies records, which are read again before a step goes, and it tells
whether a collection can wait.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from casckpt._base.errors import CasckptError, DamagedError, NoSpaceError, NotFoundError, UsageError
from casckpt._format import names
from casckpt._format.legacy.tags import digest_of_marks_in
from casckpt._format.names import ManifestName
from casckpt._format.record import Record, pack_record, unpack_record
from casckpt._format.summary import SUMMARY, Summary, parse_summary, seal_summary
from casckpt._store.repo.repo import Repository

LONG_HISTORY = 64
"""The manifests from which on a store has a summary."""
_WORTH_A_SUMMARY = 24
"""Reads or manifests."""


def has_long_history(repo: Repository) -> bool:
    return len(repo.manifests) >= LONG_HISTORY


def summary_of(repo: Repository) -> Summary:
    """The store's summary, or an empty one if there is none that can be read."""
    if repo.cache.summary is None:
        newest = max(filter(names.is_summary, repo.names("summary/")), default=None)
        try:
            repo.cache.summary = parse_summary(repo.get(newest, 0, SUMMARY.limit + 1)) if newest else Summary()
        except (NotFoundError, DamagedError):
            repo.cache.summary = Summary()
    return repo.cache.summary


def summarized_record(summary: Summary, name: ManifestName) -> Record | None:
    with suppress(DamagedError):
        # One step's tags decide whether another stays, so a record that has any is always read itself.
        if not digest_of_marks_in(name.path) and (packed := summary.records.get(name.path)):
            return unpack_record(name, packed)
    return None


def read_records(repo: Repository, wanted: Sequence[ManifestName]) -> list[Record]:
    """Fetches the records in parallel, and returns those that can be read. `Repository.record` explains the others."""

    def read(name: ManifestName) -> None:
        with suppress(NotFoundError, DamagedError):
            repo.record(name)

    unread = [name for name in wanted if name.path not in repo.records]
    if not repo.backend.cheap_reads and len(unread) >= _WORTH_A_SUMMARY:
        summary = summary_of(repo)
        for name in unread:
            if record := summarized_record(summary, name):
                repo.records[name.path] = repo.cache.unconfirmed[name.path] = record
        unread = [name for name in unread if name.path not in repo.records]
    repo.read_each(read, unread)
    return [record for name in wanted if (record := repo.records.get(name.path))]


def confirm_records(repo: Repository, wanted: Iterable[ManifestName]) -> bool:
    """Whether the manifests bear out what the summary said of them. If not, all that it said is forgotten."""

    def is_true(name: ManifestName) -> bool:
        repo.records.pop(name.path, None)
        with suppress(NotFoundError, DamagedError):
            return repo.record(name) == repo.cache.unconfirmed[name.path]
        return False

    doubtful = {name for name in wanted if name.path in repo.cache.unconfirmed}
    if is_sound := all(list(repo.workers.map(is_true, doubtful))):
        for name in doubtful:
            del repo.cache.unconfirmed[name.path]
    else:
        for path in repo.cache.unconfirmed:
            repo.records.pop(path, None)
        repo.cache.summary, repo.cache.unconfirmed = Summary(), {}
    return is_sound


def stray_packs(repo: Repository) -> list[str]:
    """The packs whose writer has no manifest: it failed, or its step has been removed."""
    committed = {name.id[: names.WRITER_SIZE] for name in repo.manifests.values()}
    return [pack_id for pack_id in repo.index.packs if pack_id[: names.WRITER_SIZE] not in committed]


def extend_summary(repo: Repository, *, at_once: bool = False) -> None:
    """Puts a new summary if the last one lacks many steps, or `at_once`."""
    if not has_long_history(repo):
        return
    with suppress(CasckptError):  # The steps are stored all the same.
        before = summary_of(repo)
        if at_once or len(repo.manifests) - len(before.records) >= max(_WORTH_A_SUMMARY, len(repo.manifests) // 8):
            # The removed manifests stay listed, as they stand for space that has not been freed yet.
            _put(repo, Summary(before.records | _packed_records(repo), before.lone_packs))


def renew_summary(repo: Repository, *, is_thorough: bool) -> None:
    """Starts the summary over. Call it after a collection, which has just listed the store."""
    if has_long_history(repo):
        _put(repo, Summary(_packed_records(repo), frozenset(stray_packs(repo))))
    elif is_thorough:
        repo.delete(repo.names("summary/"))


def _packed_records(repo: Repository) -> dict[str, bytes]:
    before, most = repo.cache.summary.records if repo.cache.summary else {}, SUMMARY.limit // 2 // len(repo.manifests)

    def packed(name: ManifestName) -> bytes:
        record = repo.records.get(name.path)
        data = before.get(name.path) or (pack_record(record, name.id) if record else b"")
        return data if len(data) <= most else b""

    return {path: packed(name) for path, name in repo.manifests.items()}


def _put(repo: Repository, summary: Summary) -> None:
    def attempt() -> None:
        object_id = names.new_writer_id(repo.clock())
        repo.backend.put(names.summary_name(object_id), [seal_summary(summary, object_id)])

    repo.cache.summary, older = summary, repo.names("summary/")
    with suppress(NoSpaceError, UsageError):  # The second is for a history too long even for a summary.
        repo.retrying(attempt)
    repo.delete(older)
