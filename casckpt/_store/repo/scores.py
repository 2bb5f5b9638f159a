"""Reading, writing and copying scores. They need no chunks, and so no lease."""

from collections.abc import Collection, Iterable

from casckpt._base.errors import DamagedError, NotFoundError, warn_from_thread
from casckpt._format.names import new_writer_id, writer_of
from casckpt._format.score import SCORE, ScoreName, parse_score, seal_score
from casckpt._store.repo.leases import live_writers
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.watch import tell_watchers


def read_score(repo: Repository, name: ScoreName) -> dict[str, float] | None:
    """The score's metrics: None if it is damaged, and none if it has gone."""
    if name.path not in repo.cache.scores:
        try:
            repo.cache.scores[name.path] = parse_score(name, repo.get(name.path, 0, SCORE.limit + 1))
        except NotFoundError:
            return {}
        except DamagedError as error:
            repo.cache.scores[name.path] = None
            warn_from_thread(
                f"metrics that were set on step {name.step} of run {name.run!r} in {repo.url} are lost, as {error}; "
                "set them again"
            )
    return repo.cache.scores[name.path]


def read_scores(repo: Repository, wanted: Iterable[ScoreName]) -> None:
    """Reads them in parallel, ahead of their use."""
    repo.read_each(lambda name: read_score(repo, name), [name for name in wanted if name.path not in repo.cache.scores])


def put_score(repo: Repository, name: ScoreName, metrics: dict[str, float]) -> None:
    def attempt() -> ScoreName:
        fresh = name._replace(id=new_writer_id(repo.clock())).with_path()
        repo.backend.put(fresh.path, [seal_score(fresh, metrics)])
        return fresh

    repo.ensure_format()
    stored = repo.retrying(attempt)
    repo.cache.scores[stored.path] = metrics
    repo.note_objects([stored])
    tell_watchers(repo)


def copy_scores(source: Repository, target: Repository, run: str, steps: Collection[int] | None = None) -> set[int]:
    """Copies the scores that the target lacks for its steps, or for `steps`. Returns the steps that gained one.

    It goes by the last listing of each.
    """
    if not source.scores:
        return set()
    there = {name.step for name in target.manifests.values() if name.run == run}
    lacking = {
        name.version: name
        for step in (there if steps is None else there.intersection(steps))
        for name in source.listing.scores_of(run, step)
        if all(name.version != held.version for held in target.listing.scores_of(run, step))
    }
    read_scores(source, lacking.values())
    gained = set()
    for name in lacking.values():
        if metrics := read_score(source, name):
            put_score(target, name, metrics)
            gained.add(name.step)
    return gained


def drop_orphans(repo: Repository) -> None:
    """Deletes the scores and marks whose step has gone, or never came."""
    if orphans := repo.listing.orphans():
        # A writer puts a step's marks before its manifest. One that has ended by now shows in the listing below.
        marks = [repo.listing.side.marks[path] for path in orphans & repo.listing.side.marks.keys()]
        writers = live_writers(repo) if marks else set()
        orphans -= {name.path for name in marks if writer_of(name.id) in writers}
        repo.refresh(packs=False)  # One listing can miss a step whose manifest is being replaced.
        paths = sorted(orphans & repo.listing.orphans())
        repo.delete(paths)
        repo.note_objects(went=paths)
