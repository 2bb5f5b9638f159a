"""The one way that steps leave a store: `prune`."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, islice
from operator import attrgetter

from casckpt._base.clock import clock
from casckpt._base.errors import DamagedError, NoSpaceError, warn_from_thread
from casckpt._base.units import format_size
from casckpt._format.names import ManifestName, PackName
from casckpt._format.pack import PackedChunk
from casckpt._store.gc.collector import ROUTINE_WASTE, Collector
from casckpt._store.gc.liveness import stored_size
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.history import History
from casckpt._store.history.retention import (
    Policy,
    best_in,
    best_rule,
    given_up,
    recorded_best,
    retained,
    size_cap,
)
from casckpt._store.history.tags import drop_spare_copies, remove_tag
from casckpt._store.repo import chunks, leases, log, objects, side, summary
from casckpt._store.repo.repo import Repository

Report = Callable[[History, list[Checkpoint]], object]
"""Is told of the steps that are about to go."""

_NEWEST_CHECKED = 4


@dataclass(frozen=True)
class PrunePlan:
    """The steps that are to leave one run. Making it removes nothing, and `execute` chooses no step."""

    collector: Collector
    history: History
    going: list[Checkpoint]
    policy: Policy | None
    is_surveyed: bool
    """Whether the collector has just listed the store. Otherwise a watch has shown that it is unchanged."""

    def execute(self, waste: float, patience: float, *, may_wait: bool, started: float | None) -> None:
        """Removes the steps, and frees their space. It announces them if it is given the time at which it `started`."""
        collector, repo, going = self.collector, self.collector.repo, self.going
        size = collector.size() if going and started and repo.events.are_heard else 0
        if going:
            collector.expects_garbage = True
            collector.removed_steps += len(going)
            _remove(repo, self.history, going)
        try:
            if collector.has_work:
                self._free_space(waste, patience, may_wait)
        finally:
            if size and started:  # Steps share chunks, so the last one is credited with all that was freed.
                freed = max(0, size - collector.size())
                for checkpoint in going:
                    repo.announce("removed", checkpoint.step, freed if checkpoint is going[-1] else 0, started)

    def _free_space(self, waste: float, patience: float, may_wait: bool) -> None:
        collector = self.collector
        keep = self.policy.keep if self.policy else None
        sizes = [checkpoint.record.added_size if checkpoint.record else 0 for checkpoint in self.going]
        if may_wait and collector.can_wait(sizes, size_cap(keep)):
            collector.expects_garbage = False
            return
        if not self.is_surveyed:
            collector.survey()
        try:
            collector.collect(waste, size_cap(keep), patience)
        except NoSpaceError as error:
            warn_from_thread(f"some packs could not be rewritten without their unused chunks: {error}")
        except DamagedError as error:
            # A removal or a repair has done its job all the same. A rotation that frees nothing has not.
            if keep and collector.removed_steps:
                raise
            if self.policy:
                warn_from_thread(str(error))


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
    started = clock.monotonic()
    repo = collector.repo
    history = history.updated(repo)
    if policy and is_full:  # A follower must not keep a save from landing.
        policy = policy._replace(heeds_claims=False)
    cap = size_cap(policy and policy.keep)
    unwanted = given_up(history, policy) if policy else []
    if collector.has_work or remove or cap or unwanted:
        plan = _plan(collector, history, policy, unwanted, remove, is_full)
        if report:
            report(plan.history, plan.going)
        may_wait = waste == ROUTINE_WASTE and not is_full
        plan.execute(waste, patience, may_wait=may_wait, started=None if quietly else started)
        history = plan.history
    if repo.listing.side and not repo.watch:
        side.drop_orphans(repo)
    if repo.listing.is_long:
        summary.extend_summary(repo)
    # Only now: a spare manifest stays while its twin's chunks are in tombstoned packs.
    history = history.updated(repo)
    drop_spare_copies(repo, history.irregular)
    return history.updated(repo)


def _plan(
    collector: Collector,
    history: History,
    policy: Policy | None,
    unwanted: list[Checkpoint],
    remove: Collection[CheckpointId],
    is_full: bool,
) -> PrunePlan:
    """Looks at the store again, and decides what goes. `unwanted` is what the policy made of `history`."""
    repo = collector.repo
    known = repo.manifests
    is_surveyed = is_full or not repo.is_up_to_date(after_write=True)
    if is_surveyed:
        collector.survey(is_full)
    listed = history.updated(repo)
    if remove:
        return PrunePlan(collector, listed, [c for c in listed.checkpoints if c.id in remove], policy, is_surveyed)
    going = surplus(collector, listed, policy, unwanted if listed is history else None)
    if _known_before(going, known) != going:
        known = repo.manifests
        is_surveyed = True
        collector.survey(is_full)
        listed = listed.updated(repo)
        going = surplus(collector, listed, policy)
    if policy and going and repo.cache.unconfirmed:
        grounds = going + _deciding(listed, going, policy)
        if not objects.confirm(repo, [*_manifests(grounds), *(name for c in grounds for name, _ in c.scores)]):
            listed = History(history.run).updated(repo)
            going = surplus(collector, listed, policy)
    return PrunePlan(collector, listed, _known_before(going, known), policy, is_surveyed)


def _known_before(going: list[Checkpoint], known: Collection[str]) -> list[Checkpoint]:
    """Returns those that an earlier listing showed too. The first to show a manifest may miss its tag."""
    return [checkpoint for checkpoint in going if all(name.path in known for _, name in checkpoint.copies)]


def surplus(
    collector: Collector, history: History, policy: Policy | None, unwanted: list[Checkpoint] | None = None
) -> list[Checkpoint]:
    """Returns the checkpoints that can go. The collector's listing has to be up to date.

    Pass `unwanted` if it is known what the policy's rules do not keep.
    """
    if not policy:
        return []
    cap = size_cap(policy.keep)
    cost = None
    if cap and collector.exceeds(cap):
        collector.liveness.update()
        cost = partial(_cost, collector)
        size = sum(map(cost(), retained(history, Policy(policy.keep, policy.own, spares=policy.spares), cost)))
        if size > cap:
            warn_from_thread(
                f"the latest, best and tagged steps of run {history.run!r}, with any that an earlier policy keeps, "
                f"take {format_size(size)} in {collector.repo.url}, more than max_size; they are kept all the same"
            )
    going = given_up(history, policy, cost) if cost or unwanted is None else unwanted
    if not going:
        return []
    # A writer whose lease was revoked may have committed a torn checkpoint, which must not push out a whole one.
    if collector.repo.listing.is_long and _are_whole(collector.repo, _deciding(history, going, policy)):
        return going
    collector.liveness.update()
    _verify_newest(collector, history)
    whole = {checkpoint for checkpoint in history.checkpoints if _is_whole(collector, checkpoint)}
    if len(whole) == len(history.checkpoints):
        return going
    # So each step is judged as if the torn ones, other than itself, were not there.
    kept = retained(History(history.run, whole), policy, cost)
    kept |= {c for c in going if c not in whole and c in retained(History(history.run, [*whole, c]), policy)}
    return [checkpoint for checkpoint in going if checkpoint not in kept]


def _deciding(history: History, going: list[Checkpoint], policy: Policy) -> list[Checkpoint]:
    """Returns the steps for whose sake the others go: their neighbours, the best and the newest. Oldest first."""
    leaving = set(going)
    is_going = leaving.__contains__
    everyone = history.checkpoints
    found = set(filter(None, (history.with_id((head.sequence, head.author)) for head in history.heads)))
    found.update(islice(filterfalse(is_going, reversed(everyone)), _NEWEST_CHECKED))
    found.update(rival for checkpoint in going for rival in history.saves_of(checkpoint.step))
    for at in (bisect_left(everyone, checkpoint.id, key=attrgetter("id")) for checkpoint in going):
        found.update(filterfalse(is_going, everyone[max(0, at - 1) : at + 2]))
    for head in history.heads:
        if head.best or best_rule(policy.keep):
            past = history.past_of(head)
            found.update(best_in(history, past, policy.keep))
            if policy.spares == "best":
                found.update(recorded_best(past.line, policy.keep, head))
    return sorted(found - leaving, key=attrgetter("id"))


def _manifests(checkpoints: list[Checkpoint]) -> list[ManifestName]:
    return [copy.name for checkpoint in checkpoints for copy in checkpoint.copies]


def _are_whole(repo: Repository, checkpoints: list[Checkpoint]) -> bool:
    """Returns whether these few steps are held, and on a disk whether the newest was found intact since any alarm."""
    if not checkpoints or not all(checkpoint.copies[0].is_held() for checkpoint in checkpoints):
        return False
    alarm = repo.findings.last_alarm
    name = checkpoints[-1].copies[0].name
    newest = repo.chunk_ids(name) if repo.backend.cheap_reads and not repo.root(name) else ()
    return all((chain := repo.index.held(chunk)) and chain[-1].verified_at > alarm for chunk in newest)


def _remove(repo: Repository, history: History, going: list[Checkpoint]) -> None:
    """Deletes the steps' manifests, after logging them. With the run's last step go its header and its log."""
    leaving = set(going)
    for tag, checkpoint in history.tags.items():
        if checkpoint in leaving:
            remove_tag(repo, history, tag, leaving)
    if len(going) < len(history.checkpoints):
        repo.ensure_header(history.run)
        log.ensure_logged(repo, history.run, filter(None, (checkpoint.record for checkpoint in going)))
    else:
        repo.delete_header(history.run)
        log.delete_log(repo, history.run)
    repo.delete_manifests(_manifests(going))
    leases.tell_watchers(repo)


def _is_whole(collector: Collector, checkpoint: Checkpoint) -> bool:
    """Returns whether some manifest of it has all its chunks. A partial copy cannot stand in for a whole one."""
    return any(
        name.partial == checkpoint.partial and collector.liveness.is_whole(name) for _, name in checkpoint.copies
    )


def _verify_newest(collector: Collector, history: History) -> None:
    """On a disk, checks the newest steps until one is whole. Older ones must not go for one that has rotted."""
    repo, liveness = collector.repo, collector.liveness
    if not repo.backend.cheap_reads:
        return
    for checkpoint in reversed(history.checkpoints):
        chains = {chunk: repo.index.held(chunk) for chunk in liveness.chunks_of(checkpoint.copies[0].name)}
        alarm = repo.findings.last_alarm
        unverified = [chunk for chunk, chain in chains.items() if chain and chain[-1].verified_at <= alarm]
        if not all(list(repo.workers.map(partial(chunks.is_sound, repo), unverified))):
            liveness.update()
        if _is_whole(collector, checkpoint):
            return


def _cost(collector: Collector) -> Callable[[Checkpoint], int]:
    """Returns a function that gives the bytes which a checkpoint adds to those that it was given before."""
    counted: set[PackedChunk | PackName] = set()

    def adds(checkpoint: Checkpoint) -> int:
        manifests = _manifests([checkpoint])
        entries = collector.liveness.entries_of(manifests) - counted
        packs = collector.liveness.packs_pinned_by(manifests) - counted
        counted.update(entries, packs)
        return stored_size(entries) + sum(pack.size for pack in packs) + sum(name.size for name in manifests)

    return adds
