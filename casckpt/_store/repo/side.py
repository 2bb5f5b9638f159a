"""Writes the side objects of steps: tag marks, scores, and claims.

A claim is a follower's word that it is evaluating a step, so that rotation waits for the score. It is an empty object
that is named like a score.
"""

from collections.abc import Callable, Collection

from casckpt._base.clock import clock
from casckpt._format.names import new_writer_id, writer_of
from casckpt._format.record import Record
from casckpt._format.score import ScoreName
from casckpt._format.side import seal_side
from casckpt._format.tag import MarkName, TagMark, mark_digest
from casckpt._store.repo.leases import live_writers, tell_watchers
from casckpt._store.repo.objects import confirm, read_all
from casckpt._store.repo.repo import Repository


def put_mark(repo: Repository, record: Record, tag: str, mark: TagMark, new_id: Callable[[], str]) -> None:
    """Puts a tag's mark beside the checkpoint that `record` describes. The caller holds a lease."""
    identity = (record.run, record.sequence, record.step, record.author)
    _put(repo, lambda: MarkName(*identity, mark_digest(tag, mark), new_id()), (tag, mark))


def put_score(repo: Repository, name: ScoreName, metrics: dict[str, float]) -> None:
    """Puts the score under a new id. It needs no chunks, and so no lease."""
    repo.ensure_format()
    _put(repo, lambda: name._replace(id=new_writer_id(clock.time())).with_path(), metrics)
    tell_watchers(repo)


def put_claim(repo: Repository, run: str, sequence: int, step: int, author: str) -> str:
    """Puts a claim on a checkpoint, and returns the claim's path."""
    version = new_writer_id(clock.time())
    path = ScoreName(run, sequence, step, author, version, version).claim_path
    repo.put_empty(path)
    tell_watchers(repo)
    return path


def _put(repo: Repository, new_name: Callable[[], MarkName | ScoreName], value: object) -> None:
    def attempt() -> MarkName | ScoreName:
        name = new_name()
        repo.backend.put(name.path, [seal_side(name, value)])
        return name

    name = repo.retrying(attempt)
    repo.cache.parsed[name.path] = value
    repo.note_objects([name])


def copy_scores(source: Repository, target: Repository, run: str, steps: Collection[int] | None = None) -> set[int]:
    """Copies the scores that the target lacks for its steps, or for `steps`. Returns the steps that gained one.

    It goes by the last listing of each.
    """
    if not source.listing.side:
        return set()
    there = {name.step for name in target.manifests.values() if name.run == run}
    lacking = {
        name.version: name
        for step in (there if steps is None else there.intersection(steps))
        for name in source.listing.scores_of(run, step)
        if all(name.version != held.version for held in target.listing.scores_of(run, step))
    }
    found = read_all(source, lacking.values())
    if not confirm(source, found):  # A copy would pass for the score itself, and steps go by it.
        found = read_all(source, lacking.values())
    readable = {name: metrics for name, metrics in found.items() if metrics}
    for name, metrics in readable.items():
        put_score(target, name, metrics)
    return {name.step for name in readable}


def drop_orphans(repo: Repository) -> None:
    """Deletes the scores and marks whose step has gone, or never came."""
    if orphans := repo.listing.orphans(repo.listing.side.values()):
        # A writer puts a step's marks before its manifest. One that has ended by now shows in the listing below.
        writers = live_writers(repo) if any(isinstance(name, MarkName) for name in orphans) else set()
        repo.refresh(packs=False)  # One listing can miss a step whose manifest is being replaced.
        repo.delete_objects([name.path for name in repo.listing.orphans(orphans) if writer_of(name.id) not in writers])
