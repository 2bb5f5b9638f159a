"""What the methods of `Store` that change or check a store return."""

from dataclasses import dataclass

from casckpt._store.reports.info import StepInfo


@dataclass(frozen=True)
class Collected:
    removed: tuple[StepInfo, ...]
    freed_size: int
    waiting: bool
    """More can be freed once other writers have finished."""


@dataclass(frozen=True)
class Copied:
    steps: tuple[StepInfo, ...]
    """Those that the other side lacked."""
    sent_size: int


@dataclass(frozen=True)
class Damage:
    """A step that would not load. `step` is None where a run has lost all its steps."""

    run: str
    step: int | None
    problem: str
    tensors: tuple[str, ...] = ()
    """The tensors and files affected."""


@dataclass(frozen=True)
class Verified:
    checked: int
    """How many steps."""
    damaged: tuple[Damage, ...]
    repaired: tuple[Damage, ...]
