"""What users are told about a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from casckpt._base.display import Result
from casckpt._format.record import Record
from casckpt._store.copy.notes import read_holdings
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step
from casckpt._store.history.parts import one_table
from casckpt._store.repo.repo import Repository


@dataclass(frozen=True, repr=False)
class StepInfo(Result):
    """The details of one save."""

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
    origin: str | None
    """`RUN:STEP` that the run forked from, and then ` in URL` if that was in another store."""
    commit: str | None
    """The git commit of the script that saved it, and then `-dirty` if tracked files had changes."""
    config: Any = field(default=None)
    """Filled in by `info`, but not by `ls`."""


Holdings = dict[tuple[str, int, str], list[str]]


def details_of(record: Record, holdings: Holdings) -> dict[str, Any]:
    """Returns the fields of a `StepInfo`, as far as the step's record tells them."""
    return {
        "run": record.run,
        "step": record.step,
        "ref": f"{record.step}@{record.author[:6]}",
        "time": record.time,
        "metrics": dict(record.metrics),
        "tags": (),
        "plain_size": record.plain_size,
        "added_size": record.added_size,
        "parent": record.parent and f"{record.parent.run}:{record.parent.step}",
        "ranks": record.ranks,
        "precision": dict(record.precision),
        "only": tuple(record.only) if record.only else None,
        "abandoned": False,
        "damaged": False,
        "suspect": record.suspect,
        "remotes": tuple(holdings.get((record.run, record.sequence, record.author), ())),
        "origin": record.origin and str(record.origin),
        "commit": record.commit,
    }


def details_of_kept(
    history: History, checkpoints: Sequence[Checkpoint], holdings: Holdings
) -> Iterator[dict[str, Any]]:
    """Yields the fields of a `StepInfo` for each stored step, with its tags and scores."""
    tags: dict[CheckpointId, list[str]] = {}
    for tag, checkpoint in sorted(history.tags.items(), key=lambda pair: pair[0]):
        tags.setdefault(checkpoint.id, []).append(tag)
    for checkpoint in checkpoints:
        yield details_of(checkpoint.record or Record(history.run, checkpoint.step, *checkpoint.id), holdings) | {
            "metrics": dict(checkpoint.metrics),
            "tags": tuple(tags.get(checkpoint.id, ())),
            "abandoned": history.is_abandoned(checkpoint),
            "damaged": checkpoint.record is None,
        }


def describe(history: History, checkpoints: Sequence[Checkpoint], home: Repository) -> list[StepInfo]:
    """Returns each step's details. `home` is the store whose notes say which remotes hold them."""
    return [StepInfo(**details) for details in details_of_kept(history, checkpoints, read_holdings(home))]


def config_of(checkpoint: Checkpoint) -> Any:
    """Reads the config that the step was saved with."""
    # Of a step with tables only the first has the config, and a node's own store may lack the others.
    return (one_table(checkpoint) or open_step(checkpoint).contents).config


def describe_with_config(history: History, checkpoint: Checkpoint, home: Repository) -> StepInfo:
    config = config_of(checkpoint)
    return replace(describe(history, [history.with_id(checkpoint.id) or checkpoint], home)[0], config=config)
