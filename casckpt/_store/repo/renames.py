"""The notices that a rename leaves, and the refusals that follow from them.

The new name has a `from` notice while its steps are arriving. The old name gets a `to` notice, which stays.
"""

import shlex

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, NotFoundError, UsageError
from casckpt._format.names import RenameNotice, new_writer_id
from casckpt._store.repo.leases import tell_watchers
from casckpt._store.repo.repo import Repository


def notices(repo: Repository, run: str, direction: str | None = None) -> list[RenameNotice]:
    """Returns the run's notices as last listed: all, or those of one direction."""
    return sorted(each for each in repo.listing.renames if each.run == run and direction in (None, each.direction))


def put_notice(repo: Repository, run: str, direction: str, other: str) -> None:
    """Puts a notice in place of the run's earlier ones."""
    earlier = notices(repo, run)
    repo.ensure_format()
    repo.retrying(lambda: repo.backend.put(RenameNotice(run, direction, other, new_writer_id(clock.time())).path, []))
    repo.delete([notice.path for notice in earlier])
    tell_watchers(repo)


def delete_notices(repo: Repository, run: str, direction: str | None = None) -> None:
    """Deletes the run's notices: all, or those of one direction."""
    repo.delete([notice.path for notice in notices(repo, run, direction)])


def give_up_arrival(repo: Repository, run: str) -> None:
    """If a rename to this name has not ended, puts the old name, which still has every step, back in use."""
    for arrival in notices(repo, run, "from"):
        repo.refresh(packs=False, run=arrival.other)
        repo.delete([notice.path for notice in notices(repo, arrival.other, "to") if notice.other == run])


def require_whole_run(repo: Repository, run: str) -> None:
    """Refuses to read a run, as last listed, whose steps are under another name: all of them, or some."""
    for notice in notices(repo, run):
        if notice.direction == "from":
            raise CasckptError(_explain(repo, notice))
        if _has_steps(repo, run):  # None is deleted until the new name has them all.
            repo.refresh(packs=False, run=notice.other)
            if any(each.other == run for each in notices(repo, notice.other, "from")):
                continue
        raise NotFoundError(_explain(repo, notice))


def require_writable_name(repo: Repository, run: str) -> None:
    """Refuses to add to a run, as last listed, that was renamed or has not arrived yet."""
    if found := notices(repo, run):
        raise UsageError(_explain(repo, found[0]))


def _has_steps(repo: Repository, run: str) -> bool:
    return any(name.run == run for name in repo.manifests.values())


def _explain(repo: Repository, notice: RenameNotice) -> str:
    """Returns the message that says what the notice means, and names the way out."""
    run, other = notice.run, notice.other
    remove = f"casckpt rm {shlex.quote(repo.url)} --run {shlex.quote(run)} --all"
    if notice.direction == "from":
        finish = shlex.join(["casckpt", "mv", repo.url, other, run])
        return (
            f"run {run!r} in {repo.url} is not whole yet, as its rename from {other!r} has not ended; "
            f"finish that with `{finish}`, or give it up with `{remove}`"
        )
    renamed = f"run {run!r} was renamed to {other!r} in {repo.url}; use that name"
    if _has_steps(repo, run):
        finish = shlex.join(["casckpt", "mv", repo.url, run, other])
        return f"{renamed}, once `{finish}` has moved the steps that are still under the old one"
    return (
        f"{renamed}, after `casckpt mv` on any store that still has the old one. For a new run under the old name, "
        f"free it with `{remove}`"
    )
