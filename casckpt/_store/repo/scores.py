"""Reading, writing and copying scores. They need no chunks, and so no lease."""

from collections.abc import Collection, Iterable

from casckpt._base.errors import DamagedError, NotFoundError, warn_from_thread
from casckpt._format.names import new_writer_id
from casckpt._format.score import SCORE, ScoreName, parse_score, seal_score
from casckpt._store.repo.repo import Repo


def read_score(repo: Repo, name: ScoreName) -> dict[str, float] | None:
    """None if it is damaged, and no metrics if it has gone."""
    if name.path not in repo.score_metrics:
        try:
            repo.score_metrics[name.path] = parse_score(name, repo.get(name.path, 0, SCORE.limit + 1))
        except NotFoundError:
            return {}
        except DamagedError as error:
            repo.score_metrics[name.path] = None
            warn_from_thread(
                f"metrics that were set on step {name.step} of run {name.run!r} in {repo.url} are lost, as {error}; "
                "set them again"
            )
    return repo.score_metrics[name.path]


def read_scores(repo: Repo, wanted: Iterable[ScoreName]) -> None:
    """In parallel, ahead of their use."""
    unread = [name for name in wanted if name.path not in repo.score_metrics]
    if unread[1:] and not repo.backend.cheap_reads:
        for _ in repo.workers.map(lambda name: read_score(repo, name), unread):
            pass


def put_score(repo: Repo, name: ScoreName, metrics: dict[str, float]) -> None:
    def attempt() -> ScoreName:
        fresh = name._replace(id=new_writer_id(repo.clock())).with_path()
        repo.backend.put(fresh.path, [seal_score(fresh, metrics)])
        return fresh

    repo.ensure_format()
    stored = repo.retrying(attempt)
    repo.score_metrics[stored.path] = metrics
    repo.change_scores([stored], [])


def copy_scores(source: Repo, target: Repo, run: str, steps: Collection[int] | None = None) -> set[int]:
    """Those that the target lacks for the steps which it has, or for these alone. Returns the steps that gained one.

    It goes by the last listing of each.
    """
    if not source.scores:
        return set()
    there = {name.step for name in target.manifests.values() if name.run == run}
    lacking = {
        name.version: name
        for step in (there if steps is None else there.intersection(steps))
        for name in source.scores_of(run, step)
        if all(name.version != held.version for held in target.scores_of(run, step))
    }
    read_scores(source, lacking.values())
    gained = set()
    for name in lacking.values():
        if metrics := read_score(source, name):
            put_score(target, name, metrics)
            gained.add(name.step)
    return gained


def drop_orphans(repo: Repo) -> None:
    """Deletes the scores that arrived just after their step had gone."""
    if orphans := repo.orphan_scores():
        repo.refresh(packs=False)  # One listing can miss a step whose manifest is being replaced.
        if paths := sorted(orphans & repo.orphan_scores()):
            repo.delete(paths)
            repo.change_scores([], paths)
