"""Which checkpoints a policy keeps. Nothing here reads or changes a store."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

from casckpt._base.clock import clock
from casckpt._base.display import as_constructed
from casckpt._base.errors import UsageError
from casckpt._base.units import parse_count, parse_size
from casckpt._format.names import time_of
from casckpt._format.record import Best, Record, Rules
from casckpt._store.history.checkpoints import (
    Checkpoint,
    CheckpointId,
    healthy_first,
    newest_healthy,
    ranked,
)
from casckpt._store.history.direction import possible_modes
from casckpt._store.history.history import History, Past, Winners

CLAIM_EXPIRY = 6 * 3600.0
"""Seconds after which a claim counts no longer, as its follower may have died."""
_MOST_CLAIMS = 8
"""Of one run, the newest. A follower that keeps crashing leaves one behind each time."""

Cost = Callable[[], Callable[[Checkpoint], int]]
"""Gives a function that returns the bytes each further checkpoint adds to those it was given before."""


@dataclass(frozen=True)
class Keep:
    """Says which steps stay: those that any of these rules names, the tagged ones, and always the latest.

    Steps that were saved under other rules stay as far as those keep them, until `gc` removes them.

    Args:
        last: the newest saves, by the order of saving.
        best: a metric; the `top` steps by it are kept. NaN and missing values never win.
        best_mode: "min" or "max". By default as the run has recorded it, or as the metric's name says.
        top: how many best steps.
        every: the first save at or past each multiple of this many steps.
        max_size: bytes, or text such as "18 GB". Over it the oldest go, but never latest, best or tagged.
        healthy: the newest step that is not suspect, as one with NaN is. With `last` above 1 it counts among those.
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
    """All that decides a rotation: the user's rules, and what the run's remotes and followers still need."""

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
    """Returns the user's `keep` argument, and raises if it is of the wrong type."""
    if keep is not None and not isinstance(keep, Keep):
        raise UsageError(f"keep must be a Keep, such as Keep(last=2), or None to keep everything, not {keep!r}")
    return keep


def size_cap(keep: Keep | None) -> int | None:
    return int(keep.max_size) if keep and keep.max_size else None


def best_rule(keep: Keep | None) -> Best | None:
    """Returns the policy's rule for the best step. Its direction may be open; see `direction.settled`."""
    return Best(keep.best, keep.best_mode or "") if keep and keep.best else None


def rules_of(keep: Keep | None) -> Rules:
    """Returns the policy as a record holds it."""
    if not keep:
        return Rules()
    cap = size_cap(keep)
    return Rules(*astuple(keep))._replace(max_size=cap and min(cap, 2**63 - 1))


def _keep_from(rules: Rules) -> Keep | None:
    return Keep(*rules) if rules.last or rules.best or rules.every or rules.max_size else None


def best_of(line: Sequence[Checkpoint], keep: Keep | None, head: Record) -> list[Checkpoint]:
    """Returns the steps that `keep` rates best. With no policy or a cap alone, it goes by the run's own rule."""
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


def best_in(history: History, past: Past, keep: Keep | None) -> Collection[Checkpoint]:
    """Returns what `best_of` would, but ranks only the last winners and the steps since."""
    head = past.head

    def extend(winners: Winners, since: list[Checkpoint]) -> Winners:
        return dict(enumerate(sorted(best_of([*winners.values(), *since], keep, head), key=attrgetter("id"))))

    return history.winners((keep, head.best, head.keep), past, extend).values()


def recorded_best(line: Sequence[Checkpoint], keep: Keep | None, head: Record) -> list[Checkpoint]:
    """Returns the best steps by the rules in the head's record, except for the metric that `keep` has a rule for."""
    rules = {head.best.metric: Keep(best=head.best.metric)} if head.best else {}
    if head.keep and head.keep.best:
        rules[head.keep.best] = Keep(*head.keep)
    return [c for metric, rule in rules.items() if not keep or metric != keep.best for c in best_of(line, rule, head)]


def require_metric(history: History, keep: Keep | None) -> None:
    """Raises if no step has the metric for `best`. A mistyped name would remove the step that it was to save."""
    if keep and keep.best:
        known = {metric for checkpoint in history.checkpoints for metric in checkpoint.metrics}
        if keep.best not in known:
            others = ", ".join(map(repr, sorted(known)[:20])) or "none"
            raise UsageError(f"no step of run {history.run!r} has the metric {keep.best!r}; its metrics: {others}")


def being_evaluated(history: History) -> list[Checkpoint]:
    """Returns the steps that a follower has claimed, and that still lack its score."""
    claims = {name.version: checkpoint for checkpoint in history.irregular for name in checkpoint.claims}
    if not claims:
        return []
    now = clock.time()
    recent = sorted(version for version in claims if abs(now - time_of(version)) < CLAIM_EXPIRY)[-_MOST_CLAIMS:]
    return sorted({claims[version] for version in recent if claims[version].lacks_best_metric}, key=attrgetter("id"))


def awaiting_scores(history: History, keep: Keep | None, among: Collection[CheckpointId]) -> list[Checkpoint]:
    """Returns those `among` the steps that lack the metric for `best`, if an evaluator supplies that metric."""
    if not keep or not (metric := keep.best) or not among:
        return []
    unscored = [c for c in history.checkpoints if c.id in among and metric not in c.metrics]
    if not unscored or any(checkpoint.scores for checkpoint in history.checkpoints):
        return unscored
    return [] if any(metric in checkpoint.metrics for checkpoint in reversed(history.checkpoints)) else unscored


def milestones(line: Sequence[Checkpoint], keep: Keep | None) -> list[Checkpoint]:
    """Returns the first save at or past each multiple of `keep.every`."""
    return list(_with_milestones(keep.every, {}, line).values()) if keep and keep.every else []


def _with_milestones(every: int, earlier: Winners, since: Sequence[Checkpoint]) -> Winners:
    first = earlier.copy()
    for checkpoint in since:
        multiple = checkpoint.step // every
        if not 0 < checkpoint.step < every and (multiple not in first or first[multiple].is_incomplete):
            first[multiple] = checkpoint
    return first


def retained(history: History, policy: Policy, cost: Cost | None = None) -> set[Checkpoint]:
    """Returns the checkpoints that stay, which are all that `given_up` does not return."""
    return set(history.checkpoints).difference(given_up(history, policy, cost))


def given_up(history: History, policy: Policy, cost: Cost | None = None) -> list[Checkpoint]:
    """Returns the checkpoints that may go, oldest first. `max_size` counts only where `cost` is given."""
    unkept: set[Checkpoint] = set()
    fixed = set(history.tags.values())  # These stay even over `max_size`.
    fixed.update(filter(None, map(history.with_id, policy.sending)))
    for kind in _by_kind(history):  # A partial copy never stands in for a whole one, so each kind rotates by itself.
        fixed.update(_beyond_judging(kind, policy.own))
        # A step goes only if the rules give it up in the view of each head.
        views = [_apply_rules(kind, kind.past_of(head), policy, fixed, cost) for head in _heads(kind, policy.own)]
        unkept |= set.intersection(*views) if views else set()
    awaited = awaiting_scores(history, policy.keep, policy.awaiting_eval)
    if policy.heeds_claims:
        awaited += being_evaluated(history)
    owed = [*filter(None, map(history.with_id, sorted(policy.owed, reverse=True))), *reversed(awaited)]
    if not cost or not (cap := size_cap(policy.keep)):
        return sorted(unkept.difference(fixed, owed), key=attrgetter("id"))
    # Room goes first to what the rules keep, newest first, and then to what is owed.
    kept = sorted(set(history.checkpoints) - unkept, key=lambda c: (not history.is_abandoned(c), c.id), reverse=True)
    added_by = cost()
    size = sum(map(added_by, fixed))
    for checkpoint in kept + owed:
        if checkpoint not in fixed and (size := size + added_by(checkpoint)) > cap:
            break
        fixed.add(checkpoint)
    return [checkpoint for checkpoint in history.checkpoints if checkpoint not in fixed]


def _beyond_judging(history: History, own: Record | None) -> list[Checkpoint]:
    """Returns the steps that no rule may take: damaged and newer, another writer's, or with a mark that is lost."""
    if not (heads := history.heads):
        return history.checkpoints
    unseen = [c for c in history.unseen_by(heads[0]) if not any(map(c.seen_by, heads))]
    maybe_tagged = [c for c in history.marked if not c.record or not all(mark.tags for mark in c.marks)]
    return unseen + maybe_tagged + (history.unseen_by(own) if own else [])


def _heads(history: History, own: Record | None) -> list[Record]:
    """Returns the history's heads, and the step that training has gone back to, if that lies behind them."""
    heads = history.heads
    if heads and own and not any(head.author == own.author and head.sequence <= own.sequence for head in heads):
        return [*heads, own]
    return heads


def _by_kind(history: History) -> list[History]:
    """Returns a history of the whole checkpoints and one of the partial ones, as far as it has each kind."""
    partial = [checkpoint for checkpoint in history.irregular if checkpoint.partial]
    if len(partial) in (0, len(history.checkpoints)):
        return [history] if history.checkpoints else []
    return [History(history.run, (c for c in history.checkpoints if not c.partial)), History(history.run, partial)]


def _apply_rules(
    history: History, past: Past, policy: Policy, fixed: set[Checkpoint], cost: Cost | None
) -> set[Checkpoint]:
    """Returns the checkpoints that no rule keeps of one head's past, and adds to `fixed` those that no cap may take."""
    keep = policy.keep
    head, line, abandoned, out_of_view = past
    unkept = set(out_of_view)
    if not keep:
        return unkept
    healthy = newest_healthy(line) if keep.healthy else None
    whole = next((checkpoint for checkpoint in reversed(line) if not checkpoint.is_incomplete), None)
    newest = max(line[-1:] + abandoned[-1:], key=attrgetter("id"), default=None)
    fixed.update(filter(None, (newest, whole, healthy)))
    if keep.last or keep.best or keep.every:
        unkept.update(_not_recent(history, past, keep.last or 0, healthy))
    if keep.every:
        unkept.difference_update(history.winners(keep.every, past, partial(_with_milestones, keep.every)).values())
    has_best = keep.best or (keep.max_size and policy.spares != "nothing")
    if has_best and (unkept or keep.max_size):
        fixed.update(best_in(history, past, keep))
    if policy.spares == "best":
        fixed.update(recorded_best(line, keep, head))
    if policy.spares == "all":
        at_risk = {*line, *abandoned} if cost else unkept.difference(out_of_view)
        rules = rules_of(keep)
        if any(c.record and c.record.keep != rules for c in at_risk - fixed):
            unkept -= _apply_earlier_rules(past, keep, fixed)
    return unkept


def _not_recent(history: History, past: Past, last: int, healthy: Checkpoint | None) -> list[Checkpoint]:
    """Returns the steps in view that get none of the `last` places."""
    _, line, abandoned, out_of_view = past
    if not last:
        return abandoned + line
    if len(line) <= last:  # Abandoned steps take only the places that the line leaves empty.
        return abandoned[: max(0, len(abandoned) + len(line) - last)]
    # An incomplete step stays while it is among the last, but takes no place.
    incomplete = {c for c in history.irregular if c.is_incomplete}.difference(abandoned, out_of_view)
    start = len(line) - last
    for checkpoint in sorted(incomplete, key=attrgetter("id"), reverse=True):
        if start and checkpoint.id >= line[start].id:
            start -= 1
    if healthy and healthy.id < line[start].id and last > 1:
        start += 1  # The healthy step takes the oldest place.
    return abandoned + line[:start] + [checkpoint for checkpoint in line[start:-last] if checkpoint.is_incomplete]


def _apply_earlier_rules(past: Past, keep: Keep, fixed: set[Checkpoint]) -> set[Checkpoint]:
    """Applies to the steps that were saved under another policy than `keep` that policy.

    Those that it keeps are added to `fixed`, or are returned if a cap may still take them.
    """
    head, line = past.head, past.line
    in_view = sorted(line + past.abandoned, key=attrgetter("id"))
    by_rules: dict[Rules | None, list[Checkpoint]] = defaultdict(list)
    for checkpoint in in_view:
        if checkpoint.record:
            by_rules[checkpoint.record.keep].append(checkpoint)
    by_rules.pop(rules_of(keep), None)
    kept: set[Checkpoint] = set()
    for rules, steps in by_rules.items():
        members = set(steps)
        newest = steps[-1].record
        assert newest
        earlier = _keep_from(rules) if rules else newest.best and Keep(best=newest.best.metric)
        if earlier:
            # A later step takes the place of a best one only if it is kept as best in turn.
            rivals = members.union(best_of(line, keep, head)) if keep.best and keep.best == earlier.best else members
            fixed.update(members.intersection(best_of([c for c in line if c in rivals], earlier, newest)))
        if rules is None:  # Release 0.1 recorded no policy.
            kept.update(_kept_on_purpose(steps, in_view, keep))
        elif not earlier:  # The policy was to keep everything.
            fixed.update(members)
        elif not (earlier.last or earlier.best or earlier.every):  # It was a cap alone.
            kept.update(members)
        else:
            places = (earlier.last or 0) - (head.sequence - newest.sequence)
            recent = [c for c in line if c in members][-places:] if places > 0 else []
            healthy = [newest_healthy(line)] if earlier.healthy else []
            staying = kept if earlier.max_size else fixed  # Only steps that were saved under a cap give way to one.
            staying.update(members.intersection([*recent, *healthy, *milestones(line, earlier)]))
    return kept


def _kept_on_purpose(members: list[Checkpoint], view: list[Checkpoint], keep: Keep) -> list[Checkpoint]:
    """Returns those of the steps with no recorded policy that were not kept just for being recent.

    That is each one that has outlived a later save; and all, if the rest are more than `keep.last` would have left.
    """
    unbroken = {c for later, c in enumerate(reversed(view)) if view[-1].sequence - c.sequence == later}
    if len(unbroken.intersection(members)) > (keep.last or 1):
        return members
    return [checkpoint for checkpoint in members if checkpoint not in unbroken]
