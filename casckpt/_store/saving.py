"""`Store.save`: commits files that another program wrote as the next step of a run."""

from functools import partial

from casckpt._format.record import Best
from casckpt._store.copy.exchange import prepare_for_writing
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.room import make_room, retrying_if_full
from casckpt._store.history.commit import Draft, Lineage, last_contents
from casckpt._store.history.resolver import settled_history
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.renames import require_writable_name
from casckpt._store.reports.info import StepInfo, describe


def save_files(collector: Collector, run: str, draft: Draft, best: Best | None, *, public: bool) -> StepInfo:
    """Commits the draft above the run's latest step, and returns its details."""
    repo = collector.repo
    prepare_for_writing(repo, own=True, public=public)
    repo.refresh(packs=False)
    history = settled_history(repo, run)
    require_writable_name(repo, run)
    way_out = "save a later step, remove that one, or use another run"
    lineage = Lineage.without_resume(history, draft.step, best, way_out)
    bases = Bases(keeps_everything=True)
    if repo.backend.cheap_reads:  # In the cloud, a base would have to come down for a delta to go up.
        bases.follow(last_contents(history))
    commit = partial(lineage.commit, repo, draft, partial(draft.store, bases))
    retrying_if_full(commit, partial(make_room, collector, "main"))
    history = history.updated(repo)
    return describe(history, [checkpoint for checkpoint in history.checkpoints if checkpoint.id == draft.id], repo)[0]
