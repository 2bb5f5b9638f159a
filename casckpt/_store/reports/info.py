"""What users are told about a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from casckpt._base.display import Result
from casckpt._format.record import Record
from casckpt._store.copy.notes import read_holdings
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step
from casckpt._store.history.parts import one_table
from casckpt._store.repo.repo import Repository


@dataclass(frozen=True, repr=False)
class StepInfo(Result):
    run: str
    step: int
    ref: str
    """Names this save even where two writers saved the same step."""
    time: float
    """Seconds since 1970, by the clock of the machine that saved it."""
    metrics: dict[str, float]
    tags: tuple[str, ...]
    plain_size: int
    added_size: int
    """The bytes that it added to its store when it arrived."""
    parent: str | None
    """`RUN:STEP` of the save that it followed."""
    ranks: int
    precision: dict[str, str]
    """The paths that were rounded, and to what. Empty if it is exact."""
    only: tuple[str, ...] | None
    """The paths that a partial copy holds."""
    abandoned: bool
    """Left behind by a resume from an earlier step."""
    damaged: bool
    """Its record cannot be read, so only its run and step are known. `verify` finds other damage."""
    suspect: str | None
    """Why it may be of no use, such as NaN in a tensor."""
    remotes: tuple[str, ...]
    """Those that held it at the last push or pull."""
    config: Any = field(default=None)
    """Filled in by `info`, but not by `ls`."""


def describe(history: History, checkpoints: Sequence[Checkpoint], home: Repository) -> list[StepInfo]:
    holdings = read_holdings(home)
    tags: dict[Checkpoint, list[str]] = {}
    for tag, checkpoint in sorted(history.tags.items(), key=lambda pair: pair[0]):
        tags.setdefault(checkpoint, []).append(tag)
    described = []
    for checkpoint in checkpoints:
        record = checkpoint.record or Record(history.run, checkpoint.step, *checkpoint.id)
        described.append(
            StepInfo(
                run=history.run,
                step=checkpoint.step,
                ref=checkpoint.label,
                time=record.time,
                metrics=dict(checkpoint.metrics),
                tags=tuple(tags.get(checkpoint, ())),
                plain_size=record.plain_size,
                added_size=record.added_size,
                parent=record.parent and f"{record.parent.run}:{record.parent.step}",
                ranks=record.ranks,
                precision=dict(record.precision),
                only=tuple(record.only) if record.only else None,
                abandoned=history.is_abandoned(checkpoint),
                damaged=checkpoint.record is None,
                suspect=record.suspect,
                remotes=tuple(holdings.get((history.run, *checkpoint.id), ())),
            )
        )
    return described


def describe_with_config(history: History, checkpoint: Checkpoint, home: Repository) -> StepInfo:
    # Of a step with tables only the first has the config, and a node's own store may lack the others.
    config = (one_table(checkpoint) or open_step(checkpoint).contents).config
    return replace(describe(history, [history.with_id(checkpoint.id) or checkpoint], home)[0], config=config)
