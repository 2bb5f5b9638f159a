"""Which checkpoints a policy keeps. Nothing here lists or changes a store."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple, dataclass, field
from functools import reduce
from itertools import filterfalse, islice
from operator import attrgetter
from typing import Literal, NamedTuple

from casckpt._base.display import as_constructed
from casckpt._base.errors import UsageError
from casckpt._base.units import parse_count, parse_size
from casckpt._format.record import Best, Record, Rules
from casckpt._store.history.checkpoints import (
    Checkpoint,
    CheckpointId,
    healthy_first,
    newest_healthy,
    ranked,
    read_metrics,
    read_records,
    unseen,
)
from casckpt._store.history.direction import possible_modes
from casckpt._store.history.history import History
from casckpt._store.repo.claims import claimed_steps

Cost = Callable[[], Callable[[Checkpoint], int]]
"""Gives a function that returns the bytes each further checkpoint adds to those it was given before."""


@dataclass(frozen=True)
class Keep:
    """What rotation keeps: the union of these rules, plus tagged steps and always the latest.

    Steps that were saved under other rules stay as far as those keep them, until `gc` removes them.

    Args:
        last: the newest saves, by the order of saving.
        best: a metric; the `top` steps by it are kept. NaN and missing values never win.
        best_mode: "min" or "max". By default as the run has recorded it, or as the metric's name says.
        top: how many best steps.
        every: the first save at or past each multiple of this many steps.
        max_size: bytes, or text such as "18 GB". Over it the oldest go, but never latest, best or tagged.
        healthy: the newest step that is not suspect, as one with NaN is. It takes one of two or more `last` places.
    """

    last: int | None = None
    best: str | None = None
    best_mode: str | None = None
    top: int = 1
    every: int | None = None
    max_size: int | str | None = None
    healthy: bool = True

    def __repr__(self) -> str:
        return as_constructed(self)

    def __post_init__(self) -> None:
        if all(rule is None for rule in (self.last, self.best, self.every, self.max_size)):
            raise UsageError("Keep needs a rule, such as Keep(last=2); to keep everything, pass keep=None")
        if self.best is not None and not (isinstance(self.best, str) and self.best):
            raise UsageError(f"best names a metric, as in Keep(best='val_loss', top=3), not {self.best!r}")
        mode = None if self.best_mode is None else str(self.best_mode).strip().lower()
        if mode not in (None, "min", "max"):
            raise UsageError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")
        if self.best is None and self.top != 1:
            raise UsageError("top counts the best steps, so it needs best=METRIC; for the newest, use last")
        if self.healthy not in (True, False):
            raise UsageError(f"healthy is True or False, not {self.healthy!r}; one healthy step is kept, or none")
        cleaned = {
            "healthy": bool(self.healthy),
            "best_mode": mode,
            "top": parse_count(self.top, "top"),
            "last": None if self.last is None else parse_count(self.last, "last"),
            "every": None if self.every is None else parse_count(self.every, "every"),
            "max_size": None if self.max_size is None else parse_size(self.max_size, "max_size"),
        }
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)


class Policy(NamedTuple):
    """All that decides a rotation."""

    keep: Keep | None
    own: Record | None = None
    """The last step of the writer that rotates. What that writer never saw stays."""
    owed: Collection[CheckpointId] = ()
    """Steps that a remote is waiting for. They stay as far as `max_size` has room for them."""
    sending: Collection[CheckpointId] = ()
    """Steps that are on their way to a remote. They stay, or a slow remote might never get one."""
    awaiting_eval: Collection[CheckpointId] = ()
    """The newest steps on the remotes, where an evaluator may score them. Until it has, they stay as if owed."""
    spares: Literal["nothing", "best", "all"] = "nothing"
    """What stays beside what `keep` keeps: the best steps by the run's recorded rules, or also each step that the
    policy which it was saved under keeps."""
    heeds_claims: bool = True
    """Whether the steps that a follower of this store is evaluating stay, as if owed."""


def checked_keep(keep: object) -> Keep | None:
    if keep is not None and not isinstance(keep, Keep):
        raise UsageError(f"keep must be a Keep, such as Keep(last=2), or None to keep everything, not {keep!r}")
    return keep


def size_cap(keep: Keep | None) -> int | None:
    return int(keep.max_size) if keep and keep.max_size else None


def best_rule(keep: Keep | None) -> Best | None:
    """The policy's rule for the best step. Its direction may be open; see `direction.settled`."""
    return Best(keep.best, keep.best_mode or "") if keep and keep.best else None


def rules_of(keep: Keep | None) -> Rules:
    """The policy as a record holds it."""
    if not keep:
        return Rules()
    cap = size_cap(keep)
    return Rules(*astuple(keep))._replace(max_size=cap and min(cap, 2**63 - 1))


def _keep_from(rules: Rules) -> Keep | None:
    return Keep(*rules) if rules.last or rules.best or rules.every or rules.max_size else None


def best_of(line: Sequence[Checkpoint], keep: Keep | None, head: Record) -> list[Checkpoint]:
    """The steps that `keep` rates best. With no policy or a cap alone, the one by the run's own rule."""
    best = best_rule(keep) or (head.best if not keep or (keep.last, keep.every) == (None, None) else None)
    if not best:
        return []
    found: list[Checkpoint] = []
    for mode in possible_modes(best, [head]):
        ranking, top = ranked(line, Best(best.metric, mode)), keep.top if keep else 1
        # A suspect step pushes out no healthy one. But the alarm may be false, so its own good value counts too.
        found += healthy_first(ranking)[:top] + ranking[:top]
    # A step whose score cannot be read may be the best.
    return list(dict.fromkeys(found + [checkpoint for checkpoint in line if checkpoint.may_have_lost(best.metric)]))


def best_in(history: History, line: list[Checkpoint], keep: Keep | None, head: Record) -> list[Checkpoint]:
    """Like `best_of`. Where the line is the whole history, it ranks only the last winners and the steps since."""
    if line is not history.checkpoints:
        return best_of(line, keep, head)
    rule = (keep, head.best, head.keep)
    return history.winners(rule, lambda among: best_of(among, keep, head))


def recorded_best(line: Sequence[Checkpoint], keep: Keep | None, head: Record) -> list[Checkpoint]:
    """The best steps by the rules in the head's record. A rule of `keep` takes the place of one for the same metric."""
    rules = {head.best.metric: Keep(best=head.best.metric)} if head.best else {}
    if head.keep and head.keep.best:
        rules[head.keep.best] = Keep(*head.keep)
    return [c for metric, rule in rules.items() if not keep or metric != keep.best for c in best_of(line, rule, head)]


def require_metric(history: History, keep: Keep | None) -> None:
    """A mistyped name would keep no best step, and so remove the very step that it was meant to save."""
    if keep and keep.best:
        read_metrics(history.checkpoints)
        known = {metric for checkpoint in history.checkpoints for metric in checkpoint.metrics}
        if keep.best not in known:
            others = ", ".join(map(repr, sorted(known)[:20])) or "none"
            raise UsageError(f"no step of run {history.run!r} has the metric {keep.best!r}; its metrics: {others}")


def being_evaluated(history: History) -> list[Checkpoint]:
    """The steps that a follower has claimed, and that still lack its score."""
    repos = {copy.repo for checkpoint in history.checkpoints[-1:] for copy in checkpoint.copies}
    claims = {key for repo in repos for key in claimed_steps(repo, history.run)}
    return [
        checkpoint for checkpoint in map(history.with_id, sorted(claims)) if checkpoint and checkpoint.lacks_best_metric
    ]


def awaiting_scores(history: History, keep: Keep | None, among: Collection[CheckpointId]) -> list[Checkpoint]:
    """The steps that lack the metric for `best`, in a run that gets it from an evaluator and not with its saves."""
    if not keep or not (metric := keep.best) or not among:
        return []
    unscored = [c for c in history.checkpoints if c.id in among and metric not in c.metrics]
    if not unscored or any(checkpoint.scores for checkpoint in history.checkpoints):
        return unscored
    return [] if any(metric in checkpoint.metrics for checkpoint in reversed(history.checkpoints)) else unscored


def milestones(line: Sequence[Checkpoint], keep: Keep | None) -> list[Checkpoint]:
    if not keep or not keep.every:
        return []
    first: dict[int, Checkpoint] = {}
    for checkpoint in (checkpoint for checkpoint in line if not 0 < checkpoint.step < keep.every):
        earlier = first.setdefault(checkpoint.step // keep.every, checkpoint)
        if earlier is not checkpoint and earlier.is_incomplete:
            first[checkpoint.step // keep.every] = checkpoint
    return list(first.values())


@dataclass
class _Staying:
    """What the rules have kept of a history so far."""

    history: History
    newest: int = 0
    """So many of its last checkpoints. They are counted and not named, as there may be thousands."""
    kept: set[Checkpoint] = field(default_factory=set)
    fixed: set[Checkpoint] = field(default_factory=set)
    """These stay even over `max_size`."""

    def keep_all(self, view: list[Checkpoint]) -> None:
        if view is self.history.checkpoints:
            self.newest = len(view)
        else:
            self.kept.update(view)

    def at_risk(self, among: list[Checkpoint]) -> list[Checkpoint]:
        """Those that nothing keeps yet."""
        everyone = self.history.checkpoints
        older = everyone[: len(everyone) - self.newest]
        if among is not everyone:
            older = list(filter(set(among).__contains__, older))
        return list(filterfalse(self.fixed.__contains__, filterfalse(self.kept.__contains__, older)))


def retained(history: History, policy: Policy, cost: Cost | None = None) -> set[Checkpoint]:
    """What stays."""
    return set(history.checkpoints).difference(given_up(history, policy, cost))


def given_up(history: History, policy: Policy, cost: Cost | None = None) -> list[Checkpoint]:
    """What may go, oldest first. Each diverged head, and the policy's own last save, keeps its view of the history."""
    keep, own = policy.keep, policy.own
    staying = _Staying(history, fixed=set(history.tags.values()))
    fixed = staying.fixed
    # A partial copy never stands in for a whole one, so each kind rotates by itself.
    for part in _by_kind(history):
        # What no readable head has seen is damaged and newer, or another writer's.
        fixed.update(reduce(unseen, part.heads[1:], part.unseen_by(part.heads[0])) if part.heads else part.checkpoints)
        fixed.update(part.unseen_by(own) if own else ())
        fixed.update(c for c in part.marked if c.may_have_lost_a_tag or not c.record)
        # After a rewind, the step that training went back to lies behind its author's head, and has to stay too.
        is_head = own is None or any(head.author == own.author and head.sequence <= own.sequence for head in part.heads)
        for head in part.heads if is_head or own is None else [*part.heads, own]:
            view, line = past_of(part, head)
            _apply_rules(view, line, policy, head, staying)
            if policy.spares == "best":
                fixed.update(recorded_best(line, keep, head))
            if keep and policy.spares == "all":
                # Only the records of steps that may go are read for this, unless one of them has another policy.
                at_risk = [c for c in view if c not in fixed] if cost else staying.at_risk(view)
                read_records(at_risk)
                if any(c.record and c.record.keep != rules_of(keep) for c in at_risk):
                    _apply_earlier_rules(view, line, keep, head, staying.kept, fixed)
    fixed.update(filter(None, map(history.with_id, policy.sending)))
    awaited = awaiting_scores(history, keep, policy.awaiting_eval) + (
        being_evaluated(history) if policy.heeds_claims else []
    )
    owed = [*filter(None, map(history.with_id, sorted(policy.owed, reverse=True))), *reversed(awaited)]
    if cost and (cap := size_cap(keep)):
        return _over_the_cap(staying, owed, cap, cost())
    staying.kept.update(owed)
    return staying.at_risk(history.checkpoints)


def _over_the_cap(
    staying: _Staying, owed: list[Checkpoint], cap: int, adds: Callable[[Checkpoint], int]
) -> list[Checkpoint]:
    """What does not fit. Room goes first to what the rules keep, newest first, and then to what is owed."""
    history, fitting = staying.history, set(staying.fixed)
    kept = set(history.checkpoints).difference(staying.at_risk(history.checkpoints))
    size = sum(map(adds, fitting))
    for checkpoint in [*sorted(kept, key=lambda c: (not history.is_abandoned(c), c.id), reverse=True), *owed]:
        if checkpoint not in fitting and (size := size + adds(checkpoint)) > cap:
            break
        fitting.add(checkpoint)
    return [checkpoint for checkpoint in history.checkpoints if checkpoint not in fitting]


def _by_kind(history: History) -> list[History]:
    """The whole checkpoints and the partial ones, if it has both."""
    partial = [checkpoint for checkpoint in history.irregular if checkpoint.partial]
    if len(partial) in (0, len(history.checkpoints)):
        return [history] if history.checkpoints else []
    return [History(history.run, (c for c in history.checkpoints if not c.partial)), History(history.run, partial)]


def _newest_whole(line: list[Checkpoint], count: int) -> list[Checkpoint]:
    read_records(line[-count:])
    return list(islice(filterfalse(attrgetter("is_incomplete"), reversed(line)), count))


def past_of(history: History, head: Record) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """The head's view, which is the steps that it has seen; and its line, which is those that lead to it."""
    standing, foreign = history.standing, set(history.unseen_by(head))
    view = [checkpoint for checkpoint in standing if checkpoint not in foreign] if foreign else standing
    line = [checkpoint for checkpoint in view if checkpoint.leads_to(head)] if head.abandoned else view
    return view, view if len(line) == len(view) else line


def _apply_rules(
    view: list[Checkpoint], line: list[Checkpoint], policy: Policy, head: Record, staying: _Staying
) -> None:
    """Adds what the rules keep of one head's past."""
    keep, kept, fixed = policy.keep, staying.kept, staying.fixed
    if not keep or (keep.last, keep.best, keep.every) == (None, None, None):
        staying.keep_all(view)
    if not keep:
        return
    healthy = newest_healthy(line) if keep.healthy else None
    fixed.update(view[-1:], _newest_whole(line, 1), [healthy] if healthy else [])
    kept.update(milestones(line, keep))
    history, ends_well = staying.history, healthy in (None, *line[-1:])
    if keep.last and line is history.checkpoints and ends_well and history.newest_are_complete(keep.last):
        staying.newest = max(staying.newest, min(keep.last, len(line)))
    elif keep.last:
        # Abandoned steps take only the places that the line leaves empty.
        abandoned = [checkpoint for checkpoint in view if not checkpoint.leads_to(head)] if head.abandoned else []
        recent = {*[*abandoned, *line][-keep.last :]}
        if len(line) > keep.last:
            recent.update(whole := _newest_whole(line, keep.last))
            if healthy and healthy not in whole and whole[1:]:
                recent.remove(whole[-1])
        kept.update(recent)
    # Ranking reads every record, and decides nothing while all steps stay anyway.
    has_best = keep.best or (keep.max_size and policy.spares != "nothing")
    if has_best and (keep.max_size or staying.at_risk(line)):
        fixed.update(best_in(history, line, keep, head))


def _apply_earlier_rules(
    view: list[Checkpoint],
    line: list[Checkpoint],
    keep: Keep,
    head: Record,
    kept: set[Checkpoint],
    fixed: set[Checkpoint],
) -> None:
    """Adds the steps that were saved under another policy than `keep`, as far as that policy keeps them."""
    read_records(view)
    by_rules: dict[Rules | None, list[Checkpoint]] = defaultdict(list)
    for checkpoint in view:
        if checkpoint.record:
            by_rules[checkpoint.record.keep].append(checkpoint)
    by_rules.pop(rules_of(keep), None)
    for rules, members in by_rules.items():
        newest, own = members[-1].record, set(members)
        assert newest
        earlier = _keep_from(rules) if rules else newest.best and Keep(best=newest.best.metric)
        if earlier:
            # A later step takes the place of a best one only if it is kept as best in turn.
            rivals = own.union(best_of(line, keep, head)) if keep.best and keep.best == earlier.best else own
            fixed.update(own.intersection(best_of([c for c in line if c in rivals], earlier, newest)))
        if rules is None:
            kept.update(_kept_on_purpose(members, view, keep))
        elif not earlier or not (earlier.last or earlier.best or earlier.every):
            (kept if earlier else fixed).update(members)
        else:
            places = (earlier.last or 0) - (head.sequence - newest.sequence)
            recent = [c for c in line if c in own][-places:] if places > 0 else []
            healthy = [newest_healthy(line)] if earlier.healthy else []
            # Only steps that were saved under a cap give way to one.
            staying = kept if earlier.max_size else fixed
            staying.update(own.intersection([*recent, *healthy, *milestones(line, earlier)]))


def _kept_on_purpose(members: list[Checkpoint], view: list[Checkpoint], keep: Keep) -> list[Checkpoint]:
    """Of the steps with no recorded policy, those that were not kept just for being recent.

    That is each one that has outlived a later save; and all, if the rest are more than `keep.last` would have left.
    """
    unbroken = {c for later, c in enumerate(reversed(view)) if view[-1].sequence - c.sequence == later}
    if len(unbroken.intersection(members)) > (keep.last or 1):
        return members
    return [checkpoint for checkpoint in members if checkpoint not in unbroken]
