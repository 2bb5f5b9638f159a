"""`Store.push` and `Store.pull`: from the refs that the user names to the steps that arrived."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from casckpt._backends.base import refuse_if_public
from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError, warn
from casckpt._format.selection import Selection
from casckpt._store.copy.notes import note_holdings
from casckpt._store.copy.reduction import Reduction, copies_holding
from casckpt._store.copy.sync import STEPS_RECHECKED, copy_checkpoints
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.room import make_room, retrying_if_full
from casckpt._store.history import resolver
from casckpt._store.history.history import History
from casckpt._store.history.resolver import Ref
from casckpt._store.repo import log
from casckpt._store.repo.objects import read_records
from casckpt._store.repo.renames import require_whole_run, require_writable_name
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.summary import extend_summary
from casckpt._store.reports.info import StepInfo, describe
from casckpt._store.results import Copied

_MOST_NAMED = 3


def prepare_for_writing(repo: Repository, *, own: bool, public: bool) -> None:
    """Creates the store's place if need be, and refuses one that anyone can read, unless that is allowed."""
    repo.retrying(partial(repo.backend.create, own=own))
    if not public:
        repo.retrying(partial(refuse_if_public, repo.backend))


def copy_steps(
    source: Repository,
    target: Collector,
    refs: Sequence[Ref],
    run: str | None,
    only: Selection | None,
    *,
    pulling: bool,
    public: bool,
) -> Copied:
    """Copies all the steps that can be read, and then raises if any could not."""
    repo = target.repo
    selected = resolver.select(source, refs, run, reading=True)
    resolver.require_store(source)
    if run is not None and all(history.run != resolver.run_name(run) for history in selected):
        named = ", ".join(repr(history.run) for history in selected)
        raise UsageError(f"the refs name run {named}, not {run!r}; a step keeps its run's name when it is copied")
    for history in selected:
        require_whole_run(source, history.run)
    sending = {
        history: [copies_holding(step, only) if only else step for step in steps] for history, steps in selected.items()
    }
    prepare_for_writing(repo, own=pulling, public=public)
    unreadable: list[CasckptError] = []

    def work() -> Copied:
        unreadable.clear()
        steps: list[StepInfo] = []
        sent = 0
        repo.refresh(packs=False)
        # Read at once, and not run after run.
        recent = {(c.run, *c.id) for checkpoints in sending.values() for c in checkpoints[-STEPS_RECHECKED:]}
        if there := [name for name in repo.manifests.values() if (name.run, name.sequence, name.author) in recent]:
            read_records(repo, there)
        for history in sending:
            require_writable_name(repo, history.run)
        for history, checkpoints in sending.items():
            copied, added = copy_checkpoints(
                checkpoints, repo, Reduction(only), pulling=pulling, on_unreadable=unreadable.append
            )
            # Also where the other side has every step, it may lack rows or their scores.
            log.append_rows(repo, history.run, log.rows_to_copy(source, repo, history.run) if checkpoints else {})
            ids = {checkpoint.id for checkpoint in copied}
            steps += describe(history, [checkpoint for checkpoint in selected[history] if checkpoint.id in ids], source)
            sent += added
        if steps:
            extend_summary(repo, at_once=len(steps) > 1)
        return Copied(tuple(steps), sent)

    try:
        result = retrying_if_full(partial(repo.transact, "Add steps", work), partial(make_room, target, "main"))
    except BaseException:
        with suppress(CasckptError):  # The first error is the one to report.
            repo.backend.keep_uploads()
        raise
    local, remote = (repo, source) if pulling else (source, repo)
    for history in selected:
        note_holdings(local, remote, history.run)
    for name in {info.run for info in result.steps}:
        if len((history := History(name).updated(repo)).heads) > 1:
            warn(resolver.divergence(history))
    if unreadable:
        raise _left_out(unreadable, result)
    return result


def _left_out(errors: list[CasckptError], result: Copied) -> CasckptError:
    """Returns one error for the steps that could not be read."""
    named = "; ".join(map(str, errors[:_MOST_NAMED]))
    if not result.steps and len(errors) == 1:
        return errors[0]
    kind = DamagedError if any(isinstance(error, DamagedError) for error in errors) else NotFoundError
    return kind(f"{len(errors)} of the steps could not be read in full, and the others were copied: {named}")
