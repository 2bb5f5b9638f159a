"""`Snapshot`: a step on its way out of the program, as a `Checkpointer` is handed it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from casckpt._state import Capture
from casckpt._store.history.commit import Draft


@dataclass
class Snapshot:
    """A step to save, with what the checkpointer has to know of how it was taken."""

    draft: Draft
    live: Capture | None = None
    """The state's tensors, if they may change once `save` has returned."""
    may_detach: bool = False
    """Whether they may be copied, so that the step is written in the background."""
    has_shards: bool = False
    """Whether this rank has to write pieces of a tensor that is spread over the ranks."""
    has_partitions: bool = False
    """Whether it has a slice of the state, of which each rank has another."""
    is_last: bool = False
    """Whether the remotes should get it at once, whatever their cadence."""
    flags: dict[str, bool] = field(default_factory=dict)
    """For the ranks to share. `check_flags` is given those that any rank has raised, before the step is stored."""
    check_flags: Callable[[Collection[str]], None] | None = None
    refuse_once_stored: Callable[[], None] | None = None
    """Raises for something that the step lacks. It is called once the rest is on disk."""
