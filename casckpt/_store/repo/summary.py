"""Writes the summary of a long history, and estimates by it how much a collection would free.

The summary lists each manifest that there has been since the last collection, with its record. It spares a new process
most of its requests: see `objects.py`.
"""

from contextlib import suppress

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, NoSpaceError, UsageError
from casckpt._format import names
from casckpt._format.names import ManifestName
from casckpt._format.record import pack_record
from casckpt._format.side import seal_side
from casckpt._format.summary import SUMMARY, Summary, seal_summary
from casckpt._store.repo.listing import StepObject
from casckpt._store.repo.objects import WORTH_A_SUMMARY, summarized, summary_of
from casckpt._store.repo.repo import Repository


def stray_packs(repo: Repository) -> list[str]:
    """Returns the ids of the packs whose writer has no manifest: it failed, or its step has been removed."""
    committed = {name.id[: names.WRITER_SIZE] for name in repo.manifests.values()}
    return [pack_id for pack_id in repo.index.packs if pack_id[: names.WRITER_SIZE] not in committed]


def estimate_garbage(repo: Repository) -> tuple[int, int] | None:
    """Returns how many steps have gone since the last collection, and about how many bytes with them, if it knows."""
    if not (known := summary_of(repo)).records:
        return None
    strays = [repo.index.packs[pack_id] for pack_id in stray_packs(repo) if pack_id not in known.lone_packs]
    paths = known.records.keys() - repo.manifests.keys() - repo.listing.side.keys()
    gone = list(filter(None, map(ManifestName.parse, paths)))
    records = filter(None, (summarized(known, name) for name in gone))
    return len(gone), max(sum(pack.size for pack in strays), sum(record.added_size for record in records))


def extend_summary(repo: Repository, *, at_once: bool = False) -> None:
    """In a long history, puts a new summary if the last one lacks many objects, or `at_once`."""
    if not repo.listing.is_long:
        return
    with suppress(CasckptError):  # The steps are stored all the same.
        before = summary_of(repo)
        if repo.backend.cheap_reads:
            is_due = len(repo.manifests) - len(before.records) >= max(WORTH_A_SUMMARY, len(repo.manifests) // 8)
        else:  # What it lacks costs each new process a request.
            is_due = len(_objects(repo).keys() - before.records.keys()) >= WORTH_A_SUMMARY
        if at_once or is_due:
            # The removed manifests stay listed, as they stand for space that has not been freed yet.
            _put(repo, Summary(before.records | _packed_values(repo), before.lone_packs))


def renew_summary(repo: Repository) -> None:
    """Starts the summary over, or deletes it if the history is short. Call it just after a collection."""
    if repo.listing.is_long:
        _put(repo, Summary(_packed_values(repo), frozenset(stray_packs(repo))))
    else:
        repo.delete(repo.names("summary/"))


def _objects(repo: Repository) -> dict[str, StepObject]:
    """Returns the objects that belong in a summary. A disk's side objects are read as quickly from where they are."""
    return {**repo.manifests, **({} if repo.backend.cheap_reads else repo.listing.side)}


def _packed_values(repo: Repository) -> dict[str, bytes]:
    """Returns by path the bytes of each object's value, or none if it has not been read or would take too much room."""
    before = repo.cache.summary.records if repo.cache.summary else {}
    objects = _objects(repo)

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

    older = repo.names("summary/")
    repo.cache.summary = summary
    with suppress(NoSpaceError, UsageError):  # The second is for a history too long even for a summary.
        repo.retrying(attempt)
    repo.delete(older)
