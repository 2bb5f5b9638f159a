"""What a run's log still tells of the saves that a store does not have."""

import math
from collections.abc import Iterable
from functools import cache, partial

from casckpt._format.log import Row, Rows, record_of, scores_in
from casckpt._format.record import Best, Record
from casckpt._store.copy.notes import read_holdings
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.history import History
from casckpt._store.repo import log
from casckpt._store.repo.repo import Repository


def better_step_elsewhere(repo: Repository, runs: Iterable[History], rule: Best, than: Checkpoint | None) -> str | None:
    """Returns a message if a remote has a better step of one of the runs, as after a resume on an empty disk.

    It goes by this store's log and its notes of the remotes, and contacts none of them.
    """
    histories = {history.run: history for history in runs}
    rows_of = cache(partial(log.logged_rows, repo))
    sign = 1 if rule.mode == "min" else -1
    to_beat = sign * than.metrics[rule.metric] if than and not than.is_suspect else math.inf
    message = None
    for (run, sequence, author), urls in read_holdings(repo).items():
        history, key = histories.get(run), (sequence, author)
        if not history or history.with_id(key) or key not in rows_of(run):
            continue
        record = record_of(run, rows_of(run)[key])
        value = sign * scored_metrics(record, rows_of(run)).get(rule.metric, math.nan)
        is_superseded = history.saves_of(record.step) or is_left_behind(key, history.heads)
        if value < to_beat and not is_superseded and not record.suspect:
            to_beat = value
            message = (
                f"the best of run {run!r} is step {record.step}, which is only in {urls[0]}; name that store "
                "instead, or `casckpt pull` the step from it, or name another step by its number"
            )
    return message


def parent_id(record: Record) -> CheckpointId | None:
    return record.parent and (record.parent.sequence, record.parent.author)


def is_left_behind(key: CheckpointId, heads: list[Record]) -> bool:
    """Returns whether the save leads to none of the heads."""
    sequence, author = key
    return bool(heads) and all(
        sequence > head.highest_seen(author) or sequence >= head.abandoned.get(author, sequence + 1) for head in heads
    )


def scored_metrics(record: Record, rows: Rows) -> dict[str, float]:
    """Returns what `Checkpoint.metrics` would, for a step whose scores are left only in the log."""
    before = rows.get(parent_id(record) or (0, ""))
    inherited = _scores(before) if before and before["step"] == record.step else {}
    return inherited | record.metrics | _scores(rows[record.sequence, record.author])


def _scores(row: Row) -> dict[str, float]:
    scores = scores_in(row)
    return {name: value for version in sorted(scores) for name, value in scores[version].items()}
