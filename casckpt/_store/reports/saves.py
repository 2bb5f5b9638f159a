"""A run's history as users see it: the rows of its log, and the steps that are still kept."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from casckpt._format.log import Rows, record_of
from casckpt._store.copy.notes import read_holdings
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.history import History
from casckpt._store.history.logged import is_left_behind, parent_id, scored_metrics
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
            details = details_of(record, holdings) | {"metrics": scored_metrics(record, rows), "damaged": key in kept}
            if parent_id(record) in newest:
                newest.add(key)
            details["abandoned"] = key not in newest and is_left_behind(key, history.heads)
        parent = parent_id(record) if record else None
        if record and record.parent and (parent in rows or parent in kept):  # The run may have been renamed since.
            details["parent"] = f"{history.run}:{record.parent.step}"
        nodes.append(SaveNode(key, parent, Save(**details, kept=key in kept)))
    return nodes
