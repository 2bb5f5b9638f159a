"""What the methods of `Store` that change or check a store return."""

from dataclasses import dataclass

from casckpt._base.display import Result
from casckpt._store.reports.info import StepInfo


@dataclass(frozen=True, repr=False)
class Collected(Result):
    """What `rm` or `gc` removed, and the bytes that this freed."""

    removed: tuple[StepInfo, ...]
    freed_size: int
    waiting: bool
    """More can be freed once other writers have finished."""


@dataclass(frozen=True, repr=False)
class Copied(Result):
    """What `push` or `pull` copied, and the bytes that crossed the wire."""

    steps: tuple[StepInfo, ...]
    """Those that the other side lacked."""
    sent_size: int


@dataclass(frozen=True, repr=False)
class Damage(Result):
    """A step that would not load. `step` is None where a run has lost all its steps."""

    run: str
    step: int | None
    problem: str
    tensors: tuple[str, ...] = ()
    """The tensors and files affected."""


@dataclass(frozen=True, repr=False)
class Verified(Result):
    """What `verify` found, and what it repaired."""

    checked: int
    """How many steps."""
    damaged: tuple[Damage, ...]
    repaired: tuple[Damage, ...]
