"""`Store.set_metrics`: adds a score to a stored step."""

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, DamagedError
from casckpt._format.names import WRITER_SIZE, new_writer_id, time_of
from casckpt._format.score import ScoreName
from casckpt._store.history import resolver
from casckpt._store.repo.log import ensure_logged
from casckpt._store.repo.renames import notices
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.side import put_score

_MOST_RENAMES = 8


def add_score(repo: Repository, ref: resolver.Ref, run: str | None, metrics: dict[str, float]) -> None:
    """Puts a score whose version is above each in sight. The clock orders it against those on other machines."""
    _, checkpoint = resolver.find(repo, ref, run)
    if not metrics:
        return
    earliest = (time_of(name.version) + 0.002 for name, _ in checkpoint.scores)
    version = new_writer_id(max([clock.time(), *earliest]))
    if len(version) > WRITER_SIZE:
        raise DamagedError(f"step {checkpoint.step} has a score with an impossible version, which none can follow")
    run = checkpoint.run
    for _ in range(_MOST_RENAMES):
        put_score(
            repo, ScoreName(run, checkpoint.sequence, checkpoint.step, checkpoint.author, version, id=""), metrics
        )
        # A rename puts its notice before its last listing. So it either sees the score, or this listing sees it.
        repo.refresh(packs=False, run=run)
        if not (renamed := notices(repo, run, "to")):
            return ensure_logged(repo, run, filter(None, [checkpoint.record]))
        run = renamed[-1].other
    raise CasckptError(f"run {checkpoint.run!r} in {repo.url} keeps being renamed; set the metrics again afterwards")
