"""A run's history as users see it: the rows of its log, and the steps that are still kept."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from casckpt._format.log import Row, Rows, record_of, scores_in
from casckpt._format.record import Record
from casckpt._store.copy.notes import read_holdings
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.history import History
from casckpt._store.repo import log
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.info import Holdings, StepInfo, details_of, details_of_kept


@dataclass(frozen=True, repr=False)
class Save(StepInfo):
    """The details of a save, whose step may have been removed since."""

    kept: bool = False
    """Whether this store still has the step."""


class SaveNode(NamedTuple):
    """A save, and its place in the tree of saves."""

    id: CheckpointId
    parent: CheckpointId | None
    """In a fork's first save, it is of another run."""
    save: Save


def saves_of_runs(repo: Repository, pattern: str | None) -> list[Save]:
    """Returns every save of the runs that a name or glob matches, or of all runs."""
    by_run = read_saves(repo, resolver.matching(repo, pattern).values())
    return [node.save for nodes in by_run.values() for node in nodes]


def read_saves(repo: Repository, histories: Collection[History]) -> dict[str, list[SaveNode]]:
    """Returns every save of each run, oldest first."""
    log.read_ahead(repo, (history.run for history in histories))
    holdings = read_holdings(repo)
    return {history.run: _nodes(history, log.logged_rows(repo, history.run), holdings) for history in histories}


def best_step_elsewhere(repo: Repository, history: History) -> str | None:
    """Returns a message if the run's best step is on a remote and not here, as after a resume on an empty disk.

    It goes by this store's log and its notes of the remotes, and contacts none of them.
    """
    holdings, here = read_holdings(repo), {(history.run, *checkpoint.id) for checkpoint in history.checkpoints}
    away = [urls[0] for key, urls in holdings.items() if key[0] == history.run and key not in here]
    if not away:
        return None
    if not (rule := resolver.recorded_rule(history)):
        if resolver.TRAINERS_BEST in history.tags or not resolver.trainers_rule(history):
            return None
        return f"the best step of run {history.run!r} is not in {repo.url}; name the store {away[0]} instead"
    saves = [node.save for node in _nodes(history, log.logged_rows(repo, history.run), holdings)]
    steps_here = {save.step for save in saves if save.kept}
    rivals = [
        save
        for save in saves
        if (save.kept or (save.remotes and save.step not in steps_here))
        and not (save.abandoned or save.suspect or math.isnan(save.metrics.get(rule.metric, math.nan)))
    ]
    sign = 1 if rule.mode == "min" else -1
    best = min(rivals, key=lambda save: (sign * save.metrics[rule.metric], not save.kept), default=None)
    if not best or best.kept:
        return None
    return (
        f"the best of run {history.run!r} is step {best.step}, which is only in {best.remotes[0]}; name that store "
        "instead, or `casckpt pull` the step from it, or name another step by its number"
    )


def _nodes(history: History, rows: Rows, holdings: Holdings) -> list[SaveNode]:
    """Joins the log's rows and the kept steps. A kept step may have no row, as after a kill or an older release."""
    kept = {c.id: c for c in history.checkpoints}
    kept_details = dict(zip(kept, details_of_kept(history, history.checkpoints, holdings), strict=True))
    # The heads, and the saves that followed them elsewhere or were removed by hand.
    newest = {(head.sequence, head.author) for head in history.heads}
    nodes = []
    for key in sorted(rows.keys() | kept.keys()):
        record = kept[key].record if key in kept else None
        if record or key not in rows:
            details = kept_details[key]
        else:
            record = record_of(history.run, rows[key])
            details = details_of(record, holdings) | {"metrics": _scored_metrics(record, rows), "damaged": key in kept}
            if _parent_id(record) in newest:
                newest.add(key)
            details["abandoned"] = key not in newest and _is_left_behind(key, history.heads)
        parent = _parent_id(record) if record else None
        if record and record.parent and (parent in rows or parent in kept):  # The run may have been renamed since.
            details["parent"] = f"{history.run}:{record.parent.step}"
        nodes.append(SaveNode(key, parent, Save(**details, kept=key in kept)))
    return nodes


def _parent_id(record: Record) -> CheckpointId | None:
    return record.parent and (record.parent.sequence, record.parent.author)


def _is_left_behind(key: CheckpointId, heads: list[Record]) -> bool:
    """Whether the save leads to none of the heads."""
    sequence, author = key
    return bool(heads) and all(
        sequence > head.highest_seen(author) or sequence >= head.abandoned.get(author, sequence + 1) for head in heads
    )


def _scored_metrics(record: Record, rows: Rows) -> dict[str, float]:
    """Returns what `Checkpoint.metrics` would, for a step whose scores are left only in the log."""
    before = rows.get(_parent_id(record) or (0, ""))
    inherited = _scores(before) if before and before["step"] == record.step else {}
    return inherited | record.metrics | _scores(rows[record.sequence, record.author])


def _scores(row: Row) -> dict[str, float]:
    scores = scores_in(row)
    return {name: value for version in sorted(scores) for name, value in scores[version].items()}
