"""The removals that a user asks for, as with `rm` and `gc`. Unlike a run's own, they free all that can be freed."""

from collections.abc import Collection

from casckpt._base.errors import NoSpaceError
from casckpt._format.names import ManifestName, run_prefix
from casckpt._store.gc.collector import THOROUGH_WASTE, Collector
from casckpt._store.gc.prune import prune, surplus
from casckpt._store.gc.reencoding import SPARE_ROOM
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.direction import settled
from casckpt._store.history.history import History
from casckpt._store.history.parts import refuse_parts
from casckpt._store.history.retention import Policy, best_rule, require_metric
from casckpt._store.history.tags import drop_spare_copies
from casckpt._store.repo.leases import tell_watchers
from casckpt._store.repo.log import delete_log
from casckpt._store.repo.renames import delete_notices, give_up_arrival, notices, require_whole_run
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.info import StepInfo, describe
from casckpt._store.results import Collected

_PATIENCE = 2.0
"""The seconds that a removal waits for other writers."""


def stored_size(repo: Repository) -> int:
    """Returns the bytes in the listed packs and manifests."""
    return sum(pack.size for pack in repo.index.packs.values()) + sum(name.size for name in repo.manifests.values())


def remove(collector: Collector, named: dict[History, list[Checkpoint]], policy: Policy | None = None) -> Collected:
    """Removes from each run the steps that are named, or else those that `policy` gives up, and collects."""
    repo = collector.repo
    removed: list[StepInfo] = []
    repo.refresh()
    before = stored_size(repo)
    room = repo.backend.free_bytes()
    for history, going in (named or {History("main"): []}).items():
        collector.expects_garbage = True
        prune(
            collector,
            history,
            policy,
            remove={checkpoint.id for checkpoint in going},
            report=lambda history, going: removed.extend(describe(history, going, repo)),
            waste=THOROUGH_WASTE,
            patience=_PATIENCE,
            is_full=room is not None and room < SPARE_ROOM,
        )
    return Collected(tuple(removed), max(0, before - stored_size(repo)), collector.is_waiting)


def remove_run(collector: Collector, run: str) -> Collected:
    """Removes all the steps of a run with its header and its log, and frees its name after a rename."""
    repo = collector.repo
    try:
        repo.refresh(packs=False, run=run)
        history = History(run).updated(repo) if notices(repo, run) else resolver.histories(repo, run)[run]
    except NoSpaceError:
        return _remove_unread(collector, run)
    give_up_arrival(repo, run)
    if not history.checkpoints:  # Otherwise these go with the last step.
        repo.delete_header(run)
        delete_log(repo, run)
    collected = remove(collector, {history: history.checkpoints})
    delete_notices(repo, run)
    return collected


def _remove_unread(collector: Collector, run: str) -> Collected:
    """Removes a run by its objects' names, where a full quota bars reading. Its packs go if no other run is left."""
    repo = collector.repo
    repo.refresh()
    before = stored_size(repo)
    repo.delete_header(run)
    repo.delete(repo.names(run_prefix(run)))
    tell_watchers(repo)
    collector.survey()
    if not repo.manifests:
        collector.collect(THOROUGH_WASTE, patience=_PATIENCE)
    return Collected((), max(0, before - stored_size(repo)), collector.is_waiting)


def collect(
    collector: Collector, policy: Policy | None, run: str | None, among: Collection[str] | None, *, dry_run: bool
) -> Collected:
    """Applies the policy to the run, or to each that a glob matches. With `among`, only to those of them."""
    repo = collector.repo
    runs = resolver.histories(repo, None)
    chosen = [history for history in _chosen(repo, run) if among is None or history.run in among] if policy else []
    for history in chosen:  # All are checked before any step goes.
        assert policy
        require_whole_run(repo, history.run)
        # Only the first node has the tags and scores, and nothing in a store tells which node it is on.
        refuse_parts(history, "leave the rules to the run's own `keep`, or `casckpt rm` the steps on each node")
        require_metric(history, policy.keep)
        settled(best_rule(policy.keep), history.heads)
    collector.look()
    collector.require_readable_manifests()
    if dry_run:
        listed = [history.updated(repo) for history in chosen]
        going = {history: surplus(collector, history, policy) for history in listed}
        freed = _would_free(collector, [copy.name for each in going.values() for step in each for copy in step.copies])
        steps = [info for history, each in going.items() for info in describe(history, each, repo)]
        return Collected(tuple(steps), freed, waiting=False)
    collected = remove(collector, {history: [] for history in chosen}, policy if chosen else None)
    for other in runs.keys() - {history.run for history in chosen}:
        drop_spare_copies(repo, runs[other].checkpoints)
    return collected


def _would_free(collector: Collector, going: Collection[ManifestName]) -> int:
    """Returns the bytes that removing these manifests would free in the first round. Re-encoding may free more."""
    liveness, index = collector.liveness, collector.repo.index
    liveness.update(without={name.path for name in going}, by_chunks=True)
    picked = collector.pick((), THOROUGH_WASTE, None) + [index.packs[pack_id] for pack_id in index.tombstoned]
    return sum(name.size for name in going) + sum(pack.size - liveness.live_bytes[pack.id] for pack in picked)


def _chosen(repo: Repository, run: str | None) -> list[History]:
    if run is not None and resolver.is_glob(run):
        return [history for history in resolver.matching(repo, run).values() if history.checkpoints]
    return [resolver.history_of(repo, "latest", run, reading=False)[0]]
