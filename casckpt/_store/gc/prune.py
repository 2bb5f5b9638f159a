"""The one way that steps leave a store: `prune`."""

import time
from bisect import bisect
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter

from casckpt._base.errors import DamagedError, NoSpaceError, warn_from_thread
from casckpt._base.units import format_size
from casckpt._format.names import ManifestName, header_name
from casckpt._format.pack import Entry
from casckpt._store.gc.collector import ROUTINE_WASTE, Collector
from casckpt._store.gc.liveness import stored_size
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, History
from casckpt._store.history.parts import parts_in
from casckpt._store.history.retention import Policy, best_of, best_rule, recorded_best, retained, size_cap
from casckpt._store.history.tags import drop_spare_copies, remove_tag
from casckpt._store.repo import chunks, scores, summary
from casckpt._store.repo.repo import Repo

Report = Callable[[History, list[Checkpoint]], object]

_NEWEST_CHECKED = 4


def prune(
    collector: Collector,
    history: History,
    policy: Policy | None = None,
    *,
    remove: Collection[CheckpointId] = (),
    report: Report | None = None,
    waste: float = ROUTINE_WASTE,
    patience: float = 0,
    is_full: bool = False,
    quietly: bool = False,
) -> History:
    """Removes from one run the steps in `remove` and those that `policy` gives up, and frees what no step needs.

    `history` is the run as last known, and the result is what is left. `report` hears of the steps before they go.
    Where the view shows nothing to do, the store is not even listed: set `collector.expects_garbage` to insist.
    """
    repo, history, started = collector.repo, history.updated(collector.repo), time.monotonic()
    if policy and is_full:  # A follower must not keep a save from landing.
        policy = policy._replace(heeds_claims=False)
    cap = size_cap(policy and policy.keep)
    kept = retained(history, policy) if policy else None
    if collector.has_work or remove or cap or (kept is not None and len(kept) < len(history.checkpoints)):
        collector.survey(is_full)
        before, history = history, history.updated(repo)
        going = [checkpoint for checkpoint in history.checkpoints if checkpoint.id in remove] if remove else []
        going = going if remove else surplus(collector, history, policy, kept if history is before else None)
        grounds = going + _deciding(history, going, policy) if policy and going and repo.unconfirmed else []
        if not summary.confirm_records(repo, _manifests(grounds)):
            history = History(history.run).updated(repo)
            going = surplus(collector, history, policy)
        if report:
            report(history, going)
        size = collector.size() if going and repo.events.are_heard and not quietly else None
        if going:
            collector.expects_garbage = True
            collector.removed_steps += len(going)
            _remove(repo, history, going)
        try:
            if collector.has_work and not is_full and waste == ROUTINE_WASTE and collector.can_wait(cap):
                collector.expects_garbage = False
            elif collector.has_work:
                _collect(collector, policy, waste, cap, patience)
        finally:
            if size is not None:
                _announce(repo, going, max(0, size - collector.size()), started)
    scores.drop_orphans(repo)
    summary.extend_summary(repo)
    # Only now: a spare manifest stays while its twin's chunks are in tombstoned packs.
    history = history.updated(repo)
    drop_spare_copies(repo, history.checkpoints)
    return history.updated(repo)


def _announce(repo: Repo, removed: list[Checkpoint], freed: int, started: float) -> None:
    """Steps share chunks, so the last one is credited with all that was freed."""
    for checkpoint in removed:
        repo.announce("removed", checkpoint.step, freed if checkpoint is removed[-1] else 0, started)


def _collect(collector: Collector, policy: Policy | None, waste: float, cap: int | None, patience: float) -> None:
    try:
        collector.collect(waste, cap, patience)
    except NoSpaceError as error:
        warn_from_thread(f"some packs could not be rewritten without their unused chunks: {error}")
    except DamagedError as error:
        # A removal or a repair has done its job all the same. A rotation that frees nothing has not.
        if policy and policy.keep and collector.removed_steps:
            raise
        if policy:
            warn_from_thread(str(error))


def surplus(
    collector: Collector, history: History, policy: Policy | None, kept: set[Checkpoint] | None = None
) -> list[Checkpoint]:
    """The checkpoints that can go. The collector has just surveyed the store.

    Pass `kept` if it is known what the policy's rules keep.
    """
    if not policy:
        return []
    cap, cost = size_cap(policy.keep), None
    if cap and collector.size() > cap:
        collector.liveness.update()
        cost = partial(_cost, collector, parts_in(collector.repo, history.run))
        if (
            size := sum(map(cost(), retained(history, Policy(policy.keep, policy.own, spares=policy.spares), cost)))
        ) > cap:
            warn_from_thread(
                f"the latest, best and tagged steps of run {history.run!r}, with any that an earlier policy keeps, "
                f"take {format_size(size)} in {collector.repo.url}, more than max_size; they are kept all the same"
            )
    kept = retained(history, policy, cost) if cost or kept is None else kept
    going = [checkpoint for checkpoint in history.checkpoints if checkpoint not in kept]
    if not going:
        return []
    # A writer whose lease was revoked may have committed a torn checkpoint, which must not push out a whole one.
    if summary.has_long_history(collector.repo) and _are_whole(collector.repo, _deciding(history, going, policy)):
        return going
    collector.liveness.update()
    _verify_newest(collector, history)
    whole = _whole(collector, history.checkpoints)
    if len(whole) == len(history.checkpoints):
        return going
    kept = retained(History(history.run, whole), policy, cost)
    return [c for c in going if c not in (kept if c in whole else retained(History(history.run, [*whole, c]), policy))]


def _deciding(history: History, going: list[Checkpoint], policy: Policy) -> list[Checkpoint]:
    """The steps that stay, and for whose sake the others go: their neighbours, the best, and last the newest."""
    leaving, steps = set(going), {checkpoint.step for checkpoint in going}
    heads = {(head.sequence, head.author) for head in history.heads}
    staying = [checkpoint for checkpoint in history.checkpoints if checkpoint not in leaving]
    found = {checkpoint for checkpoint in staying if checkpoint.id in heads or checkpoint.step in steps}
    for at in (bisect(staying, checkpoint.id, key=attrgetter("id")) for checkpoint in going):
        found.update(staying[max(0, at - 1) : at + 1])
    for head in history.heads:
        if head.best or best_rule(policy.keep):
            line = [checkpoint for checkpoint in staying if checkpoint.leads_to(head)]
            found.update(best_of(line, policy.keep, head))
            if policy.spares == "best":
                found.update(recorded_best(line, policy.keep, head))
    return sorted(found.union(staying[-_NEWEST_CHECKED:]), key=attrgetter("id"))


def _manifests(checkpoints: list[Checkpoint]) -> list[ManifestName]:
    return [copy.name for checkpoint in checkpoints for copy in checkpoint.copies]


def _are_whole(repo: Repo, checkpoints: list[Checkpoint]) -> bool:
    if not checkpoints or not all(checkpoint.copies[0].is_held() for checkpoint in checkpoints):
        return False
    index, alarm = repo.index, repo.findings.last_alarm
    newest = repo.chunk_ids(checkpoints[-1].copies[0].name) if repo.backend.cheap_reads else ()
    return all((route := index.held(chunk)) and route[-1].verified_at > alarm for chunk in newest)


def _remove(repo: Repo, history: History, going: list[Checkpoint]) -> None:
    leaving = set(going)
    for tag, checkpoint in history.tags.items():
        if checkpoint in leaving:
            remove_tag(repo, history, tag, leaving)
    if len(going) < len(history.checkpoints):
        repo.ensure_header(history.run)
    else:
        # The header goes first: alone, it would say that the steps were lost.
        repo.delete([header_name(history.run)])
        repo.headers.discard(history.run)
    repo.delete_manifests(_manifests(going))
    parts, ids = parts_in(repo, history.run), {checkpoint.id for checkpoint in going}
    if theirs := [checkpoint for checkpoint in parts.checkpoints if checkpoint.id in ids]:
        _remove(repo, parts, theirs)


def _whole(collector: Collector, checkpoints: list[Checkpoint]) -> set[Checkpoint]:
    paths = collector.liveness.whole_manifests()
    return {
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.copies[0].name.path in paths
        or any(name.path in paths and name.partial == checkpoint.partial for _, name in checkpoint.copies)
    }


def _verify_newest(collector: Collector, history: History) -> None:
    """Where that is cheap: older steps must not go for the sake of one that has rotted."""
    repo, liveness = collector.repo, collector.liveness
    if not repo.backend.cheap_reads:
        return
    for checkpoint in reversed(history.checkpoints):
        routes = {chunk: repo.index.held(chunk) for chunk in liveness.chunks_of(checkpoint.copies[0].name)}
        alarm = repo.findings.last_alarm
        unverified = [chunk for chunk, route in routes.items() if route and route[-1].verified_at <= alarm]
        if not all(list(repo.workers.map(partial(chunks.is_sound, repo), unverified))):
            liveness.update()
        if _whole(collector, [checkpoint]):
            return


def _cost(collector: Collector, parts: History) -> Callable[[Checkpoint], int]:
    counted: set[Entry] = set()

    def adds(checkpoint: Checkpoint) -> int:
        part = parts.with_id(checkpoint.id)
        manifests = _manifests([checkpoint, part] if part else [checkpoint])
        entries = collector.liveness.entries_of(manifests) - counted
        counted.update(entries)
        return stored_size(entries) + sum(name.size for name in manifests)

    return adds
